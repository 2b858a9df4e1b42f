"""Writes and reads one rank's share of a checkpoint: a safetensors file of flat float32 slices.

The header's metadata says where each slice lies in its tensor and holds a checksum for every block of it,
so a reader verifies just what it reads. The manifest holds the checksum of the header.

The safetensors library opens these files, but is not used here. Its writer gives no sign of progress, which the stall
check needs. Its reader maps the file, so that a volume's passing read error is a SIGBUS, or with `pread` reads a whole
tensor for any slice of it.
"""

import contextlib
import math
import os
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from mallam.errors import RunError
from mallam.retry import retry

from .checkpoint import PATIENCE_S, Checkpoint, Damaged, patience_left

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Values = NDArray[np.float32]

BLOCK = 1 << 15  # values under one checksum: 128 KiB, a sixth of a 5B model's usual slice on 80 ranks
_WRITE = 1 << 22  # values between two signs of progress
_DIGITS = 16


class TensorSlice(NamedTuple):
    """Values `start` onwards of the flattened tensor `name`."""

    name: str
    shape: tuple[int, ...]
    start: int
    values: Values


@dataclass(frozen=True, slots=True)
class Stored:
    """Where a slice lies on disk."""

    path: Path
    offset: int
    start: int
    stop: int
    checksums: str


class Mismatch(Exception):
    """The bytes on disk are not those that were written."""


class CutShort(Exception):
    """The file ends early, or a shared volume does not show all of it yet."""


def write(path: Path, slices: Sequence[TensorSlice], tick: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """Write the file durably and return its entry for the manifest."""
    header = _header(slices)
    with path.open("wb") as file:
        file.write(header)
        for part in slices:
            for start in range(0, len(part.values), _WRITE):
                file.write(part.values[start : start + _WRITE].data)
                tick()
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
    return {"size": size, "header_size": len(header), "header_xxh3": xxhash.xxh3_64_hexdigest(header)}


def _header(slices: Sequence[TensorSlice]) -> bytes:
    tensors: dict[str, Any] = {}
    offset = 0
    for name, _, _, values in slices:
        end = offset + values.nbytes
        tensors[name] = {"dtype": "F32", "shape": [len(values)], "data_offsets": [offset, end]}
        offset = end
    places = {part.name: f"{part.start}:{_checksums(part.values)}" for part in slices}
    text = orjson.dumps({"__metadata__": places, **tensors})
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _checksums(values: Values) -> str:
    return "".join(xxhash.xxh3_64_hexdigest(values[i : i + BLOCK].data) for i in range(0, len(values), BLOCK))


def read_index(path: Path, entry: dict[str, Any]) -> dict[str, Stored]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        header = file.read(entry["header_size"])
    if size < entry["size"]:
        raise CutShort(f"{path.name} has {size:,} of its {entry['size']:,} bytes")
    if xxhash.xxh3_64_hexdigest(header) != entry["header_xxh3"]:
        raise Mismatch(f"the header of {path.name} fails its checksum")
    tensors = orjson.loads(header[8:])
    index = {}
    for name, place in tensors.pop("__metadata__").items():
        start, checksums = place.split(":")
        offset = len(header) + tensors[name]["data_offsets"][0]
        index[name] = Stored(path, offset, int(start), int(start) + tensors[name]["shape"][0], checksums)
    return index


def read(stored: Stored, start: int, stop: int) -> tuple[Values, int]:
    """Verified values `start` to `stop` of the tensor, and the bytes read to get them."""
    first, last = (start - stored.start) // BLOCK, -((stored.start - stop) // BLOCK)
    values = np.empty(min(last * BLOCK, stored.stop - stored.start) - first * BLOCK, np.float32)
    with stored.path.open("rb") as file:
        file.seek(stored.offset + first * BLOCK * values.itemsize)
        if file.readinto(values.data.cast("B")) < values.nbytes:
            raise CutShort(f"{stored.path.name} ends early")
    if _checksums(values) != stored.checksums[first * _DIGITS : last * _DIGITS]:
        raise Mismatch(f"{stored.path.name} fails its checksum")
    skip = start - stored.start - first * BLOCK
    return values[skip : skip + stop - start], values.nbytes


class Reader:
    """Reads and verifies any part of any tensor, whatever the number of ranks that wrote the checkpoint."""

    def __init__(self, checkpoint: Checkpoint, patience_s: float = PATIENCE_S) -> None:
        self.checkpoint, self.patience_s = checkpoint, patience_s
        self.bytes_read = 0

    def tensor(self, name: str) -> "torch.Tensor":
        """One whole tensor, in float32. A damaged checkpoint is set aside, so that training redoes it."""
        import torch

        shape = self.checkpoint.shapes[name]
        try:
            return torch.from_numpy(self.read(name, 0, math.prod(shape))).reshape(shape)
        except Damaged as damage:
            with contextlib.suppress(OSError):
                self.checkpoint.set_aside(damage.reason)
            raise

    def read(self, name: str, start: int, stop: int) -> Values:
        """Values `start` to `stop` of the flattened tensor."""
        if name not in self.checkpoint.shapes:
            raise KeyError(f"{self.checkpoint.path} holds no tensor {name}")
        out = np.empty(stop - start, np.float32)
        done = start
        for stored in self._index[name]:
            end = min(stop, stored.stop)
            if stored.start <= done < end:
                values, size = self._retrying(partial(read, stored, done, end))
                out[done - start : end - start] = values
                self.bytes_read += size
                done = end
        if done < stop:
            raise Damaged(self.checkpoint.path, f"no file holds value {done:,} of {name}")
        return out

    def verify(self) -> None:
        """Read every value, and raise Damaged if one is not what was written."""
        for slices in self._index.values():
            for stored in slices:
                for start in range(stored.start, stored.stop, _WRITE):
                    self._retrying(partial(read, stored, start, min(start + _WRITE, stored.stop)))

    @cached_property
    def _index(self) -> dict[str, list[Stored]]:
        index = defaultdict(list)
        for file, entry in self.checkpoint.manifest["files"].items():
            path = self.checkpoint.path / file
            for name, stored in self._retrying(partial(read_index, path, entry)).items():
                index[name].append(stored)
            self.bytes_read += entry["header_size"]
        for slices in index.values():
            slices.sort(key=lambda stored: stored.start)
        return index

    def _retrying(self, read: Callable[[], T]) -> T:
        """Retry what a shared volume may cure by itself. A read error is never called damage."""
        began, errors = time.monotonic(), (OSError, CutShort, Mismatch)
        try:
            return retry(read, on=errors, timeout_s=lambda error: self._patience_for(error, time.monotonic() - began))
        except errors as error:
            raise self._explained(error) from error

    def _patience_for(self, error: Exception, waited: float) -> float:
        if isinstance(error, Mismatch):
            return min(self.patience_s, 0.05)  # read again: it may have been garbled on the way
        if isinstance(error, FileNotFoundError | CutShort):
            return patience_left(self.patience_s, self.checkpoint.manifest["time"] + waited)
        return self.patience_s

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError):
            return Damaged(self.checkpoint.path, f"{str(error.filename).rpartition('/')[2]} is missing")
        if isinstance(error, OSError):
            return RunError(
                f"Cannot read {self.checkpoint.path} after {self.patience_s:g} s of trying: {error}. "
                "The checkpoint is left as it is. Check the volume, then run the same command."
            )
        return Damaged(self.checkpoint.path, str(error))
