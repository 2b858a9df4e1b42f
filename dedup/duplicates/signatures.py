"""Signature files: all that the search must know of a piece of input, so that its text is read once.

A file is a header, then the digests, the band keys, the places, the ids' offsets and the ids' bytes. It is named
after the piece's content and the settings, so a later run finds it. It is checked before it is reused, and made
again if it fails: that is cheaper than flushing every file to the disk.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from mallam.config.data import DedupConfig
from mallam.console import Progress
from mallam.documents import utf8_buffers
from mallam.errors import UserError
from mallam.executor import Executor
from mallam.files import digest_of
from mallam.words import Hashes, ngram_hashes

from .bands import Bands, choose_bands
from .buckets import MAX_DOCUMENTS
from .disk import read_into, strings, write_whole
from .hashing import band_keys, digests

VERSION = 1
_HEADER_BYTES = 24  # a checksum of the rest, the number of documents, the bytes of their text
_SLICE_BYTES = 1 << 20  # so that a slice's n-grams are still in the processor's cache when they are used


Places: TypeAlias = NDArray[np.int64] | None
"""Where a piece can be read document by document: the byte at which each starts, and the end of the last."""


class Piece(Protocol):
    """Some megabytes of one source's documents, which any worker can read any number of times."""

    @property
    def source(self) -> int:
        """Its source's place among the sources."""

    @property
    def key(self) -> str:
        """Differs whenever the documents do."""

    @property
    def size(self) -> int:
        """Its share of the progress bar, in bytes."""

    def documents(self) -> tuple[pa.Table, Places]:
        """At least the columns `id` and `text`."""

    def texts(self, wanted: NDArray[np.bool_], places: Places) -> tuple["pa.Array | pa.ChunkedArray", int]:
        """The text of the marked documents, and the bytes that were read to get it."""


AnyPiece = TypeVar("AnyPiece", bound=Piece)


class SignatureFile(NamedTuple):
    path: Path
    documents: int
    text_bytes: int
    bands: int
    source: int
    reused: bool


def sign(
    pieces: Iterable[AnyPiece], size: int | None, config: DedupConfig, executor: Executor, cache: Path
) -> tuple[list[AnyPiece], "Corpus"]:
    """Signs the pieces as they come, so that workers start while a huge file is still being cut."""
    cache.mkdir(parents=True, exist_ok=True)
    signer = _Signer(cache, config.ngram, choose_bands(config.threshold) if config.near else Bands(0, 0))
    to_sign, to_keep = itertools.tee(pieces)
    signed, files = [], []
    with Progress("signing", size) as progress:
        for file, piece in zip(executor.map(signer, to_sign), to_keep, strict=True):
            (progress.skip if file.reused else progress.advance)(piece.size)
            signed.append(piece)
            files.append(file)
    return signed, Corpus(files)


@dataclass(frozen=True)
class _Signer:
    folder: Path
    ngram: int
    bands: Bands

    def __call__(self, piece: Piece) -> SignatureFile:
        path = self.folder / f"{digest_of([VERSION, piece.key, self.ngram, self.bands])}.signatures"
        stored = _sound_counts(path)
        documents, text_bytes = stored or self._write(*piece.documents(), path)
        return SignatureFile(path, documents, text_bytes, self.bands.number, piece.source, bool(stored))

    def _write(self, table: pa.Table, places: Places, path: Path) -> tuple[int, int]:
        own_digests, keys, text_bytes = [], [], 0
        for texts, size in _slices(table["text"]):
            own_digests.append(digests(texts))
            if self.bands.number:
                keys.append(band_keys(shingles(texts, self.ngram), self.bands))
            text_bytes += size
        ids, offsets = utf8_buffers(table["id"])
        counts = np.array([len(table), text_bytes], np.uint64)
        body: list[NDArray[Any]] = [counts, *own_digests, *keys]
        body += [
            np.zeros_like(offsets) if places is None else places,
            offsets - offsets[0],
            ids[offsets[0] : offsets[-1]],
        ]
        checksum = xxhash.xxh3_64()
        for array in body:
            checksum.update(array.data)
        write_whole(path, [np.frombuffer(checksum.digest(), np.uint8), *body])
        return len(table), text_bytes


