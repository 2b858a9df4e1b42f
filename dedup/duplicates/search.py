"""The search for duplicates, step by step. Text and pairs pass through the disk; memory holds five bits a document.

1. Sign each piece of input (`signatures.sign`): a digest and MinHash band keys for each document.
2. Group the digests: all but the first of a text are exact copies.
3. Group the band keys of the rest: documents that share one are candidates.
4. Read the candidates' text again, and store their sets of n-grams.
5. Measure each candidate pair exactly, in parallel, and decide in one ordered pass.
6. Store the ids of the keepers, so that each removal can name its own.

How the work is cut into tasks never changes the result, and no document's verdict depends on a later one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mallam.config.data import DedupConfig
from mallam.console import Progress, warn
from mallam.documents import utf8_buffers
from mallam.executor import Executor
from mallam.words import Hashes

from .disk import SLOT_BITS, Extent, Run, StringTable, cut_ranges, discard, extents, read_extents, slot_sizes, write_run
from .inputs import KeyedPiece
from .pairs import (
    SAMPLED_AT_EACH_END,
    candidate_pairs,
    distinct,
    fill_buckets,
    pairs_with_first,
    similarities,
    sorted_set,
    split_pairs,
)
from .signatures import NO_KEY, Corpus, Span, choose_bands, shingles
from .verdicts import Bitmap, Matches, Verdicts, VerdictWriter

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
    pieces: Sequence[KeyedPiece], corpus: Corpus, sources: int, config: DedupConfig, executor: Executor, scratch: Path
) -> Findings:
    """Steps 2 to 6. The findings' files lie in `scratch`."""
    search = _Search(corpus, config, executor, scratch)
    copies = search.pair_copies()
    candidates = search.pair_candidates() if config.near else []
    sets = search.store_ngrams(pieces if candidates else ())
    keepers = search.decide(copies, candidates, sets)
    starts = [corpus.source_start(source) for source in range(sources + 1)]
    verdicts = Verdicts(search.verdicts, search.store_ids(keepers), np.array(starts))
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
        self._copies, self._candidates, self._overflowed = (Bitmap(corpus.documents) for _ in range(3))
        # A slot of pairs is the pairs whose later document is one of 2 ** _slot_bits in a row.
        self._slot_bits = max(corpus.documents.bit_length() - SLOT_BITS, 0)
        self._pair_shift = 32 + self._slot_bits
        self.verdicts = scratch / "verdicts"
        self.pairs_compared = self.bytes_read_again = 0

    def pair_copies(self) -> list[Run]:
        ranges = self._document_ranges(records_each=1)
        work = (
            (self._scratch / f"digests-{documents.start}", self._corpus.spans(documents), self._by_source)
            for documents in ranges
        )
        digests = list(self._map("grouping digests", spill_digests, work, len(ranges)))
        return self._pair("finding exact copies", pair_copies, digests, self._copies)

    def pair_candidates(self) -> list[Run]:
        ranges = self._document_ranges(records_each=choose_bands(self._config.threshold).number)
        spill_keys = partial(spill_band_keys, by_source=self._by_source)
        work = (
            (self._scratch / f"keys-{each.start}", self._corpus.spans(each), self._copies.within(each))
            for each in ranges
        )
        keys = list(self._map("grouping bands", spill_keys, work, len(ranges)))
        pair = partial(pair_candidates, bucket_size=self._config.bucket_size)
        return self._pair("finding candidates", pair, keys, self._candidates)

    def store_ngrams(self, pieces: Sequence[KeyedPiece]) -> StringTable:
        spans = map(self._corpus.whole, range(len(pieces)))
        work = (
            (piece, span, self._candidates.within(span.documents), self._config.ngram)
            for piece, span in zip(pieces, spans, strict=True)
        )

        def batches() -> Iterator[tuple[Any, Any]]:
            for lengths, sets, size in self._map("reading candidates", gather_ngrams, work, len(pieces)):
                self.bytes_read_again += size
                yield lengths, sets

        return StringTable.fill(self._scratch / "ngrams", batches())

    def decide(self, copies: list[Run], candidates: list[Run], sets: StringTable) -> Bitmap:
        """Writes the verdicts, and returns the keepers that they name."""
        total, slot_documents = self._corpus.documents, 1 << self._slot_bits
        sizes = slot_sizes(copies + candidates)[: -(-total // slot_documents)] + slot_documents
        ranges = list(cut_ranges(sizes, self._task_records(int(sizes.sum()))))
        check = partial(check_pairs, sets=sets, threshold=self._config.threshold)
        work = ((extents(copies, slots), extents(candidates, slots)) for slots in ranges)
        verdicts = VerdictWriter(self.verdicts, total)
        for slots, matches in zip(ranges, self._map("comparing", check, work, len(ranges)), strict=True):
            verdicts.decide(range(slots.start * slot_documents, min(slots.stop * slot_documents, total)), matches)
            self.pairs_compared += matches.compared
            self.bytes_read_again += matches.bytes_read
        discard(copies + candidates)
        sets.discard()
        return verdicts.keepers

    def store_ids(self, keepers: Bitmap) -> StringTable:
        ranges = self._document_ranges(records_each=8)
        work = ((self._corpus.spans(documents), keepers.within(documents)) for documents in ranges)
        return StringTable.fill(self._scratch / "ids", self._map("naming keepers", gather_ids, work, len(ranges)))

    def count_overflowed(self, documents: range) -> int:
        steps = (documents[start : start + MOST_RECORDS] for start in range(0, len(documents), MOST_RECORDS))
        return sum(int(np.count_nonzero(self._overflowed.within(step))) for step in steps)

    def _pair(self, label: str, pair: Callable[..., "Found"], keys: list[Run], marks: Bitmap) -> list[Run]:
        """Turns runs of keys into runs of pairs."""
        sizes = slot_sizes(keys)
        ranges = list(cut_ranges(sizes, self._task_records(int(sizes.sum()))))
        work = (
            (Path(f"{keys[0].path}-pairs-{slots.start}"), extents(keys, slots), self._pair_shift) for slots in ranges
        )
        pairs = []
        for found in self._map(label, pair, work, len(ranges)):
            pairs += found.runs
            marks.add(found.documents)
            self._overflowed.add(found.overflowed)
        discard(keys)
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


# The workers' tasks. Each may run twice, and leaves the same files.

_KEY_SHIFT = 64 - SLOT_BITS
_PAIRS_PER_RUN = 1 << 21
_PAIRS_AT_ONCE = 1 << 15
_NGRAM_BYTES_AT_ONCE = 1 << 24


class Found(NamedTuple):
    """Pairs on disk, the documents to mark for the next step, and those that came to a full bucket."""

    runs: list[Run]
    documents: NDArray[np.int64]
    overflowed: NDArray[np.int64]


def _salt(span: Span, by_source: bool) -> np.uint64:
    """Keys that differ by source keep the sources apart."""
    return np.uint64(span.file.source * by_source * 0x9E3779B97F4A7C15 % 2**64)


def spill_digests(path: Path, spans: list[Span], by_source: bool) -> Run:
    records = [np.column_stack([span.digests() ^ _salt(span, by_source), span.numbers()]) for span in spans]
    return write_run(path, np.concatenate(records), _KEY_SHIFT)


def pair_copies(path: Path, digests: list[Extent], pair_shift: int) -> Found:
    """Pairs each exact copy with the first document of that text."""
    pairs = pairs_with_first(fill_buckets(read_extents(digests, 3)))
    return Found([write_run(path, pairs[:, None], pair_shift)], split_pairs(pairs)[0], np.empty(0, np.int64))


def spill_band_keys(path: Path, spans: list[Span], is_copy: NDArray[np.bool_], by_source: bool) -> Run:
    """An exact copy shares its first's fate, and a text with no words is like no other: neither takes part."""
    records, filled = np.empty((len(is_copy), spans[0].file.bands, 2), np.uint64), 0
    for span in spans:
        keys = span.band_keys()
        rows = np.flatnonzero(~is_copy[span.first - spans[0].first :][: len(keys)] & (keys[:, 0] != NO_KEY))
        own = records[filled : filled + len(rows)]
        own[:, :, 0] = keys.take(rows, axis=0) ^ _salt(span, by_source)
        own[:, :, 1] = span.numbers()[rows, None]
        filled += len(rows)
    return write_run(path, records[:filled].reshape(-1, 2), _KEY_SHIFT)


def pair_candidates(path: Path, keys: list[Extent], pair_shift: int, bucket_size: int) -> Found:
    buckets = fill_buckets(read_extents(keys, 2))
    runs = [
        write_run(path.with_name(f"{path.name}-{number}"), sorted_set(pairs)[:, None], pair_shift)
        for number, pairs in enumerate(candidate_pairs(buckets, bucket_size, _PAIRS_PER_RUN))
    ]
    members = buckets.members.view(np.int64)
    return Found(runs, sorted_set(members), sorted_set(members[buckets.ranks >= bucket_size]))


def gather_ngrams(
    piece: KeyedPiece, span: Span, wanted: NDArray[np.bool_], ngram: int
) -> tuple[NDArray[np.int64], NDArray[np.uint64], int]:
    """A batch for the table of n-gram sets, and the bytes that were read again for it."""
    lengths, rows = np.zeros(len(wanted), np.int64), np.flatnonzero(wanted)
    if not len(rows):
        return lengths, np.empty(0, np.uint64), 0
    texts, bytes_read = piece.texts(wanted, span.places())
    sets = distinct(shingles(texts, ngram))
    lengths[rows] = np.diff(sets.offsets) * 8
    return lengths, sets.values, bytes_read


def check_pairs(copies: list[Extent], candidates: list[Extent], sets: StringTable, threshold: float) -> Matches:
    """The exact copies of a range of documents, and those of its candidates that meet the threshold."""
    pairs = sorted_set(read_extents(candidates, 1).ravel())
    scores, bytes_read = [np.empty(0)], 0
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        for batch, size in _scores(pairs[start : start + _PAIRS_AT_ONCE], sets, threshold):
            scores.append(batch)
            bytes_read += size
    score = np.concatenate(scores)
    return Matches(read_extents(copies, 1).ravel(), pairs[score > 0], score[score > 0], len(pairs), bytes_read)


def _scores(
    pairs: NDArray[np.uint64], sets: StringTable, threshold: float
) -> Iterator[tuple[NDArray[np.float64], int]]:
    later, earlier = split_pairs(pairs)
    documents = sorted_set(np.concatenate([later, earlier]))
    starts, stops = sets.locate(documents)
    batches = min(len(pairs), int((stops - starts).sum()) // _NGRAM_BYTES_AT_ONCE + 1)
    if batches > 1:
        for batch in np.array_split(pairs, batches):
            yield from _scores(batch, sets, threshold)
        return
    content, offsets = sets.read(starts, stops)
    left, right = np.searchsorted(documents, later), np.searchsorted(documents, earlier)
    yield similarities(Hashes(content.view(np.uint64), offsets // 8), left, right, threshold), len(content)


def gather_ids(spans: list[Span], wanted: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """A batch for the table of ids."""
    content, offsets = utf8_buffers(pa.concat_arrays([span.ids() for span in spans]))
    lengths = np.diff(offsets)
    return lengths * wanted, content[: offsets[-1]][np.repeat(wanted, lengths)]
