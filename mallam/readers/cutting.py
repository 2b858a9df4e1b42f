"""Cuts files into blocks, each file by its format, and small files several to a block."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from ..batching import in_groups
from ..config.sources import ReadOptions
from ..errors import UserError
from . import formats, kinds
from .block import ROW_OVERHEAD, Block, EntryBlock, Rows
from .files import BadRow, InputFile, format_of, open_bytes, open_text
from .json_lines import LineBlock, line_blocks
from .parquet import parquet_blocks
from .rows import Entry, no_field, paths_of, take_path

BLOCK_BYTES = 16 << 20
_FILES_IN_A_BLOCK = 2000
_SMALL_FILE_BYTES = 256 << 10
_MANY_FILES = 32


def blocks(
    files: Iterable[InputFile],
    source: str,
    options: ReadOptions | None = None,
    block_bytes: int = BLOCK_BYTES,
    in_memory: bool = False,
    warns: bool = True,
) -> Iterator["Block"]:
    """Yields the files' rows in order, lazily. The cuts depend on the files and `block_bytes` alone.

    A block of plain JSON lines points into its file. With `in_memory` it holds them, so that they are read only once.
    """
    files, options = list(files), options or ReadOptions()
    if warns:
        kinds.warn_of_doubts(files, options)
    for number, block in enumerate(_cut(files, source, options, block_bytes, in_memory)):
        if number == 0 and isinstance(options.text_field, tuple):
            check_fields(options, block.entries())
        yield block


def _cut(
    files: list[InputFile], source: str, options: ReadOptions, block_bytes: int, in_memory: bool
) -> Iterator["Block"]:
    def shared_format(file: InputFile) -> str | None:
        format = format_of(file, options)
        is_one_of_many = len(files) > _MANY_FILES and file.size < _SMALL_FILE_BYTES
        return format if format == "text" or is_one_of_many else None

    for format, run in itertools.groupby(files, shared_format):
        if format is None:
            for file in run:
                yield from _file_blocks(file, source, options, block_bytes, in_memory)
        else:
            sized = ((file, _content_size(file, block_bytes)) for file in run)
            for group, size in in_groups(sized, block_bytes, _FILES_IN_A_BLOCK):
                folder = group[0].folder if group[0].folder == group[-1].folder else ""
                yield FileBlock(source, options, size, format, tuple(group), folder=folder)


def _file_blocks(
    file: InputFile, source: str, options: ReadOptions, block_bytes: int, in_memory: bool
) -> Iterator["Block"]:
    def grouped(entries: Iterator[Entry]) -> Iterator[Block]:
        for group, _ in in_groups(((entry, entry.size + ROW_OVERHEAD) for entry in entries), block_bytes):
            yield EntryBlock(source, options, sum(entry.size for entry in group), tuple(group), folder=file.folder)

    format = format_of(file, options)
    if format == "parquet":
        yield from parquet_blocks(file, source, options, block_bytes)
    elif format in ("text", "lines", "paragraphs"):
        yield from grouped(formats.text_entries(file, options))
    elif format == "mediawiki":
        from .wikipedia import dump_entries

        yield from grouped(dump_entries(file))
    else:
        with open_text(file.path, options.encoding) as opened:
            if problem := kinds.why_not_text(opened, searched=4):  # a row may hold a NUL
                raise UserError(f"{file.path} is not {format}: {problem}.")
            if format in ("csv", "unquoted_tsv"):
                yield from grouped(formats.csv_entries(file, opened, options))
            elif format == "wikiextractor" and not opened.head.startswith(b"{"):  # it also writes JSON
                yield from grouped(formats.wikiextractor_entries(file, opened))
            elif formats.has_row_a_line(opened.start(), format, options):
                yield from line_blocks(file, opened, source, options, block_bytes, in_memory)
            else:
                yield from grouped(formats.json_entries(file, opened, options))


def _content_size(file: InputFile, enough: int) -> int:
    """Decompressed, and counted no further than `enough`. Damage is left for whoever reads the file."""
    if not file.is_compressed:
        return file.size * (4 if file.is_packed else 1)
    size = 0
    with contextlib.suppress(UserError), open_bytes(file.path) as content:
        while size < enough and (chunk := content.read(1 << 20)):
            size += len(chunk)
    return size


def check_fields(options: ReadOptions, first: Iterable[Entry]) -> None:
    """A row may lack some fields of a `text_field` list. One that all the first rows lack is misspelled."""
    unseen, example = set(paths_of(options.text_field)), None
    for entry in first if len(unseen) > 1 else ():
        with contextlib.suppress(BadRow):
            if isinstance(record := entry.record(), dict):
                unseen -= {path for path in unseen if list(take_path(dict(record), path))}
                example = example or (entry.place, record)
        if not unseen:
            return
    if example:
        raise UserError(f"{example[0]}, like the rows after it: {no_field(repr(min(unseen)), example[1])}.")


@dataclass(frozen=True)
class FileBlock(Block):
    """Whole files of one format, which only the worker opens."""

    format: str
    files: tuple[InputFile, ...]

    def _blocks(self) -> Iterator[Block]:
        for file in self.files:
            yield from _file_blocks(file, self.source, self.options, BLOCK_BYTES, in_memory=True)

    def entries(self) -> Iterator[Entry]:
        if self.format == "text":
            return (entry for file in self.files for entry in formats.text_entries(file, self.options))
        return (entry for block in self._blocks() for entry in block.entries())

    def read(self, full: bool = True) -> Rows:
        if self.format == "text" or (self.format != "parquet" and self.size < len(self.files) << 15):
            return super().read(full)  # Arrow costs more for a tiny file than it saves
        parts = [self.rows_of([]), *(block.read(full) for block in self._blocks())]
        starts = itertools.accumulate((part.received for part in parts), initial=0)
        return Rows(
            pa.concat_tables(part.documents for part in parts),
            pa.concat_tables(part.skipped for part in parts),
            [start + at for part, start in zip(parts, starts, strict=False) for at in part.skipped_at],
        )

    def spooled(self, path: Path) -> Block:
        return self

    def as_lines(self) -> LineBlock | None:
        found = list(self._blocks()) if self.format in ("jsonl", "json") else []
        lines = [block for block in found if isinstance(block, LineBlock)]
        if not lines or len(lines) < len(found):
            return None
        content = b"".join(block.read_bytes() for block in lines)
        return replace(lines[0], size=len(content), content=content)
