"""transformers' model with our attention and loss plugged in, and its first weights. The parameters are stock."""

import functools
import hashlib
import math
import pickle
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from mallam.errors import UserError

from .architecture import added_tokens, check_tensor, weight_files
from .estimates import Tuning
from .kernels import LossHead, document_boundaries, register_attention
from .passes import Pass
from .zero import Slice

_VALUES_A_SEED = 2**16
_MOST_GRAPHS = 64
_TOKEN_MATRICES = ("model.embed_tokens.weight", "lm_head.weight")


class Network(nn.Module):
    """Maps a pass to its summed loss."""

    def __init__(self, stock: Any, tuning: Tuning, z_loss: float) -> None:
        super().__init__()
        self.model = stock.model
        self.lm_head = LossHead(stock.lm_head.weight, tuning.loss_chunk, z_loss, compiled=tuning.compile)
        self._attention = tuning.attention
        window = getattr(stock.config, "sliding_window", None)
        self._windows = {getattr(block.self_attn, "sliding_window", window) for block in self.model.layers}
        for block in self.model.layers:
            forward = torch.compile(block.forward) if tuning.compile else block.forward
            if tuning.activation_checkpointing:
                forward = functools.partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
            block.forward = forward

    def forward(self, *, one_pass: Pass) -> Tensor:
        boundaries = document_boundaries(self._attention, one_pass, self._windows, self.model.config.dtype)
        hidden = self.model(
            input_ids=one_pass.input_ids,
            position_ids=one_pass.position_ids,
            use_cache=False,
            boundaries=boundaries,
        ).last_hidden_state
        loss: Tensor = self.lm_head(hidden.flatten(0, 1).index_select(0, one_pass.scored), one_pass.targets)
        return loss


def build_network(
    config: dict[str, Any],
    tuning: Tuning,
    z_loss: float,
    device: torch.device,
    partitioning: AbstractContextManager[Any],
) -> Network:
    """Builds the network inside `partitioning`, with its weights not yet set."""
    # A padding index would freeze that token's embedding, and some checkpoints pad with their end token.
    settings = AutoConfig.for_model(**config | {"pad_token_id": None})
    # Imports the classes now: zero.Init would undo the decorators of any that are defined while it is on.
    MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
    dtype = torch.bfloat16 if tuning.precision == "bf16" else torch.float32
    attention = register_attention(tuning.attention)
    with no_init_weights(), partitioning:
        stock = AutoModelForCausalLM.from_config(settings, dtype=dtype, attn_implementation=attention)
    stock.tie_weights()
    # zero.Init rounds new tensors to bf16, which would spoil the rotary frequencies.
    # DeepSpeed does not move a model that zero.Init made.
    stock.model.rotary_emb = type(stock.model.rotary_emb)(stock.config).to(device)
    if tuning.compile:
        forget_compiled_graphs()
    return Network(stock, tuning, z_loss)


def forget_compiled_graphs() -> None:
    """Empties torch.compile's cache, and makes a full cache an error: by default it runs uncompiled from then on."""
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def random_weights(wanted: Slice, seed: int, std: float) -> Tensor:
    """Draws a slice of new weights. Each block of values has its own seed, so any number of ranks agree."""
    size = len(wanted.tensor)
    if len(wanted.shape) == 1:
        return torch.ones(size)
    first, skipped = divmod(wanted.start, _VALUES_A_SEED)
    blocks = torch.empty(math.ceil((skipped + size) / _VALUES_A_SEED), _VALUES_A_SEED)
    for number, block in enumerate(blocks, first):
        digest = hashlib.sha256(f"{seed}/{wanted.name}/{number}".encode()).digest()
        block.normal_(std=std, generator=torch.Generator().manual_seed(int.from_bytes(digest[:7])))
    return blocks.flatten()[skipped : skipped + size]


class PretrainedWeights:
    """Reads slices of a Hugging Face folder's tensors, so that no rank loads more than its partition."""

    def __init__(self, folder: Path, tokenizer_dir: Path) -> None:
        self._folder = folder
        self._pieces = _pieces_of_added_tokens(folder, tokenizer_dir)
        self._tensors: dict[str, Any] = {}
        for file in weight_files(folder):
            try:
                self._tensors |= _mapped_tensors(file)
            except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
                raise UserError(f"model.init_from: cannot read {file} ({error}). Download it again.") from error

    def read(self, wanted: Slice) -> Tensor:
        stored: Any = self._tensors.get(wanted.name)
        shape: Any = stored.get_shape() if hasattr(stored, "get_shape") else getattr(stored, "shape", None)
        has_tokens = shape is not None and wanted.name in _TOKEN_MATRICES
        if has_tokens and shape[0] < wanted.shape[0] and not self._pieces:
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


def _pieces_of_added_tokens(base: Path, tokenizer_dir: Path) -> dict[int, list[int]]:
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
