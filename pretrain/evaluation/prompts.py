"""What a model is shown for a question: the prompt, its solved examples, and the answers to weigh."""

import random
from dataclasses import dataclass

from mallam.config.release import PromptConfig
from mallam.errors import UserError

from .questions import Question, Task, letter


@dataclass(frozen=True)
class Prompt:
    question: Question
    text: str
    answers: tuple[str, ...]


def build_prompts(task: Task, shots: int, wording: PromptConfig, seed: int) -> list[Prompt]:
    examples = choose_examples(task, shots, seed)
    return [_prompt(question, examples[question], wording) for question in task.questions]


def choose_examples(task: Task, shots: int, seed: int) -> dict[Question, list[Question]]:
    """Examples for each question, drawn from the task's others.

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
