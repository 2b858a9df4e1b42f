"""Brings each source's documents up to date: crawls run in the background, and each source commits by itself."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from mallam.config import RunConfig
from mallam.console import Progress
from mallam.documents import commit_source, write_part
from mallam.errors import UserError
from mallam.executor import Executor, open_executor
from mallam.lease import Lease
from mallam.ledger import DOCUMENTS, Ledger
from mallam.output import Job, Output, Part, run_jobs
from mallam.readers.finding import plain_bytes

from .crawl.archive import stored_warcs
from .freshness import (
    crawls_folder,
    documents_folder,
    fingerprint,
    is_crawled,
    local_files,
    may_fetch,
    must_fetch,
    why_source_outdated,
)
from .outcome import Failures, first_drop, require_documents
from .sources.batch import Batch


def gather(config: RunConfig, refresh: bool) -> None:
    sources, failures = config.sources, Failures(len(config.sources))
    to_crawl = [name for name in sources if must_fetch(config, name) or (refresh and may_fetch(config, sources[name]))]
    with open_executor(config) as executor, closing(_when_ready(config, to_crawl, refresh)) as ready:
        for name, crawl_error in ready:
            with failures.of(name):
                if crawl_error:
                    raise crawl_error
                if why_source_outdated(config, name):
                    _make_documents(config, name, executor)
    failures.report()


def _when_ready(
    config: RunConfig, to_crawl: list[str], refresh: bool
) -> Generator[tuple[str, BaseException | None], None, None]:
    """The sources that need no crawl at once, and the others as their crawls end."""
    at_once = [(name, None) for name in config.sources if name not in to_crawl]
    if not to_crawl:
        yield from at_once
        return
    from .crawl.client import LocalFetcher, RayFetcher
    from .crawl.crawler import Crawler

    on_ray = config.executor.kind == "ray"
    fetcher = partial(RayFetcher, workers=config.executor.workers) if on_ray else LocalFetcher
    sources = {name: config.sources[name] for name in to_crawl}
    with Crawler(sources, crawls_folder(config), config.crawl, refresh, fetcher) as crawler:
        yield from at_once
        yield from crawler.finished()


def _make_documents(config: RunConfig, name: str, executor: Executor) -> None:
    warcs = stored_warcs(crawls_folder(config) / name)
    if is_crawled(config.sources[name]) and not warcs:
        raise UserError("nothing of it has been fetched yet. Let it crawl first, or remove it.")
    with Lease(documents_folder(config) / name) as lease:
        output = Output(lease.folder, DOCUMENTS, fingerprint(config, name, warcs), lease)
        first, batches, total = _batches(config, name, output, warcs)
        jobs = (Job(output, str(n), (n, batch), batch.size) for n, batch in enumerate(batches, first))
        with Progress(f"scrape {name}", total) as progress:
            run_jobs(_write, jobs, executor, progress)
        details = [part.details for part in output.parts.values()]
        ledger = Ledger.total(Ledger(**each["ledger"]) for each in details)
        require_documents(ledger, next((each["example"] for each in details if each["example"]), None))
        commit_source(output)


def _batches(
    config: RunConfig, name: str, output: Output, warcs: dict[str, int]
) -> tuple[int, Iterator[Batch], int | None]:
    """The number of the first batch, the batches, and their bytes in all if that is known."""
    source = config.sources[name]
    if source.kind == "dataset":
        from .sources.hub import dataset_batches

        first = next(number for number in range(len(output.parts) + 1) if str(number) not in output.parts)
        bookmark = output.parts[str(first - 1)].details["bookmark"] if first else {}
        return first, dataset_batches(name, source, bookmark), None
    if source.kind == "files":
        from .sources.local import file_batches

        files = local_files(source)
        return 0, file_batches(name, source, files), plain_bytes(files)
    from .sources.crawled import crawled_batches

    return 0, crawled_batches(name, source, crawls_folder(config) / name, warcs), None


def _write(task: tuple[int, Batch], scratch: Path) -> Part:
    number, batch = task
    rows = batch.read()
    details = {"bookmark": batch.bookmark, "example": first_drop(rows.skipped)}
    return write_part(scratch, number, rows.received, rows.documents, rows.skipped, details)
