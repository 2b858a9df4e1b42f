"""Reads each kind of source as batches. A batch is one worker's task, and becomes one part of the source."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mallam.config.sources import Source
from mallam.documents import DROPPED_SCHEMA, from_rows
from mallam.readers import Rows

from ..extract.documents import Row


@dataclass(frozen=True, kw_only=True)
class Batch:
    name: str
    source: Source
    size: int
    """Roughly its bytes, for the progress bar."""
    bookmark: dict[str, Any] = field(default_factory=dict)
    """Where the next batch starts, for a source that is costly to read again from its beginning."""

    def read(self) -> Rows:
        raise NotImplementedError

    def tables(self, rows: Iterable[Row]) -> Rows:
        named = [row | {"source": self.name} for row in rows]
        kept = from_rows(row for row in named if "reason" not in row)
        return Rows(kept, from_rows((row for row in named if "reason" in row), DROPPED_SCHEMA))
