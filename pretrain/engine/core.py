"""The engine: gradients for a batch, then an update or none. All ranks call each method together."""

import contextlib
import functools
import gc
import math
import socket
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from mallam.allocator import keep_freed_memory
from mallam.config.run import RunConfig
from mallam.errors import RunError, UserError

from .architecture import Shape, download_base, model_config
from .device import from_all_ranks, host_group, peak_memory, smallest_device, start_process_group
from .estimates import Job, estimate_memory
from .model import build_network, forget_compiled_graphs, random_weights
from .optimizer import ShardedOptimizer, Update
from .passes import Batch, RankRows
from .pretrained import EmbeddingWarmup, PretrainedWeights, pieces_of_added_tokens
from .recipe import USUAL_WEIGHT_DECAY, choose_recipe
from .timing import StepTimer
from .tuning import FitRecord, choose_tuning, communication_advice, headroom, memory_advice, refit, refuse_hopeless
from .zero import Slice, Zero, deepspeed_config, partitioned_init

UPDATES = "optimizer.step"
_TOO_FULL = 0.92  # of a device's memory: real batches and the optimizer need a little more than a trial


@dataclass(frozen=True)
class Gradients:
    """A step's figures, over all ranks and the same on each."""

    loss: float
    """Mean cross-entropy of the labelled tokens, without the z-loss."""
    grad_norm: float
    """Before clipping and before the optimizer. It may be NaN or infinite."""
    tokens: int
    """Labelled tokens."""
    positions: int
    """Rows times context."""


