"""Brings a run folder up to its backup, and tells when the data that it fetched stands in for the sources."""

import importlib
import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..buckets import Bucket
from ..config import RunConfig
from ..config.load import SAVED_CONFIG
from ..console import Progress, say, warn
from ..errors import UserError
from ..files import digest_of, read_json, write_json
from ..folders import DOCUMENT_FOLDERS
from ..manifest import MANIFEST, Format, has_checkpoints, mark_pruned, read_manifest
from . import inputs
from .store import (
    DATA,
    DATA_RECORD,
    EVENTS,
    FOLDER,
    INPUTS,
    LOGS,
    RESULTS,
    BackupError,
    Snapshot,
    Stored,
    fetch,
    holds,
    local_path,
    step_of,
)

_RECORD = Format("backed-up data", 1)
_RESTORED = f"{FOLDER}/restored"
_FETCHING_INPUTS = f"{FOLDER}/fetching-inputs"
_SECTIONS = {"sources", "clean", "dedup", "tokenizer", "pack"}
_CHECKPOINTS_FETCHED = 3  # the newest, and those that a spike may roll back to


def record_data(config: RunConfig) -> None:
    """Notes what the data, which is up to date, was made from."""
    if not has_restored_data(config):
        forget_restored_data(config)
        manifests = (read_manifest(config.data_dir / name) for name in ("tokenizer", "shards"))
        made = [manifest and manifest.digest for manifest in manifests]  # so that other data has another record
        record = {"settings": _data_settings(config), "files": _source_files(config), "made": made}
        write_json(config.run_dir / DATA_RECORD, _RECORD.stamped(record))


def has_restored_data(config: RunConfig) -> bool:
    """Whether the data came from a backup, and neither its settings nor any source that is here has changed since."""
    if not all((config.run_dir / name).exists() for name in (_RESTORED, DATA_RECORD)):
        return False
    record = _RECORD.read(config.run_dir / DATA_RECORD)
    same_files = all(record["files"].get(name, digest) == digest for name, digest in _source_files(config).items())
    return bool(record["settings"] == _data_settings(config) and same_files)


def forget_restored_data(config: RunConfig) -> None:
    """Called before a data stage runs: from then on, the stages' own manifests say what is up to date."""
    (config.run_dir / _RESTORED).unlink(missing_ok=True)


def _data_settings(config: RunConfig) -> Any:
    """Only what the user wrote, so a later release's defaults change nothing."""
    written = config.model_dump(mode="json", include=_SECTIONS, exclude_unset=True)
    return _portable(written) | {"order": list(config.sources)}


def _portable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _portable(inner) for key, inner in value.items() if key not in ("license", "credit")}
    if isinstance(value, list):
        return [_portable(inner) for inner in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def identity(config: RunConfig) -> dict[str, Any]:
    """What tells this run from another: its name, and the settings that decide what it learns, but not its length."""
    recipe = {*importlib.import_module("mallam.pretrain.resume").RECIPE, "mix"} - {"steps"}
    include: Any = {"model": True, "train": recipe} | dict.fromkeys(_SECTIONS - {"sources"}, True)

    def settings(only_stated: bool) -> dict[str, Any]:
        sections = _portable(config.model_dump(mode="json", include=include, exclude_unset=only_stated))
        return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}

    always = {"seed": config.seed, "sources": list(config.sources)}
    return {"name": _name(config), "settings": settings(False) | always, "stated": [*settings(True), *always]}


def _name(config: RunConfig) -> str | None:
    """None under `run_dir: .`, where the folder is whichever one the run file was put in."""
    holds_run_file = any(path.name != SAVED_CONFIG for path in config.run_dir.glob("*.y*ml"))
    return None if holds_run_file else config.run_dir.name


def refuse_another_name(config: RunConfig, snapshot: Snapshot) -> None:
    if (name := snapshot.run.get("name")) and _name(config) not in (name, None):
        raise UserError(
            f"{config.backup} is the backup of the run '{name}', and this is '{config.run_dir.name}'. Give this run "
            f"another `backup`. If they are one run, its run_dir must end in /{name}."
        )


