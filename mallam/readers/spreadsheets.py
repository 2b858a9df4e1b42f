"""CSV and TSV as spreadsheets and scripts write them."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..config.sources import ReadOptions
from ..errors import UserError
from .block import Entry
from .fields import field_names
from .finding import InputFile
from .streams import HEAD_BYTES, MAX_ROW_BYTES, TOO_LARGE, BadRow, Stream, decode

_ROWS_SEARCHED_FOR_HEADER = 50
_DELIMITERS = [", ", ",", "; ", ";", "\t", "|"]
_DOUBLED_QUOTE = re.compile(r'(?:^|\t)"[^"\t]*""')


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    """One character, and perhaps a space that follows it as in `id, text`."""
    lines_above_header: int


def _rows(lines: Iterable[str], delimiter: str, quoted: bool = True, strict: bool = True) -> "csv.Reader":  # type: ignore[name-defined]
    csv.field_size_limit(MAX_ROW_BYTES)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter[0], skipinitialspace=len(delimiter) > 1, strict=strict, quoting=quoting
    )


def _names_text(row: list[str], text_field: str | None) -> bool:
    try:
        return field_names(tuple(row), text_field).text is not None
    except BadRow:  # two candidates: each row will say so
        return True


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _reach(row: list[str]) -> int:
    return max((column for column, cell in enumerate(row, 1) if cell.strip()), default=0)


def _text_column(row: list[str], text_field: str | None) -> int:
    return next(column for column, cell in enumerate(row) if _names_text([cell], text_field))


def _looks_like_values(rows: list[list[str]], number: int, text_field: str | None) -> bool:
    row, column = rows[number], _text_column(rows[number], text_field)
    return any(re.fullmatch(r"[\d\W]*\d[\d\W]*", cell) or len(cell.split()) > 3 for cell in row) or any(
        other != row and other[column : column + 1] == [row[column]] for other in rows[number + 1 :]
    )


def _is_data(rows: list[list[str]], number: int, text_field: str | None) -> bool:
    """Whether a row that seems to name the text only has "text" or "article" as a value, under a real header."""
    headers = [above for above in rows[:number] if _filled(above) > 1 and _reach(above) >= _reach(rows[number])]
    named = any(_names_text(header, text_field) for header in headers)
    return bool(headers) and (named or _looks_like_values(rows, number, text_field))


def _is_title(rows: list[list[str]], first: int, below: int, text_field: str | None) -> bool:
    """A title such as "Content,Berita Harian" names a text field too. An empty row sets it off from the header."""
    adjoins = not any(map(_filled, rows[first + 1 : below]))
    if not adjoins or _filled(rows[below]) < 2 or rows[below] == rows[first]:
        return False
    if _looks_like_values(rows, below, text_field):
        return False
    if below > first + 1 and any(map(_filled, rows[below + 1 : below + 2])):  # some files have every other row empty
        return True
    upper, lower = (rows[at][_text_column(rows[at], text_field)].strip() for at in (first, below))
    if lower.lower() == "text" != upper.lower():
        raise BadRow(f"the header could be the row with '{upper}' or the one with '{lower}'")
    return False


def _always_spaced(lines: list[str], delimiter: str) -> bool:
    """In the header, which is the first line, and before every unquoted cell."""
    unquoted = re.sub(r'"[^"]*"', '"', "".join(lines))
    return delimiter in lines[0] and not re.search(rf'{delimiter[0]}[^{delimiter}"\n]', unquoted)


def find_layout(head: bytes, suffix: str, text_field: str | None) -> _Layout:
    """The header is the widest early row that names a text field and is not data or, failing that, the widest."""
    lines = io.StringIO(head.decode(errors="replace").replace("\0", ""), newline=None).readlines()
    lines = lines[:-1] if len(head) >= HEAD_BYTES - 3 and len(lines) > 1 else lines
    candidates = []
    for preference, delimiter in enumerate(dict.fromkeys(["\t", *_DELIMITERS]) if suffix == ".tsv" else _DELIMITERS):
        reader = _rows(lines, delimiter, strict=False)
        read = [(row, reader.line_num) for row in itertools.islice(reader, _ROWS_SEARCHED_FOR_HEADER)]
        rows = [row for row, _ in read]
        named = [number for number, row in enumerate(rows) if _names_text(row, text_field)]
        if len(named) > 1 and _is_title(rows, named[0], named[1], text_field):
            rows[named.pop(0)] = []
        named = [number for number in named if not _is_data(rows, number, text_field)]
        for number in named or range(min(len(rows), 10)):
            if len(delimiter) > 1 and not _always_spaced(lines[read[number][1] - 1 : read[-1][1]], delimiter):
                continue
            above = read[number - 1][1] if number else 0
            short = all(len(cell) < 60 for cell in rows[number])
            candidates.append((bool(named), short, _filled(rows[number]), -above, -preference, delimiter))
    *_, above, _, delimiter = max(candidates, default=(0, 0, ","))
    return _Layout(delimiter, -above)


def _quotes_are_syntax(file: InputFile, encoding: str | None, skipped: int) -> bool:
    """Spreadsheets quote a TSV's cells; scripts often do not, and then a quote is part of the text.

    A script's file has as many tabs on every line, and some line, however late, that is no row of quoted cells.
    """
    width, unclosed = None, False
    with Stream(file.path, encoding) as stream, contextlib.suppress(csv.Error):
        for line in filter(str.strip, itertools.islice(_bounded_lines(_as_latin_1(stream)), skipped, None)):
            width = line.count("\t") if width is None else width
            fault = _quoting_fault(line)
            if fault == "stray" and not unclosed:
                return False
            if fault != "stray" and '""' in line and _DOUBLED_QUOTE.search(line):
                return True
            # In a single column or in a last line that was cut, an open quote is taken at its word.
            if line.count("\t") != width or (fault == "unclosed" and not (width and line.endswith("\n"))):
                return True
            unclosed |= fault == "unclosed"
    return not unclosed


def _quoting_fault(line: str) -> str | None:
    if line.startswith('"') or '\t"' in line:
        try:
            next(_rows([line], "\t"))
        except csv.Error as error:
            return "unclosed" if "end of data" in str(error) else "stray"
    return None


def _as_latin_1(stream: Stream) -> io.TextIOBase:
    """Latin-1 keeps the bytes as they are, so that each cell's encoding is judged on its own."""
    return io.TextIOWrapper(io.BufferedReader(stream), encoding="latin-1", newline=None)


