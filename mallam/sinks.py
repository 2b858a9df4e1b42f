"""Where a stage's documents go: a folder of Parquet parts in a run, or one --out file."""

import contextlib
import json
import math
import os
import shutil
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa
import xxhash

from . import writers
from .documents import DROPPED_SCHEMA, SCHEMA, commit_source, ledger_of, write_part
from .errors import UserError
from .files import digest_of, expand_home, sync
from .lease import Lease
from .ledger import DOCUMENTS, Ledger, commit_sources
from .manifest import MANIFEST, PRUNED, Fingerprint, why_outdated
from .output import Output, Part
from .readers import InputFile
from .stage import Sink

# mallam writes --out and its drops together. An --out that is this much newer has been replaced or edited since.
_WRITTEN_TOGETHER_SECONDS = 60


@dataclass(frozen=True)
class Result:
    """What a stage's function makes of one piece."""

    kept: "pa.Table | writers.Lines"
    """Documents or, for a sink that `takes_lines`, finished JSON lines."""
    dropped: pa.Table
    ledger: Ledger
    details: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, received: int, kept: pa.Table, dropped: pa.Table, **details: Any) -> Self:
        """Fails unless `received` is what was kept plus what was dropped."""
        return cls(kept, dropped, ledger_of(received, kept, dropped), details)


class FolderSink(Sink):
    """A document stage's folder in a run: each source is a subfolder of Parquet parts, committed by itself."""

    def __init__(self, folder: Path, only: str = "") -> None:
        """With `only`, just that source is leased, and others may be written meanwhile."""
        super().__init__(folder, DOCUMENTS)
        self.leased, self.store = folder / only, _write_part

    def open(self, source: str, fingerprint: Fingerprint, lease: Lease) -> Output | None:
        folder = self.folder / source
        if not why_outdated(folder, DOCUMENTS, fingerprint) and not (folder / PRUNED).exists():
            return None
        if self.leased == self.folder:  # until the commit, later stages must not take the folder for finished
            (self.folder / MANIFEST).unlink(missing_ok=True)
        return Output(folder, DOCUMENTS, fingerprint, lease)

    def commit_source(self, output: Output, details: Mapping[str, Any]) -> None:
        commit_source(output, details)

    def commit(self, lease: Lease, sources: list[str], fingerprint: Fingerprint) -> None:
        commit_sources(lease, fingerprint, sources)


def _write_part(result: Result, number: int, scratch: Path) -> Part:
    return write_part(scratch, number, result.ledger.received, result.kept, result.dropped, result.details)


class FileSink(Sink):
    """The --out file and its drops. Until the commit they grow in a work folder beside it, where a rerun finds them."""

    def __init__(
        self, out: str | os.PathLike[str], inputs: Iterable[InputFile], dropped_schema: pa.Schema = DROPPED_SCHEMA
    ) -> None:
        """Refuses, before any work, a name that is no known format or whose file mallam did not make."""
        self.out = expand_home(Path(out))
        self.dropped_out = writers.beside(self.out, "dropped")
        _check_out(self.out, inputs)
        super().__init__(self.out.with_name(f".{self.out.name}.work"), DOCUMENTS)
        self._suffix, self._schemas = writers.suffix_of(self.out).lower(), (SCHEMA, dropped_schema)
        self.takes_lines = self._suffix != ".parquet"
        self.store = partial(_encode, self._suffix)
        self._drafts: _Drafts | None = None

    def open(self, source: str, fingerprint: Fingerprint, lease: Lease) -> "_Section":
        self._drafts = self._drafts or _Drafts(lease)
        return _Section(self._drafts, digest_of([source, fingerprint.digest]))

    def commit_source(self, output: "_Section", details: Mapping[str, Any]) -> None:
        """A source is only a stretch of the one file."""

    def commit(self, lease: Lease, sources: list[str], fingerprint: Fingerprint) -> None:
        """The kept file comes last, and never stands beside another run's drops."""
        kept, dropped = (self._finish(lease, index) for index in range(2))
        os.utime(dropped)
        lease.check()
        self.out.unlink(missing_ok=True)
        dropped.replace(self.dropped_out)
        kept.replace(self.out)
        sync(self.out.parent)

    def publish_drops(self, lease: Lease) -> Path:
        """For a result that is refused: publishes only its drops, and spares an earlier result's two files."""
        path = writers.beside(self.out, "refused" if self.out.exists() else "dropped")
        _refuse_foreign_drops(path)
        return self._finish(lease, 1).replace(path)

    def close(self, error: BaseException | None) -> None:
        if error is None or isinstance(error, UserError):  # bad input must change before a rerun, so nothing resumes
            shutil.rmtree(self.leased, ignore_errors=True)

    def _finish(self, lease: Lease, index: int) -> Path:
        drafts = self._drafts = self._drafts or _Drafts(lease)
        drafts.cut()
        path = writers.finish(drafts.paths[index], self._suffix, self._schemas[index])
        sync(path)
        return path


