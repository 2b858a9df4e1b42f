"""One rank's process: the job that it runs, what it reports, and the handle by which its node controls it."""

import contextlib
import faulthandler
import os
import pickle
import pkgutil
import re
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import cast

from mallam import runlog
from mallam.config import RunConfig
from mallam.lease import Fence

from ..outcomes import Outcome
from ..recovery.restarts import STEPPING, Heartbeat

NODE_PID = "MALLAM_NODE_PID"
_HEARTBEAT_S = 0.25


@dataclass(frozen=True)
class Task:
    """What the user asked for."""

    config: RunConfig
    profile: tuple[int, int] | None = None
    entry: str | None = None
    """`module:function`, to run in place of `loop.run_rank`. The drill and the tests inject their faults with it."""


@dataclass(frozen=True)
class Job:
    """One attempt at the task."""

    task: Task
    fence: Fence

    def run(self, state: "RankState") -> Outcome:
        """Trains in this process, as the rank that the environment names."""
        from ..loop import run_rank

        if self.task.entry:
            return cast(Outcome, pkgutil.resolve_name(self.task.entry)(self, state))
        return run_rank(self, state)


class RankState:
    """What a rank is doing. The training thread writes it, and the thread that sends heartbeats reads it."""

    def __init__(self) -> None:
        self.stop_requested = False
        """Only a request: the ranks agree on a step, then save."""
        self.save_in_flight = False
        self.step = 0
        self.phase = "starting"
        self._loss: float | None = None
        self._first_step_s = 0.0
        self._step_seconds: deque[float] = deque(maxlen=16)
        self.tick()

    def request_stop(self, *_: object) -> None:
        self.stop_requested = True

    def tick(self) -> None:
        """Notes a sign of progress."""
        self._progressed = time.monotonic()

    def enter(self, phase: str) -> None:
        self.tick()
        self.phase = phase

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before = self.phase
        self.enter(phase)
        yield
        self.enter(before)

    def stepped(self, step: int, loss: float, seconds: float) -> None:
        if self.phase == STEPPING:
            self._step_seconds.append(seconds)
        else:  # it includes compiling, so it sets the deadline of the second step only
            self._first_step_s = seconds
        self.step, self._loss = step, loss
        self.enter(STEPPING)

    def heartbeat(self) -> Heartbeat:
        step_s = max(self._step_seconds.copy(), default=self._first_step_s)
        return Heartbeat(self.step, self.phase, time.monotonic() - self._progressed, step_s, self._loss)


def main(connection: Connection, request: bytes) -> None:
    """The life of a rank's process, from the moment that the fork server has forked it."""
    environment, job = pickle.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    state, outcome = RankState(), Future[Outcome]()
    signal.signal(signal.SIGTERM, state.request_stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=_send_heartbeats, args=(connection, state, outcome), daemon=True).start()
    try:
        _write_output_to_log(job)
        outcome.set_result(job.run(state))
    except BaseException as error:
        traceback.print_exc()
        outcome.set_result(Outcome.of(error, int(os.environ["RANK"])))
    while True:  # The launcher ends the group. Leaving now would break collectives that others are still in.
        time.sleep(60)


def _send_heartbeats(connection: Connection, state: RankState, outcome: Future[Outcome]) -> None:
    try:
        while not wait([outcome], _HEARTBEAT_S).done:
            connection.send(state.heartbeat())
        connection.send(state.heartbeat())
        connection.send(outcome.result())
    except OSError:
        os._exit(1)


def _write_output_to_log(job: Job) -> None:
    folder = runlog.folder(job.task.config.run_dir) / "logs"
    folder.mkdir(exist_ok=True)
    with (folder / f"rank-{os.environ['RANK']}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    print(f"== attempt {job.fence.attempt}, process {os.getpid()}", flush=True)
    faulthandler.enable()


@dataclass(frozen=True)
class RankStatus:
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    silent_s: float = 0.0
    outcome: Outcome | None = None


class RankProcess:
    """Starts, watches and kills one rank's process, through the fork server at `server`."""

    def __init__(self, server: str, job: Job, rank: int, environment: Mapping[str, str]) -> None:
        self.rank = rank
        self._status, self._heard, self._oom_kills = RankStatus(), time.monotonic(), _oom_kills()
        self._connection: Connection | None = None
        variables = {**os.environ, **environment, "RANK": str(rank), NODE_PID: str(os.getpid())}
        try:
            self._connection = Client(server, "AF_UNIX")
            self._connection.send_bytes(pickle.dumps((variables, job)))  # the forked child gives it to `main`
        except OSError as error:
            self._ended(Outcome("crashed", f"The rank could not be started: {error}", rank))

    def status(self) -> RankStatus:
        while self._connection and self._connection.poll():
            self._receive(self._connection)
        return replace(self._status, silent_s=time.monotonic() - self._heard)

    def request_stop(self) -> None:
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.send(int(signal.SIGTERM))

    def kill(self) -> None:
        """Closes the connection. The fork server then kills the rank, and forks no other until its memory is free."""
        if self._connection:
            self._connection.close()
        self._connection = None

    def _receive(self, connection: Connection) -> None:
        try:
            message = connection.recv()
        except (EOFError, OSError, pickle.UnpicklingError):
            self._ended(Outcome("crashed", "The fork server, which starts the ranks, ended.", self.rank))
            return
        self._heard = time.monotonic()
        if isinstance(message, int):
            self._ended(outcome_of_exit(message, self.rank, _oom_kills() > self._oom_kills))
        else:
            self._status = replace(
                self._status, **{"heartbeat" if isinstance(message, Heartbeat) else "outcome": message}
            )

    def _ended(self, outcome: Outcome) -> None:
        self.kill()
        self._status = replace(self._status, outcome=self._status.outcome or outcome)


def outcome_of_exit(code: int, rank: int, memory_ran_out: bool) -> Outcome:
    """A kill from outside is an eviction, unless the kernel made it: that one would come back for ever."""
    if code == -signal.SIGKILL and memory_ran_out:
        advice = "Lower train.micro_batch, or use more memory or more machines."
        return Outcome("crashed", f"Rank {rank} was killed as its machine ran out of memory. {advice}", rank)
    if code in (-signal.SIGKILL, -signal.SIGTERM):
        return Outcome("killed", f"Rank {rank} was killed.", rank)
    how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    message = f"Rank {rank} {how}. Its output is in train/logs/rank-{rank}.log."
    return Outcome("crashed", message, rank, secondary=code == -signal.SIGABRT)  # NCCL and gloo abort when a peer goes


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
