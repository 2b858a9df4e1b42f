"""A JSON array of any size, or objects that span lines, an element at a time."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from ..config.sources import ReadOptions
from ..errors import UserError
from .block import Entry
from .fields import MAX_NESTING, field_names, parse_json
from .finding import InputFile
from .streams import MAX_ROW_BYTES, TOO_LARGE, BadRow, Stream

_SPACE = re.compile(r"[ \t\r\n]*")
_CHUNK = 1 << 20
_PARSED_WHOLE = 4 << 20


class _Cursor:
    """Walks bytes as Latin-1, which finds where a value ends without judging its encoding."""

    def __init__(self, reader: io.BufferedIOBase, name: str) -> None:
        self._reader, self._name = reader, name
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(strict=False, parse_int=len)  # int() refuses a very long number

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self.move(len(_SPACE.match(self._text, self._at)[0]))  # type: ignore[index]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def move(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def value(self, most: int | None = None) -> bytes:
        """Empty, and the cursor stays, if it has not ended within about `most` bytes."""
        while True:
            try:
                _, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.error(f"it is nested deeper than the limit of {MAX_NESTING} levels") from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if unfinished and most and len(self._text) - self._at > most:
                    return b""
                if unfinished and self._fill():
                    continue
                self.move(error.pos - self._at)
                raise self.error(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
            raw = self._text[self._at : end]
            if end < len(self._text) or not self._fill():  # a number may go on in the next chunk
                self.move(len(raw))
                return raw.encode("latin-1")

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}. Mend it: a JSON array cannot be read past a fault.")

    def _fill(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW_BYTES:
            raise self.error(TOO_LARGE)
        chunk = self._reader.read(min(max(_CHUNK, held), MAX_ROW_BYTES + 1 - held))
        if chunk:
            self._text, self._at = self._text[self._at :] + chunk.decode("latin-1"), 0
        return bool(chunk)


def _items(cursor: _Cursor, closing: str) -> Iterator[None]:
    """Stops at each item of an array or an object, for the caller to read."""
    cursor.move(1)
    while (mark := cursor.peek()) != closing:
        if not mark:
            kind = "array" if closing == "]" else "object"
            raise cursor.error(f"the {kind} is never closed, so the file may be cut short")
        yield
        if (mark := cursor.peek()) == ",":
            cursor.move(1)
        elif mark not in (closing, ""):
            raise cursor.error("a comma is missing between two elements")
    cursor.move(1)


def _elements(cursor: _Cursor) -> Iterator[tuple[str, bytes]]:
    return ((cursor.place, cursor.value()) for _ in _items(cursor, "]"))


def _long_object(cursor: _Cursor, text_field: str | None) -> Iterator[tuple[str, bytes]]:
    """The rows that it wraps, one by one, or else itself."""
    place, held, wraps = cursor.place, bytearray(), False

    def hold(piece: bytes) -> None:
        held.extend(piece)
        if len(held) > MAX_ROW_BYTES:
            raise cursor.error(TOO_LARGE)

    for _ in _items(cursor, "}"):
        hold((b"," if held else b"{") + cursor.value() + b":")
        if cursor.peek() != ":":
            raise cursor.error("a colon is missing after a key")
        cursor.move(1)
        if cursor.peek() != "[":
            hold(cursor.value())
            continue
        elements = _elements(cursor)
        first = next(elements, (place, b""))
        hold(b"[" + first[1])
        if not wraps and (wraps := bool(wrapped_rows(bytes(held) + b"]}", text_field))):
            yield first
            yield from elements
        for _, raw in elements:
            hold(b"," + raw)
        hold(b"]")
    if not wraps:
        yield place, bytes(held) + b"}"
    elif not wrapped_rows(bytes(held) + b"}", text_field):
        raise UserError(f"{place}: beside its list of rows, the object holds a text or a second list. Keep only one.")


def wrapped_rows(raw: bytes, text_field: str | None) -> list[Any] | None:
    """The rows of {"data": [...]}: an object with no text of its own and one list of objects."""
    try:
        value = parse_json(raw)
        names = field_names(tuple(value), text_field) if isinstance(value, dict) else None
    except BadRow:
        return None
    if names is None or names.text or names.messages:
        return None
    lists = [rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    return lists[0] if len(lists) == 1 and not is_turn(lists[0][0]) else None


def is_turn(value: Any) -> bool:
    """A list of these is one chat, not a list of rows."""
    keys = value.keys() if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def array_entries(file: InputFile, options: ReadOptions) -> Iterator[tuple[Entry, int]]:
    with Stream(file.path, options.encoding) as stream:
        values = _values(_Cursor(io.BufferedReader(stream), file.name), options.text_field)
        for row, (place, value, size) in enumerate(values, 1):
            yield Entry(f"{place} (row {row})", f"{file.id_prefix}:{row}", value), size


def _values(cursor: _Cursor, text_field: str | None) -> Iterator[tuple[str, Any, int]]:
    while mark := cursor.peek():
        place = cursor.place
        if mark == "[":
            yield from ((place, raw, len(raw)) for place, raw in _elements(cursor))
        elif whole := cursor.value(_PARSED_WHOLE if mark == "{" else None):
            rows = wrapped_rows(whole, text_field) or [whole]
            yield from ((place, row, len(whole) // len(rows)) for row in rows)
        else:
            yield from ((place, raw, len(raw)) for place, raw in _long_object(cursor, text_field))
