"""The drill's faults, and the checks on a run that came through one."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from mallam import runlog

from ..checkpoints import Reader, find_checkpoint
from .faults import marker

SPIKE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Fault:
    name: str
    label: str
    plan: tuple[tuple[str, int], ...]
    evidence: str
    """What the log must show: an event, or a kind of failure."""
    needs: Literal["nothing", "ray", "own nodes"] = "nothing"


FAULTS = (
    Fault("kill", "worker killed", (("kill", 11),), "killed"),
    Fault("worker", "Ray's worker process killed", (("worker", 11),), "killed", needs="ray"),
    Fault("torn-save", "killed during a save", (("torn-save", 11),), "killed"),
    Fault("corrupt", "newest checkpoint corrupted", (("corrupt", 11),), "damaged"),
    Fault("notice", "SIGTERM to one rank", (("notice", 11),), "evicted"),
    Fault("freeze", "frozen rank", (("freeze", 11),), "stalled"),
    Fault("poison", "poisoned batch", (("poison", 14),), "rollback"),
    Fault("driver", "driver killed", (("driver", 11),), "launch"),
    Fault(
        "machine",
        "machine lost three times",
        (("machine", 7), ("machine-in-upload", 14), ("machine-again", 22)),
        "launch",
    ),
    Fault("drain", "node drained", (("drain", 11),), "evicted", needs="own nodes"),
    Fault("resize", "shrink and grow", (("shrink", 7), ("grow", 15)), "resize", needs="own nodes"),
    Fault("head", "head lost", (("head", 11),), "launch", needs="own nodes"),
)


@dataclass(frozen=True)
class Verdict:
    problem: str | None
    recovery_s: float | None = None
    replayed: int | None = None
    difference: str = ""


def judge(fault: Fault, status: int, run_dir: Path, unbroken: Path) -> Verdict:
    if status != 0:
        return Verdict(f"it ended with status {status}")
    every_row, events = runlog.read_metrics(run_dir), runlog.read_events(run_dir)
    rows, expected = runlog.standing(every_row), runlog.standing(runlog.read_metrics(unbroken))
    struck = all(marker(run_dir, name).exists() for name, _ in fault.plan) and rows[-1]["attempt"] > 1
    if not struck or not any(fault.evidence in (event["event"], event.get("kind")) for event in events):
        return Verdict("the fault did not take effect")
    if len(rows) != len(expected) or _samples(rows) != _samples(expected):
        return Verdict("other samples were trained")
    problem, difference = _compare(fault, rows, expected, run_dir, unbroken)
    recovery_s = recovery_seconds(every_row, float(marker(run_dir, fault.plan[0][0]).read_text()))
    return Verdict(problem, recovery_s, len(every_row) - len(rows), difference)


def recovery_seconds(rows: list[runlog.Row], struck_at: float, attempt: int = 1) -> float:
    """From a fault in that attempt to the first step that a later one finishes."""
    return float(next(row["time"] for row in rows if row["attempt"] > attempt) - struck_at)


def _samples(rows: list[runlog.Row]) -> Counter[int]:
    return Counter(number for row in rows for number in runlog.sample_numbers(row))


def _compare(
    fault: Fault, rows: list[runlog.Row], expected: list[runlog.Row], run_dir: Path, unbroken: Path
) -> tuple[str | None, str]:
    if fault.name == "poison":
        gap = abs(rows[-1]["loss"] / expected[-1]["loss"] - 1)
        return None if gap <= SPIKE_TOLERANCE else "the loss did not recover", f"last loss {gap:.2%}"
    loss = max(abs(row["loss"] - other["loss"]) for row, other in zip(rows, expected, strict=True))
    weights = _largest_difference(run_dir, unbroken)
    if loss == weights == 0:
        return None, "none: bit-identical"
    allowed = _tolerance(fault, runlog.read_events(unbroken))
    problem = None if allowed and loss <= allowed else "it differs from the unbroken run"
    return problem, f"loss {loss:.1e}, weights {weights:.1e}"


def _tolerance(fault: Fault, events: list[runlog.Row]) -> float:
    """Another number of workers sums in another order, and GPU kernels do so from run to run."""
    on_gpus = any(event["event"] == "launch" and event["gpus"] for event in events)
    fp32 = next(event for event in events if event["event"] == "start")["settings"]["precision"] == "fp32"
    return 0.0 if fault.name != "resize" and not on_gpus else 1e-5 if fp32 and not on_gpus else 2e-2


def _largest_difference(run_dir: Path, unbroken: Path) -> float:
    ours, theirs = Reader(find_checkpoint(run_dir)), Reader(find_checkpoint(unbroken))
    sizes = {name: math.prod(shape) for name, shape in theirs.checkpoint.weights.items()}
    return float(np.max([np.abs(ours.read(n, 0, size) - theirs.read(n, 0, size)).max() for n, size in sizes.items()]))
