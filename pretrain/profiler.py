"""`mallam train --profile`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson
import torch

from mallam import runlog
from mallam.files import atomic_file

from .group import HostGroup
from .launch.rank import RankState, Task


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
