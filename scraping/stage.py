"""The scrape stage: each source becomes documents/SOURCE/ in a run, or a stretch of --out."""

import os
from collections.abc import Generator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mallam import manifest
from mallam.config import RunConfig
from mallam.config.load import validated
from mallam.config.sources import CrawlConfig, Source, is_for_other_kinds
from mallam.console import warn
from mallam.errors import UserError
from mallam.executor import Executor, local_executor, open_executor
from mallam.files import content_checksums, digest_of, expand_home
from mallam.hub_names import existing_folder_or_hub_name
from mallam.inputs import Paths, files_state, is_address, name_sources, remembered, source_files
from mallam.ledger import DOCUMENTS, Ledger, committed_sources, print_ledgers
from mallam.manifest import Fingerprint
from mallam.readers import InputFile, find_files, mostly_code, plain_bytes
from mallam.rules import source_in_run, wanted_fingerprint, with_rules
from mallam.stage import Job, Runner

from .crawl.archive import is_finished, stored_warcs

if TYPE_CHECKING:
    from mallam.sinks import Result

    from .sources.batch import Batch

# These decide what is fetched or how it is cleaned and credited, not which documents the input gives.
_NOT_OF_THE_TEXT = {"path", "license", "credit", "profile", "languages", "rate", "fetch", "max_pages", "max_depth"}


def _write_source(
    runner: Runner, name: str, source: Source, files: list[InputFile], crawl: Path, warcs: Mapping[str, int]
) -> None:
    """Writes the documents of an opened source: of its dataset, its `files`, or the `warcs` of its `crawl`."""
    first, total = 0, None
    if source.kind == "dataset":
        from .sources.hub import dataset_batches

        # Streaming again from the start is costly, so it goes on from the bookmark of the last finished batch.
        parts = runner.outputs[name].parts
        first = next(number for number in range(len(parts) + 1) if str(number) not in parts)
        batches = dataset_batches(name, source, parts[str(first - 1)].details["bookmark"] if first else {})
    elif source.kind == "files":
        from .sources.local import file_batches

        batches, total = file_batches(name, source, files), plain_bytes(files)
    else:
        from .sources.crawled import crawled_batches

        batches = crawled_batches(name, source, crawl, warcs)
    runner.write(f"scrape {name}", [Job(name, _read, batches, first)], total)


def _read(batch: "Batch") -> "Result":
    from mallam.sinks import Result

    rows = batch.read()
    example = f"{rows.skipped['id'][0]}: {rows.skipped['detail'][0]}" if len(rows.skipped) else None
    return Result.of(rows.received, rows.documents, rows.skipped, bookmark=batch.bookmark, example=example)


def _require_documents(runner: Runner, name: str) -> None:
    from .failures import require_documents

    examples = (details["example"] for details in runner.details(name))
    require_documents(runner.ledger(name), next(filter(None, examples), None))


# What a source's documents are made from, and whether they must be made again


def documents_folder(config: RunConfig) -> Path:
    return config.data_dir / "documents"


def crawls_folder(config: RunConfig) -> Path:
    return config.data_dir / "crawl"


def is_crawled(source: Source) -> bool:
    return source.kind in ("site", "papers")


def may_fetch(config: RunConfig, source: Source) -> bool:
    return is_crawled(source) and (config.crawl.fetch if source.fetch is None else source.fetch)


def must_fetch(config: RunConfig, name: str) -> bool:
    source = config.sources[name]
    finished = is_finished(source, crawls_folder(config) / name)  # which also refuses a newer format
    return may_fetch(config, source) and not finished


def local_files(source: Source) -> list[InputFile]:
    if isinstance(source.dataset, Path):
        existing_folder_or_hub_name(source.dataset)
    patterns = (source.dataset,) if isinstance(source.dataset, Path) else source.path
    return remembered(patterns, lambda: find_files(patterns, portable=True))


def fingerprint(config: RunConfig, name: str, warcs: dict[str, int] | None = None) -> Fingerprint:
    source = source_in_run(config, name)
    settings = source.model_dump(mode="json", exclude=_NOT_OF_THE_TEXT, exclude_defaults=True)
    inputs = {}
    if is_crawled(source):
        inputs["its crawl"] = digest_of(stored_warcs(crawls_folder(config) / name) if warcs is None else warcs)
    elif files := local_files(source):
        memory = documents_folder(config) / name / ".checksums"
        inputs["its input"] = remembered((memory, source.dataset, *source.path), lambda: _digest(files, memory))
        settings.pop("dataset", None)
        settings |= {"profile": "code"} if source.profile == "code" else {}  # then HTML is code, not a page
    folder = documents_folder(config) / name
    return wanted_fingerprint(config, "scrape", folder, Fingerprint(settings, inputs), source)


