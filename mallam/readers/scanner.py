"""Finds the ids and texts of well-formed JSON lines, about three times as fast as Arrow's parser.

It accepts only what it is sure of: on every line one valid object, with a text that is not empty. For anything
else it gives up on the whole block, and `Block.read`, which alone repairs and explains, takes over.

Each helper returns the position after what it read, or `_GIVE_UP`. The content ends with a newline, which no
helper passes, so none checks for the end.
"""

from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from ..kernels import UNCOUNTED
from ..words import eights_of
from .rows import ANSWER_FIELDS, TURN_FIELDS, Names

Bytes: TypeAlias = NDArray[np.uint8]

# numba would compile each helper again for every literal integer that can reach it.
_START, _GIVE_UP = cast("list[int]", [np.int64(0), np.int64(-1)])
_MAX_DEPTH = 60
_NEWLINE, _SPACE, _QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _DOT, _ZERO, _NINE = b'\n "\\,:-+.09'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY, _LETTER_E, _LETTER_U = b"{}[]eu"
_TRUE, _FALSE, _NULL = (np.frombuffer(word, np.uint8) for word in (b"true", b"false", b"null"))
_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -0x10000, np.int64)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_ONES = np.uint64(0x0101010101010101)


Function = TypeVar("Function")


def _helper(function: Function) -> Function:
    """Compiled for the kernel to call, with no counting of references."""
    return cast(Function, njit(**UNCOUNTED)(function))


class Scanned(NamedTuple):
    ids: pa.Array
    """Empty where a line has none."""
    texts: pa.Array
    line_bounds: NDArray[np.int64]


class _Buffer(NamedTuple):
    data: Bytes
    eights: NDArray[np.uint64]


class _Keys(NamedTuple):
    text: Bytes
    id: Bytes
    watched: Bytes
    """A row for each key on which to give up: its length, then its letters in lower case."""


def scan(content: bytes, names: Names, text_is_chosen: bool) -> Scanned | None:
    """Scans lines of UTF-8 whose first row has the fields `names`."""
    text_key, id_key = (np.frombuffer(key.encode(), np.uint8) for key in (names.text or "", names.id or "id"))
    # A later row with one of these fields may mean something else than the first.
    deciding = ["id", *(() if text_is_chosen else ("text", *TURN_FIELDS, *ANSWER_FIELDS))]
    watched = np.array([[len(key), *key.ljust(15).encode()] for key in deciding], np.uint8)
    texts, ids = (_buffer(np.empty(len(content) + 8, np.uint8)) for _ in range(2))
    bounds = np.empty((len(content) // len(b'{"":"a"}\n') + 2, 3), np.int64)
    count = _scan(_buffer(np.frombuffer(content, np.uint8)), _Keys(text_key, id_key, watched), texts, ids, bounds)
    if count == _GIVE_UP:
        return None
    lines, text_bounds, id_bounds = bounds[: count + 1].T.copy()
    return Scanned(_strings(ids.data, id_bounds), _strings(texts.data, text_bounds), lines)


def _strings(content: Bytes, offsets: NDArray[np.int64]) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))


def _buffer(data: Bytes) -> _Buffer:
    return _Buffer(data, eights_of(data))


@_helper
def _blank(data: Bytes, at: int) -> int:
    while data[at] == _SPACE:
        at += 1
    return at


@_helper
def _starts_with(data: Bytes, at: int, word: Bytes) -> bool:
    index = 0
    while index < len(word) and data[at + index] == word[index]:
        index += 1
    return index == len(word)


@_helper
def _digits(data: Bytes, at: int) -> int:
    start = at
    while _ZERO <= data[at] <= _NINE:
        at += 1
    return at if at > start else _GIVE_UP


