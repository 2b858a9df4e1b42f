"""One compiled pass over each text: what it is made of, its words, and what may need repair or redaction.

The kernels, their helpers and the constants that they read share this file, for the sake of numba's cache.
"""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Self

import numpy as np
import regex
from numba import njit
from numpy.typing import NDArray

from mallam.documents import Texts, utf8_buffers
from mallam.kernels import UNCOUNTED

SCRIPTS = (
    *("none", "other", "Latin", "Arabic", "Han", "Tamil", "Thai", "Lao", "Khmer", "Myanmar", "Hangul"),
    *("Cyrillic", "Greek", "Hebrew", "Armenian", "Georgian", "Ethiopic", "Devanagari", "Bengali", "Gujarati"),
    *("Gurmukhi", "Kannada", "Malayalam", "Oriya", "Sinhala", "Telugu", "Tibetan", "Thaana"),
)
CHARACTERS_PER_WORD = {"Han": 2, "Thai": 4, "Lao": 4, "Khmer": 4, "Myanmar": 4}
"""Roughly, in the scripts where each character is taken for a word."""
_LATIN, _HAN = SCRIPTS.index("Latin"), SCRIPTS.index("Han")

ENCODING, CONTROLS, NFC, LINE_BREAKS, MARKUP, PERSONAL_DATA = 1, 2, 4, 8, 16, 32
CAPITALISED, NUMBER = np.uint64(1), np.uint64(2)
"""The low bits of a word's hash."""
WORD = ~(CAPITALISED | NUMBER)
MAX_LINE_BREAKS = 6
CONTROL_CHARACTERS = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\ufeff\ufffe\uffff]"
_LONG_WORD = 30

# A character's traits: its script in the low byte, then these flags, and its combining class from bit 32.
_LETTER, _MARK, _DIGIT, _SPACE, _CONTROL, _NEVER_NFC, _COMPOSES, _BASE, _JAWI, _PERSIAN, _KANA, _SILENT = (
    1 << bit for bit in range(8, 20)
)
# UTF-8 read as one of these looks like a lead byte and then a continuation byte: a flag of each for each codec.
_MISREAD_AS = ("cp1252", "mac_roman", "cp1251", "cp437")
_LEADS, _FOLLOWS = 20, 24
_CAPITAL, _ALONE, _PUNCTUATION, _STOP = (1 << bit for bit in range(28, 32))
_CODE_POINTS = 0x30000

_PROPERTIES = {
    _LETTER: r"\p{L}",
    _MARK: r"[[\p{M}\u200c\u200d]--\p{Variation_Selector}]",
    _DIGIT: r"\p{N}",
    _SPACE: r"[\s\u200b\u200e\u200f]",
    _CONTROL: CONTROL_CHARACTERS,
    _NEVER_NFC: r"[\p{NFC_QC=N}\u1160-\u11ff]",
    _COMPOSES: r"\p{NFC_QC=M}",
    _JAWI: "[ڠڤݢڬۏڽ]",
    _PERSIAN: "[پگژےٹڈڑںھہۆێڕڵېۇۈټډړښږځڅ]",
    _KANA: r"[\p{Hiragana}\p{Katakana}]",
    _SILENT: r"[\u0640\u064b-\u0652\u200c\u200d]",  # tatweel, vowel signs and joiners do not change a word
    _CAPITAL: r"\p{Lu}",
    _ALONE: r"[[\p{L}\p{M}]&&[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]]",
    _PUNCTUATION: r"[\p{Sentence_Terminal}\p{Quotation_Mark},،，、]",
    _STOP: r"[\p{Sentence_Terminal}\n]",
}
_SAME_LETTER = {"ك": "ک", "ڬ": "ݢ", "ݣ": "ݢ"}

# The kernel's columns, in the order of the fields of Measures.
_SUSPECTED, _SCRIPT, _VISIBLE, _LETTERS, _DIGITS, _GARBLED, _IN_LONG_WORDS, _SYMBOLS, _STOPS = range(9)
_JAWI_LETTERS, _PERSIAN_LETTERS, _KANA_LETTERS, _FIRST_WORD, _WORDS, _COLUMNS = range(9, 15)
_PRIME = 0x9E3779B97F4A7C15
_DOT = np.uint64(((ord("d") * _PRIME + ord("o")) * _PRIME + ord("t")) * _PRIME % 2**64)  # as in "gmail dot com"
_REMEMBERED_BITS = 14
_AT, _AMPERSAND, _LESS, _SLASH, _HASH, _A, _T, _Z = b"@&</#atz"
_WIDE_AT = ord("＠")


