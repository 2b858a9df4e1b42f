"""Shows what would be kept of one page, for writing a recipe. Nothing is stored."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from mallam.config import RunConfig
from mallam.config.sources import CrawlConfig, Source
from mallam.console import say
from mallam.errors import UserError
from mallam.ledger import Ledger
from mallam.readers import InputFile

from .crawl.archive import Request
from .crawl.client import Fetched, Fetcher
from .crawl.politeness import PoliteFetcher
from .crawl.scope import Scope
from .crawl.urls import normalise
from .extract.documents import Row, rows_of
from .failures import Failures, require_documents
from .sources.crawled import page_in_scope
from .sources.local import file_batches
from .stage import sources_of

_LINKS_SHOWN = 10
_DOCUMENTS_SHOWN = 20


def preview(inputs: list[str], settings: Mapping[str, Any], crawl: CrawlConfig) -> None:
    sources, files = sources_of(inputs, settings)
    failures = Failures(len(sources))
    for name, source in sources.items():
        with failures.of(name):
            if name in files:
                _show_files(name, source, files[name])
            for url in source.url:
                _show_page(url, source, crawl)
    failures.report()


def preview_in_run(urls: list[str], config: RunConfig) -> None:
    """Preview each URL with the settings of the first source that crawls its host."""
    for url in urls:
        sites = (source for source in config.sources.values() if source.kind == "site")
        source = next((site for site in sites if Scope(site).has_host(normalise(url) or "")), None)
        if source is None:
            raise UserError(f"No source of the run file crawls {url}. Give one of its addresses, or leave out -c.")
        _show_page(url, source, config.crawl)


def _show_files(name: str, source: Source, files: list[InputFile]) -> None:
    batches = (batch.read() for batch in file_batches(name, source, files))
    rows: list[Row] = next(
        (read.documents.to_pylist() + read.skipped.to_pylist() for read in batches if read.received), []
    )
    _show(rows[:_DOCUMENTS_SHOWN])
    if len(rows) > _DOCUMENTS_SHOWN:
        say("There is more. Add --out FILE to write it all.")


def _show_page(url: str, source: Source, settings: CrawlConfig) -> None:
    scope = Scope(source)
    fetched = asyncio.run(_fetch(Request(normalise(url) or url), scope, settings))
    response, found = fetched.response, fetched.findings
    following = [request.url for request in filter(None, [*found.listed, *found.links, found.next_in_series])]
    try:
        if (page := page_in_scope(response, scope)).skip or response.is_document:
            _show(rows_of([page], source))
    finally:
        say(f"A crawl would go on to {len(following):,} addresses from here.")
        for link in following[:_LINKS_SHOWN]:
            say(f"  {link}")


async def _fetch(request: Request, scope: Scope, settings: CrawlConfig) -> Fetched:
    transport = Fetcher(settings)
    fetcher = PoliteFetcher(settings.model_copy(update={"retries": 0}), transport)
    try:
        while True:
            fetched = await fetcher.fetch(request, scope, {})
            if fetched.response.reason or not fetched.response.redirect:
                return fetched
            request = fetched.findings.listed[0]
    finally:
        await transport.close()


def _show(rows: Iterable[Row]) -> None:
    rows = list(rows)
    for row in rows:
        say(f"--- {row['id']}")
        if "reason" in row:
            say(f"dropped: {row['reason']} ({row['detail']})\n")
        else:
            facts = [f"{name}: {value}" for name, value in json.loads(row["meta"] or "{}").items()]
            say("\n".join([*facts, "", row["text"], ""]))
    if all("reason" in row for row in rows):
        reasons = Counter(row["reason"] for row in rows)
        require_documents(Ledger(len(rows), dropped=reasons), next((row["detail"] for row in rows), None))
