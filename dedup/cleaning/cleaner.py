"""The rules in their order. This is all that a worker does to a table of documents."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from mallam.config.data import CleanConfig, Profile
from mallam.documents import DROPPED_SCHEMA, SCHEMA, with_column
from mallam.language_codes import CODE, UNKNOWN
from mallam.redaction import Redactor

from . import quality
from .boilerplate import merged, repeated_lines, sample_pages, without_boilerplate
from .contamination import Questions
from .draft import Draft
from .functions import NamedFunction
from .languages import Guess, Identifier
from .measuring import Measures, measure
from .notices import Notices
from .repairs import repair
from .tally import Tally
from .transforms import Function, apply_function

# The working memory is some ten times a slice's text, and a kilobyte for each of its rows.
_SLICE_BYTES, _ROW_BYTES = 4 << 20, 200
_SMALL_INPUT_BYTES = 200_000_000


class Cleaned(NamedTuple):
    kept: pa.Table
    dropped: pa.Table
    """As they came in, apart from redaction, with their language, reason and detail."""
    tally: Tally


Sample = pa.Table


@dataclass(frozen=True)
class Learnt:
    """What the rules learnt from a sample of the whole corpus."""

    repeated_lines: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.repeated_lines.tobytes())


@dataclass(frozen=True)
class Cleaner:
    """Small enough to send with every task. What is slow to build is built once in each process."""

    settings: CleanConfig
    questions: Questions | None = None
    functions: Sequence[NamedFunction | Function] = ()
    profile: Profile = "prose"
    languages: Sequence[str] = ()
    repeated_lines: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    learnt: Learnt | None = None

    @classmethod
    def of(cls, settings: CleanConfig, functions: Sequence[str | Function] = ()) -> Self:
        """Reads the benchmarks and loads the functions, so that a fault in them shows before any work."""
        given = [
            NamedFunction.read(each) if isinstance(each, str) else each for each in (*settings.functions, *functions)
        ]
        for function in given:
            _named(function)
        Redactor(settings)
        questions = Questions(settings.benchmarks, settings.benchmark_words) if settings.benchmarks else None
        return cls(settings, questions, given)

    @property
    def removes_boilerplate(self) -> bool:
        return self.profile != "code" and "boilerplate" not in self.settings.skip

    def suits_threads(self, input_bytes: int) -> bool:
        """Threads start at once but share the Python part of the work, and a user's code may not expect them."""
        return input_bytes < _SMALL_INPUT_BYTES and not self.functions

    def sample(self, documents: pa.Table) -> Sample:
        return merged(map(sample_pages, slices(documents) if self.removes_boilerplate else ()))

    def learn(self, samples: Iterable[Sample]) -> Learnt:
        return Learnt(repeated_lines(samples, self.settings.boilerplate))

    def clean(self, documents: pa.Table) -> Cleaned:
        results = [self._clean(piece) for piece in slices(documents)]
        return Cleaned(
            pa.concat_tables([SCHEMA.empty_table(), *(result.kept for result in results)]),
            pa.concat_tables([DROPPED_SCHEMA.empty_table(), *(result.dropped for result in results)]),
            Tally.total(result.tally for result in results),
        )

    def _clean(self, documents: pa.Table) -> Cleaned:
        identifier, notices = _tools(self.settings.model_dump_json(include={"language_words", "notices", "skip"}))
        draft = Draft(documents)
        self._carry_own_texts(documents, draft)
        self._remove_boilerplate(draft)
        measures = self._repair(draft, identifier)
        guesses = self._label(draft, identifier, measures)
        draft.drop(self._findings(draft, measures, guesses, notices))
        for function in self.functions:
            apply_function(draft, *_named(function))
        redactions = self._redact(draft)
        tally = draft.tally(measures.script)
        tally.redactions = dict(redactions)
        return Cleaned(draft.table.filter(draft.kept), self._dropped(documents, draft), tally)

    def _carry_own_texts(self, documents: pa.Table, draft: Draft) -> None:
        """A chat's text is made of its messages. Another that it came with moves to its other fields."""
        if draft.chats:
            rows = pc.indices_nonzero(pc.not_equal(documents["text"].combine_chunks(), draft.texts)).to_pylist()
            texts = (Redactor(self.settings)(documents["text"][row].as_py())[0] for row in rows)
            others = zip(rows, draft.values("meta", rows), texts, strict=True)
            draft.put("meta", {row: _with_field(meta, "text", text) for row, meta, text in others})

    def _remove_boilerplate(self, draft: Draft) -> None:
        repeated = (self.learnt or self).repeated_lines
        left = dict(without_boilerplate(draft.table, repeated)) if self.removes_boilerplate else {}
        draft.drop((row, "boilerplate", "every line repeats across its site") for row in left if not left[row])
        draft.rewrite({row: functools.partial(_replaced, text) for row, text in left.items() if text})

    def _repair(self, draft: Draft, identifier: Identifier) -> Measures:
        measures = measure(draft.texts, identifier.lexicon)
        mend = functools.partial(repair, skip=self.settings.skip)
        flagged = np.flatnonzero(measures.repairs).tolist()
        changed = draft.rewrite({row: functools.partial(mend, suspected=measures.repairs.item(row)) for row in flagged})
        if changed:
            measures.overwrite(changed, measure(draft.texts.take(changed), identifier.lexicon))
        return measures

    def _label(self, draft: Draft, identifier: Identifier, measures: Measures) -> list[Guess]:
        """An input's own label, where it differs, moves to its other fields."""
        is_code = self.profile == "code"
        guesses: list[Guess] = (
            [(CODE,)] * len(draft.table) if is_code else list(identifier.identify(draft.texts, measures))
        )
        labels, given = pa.array([guess[0] for guess in guesses], pa.string()), draft.table["lang"].chunk(0)
        rows = pc.indices_nonzero(pc.not_equal(given, labels)).to_pylist()
        others = zip(rows, draft.values("meta", rows), draft.values("lang", rows), strict=True)
        draft.put("meta", {row: _with_field(meta, "lang", label) for row, meta, label in others})
        draft.table = with_column(draft.table, "lang", labels)
        return guesses

    def _findings(
        self, draft: Draft, measures: Measures, guesses: list[Guess], notices: Notices
    ) -> Iterator[tuple[int, str, str]]:
        yield from ((row, "empty", "it has no visible text") for row in np.flatnonzero(measures.visible == 0).tolist())
        if self.profile != "code":
            yield from (finding for finding in notices.find(draft.texts) if finding[0] not in draft.chats)
        failures = quality.failures(draft.texts, measures, getattr(self.settings.profiles, self.profile))
        yield from (failure for failure in failures if failure[1] not in self.settings.skip)
        wanted = {*self.languages, UNKNOWN, CODE}
        for row, guess in enumerate(guesses if self.languages else ()):
            if wanted.isdisjoint(guess):
                yield row, "language", f"{guess[0]}, and languages is {', '.join(self.languages)}"
        if self.questions:
            yield from self.questions.find(draft.texts)

    def _redact(self, draft: Draft) -> Counter[str]:
        redactor, counts = Redactor(self.settings), Counter[str]()

        def redact(text: str) -> tuple[str, list[str]]:
            text, found = redactor(text, self.profile == "code")
            counts.update(found)
            return text, [f"redact_{name}" for name in found]

        if self.settings.redacted:
            suspects = pc.match_substring_regex(draft.texts, redactor.suspect).to_numpy(zero_copy_only=False)
            draft.rewrite(dict.fromkeys(np.flatnonzero(draft.kept & suspects).tolist(), redact))
        return counts

    def _dropped(self, documents: pa.Table, draft: Draft) -> pa.Table:
        if not draft.verdicts:
            return DROPPED_SCHEMA.empty_table()
        rows = sorted(draft.verdicts)
        originals = Draft(documents.take(rows))
        self._redact(originals)
        table = originals.table
        for name in ("lang", "meta"):
            table = with_column(table, name, draft.values(name, rows))
        reasons, details = zip(*(draft.verdicts[row] for row in rows), strict=True)
        return with_column(with_column(table, "reason", reasons), "detail", details)


def slices(documents: pa.Table) -> Iterator[pa.Table]:
    weights = pc.binary_length(documents["text"]).to_numpy().astype(np.int64) + _ROW_BYTES
    starts = np.flatnonzero(np.diff(np.cumsum(weights) // _SLICE_BYTES, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(documents)], strict=False):
        yield documents.slice(start, stop - start)


@functools.lru_cache(maxsize=4)
def _tools(settings_json: str) -> tuple[Identifier, Notices]:
    settings = json.loads(settings_json)
    return Identifier(settings["language_words"]), Notices(settings["notices"], settings["skip"])


def _named(function: NamedFunction | Function) -> tuple[str, Callable[..., object]]:
    if isinstance(function, NamedFunction):
        return function.name, function.load()
    return getattr(function, "__name__", type(function).__name__), function


def _replaced(new: str, _old: str) -> tuple[str, list[str]]:
    return new, ["boilerplate"]


def _with_field(meta: str | None, name: str, value: str) -> str:
    return json.dumps(json.loads(meta or "{}") | {name: value}, ensure_ascii=False)
