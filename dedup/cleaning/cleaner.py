"""The rules in their order. This is all that a worker does."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray

from mallam.config.data import CleanConfig, Profile
from mallam.documents import DROPPED_SCHEMA, SCHEMA, with_column
from mallam.languages import CODE, label_of
from mallam.redaction import Redactor, compiled

from . import filters
from .boilerplate import Pages, Removal, Repeated, learn_repeated, script_notices
from .contamination import Questions
from .draft import Draft, apply_function
from .functions import Function, NamedFunction
from .languages import Guess, KeepList, Taught, WordCounts, identify, learn_neighbours, word_counts
from .learning import Learnt, Sample
from .measuring import MARKUP, PERSONAL_DATA, Lexicon, Measures, hashed, measure, word_list
from .notices import Notices
from .quality import learn_scorer
from .repairs import repair
from .samples import read_sample
from .tally import REMOVED_LINES, Tally

# The working memory is some ten times a slice's text, and a kilobyte for each of its rows.
_SLICE_BYTES, _ROW_BYTES = 6 << 20, 200
_SMALL_INPUT_BYTES = 200_000_000


class Cleaned(NamedTuple):
    kept: pa.Table
    dropped: pa.Table
    """As they came in, apart from redaction, with their language, quality, reason and detail."""
    tally: Tally


@dataclass(frozen=True)
class Cleaner:
    """Small enough to send with every task. What is slow to build is built once in each process."""

    settings: CleanConfig
    questions: Questions | None = None
    functions: Sequence[NamedFunction | Function] = ()
    language_samples: dict[str, WordCounts] = field(default_factory=dict)
    profile: Profile = "prose"
    languages: Sequence[str] = ()
    learnt: Learnt = field(default_factory=Learnt)

    @classmethod
    def of(cls, settings: CleanConfig, functions: Sequence[str | Function] = ()) -> Self:
        """Reads the user's files and compiles the patterns, so that a fault in them shows before any work."""
        given = [
            NamedFunction.read(each) if isinstance(each, str) else each for each in (*settings.functions, *functions)
        ]
        for function in given:
            _named(function)
        if settings.patterns or settings.phone_countries:
            Redactor(settings)
        if settings.quality.sample:
            read_sample(settings.quality.sample)
        _strip_patterns(settings)
        questions = Questions(settings.benchmarks, settings.benchmark_words) if settings.benchmarks else None
        samples = {
            label_of(code): word_counts(measure(read_sample(path)).hashes)
            for code, path in settings.language_samples.items()
        }
        return cls(settings, questions, given, samples)

    def suits_threads(self, input_bytes: int) -> bool:
        """Threads start at once but share the Python part of the work, and a user's code may not expect them."""
        return input_bytes < _SMALL_INPUT_BYTES and not self.functions

    def sample(self, documents: pa.Table) -> Sample:
        """The first pass over one piece of a source."""
        return Sample.of(_slices(documents) if self.profile != "code" else ())

    def learn(self, samples: Iterable[Sample]) -> Learnt:
        """Learns from the samples of every piece of every source."""
        pages, documents = Sample.merged(samples)
        skips = "boilerplate" in self.settings.skip
        repeated = Repeated() if skips else learn_repeated(pages, self.settings.boilerplate)
        good = read_sample(self.settings.quality.sample) if self.settings.quality.sample else []
        texts = documents["text"].combine_chunks() if skips else Pages(documents).without(repeated).texts
        texts = pa.concat_arrays([texts, pa.array(good, pa.string())])
        measures = measure(texts)
        guesses = identify(texts, measures)
        neighbours = learn_neighbours(self.language_samples, guesses, measures) if self.language_samples else []
        self._taught(neighbours).relabel(guesses, measures)
        sources = np.array([*documents["source"].fill_null("").to_pylist(), *[""] * len(good)], str)
        is_good = np.arange(len(texts)) >= len(documents)
        return Learnt(repeated, neighbours, learn_scorer(measures, _labels(guesses), sources, is_good))

    def clean(self, documents: pa.Table) -> Cleaned:
        """The second pass over one piece of a source."""
        results = [self._clean(piece) for piece in _slices(documents)]
        return Cleaned(
            pa.concat_tables([SCHEMA.empty_table(), *(result.kept for result in results)]),
            pa.concat_tables([DROPPED_SCHEMA.empty_table(), *(result.dropped for result in results)]),
            Tally.total(result.tally for result in results),
        )

    def _clean(self, documents: pa.Table) -> Cleaned:
        draft, source = Draft(documents), documents["source"][0].as_py() or ""
        self._carry_own_texts(documents, draft)
        self._strip(draft)
        removed = self._remove_boilerplate(draft)
        measures = self._repair(draft)
        guesses = self._label(draft, measures)
        draft.drop(self._fixed_rules(draft, measures))
        draft.drop(self._other_languages(draft, measures, guesses, source))
        min_quality = self._score(draft, measures, guesses, source)
        draft.drop(self.questions.find(draft.texts) if self.questions else ())
        for function in self.functions:
            apply_function(draft, *_named(function))
        redactions = self._redact(draft, measure(draft.texts) if self.functions else measures)
        tally = replace(draft.tally(measures.script), redactions=redactions, removed=removed, min_quality=min_quality)
        return Cleaned(draft.table.filter(draft.kept), self._dropped(documents, draft), tally)

    def _taught(self, neighbours: Sequence[WordCounts]) -> Taught:
        return Taught(self.language_samples, neighbours, self.settings.language_words)

    def _applies(self, rule: str) -> bool:
        """Whether a rule that is meant for natural language is on."""
        return self.profile != "code" and rule not in self.settings.skip

    def _carry_own_texts(self, documents: pa.Table, draft: Draft) -> None:
        """A chat's text is made of its messages. Another that it came with moves to its other fields."""
        if draft.chats:
            rows = pc.indices_nonzero(pc.not_equal(documents["text"].combine_chunks(), draft.texts)).to_pylist()
            redactor = Redactor(self.settings)
            texts = (redactor(documents["text"][row].as_py())[0] for row in rows)
            others = zip(rows, draft.values("meta", rows), texts, strict=True)
            draft.put("meta", {row: _with_field(meta, "text", text) for row, meta, text in others})

    def _strip(self, draft: Draft) -> None:
        for pattern in _strip_patterns(self.settings):
            draft.rewrite(dict.fromkeys(range(len(draft.table)), functools.partial(_without, pattern, "strip")))

    def _remove_boilerplate(self, draft: Draft) -> dict[str, list[Any]]:
        """Returns the commonest lines that it removed."""
        if not self._applies("boilerplate"):
            return {}
        removal = Pages(draft.table).without(self.learnt.repeated)
        emptied = np.unique(removal.rows[pc.binary_length(removal.texts).to_numpy()[removal.rows] == 0])
        draft.drop((row, "boilerplate", "every line repeats across its site") for row in emptied.tolist())
        draft.replace_texts(removal.texts, "boilerplate")
        return _commonest_lines(removal, Redactor(self.settings))

    def _repair(self, draft: Draft) -> Measures:
        measures = measure(draft.texts)
        suspected = measures.suspected & ~PERSONAL_DATA
        suspected[slice(None) if self.profile == "code" else list(draft.chats)] &= ~MARKUP
        skip = (*self.settings.skip, *(() if self._applies("markup") else ("markup",)))
        rows = np.flatnonzero(suspected).tolist()
        changed = draft.rewrite(
            {row: functools.partial(repair, suspected=suspected.item(row), skip=skip) for row in rows}
        )
        if self._applies("boilerplate"):
            # A short page may be a notice as a whole, which is for the notice rules to find.
            rows = np.flatnonzero(_script_words().scores(measures)[0][:, 0] * (measures.words > 40)).tolist()
            remove = functools.partial(_without, script_notices(), "boilerplate") if rows else None
            changed += draft.rewrite({row: remove for row in rows if remove and row not in draft.chats})
        if changed:
            measures.overwrite(changed, measure(draft.texts.take(changed)))
        return measures

    def _label(self, draft: Draft, measures: Measures) -> list[Guess]:
        """Sets `lang`. An input's own label, where it differs, moves to its other fields."""
        guesses: list[Guess] = [(CODE,)] * len(draft.table)
        if self.profile != "code":
            guesses = identify(draft.texts, measures)
            self._taught(self.learnt.neighbours).relabel(guesses, measures)
        labels, given = pa.array([guess[0] for guess in guesses], pa.string()), draft.table["lang"].chunk(0)
        rows = pc.indices_nonzero(pc.not_equal(given, labels)).to_pylist()
        others = zip(rows, draft.values("meta", rows), draft.values("lang", rows), strict=True)
        draft.put("meta", {row: _with_field(meta, "lang", label) for row, meta, label in others})
        draft.table = with_column(draft.table, "lang", labels)
        return guesses

    def _fixed_rules(self, draft: Draft, measures: Measures) -> Iterator[filters.Finding]:
        yield from ((row, "empty", "it has no visible text") for row in np.flatnonzero(measures.visible == 0).tolist())
        if self.profile != "code":
            notices = _notices(self.settings.model_dump_json(include={"notices", "skip"}))
            yield from (finding for finding in notices.find(draft.texts, measures) if finding[0] not in draft.chats)
            yield from (finding for finding in filters.spam(measures) if self._applies(finding[1]))
        failures = filters.beyond_limits(draft.texts, measures, getattr(self.settings.profiles, self.profile))
        yield from (failure for failure in failures if failure[1] not in self.settings.skip)

    def _other_languages(
        self, draft: Draft, measures: Measures, guesses: list[Guess], source: str
    ) -> Iterator[filters.Finding]:
        if self.languages:
            taught = [*self.language_samples, *map(label_of, self.settings.language_words)]
            keep_list, texts = KeepList(self.languages, taught, self.learnt.scorer.main.get(source)), draft.texts
            for row, guess in enumerate(guesses):
                if not keep_list.keeps(guess, measures.script.item(row), texts, row):
                    yield row, "language", f"{guess[0]}, and languages is {', '.join(self.languages)}"

    def _score(self, draft: Draft, measures: Measures, guesses: list[Guess], source: str) -> float | None:
        """Sets `quality`, and drops prose that is under the limit, which it returns. Threads and chats stay."""
        if self.profile == "code":
            return None
        scorer, wanted = self.learnt.scorer, [label_of(code) for code in self.languages]
        scores = scorer.scores(measures, _labels(guesses), source, wanted)
        draft.table = with_column(draft.table, "quality", pa.array(scores))
        if self.profile != "prose" or not self._applies("low_quality"):
            return None
        limit = scorer.limit(source) if self.settings.quality.min is None else self.settings.quality.min
        rows = (row for row in np.flatnonzero(scores < limit).tolist() if row not in draft.chats)
        draft.drop((row, "low_quality", f"{scores[row]}, and the limit is {limit}") for row in rows)
        return limit

    def _redact(self, draft: Draft, measures: Measures) -> dict[str, int]:
        """Returns the number of replacements of each kind."""
        redactor, counts = Redactor(self.settings), Counter[str]()

        def redact(text: str) -> tuple[str, list[str]]:
            text, found = redactor(text, self.profile == "code")
            counts.update(found)
            return text, [f"redact_{name}" for name in found]

        if self.settings.redacted:
            suspects = (measures.suspected & PERSONAL_DATA != 0) | redactor.has_own_patterns
            draft.rewrite(dict.fromkeys(np.flatnonzero(draft.kept & suspects).tolist(), redact))
        return dict(counts)

    def _dropped(self, documents: pa.Table, draft: Draft) -> pa.Table:
        if not draft.verdicts:
            return DROPPED_SCHEMA.empty_table()
        rows = sorted(draft.verdicts)
        originals = Draft(documents.take(rows))
        self._redact(originals, measure(originals.texts))
        table = originals.table
        for name in ("lang", "meta", "quality"):
            table = with_column(table, name, draft.table[name].take(rows))
        reasons, details = zip(*(draft.verdicts[row] for row in rows), strict=True)
        return with_column(with_column(table, "reason", reasons), "detail", details)