class Engine:
    """Trains a model, new or from `model.init_from`, that is partitioned among the ranks of the process group."""

    def __init__(self, config: RunConfig, *, vocab_size: int, context: int) -> None:
        self.device = start_process_group(wanted=config.train.device)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.model_config = model_config(config.model, vocab_size, context)
        self._train, shape = config.train, Shape.of(self.model_config)
        continued = config.model.init_from is not None
        self._recipe = choose_recipe(config.train, config.train.steps, shape, continued=continued)
        device = smallest_device(self.device)
        self._job = Job(shape, context, config.train.global_batch, self._recipe.optimizer, self.world_size, device)
        self._workers_on_node = from_all_ranks(socket.gethostname()).count(socket.gethostname())
        self._timer = StepTimer(self.device)
        self._updates = 0
        self._pending_norm: float | None = None
        self._record = FitRecord(config.run_dir, self._job) if config.train.micro_batch == "auto" else None
        underestimate = from_all_ranks(self._record.underestimate() if self._record and not self.rank else None)[0]
        self._tuning = choose_tuning(config.train, self._job, underestimate or 1.0)
        refuse_hopeless(self._job, self._tuning)
        with self._explaining_memory():
            self._build(config)
        if not device.is_gpu:
            keep_freed_memory(1 << 30)  # a pass's activations
        if self._record:
            self._choose_micro_batch(self._record, underestimate)

    @property
    def micro_batch(self) -> int:
        return self._tuning.micro_batch

    def learning_rate(self, step: int) -> float:
        """Returns the schedule's rate for an update; the first is step 1."""
        return self._recipe.learning_rate(step)

    def gradients(self, batch: Batch) -> Gradients:
        """Computes the gradients of the mean loss over all ranks' rows. Follow it with `apply` or `discard`."""
        if self._pending_norm is not None:
            raise RuntimeError("apply() or discard() the last gradients first")
        with self._timer.busy(), self._explaining_memory():
            rows = RankRows(batch, self._job.context)
            passes, tokens, all_rows = self._count_over_ranks(rows)
            weight = self.world_size / max(1, tokens)  # DeepSpeed averages over ranks
            losses = [
                self._zero.forward_backward(weight, is_last=number == passes, one_pass=one_pass)
                for number, one_pass in enumerate(rows.passes(passes, self.device), 1)
            ]
            squares = [part.tensor.float().square().sum() for part in self._zero.gradients()]
            loss, squared_norm = self._sum_over_ranks(losses, squares)
        self._pending_norm = math.sqrt(squared_norm)
        return Gradients(loss / max(1, tokens), self._pending_norm, tokens, all_rows * self._job.context)

    def apply(self, lr: float, weight_decay: float | None = None) -> None:
        """Clips the gradients and updates the weights. Gradients that are not finite are discarded.

        The decay is by default the recipe's for text that is read for the first time.
        """
        norm, clip = self._pending_norm, self._train.clip
        if norm is None:
            raise RuntimeError("there are no gradients to apply")
        if not math.isfinite(norm):
            self.discard()
            return
        if weight_decay is None:
            weight_decay = USUAL_WEIGHT_DECAY if self._recipe.weight_decay == "auto" else self._recipe.weight_decay
        number, scale = self._updates + 1, min(1.0, clip / (norm + 1e-6)) if clip else 1.0
        self._finish_step(Update(lr * self._warmup.rate_factor(number), weight_decay, scale, number))
        if number <= self._warmup.steps:
            self._warmup.move_rows(self.state(), lr, number)
            self._zero.publish_weights()
        self._updates = number

    def discard(self) -> None:
        """Drops the gradients, if there are any. Weights and optimizer stay as they were."""
        if self._pending_norm is not None:
            self._finish_step(None)

    def evaluate(self, batch: Batch) -> tuple[float, int]:
        """Returns the summed loss and the labelled tokens of all ranks' rows."""
        ours = float(self.token_losses(batch).sum()), RankRows(batch, self._job.context).tokens
        losses, tokens = zip(*from_all_ranks(ours), strict=True)
        return sum(losses), sum(tokens)

    @torch.no_grad()
    def token_losses(self, batch: Batch) -> NDArray[np.float64]:
        """Returns the loss of each label in this rank's rows, and 0 where there is none."""
        with self._explaining_memory():
            rows, parts = RankRows(batch, self._job.context), []
            for one_pass in rows.passes(self._count_over_ranks(rows)[0], self.device):
                losses = torch.zeros(one_pass.input_ids.shape, device=self.device)
                losses.view(-1)[one_pass.scored] = self._zero.forward(one_pass=one_pass)
                parts.append(losses)
            self._zero.release_gathered()
        return torch.cat(parts)[: rows.rows].roll(1, dims=1).cpu().double().numpy()

    def state(self) -> list[Slice]:
        """Returns this rank's part of the fp32 weights and the optimizer as views, which the next update changes."""
        counter = [Slice(UPDATES, (1,), 0, torch.tensor([float(self._updates)]))] if self.rank == 0 else []
        return [*self._zero.weights(), *self._optimizer.slices(), *counter]

    def load_state(self, read: Callable[[str, int, int], Any]) -> None:
        """Loads a state that any number of ranks saved. `read(name, start, stop)` gives flat elements."""
        self.discard()
        for part in (*self._zero.weights(), *self._optimizer.slices()):
            part.tensor.copy_(torch.as_tensor(read(part.name, part.start, part.start + len(part.tensor))))
        self._updates = int(read(UPDATES, 0, 1)[0])
        self._zero.publish_weights()

    def timings(self) -> dict[str, Any]:
        """Returns this rank's compute, communication and collectives since the last call, and its peak memory."""
        return self._timer.take() | {"peak_memory_bytes": peak_memory(self.device)}

    def mfu(self, positions_per_second: float) -> float | None:
        """Returns the share of all devices' peak that this rate amounts to, if the peak is known."""
        if (peak := self._job.device.peak_flops) is None:
            return None
        work = self._job.shape.flops_per_token(self._job.context)
        return positions_per_second * work / (peak * self.world_size)

    def residency(self) -> dict[str, int]:
        """Counts the elements that this rank's tensors hold now."""
        return {
            "parameters": self._zero.resident_parameters(),
            "optimizer": sum(flat.numel() for each in self._zero.partitions for flat in each.moments.values()),
            "total_parameters": self._job.shape.parameters,
        }

    def settings(self) -> dict[str, Any]:
        """Returns what every `auto` came to."""
        return asdict(self._recipe) | asdict(self._tuning) | {"device": self._job.device.name}

    def communication_advice(self) -> str:
        """Says what to change if steps wait too long for communication."""
        return communication_advice(self._train, self._job, self._workers_on_node)

    def close(self) -> None:
        """Frees the model and the optimizer, so that the process can build another engine."""
        self._zero.close()
        del self._zero, self._optimizer
        if self._tuning.compile:
            forget_compiled_graphs()
        gc.collect()
        torch.cuda.empty_cache()

    def _build(self, config: RunConfig) -> None:
        settings = deepspeed_config(self._job, self._tuning, self._train.deepspeed)
        partitioning = partitioned_init(settings)
        network = build_network(self.model_config, self._tuning, self._train.z_loss, self.device, partitioning)
        self._optimizer = ShardedOptimizer(network, self._recipe, self._train)
        self._zero = Zero(network, self._optimizer, settings, self._timer)
        self._optimizer.attach(self._zero.partitions, self.device, network.lm_head.weight.dtype, self._timer)
        first_weights: Callable[[Slice], Tensor]
        added = {}
        if (base := config.model.init_from) is not None:
            download_base(base, with_weights=True)
            added = pieces_of_added_tokens(base, config.data_dir / "tokenizer")
            first_weights = PretrainedWeights(base, added).read
        else:
            first_weights = functools.partial(random_weights, seed=config.seed, std=config.model.init_std)
        for part in self._zero.weights():
            part.tensor.copy_(first_weights(part))
        self._zero.publish_weights()
        self._warmup = EmbeddingWarmup(self._train, added, self._recipe.warmup_steps)

    def _choose_micro_batch(self, record: FitRecord, underestimate: float | None) -> None:
        """Takes the recorded size, or else the corrected estimate's, or else finds one by trials."""
        if rows := from_all_ranks(record.micro_batch(self._tuning) if self.rank == 0 else None)[0]:
            self._tuning = replace(self._tuning, micro_batch=rows)
            return
        measured = None
        if underestimate is None:
            underestimate, measured = self._try_micro_batches()
        if self.rank == 0:
            record.save(self._tuning, underestimate, measured)

    def _try_micro_batches(self) -> tuple[float, int]:
        """Tries one row, then the size that this suggests, stepping down while the device is too full.

        Returns the ratio of measured to estimated memory, and the bytes measured at the size that it leaves set.
        """
        rows, underestimate, too_large = 1, 1.0, math.inf
        while True:
            measured = self._trial(rows)
            underestimate = max(underestimate, measured / estimate_memory(self._job, self._tuning).total)
            if measured > _TOO_FULL * self._job.device.memory:
                too_large = rows
            elif rows > 1:
                break
            best = refit(self._train, self._job, self._tuning, underestimate)
            if best == rows or best >= too_large:
                break
            rows = best
        if self._tuning.compile:  # so that this process compiles what a resumed one will
            forget_compiled_graphs()
        return min(underestimate, headroom(self._job, self._tuning)), measured

    def _trial(self, rows: int) -> int:
        """Measures the fullest device during a step of whole-context documents, which changes no weight."""
        self._tuning = replace(self._tuning, micro_batch=rows)
        positions = np.tile(np.arange(self._job.context), (rows, 1))
        ids = positions % self._job.shape.vocab_size
        torch.cuda.empty_cache()
        self.timings()
        self.gradients(SimpleNamespace(input_ids=ids, position_ids=positions, labels=ids))
        self.discard()
        used = _memory_in_use(self.device)
        self.timings()
        return max(from_all_ranks(used))

    def _count_over_ranks(self, rows: RankRows) -> tuple[int, int, int]:
        """Returns the passes that every rank makes, and the labelled tokens and the rows of all."""
        counts = torch.zeros(self.world_size, 2, dtype=torch.int64)
        counts[self.rank] = torch.tensor([rows.rows, rows.tokens])
        with self._timer.collective("all_reduce", counts.nbytes):
            dist.all_reduce(counts, group=host_group())
        all_rows, tokens = counts.sum(0).tolist()
        return max(1, math.ceil(int(counts[:, 0].max()) / self.micro_batch)), tokens, all_rows

    def _sum_over_ranks(self, *terms: list[Tensor]) -> list[float]:
        """Sums each list of scalars over all ranks. Here the host waits for the device."""
        zero = torch.zeros((), device=self.device)
        totals = torch.stack(
            [torch.stack([zero, *(term.to(self.device) for term in each)]).double().sum() for each in terms]
        )
        with self._timer.collective("all_reduce", totals.nbytes):
            dist.all_reduce(totals)
        return totals.tolist()

    def _finish_step(self, update: Update | None) -> None:
        self._optimizer.pending = update
        with self._timer.busy(), self._explaining_memory():
            self._zero.step()
        self._optimizer.pending = self._pending_norm = None

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
            # The other ranks may be inside a collective, so only a restart can change the settings.
            if self._record and (leaner := self._record.step_down(self._train, self._tuning)):
                changed = (
                    f"{key} {value}" for key, value in asdict(leaner).items() if value != vars(self._tuning)[key]
                )
                raise RunError(f"Training ran out of memory. It starts again with {', '.join(changed)}.") from error
            # Settings that have made an update do fit, so the cause may pass: a restart is worth a try.
            kind = RunError if self._updates else UserError
            raise kind(f"Training ran out of memory. {memory_advice(self._job, self._tuning)}") from error


def _memory_in_use(device: torch.device) -> int:
    """Measures the peak that counts towards running out: on a GPU, all that torch reserved and all else there."""
    if device.type != "cuda":
        return peak_memory(device)
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device) + torch.cuda.max_memory_reserved(device)
