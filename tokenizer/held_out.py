"""Which documents are held out: in each source, those whose text has the lowest hash.

The tokenizer and `pack` both ask here, so that they keep away from the same documents.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from mallam.config.data import HeldOutConfig
from mallam.console import Progress
from mallam.executor import Executor

from .languages import with_languages
from .windows import Corpus, Window, utf8_texts


@dataclass(frozen=True)
class HeldOut:
    limit: int = 0
    """Documents whose key is below this are held out."""
    documents: pa.Table | None = None


@dataclass
class Survey:
    """What a pass over a source, or over one window of it, found."""

    documents: int = 0
    language_bytes: Counter[str] = field(default_factory=Counter)
    lowest: pa.Table | None = None
    """By rising key: all the documents that fit under the cap, and the next one."""

    def add(self, other: "Survey", settings: HeldOutConfig) -> None:
        self.documents += other.documents
        self.language_bytes += other.language_bytes
        both = pa.concat_tables(table for table in (self.lowest, other.lowest) if table is not None)
        self.lowest = _lowest(both, settings)

    def held_out(self, settings: HeldOutConfig) -> HeldOut:
        if self.lowest is None or not (count := wanted(self.documents, settings)):
            return HeldOut()
        # Copies of a text share a key, so they are held out together or not at all.
        limit = self.lowest["key"][min(count, len(self.lowest) - 1)]
        chosen = self.lowest.filter(pc.less(self.lowest["key"], limit)).drop_columns("key")
        return HeldOut(limit.as_py(), with_languages(chosen))


def wanted(documents: int, settings: HeldOutConfig) -> int:
    if not settings.fraction:
        return 0
    return min(max(round(documents * settings.fraction), settings.min_documents), documents // 4)


def keys(table: pa.Table, settings: HeldOutConfig) -> npt.NDArray[np.int64]:
    """Long documents come last, so that one book cannot use up the cap."""
    long = settings.max_bytes // 16
    values = (xxh3_64_intdigest(text) >> 2 | (len(text) > long) << 62 for text in utf8_texts(table))
    return np.fromiter(values, np.int64, len(table))


def without_held_out(table: pa.Table, limit: int, settings: HeldOutConfig) -> pa.Table:
    return table.filter(keys(table, settings) >= limit) if limit else table


def survey(
    corpus: Corpus, names: Iterable[str], settings: HeldOutConfig, executor: Executor, languages: bool = False
) -> dict[str, Survey]:
    surveys = {name: Survey() for name in names}
    work = partial(_survey_window, settings, languages)
    with Progress("surveying", corpus.size(surveys)) as progress:
        for source, size, found in executor.map(work, corpus.windows(surveys)):
            surveys[source].add(found, settings)
            progress.advance(size)
    return surveys


def _survey_window(settings: HeldOutConfig, languages: bool, window: Window) -> tuple[str, int, Survey]:
    table = window.read()
    found = Survey(len(table), lowest=_lowest(table.append_column("key", [keys(table, settings)]), settings))
    if languages:
        sizes = pc.binary_length(table["text"]).to_pylist()
        for language, size in zip(with_languages(table)["lang"].to_pylist(), sizes, strict=True):
            found.language_bytes[language] += size
    return window.source, window.size, found


def _lowest(table: pa.Table, settings: HeldOutConfig) -> pa.Table:
    order = np.argsort(table["key"].to_numpy(), kind="stable")
    sizes = pc.binary_length(table["text"]).to_numpy()[order]
    return table.take(order[: np.searchsorted(np.cumsum(sizes), settings.max_bytes, side="right") + 1])
