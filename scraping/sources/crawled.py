"""Reads a crawl's stored responses in the order of their addresses, with the pages of each thread together."""

import itertools
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from mallam.batching import in_groups
from mallam.config.sources import Source
from mallam.readers import Rows

from ..crawl.archive import Response, read_record, read_records
from ..crawl.scope import Scope
from ..extract.documents import Row, dropped, learn_templates, rows_of
from ..extract.forums import thread_place
from ..pages import Page, Skip
from ..robots import SiteOptOuts
from . import Batch

_BATCH_BYTES = 64 << 20
_BATCH_THREADS = 2000
_TEMPLATE_SAMPLE = 400

Place = tuple[str, int]
"""A WARC file's name, and where a record starts in it."""


@dataclass(frozen=True, kw_only=True)
class _Stored(Batch):
    folder: Path
    threads: list[list[Place]]
    sites: SiteOptOuts

    def read(self) -> Rows:
        scope, drops = Scope(self.source), list[Row]()

        def pages(thread: list[Place]) -> Iterator[Page]:
            for warc, start in thread:
                response = read_record(self.folder / warc, start).hiding(self.source.url_keys)
                if skip := why_not_kept(response, scope):
                    drops.append(dropped(response.page, skip))
                else:
                    page = response.page
                    yield replace(page, opt_out=page.opt_out or self.sites.opt_out(page.id))

        sample = (thread[0] for thread in self.threads[:: max(1, len(self.threads) // _TEMPLATE_SAMPLE)])
        responses = (read_record(self.folder / warc, start) for warc, start in sample)
        templates = learn_templates((response.page for response in responses if response.ok), self.source)
        rows = [row for thread in self.threads for row in rows_of(pages(thread), self.source, templates)]
        return self.tables(rows + drops)


def why_not_kept(response: Response, scope: Scope) -> Skip | None:
    """Return why the response gives no document by the current settings, which may have narrowed since."""
    if refusal := scope.refusal(response.request):
        return refusal
    if response.reason:
        return Skip(response.reason, response.detail)
    return None if scope.keeps(response.request.url) else Skip("not_kept", "its address matches no `keep` pattern")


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
        sized = (([(row[1], row[2]) for row in group], sum(row[3] for row in group)) for group in groups)
        for threads, size in in_groups(sized, _BATCH_BYTES, _BATCH_THREADS):
            yield _Stored(name=name, source=source, size=size, folder=folder, threads=threads, sites=sites)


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
