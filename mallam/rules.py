"""Versions of the data stages' rules. A new run gets the newest; a run with checkpoints keeps the data that it has."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .config import RunConfig
from .config.sources import Source
from .console import say
from .files import write_text
from .folders import DATA_FOLDERS
from .manifest import MANIFEST, RULES, Fingerprint, has_checkpoints, read_manifest

# Stage -> what each later version does differently, from version 2 on. A release that changes a stage's output for
# the same settings, by a new rule or a new default, adds one entry.
CHANGES: Mapping[str, tuple[str, ...]] = {
    "scrape": ("read files and pages more faithfully, and obey sites that opt out of training",),
    "clean": ("redact personal data, and drop low-quality text, spam and more boilerplate",),
    "dedup": ("ignore case in every script when it compares documents",),
    "pack": ("choose held-out documents in a way that cleaning cannot change",),
}
# The defaults of version 1 that have changed since. Its fingerprints omit them.
_FIRST_DEFAULTS: Mapping[str, Mapping[str, Any]] = {"clean": {"redact": []}}


def with_rules(stage: str, fingerprint: Fingerprint) -> Fingerprint:
    """Adds the version of this release's rules to a stage's fingerprint."""
    return replace(fingerprint, settings={**fingerprint.settings, RULES: 1 + len(CHANGES[stage])})


def wanted_fingerprint(
    config: RunConfig, stage: str, folder: Path, fingerprint: Fingerprint, section: BaseModel | None = None
) -> Fingerprint:
    """Returns the fingerprint that `folder` must have to be up to date in this run.

    That is the stored one if the run has checkpoints and only the release has changed since. `section` is the part
    of the config that the fingerprint's settings come from, if that is not the whole.
    """
    stored = read_manifest(folder) if has_checkpoints(config.run_dir) else None
    if stored and stored.fingerprint.inputs == fingerprint.inputs:
        old = {key: value for key, value in stored.fingerprint.settings.items() if key != RULES}
        values = (section or config).model_dump(mode="json")
        for key, default in _FIRST_DEFAULTS.get(stage, {}).items():
            if RULES not in stored.fingerprint.settings and values[stage][key] == default:
                old[stage] = {key: default} | old[stage]
        old = _without_new_defaults(old, fingerprint.settings, values)
        if not fingerprint.changes_since(replace(fingerprint, settings=old)):
            return stored.fingerprint
    return with_rules(stage, fingerprint)


def changes_to(config: RunConfig, stage: str, source: str, fingerprint: Fingerprint) -> list[str]:
    """How a source's stored output differs from `fingerprint`. Inputs that it does not name count as unchanged."""
    folder = config.data_dir / DATA_FOLDERS[stage] / source
    if (stored := read_manifest(folder)) is None:
        return []
    fingerprint = replace(fingerprint, inputs={**stored.fingerprint.inputs, **fingerprint.inputs})
    return wanted_fingerprint(config, stage, folder, fingerprint).changes_since(stored.fingerprint)


def _without_new_defaults(old: Mapping[str, Any], new: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Fingerprints omit defaults, so a value that the user wrote leaves them when it becomes the default."""
    kept = {}
    for key, value in old.items():
        if all(isinstance(each, Mapping) for each in (value, new.get(key), values.get(key))):
            kept[key] = _without_new_defaults(value, new[key], values[key])
        elif key in new or not _is_part_of(value, values.get(key)):
            kept[key] = value
    return kept


def _is_part_of(part: Any, whole: Any) -> bool:
    if isinstance(part, Mapping) and isinstance(whole, Mapping):
        return all(_is_part_of(value, whole.get(key)) for key, value in part.items())
    return bool(part == whole)


def source_in_run(config: RunConfig, name: str) -> Source:
    """Returns a source. If it sets no `profile`, a run with checkpoints keeps the one that its data was made with."""
    source = config.sources[name]
    if "profile" not in source.model_fields_set and source.path and has_checkpoints(config.run_dir):
        stored = read_manifest(config.data_dir / "documents" / name)
        if stored and stored.fingerprint.settings.get("profile") == "code":
            return source.model_copy(update={"profile": "code"})
    return source


def missed_changes(data_dir: Path) -> list[str]:
    """What this release would do differently from the one that made the data."""
    missed: list[str] = []
    for stage, changes in CHANGES.items():
        manifests = [read_manifest(path.parent) for path in data_dir.glob(f"{DATA_FOLDERS[stage]}/*/{MANIFEST}")]
        if versions := [manifest.fingerprint.settings.get(RULES, 1) for manifest in manifests if manifest]:
            missed += changes[min(versions) - 1 :]
    return missed


def announce_missed_changes(config: RunConfig) -> None:
    """Says once that a run in progress keeps data that an earlier release made."""
    if not has_checkpoints(config.run_dir) or not (missed := missed_changes(config.data_dir)):
        return
    note = config.run_dir / "train" / "kept-data.txt"
    text = f"This run keeps the data that an earlier release made for it. A new run would also {'; '.join(missed)}."
    if not note.exists() or note.read_text() != text:
        say(text)
        write_text(note, text)