def shingles(texts: "pa.Array | pa.ChunkedArray", ngram: int) -> Hashes:
    """The n-grams that similarity is measured on. A text of fewer words is one n-gram."""
    return ngram_hashes(texts, ngram, keep_short=True)


def _slices(column: pa.ChunkedArray) -> Iterator[tuple[pa.Array, int]]:
    for chunk in column.chunks:
        offsets = utf8_buffers(chunk)[1]
        cuts = np.searchsorted(offsets, np.arange(offsets[0], offsets[-1], _SLICE_BYTES))
        for start, stop in itertools.pairwise(sorted({0, *cuts.tolist(), len(chunk)})):
            yield chunk.slice(start, stop - start), int(offsets[stop] - offsets[start])


def _sound_counts(path: Path) -> tuple[int, int] | None:
    try:
        content = memoryview(path.read_bytes())
    except FileNotFoundError:
        return None
    if content[:8] != xxhash.xxh3_64_digest(content[8:]):
        return None
    documents, text_bytes = np.frombuffer(content[8:_HEADER_BYTES], np.uint64).tolist()
    return documents, text_bytes


class Span(NamedTuple):
    """Consecutive rows of a signature file, the first of which is document number `first` of the corpus."""

    file: SignatureFile
    rows: range
    first: int

    @property
    def documents(self) -> range:
        return range(self.first, self.first + len(self.rows))

    def numbers(self) -> NDArray[np.uint64]:
        return np.arange(self.first, self.first + len(self.rows), dtype=np.uint64)

    def digests(self) -> NDArray[np.uint64]:
        return self._columns(0, 2)

    def band_keys(self) -> NDArray[np.uint64]:
        return self._columns(2, self.file.bands)

    def places(self) -> Places:
        places = self._bounds(0)
        return places if places[-1] else None

    def ids(self) -> pa.Array:
        offsets = self._bounds(1)
        content = np.empty(offsets[-1] - offsets[0], np.uint8)
        start = _HEADER_BYTES + 8 * ((4 + self.file.bands) * self.file.documents + 2)
        read_into(self.file.path, start + int(offsets[0]), content)
        return strings(content, offsets - offsets[0])

    def _columns(self, columns_before: int, width: int) -> NDArray[np.uint64]:
        out = np.empty((len(self.rows), width), np.uint64)
        values_before = columns_before * self.file.documents + width * self.rows.start
        read_into(self.file.path, _HEADER_BYTES + 8 * values_before, out)
        return out

    def _bounds(self, sections_before: int) -> NDArray[np.int64]:
        """From a section that holds one value more than there are documents."""
        out = np.empty(len(self.rows) + 1, np.int64)
        values_before = (2 + self.file.bands) * self.file.documents + sections_before * (self.file.documents + 1)
        read_into(self.file.path, _HEADER_BYTES + 8 * (values_before + self.rows.start), out)
        return out


class Corpus:
    """The signature files in order, which numbers the documents: the lower number wins."""

    def __init__(self, files: Sequence[SignatureFile]) -> None:
        self.files = files
        self._starts = list(itertools.accumulate((file.documents for file in files), initial=0))
        self.documents = self._starts[-1]
        if self.documents > MAX_DOCUMENTS:
            raise UserError(f"One run compares up to {MAX_DOCUMENTS:,} documents. Split the corpus by language.")

    def whole(self, index: int) -> Span:
        return Span(self.files[index], range(self.files[index].documents), self._starts[index])

    def source_start(self, source: int) -> int:
        return self._starts[bisect.bisect_left(self.files, source, key=lambda file: file.source)]

    def spans(self, documents: range) -> list[Span]:
        spans = []
        for index in range(bisect.bisect_right(self._starts, documents.start) - 1, len(self.files)):
            base = self._starts[index]
            if base >= documents.stop:
                break
            first, stop = max(base, documents.start), min(self._starts[index + 1], documents.stop)
            if stop > first:
                spans.append(Span(self.files[index], range(first - base, stop - base), first))
        return spans
