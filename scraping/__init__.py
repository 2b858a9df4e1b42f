"""Sites, papers, datasets and local files, as documents."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

if TYPE_CHECKING:
    from .stage import scrape

__all__ = ["scrape"]
__getattr__ = exports(__name__)