@dataclass
class Measures:
    """Each field but the last has a value for each text."""

    suspected: NDArray[np.int64]
    """Flags of the repairs and the redaction that may change it. A text without a flag needs none."""
    script: NDArray[np.int64]
    """The index in SCRIPTS of most of its letters."""
    visible: NDArray[np.int64]
    letters: NDArray[np.int64]
    digits: NDArray[np.int64]
    garbled: NDArray[np.int64]
    in_long_words: NDArray[np.int64]
    symbols: NDArray[np.int64]
    """Signs other than full stops, commas, quotation marks and the like."""
    stops: NDArray[np.int64]
    """Marks that end a sentence, and line breaks."""
    jawi_letters: NDArray[np.int64]
    persian_letters: NDArray[np.int64]
    kana_letters: NDArray[np.int64]
    first_word: NDArray[np.int64]
    words: NDArray[np.int64]
    hashes: NDArray[np.uint64]
    """Of all words, in lower case. A text has `words` of them, from `first_word` on."""

    def overwrite(self, rows: Sequence[int], other: Self) -> None:
        other.first_word += len(self.hashes)
        for name, values in list(vars(other).items())[:-1]:
            getattr(self, name)[rows] = values
        self.hashes = np.concatenate([self.hashes, other.hashes])

    def of(self, row: int) -> NDArray[np.uint64]:
        """A text's word hashes."""
        return self.hashes[self.first_word[row] : self.first_word[row] + self.words[row]]


