"""transformers' model with our attention and loss plugged in, and a new one's weights. The parameters are stock."""

import functools
import hashlib
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from .estimates import Tuning
from .kernels import LossHead, document_boundaries, register_attention
from .passes import Pass
from .zero import Slice

_VALUES_A_SEED = 2**16
_MOST_GRAPHS = 64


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
