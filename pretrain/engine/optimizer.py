"""AdamW and Muon over the flat partitions that ZeRO hands to its optimizer."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from mallam.config.train import RecipeConfig

from .device import from_all_ranks
from .recipe import Recipe
from .timing import StepTimer
from .zero import Fragment, Partition, Slice

# Keller Jordan's quintic, which takes singular values to about 1 in five rounds.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5
# The size of a typical AdamW update. Matching it lets one rate and one weight decay serve both.
_UPDATE_RMS = 0.2


@dataclass(frozen=True)
class Update:
    lr: float
    weight_decay: float
    gradient_scale: float
    number: int
    """From 1; AdamW's bias correction needs it."""


class ShardedOptimizer(torch.optim.Optimizer):
    """Applies the `pending` update, if any. DeepSpeed calls `step` once for each partition."""

    def __init__(self, network: nn.Module, recipe: Recipe, train: RecipeConfig) -> None:
        super().__init__(_groups(network, recipe), {"lr": 0.0})
        self._train = train
        self._partitions: dict[Tensor, Partition] = {}
        self._orthogonalisers: dict[Tensor, Orthogonaliser] = {}
        self.pending: Update | None = None

    def attach(self, partitions: list[Partition], device: torch.device, dtype: torch.dtype, timer: StepTimer) -> None:
        """Creates all state now, so that it can be saved, loaded and counted before the first update."""
        matrices = 0
        for partition in partitions:
            is_muon = self.param_groups[partition.group]["rule"] == "muon"
            keys = ["momentum"] if is_muon else ["exp_avg", "exp_avg_sq"]
            partition.moments = {key: torch.zeros_like(partition.weights, requires_grad=False) for key in keys}
            self._partitions[partition.weights] = partition
            if is_muon:
                orthogonaliser = Orthogonaliser(partition.fragments, matrices, device, dtype, timer)
                self._orthogonalisers[partition.weights] = orthogonaliser
                matrices += len(orthogonaliser.owners)

    def slices(self) -> Iterator[Slice]:
        for partition in self._partitions.values():
            for key, flat in partition.moments.items():
                for fragment in partition.fragments:
                    yield Slice(f"optimizer.{key}.{fragment.name}", fragment.shape, fragment.start, fragment.view(flat))

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if (update := self.pending) is None:
            return
        for group in self.param_groups:
            # A higher rate does not shrink its weights any faster.
            decay = update.weight_decay / group["lr_ratio"] if group["decays"] else 0.0
            own = replace(update, lr=update.lr * group["lr_ratio"], weight_decay=decay)
            for weights in group["params"]:
                if update.gradient_scale != 1.0:
                    weights.grad.mul_(update.gradient_scale)
                rule = self._muon if group["rule"] == "muon" else self._adamw
                rule(self._partitions[weights], weights.grad, own)

    def _adamw(self, partition: Partition, gradient: Tensor, update: Update) -> None:
        fused, (beta1, beta2) = self._train.fused_optimizer, self._train.betas
        steps_before = torch.full((), update.number - 1.0, device=gradient.device if fused else "cpu")
        adamw(
            [partition.weights], [gradient], [partition.moments["exp_avg"]], [partition.moments["exp_avg_sq"]], [],
            [steps_before], fused=fused, foreach=False, amsgrad=False, maximize=False,
            beta1=beta1, beta2=beta2, lr=update.lr, weight_decay=update.weight_decay, eps=self._train.eps,
        )  # fmt: skip

    def _muon(self, partition: Partition, gradient: Tensor, update: Update) -> None:
        momentum, beta = partition.moments["momentum"], self._train.muon_momentum
        momentum.lerp_(gradient, 1 - beta)
        direction = gradient.lerp_(momentum, beta)  # Nesterov
        self._orthogonalisers[partition.weights](direction)
        partition.weights.mul_(1 - update.lr * update.weight_decay).add_(direction, alpha=-update.lr)


def _groups(network: nn.Module, recipe: Recipe) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for name, parameter in network.named_parameters():
        is_matrix = not name.endswith(("norm.weight", ".bias"))
        rule = recipe.optimizer if is_matrix and ".layers." in name else "adamw"
        groups[rule, recipe.embedding_lr_ratio if "embed_tokens" in name else 1.0, is_matrix].append(parameter)
    return [
        {"params": parameters, "rule": rule, "lr_ratio": lr_ratio, "decays": decays}
        for (rule, lr_ratio, decays), parameters in groups.items()
    ]


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Computes Muon's update for a stack of matrices, by Newton-Schulz iteration in `dtype`."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)).to(dtype).contiguous()
    a, b, c = _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float() * (_UPDATE_RMS * math.sqrt(x.shape[-1]))


class Orthogonaliser:
    """Sends each matrix of a partition to one rank, orthogonalises it there, and sends it back.

    All ranks build and call theirs together. Matrices are dealt to the ranks in turn, from `first_turn`.
    """

    def __init__(
        self, fragments: list[Fragment], first_turn: int, device: torch.device, dtype: torch.dtype, timer: StepTimer
    ) -> None:
        self._device, self._dtype, self._timer = device, dtype, timer
        by_rank, ranks = from_all_ranks(fragments), range(dist.get_world_size())
        shapes = {fragment.name: fragment.shape for held in by_rank for fragment in held}
        in_turn = sorted(shapes, key=lambda name: (shapes[name], name))
        self.owners = owner = {name: turn % len(ranks) for turn, name in enumerate(in_turn, first_turn)}
        self._sent = sorted(fragments, key=lambda fragment: owner[fragment.name])
        self._sent_sizes = [
            sum(fragment.size for fragment in fragments if owner[fragment.name] == rank) for rank in ranks
        ]
        received = [[fragment for fragment in held if owner[fragment.name] == dist.get_rank()] for held in by_rank]
        self._received = [fragment for held in received for fragment in held]
        self._received_sizes = [sum(fragment.size for fragment in held) for held in received]

    def __call__(self, flat: Tensor) -> None:
        """Replace the directions in `flat` by their updates."""
        outgoing = torch.cat([flat[:0], *(fragment.view(flat) for fragment in self._sent)]).to(self._device)
        ours = self._exchange(outgoing, self._sent_sizes, self._received_sizes)
        self._orthogonalise_parts(ours.split([fragment.size for fragment in self._received]))
        returned = self._exchange(ours, self._received_sizes, self._sent_sizes).to(flat.device)
        for fragment, update in zip(
            self._sent, returned.split([fragment.size for fragment in self._sent]), strict=True
        ):
            fragment.view(flat).copy_(update)

    def _orthogonalise_parts(self, parts: tuple[Tensor, ...]) -> None:
        by_shape = defaultdict(list)
        for fragment, part in sorted(zip(self._received, parts, strict=True), key=lambda pair: pair[0]):
            by_shape[fragment.shape].append(part)
        for shape, in_order in by_shape.items():
            updates = orthogonalise(torch.cat(in_order).view(-1, *shape), self._dtype).flatten()
            torch.split_with_sizes_copy(updates, [len(part) for part in in_order], out=in_order)

    def _exchange(self, outgoing: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        if len(sent_sizes) == 1:
            return outgoing
        incoming = outgoing.new_empty(sum(received_sizes))
        with self._timer.collective("all_to_all", outgoing.nbytes):
            dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes)
        return incoming
