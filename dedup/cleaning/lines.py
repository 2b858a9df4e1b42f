"""Compiled passes over lines: their hashes and shapes, the templates that they follow, and their endings."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from mallam.documents import Texts, utf8_buffers
from mallam.kernels import UNCOUNTED
from mallam.words import eights_of

HAS_LETTER, STRUCTURE, CODE_LIKE, LABEL, SENTENCE, FIELD = 1, 2, 4, 8, 16, 32
"""A line's flags. STRUCTURE is a table row or fenced code. A LABEL is unindented, capitalised and no lead-in. A
SENTENCE ends in punctuation. A FIELD has a colon near its start."""
SHORT_LINE_BYTES, FOOTER_BYTES = 160, 400
_ENDINGS, _MAX_NAMES = 10, 4
_PRIME = np.uint64(0x9E3779B97F4A7C15)
_BAR, _SEMICOLON, _COLON, _BRACKET, _TICK, _DASH, _FULL_STOP = b"|;:)`-."
_WIDE_STOPS = tuple(int.from_bytes(stop.encode()[-2:]) for stop in "”’»。？！؟۔।።…，：")
_DIGIT, _UPPER, _STOP = 64, 128, SENTENCE


def _byte_flags() -> NDArray[np.uint8]:
    """Bytes that begin punctuation, currency signs or emoji are not taken for letters."""
    flags = np.zeros(256, np.uint8)
    flags[[*range(97, 123), *range(0xC3, 0xE2), *range(0xE3, 0xEF)]] = HAS_LETTER
    flags[65:91], flags[48:58] = HAS_LETTER | _UPPER, _DIGIT
    flags[list(b"={}_")], flags[list(b".!?\"',;:")] = CODE_LIKE, _STOP
    return flags


_BYTES = _byte_flags()


class Lines(NamedTuple):
    """The lines that are not blank. Text i has those from `offsets[i]` to `offsets[i + 1]`."""

    data: NDArray[np.uint8]
    bounds: NDArray[np.int64]
    """Where the texts lie in `data`."""
    offsets: NDArray[np.int64]
    hashes: NDArray[np.uint64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    """Each line lies in `data[start:end]`, without the space around it."""
    line_starts: NDArray[np.int64]
    line_ends: NDArray[np.int64]
    """The same with that space and the line break."""
    flags: NDArray[np.int64]

    @property
    def owners(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.ends - self.starts

    def sum_by_text(self, values: NDArray[np.int64] | NDArray[np.bool_]) -> NDArray[np.int64]:
        return np.diff(np.concatenate([[0], np.cumsum(values)])[self.offsets])

    def strings(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> pa.Array:
        """Copies of these spans of `data`, which rise and do not overlap."""
        edges = np.append(np.column_stack([starts, ends]).ravel(), ends[-1] if len(ends) else 0)
        buffers = [None, pa.py_buffer(edges), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_string(), len(edges) - 1, buffers).take(np.arange(0, 2 * len(starts), 2))

    def templates(self, chosen: NDArray[np.int64]) -> NDArray[np.uint64]:
        """A hash of each chosen line that is the same whatever its dates, names and numbers are; 0 for prose."""
        out = np.zeros(len(chosen), np.uint64)
        _templates(self.data, self.starts[chosen], self.ends[chosen], self.flags[chosen], _BYTES, out)
        return out

    def endings(self, chosen: NDArray[np.int64]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """For each chosen line, the hashes and sizes of its endings that may be footers, the shortest first.

        Unused places hold zeros. The last is of an ending too long for a footer, which only copies of a text share.
        """
        hashes, sizes = np.zeros((len(chosen), _ENDINGS), np.uint64), np.zeros((len(chosen), _ENDINGS), np.int64)
        _endings(self.data, self.starts[chosen], self.ends[chosen], self.flags[chosen], _BYTES, hashes, sizes)
        return hashes, sizes


def split_lines(texts: Texts) -> Lines:
    data, bounds = utf8_buffers(texts)
    breaks = np.append(np.flatnonzero(data[bounds[0] : bounds[-1]] == ord("\n")) + bounds[0], bounds[-1])
    hashes, columns = np.empty(len(breaks) + len(bounds), np.uint64), np.empty((5, len(breaks) + len(bounds)), np.int64)
    offsets = np.zeros(len(bounds), np.int64)
    _split(data, eights_of(data), bounds, breaks, _BYTES, hashes, columns, offsets)
    return Lines(data, bounds, offsets, hashes[: offsets[-1]], *columns[:, : offsets[-1]])


@njit(inline="always")
def _mixed(digest: np.uint64, value: np.uint64) -> np.uint64:
    digest = (digest ^ np.uint64(value)) * _PRIME
    return digest ^ (digest >> np.uint64(29))


@njit(inline="always")
def _ends_sentence(data: NDArray[np.uint8], start: int, end: int, kinds: NDArray[np.uint8]) -> bool:
    is_wide_stop = end - start > 1 and (np.int64(data[end - 2]) << 8 | data[end - 1]) in _WIDE_STOPS
    return bool(kinds[data[end - 1]] & _STOP) or is_wide_stop


@njit(inline="always")
def _shape(data: NDArray[np.uint8], line_start: int, start: int, end: int, kinds: NDArray[np.uint8]) -> int:
    """A line's flags. Its first bytes are enough to tell what it holds."""
    opening, closing, flags = data[start], data[end - 1], 0
    for at in range(start, min(end, start + (SHORT_LINE_BYTES if end - start <= SHORT_LINE_BYTES else 24))):
        flags |= kinds[data[np.uint64(at)]] & (HAS_LETTER | CODE_LIKE)
        flags |= FIELD if (data[np.uint64(at)] == _COLON) & (at - start < 24) else 0
    flags |= SENTENCE if _ends_sentence(data, start, end, kinds) else 0
    if opening == closing == _BAR:
        return flags | STRUCTURE
    if closing in (_SEMICOLON, _COLON) and data[max(end - 2, start)] == _BRACKET:
        return flags | CODE_LIKE
    is_label = start == line_start and (kinds[opening] & _UPPER or opening > 127) and closing != _COLON
    return flags | LABEL if is_label else flags


