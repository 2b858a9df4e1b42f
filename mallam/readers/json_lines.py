"""Blocks of JSON lines, which are cut without parsing, and parsed by Arrow where the rows are plain."""

import codecs
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from ..config.sources import ReadOptions
from ..errors import UserError
from .block import Block, EntryBlock, Rows
from .files import MAX_ROW_BYTES, TOO_LARGE, BadRow, InputFile, TextFile
from .rows import Entry, Names, parse_json, plain_names

if TYPE_CHECKING:
    from .scanner import Scanned

_BLANK = b" \t\r\x1a\xef\xbb\xbf"  # with the byte-order marks that joined files hold


@dataclass(frozen=True)
class LineBlock(Block):
    name: str
    id_prefix: str
    first_line: int
    first_row: int
    content: bytes | tuple[Path, int]
    """The lines, or the file and offset at which `size` bytes of them lie."""

    def spooled(self, path: Path) -> Block:
        if not isinstance(self.content, bytes):
            return self
        path.write_bytes(self.content)
        return replace(self, content=(path, 0))

    def as_lines(self) -> "LineBlock":
        return self

    def read_bytes(self) -> bytes:
        if isinstance(self.content, bytes):
            return _ended(self.content)
        with self.content[0].open("rb") as file:
            file.seek(self.content[1])
            content = file.read(self.size)
        if len(content) != self.size:
            raise UserError(f"{self.name} changed while it was being read. Run the command again.")
        return _ended(content)

    def entries(self) -> Iterator[Entry]:
        content = self.read_bytes()
        return self._entries(content, *split_lines(content))

    def _entries(self, content: bytes, bounds: NDArray[np.int64], filled: NDArray[np.bool_]) -> Iterator[Entry]:
        edges = bounds.tolist()
        for row, line in enumerate(np.flatnonzero(filled).tolist(), self.first_row):
            raw = content[edges[line] : edges[line + 1]].rstrip(b"\r\n")
            yield Entry(f"{self.name}, line {self.first_line + line}", f"{self.id_prefix}:{row}", raw)

    def read(self, full: bool = True) -> Rows:
        content = self.read_bytes()
        bounds, filled = split_lines(content)
        if columns := plain_columns(content, bounds[:-1][filled], self.options, full):
            return self.rows_of_columns(columns, self.id_prefix, self.first_row)
        return self.rows_of(self._entries(content, bounds, filled), full)

    def scan(self, content: bytes) -> "Scanned | None":
        """Finds only the ids and texts of these lines, three times as fast as `read`. None if they need `read`."""
        from .scanner import scan

        _, names = _first_row(content, 0, self.options)
        is_whole = content.endswith(b"\n") and is_utf8(content)
        return scan(content, names, bool(self.options.text_field)) if names and is_whole else None


def line_blocks(
    file: InputFile, opened: TextFile, source: str, options: ReadOptions, block_bytes: int, in_memory: bool
) -> Iterator[Block]:
    reader: Any = opened.text.buffer if opened.is_utf8 else opened.text
    in_place = opened.is_utf8 and not (in_memory or file.is_compressed)
    line, row, offset = 1, 1, 0
    if opened.is_utf8 and opened.head.startswith(codecs.BOM_UTF8):
        offset = len(reader.read(len(codecs.BOM_UTF8)))
    for content, size in _whole_lines(reader, block_bytes):
        if content is None:
            entry = Entry(f"{file.name}, line {line}", f"{file.id_prefix}:{row}", BadRow(TOO_LARGE))
            yield EntryBlock(source, options, 0, (entry,), folder=file.folder)
            line, row = line + 1, row + 1
        elif content:
            where = (file.path, offset) if in_place else content
            yield LineBlock(source, options, size, file.name, file.id_prefix, line, row, where, folder=file.folder)
            _, filled = split_lines(_ended(content))
            line, row = line + len(filled), row + int(filled.sum())
        offset += size


