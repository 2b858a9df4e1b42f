"""Scraping without a run file."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from mallam.config.load import validated
from mallam.config.sources import CrawlConfig, Source, is_for_other_kinds
from mallam.console import Progress, warn
from mallam.documents import ledger_of
from mallam.errors import UserError
from mallam.executor import Executor, local_executor
from mallam.files import digest_of
from mallam.ledger import Ledger
from mallam.readers import InputFile, find_files, source_name
from mallam.writers import DocumentWriter, beside, check_out, json_lines

from .crawl.archive import is_finished, stored_warcs
from .outcome import Failures, first_drop, require_documents
from .pages import PAGE_TYPES
from .sources.batch import Batch
from .sources.local import file_batches


def scrape(
    inputs: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    contact: str | None = None,
    refresh: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> Ledger:
    """Writes the documents of files, folders and sites to `out`, and what was dropped beside it.

    `settings` are keys of a source, such as `max_pages=100` or `select={"text": "div.story"}`. What is fetched
    is kept in the folder `<out>.crawl`, so the same call resumes a crawl and never repeats one.
    """
    out = Path(out).expanduser()
    sources, files = sources_of([inputs] if isinstance(inputs, str | Path) else inputs, settings)
    check_out(out, (file.path for found in files.values() for file in found))
    folder, failures = out.with_name(f"{out.name}.crawl"), Failures(len(sources))
    sites = {name: source for name, source in sources.items() if name not in files}
    _crawl(sites, folder, validated(CrawlConfig, {"contact": contact}), refresh, failures)
    ledgers = []
    with (
        local_executor(workers) as executor,
        DocumentWriter(out) as kept,
        DocumentWriter(beside(out, "dropped")) as drops,
    ):
        for name, source in sources.items():
            batches = file_batches(name, source, files[name]) if name in files else _stored(name, source, folder)
            ledger, example = _write(name, batches, executor, kept, drops)
            ledgers.append(ledger)
            with failures.of(name):
                require_documents(ledger, example)
        if not any(ledger.received for ledger in ledgers) or (out.exists() and not any(each.kept for each in ledgers)):
            failures.report()  # before an earlier result is replaced by nothing
    failures.report()
    return Ledger.total(ledgers)


def is_address(given: str | Path) -> bool:
    return bool(re.match(r"\w+://", str(given)))


def sources_of(
    inputs: Iterable[str | Path], settings: Mapping[str, Any]
) -> tuple[dict[str, Source], dict[str, list[InputFile]]]:
    """A source for each host and for each file or folder, and the files of each. Single pages are one source."""
    starts: dict[tuple[str, str], list[str]] = defaultdict(list)
    for given in map(str, inputs):
        if is_address(given):
            starts["url", source_name(re.split(r"[/?#]", given)[2].removeprefix("www."))].append(given)
        else:
            is_page = InputFile(Path(given), given).suffix in PAGE_TYPES
            starts["path", "pages" if is_page else source_name(given)].append(given)
    sources, files = {}, {}
    mixed = len({key for key, _ in starts}) > 1
    for (key, name), values in starts.items():
        name += "_" * (name in sources)
        own = {
            k: v
            for k, v in settings.items()
            if not (mixed and is_for_other_kinds(k, "site" if key == "url" else "files"))
        }
        sources[name] = validated(Source, {key: values, **own})
        if key == "path":
            files[name] = find_files(values)
    if not sources:
        raise UserError("Name at least one file, folder or address.")
    return sources, files


def _crawl_name(name: str, source: Source) -> str:
    """Other starting addresses are another crawl, even into the same --out."""
    return f"{name}-{digest_of(sorted(source.url))[:8]}"


def _crawl(sites: dict[str, Source], folder: Path, settings: CrawlConfig, refresh: bool, failures: Failures) -> None:
    named = {_crawl_name(name, source): source for name, source in sites.items()}
    unfinished = {name: source for name, source in named.items() if not is_finished(source, folder / name) or refresh}
    if len(unfinished) < len(named):
        warn(f"Using the pages that {folder} holds already. --refresh asks what has changed since.")
    if unfinished:
        from .crawl.crawler import Crawler

        with Crawler(unfinished, folder, settings, refresh) as crawler:
            for name, error in crawler.finished():
                with failures.of(name.rpartition("-")[0]):
                    if error:
                        raise error


def _stored(name: str, source: Source, folder: Path) -> Iterator[Batch]:
    from .sources.crawled import crawled_batches

    folder /= _crawl_name(name, source)
    return crawled_batches(name, source, folder, stored_warcs(folder))


@dataclass(frozen=True)
class _Result:
    kept: pa.Table | bytes
    dropped: pa.Table
    ledger: Ledger
    size: int


def _read(batch: Batch, as_lines: bool) -> _Result:
    rows = batch.read()
    ledger = ledger_of(rows.received, rows.documents, rows.skipped)
    return _Result(json_lines(rows.documents) if as_lines else rows.documents, rows.skipped, ledger, batch.size)


def _write(
    name: str, batches: Iterator[Batch], executor: Executor, kept: DocumentWriter, drops: DocumentWriter
) -> tuple[Ledger, str | None]:
    ledger, example = Ledger(), None
    with Progress(f"scrape {name}") as progress:
        for result in executor.map(partial(_read, as_lines=kept.takes_lines), batches):
            if isinstance(result.kept, bytes):
                kept.write_lines(result.kept)
            else:
                kept.write(result.kept)
            drops.write(result.dropped)
            ledger, example = Ledger.total([ledger, result.ledger]), example or first_drop(result.dropped)
            progress.advance(result.size)
    return ledger, example
