"""manifest.json: written last, it says what a folder holds and what that was made from."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from .errors import UserError
from .files import FileEntry, content_checksums, describe, digest_of, read_json, write_json

MANIFEST = "manifest.json"
PRUNED = "pruned.json"
"""Beside a stage's manifest when its files were freed on purpose, which leaves the stage up to date."""
RULES = "rules"
"""Among a fingerprint's settings, the version of the stage's rules."""


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def stamped(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **content}

    def read(self, path: Path) -> dict[str, Any]:
        """A JSON file whose content was `stamped`."""
        return self.checked(path, read_json(path))

    def checked(self, path: Path, stored: Any) -> dict[str, Any]:
        if not (isinstance(stored, dict) and stored.get("format") == self.name and type(stored.get("version")) is int):
            raise UserError(f"{path} is not in mallam's '{self.name}' format. Choose another folder.")
        self.refuse_newer(path, stored["version"])
        return stored

    def refuse_newer(self, place: Path | str, version: int) -> None:
        if version > self.version:
            raise UserError(
                f"{place} has version {version} of the '{self.name}' format, and this mallam reads up to "
                f"version {self.version}. Upgrade mallam."
            )


@dataclass(frozen=True)
class Fingerprint:
    """All that decides an output: never an absolute path, an executor or a number of workers."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """JSON values under their config keys, such as {"dedup": {"threshold": 0.95}}."""
    inputs: Mapping[str, str] = field(default_factory=dict)
    """A digest of each input's content, under a name that the user would know."""

    @property
    def digest(self) -> str:
        return digest_of([self.settings, self.inputs])

    def changes_since(self, old: Self) -> list[str]:
        settings = json.loads(json.dumps(self.settings))
        changes = list(setting_changes({**old.settings, RULES: None}, {**settings, RULES: None}))
        if old.settings.get(RULES) != settings.get(RULES):
            changes.append("another release made it, by other rules")
        changes += [f"{name} is gone" for name in old.inputs if name not in self.inputs]
        for name, digest in self.inputs.items():
            if old.inputs.get(name) != digest:
                changes.append(f"{name} changed" if name in old.inputs else f"{name} is new")
        return changes


def setting_changes(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """A phrase for each dotted key whose value differs."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from setting_changes(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        before, after = json.dumps(old, ensure_ascii=False), json.dumps(new, ensure_ascii=False)
        yield f"{key} changed" + (f" from {before} to {after}" if len(before + after) < 60 else "")


@dataclass(frozen=True)
class Manifest:
    format: Format
    fingerprint: Fingerprint
    files: Mapping[str, FileEntry]
    """By path relative to the folder. A subfolder is included by naming its own manifest."""
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Of the files' content: what a later stage puts among its inputs."""
        return digest_of({name: entry.checksum for name, entry in self.files.items()})

    def to_json(self) -> dict[str, Any]:
        files = {name: asdict(entry) for name, entry in sorted(self.files.items())}
        return self.format.stamped({"fingerprint": asdict(self.fingerprint), "details": self.details, "files": files})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        files = {name: FileEntry(**entry) for name, entry in stored["files"].items()}
        format = Format(stored["format"], stored["version"])
        return cls(format, Fingerprint(**stored["fingerprint"]), files, stored["details"])

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.to_json())


def has_checkpoints(run_dir: Path) -> bool:
    return any(run_dir.glob(f"train/checkpoints/*/{MANIFEST}"))


def read_manifest(folder: Path, format: Format | None = None) -> Manifest | None:
    """The folder's manifest, or None if nothing is committed there."""
    path = folder / MANIFEST
    try:
        return Manifest.from_json(format.read(path) if format else read_json(path))
    except FileNotFoundError:
        return None
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"{path} is not a manifest of mallam's. Move it, or choose another folder.") from None


def mark_pruned(folder: Path) -> None:
    write_json(folder / PRUNED, Format("pruned", 1).stamped({}))


def listed_files(folder: Path) -> dict[str, FileEntry]:
    """The files that the folder's manifest names, and those of the manifests among them."""
    manifest = read_manifest(folder)
    files = dict(manifest.files) if manifest else {}
    for inner in [Path(name).parent for name in files if Path(name).name == MANIFEST]:
        files |= {f"{inner}/{name}": entry for name, entry in listed_files(folder / inner).items()}
    return files


def damage(folder: Path, manifest: Manifest, read_files: bool = False) -> str | None:
    """Names the first file that is missing or damaged.

    Unless `read_files` asks for all, large files are read only if they were written to or copied after the commit.
    Shards are not: each of their samples is checked as it is read.
    """
    stored, suspects = folder / MANIFEST, {}
    committed = stored.stat().st_mtime_ns if stored.exists() else 0
    for name, entry in manifest.files.items():
        path = folder / name
        if not path.is_file():
            return f"{path} is missing"
        status, is_small = path.stat(), path.suffix in (".json", ".jinja") and path.name != MANIFEST
        if status.st_size != entry.size or ((read_files or is_small) and describe(path) != entry):
            return f"{path} is damaged"
        if path.suffix == ".parquet" and status.st_ctime_ns > committed and not read_files:
            suspects[path] = entry.checksum
        inner = read_manifest(path.parent) if path.name == MANIFEST else None
        if inner and (found := damage(path.parent, inner, read_files)):
            return found
    checksums = zip(suspects, content_checksums(suspects, folder / ".checked") if suspects else (), strict=True)
    return next((f"{path} is damaged" for path, checksum in checksums if checksum != suspects[path]), None)


def why_outdated(folder: Path, format: Format, fingerprint: Fingerprint) -> str | None:
    """Why the folder must be made again, or None if it is what the fingerprint asks for."""
    manifest = read_manifest(folder, format)
    if manifest is None:
        return "it has not finished" if folder.is_dir() else "it has not run"
    if changes := fingerprint.changes_since(manifest.fingerprint):
        return "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if len(changes) > 3 else "")
    return None if (folder / PRUNED).exists() else damage(folder, manifest)