def measure(texts: Texts) -> Measures:
    data, offsets = utf8_buffers(texts)
    out = np.zeros((len(offsets) - 1, _COLUMNS), np.int64)
    hashes = np.empty((offsets[-1] - offsets[0]) // 2 + len(offsets), np.uint64)
    count = _measure(data, offsets, _traits(), _folded(), np.zeros(len(SCRIPTS), np.int64), out, hashes)
    return Measures(*[*out.T.copy(), hashes[:count]])


def repeats(
    hashes: NDArray[np.uint64],
    firsts: NDArray[np.int64],
    counts: NDArray[np.int64],
    n: NDArray[np.int64],
    weights: NDArray[np.int64] | None = None,
) -> NDArray[np.int64]:
    """For each text, the number (or weight) of its runs of `n` hashes that it had within the last few thousand."""
    out, recent = np.zeros(len(firsts), np.int64), np.zeros(1 << _REMEMBERED_BITS, np.uint64)
    _count_repeats(hashes, firsts, counts, n, np.empty(0, np.int64) if weights is None else weights, recent, out)
    return out


class Lexicon:
    """Weighted lists of word hashes, as one hash table."""

    def __init__(self, lists: Sequence[Mapping[int, int]]) -> None:
        bits = max(4 * sum(map(len, lists)), 4000).bit_length()  # a sparse table saves mispredicted probes
        keys, self._shift = [0] * (1 << bits), np.uint64(64 - bits)
        self._weights = np.zeros((len(keys), len(lists)), np.int8)
        for column, words in enumerate(lists):
            for key, weight in words.items():
                slot = key >> (64 - bits)
                while keys[slot] not in (0, key):
                    slot = (slot + 1) % len(keys)
                keys[slot], self._weights[slot, column] = key, weight
        self._keys = np.array(keys, np.uint64)

    def scores(self, measures: Measures) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each text and list, the summed weights of the words found, and the same with each word counted once."""
        every, distinct = np.zeros((2, len(measures.words), self._weights.shape[1]), np.int64)
        counts, found = np.zeros((2, len(self._keys) + 1), np.int32)
        words = (measures.hashes, measures.first_word, measures.words)
        _score(*words, self._keys, self._shift, self._weights, counts, found, every, distinct)
        return every, distinct


def word_list(name: str) -> dict[str, list[str]]:
    """The lines under each `[heading]` of a file in vocabulary/."""
    found: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in (files(__package__) / "vocabulary" / f"{name}.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            lines = found.setdefault(line.strip("[]"), [])
        elif line and not line.startswith("#"):
            lines.append(line)
    return found


def hashed(lines: Sequence[str], weight: int = 1) -> dict[int, int]:
    """The words of these lines, as a list for a Lexicon."""
    return dict.fromkeys((measure([unicodedata.normalize("NFC", " ".join(lines))]).hashes & WORD).tolist(), weight)


@functools.cache
def _characters() -> str:
    points = np.arange(_CODE_POINTS, dtype="<u4")
    points[0xD800:0xE000] = ord("?")
    return points.tobytes().decode("utf-32-le")


def _spans(character_class: str) -> list[slice]:
    return [slice(*run.span()) for run in regex.finditer(rf"(?V1){character_class}+", _characters())]


def _members(character_class: str) -> str:
    return "".join(_characters()[span] for span in _spans(character_class))


@functools.cache
def _folded() -> NDArray[np.uint32]:
    folded = np.arange(_CODE_POINTS, dtype=np.uint32)
    for letter in _members(r"\p{Changes_When_Lowercased}") + "".join(_SAME_LETTER):
        folded[ord(letter)] = ord(_SAME_LETTER.get(letter) or letter.lower()[0])
    return folded


@functools.cache
def _traits() -> NDArray[np.int64]:
    traits = np.ones(_CODE_POINTS, np.int64)
    for index, script in enumerate(SCRIPTS[2:], 2):
        for span in _spans(r"[\p{Han}\p{Hiragana}\p{Katakana}]" if script == "Han" else rf"\p{{{script}}}"):
            traits[span] = index
    for flag, character_class in _PROPERTIES.items():
        for span in _spans(character_class):
            traits[span] |= flag
    _add_composition(traits)
    _add_misreadings(traits)
    return traits


def _add_composition(traits: NDArray[np.int64]) -> None:
    for mark in _members(r"\P{ccc=0}"):
        traits[ord(mark)] |= _BASE | unicodedata.combining(mark) << 32
    for composed in _members(r"[\p{dt=canonical}--\p{Hangul}]"):
        for base in (composed, unicodedata.normalize("NFD", composed)[0]):
            traits[min(ord(base), _CODE_POINTS - 1)] |= _BASE


def _add_misreadings(traits: NDArray[np.int64]) -> None:
    for bit, codec in enumerate(_MISREAD_AS):
        for shift, span in ((_LEADS, range(0xC2, 0xF5)), (_FOLLOWS, range(0x80, 0xC0))):
            for letter in bytes(span).decode(codec, "ignore"):
                traits[ord(letter)] |= 1 << (shift + bit)


@njit(inline="always")
def _decode(data: NDArray[np.uint8], at: int, end: int) -> tuple[int, int]:
    """The code point of the multi-byte character at `at`, and its length."""
    lead = np.int64(data[at])
    length = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if at + length > end:
        return 0xFFFD, 1
    point = lead & (0x7F >> length)
    for index in range(at + 1, at + length):
        point = point << 6 | data[index] & 0x3F
    return min(int(point), _CODE_POINTS - 1), length


@njit(inline="always")
def _needs_repair(before: int, trait: int, point: int) -> int:
    """What a character beyond ASCII may need, given the one before it."""
    repairs = CONTROLS if trait & _CONTROL else 0
    if point < 0xA0 or (before >> _LEADS) & (trait >> _FOLLOWS) & 15:
        repairs |= ENCODING
    if trait & _NEVER_NFC or (trait & _COMPOSES and before & _BASE) or 0 < trait >> 32 < before >> 32:
        repairs |= NFC
    return repairs


@njit(inline="always")
def _suspects(data: NDArray[np.uint8], point: int, at: int, end: int) -> int:
    """What a sign may begin, given the bytes from `at` on: an address, an entity or a tag."""
    following = data[at] | 32 if at < end else 0
    if point in (_AMPERSAND, _LESS):
        return MARKUP if _A <= following <= _Z or following in (_SLASH, _HASH) else 0
    spells_at = (point == 40 or point == 91) and following == _A and at + 2 < end and data[at + 1] | 32 == _T
    is_at = point in (_AT, _WIDE_AT)
    return PERSONAL_DATA if is_at or (spells_at and (data[at + 2] == 41 or data[at + 2] == 93)) else 0


# One function, because the counters must stay in registers. Nothing allocates, so references are not counted.
@njit(nogil=True, cache=True, **UNCOUNTED)
def _measure(
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    traits: NDArray[np.int64],
    folded: NDArray[np.uint32],
    by_script: NDArray[np.int64],
    out: NDArray[np.int64],
    hashes: NDArray[np.uint64],
) -> int:
    count = 0
    for text in range(len(offsets) - 1):
        at, end, row = offsets[text], offsets[text + 1], out[text]
        key = kind = np.uint64(0)
        suspected = before = breaks = length = wide = letters = digits = signs = foreign = digits_in_a_row = 0
        row[_FIRST_WORD] = count
        for script in range(len(by_script)):
            by_script[script] = 0
        while at <= end:
            point, width = np.int64(data[np.uint64(at)]) if at < end else np.int64(32), 1
            if point < 0x80:
                trait = traits[np.uint64(point)]
            else:
                point, width = _decode(data, at, end)
                trait = traits[np.uint64(point)]
                suspected |= _needs_repair(before, trait, point)
                row[_GARBLED] += point == 0xFFFD
                wide = 1
                if trait & (_LETTER | _MARK):
                    foreign += 1
                    by_script[trait & 0xFF] += (trait & 0xFF != 1) | (trait & _LETTER != 0)
                    row[_JAWI_LETTERS] += trait & _JAWI != 0
                    row[_PERSIAN_LETTERS] += trait & _PERSIAN != 0
                    row[_KANA_LETTERS] += trait & _KANA != 0
            at += width
            in_word = trait & (_LETTER | _MARK | _DIGIT)
            if length and (not in_word or (trait | before) & _ALONE):
                hashes[np.uint64(count)] = key & WORD | kind
                count += 1
                letters += length
                suspected |= PERSONAL_DATA if key == _DOT else 0
                if length > _LONG_WORD and not wide:
                    row[_IN_LONG_WORDS] += length
                key, kind, length, breaks = np.uint64(0), np.uint64(0), 0, 0
            before = trait
            if in_word:
                if trait & _DIGIT:
                    digits, digits_in_a_row, kind = digits + 1, digits_in_a_row + 1, kind | NUMBER
                    suspected |= PERSONAL_DATA if digits_in_a_row >= 8 else 0
                else:
                    digits_in_a_row, kind = 0, kind | np.uint64(trait & _CAPITAL != 0)
                if not trait & _SILENT:
                    key = (key + folded[np.uint64(point)]) * np.uint64(_PRIME)
                start = at
                while at < end and _A <= data[np.uint64(at)] <= _Z and not trait & _ALONE:  # most bytes of most texts
                    key = (key + data[np.uint64(at)]) * np.uint64(_PRIME)
                    at += 1
                length += 1 + at - start
                if at > start:
                    before, digits_in_a_row = traits[data[np.uint64(at - 1)]], 0
                continue
            wide = 0
            if point != 32:
                signs += trait & _SPACE == 0
                row[_SYMBOLS] += trait & (_SPACE | _PUNCTUATION) == 0
                row[_STOPS] += trait & _STOP != 0
                breaks = breaks + 1 if point == 10 or point == 13 else 0
                digits_in_a_row *= point != 10 and point != 44 and (point != _SLASH or digits_in_a_row == 3)
                suspected |= (LINE_BREAKS if breaks > MAX_LINE_BREAKS else 0) | (CONTROLS if trait & _CONTROL else 0)
                suspected |= _suspects(data, point, at, end)
            else:
                breaks = 0
        row[_SUSPECTED], row[_VISIBLE], row[_WORDS] = suspected, letters + signs, count - row[_FIRST_WORD]
        row[_LETTERS], row[_DIGITS] = letters - digits, digits
        by_script[_LATIN] += letters - digits - foreign
        by_script[_HAN] *= 3  # an ideograph says about as much as three letters
        for script in range(len(by_script)):
            if by_script[script] > by_script[row[_SCRIPT]]:
                row[_SCRIPT] = script
    return count


@njit(nogil=True, cache=True, **UNCOUNTED)
def _score(
    hashes: NDArray[np.uint64],
    firsts: NDArray[np.int64],
    words: NDArray[np.int64],
    keys: NDArray[np.uint64],
    shift: np.uint64,
    weights: NDArray[np.int8],
    counts: NDArray[np.int32],
    found: NDArray[np.int32],
    every: NDArray[np.int64],
    distinct: NDArray[np.int64],
) -> None:
    for text in range(len(firsts)):
        kinds = 0
        for word in hashes[firsts[text] : firsts[text] + words[text]]:
            key = word & WORD
            slot = key >> shift
            while (keys[slot] != key) & (keys[slot] != 0):
                slot = (slot + np.uint64(1)) & np.uint64(len(keys) - 1)
            # Without a branch on whether the word is listed, which could not be predicted.
            listed, found[np.uint64(kinds)] = keys[slot] != 0, slot
            kinds += listed & (counts[slot] == 0)
            counts[slot] += listed
        for place in found[:kinds]:
            for column in range(weights.shape[1]):
                every[text, column] += weights[place, column] * counts[place]
                distinct[text, column] += weights[place, column]
            counts[place] = 0


@njit(nogil=True, cache=True, **UNCOUNTED)
def _count_repeats(
    hashes: NDArray[np.uint64],
    firsts: NDArray[np.int64],
    counts: NDArray[np.int64],
    n: NDArray[np.int64],
    weights: NDArray[np.int64],
    recent: NDArray[np.uint64],
    out: NDArray[np.int64],
) -> None:
    for text in range(len(firsts)):
        own, window, leaving = hashes[firsts[text] : firsts[text] + counts[text]], np.uint64(0), np.uint64(1)
        for _ in range(n[text]):
            leaving *= np.uint64(_PRIME)
        for index in range(len(own)):
            window = window * np.uint64(_PRIME) + (own[index] & WORD)
            if index >= n[text]:
                window -= (own[np.uint64(index - n[text])] & WORD) * leaving
            # Adding the text's number keeps the entries of earlier texts from matching.
            slot, entry = window >> np.uint64(64 - _REMEMBERED_BITS), window + np.uint64(text + 1)
            if recent[slot] == entry:
                out[text] += weights[firsts[text] + index] if len(weights) else 1
            recent[slot] = entry
