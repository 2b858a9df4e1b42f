"""A crawl's folder: its requests and responses as WARC files, from which all else can be rebuilt, and its state.

Each record is a gzip member, with the request that led to it in a header. A request that got no reply
has a metadata record. Every attempt writes files of its own, and never adds to an older one.
"""

import io
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, Literal

import xxhash

from mallam.config.sources import Source
from mallam.console import warn
from mallam.errors import UserError
from mallam.files import digest_of, write_json
from mallam.manifest import Format
from mallam.url_keys import UrlKeys

from ..pages import Page
from ..robots import page_opt_out
from .urls import normalise

Role = Literal["page", "listing", "search", "paper", "robots"]
"""A listing is a sitemap or a feed, a search is a reply of Crossref, and a paper is what that points to."""

RETRY_STATUSES = frozenset([408, 429, *range(500, 600)])
_TRANSIENT_REASONS = frozenset(["timeout", "connection_failed", "robots_unreachable", "host_closed"])
CRAWL = Format("crawl", 1)
_STATE = "crawl.json"
_DECIDE_LINKS = {"url", "sitemap", "feed", "pages", "crossref", "hosts", "include", "exclude", "max_depth"}
_FILE_BYTES = 1_000_000_000
_GZIP_START = b"\x1f\x8b\x08"
_OUR_HEADER = "Mallam-Fetch"
_TRANSFER_HEADERS = ("content-encoding", "transfer-encoding", "content-length")  # bodies are stored decoded


@dataclass(frozen=True)
class Request:
    url: str
    """It may end in a fragment, which tells two requests apart and is never sent."""
    role: Role = "page"
    depth: int = 0
    via: tuple[str, ...] = ()
    """The addresses that redirected here."""
    misses: int = 0
    """How many numbered pages failed just before this one."""
    stamp: str | None = None
    """Its last-modified date, as the sitemap or feed that lists it gives it."""
    meta: dict[str, Any] = field(default_factory=dict)

    @property
    def origin(self) -> str:
        """The address that was asked for, before any redirects."""
        return self.via[0] if self.via else self.url

    def redirected(self, target: str) -> "Request":
        return replace(self, url=target, via=(*self.via, self.url))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Request":
        return cls(**{**stored, "via": tuple(stored.get("via", ()))})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True)
class Response:
    request: Request
    status: int = 0
    """0 when there is no whole reply."""
    headers: dict[str, str] = field(default_factory=dict)
    """By lower-case name."""
    body: bytes = b""
    reason: str | None = None
    """Why this gives no page, when that is already known."""
    detail: str = ""
    is_document: bool = True
    """False for what only points elsewhere: a redirect, a sitemap, a feed or a search."""

    @property
    def ok(self) -> bool:
        return self.reason is None and 200 <= self.status < 300

    @property
    def redirect(self) -> str | None:
        if self.status in (301, 302, 303, 307, 308) and "location" in self.headers:
            return normalise(self.headers["location"], self.request.url)
        return None

    @property
    def is_transient(self) -> bool:
        """Whether it failed in a way that a retry could fix."""
        return self.reason in _TRANSIENT_REASONS or self.status in RETRY_STATUSES

    @property
    def digest(self) -> str:
        """A hash that is equal for two responses with the same content."""
        content = self.body if self.ok else f"{self.status} {self.reason} {self.redirect}".encode()
        return xxhash.xxh3_64_hexdigest(content + (page_opt_out(self.headers.items()) or "").encode())

    @property
    def page(self) -> Page:
        url, opt_out = self.request.url, page_opt_out(self.headers.items())
        return Page(url, self.body, self.headers.get("content-type", ""), url, self.request.meta, opt_out)

    def hiding(self, keys: UrlKeys) -> "Response":
        """Return it with a variable in place of each of the source's keys, wherever one occurs."""
        if not keys:
            return self
        urls = (self.request.url, *self.request.via)
        url, *via = (url if (hidden := keys.hide(url)) == url else normalise(hidden) or hidden for url in urls)
        request = replace(self.request, url=url, via=tuple(via))
        headers = {name: keys.hide(value) for name, value in self.headers.items()}
        return replace(self, request=request, headers=headers, body=keys.hide(self.body), detail=keys.hide(self.detail))


def warc_name(attempt: int, number: int) -> str:
    return f"{attempt:06d}-{number:05d}.warc.gz"


def stored_warcs(folder: Path) -> dict[str, int]:
    """Return each WARC file's size, oldest first."""
    return {path.name: path.stat().st_size for path in sorted(folder.glob("[0-9]*-[0-9]*.warc.gz"))}


def link_rules(source: Source) -> str:
    """Return a digest of the settings that decide which addresses a response leads to."""
    api = source.api and [source.api.items, source.api.next, None if source.api.text else source.api.url]
    return digest_of([source.model_dump(mode="json", include=_DECIDE_LINKS, exclude_defaults=True), api])


