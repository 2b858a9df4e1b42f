"""Text and code: a document a file, a paragraph or a line."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from ..config.sources import ReadOptions
from ..errors import UserError
from .block import Block, Entry, NotText
from .finding import InputFile
from .streams import MAX_ROW_BYTES, TOO_LARGE, BadRow, Stream, decode


@dataclass(frozen=True)
class FileBlock(Block):
    files: tuple[InputFile, ...]

    def entries(self) -> Iterator[Entry]:
        for file in self.files:
            try:
                value: str | BadRow = _text_of(file, self.options.encoding)
            except BadRow as problem:
                value = problem
            yield Entry(file.name, file.name, value)


def _open_text(file: InputFile, encoding: str | None) -> Stream:
    # A picture is not valid in the texts' encoding, so it is looked for in the bytes as they are.
    narrow = encoding is not None and not encoding.startswith(("utf-16", "utf-32"))
    stream = Stream(file.path, None if narrow else encoding)
    binary = b"\0" in stream.head[:8192] or stream.head.startswith(b"%PDF-")
    if binary or narrow:
        stream.close()
    if binary and file.in_folder:
        raise NotText("it is a binary file")
    if binary:
        raise BadRow("it is a binary file; give text, JSONL, JSON, CSV or Parquet (`mallam scrape` reads PDFs)")
    return Stream(file.path, encoding) if narrow else stream


def _text_of(file: InputFile, encoding: str | None) -> str:
    with _open_text(file, encoding) as stream:
        reader, chunks, size = io.BufferedReader(stream), [], 0
        while chunk := reader.read(1 << 20):
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_ROW_BYTES:
                raise BadRow(f"{TOO_LARGE}, or give its source `format: lines` or `format: paragraphs`")
    return decode(b"".join(chunks)).replace("\r\n", "\n")


def passage_entries(file: InputFile, options: ReadOptions) -> Iterator[tuple[Entry, int]]:
    try:
        stream = _open_text(file, options.encoding)
    except BadRow as binary:
        yield Entry(file.name, file.name, binary), 0
        return
    for count, (line, raw) in enumerate(_passages(stream, file, options), 1):
        try:
            value: str | BadRow = decode(raw).replace("\r\n", "\n").rstrip("\n")
        except BadRow as problem:
            value = problem
        yield Entry(f"{file.name}, line {line}", f"{file.name}:{count}", value), len(raw)


def _passages(stream: Stream, file: InputFile, options: ReadOptions) -> Iterator[tuple[int, bytes]]:
    """Each with the number of its first line."""
    with stream:
        reader, passage, first = io.BufferedReader(stream), bytearray(), 1
        for number, line in enumerate(iter(lambda: reader.readline(MAX_ROW_BYTES + 1), b""), 1):
            if filled := bool(line.strip()):
                first = first if passage else number
                passage += line
            if len(passage) > MAX_ROW_BYTES:
                raise UserError(f"{file.name}, line {first}: {TOO_LARGE}.")
            if passage and (options.format == "lines" or not filled):
                yield first, bytes(passage)
                passage.clear()
        if passage:
            yield first, bytes(passage)
