"""Finds a run's checkpoints and reads their manifests.

A checkpoint is a folder, `step-N-aK/`, which counts once its manifest is there. Each attempt records its lineage in
`train/attempts/K.json`: its ancestors, each with the last step taken from it. The newest record wins, so nothing that
an earlier attempt writes later can be resumed.
"""

import json
import re
import shutil
import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mallam import runlog
from mallam.errors import RunError, UserError
from mallam.files import digest_of, write_json
from mallam.manifest import Format
from mallam.retry import retry

from ..recovery.spikes import Rollback

FORMAT = Format("checkpoint", 1)
_ATTEMPT_FORMAT = Format("attempt", 1)
MANIFEST, DAMAGED = "manifest.json", "damaged.json"
PATIENCE_S = 60.0  # NFS may serve a stale listing for this long
OPTIMIZER_PREFIX = "optimizer."
_NAME = re.compile(r"step-(\d+)-a(\d+)")


class Damaged(RunError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {reason}. `mallam train` goes on from an older one.")
        self.reason = reason


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    attempt: int

    @staticmethod
    def of(run_dir: Path, step: int, attempt: int) -> "Checkpoint":
        return Checkpoint(checkpoints_folder(run_dir) / f"step-{step}-a{attempt}", step, attempt)

    @staticmethod
    def open(path: Path) -> "Checkpoint":
        """The checkpoint in this folder, whatever the folder is called."""
        if not (path / MANIFEST).is_file():
            raise UserError(f"{path} is not a finished checkpoint: it has no {MANIFEST}.")
        manifest = _read_manifest(path)
        return Checkpoint(path, manifest["step"], manifest["attempt"])

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def committed(self) -> bool:
        return (self.path / MANIFEST).exists()

    @property
    def is_set_aside(self) -> bool:
        return (self.path / DAMAGED).exists()

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return _read_manifest(self.path)

    @property
    def model_config(self) -> dict[str, Any]:
        """The content of transformers' config.json."""
        return dict(self.manifest["model_config"])

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(shape) for name, shape in self.manifest["tensors"].items()}

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the model's parameters, under transformers' names."""
        return {name: shape for name, shape in self.shapes.items() if not name.startswith(OPTIMIZER_PREFIX)}

    @property
    def better_step(self) -> int | None:
        """The earlier step, if there is one, whose held-out loss was clearly below the last measurement before this."""
        try:
            best = self.manifest.get("best")
        except Damaged:  # whoever uses this checkpoint says so
            return None
        return int(best["step"]) if best and best["is_ahead"] else None

    @property
    def size(self) -> int:
        return sum(entry["size"] for entry in self.manifest["files"].values())

    @property
    def seems_whole(self) -> bool:
        """Whether its files have their sizes. Their content is verified as it is read."""
        sizes = {self.path / name: entry["size"] for name, entry in self.manifest["files"].items()}
        return all(path.is_file() and path.stat().st_size >= size for path, size in sizes.items())

    def verify_manifest(self) -> None:
        """Raises Damaged, as any use of `manifest` would."""
        _ = self.manifest

    def commit(self, fields: dict[str, Any]) -> None:
        manifest = {"version": FORMAT.version, "step": self.step, "attempt": self.attempt, "time": time.time()}
        manifest = json.loads(json.dumps(manifest | fields))
        write_json(self.path / MANIFEST, manifest | {"checksum": digest_of(manifest)})

    def remove(self) -> None:
        (self.path / MANIFEST).unlink(missing_ok=True)  # first, so that what a kill leaves is not damage
        shutil.rmtree(self.path, ignore_errors=True)

    def set_aside(self, reason: str) -> None:
        """Mark it in place: renaming a folder is not atomic on every volume. Removing the mark undoes this."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / DAMAGED, {"reason": reason, "time": time.time()})


def checkpoints_folder(run_dir: Path) -> Path:
    return runlog.folder(run_dir) / "checkpoints"


def rank_file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def every_folder(run_dir: Path) -> list[Checkpoint]:
    """All checkpoint folders by step: unfinished, damaged and abandoned ones too."""
    folder = checkpoints_folder(run_dir)
    matches = (_NAME.fullmatch(path.name) for path in folder.iterdir()) if folder.is_dir() else ()
    found = [Checkpoint(folder / match[0], int(match[1]), int(match[2])) for match in matches if match]
    return sorted(found, key=lambda checkpoint: (checkpoint.step, checkpoint.attempt))


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = dict(json.loads(_read_bytes(path / MANIFEST)))
    except FileNotFoundError:
        raise Damaged(path, f"{MANIFEST} is missing") from None
    except (ValueError, TypeError):
        raise Damaged(path, f"{MANIFEST} is not valid JSON") from None
    sound = manifest.pop("checksum", None) == digest_of(manifest)
    if isinstance(version := manifest.get("version"), int):
        FORMAT.refuse_newer(path, version)
    if not sound:
        raise Damaged(path, f"{MANIFEST} fails its checksum")
    return manifest