def refuse_another_run(config: RunConfig, snapshot: Snapshot) -> None:
    """A folder with checkpoints shows by its event log whose they are. An empty one has only its settings."""
    refuse_another_name(config, snapshot)
    if not snapshot.checkpoints or (has_checkpoints(config.run_dir) and (config.run_dir / EVENTS).exists()):
        return
    ours = identity(config)
    old, new = snapshot.run["settings"], ours["settings"]
    keys = sorted({*snapshot.run["stated"], *ours["stated"]} & old.keys() & new.keys())
    if changes := [f"{key} was {old[key]} and is now {new[key]}" for key in keys if old[key] != new[key]]:
        raise UserError(
            f"{config.backup} is the backup of a run with other settings: {'; '.join(changes)}. Give this run another "
            "`backup`. To change that run instead, first fetch it with its old settings and `mallam run --until pack`."
        )


def _source_files(config: RunConfig) -> dict[str, str]:
    """A digest of the names and sizes of each local source's files, if they are on this machine."""
    from ..readers import find_files

    digests = {}
    for name, source in config.sources.items():
        try:
            files = find_files(source.path, portable=True)
        except UserError:
            continue
        digests[name] = digest_of([[file.name, file.size] for file in files])
    return digests


def _event_blocks(snapshot: Snapshot) -> list[Stored]:
    return [stored for stored in snapshot.parts.get(LOGS, ()) if stored.name == EVENTS]


def is_ahead(config: RunConfig, snapshot: Snapshot) -> bool:
    """Whether this folder has all the training that the backup has. The event log only grows, so it shows that."""
    if blocks := _event_blocks(snapshot):
        return all(holds(config.run_dir / EVENTS, stored) for stored in blocks)
    return DATA not in snapshot.parts or (config.data_dir / "tokenizer").is_dir()


def is_behind(bucket: Bucket, config: RunConfig, snapshot: Snapshot) -> bool:
    """Whether this folder is to be restored. Refuses if each of the two has training that the other lacks."""
    blocks, path = _event_blocks(snapshot), config.run_dir / EVENTS
    if not has_checkpoints(config.run_dir) or not path.exists():
        return bool(snapshot.checkpoints) or not path.exists()
    if not snapshot.checkpoints or is_ahead(config, snapshot):
        return False
    with tempfile.TemporaryDirectory() as scratch:
        fetch(bucket, config.model_copy(update={"run_dir": Path(scratch)}), blocks)
        if Path(scratch, EVENTS).read_bytes().startswith(path.read_bytes()):
            return True
    raise UserError(
        f"{config.run_dir} and its backup {bucket.url} each hold training that the other lacks. To go on from the "
        f"backup, move {path.parent} away. To go on from this folder, name an empty `backup`."
    )


def restore(bucket: Bucket, config: RunConfig, snapshot: Snapshot, behind: bool, steps: Collection[int]) -> list[str]:
    """Fetches what this folder lacks, with the checkpoints of `steps`. Returns the parts that proved damaged."""
    damaged = []

    def fetched(name: str) -> bool:
        try:
            _fetch_part(bucket, config, name, snapshot.parts[name])
        except BackupError as error:
            warn(f"The backup of {name} is damaged, and is passed over: {error}.")
            damaged.append(name)
        return name not in damaged

    if _lacks_data(bucket, config, snapshot):
        _restore_data(bucket, config, snapshot.parts[DATA])
    if behind or (config.run_dir / _FETCHING_INPUTS).exists():
        _restore_inputs(bucket, config, snapshot.parts.get(INPUTS, ()))
    sound: list[str] = []
    for name in snapshot.checkpoints:
        asked_for = step_of(name) in steps and not (config.run_dir / name / MANIFEST).exists()
        if (asked_for or (behind and len(sound) < _CHECKPOINTS_FETCHED)) and fetched(name):
            sound.append(name)
            if best := read_json(config.run_dir / name / MANIFEST).get("best"):
                steps = {*steps, best["step"]}
    if not behind:
        return damaged
    if snapshot.checkpoints and not sound:
        raise BackupError(
            f"Every checkpoint in {bucket.url} is damaged; none was deleted. Restore one there, or name an empty "
            "`backup` to start again."
        )
    for name in RESULTS:
        if name in snapshot.parts:
            fetched(name)
    if snapshot.checkpoints:  # each one records its own lineage, and older records would overrule that
        shutil.rmtree(config.run_dir / "train" / "attempts", ignore_errors=True)
        say(f"Restored step {step_of(sound[0]):,} from {bucket.url}.")
    # Last, because the event log is what says that this folder is no longer behind.
    return damaged + _restore_logs(bucket, config, snapshot.parts.get(LOGS, ()))


