"""A source's pieces in windows of some 50 MB: the unit in which the tokenizer samples text and `pack` fills shards."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from mallam.batching import in_groups
from mallam.inputs import Input, Piece

WINDOW_BYTES = 52 << 20
_COLUMNS = ["id", "text", "lang", "messages", "quality"]


@dataclass(frozen=True)
class Window:
    number: int
    size: int
    pieces: tuple[Piece, ...]
    only: npt.NDArray[np.bool_] | None = None
    """Which of the pieces' documents count; by default all."""

    def tables(self) -> Iterator[tuple[pa.Table, int]]:
        """Yields each piece's documents, and the number of its rows that gave none."""
        start = 0
        for piece in self.pieces:
            rows = piece.read(full=False)
            table, stop = rows.documents.select(_COLUMNS), start + len(rows.documents)
            yield table if self.only is None else table.filter(self.only[start:stop]), len(rows.skipped)
            start = stop

    def read(self) -> pa.Table:
        return pa.concat_tables(table for table, _ in self.tables())


def windows(source: Input) -> Iterator[Window]:
    groups = in_groups(((piece, piece.size) for piece in source.pieces()), WINDOW_BYTES, exceed=False)
    return (Window(number, size, tuple(pieces)) for number, (pieces, size) in enumerate(groups))
