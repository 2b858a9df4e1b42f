"""Turns stored samples into the batches that a model takes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    import torch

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
