"""The search for duplicates, step by step. Text and pairs pass through the disk; memory holds five bits a document.

1. Sign each piece of input (`signatures.sign`): a digest and MinHash band keys for each document.
2. Group the digests: all but the first of a text are exact copies.
3. Group the band keys of the rest: documents that share one are candidates.
4. Read the candidates' text again, and shelve their sets of n-grams.
5. Measure each candidate pair exactly, in parallel, and decide in one ordered pass.
6. Shelve the ids of the keepers, so that each removal can name its own.

How the work is cut into tasks never changes the result, and no document's verdict depends on a later one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mallam.config.data import DedupConfig
from mallam.console import Progress, warn
from mallam.executor import Executor

from . import spill, tasks
from .bands import choose_bands
from .buckets import SAMPLED_AT_EACH_END
from .disk import Shelf
from .marks import Marks
from .signatures import Corpus, Piece
from .spill import Run
from .verdicts import Judge, Verdicts

Result = TypeVar("Result")

# The records that one task holds. The most is about 100 MB with the task's tables and copies.
FEWEST_RECORDS, MOST_RECORDS = 1 << 14, 1 << 20


@dataclass(frozen=True)
class Findings:
    corpus: Corpus
    verdicts: Verdicts
    overflowed: list[int]
    """For each source, the documents that came to a full bucket."""
    pairs_compared: int
    bytes_read_again: int


def find_duplicates(
    pieces: Sequence[Piece], corpus: Corpus, sources: int, config: DedupConfig, executor: Executor, scratch: Path
) -> Findings:
    """Steps 2 to 6. The findings' files lie in `scratch`."""
    search = _Search(corpus, config, executor, scratch)
    copies = search.pair_copies()
    candidates = search.pair_candidates() if config.near else []
    sets = search.shelve_ngrams(pieces if candidates else ())
    keepers = search.decide(copies, candidates, sets)
    starts = [corpus.source_start(source) for source in range(sources + 1)]
    verdicts = Verdicts(search.verdicts, search.shelve_ids(keepers), np.array(starts))
    overflowed = [search.count_overflowed(range(*starts[source : source + 2])) for source in range(sources)]
    if sum(overflowed):
        warn(_overflow_warning(sum(overflowed), config))
    return Findings(corpus, verdicts, overflowed, search.pairs_compared, search.bytes_read_again)


def _overflow_warning(count: int, config: DedupConfig) -> str:
    return (
        f"{count:,} documents each resemble more than {config.bucket_size} others, as pages made from one "
        f"template do. Each was compared with {2 * SAMPLED_AT_EACH_END} of a group, so some near copies among "
        "them may remain. A higher dedup.bucket_size (--bucket-size) compares more."
    )


