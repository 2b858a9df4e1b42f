"""The driver's housekeeping, whatever launches the ranks: wishes to stop, the budget, and telling the user."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mallam import runlog
from mallam.config import RunConfig
from mallam.errors import RunError, UserError
from mallam.lease import Lease, LeaseLost

from ..announcer import Announcer
from ..checkpoints import read_lineage
from ..outcomes import HeadLost, Paused
from ..plan.cost import Attempt, Spending, cap_reached, spending
from ..recovery.stalls import Pulse
from ..wandb_mirror import tracking
from .terminal import heeds_hangups

STOP_FILE = "stop"
_LOOK_S = 0.25
_ALIVE_S = 60.0
_SIGNALS = {
    signal.SIGINT: ("ctrl_c", "Ctrl-C."),
    signal.SIGTERM: ("interrupted", "SIGTERM."),
    signal.SIGHUP: ("interrupted", "SIGHUP: the terminal is gone."),
}


class Overseer:
    def __init__(self, config: RunConfig, lease: Lease, announcer: Announcer) -> None:
        self.wish: tuple[str, str] | None = None
        """The outcome for which to save and exit, and why."""
        self.impatient = False
        """After a second Ctrl-C: exit without saving."""
        self.step = read_lineage(config.run_dir).last_saved
        self._config, self._lease, self._announcer = config, lease, announcer
        self._looked, self._alive = 0.0, time.monotonic()

    @property
    def events(self) -> list[runlog.Row]:
        return self._announcer.catch_up()

    def log(self, event: str, **fields: Any) -> None:
        runlog.log_event(self._config.run_dir, event, self._lease.attempt, **fields)

    def look(self, pulse: Pulse | None = None) -> None:
        """Called often; it acts four times a second."""
        if pulse and pulse.phase not in ("starting", "loading"):
            self.step = pulse.step
            self._announcer.show_progress(pulse.step, pulse.loss)
        if time.monotonic() - self._looked < _LOOK_S:
            return
        self._looked = time.monotonic()
        with contextlib.suppress(OSError):  # a shared volume's hiccup; each commit checks the fence itself
            self._lease.check()
        self._announcer.catch_up()
        self.wish = self.wish or self._asked_to_stop() or self._over_budget(pulse)
        if self._looked - self._alive >= _ALIVE_S:
            self._alive = self._looked
            with contextlib.suppress(OSError):
                self.log("alive", **self._spent())

    def on_signal(self, number: int, _: object) -> None:
        self.impatient = number == signal.SIGINT and self.wish is not None
        self.wish = self.wish or _SIGNALS[signal.Signals(number)]

    def pause(self) -> Paused:
        outcome, message = self.wish or _SIGNALS[signal.SIGTERM]
        return Paused(outcome, message)

    def log_exit(self, error: BaseException | None) -> None:
        if isinstance(error, LeaseLost):
            return
        outcome, message = _outcome_of(error)
        with contextlib.suppress(OSError):  # a full disk must not hide its own error
            self.log("exit", step=self.step, outcome=outcome, message=message, **self._spent())
        self.tell_all()

    def tell_all(self) -> None:
        self._announcer.flush()

    def _asked_to_stop(self) -> tuple[str, str] | None:
        try:
            stop_file(self._config.run_dir).read_bytes()  # opening makes a shared volume ask its server
        except OSError:
            return None
        return "stopped", "`mallam stop` asked for it."

    def _over_budget(self, pulse: Pulse | None) -> tuple[str, str] | None:
        train = self._config.train
        if train.max_hours is None and train.max_cost is None:
            return None
        save_s = next((event["seconds"] for event in reversed(self.events) if event["event"] == "save"), 0.0)
        reason = cap_reached(train, self._spending(), save_s + (pulse.step_s if pulse else 0.0))
        return ("budget", reason) if reason else None

    def _spending(self) -> Spending:
        now = {"event": "alive", "time": time.time(), "attempt": self._lease.attempt}
        return spending(held_spans([*self.events, now]), self._config.train.price_per_gpu_hour)

    def _spent(self) -> dict[str, float | None]:
        spent = self._spending()
        return {"hours": spent.hours, "cost": spent.cost}


def held_spans(events: Sequence[runlog.Row]) -> list[Attempt]:
    """When the run held how many workers: training with them, or waiting with too few."""
    spans: list[Attempt] = []
    for event in events:
        kind, now = event["event"], event["time"]
        if kind in ("launch", "wait"):
            spans.append(Attempt(now, now, event["workers" if kind == "launch" else "have"]))
        elif spans and not spans[-1].released:
            released = kind == "exit" and event["outcome"] != "interrupted"
            spans[-1] = Attempt(spans[-1].start, now, spans[-1].gpus, released)
    return spans


def _outcome_of(error: BaseException | None) -> tuple[str, str]:
    if error is None:
        return "done", ""
    if isinstance(error, Paused):
        return error.outcome, error.message
    if isinstance(error, UserError):
        return "refused", str(error)
    if isinstance(error, HeadLost | SystemExit):  # while it starts, Ray turns SIGTERM into the latter
        return "interrupted", str(error)
    return "gave_up", str(error) if isinstance(error, RunError) else repr(error)


def stop_file(run_dir: Path) -> Path:
    return runlog.folder(run_dir) / STOP_FILE


@contextlib.contextmanager
def overseeing(config: RunConfig, lease: Lease) -> Iterator[Overseer]:
    """For the whole command, by the holder of the lease. However the block ends, the log says how."""
    stop_file(config.run_dir).unlink(missing_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(stop_file(config.run_dir).unlink, missing_ok=True)
        overseer = Overseer(config, lease, stack.enter_context(Announcer(config)))
        stack.enter_context(tracking(config))
        stack.enter_context(signals_to(overseer))
        stack.push(lambda _, error, __: overseer.log_exit(error))
        yield overseer


@contextlib.contextmanager
def signals_to(overseer: Overseer) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _SIGNALS if number != signal.SIGHUP or heeds_hangups()]
    before = {number: signal.signal(number, overseer.on_signal) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
