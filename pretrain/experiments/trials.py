"""Trains a sweep's trials side by side on the workers at hand, each as a `mallam train` of its own, under one cap."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from mallam import cli, ray_runtime, runlog
from mallam.config import RunConfig
from mallam.config.load import SAVED_CONFIG, save_config
from mallam.config.train import TrainConfig, Workers
from mallam.console import Progress, say, warn
from mallam.errors import UserError
from mallam.executor import usable_cores
from mallam.files import write_text

from .. import stage
from ..launch.fork_server import shared_fork_server
from ..launch.monitor import SIGNALS, handling_stop_signals, stop_file, stop_request
from ..launch.ray_workers import free_workers
from ..launch.workers import local_gpus, most_workers
from ..outcomes import Paused
from ..plan.cost import HOUR, Attempt, Spending, held_spans, seconds_left, spending

OUTPUT = "output.log"
_POLL_S = 0.25
_CPU_WORKER_BYTES = 2 << 30


class Slots(NamedTuple):
    """The places where trials run at the same time."""

    workers: int
    """Of each trial."""
    environments: list[dict[str, str]]
    on_cluster: bool = False
    on_gpus: bool = False


def divide(capacity: int, trials: int, workers: Workers, gpus: bool) -> tuple[int, int]:
    """The workers of each trial, and how many run at once. Narrow trials communicate least, so they come first."""
    size = max(workers.min, min(capacity // trials, most_workers(workers, gpus) or capacity))
    return size, max(1, min(trials, capacity // size))


def find_slots(config: RunConfig, trials: int) -> Slots:
    train = config.train
    if train.launcher == "ray" and ray_runtime.cluster_address(config.ray.address):
        capacity, on_gpus = free_workers(config)
        size, count = divide(capacity, trials, train.workers, on_gpus)
        return Slots(size, [{}] * count, on_cluster=True)
    if gpus := local_gpus(train):
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        size, count = divide(gpus, trials, train.workers, gpus=True)
        shares = [",".join(names[at * size : (at + 1) * size]) for at in range(count)]
        return Slots(size, [{"CUDA_VISIBLE_DEVICES": share} for share in shares], on_gpus=True)
    capacity = min(usable_cores(), psutil.virtual_memory().available // _CPU_WORKER_BYTES)
    size, count = divide(capacity, trials, train.workers, gpus=False)
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // (size * count))))
    return Slots(size, [{"OMP_NUM_THREADS": threads}] * count)


class TrialProcess:
    def __init__(self, name: str, config: RunConfig, slots: Slots, environment: dict[str, str]) -> None:
        self.name, self.config, self.environment = name, config, environment
        self._log = runlog.Follower(runlog.folder(config.run_dir) / runlog.EVENTS)
        self.events, self.has_workers = self._log.news(), False
        # A trial has no cap of its own, or it would decay early and not compare with the others.
        own = {"max_hours": None, "max_cost": None, "launcher": "ray" if slots.on_cluster else "local"}
        workers = Workers(min=config.train.workers.min, max=slots.workers)
        save_config(config.model_copy(update={"train": config.train.model_copy(update=own | {"workers": workers})}))
        command = [sys.executable, "-P", "-m", __name__, "train", "-c", str(config.run_dir / SAVED_CONFIG)]
        with (config.run_dir / OUTPUT).open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            )

    def poll(self) -> int | None:
        """Reads its new events, and returns its exit status if it has ended."""
        status = self.process.poll()
        for event in self._log.news():
            self.events.append(event)
            self.has_workers = {"launch": True, "wait": False}.get(event["event"], self.has_workers)
            if event["event"] in ("wait", "failure", "rollback"):
                warn(f"{self.name}: {runlog.sentence(event)}")
        return status

    def report_end(self) -> None:
        """A trial that fails, as with too high a rate, does not stop the others. Any other early end does."""
        self.process.communicate()
        status, output = self.process.returncode, self.config.run_dir / OUTPUT
        error = output.read_text(errors="replace").rpartition("error: ")[2].strip()[-1000:]
        if status == runlog.EXIT_STATUS["refused"]:
            raise UserError(f"{self.name}: {error}")
        if status not in (0, runlog.EXIT_STATUS["interrupted"]):
            warn(f"{self.name} failed: {error if status > 0 else 'it was killed.'} Its output is in {output}")
        elif stage.why_outdated(self.config):
            message = f"{self.name} was {'interrupted' if status else 'stopped'}. The same command resumes the sweep."
            say(message)
            raise Paused("interrupted" if status else "stopped", message)
        else:
            say(f"Finished {self.name}.")


def train_trials(trials: Mapping[str, RunConfig], base: RunConfig, folder: Path) -> None:
    """Trains the trials, by name, whose data is ready. `base` holds the caps, which all the runs in `folder` share."""
    if not (waiting := [(name, config) for name, config in trials.items() if stage.why_outdated(config)]):
        return
    slots, running = find_slots(base, len(waiting)), list[TrialProcess]()
    free = list(slots.environments)
    logs = {path: runlog.read_events(path) for path in folder.glob("trial-*")}
    say(f"Trials to train: {len(waiting)}. At a time: {len(free)}. Workers for each: {slots.workers}.")
    with contextlib.ExitStack() as stack:
        if not (slots.on_cluster or slots.on_gpus):
            stack.enter_context(shared_fork_server())
        stack.enter_context(handling_stop_signals(lambda number, _: SIGNALS[signal.Signals(number)].raise_if_final()))
        stack.enter_context(_stopping(running))
        progress = stack.enter_context(Progress("sweep", sum(config.train.steps for _, config in waiting), "steps"))
        configs = [config for _, config in waiting]
        progress.skip(_steps_done(configs))
        while waiting or running:
            for trial in [trial for trial in running if trial.poll() is not None]:
                running.remove(trial)
                free.append(trial.environment)
                trial.report_end()
            if waiting or running:
                _check_stop_request(folder)
                _check_caps(base.train, logs, [trial.config.run_dir for trial in running])
            # One at a time, or two would ask for the same workers.
            if waiting and free and all(trial.has_workers for trial in running):
                running.append(trial := TrialProcess(*waiting.pop(0), slots, free.pop()))
                logs[trial.config.run_dir] = trial.events
                say(f"Started {trial.name}.")
            progress.advance(_steps_done(configs) - progress.done)
            time.sleep(_POLL_S)


def _steps_done(configs: Sequence[RunConfig]) -> int:
    logs = (runlog.folder(config.run_dir) / runlog.METRICS for config in configs)
    return sum(row["step"] for log in logs for row in runlog.read_tail(log, 1))


@contextlib.contextmanager
def _stopping(running: Sequence[TrialProcess]) -> Iterator[None]:
    """However the block ends, the trials save and exit. A second Ctrl-C does not wait for that."""
    try:
        yield
    finally:
        try:
            while live := [trial for trial in running if trial.process.poll() is None]:
                for trial in live:  # again and again, since training removes the file as it starts
                    write_text(stop_file(trial.config.run_dir), "")
                time.sleep(_POLL_S)
        finally:
            for trial in running:
                trial.process.kill()
                trial.process.communicate()


def _check_stop_request(folder: Path) -> None:
    if request := stop_request(folder):
        say("The sweep is stopping, as asked. The same command resumes it.")
        request.raise_if_final()


def _check_caps(train: TrainConfig, logs: Mapping[Path, list[runlog.Row]], live: Sequence[Path]) -> None:
    if train.max_hours is None and train.max_cost is None:
        return
    spans = {path: held_spans(events, until=time.time() if path in live else None) for path, events in logs.items()}
    spent = spent_together(list(spans.values()), gpus=sum(span.gpus for path in live for span in spans[path][-1:]))
    saves = (event["seconds"] for path in live for event in logs[path] if event["event"] == "save")
    if seconds_left(train, spent) <= max(saves, default=0) + 4 * _POLL_S:
        cost = f" and cost {spent.gpu_hours * price:,.2f}" if (price := train.price_per_gpu_hour) else ""
        message = f"The sweep has taken {spent.hours:.4g} hours{cost}. To go on, raise train.max_hours or max_cost."
        warn(message)
        raise Paused("budget", message)


def spent_together(trials: Sequence[Sequence[Attempt]], gpus: int) -> Spending:
    """The trials' worker-hours add up, but an hour in which several trained is one hour."""
    seconds, covered = 0.0, -math.inf
    for span in sorted((span for spans in trials for span in spans), key=lambda span: span.start):
        seconds, covered = seconds + max(0.0, span.end - max(span.start, covered)), max(covered, span.end)
    return Spending(seconds / HOUR, 0.0, sum(spending(spans, None).gpu_hours for spans in trials), None, gpus)


def _exit_with_the_sweep() -> None:
    """Without the sweep, nothing would hold a trial to the cap."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_the_sweep, daemon=True).start()
    sys.exit(cli.main(sys.argv[1:]))
