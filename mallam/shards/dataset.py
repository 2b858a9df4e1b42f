"""The shards as a PyTorch dataset, for a training loop of one's own."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..config.train import MixConfig
from .loader import OrderedSamples
from .mixing import data_order
from .reader import Shards, open_shards

Item = dict[str, torch.Tensor]


class ShardDataset(torch.utils.data.Dataset[Any]):
    """Item i is sample i of the data order: `input_ids`, `position_ids` and `labels`, each of [context].

    It is already shuffled, so read it in order, and resume at any number. `length` is by default one
    epoch of all sources; beyond that, epochs follow with fresh shuffles.
    """

    def __init__(
        self,
        shards: Shards | Path | str,
        settings: MixConfig | Mapping[str, Any] | None = None,
        *,
        seed: int = 0,
        length: int | None = None,
        transform: Callable[[Item], Any] | None = None,
    ) -> None:
        opened = shards if isinstance(shards, Shards) else open_shards(shards)
        self.order = data_order(opened, settings, seed=seed)
        self._samples, self._transform = OrderedSamples(opened, self.order), transform
        self._length = len(self._samples.split) if length is None else length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Any:
        return self.__getitems__([number + self._length if number < 0 else number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Any]:
        """PyTorch's DataLoader fetches a whole batch through this."""
        if len(numbers) and max(numbers) >= self._length:
            raise IndexError(f"Sample {max(numbers)} was asked of a dataset of {self._length}.")
        batch = self._samples.split.batch(self._samples.indices(numbers))
        items = [dict(zip(batch._fields, row, strict=True)) for row in zip(*batch, strict=True)]
        return list(map(self._transform, items)) if self._transform else items
