"""Changes a run's set of checkpoints: commits, retention, rollbacks and forks."""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mallam import runlog
from mallam.config import RunConfig, load_config
from mallam.config.train import CheckpointConfig
from mallam.errors import UserError
from mallam.files import sync
from mallam.lease import Fence
from mallam.retry import wait_until

from ..outcomes import GaveUp
from ..recovery import spikes
from ..recovery.spikes import Rollback
from .checkpoint import (
    MANIFEST,
    Checkpoint,
    Damaged,
    Lineage,
    checkpoints_folder,
    every_folder,
    find_checkpoint,
    lineage_written_at,
    list_checkpoints,
    patience_left,
    read_lineage,
    write_lineage,
)

_MANUAL = "by hand"  # the reason that stored events give for `--rollback-to`


class CheckpointManager:
    """Commits, prunes and rolls back the checkpoints of one attempt, in rank 0 or the launcher.

    Every change checks the fence first, so a worker left over from an earlier attempt makes none.
    """

    def __init__(self, config: RunConfig, fence: Fence) -> None:
        self._run_dir, self._settings, self._fence = config.run_dir, config.checkpoint, fence
        self.lineage = read_lineage(config.run_dir)

    def candidates(self) -> Iterator[Checkpoint]:
        """What to resume from, best first. Nothing means a new run; running out of them is an error."""
        self._await_last_saved()
        for checkpoint in reversed(list_checkpoints(self._run_dir, self.lineage)):
            try:
                checkpoint.verify_manifest()
            except Damaged as damage:
                self.set_aside(checkpoint, damage.reason)
            else:
                yield checkpoint
        if self.lineage.last_saved or any(checkpoint.is_set_aside for checkpoint in self._in_lineage()):
            raise GaveUp(
                f"Every checkpoint in {checkpoints_folder(self._run_dir)} is damaged or missing; none was "
                "deleted. Restore one and remove its damaged.json, or start again with "
                "`mallam train --rollback-to 0`."
            )

    def set_aside(self, checkpoint: Checkpoint, reason: str) -> None:
        self._fence.check()
        checkpoint.set_aside(reason)
        runlog.log_event(self._run_dir, "damaged", self._fence.attempt, checkpoint=checkpoint.name, reason=reason)

    def begin(self, loaded: Checkpoint | None) -> None:
        step, parent = (loaded.step, loaded.attempt) if loaded else (0, None)
        self._fence.check()
        for folder in every_folder(self._run_dir):  # what a cut save left would crowd the disk
            cut = not (folder.committed or folder.is_set_aside) and folder.step > self.lineage.last_saved
            if cut and folder.attempt < self._fence.attempt:
                folder.remove()
        self.lineage = self.lineage.continued(self._fence.attempt, step, parent)
        write_lineage(self._run_dir, self.lineage)

    def commit(self, checkpoint: Checkpoint, fields: dict[str, Any]) -> None:
        lineage = replace(self.lineage, last_saved=checkpoint.step)
        self._fence.check()
        checkpoint.commit(fields | {"line": lineage.to_json()})
        self.lineage = lineage
        write_lineage(self._run_dir, lineage)

    def prune(self, safe_step: int, best_step: int | None = None) -> None:
        found = {
            Folder(c.step, c.attempt, c.committed, c.is_set_aside, _reason(c) == "best"): c
            for c in every_folder(self._run_dir)
        }
        needed = (self.way_back(safe_step), best_step)
        for folder in expendable(list(found), self.lineage, self._settings, needed):
            self._fence.check()
            found[folder].remove()

    def way_back(self, safe_step: int) -> int:
        live = {checkpoint.step: checkpoint for checkpoint in list_checkpoints(self._run_dir, self.lineage)}
        every = 0 if self.lineage.forked_from else self._settings.every_steps  # a fork has no step 0
        return spikes.way_back(list(live), lambda step: _reason(live[step]) in ("steps", "fork"), safe_step, every)

    def roll_back(self, rollback: Rollback) -> None:
        self._fence.check()
        self.lineage = self.lineage.rolled_back(rollback)
        write_lineage(self._run_dir, self.lineage)
        fields = {key: getattr(rollback, key) for key in ("step", "to_step", "reason", "lr_factor")}
        deferred = rollback.deferral and rollback.deferral._asdict()
        # Under the attempt whose steps it abandons, which for a manual rollback is not the present one.
        runlog.log_event(self._run_dir, "rollback", self.lineage.attempt, **fields, deferred=deferred)

    def _in_lineage(self) -> list[Checkpoint]:
        return [c for c in every_folder(self._run_dir) if self.lineage.holds(c.step, c.attempt)]

    def _await_last_saved(self) -> None:
        """The newest checkpoint may come from another host, and not show here yet."""
        step, written = self.lineage.last_saved, lineage_written_at(self._run_dir, self.lineage)

        def is_visible() -> bool:
            return any(c.step >= step and (c.committed or c.is_set_aside) for c in self._in_lineage())

        if step and not wait_until(is_visible, patience_left(self._settings.patience_seconds, written)):
            folders = [c for c in self._in_lineage() if c.step == step]
            lost = folders[0] if folders else Checkpoint.of(self._run_dir, step, self.lineage.attempt)
            self.set_aside(lost, f"{MANIFEST} is missing")


