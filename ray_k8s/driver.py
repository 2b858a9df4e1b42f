"""The driver of one run. It runs each phase that is out of date, and asks for the pods that the phase needs."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from mallam import pipeline, runlog
from mallam.config import RunConfig, load_config
from mallam.errors import RunError, UserError
from mallam.lease import Lease
from mallam.retry import retry, wait_until

from . import names, node
from .api import Api, ApiError
from .controller import wanted_by
from .names import Object
from .phases import ENDINGS, MOST_RESTARTS, Failures, Phase, PhaseResult, phases, result_of

MALLAM = [sys.executable, "-m", "mallam"]
_POLL_S = 0.5
_ROLES = (names.WORKER, names.DATA_WORKER)
_API_OUTAGE_S = 300


class RunFile:
    """The mounted run file, which the kubelet may rewrite. Stages read a copy of its last valid version."""

    def __init__(self, mounted: Path, scratch: Path) -> None:
        self.copy = scratch / mounted.name
        self._mounted = mounted
        self.config = _checked(mounted)
        self._seen = mounted.read_bytes()
        self.copy.write_bytes(self._seen)

    def reload(self) -> bool:
        """Whether the settings have changed. An invalid version raises once, and the old one stays."""
        try:
            text = self._mounted.read_bytes()
        except FileNotFoundError:
            return False
        if text == self._seen:
            return False
        self._seen = text
        before, self.config = self.config, _checked(self._mounted)
        self.copy.write_bytes(text)
        return self.config != before


@dataclass
class JobClient:
    """What a driver tells Kubernetes through its Job."""

    api: Api
    name: str
    uid: str = ""

    def take_over(self, grace_s: float) -> None:
        """Ends the run's earlier Jobs, which save on SIGTERM, and keeps their workers meanwhile."""
        if not (earlier := self._earlier()):
            return
        self.want({role: max(wanted_by(job, role) for job in earlier) for role in _ROLES})
        for job in earlier:
            name = job["metadata"]["name"]
            self.api.delete(self.api.path("jobs", name), job["metadata"]["uid"], propagationPolicy="Foreground")
            self.event("TakingOver", f"Taking over from {name}, which saves first if it is training.")
        wait_until(lambda: not self._earlier(), grace_s + 60, _POLL_S)

    def want(self, sizes: dict[str, int]) -> None:
        """Asks the keeper for this many ranks or data pods, and for none of a role that is left out."""
        wants = {names.wants_annotation(role): str(sizes.get(role, 0)) for role in _ROLES}
        retry(
            lambda: self.api.patch(self.api.path("jobs", self.name), {"metadata": {"annotations": wants}}),
            on=lambda error: isinstance(error, ApiError) and not 400 <= error.status < 429,
            timeout_s=_API_OUTAGE_S,
            max_pause_s=5,
        )

    def event(self, reason: str, message: str, warning: bool = False) -> None:
        about = {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": self.uid}
        self.api.event("mallam-driver", about, reason, message, warning)

    def _earlier(self) -> list[Object]:
        jobs = self.api.find(self.api.path("jobs"), labels=names.RUN_LABEL)
        own = next((job for job in jobs if job["metadata"]["name"] == self.name), None)
        if own is None:
            raise RunError(f"The Job {self.name}, whose driver this is, no longer exists.")
        self.uid = own["metadata"]["uid"]
        return [job for job in jobs if precedes(job, own)]


@dataclass(frozen=True)
class Driver:
    file: RunFile
    job: JobClient
    address: str
    port: int
    cpus: int
    data_pods: int
    grace_s: float
    doctor_s: float = 0
    """How long the doctor needs to rid the cluster of a sick worker; 0 if there is no doctor."""

    def drive(self) -> int:
        """The pod's exit status."""
        self.job.take_over(self.grace_s)
        result, phase = self._run_with_restarts()
        if result is PhaseResult.DONE:
            self.job.want({})
            # A failure here costs only the report, and shows in the log.
            subprocess.run([*MALLAM, "report", "-c", str(self.file.copy)], check=False)
        status, reason, message = ENDINGS[result]
        self.job.event(reason, message.format(phase=phase), warning=status != 0)
        return status

    def _run_with_restarts(self) -> tuple[PhaseResult, str]:
        failures = Failures()
        while True:
            result, phase = self._run_phases()
            if result not in (PhaseResult.AGAIN, PhaseResult.GAVE_UP):
                return result, phase
            failures = failures.after(result, (phase, self.file.config, _saved_steps(self.file.config)))
            if failures.restarts > MOST_RESTARTS:
                return PhaseResult.STUCK, phase
            if result is PhaseResult.GAVE_UP:
                if not self.doctor_s or failures.give_ups > 1:
                    return result, phase
                self._wait_for_doctor(phase)
            time.sleep(_POLL_S)

    def _wait_for_doctor(self, phase: str) -> None:
        """A worker without its GPUs stays in Ray and crashes each attempt. The doctor sees it only while it runs."""
        message = f"{phase} gave up. In case a node is sick, it tries once more in {self.doctor_s:g} s."
        self.job.event("WaitingForDoctor", message, warning=True)
        wait_until(self._config_changed, self.doctor_s, _POLL_S)

    def _release_workers(self) -> None:
        self.job.want({})
        self.job.event("WaitingForHead", "Ray's head is away. The run asks for no workers until it is back.", True)

    def _run_phases(self) -> tuple[PhaseResult, str]:
        config = self.file.config
        for phase in phases(config, pipeline.stages_of(config), self.data_pods):
            if not _is_outdated(phase, config):
                continue
            with self._data_lock(phase, config):
                result = self._run(phase) if _is_outdated(phase, config) else PhaseResult.DONE
            # Training that was asked to stop also exits with 0.
            if result is PhaseResult.DONE and phase.trains and _is_outdated(phase, config):
                result = PhaseResult.STOPPED
            if result is not PhaseResult.DONE:
                return result, phase.name
        return PhaseResult.DONE, ""

    @contextlib.contextmanager
    def _data_lock(self, phase: Phase, config: RunConfig) -> Iterator[None]:
        """Of the runs that share a `data_dir`, one makes the data while the others wait without workers."""
        with contextlib.ExitStack() as stack:
            if phase.makes_data:
                self.job.want({})
                folder = config.data_dir / ".drivers"
                if not _enter(stack, Lease(folder)):
                    self.job.event("WaitingForData", f"Another run is making the data in {config.data_dir}.")
                    while not _enter(stack, Lease(folder)):
                        time.sleep(_POLL_S)
            yield

    def _run(self, phase: Phase) -> PhaseResult:
        self.job.event("PhaseStarted", f"Starting {phase.name}.")
        if not phase.on_ray:
            self.job.want(phase.wants)
            return self._supervise(phase, None)
        # With no CPU on offer, no rank is placed in this pod.
        cpus = 0 if phase.trains else self.cpus
        with node.joined(self.address, self.port, cpus, self._release_workers) as ray:
            self.job.want(phase.wants)
            return self._supervise(phase, ray)

    def _supervise(self, phase: Phase, ray: node.RayNode | None) -> PhaseResult:
        place = f"ray.address={self.address}" if ray else "executor.kind=local"
        command = [*MALLAM, *phase.command, "-c", str(self.file.copy), "--set", place]
        began = time.time()
        child = subprocess.Popen(command, start_new_session=True)
        try:
            while child.poll() is None:
                if ray and ray.is_lost():
                    node.end_process(child, patience_s=5)
                elif self._config_changed():
                    return PhaseResult.AGAIN
                time.sleep(_POLL_S)
        finally:
            # Also on SIGTERM: training saves before it exits.
            node.end_process(child, self.grace_s)
        result = result_of(phase, child.returncode, _logged_outcome(phase, self.file.config, since=began))
        return self._restart_if_head_lost(phase, result, ray)

    def _restart_if_head_lost(self, phase: Phase, result: PhaseResult, ray: node.RayNode | None) -> PhaseResult:
        if result in (PhaseResult.DONE, PhaseResult.BUDGET_CAP) or ray is None:
            return result
        if result is PhaseResult.AGAIN or ray.turns_out_lost():
            self.job.event("Restarting", f"{phase.name} lost Ray's head or was interrupted; it resumes.", True)
            return PhaseResult.AGAIN
        return result

    def _config_changed(self) -> bool:
        try:
            changed = self.file.reload()
        except UserError as error:
            self.job.event("ConfigRefused", f"The run goes on with its last config. {error}", warning=True)
            return False
        if changed:
            self.job.event("ConfigChanged", "The config has changed: saving, then going on with it.")
        return changed


def exit_on_sigterm() -> None:
    """The exit unwinds through the supervisor, which passes the signal on and waits for the save."""

    def leave(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit(names.EXIT_INTERRUPTED)

    signal.signal(signal.SIGTERM, leave)


def _checked(path: Path) -> RunConfig:
    """A config that cannot run is refused here, before it has stopped any training."""
    config = load_config(path)
    pipeline.checked_stages(config)
    return config


def _is_outdated(phase: Phase, config: RunConfig) -> bool:
    return any(pipeline.stage(stage).why_outdated(config) is not None for stage in phase.stages)


def _logged_outcome(phase: Phase, config: RunConfig, since: float) -> str | None:
    folder = runlog.folder(config.run_dir / "finetune" if phase.name == "finetune" else config.run_dir)
    # A rank that is slow to end may write after the exit.
    events = runlog.read_tail(folder / runlog.EVENTS, 10)
    return next((e["outcome"] for e in reversed(events) if e["event"] == "exit" and e["time"] >= since), None)


def _saved_steps(config: RunConfig) -> list[int]:
    """The furthest checkpoint of training and of tuning. Saving an old step again is no progress."""
    pattern = "train/checkpoints/step-[0-9]*-a[0-9]*/manifest.json"
    return [
        max((int(manifest.parent.name.split("-")[1]) for manifest in folder.glob(pattern)), default=-1)
        for folder in (config.run_dir, config.run_dir / "finetune")
    ]


def _enter(stack: contextlib.ExitStack, lease: Lease) -> bool:
    try:
        stack.enter_context(lease)
    except UserError:
        return False
    return True


def precedes(job: Object, other: Object) -> bool:
    """Whether `job` is an earlier Job of the same run. Of two Jobs, never do both precede."""
    one, two = job["metadata"], other["metadata"]
    same_run = one["labels"][names.RUN_LABEL] == two["labels"][names.RUN_LABEL]
    return same_run and (one["creationTimestamp"], one["name"]) < (two["creationTimestamp"], two["name"])
