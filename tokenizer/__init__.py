"""From documents to a tokenizer, and to shards."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

if TYPE_CHECKING:
    from .pack_stage import pack
    from .pruning import prune
    from .pushing import push
    from .training import train_tokenizer

__all__ = ["pack", "prune", "push", "train_tokenizer"]
__getattr__ = exports(__name__)
