"""Gets a shard's bytes: maps its own file, or a checked copy in the host's cache."""

import bz2
import contextlib
import ctypes
import fcntl
import gzip
import hashlib
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash
import zstandard

from ..errors import UserError
from ..files import digest_of, is_url, sync
from . import mds, remote

# Python's own mmap keeps a file open for each map, and a global shuffle visits thousands of shards at once.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Mapping:
    """Owns the pages: they are unmapped when the last array over them is gone."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # threads may read until exit


def map_file(path: Path) -> npt.NDArray[np.uint8]:
    """Maps the file as a read-only array. Reading one sample does not make the kernel read megabytes ahead."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return np.empty(0, np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    _libc.madvise(address, size, mmap.MADV_RANDOM)
    return np.asarray(_Mapping(address, size))


def request_pages(view: npt.NDArray[np.uint8]) -> None:
    """Asks for all of a mapped range in one read, where touching it would take a round trip for each page."""
    start = view.ctypes.data
    _libc.madvise(start - start % mmap.PAGESIZE, view.size + start % mmap.PAGESIZE, mmap.MADV_WILLNEED)


_SUFFIX = ".cached"


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int = 50 * 10**9

    def open(self, key: str, fill: Callable[[Path], None]) -> npt.NDArray[np.uint8]:
        """Maps the file with this hexadecimal key. If it is absent, one process has `fill` write it."""
        path, incoming = self._path(key), self.folder / f"incoming-{key[:1]}"
        with contextlib.suppress(FileNotFoundError):
            return map_file(path)
        with self._locked(incoming.name):
            with contextlib.suppress(FileNotFoundError):
                return map_file(path)
            shutil.rmtree(incoming, ignore_errors=True)  # what a killed process left
            incoming.mkdir()
            fill(incoming / key)
            sync(incoming / key)
            data = map_file(incoming / key)
            with self._locked("room"):
                self._make_room(len(data))
                (incoming / key).replace(path)
            shutil.rmtree(incoming)
        return data

    def touch(self, key: str) -> None:
        """Marks the file as used just now."""
        with contextlib.suppress(OSError):
            os.utime(self._path(key))

    def holds(self, key: str) -> bool:
        return self._path(key).exists()

    def discard(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / (key + _SUFFIX)

    def _make_room(self, size: int) -> None:
        files = []
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        excess = size + sum(size for _, size, _ in files) - self.limit
        for _, freed, path in sorted(files):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= freed

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{name}.lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


_OPENERS: dict[str, Callable[..., Any]] = {"zstd": zstandard.open, "gz": gzip.open, "bz2": bz2.open}


def read_small(location: str) -> bytes | None:
    """Reads a whole file from a path or a URL. None if there is none."""
    try:
        if not is_url(location):
            return Path(location).read_bytes()
        with tempfile.TemporaryDirectory() as folder:
            remote.download(location, Path(folder, "file"))
            return Path(folder, "file").read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


@dataclass(frozen=True)
class ShardFile:
    folder: str
    entry: mds.Entry
    cache: Cache

    @property
    def place(self) -> str:
        return f"{self.folder}/{mds.stored_file(self.entry)['basename']}"

    @cached_property
    def cache_key(self) -> str | None:
        """None for a plain local file, which is mapped where it lies."""
        if not is_url(self.folder) and not (self.entry["zip_data"] and Path(self.place).exists()):
            return None
        # An entry without hashes does not show that a local file was written anew.
        changed = None if is_url(self.folder) else Path(self.place).stat().st_mtime_ns
        return digest_of([self.folder, self.entry, changed])

    def map(self) -> npt.NDArray[np.uint8]:
        try:
            if self.cache_key is None:
                return map_file(Path(self.folder, self.entry["raw_data"]["basename"]))
            return self.cache.open(self.cache_key, self._fill)
        except FileNotFoundError:
            raise UserError(f"{self.place} is missing. Restore it, or make it again with `mallam pack`.") from None

    def damaged(self, how: str) -> UserError:
        if self.cache_key:
            self.cache.discard(self.cache_key)  # the fault may be in the copy alone
        return UserError(
            f"{self.place} is damaged: {how}. Restore it, or delete it and run `mallam pack`, which makes the "
            "same bytes again."
        )

    def _fill(self, target: Path) -> None:
        stored = Path(self.place)
        if is_url(self.folder):
            stored = target.with_suffix(".stored")
            remote.download(self.place, stored)
        if not _matches(stored, mds.stored_file(self.entry)):
            raise self.damaged("its size or hash is not the one in the index")
        if self.entry["zip_data"]:
            self._decompress(stored, target)
        else:
            stored.replace(target)

    def _decompress(self, stored: Path, target: Path) -> None:
        method = self.entry["compression"]
        if (opener := _OPENERS.get(method.partition(":")[0])) is None:
            target.write_bytes(remote.streaming().base.compression.decompress(method, stored.read_bytes()))
            return
        with opener(stored, "rb") as source, target.open("wb") as file:
            try:
                shutil.copyfileobj(source, file, 1 << 20)
            except (zstandard.ZstdError, gzip.BadGzipFile, EOFError) as error:
                raise self.damaged(str(error)) from None


def _matches(path: Path, info: dict[str, Any]) -> bool:
    if path.stat().st_size != info["bytes"]:
        return False
    for name, expected in info["hashes"].items():
        if name in xxhash.algorithms_available or name in hashlib.algorithms_guaranteed:
            with path.open("rb") as file:
                return bool(hashlib.file_digest(file, getattr(xxhash, name, name)).hexdigest() == expected)
    return True
