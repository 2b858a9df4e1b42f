"""Scores several models on the same windows of text and the same questions."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import xxhash

from mallam.config.release import EvalConfig
from mallam.console import Progress, warn
from mallam.files import atomic_file, digest_of
from mallam.lease import Lease

from ..release.inference import LanguageModel
from ..release.models import ModelRef, training_runs
from .likelihood import Span, answer_bits, likeliest, log_likelihoods, spans_of
from .results import Record, Results, kind_of
from .tasks import Prompt, Task, Unscored, build_prompts, letter, summarise
from .texts import Passage, find_questions, shard_digests

# The logits of a longer window would take gigabytes with a large vocabulary.
_LONGEST_WINDOW = 4096
# The original MaLLaM's way of answering: the majority of five sampled answers of three tokens.
_VOTE_TOKENS = 3
_VOTE = {"num_return_sequences": 5, "temperature": 0.5, "top_p": 0.95, "top_k": 50, "repetition_penalty": 1.05}


class Window(NamedTuple):
    lead: str
    """The word before the window, which the model reads but is not scored on."""
    text: str


class PassageScore(NamedTuple):
    passage: Passage
    tokens: int
    nats: float


@dataclass(frozen=True)
class Quiz:
    """One task at one number of shots."""

    task: Task
    shots: int
    prompts: list[Prompt]
    too_long: list[Unscored]


class Evaluator:
    """Holds every model's tokenizer, to find what fits them all, and one model's weights at a time."""

    def __init__(self, models: Sequence[ModelRef], settings: EvalConfig, seed: int, lease: Lease | None = None) -> None:
        """With a `lease`, each score is added to results.json in its folder as soon as it is taken."""
        self.models = [LanguageModel(model, settings.precision) for model in models]
        self._settings, self._seed, self._lease = settings, seed, lease
        self._overlaps: dict[tuple[str, ...], dict[str, Any]] = {}

    def evaluate(self, texts: dict[str, list[Passage]], tasks: Sequence[Task], data_dir: Path | None) -> Results:
        """`texts` are by name. `data_dir` holds the tokenizer whose tokens the passages' unigram model counts."""
        quizzes = [self._quiz(task, shots) for task in tasks for shots in self._shots(task)]
        windows = {name: self.cut(passages) for name, passages in texts.items()}
        results = Results()
        for model in self.models:
            same_tokens = model.ref.run is not None and model.ref.run.data_dir == data_dir
            for name, passages in texts.items():
                inputs: list[Any] = [name, list(map(asdict, passages)), windows[name]]
                measure = partial(self._text_record, model, name, passages, windows[name], same_tokens)
                results.add(self._recorded(model, inputs, measure))
            for quiz in quizzes:
                prompts = [(p.question.line, p.question.answer, p.text, p.answers) for p in quiz.prompts]
                unscored = list(map(asdict, [*quiz.task.rejected, *quiz.too_long]))
                inputs = [self._heading(quiz), prompts, unscored, self._searched_shards(model)]
                results.add(self._recorded(model, inputs, partial(self._task_record, model, quiz, tasks)))
            model.unload()
        return results

    def cut(self, passages: Sequence[Passage]) -> list[list[Window]]:
        """Each passage as windows of text, none longer than any model's context under its own tokenizer."""
        distinct = {(model.ref.tokenizer, model.context): model for model in self.models}.values()

        def fill(window: Window) -> float:
            return max(sum(map(len, m.encode(window))) / (min(m.context, _LONGEST_WINDOW) - 1) for m in distinct)

        longest = 8 * min(_LONGEST_WINDOW, *(model.context for model in distinct))
        return [list(cut_windows(passage.text, fill, longest)) for passage in passages]

    def score_text(
        self, model: LanguageModel, passages: Sequence[Passage], windows: Sequence[Sequence[Window]]
    ) -> list[PassageScore]:
        """Only the text's own tokens are scored, with no end token, so that any two models compare."""
        spans = []
        for own in windows:
            pairs = zip(model.encode([w.lead for w in own]), model.encode([w.text for w in own]), strict=True)
            spans.append([Span((model.start_id, *lead, *ids), 1 + len(lead)) for lead, ids in pairs if ids])
        sums = iter(self._log_likelihoods(model, [span for own in spans for span in own], model.ref.name))
        return [
            PassageScore(passage, sum(len(span.tokens) - span.start for span in own), -sum(next(sums) for _ in own))
            for passage, own in zip(passages, spans, strict=True)
        ]

    def answer(self, model: LanguageModel, prompts: Sequence[Prompt], label: str) -> list[tuple[int | None, Record]]:
        """For each prompt, the choice that the model picks and the evidence for it."""
        if self._settings.method == "vote" and not any(prompt.question.is_pair for prompt in prompts):
            return list(self._votes(model, prompts, label))
        sums = iter(self._log_likelihoods(model, [span for p in prompts for span in spans_of(model, p)], label))
        totals = [[next(sums) for _ in prompt.answers] for prompt in prompts]
        return [(likeliest(prompt, own), {"log_likelihoods": own}) for prompt, own in zip(prompts, totals, strict=True)]

    def _votes(
        self, model: LanguageModel, prompts: Sequence[Prompt], label: str
    ) -> Iterator[tuple[int | None, Record]]:
        with Progress(label, len(prompts), "questions") as progress:
            for prompt in prompts:
                seed = xxhash.xxh32_intdigest(f"{self._seed}/{prompt.text}".encode())
                ids = model.encode_prompt(prompt.text)
                sampled = model.sample(ids, seed, do_sample=True, max_new_tokens=_VOTE_TOKENS, **_VOTE)
                yield majority(sampled, len(prompt.answers)), {"sampled": sampled}
                progress.advance()

    def _log_likelihoods(self, model: LanguageModel, spans: Sequence[Span], label: str) -> list[float]:
        with Progress(label, len(spans), "sequences") as progress:
            return log_likelihoods(model.network, spans, self._settings.batch_tokens, progress.advance)

    def _shots(self, task: Task) -> list[int]:
        """Pairs take no examples. A very small task is scored at the numbers of shots that it allows."""
        if task.has_pairs:
            return [0]
        asked, others = list(dict.fromkeys(self._settings.shots)), len({q.identity for q in task.questions}) - 1
        possible = [shots for shots in asked if shots <= others]
        if possible and possible != asked:
            warn(f"{task.name} has too few questions for more than {others} shots, so those scores are left out.")
        return possible or asked

    def _quiz(self, task: Task, shots: int) -> Quiz:
        """A prompt is never cut: a question that is too long for one model is put to none."""
        quiz = Quiz(task, shots, [], [])
        for prompt in build_prompts(task, shots, self._settings, self._seed):
            needs = ((model, self._tokens_needed(model, prompt)) for model in self.models)
            details = (f"{n:,} tokens, and the context is {m.context:,}" for m, n in needs if n > m.context)
            if detail := next(details, None):
                quiz.too_long.append(Unscored(prompt.question.line, "prompt_too_long", detail))
            else:
                quiz.prompts.append(prompt)
        return quiz

    def _tokens_needed(self, model: LanguageModel, prompt: Prompt) -> int:
        if self._settings.method == "vote" and not prompt.question.is_pair:
            return len(model.encode_prompt(prompt.text)) + _VOTE_TOKENS
        return max(len(span.tokens) for span in spans_of(model, prompt))

    def _recorded(self, model: LanguageModel, inputs: Any, measure: Callable[[], Record]) -> Record:
        """A score already on record for the same weights, inputs and settings is not taken again."""
        ref, key = model.ref, digest_of([model.ref.id, str(model.dtype), inputs])
        stored = Results.read(self._lease.folder) if self._lease else Results()
        about = {"name": ref.name, "id": ref.id, "step": ref.step, "context": model.context}
        if ref.digest and (record := stored.find(key)):
            record = record | {"model": record["model"] | about}
        else:
            record = {"model": about | {"parameters": model.network.num_parameters()}, "key": key, **measure()}
        if self._lease:
            self._lease.check()
            if isinstance(answers := record.get("answers"), list):
                name = f"answers/{record['task']}-{record['shots']}-shot-{digest_of(kind_of(record))[:8]}.jsonl"
                with atomic_file(self._lease.folder / name) as file:
                    file.writelines(orjson.dumps(answer) + b"\n" for answer in answers)
                record["answers"] = name
            stored.add(record)
            stored.write(self._lease.folder)
        return record

    def _text_record(
        self, model: LanguageModel, name: str, passages: list[Passage], windows: list[list[Window]], same_tokens: bool
    ) -> Record:
        scores = self.score_text(model, passages, windows)
        sources, languages = dict.fromkeys(p.source for p in passages), sorted({p.language for p in passages})
        return {
            "text": name,
            "windows": digest_of(windows),
            "searched": bool(training_runs(model.ref)),
            "total": _totals(scores, same_tokens),
            "sources": {x: _totals([s for s in scores if s.passage.source == x], same_tokens) for x in sources},
            "languages": {x: _totals([s for s in scores if s.passage.language == x], same_tokens) for x in languages},
        }

    def _task_record(self, model: LanguageModel, quiz: Quiz, tasks: Sequence[Task]) -> Record:
        overlap = None
        if shards := self._searched_shards(model):
            if shards not in self._overlaps:  # one pass serves all tasks
                self._overlaps[shards] = find_questions(tasks, training_runs(model.ref))
            overlap = self._overlaps[shards][quiz.task.name]
        answers = self.answer(model, quiz.prompts, f"{model.ref.name}, {quiz.task.name}, {quiz.shots}-shot")
        picks = {prompt.question: pick for prompt, (pick, _) in zip(quiz.prompts, answers, strict=True)}

        def score_without(lines: Sequence[int]) -> Record | None:
            kept = {question: pick for question, pick in picks.items() if question.line not in lines}
            return summarise(list(kept), list(kept.values()))

        unanswered = [question.line for question, pick in picks.items() if pick is None]
        seen = [question.line for question in picks if overlap and question.line in overlap["found"]]
        heading, totals = self._heading(quiz), [evidence.get("log_likelihoods", []) for _, evidence in answers]
        return heading | {
            "score": score_without(()),
            "score_of_answered": score_without(unanswered) if unanswered else None,
            "score_of_unseen": score_without(seen) if seen else None,
            "answer_bits_per_byte": None if heading["answer_with"] == "letter" else answer_bits(quiz.prompts, totals),
            "picks": dict(sorted(Counter(letter(pick) for pick in picks.values() if pick is not None).items())),
            "unanswered": unanswered,
            "unscored": list(map(asdict, sorted([*quiz.task.rejected, *quiz.too_long], key=lambda row: row.line))),
            "overlap": overlap,
            "answers": [
                {"line": q.line, "answer": letter(q.answer), "pick": None if pick is None else letter(pick), **evidence}
                for q, (pick, evidence) in zip(picks, answers, strict=True)
            ],
        }

    def _heading(self, quiz: Quiz) -> Record:
        task, asked = quiz.task, len(quiz.prompts) + len(quiz.too_long)
        return {
            "task": task.name,
            "shots": quiz.shots,
            "method": "likelihood" if task.has_pairs else self._settings.method,
            "answer_with": "sentence" if task.has_pairs else self._settings.prompt.answer_with,
            "limit": asked if asked < len(task.questions) else None,
            "rows": len(task.questions) + len(task.rejected),
            "seed": self._seed,
        }

    def _searched_shards(self, model: LanguageModel) -> tuple[str, ...]:
        return tuple(shard_digests(training_runs(model.ref))) if self._settings.overlap else ()


