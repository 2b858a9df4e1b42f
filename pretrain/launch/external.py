"""`mallam train` as one rank of a group that torchrun or Slurm started, and that they restart.

Rank 0 holds the lease. After a failure every rank exits with status 75, and at the next start rank 0 applies the
restart policy to the log. Any other status is the same on all ranks, since srun reports only the highest.
"""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch.distributed as dist

from mallam import runlog
from mallam.console import warn
from mallam.errors import UserError
from mallam.lease import Lease, LeaseLost

from ..group import HostGroup, join_process_group
from ..outcomes import Outcome, Paused
from ..recovery.restarts import find_stall, reason_to_give_up
from .monitor import Monitor, monitoring, stop_signals
from .rank import Job, RankState, Task

_SLURM = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS", "LOCAL_RANK": "SLURM_LOCALID"}
_WATCH_S = 0.1


def train_as_rank(task: Task, prepare: Callable[[Lease], None]) -> None:
    for ours, theirs in _SLURM.items():
        if theirs in os.environ:
            os.environ.setdefault(ours, os.environ[theirs])
    if "MASTER_ADDR" not in os.environ:
        raise UserError("Set MASTER_ADDR to the name of the first node, so that the ranks can find each other.")
    os.environ.setdefault("MASTER_PORT", "29500")
    if task.config.train.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _ExternalRank(task).run(prepare)


class _ExternalRank:
    def __init__(self, task: Task) -> None:
        self._task, self._rules = task, task.config.train.recovery
        self._state = RankState()
        self._monitor: Monitor | None = None
        self._job: Job | None = None

    def run(self, prepare: Callable[[Lease], None]) -> None:
        with self._watched():  # a rank that never comes would hold the others for a day
            join_process_group(self._task.config.train.device)
            group = HostGroup()
        for number in stop_signals():
            signal.signal(number, self._state.request_stop)
        with contextlib.ExitStack() as leaving, contextlib.ExitStack() as leading:
            outcome = group.from_leader(lambda: self._take_the_lead(leading, prepare)) or self._train(group)
            # The others wait for rank 0's last writes, since torchrun and srun may end it once one of them has exited.
            leaving.callback(dist.destroy_process_group)
            leaving.callback(group.close)
            outcome.raise_if_final()

    def _take_the_lead(self, stack: contextlib.ExitStack, prepare: Callable[[Lease], None]) -> Outcome | None:
        """Takes the lease and prepares the run. Returns the reason not to train, if there is one."""
        try:
            self._monitor = stack.enter_context(monitoring(self._task.config))
            if reason := reason_to_give_up(self._monitor.events, self._rules.max_crashes):
                return Outcome("gave_up", reason)
            prepare(self._monitor.lease)
        except Exception as error:
            outcome = Outcome.of(error)
            return replace(outcome, kind="gave_up") if outcome.is_failure else outcome
        return None

    def _train(self, group: HostGroup) -> Outcome:
        """Returns an outcome that all ranks share. After a failure it raises `Paused` instead."""
        try:
            with self._watched():
                while (outcome := self._attempt(group)).kind == "rolled_back":
                    if self._monitor:
                        self._monitor.lease.advance()
        except Exception as error:
            outcome = Outcome.of(error, group.rank)
            if not outcome.is_failure and group.all_arrive(self._rules.node_seconds):
                return outcome
            if outcome.secondary:
                self._log_failure(Outcome("lost", outcome.message))
                raise Paused("interrupted", "Another rank failed.") from error
            traceback.print_exc()
            self._log_failure(replace(outcome, kind="crashed"))
            raise Paused("interrupted", f"Rank {group.rank} failed.") from error
        if outcome.kind != "evicted":
            return outcome
        return group.from_leader(lambda: self._monitor and self._monitor.request) or replace(
            outcome, kind="interrupted"
        )

    def _attempt(self, group: HostGroup) -> Outcome:
        self._state.enter("starting")
        if monitor := self._monitor:
            monitor.log("launch", workers=group.size, gpus=group.size if "nccl" in dist.get_backend() else 0)
        fence = group.from_leader(lambda: monitor.lease.fence if monitor else None)
        assert fence
        self._job = Job(self._task, fence)
        outcome = self._job.run(self._state)
        if monitor:
            monitor.step = self._state.step
        return outcome

    def _log_failure(self, failure: Outcome) -> None:
        """Logs a crash of this rank, or else the attempt's first report of a failure."""
        if self._job is None or (failure.kind == "lost" and not self._monitor):
            return
        run_dir, attempt = self._task.config.run_dir, self._job.fence.attempt
        with contextlib.suppress(OSError):
            recent = runlog.read_tail(runlog.folder(run_dir) / runlog.EVENTS, 10)
            if failure.kind == "crashed" or not any((e["event"], e["attempt"]) == ("failure", attempt) for e in recent):
                fields = {"step": self._state.step, "kind": failure.kind, "rank": failure.rank}
                runlog.log_event(run_dir, "failure", attempt, **fields, error=failure.message)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._state.tick()
        over = threading.Event()
        thread = threading.Thread(target=self._watch, args=(over,), name="watch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _watch(self, over: threading.Event) -> None:
        while not over.wait(_WATCH_S):
            heartbeat = self._state.heartbeat()
            # A rank sees only itself, and in a step it may be waiting for another rank's save.
            stall_s = self._rules.slow_seconds if self._state.save_in_flight else self._rules.stall_seconds
            if stall := find_stall({0: heartbeat}, {0: 0.0}, stall_s, self._rules.slow_seconds):
                self._exit_stalled(stall)
            if self._monitor:
                with contextlib.suppress(LeaseLost):  # the training thread meets it too, or the attempt is changing
                    self._monitor.check(heartbeat)
                if self._monitor.request:
                    self._state.request_stop()

    def _exit_stalled(self, stall: Outcome) -> None:
        """A group that never formed has no log in which to count its failures, so it does not ask for a restart."""
        try:
            self._log_failure(stall)
            if self._monitor:
                self._monitor.announcer.flush()
            warn(stall.message if self._job else f"{stall.message} Check that every rank started and reaches rank 0.")
        finally:
            os._exit(runlog.EXIT_STATUS["interrupted" if self._job else "gave_up"])
