"""JSONL, cut at line ends."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..config.sources import ReadOptions
from ..errors import UserError
from .block import Block, Entry, EntryBlock, Rows
from .finding import InputFile
from .plain_rows import plain_columns
from .streams import MAX_ROW_BYTES, TOO_LARGE, BadRow, Stream

_BLANK = b" \t\r\x1a\xef\xbb\xbf"  # with the byte-order marks that joined files hold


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
        if columns := plain_columns(content, bounds[:-1][filled], self.options.text_field, full):
            return self.rows_of_columns(columns, self.id_prefix, self.first_row)
        return self.rows_of(self._entries(content, bounds, filled), full)


def _ended(content: bytes) -> bytes:
    return content if content.endswith(b"\n") else content + b"\n"


def is_utf8(content: bytes) -> bool:
    offsets = pa.py_buffer(np.array([0, len(content)], np.int64))
    try:
        pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(content)]).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def line_blocks(file: InputFile, source: str, options: ReadOptions, block_bytes: int) -> Iterator[Block]:
    with Stream(file.path, options.encoding) as stream:
        reader = io.BufferedReader(stream)
        line, row, offset = 1, 1, stream.offset or 0
        for content, size in _whole_lines(reader, block_bytes):
            if content is None:
                entry = Entry(f"{file.name}, line {line}", f"{file.id_prefix}:{row}", BadRow(TOO_LARGE))
                yield EntryBlock(source, options, 0, (entry,))
                line, row = line + 1, row + 1
            elif content:
                where = content if stream.offset is None else (file.path, offset)
                yield LineBlock(source, options, size, file.name, file.id_prefix, line, row, where)
                _, filled = split_lines(_ended(content))
                line, row = line + len(filled), row + int(filled.sum())
            offset += size


def _whole_lines(reader: io.BufferedIOBase, block_bytes: int) -> Iterator[tuple[bytes | None, int]]:
    """(lines, bytes consumed). None stands for one line over the limit, which is never held whole."""
    while content := reader.read(block_bytes):
        if content.endswith(b"\n"):
            yield content, len(content)
            continue
        start = content.rfind(b"\n") + 1
        rest = reader.readline(max(MAX_ROW_BYTES + 1 - (len(content) - start), 0))
        if len(content) - start + len(rest) <= MAX_ROW_BYTES or rest.endswith(b"\n"):
            yield content + rest, len(content) + len(rest)
            continue
        yield content[:start], start
        yield None, len(content) - start + len(rest)
        while rest and not rest.endswith(b"\n"):
            rest = reader.readline(1 << 20)
            yield b"", len(rest)
