"""The one ordered pass that decides, and the file that holds a verdict for each document.

A document goes if it meets the threshold against an earlier one that stays. So nothing is removed by a chain
through documents that are themselves gone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from mallam.documents import arrow_array, with_column
from mallam.kernels import UNCOUNTED

from .disk import StringTable, read_into, read_ranges, strings
from .pairs import sorted_set, split_pairs


class Bitmap:
    """A bit for each document: all that stays in memory as the corpus grows."""

    def __init__(self, documents: int) -> None:
        self.bits = np.zeros(documents // 8 + 1, np.uint8)

    def add(self, documents: NDArray[np.int64]) -> None:
        np.bitwise_or.at(self.bits, documents >> 3, (1 << (documents & 7)).astype(np.uint8))

    def has(self, documents: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.asarray(self.bits[documents >> 3] >> (documents & 7) & 1, np.bool_)

    def within(self, documents: range) -> NDArray[np.bool_]:
        """Whether each document of the range is marked."""
        flags = np.unpackbits(self.bits[documents.start // 8 : documents.stop // 8 + 1], bitorder="little")
        return flags[documents.start % 8 :][: len(documents)].view(np.bool_)


EXACT, NEAR = "exact_duplicate", "near_duplicate"

# A similarity of 0 means that the document stays.
_VERDICT = np.dtype([("similarity", "<f8"), ("keeper", "<u4"), ("exact", "<u4")])


class Matches(NamedTuple):
    """What the checks found for a range of documents. `near` is sorted."""

    copies: NDArray[np.uint64]
    near: NDArray[np.uint64]
    similarities: NDArray[np.float64]
    compared: int
    bytes_read: int


class VerdictWriter:
    """Takes ranges of documents in order, and writes their verdicts."""

    def __init__(self, path: Path, documents: int) -> None:
        self._path = path
        self._near_copies = Bitmap(documents)
        self.keepers = Bitmap(documents)
        """The documents that some verdict names."""
        with path.open("wb") as file:
            file.truncate(documents * _VERDICT.itemsize)

    def decide(self, documents: range, matches: Matches) -> None:
        verdicts = np.zeros(len(documents), _VERDICT)
        later, earlier = split_pairs(matches.near)
        chosen = np.zeros(len(later), np.bool_)
        _choose(later, earlier, self._near_copies.bits, chosen)
        rows = later[chosen] - documents.start
        verdicts["keeper"][rows], verdicts["similarity"][rows] = earlier[chosen], matches.similarities[chosen]
        copies, firsts = split_pairs(matches.copies)
        rows = copies - documents.start
        verdicts["keeper"][rows], verdicts["similarity"][rows], verdicts["exact"][rows] = firsts, 1, True
        self._write(documents, verdicts)
        # A copy of a document that went is as near to that one's keeper as its first was.
        if (orphans := self._near_copies.has(firsts)).any():
            starts = firsts[orphans] * _VERDICT.itemsize
            verdicts[rows[orphans]] = read_ranges(self._path, starts, starts + _VERDICT.itemsize).view(_VERDICT)
            self._write(documents, verdicts)
        self.keepers.add(verdicts["keeper"][verdicts["similarity"] > 0].astype(np.int64))

    def _write(self, documents: range, verdicts: NDArray[np.void]) -> None:
        with self._path.open("r+b") as file:
            file.seek(documents.start * _VERDICT.itemsize)
            file.write(verdicts.data)


@njit(nogil=True, cache=True, **UNCOUNTED)
def _choose(
    later: NDArray[np.int64], earlier: NDArray[np.int64], gone: NDArray[np.uint8], chosen: NDArray[np.bool_]
) -> None:
    """Chooses for each later document its first pair whose earlier one stays, and marks it as gone."""
    for pair in range(len(later)):
        document, keeper = later[pair], earlier[pair]
        if not (gone[document >> 3] >> (document & 7) | gone[keeper >> 3] >> (keeper & 7)) & 1:
            gone[document >> 3] |= 1 << (document & 7)
            chosen[pair] = True


class Removals(NamedTuple):
    """The rows of a piece that go, in order. Each later field has a value for each of them."""

    stays: NDArray[np.bool_]
    """For every row of the piece."""
    rows: NDArray[np.int64]
    exact: NDArray[np.bool_]
    similarities: NDArray[np.float64]
    kept_sources: NDArray[np.int64]
    kept_ids: pa.Array

    def explained(self, removed: pa.Table, source_names: Sequence[str]) -> pa.Table:
        """The removed documents with the columns that say why."""
        columns = {
            "reason": arrow_array([NEAR, EXACT]).take(arrow_array(self.exact.view(np.uint8))),
            "detail": pa.nulls(len(removed)),
            "kept_source": arrow_array(source_names).take(arrow_array(self.kept_sources)),
            "kept_id": self.kept_ids,
            "similarity": arrow_array(self.similarities),
        }
        for name, values in columns.items():
            removed = with_column(removed, name, values)
        return removed


@dataclass(frozen=True)
class Verdicts:
    """The result of a search, which any worker can look into."""

    path: Path
    ids: StringTable
    source_starts: NDArray[np.int64]

    def removals(self, documents: range) -> Removals:
        verdicts = np.empty(len(documents), _VERDICT)
        read_into(self.path, documents.start * _VERDICT.itemsize, verdicts)
        stays = verdicts["similarity"] == 0
        rows = np.flatnonzero(~stays)
        keepers = verdicts["keeper"][rows].astype(np.int64)
        sources = np.searchsorted(self.source_starts, keepers, "right") - 1
        exact, similarities = verdicts["exact"][rows] > 0, verdicts["similarity"][rows]
        return Removals(stays, rows, exact, similarities, sources, self._ids_of(keepers))

    def _ids_of(self, documents: NDArray[np.int64]) -> pa.Array:
        each_once = sorted_set(documents)
        ids = strings(*self.ids.read(*self.ids.locate(each_once)))
        return ids.take(arrow_array(np.searchsorted(each_once, documents)))