def _digest(files: list[InputFile], memory: Path) -> str:
    checksums = content_checksums((file.path for file in files), memory)
    return digest_of([[file.name, checksum] for file, checksum in zip(files, checksums, strict=True)])


def why_source_outdated(config: RunConfig, name: str, pruned_is_fine: bool = False) -> str | None:
    folder = documents_folder(config) / name
    if must_fetch(config, name):
        return "its crawl has not finished" if (crawls_folder(config) / name).exists() else "it has not run"
    if (folder / manifest.PRUNED).exists() and not pruned_is_fine:
        return "it was pruned"
    return manifest.why_outdated(folder, DOCUMENTS, fingerprint(config, name))


# In a run


def check(config: RunConfig) -> None:
    if not config.sources:
        raise UserError("The run file names no `sources`. Add one, such as `sources: {news: news.jsonl}`.")
    for name in config.sources:
        try:
            files = local_files(source := source_in_run(config, name))
        except UserError as error:
            raise UserError(f"sources.{name}: {error}") from None
        if own := _written_by_mallam(config, files):
            raise UserError(f"sources.{name} reads from {own}, which mallam writes. Move the files, or set `data_dir`.")
        if source.path and "profile" not in source.model_fields_set and mostly_code(files):
            raise UserError(
                f"sources.{name} is mostly programs, which the rules for prose would drop. "
                "Give it `profile: code`, or `profile: prose` if it is not code."
            )


def _written_by_mallam(config: RunConfig, files: list[InputFile]) -> Path | None:
    folders = {file.path.parent for file in files}
    own = (config.data_dir / name for name in ("documents", "clean", "dedup", "shards"))
    return next((each for each in own if any(folder.is_relative_to(each) for folder in folders)), None)


def changed_settings(config: RunConfig, name: str) -> list[str]:
    if (stored := manifest.read_manifest(documents_folder(config) / name, DOCUMENTS)) is None:
        return []
    return replace(fingerprint(config, name), inputs=stored.fingerprint.inputs).changes_since(stored.fingerprint)


def why_outdated(config: RunConfig) -> str | None:
    folder = documents_folder(config)
    if not folder.is_dir():
        return "it has not run"
    for name in config.sources:
        if reason := why_source_outdated(config, name, pruned_is_fine=(folder / manifest.PRUNED).exists()):
            return f"source {name}: {reason}"
    return manifest.why_outdated(folder, DOCUMENTS, _stage_fingerprint(config))


def run(config: RunConfig, refresh: bool = False) -> None:
    """With `refresh`, finished crawls ask their sites what is new or changed."""
    if not refresh and why_outdated(config) is None:
        return
    from mallam.sinks import FolderSink

    from .failures import Failures

    sources, failures, folder = config.sources, Failures(len(config.sources)), documents_folder(config)
    to_crawl = [name for name in sources if must_fetch(config, name) or (refresh and may_fetch(config, sources[name]))]
    with open_executor(config) as executor, closing(_as_ready(config, to_crawl, refresh)) as ready:
        for name, crawl_error in ready:
            with failures.of(name):
                if crawl_error:
                    raise crawl_error
                if why_source_outdated(config, name):
                    _run_source(config, name, executor)
    failures.report()
    with Runner(FolderSink(folder), nullcontext(executor)) as runner:
        runner.commit(sources, _stage_fingerprint(config))
    print_ledgers({name: source.ledger for name, source in (committed_sources(folder) or {}).items()})


def _as_ready(
    config: RunConfig, to_crawl: list[str], refresh: bool
) -> Generator[tuple[str, BaseException | None], None, None]:
    """Yields the sources that need no crawl at once, and the others as their crawls end in the background."""
    at_once = [(name, None) for name in config.sources if name not in to_crawl]
    if not to_crawl:
        yield from at_once
        return
    from .crawl.client import Fetcher, RayFetcher
    from .crawl.crawler import Crawler

    fetcher = partial(RayFetcher, workers=config.executor.workers) if config.executor.kind == "ray" else Fetcher
    sources = {name: config.sources[name] for name in to_crawl}
    with Crawler(sources, crawls_folder(config), config.crawl, refresh, fetcher) as crawler:
        yield from at_once
        yield from crawler.finished()


