"""Tasks: their files in the usual layouts, the prompts for their questions, and the statistics of a score."""

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from mallam.config import RunConfig
from mallam.config.release import EvalConfig, PromptConfig
from mallam.errors import UserError
from mallam.readers import find_files, source_name

QUESTION_FIELDS = ("question", "soalan", "query", "prompt")
CHOICE_FIELDS = ("choices", "options", "pilihan")
ANSWER_FIELDS = ("answer", "answerkey", "answer_key", "jawapan", "label", "gold")
PASSAGE_FIELDS = ("passage", "context")
PAIR_FIELDS = (("correct", "wrong"), ("sentence_good", "sentence_bad"), ("sen", "wrong_sen"))
"""The two sentences of a minimal pair, as LINDSEA, BLiMP and MultiBLiMP name them."""
_GAP = re.compile(r"_{2,}|[.…]{4,}|…{2,}")
_MARKUP = re.compile(r"</?\w+\s*/?>")
_Z_95 = 1.959964


@dataclass(frozen=True)
class Question:
    line: int
    text: str
    choices: tuple[str, ...]
    answer: int
    instruction: str | None = None
    is_pair: bool = False
    """The choices are whole sentences, which are compared with no prompt."""

    @property
    def identity(self) -> tuple[str, frozenset[str]]:
        """Equal for repeats of a question, whatever their spacing, case or order of choices."""
        return _squeezed(self.text), frozenset(map(_squeezed, self.choices))


@dataclass(frozen=True)
class Unscored:
    """A row that was left out of a score, and why."""

    line: int
    reason: str
    detail: str


@dataclass(frozen=True)
class Task:
    name: str
    questions: tuple[Question, ...]
    rejected: tuple[Unscored, ...] = ()

    @property
    def has_pairs(self) -> bool:
        return self.questions[0].is_pair

    def fewest_shots(self, settings: EvalConfig) -> int:
        return 0 if self.has_pairs else min(settings.shots)


@dataclass(frozen=True)
class Prompt:
    """What a model is shown for a question, and the continuations to weigh."""

    question: Question
    text: str
    answers: tuple[str, ...]


@dataclass(frozen=True)
class _Choice:
    label: str
    text: str
    marked: bool = False


class _NotAQuestion(Exception):
    """Its arguments are the reason and detail of an Unscored."""


def check_tasks(config: RunConfig) -> None:
    for task in read_tasks(config.eval):
        choose_examples(task, task.fewest_shots(config.eval), config.seed)


def read_tasks(settings: EvalConfig) -> list[Task]:
    """The tasks, under distinct names: two folders may each hold a test.jsonl."""
    tasks, seen = [], Counter[str]()
    for path in settings.tasks:
        task = read_task(path, fill_gaps=settings.prompt.answer_with == "gap")
        seen[task.name] += 1
        tasks.append(replace(task, name=f"{task.name}-{seen[task.name]}") if seen[task.name] > 1 else task)
    return tasks


def read_task(path: Path, fill_gaps: bool = False) -> Task:
    return parse_task(source_name(path), _numbered_rows(path), str(path), fill_gaps)


def _numbered_rows(path: Path) -> Iterator[tuple[int, Any]]:
    from mallam.readers import BadRow, blocks

    if path.is_dir():
        raise UserError(f"{path} is a folder. Name each task's file.")
    entries = (entry for block in blocks(find_files([path]), "task") for entry in block.entries())
    for position, entry in enumerate(entries, start=1):
        line = re.search(r"(?:line|row) (\d+)\)?$", entry.place)
        try:
            yield int(line[1]) if line else position, entry.record()
        except BadRow as problem:
            raise UserError(f"{entry.place}: {problem}. Fix or delete that row.") from None


def parse_task(name: str, rows: Iterable[tuple[int, Any]], place: str, fill_gaps: bool = False) -> Task:
    """Sorts numbered rows into questions and rejects. `place` names the file in an error."""
    numbered = [(line, _lower_keys(row)) for line, row in rows]
    _refuse_counting_from_one([row for _, row in numbered], place)
    questions, rejected = [], []
    for line, row in numbered:
        try:
            question = _pair(line, row) or _question(line, row)
            questions.append(_gap_filled(question) if fill_gaps and not question.is_pair else question)
        except _NotAQuestion as fault:
            rejected.append(Unscored(line, *fault.args))
    if not questions:
        cause = f"line {rejected[0].line}: {rejected[0].detail}" if rejected else "it is empty"
        raise UserError(
            f"{place} holds no question that can be scored ({cause}). A row looks like "
            '{"question": "...", "choices": ["...", "..."], "answer": "B"}, or {"correct": "...", "wrong": "..."}.'
        )
    if len({question.is_pair for question in questions}) > 1:
        raise UserError(f"{place} mixes minimal pairs with multiple-choice questions. Put them in separate files.")
    return Task(name, tuple(questions), tuple(rejected))


