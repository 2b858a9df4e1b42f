"""From the websites of your language to your own pretrained model."""

from typing import TYPE_CHECKING

from .errors import RunError, UserError
from .lazy import exports

if TYPE_CHECKING:
    from .config import RunConfig, load_config
    from .pipeline import run, run_stage

__all__ = ["RunConfig", "RunError", "UserError", "load_config", "run", "run_stage"]
__getattr__ = exports(__name__)
