"""A batch of a source is one worker's task, and becomes one part of the source's documents."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mallam.config.sources import Source
from mallam.documents import DROPPED_SCHEMA, from_rows
from mallam.readers import Rows

from ..extract.documents import Row, learn_templates, rows_of
from ..pages import Page


class Batch(NamedTuple):
    read: Callable[[], Rows]
    size: int
    """Roughly its bytes, for the progress bar."""
    bookmark: Mapping[str, Any] = {}
    """Where the next batch starts, for a source that is costly to read again from its beginning."""


def extracted(name: str, source: Source, pages: Sequence[Page]) -> Rows:
    """Return the documents and drops of pages that each stand alone."""
    templates = learn_templates(pages, source)
    return as_tables(name, (row for page in pages for row in rows_of([page], source, templates)))


def as_tables(name: str, rows: Iterable[Row]) -> Rows:
    named = [row | {"source": name} for row in rows]
    kept = from_rows(row for row in named if "reason" not in row)
    return Rows(kept, from_rows((row for row in named if "reason" in row), DROPPED_SCHEMA))
