"""Saves and restores a rank's share of the model. A save holds training only while that is copied to host memory."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from mallam import runlog
from mallam.files import storage_problem

from .checkpoints import Checkpoint, CheckpointManager, Damaged, Reader, rank_file, rank_file_name
from .checkpoints.rank_file import TensorSlice, Values
from .engine import Engine, Slice
from .group import HostGroup
from .launch.rank import Job, RankState
from .logs import Requests
from .outcomes import GaveUp
from .resume import State


def load_share(engine: Engine, reader: Reader, rank: RankState) -> str | None:
    """Loads this rank's slices, and returns what is damaged. It reads on after damage, or the others would hang."""
    reasons: list[str] = []

    def read(name: str, start: int, stop: int) -> Values:
        rank.tick()
        try:
            if not reasons:
                return reader.read(name, start, stop)
        except Damaged as damage:
            reasons.append(damage.reason)
        return np.zeros(stop - start, np.float32)

    engine.load_state(read)
    return reasons[0] if reasons else None


class Saver:
    """One save is in flight at a time. It counts once rank 0 has heard from all and written the manifest."""

    def __init__(
        self,
        job: Job,
        engine: Engine,
        manager: CheckpointManager | None,
        rank: RankState,
        description: dict[str, Any],
        before_commit: Callable[[], None],
    ) -> None:
        self.held_s = 0.0
        """For how long saving has held this rank's training, in all."""
        self.seconds = 0.0
        """On rank 0, what the last save took."""
        self._config, self._attempt = job.task.config, job.fence.attempt
        self._engine, self._manager, self._rank = engine, manager, rank
        self._description, self._before_commit = description, before_commit
        self._group = HostGroup()
        self._thread = ThreadPoolExecutor(1, "saver")
        self._in_flight: Future[None] | None = None
        self._buffer = self._thread.submit(self._allocate, sum(len(part.tensor) for part in engine.state()))
        self._last_began = time.monotonic()

    def is_overdue(self) -> bool:
        minutes, idle = self._config.checkpoint.every_minutes, not self._in_flight or self._in_flight.done()
        return idle and minutes is not None and time.monotonic() - self._last_began >= 60 * minutes

    def reason_to_save(self, state: State, requests: Requests) -> str | None:
        if self._in_flight and self._in_flight.done():
            self.wait()  # a save that failed must stop training now, not at the next one
        settings = self._config.checkpoint
        reasons = {
            "steps": any(every and state.step % every == 0 for every in (settings.every_steps, settings.keep_every)),
            "end": state.step >= requests.last_step,
            "notice": requests.stop,
            "minutes": requests.save,
            "best": state.best is not None and state.best.step == state.step,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def save_in_background(self, state: State, reason: str) -> None:
        began = time.monotonic()
        with self._rank.during("saving"), torch.profiler.record_function("save"):
            self.wait()
            slices = self._snapshot(self._engine.state())
        self._last_began = time.monotonic()
        self.held_s += (held_s := self._last_began - began)
        self._rank.save_in_flight = True
        self._in_flight = self._thread.submit(self._save, slices, state, reason, held_s)

    def wait(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            with self._rank.during("saving"):
                in_flight.result()
            self._rank.save_in_flight = False

    def close(self) -> None:
        self._thread.shutdown()
        self._group.close()

    def _allocate(self, values: int) -> torch.Tensor:
        """Made and touched during the first steps: faulting pages in takes ten times as long as copying."""
        if on_gpu := self._engine.device.type == "cuda":
            torch.cuda.set_device(self._engine.device)  # a new thread starts on GPU 0
        return torch.zeros(values, dtype=torch.float32, pin_memory=on_gpu)

    def _snapshot(self, live: Sequence[Slice]) -> list[TensorSlice]:
        sizes, on_gpu = [len(part.tensor) for part in live], self._engine.device.type == "cuda"
        slices = []
        for part, copy in zip(live, self._buffer.result().split(sizes), strict=True):
            copy.copy_(part.tensor.detach(), non_blocking=on_gpu)
            slices.append(TensorSlice(part.name, tuple(part.shape), part.start, copy.numpy()))
        if on_gpu:
            torch.cuda.synchronize()
        return slices

    def _save(self, slices: list[TensorSlice], state: State, reason: str, held_s: float) -> None:
        checkpoint = Checkpoint.of(self._config.run_dir, state.step, self._attempt)
        results = self._group.gather(self._write(checkpoint, slices))
        shapes = {part.name: part.shape for part in slices}
        fields = self._description | asdict(state) | {"reason": reason, "tensors": shapes}
        error = self._group.from_leader(lambda: self._commit(checkpoint, results, fields))
        if error is not None:
            problem = storage_problem(error)
            raise GaveUp(f"Step {state.step} could not be saved. {problem}") if problem else error
        if self._manager:
            self.seconds = round(time.monotonic() - self._last_began, 3)
            facts = {"checkpoint": checkpoint.name, "reason": reason, "bytes": checkpoint.size}
            times = {"seconds": self.seconds, "held_s": round(held_s, 5)}
            runlog.log_event(self._config.run_dir, "save", self._attempt, step=state.step, **facts, **times)
            self._manager.prune(state.guard.last_safe_step(state.step), state.best.step if state.best else None)

    def _write(self, checkpoint: Checkpoint, slices: list[TensorSlice]) -> dict[str, Any] | OSError:
        path = checkpoint.path / rank_file_name(self._group.rank)
        try:
            checkpoint.path.mkdir(parents=True, exist_ok=True)
            return rank_file.write(path, [part for part in slices if len(part.values)], self._rank.tick)
        except OSError as error:
            return OSError(error.errno, error.strerror, str(path))

    def _commit(self, checkpoint: Checkpoint, results: list[Any], fields: dict[str, Any]) -> OSError | None:
        assert self._manager
        error = next((result for result in results if isinstance(result, OSError)), None)
        if error is None:
            try:
                self._before_commit()
                files = {rank_file_name(rank): entry for rank, entry in enumerate(results)}
                self._manager.commit(checkpoint, fields | {"files": files})
            except OSError as failed:
                error = failed
        if error is not None and not checkpoint.committed:
            checkpoint.remove()
        return error