def _slices(documents: pa.Table) -> Iterator[pa.Table]:
    weights = pc.binary_length(documents["text"]).to_numpy().astype(np.int64) + _ROW_BYTES
    starts = np.flatnonzero(np.diff(np.cumsum(weights) // _SLICE_BYTES, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(documents)], strict=False):
        yield documents.slice(start, stop - start)


def _commonest_lines(removal: Removal, redactor: Redactor) -> dict[str, list[Any]]:
    keys, first, counts = np.unique(removal.keys, return_index=True, return_counts=True)
    top = np.argsort(-counts, kind="stable")[:REMOVED_LINES].tolist()
    lines = (redactor(removal.lines[first.item(each)].as_py().strip())[0][:200] for each in top)
    return {f"{keys[each]:x}": [line, counts.item(each)] for each, line in zip(top, lines, strict=True)}


def _strip_patterns(settings: CleanConfig) -> list["regex.Pattern[str]"]:
    return [compiled(f"clean.strip's '{pattern}'", pattern, regex.MULTILINE) for pattern in settings.strip]


def _without(pattern: "regex.Pattern[str]", rule: str, text: str) -> tuple[str, list[str]]:
    """A line that is left empty goes too."""
    marked, count = pattern.subn("\uffff", text)
    if not count:
        return text, []
    return re.sub(r"(?m)^[ \t]*\uffff[ \t\r\uffff]*$\n?|\uffff", "", marked).rstrip(), [rule]


@functools.lru_cache(maxsize=4)
def _notices(settings_json: str) -> Notices:
    settings = json.loads(settings_json)
    return Notices(settings["notices"], settings["skip"])


@functools.cache
def _script_words() -> Lexicon:
    return Lexicon([hashed(word_list("boilerplate")["hints"])])


def _labels(guesses: Sequence[Guess]) -> NDArray[np.str_]:
    return np.array([guess[0] for guess in guesses], str)


def _named(function: NamedFunction | Function) -> tuple[str, Function]:
    if isinstance(function, NamedFunction):
        return function.name, function.load()
    return getattr(function, "__name__", type(function).__name__), function


def _with_field(meta: str | None, name: str, value: str) -> str:
    return json.dumps(json.loads(meta or "{}") | {name: value}, ensure_ascii=False)
