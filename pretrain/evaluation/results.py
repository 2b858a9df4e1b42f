"""eval/results.json, and its scores as tables and notes for the terminal and the card. Nothing heavy is imported."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from mallam.console import say, table, warn
from mallam.files import write_json
from mallam.manifest import Format

from ..release.models import BASE

Record = dict[str, Any]
Table = tuple[list[str], list[list[object]]]

EVALUATION = Format("evaluation", 1)
FOLDER, RESULTS = "eval", "results.json"
_KIND = ("text", "task", "shots", "method", "answer_with", "limit")
_REASONS = {
    "no_right_answer": "no right answer",
    "several_right_answers": "more than one right answer",
    "malformed": "not a question",
    "no_gap": "not exactly one gap",
    "prompt_too_long": "a prompt longer than the context",
}
_ROWS_EXPLAINED = 10


@dataclass
class Results:
    """Every score taken so far, the newest of each kind."""

    current: str | None = None
    """The id of the run's checkpoint that the eval stage scored last."""
    heldout: list[Record] = field(default_factory=list)
    tasks: list[Record] = field(default_factory=list)
    windows: str | None = None
    """The digest of the held-out windows that the stage scored it on. Beside other models it may read others."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / RESULTS).exists():
            return cls()
        stored = EVALUATION.read(folder / RESULTS)
        return cls(stored["current"], stored["heldout"], stored["tasks"], stored.get("windows"))

    def write(self, folder: Path) -> None:
        write_json(folder / RESULTS, self.to_json())

    def to_json(self) -> Record:
        return EVALUATION.stamped(asdict(self))

    def find(self, key: str) -> Record | None:
        return next((record for record in self.heldout + self.tasks if record["key"] == key), None)

    def add(self, record: Record) -> None:
        records = self.tasks if "task" in record else self.heldout
        records[:] = [*(other for other in records if kind_of(other) != kind_of(record)), record]

    def of_model(self, ids: Collection[str], name: str | None = None) -> "Results":
        """One model's scores, one of each kind. On held-out text, that is the stage's if there is one."""
        own = Results()
        for record in sorted(self.heldout, key=lambda record: record.get("windows") == self.windows) + self.tasks:
            if record["model"]["id"] in ids:
                record = record | {"model": {"id": "", "name": name or record["model"]["name"]}}
                own.heldout = [other for other in own.heldout if other["text"] != record.get("text")]
                own.add(record)
        return own

    def with_base_from(self, stored: "Results") -> "Results":
        """These scores, and those of the run's base on the same windows."""
        windows = {record.get("windows") for record in self.heldout}
        base = [r for r in stored.heldout if r["model"]["name"] == BASE and r.get("windows") in windows]
        return Results(None, self.heldout + base, self.tasks)


def kind_of(record: Record) -> list[Any]:
    """What a newer score must share with this one to replace it."""
    return [record["model"]["id"], record.get("windows"), *(record.get(name) for name in _KIND)]


def show(results: Results) -> None:
    for text in dict.fromkeys(record["text"] for record in results.heldout):
        records = [record for record in results.heldout if record["text"] == text]
        for group in ("sources", "languages"):
            table(*text_table(records, group))
            say()
        for record in records:
            if not record.get("searched", True):
                say(f"{record['model']['name']}: its training data is not known, so it may have seen this text.")
    if results.tasks:
        table(*task_table(results.tasks))
        for note in task_notes(results.tasks):
            say(note)
    for warning in unscored_notes(results.tasks):
        warn(warning)


def text_table(records: Sequence[Record], group: str) -> Table:
    """One model's loss and bits per byte. Several models get only bits per byte, which compare across tokenizers."""
    first = records[0]
    columns = [(record["model"]["name"] + ", bits/byte", record, "bits_per_byte") for record in records]
    if len(records) == 1:
        columns = [("tokens", first, "tokens"), ("loss", first, "loss"), ("unigram loss", first, "unigram_loss")]
        columns.append(("bits/byte", first, "bits_per_byte"))
    columns = [("bytes", first, "bytes"), *columns, ("unigram bits/byte", first, "unigram_bits_per_byte")]
    columns = [(title, record, key) for title, record, key in columns if record["total"][key] is not None]
    rows = [[name, *(record[group][name][key] for _, record, key in columns)] for name in first[group]]
    rows.append(["(all)", *(record["total"][key] for _, record, key in columns)])
    return [group.removesuffix("s"), *(title for title, _, _ in columns)], rows


