"""The train loop. Every rank runs it, and every decision in it comes out the same on all of them."""

import math
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from mallam.config import RunConfig
from mallam.shards import Batch, DataOrder, Loader, Shards, data_order, run_shards
from mallam.shards.order import Phase

from .checkpoints import Checkpoint, CheckpointManager, Lineage, Reader
from .engine import Engine, Gradients, model_config
from .engine.architecture import Shape
from .engine.recipe import Recipe, choose_recipe
from .group import HostGroup, join_process_group
from .launch.rank import Job, RankState
from .logs import Profiler, Requests, StepLogger
from .outcomes import Outcome
from .recovery import spikes
from .recovery.spikes import Rollback, as_ranges, first_untouched, lr_factor, sample_numbers
from .resume import Resume, State, config_record, recipe_values
from .saver import Saver, load_share


def run_rank(job: Job, rank: RankState) -> Outcome:
    """Runs one rank's part of one attempt."""
    trainer = Trainer(job, rank)
    outcome = train(trainer)
    trainer.close()  # not after an error: it holds collectives, in which the other ranks would not join
    return outcome


def train(run: "Trainer") -> Outcome:
    engine, saver, settings = run.engine, run.saver, run.config.train
    state = run.first_state
    while state.step < settings.steps:
        step = state.step + 1
        with run.profiler.step(step):
            gradients = engine.gradients(run.next_batch(step))
            lr = engine.learning_rate(step) * lr_factor(run.lineage.rollbacks, step) * state.ramp.factor_at(step)
            finite = math.isfinite(gradients.loss) and math.isfinite(gradients.grad_norm)
            if finite:
                engine.apply(lr)
            else:
                engine.discard()
            state = state.after(gradients.loss, gradients.grad_norm, gradients.tokens, settings)
            requests = run.log_step(state, gradients, lr, skipped=not finite)

            if state.guard.is_spiking(settings.spikes):
                saver.wait()
                return run.roll_back(state)
            if reason := saver.reason_to_save(state, requests.stop, requests.save):
                saver.save_in_background(state, reason)
            if requests.stop:
                break
            if run.heldout_is_due(step):
                run.measure_heldout(step)
    saver.wait()
    return Outcome("done") if state.step >= settings.steps else Outcome("evicted", "A worker was told to stop.")


