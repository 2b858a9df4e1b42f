"""What a backup looks like in its bucket: the run's files, the snapshots that list them, and the writers' claims.

A file counts only once a snapshot lists it, and a snapshot is written after all its files. The newest snapshot wins;
the one before it stays readable.
"""

import contextlib
import itertools
import json
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import xxhash

from .. import lease
from ..buckets import Bucket
from ..config import RunConfig
from ..console import Progress, say, warn
from ..errors import RunError, UserError
from ..files import FileEntry, atomic_path, describe, digest_of, remove_partials
from ..folders import DATA_FOLDERS
from ..manifest import MANIFEST, Format
from ..retry import wait_until
from . import inputs

T = TypeVar("T")
R = TypeVar("R")

FOLDER = ".backup"
"""Holds the backup's own records, in the bucket and in the run folder."""
DATA, INPUTS, LOGS, CHECKPOINTS = "data", "inputs", "logs", "train/checkpoints/"
RESULTS = ("eval", "model", "finetune", "report.html")
DATA_RECORD = f"{FOLDER}/data.json"
EVENTS = "train/events.jsonl"
SNAPSHOTS, WRITERS = f"{FOLDER}/snapshots/", f"{FOLDER}/writers/"
EXPIRY_S = 40.0
BEATS_PER_EXPIRY = 5
_FORMAT = Format("backup", 1)
_FILES_AT_ONCE = 4


class BackupError(RunError):
    """The backup is damaged, or another machine has taken it over."""


@dataclass(frozen=True)
class Stored:
    """One object: a whole file of the run, or one block of a log."""

    name: str
    key: str
    size: int
    checksum: str
    offset: int = 0


@dataclass(frozen=True)
class Snapshot:
    key: str = ""
    time: float = 0.0
    parts: Mapping[str, Sequence[Stored]] = field(default_factory=dict)
    """What is restored together: DATA, INPUTS, LOGS, each of RESULTS, and each checkpoint by its folder."""
    run: Mapping[str, Any] = field(default_factory=dict)
    """Which run this is, as `identity` gives it."""

    @property
    def objects(self) -> set[str]:
        return {self.key, *(stored.key for part in self.parts.values() for stored in part)} - {""}

    @property
    def checkpoints(self) -> list[str]:
        """Newest first."""
        return newest_first(name for name in self.parts if name.startswith(CHECKPOINTS))

    @property
    def step(self) -> int:
        return step_of(self.checkpoints[0]) if self.checkpoints else 0

    def encoded(self) -> bytes:
        parts = {name: [asdict(stored) for stored in part] for name, part in self.parts.items()}
        fields = {"time": self.time, "parts": parts, "run": self.run, "checksum": digest_of([parts, self.run])}
        return json.dumps(_FORMAT.stamped(fields)).encode()


def step_of(checkpoint: str) -> int:
    return int(checkpoint.split("-")[-2])


def newest_first(checkpoints: Iterable[str]) -> list[str]:
    """By attempt and then by step, since a rollback makes the steps go back."""
    return sorted(checkpoints, key=lambda name: (int(name.rpartition("-a")[2]), step_of(name)), reverse=True)


def is_ours(key: str) -> bool:
    """Whether a backup could have written this key. It touches no other."""
    return key.partition("/")[0] in (FOLDER, "train", *DATA_FOLDERS.values(), *RESULTS)


def local_path(config: RunConfig, name: str) -> Path:
    if name.startswith(inputs.PREFIX):
        return inputs.path_of(config, name)
    return (config.data_dir if name.partition("/")[0] in DATA_FOLDERS.values() else config.run_dir) / name


def manifests_among(names: Iterable[str]) -> list[str]:
    """In the order in which they commit: a subfolder's before its parent's."""
    return sorted((name for name in names if name.endswith(f"/{MANIFEST}")), key=lambda name: -name.count("/"))


def checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_FILES_AT_ONCE, "backup") as pool:
        return list(pool.map(work, items))


def read_snapshot(bucket: Bucket, before: Snapshot | None = None) -> Snapshot:
    """The newest sound snapshot, or the one before another. The newest is empty only if the bucket lists none."""
    keys = sorted((key for key in bucket.sizes(SNAPSHOTS) if key.endswith(".json")), reverse=True)
    for key in (key for key in keys if before is None or key < before.key):
        try:
            fields = json.loads(bucket.read(key))
            _FORMAT.refuse_newer(f"{bucket.url}/{key}", fields["version"])
            parts = {name: [Stored(**stored) for stored in part] for name, part in fields["parts"].items()}
            names = [name for part in parts.values() for stored in part for name in (stored.name, stored.key)]
            inside = all(is_ours(name) and ".." not in PurePosixPath(name).parts for name in names)
            if inside and fields["checksum"] == digest_of([fields["parts"], fields["run"]]):
                return Snapshot(key, fields["time"], parts, fields["run"])
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            pass
        warn(f"{bucket.url}/{key} is damaged, and is passed over.")
    if keys and before is None:
        raise BackupError(f"Every snapshot in {bucket.url}/{SNAPSHOTS} is damaged. Nothing there was changed.")
    return Snapshot()


def holds(path: Path, stored: Stored) -> bool:
    """Whether the local file has this object's bytes in their place."""
    digest, left = xxhash.xxh3_128(), stored.size
    try:
        with path.open("rb") as file:
            file.seek(stored.offset)
            while block := file.read(min(left, 1 << 20)):
                digest.update(block)
                left -= len(block)
    except FileNotFoundError:
        return False
    return digest.hexdigest() == stored.checksum


