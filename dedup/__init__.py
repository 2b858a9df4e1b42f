"""Documents in; fewer, better documents out."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

if TYPE_CHECKING:
    from .cleaning.stage import CleanResult, clean
    from .duplicates.stage import DedupResult, dedup

__all__ = ["CleanResult", "DedupResult", "clean", "dedup"]
__getattr__ = exports(__name__)