def _goal(source: Source, folder: Path) -> dict[str, Any]:
    goal = {"links": link_rules(source), "max_pages": source.max_pages, "warcs": stored_warcs(folder)}
    return goal | ({"permission": True} if source.permission else {})


def is_finished(source: Source, folder: Path) -> bool:
    path = folder / _STATE
    return path.exists() and bool(CRAWL.read(path)["finished"] == _goal(source, folder))


def record_state(source: Source, folder: Path, finished: bool) -> None:
    goal = _goal(source, folder) if finished else None
    write_json(folder / _STATE, CRAWL.stamped({"finished": goal}))


def to_record(response: Response) -> bytes:
    from warcio.statusandheaders import StatusAndHeaders
    from warcio.warcwriter import WARCWriter

    ours = {name: getattr(response, name) for name in ("reason", "detail", "is_document")}
    ours["request"] = response.request.to_json()
    http = None
    if response.status:
        headers = [(name, value) for name, value in response.headers.items() if name not in _TRANSFER_HEADERS]
        phrase = next((status.phrase for status in HTTPStatus if status == response.status), "Unknown")
        headers.append(("content-length", str(len(response.body))))
        http = StatusAndHeaders(f"{response.status} {phrase}", headers, protocol="HTTP/1.1")
    writer = WARCWriter(buffer := io.BytesIO(), gzip=False)
    record = writer.create_warc_record(
        response.request.url.partition("#")[0],
        "response" if http else "metadata",
        payload=io.BytesIO(response.body),
        length=len(response.body),
        http_headers=http,
        warc_headers_dict={_OUR_HEADER: json.dumps(ours)},
    )
    writer.write_record(record)
    return zlib.compress(buffer.getvalue(), 5, wbits=31)


def _from_record(content: bytes) -> Response:
    from warcio.recordloader import ArcWarcRecordLoader

    record = ArcWarcRecordLoader(verify_http=False).parse_record_stream(io.BytesIO(content), known_format="warc")
    ours, http = json.loads(record.rec_headers[_OUR_HEADER]), record.http_headers
    status, headers = (int(http.get_statuscode()), dict(http.headers)) if http else (0, {})
    return Response(Request.from_json(ours.pop("request")), status, headers, record.raw_stream.read(), **ours)


def _read_member(file: BinaryIO, start: int) -> tuple[bytes, int] | None:
    """Return the record at `start` and its end, or None if the file ends first. Damage raises zlib.error."""
    file.seek(start)
    inflater, pieces = zlib.decompressobj(wbits=31), []
    while not inflater.eof:
        if not (chunk := file.read(1 << 15)):
            return None
        pieces.append(inflater.decompress(chunk))
    return b"".join(pieces), file.tell() - len(inflater.unused_data)


def _next_member(file: BinaryIO, after: int) -> int | None:
    while True:
        file.seek(after + 1)
        chunk = file.read(1 << 16)
        if (found := chunk.find(_GZIP_START)) >= 0:
            return after + 1 + found
        if len(chunk) <= len(_GZIP_START):
            return None
        after += len(chunk) - len(_GZIP_START)


def read_records(path: Path, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int, Response]]:
    """Yield each whole record with its start and end, skipping damaged ones and a torn last one."""
    with path.open("rb") as file:
        position: int | None = start
        stop = os.fstat(file.fileno()).st_size if stop is None else stop
        while position is not None and position < stop:
            try:
                member = _read_member(file, position)
            except zlib.error:
                warn(f"{path} has a damaged record at byte {position:,}, which is skipped.")
                member = None
            if member and member[1] <= stop:
                yield position, member[1], _from_record(member[0])
            position = member[1] if member else _next_member(file, position)


def read_record(path: Path, start: int) -> Response:
    for _, _, response in read_records(path, start):
        return response
    raise UserError(f"{path} changed while it was being read. Run the same command again.")


class ArchiveWriter:
    def __init__(self, folder: Path, attempt: int) -> None:
        self._folder, self._attempt = folder, attempt
        self._file: BinaryIO | None = None
        self.sizes: dict[str, int] = {}
        """The whole records' bytes in each file written."""

    def append(self, record: bytes) -> None:
        """Write and flush the record, so that killing the process cannot lose it."""
        if self._file is None or self._file.tell() >= _FILE_BYTES:
            self.close()
            self._file = (self._folder / warc_name(self._attempt, len(self.sizes))).open("xb")
        self._file.write(record)
        self._file.flush()
        self.sizes[Path(self._file.name).name] = self._file.tell()

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self.sync()
        if self._file is not None:
            self._file.close()
        self._file = None
