"""Token shards in MDS: writing and reading them, the data order, and the loader."""

from typing import TYPE_CHECKING

from ..lazy import exports

if TYPE_CHECKING:
    from .batch import Batch, Rows
    from .catalog import Vocabulary, claim_shards, read_catalog
    from .dataset import ShardDataset
    from .encoder import Encoder
    from .loader import Loader, rank_samples
    from .mixing import data_order
    from .order import DataOrder
    from .reader import Shards, open_shards, run_shards
    from .side_tables import documents_of, held_out_documents, samples_of
    from .writer import Encoded, write_shards

__all__ = [
    "Batch", "DataOrder", "Encoded", "Encoder", "Loader", "Rows", "ShardDataset", "Shards", "Vocabulary",
    "claim_shards", "data_order", "documents_of", "held_out_documents", "open_shards", "rank_samples",
    "read_catalog", "run_shards", "samples_of", "write_shards",
]  # fmt: skip
__getattr__ = exports(__name__)
