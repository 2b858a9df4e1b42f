"""Reads a base model's weights, and starts and warms up the embeddings of the tokens that were added to it."""

import math
import pickle
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor

from mallam.config.train import RecipeConfig
from mallam.errors import UserError

from .architecture import TOKEN_MATRICES, added_tokens, check_tensor, own_token_ids, weight_files
from .zero import Slice

_WARMUP_RATE_FACTOR = 10  # a continued model's rate is a tenth of what new weights take


class PretrainedWeights:
    """Reads slices of a Hugging Face folder's tensors, so that no rank loads more than its partition."""

    def __init__(self, folder: Path, pieces: Mapping[int, list[int]]) -> None:
        self._folder, self._pieces = folder, pieces
        self._tensors: dict[str, Any] = {}
        for file in weight_files(folder):
            try:
                self._tensors |= _mapped_tensors(file)
            except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
                raise UserError(f"model.init_from: cannot read {file} ({error}). Download it again.") from error

    def read(self, wanted: Slice) -> Tensor:
        stored: Any = self._tensors.get(wanted.name)
        shape: Any = stored.get_shape() if hasattr(stored, "get_shape") else getattr(stored, "shape", None)
        has_tokens = shape is not None and wanted.name in TOKEN_MATRICES
        lacks_rows = has_tokens and shape[0] < wanted.shape[0] and not self._pieces
        # Gemma 3's text models have no row for their own last token, which stands for images.
        if lacks_rows and wanted.shape[0] - 1 not in own_token_ids(self._folder):
            raise UserError(
                f"The shards use {wanted.shape[0]} tokens, but the model in {self._folder} knows only {shape[0]}. "
                "Pack the data with that model's own tokenizer."
            )
        grown = (max(shape[0], wanted.shape[0]), *shape[1:]) if has_tokens else shape
        check_tensor(self._folder, wanted.name, grown, wanted.shape)
        width, size = math.prod(wanted.shape[1:]), len(wanted.tensor)
        first, skipped = divmod(wanted.start, width)
        numbers = range(first, first + math.ceil((skipped + size) / width))
        rows: Tensor = self._token_rows(stored, shape[0], numbers) if has_tokens else stored[first : numbers.stop]
        return rows.flatten()[skipped : skipped + size]

    def _token_rows(self, stored: Any, known: int, numbers: range) -> Tensor:
        """Starts each added token from the mean of its old pieces, or with none, from the mean of the first tokens."""
        rows: Tensor = stored[: min(known, 1024)].float().mean(0).repeat(len(numbers), 1)
        if numbers.start < known:
            old = stored[numbers.start : min(numbers.stop, known)]
            rows[: len(old)] = old
        for number, pieces in self._pieces.items():
            if pieces and number in numbers:
                rows[number - numbers.start] = torch.cat([stored[each : each + 1] for each in pieces]).float().mean(0)
        return rows


def pieces_of_added_tokens(base: Path, tokenizer_dir: Path) -> dict[int, list[int]]:
    """Returns, for the id of each added token, the base's ids for the same text."""
    if not (tokens := added_tokens(base, tokenizer_dir)):
        return {}
    splitter = Tokenizer.from_file(str(base / "tokenizer.json")).model
    return {number: [piece.id for piece in splitter.tokenize(token)] for number, token in tokens.items()}


def _mapped_tensors(file: Path) -> dict[str, Any]:
    if file.suffix != ".safetensors":
        return dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))
    opened: Any = safe_open(file, framework="pt")
    names = opened.keys()
    return {name: opened.get_slice(name) for name in names}


class EmbeddingWarmup:
    """For `train.embedding_warmup_steps` updates, moves the added tokens' embeddings and nothing else.

    The optimizer runs meanwhile at a rate of 0, which changes no weight but keeps its moments up to date.
    """

    def __init__(self, train: RecipeConfig, added: Collection[int], ramp_steps: int) -> None:
        self.steps = train.embedding_warmup_steps if added else 0
        self._train, self._ramp_steps = train, ramp_steps
        self._rows = range(min(added, default=0), max(added, default=0) + 1)

    def rate_factor(self, update: int) -> float:
        """Returns the share of the rate that the optimizer takes: 0, and then a warm-up of the whole model's own."""
        return min(1.0, max(0, update - self.steps) / max(1, self._ramp_steps)) if self.steps else 1.0

    def move_rows(self, state: Iterable[Slice], lr: float, update: int) -> None:
        """Applies AdamW's update, without decay, to this rank's part of the added rows."""
        parts, (beta1, beta2) = {part.name: part for part in state}, self._train.betas
        for name in parts.keys() & TOKEN_MATRICES:
            _, shape, start, weights = parts[name]
            span = slice(*(max(0, row * shape[1] - start) for row in (self._rows.start, self._rows.stop)))
            mean = parts[f"optimizer.exp_avg.{name}"].tensor[span] / (1 - beta1**update)
            square = parts[f"optimizer.exp_avg_sq.{name}"].tensor[span] / (1 - beta2**update)
            weights[span].addcdiv_(mean, square.sqrt() + self._train.eps, value=-_WARMUP_RATE_FACTOR * lr)
