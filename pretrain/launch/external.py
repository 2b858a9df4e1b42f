"""`mallam train` as one rank of a group that torchrun or Slurm started, with no Ray.

Rank 0 also does the driver's housekeeping. Restarting after a failure is left to the launcher, so a rank that
fails or is stuck exits.
"""

import contextlib
import gc
import os
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from mallam import runlog
from mallam.console import harmless_writes, warn
from mallam.errors import UserError
from mallam.lease import Lease, LeaseLost

from ..outcomes import Paused
from ..recovery.restarts import Failure
from ..recovery.stalls import find_stall
from .driver import train_lease
from .messages import Ending, Job, Task
from .overseer import Overseer, overseeing
from .rank import result_of_error
from .supervisor import raise_if_hopeless
from .terminal import heeds_hangups
from .vitals import Vitals

if TYPE_CHECKING:
    from ..worker.team import Team

_SLURM = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS", "LOCAL_RANK": "SLURM_LOCALID"}
_LOOK_S = 0.1


def is_a_rank() -> bool:
    """Whether a launcher started this process. One task under srun is just a place to run the driver."""
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys() or int(os.environ.get(_SLURM["WORLD_SIZE"], 1)) > 1


def is_a_restart() -> bool:
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def train_as_rank(task: Task, prepare: Callable[[Lease], None]) -> None:
    with _watched(task, Vitals(), None):  # a rank that never comes would hold the others for a day
        team = _join_group(task)
    vitals = Vitals()
    vitals.take_notices()
    with contextlib.ExitStack() as stack:
        lease, overseer = None, None
        if team.leads:
            lease = stack.enter_context(train_lease(task.config))
            overseer = stack.enter_context(overseeing(task.config, lease))
            prepare(lease)
        else:
            signal.signal(signal.SIGINT, signal.getsignal(signal.SIGTERM))
            if heeds_hangups():
                signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
        with _watched(task, vitals, overseer), _explaining_failure(overseer):
            while (ending := _attempt(task, team, vitals, lease)).outcome == "rolled_back":
                gc.collect()  # the last attempt's engine
                if lease:
                    lease.advance()
        raise_if_hopeless(ending)
        wish = team.from_leader(lambda: overseer.wish if overseer else None)
        team.leave()
        if ending.outcome == "paused":
            raise Paused(*wish or ("interrupted", "A worker was told to go."))


def _join_group(task: Task) -> "Team":
    for ours, theirs in _SLURM.items():
        if theirs in os.environ:
            os.environ.setdefault(ours, os.environ[theirs])
    if "MASTER_ADDR" not in os.environ:
        raise UserError("Set MASTER_ADDR to the name of the first node, so that the ranks can find each other.")
    os.environ.setdefault("MASTER_PORT", "29500")
    if task.config.train.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from ..engine import start_process_group
    from ..worker.team import TIMEOUT, Team

    start_process_group(TIMEOUT.total_seconds())
    return Team()


def _attempt(task: Task, team: "Team", vitals: Vitals, lease: Lease | None) -> Ending:
    import torch

    if lease:
        gpus = team.size if torch.cuda.is_available() else 0
        runlog.log_event(task.config.run_dir, "launch", lease.attempt, workers=team.size, gpus=gpus)
    vitals.enter("starting")
    fence = team.from_leader(lambda: lease.fence if lease else None)
    assert fence
    ending: Ending = pkgutil.resolve_name(task.entry)(Job(task, fence), vitals)
    return ending


@contextlib.contextmanager
def _explaining_failure(overseer: Overseer | None) -> Iterator[None]:
    """Only the rank at fault shows a traceback. The others ask to be started again."""
    try:
        yield
    except Exception as error:
        failure = result_of_error(error, int(os.environ["RANK"]))
        if isinstance(failure, Failure) and overseer:
            kind, rank = ("lost", None) if failure.echo else (failure.kind, failure.rank)
            overseer.log("failure", step=overseer.step, kind=kind, rank=rank, error=failure.error)
        if isinstance(failure, Failure) and failure.echo:
            raise Paused("interrupted", "Another rank failed.") from error
        raise


@contextlib.contextmanager
def _watched(task: Task, vitals: Vitals, overseer: Overseer | None) -> Iterator[None]:
    over = threading.Event()
    thread = threading.Thread(target=_watch, args=(task, vitals, overseer, over), name="watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    if overseer:
        overseer.step = vitals.step


def _watch(task: Task, vitals: Vitals, overseer: Overseer | None, over: threading.Event) -> None:
    rules = task.config.train.recovery
    while not over.wait(_LOOK_S):
        pulse = vitals.pulse()
        # A rank sees only itself, and in a step it may be waiting for another rank's save.
        deadline = rules.slow_seconds if vitals.save_in_flight else rules.stall_seconds
        if stall := find_stall({0: pulse}, {0: 0.0}, deadline, rules.slow_seconds):
            with harmless_writes():
                warn(stall.error)
            if overseer:
                overseer.log("failure", step=pulse.step, kind=stall.kind, rank=None, error=stall.error)
                overseer.tell_all()
            os._exit(runlog.EXIT_STATUS["interrupted"])
        if overseer:
            try:
                overseer.look(pulse)
            except LeaseLost:
                continue  # the training thread meets it too, or the attempt is just changing
            vitals.noticed = vitals.noticed or overseer.wish is not None
