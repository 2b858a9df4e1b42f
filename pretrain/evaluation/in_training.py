"""Scores the model in training, on the ranks: a sample of held-out text, and the tasks."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from mallam.config import RunConfig
from mallam.shards import Batch, DataOrder, Shards

from ..engine import Engine
from ..engine.passes import IGNORED
from ..group import HostGroup
from ..launch.rank import RankState
from ..logs import StepLogger
from ..release.inference import ModelTokenizer
from ..resume import State
from .best import Best, best_after, is_due, mean_loss, source_loss
from .likelihood import Span, answer_bits, likeliest, spans_of
from .tasks import Prompt, build_prompts, read_tasks, summarise

_LEAST_SEQUENCES = 64  # with fewer, a rise in loss hides in the noise
_HOPELESS = 1e9  # in place of a loss that is not finite, so that it compares


class Scorer:
    """All ranks call each method together, and get the same result."""

    def __init__(
        self,
        config: RunConfig,
        shards: Shards,
        order: DataOrder,
        engine: Engine,
        group: HostGroup,
        rank: RankState,
        logger: StepLogger,
    ) -> None:
        self.seconds: dict[str, float] = {}
        """What the last measurement of each kind took."""
        self._config, self._shards, self._order = config, shards, order
        self._engine, self._group, self._rank, self._logger = engine, group, rank, logger
        train, splits = config.train, {name: len(s.held_out) for name, s in shards.sources.items() if len(s.held_out)}
        count = train.heldout_samples or -(-max(train.global_batch, _LEAST_SEQUENCES) // max(1, len(splits)))
        self._sample = {name: spread(size, count) for name, size in splits.items() if train.heldout_every != 0}
        self._steps_an_epoch = sum(len(source.train) for source in shards.sources.values()) / train.global_batch
        self._quizzes = list(self._read_quizzes()) if train.tasks_every else []

    def heldout_at_resume(self, state: State, saved_steps: Sequence[int]) -> State:
        """Makes the loaded checkpoint the best one, if the run has none to compare later steps with."""
        mix, best, without = self._mix(state.position), state.best, replace(state, best=None)
        if not (self._config.checkpoint.keep_best and self._sample):
            return without
        if best and best.step in saved_steps and all(name in best.losses for name in self._sample if mix.get(name)):
            return state
        return self._measure_heldout(without, mix, is_last=False)

    def heldout_if_due(self, state: State, is_last: bool) -> State:
        train = self._config.train
        if self._sample and (is_last or is_due(state.step, train.steps, train.heldout_every, self._steps_an_epoch)):
            return self._measure_heldout(state, self._mix(state.position - 1), is_last)
        return state

    def tasks_if_due(self, step: int, is_last: bool) -> None:
        if not (every := self._config.train.tasks_every) or not (is_last or step % every == 0):
            return
        scores = {}
        with self._timed("tasks"):
            for name, prompts, spans in self._quizzes:
                sums = iter(self._log_likelihoods(spans))
                totals = [[next(sums) for _ in prompt.answers] for prompt in prompts]
                picks = list(map(likeliest, prompts, totals))
                if score := summarise([prompt.question for prompt in prompts], picks):
                    by_letter = self._config.eval.prompt.answer_with == "letter" and not prompts[0].question.is_pair
                    scores[name] = {key: score[key] for key in ("scored", "accuracy", "interval", "chance")}
                    scores[name]["answer_bits_per_byte"] = None if by_letter else answer_bits(prompts, totals)
        self._logger.event("tasks", step=step, scores=scores, seconds=self.seconds["tasks"])

    def _mix(self, sample: int) -> Mapping[str, int]:
        return [phase.weights for phase in self._order.phases if phase.start <= sample][-1]

    def _measure_heldout(self, state: State, mix: Mapping[str, int], is_last: bool) -> State:
        with self._timed("heldout"):
            losses = {name: self._sequence_losses(name) for name in self._sample}
        trained = {name: each for name, each in losses.items() if mix.get(name)}
        best, saves = state.best if trained else None, self._config.checkpoint
        if trained and saves.keep_best:
            # So that measuring often does not mean saving as often.
            may_save = is_last or not best or state.step - best.step >= min(saves.every_steps, state.step // 10)
            best = best_after(best, Best(state.step, mix, trained), may_save)
        fields = {"step": state.step, "loss": mean_loss(trained or losses, mix)}
        ahead = {"best": {"step": best.step, "loss": mean_loss(best.losses, mix)}} if best and best.is_ahead else {}
        sources = {name: source_loss(each) for name, each in losses.items()}
        self._logger.event("heldout", **fields, sources=sources, seconds=self.seconds["heldout"], **ahead)
        if ahead and (is_last or not (state.best and state.best.is_ahead)):
            self._logger.event("upturn", **fields, **ahead, is_last=is_last)
        return replace(state, best=best)

    def _sequence_losses(self, source: str) -> list[tuple[float, int]]:
        batch = self._shards.sources[source].held_out.batch(self._group.share(self._sample[source]))
        totals, tokens = self._engine.token_losses(batch).sum(axis=1), (batch.labels != IGNORED).sum(dim=1)
        self._rank.tick()
        totals = np.nan_to_num(totals, nan=_HOPELESS, posinf=_HOPELESS)
        return self._group.join(list(zip(totals.round(4).tolist(), tokens.tolist(), strict=True)))

    def _read_quizzes(self) -> Iterator[tuple[str, list[Prompt], list[Span]]]:
        """Each task at its fewest shots, without the questions that are longer than the context."""
        settings, tokenizer = self._config.eval, ModelTokenizer(str(self._config.data_dir / "tokenizer"))
        for task in read_tasks(settings):
            prompts = build_prompts(task, task.fewest_shots(settings), settings, self._config.seed)
            spans = {prompt: spans_of(tokenizer, prompt) for prompt in prompts}
            prompts = [p for p in prompts if all(len(span.tokens) <= self._shards.context for span in spans[p])]
            yield task.name, prompts, [span for prompt in prompts for span in spans[prompt]]

    def _log_likelihoods(self, spans: Sequence[Span]) -> list[float]:
        batch, places = pack_spans(self._group.share(spans), self._shards.context)
        losses = self._engine.token_losses(batch)
        self._rank.tick()
        return self._group.join([-float(losses[place].sum()) for place in places])

    @contextlib.contextmanager
    def _timed(self, kind: str) -> Iterator[None]:
        began = time.monotonic()
        with self._rank.during("evaluating"), torch.profiler.record_function(kind):
            yield
        self.seconds[kind] = round(time.monotonic() - began, 3)
        self._logger.leave_out(self.seconds[kind])


def spread(size: int, count: int) -> list[int]:
    """Indices from all over a split, whose languages stand one after another. A longer list begins with this one."""
    return sorted(range(size), key=lambda index: f"{index:032b}"[::-1])[:count]


def pack_spans(spans: Sequence[Span], context: int) -> tuple[Batch, list[tuple[int, slice]]]:
    """Packs each span as a document. Also returns where its scored tokens lie: a row, and its columns."""
    row, start, starts = -1, context, []
    for span in spans:
        if start + len(span.tokens) > context:
            row, start = row + 1, 0
        starts.append((row, start))
        start += len(span.tokens)
    ids, positions, labels = np.zeros((3, row + 1, context), np.int64)
    labels[:], places = IGNORED, []
    for span, (row, start) in zip(spans, starts, strict=True):
        stop = start + len(span.tokens)
        ids[row, start:stop], positions[row, start:stop] = span.tokens, range(len(span.tokens))
        places.append(place := (row, slice(start + span.start, stop)))
        labels[place] = ids[place]
    return Batch(*map(torch.from_numpy, (ids, positions, labels))), places
