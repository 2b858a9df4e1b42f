"""Signatures: for each document, a digest of its bytes and a key for each MinHash band of its n-grams.

A piece's signature file holds all that the search must know of it: a header, then the digests, the band keys, the
places, the ids' offsets and the ids' bytes. It is named after the piece's content and the settings, so a later run
finds it. It is checked before it is reused, and made again if it fails: that is cheaper than flushing every file.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import xxhash
from numba import njit
from numpy.typing import NDArray

from mallam.config.data import DedupConfig
from mallam.console import Progress
from mallam.documents import Texts, utf8_buffers
from mallam.errors import UserError
from mallam.executor import Executor
from mallam.files import digest_of
from mallam.kernels import UNCOUNTED
from mallam.words import Hashes, ngram_hashes

from .disk import read_into, strings, write_whole
from .pairs import MAX_DOCUMENTS

if TYPE_CHECKING:
    from .inputs import KeyedPiece

# Every candidate is checked exactly, so loose bands cost only time, while a missed pair is never seen again.
MISS_CHANCE = 0.001
MAX_HASHES = 128


class Bands(NamedTuple):
    """Two documents are compared if all `rows` hashes agree in at least one of `number` bands."""

    number: int
    rows: int


def choose_bands(threshold: float) -> Bands:
    """The longest bands, which offer the fewest false candidates, that miss at most one pair in 1,000."""
    options = [Bands(_bands_needed(threshold**rows), rows) for rows in range(1, MAX_HASHES + 1)]
    return [bands for bands in options if bands.number * bands.rows <= MAX_HASHES][-1]


def _bands_needed(match_chance: float) -> int:
    return 1 if match_chance == 1 else math.ceil(math.log(MISS_CHANCE) / math.log1p(-match_chance))


# Digests and band keys. Stored signatures hold these values: raise VERSION when they change.

NO_KEY = 0  # The key in every band of a document that has no words.

_ODD_A, _ODD_B = np.uint64(0x9FB21C651E98DF25), np.uint64(0xD1342543DE82EF95)
_STRIDE = 4096


def digests(texts: Texts) -> NDArray[np.uint64]:
    """128 bits for each text, as a row of two. Among a billion texts, chance would match none."""
    data, offsets = utf8_buffers(texts)
    out = np.empty((len(offsets) - 1, 2), np.uint64)
    stride = np.empty(_STRIDE // 8, np.uint64)
    _digest_all(data, offsets, stride, stride.view(np.uint8), out)
    return out


def band_keys(grams: Hashes, bands: Bands) -> NDArray[np.uint64]:
    """A row for each document and a column for each band."""
    out = np.empty((len(grams.offsets) - 1, bands.number), np.uint64)
    _band_all(grams.values, grams.offsets, _multipliers(), bands.rows, np.empty(MAX_HASHES, np.uint32), out)
    return out


@functools.cache
def _multipliers() -> NDArray[np.uint32]:
    """Multiplying by an odd number permutes the 32-bit values. These do not depend on numpy's generators."""
    return np.array([xxhash.xxh32_intdigest(b"", seed) | 1 for seed in range(MAX_HASHES)], np.uint32)


@njit(inline="always")
def _absorb(state: np.uint64, value: np.uint64) -> np.uint64:
    value *= _ODD_A
    state = (state + (value ^ (value >> np.uint64(29)))) * _ODD_B
    return state ^ (state >> np.uint64(32))


@njit(nogil=True, cache=True, **UNCOUNTED)
def _digest_all(
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    stride: NDArray[np.uint64],
    stride_bytes: NDArray[np.uint8],
    out: NDArray[np.uint64],
) -> None:
    """Texts start at any byte, so each is copied, a stride at a time, to where it reads as 64-bit values."""
    for text in range(len(out)):
        start, end = offsets[text], offsets[text + 1]
        a, b, c, d = np.uint64(end - start), _ODD_A, _ODD_B, _ODD_A ^ _ODD_B
        for at in range(start, end, _STRIDE):
            piece = data[at : min(at + _STRIDE, end)]
            values = (len(piece) + 31) // 32 * 4
            stride[values - 1] = stride[values - 2] = stride[values - 3] = stride[values - 4] = 0
            for index in range(len(piece)):
                stride_bytes[index] = piece[index]
            for index in range(0, values, 4):
                a, b = _absorb(a, stride[index]), _absorb(b, stride[index + 1])
                c, d = _absorb(c, stride[index + 2]), _absorb(d, stride[index + 3])
        out[text, 0] = _absorb(_absorb(_absorb(_absorb(_ODD_A, a), b), c), d)
        out[text, 1] = _absorb(_absorb(_absorb(_absorb(_ODD_B, d), c), b), a)


@njit(inline="always")
def _minhash(grams: NDArray[np.uint64], multipliers: NDArray[np.uint32], least: NDArray[np.uint32]) -> None:
    """The least n-gram under each permutation.

    The inner loop compiles to vector instructions, so true permutations cost little more than the
    one-permutation estimate, and unlike it they stay independent in short documents.
    """
    for index in range(MAX_HASHES):
        least[index] = 0xFFFFFFFF
    last = len(grams) - 1
    for at in range(0, len(grams), 4):
        a, b = np.uint32(grams[at]), np.uint32(grams[min(at + 1, last)])
        c, d = np.uint32(grams[min(at + 2, last)]), np.uint32(grams[min(at + 3, last)])
        for index in range(len(least)):
            odd = multipliers[index]
            four = min(np.uint32(a * odd), np.uint32(b * odd), np.uint32(c * odd), np.uint32(d * odd))
            least[index] = min(least[index], four)


@njit(nogil=True, cache=True, **UNCOUNTED)
def _band_all(
    grams: NDArray[np.uint64],
    offsets: NDArray[np.int64],
    multipliers: NDArray[np.uint32],
    rows: int,
    least: NDArray[np.uint32],
    out: NDArray[np.uint64],
) -> None:
    for text in range(len(out)):
        own = grams[offsets[text] : offsets[text + 1]]
        _minhash(own, multipliers, least)
        for band in range(out.shape[1]):
            key = np.uint64(band + 1)
            for row in range(band * rows, (band + 1) * rows):
                key = key * _ODD_B + least[np.uint64(row)]
            out[text, band] = _absorb(_ODD_A, key) if len(own) else np.uint64(NO_KEY)


# Signature files

VERSION = 1
_HEADER_BYTES = 24  # a checksum of the rest, the number of documents, the bytes of their text
_SLICE_BYTES = 1 << 20  # so that a slice's n-grams are still in the processor's cache when they are used


Places: TypeAlias = NDArray[np.int64] | None
"""Where a piece can be read document by document: the byte at which each starts, and the end of the last."""


class SignatureFile(NamedTuple):
    path: Path
    documents: int
    text_bytes: int
    bands: int
    source: int
    reused: bool


def sign(
    pieces: Iterable["KeyedPiece"], size: int | None, config: DedupConfig, executor: Executor, cache: Path
) -> tuple[list["KeyedPiece"], "Corpus"]:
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

    def __call__(self, piece: "KeyedPiece") -> SignatureFile:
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
