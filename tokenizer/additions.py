"""Finds the documents that a source has gained since it was packed, by comparing its tokens with its shards'.

Ids alone cannot tell: a new file may repeat old ids, and a line put at the top of a file shifts them all. So both sides
are cut into chunks of one context, as `best_fit` cuts them, and each chunk gets a hash and a few MinHash values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from mallam.inputs import Input
from mallam.shards import open_shards
from mallam.shards.side_tables import side_tables
from mallam.stage import Job, Runner

from .pack_workers import WindowEncoder
from .windows import Window, windows

Hashes = npt.NDArray[np.uint64]
Ints = npt.NDArray[np.int64]

_ODD = np.array([0x9E3779B97F4A7C15, 0xD1342543DE82EF95, 0x9FB21C651E98DF25, 0xBF58476D1CE4E5B9], np.uint64)
_TOKENS_AT_ONCE = 1 << 21


class Additions(NamedTuple):
    only: list[npt.NDArray[np.bool_]]
    """For each window, which of its documents are new."""
    lost: int
    """The packed documents that have changed or gone."""

    def windows(self, source: Input) -> Iterator[Window]:
        pairs = zip(windows(source), self.only, strict=True)
        return (replace(window, only=only) for window, only in pairs if only.any())


class _Chunks(NamedTuple):
    ids: Hashes
    """Of each chunk's document."""
    is_first: npt.NDArray[np.bool_]
    tokens: Ints
    hashes: Hashes
    likeness: Hashes
    """A row of MinHash values, mixed with the id: a chunk shares one with an edited version of itself."""


def find_additions(
    runner: Runner, source: Input, packed: Sequence[str], encoder: WindowEncoder, context: int
) -> Additions:
    """Compares a source with the shards of the names `packed`. An edited document is not a new one."""
    old = _joined([chunks for name in packed for chunks in _stored_chunks(runner.lease.folder, name, context)])
    job = Job(source.name, partial(_window_chunks, encoder, context), windows(source))
    by_window = [chunks for _, chunks in runner.map("finding new text", [job], source.size)]
    now = _joined(by_window)
    is_gone = ~np.isin(old.hashes, now.hashes)
    is_known = np.isin(now.hashes, old.hashes) | np.isin(now.likeness, old.likeness[is_gone]).any(axis=1)
    document = np.cumsum(now.is_first) - 1
    is_new = 2 * np.bincount(document, now.tokens * is_known) < np.bincount(document, now.tokens)
    stops = np.cumsum([chunks.is_first.sum() for chunks in by_window], dtype=np.int64)
    return Additions(np.split(is_new, stops)[:-1], len(np.unique(old.ids[is_gone])))


def _window_chunks(encoder: WindowEncoder, context: int, window: Window) -> _Chunks:
    encoded = (encoder.encode(table, {}) for table, _ in window.tables())
    return _joined([_chunks(each.tokens, each.lengths, 0 * each.lengths, each.ids, context) for each in encoded])


def _stored_chunks(folder: Path, name: str, context: int) -> Iterator[_Chunks]:
    source = open_shards(folder).sources[name]
    for split in (source.train, source.held_out):
        for pieces in side_tables(split):
            sample, lengths, offsets = (pieces[column].to_numpy() for column in ("sample", "tokens", "offset"))
            filled = np.bincount(sample - sample.min(), lengths)
            rows = split.rows(sample.min() + np.arange(len(filled))).input_ids
            yield _chunks(rows[np.arange(context) < filled[:, None]], lengths, offsets, pieces["id"], context)


def _chunks(tokens: npt.NDArray[np.integer], lengths: Ints, offsets: Ints, ids: pa.Array, context: int) -> _Chunks:
    """`tokens` are runs end to end: run i has `lengths[i]` tokens of document `ids[i]`, from its token `offsets[i]`."""
    run_starts = np.cumsum(lengths) - lengths
    to_first = -offsets % context
    counts = np.maximum(-((to_first - lengths) // context), 0)
    run = np.repeat(np.arange(len(lengths)), counts)
    within = to_first[run] + (np.arange(len(run)) - np.repeat(np.cumsum(counts) - counts, counts)) * context
    bounds = np.append(run_starts[run] + within, len(tokens))
    id_hashes = np.array([xxh3_64_intdigest(name.encode()) for name in ids.to_pylist()], np.uint64)[run]
    hashes = [xxh3_64_intdigest(tokens[start:stop].tobytes()) for start, stop in pairwise(bounds.tolist())]
    likeness = _minhashes(tokens, bounds) ^ id_hashes[:, None]
    return _Chunks(id_hashes, offsets[run] + within == 0, np.diff(bounds), np.array(hashes, np.uint64), likeness)


def _minhashes(tokens: npt.NDArray[np.integer], bounds: Ints) -> Hashes:
    """The least hash of each chunk's runs of four tokens, under each of four permutations."""
    values = np.empty((len(bounds) - 1, len(_ODD)), np.uint64)
    cuts = np.unique(np.append(np.searchsorted(bounds, np.arange(0, len(tokens), _TOKENS_AT_ONCE)), len(values)))
    for first, stop in pairwise(cuts.tolist()):
        starts, own = bounds[first:stop] - bounds[first], tokens[bounds[first] : bounds[stop]].astype(np.uint64)
        place = np.arange(len(own)) - np.repeat(starts, np.diff(bounds[first : stop + 1]))
        grams = np.zeros_like(own)
        for back in range(4):
            grams = (grams ^ grams >> np.uint64(29) ^ np.roll(own, back) * (place >= back)) * _ODD[back]
        # The first runs are left out, since all documents open alike, unless the chunk has no others.
        is_left_out = (place < 4) & (np.roll(place, -1) > 0)
        for column, odd in enumerate(_ODD):
            permuted = np.where(is_left_out, ~np.uint64(0), (grams ^ grams >> np.uint64(32)) * odd)
            values[first:stop, column] = np.minimum.reduceat(permuted, starts)
    return values


def _joined(parts: Sequence[_Chunks]) -> _Chunks:
    empty = np.empty(0, np.int64)
    none = _chunks(empty, empty, empty, pa.array([], pa.string()), 1)
    return _Chunks(*map(np.concatenate, zip(none, *parts, strict=True)))