class Trainer:
    """Everything that the loop calls, set up from the newest sound checkpoint."""

    def __init__(self, job: Job, rank: RankState) -> None:
        self._given, self.rank = job.task.config, rank
        self._shards = shards = run_shards(self._given)
        if threads := os.environ.get("OMP_NUM_THREADS"):  # torch was imported before this was set
            torch.set_num_threads(int(threads))
        join_process_group(self._given.train.device)
        self.group = group = HostGroup()
        self._manager = CheckpointManager(self._given, job.fence) if group.leads else None
        self._candidates = self._manager.candidates() if self._manager else iter(())

        newest = self._next_checkpoint()
        self.config = config = newest[1].kept_config() if newest else self._given
        self.engine = Engine(config, vocab_size=shards.vocabulary.size, context=shards.context)
        self._logger = StepLogger(job, self.engine, group)
        began = time.monotonic()
        loaded = self._restore(newest)
        load_s, checkpoint = time.monotonic() - began, loaded[0] if loaded else None
        self.lineage = group.from_leader(lambda: self._begin(checkpoint))
        self.first_state = state = self._resumed_state(loaded[1]) if loaded else State()

        saved_order = checkpoint.manifest["order"] if checkpoint else None
        self._order = _data_order(state, config, shards, saved_order, self.lineage.rollbacks)
        plan = (self._share(batch) for batch in self._global_batches())
        self._loader = Loader(shards, self._order, plan, pin_memory=self.engine.device.type == "cuda")
        self.saver = Saver(job, self.engine, self._manager, rank, self._description(), self._logger.sync)
        self.profiler = Profiler(job.task, group, rank, self._logger.event)
        self._log_start(checkpoint, load_s)

    def close(self) -> None:
        """Frees all that the attempt holds: under torchrun or Slurm, the next one runs in the same process."""
        self.profiler.finish()
        for part in (self._loader, self._logger, self.saver, self.engine, self.group):
            part.close()

    def next_batch(self, step: int) -> Batch:
        """Also sets the random state, which is a function of the step and so needs no saving."""
        seed = hash((self.config.seed, step, self.group.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.engine.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with torch.profiler.record_function("data"):
            return next(self._loader)

    def log_step(self, state: State, gradients: Gradients, lr: float, skipped: bool) -> Requests:
        batch = self.config.train.global_batch
        row: dict[str, Any] = {"step": state.step, "loss": gradients.loss, "lr": lr, "grad_norm": gradients.grad_norm}
        row |= {"tokens": gradients.tokens, "total_tokens": state.total_tokens}
        row["samples"] = as_ranges(sample_numbers(self.lineage.rollbacks, state.position - batch, batch))
        if skipped:
            row["skipped"] = True
            self._logger.event("skip", step=state.step)
        waited = {"data_s": self._loader.waited_seconds, "save_s": self.saver.held_s}
        mine = Requests(stop=self.rank.stop_requested, save=self.saver.is_overdue())
        requests = self._logger.step(row, gradients.positions, waited, mine)
        self.rank.stepped(state.step, gradients.loss, self._logger.last_seconds)
        return requests

    def heldout_is_due(self, step: int) -> bool:
        train = self.config.train
        every = -(-train.steps // 10) if train.heldout_every is None else train.heldout_every
        return every > 0 and (step % every == 0 or step == train.steps)

    def measure_heldout(self, step: int) -> None:
        began, train, sums = time.monotonic(), self.config.train, {}
        with self.rank.during("evaluating"), torch.profiler.record_function("heldout"):
            for name, source in self._shards.sources.items():
                available = len(source.held_out)
                if count := min(available, train.heldout_samples or train.global_batch):
                    # From all over the split, whose languages stand one after another.
                    mine = self._share([available * number // count for number in range(count)])
                    sums[name] = self.engine.evaluate(source.held_out.batch(mine))
                    self.rank.tick()
        seconds = time.monotonic() - began
        if tokens := sum(count for _, count in sums.values()):
            sources = {name: total / count for name, (total, count) in sums.items() if count}
            loss = sum(total for total, _ in sums.values()) / tokens
            self._logger.event("heldout", step=step, loss=loss, sources=sources, seconds=round(seconds, 3))
        self._logger.leave_out(seconds)

    def roll_back(self, state: State) -> Outcome:
        """Puts the rollback on disk and ends the attempt. The next one loads the earlier checkpoint."""
        train = self.config.train
        if reason := spikes.reason_not_to_roll_back(state.guard, train.spikes, state.step, self.lineage.rollbacks):
            return Outcome("gave_up", reason)
        if self._manager:
            to_step = self._manager.way_back(state.guard.last_safe_step(state.step))
            place = (state.step, to_step, state.position, train.global_batch, train.steps)
            self._manager.roll_back(spikes.plan_rollback(state.guard, train.spikes, *place))
        self.group.gather(None)
        return Outcome("rolled_back")

    def _next_checkpoint(self) -> tuple[Checkpoint, Resume] | None:
        def on_leader() -> tuple[Checkpoint, Resume] | None:
            checkpoint = next(self._candidates, None)
            return (checkpoint, Resume(self._given, checkpoint)) if checkpoint else None

        return self.group.from_leader(on_leader)

    def _restore(self, candidate: tuple[Checkpoint, Resume] | None) -> tuple[Checkpoint, Resume] | None:
        """Loads this checkpoint or, if it is damaged, an older one. None means a new run."""
        self.rank.enter("loading")
        while candidate:
            checkpoint, resume = candidate
            resume.refuse_another_model(self.engine.model_config, self._shards.vocabulary.digest, self._shards.context)
            resume.refuse_another_optimizer(self.engine.settings()["optimizer"])
            reader = Reader(checkpoint, self.config.checkpoint.patience_seconds)
            damage = [reason for reason in self.group.gather(load_share(self.engine, reader, self.rank)) if reason]
            if not damage:
                break
            if self._manager:
                self._manager.set_aside(checkpoint, damage[0])
            candidate = self._next_checkpoint()
        return candidate

    def _begin(self, loaded: Checkpoint | None) -> Lineage:
        assert self._manager
        self._manager.begin(loaded)
        return self._manager.lineage

    def _resumed_state(self, resume: Resume) -> State:
        state, changes = resume.state(self._recipe(self.config), list(self._shards.sources))
        if changes:
            self._logger.event("change", step=state.step, changes=changes)
        new_recipe = recipe_values(self._given.train, self._recipe(self._given))
        if message := resume.release_differences(new_recipe, self._model_config(self._given)):
            self._logger.note(message, message)
        return state

    def _model_config(self, config: RunConfig) -> dict[str, Any]:
        return model_config(config.model, self._shards.vocabulary.size, self._shards.context)

    def _recipe(self, config: RunConfig) -> Recipe:
        shape, continued = Shape.of(self._model_config(config)), config.model.init_from is not None
        return choose_recipe(config.train, config.train.steps, shape, continued=continued)

    def _global_batches(self) -> Iterator[list[int]]:
        state, train = self.first_state, self.config.train
        for ahead in range(train.steps - state.step):
            yield sample_numbers(
                self.lineage.rollbacks, state.position + ahead * train.global_batch, train.global_batch
            )

    def _share(self, items: Sequence[int]) -> Sequence[int]:
        """This rank's part of the items. The parts differ by at most one, and may be empty."""
        rank, size = self.group.rank, self.group.size
        return items[len(items) * rank // size : len(items) * (rank + 1) // size]

    def _description(self) -> dict[str, Any]:
        """What every checkpoint of this attempt says of itself."""
        resolved, recipe = self.engine.settings(), recipe_values(self.config.train, self._recipe(self.config))
        return {
            "model_config": self.engine.model_config,
            "tokenizer": self._shards.vocabulary.digest,
            "context": self._shards.context,
            "precision": resolved["precision"],
            "optimizer": resolved["optimizer"],
            "seed": self.config.seed,
            "workers": self.group.size,
            "order": self._order.to_dict(),
            **config_record(self._given, list(self._shards.sources), recipe),
        }

    def _log_start(self, loaded: Checkpoint | None, load_s: float) -> None:
        train, resolved = self.config.train, self.engine.settings()
        ranks = self.group.gather({"host": socket.gethostname(), "pid": os.getpid(), **self.engine.residency()})
        self._logger.event(
            "start",
            step=self.first_state.step,
            workers=self.group.size,
            steps=train.steps,
            global_batch=train.global_batch,
            order=self._order.to_dict(),
            checkpoint=loaded and loaded.name,
            load_s=round(load_s, 3),
            device=resolved["device"],
            settings=resolved,
            ranks=ranks,
        )
        self.rank.step = self.first_state.step
        self.rank.enter("compiling")
        self._logger.restart_clock()


def _data_order(
    state: State, config: RunConfig, shards: Shards, saved: Mapping[str, Any] | None, rollbacks: Sequence[Rollback]
) -> DataOrder:
    """The saved data order up to here, and the configured one from here on."""
    batch = config.train.global_batch
    order = data_order(shards, config.train, seed=config.seed, global_batch=batch)
    if saved is None:
        return order
    # A mix begins at its step, however large the earlier steps' batches were.
    done, shift = state.step * batch, state.position - state.step * batch
    present = [phase for phase in order.phases if phase.start <= done][-1]
    coming = [Phase(phase.start + shift, phase.weights) for phase in order.phases if phase.start > done]
    order = replace(order, phases=[Phase(0, present.weights), *coming])
    return order.resumed(saved, first_untouched(rollbacks, state.position))