def _fetch_part(bucket: Bucket, config: RunConfig, name: str, part: Sequence[Stored]) -> None:
    with Progress(f"fetching {name}", sum(stored.size for stored in part)) as progress:
        fetch(bucket, config, part, progress)


def _restore_inputs(bucket: Bucket, config: RunConfig, part: Sequence[Stored]) -> None:
    """Puts the inputs that are absent where the run file names them. No file is replaced."""
    was_cut = (mark := config.run_dir / _FETCHING_INPUTS).exists()  # then a folder may hold only some of its files
    absent = [f"{name}/" for name, path in inputs.named(config).items() if was_cut or not inputs.names_here(name, path)]
    if wanted := [s for s in part if s.name.startswith(tuple(absent)) and not local_path(config, s.name).exists()]:
        mark.touch()
        try:
            _fetch_part(bucket, config, "the base model, tasks and chats", wanted)
        except BackupError as error:
            raise BackupError(f"The backup is damaged: {error}. Copy that input to where the run file says.") from None
    mark.unlink(missing_ok=True)


def _restore_logs(bucket: Bucket, config: RunConfig, logs: Sequence[Stored]) -> list[str]:
    """A damaged log is left out, since the checkpoints are worth more than its rows."""
    damaged = []
    for name in sorted({stored.name for stored in logs}, key=lambda name: name == EVENTS):
        blocks = [stored for stored in logs if stored.name == name]
        try:
            fetch(bucket, config, blocks)
        except BackupError as error:
            warn(f"The backup of {name} is damaged, so that file starts again here: {error}.")
            (config.run_dir / name).unlink(missing_ok=True)
            damaged = [LOGS]
    return damaged


def _lacks_data(bucket: Bucket, config: RunConfig, snapshot: Snapshot) -> bool:
    part = {stored.name: stored for stored in snapshot.parts.get(DATA, ())}
    if not part:
        return False
    if (config.run_dir / _RESTORED).exists():  # a mere copy, which may have been cut or overtaken
        return not holds(config.run_dir / DATA_RECORD, part[DATA_RECORD]) or _lacks_a_manifest(config, part)
    if not snapshot.checkpoints:  # nothing depends on the backup's data, so any work done here wins
        return not any((config.data_dir / name).is_dir() for name in ("documents", "tokenizer", "shards"))
    if has_checkpoints(config.run_dir):
        return _lacks_a_manifest(config, part) and not (config.data_dir / "documents").is_dir()
    for name, stored in part.items():
        decisive = name == "tokenizer/tokenizer.json" or Path(name).match("shards/*/train/index.json")
        if decisive and (path := local_path(config, name)).exists() and not holds(path, stored):
            raise UserError(
                f"{path} is not the one that the checkpoints in {bucket.url} were trained on. To go on from the "
                "backup, use an empty data_dir. To start again, name an empty `backup`."
            )
    return _lacks_a_manifest(config, part)


def _lacks_a_manifest(config: RunConfig, names: Collection[str]) -> bool:
    manifests = (f"{folder}/{MANIFEST}" for folder in ("tokenizer", "shards"))
    return any(name in names and not local_path(config, name).exists() for name in manifests)


def _restore_data(bucket: Bucket, config: RunConfig, part: Sequence[Stored]) -> None:
    """The documents are not in a backup. Their manifests are, and come back as after `mallam prune --all`."""
    (config.run_dir / DATA_RECORD).unlink(missing_ok=True)
    (config.run_dir / _RESTORED).touch()
    for stored in part:
        path = local_path(config, stored.name)
        if stored.name.partition("/")[0] in DOCUMENT_FOLDERS.values() and not holds(path, stored):
            mark_pruned(path.parent)
    try:
        _fetch_part(bucket, config, "the tokenizer and shards", part)
    except BackupError as error:
        forget_restored_data(config)
        raise BackupError(
            f"The backup is damaged: {error}. Delete that object, and make the same data again where the sources are, "
            "with `mallam run --until pack --set backup=null`. Then `mallam run` there repairs the backup."
        ) from None
