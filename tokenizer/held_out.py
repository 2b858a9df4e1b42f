"""Which documents are held out: in each source, those with the lowest hash. The tokenizer and `pack` both ask here.

In a run the hash is of the id, and the documents that clean and dedup dropped take part in the ranking. Neither
changes with the cleaning, so two runs that clean differently hold out the same documents. Files that are packed alone
may hold copies, which must stay on one side, so there the hash is of the text.

In a run and for the tokenizer, a language whose every document in the source would be held out is trained on instead.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from mallam.config.data import HeldOutConfig
from mallam.documents import utf8_texts
from mallam.files import digest_of
from mallam.inputs import Input, StoredPiece, remembered, total_size
from mallam.languages import with_languages
from mallam.ledger import committed_sources
from mallam.stage import Job, Runner

from .windows import Window, windows


@dataclass(frozen=True)
class Rule:
    """Documents whose key is below `limit` are held out, unless their language is among the `spared`."""

    settings: HeldOutConfig
    column: str
    spares_languages: bool = False
    limit: int = 0
    spared: tuple[str, ...] = ()

    def keys(self, table: pa.Table) -> npt.NDArray[np.int64]:
        """Long documents come last, so that one book cannot use up the cap."""
        hashes = (xxh3_64_intdigest(value) >> 2 for value in utf8_texts(table, self.column))
        is_long = pc.binary_length(table["text"]).to_numpy() > self.settings.max_bytes // 16
        return np.asarray(np.fromiter(hashes, np.int64, len(table)) | is_long.astype(np.int64) << 62)

    def training(self, table: pa.Table) -> pa.Table:
        return table.filter((self.keys(table) >= self.limit) | self.is_spared(table)) if self.limit else table

    def is_spared(self, table: pa.Table) -> npt.NDArray[np.bool_]:
        if not self.spared:
            return np.zeros(len(table), bool)
        return np.asarray(pc.is_in(with_languages(table)["lang"], pa.array(self.spared)))


class Candidates(NamedTuple):
    """A source's documents, before some are held out."""

    source: Input
    windows: Callable[[], Iterable[Window]]
    rule: Rule
    dropped: tuple[StoredPiece, ...] = ()

    @property
    def key(self) -> Hashable:
        return self.source.name, self.source.digest, self.rule, self.dropped


class HeldOut(NamedTuple):
    rule: Rule
    documents: pa.Table | None
    language_bytes: Counter[str]
    """Of all the source's documents, if that was asked for."""


def candidates(source: Input, settings: HeldOutConfig, data_dir: Path | None) -> Candidates:
    """`data_dir` is that of the run, or None for a choice by text."""
    if data_dir is None:
        return Candidates(source, partial(windows, source), Rule(settings, "text"))
    stages = [committed_sources(data_dir / stage, [source.name]) or {} for stage in ("clean", "dedup")]
    parts = [part for stage in stages if source.name in stage for part in stage[source.name].dropped_parts.items()]
    dropped = tuple(StoredPiece(path, entry, 0) for path, entry in parts)
    return Candidates(source, partial(windows, source), Rule(settings, "id", spares_languages=True), dropped)


def choose(runner: Runner, sources: Sequence[Candidates], languages: bool = False) -> dict[str, HeldOut]:
    """Finds each source's held-out documents, in one pass over it. `pack` reuses what the tokenizer has just found."""
    known = remembered("held out", dict[Hashable, HeldOut])
    new = [each for each in sources if languages or each.key not in known]
    found = _choose(runner, new, languages)
    known |= {each.key: found[each.source.name] for each in new}
    return {each.source.name: known[each.key] for each in sources}


def _choose(runner: Runner, sources: Sequence[Candidates], languages: bool) -> dict[str, HeldOut]:
    surveys = {each.source.name: _Survey(each.rule) for each in sources}
    wanted = [each for each in sources if languages or each.rule.settings.fraction]
    for name, found in runner.map("surveying", _jobs(wanted, languages), total_size(each.source for each in wanted)):
        surveys[name].add(found)
    chosen = {name: survey.held_out() for name, survey in surveys.items()}
    # Ids that all repeat, or cleaning that left very little, can give none of a source or most of it.
    if unfit := [each for each in sources if each.rule.column == "id" and not surveys[each.source.name].is_fair()]:
        by_text = [each._replace(rule=replace(each.rule, column="text"), dropped=()) for each in unfit]
        chosen |= _choose(runner, by_text, languages)
    return chosen