def patience_left(patience_s: float, written_at: float) -> float:
    """How long to wait for a file to show. A volume's cache can only hide one that is young."""
    return min(patience_s, max(patience_s - (time.time() - written_at), patience_s / 10))


def _read_bytes(path: Path) -> bytes:
    """The file's bytes. Any error but its absence is retried."""

    def is_transient(error: Exception) -> bool:
        return isinstance(error, OSError) and not isinstance(error, FileNotFoundError)

    try:
        return retry(path.read_bytes, on=is_transient, timeout_s=PATIENCE_S)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error}. Check the volume and try again.") from error


@dataclass(frozen=True)
class Lineage:
    """Tells the checkpoints that led to an attempt from those on a branch that the run abandoned."""

    attempt: int = 0
    ancestors: tuple[tuple[int, int], ...] = ()
    """(attempt, last step taken from it), the parent last."""
    last_saved: int = 0
    """The step that the next attempt should find saved. It tells a lost checkpoint from none."""
    abandoned_after: int | None = None
    """Set by a rollback: no later step counts."""
    rollbacks: tuple[Rollback, ...] = ()
    forked_from: str | None = None
    """`--from` as it was typed."""
    forked_run: str | None = None
    """The folder of that run, relative to this one's."""

    def holds(self, step: int, attempt: int) -> bool:
        if self.abandoned_after is not None and step > self.abandoned_after:
            return False
        return attempt == self.attempt or any(attempt == a and step <= last for a, last in self.ancestors)

    def continued(self, attempt: int, step: int, parent: int | None) -> "Lineage":
        """The lineage of a new attempt that loaded `parent`'s checkpoint of `step`, or nothing."""
        older = [(a, min(last, step)) for a, last in self.ancestors if parent is not None and a < parent]
        ancestors = () if parent is None else (*older, (parent, step))
        return replace(self, attempt=attempt, ancestors=ancestors, last_saved=step, abandoned_after=None)

    def rolled_back(self, rollback: Rollback) -> "Lineage":
        step = rollback.to_step
        return replace(self, abandoned_after=step, last_saved=step, rollbacks=(*self.rollbacks, rollback))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Lineage":
        ancestors = tuple((attempt, step) for attempt, step in fields["ancestors"])
        rollbacks = tuple(Rollback.from_json(rollback) for rollback in fields["rollbacks"])
        return replace(Lineage(**fields), ancestors=ancestors, rollbacks=rollbacks)


def write_lineage(run_dir: Path, lineage: Lineage) -> None:
    write_json(_records(run_dir) / f"{lineage.attempt}.json", {"version": _ATTEMPT_FORMAT.version, **lineage.to_json()})


def read_lineage(run_dir: Path) -> Lineage:
    attempts = [int(path.stem) for path in _records(run_dir).glob("*.json") if path.stem.isdecimal()]
    if not attempts:
        return _lineage_of_newest_checkpoint(run_dir)
    path = _records(run_dir) / f"{max(attempts)}.json"
    try:
        fields = json.loads(_read_bytes(path))
        _ATTEMPT_FORMAT.refuse_newer(path, fields.pop("version"))
        return Lineage.from_json(fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise RunError(
            f"{path} is damaged. Move {path.parent} away to go on from the checkpoint that was written last."
        ) from error


def _lineage_of_newest_checkpoint(run_dir: Path) -> Lineage:
    """For checkpoints that were copied without their attempts' records: each manifest has its lineage too."""
    found = [c for c in every_folder(run_dir) if c.committed]
    for checkpoint in sorted(found, key=lambda c: (c.attempt, c.step), reverse=True):
        try:
            return Lineage.from_json(checkpoint.manifest["line"])
        except Damaged:
            continue
    return Lineage(found[-1].attempt, last_saved=found[-1].step) if found else Lineage()


def lineage_written_at(run_dir: Path, lineage: Lineage) -> float:
    record = _records(run_dir) / f"{lineage.attempt}.json"
    return record.stat().st_mtime if record.exists() else 0.0


def _records(run_dir: Path) -> Path:
    return runlog.folder(run_dir) / "attempts"


def list_checkpoints(run_dir: Path, lineage: Lineage | None = None) -> list[Checkpoint]:
    """The finished checkpoints on the live lineage that are not set aside, oldest first."""
    lineage = lineage or read_lineage(run_dir)
    ours = (c for c in every_folder(run_dir) if lineage.holds(c.step, c.attempt))
    return [c for c in ours if c.committed and not c.is_set_aside]


def find_checkpoint(run_dir: Path, step: int | None = None) -> Checkpoint:
    """The live lineage's checkpoint of this step, or its newest."""
    live = list_checkpoints(run_dir)
    if not live:
        raise UserError(f"{run_dir} has no checkpoint. Run `mallam train` first.")
    for checkpoint in reversed(live):
        if step in (None, checkpoint.step):
            return checkpoint
    steps = ", ".join(str(checkpoint.step) for checkpoint in live)
    raise UserError(f"{run_dir} has no checkpoint of step {step}. It has these steps: {steps}.")
