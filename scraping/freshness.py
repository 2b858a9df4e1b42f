"""What a source's documents are made from, and whether they must be made again."""

from pathlib import Path

from mallam.config import RunConfig
from mallam.config.sources import Source
from mallam.files import content_checksums, digest_of
from mallam.hub_names import existing_folder_or_hub_name
from mallam.inputs import remembered
from mallam.ledger import DOCUMENTS
from mallam.manifest import PRUNED, Fingerprint, why_outdated
from mallam.readers import InputFile, find_files
from mallam.rules import source_in_run, wanted_fingerprint

from .crawl.archive import is_finished, stored_warcs

# These decide what is fetched or how it is cleaned and credited, not which documents the input gives.
_NOT_OF_THE_TEXT = {"path", "license", "credit", "profile", "languages", "rate", "fetch", "max_pages", "max_depth"}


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
    if (folder / PRUNED).exists() and not pruned_is_fine:
        return "it was pruned"
    return why_outdated(folder, DOCUMENTS, fingerprint(config, name))
