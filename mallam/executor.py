"""Where the data stages' work runs: in threads or processes on this machine, or on Ray."""

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from .allocator import keep_freed_memory
from .console import warn
from .errors import RunError

if TYPE_CHECKING:
    from .config import RunConfig
    from .ray_runtime import ClusterView

Task = TypeVar("Task")
Result = TypeVar("Result")
# One task at work and one waiting keep a worker busy, and bound the memory that tasks hold.
_TASKS_PER_WORKER = 2
_LATE_S = 10.0


def usable_cores() -> int:
    from loky import cpu_count  # it also knows a container's quota

    return int(cpu_count())


class Executor:
    """Runs the tasks one by one, in this thread."""

    workers = 1

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """The results in the tasks' order. Tasks are drawn only as workers come free."""
        return map(function, tasks)


def _ordered(submit: Callable[[Any], Any], wait: Callable[[Any], Any], tasks: Iterable[Any], ahead: int) -> Any:
    pending: deque[Any] = deque()
    for task in tasks:
        pending.append(submit(task))
        del task
        if len(pending) >= ahead:
            yield wait(pending.popleft())
    while pending:
        yield wait(pending.popleft())


class _PoolExecutor(Executor):
    def __init__(self, pool: Any, workers: int) -> None:
        self._pool, self.workers = pool, workers

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        remaining = iter(tasks)
        first = deque(itertools.islice(remaining, 2))
        if len(first) < 2:  # not worth starting a worker
            yield from map(function, first)
            return
        everything = itertools.chain((first.popleft() for _ in range(2)), remaining)
        try:
            yield from _ordered(
                lambda task: self._pool.submit(function, task),
                lambda future: future.result(),
                everything,
                self.workers * _TASKS_PER_WORKER,
            )
        except BrokenExecutor as error:
            raise RunError(
                "A worker process died, perhaps for lack of memory. Run the same command again, with a lower "
                f"executor.workers if it recurs: finished parts are kept. ({error})"
            ) from error


class _RayExecutor(Executor):
    def __init__(self, workers: int | None, cluster: "ClusterView") -> None:
        self._limit, self._cluster = workers, cluster

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        import ray

        self.workers = self._limit or max(int(ray.cluster_resources().get("CPU", 1)), 1)
        # A task lost with its node runs again elsewhere; one that raises does not.
        remote = ray.remote(num_cpus=1, max_retries=20, scheduling_strategy="SPREAD")(_apply)
        shared = ray.put(function)
        ahead = self._limit or self.workers * _TASKS_PER_WORKER
        try:
            yield from _ordered(lambda task: remote.remote(shared, task), self._result, tasks, ahead)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error

    def _result(self, future: Any) -> Any:
        """Waits for a task. While it is late, the nodes are probed, and the user is told what holds it up."""
        import ray

        probed: set[str] = set()
        told = None
        while not ray.wait([future], timeout=_LATE_S)[0]:
            if (reason := self._cluster.reason_to_wait(probed)) and reason != told:
                warn(f"Waiting for {reason}. Unfinished tasks will run again; finished parts are kept.")
            told, probed = reason, set(self._cluster.nodes)
            for node in probed:
                self._cluster.suspect(node)
        return ray.get(future)


def _apply(function: Callable[[Task], Result], task: Task) -> Result:
    return function(task)


def _start_worker(parent: int) -> None:
    def end_with_parent() -> None:  # or the workers of a killed command would stay for ever
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    keep_freed_memory()
    threading.Thread(target=end_with_parent, daemon=True).start()


@contextlib.contextmanager
def local_executor(workers: int | None = None, threads: bool = False) -> Iterator[Executor]:
    """This machine's cores. Choose `threads` for work that releases the GIL: they start at no cost."""
    workers = workers or usable_cores()
    if workers == 1:
        yield Executor()
    elif threads:
        with ThreadPoolExecutor(workers) as thread_pool:
            yield _PoolExecutor(thread_pool, workers)
    else:
        # Unlike multiprocessing, loky needs no `__main__` guard in a user's script, and never forks threads.
        from loky import ProcessPoolExecutor

        single = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
        pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),), env=single)
        try:
            yield _PoolExecutor(pool, workers)
        finally:
            pool.shutdown(kill_workers=True)


@contextlib.contextmanager
def open_executor(config: "RunConfig", threads: bool = False) -> Iterator[Executor]:
    """The executor that a run's config asks for."""
    if config.executor.kind == "local":
        with local_executor(config.executor.workers, threads) as executor:
            yield executor
    else:
        from .ray_runtime import ClusterView, connected

        with connected(config.ray.address), contextlib.closing(ClusterView(_LATE_S)) as cluster:
            yield _RayExecutor(config.executor.workers, cluster)