def _run_source(config: RunConfig, name: str, executor: Executor) -> None:
    """Each source has a lease of its own, so a second command can make documents while this one crawls for weeks."""
    from mallam.sinks import FolderSink

    source, crawl = source_in_run(config, name), crawls_folder(config) / name
    warcs = stored_warcs(crawl)
    if is_crawled(source) and not warcs:
        raise UserError("nothing of it has been fetched yet. Let it crawl first, or remove it.")
    with Runner(FolderSink(documents_folder(config), only=name), nullcontext(executor)) as runner:
        if runner.open(name, fingerprint(config, name, warcs)):
            _write_source(runner, name, source, local_files(source), crawl, warcs)
            _require_documents(runner, name)
            runner.commit_source(name)


def _stage_fingerprint(config: RunConfig) -> Fingerprint:
    """The sources in order, each with its committed content."""
    found = {name: manifest.read_manifest(documents_folder(config) / name, DOCUMENTS) for name in config.sources}
    inputs = {f"source {name}": inner.digest + inner.fingerprint.digest for name, inner in found.items() if inner}
    return Fingerprint({"sources": list(config.sources)}, inputs)


# Alone


def scrape(
    inputs: Paths,
    out: str | os.PathLike[str],
    *,
    contact: str | None = None,
    proxy: bool = False,
    refresh: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> Ledger:
    """Writes the documents of files, folders and sites to `out`, and what was dropped beside it.

    `settings` are keys of a source, such as `max_pages=100` or `select={"text": "div.story"}`. What is fetched
    is kept in the folder `<out>.crawl`, so the same call resumes a crawl and never repeats one.
    """
    from mallam.sinks import FileSink

    from .failures import Failures

    sources, files = sources_of(inputs, settings)
    sink = FileSink(out, (file for found in files.values() for file in found))
    folder, failures = expand_home(f"{out}.crawl"), Failures(len(sources))
    sites = {name: source for name, source in sources.items() if name not in files}
    crawl_settings = validated(CrawlConfig, {"contact": contact, "proxy": proxy})
    for name, error in _crawl_alone(sites, folder, crawl_settings, refresh):
        with failures.of(name):
            raise error
    with Runner(sink, local_executor(workers)) as runner:
        for name, source in sources.items():
            crawl, own = folder / _crawl_name(name, source), files.get(name, [])
            warcs = stored_warcs(crawl)
            state = {"its files and settings": files_state(own, source), "its crawl": digest_of(warcs)}
            runner.open(name, with_rules("scrape", Fingerprint(inputs=state)))
            _write_source(runner, name, source, own, crawl, warcs)
            with failures.of(name):
                _require_documents(runner, name)
        ledger = Ledger.total(map(runner.ledger, sources))
        if not ledger.received or (sink.out.exists() and not ledger.kept):
            failures.report()  # before an earlier result is replaced by nothing
        runner.commit(sources)
    failures.report()
    return ledger


def sources_of(inputs: Paths, settings: Mapping[str, Any]) -> tuple[dict[str, Source], dict[str, list[InputFile]]]:
    """Returns the sources that a command's arguments make, and the files of those that are not sites."""
    named = name_sources(inputs)
    local = {name: paths for name, paths in named.items() if not is_address(paths[0])}
    files, sources, is_mixed = source_files(local) if local else {}, {}, 0 < len(local) < len(named)
    for name, values in named.items():
        key, kind = ("path", "files") if name in local else ("url", "site")
        own = {each: value for each, value in settings.items() if not (is_mixed and is_for_other_kinds(each, kind))}
        if name in files or name not in local:
            sources[name] = validated(Source, {key: values, **own})
    return sources, files


def _crawl_name(name: str, source: Source) -> str:
    """Other starting addresses are another crawl, even into the same --out."""
    return f"{name}-{digest_of(sorted(source.url))[:8]}"


def _crawl_alone(
    sites: Mapping[str, Source], folder: Path, settings: CrawlConfig, refresh: bool
) -> list[tuple[str, BaseException]]:
    """Crawls the sites to their end, and returns the errors by source."""
    named = {_crawl_name(name, source): source for name, source in sites.items()}
    unfinished = {name: source for name, source in named.items() if not is_finished(source, folder / name) or refresh}
    if len(unfinished) < len(named):
        warn(f"Using the pages that {folder} holds already. --refresh asks what has changed since.")
    if not unfinished:
        return []
    from .crawl.crawler import Crawler

    with Crawler(unfinished, folder, settings, refresh) as crawler:
        return [(name.rpartition("-")[0], error) for name, error in crawler.finished() if error]
