"""Reads a source's files: pages, PDFs and WARC files here, and all else through the reader of every stage."""

import itertools
from collections.abc import Iterator
from functools import partial

from mallam.batching import in_groups
from mallam.config.sources import Source
from mallam.errors import UserError
from mallam.readers import InputFile, Rows, blocks, open_bytes
from mallam.readers.files import CODE_SUFFIXES, PAGE_SUFFIXES

from ..pages import PAGE_TYPES, Page, Skip
from .batch import Batch, extracted
from .warc import warc_batches

MAX_FILE_BYTES = 200_000_000
_BATCH_BYTES = 16 << 20
_BATCH_PAGES = 250
_SAVED_TYPES = {**PAGE_TYPES, ".php": PAGE_TYPES[".html"]}  # among saved pages, it holds what the server sent


def file_batches(name: str, source: Source, files: list[InputFile]) -> Iterator[Batch]:
    # Alone, .php files may be programs, so they are pages only where the source says that it is not code.
    suffixes = (*PAGE_SUFFIXES, ".php") if "profile" in source.model_fields_set else PAGE_SUFFIXES
    has_pages = any(file.in_folder and file.suffix in suffixes for file in files)
    for kind, run in itertools.groupby(files, key=lambda file: _kind(file, source, has_pages)):
        if kind == "warc":
            yield from warc_batches(name, source, run)
        elif kind == "page":
            for group, size in in_groups(((file, file.size) for file in run), _BATCH_BYTES, _BATCH_PAGES):
                yield Batch(partial(_read_pages, name, source, group), size)
        else:
            yield from (Batch(block.read, block.size) for block in blocks(run, name, source, in_memory=True))


def _kind(file: InputFile, source: Source, has_pages: bool) -> str:
    is_code = source.is_code if "profile" in source.model_fields_set else file.among_code
    if source.format != "auto" or is_code:
        return "rows"
    if file.suffix in (".warc", ".wet"):
        return "warc"
    return "page" if file.suffix in PAGE_TYPES or (has_pages and file.suffix in CODE_SUFFIXES) else "rows"


def _read_pages(name: str, source: Source, files: list[InputFile]) -> Rows:
    return extracted(name, source, [_page(file, source.encoding) for file in files])


def _page(file: InputFile, encoding: str | None) -> Page:
    if file.suffix not in _SAVED_TYPES:
        return Page(file.name, b"", skip=Skip("not_text", "it is a script or a style among saved pages"))
    with open_bytes(file.path) as content:  # in pieces, since one large read reserves all that it asks for
        body = b"".join(itertools.islice(iter(lambda: content.read(1 << 20), b""), 1 + (MAX_FILE_BYTES >> 20)))
    if len(body) > MAX_FILE_BYTES:
        return Page(file.name, b"", skip=Skip("too_large", f"more than {MAX_FILE_BYTES:,} bytes"))
    if encoding and file.suffix != ".pdf":
        try:
            body = body.decode(encoding).encode()
        except UnicodeError as error:
            raise UserError(f"{file.path} is not valid {encoding} ({error}). Correct `encoding`.") from None
    return Page(file.name, body, _SAVED_TYPES[file.suffix])