def _jobs(sources: Iterable[Candidates], languages: bool) -> Iterator[Job]:
    for source, own_windows, rule, dropped in sources:
        key = digest_of([source.digest, rule.settings.model_dump(), rule.column, languages])
        yield Job(source.name, partial(_survey, rule, languages, True), own_windows(), key=key)
        yield Job(source.name, partial(_survey, rule, False, False), (Window(0, 0, (part,)) for part in dropped))


@dataclass
class _Survey:
    """What a pass over a source, or over one window of it, found."""

    rule: Rule
    ranked: int = 0
    kept: int = 0
    language_bytes: Counter[str] = field(default_factory=Counter)
    language_documents: Counter[str] = field(default_factory=Counter)
    lowest: pa.Table | None = None
    """By rising key: all the documents that fit under the cap, and the next one."""

    def add(self, other: "_Survey") -> None:
        self.ranked, self.kept = self.ranked + other.ranked, self.kept + other.kept
        self.language_bytes += other.language_bytes
        self.language_documents += other.language_documents
        both = pa.concat_tables(table for table in (self.lowest, other.lowest) if table is not None)
        self.lowest = _lowest(both, self.rule.settings)

    def held_out(self) -> HeldOut:
        limit, chosen = self._chosen()
        if chosen is None:
            return HeldOut(self.rule, None, self.language_bytes)
        spared = [name for name, count in _languages(chosen).items() if count == self.language_documents[name]]
        rule = replace(self.rule, limit=limit, spared=tuple(spared))
        documents = chosen.filter(~rule.is_spared(chosen)).drop_columns(["key", "kept"])
        return HeldOut(rule, with_languages(documents), self.language_bytes)

    def is_fair(self) -> bool:
        count = len(self._chosen()[1] or ())
        return 2 * count <= self.kept and bool(count or not _wanted(self.kept, self.rule.settings))

    def _chosen(self) -> tuple[int, pa.Table | None]:
        if self.lowest is None or not (count := _wanted(self.ranked, self.rule.settings)):
            return 0, None
        limit = self.lowest["key"][min(count, len(self.lowest) - 1)]  # equal keys stay on one side
        return limit.as_py(), self.lowest.filter(pc.and_(pc.less(self.lowest["key"], limit), self.lowest["kept"]))


def _wanted(documents: int, settings: HeldOutConfig) -> int:
    if not settings.fraction:
        return 0
    return min(max(round(documents * settings.fraction), settings.min_documents), documents // 4)


def _survey(rule: Rule, languages: bool, kept: bool, window: Window) -> _Survey:
    counts_languages = kept and (languages or rule.spares_languages)
    table = with_languages(window.read()) if counts_languages else window.read()
    ranked = table.append_column("key", [rule.keys(table)]).append_column("kept", [np.full(len(table), kept)])
    found = _Survey(rule, len(table), len(table) * kept, lowest=_lowest(ranked, rule.settings))
    if counts_languages:
        found.language_documents = _languages(table)
    if languages:
        sizes = pc.binary_length(table["text"]).to_pylist()
        for language, size in zip(table["lang"].to_pylist(), sizes, strict=True):
            found.language_bytes[language] += size
    return found


def _languages(table: pa.Table) -> Counter[str]:
    return Counter({row["values"]: row["counts"] for row in table["lang"].drop_null().value_counts().to_pylist()})


def _lowest(table: pa.Table, settings: HeldOutConfig) -> pa.Table:
    order = np.argsort(table["key"].to_numpy(), kind="stable")
    sizes = pc.binary_length(table["text"]).to_numpy()[order]
    return table.take(order[: np.searchsorted(np.cumsum(sizes), settings.max_bytes, side="right") + 1])
