"""Words and hashes of word n-grams, in every script.

A word is a case-folded run of letters, marks and digits. In scripts written without spaces (Han, kana,
Thai, Lao, Khmer, Myanmar) each character is a word.

numba's cache notices a change only in a kernel's own file, so kernels elsewhere must not call the ones
here: they take the arrays that these functions return.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
from numba import njit
from numpy.typing import NDArray

from .documents import Texts, utf8_buffers
from .kernels import UNCOUNTED

# Variation selectors count as marks in Unicode, but they only choose how an emoji or ideograph is drawn.
_IN_WORD = r"[[\p{L}\p{M}\p{N}]--\p{Variation_Selector}]"
_UNSPACED = rf"[{_IN_WORD}&&[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Yi}}\p{{Line_Break=SA}}ー]]"
_WORD = regex.compile(rf"(?V1){_UNSPACED}|[{_IN_WORD}--{_UNSPACED}]+")
_TAG = regex.compile(r"</?\w+\s*/?>")

_CODE_POINTS = 0x40000  # No letter, mark or digit lies beyond plane 3.
_LETTER, _ALONE = np.uint64(1), np.uint64(2)  # The low bits of a character's code.
_FLAGS, _SPELT_OUT = _LETTER | _ALONE, _ALONE  # Alone but no letter, which no other character is.
_HIGH_BITS = np.uint64(0x8080808080808080)
_STEP = np.uint64(0x9E3779B97F4A7C15)


class Hashes(NamedTuple):
    """The hashes of many texts, end to end: text i has `values[offsets[i]:offsets[i + 1]]`."""

    values: NDArray[np.uint64]
    offsets: NDArray[np.int64]

    def of(self, index: int) -> NDArray[np.uint64]:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


def split_words(text: str) -> list[str]:
    """The words that `ngram_hashes` sees. For one text at a time: it is a hundred times slower."""
    return [folded for word in _WORD.findall(text) if (folded := "".join(map(_fold, word)))]


def ngram_hashes(texts: Texts, n: int, *, keep_short: bool = False) -> Hashes:
    """A 64-bit hash of every run of `n` words, in order and with repeats; `n=1` gives one for each word.

    A text of fewer than `n` words has none or, with `keep_short`, one hash of all its words. The hashes
    are the same in every process. Allow 4 bytes of memory for each byte of text.
    """
    data, offsets = utf8_buffers(texts)
    values = np.empty((offsets[-1] - offsets[0]) // 2 + len(offsets), np.uint64)
    bounds = np.zeros(len(offsets), np.int64)
    _hash_texts(data, eights_of(data), offsets, _codes(), n, keep_short, values, bounds)
    return Hashes(values[: bounds[-1]], bounds)


def eights_of(data: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """A view of the eight bytes from each position on, so that a kernel can test them at once."""
    if len(data) < 9:  # numpy calls a shorter view contiguous, for which numba would compile each kernel again
        data = np.frombuffer(data.tobytes().ljust(9, b"\0"), np.uint8)
    return np.ndarray((len(data) - 7,), np.uint64, data, strides=(1,))


class PhraseIndex:
    """Finds phrases, such as a benchmark's questions, in documents.

    A phrase occurs in a document that shares `n` words in a row with it, or holds all of a shorter one. One of fewer
    than `min_words` words would occur by chance, and is not `searched`. Where a character counts as a word, more must
    match. A phrase with markup is sought as it is written, and as a page would show it.
    """

    def __init__(self, phrases: Sequence[str], n: int = 13, min_words: int = 5) -> None:
        forms = [(at, form) for at, text in enumerate(phrases) for form in dict.fromkeys((text, _TAG.sub(" ", text)))]
        scales = [_characters_per_word(form) for _, form in forms]
        self.searched: NDArray[np.bool_] = np.zeros(len(phrases), np.bool_)
        self._lengths: set[int] = set()
        hashes, owners = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
        for scale in set(scales):
            numbers, texts = zip(*(form for form, own in zip(forms, scales, strict=True) if own == scale), strict=True)
            lengths = np.minimum(np.diff(ngram_hashes(texts, 1).offsets), n * scale)
            wanted = lengths >= max(1, min(min_words, n) * scale)
            self.searched[np.array(numbers)[wanted]] = True
            self._lengths.update(lengths[wanted].tolist())
            grams = ngram_hashes(texts, n * scale, keep_short=True)
            counts = np.diff(grams.offsets)
            hashes.append(grams.values[np.repeat(wanted, counts)])
            owners.append(np.repeat(numbers, counts * wanted))
        order = np.argsort(np.concatenate(hashes))
        self._hashes, self._owners = np.concatenate(hashes)[order], np.concatenate(owners)[order]
        self._sieve = np.zeros(1 << (32 * len(order)).bit_length(), np.bool_)
        self._sieve[self._hashes & np.uint64(len(self._sieve) - 1)] = True

    def find(self, documents: Texts) -> NDArray[np.int64]:
        """A row of (document, phrase) numbers for each occurrence, sorted and without repeats."""
        found = [self._matches(ngram_hashes(documents, length)) for length in self._lengths]
        return np.unique(np.concatenate([np.empty((0, 2), np.int64), *found]), axis=0)

    def _matches(self, grams: Hashes) -> NDArray[np.int64]:
        slots = (grams.values & np.uint64(len(self._sieve) - 1)).view(np.int64)
        places = np.flatnonzero(self._sieve[slots])
        first = np.searchsorted(self._hashes, grams.values[places], "left")
        counts = np.searchsorted(self._hashes, grams.values[places], "right") - first
        entries = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        documents = np.searchsorted(grams.offsets, np.repeat(places, counts), "right") - 1
        return np.column_stack([documents, self._owners[entries]])


def _characters_per_word(text: str) -> int:
    """Roughly, in the script of most of the text's words: 1 where spaces part them, 2 in Han and 4 in Thai."""
    if text.isascii() or 2 * len(unspaced := regex.findall(rf"(?V1){_UNSPACED}", text)) <= len(_WORD.findall(text)):
        return 1
    return 4 if regex.match(r"\p{Line_Break=SA}", unspaced[len(unspaced) // 2]) else 2


def _fold(character: str) -> str:
    """Unicode's case folding, by which ß is ss. The four Turkish i's are one, since I may stand for either."""
    return character.casefold().replace("ı", "i").replace("\u0307", "")


@functools.cache
def _codes() -> NDArray[np.uint64]:
    """For each code point: 0 if it parts words, else a hash of its folded form above the two flags.

    One that does not fold to one character has _SPELT_OUT for flags, below the place at the table's end where the
    codes of its folded form stand, followed by a 0.
    """
    points = np.arange(_CODE_POINTS, dtype="<u4")
    points[0xD800:0xE000] = 0
    characters = points.tobytes().decode("utf-32-le")
    cased = regex.findall(r"[\p{Changes_When_Casemapped}\p{Changes_When_Casefolded}\u0307]", characters)
    folds = {ord(character): _fold(character) for character in cased}
    for point, folded in folds.items():
        points[point] = ord(folded) if len(folded) == 1 else point
    flags = np.zeros(_CODE_POINTS, np.uint64)
    for pattern, flag in ((_IN_WORD, _LETTER), (_UNSPACED, _ALONE)):
        for run in regex.finditer(rf"(?V1){pattern}+", characters):
            flags[run.start() : run.end()] |= flag
    codes: NDArray[np.uint64] = (_mix.py_func(points * _STEP) << np.uint64(2) | flags) * (flags & _LETTER)
    spellings: list[int] = []
    for point, folded in folds.items():
        if len(folded) != 1:
            codes[point] = (_CODE_POINTS + len(spellings)) << 2 | int(_SPELT_OUT)
            spellings += [*(codes.item(ord(letter)) for letter in folded), 0]
    return np.concatenate([codes, np.array(spellings, np.uint64)])


@njit(inline="always")
def _mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return value ^ (value >> np.uint64(32))


@njit(inline="always")
def _decode(data: NDArray[np.uint8], at: np.uint64, end: np.uint64) -> tuple[np.uint64, np.uint64]:
    """The code point of the multi-byte character at `at`, and its length. Broken UTF-8 parts words."""
    lead = np.int64(data[at])
    length = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if lead < 0xC2 or at + np.uint64(length) > end:
        return np.uint64(0), np.uint64(1)
    point = (lead & (0x7F >> length)) << 6 | data[at + np.uint64(1)] & 0x3F
    if length > 2:
        point = point << 6 | data[at + np.uint64(2)] & 0x3F
    if length > 3:
        point = point << 6 | data[at + np.uint64(3)] & 0x3F
    return np.uint64(point if point < _CODE_POINTS else 0), np.uint64(length)


@njit(inline="always")
def _take(
    code: np.uint64, word: np.uint64, inside: np.uint64, out: NDArray[np.uint64], count: np.uint64
) -> tuple[np.uint64, np.uint64, np.uint64]:
    """The word so far, whether there is one, and the count of finished words, after one more character.

    A branch at the end of each word would be mispredicted and double the time. So the word so far is
    stored at every character, and the count moves on when the word ends.
    """
    letter = code & _LETTER
    out[count] = word
    return (word * np.uint64(9) + code) & (np.uint64(0) - letter), letter, count + (inside & ~letter)


@njit(inline="always")
def _hash_words(
    data: NDArray[np.uint8],
    eights: NDArray[np.uint64],
    at: np.uint64,
    end: np.uint64,
    codes: NDArray[np.uint64],
    out: NDArray[np.uint64],
    count: np.uint64,
) -> np.uint64:
    """Append a hash for each word of `data[at:end]` to `out[:count]`, and return the new count.

    Unsigned indexes spare numba its check for negative ones.
    """
    word = inside = np.uint64(0)
    while at < end:
        if data[at] >= 0x80:
            point, length = _decode(data, at, end)
            at += length
            if codes[point] & _FLAGS == _SPELT_OUT:
                place = codes[point] >> np.uint64(2)
                while codes[place]:
                    word, inside, count = _take(codes[place], word, inside, out, count)
                    place += np.uint64(1)
            elif codes[point] & _ALONE:
                word, inside, count = _take(np.uint64(0), word, inside, out, count)
                out[count] = codes[point]
                count += np.uint64(1)
            else:
                word, inside, count = _take(codes[point], word, inside, out, count)
        elif at + np.uint64(8) <= end and not eights[at] & _HIGH_BITS:
            for step in range(8):
                word, inside, count = _take(codes[data[at + np.uint64(step)]], word, inside, out, count)
            at += np.uint64(8)
        else:
            word, inside, count = _take(codes[data[at]], word, inside, out, count)
            at += np.uint64(1)
    out[count] = word
    return count + inside


@njit(inline="always")
def _roll(words: NDArray[np.uint64], n: int, keep_short: bool) -> int:
    """Overwrite word hashes with n-gram hashes, and return how many there are."""
    if len(words) < n and not (keep_short and len(words)):
        return 0
    n = min(n, len(words))
    window, oldest_weight = np.uint64(0), np.uint64(1)
    for index in range(n - 1):
        window = window * _STEP + words[index]
        oldest_weight *= _STEP
    newest = words[n - 1 :]
    for index in range(len(newest)):
        window = window * _STEP + newest[index]
        oldest = words[index]
        words[index] = _mix(window)
        window -= oldest * oldest_weight
    return len(newest)


# Nothing here allocates, and counting references to the arrays would cost more than the work.
@njit(nogil=True, cache=True, **UNCOUNTED)
def _hash_texts(
    data: NDArray[np.uint8],
    eights: NDArray[np.uint64],
    offsets: NDArray[np.int64],
    codes: NDArray[np.uint64],
    n: int,
    keep_short: bool,
    out: NDArray[np.uint64],
    bounds: NDArray[np.int64],
) -> None:
    for text in range(len(offsets) - 1):
        start, end, first = np.uint64(offsets[text]), np.uint64(offsets[text + 1]), bounds[text]
        last = _hash_words(data, eights, start, end, codes, out, np.uint64(first))
        bounds[text + 1] = first + _roll(out[first : np.int64(last)], n, keep_short)
