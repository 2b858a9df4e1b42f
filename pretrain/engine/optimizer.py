"""AdamW and Muon over the flat buffers that ZeRO hands to its optimizer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from mallam.config.train import RecipeConfig

from .shares import Piece, Share, Slice

MakeOrthogonaliser = Callable[[list[Piece]], Callable[[Tensor], None]]


@dataclass(frozen=True)
class Update:
    lr: float
    gradient_scale: float
    number: int
    """From 1; AdamW's bias correction needs it."""


class ShardedOptimizer(torch.optim.Optimizer):
    """DeepSpeed calls `step` once for each buffer. Without a `pending` update, nothing changes."""

    def __init__(self, network: nn.Module, kind: str, train: RecipeConfig) -> None:
        super().__init__(_groups(network, kind, train.weight_decay), {"lr": 0.0})
        self._train = train
        self._shares: dict[Tensor, Share] = {}
        self._orthogonalisers: dict[Tensor, Callable[[Tensor], None]] = {}
        self.pending: Update | None = None

    def attach(self, shares: list[Share], make_orthogonaliser: MakeOrthogonaliser) -> None:
        """Create all state now, so that it can be saved, loaded and counted before the first update."""
        for share in shares:
            is_muon = self.param_groups[share.group]["rule"] == "muon"
            keys = ["momentum"] if is_muon else ["exp_avg", "exp_avg_sq"]
            share.moments = {key: torch.zeros_like(share.weights, requires_grad=False) for key in keys}
            self._shares[share.weights] = share
            if is_muon:
                self._orthogonalisers[share.weights] = make_orthogonaliser(share.pieces)

    def slices(self) -> Iterator[Slice]:
        for share in self._shares.values():
            for key, flat in share.moments.items():
                for piece in share.pieces:
                    yield Slice(f"optimizer.{key}.{piece.name}", piece.shape, piece.start, piece.view(flat))

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if (update := self.pending) is None:
            return
        for group in self.param_groups:
            for weights in group["params"]:
                if update.gradient_scale != 1.0:
                    weights.grad.mul_(update.gradient_scale)
                rule = self._muon if group["rule"] == "muon" else self._adamw
                rule(self._shares[weights], weights.grad, update, group["weight_decay"])

    def _adamw(self, share: Share, gradient: Tensor, update: Update, weight_decay: float) -> None:
        fused, (beta1, beta2) = self._train.fused_optimizer, self._train.betas
        steps_before = torch.full((), update.number - 1.0, device=gradient.device if fused else "cpu")
        adamw(
            [share.weights], [gradient], [share.moments["exp_avg"]], [share.moments["exp_avg_sq"]], [],
            [steps_before], fused=fused, foreach=False, amsgrad=False, maximize=False,
            beta1=beta1, beta2=beta2, lr=update.lr, weight_decay=weight_decay, eps=self._train.eps,
        )  # fmt: skip

    def _muon(self, share: Share, gradient: Tensor, update: Update, weight_decay: float) -> None:
        momentum, beta = share.moments["momentum"], self._train.muon_momentum
        momentum.lerp_(gradient, 1 - beta)
        direction = gradient.lerp_(momentum, beta)  # Nesterov
        self._orthogonalisers[share.weights](direction)
        share.weights.mul_(1 - update.lr * weight_decay).add_(direction, alpha=-update.lr)


def _groups(network: nn.Module, kind: str, weight_decay: float) -> list[dict[str, Any]]:
    blocks, embeddings, norms = [], [], []
    for name, parameter in network.named_parameters():
        if name.endswith("norm.weight"):
            norms.append(parameter)
        elif ".layers." in name:
            blocks.append(parameter)
        else:
            embeddings.append(parameter)
    return [
        {"params": blocks, "rule": kind, "weight_decay": weight_decay},
        {"params": embeddings, "rule": "adamw", "weight_decay": weight_decay},
        {"params": norms, "rule": "adamw", "weight_decay": 0.0},
    ]
