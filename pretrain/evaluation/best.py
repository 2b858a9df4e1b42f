"""Decides when to measure held-out loss, and tracks the step at which it was lowest. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

SequenceLosses = Mapping[str, list[tuple[float, int]]]
"""By source, the summed loss and the tokens of each held-out sequence, always in the same order."""


@dataclass(frozen=True)
class Best:
    """The saved step with the lowest held-out loss. Every checkpoint holds it, so a resumed run chooses the same."""

    step: int
    mix: Mapping[str, int]
    """Under another mix, a source's loss may rise by design, so the search starts again."""
    losses: SequenceLosses
    is_ahead: bool = False
    """The latest measurement is worse by more than its noise, so this step is the run's model."""


def mean_loss(losses: SequenceLosses) -> float:
    pairs = [pair for source in losses.values() for pair in source]
    return sum(total for total, _ in pairs) / max(1, sum(tokens for _, tokens in pairs))


def best_after(best: Best | None, latest: Best, may_save: bool) -> Best:
    """The best step once `latest` has been measured. Without `may_save`, a lower loss is not worth a checkpoint."""
    import numpy as np

    from ..experiments.intervals import difference

    if best is None or best.mix != latest.mix or best.losses.keys() != latest.losses.keys():
        return latest
    # A larger sample begins with the smaller one, so the two pair up after a change of size.
    pairs = [pair for name, now in latest.losses.items() for pair in zip(now, best.losses[name], strict=False)]
    now, then, tokens = np.array([(now[0], then[0], now[1]) for now, then in pairs]).T
    rise = difference(now[None], then[None], tokens)
    if rise.value < 0 and may_save:
        return latest
    return replace(best, is_ahead=rise.value > 0 and rise.is_real)


def is_due(step: int, steps: int, every: int | None, steps_an_epoch: float) -> bool:
    """By default at each tenth of the run. A text that is read many times may be overfitted before the first, so
    also at its half, its quarter and so on, down to one epoch."""
    if every is not None:
        return every > 0 and step % every == 0
    tenth = -(-steps // 10)
    return step % tenth == 0 or (step >= steps_an_epoch and any(step == tenth >> n for n in range(tenth.bit_length())))
