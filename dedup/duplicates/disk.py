"""The search's working files: arrays, a table of byte strings, and spilled runs of records.

Files are read, never mapped: mapped pages count as the process's memory, and would grow with the corpus.
"""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numba import njit, types
from numpy.typing import NDArray

from mallam.errors import RunError
from mallam.kernels import UNCOUNTED

_pread = types.ExternalFunction("pread", types.ssize_t(types.intc, types.uintp, types.uintp, types.int64))


def write_whole(path: Path, arrays: Iterable[NDArray[Any]]) -> None:
    """The file appears whole or not at all, so a task may run twice. It is not flushed to the disk."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    with draft.open("wb") as file:
        for array in arrays:
            file.write(array.data)
    os.replace(draft, path)


def read_into(path: Path, offset: int, out: NDArray[Any]) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        if out.size and file.readinto(out.data) != out.nbytes:
            raise _cut_short(path)


def read_ranges(path: Path, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.uint8]:
    """The bytes of many ranges, end to end."""
    out = np.empty(int((stops - starts).sum()), np.uint8)
    with path.open("rb", buffering=0) as file:
        if not _read_ranges(file.fileno(), starts, stops, out):
            raise _cut_short(path)
    return out


def strings(content: NDArray[np.uint8], offsets: NDArray[np.int64]) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))


@dataclass(frozen=True)
class StringTable:
    """A string of bytes for each document, most of them empty, to be fetched by document number."""

    path: Path

    @property
    def _index(self) -> Path:
        return self.path.with_suffix(".index")

    @classmethod
    def fill(cls, path: Path, batches: Iterable[tuple[NDArray[np.int64], NDArray[Any]]]) -> Self:
        """A batch is the length in bytes for each of the next documents, and their bytes end to end."""
        table = cls(path)
        with path.open("wb") as data, table._index.open("wb") as index:
            index.write(bytes(8))
            for lengths, content in batches:
                index.write((data.tell() + np.cumsum(lengths)).data)
                data.write(content.data)
        return table

    def locate(self, documents: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each document's bytes start and stop."""
        bounds = read_ranges(self._index, documents * 8, documents * 8 + 16).view(np.int64)
        return bounds[0::2].copy(), bounds[1::2].copy()

    def read(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """The located bytes end to end, and offsets into them."""
        return read_ranges(self.path, starts, stops), np.concatenate([[0], np.cumsum(stops - starts)])

    def discard(self) -> None:
        self.path.unlink()
        self._index.unlink()


def _cut_short(path: Path) -> RunError:
    return RunError(f"{path}: this working file could not be read to its end. Run the same command again.")


@njit(nogil=True, cache=True)
def _read_ranges(file: int, starts: NDArray[np.int64], stops: NDArray[np.int64], out: NDArray[np.uint8]) -> bool:
    """Millions of small reads from Python would keep the threads fighting for the interpreter."""
    filled = index = 0
    while index < len(starts):
        at = starts[index]
        while index + 1 < len(starts) and starts[index + 1] == stops[index]:
            index += 1
        while at < stops[index]:
            got = _pread(file, out.ctypes.data + np.uintp(filled), min(stops[index] - at, 1 << 30), at)
            if got <= 0:
                return False
            at += got
            filled += got
        index += 1
    return True


# Records too many for memory are regrouped through the disk. Each writer leaves one run, with its records grouped into
# slots, and a reader takes a range of slots from every run. Slots are fine enough to cut ranges of any size that fits.

SLOT_BITS = 13
SLOTS = 1 << SLOT_BITS


class Run(NamedTuple):
    """Slot i is the records from `bounds[i]` to `bounds[i + 1]` of the file."""

    path: Path
    bounds: NDArray[np.uint32]


class Extent(NamedTuple):
    path: Path
    start: int
    stop: int


def write_run(path: Path, records: NDArray[np.uint64], shift: int) -> Run:
    """A record's slot is its first column shifted right by `shift`. Within a slot, records keep their order."""
    grouped, bounds = np.empty_like(records), np.zeros(SLOTS + 2, np.uint32)
    _group(records, np.uint64(shift), bounds, grouped)
    write_whole(path, [grouped])
    return Run(path, bounds[:-1])


def slot_sizes(runs: Sequence[Run]) -> NDArray[np.int64]:
    sizes = np.zeros(SLOTS, np.int64)
    for run in runs:
        sizes += np.diff(run.bounds)
    return sizes


def cut_ranges(sizes: NDArray[np.int64], budget: int) -> Iterator[range]:
    """Ranges of slots that each hold at most `budget` records, or else a single slot."""
    start = held = 0
    for slot, size in enumerate(sizes.tolist()):
        if held and held + size > budget:
            yield range(start, slot)
            start, held = slot, 0
        held += size
    if held:
        yield range(start, len(sizes))


def extents(runs: Sequence[Run], slots: range) -> list[Extent]:
    spans = (Extent(run.path, int(run.bounds[slots.start]), int(run.bounds[slots.stop])) for run in runs)
    return [span for span in spans if span.stop > span.start]


def read_extents(spans: Sequence[Extent], width: int) -> NDArray[np.uint64]:
    records = np.empty((sum(span.stop - span.start for span in spans), width), np.uint64)
    at = 0
    for path, start, stop in spans:
        read_into(path, start * width * 8, records[at : at + stop - start])
        at += stop - start
    return records


def discard(runs: Sequence[Run]) -> None:
    for run in runs:
        run.path.unlink()


@njit(nogil=True, cache=True, **UNCOUNTED)
def _group(records: NDArray[np.uint64], shift: np.uint64, bounds: NDArray[np.uint32], out: NDArray[np.uint64]) -> None:
    """A counting sort. `bounds[slot + 1]` is first the slot's start, then its cursor, and so ends as its end."""
    for row in range(len(records)):
        bounds[(records[row, 0] >> shift) + np.uint64(2)] += 1
    for slot in range(1, len(bounds)):
        bounds[slot] += bounds[slot - 1]
    for row in range(len(records)):
        cursor = (records[row, 0] >> shift) + np.uint64(1)
        for column in range(records.shape[1]):
            out[bounds[cursor], column] = records[row, column]
        bounds[cursor] += 1
