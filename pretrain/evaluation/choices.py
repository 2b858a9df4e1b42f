"""Puts a task's questions to a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any

import xxhash

from mallam.config.release import EvalConfig
from mallam.console import Progress

from ..release.loading import LoadedModel
from . import vote
from .likelihood import Span, Tokens, log_likelihoods
from .prompts import Prompt
from .questions import Question, Unscored, letter
from .statistics import summarise


@dataclass(frozen=True)
class Answer:
    question: Question
    pick: int | None
    """None when no sampled answer named a choice."""
    evidence: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        pick = None if self.pick is None else letter(self.pick)
        return {"line": self.question.line, "answer": letter(self.question.answer), "pick": pick, **self.evidence}


@dataclass(frozen=True)
class _Encoded:
    prompt: Prompt
    tokens: Tokens
    spans: list[Span]


def answer_all(
    loaded: LoadedModel, prompts: Sequence[Prompt], settings: EvalConfig, seed: int, label: str
) -> tuple[list[Answer], list[Unscored]]:
    """The answers, and the questions that do not fit the context: a prompt is never cut short."""
    fitting, too_long = [], []
    for encoded in (_encode(loaded, prompt) for prompt in prompts):
        if (needed := _tokens_needed(encoded, settings.method)) <= loaded.context:
            fitting.append(encoded)
        else:
            detail = f"{needed:,} tokens, and the context is {loaded.context:,}"
            too_long.append(Unscored(encoded.prompt.question.line, "prompt_too_long", detail))
    if settings.method == "vote":
        return _by_vote(loaded, fitting, seed, label), too_long
    return _by_likelihood(loaded, fitting, settings, label), too_long


def score(answers: Sequence[Answer], unscored: Sequence[Unscored], seen: Sequence[int]) -> dict[str, Any]:
    """The stored figures. `seen` holds the lines of the questions that occur in the training data."""
    unanswered = [answer.question.line for answer in answers if answer.pick is None]
    picks = Counter(letter(answer.pick) for answer in answers if answer.pick is not None)
    lines_seen = set(seen)
    unseen = [answer for answer in answers if answer.question.line not in lines_seen]
    return {
        "score": _summary(answers),
        "score_of_answered": _summary([a for a in answers if a.pick is not None]) if unanswered else None,
        "score_of_unseen": _summary(unseen) if len(unseen) < len(answers) else None,
        "picks": dict(sorted(picks.items())),
        "unanswered": unanswered,
        "unscored": [asdict(row) for row in sorted(unscored, key=lambda row: row.line)],
    }


def _summary(answers: Sequence[Answer]) -> dict[str, Any] | None:
    questions, picks = [answer.question for answer in answers], [answer.pick for answer in answers]
    return asdict(summarise(questions, picks)) if answers else None


def _encode(loaded: LoadedModel, prompt: Prompt) -> _Encoded:
    """Prompt and answer are encoded as one text. A token that straddles the two counts with the answer."""
    alone, *whole = loaded.encode([prompt.text, *(prompt.text + answer for answer in prompt.answers)])
    shared = takewhile(lambda column: len(set(column)) == 1, zip(alone, *whole, strict=False))
    start = max(1, len(list(shared)))
    return _Encoded(prompt, alone, [Span(tokens, start) for tokens in whole])


def _tokens_needed(encoded: _Encoded, method: str) -> int:
    if method == "vote":
        return len(encoded.tokens) + vote.ANSWER_TOKENS
    return max(len(span.tokens) for span in encoded.spans)


def _by_likelihood(
    loaded: LoadedModel, questions: Sequence[_Encoded], settings: EvalConfig, label: str
) -> list[Answer]:
    spans = [span for encoded in questions for span in encoded.spans]
    with Progress(label, len(spans), "choices") as progress:
        sums = iter(log_likelihoods(loaded.model, spans, settings.batch_tokens, progress.advance))
    return [_likeliest(encoded.prompt, [next(sums) for _ in encoded.spans]) for encoded in questions]


def _likeliest(prompt: Prompt, sums: list[float]) -> Answer:
    """By likelihood a byte, or the shortest text would win. Letters are all one length."""
    per_byte = [total / len(answer.encode()) for total, answer in zip(sums, prompt.answers, strict=True)]
    return Answer(prompt.question, per_byte.index(max(per_byte)), {"log_likelihoods": sums})


def _by_vote(loaded: LoadedModel, questions: Sequence[_Encoded], seed: int, label: str) -> list[Answer]:
    answers = []
    with Progress(label, len(questions), "questions") as progress:
        for encoded in questions:
            question = encoded.prompt.question
            own_seed = xxhash.xxh32_intdigest(f"{seed}/{encoded.prompt.text}".encode())
            sampled = vote.sample_answers(loaded, encoded.tokens, own_seed)
            answers.append(Answer(question, vote.majority(sampled, len(question.choices)), {"sampled": sampled}))
            progress.advance()
    return answers
