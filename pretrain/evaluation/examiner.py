"""Takes each model through the passages and tasks, and records each score as soon as it is known."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import orjson

from mallam.config import RunConfig
from mallam.config.release import EvalConfig
from mallam.files import atomic_file, digest_of
from mallam.lease import Lease
from mallam.shards import run_shards

from ..release.loading import LoadedModel, dtype_for, load_checkpoint, load_pretrained
from . import choices, heldout
from .overlap import find_overlap, training_texts
from .passages import Passage
from .prompts import Prompt, build_prompts
from .questions import Task
from .results import Record, Results, kind_of
from .subjects import Subject
from .task_files import sample_lines

Load = Callable[[], LoadedModel]


@dataclass(frozen=True)
class Paper:
    """One task at one number of shots."""

    task: Task
    shots: int
    prompts: list[Prompt]

    @classmethod
    def of(cls, task: Task, shots: int, settings: EvalConfig, seed: int) -> "Paper":
        asked = sample_lines(task, settings.limit, seed)
        prompts = build_prompts(task, shots, settings.prompt, seed)
        return cls(task, shots, [prompt for prompt in prompts if prompt.question.line in asked])


@dataclass
class Examiner:
    settings: EvalConfig
    seed: int
    run: RunConfig | None
    texts: dict[str, list[Passage]]
    """`held-out`, and the user's own files as `files`."""
    papers: Sequence[Paper]
    lease: Lease | None
    """On the folder of results, if they are to be kept."""
    _overlaps: dict[Path | None, dict[str, Any]] = field(default_factory=dict)

    def examine(self, subject: Subject, taken: Results) -> None:
        """A score already on record for the same weights, inputs and settings is not taken again."""
        load = cache(partial(_load, subject, self.settings.precision))
        for name, passages in self.texts.items():
            inputs = [asdict(passage) for passage in passages]
            taken.add(self._record(subject, load, inputs, partial(self._read, subject, load, name)))
        for paper in self.papers:
            inputs = self._inputs(subject, paper)
            taken.add(self._record(subject, load, inputs, partial(self._sit, subject, load, paper)))

    def _record(self, subject: Subject, load: Load, inputs: Any, measure: Callable[[], Record]) -> Record:
        key = digest_of([subject.id, str(dtype_for(self.settings.precision)), inputs])
        stored = Results.read(self.lease.folder) if self.lease else Results()
        if subject.digest and (record := stored.find(key)):
            return record
        model = {"name": subject.name, "id": subject.id, "step": subject.step}
        model |= {"parameters": load().model.num_parameters(), "context": load().context}
        record = {"model": model, "key": key, **measure()}
        if self.lease:
            self.lease.check()
            _set_answers_apart(record, self.lease.folder)
            stored.add(record)
            stored.write(self.lease.folder)
        return record

    def _read(self, subject: Subject, load: Load, name: str) -> Record:
        scored = heldout.score_passages(load(), self.texts[name], self.settings.batch_tokens, f"{subject.name}, {name}")
        return {"text": name, **heldout.breakdown(scored, subject.of_this_run)}

    def _sit(self, subject: Subject, load: Load, paper: Paper) -> Record:
        overlap = self._overlap(subject, paper.task) if self._can_search(subject) else None
        label = f"{subject.name}, {paper.task.name}, {paper.shots}-shot"
        answers, too_long = choices.answer_all(load(), paper.prompts, self.settings, self.seed, label)
        return {
            **self._heading(paper),
            **choices.score(answers, [*paper.task.rejected, *too_long], overlap["found"] if overlap else ()),
            "overlap": overlap,
            "answers": [answer.to_json() for answer in answers],
        }

    def _heading(self, paper: Paper) -> Record:
        return {
            "task": paper.task.name,
            "shots": paper.shots,
            "method": self.settings.method,
            "answer_with": self.settings.prompt.answer_with,
            "limit": len(paper.prompts) if len(paper.prompts) < len(paper.task.questions) else None,
            "rows": len(paper.task.questions) + len(paper.task.rejected),
            "seed": self.seed,
        }

    def _inputs(self, subject: Subject, paper: Paper) -> Any:
        searched = run_shards(self.run).sources.values() if self.run and self._can_search(subject) else ()
        prompts = [(p.question.line, p.question.answer, p.text, p.answers) for p in paper.prompts]
        rejected = [asdict(row) for row in paper.task.rejected]
        return [self._heading(paper), prompts, rejected, [source.summary.digest for source in searched]]

    def _can_search(self, subject: Subject) -> bool:
        return self.settings.overlap and subject.of_this_run

    def _overlap(self, subject: Subject, task: Task) -> Any:
        assert self.run is not None
        if subject.chat_shards not in self._overlaps:
            tasks = list({paper.task.name: paper.task for paper in self.papers}.values())
            self._overlaps[subject.chat_shards] = find_overlap(tasks, training_texts(self.run, subject.chat_shards))
        return self._overlaps[subject.chat_shards][task.name]


def _load(subject: Subject, precision: str) -> LoadedModel:
    if subject.checkpoint is None:
        return load_pretrained(subject.place, precision)
    return load_checkpoint(subject.checkpoint, Path(subject.place), precision)


def _set_answers_apart(record: Record, folder: Path) -> None:
    """The record keeps the name of a file with a line for each question."""
    if "answers" in record:
        name = f"answers/{record['task']}-{record['shots']}-shot-{digest_of(kind_of(record))[:8]}.jsonl"
        with atomic_file(folder / name) as file:
            file.writelines(orjson.dumps(answer) + b"\n" for answer in record["answers"])
        record["answers"] = name
