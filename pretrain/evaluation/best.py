"""Decides when to measure held-out loss, and tracks the step at which it was lowest. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

SequenceLosses = Mapping[str, list[tuple[float, int]]]
"""By source, the summed loss and the tokens of each held-out sequence, always in the same order."""


@dataclass(frozen=True)
class Best:
    """The saved step with the lowest held-out loss. Every checkpoint holds it, so a resumed run chooses the same."""

    step: int
    mix: Mapping[str, int]
    """Under another mix a source's loss may rise by design, so the step stays the best only if it wins on each one."""
    losses: SequenceLosses
    is_ahead: bool = False
    """The latest measurement is worse by more than its noise, so this step is the run's model."""


def source_loss(sequences: Sequence[tuple[float, int]]) -> float:
    return sum(total for total, _ in sequences) / max(1, sum(tokens for _, tokens in sequences))


def mean_loss(losses: SequenceLosses, mix: Mapping[str, int]) -> float:
    """Weighted as in training, or a tiny source that is overfitted would outvote the rest of the text."""
    return fmean(map(source_loss, losses.values()), [mix.get(name) or 1 for name in losses])


def best_after(best: Best | None, latest: Best, may_save: bool) -> Best:
    """The best step once `latest` has been measured. Without `may_save`, a lower loss is not worth a checkpoint."""
    import numpy as np

    from ..experiments.intervals import difference

    if best is None or latest.losses.keys() - best.losses.keys():
        return latest
    columns = []
    for name, sequences in latest.losses.items():
        # A larger sample begins with the smaller one, so the two pair up after a change of size.
        pairs = zip(sequences, best.losses[name], strict=False)
        now, then, tokens = np.array([(total, earlier, tokens) for (total, tokens), (earlier, _) in pairs]).T
        if best.mix != latest.mix and now.sum() < then.sum():
            return latest
        columns.append(np.array([now, then, tokens]) * float(latest.mix[name]) / max(1, tokens.sum()))
    now, then, weights = np.hstack(columns)
    rise = difference(now[None], then[None], weights)
    if rise.value < 0 and may_save:
        return latest
    losses = {name: best.losses[name] for name in latest.losses}
    return replace(best, losses=losses, is_ahead=rise.value > 0 and rise.is_real)


def is_due(step: int, steps: int, every: int | None, steps_an_epoch: float) -> bool:
    """By default at each tenth of the run. A text that is read many times may be overfitted before the first, so
    also at its half, its quarter and so on, down to one epoch."""
    if every is not None:
        return every > 0 and step % every == 0
    tenth = -(-steps // 10)
    return step % tenth == 0 or (step >= steps_an_epoch and any(step == tenth >> n for n in range(tenth.bit_length())))
