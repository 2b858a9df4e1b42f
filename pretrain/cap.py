"""Shortens the schedule of a run that its cap in hours or money would stop, so that its rate decays in time."""

import math
import time
from collections import deque
from dataclasses import replace
from statistics import median

from mallam import runlog
from mallam.config import RunConfig

from .engine.recipe import Recipe
from .plan.cost import held_spans, seconds_left, spending

_STEPS_TIMED, _LEAST_STEPS_TIMED = 32, 8
_SHARE_PLANNED = 0.95  # of the time that is left, so that a small delay does not move the end again
_WORTH_LENGTHENING = 1.1
_SPARE_STEPS = 2  # the monitor stops the run one slow step before the cap, and the schedule must end before that


def ending_at(recipe: Recipe, last_step: int | None) -> Recipe:
    """The same schedule for a run that ends earlier. Its decay keeps its share of the steps."""
    if last_step is None or last_step >= recipe.steps:
        return recipe
    return replace(recipe, steps=last_step, decay_steps=round(recipe.decay_steps * last_step / recipe.steps))


def choose_last_step(recipe: Recipe, step: int, last_step: int, steps_left: float, cap_changed: bool = False) -> int:
    """Where the run should end, if the cap leaves room for `steps_left` more steps after `step`."""
    wanted = int(min(recipe.steps, step + max(1, _SHARE_PLANNED * steps_left)))
    too_late = wanted < last_step and step + steps_left < last_step
    too_early = wanted > last_step and (cap_changed or wanted >= min(recipe.steps, _WORTH_LENGTHENING * last_step))
    # Until the two schedules part, nothing has to be decided.
    rates = {ending_at(recipe, end).learning_rate(step + 1) for end in (wanted, last_step)}
    return wanted if (too_late or too_early) and len(rates) > 1 else last_step


class CapClock:
    """Estimates how many more steps the caps allow, from the spending on record and the latest steps' times."""

    def __init__(self, config: RunConfig, workers: int) -> None:
        spent = spending(held_spans(runlog.read_events(config.run_dir), until=time.time()), None)
        self._deadline = time.monotonic() + seconds_left(config.train, spent)
        rows = runlog.read_tail(runlog.folder(config.run_dir) / runlog.METRICS, _STEPS_TIMED)
        self.step_seconds = deque[float]((row["seconds"] * row["workers"] / workers for row in rows), _STEPS_TIMED)

    def steps_left(self, reserve_s: float) -> float:
        """Infinite without a cap, or until enough steps have been timed."""
        if len(self.step_seconds) < _LEAST_STEPS_TIMED:
            return math.inf
        return max(0.0, (self._deadline - time.monotonic() - reserve_s) / median(self.step_seconds) - _SPARE_STEPS)
