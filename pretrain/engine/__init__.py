"""A Mistral under DeepSpeed ZeRO: its shape, its recipe, and one tuned training step."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

if TYPE_CHECKING:
    from .architecture import check_init_from, model_config
    from .core import Engine, Gradients
    from .device import start_process_group
    from .zero import Slice

__all__ = ["Engine", "Gradients", "Slice", "check_init_from", "model_config", "start_process_group"]
__getattr__ = exports(__name__)