def letter(index: int) -> str:
    return ascii_uppercase[index]


def _pair(line: int, row: Mapping[str, Any]) -> Question | None:
    """The good sentence is first on odd lines and second on even ones, so that one fixed answer scores half."""
    names = next((names for names in PAIR_FIELDS if all(name in row for name in names)), None)
    if names is None:
        return None
    good, bad = (" ".join(row[name].split()) if isinstance(row[name], str) else "" for name in names)
    if not (good and bad) or good == bad:
        raise _NotAQuestion("malformed", f"'{names[0]}' and '{names[1]}' are not two different sentences")
    return Question(line, good, (good, bad) if line % 2 else (bad, good), 1 - line % 2, is_pair=True)


def _gap_filled(question: Question) -> Question:
    """A gap-fill question as whole sentences, one for each choice."""
    parts = _GAP.split(_MARKUP.sub(" ", question.text))
    if len(parts) != 2:
        raise _NotAQuestion("no_gap", f"it has {len(parts) - 1} gaps")
    sentences = tuple(" ".join(f"{parts[0]} {choice} {parts[1]}".split()) for choice in question.choices)
    tidy = tuple(re.sub(r" ([,.!?;:])", r"\1", sentence) for sentence in sentences)
    return replace(question, choices=tidy, is_pair=True)


def _question(line: int, row: Mapping[str, Any]) -> Question:
    text = _first(row, QUESTION_FIELDS)
    if not isinstance(text, str):
        raise _NotAQuestion("malformed", "it has no 'question' text")
    choices = _choices(_first(row, CHOICE_FIELDS))
    if not 2 <= len(choices) <= len(ascii_uppercase):
        raise _NotAQuestion("malformed", f"it has {len(choices)} choices, not 2 to 26")
    passage, instruction = _first(row, PASSAGE_FIELDS), row.get("instruction")
    return Question(
        line=line,
        text=f"{passage}\n{text}" if isinstance(passage, str) and passage else text,
        choices=tuple(choice.text for choice in choices),
        answer=_right_answer(choices, _first(row, ANSWER_FIELDS)),
        instruction=instruction if isinstance(instruction, str) and instruction.strip() else None,
    )


def _choices(field: Any) -> list[_Choice]:
    if isinstance(field, dict) and all(isinstance(field.get(key), list) for key in ("label", "text")):
        if len(field["label"]) != len(field["text"]):
            raise _NotAQuestion("malformed", "its choices have unequal numbers of labels and texts")
        return [_choice(*pair) for pair in zip(field["label"], field["text"], strict=True)]
    if isinstance(field, dict):
        return [_choice(label, value) for label, value in field.items()]
    if isinstance(field, list):
        return [_choice(chr(ord("A") + index), value) for index, value in enumerate(field)]
    raise _NotAQuestion("malformed", "it has no 'choices' list or object")


def _choice(label: Any, value: Any) -> _Choice:
    fields = _lower_keys(value) if isinstance(value, dict) else {"text": value}
    text, mark = fields.get("text"), _first(fields, ("answer", "correct"))
    if not isinstance(text, str | int | float) or not str(text).strip():
        raise _NotAQuestion("malformed", f"choice {label} has no text")
    if mark not in (True, False, None):
        raise _NotAQuestion("malformed", f"choice {label} is marked {mark!r}, not true or false")
    return _Choice(str(fields.get("label", label)), str(text), bool(mark))


def _right_answer(choices: list[_Choice], key: Any) -> int:
    right = {index for index, choice in enumerate(choices) if choice.marked}
    for one in [] if key is None else key if isinstance(key, list) else [key]:
        right |= _named_by(one, choices)
    if not right:
        raise _NotAQuestion("no_right_answer", "no choice is marked right")
    if len(right) > 1:
        labels = " and ".join(choices[index].label for index in sorted(right))
        raise _NotAQuestion("several_right_answers", f"{labels} are marked right")
    return right.pop()


def _named_by(key: Any, choices: list[_Choice]) -> set[int]:
    """The choices that an answer names: by label, else by text, else by position from 0. A number is no text."""
    wanted, labels = str(key).strip(), [choice.label for choice in choices]
    texts = [choice.text.strip() for choice in choices]
    positions = [str(index) for index in range(len(choices))]
    readings = [labels, positions] if type(key) is int else [labels, texts, positions, [x.lower() for x in labels]]
    for names in readings:
        if found := {index for index, name in enumerate(names) if name == wanted}:
            return found
    raise _NotAQuestion("no_right_answer", f"the answer {key!r} is none of its {len(choices)} choices")