def task_table(records: Sequence[Record]) -> Table:
    header = ["task", "shots", "model", "scored", "accuracy", "95% interval", "chance", "commonest answer", "verdict"]
    ordered = sorted(records, key=lambda record: (_title(record), record["shots"]))
    rows: list[list[object]] = [[_title(r), r["shots"], r["model"]["name"], *_score_cells(r)] for r in ordered]
    bits = [record.get("answer_bits_per_byte") for record in ordered]
    if any(bits):
        return [*header, "right answer, bits/byte"], [[*row, cell] for row, cell in zip(rows, bits, strict=True)]
    return header, rows


def task_notes(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(note for record in records for note in _notes(record)))


def unscored_notes(records: Sequence[Record]) -> list[str]:
    """A count and the lines, for each reason. A faulty row is reported once, however many scores left it out."""
    notes = []
    for record in records:
        for reason, phrase in _REASONS.items():
            if rows := [row for row in record["unscored"] if row["reason"] == reason]:
                whose = _whose(record) if reason == "prompt_too_long" else record["task"]
                lines = _named(rows, 1 if reason == "prompt_too_long" else _ROWS_EXPLAINED)
                notes.append(f"{whose}: {len(rows)} of {record['rows']} rows not scored, for {phrase}: {lines}.")
    return list(dict.fromkeys(notes))


def _title(record: Record) -> str:
    ways = ["vote"] * (record["method"] == "vote") + ["by text"] * (record["answer_with"] == "text")
    ways += ["as sentences"] * (record["answer_with"] == "sentence") + ["a sample"] * bool(record["limit"])
    return str(record["task"]) + (f" ({', '.join(ways)})" if ways else "")


def _whose(record: Record) -> str:
    return f"{_title(record)}, {record['shots']}-shot, {record['model']['name']}"


def _score_cells(record: Record) -> list[str]:
    if (score := record["score"]) is None:
        return [f"0 of {record['rows']}", "", "", "", "", "nothing could be scored"]
    return [
        f"{score['scored']} of {record['rows']}",
        f"{score['accuracy']:.1%}",
        "{:.1%} to {:.1%}".format(*score["interval"]),
        f"{score['chance']:.1%}",
        f"{score['commonest_accuracy']:.1%} ({score['commonest_answer']})",
        score["verdict"],
    ]


def _notes(record: Record) -> Iterator[str]:
    score, overlap = record["score"], record["overlap"]
    if overlap is None:
        yield f"{record['model']['name']}: its training data was not searched for the questions."
    else:
        yield _overlap_note(record, overlap)
    if unseen := record["score_of_unseen"]:
        yield f"{_whose(record)}: {unseen['accuracy']:.1%} on the {unseen['scored']} questions not found there."
    if count := len(record["unanswered"]):
        answered = record["score_of_answered"]
        rest = f"; without them the score is {answered['accuracy']:.1%}" if answered else ""
        yield f"{_whose(record)}: {count} questions got no letter for an answer and count as wrong{rest}."
    for pick, count in record["picks"].items():
        if score["scored"] >= 20 and count >= 0.9 * score["scored"]:
            yield f"{_whose(record)}: it picked {pick} for {count} of {score['scored']} questions."


def _overlap_note(record: Record, overlap: Record) -> str:
    found = overlap["found"]
    lines = f" ({_lines(found)})" if found else ""
    short = f"; {overlap['too_short']} more are too short to search for" if overlap["too_short"] else ""
    return (
        f"{record['task']}: {len(found)} of {overlap['searched']} questions occur in the training data{lines}{short}."
    )


def _named(rows: Sequence[Record], explained: int) -> str:
    first = ", ".join(f"line {row['line']} ({row['detail']})" for row in rows[:explained])
    return first + (f", and {_lines([row['line'] for row in rows[explained:]])}" if rows[explained:] else "")


def _lines(numbers: Sequence[int]) -> str:
    """Such as `lines 2, 5-9`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"line{'s' * (len(numbers) > 1)} {named}"
