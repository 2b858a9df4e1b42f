"""WARC and WET files from any crawler: a document for each response or conversion."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from warcio.archiveiterator import ArchiveIterator
from warcio.exceptions import ArchiveLoadFailed

from mallam.batching import in_groups
from mallam.config.sources import Source
from mallam.errors import UserError
from mallam.readers import InputFile, Rows
from mallam.readers.streams import Stream

from ..extract.documents import dropped, rows_of
from ..pages import Page, Skip
from .batch import Batch

MAX_RECORD_BYTES = 50_000_000
_BATCH_BYTES = 32 << 20
_BATCH_PAGES = 5000


@dataclass(frozen=True, kw_only=True)
class _Records(Batch):
    pages: list[tuple[Page, Skip | None]]

    def read(self) -> Rows:
        each = ([dropped(page, skip)] if skip else rows_of([page], self.source) for page, skip in self.pages)
        return self.tables(row for rows in each for row in rows)


def warc_batches(name: str, source: Source, files: Iterable[InputFile]) -> Iterator[Batch]:
    sized = ((found, len(found[0].body)) for file in files for found in _pages(file))
    for pages, size in in_groups(sized, _BATCH_BYTES, _BATCH_PAGES):
        yield _Records(name=name, source=source, size=size, pages=pages)


def _pages(file: InputFile) -> Iterator[tuple[Page, Skip | None]]:
    number, length = 0, 0
    with Stream(file.path) as stream:
        counted = _Counted(stream)
        try:
            records = ArchiveIterator(counted)
            for record in records:
                number += 1
                found = _page(record) if record.rec_type in ("response", "resource", "conversion") else None
                records.read_to_end()
                if record.length is None or record.raw_stream.limit:
                    raise EOFError
                length = records.offset
                yield from filter(None, [found])
            if counted.count > length + 4:
                raise EOFError
        except (ArchiveLoadFailed, EOFError, AttributeError):  # warcio's answer to headers that stop short
            raise UserError(
                f"{file.path} is cut short, or is no WARC, near record {number}. Copy or download it again."
            ) from None


class _Counted:
    """warcio ends without a word when a file stops inside a record's headers, so the bytes are counted."""

    def __init__(self, stream: Stream) -> None:
        self._reader, self.count = io.BufferedReader(stream), 0

    def read(self, size: int) -> bytes:
        chunk = self._reader.read(size)
        self.count += len(chunk)
        return chunk

    def tell(self) -> int:
        return self.count


def _page(record: Any) -> tuple[Page, Skip | None]:
    url, http = record.rec_headers.get("WARC-Target-URI", ""), record.http_headers
    status = http.get_statuscode() if http else "200"
    if not status.startswith("2"):
        return Page(url, b"", url=url), Skip(f"http_{status}" if status.isdigit() else "bad_reply", http.statusline)
    body = record.content_stream().read(MAX_RECORD_BYTES + 1)
    if len(body) > MAX_RECORD_BYTES:
        return Page(url, b"", url=url), Skip("too_large", f"more than {MAX_RECORD_BYTES:,} bytes")
    page = Page(url, body, (http or record.rec_headers).get("Content-Type", ""), url)
    return page, Skip("not_text", "it is a robots.txt") if url.endswith("/robots.txt") else None