def _refuse_counting_from_one(rows: list[Mapping[str, Any]], place: str) -> None:
    """Read from 0, such a file would be scored against the wrong choices with few rows rejected."""
    pairs = [(str(_first(row, ANSWER_FIELDS)), _first(row, CHOICE_FIELDS)) for row in rows]
    positions = [
        (int(answer), len(choices))
        for answer, choices in pairs
        if answer.isdecimal() and isinstance(choices, list) and answer not in choices
    ]
    past_the_end = sum(answer == count for answer, count in positions)
    if past_the_end > 1 and all(answer > 0 for answer, _ in positions):
        raise UserError(
            f"The answers in {place} seem to count from 1: none is 0, and {past_the_end} are one past the "
            "last choice. Count from 0, or give the answers as letters."
        )


def _lower_keys(row: Any) -> Mapping[str, Any]:
    return {str(key).lower(): value for key, value in row.items()} if isinstance(row, dict) else {}


def _first(row: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def _squeezed(text: str) -> str:
    return " ".join(text.casefold().split())


def build_prompts(task: Task, shots: int, settings: EvalConfig, seed: int) -> list[Prompt]:
    """A prompt for each question, or for a seeded sample: files are often sorted by topic."""
    asked, examples = task.questions, choose_examples(task, shots, seed)
    if settings.limit and settings.limit < len(asked):
        asked = tuple(sorted(random.Random(seed).sample(asked, settings.limit), key=lambda question: question.line))
    return [_prompt(question, examples[question], settings.prompt) for question in asked]


def choose_examples(task: Task, shots: int, seed: int) -> dict[Question, list[Question]]:
    """Draws each question's solved examples from the task's other questions.

    Real tasks repeat questions, so a repeat is ruled out along with the row itself. Each question has
    its own draw: one shared set would make the score depend on which letters that set happens to show.
    """
    distinct = list({question.identity: question for question in reversed(task.questions)}.items())
    if shots >= len(distinct):
        raise UserError(
            f"Task '{task.name}' has {len(distinct)} distinct questions, too few for {shots} shots. "
            f"Ask for at most {len(distinct) - 1}, as with --shots 0."
        )
    examples = {}
    for question in task.questions:
        drawn = random.Random(f"{seed}/{question.text}").sample(distinct, shots + 1)
        examples[question] = [other for identity, other in drawn if identity != question.identity][:shots]
    return examples


def _prompt(question: Question, examples: list[Question], wording: PromptConfig) -> Prompt:
    if question.is_pair:
        return Prompt(question, "", question.choices)
    solved = [
        f"{wording.example} {number}\n{_asked(example, wording)}{_answers(example, wording)[example.answer]}"
        for number, example in enumerate(examples, start=1)
    ]
    return Prompt(question, "\n\n".join([*solved, _asked(question, wording)]), _answers(question, wording))


def _asked(question: Question, wording: PromptConfig) -> str:
    listed = [f"{letter(index)}. {choice}" for index, choice in enumerate(question.choices)]
    lines = [
        f"{wording.objective} {question.instruction or wording.instruction}",
        f"{wording.question} {question.text}",
        *(listed if wording.answer_with == "letter" else []),
        wording.answer.rstrip(),
    ]
    return "\n".join(lines)


def _answers(question: Question, wording: PromptConfig) -> tuple[str, ...]:
    if wording.answer_with == "letter":
        return tuple(f" {letter(index)}" for index in range(len(question.choices)))
    return tuple(f" {choice.strip()}" for choice in question.choices)


def summarise(questions: Sequence[Question], picks: Sequence[int | None]) -> dict[str, Any] | None:
    """The accuracy, its interval and its baselines. A pick of None is no answer, which counts as wrong."""
    if not questions:
        return None
    correct = sum(pick == question.answer for question, pick in zip(questions, picks, strict=True))
    # A repeated question is no new evidence, so it does not narrow the interval.
    distinct = len({question.identity for question in questions})
    interval = wilson_interval(correct / len(questions), distinct)
    chance = sum(1 / len(question.choices) for question in questions) / len(questions)
    commonest, times = Counter(question.answer for question in questions).most_common(1)[0]
    return {
        "scored": len(questions),
        "distinct": distinct,
        "correct": correct,
        "accuracy": correct / len(questions),
        "interval": interval,
        "chance": chance,
        "commonest_answer": letter(commonest),
        "commonest_accuracy": times / len(questions),
        "verdict": verdict(interval, chance, times / len(questions)),
    }


def wilson_interval(share: float, trials: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one it holds for few trials and near 0 or 1."""
    weight = _Z_95**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    margin = _Z_95 * math.sqrt(share * (1 - share) / trials + weight / (4 * trials)) / (1 + weight)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def verdict(interval: tuple[float, float], chance: float, commonest: float) -> str:
    low, high = interval
    if high < chance:
        return "below chance"
    if low <= chance:
        return "within noise of guessing"
    if low <= commonest:
        return "no better than one fixed answer"
    return "above both baselines"
