"""Tells each file's format, and cuts the files into blocks."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator

from ..config.sources import ReadOptions
from ..errors import UserError
from .block import Block, entry_blocks
from .compression import content_size
from .fields import USUAL_TEXT_NAMES, field_names, parse_json
from .finding import ROW_FORMATS, InputFile
from .json_arrays import array_entries, is_turn, wrapped_rows
from .json_lines import line_blocks
from .parquet import parquet_blocks
from .spreadsheets import table_entries
from .streams import HEAD_BYTES, BadRow, Stream, is_windows_1252
from .whole_files import FileBlock, passage_entries

BLOCK_BYTES = 16 << 20
_FILES_IN_A_BLOCK = 2000
_STRING = rb'"(?:[^"\\\n]|\\.)*+"'


def file_format(file: InputFile, options: ReadOptions) -> str:
    """One of the values of `ReadOptions.format`, never auto."""
    if options.format != "auto":
        return options.format
    named = ROW_FORMATS.get(file.suffix, "text")
    if file.among_code and named in ("json", "csv") and not _holds_documents(file, named, options):
        return "text"
    # A suffix with a digit, as in data.jsonl.1, numbers a piece and tells nothing of its format.
    if named in ("csv", "parquet") or (named == "text" and file.in_folder and file.suffix[1:].isalpha()):
        return named
    with Stream(file.path, options.encoding if named != "text" or not file.in_folder else None) as stream:
        head = stream.head
    if named == "text":
        return _unnamed_kind(head, options.text_field, called_text=file.suffix[1:].isalpha())
    return _json_kind(head.lstrip(), named, options.text_field)


def _holds_documents(file: InputFile, named: str, options: ReadOptions) -> bool:
    """A corpus often lies beside the script that fetched it. Its first two rows have a text."""
    entries = (array_entries if named == "json" else table_entries)(file, options)
    with contextlib.suppress(BadRow, UserError):
        rows = [entry.record() for entry, _ in itertools.islice(entries, 2)]
        keyed = [row for row in rows if isinstance(row, dict)]
        texts = [row.get(field_names(tuple(row), options.text_field).text) for row in keyed]
        return [type(text) for text in texts] == [str, str]
    return False


def _unnamed_kind(head: bytes, text_field: str | None, called_text: bool) -> str:
    if head.startswith(b"PAR1") and b"\0" in head:
        return "parquet"
    if re.match(rb'\s*\[\s*\{\s*"', head):
        names = "|".join(map(re.escape, [text_field] if text_field else ["text", "messages", *USUAL_TEXT_NAMES]))
        return "json" if re.search(rf'"(?i:{names})"\s*:'.encode(), head) else "text"
    if not called_text:  # a story may well open with lines in quotes
        if re.match(rb"\s*\[\s*%s\s*[,\]]" % _STRING, head):
            return "json"
        if re.match(rb"(?:\s*%s\r?(?:\n|\Z)){2}" % _STRING, head):
            return "jsonl"
    if not re.match(rb'\s*\{[ \t]*"', head):
        return "text"
    long_first_line = len(head) >= HEAD_BYTES // 4 and b"\n" not in head.lstrip()
    return "jsonl" if long_first_line or _json_kind(head.lstrip(), "json", None) == "jsonl" else "text"


def _json_kind(head: bytes, named: str, text_field: str | None) -> str:
    """People save arrays as .jsonl and lines as .json, so the first line decides."""
    first, _, rest = head.partition(b"\n")
    try:
        value = parse_json(first)
    except BadRow:
        if first.startswith(b"[") or first.strip() == b"{":
            return "json"
        return "jsonl" if re.match(rb"(?:\{.*\}\r?(?:\n|\Z)){2}", rest) else named  # only its first row is bad
    if isinstance(value, list):
        return "jsonl" if value and is_turn(value[0]) and rest.strip() else "json"
    return "json" if not rest.strip() and wrapped_rows(first, text_field) else "jsonl"


def blocks(
    files: Iterable[InputFile], source: str, options: ReadOptions | None = None, block_bytes: int = BLOCK_BYTES
) -> Iterator[Block]:
    """The files' rows in order, lazily. The cuts depend on the files and `block_bytes` alone."""
    options = options or ReadOptions()
    small: list[InputFile] = []
    size = 0
    for file in files:
        format = file_format(file, options)
        if format == "text":
            small.append(file)
            size += content_size(file.path, block_bytes)
        if small and (format != "text" or size >= block_bytes or len(small) >= _FILES_IN_A_BLOCK):
            yield FileBlock(source, options, size, tuple(small))
            small, size = [], 0
        if format == "parquet":
            yield from parquet_blocks(file, source, options, block_bytes)
        elif format != "text":
            yield from _row_blocks(file, format, source, options, block_bytes)
    if small:
        yield FileBlock(source, options, size, tuple(small))


def _row_blocks(file: InputFile, format: str, source: str, options: ReadOptions, block_bytes: int) -> Iterator[Block]:
    if options.encoding is None and is_windows_1252(file.path):
        options = options.model_copy(update={"encoding": "cp1252"})
    if format == "jsonl":
        return line_blocks(file, source, options, block_bytes)
    entries = {"json": array_entries, "csv": table_entries}.get(format, passage_entries)(file, options)
    return entry_blocks(entries, source, options, block_bytes)