@njit(nogil=True, cache=True, **UNCOUNTED)
def _split(
    data: NDArray[np.uint8],
    eights: NDArray[np.uint64],
    bounds: NDArray[np.int64],
    breaks: NDArray[np.int64],
    kinds: NDArray[np.uint8],
    hashes: NDArray[np.uint64],
    columns: NDArray[np.int64],
    offsets: NDArray[np.int64],
) -> None:
    count = passed = 0
    for text in range(len(bounds) - 1):
        at, fenced = bounds[text], False
        while at < bounds[text + 1]:
            start, end = at, min(breaks[passed], bounds[text + 1])
            line_end = min(end + 1, bounds[text + 1])
            passed += breaks[passed] < line_end
            while start < end and (data[start] <= 32 or (data[start] == 0xC2 and data[start + 1] == 0xA0)):
                start += 1 + (data[start] > 32)
            while start < end and (data[end - 1] <= 32 or (data[end - 1] == 0xA0 and data[end - 2] == 0xC2)):
                end -= 1 + (data[end - 1] > 32)
            if start < end:
                digest = np.uint64(end - start)
                for place in range(start, end - 7, 8):
                    digest = _mixed(digest, eights[np.uint64(place)])
                for place in range(end - (end - start) % 8, end):
                    digest = _mixed(digest, data[np.uint64(place)])
                fence = end - start > 2 and data[start] == data[start + 1] == data[start + 2] == _TICK
                fenced ^= fence
                hashes[count], columns[0, count], columns[1, count] = digest * _PRIME, start, end
                columns[2, count], columns[3, count] = at, line_end
                columns[4, count] = _shape(data, at, start, end, kinds) | (STRUCTURE if fenced or fence else 0)
                count += 1
            at = line_end
        offsets[text + 1] = count


