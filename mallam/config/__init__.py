"""The run file: its sections, and its loader."""

from .load import load_config
from .run import RunConfig

__all__ = ["RunConfig", "load_config"]