@_helper
def _number(data: Bytes, at: int) -> int:
    at += data[at] == _MINUS
    at = at + 1 if data[at] == _ZERO else _digits(data, at)
    if at != _GIVE_UP and data[at] == _DOT:
        at = _digits(data, at + 1)
    if at != _GIVE_UP and data[at] | 0x20 == _LETTER_E:
        at = _digits(data, at + 1 + (data[at + 1] == _PLUS or data[at + 1] == _MINUS))
    return at


@_helper
def _utf16_unit(data: Bytes, at: int) -> int:
    """The value of the \\uXXXX at `at`, or a negative one if there is none."""
    if at + 6 >= len(data) or data[at] != _BACKSLASH or data[at + 1] != _LETTER_U:
        return _GIVE_UP
    return int(_HEX[data[at + 2]] << 12 | _HEX[data[at + 3]] << 8 | _HEX[data[at + 4]] << 4 | _HEX[data[at + 5]])


@_helper
def _escape(data: Bytes, at: int, out: Bytes, filled: int) -> tuple[int, int]:
    if _UNESCAPED[data[at + 1]]:
        out[filled] = _UNESCAPED[data[at + 1]]
        return at + 2, filled + 1
    point = _utf16_unit(data, at)
    low = _utf16_unit(data, at + 6) if 0xD800 <= point < 0xDC00 else 0
    if 0xDC00 <= low < 0xE000:
        point, at = 0x10000 + (point - 0xD800 << 10) + (low - 0xDC00), at + 6
    if point < 0 or 0xD800 <= point < 0xE000:
        return _GIVE_UP, filled
    tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
    out[filled] = (0xFF80 >> tail & 0xF0 if tail else 0) | point >> 6 * tail
    for index in range(tail):
        out[filled + tail - index] = 0x80 | point >> 6 * index & 0x3F
    return at + 6, filled + tail + 1


@_helper
def _is_ordinary(eight: np.uint64) -> bool:
    """Whether eight bytes hold no quote, backslash or control character. Subtracting borrows where one is."""
    quotes, backslashes = eight ^ _ONES * np.uint64(_QUOTE), eight ^ _ONES * np.uint64(_BACKSLASH)
    borrows = (quotes - _ONES) | (backslashes - _ONES) | (eight - _ONES * np.uint64(_SPACE))
    return bool(borrows & ~eight & _ONES * np.uint64(0x80) == 0)


@_helper
def _string(source: _Buffer, at: int, out: _Buffer, filled: int) -> tuple[int, int]:
    """Appends the string's value to `out` at `filled`, and also returns where that ends."""
    data = source.data
    at = at + 1 if data[at] == _QUOTE else _GIVE_UP
    while at != _GIVE_UP:
        while at < len(source.eights) and _is_ordinary(source.eights[np.uint64(at)]):
            out.eights[np.uint64(filled)] = source.eights[np.uint64(at)]
            at, filled = at + 8, filled + 8
        while data[at] >= _SPACE and data[at] != _QUOTE and data[at] != _BACKSLASH:
            out.data[filled] = data[at]
            at, filled = at + 1, filled + 1
        if data[at] != _BACKSLASH:
            return at + 1 if data[at] == _QUOTE else _GIVE_UP, filled
        at, filled = _escape(data, at, out.data, filled)
    return _GIVE_UP, filled


@_helper
def _key(source: _Buffer, at: int, out: _Buffer, filled: int) -> tuple[int, int]:
    """A string, and the colon after it."""
    at, filled = _string(source, at, out, filled)
    if at == _GIVE_UP:
        return _GIVE_UP, filled
    at = _blank(source.data, at)
    return _blank(source.data, at + 1) if source.data[at] == _COLON else _GIVE_UP, filled


@_helper
def _scalar(source: _Buffer, at: int, room: _Buffer, free: int) -> int:
    if source.data[at] == _QUOTE:
        return _string(source, at, room, free)[0]
    for word in (_TRUE, _FALSE, _NULL):
        if _starts_with(source.data, at, word):
            return at + len(word)
    return _number(source.data, at)