@njit(nogil=True, cache=True, **UNCOUNTED)
def _templates(
    data: NDArray[np.uint8],
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    flags: NDArray[np.int64],
    kinds: NDArray[np.uint8],
    out: NDArray[np.uint64],
) -> None:
    """Hashes each line in two forms, and takes the first if enough of its words are fixed to tell it by.

    In the first, names and numbers are left out, and so are a word after a number (a month) and the last word of a
    line with a number (an author). In the second, only numbers are.
    """
    for line in range(len(starts)):
        at, end, in_label = starts[line], ends[line], flags[line] & FIELD != 0
        loose = strict = np.uint64(1)
        fixed = names = numbers = words = days = years = after_number = stops = 0
        while at < end:
            kind, start, word = kinds[data[at]], at, np.uint64(0)
            if not kind & (HAS_LETTER | _DIGIT):
                in_label &= data[at] != _COLON
                at += 1
                continue
            while at < end and (kinds[data[at]] & (HAS_LETTER | _DIGIT) or 0x80 <= data[at] < 0xC0):
                if at > start and (
                    data[at] > 127 if kind & _DIGIT else kinds[data[at]] & _DIGIT and data[at - 1] > 127
                ):
                    break  # a script without spaces meets a number
                word = _mixed(word, data[at] | 32 * (data[at] < 128))  # in either case
                at += 1
            if kind & _DIGIT:
                numbers, days, years = numbers + 1, days + (at - start < 3), years + (at - start == 4)
                strict, in_label, after_number = _mixed(strict, np.uint64(0)), False, 1
                continue
            strict, words = _mixed(strict, word), words + 1
            stops += at - start > 4 and at + 1 < end and data[at] == _FULL_STOP and data[at + 1] == 32
            if not in_label and start > starts[line] and (kind & _UPPER or after_number or (numbers and at == end)):
                names += kind & _UPPER != 0
            else:
                loose, fixed = _mixed(loose, word), fixed + 1
            after_number = 0
        if stops:
            out[line] = 0
        elif days and years and words <= 2 and not flags[line] & FIELD:
            out[line] = _PRIME  # a date
        elif names <= _MAX_NAMES + years and (fixed >= 2 or (fixed and flags[line] & FIELD)):
            out[line] = loose * _PRIME
        else:
            out[line] = (strict + np.uint64(1)) * _PRIME


@njit(nogil=True, cache=True, **UNCOUNTED)
def _endings(
    data: NDArray[np.uint8],
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    flags: NDArray[np.int64],
    kinds: NDArray[np.uint8],
    hashes: NDArray[np.uint64],
    sizes: NDArray[np.int64],
) -> None:
    """A footer follows a sentence. One that is a sentence itself has six words or more, unlike "Thank you."

    One that is no sentence may also begin at a capital, with five words or more.
    """
    for line in range(len(starts)):
        start, end, is_sentence = starts[line], ends[line], flags[line] & SENTENCE != 0
        digest, found, words = np.uint64(2), 0, 1
        for at in range(end - 1, max(start, end - FOOTER_BYTES - 1), -1):
            byte, before = data[np.uint64(at)], data[np.uint64(at - 1)]
            if byte <= 32:
                continue
            digest = digest * _PRIME + byte
            words += (before == 32) + (byte >= 0xE3) * (at % 2)
            if (kinds[byte] & _UPPER or byte == _DASH or byte >= 0xC3) and found < _ENDINGS - 1:
                previous = at
                while previous > start + 1 and data[previous - 1] <= 32:
                    previous -= 1
                follows = _ends_sentence(data, start, previous, kinds) and data[previous - 1] not in (44, 58, 59)
                is_glued = not is_sentence and words > 5 and kinds[byte] & _UPPER and before == 32
                if is_glued or (follows and (words > 6 or not is_sentence)):
                    hashes[line, found], sizes[line, found] = _mixed(digest, np.uint64(0)), end - previous
                    found += 1
        if end - start > FOOTER_BYTES:
            hashes[line, -1], sizes[line, -1] = _mixed(digest, np.uint64(1)), end - start
