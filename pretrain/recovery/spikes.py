"""The spike guard: it notices when loss or gradient norm leaves its course, and plans the rollback.

A rollback lowers the learning rate for a while, and may defer the suspect batches. A run's place in its data is one
number, the position: how many samples it has trained. Without deferred batches, position p trains sample number p.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from mallam.config.train import SpikeConfig

WINDOW = 128  # calm steps remembered
LEVEL = 8  # steps whose median is the level at one time; also the fewest on which to judge
LEAD = 2  # the update that does the harm comes a step or two before the loss shows it


class Deferral(NamedTuple):
    """What stood at positions `start` to `stop` comes `by` positions later; what followed moves up."""

    start: int
    stop: int
    by: int

    def origin(self, position: int) -> int:
        if not self.start <= position < self.stop + self.by:
            return position
        return position + self.stop - self.start if position < self.start + self.by else position - self.by


@dataclass(frozen=True)
class Rollback:
    step: int
    to_step: int
    reason: str
    lr_factor: float
    low_until: int
    """The last step at the lowered rate."""
    ramp_steps: int
    deferral: Deferral | None = None
    left: tuple[int, int] | None = None
    """For a rollback by hand: (step, attempt) of the newest checkpoint that it left, which is kept."""

    def factor_at(self, step: int) -> float:
        if step <= self.to_step or step > self.low_until + self.ramp_steps:
            return 1.0
        ramped = max(0, step - self.low_until) / (self.ramp_steps + 1)
        return self.lr_factor + (1 - self.lr_factor) * ramped

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Rollback":
        deferral, left = fields["deferral"], fields["left"]
        return replace(Rollback(**fields), deferral=deferral and Deferral(*deferral), left=left and tuple(left))


def lr_factor(rollbacks: Sequence[Rollback], step: int) -> float:
    """Factors multiply, so a spike that comes back meets a lower rate each time."""
    return math.prod((rollback.factor_at(step) for rollback in rollbacks), start=1.0)


def sample_numbers(rollbacks: Sequence[Rollback], position: int, count: int) -> list[int]:
    numbers = list(range(position, position + count))
    for deferral in reversed(_deferrals(rollbacks)):
        numbers = [deferral.origin(number) for number in numbers]
    return numbers


def first_untouched(rollbacks: Sequence[Rollback], position: int) -> int:
    """A sample number from which on nothing was trained before `position`: where a new mix may begin."""
    for deferral in sorted(_deferrals(rollbacks)):
        if deferral.start < position < deferral.stop + deferral.by:
            position = deferral.stop + deferral.by
    return position


def as_ranges(numbers: Sequence[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges


def _deferrals(rollbacks: Sequence[Rollback]) -> list[Deferral]:
    return [rollback.deferral for rollback in rollbacks if rollback.deferral]


@dataclass(frozen=True)
class Guard:
    """Saved in every checkpoint, so that a resumed run decides as an unbroken one does."""

    losses: tuple[float, ...] = ()
    norms: tuple[float, ...] = ()
    streak: int = 0
    """Suspect steps in a row, up to the last one."""
    reason: str = ""

    def after(self, loss: float, norm: float, rule: SpikeConfig) -> "Guard":
        if reason := self._suspicion(loss, norm, rule):
            return replace(self, streak=self.streak + 1, reason=self.reason or reason)
        return Guard((*self.losses, loss)[-WINDOW:], (*self.norms, norm)[-WINDOW:])

    def _suspicion(self, loss: float, norm: float, rule: SpikeConfig) -> str:
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return "the loss or the gradient was not finite"
        if len(self.losses) < LEVEL or not rule.enabled:
            return ""
        level = _lowest_level(self.losses)
        if loss > level + max(rule.sigmas * _noise(self.losses), rule.min_loss_rise):
            return f"the loss rose from {level:.3f} to {loss:.3f}"
        usual = median(self.norms[-2 * LEVEL :])
        if norm > max(rule.grad_norm_ratio * usual, usual + rule.sigmas * _noise(self.norms)) > 0:
            return f"the gradient norm rose from {usual:.3g} to {norm:.3g}"
        return ""

    def is_spiking(self, rule: SpikeConfig) -> bool:
        """With the guard off, only a run whose updates are all being skipped counts."""
        return self.streak >= rule.patience * (1 if rule.enabled else 10)

    def last_safe_step(self, step: int) -> int:
        return max(0, step - self.streak - LEAD)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Guard":
        return replace(Guard(**fields), losses=tuple(fields["losses"]), norms=tuple(fields["norms"]))


def _lowest_level(losses: tuple[float, ...]) -> float:
    """The best recent level, not the last: a slow climb must not become the new normal."""
    return min(median(losses[end - LEVEL : end]) for end in range(len(losses), LEVEL - 1, -LEVEL))


def _noise(values: tuple[float, ...]) -> float:
    """The standard deviation from step to step, which a falling trend does not inflate."""
    return math.sqrt(sum((b - a) ** 2 for a, b in pairwise(values)) / (2 * (len(values) - 1)))


def way_back(steps: Sequence[int], scheduled: Callable[[int], bool], safe: int, every_steps: int) -> int:
    """Of the saved steps, the one that a rollback takes; 0 is the beginning.

    A save by the clock or for an eviction is the last resort, or the result would depend on luck.
    """
    early = [step for step in sorted(steps, reverse=True) if step <= safe]
    if (found := next(filter(scheduled, early), None)) is not None:
        return found
    if safe < every_steps:
        return 0
    return early[0] if early else min(steps, default=0)


def plan_rollback(
    guard: Guard, rule: SpikeConfig, step: int, to_step: int, position: int, batch: int, steps: int
) -> Rollback:
    """The rollback for a spike seen at `step`, after which the run stood at `position`."""
    deferral = None
    if rule.defer_steps and step < steps:
        suspects = min(guard.streak + LEAD, step - to_step) * batch
        deferral = Deferral(position - suspects, position, min(rule.defer_steps, steps - step) * batch)
    low_until = step + rule.low_steps
    return Rollback(step, to_step, guard.reason, rule.lr_factor, low_until, rule.ramp_steps, deferral)


def reason_not_to_roll_back(guard: Guard, rule: SpikeConfig, step: int, past: Sequence[Rollback]) -> str | None:
    remedy = "Lower train.lr, or look at the data with `mallam trace --step N`."
    if not rule.enabled:
        return f"For {guard.streak} steps up to step {step}, {guard.reason}. {remedy}"
    if sum(rollback.left is None for rollback in past) < rule.max_rollbacks:
        return None
    return (
        f"At step {step} {guard.reason}, and the {rule.max_rollbacks} rollbacks of "
        f"train.spikes.max_rollbacks are used up. {remedy} Raise that limit to go on."
    )
