"""The launcher: the one layer that restarts ranks. It finds workers, starts an attempt, and acts on its outcome."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

from mallam.lease import Lease

from ..outcomes import GaveUp, Outcome
from ..recovery.restarts import Heartbeat, find_stall, reason_to_give_up, root_cause
from .monitor import Monitor, monitoring
from .rank import Job, RankStatus, Task
from .ray_workers import ray_workers
from .workers import LocalWorkers, WorkerGroup, most_workers

_POLL_S = 0.05
_HEARTBEAT_DELAY_S = 2.0
_WAIT_LOG_S = 30.0  # each wait event is a notification, and a shared cluster's room changes often


def supervise(task: Task, prepare: Callable[[Lease], None]) -> None:
    """Trains until the last step is saved. Any other end is an exception. `prepare` runs once, under the lease."""
    with monitoring(task.config) as monitor, contextlib.ExitStack() as stack:
        prepare(monitor.lease)
        if task.config.train.launcher == "local":
            workers: WorkerGroup = LocalWorkers(task.config.train)
        else:
            workers = stack.enter_context(ray_workers(task.config, monitor))
        stack.callback(workers.release)
        Launcher(task, monitor, workers).run()


class Launcher:
    def __init__(self, task: Task, monitor: Monitor, workers: WorkerGroup) -> None:
        self._task, self._monitor, self._workers = task, monitor, workers
        self._wanted, self._rules = task.config.train.workers, task.config.train.recovery
        self._had_workers = time.monotonic()

    def run(self) -> None:
        monitor, previous = self._monitor, None
        while True:
            size = self._wait_for_workers()
            if previous is not None:
                monitor.lease.advance()
            monitor.log("launch", workers=size, gpus=size if self._workers.gpus else 0)
            if previous not in (None, size):
                monitor.log("resize", step=monitor.step, before=previous, after=size)
            previous = size

            self._workers.start(Job(self._task, monitor.lease.fence), size)  # each rank calls `Job.run`
            outcome = self._watch(size)
            self._workers.stop()

            if outcome.kind == "done":
                return
            outcome.raise_if_final()
            if outcome.is_failure:
                monitor.log("failure", step=monitor.step, kind=outcome.kind, rank=outcome.rank, error=outcome.message)
                if reason := reason_to_give_up(monitor.events, self._rules.max_crashes):
                    raise GaveUp(reason)

    def _wait_for_workers(self) -> int:
        need, logged, logged_at = self._wanted.min, None, -math.inf
        while True:
            self._monitor.check()
            if self._monitor.request:
                self._monitor.request.raise_if_final()
            have = self._workers.capacity()
            if time.monotonic() - self._had_workers > 60 * self._rules.wait_minutes:
                raise GaveUp(
                    f"Waited {self._rules.wait_minutes:g} minutes for {need} workers, and {have} were free. Add "
                    "nodes, lower train.workers or raise train.recovery.wait_minutes; the same command resumes."
                )
            if have >= need:
                return min(have, most_workers(self._wanted, self._workers.gpus) or have)
            if logged is None:
                self._workers.release()  # two runs that each held a part of a cluster would wait for each other
            if have != logged and time.monotonic() - logged_at > _WAIT_LOG_S:
                self._monitor.log("wait", have=have, need=need)
                logged, logged_at = have, time.monotonic()
            time.sleep(_POLL_S)

    def _watch(self, size: int) -> Outcome:
        """Follows one attempt to its end."""
        began = requested_at = no_failure_at = no_spare_at = time.monotonic()
        request: Outcome | None = None
        while True:
            statuses, now = self._workers.poll(request_stop=request is not None), time.monotonic()
            beats = [statuses[rank].heartbeat for rank in sorted(statuses)]
            outcomes = [status.outcome for status in statuses.values() if status.outcome]
            failures = [outcome for outcome in outcomes if outcome.kind in ("lost", "killed", "crashed")]
            # A rank that fails reports its step at once. The others lag, and would make equal crashes seem progress.
            self._monitor.check(max(beats, key=lambda beat: beat.step, default=None))
            if any(beat != Heartbeat() for beat in beats):
                self._had_workers = now
            if not (any(beat.loss is not None for beat in beats) and self._has_spare_workers(size)):
                no_spare_at = now
            if request is None:
                request, requested_at = self._reason_to_stop(spare_s=now - no_spare_at), now

            if hopeless := [outcome for outcome in outcomes if outcome.kind in ("refused", "gave_up")]:
                return hopeless[0]
            if (last := statuses.get(0, RankStatus()).outcome) and last not in failures:  # rank 0 ends last
                return (request or last) if last.kind == "evicted" else last
            if failures:
                cause = root_cause(failures)
                # If all reports are of broken collectives, wait a little for their cause.
                if not cause.secondary or len(failures) == size or now - no_failure_at > 3 * self._rules.node_seconds:
                    return replace(cause, kind="lost") if cause.secondary and self._workers.draining() else cause
            elif stall := self._stall(statuses, now - began):
                return stall
            else:
                no_failure_at = now
            # A heartbeat from before the request proves nothing: steps may have been taken since.
            nothing_to_save = now - requested_at > _HEARTBEAT_DELAY_S and not any(beat.has_loaded for beat in beats)
            if request and (nothing_to_save or self._monitor.skip_save):
                return request
            time.sleep(_POLL_S)

    def _has_spare_workers(self, size: int) -> bool:
        return size != most_workers(self._wanted, self._workers.gpus) and self._workers.capacity() > size

    def _reason_to_stop(self, spare_s: float) -> Outcome | None:
        if self._monitor.request:
            return self._monitor.request
        if self._workers.draining():
            return Outcome("evicted", "A node is draining.")
        return Outcome("resized") if spare_s > self._rules.grow_seconds else None

    def _stall(self, statuses: dict[int, RankStatus], age_s: float) -> Outcome | None:
        if not statuses and age_s > self._rules.slow_seconds:
            return Outcome("stalled", "The workers did not start.")
        beats = {rank: status.heartbeat for rank, status in statuses.items() if not status.outcome}
        silent_s = {rank: statuses[rank].silent_s for rank in beats}
        return find_stall(beats, silent_s, self._rules.stall_seconds, self._rules.slow_seconds)
