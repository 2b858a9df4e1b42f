"""Decides where each document's tokens lie in the samples."""

from bisect import bisect_left, insort
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]


class Placements(NamedTuple):
    """One entry for each run of a document's tokens, in the order in which they lie in the samples."""

    sample: Ints
    document: Ints
    offset: Ints
    length: Ints

    @property
    def samples(self) -> int:
        return int(self.sample[-1]) + 1 if len(self.sample) else 0


def best_fit(lengths: Ints, context: int) -> Placements:
    """Cuts only documents longer than a sample, then puts each piece, longest first, in the tightest gap."""
    counts = -(-lengths // context)
    document = np.repeat(np.arange(len(lengths)), counts)
    offset = (np.arange(len(document)) - np.repeat(np.cumsum(counts) - counts, counts)) * context
    length = np.minimum(lengths[document] - offset, context)
    longest_first = np.argsort(-length, kind="stable")
    sample = np.array(_tightest_gaps(length[longest_first].tolist(), context), np.int64)
    by_sample = np.argsort(sample, kind="stable")
    order = longest_first[by_sample]
    return Placements(sample[by_sample], document[order], offset[order], length[order])


def _tightest_gaps(sizes: list[int], context: int) -> list[int]:
    gaps: list[int] = []  # sorted; each is free space << 32 | sample
    placed, opened = [], 0
    for size in sizes:
        at = bisect_left(gaps, size << 32)
        if at < len(gaps):
            gap = gaps.pop(at) - (size << 32)
        else:
            gap, opened = (context - size) << 32 | opened, opened + 1
        placed.append(gap & 0xFFFFFFFF)
        if gap >> 32:
            insort(gaps, gap)
    return placed


def concatenate(lengths: Ints, context: int) -> Placements:
    """Lays the documents end to end and cuts wherever a sample is full."""
    ends = np.cumsum(lengths)
    starts, total = ends - lengths, int(lengths.sum())
    cuts = np.union1d(starts[lengths > 0], np.arange(0, total, context))
    document = np.searchsorted(ends, cuts, side="right")
    return Placements(cuts // context, document, cuts - starts[document], np.diff(cuts, append=total))


METHODS: dict[str, Callable[[Ints, int], Placements]] = {"best_fit": best_fit, "concatenate": concatenate}
