"""The attention and loss that replace transformers' own: documents stay apart, and full logits never exist.

transformers builds no mask for an attention implementation that it does not know. Each one here takes
[rows, heads, context, head_dim] tensors and the `boundaries` that `document_boundaries` makes once a pass.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import varlen
from transformers import AttentionInterface

from .passes import IGNORED, Pass, to_device

ChunkLoss = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]
_FLASH_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


def register_attention(kind: str) -> str:
    """Registers one kind with transformers, under a name free of words that it acts on, and returns the name."""
    name, function = {
        "flash": ("mallam_varlen", _flash),
        "split": ("mallam_split", _split),
        "sdpa": ("mallam_masked", _masked),
    }[kind]
    AttentionInterface.register(name, function)
    return name


def document_boundaries(kind: str, one_pass: Pass, windows: set[int | None], dtype: torch.dtype) -> Any:
    """Returns document lengths for `split`, their offsets for `flash`, and for `sdpa` a mask for each window."""
    lengths, device = one_pass.lengths, one_pass.input_ids.device
    if kind == "split":
        return lengths
    if kind == "flash":
        offsets = to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
        torch._dynamo.maybe_mark_dynamic(offsets, 0)  # else a new count of documents compiles again
        return offsets
    rows, context = one_pass.input_ids.shape
    owner = to_device(np.repeat(np.arange(len(lengths)), lengths), device).view(rows, 1, context)
    same_document = owner[..., None] == owner[..., None, :]
    return {
        window: torch.full(same_document.shape, -torch.inf, dtype=dtype, device=device).masked_fill_(
            same_document & _causal_mask(context, window, device), 0
        )
        for window in windows
    }


def _flash(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *,
    boundaries: Tensor, scaling: float, sliding_window: int | None = None, **unused: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    _, heads, context, head_dim = query.shape
    grouping: dict[str, Any] = {"enable_gqa": True} if _FLASH_GROUPS_HEADS else {}
    if not grouping:
        key, value = _repeat_heads(key, heads), _repeat_heads(value, heads)
    flat = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    if head_dim % 8:  # the kernel needs a multiple of 8, and the 3B shape has 100
        flat = [F.pad(tensor, (0, -head_dim % 8)) for tensor in flat]
    back = sliding_window - 1 if sliding_window and sliding_window < context else -1
    output: Any = varlen.varlen_attn(
        flat[0], flat[1], flat[2], boundaries, boundaries, context, context,
        scale=scaling, window_size=(back, 0), **grouping,
    )  # fmt: skip
    return output[..., :head_dim], None


@torch.compiler.disable
def _split(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *,
    boundaries: list[int], scaling: float, sliding_window: int | None = None, **unused: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    if query.is_cuda:  # there, only flash attention can share keys among heads
        key, value = _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])
    parts = (tensor.transpose(1, 2).flatten(0, 1).split(boundaries) for tensor in (query, key, value))
    outputs = [_one_document(document, scaling, sliding_window) for document in zip(*parts, strict=True)]
    return torch.cat(outputs), None


def _one_document(document: tuple[Tensor, ...], scaling: float, window: int | None) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in document)
    length = query.shape[2]
    mask = _causal_mask(length, window, query.device) if window and window < length else None
    grouped = key.shape[1] != query.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scaling, enable_gqa=grouped
    )
    return output.squeeze(0).transpose(0, 1)


def _masked(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *,
    boundaries: dict[int | None, Tensor], scaling: float, sliding_window: int | None = None, **unused: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    key, value = _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])
    bias = boundaries[sliding_window]
    if query.is_cpu and query.dtype == torch.bfloat16:  # 2.5 times as fast as the fused kernel there
        scores = ((query * scaling) @ key.mT).add_(bias)
        return (scores.softmax(-1) @ value).transpose(1, 2), None
    return F.scaled_dot_product_attention(query, key, value, bias, scale=scaling).transpose(1, 2), None


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    causal = torch.ones(length, length, dtype=torch.bool, device=device).tril_()
    return causal.triu_(1 - window) if window else causal


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


class LossHead(nn.Module):
    """Computes the output layer and cross-entropy together, a chunk of tokens at a time.

    The gradients are taken while a chunk's logits exist, so none are kept or computed twice. It replaces `lm_head`,
    so that ZeRO-3 gathers the same weight, under the same name, around it.
    """

    def __init__(self, weight: nn.Parameter, chunk: int, z_loss: float, *, compiled: bool) -> None:
        super().__init__()
        self.weight = weight
        self._chunk, self._z_loss = chunk, z_loss
        self._chunk_loss: ChunkLoss = torch.compile(_loss_and_gradient) if compiled else _loss_and_gradient

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy, whose gradient alone includes the z-loss. Without gradients, each token's own."""
        if torch.is_grad_enabled():
            return _chunked_loss(hidden, self.weight, targets, self._chunk, self._z_loss, self._chunk_loss)
        chunks = zip(hidden.split(self._chunk), targets.split(self._chunk), strict=True)
        losses = [
            nn.functional.cross_entropy((rows @ self.weight.T).float(), wanted, reduction="none")
            for rows, wanted in chunks
        ]
        return torch.cat(losses)


def _loss_and_gradient(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the objective's derivative by its logits. Ignored tokens are masked later."""
    columns = targets.clamp(min=0)[:, None]
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    losses = -log_probabilities.gather(1, columns)
    logit_grad = log_probabilities.exp_()
    if z_loss:
        log_normaliser = logits.gather(1, columns) + losses
        logit_grad.mul_(1 + 2 * z_loss * log_normaliser)
    if torch.compiler.is_compiling():  # a comparison fuses into one kernel; a scatter does not
        is_target = torch.arange(logit_grad.shape[1], device=logit_grad.device) == columns
        return losses, (logit_grad - is_target.float()).to(logits.dtype)
    logit_grad.scatter_(1, columns, logit_grad.gather(1, columns) - 1)
    return losses, logit_grad if logit_grad.dtype == logits.dtype else logits.copy_(logit_grad)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, z_loss: float, chunk_loss: ChunkLoss
    ) -> Tensor:
        hidden, weight = hidden.detach(), weight.detach()
        counted = (targets != IGNORED)[:, None]
        losses = torch.empty(counted.shape, device=hidden.device)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros(weight.shape, device=weight.device)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            losses[rows], logit_grad = chunk_loss(hidden[rows] @ weight.T, targets[rows], z_loss)
            torch.mm(logit_grad, weight, out=hidden_grad[rows])
            _add_product(weight_grad, logit_grad.T, hidden[rows] * counted[rows])
            del logit_grad
        ctx.gradients = hidden_grad.mul_(counted), weight_grad
        return losses.mul_(counted).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_grad, weight_grad), ctx.gradients = ctx.gradients, None
        dtype = hidden_grad.dtype
        return (hidden_grad.float() * scale).to(dtype), weight_grad.mul_(scale).to(dtype), None, None, None, None


_chunked_loss: Callable[..., Tensor] = _ChunkedLoss.apply


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