class _Chunks(NamedTuple):
    """A piece's kept and dropped documents, ready to append."""

    contents: list[writers.Lines]
    checksums: list[str]
    details: Mapping[str, Any]


def _encode(suffix: str, result: Result, number: int, scratch: Path) -> _Chunks:
    contents = [writers.encode(documents, suffix) for documents in (result.kept, result.dropped)]
    details = {"ledger": result.ledger.to_json(), **result.details}
    return _Chunks(contents, [xxhash.xxh3_64_hexdigest(content) for content in contents], details)


class _Drafts:
    """Two files that are only appended to, and a journal with a record for each piece in them.

    Nothing is flushed before the commit: a rerun checks the drafts against the journal, and cuts off the rest.
    """

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.paths = [lease.folder / name for name in ("kept", "dropped")]
        self._journal = lease.folder / "journal"
        for path in (*self.paths, self._journal):
            path.touch()
        self._unclaimed = deque(self._sound_records())
        self._claimed_sizes: list[int] | None = [0, 0, 0]

    def claim(self, source: str) -> dict[str, Part]:
        """Takes over the pieces that an earlier attempt wrote next, if they are of this source."""
        parts = {}
        while self._claimed_sizes and self._unclaimed and self._unclaimed[0][0]["source"] == source:
            record, length = self._unclaimed.popleft()
            parts[record["key"]] = Part(details=record["details"])
            sizes = zip(self._claimed_sizes, [*record["sizes"], length], strict=True)
            self._claimed_sizes = [before + size for before, size in sizes]
        return parts

    def cut(self) -> None:
        """Deletes what no source has claimed. From then on the files only grow."""
        self.lease.check()
        for path, size in zip((*self.paths, self._journal), self._claimed_sizes or (), strict=False):
            os.truncate(path, size)
        self._claimed_sizes = None

    def append(self, source: str, key: str, chunks: _Chunks) -> None:
        self.cut()
        sizes = [len(content) for content in chunks.contents]
        record = {"source": source, "key": key, "sizes": sizes, "checksums": chunks.checksums}
        line = json.dumps(record | {"details": chunks.details}).encode() + b"\n"
        for path, content in zip((*self.paths, self._journal), (*chunks.contents, line), strict=True):
            _append(path, content)

    def _sound_records(self) -> Iterable[tuple[dict[str, Any], int]]:
        with self.paths[0].open("rb") as kept, self.paths[1].open("rb") as dropped, contextlib.suppress(ValueError):
            for line in self._journal.read_bytes().splitlines(keepends=True):
                record = json.loads(line)
                contents = (file.read(size) for file, size in zip((kept, dropped), record["sizes"], strict=True))
                if not line.endswith(b"\n") or list(map(xxhash.xxh3_64_hexdigest, contents)) != record["checksums"]:
                    return
                yield record, len(line)


def _append(path: Path, content: writers.Lines) -> None:
    with path.open("ab") as file:
        start = file.tell()
        file.write(content)
        # This starts writing to the disk now, so that the commit does not wait for gigabytes.
        if len(content) > 1 << 20 and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), start, len(content), os.POSIX_FADV_DONTNEED)


class _Section:
    """One source's stretch of the drafts."""

    def __init__(self, drafts: _Drafts, source: str) -> None:
        self._drafts, self._source = drafts, source
        self.scratch = drafts.lease.folder
        self.parts = drafts.claim(source)

    def add(self, key: str, part: _Chunks) -> None:
        self._drafts.append(self._source, key, part)
        self.parts[key] = Part(details=part.details)


def _check_out(out: Path, inputs: Iterable[InputFile]) -> None:
    dropped = writers.beside(out, "dropped")
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file.")
    if written := [path for path in (out, dropped, writers.beside(out, "refused")) if path.exists()]:
        clash = next((file.path for file in inputs if any(map(file.path.samefile, written))), None)
        if clash is not None:
            raise UserError(f"--out {out} would overwrite the input {clash}. Choose another name or folder.")
    _refuse_foreign_drops(dropped)
    made = dropped.stat().st_mtime + _WRITTEN_TOGETHER_SECONDS if dropped.exists() else -math.inf
    if out.exists() and out.stat().st_size and out.stat().st_mtime > made:
        raise _not_ours(out)


def _refuse_foreign_drops(path: Path) -> None:
    if path.exists() and not writers.holds_drops(path):
        raise _not_ours(path)


def _not_ours(path: Path) -> UserError:
    return UserError(
        f"{path} exists and is not as an earlier mallam command left it. Delete it, or choose another --out."
    )
