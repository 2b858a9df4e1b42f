"""A block of rows, small enough for one worker, and how it is read into documents."""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..config.sources import ReadOptions
from ..documents import DROPPED_SCHEMA, NO_DROPS, SCHEMA, arrow_array, from_rows
from ..errors import UserError
from .files import BadRow, Skipped, WrongKind
from .rows import Entry, to_document

if TYPE_CHECKING:
    from .json_lines import LineBlock

ROW_OVERHEAD = 300  # what a row costs as Python objects, however short it is
_EMPTY = {"reason": "empty", "detail": "it has no text"}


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
class _SpooledBlock(Block):
    path: Path

    def _load(self) -> Block:
        block: Block = pickle.loads(self.path.read_bytes())
        return block

    def entries(self) -> Iterable[Entry]:
        return self._load().entries()

    def read(self, full: bool = True) -> Rows:
        return self._load().read(full)
