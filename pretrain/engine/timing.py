"""Divides a rank's time into compute and communication, counts collectives, and measures the link between ranks."""

import contextlib
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

_BUSY, _BLOCKED = "busy", "blocked"


class StepTimer:
    """Times spans of a step. On a GPU the marks are CUDA events, which are read only once the step is over."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device.type == "cuda"
        self._open: set[str] = set()
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: list[tuple[str, Any, Any]] = []
        self._calls: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """Marks the engine's work. Collectives outside it are not counted."""
        return self._span(_BUSY)

    @contextlib.contextmanager
    def collective(self, kind: str, size: int | None) -> Iterator[None]:
        """Times a collective over `size` bytes or, with no size, the wait for one that began earlier."""
        if size is not None and _BUSY in self._open:
            self._calls[kind] += 1
            self._bytes[kind] += size
        overlapped = self._gpu and torch.cuda.current_stream() != torch.cuda.default_stream()
        with self._span(kind), contextlib.nullcontext() if overlapped else self._span(_BLOCKED):
            yield

    def blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a call in which computing waits for collectives that run on other CUDA streams."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._span(_BLOCKED):
                return function(*args, **kwargs)

        return timed

    def take(self) -> dict[str, Any]:
        """Returns the times and counts since the last call."""
        for name, start, end in self._events:
            end.synchronize()
            self._seconds[name] += start.elapsed_time(end) / 1000
        seconds = self._seconds
        taken = {
            "compute_s": round(max(0.0, seconds[_BUSY] - seconds[_BLOCKED]), 6),
            "communication_s": round(seconds[_BLOCKED], 6),
            "collectives": {
                kind: {"calls": calls, "bytes": self._bytes[kind], "seconds": round(seconds[kind], 6)}
                for kind, calls in sorted(self._calls.items())
            },
        }
        for record in (self._events, self._seconds, self._calls, self._bytes):
            record.clear()
        return taken

    @contextlib.contextmanager
    def _span(self, name: str) -> Iterator[None]:
        if name in self._open or (name != _BUSY and _BUSY not in self._open):
            yield
            return
        self._open.add(name)
        start = self._mark()
        try:
            yield
        finally:
            self._open.discard(name)
        if self._gpu:
            self._events.append((name, start, self._mark()))
        else:
            self._seconds[name] += self._mark() - start

    def _mark(self) -> Any:
        if not self._gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def link_speed(device: torch.device) -> float:
    """Measures the bytes a second that pass through the slowest link in an all-gather that nothing overlaps."""
    ranks, repeats = dist.get_world_size(), 3
    part = torch.zeros((2**28 if device.type == "cuda" else 2**23) // ranks, dtype=torch.uint8, device=device)
    whole = part.new_empty(ranks * len(part))
    seconds = []
    for _ in range(1 + repeats):  # the first also connects the ranks
        began = time.perf_counter()
        dist.all_gather_into_tensor(whole, part)
        whole[-1].item()
        seconds.append(time.perf_counter() - began)
    return (whole.nbytes - part.nbytes) / statistics.median(seconds[1:])
