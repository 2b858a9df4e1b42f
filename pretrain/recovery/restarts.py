"""When a group of ranks counts as stalled, and the restart policy.

Evictions are retried for ever. A crash that repeats with no progress is not.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from mallam.runlog import Row

from ..outcomes import Outcome

STEPPING = "stepping"
SLOW_STEPS = 10  # a step may take this many times the slowest recent one
_WORRYING_FAILURES = 5
_OTHER_CRASHES = 3  # crashes that all differ are allowed this many times the limit for one


@dataclass(frozen=True)
class Heartbeat:
    """What a rank reports about itself, several times a second."""

    step: int = 0
    phase: str = "starting"
    idle_s: float = 0.0
    """Since its last sign of progress."""
    step_s: float = 0.0
    """Its slowest recent step."""
    loss: float | None = None

    @property
    def has_loaded(self) -> bool:
        return self.phase not in ("starting", "loading")


def find_stall(
    heartbeats: Mapping[int, Heartbeat], silent_s: Mapping[int, float], stall_s: float, slow_s: float
) -> Outcome | None:
    """Finds a rank that fell silent, or a group in which no rank makes progress.

    While any rank starts, compiles, loads, saves or evaluates, the others wait for it: then `slow_s` applies.
    """
    # A silent rank's last heartbeat may be stale. No rank finishes a step until all have compiled.
    under_way = any(beat.loss is not None for beat in heartbeats.values())
    for rank, beat in heartbeats.items():
        if silent_s[rank] > (slow_s if beat.phase in ("starting", "compiling") and not under_way else stall_s):
            return Outcome("stalled", f"Rank {rank} sent no heartbeat for {silent_s[rank]:.0f} s.", rank)
    if not heartbeats:
        return None
    phase = next((beat.phase for beat in heartbeats.values() if beat.phase != STEPPING), STEPPING)
    slowest_s = max(beat.step_s for beat in heartbeats.values())
    idle_s = min(beat.idle_s for beat in heartbeats.values())
    if idle_s > max(stall_s if phase == STEPPING else slow_s, SLOW_STEPS * slowest_s):
        return Outcome("stalled", f"No progress for {idle_s:.0f} s while {phase}.")
    return None


def root_cause(failures: Sequence[Outcome]) -> Outcome:
    """Of a group's failures in order of arrival, the one that caused the others."""
    return min(failures, key=lambda failure: (failure.secondary, failure.kind not in ("lost", "killed")))


def reason_to_worry(events: Sequence[Row]) -> str | None:
    """A warning for every fifth failure since the last save, as kills are retried for ever."""
    if not events or events[-1]["event"] != "failure":
        return None
    unsaved = takewhile(lambda event: event["event"] != "save", reversed(events))
    count = sum(event["event"] == "failure" for event in unsaved)
    if count % _WORRYING_FAILURES:
        return None
    return f"That makes {count} failures with no new checkpoint. Remove their cause, or save more often."


def reason_to_give_up(events: Sequence[Row], max_crashes: int) -> str | None:
    crashes = _crashes_without_progress(events)
    if not crashes:
        return None
    last = crashes[-1]
    same = sum(_signature(crash["error"]) == _signature(last["error"]) for crash in crashes)
    if same < max_crashes and len(crashes) < _OTHER_CRASHES * max_crashes:
        return None
    count = f"in the same way {same}" if same >= max_crashes else str(len(crashes))
    where = "" if last["rank"] is None else f" on rank {last['rank']}"
    return f"Training failed {count} times with no progress, last{where} after step {last['step']}:\n{last['error']}"


def _crashes_without_progress(events: Sequence[Row]) -> list[Row]:
    """Each attempt's first crash since the last save, the last new furthest step, or a command that ended for good."""
    crashes: dict[int, Row] = {}
    furthest = -1
    for event in events:
        kind = event["event"]
        ended = kind == "exit" and event["outcome"] != "interrupted"
        further = kind == "failure" and event["step"] > furthest
        if ended or further or kind in ("save", "rollback"):
            crashes, furthest = {}, event["step"] if further else -1
        if kind == "failure" and event["kind"] in ("crashed", "stalled"):
            crashes.setdefault(event["attempt"], event)
    return list(crashes.values())


def _signature(error: str) -> str:
    """The last line of an error without its numbers, which hold ranks, ports and addresses."""
    return re.sub(r"0x[0-9a-f]+|\d+", "#", error.strip().rpartition("\n")[2])
