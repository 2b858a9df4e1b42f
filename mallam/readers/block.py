"""Cuts files into blocks, each small enough for one worker, and reads a block into documents."""

import codecs
import contextlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..batching import in_groups
from ..config.sources import ReadOptions
from ..documents import DROPPED_SCHEMA, NO_DROPS, SCHEMA, arrow_array, from_rows
from ..errors import UserError
from . import formats, kinds
from .files import (
    MAX_ROW_BYTES,
    TOO_LARGE,
    BadRow,
    InputFile,
    Skipped,
    TextFile,
    WrongKind,
    format_of,
    open_bytes,
    open_text,
    refuse_lfs_pointer,
)
from .rows import Entry, Names, no_field, parse_json, paths_of, plain_names, take_path, to_document

if TYPE_CHECKING:
    from .scanner import Scanned

BLOCK_BYTES = 16 << 20
_FILES_IN_A_BLOCK = 2000
_SMALL_FILE_BYTES = 256 << 10
_MANY_FILES = 32
_ROW_OVERHEAD = 300  # what a row costs as Python objects, however short it is
_EMPTY = {"reason": "empty", "detail": "it has no text"}
_BLANK = b" \t\r\x1a\xef\xbb\xbf"  # with the byte-order marks that joined files hold


def blocks(
    files: Iterable[InputFile],
    source: str,
    options: ReadOptions | None = None,
    block_bytes: int = BLOCK_BYTES,
    in_memory: bool = False,
    warns: bool = True,
) -> Iterator["Block"]:
    """Yields the files' rows in order, lazily. The cuts depend on the files and `block_bytes` alone.

    A block of plain JSON lines points into its file. With `in_memory` it holds them, so that they are read only once.
    """
    files, options = list(files), options or ReadOptions()
    if warns:
        kinds.warn_of_doubts(files, options)
    for number, block in enumerate(_cut(files, source, options, block_bytes, in_memory)):
        if number == 0 and isinstance(options.text_field, tuple):
            check_fields(options, block.entries())
        yield block


def _cut(
    files: list[InputFile], source: str, options: ReadOptions, block_bytes: int, in_memory: bool
) -> Iterator["Block"]:
    def shared_format(file: InputFile) -> str | None:
        format = format_of(file, options)
        is_one_of_many = len(files) > _MANY_FILES and file.size < _SMALL_FILE_BYTES
        return format if format == "text" or is_one_of_many else None

    for format, run in itertools.groupby(files, shared_format):
        if format is None:
            for file in run:
                yield from _file_blocks(file, source, options, block_bytes, in_memory)
        else:
            sized = ((file, _content_size(file, block_bytes)) for file in run)
            for group, size in in_groups(sized, block_bytes, _FILES_IN_A_BLOCK):
                folder = group[0].folder if group[0].folder == group[-1].folder else ""
                yield FileBlock(source, options, size, format, tuple(group), folder=folder)


def _file_blocks(
    file: InputFile, source: str, options: ReadOptions, block_bytes: int, in_memory: bool
) -> Iterator["Block"]:
    def grouped(entries: Iterator[Entry]) -> Iterator[Block]:
        for group, _ in in_groups(((entry, entry.size + _ROW_OVERHEAD) for entry in entries), block_bytes):
            yield EntryBlock(source, options, sum(entry.size for entry in group), tuple(group), folder=file.folder)

    format = format_of(file, options)
    if format == "parquet":
        yield from _parquet_blocks(file, source, options, block_bytes)
    elif format in ("text", "lines", "paragraphs"):
        yield from grouped(formats.text_entries(file, options))
    elif format == "mediawiki":
        from .wikipedia import dump_entries

        yield from grouped(dump_entries(file))
    else:
        with open_text(file.path, options.encoding) as opened:
            if problem := kinds.why_not_text(opened, searched=4):  # a row may hold a NUL
                raise UserError(f"{file.path} is not {format}: {problem}.")
            if format in ("csv", "unquoted_tsv"):
                yield from grouped(formats.csv_entries(file, opened, options))
            elif format == "wikiextractor" and not opened.head.startswith(b"{"):  # it also writes JSON
                yield from grouped(formats.wikiextractor_entries(file, opened))
            elif formats.has_row_a_line(opened.start(), format, options):
                yield from _line_blocks(file, opened, source, options, block_bytes, in_memory)
            else:
                yield from grouped(formats.json_entries(file, opened, options))


def _content_size(file: InputFile, enough: int) -> int:
    """Decompressed, and counted no further than `enough`. Damage is left for whoever reads the file."""
    if not file.is_compressed:
        return file.size * (4 if file.is_packed else 1)
    size = 0
    with contextlib.suppress(UserError), open_bytes(file.path) as content:
        while size < enough and (chunk := content.read(1 << 20)):
            size += len(chunk)
    return size


