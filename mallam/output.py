"""A folder made part by part, which can be killed at any moment and is committed whole.

Workers write into the attempt's own scratch folder. The lease's holder moves each finished part to a
staging folder and records it there. The last output stays readable until the new one is committed.
"""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from .files import FileEntry, describe, read_json, sync, write_json
from .lease import Lease
from .manifest import MANIFEST, PRUNED, Fingerprint, Format, Manifest, read_manifest

_WORK = ".work"
_PENDING = "pending.json"


@dataclass(frozen=True)
class Part:
    """A finished piece of work: its files by relative name, and JSON that says what they hold."""

    files: Mapping[str, FileEntry] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, scratch: Path, names: Iterable[str], details: Mapping[str, Any] | None = None) -> Self:
        """Makes the named files durable and takes their checksums, in the worker that wrote them."""
        files = {}
        for name in names:
            sync(scratch / name)
            files[name] = describe(scratch / name)
        return cls(files, details or {})


class Output:
    def __init__(self, folder: Path, format: Format, fingerprint: Fingerprint, lease: Lease) -> None:
        """Picks up the parts that earlier attempts finished for the same fingerprint."""
        self.folder, self.format, self.fingerprint, self._lease = folder, format, fingerprint, lease
        self._work = folder / _WORK
        self.staging = self._work / fingerprint.digest
        """Where finished parts' files lie until the commit."""
        self.scratch = self._work / f"attempt-{lease.attempt}"
        """Where this attempt's workers write."""
        lease.check()
        self._finish_commit(reopen=True)
        for leftover in self._work.glob("*"):
            if leftover != self.staging:
                shutil.rmtree(leftover, ignore_errors=True)
        self.staging.mkdir(parents=True, exist_ok=True)
        self.scratch.mkdir(exist_ok=True)
        self._journal = self.staging / ".parts.jsonl"
        self.parts = self._finished_parts()

    def add(self, key: str, part: Part) -> None:
        """Takes a part's files from the scratch folder. From then on the part survives a kill."""
        self._lease.check()
        for name in part.files:
            _move(self.scratch / name, self.staging / name)
        with self._journal.open("a") as journal:
            # The leading newline ends a record that a kill left torn.
            journal.write("\n" + json.dumps({"key": key, **asdict(part)}))
        sync(self._journal)
        self.parts[key] = part

    def commit(self, details: Mapping[str, Any] | None = None, keys: Iterable[str] | None = None) -> Manifest:
        """Replaces the last output by the parts named in `keys`: by default, by all of them."""
        chosen = [self.parts[key] for key in (self.parts if keys is None else keys)]
        files = {name: entry for part in chosen for name, entry in part.files.items()}
        manifest = Manifest(self.format, self.fingerprint, dict(sorted(files.items())), details or {})
        old = read_manifest(self.folder, self.format)
        stale = [name for name in (old.files if old else ()) if name not in files]
        self._lease.check()
        write_json(self._work / _PENDING, {"manifest": manifest.to_json(), "stale": stale})
        self._finish_commit()
        return manifest

    def _finish_commit(self, reopen: bool = False) -> None:
        """Every step here can be repeated, so the next attempt ends a commit that a kill cut short.

        With `reopen`, a cut commit of this very fingerprint goes back to staging, so its parts count as finished.
        """
        if not (self._work / _PENDING).exists():
            return
        pending = read_json(self._work / _PENDING)
        manifest = Manifest.from_json(pending["manifest"])
        staging = self._work / manifest.fingerprint.digest
        for name in (MANIFEST, PRUNED, *pending["stale"]):
            (self.folder / name).unlink(missing_ok=True)
        if reopen and staging == self.staging:
            for name in manifest.files:
                if not (staging / name).exists() and (self.folder / name).exists():
                    _move(self.folder / name, staging / name)
            (self._work / _PENDING).unlink()
            return
        for name in manifest.files:
            if (staging / name).exists():
                _move(staging / name, self.folder / name)
        self._lease.check()
        manifest.write(self.folder)
        (self._work / _PENDING).unlink()
        shutil.rmtree(self._work, ignore_errors=True)

    def _finished_parts(self) -> dict[str, Part]:
        parts = {}
        for line in self._journal.read_bytes().splitlines() if self._journal.exists() else ():
            try:
                record = json.loads(line)
            except ValueError:
                continue
            files = {name: FileEntry(**entry) for name, entry in record["files"].items()}
            if all(_has_size(self.staging / name, entry.size) for name, entry in files.items()):
                parts[record["key"]] = Part(files, record["details"])
        return parts


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