def _unique(header: list[str]) -> list[str]:
    names: list[str] = []
    for column, cell in enumerate(header, 1):
        name = cell.strip()
        names.append(name if name and name not in names else f"{name or 'column'}_{column}")
    return names


def _record(names: list[str], titled: list[bool], cells: list[str], text_field: str | None) -> dict[str, str] | BadRow:
    if _filled(cells[len(names) :]) or (len(cells) == 1 and sum(titled) > 1):
        return BadRow(f"it has {len(cells)} cells under {len(names)} headings; quote text that holds a separator")
    if any(titled[len(cells) :]) and _names_text([names[len(cells) - 1]], text_field):
        return BadRow(f"it ends after its text, with {len(cells)} of {len(names)} cells; quote text with a line break")
    try:
        cells = [decode(cell.encode("latin-1")) for cell in cells]
    except BadRow as problem:
        return problem
    return {name: cell for name, has_title, cell in zip(names, titled, cells, strict=False) if has_title or cell}


def _bounded_lines(text: io.TextIOBase) -> Iterator[str]:
    while line := text.readline(MAX_ROW_BYTES + 1):
        if len(line) > MAX_ROW_BYTES:
            raise csv.Error(TOO_LARGE)
        yield line.removeprefix("\xef\xbb\xbf")  # the byte-order marks that joined files hold


def table_entries(file: InputFile, options: ReadOptions) -> Iterator[tuple[Entry, int]]:
    with Stream(file.path, options.encoding) as stream:
        try:
            layout = find_layout(stream.head, file.suffix, options.text_field)
        except BadRow as doubt:
            raise UserError(f"{file.name}: {doubt}. Choose with --text-field or `text_field`.") from None
        above = layout.lines_above_header
        quoted = layout.delimiter != "\t" or _quotes_are_syntax(file, options.encoding, above)
        rows = _rows(itertools.islice(_bounded_lines(_as_latin_1(stream)), above, None), layout.delimiter, quoted)
        line, count = above + 1, 0
        try:
            header: list[str] = next(rows, [])
            names = _unique([decode(cell.encode("latin-1")) for cell in header])
            titled, line = [bool(cell.strip()) for cell in header], above + rows.line_num + 1
            for cells in rows:
                if _filled(cells) and (cells != header or len(header) == 1):
                    count += 1
                    record = _record(names, titled, cells, options.text_field)
                    yield Entry(f"{file.name}, line {line}", f"{file.id_prefix}:{count}", record), sum(map(len, cells))
                line = above + rows.line_num + 1
        except (csv.Error, BadRow) as error:
            remedy = "Check this row's quotes: a quoted cell ends with a quote, and doubles those inside it."
            raise UserError(f"{file.name}, line {line}: {error}. {remedy}") from None