def _whole_lines(reader: Any, block_bytes: int) -> Iterator[tuple[bytes | None, int]]:
    """Yields lines in UTF-8, and the bytes consumed. None stands for one line over the limit, never held whole."""

    def utf8(piece: str | bytes) -> bytes:
        return piece.encode(errors="surrogateescape") if isinstance(piece, str) else piece

    while content := utf8(reader.read(block_bytes)):
        if content.endswith(b"\n"):
            yield content, len(content)
            continue
        start = content.rfind(b"\n") + 1
        rest = utf8(reader.readline(max(MAX_ROW_BYTES + 1 - (len(content) - start), 0)))
        if len(content) - start + len(rest) <= MAX_ROW_BYTES or rest.endswith(b"\n"):
            yield content + rest, len(content) + len(rest)
            continue
        yield content[:start], start
        yield None, len(content) - start + len(rest)
        while rest and not rest.endswith(b"\n"):
            rest = utf8(reader.readline(1 << 20))
            yield b"", len(rest)


def _line_bounds(content: bytes) -> NDArray[np.int64]:
    if content.count(b"\n", 0, 1 << 15) < 64:  # among long lines, a search for each end is several times faster
        found = [0]
        while end := content.find(b"\n", found[-1]) + 1:
            found.append(end)
        return np.array(found, np.int64)
    data = np.frombuffer(content, np.uint8)
    step = 1 << 18  # the comparison's result stays in the processor's cache
    ends = [np.flatnonzero(data[at : at + step] == 10) + (at + 1) for at in range(0, len(data), step)]
    return np.concatenate([[0], *ends]).astype(np.int64)


def split_lines(content: bytes) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Line i is `content[bounds[i]:bounds[i + 1]]`; and whether each is more than white space."""
    data = np.frombuffer(content, np.uint8)
    bounds = _line_bounds(content)
    filled = np.ones(len(bounds) - 1, bool)
    first = data[bounds[:-1]]
    for line in np.flatnonzero((first <= 32) | (first > 127)):
        filled[line] = bool(content[bounds[line] : bounds[line + 1] - 1].strip(_BLANK))
    return bounds, filled


def _ended(content: bytes) -> bytes:
    return content if content.endswith(b"\n") else content + b"\n"


def is_utf8(content: bytes) -> bool:
    offsets = pa.py_buffer(np.array([0, len(content)], np.int64))
    try:
        pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(content)]).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def _first_row(content: bytes, start: int, options: ReadOptions) -> tuple[Any, Names | None]:
    with contextlib.suppress(BadRow):
        if isinstance(first := parse_json(content[start : content.find(b"\n", start)]), dict):
            names = plain_names(tuple(first), options)
            return first, names if names and isinstance(first[names.text], str) else None
    return None, None


def plain_columns(content: bytes, starts: NDArray[np.int64], options: ReadOptions, full: bool) -> dict[str, Any] | None:
    """Has Arrow parse the lines, if each is one object shaped like the first. It then gives what Python would."""
    if not len(starts) or (np.frombuffer(content, np.uint8)[starts] != ord("{")).any():
        return None
    first, names = _first_row(content, starts[0], options)
    if names is None or names.text is None:
        return None
    wanted = {"id": names.id or "id", "url": names.url or "url", "lang": names.lang or "lang"}
    wanted = {column: name for column, name in wanted.items() if name != names.text} | {"text": names.text}
    types = dict.fromkeys(wanted.values(), pa.string())
    others = {name: _type_of(value) for name, value in first.items() if name not in types}
    if any(name.strip().lower() in Names._fields for name in others):  # it may count in a later row
        return None
    if "id" in wanted and type(first.get(wanted["id"])) is int:
        others[wanted["id"]] = pa.int64()
    if full and others:
        return None
    table = _parsed(content, types | others)
    if table is None or len(table) != len(starts) or table[names.text].null_count:
        return None
    return {column: table[name].cast(pa.string()) for column, name in wanted.items()}


def _parsed(content: bytes, types: dict[str, pa.DataType]) -> pa.Table | None:
    """Arrow is never left to infer a field: rows with ever new keys would take memory by the square."""
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # the bytes may not be UTF-8, and an escape may stand for half a pair
    except pa.ArrowException:
        return None
    return table


def _type_of(value: Any, depth: int = 0) -> pa.DataType:
    """A guess. A wrong one only fails the parse."""
    if isinstance(value, dict) and depth < 4:
        return pa.struct({name: _type_of(inner, depth + 1) for name, inner in value.items()})
    if isinstance(value, list) and depth < 4:
        return pa.list_(_type_of(value[0] if value else None, depth + 1))
    return pa.bool_() if isinstance(value, bool) else pa.float64() if isinstance(value, int | float) else pa.string()
