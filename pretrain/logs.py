"""What the ranks write about training: a row for each step, events, and the profiler's trace."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import torch

from mallam import runlog
from mallam.files import atomic_file

from .engine import Engine
from .group import HostGroup
from .launch.rank import Job, RankState, Task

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


class Profiler:
    """`--profile A:B`: writes one trace of those steps, with every rank in it, for Perfetto."""

    def __init__(self, task: Task, group: HostGroup, rank: RankState, log: Callable[..., None]) -> None:
        self._first, self._last = task.profile or (0, -1)
        self._path = runlog.folder(task.config.run_dir) / f"profile-{self._first}-{self._last}.json"
        self._group, self._rank, self._log = group, rank, log
        self._running: torch.profiler.profile | None = None

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        if not self._first <= step <= self._last:
            yield
            return
        if self._running is None:
            with self._rank.during("profiling"):
                self._running = torch.profiler.profile()
                self._running.start()
        with torch.profiler.record_function(f"step {step}"):
            yield
        if step == self._last:
            self.finish()

    def finish(self) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        with self._rank.during("profiling"):
            running.stop()
            part = self._path.with_suffix(f".rank-{self._group.rank}")
            running.export_chrome_trace(str(part))
            parts = self._group.gather(part)
            self._group.from_leader(lambda: merge_traces(parts, self._path))
            self._log("profile", file=self._path.name)


def merge_traces(parts: Sequence[Path], path: Path) -> None:
    """Merges a rank at a time, so that 80 of them fit in memory."""
    with atomic_file(path) as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
        first_base = None
        for rank, part in enumerate(parts):
            trace = orjson.loads(part.read_bytes())
            base = trace.get("baseTimeNanoseconds", 0)
            first_base = base if first_base is None else first_base
            events = _as_rank(trace["traceEvents"], rank, (base - first_base) / 1000)
            file.write(b"," * (rank > 0) + orjson.dumps(events)[1:-1])
        file.write(b"]}")
    for part in parts:
        part.unlink()


def _as_rank(events: list[dict[str, Any]], rank: int, shift_us: float) -> list[dict[str, Any]]:
    """One process for the rank, with its threads and GPU streams as lanes, and ids that no other rank has."""
    kept = [{"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}]
    for event in events:
        if event["name"].startswith("process_") or not isinstance(event.get("tid"), int):
            continue
        event |= {"pid": rank, "ts": event.get("ts", 0) + shift_us}
        if "id" in event:
            event["id"] = (rank << 32) + event["id"]
        kept.append(event)
    return kept
