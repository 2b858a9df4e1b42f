"""A block is a piece of input small enough for one worker. Reading it gives documents."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..config.sources import ReadOptions
from ..documents import DROPPED_SCHEMA, SCHEMA, from_rows
from ..errors import UserError
from .fields import parse_json, to_document
from .streams import BadRow

_EMPTY = {"reason": "empty", "detail": "it has no text"}


@dataclass(frozen=True)
class Rows:
    documents: pa.Table
    skipped: pa.Table
    """Rows that gave no document, with the reason: `empty`, `not_text`, or `bad_row` where the user allows it."""
    skipped_at: Sequence[int] = ()
    """Their positions among all the block's rows."""

    @property
    def received(self) -> int:
        return len(self.documents) + len(self.skipped)


class NotText(BadRow):
    """A picture, an archive or the like, found in a folder: it is counted, and stops nothing."""


@dataclass(frozen=True)
class Entry:
    """One row, not yet understood."""

    place: str
    """The file and line, for messages."""
    default_id: str
    value: Any
    """JSON still to be parsed (bytes), a record, or the BadRow that stands in its place."""

    def record(self) -> Any:
        if isinstance(self.value, BadRow):
            raise self.value
        return parse_json(self.value) if isinstance(self.value, bytes) else self.value


@dataclass(frozen=True)
class Block:
    source: str
    options: ReadOptions
    size: int
    """Roughly its bytes, decompressed."""

    def entries(self) -> Iterable[Entry]:
        """The rows as they are, for a caller that gives them a meaning of its own."""
        raise NotImplementedError

    def read(self, full: bool = True) -> Rows:
        """Without `full`, `meta` may be left empty, which is faster."""
        return self.rows_of(self.entries(), full)

    def spooled(self, path: Path) -> "Block":
        """The same block with its content kept in the scratch file `path` instead of in memory."""
        path.write_bytes(pickle.dumps(self))
        return _SpooledBlock(self.source, self.options, self.size, path)

    def rows_of(self, entries: Iterable[Entry], full: bool = True, reshape: Callable[[Any], Any] | None = None) -> Rows:
        """`reshape` may turn each record into another, or raise BadRow."""
        documents, skipped = [], {}
        for position, entry in enumerate(entries):
            document = {"id": entry.default_id, "text": "", "source": self.source}
            try:
                record = reshape(entry.record()) if reshape else entry.record()
                found = to_document(record, self.options.text_field, full)
            except BadRow as problem:
                skipped[position] = document | self._excuse(entry, problem)
                continue
            document |= {column: value for column, value in found.items() if value is not None}
            if document["text"]:
                documents.append(document)
            else:
                skipped[position] = document | _EMPTY
        return Rows(from_rows(documents), from_rows(skipped.values(), DROPPED_SCHEMA), list(skipped))

    def _excuse(self, entry: Entry, problem: BadRow) -> dict[str, str]:
        if isinstance(problem, NotText):
            return {"reason": "not_text", "detail": str(problem)}
        if not self.options.skip_bad_rows:
            raise UserError(
                f"{entry.place}: {problem}. Mend it, or allow skipping with --skip-bad-rows or `skip_bad_rows: true`."
            )
        return {"reason": "bad_row", "detail": f"{entry.place}: {problem}"}

    def rows_of_columns(self, columns: dict[str, Any], id_prefix: str, first_row: int) -> Rows:
        """What `rows_of` gives, with no Python a row, for columns that already have their types."""
        text = pc.fill_null(columns["text"], "") if columns["text"].null_count else columns["text"]
        count = len(text)
        ids = columns.get("id", pa.nulls(count, pa.string()))
        columns = columns | {name: _empty_as_null(columns[name]) for name in ("url", "lang") if name in columns}
        if (ids := _empty_as_null(ids)).null_count:
            numbers = pa.array(np.arange(first_row, first_row + count)).cast(pa.string())
            ids = pc.coalesce(ids, pc.binary_join_element_wise(id_prefix, numbers, ":"))
        columns |= {"id": ids, "source": pa.repeat(self.source, count), "text": text}
        table = pa.table([columns.get(f.name, pa.nulls(count, f.type)) for f in SCHEMA], schema=SCHEMA)
        empty = pc.equal(pc.binary_length(table["text"]), 0)
        if not pc.any(empty).as_py():
            return Rows(table, DROPPED_SCHEMA.empty_table(), [])
        skipped = from_rows((row | _EMPTY for row in table.filter(empty).to_pylist()), DROPPED_SCHEMA)
        return Rows(table.filter(pc.invert(empty)), skipped, pc.indices_nonzero(empty).to_pylist())


def _empty_as_null(column: Any) -> Any:
    empty = pc.equal(pc.binary_length(column), 0)
    return pc.if_else(empty, None, column) if pc.any(empty).as_py() else column


@dataclass(frozen=True)
class EntryBlock(Block):
    """Rows of a format that can only be cut by reading it from the start."""

    content: tuple[Entry, ...]

    def entries(self) -> Iterable[Entry]:
        return self.content


def entry_blocks(
    sized: Iterable[tuple[Entry, int]], source: str, options: ReadOptions, block_bytes: int
) -> Iterator[Block]:
    entries, size = [], 0
    for entry, entry_size in sized:
        entries.append(entry)
        size += entry_size
        # A row costs some hundred bytes as Python objects, however short it is.
        if size + 300 * len(entries) >= block_bytes or (isinstance(entry.value, BadRow) and not options.skip_bad_rows):
            yield EntryBlock(source, options, size, tuple(entries))
            entries, size = [], 0
    if entries:
        yield EntryBlock(source, options, size, tuple(entries))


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
