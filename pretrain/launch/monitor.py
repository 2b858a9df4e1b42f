"""What the holder of a run's lease does beside training: it takes requests to stop, counts the budget, and reports."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mallam import runlog
from mallam.config import RunConfig
from mallam.lease import Lease, LeaseLost

from ..announcer import Announcer
from ..checkpoints import every_folder, read_lineage
from ..outcomes import HeadLost, Outcome, Paused
from ..plan.cost import Spending, cap_reached, held_spans, spending
from ..recovery.restarts import Heartbeat
from ..wandb_mirror import tracking

STOP = "stop"
"""`mallam stop` writes this file in the folder whose lease a training or a sweep holds."""
_CHECK_S = 0.25
_ALIVE_S = 60.0
SIGNALS = {
    signal.SIGINT: Outcome("ctrl_c", "Ctrl-C."),
    signal.SIGTERM: Outcome("interrupted", "SIGTERM."),
    signal.SIGHUP: Outcome("interrupted", "SIGHUP: the terminal is gone."),
}


@contextlib.contextmanager
def monitoring(config: RunConfig) -> Iterator["Monitor"]:
    """Holds the run's lease for a whole command. However the block ends, the log says how."""
    with contextlib.ExitStack() as stack:
        lease = stack.enter_context(_train_lease(config))
        stack.enter_context(clearing_stop_file(lease.folder))
        monitor = Monitor(config, lease, stack.enter_context(Announcer(config)))
        stack.enter_context(tracking(config))
        stack.enter_context(monitor.taking_signals())
        stack.push(lambda _, error, __: monitor.log_exit(error))
        yield monitor


class Monitor:
    def __init__(self, config: RunConfig, lease: Lease, announcer: Announcer) -> None:
        self.request: Outcome | None = None
        """Why the run must save and exit, if it must."""
        self.skip_save = False
        """After a second Ctrl-C: exit without saving."""
        self.step = read_lineage(config.run_dir).last_saved
        self.lease, self.announcer = lease, announcer
        self._config = config
        self._checked, self._alive = 0.0, time.monotonic()

    @property
    def events(self) -> list[runlog.Row]:
        return self.announcer.catch_up()

    def log(self, event: str, **fields: Any) -> None:
        runlog.log_event(self._config.run_dir, event, self.lease.attempt, **fields)

    def check(self, heartbeat: Heartbeat | None = None) -> None:
        """Shows progress, and four times a second checks the lease, the log, the stop file and the budget."""
        if heartbeat and heartbeat.has_loaded:
            self.step = heartbeat.step
            self.announcer.show_progress(heartbeat.step, heartbeat.loss)
        if time.monotonic() - self._checked < _CHECK_S:
            return
        self._checked = time.monotonic()
        with contextlib.suppress(OSError):  # a shared volume's passing error; each commit checks the fence itself
            self.lease.check()
        self.announcer.catch_up()
        self.request = self.request or stop_request(self.lease.folder) or self._over_budget(heartbeat)
        if self._checked - self._alive >= _ALIVE_S:
            self._alive = self._checked
            with contextlib.suppress(OSError):
                self.log("alive", **self._spent())

    def taking_signals(self) -> contextlib.AbstractContextManager[None]:
        return handling_stop_signals(self._on_signal)

    def log_exit(self, error: BaseException | None) -> None:
        if isinstance(error, LeaseLost):
            return
        outcome, message = _exit_fields(error)
        with contextlib.suppress(OSError):  # a full disk must not hide its own error
            self.log("exit", step=self.step, outcome=outcome, message=message, **self._spent())
        self.announcer.flush()

    def _on_signal(self, number: int, _: object) -> None:
        self.skip_save = number == signal.SIGINT and self.request is not None
        self.request = self.request or SIGNALS[signal.Signals(number)]

    def _over_budget(self, heartbeat: Heartbeat | None) -> Outcome | None:
        train = self._config.train
        if train.max_hours is None and train.max_cost is None:
            return None
        save_s = next((event["seconds"] for event in reversed(self.events) if event["event"] == "save"), 0.0)
        reason = cap_reached(train, self._spending(), save_s + (heartbeat.step_s if heartbeat else 0.0))
        return Outcome("budget", reason) if reason else None

    def _spending(self) -> Spending:
        return spending(held_spans(self.events, until=time.time()), self._config.train.price_per_gpu_hour)

    def _spent(self) -> dict[str, float | None]:
        spent = self._spending()
        return {"hours": spent.hours, "cost": spent.cost}


def stop_file(run_dir: Path) -> Path:
    return runlog.folder(run_dir) / STOP


def stop_request(folder: Path) -> Outcome | None:
    with contextlib.suppress(OSError):
        if STOP in os.listdir(folder):  # NFS revalidates a listing, but caches a name's absence for 60 s
            return Outcome("stopped", "`mallam stop` asked for it.")
    return None


@contextlib.contextmanager
def clearing_stop_file(folder: Path) -> Iterator[None]:
    """A request to stop applies only to the command that is running."""
    (folder / STOP).unlink(missing_ok=True)
    try:
        yield
    finally:
        (folder / STOP).unlink(missing_ok=True)


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a run to save and exit. Under nohup, SIGHUP is not one."""
    return [number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in stop_signals() if on_main_thread}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


@contextlib.contextmanager
def sighup_blocked() -> Iterator[None]:
    """Processes started in the block never get SIGHUP, which a shell sends to the whole job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _train_lease(config: RunConfig) -> Lease:
    """A lease whose attempts lie above every one on record, also in a folder that was copied without its lease."""
    logged = runlog.read_tail(runlog.folder(config.run_dir) / runlog.EVENTS, 1)
    attempts = [*(c.attempt for c in every_folder(config.run_dir)), *(event["attempt"] for event in logged)]
    return Lease(runlog.folder(config.run_dir), after_attempt=max([read_lineage(config.run_dir).attempt, *attempts]))


def _exit_fields(error: BaseException | None) -> tuple[str, str]:
    if error is None:
        return "done", ""
    if isinstance(error, Paused):
        return error.outcome, error.message
    if isinstance(error, HeadLost | SystemExit):  # while it starts, Ray turns SIGTERM into the latter
        return "interrupted", str(error)
    outcome = Outcome.of(error)
    return "gave_up" if outcome.is_failure else outcome.kind, outcome.message