def cut_windows(text: str, fill: Callable[[Window], float], longest: int) -> Iterator[Window]:
    """Cuts a text, before a space where it can, into windows of at most `longest` characters and a `fill` of 1."""
    start = 0
    while start < len(text):
        size = min(longest, len(text) - start)
        while True:
            stop = start + size
            if stop < len(text):
                stop = space if (space := text.rfind(" ", start + size // 2 + 1, stop + 1)) > 0 else stop
            before = text[max(0, start - size // 8) : start]
            window = Window(before[max(0, before.rfind(" ")) :], text[start:stop])
            if (share := fill(window)) <= 1 or stop == start + 1:
                break
            size = max(1, int((stop - start) / share))
        yield window
        start = stop


def majority(answers: Sequence[str], choices: int) -> int | None:
    """The choice that most answers begin with, the earlier sampled on a tie; None if none names one."""
    letters = [letter(index) for index in range(choices)]
    first_words = [match[0] for answer in answers if (match := re.search(r"\w+", answer))]
    votes = Counter(word for word in first_words if word in letters)
    return letters.index(votes.most_common(1)[0][0]) if votes else None


def _totals(scores: Sequence[PassageScore], same_tokens: bool) -> Record:
    """The unigram model's loss per token is given only if its tokens are the model's own."""
    tokens, nats = sum(score.tokens for score in scores), sum(score.nats for score in scores)
    size = sum(len(score.passage.text.encode()) for score in scores)
    unigram = sum(score.passage.unigram_nats or 0 for score in scores)
    return {
        "documents": len(scores),
        "tokens": tokens,
        "bytes": size,
        "loss": nats / max(tokens, 1),
        "bits_per_byte": nats / size / math.log(2),
        "unigram_loss": unigram / tokens if unigram and same_tokens else None,
        "unigram_bits_per_byte": unigram / size / math.log(2) if unigram else None,
    }