def check_fields(options: ReadOptions, first: Iterable[Entry]) -> None:
    """A row may lack some fields of a `text_field` list. One that all the first rows lack is misspelled."""
    unseen, example = set(paths_of(options.text_field)), None
    for entry in first if len(unseen) > 1 else ():
        with contextlib.suppress(BadRow):
            if isinstance(record := entry.record(), dict):
                unseen -= {path for path in unseen if list(take_path(dict(record), path))}
                example = example or (entry.place, record)
        if not unseen:
            return
    if example:
        raise UserError(f"{example[0]}, like the rows after it: {no_field(repr(min(unseen)), example[1])}.")


@dataclass(frozen=True)
class Rows:
    documents: pa.Table
    skipped: pa.Table
    """Rows that gave no document, with the reason: `empty`, `not_text`, `not_article` or `bad_row`."""
    skipped_at: Sequence[int] = ()
    """Their positions among all the block's rows."""

    @property
    def received(self) -> int:
        return len(self.documents) + len(self.skipped)


@dataclass(frozen=True)
class Block:
    source: str
    options: ReadOptions
    size: int
    """Roughly its bytes, decompressed."""
    folder: str = field(default="", kw_only=True)
    """What messages put before an entry's place."""

    def entries(self) -> Iterable[Entry]:
        """The rows as they are, for a caller that gives them a meaning of its own."""
        raise NotImplementedError

    def read(self, full: bool = True) -> Rows:
        """Turns the rows into documents. Without `full`, `meta` may be left empty, which is faster."""
        return self.rows_of(self.entries(), full)

    def spooled(self, path: Path) -> "Block":
        """The same block with its content kept in the scratch file `path` instead of in memory."""
        path.write_bytes(pickle.dumps(self))
        return _SpooledBlock(self.source, self.options, self.size, path)

    def as_lines(self) -> "LineBlock | None":
        """The block as JSON lines that can be copied, if it is that. Default ids and line numbers may differ."""
        return None

    def rows_of(self, entries: Iterable[Entry], full: bool = True) -> Rows:
        documents, skipped = [], {}
        for position, entry in enumerate(entries):
            document = {"id": entry.default_id, "text": "", "source": self.source}
            try:
                found = to_document(entry.record(), self.options, full)
            except BadRow as problem:
                skipped[position] = document | self._reason(entry, problem)
                continue
            document |= {column: value for column, value in found.items() if value is not None}
            if document["text"]:
                documents.append(document)
            else:
                skipped[position] = document | _EMPTY
        return Rows(from_rows(documents), from_rows(skipped.values(), DROPPED_SCHEMA), list(skipped))

    def _reason(self, entry: Entry, problem: BadRow) -> dict[str, str]:
        if isinstance(problem, Skipped):
            return {"reason": problem.reason, "detail": str(problem)}
        if self.options.skip_bad_rows:
            return {"reason": "bad_row", "detail": f"{entry.place}: {problem}"}
        remedy = " Fix it, or allow skipping with --skip-bad-rows or `skip_bad_rows: true`."
        raise UserError(f"{self.folder}{entry.place}: {problem}.{'' if isinstance(problem, WrongKind) else remedy}")

    def rows_of_columns(self, columns: dict[str, Any], id_prefix: str, first_row: int) -> Rows:
        """What `rows_of` gives, with no Python a row, for columns that already have their types."""
        text = pc.fill_null(columns["text"], "") if columns["text"].null_count else columns["text"]
        count = len(text)
        ids = columns.get("id", pa.nulls(count, pa.string()))
        columns = columns | {name: _empty_as_null(columns[name]) for name in ("url", "lang") if name in columns}
        source, prefix, colon = arrow_array([self.source, id_prefix, ":"])
        if (ids := _empty_as_null(ids)).null_count:
            numbers = arrow_array(np.arange(first_row, first_row + count)).cast(pa.string())
            ids = pc.coalesce(ids, pc.binary_join_element_wise(prefix, numbers, colon))
        columns |= {"id": ids, "source": pa.repeat(source, count), "text": text}
        table = pa.table([columns.get(f.name, pa.nulls(count, f.type)) for f in SCHEMA], schema=SCHEMA)
        empty = _is_empty(table["text"])
        if not pc.any(empty).as_py():
            return Rows(table, NO_DROPS, [])
        skipped = from_rows((row | _EMPTY for row in table.filter(empty).to_pylist()), DROPPED_SCHEMA)
        return Rows(table.filter(pc.invert(empty)), skipped, pc.indices_nonzero(empty).to_pylist())


def _is_empty(column: Any) -> Any:
    return pc.invert(pc.binary_length(column).cast(pa.bool_()))


def _empty_as_null(column: Any) -> Any:
    empty = _is_empty(column)
    return pc.if_else(empty, pa.nulls(len(column), column.type), column) if pc.any(empty).as_py() else column


@dataclass(frozen=True)
class EntryBlock(Block):
    """Rows of a format that can only be cut by reading it from the start."""

    content: tuple[Entry, ...]

    def entries(self) -> Iterable[Entry]:
        return self.content


