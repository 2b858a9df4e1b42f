"""Places documents in samples, and turns stored samples into the batches that a model takes."""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    import torch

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


IGNORED = -100


class Batch(NamedTuple):
    """int64 tensors of [rows, context], for `model(**batch._asdict(), use_cache=False)`.

    Positions restart at each document. Labels are aligned with the ids, as transformers expects, and are
    -100 at a document's first token, at padding and where the loss mask is 0.
    """

    input_ids: "torch.Tensor"
    position_ids: "torch.Tensor"
    labels: "torch.Tensor"


Sample = tuple[bytes | memoryview, bytes | memoryview, bytes | memoryview]
"""The stored columns of one sample: padded ids, uint32 document lengths, and a loss mask or nothing."""


@dataclass(frozen=True)
class Rows:
    """Samples in their compact form, a twelfth of the size of a Batch."""

    input_ids: npt.NDArray[Any]
    """[rows, context], uint16 or uint32."""
    lengths: npt.NDArray[np.uint32]
    """The lengths of the documents, row after row."""
    documents: npt.NDArray[np.int64]
    """How many documents each row holds. What follows them in the row is padding."""
    loss_mask: npt.NDArray[np.uint8] | None = None

    @classmethod
    def stack(cls, samples: list[Sample], context: int, dtype: np.dtype[Any]) -> "Rows":
        ids, lengths, masks = zip(*samples, strict=True) if samples else ((), (), ())
        mask = None
        if any(masks):
            whole = b"\1" * context
            mask = np.frombuffer(bytearray().join(m or whole for m in masks), np.uint8).reshape(-1, context)
        return cls(
            np.frombuffer(bytearray().join(ids), dtype).reshape(-1, context),
            np.frombuffer(b"".join(lengths), np.uint32),
            np.fromiter(map(len, lengths), np.int64, len(lengths)) >> 2,
            mask,
        )

    def __len__(self) -> int:
        return len(self.input_ids)

    def batch(self, pin: bool = False) -> Batch:
        import torch

        tensors = torch.empty((3, *self.input_ids.shape), dtype=torch.int64, pin_memory=pin)
        self._expand(*tensors.numpy())
        return Batch(*tensors.unbind())

    def _expand(
        self, ids: npt.NDArray[np.int64], positions: npt.NDArray[np.int64], labels: npt.NDArray[np.int64]
    ) -> None:
        ids[...] = labels[...] = self.input_ids
        context, lengths = ids.shape[1], iter(self.lengths.tolist())
        count_up = np.arange(context)
        for row, documents in enumerate(self.documents.tolist()):
            start = 0
            for _ in range(documents):
                length = next(lengths)
                positions[row, start : start + length] = count_up[:length]
                labels[row, start] = IGNORED
                start += length
            positions[row, start:] = count_up[: context - start]
            labels[row, start:] = IGNORED
        if self.loss_mask is not None:
            labels[self.loss_mask == 0] = IGNORED