@_helper
def _skip_value(source: _Buffer, at: int, room: _Buffer, free: int) -> int:
    """Checks a value of any kind. `objects` has a bit for each open bracket: 1 for an object's."""
    data, depth, objects = source.data, 0, 0
    while at != _GIVE_UP and depth < _MAX_DEPTH:
        opened = data[at] == _OPEN_OBJECT or data[at] == _OPEN_ARRAY
        if opened:
            depth, objects, at = depth + 1, objects << 1 | (data[at] == _OPEN_OBJECT), at + 1
        else:
            at = _scalar(source, at, room, free)
        if at == _GIVE_UP:
            break
        at = _blank(data, at)
        while depth and data[at] == (_CLOSE_OBJECT if objects & 1 else _CLOSE_ARRAY):
            depth, objects, at, opened = depth - 1, objects >> 1, _blank(data, at + 1), False
        if not depth:
            return at
        if not opened:
            at = _blank(data, at + 1) if data[at] == _COMMA else _GIVE_UP
        if at != _GIVE_UP and objects & 1:
            at = _key(source, at, room, free)[0]
    return _GIVE_UP


@_helper
def _identifier(source: _Buffer, at: int, out: _Buffer, filled: int) -> tuple[int, int]:
    """A string, or the digits of a whole number."""
    if source.data[at] == _QUOTE:
        return _string(source, at, out, filled)
    end = at + 1 if source.data[at] == _ZERO else _digits(source.data, at)
    for index in range(end - at):
        out.data[filled + index] = source.data[at + index]
    return end, filled + end - at


@_helper
def _is_watched(data: Bytes, at: int, length: int, watched: Bytes) -> bool:
    for row in range(len(watched)):
        index = 0
        while watched[row, 0] == length and index < length and data[at + index] | 0x20 == watched[row, index + 1]:
            index += 1
        if 0 < index == length:
            return True
    return False


@_helper
def _line(
    source: _Buffer, at: int, keys: _Keys, texts: _Buffer, text_end: int, ids: _Buffer, id_end: int
) -> tuple[int, int, int]:
    """Reads one object. Keys and unwanted strings are decoded into the free end of `texts`."""
    data, text_start, id_start, before_key = source.data, text_end, id_end, _OPEN_OBJECT
    while data[at] == before_key:
        at, key_end = _key(source, _blank(data, at + 1), texts, text_end)
        if at == _GIVE_UP:
            break
        if key_end - text_end == len(keys.text) and _starts_with(texts.data, text_end, keys.text):
            at, text_end = _string(source, at, texts, text_start)
        elif key_end - text_end == len(keys.id) and _starts_with(texts.data, text_end, keys.id):
            at, id_end = _identifier(source, at, ids, id_start)
        elif _is_watched(texts.data, text_end, key_end - text_end, keys.watched):
            at = _GIVE_UP
        else:
            at = _skip_value(source, at, texts, text_end)
        if at == _GIVE_UP:
            break
        at, before_key = _blank(data, at), _COMMA
        if data[at] == _CLOSE_OBJECT and text_end > text_start:
            at = _blank(data, at + 1)
            return at + 1 if data[at] == _NEWLINE else _GIVE_UP, text_end, id_end
    return _GIVE_UP, text_end, id_end


@njit(nogil=True, cache=True, **UNCOUNTED)
def _scan(source: _Buffer, keys: _Keys, texts: _Buffer, ids: _Buffer, bounds: NDArray[np.int64]) -> int:
    """Returns the number of lines. Row i of `bounds` is where line i, its text and its id start."""
    at = text_end = id_end = count = _START
    while at != _GIVE_UP:
        bounds[count, 0], bounds[count, 1], bounds[count, 2] = at, text_end, id_end
        if at == len(source.data):
            return count
        at, text_end, id_end = _line(source, at, keys, texts, text_end, ids, id_end)
        count += 1
    return _GIVE_UP
