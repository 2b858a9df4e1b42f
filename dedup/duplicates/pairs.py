"""From buckets of documents that share a key to pairs of documents, and each pair's exact similarity.

A record is a row of key columns and, last, a document's number. Records with one key arrive in document order. A pair
is one integer, the later document above the earlier, so that sorting orders pairs by both.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numba import njit
from numpy.typing import NDArray

from mallam.kernels import UNCOUNTED
from mallam.words import Hashes

MAX_DOCUMENTS = 2**32 - 1

# A document that comes after a bucket is full meets this many of its first members, which are the likeliest
# to be kept, and as many of its latest, since copies often stand together.
SAMPLED_AT_EACH_END = 8

_HALF = np.uint64(32)
Integer = TypeVar("Integer", np.int64, np.uint64)


class Buckets(NamedTuple):
    """The members of the buckets that have more than one, bucket after bucket, and each one's rank in its own."""

    members: NDArray[np.uint64]
    ranks: NDArray[np.int64]


def split_pairs(pairs: NDArray[np.uint64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The later and the earlier document of each pair."""
    return (pairs >> _HALF).view(np.int64), (pairs & np.uint64(MAX_DOCUMENTS)).view(np.int64)


def sorted_set(values: NDArray[Integer]) -> NDArray[Integer]:
    """What `np.unique` gives, several times faster."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def fill_buckets(records: NDArray[np.uint64]) -> Buckets:
    heads = np.empty(len(records), np.uint32)
    _find_heads(records, np.zeros(1 << (2 * len(records)).bit_length(), np.uint32), heads)
    shared = heads != np.arange(len(records), dtype=np.uint32)
    shared[heads[shared]] = True
    rows = np.flatnonzero(shared)
    bucket, row = split_pairs(np.sort(heads[rows].astype(np.uint64) << _HALF | rows.view(np.uint64)))
    places = np.arange(len(rows))
    return Buckets(records[row, -1], places - np.maximum.accumulate(places * (bucket == row)))


def pairs_with_first(buckets: Buckets) -> NDArray[np.uint64]:
    """Each later member of a bucket with its first."""
    later = np.flatnonzero(buckets.ranks)
    return np.asarray(buckets.members[later] << _HALF | buckets.members[later - buckets.ranks[later]])


def candidate_pairs(buckets: Buckets, capacity: int, batch: int) -> Iterator[NDArray[np.uint64]]:
    """All pairs among a bucket's first `capacity` members and a few for each further one, `batch` at a time."""
    done = 0
    while done < len(buckets.members):
        out = np.empty(max(batch, capacity + 2 * SAMPLED_AT_EACH_END), np.uint64)
        done, count = _pair_up(buckets.members, buckets.ranks, done, capacity, out)
        yield out[:count]


@njit(nogil=True, cache=True, **UNCOUNTED)
def _find_heads(records: NDArray[np.uint64], table: NDArray[np.uint32], heads: NDArray[np.uint32]) -> None:
    """For each record, the first with the same key of one or two columns. The table holds rows, from 1."""
    mask, last = np.uint64(len(table) - 1), records.shape[1] - 2
    for row in range(len(records)):
        slot = records[row, 0] & mask
        while table[slot]:
            other = table[slot] - 1
            if records[other, 0] == records[row, 0] and records[other, last] == records[row, last]:
                break
            slot = (slot + np.uint64(1)) & mask
        else:
            table[slot] = row + 1
        heads[row] = table[slot] - 1


@njit(nogil=True, cache=True, **UNCOUNTED)
def _pair_up(
    members: NDArray[np.uint64], ranks: NDArray[np.int64], start: int, capacity: int, out: NDArray[np.uint64]
) -> tuple[int, int]:
    """Fill `out` from the member at `start` on. Return the next member and the number of pairs."""
    count = 0
    for at in range(start, len(members)):
        rank = ranks[at]
        from_start = rank if rank < capacity else min(rank, SAMPLED_AT_EACH_END)
        from_end = min(rank - from_start, SAMPLED_AT_EACH_END)
        if count + from_start + from_end > len(out):
            return at, count
        for index in range(from_start + from_end):
            earlier = at - rank + index if index < from_start else at - 1 - (index - from_start)
            out[count] = members[at] << _HALF | members[earlier]
            count += 1
    return len(members), count


# Exact Jaccard similarity


def distinct(grams: Hashes) -> Hashes:
    """Each document's n-grams without repeats."""
    values, offsets = np.empty_like(grams.values), np.zeros_like(grams.offsets)
    _distinct_all(grams.values, grams.offsets, _table_for(grams), values, offsets)
    return Hashes(values[: offsets[-1]], offsets)


def similarities(
    sets: Hashes, left: NDArray[np.int64], right: NDArray[np.int64], threshold: float
) -> NDArray[np.float64]:
    """Shared over all n-grams for each pair of sets, or 0 as soon as a pair cannot reach the threshold.

    It is fastest when the pairs with one `left` stand together.
    """
    out = np.zeros(len(left))
    _compare_all(sets.values, sets.offsets, left, right, threshold, _table_for(sets), out)
    return out


def _table_for(grams: Hashes) -> NDArray[np.uint64]:
    return np.empty(_table_size.py_func(int(np.diff(grams.offsets).max(initial=0))), np.uint64)


@njit(inline="always")
def _table_size(count: int) -> int:
    """A sparse table saves mispredicted probes; a huge document makes do with a fuller one."""
    size = 16
    while size < 2 * count or size < min(8 * count, 1 << 16):
        size *= 2
    return size


@njit(inline="always")
def _emptied(table: NDArray[np.uint64], count: int) -> NDArray[np.uint64]:
    used = table[: _table_size(count)]
    for slot in range(len(used)):
        used[slot] = 0
    return used


@njit(inline="always")
def _slot(table: NDArray[np.uint64], gram: np.uint64) -> np.uint64:
    """Where the n-gram is, or else the empty slot where it belongs."""
    mask = np.uint64(len(table) - 1)
    slot = (gram >> np.uint64(32)) & mask
    while table[slot] != gram and table[slot] != 0:
        slot = (slot + np.uint64(1)) & mask
    return slot


@njit(nogil=True, cache=True, **UNCOUNTED)
def _distinct_all(
    grams: NDArray[np.uint64],
    offsets: NDArray[np.int64],
    room: NDArray[np.uint64],
    out: NDArray[np.uint64],
    bounds: NDArray[np.int64],
) -> None:
    count = 0
    for text in range(len(offsets) - 1):
        table = _emptied(room, offsets[text + 1] - offsets[text])
        for at in range(offsets[text], offsets[text + 1]):
            gram = max(grams[at], np.uint64(1))  # 0 marks an empty slot
            slot = _slot(table, gram)
            out[count] = gram
            count += table[slot] == 0
            table[slot] = gram
        bounds[text + 1] = count


@njit(inline="always")
def _jaccard(table: NDArray[np.uint64], size: int, other: NDArray[np.uint64], threshold: float) -> float:
    both = size + len(other)
    needed = int(both * threshold / (1 + threshold)) - 1  # the shared n-grams it takes, less a margin
    if size < needed:
        return 0.0
    shared = len(other)
    for index in range(len(other)):
        shared -= table[_slot(table, other[index])] == 0
        if shared < needed:
            return 0.0
    similarity = shared / (both - shared)
    return similarity if similarity >= threshold else 0.0


@njit(nogil=True, cache=True, error_model="numpy", **UNCOUNTED)
def _compare_all(
    grams: NDArray[np.uint64],
    offsets: NDArray[np.int64],
    left: NDArray[np.int64],
    right: NDArray[np.int64],
    threshold: float,
    room: NDArray[np.uint64],
    out: NDArray[np.float64],
) -> None:
    table = room
    for pair in range(len(left)):
        own = grams[offsets[left[pair]] : offsets[left[pair] + 1]]
        if pair == 0 or left[pair] != left[pair - 1]:
            table = _emptied(room, len(own))
            for index in range(len(own)):
                table[_slot(table, own[index])] = own[index]
        other = grams[offsets[right[pair]] : offsets[right[pair] + 1]]
        out[pair] = _jaccard(table, len(own), other, threshold)
