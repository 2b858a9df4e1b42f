"""From shards to a released model: train, finetune, eval, export and generate."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

if TYPE_CHECKING:
    from .evaluation.stage import evaluate
    from .outcomes import Paused
    from .release.inference import generate
    from .release.stage import export
    from .stage import train

__all__ = ["Paused", "evaluate", "export", "generate", "train"]
__getattr__ = exports(
    __name__,
    {
        "Paused": ".outcomes",
        "train": ".stage",
        "disk_needed": ".plan.estimate",
        "evaluate": ".evaluation.stage",
        "export": ".release.stage",
        "generate": ".release.inference",
    },
)
