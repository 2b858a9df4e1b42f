"""One rank's part in one attempt: everything that the loop calls, set up from the newest checkpoint."""

import os
import socket
import time
from functools import partial
from typing import Any

import torch

from mallam.shards import Batch, Loader, Shards

from ..checkpoints import Checkpoint, CheckpointManager, Lineage
from ..engine import Engine, Gradients
from ..launch.messages import Ending, Job
from ..launch.vitals import Vitals
from ..recovery import changes, spikes
from ..recovery.rollbacks import as_ranges, sample_numbers
from ..recovery.state import State
from . import data
from .profiler import Profiler
from .recorder import Recorder
from .restore import restore
from .saver import Saver, Wishes
from .team import Team


class Session:
    def __init__(self, job: Job, vitals: Vitals, shards: Shards, engine: Engine) -> None:
        self.config = config = job.task.config
        self.engine, self._shards, self._vitals = engine, shards, vitals
        self._team = team = Team()
        self._manager = CheckpointManager(config, job.fence) if team.leads else None
        self._recorder = Recorder(job, engine, team)
        self._settings = changes.settings_of(config, list(shards.sources))

        vitals.enter("loading")
        began = time.monotonic()
        loaded = restore(engine, self._manager, team, vitals, config.checkpoint.patience_seconds, self._refuse)
        load_s = time.monotonic() - began
        self.line = team.from_leader(partial(self._begin, loaded))
        self.first_state = state = self._state_of(loaded)
        saved_order = loaded.manifest["order"] if loaded else None
        self._order = data.order_from(state, config, shards, saved_order, self.line.rollbacks)

        batches = data.global_batches(state, config, self.line.rollbacks)
        plan = (data.share(batch, team.rank, team.size) for batch in batches)
        self._loader = Loader(shards, self._order, plan, pin_memory=engine.device.type == "cuda")
        self.saver = Saver(job, engine, self._manager, vitals, self._description(), self._recorder.sync)
        self.profiler = Profiler(job.task, team, vitals, self._recorder.event)
        self._record_start(loaded, load_s)

    def close(self) -> None:
        self.profiler.finish()
        self._loader.close()
        self._recorder.close()

    def next_batch(self, step: int) -> Batch:
        """Also sets the random state, which is a function of the step and so needs no saving."""
        seed = hash((self.config.seed, step, self._team.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.engine.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with torch.profiler.record_function("data"):
            return next(self._loader)

    def record(self, state: State, gradients: Gradients, lr: float, skipped: bool) -> Wishes:
        batch = self.config.train.global_batch
        samples = as_ranges(sample_numbers(self.line.rollbacks, state.position - batch, batch))
        row = {"step": state.step, "loss": gradients.loss, "lr": lr, "grad_norm": gradients.grad_norm}
        row |= {"tokens": gradients.tokens, "total_tokens": state.total_tokens}
        if skipped:
            self._recorder.event("skip", step=state.step)
        waited = {"data_s": self._loader.waited_seconds, "save_s": self.saver.held_s}
        mine = Wishes(stop=self._vitals.noticed, save=self.saver.is_overdue())
        more = {"samples": samples, **({"skipped": True} if skipped else {})}
        wishes = self._recorder.step(row | more, gradients.positions, waited, mine)
        self._vitals.stepped(state.step, gradients.loss, self._recorder.last_seconds)
        return wishes

    def heldout_is_due(self, step: int) -> bool:
        train = self.config.train
        every = -(-train.steps // 10) if train.heldout_every is None else train.heldout_every
        return every > 0 and (step % every == 0 or step == train.steps)

    def measure_heldout(self, step: int) -> None:
        began, train, sums = time.monotonic(), self.config.train, {}
        with self._vitals.during("evaluating"), torch.profiler.record_function("heldout"):
            for name, source in self._shards.sources.items():
                if indices := data.spread(len(source.held_out), train.heldout_samples or train.global_batch):
                    mine = data.share(indices, self._team.rank, self._team.size)
                    sums[name] = self.engine.evaluate(source.held_out.batch(mine))
                    self._vitals.tick()
        seconds = time.monotonic() - began
        if tokens := sum(count for _, count in sums.values()):
            sources = {name: total / count for name, (total, count) in sums.items() if count}
            loss = sum(total for total, _ in sums.values()) / tokens
            self._recorder.event("heldout", step=step, loss=loss, sources=sources, seconds=round(seconds, 3))
        self._recorder.leave_out(seconds)

    def roll_back(self, state: State) -> Ending:
        """Put the decision on disk and end the attempt: the next one starts from the way back."""
        train = self.config.train
        if reason := spikes.reason_not_to_cure(state.guard, train.spikes, state.step, self.line.rollbacks):
            return Ending("gave_up", reason)
        if self._manager:
            to_step = self._manager.way_back(state.guard.last_safe_step(state.step))
            place = (state.step, to_step, state.position, train.global_batch, train.steps)
            self._manager.roll_back(spikes.cure(state.guard, train.spikes, *place))
        self._team.gather(None)
        return Ending("rolled_back")

    def _refuse(self, checkpoint: Checkpoint) -> None:
        tokenizer, context = self._shards.vocabulary.digest, self._shards.context
        changes.refuse_another_model(checkpoint.manifest, self.engine.model_config, tokenizer, context)
        changes.refuse_another_optimizer(checkpoint.manifest, self.engine.settings()["optimizer"])

    def _begin(self, loaded: Checkpoint | None) -> Lineage:
        assert self._manager
        self._manager.begin(loaded)
        return self._manager.lineage

    def _state_of(self, loaded: Checkpoint | None) -> State:
        if loaded is None:
            return State()
        state, changed = State.of(loaded.manifest), changes.differences(loaded.manifest["settings"], self._settings)
        if changed:
            self._recorder.event("change", step=state.step, changes=changed)
        return state.with_new_guard() if changes.moves_the_loss(changed) else state

    def _description(self) -> dict[str, Any]:
        """What every checkpoint of this attempt says of itself."""
        resolved = self.engine.settings()
        return {
            "model_config": self.engine.model_config,
            "tokenizer": self._shards.vocabulary.digest,
            "context": self._shards.context,
            "precision": resolved["precision"],
            "optimizer": resolved["optimizer"],
            "seed": self.config.seed,
            "workers": self._team.size,
            "order": self._order.to_dict(),
            "settings": self._settings,
        }

    def _record_start(self, loaded: Checkpoint | None, load_s: float) -> None:
        train, resolved = self.config.train, self.engine.settings()
        ranks = self._team.gather({"host": socket.gethostname(), "pid": os.getpid(), **self.engine.residency()})
        self._recorder.event(
            "start",
            step=self.first_state.step,
            workers=self._team.size,
            steps=train.steps,
            global_batch=train.global_batch,
            order=self._order.to_dict(),
            checkpoint=loaded and loaded.name,
            load_s=round(load_s, 3),
            device=resolved["device"],
            settings=resolved,
            ranks=ranks,
        )
        self._vitals.step = self.first_state.step
        self._vitals.enter("compiling")
        self._recorder.restart_clock()
