"""Loads batches ahead of time, with one thread, and with more only while storage is slow."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from .batch import Batch, Rows, Sample
from .order import DataOrder
from .placement import Ints
from .reader import Shard, Shards, Split

# Several batches are read in one round: the order is computed once, and slow reads can overlap.
# Rounds double up to this size, so that the first batch waits for its own shards alone.
_ROUND_TOKENS = 1 << 22
_ROUND_SAMPLES = 1024
_CLOSING_SECONDS = 2  # a read from a hung volume never ends
# A cached read takes microseconds, and handing it to a thread would cost more than doing it. Reads are timed in
# runs that double up to this size. A busy processor delays one now and then, which more threads would not fix.
_RUN_SAMPLES, _SLOW_RUN_SECONDS, _SLOW_RUNS = 32, 0.0005, 4
# Waking the consumer costs about as much as reading a batch, so batches that come this quickly go together.
_HOLD_SECONDS = 0.001


class OrderedSamples:
    """All sources' training shards, addressed by the run's sample numbers."""

    def __init__(self, shards: Shards, order: DataOrder) -> None:
        splits = [shards.sources[name].train for name in order.names]
        files = [file for split in splits for file in split.files]
        self.split = Split(files, shards.context, shards.vocabulary, splits[0].reader)
        self._order, self._firsts = order, np.cumsum([0, *map(len, splits)])

    def indices(self, samples: npt.ArrayLike) -> Ints:
        source, index = self._order.locate(samples)
        indices: Ints = self._firsts[source] + index
        return indices


def rank_samples(first: int, global_batch: int, rank: int = 0, ranks: int = 1) -> Iterator[range]:
    """One rank's share of each global batch, from sample `first` on. Shares differ by at most one sample."""
    low, high = global_batch * rank // ranks, global_batch * (rank + 1) // ranks
    return (range(start + low, start + high) for start in itertools.count(first, global_batch))


def _pinned_batches() -> Callable[[Rows], Batch]:
    """A new thread starts on GPU 0, where pinning would leave a context for every rank."""
    import torch

    if not torch.cuda.is_available():
        return Rows.batch
    device = torch.cuda.current_device()

    def collate(rows: Rows) -> Batch:
        with torch.cuda.device(device):
            return rows.batch(pin=True)

    return collate


class _Reading:
    """One round's samples, read on this thread until that turns out slow. A damaged one raises in its own turn."""

    def __init__(self, shards: list[Shard], rows: list[int], reader: type[Shard], pool: ThreadPoolExecutor) -> None:
        self._shards, self._rows, self._read, self._pool = shards, rows, reader.read, pool
        self._done = self._slow_runs = 0
        self._fetched: Iterator[Sample] | None = None

    def take(self, count: int) -> list[Sample]:
        samples: list[Sample] = []
        while len(samples) < count and self._fetched is None:
            samples += self._timed_run(min(count - len(samples), self._done or 1, _RUN_SAMPLES))
        if self._fetched is not None:
            samples += itertools.islice(self._fetched, count - len(samples))
        return samples

    def _timed_run(self, count: int) -> list[Sample]:
        run, started = slice(self._done, self._done + count), time.perf_counter()
        samples = list(map(self._read, self._shards[run], self._rows[run]))
        self._done += count
        self._slow_runs += time.perf_counter() - started > _SLOW_RUN_SECONDS
        if self._slow_runs == _SLOW_RUNS:
            self._fetched = self._pool.map(Shard.fetch, self._shards[self._done :], self._rows[self._done :])
        return samples


class Loader:
    """Yields a Batch for each list of sample numbers in `plan`. Close it, or use it in a `with` block.

    `collate` turns Rows into what is yielded, on the loader's thread. `pin_memory` is for CUDA.
    """

    def __init__(
        self,
        shards: Shards,
        order: DataOrder,
        plan: Iterable[Sequence[int]],
        *,
        pin_memory: bool = False,
        collate: Callable[[Rows], Any] | None = None,
        prefetch: int = 8,
        threads: int = 32,
    ) -> None:
        self.waited_seconds = 0.0
        """How long the consumer has waited for batches, in all."""
        self._samples, self._plan = OrderedSamples(shards, order), iter(plan)
        self._collate = collate or (_pinned_batches() if pin_memory else Rows.batch)
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # as a semaphore, but in C
        for _ in range(prefetch):
            self._room.put(None)
        self._pool = ThreadPoolExecutor(threads, "shard-reader")
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._produce, name="loader", daemon=True)
        self._thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        started = time.perf_counter()
        item = self._ready.get()
        self.waited_seconds += time.perf_counter() - started
        if isinstance(item, BaseException):
            self._ready.put(item)
            raise item
        self._room.put(None)
        return item  # type: ignore[no-any-return]

    def close(self) -> None:
        self._closed.set()
        self._room.put(None)
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._thread.join(_CLOSING_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _produce(self) -> None:
        # Once it has freed a block this large, glibc reuses batches' memory instead of faulting it in anew.
        np.empty(30 << 20, np.uint8)
        try:
            served = 0
            while not self._closed.is_set() and (lists := self._next_round(served)):
                self._serve(lists)
                served += sum(map(len, lists))
            self._ready.put(StopIteration())
        except BaseException as error:
            self._ready.put(error)

    def _serve(self, lists: list[Sequence[int]]) -> None:
        split, numbers = self._samples.split, list(itertools.chain.from_iterable(lists))
        reading = _Reading(*split.open(self._samples.indices(numbers), self._pool.map), split.reader, self._pool)
        held, due = [], time.perf_counter() + _HOLD_SECONDS
        try:
            for count in map(len, lists):
                rows = split.stack(reading.take(count))
                self._room.get()
                if self._closed.is_set():
                    return
                held.append(self._collate(rows))
                if self._room.empty() or time.perf_counter() > due:
                    self._hand_over(held)
                    due = time.perf_counter() + _HOLD_SECONDS
        finally:
            self._hand_over(held)

    def _hand_over(self, batches: list[Any]) -> None:
        for batch in batches:
            self._ready.put(batch)
        batches.clear()

    def _next_round(self, most: int) -> list[Sequence[int]]:
        lists, room = [], min(max(_ROUND_TOKENS // self._samples.split.context, 32), _ROUND_SAMPLES, most)
        for numbers in self._plan:
            lists.append(numbers)
            if (room := room - max(len(numbers), 1)) <= 0:
                break
        return lists