def _reason(checkpoint: Checkpoint) -> str | None:
    """Why it was saved."""
    try:
        return str(checkpoint.manifest["reason"])
    except Damaged:
        return None


class Folder(NamedTuple):
    step: int
    attempt: int
    committed: bool = True
    set_aside: bool = False
    only_as_best: bool = False
    """It was saved only for its held-out loss, and so is not one of `keep_last`."""


def expendable(
    folders: Sequence[Folder], lineage: Lineage, settings: CheckpointConfig, needed: Collection[int | None]
) -> list[Folder]:
    """What may go once a save has committed. `needed` are the best step and the one that a spike would return to."""
    ours = sorted(f for f in folders if lineage.holds(f.step, f.attempt) and f.committed and not f.set_aside)
    if not ours:
        return []
    kept = {*[f for f in ours if not f.only_as_best][-settings.keep_last :], *(f for f in ours if f.step in needed)}
    left_by_user = {rollback.left for rollback in lineage.rollbacks}

    def stays(folder: Folder) -> bool:
        # Only rank 0 prunes, so the others may already be writing the next save.
        if folder.set_aside or (folder.attempt, folder.step) > (lineage.attempt, lineage.last_saved):
            return True
        milestone = settings.keep_every is not None and folder.step % settings.keep_every == 0
        return folder.committed and (folder in kept or milestone or folder[:2] in left_by_user)

    return [folder for folder in folders if not stays(folder)]


def is_rolling_back(events: Sequence[runlog.Row], step: int) -> bool:
    """Whether the last `--rollback-to` went to this step, and its command has only been interrupted since."""
    for event in reversed(events):
        if event["event"] == "exit" and event["outcome"] != "interrupted":
            return False
        if event["event"] == "rollback" and event["reason"] == _MANUAL:
            return bool(event["to_step"] == step)
    return False


def roll_back_to(config: RunConfig, fence: Fence, step: int) -> None:
    """`--rollback-to`: go back as the spike guard would. Step 0 starts again, at the full rate."""
    if step:
        find_checkpoint(config.run_dir, step)
    manager, rule = CheckpointManager(config, fence), config.train.spikes
    newest = list_checkpoints(config.run_dir)[-1:]
    left = (newest[0].step, newest[0].attempt) if newest else (0, 0)
    factor = rule.lr_factor if step else 1.0
    if not step:
        manager.lineage = replace(
            manager.lineage, rollbacks=tuple(replace(r, lr_factor=1.0) for r in manager.lineage.rollbacks if r.left)
        )
    reached = max(left[0], manager.lineage.last_saved)
    manager.roll_back(Rollback(reached, step, _MANUAL, factor, step + rule.low_steps, rule.ramp_steps, left=left))


def find_origin(origin: str) -> Checkpoint:
    """The checkpoint that `--from` names: `RUN:STEP`, where RUN is a run's folder or file, or a checkpoint's folder."""
    if Path(origin).expanduser().is_dir() and not runlog.folder(Path(origin).expanduser()).is_dir():
        return Checkpoint.open(Path(origin).expanduser())
    name, _, step = origin.rpartition(":")
    if not name or not step.isdecimal():
        raise UserError(f"--from {origin}: write it as RUN:STEP, such as runs/base:2000.")
    run = Path(name).expanduser()
    return find_checkpoint(load_config(run).run_dir if run.is_file() else run, int(step))


def is_forked_from(run_dir: Path, origin: str) -> bool:
    return read_lineage(run_dir).forked_from == origin


def fork(config: RunConfig, fence: Fence, origin: str, source: Checkpoint) -> None:
    """`--from`: begin this run with a copy of the checkpoint, which the other run is then free to prune."""
    if any(checkpoint.committed and checkpoint.attempt for checkpoint in every_folder(config.run_dir)):
        raise UserError(f"--from starts a new run, and {config.run_dir} has checkpoints. Set another run_dir.")
    copy = Checkpoint.of(config.run_dir, source.step, 0)
    copy.remove()
    copy.path.mkdir(parents=True)
    for name in source.manifest["files"]:
        _link_or_copy(source.path / name, copy.path / name)
    rollbacks = Lineage.from_json(source.manifest["line"]).rollbacks
    parent = os.path.relpath((source.path / "../../..").resolve(), config.run_dir)
    lineage = Lineage(fence.attempt, ((0, source.step),), source.step, None, rollbacks, origin, parent)
    fence.check()
    copy.commit(source.manifest | {"attempt": 0, "reason": "fork", "line": lineage.to_json(), "best": None})
    write_lineage(config.run_dir, lineage)
    runlog.log_event(config.run_dir, "fork", fence.attempt, step=source.step, origin=origin)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)
