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

_MODULES = {
    "Batch": ".batch",
    "DataOrder": ".order",
    "Encoded": ".writer",
    "Encoder": ".encoder",
    "Loader": ".loader",
    "Rows": ".batch",
    "ShardDataset": ".dataset",
    "Shards": ".reader",
    "Vocabulary": ".catalog",
    "claim_shards": ".catalog",
    "data_order": ".mixing",
    "documents_of": ".side_tables",
    "held_out_documents": ".side_tables",
    "open_shards": ".reader",
    "rank_samples": ".loader",
    "read_catalog": ".catalog",
    "run_shards": ".reader",
    "samples_of": ".side_tables",
    "write_shards": ".writer",
}
__all__ = [
    "Batch", "DataOrder", "Encoded", "Encoder", "Loader", "Rows", "ShardDataset", "Shards", "Vocabulary",
    "claim_shards", "data_order", "documents_of", "held_out_documents", "open_shards", "rank_samples",
    "read_catalog", "run_shards", "samples_of", "write_shards",
]  # fmt: skip
__getattr__ = exports(__name__, _MODULES)
