"""Adds up the hours and money that a run has used across restarts, and checks them against its caps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mallam.config.train import RecipeConfig
from mallam.runlog import Row

HOUR = 3600
_REMEDY = "Raise it to go on, or take the model as it is with `mallam export`."


@dataclass(frozen=True)
class Attempt:
    """A time, in Unix seconds, during which the run held its workers."""

    start: float
    end: float
    gpus: int
    released: bool = False
    """It ended on purpose, so the pause that follows is not charged."""


@dataclass(frozen=True)
class Spending:
    hours: float
    idle_hours: float
    """The part of `hours` that lay between a failure and the next start."""
    gpu_hours: float
    cost: float | None
    gpus: int
    """Held by the last attempt."""


def held_spans(events: Sequence[Row], until: float | None = None) -> list[Attempt]:
    """When the run held how many workers, training or waiting with too few. A live run holds them `until` now."""
    spans: list[Attempt] = []
    alive: list[Row] = [{"event": "alive", "time": until}] if until else []
    for event in [*events, *alive]:
        kind, now = event["event"], event["time"]
        if kind in ("launch", "wait"):
            spans.append(Attempt(now, now, event["workers" if kind == "launch" else "have"]))
        elif spans and not spans[-1].released:
            released = kind == "exit" and event["outcome"] != "interrupted"
            spans[-1] = Attempt(spans[-1].start, now, spans[-1].gpus, released)
    return spans


def spending(attempts: Sequence[Attempt], price_per_gpu_hour: float | None) -> Spending:
    """Adds up the attempts. Between a failure and the next start, the GPUs held on both sides count as idle."""
    ordered = sorted(attempts, key=lambda attempt: attempt.start)
    seconds = idle_seconds = gpu_seconds = 0.0
    for attempt, following in zip(ordered, [*ordered[1:], None], strict=False):
        end = min(attempt.end, following.start) if following else attempt.end
        busy = max(0.0, end - attempt.start)
        idle = following.start - end if following and not attempt.released else 0.0
        seconds += busy + idle
        idle_seconds += idle
        gpu_seconds += busy * attempt.gpus + (idle * min(attempt.gpus, following.gpus) if following else 0)
    cost = None if price_per_gpu_hour is None else gpu_seconds / HOUR * price_per_gpu_hour
    gpus = ordered[-1].gpus if ordered else 0
    return Spending(seconds / HOUR, idle_seconds / HOUR, gpu_seconds / HOUR, cost, gpus)


def seconds_left(train: RecipeConfig, spent: Spending) -> float:
    """How long the run can keep its present workers before it reaches a cap."""
    hours = [] if train.max_hours is None else [train.max_hours - spent.hours]
    if train.max_cost is not None and train.price_per_gpu_hour:
        hours.append((train.max_cost / train.price_per_gpu_hour - spent.gpu_hours) / max(1, spent.gpus))
    return min(hours, default=math.inf) * HOUR


def cap_reached(train: RecipeConfig, spent: Spending, reserve_s: float = 0.0) -> str | None:
    """Says why the run must save and stop now, if another `reserve_s` seconds would take it to a cap."""
    idle = f", {spent.idle_hours:.3g} of them idle after failures" if spent.idle_hours else ""
    if train.max_hours is not None and spent.hours + reserve_s / HOUR >= train.max_hours:
        return f"The run has taken {spent.hours:.4g} hours{idle}, and train.max_hours is {train.max_hours:g}. {_REMEDY}"
    price = train.price_per_gpu_hour or 0.0
    if train.max_cost is not None and (spent.gpu_hours + spent.gpus * reserve_s / HOUR) * price >= train.max_cost:
        return (
            f"The run has cost {spent.gpu_hours * price:,.2f} in {spent.hours:.4g} hours{idle}, and "
            f"train.max_cost is {train.max_cost:,.2f}. {_REMEDY}"
        )
    return None
