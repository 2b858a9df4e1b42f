"""A user's own files as pieces. JSON lines are parsed once: later passes read only the lines that they need."""

import codecs
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mallam.documents import NO_DROPS, arrow_array, text_bytes, utf8_buffers, with_column
from mallam.errors import UserError
from mallam.inputs import Input, Piece, StoredPiece
from mallam.ledger import Ledger
from mallam.readers import Block
from mallam.readers.json_lines import LineBlock, split_lines
from mallam.sinks import Result

from .disk import read_ranges
from .signatures import Places, Span
from .verdicts import Verdicts


def keyed_pieces(inputs: Sequence[Input], spool: Path) -> Iterator["KeyedPiece"]:
    """What cannot be read again in place, such as a compressed file, is kept under `spool`."""
    for index, source in enumerate(inputs):
        for number, piece in enumerate(source.pieces()):
            if isinstance(piece, StoredPiece):
                yield KeyedPiece(index, piece.entry.checksum, piece)
            else:
                assert isinstance(piece, Block)
                yield KeyedPiece(index, f"{source.digest}-{number}", piece.spooled(spool / f"block-{index}-{number}"))


@dataclass(frozen=True)
class KeyedPiece:
    source: int
    """Its source's place among the sources."""
    key: str
    """Differs whenever the documents do. It names the signature file."""
    block: Piece

    @property
    def size(self) -> int:
        return self.block.size

    def documents(self) -> tuple[pa.Table, Places]:
        content = self.block.read_bytes() if isinstance(self.block, LineBlock) else b""
        if not isinstance(self.block, LineBlock) or not (scanned := self.block.scan(content)):
            return self.block.read(full=False).documents, None
        table = pa.table({"id": scanned.ids, "text": scanned.texts})
        if not np.diff(utf8_buffers(scanned.ids)[1]).all():
            columns = {name: table[name].cast(pa.string()) for name in table.column_names}
            table = self.block.rows_of_columns(columns, self.block.id_prefix, self.block.first_row).documents
        # A last line with no newline of its own cannot be copied as it is.
        return table, scanned.line_bounds if len(content) == self.size else None

    def texts(self, wanted: NDArray[np.bool_], places: Places) -> tuple["pa.Array | pa.ChunkedArray", int]:
        if (lines := self.lines(len(wanted), places)) is None:
            return self.documents()[0]["text"].filter(arrow_array(wanted)), self.size
        content = bytes(lines.copy(wanted))
        scanned = lines.block.scan(content)
        texts = scanned.texts if scanned else lines.parse(wanted, full=False)["text"]
        return texts, self.size if places is None else len(content)

    def lines(self, documents: int, places: Places) -> "Lines | None":
        """The line of each document, or None if this is not JSONL."""
        if not isinstance(self.block, Block) or (block := self.block.as_lines()) is None:
            return None
        if places is not None:
            return Lines(block, None, places[:-1], places[1:], NO_DROPS)
        content = block.read_bytes()
        bounds, filled = split_lines(content)
        numbers, skipped = np.flatnonzero(filled), NO_DROPS
        if len(numbers) != documents:
            rows = self.block.read()
            numbers, skipped = np.delete(numbers, list(rows.skipped_at)), rows.skipped
        if len(numbers) != documents:
            raise UserError(f"{block.name} changed while it was being read. Run the command again.")
        return Lines(block, content, bounds[numbers], bounds[numbers + 1], skipped)


class SignedPiece(NamedTuple):
    piece: KeyedPiece
    span: Span

    @property
    def size(self) -> int:
        return self.piece.size


def split(verdicts: Verdicts, names: Sequence[str], as_lines: bool, signed: SignedPiece) -> Result:
    """Divides a piece into its kept documents and its dropped ones."""
    piece, span = signed
    removals = verdicts.removals(span.documents)
    stays, goes = arrow_array(removals.stays), arrow_array(removals.rows)
    if as_lines and (lines := piece.lines(len(span.rows), span.places())):
        kept, skipped = lines.copy(removals.stays), lines.skipped
        removed = with_column(lines.parse(~removals.stays, full=True), "id", span.ids().take(goes))
    else:
        rows = piece.block.read()
        kept, skipped, removed = rows.documents.filter(stays), rows.skipped, rows.documents.take(goes)
    dropped = pa.concat_tables([removals.explained(removed, names), skipped], promote_options="default")
    reasons = dict(sorted(Counter(dropped["reason"].to_pylist()).items()))
    kept_bytes = span.file.text_bytes - text_bytes(removed)
    return Result(kept, dropped, Ledger(len(span.rows) + len(skipped), int(removals.stays.sum()), kept_bytes, reasons))


@dataclass(frozen=True)
class Lines:
    block: LineBlock
    content: bytes | None
    """None if the lines need no mending, and so can go straight from the file to the output."""
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    skipped: pa.Table
    """The rows that gave no document, with their reasons."""

    def parse(self, chosen: NDArray[np.bool_], full: bool) -> pa.Table:
        """The chosen documents. Those that had no id of their own get a wrong one."""
        return replace(self.block, content=bytes(self.copy(chosen))).read(full).documents

    def copy(self, chosen: NDArray[np.bool_]) -> bytes | memoryview:
        """The chosen lines as they are, but in UTF-8 with no byte-order mark, and ended by a bare newline."""
        starts, stops = self.starts[chosen], self.stops[chosen]
        if self.content is None:
            assert not isinstance(self.block.content, bytes), "blocks are spooled"
            path, offset = self.block.content
            return read_ranges(path, starts + offset, stops + offset).data
        lines = [self.content[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        content = b"".join(lines)
        if (np.frombuffer(self.content, np.uint8)[starts] > 127).any():
            content = b"".join(line.lstrip(codecs.BOM_UTF8) for line in lines)
        return content.replace(b"\r\n", b"\n")
