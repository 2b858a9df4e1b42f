"""The count of what a stage received, kept and dropped, and the committed document folders that hold it."""

import shutil
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from .console import human_bytes, table
from .errors import UserError
from .files import FileEntry, describe, digest_of
from .folders import DOCUMENT_FOLDERS
from .lease import Lease
from .manifest import MANIFEST, PRUNED, Fingerprint, Format, Manifest, read_manifest
from .shards.catalog import sources_in_use

DOCUMENTS = Format("documents", 1)


@dataclass(frozen=True)
class Ledger:
    received: int = 0
    kept: int = 0
    kept_bytes: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    """Documents by reason."""

    def __post_init__(self) -> None:
        if self.received != self.kept + sum(self.dropped.values()):
            raise AssertionError(f"Documents went missing: {self}")

    @classmethod
    def total(cls, ledgers: Iterable[Self]) -> Self:
        received = kept = kept_bytes = 0
        dropped: Counter[str] = Counter()
        for ledger in ledgers:
            received, kept = received + ledger.received, kept + ledger.kept
            kept_bytes += ledger.kept_bytes
            dropped.update(ledger.dropped)
        return cls(received, kept, kept_bytes, dict(sorted(dropped.items())))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Filtered:
    """The result of a stand-alone command that keeps some documents and drops the others."""

    out: Path
    dropped_out: Path
    """The dropped documents, each with its `reason` and `detail`."""
    sources: Mapping[str, Ledger]
    """`received`, `kept`, and `dropped` by reason, for each file, folder or glob that was named."""

    @property
    def received(self) -> int:
        return sum(ledger.received for ledger in self.sources.values())

    @property
    def kept(self) -> int:
        return sum(ledger.kept for ledger in self.sources.values())


def print_ledgers(ledgers: Mapping[str, Ledger]) -> None:
    rows = {**ledgers, "(all)": Ledger.total(ledgers.values())} if len(ledgers) > 1 else ledgers
    table(
        ["source", "in", "kept", "text", "dropped"],
        [
            (name, row.received, row.kept, human_bytes(row.kept_bytes), _reasons(row.dropped))
            for name, row in rows.items()
        ],
    )


def _reasons(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in Counter(dropped).most_common())


@dataclass(frozen=True)
class SourceFolder:
    """One source's committed documents. Its manifest's details hold its `ledger`."""

    name: str
    folder: Path
    manifest: Manifest

    @property
    def ledger(self) -> Ledger:
        return Ledger(**self.manifest.details["ledger"])

    @property
    def parts(self) -> dict[Path, FileEntry]:
        """The files of kept documents, in order."""
        return self._files("part-")

    @property
    def dropped_parts(self) -> dict[Path, FileEntry]:
        return self._files("dropped-")

    @property
    def digest(self) -> str:
        """Of the kept documents alone: what a later stage puts among its inputs."""
        return digest_of([entry.checksum for entry in self.parts.values()])

    def _files(self, prefix: str) -> dict[Path, FileEntry]:
        names = sorted((name for name in self.manifest.files if name.startswith(prefix)), key=lambda n: (len(n), n))
        return {self.folder / name: self.manifest.files[name] for name in names}


def committed_sources(stage_folder: Path, only: Container[str] | None = None) -> dict[str, SourceFolder] | None:
    """A document stage's sources in order, pruned or not; None if the stage has not finished."""
    manifest = read_manifest(stage_folder, DOCUMENTS)
    if manifest is None:
        return None
    sources = {}
    for name in (name for name in manifest.details["sources"] if only is None or name in only):
        if (inner := read_manifest(stage_folder / name, DOCUMENTS)) is None:
            return None
        sources[name] = SourceFolder(name, stage_folder / name, inner)
    return sources


def readable_sources(stage_folder: Path) -> dict[str, SourceFolder]:
    """The sources of a stage whose documents are about to be read."""
    sources = committed_sources(stage_folder)
    if sources is None:
        command = next((stage for stage, name in DOCUMENT_FOLDERS.items() if name == stage_folder.name), "run")
        raise UserError(f"{stage_folder} holds no finished documents. Run `mallam {command}` first.")
    if (stage_folder / PRUNED).exists():
        raise UserError(f"The documents of {stage_folder} were pruned. `mallam run` makes them again.")
    return sources


def commit_sources(
    lease: Lease, fingerprint: Fingerprint, names: Iterable[str], details: Mapping[str, Any] | None = None
) -> None:
    """Commits the leased stage folder as these sources, each already committed, and removes those that no run uses."""
    folder, names = lease.folder, list(names)
    files = {f"{name}/{MANIFEST}": describe(folder / name / MANIFEST) for name in names}
    lease.check()
    Manifest(DOCUMENTS, fingerprint, files, {"sources": names, **(details or {})}).write(folder)
    (folder / PRUNED).unlink(missing_ok=True)
    kept = {*names, *sources_in_use(folder.parent)}
    for path in folder.glob(f"*/{MANIFEST}"):
        other = read_manifest(path.parent)
        if path.parent.name not in kept and other and other.format.name == DOCUMENTS.name:
            shutil.rmtree(path.parent)