def _spread(function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    return function(*arguments)


class _Search:
    def __init__(self, corpus: Corpus, config: DedupConfig, executor: Executor, scratch: Path) -> None:
        self._corpus, self._config, self._executor, self._scratch = corpus, config, executor, scratch
        self._by_source = config.scope == "source"
        self._copies, self._candidates, self._overflowed = (Marks(corpus.documents) for _ in range(3))
        # A slot of pairs is the pairs whose later document is one of 2 ** _slot_bits in a row.
        self._slot_bits = max(corpus.documents.bit_length() - spill.SLOT_BITS, 0)
        self._pair_shift = 32 + self._slot_bits
        self.verdicts = scratch / "verdicts"
        self.pairs_compared = self.bytes_read_again = 0

    def pair_copies(self) -> list[Run]:
        ranges = self._document_ranges(records_each=1)
        work = (
            (self._scratch / f"digests-{documents.start}", self._corpus.spans(documents), self._by_source)
            for documents in ranges
        )
        digests = list(self._map("grouping digests", tasks.spill_digests, work, len(ranges)))
        return self._pair("finding exact copies", tasks.pair_copies, digests, self._copies)

    def pair_candidates(self) -> list[Run]:
        ranges = self._document_ranges(records_each=choose_bands(self._config.threshold).number)
        spill_keys = partial(tasks.spill_band_keys, by_source=self._by_source)
        work = (
            (self._scratch / f"keys-{each.start}", self._corpus.spans(each), self._copies.within(each))
            for each in ranges
        )
        keys = list(self._map("grouping bands", spill_keys, work, len(ranges)))
        pair = partial(tasks.pair_candidates, bucket_size=self._config.bucket_size)
        return self._pair("finding candidates", pair, keys, self._candidates)

    def shelve_ngrams(self, pieces: Sequence[Piece]) -> Shelf:
        spans = map(self._corpus.whole, range(len(pieces)))
        work = (
            (piece, span, self._candidates.within(span.documents), self._config.ngram)
            for piece, span in zip(pieces, spans, strict=True)
        )

        def batches() -> Iterator[tuple[Any, Any]]:
            for lengths, sets, size in self._map("reading candidates", tasks.gather_ngrams, work, len(pieces)):
                self.bytes_read_again += size
                yield lengths, sets

        return Shelf.fill(self._scratch / "ngrams", batches())

    def decide(self, copies: list[Run], candidates: list[Run], sets: Shelf) -> Marks:
        """Writes the verdicts, and returns the keepers that they name."""
        total, slot_documents = self._corpus.documents, 1 << self._slot_bits
        sizes = spill.slot_sizes(copies + candidates)[: -(-total // slot_documents)] + slot_documents
        ranges = list(spill.cut_ranges(sizes, self._task_records(int(sizes.sum()))))
        check = partial(tasks.check_pairs, sets=sets, threshold=self._config.threshold)
        work = ((spill.extents(copies, slots), spill.extents(candidates, slots)) for slots in ranges)
        judge = Judge(self.verdicts, total)
        for slots, matches in zip(ranges, self._map("comparing", check, work, len(ranges)), strict=True):
            judge.decide(range(slots.start * slot_documents, min(slots.stop * slot_documents, total)), matches)
            self.pairs_compared += matches.compared
            self.bytes_read_again += matches.bytes_read
        spill.discard(copies + candidates)
        sets.discard()
        return judge.keepers

    def shelve_ids(self, keepers: Marks) -> Shelf:
        ranges = self._document_ranges(records_each=8)
        work = ((self._corpus.spans(documents), keepers.within(documents)) for documents in ranges)
        return Shelf.fill(self._scratch / "ids", self._map("naming keepers", tasks.gather_ids, work, len(ranges)))

    def count_overflowed(self, documents: range) -> int:
        steps = (documents[start : start + MOST_RECORDS] for start in range(0, len(documents), MOST_RECORDS))
        return sum(int(np.count_nonzero(self._overflowed.within(step))) for step in steps)

    def _pair(self, label: str, pair: Callable[..., tasks.Found], keys: list[Run], marks: Marks) -> list[Run]:
        """Turns runs of keys into runs of pairs."""
        sizes = spill.slot_sizes(keys)
        ranges = list(spill.cut_ranges(sizes, self._task_records(int(sizes.sum()))))
        work = (
            (Path(f"{keys[0].path}-pairs-{slots.start}"), spill.extents(keys, slots), self._pair_shift)
            for slots in ranges
        )
        pairs = []
        for found in self._map(label, pair, work, len(ranges)):
            pairs += found.runs
            marks.add(found.documents)
            self._overflowed.add(found.overflowed)
        spill.discard(keys)
        return pairs

    def _task_records(self, total: int) -> int:
        """Small enough to give each worker several tasks."""
        return min(max(total // (8 * self._executor.workers), FEWEST_RECORDS), MOST_RECORDS)

    def _document_ranges(self, records_each: int) -> list[range]:
        everything = range(self._corpus.documents)
        step = max(self._task_records(len(everything) * records_each) // records_each, 1)
        return [everything[start : start + step] for start in everything[::step]]

    def _map(
        self, label: str, function: Callable[..., Result], work: Iterable[tuple[Any, ...]], count: int
    ) -> Iterator[Result]:
        with Progress(label, count, "tasks") as progress:
            for result in self._executor.map(partial(_spread, function), work):
                progress.advance()
                yield result
