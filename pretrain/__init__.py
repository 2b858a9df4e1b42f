"""From shards to a released model: train, finetune, eval, export and generate."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

if TYPE_CHECKING:
    from .evaluation.stage import evaluate
    from .outcomes import Paused
    from .plan.estimate import disk_needed as disk_needed
    from .release.inference import generate
    from .release.stage import export
    from .stage import train

__all__ = ["Paused", "evaluate", "export", "generate", "train"]
__getattr__ = exports(__name__)
