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
from mallam.shards.mixing import text_read
from mallam.shards.order import Phase

from .cap import CapClock, choose_last_step, ending_at
from .checkpoints import Checkpoint, CheckpointManager, Lineage, Reader, list_checkpoints
from .engine import Engine, Gradients, model_config
from .engine.architecture import Shape
from .engine.recipe import Recipe, choose_recipe
from .evaluation.in_training import Scorer
from .group import HostGroup, join_process_group
from .launch.rank import Job, RankState
from .logs import Requests, StepLogger
from .outcomes import Outcome
from .profiler import Profiler
from .recovery import spikes
from .recovery.spikes import Guard, Rollback, as_ranges, first_untouched, lr_factor, sample_numbers
from .resume import Resume, State, config_record, ramp_between, recipe_values
from .saver import Saver, load_share


def run_rank(job: Job, rank: RankState) -> Outcome:
    """Runs one rank's part of one attempt."""
    trainer = Trainer(job, rank)
    outcome = train(trainer)
    trainer.close()  # not after an error: it holds collectives, in which the other ranks would not join
    return outcome


def train(run: "Trainer") -> Outcome:
    engine, saver, scorer, settings = run.engine, run.saver, run.scorer, run.config.train
    state = run.first_state
    while state.step < run.schedule(state).steps:
        step = state.step + 1
        with run.profiler.step(step):
            gradients = engine.gradients(run.next_batch(step))
            lr, weight_decay = run.learning_rate(state, step), run.weight_decay(state)
            finite = math.isfinite(gradients.loss) and math.isfinite(gradients.grad_norm)
            if finite:
                engine.apply(lr, weight_decay)
            else:
                engine.discard()
            state = state.after(gradients.loss, gradients.grad_norm, gradients.tokens, settings)
            requests = run.log_step(state, gradients, lr, weight_decay, skipped=not finite)

            if state.guard.is_spiking(settings.spikes):
                saver.wait()
                return run.roll_back(state)
            if requests.last_step != run.schedule(state).steps:
                state = run.move_end(state, requests.last_step)
            is_last = step == requests.last_step
            state = scorer.heldout_if_due(state, is_last)
            if reason := saver.reason_to_save(state, requests):
                saver.save_in_background(state, reason)
            if requests.stop:
                break
            scorer.tasks_if_due(step, is_last)
    saver.wait()
    if state.step < run.schedule(state).steps:
        return Outcome("evicted", "A worker was told to stop.")
    return Outcome("done")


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
        self._full_schedule = self._recipe(config)
        self.first_state = state = self._resumed_state(loaded[1]) if loaded else State()

        saved_order = checkpoint.manifest["order"] if checkpoint else None
        self._order = _data_order(state, config, shards, saved_order, self.lineage.rollbacks)
        plan = (group.share(batch) for batch in self._global_batches())
        self._loader = Loader(shards, self._order, plan, pin_memory=self.engine.device.type == "cuda")
        self.saver = Saver(job, self.engine, self._manager, rank, self._description(), self._logger.sync)
        self.profiler = Profiler(job.task, group, rank, self._logger.event)
        self.scorer = Scorer(config, shards, self._order, self.engine, group, rank, self._logger)
        self._clock = CapClock(config, group.size) if group.leads else None
        self._log_start(checkpoint, load_s)
        if loaded:
            self.first_state = self._reconsidered(state, loaded[1].cap_changed)
        rank.enter("compiling")
        self._logger.restart_clock()

    def close(self) -> None:
        """Frees all that the attempt holds: under torchrun or Slurm, the next one runs in the same process."""
        self.profiler.finish()
        for part in (self._loader, self._logger, self.saver, self.engine, self.group):
            part.close()

    def schedule(self, state: State) -> Recipe:
        return ending_at(self._full_schedule, state.last_step)

    def learning_rate(self, state: State, step: int) -> float:
        return (
            self.schedule(state).learning_rate(step)
            * lr_factor(self.lineage.rollbacks, step)
            * state.ramp.factor_at(step)
        )

    def weight_decay(self, state: State) -> float:
        batch, parameters = self.config.train.global_batch, Shape.of(self.engine.model_config).parameters
        epochs, unique_tokens = text_read(self._shards, self._order, state.position + batch)
        return self._full_schedule.weight_decay_at(epochs, unique_tokens, batch * self._shards.context, parameters)

    def next_batch(self, step: int) -> Batch:
        """Also sets the random state, which is a function of the step and so needs no saving."""
        seed = hash((self.config.seed, step, self.group.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.engine.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with torch.profiler.record_function("data"):
            return next(self._loader)

    def log_step(self, state: State, gradients: Gradients, lr: float, weight_decay: float, skipped: bool) -> Requests:
        batch = self.config.train.global_batch
        row: dict[str, Any] = {"step": state.step, "loss": gradients.loss, "lr": lr, "grad_norm": gradients.grad_norm}
        row |= {"tokens": gradients.tokens, "total_tokens": state.total_tokens, "weight_decay": weight_decay}
        row["samples"] = as_ranges(sample_numbers(self.lineage.rollbacks, state.position - batch, batch))
        if skipped:
            row["skipped"] = True
            self._logger.event("skip", step=state.step)
        waited = {"data_s": self._loader.waited_seconds, "save_s": self.saver.held_s}
        mine = Requests(self.rank.stop_requested, self.saver.is_overdue(), self._last_step(state))
        requests = self._logger.step(row, gradients.positions, waited, mine)
        self.rank.stepped(state.step, gradients.loss, self._logger.last_seconds)
        if self._clock:
            self._clock.step_seconds.append(self._logger.last_seconds)
        return requests

    def move_end(self, state: State, last_step: int) -> State:
        """Fits the schedule to the cap. Where that raises the rate, it warms up again."""
        old, new = self.schedule(state), ending_at(self._full_schedule, last_step)
        self._logger.event("cap", step=state.step, last_step=last_step, steps=self.config.train.steps)
        guard = Guard() if new.steps > old.steps else state.guard  # a higher rate raises the loss, rightly
        capped = last_step if last_step < self.config.train.steps else None
        return replace(state, last_step=capped, guard=guard, ramp=ramp_between(old, new, state))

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

    def _last_step(self, state: State, cap_changed: bool = False) -> int:
        """Where the run should end. Only rank 0 looks at the clock."""
        if self._clock is None or (state.step >= self.schedule(state).steps and not cap_changed):
            return self.schedule(state).steps
        left = self._clock.steps_left(reserve_s=self.saver.seconds + sum(self.scorer.seconds.values()))
        return choose_last_step(self._full_schedule, state.step, self.schedule(state).steps, left, cap_changed)

    def _reconsidered(self, state: State, cap_changed: bool) -> State:
        """The loaded state, with a best step to compare with, and with its end moved if the user changed a cap."""
        last_step = self.group.from_leader(lambda: self._last_step(state, cap_changed))
        if last_step > self.schedule(state).steps:
            state = self.move_end(state, last_step)
        saved = self.group.from_leader(lambda: [each.step for each in list_checkpoints(self.config.run_dir)])
        return self.scorer.heldout_at_resume(state, saved)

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
        state, changes = resume.state(self._full_schedule, list(self._shards.sources))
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