def fetch(bucket: Bucket, config: RunConfig, part: Iterable[Stored], progress: Progress | None = None) -> None:
    """Downloads and verifies the files that differ here. What commits them comes last, so a cut counts for nothing."""
    files: dict[str, list[Stored]] = {}
    for stored in part:
        files.setdefault(stored.name, []).append(stored)

    def fetch_file(name: str) -> None:
        _fetch_file(bucket, local_path(config, name), files[name])
        if progress:
            progress.advance(sum(stored.size for stored in files[name]))

    last = [*manifests_among(files), *(name for name in (DATA_RECORD, EVENTS) if name in files)]
    in_parallel(fetch_file, files.keys() - set(last))
    for name in last:
        fetch_file(name)


def _fetch_file(bucket: Bucket, path: Path, blocks: Sequence[Stored]) -> None:
    here = [holds(path, stored) for stored in blocks]
    if all(here) and path.stat().st_size == sum(stored.size for stored in blocks):
        return
    remove_partials(path)
    with atomic_path(path) as temporary:
        if len(blocks) == 1:
            _download(bucket, blocks[0], temporary)
            return
        with temporary.open("wb") as file, tempfile.NamedTemporaryFile() as scratch:
            for stored, held in zip(blocks, here, strict=True):
                if not held:
                    _download(bucket, stored, Path(scratch.name))
                with open(path if held else scratch.name, "rb") as source:
                    source.seek(stored.offset if held else 0)
                    file.write(source.read(stored.size))


def _download(bucket: Bucket, stored: Stored, path: Path) -> None:
    for _ in range(2):  # it may have been garbled on the way
        try:
            bucket.download(stored.key, path)
        except FileNotFoundError:
            raise BackupError(f"{bucket.url}/{stored.key} is missing") from None
        if describe(path) == FileEntry(stored.size, stored.checksum):
            return
    raise BackupError(f"{bucket.url}/{stored.key} fails its checksum")


def newest_writer(bucket: Bucket) -> tuple[str, dict[str, Any]]:
    """The key of the newest claim and what it says; empty if there is none."""
    key = max(_claims(bucket), default="")
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return key, dict(json.loads(bucket.read(key))) if key else {}
    return key, {}


def _claims(bucket: Bucket) -> list[str]:
    return [key for key in bucket.sizes(WRITERS) if key.endswith(".json")]


def _number(claim: str) -> int:
    return int(claim.removeprefix(WRITERS).partition("-")[0] or 0)


class Claim:
    """One machine's right to write the backup: a lease, as in `mallam.lease`, kept in the bucket.

    It needs only listings that are up to date, since not every service can create an object exclusively.
    """

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._token = secrets.token_hex(4)
        self.number = 0
        self._snapshots = itertools.count()
        self._writing, self._released = threading.Lock(), False

    @property
    def key(self) -> str:
        return f"{WRITERS}{self.number:08d}-{self._token}.json"

    def take(self) -> None:
        """Refuses while another writer lives, and waits out a dead one."""
        key, record = newest_writer(self._bucket)
        if key != self.key:  # else an earlier try got this far
            self._wait_out(key, record)
            snapshots = [
                name.replace(SNAPSHOTS, WRITERS) for name in self._bucket.sizes(SNAPSHOTS) if name.endswith(".json")
            ]
            self.number = max(map(_number, [key, *snapshots])) + 1
        self.renew()
        if any(other != self.key and _number(other) >= self.number for other in _claims(self._bucket)):
            self.withdraw()
            raise UserError(f"Another machine began to write {self._bucket.url} at the same moment. Run only one.")

    def renew(self, problem: str | None = None) -> None:
        with self._writing:
            if not self._released:
                self._write(released=False, problem=problem)

    def release(self) -> None:
        with self._writing:
            self._released = True
            self._write(released=True)

    def let_expire(self) -> None:
        """Ends the heartbeats with no request to the bucket, and gives one that is under way a second to land."""
        self._released = True
        if self._writing.acquire(timeout=1):
            self._writing.release()

    def withdraw(self) -> None:
        with self._writing:
            self._released = True
            self._bucket.delete(self.key)

    def _write(self, **fields: Any) -> None:
        self._bucket.upload(self.key, json.dumps({**lease.this_process(), "time": time.time(), **fields}).encode())

    def next_name(self) -> str:
        """For a snapshot. It sorts after all that earlier writers wrote or may yet write."""
        return f"{self.number:08d}-{next(self._snapshots):08d}"

    def may_be_live(self, key: str) -> bool:
        """Whether the key is this claim or a later one, or the temporary file of a heartbeat."""
        return key.startswith(WRITERS) and not (key.endswith(".json") and _number(key) < self.number)

    def check(self) -> None:
        if any(_number(other) > self.number for other in _claims(self._bucket)):
            raise BackupError(f"Another machine has taken over the backup {self._bucket.url}, so this one stops.")

    def _wait_out(self, key: str, record: dict[str, Any]) -> None:
        # A wrong clock costs no safety: the holder would find the newer claim before its next snapshot, and stop.
        if not key or lease.is_over(record) or time.time() - record.get("time", time.time()) > 5 * EXPIRY_S:
            return
        say(f"Waiting up to {EXPIRY_S:.0f} s to see whether {record.get('host')} still writes {self._bucket.url}.")
        wait_until(lambda: newest_writer(self._bucket) != (key, record), EXPIRY_S, EXPIRY_S / 20)
        now = newest_writer(self._bucket)
        if now != (key, record) and not (now[0] == key and lease.is_over(now[1])):
            raise UserError(
                f"The backup {self._bucket.url} is being written by process {now[1].get('pid')} on "
                f"{now[1].get('host')}. Wait for it to finish, stop it, or give this run another `backup`."
            )
