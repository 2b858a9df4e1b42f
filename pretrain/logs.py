"""What the ranks log about training: a row for each step, and events."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from mallam import runlog

from .engine import Engine
from .group import HostGroup
from .launch.rank import Job

_FENCE_S = 1.0
_SECONDS = ("data_s", "compute_s", "communication_s", "save_s")
_LINK_WINDOW_S = 60.0  # the time spent waiting for communication is judged over at least this much training
_SLOW_LINK_SHARE = 1 / 3


class Requests(NamedTuple):
    """What a rank asks of the group after a step."""

    stop: bool
    save: bool
    last_step: int


class StepLogger:
    """Gathers each step's timings for rank 0 to log. The same collective carries the ranks' requests."""

    def __init__(self, job: Job, engine: Engine, group: HostGroup) -> None:
        self._run_dir, self._fence = job.task.config.run_dir, job.fence
        self._engine, self._group = engine, group
        self._log = runlog.StepLog(self._run_dir) if group.leads else None
        self._waited = {"data_s": 0.0, "save_s": 0.0}
        self._began = self._fenced = time.monotonic()
        self._window: list[tuple[float, float]] = []
        self._noted = {event.get("topic") for event in runlog.read_events(self._run_dir)} if group.leads else set()
        self.last_seconds = 0.0

    def event(self, name: str, **fields: Any) -> None:
        if self._group.leads:
            self._fence.check()
            runlog.log_event(self._run_dir, name, self._fence.attempt, **fields)

    def note(self, topic: str, message: str) -> None:
        """Tells the user of a topic once in the life of a run."""
        if topic not in self._noted:
            self._noted.add(topic)
            self.event("note", topic=topic, message=message)

    def leave_out(self, seconds: float) -> None:
        """Leaves out time that belongs to no step."""
        self._began += seconds
        self._engine.timings()

    def restart_clock(self) -> None:
        self.leave_out(time.monotonic() - self._began)

    def step(self, row: runlog.Row, positions: int, waited: dict[str, float], mine: Requests) -> Requests:
        """Logs a step, and returns the group's requests. `waited` has this rank's total waits for data and saves."""
        timings = self._engine.timings() | {key: waited[key] - self._waited[key] for key in waited}
        columns = self._group.columns([*(timings[key] for key in _SECONDS), timings["peak_memory_bytes"], *mine])
        *seconds, memory, stop, save, last_step = columns
        now, is_first = time.monotonic(), not self.last_seconds
        self.last_seconds, self._began, self._waited = now - self._began, now, waited
        if self._log:
            ranks: runlog.Row = {key: [round(s, 5) for s in each] for key, each in zip(_SECONDS, seconds, strict=True)}
            ranks |= {"peak_memory_bytes": [int(size) for size in memory], "collectives": timings["collectives"]}
            self._write(self._log, row, ranks, positions)
            if not is_first and self._group.size > 1:
                self._judge_link(ranks["communication_s"])
        return Requests(stop=any(stop), save=bool(save[0]), last_step=int(last_step[0]))

    def sync(self) -> None:
        if self._log:
            self._log.sync()

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _write(self, log: runlog.StepLog, row: runlog.Row, ranks: runlog.Row, positions: int) -> None:
        if self._began - self._fenced > _FENCE_S:  # so a rank that was frozen asks before it writes again
            self._fence.check()
            self._fenced = self._began
        when = {"attempt": self._fence.attempt, "step": row["step"], "time": round(time.time(), 3)}
        rate = positions / self.last_seconds
        speed = {
            "seconds": round(self.last_seconds, 5),
            "save_s": max(ranks["save_s"]),
            "workers": self._group.size,
            "tokens_per_s": round(rate, 1),
            "mfu": self._engine.mfu(rate),
            "peak_memory_bytes": max(ranks["peak_memory_bytes"]),
        }
        log.write(when | row | speed, when | ranks)

    def _judge_link(self, communication_s: Sequence[float]) -> None:
        """The rank that waits least waits for the link alone; the others also wait for that rank."""
        self._window.append((min(communication_s), self.last_seconds))
        if len(self._window) >= 5 and (total_s := sum(seconds for _, seconds in self._window)) >= _LINK_WINDOW_S:
            share = sum(waited for waited, _ in self._window) / total_s
            self._window.clear()
            if share > _SLOW_LINK_SHARE:
                advice = self._engine.communication_advice()
                self.note("communication", f"Training waits for communication for {share:.0%} of its time. {advice}")
