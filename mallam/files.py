"""Durable writes and checksums."""

import contextlib
import errno
import glob
import json
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from .errors import UserError

# A file changed this recently could change again within one tick of its clock, so it is not remembered.
_SETTLE_NANOSECONDS = 2_000_000_000


@dataclass(frozen=True)
class FileEntry:
    size: int
    checksum: str
    """XXH3-128 of the content, in hexadecimal."""


def is_url(path: str | Path) -> bool:
    """Also after `Path` has made s3:/bucket of s3://bucket."""
    return re.match(r"[A-Za-z][\w+.-]+:/", str(path)) is not None


def expand_home(path: str | Path) -> Path:
    """A local path as the user typed it. Unlike `Path.expanduser`, it leaves a name such as ~old.csv alone."""
    if is_url(path):
        raise UserError(f"{path} is a URL, and a local path is needed here.")
    return Path(os.path.expanduser(path))


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mallam", name)


def describe(path: Path) -> FileEntry:
    digest, size = xxhash.xxh3_128(), 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            size += len(chunk)
    return FileEntry(size, digest.hexdigest())


def digest_of(value: object) -> str:
    """A checksum of anything that JSON can hold, whatever the order of its keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some shared volumes cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`, which replaces it durably if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def remove_partials(path: Path) -> None:
    """Deletes what killed writers of `path` left beside it."""
    for leftover in path.parent.glob(f".{glob.escape(path.name[:100])}.????????.partial"):
        leftover.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or delete it and run again.") from None


def content_checksums(paths: Iterable[Path], memory: Path) -> list[str]:
    """Each file's checksum. `memory` keeps them by size and times, so an unchanged file is not read again."""
    try:
        known = json.loads(memory.read_bytes())
    except (OSError, ValueError):
        known = {}
    checksums, settled = [], {}
    for path in paths:
        status = path.stat()
        key = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{path}"
        checksums.append(known.get(key) or describe(path).checksum)
        if time.time_ns() - status.st_ctime_ns > _SETTLE_NANOSECONDS:
            settled[key] = checksums[-1]
    if settled != known and memory.parent.is_dir():
        with contextlib.suppress(OSError):  # a read-only run folder only costs time
            write_json(memory, settled)
    return checksums


def storage_problem(error: OSError) -> str | None:
    """What to tell the user about a full, read-only or missing place; None for any other error."""
    place = error.filename or "the run's storage"
    text = str(error)  # Arrow and safetensors report the cause in words only
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in text:
        return f"No room is left for {place}. Free some space and run the same command: finished work is kept."
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) and error.filename:
        return f"Cannot use {place}: {error.strerror}. Fix its permissions and run the same command."
    if error.errno in (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG) and error.filename:
        return f"Cannot use {place}: {error.strerror}. Choose another path, or move what is in the way."
    return None
