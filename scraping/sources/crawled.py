"""Reads a crawl's stored responses in the order of their addresses, with the pages of each thread together."""

import itertools
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from mallam.batching import in_groups
from mallam.config.sources import Source
from mallam.readers import Rows

from ..crawl.archive import Response, read_record, read_records
from ..crawl.scope import Scope
from ..extract.documents import learn_templates, rows_of
from ..extract.forums import thread_place
from ..pages import Page, Skip
from ..robots import SiteOptOuts
from .batch import Batch, as_tables

_BATCH_BYTES = 64 << 20
_BATCH_THREADS = 2000
_TEMPLATE_SAMPLE = 400

Place = tuple[Path, int]
"""A WARC file, and where a record starts in it."""


def page_in_scope(response: Response, scope: Scope) -> Page:
    """Return its page, marked if it gives no document by the current settings, which may have narrowed since."""
    skip = scope.refusal(response.request)
    if not skip and response.reason:
        skip = Skip(response.reason, response.detail)
    if not skip and not scope.keeps(response.request.url):
        skip = Skip("not_kept", "its address matches no `keep` pattern")
    return replace(response.page, skip=skip)


def _read_threads(name: str, source: Source, sites: SiteOptOuts, threads: list[list[Place]]) -> Rows:
    scope = Scope(source)

    def read(place: Place) -> Page:
        page = page_in_scope(read_record(*place).hiding(source.url_keys), scope)
        return replace(page, opt_out=page.opt_out or sites.opt_out(page.id))

    sample = threads[:: max(1, len(threads) // _TEMPLATE_SAMPLE)]
    templates = learn_templates((read(thread[0]) for thread in sample), source)
    return as_tables(name, (row for thread in threads for row in rows_of(map(read, thread), source, templates)))


def crawled_batches(name: str, source: Source, folder: Path, warcs: Mapping[str, int]) -> Iterator[Batch]:
    """Yield batches from only the given bytes of each file, so a crawler may be adding to them meanwhile."""
    sites = SiteOptOuts()
    with closing(sqlite3.connect("")) as index:  # a temporary file: memory does not grow with the crawl
        index.execute("CREATE TABLE pages (url TEXT PRIMARY KEY, thread, number, warc, start, size, ok, wanted)")
        # The newest response wins, but a failure never displaces a page.
        index.executemany(
            """INSERT INTO pages VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (url) DO UPDATE
            SET warc = excluded.warc, start = excluded.start, size = excluded.size, ok = excluded.ok,
                wanted = excluded.wanted
            WHERE excluded.ok OR NOT ok""",
            _index_rows(source, folder, warcs, sites),
        )
        rows = index.execute("SELECT thread, warc, start, size FROM pages WHERE wanted ORDER BY thread, number, url")
        groups = (list(group) for _, group in itertools.groupby(rows, key=lambda row: row[0]))
        sized = (([(folder / row[1], row[2]) for row in group], sum(row[3] for row in group)) for group in groups)
        for threads, size in in_groups(sized, _BATCH_BYTES, _BATCH_THREADS):
            yield Batch(partial(_read_threads, name, source, sites, threads), size)


def _index_rows(
    source: Source, folder: Path, warcs: Mapping[str, int], sites: SiteOptOuts
) -> Iterator[tuple[object, ...]]:
    for warc, size in warcs.items():
        for start, _, stored in read_records(folder / warc, stop=size):
            response = stored.hiding(source.url_keys)
            if response.request.role == "robots":
                sites.read(response.request.url, response.body)
                continue
            url, of_api = response.request.url, bool(source.api) and response.page.kind == "json"
            wanted = bool(source.api and source.api.text) if of_api and response.ok else response.is_document
            # The replies of an API are no thread, and as one they would all land in a single batch.
            place = (url, 0) if of_api else thread_place(url)
            yield url, *place, warc, start, len(response.body), response.ok, wanted
