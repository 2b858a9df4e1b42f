"""Reads WARC and WET files from any crawler: a document for each response or conversion of a web page."""

import contextlib
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from warcio.archiveiterator import ArchiveIterator
from warcio.bufferedreaders import BufferedReader, ChunkedDataReader
from warcio.exceptions import ArchiveLoadFailed

from mallam.batching import in_groups
from mallam.config.sources import Source
from mallam.errors import UserError
from mallam.readers import InputFile, open_bytes
from mallam.url_keys import without_keys

from ..pages import Page, Skip
from ..robots import SiteOptOuts, page_opt_out
from .batch import Batch, extracted

MAX_RECORD_BYTES = 50_000_000
_BATCH_BYTES = 32 << 20
_BATCH_PAGES = 5000
_FIRST_CHUNK = re.compile(rb"[0-9a-fA-F]+ *(?:;[^\r\n]*)?\r\n")
_LAST_CHUNK = re.compile(rb"(?:\A|\n)0+ *(?:;[^\r\n]*)?\r\n")
_ARROW_CODECS = {"br": "brotli", "zstd": "zstd"}


def warc_batches(name: str, source: Source, files: Iterable[InputFile]) -> Iterator[Batch]:
    """A site's robots.txt binds its whole batch and all later ones, since wget stores it after the first page."""
    sites = SiteOptOuts()
    sized = ((page, len(page.body)) for file in files for page in _pages(file, sites))
    for group, size in in_groups(sized, _BATCH_BYTES, _BATCH_PAGES):
        pages = [replace(page, opt_out=page.opt_out or sites.opt_out(page.id)) for page in group]
        yield Batch(partial(extracted, name, source, pages), size)


def _pages(file: InputFile, sites: SiteOptOuts) -> Iterator[Page]:
    number, length = 0, 0
    with open_bytes(file.path) as stream:
        counted = _Counted(stream)
        try:
            records = ArchiveIterator(counted)
            for record in records:
                number += 1
                found = _page(record, sites) if record.rec_type in ("response", "resource", "conversion") else None
                records.read_to_end()
                if record.length is None or record.raw_stream.limit:
                    raise EOFError
                length = records.offset
                yield from filter(None, [found])
            if counted.count > length + 4:
                raise EOFError
        except (ArchiveLoadFailed, EOFError, AttributeError):  # warcio's answer to headers that stop short
            raise UserError(
                f"{file.path} is cut short, or is not a WARC, near record {number}. Copy or download it again."
            ) from None


class _Counted:
    """Counts the bytes read, because warcio ends silently when a file stops inside a record's headers."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._reader, self.count = stream, 0

    def read(self, size: int) -> bytes:
        chunk = self._reader.read(size)
        self.count += len(chunk)
        return chunk

    def tell(self) -> int:
        return self.count


def _page(record: Any, sites: SiteOptOuts) -> Page:
    url, http = without_keys(record.rec_headers.get("WARC-Target-URI", "")), record.http_headers

    def skipped(reason: str, detail: str) -> Page:
        return Page(url, b"", url=url, skip=Skip(reason, detail))

    if not url.lower().startswith(("http://", "https://", "ftp://")):
        return skipped("not_a_page", "it is the crawler's own record, such as its log or a DNS answer")
    status = http.get_statuscode() if http else "200"
    if not status.startswith("2"):
        return skipped(f"http_{status}" if status.isdigit() else "bad_reply", http.statusline)
    body, is_whole = _body(record)
    if len(body) > MAX_RECORD_BYTES:
        return skipped("too_large", f"more than {MAX_RECORD_BYTES:,} bytes")
    if sites.is_policy(url):
        sites.read(url, body)
        return skipped("not_a_page", "it is the site's rules for crawlers")
    if status == "206" or not is_whole or record.rec_headers.get("WARC-Truncated"):
        return skipped("truncated", "the crawler stored only a part of it")
    headers = http or record.rec_headers
    return Page(url, body, headers.get("Content-Type", ""), url, opt_out=page_opt_out(headers.headers))


def _body(record: Any) -> tuple[bytes, bool]:
    """Return the body without its transfer and content encodings, and whether it reaches its end.

    Some crawlers store the body decoded but keep these headers. Few mark a body that a lost connection cut.
    """
    http = record.http_headers or {}
    names = f"{http.get('Content-Encoding', '')},{http.get('Transfer-Encoding', '')}".lower().replace("x-", "")
    codings = [name.strip() for name in names.split(",")]
    body: bytes = record.raw_stream.read(MAX_RECORD_BYTES + 1)
    if len(body) > MAX_RECORD_BYTES:
        return body, False
    length = http.get("Content-Length", "").strip()
    is_whole = any(codings) or not length.isdecimal() or len(body) >= int(length[:20])
    if "chunked" in codings and _FIRST_CHUNK.match(body):
        is_whole = bool(_LAST_CHUNK.search(body[-4096:]))
        body = ChunkedDataReader(io.BytesIO(body)).read(MAX_RECORD_BYTES + 1)
    for coding in reversed(codings):
        if coding in ("gzip", "deflate") and body.startswith((b"\x1f\x8b", b"\x78\x9c", b"\x78\xda", b"\x78\x01")):
            inflater = zlib.decompressobj(wbits=47)  # either header
            with contextlib.suppress(zlib.error):
                body = inflater.decompress(body, MAX_RECORD_BYTES + 1)
            is_whole &= inflater.eof
        elif coding == "deflate":
            body = BufferedReader(io.BytesIO(body), decomp_type=coding).read(MAX_RECORD_BYTES + 1)
        elif coding in _ARROW_CODECS:
            with contextlib.suppress(OSError):
                body = pa.input_stream(pa.py_buffer(body), _ARROW_CODECS[coding]).read(MAX_RECORD_BYTES + 1)
    return body, is_whole
