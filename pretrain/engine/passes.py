"""Cuts a rank's rows into passes, on the host, so that nothing waits for the GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

IGNORED = -100
# Counts of scored tokens are rounded up to this, so that kernels meet few distinct shapes.
_ROUND_TO = 128

Rows = NDArray[np.int64]


class Batch(Protocol):
    """Arrays or tensors of [rows, context]; labels are aligned with the inputs, as in transformers."""

    @property
    def input_ids(self) -> Any: ...
    @property
    def position_ids(self) -> Any: ...
    @property
    def labels(self) -> Any: ...


@dataclass(frozen=True)
class Pass:
    input_ids: torch.Tensor
    position_ids: torch.Tensor
    lengths: list[int]
    """Of the documents, row after row."""
    scored: torch.Tensor
    """The flat positions whose logits are needed."""
    targets: torch.Tensor
    """For each of those, the next token or IGNORED."""


class RankRows:
    """This rank's part of a batch."""

    def __init__(self, batch: Batch, context: int) -> None:
        self._ids, self._positions, labels = (
            _on_host(array, context) for array in (batch.input_ids, batch.position_ids, batch.labels)
        )
        self._targets = np.full_like(labels, IGNORED)
        self._targets[:, :-1] = np.where(self._positions[:, 1:] == 0, IGNORED, labels[:, 1:])
        self.rows = len(labels)
        self.tokens = int((self._targets != IGNORED).sum())

    def passes(self, count: int, device: torch.device) -> Iterator[Pass]:
        """Yields exactly `count` passes. ZeRO-3 hangs unless all ranks make as many, so spare ones score nothing."""
        size = max(1, math.ceil(self.rows / count))
        for start in range(0, count * size, size):
            if start < self.rows:
                rows = slice(start, start + size)
                yield _pass(self._ids[rows], self._positions[rows], self._targets[rows], device)
            else:
                blank = np.zeros((1, self._ids.shape[1]), np.int64)
                yield _pass(blank, blank, blank + IGNORED, device)


def document_lengths(positions: Rows, targets: Rows) -> list[int]:
    """Lists the documents' lengths. Unscored neighbours count as one, so that padding is not a thousand documents."""
    context = positions.shape[1]
    starts = np.flatnonzero(((positions == 0) | (np.arange(context) == 0)).ravel())
    scored = np.logical_or.reduceat(targets.ravel() != IGNORED, starts)
    starts = starts[scored | np.roll(scored, 1) | (starts % context == 0)]
    return [int(length) for length in np.diff(starts, append=positions.size)]


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _pass(ids: Rows, positions: Rows, targets: Rows, device: torch.device) -> Pass:
    ignored = targets.ravel() == IGNORED
    wanted = max(1, math.ceil((~ignored).sum() / _ROUND_TO)) * _ROUND_TO
    scored = np.argsort(ignored, kind="stable")[:wanted]
    return Pass(
        input_ids=to_device(ids, device),
        position_ids=to_device(positions, device),
        lengths=document_lengths(positions, targets),
        scored=to_device(scored, device),
        targets=to_device(targets.ravel()[scored], device),
    )


def _on_host(array: Any, context: int) -> Rows:
    rows = np.asarray(array.cpu() if isinstance(array, torch.Tensor) else array, dtype=np.int64)
    return rows if rows.size else rows.reshape(0, context)
