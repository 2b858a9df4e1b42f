"""Files on disk. Pages, PDFs and WARC files are read here, and all else by the readers that every stage uses."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from mallam.batching import in_groups
from mallam.config.sources import Source
from mallam.errors import UserError
from mallam.readers import Block, InputFile, Rows, blocks
from mallam.readers.streams import BadRow, Stream

from ..extract.documents import Row, Templates, dropped, learn_templates, rows_of
from ..pages import PAGE_TYPES, Page, Skip
from .batch import Batch
from .records import needs_reshaping, reshape, turns_of
from .warc import warc_batches

MAX_FILE_BYTES = 200_000_000
_BATCH_BYTES = 16 << 20
_BATCH_PAGES = 250


def file_batches(name: str, source: Source, files: list[InputFile]) -> Iterator[Batch]:
    for kind, run in itertools.groupby(files, key=partial(_kind, source=source)):
        if kind == "warc":
            yield from warc_batches(name, source, run)
        elif kind == "page":
            sized = ((file, file.path.stat().st_size) for file in run)
            for group, size in in_groups(sized, _BATCH_BYTES, _BATCH_PAGES):
                yield _PageFiles(name=name, source=source, size=size, files=group)
        else:
            for block in blocks(run, name, source):
                yield RowBatch(name=name, source=source, size=block.size, block=block)


def _kind(file: InputFile, source: Source) -> str:
    if source.format != "auto" or source.profile == "code":
        return "rows"
    if file.suffix in (".warc", ".wet"):
        return "warc"
    return "page" if file.suffix in PAGE_TYPES else "rows"


@dataclass(frozen=True, kw_only=True)
class RowBatch(Batch):
    block: Block

    def read(self) -> Rows:
        """Plain documents take the readers' fast way; a block with any other row is read row by row."""
        source = self.source
        if not (needs_reshaping(source) or self._starts_with_chat()):
            with contextlib.suppress(UserError):
                rows = self.block.read()
                if "bad_row" not in rows.skipped["reason"].to_pylist():
                    return rows
        return self.block.rows_of(self.block.entries(), reshape=partial(reshape, source=source))

    def _starts_with_chat(self) -> bool:
        try:
            return any(turns_of(entry.record(), self.source) for entry in itertools.islice(self.block.entries(), 1))
        except BadRow:
            return True


@dataclass(frozen=True, kw_only=True)
class _PageFiles(Batch):
    files: list[InputFile]

    def read(self) -> Rows:
        pages = [self._page(file) for file in self.files]
        templates = learn_templates(pages, self.source)
        return self.tables(row for page in pages for row in self._rows(page, templates))

    def _page(self, file: InputFile) -> Page:
        encoding = self.source.encoding if file.suffix != ".pdf" else None
        with Stream(file.path, encoding) as stream:
            chunks = iter(partial(io.BufferedReader(stream).read, 1 << 20), b"")
            body = b"".join(itertools.islice(chunks, 1 + (MAX_FILE_BYTES >> 20)))
        return Page(file.name, body, PAGE_TYPES[file.suffix])

    def _rows(self, page: Page, templates: Templates) -> Iterator[Row]:
        if len(page.body) > MAX_FILE_BYTES:
            yield dropped(page, Skip("too_large", f"more than {MAX_FILE_BYTES:,} bytes"))
        else:
            yield from rows_of([page], self.source, templates)