@dataclass(frozen=True)
class FileBlock(Block):
    """Whole files of one format, which only the worker opens."""

    format: str
    files: tuple[InputFile, ...]

    def _blocks(self) -> Iterator[Block]:
        for file in self.files:
            yield from _file_blocks(file, self.source, self.options, BLOCK_BYTES, in_memory=True)

    def entries(self) -> Iterator[Entry]:
        if self.format == "text":
            return (entry for file in self.files for entry in formats.text_entries(file, self.options))
        return (entry for block in self._blocks() for entry in block.entries())

    def read(self, full: bool = True) -> Rows:
        if self.format == "text" or (self.format != "parquet" and self.size < len(self.files) << 15):
            return super().read(full)  # Arrow costs more for a tiny file than it saves
        parts = [self.rows_of([]), *(block.read(full) for block in self._blocks())]
        starts = itertools.accumulate((part.received for part in parts), initial=0)
        return Rows(
            pa.concat_tables(part.documents for part in parts),
            pa.concat_tables(part.skipped for part in parts),
            [start + at for part, start in zip(parts, starts, strict=False) for at in part.skipped_at],
        )

    def spooled(self, path: Path) -> Block:
        return self

    def as_lines(self) -> "LineBlock | None":
        found = list(self._blocks()) if self.format in ("jsonl", "json") else []
        lines = [block for block in found if isinstance(block, LineBlock)]
        if not lines or len(lines) < len(found):
            return None
        content = b"".join(block.read_bytes() for block in lines)
        return replace(lines[0], size=len(content), content=content)


@dataclass(frozen=True)
class _SpooledBlock(Block):
    path: Path

    def _load(self) -> Block:
        block: Block = pickle.loads(self.path.read_bytes())
        return block

    def entries(self) -> Iterable[Entry]:
        return self._load().entries()

    def read(self, full: bool = True) -> Rows:
        return self._load().read(full)


# JSON lines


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


def _line_blocks(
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


# Parquet


@dataclass(frozen=True)
class TableBlock(Block):
    name: str
    id_prefix: str
    first_row: int
    table: pa.Table

    def entries(self) -> Iterator[Entry]:
        try:
            records = self.table.to_pylist()
        except (OverflowError, ValueError) as error:  # such as a date after the year 9999
            place = f"{self.name}, rows {self.first_row} to {self.first_row + len(self.table) - 1}"
            raise UserError(f"{place}: a value cannot be read ({error}). Fix or remove its column.") from None
        for at, record in enumerate(records):
            too_large = self.size > MAX_ROW_BYTES and self.table.slice(at, 1).nbytes > MAX_ROW_BYTES
            row = self.first_row + at
            yield Entry(
                f"{self.name}, row {row}", f"{self.id_prefix}:{row}", BadRow(TOO_LARGE) if too_large else record
            )

    def read(self, full: bool = True) -> Rows:
        names = self._plain_columns(full)
        if names is None or self.size > MAX_ROW_BYTES:
            return super().read(full)
        columns = {column: self.table[name].cast(SCHEMA.field(column).type) for column, name in names.items()}
        return self.rows_of_columns(columns, self.id_prefix, self.first_row)

    def _plain_columns(self, full: bool) -> dict[str, str] | None:
        """Each column's name in the table, if no row needs Python's attention."""
        is_own_part = self.table.column_names in (SCHEMA.names, SCHEMA.names[:-1])  # 0.1.0 wrote no `quality`
        if is_own_part and not self.options.text_field:
            return {name: name for name in self.table.column_names}
        if (found := plain_names(tuple(self.table.column_names), self.options)) is None:
            return None
        names = {column: name for column, name in found._asdict().items() if name}
        strings = all(self.table[name].type in (pa.string(), pa.large_string()) for name in names.values())
        return names if strings and (not full or len(names) == self.table.num_columns) else None


def _parquet_blocks(file: InputFile, source: str, options: ReadOptions, block_bytes: int) -> Iterator[Block]:
    row = 1
    try:
        with pq.ParquetFile(
            file.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as parquet:
            if len(set(names := parquet.schema_arrow.names)) < len(names):
                raise UserError(f"{file.path} has two columns of one name ({', '.join(names)}). Rename one.")
            for table in _tables(parquet, block_bytes):
                table.validate(full=True)
                yield TableBlock(
                    source, options, table.nbytes, file.name, file.id_prefix, row, table, folder=file.folder
                )
                row += len(table)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        refuse_lfs_pointer(file.path)
        raise UserError(f"{file.path} is damaged from row {row} on ({error}). Copy it again.") from None


def _tables(parquet: pq.ParquetFile, block_bytes: int) -> Iterator[pa.Table]:
    """Cut by the rows' real size. A footer's sizes are those after encoding, where a repeated text counts once."""
    batches, size = [], 0
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    for batch in parquet.iter_batches(batch_size=1, use_threads=False):
        row_bytes = max(widest, batch.nbytes // max(len(batch), 1))
        parquet.reader.set_batch_size(min(block_bytes // (row_bytes + 1) + 1, 4 * len(batch) + 1, 256))
        batches.append(batch)
        size += batch.nbytes + 300 * len(batch)
        if size >= block_bytes:
            yield pa.Table.from_batches(batches).combine_chunks()
            batches, size = [], 0
    if batches:
        yield pa.Table.from_batches(batches).combine_chunks()
