"""Cuts text, JSON and CSV files into rows, reading them from their start."""

import ast
import contextlib
import csv
import html
import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..config.sources import ReadOptions
from ..console import without_surrogates
from ..errors import UserError
from . import kinds
from .files import (
    DELIMITERS,
    MAX_ROW_BYTES,
    TOO_LARGE,
    BadRow,
    InputFile,
    Skipped,
    TextFile,
    WrongKind,
    checked,
    open_text,
)
from .rows import (
    CHOOSE,
    MAX_NESTING,
    TURN_KEYS,
    Entry,
    TextField,
    has_chat_role,
    is_turn,
    may_be_chat,
    names_text,
    parse_json,
)

_CHUNK = 1 << 20
_PARSED_WHOLE = 4 << 20
_LINES_SEARCHED_FOR_HEADER = 50
_SPACE = re.compile(r"(?:[ \t\r\n\ufeff\x1a]+|\xef\xbb\xbf)*")  # with byte-order marks
_ROW_OR_TABLE = "set `format: jsonl` if the file is one document, or `format: json_table` if it is a table of them"

# Text


def text_entries(file: InputFile, options: ReadOptions) -> Iterator[Entry]:
    """The whole file, or each of its lines or paragraphs."""
    if remedy := kinds.how_to_convert(file, options):
        yield Entry(file.name, file.name, (Skipped if file.in_folder and file.suffix != ".php" else WrongKind)(remedy))
        return
    with open_text(file.path, options.encoding) as opened:
        if problem := kinds.why_unreadable(file, opened, options):
            yield Entry(file.name, file.name, problem)
        elif options.format in ("lines", "paragraphs"):
            for count, (line, text) in enumerate(_passages(opened, options.format == "lines"), 1):
                yield Entry(f"{file.name}, line {line}", f"{file.name}:{count}", partial(checked, text), len(text))
        else:
            text = "".join(itertools.islice(iter(partial(opened.text.read, _CHUNK), ""), (MAX_ROW_BYTES >> 20) + 1))
            too_large = BadRow(f"{TOO_LARGE}, or set `format: lines` or `format: paragraphs`")
            yield Entry(file.name, file.name, too_large if len(text) > MAX_ROW_BYTES else partial(checked, text))


def _passages(opened: TextFile, by_line: bool) -> Iterator[tuple[int, str]]:
    """Yields each line or paragraph, with the number of its first line."""
    passage, size = list[str](), 0
    for number, line in enumerate(itertools.chain(opened.lines(), [""]), 1):
        if filled := bool(line.strip(" \t\n\v\f")):
            passage.append(line)
            if (size := size + len(line)) > MAX_ROW_BYTES:
                raise UserError(f"{opened.path}, line {number + 1 - len(passage)}: {TOO_LARGE}.")
        if passage and (by_line or not filled):
            yield number + filled - len(passage), "".join(passage).rstrip("\n")
            passage, size = [], 0


# JSON


def has_row_a_line(start: str, format: str, options: ReadOptions) -> bool:
    """Whether JSON is laid out as lines, which can be cut without parsing. Both suffixes are used for both layouts."""
    first, _, rest = start.lstrip().partition("\n")
    if "\r" in first.strip():
        return False
    try:
        value = parse_json(first)
    except BadRow:
        if first.startswith("[") or first.strip() == "{":
            return False
        return format == "jsonl" or bool(re.match(r"(?:\{.*\}\r?(?:\n|\Z)){2}", rest))  # only its first row is bad
    if isinstance(value, list):
        return bool(value and is_turn(value[0]) and rest.strip())
    return bool(rest.strip()) or _whole_table(value, options) is None


def _rows_in(value: Any, text_field: TextField) -> list[Any] | None:
    """The rows of an object that is a whole table, or None if it is one row."""
    if not isinstance(value, dict) or not value:
        return None
    fields, first = list(value.values()), next(iter(value.values()))
    is_row = names_text(list(value), text_field) or may_be_chat(tuple(value))
    if all(isinstance(field, dict) for field in fields):
        if first and all(field.keys() == first.keys() for field in fields) and all(map(str.isdigit, first)):
            return [{name: field[row] for name, field in value.items()} for row in first]  # pandas' default
        if not is_row and all(names_text(list(field), text_field) for field in fields):
            return fields  # rows by id or by URL
    if value.keys() - {"index"} == {"columns", "data"} and all(isinstance(field, list) for field in fields):
        with contextlib.suppress(TypeError, ValueError):
            return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"]]
    are_columns = all(isinstance(field, list) and len(field) == len(first) for field in fields)
    if len(fields) > 1 and are_columns and first and not isinstance(first[0], dict):
        return [dict(zip(value, row, strict=True)) for row in zip(*fields, strict=True)]
    lists = [field for field in fields if isinstance(field, list) and field and isinstance(field[0], dict)]
    return lists[0] if not is_row and len(lists) == 1 and not is_turn(lists[0][0]) else None  # {"data": [...]}


def _whole_table(value: Any, options: ReadOptions) -> list[Any] | None:
    """The rows of a file that is one object. Where that could also be one row, `format` must say which."""
    text_field = options.text_field
    if (rows := _rows_in(value, text_field)) or not isinstance(value, dict) or options.format == "jsonl":
        return rows
    if not (text := next((key for key in value if names_text([key], text_field)), None)):
        return None
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items}
    for key, items in lists.items():
        holds_rows = isinstance(items[0], dict) and names_text(list(items[0]), text_field) and not is_turn(items[0])
        if holds_rows and not names_text([key], text_field):
            rows, doubt = items, f"it has both a text in '{text}' and rows with texts in '{key}'"
        elif key != text and 1 < len(items) == len(lists.get(text, ())):
            columns = [name for name, each in lists.items() if len(each) == len(items)]
            rows = [value | {name: value[name][at] for name in columns} for at in range(len(items))]
            doubt = f"'{text}' and '{key}' are lists of one length, like columns, but other fields are not"
        else:
            continue
        return rows if options.format == "json_table" else [WrongKind(f"{doubt}; {_ROW_OR_TABLE}")]
    return None


class _JsonCursor:
    """Finds where each JSON value ends, holding one at a time. ijson refuses NaN, which Python writes."""

    def __init__(self, opened: TextFile, file: InputFile) -> None:
        self._file, self._name, self.folder = opened.text, file.name, file.folder
        # Latin-1 shows where values of UTF-8 end, and gives their bytes back, at the cost of a copy.
        self._codec = "latin-1" if opened.is_utf8 else "utf-8"
        if opened.is_utf8:
            self._file.reconfigure(encoding="latin-1", newline="\n")
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(strict=False, parse_int=len)  # int() refuses a very long number

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self.move(len(_SPACE.match(self._text, self._at)[0]))  # type: ignore[index]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def move(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def value(self, most: int | None = None) -> bytes:
        """The next value. Empty, and the cursor stays, if it has not ended within about `most` characters."""
        while True:
            try:
                _, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.error(f"it is nested deeper than the limit of {MAX_NESTING} levels") from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if unfinished and most and len(self._text) - self._at > most:
                    return b""
                if unfinished and self._fill():
                    continue
                self.move(error.pos - self._at)
                raise self.error(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
            raw = self._text[self._at : end]
            if end < len(self._text) or not self._fill():  # a number may go on in the next chunk
                self.move(len(raw))
                return raw.encode(self._codec, "surrogateescape")

    def items(self, closing: str) -> Iterator[None]:
        """Stops at each item of an array or an object, for the caller to read."""
        self.move(1)
        while (mark := self.peek()) != closing:
            if not mark:
                kind = "array" if closing == "]" else "object"
                raise self.error(f"the {kind} is never closed, so the file may be cut short")
            yield
            if (mark := self.peek()) == ",":
                self.move(1)
            elif mark not in (closing, ""):
                raise self.error("a comma is missing between two elements")
        self.move(1)

    def elements(self) -> Iterator[tuple[str, bytes]]:
        return ((self.place, self.value()) for _ in self.items("]"))

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.folder}{self.place}: {problem}. Fix it: JSON cannot be read past a fault.")

    def _fill(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW_BYTES:
            raise self.error(TOO_LARGE)
        if chunk := self._file.read(min(max(_CHUNK, held), MAX_ROW_BYTES + 1 - held)):
            self._text, self._at = self._text[self._at :] + chunk, 0
        return bool(chunk)


def json_entries(file: InputFile, opened: TextFile, options: ReadOptions) -> Iterator[Entry]:
    """The rows of JSON that is not laid out as lines: arrays, objects that span lines, and whole tables."""
    for row, (place, value, size) in enumerate(_json_values(_JsonCursor(opened, file), options), 1):
        yield Entry(f"{place} (row {row})", f"{file.id_prefix}:{row}", value, size)


def _json_values(cursor: _JsonCursor, options: ReadOptions) -> Iterator[tuple[str, Any, int]]:
    is_first = True
    while mark := cursor.peek():
        place, whole = cursor.place, bytearray()
        if mark == "[":
            yield from ((place, raw, len(raw)) for place, raw in _array_rows(cursor, options.format))
        elif not (whole := bytearray(cursor.value(_PARSED_WHOLE if mark == "{" else None))):
            yield from ((place, raw, len(raw)) for place, raw in _long_object(cursor, whole, options))
        if whole:
            rows = _table(bytes(whole), options, is_alone=is_first and not cursor.peek()) or [bytes(whole)]
            yield from ((place, row, len(whole) // len(rows)) for row in rows)
        is_first = False


def _array_rows(cursor: _JsonCursor, format: str) -> Iterator[tuple[str, bytes]]:
    """Yields an array's elements, or the whole array if they are the turns of one chat."""
    elements, turn = cursor.elements(), None
    if not (first := next(elements, None)):
        return
    with contextlib.suppress(BadRow):
        turn = parse_json(first[1])
    if format == "json_table" or not (isinstance(turn, dict) and has_chat_role(turn)):
        yield from itertools.chain([first], elements)
    elif format != "jsonl" and (own := turn.keys() - TURN_KEYS):  # such as the id of each turn's chat
        raise UserError(f"{cursor.folder}{first[0]}: it is a chat's turn, but also has '{min(own)}'; {_ROW_OR_TABLE}.")
    else:
        chat = bytearray(b"[" + first[1])
        for _, raw in elements:
            chat += b"," + raw
            if len(chat) > MAX_ROW_BYTES:
                raise cursor.error(TOO_LARGE)
        yield first[0], bytes(chat) + b"]"


def _table(raw: bytes, options: ReadOptions, is_alone: bool = False) -> list[Any] | None:
    """An object with a text of its own can be a table only as the whole file: among others, it is a row."""
    with contextlib.suppress(BadRow):
        value = parse_json(raw)
        if is_alone:
            return _whole_table(value, options)
        if isinstance(value, dict) and not names_text(list(value), options.text_field):
            return _rows_in(value, options.text_field)
    return None


def _long_object(cursor: _JsonCursor, held: bytearray, options: ReadOptions) -> Iterator[tuple[str, bytes]]:
    """Yields the rows of a list that the object wraps. If it wraps none, it is left in `held`."""
    place, wraps = cursor.place, False

    def hold(piece: bytes) -> None:
        held.extend(piece)
        if len(held) > MAX_ROW_BYTES:
            raise cursor.error(f"{TOO_LARGE}, or save it as JSON lines")

    for _ in cursor.items("}"):
        hold((b"," if held else b"{") + cursor.value() + b":")
        if cursor.peek() != ":":
            raise cursor.error("a colon is missing after a key")
        cursor.move(1)
        if cursor.peek() != "[":
            hold(cursor.value())
            continue
        elements = cursor.elements()
        first = next(elements, (place, b""))
        hold(b"[" + first[1])
        if not wraps and first[1][:1] == b"{" and (wraps := bool(_table(bytes(held) + b"]}", options))):
            yield first
            yield from elements
        for _, raw in elements:
            hold(b"," + raw)
        hold(b"]")
    hold(b"}")
    if wraps and not _table(bytes(held), options):
        raise UserError(f"{cursor.folder}{place}: beside its rows, the object has a text or a second list. Keep one.")
    if wraps:
        held.clear()


# CSV


def _header_line(file: InputFile, lines: list[str], text_field: TextField) -> int:
    """Finds the header under any titles: the first line that names the text, or has several names and no values."""
    rows = [[cell for part in re.split(f"[{DELIMITERS}]", line) if (cell := part.strip('" \n'))] for line in lines]
    named = [names_text(row, text_field) for row in rows]
    headings = [len(row) > 1 and not any(map(_is_value, row)) for row in rows]
    filled = [number for number, row in enumerate(rows) if row]
    for number, below in itertools.zip_longest(filled, filled[1:]):
        if not (named[number] or headings[number]):
            continue
        if below is None or not headings[below] or rows[below] == rows[number] or named[number] > named[below]:
            return number
        is_set_off = below > number + 1 and below + 1 in filled
        is_outdone = len(rows[below]) > len(rows[number]) or (text_field and named[below])
        if is_set_off or (is_outdone and not named[number]):
            continue  # a title
        if named[number] and not text_field and "text" in rows[below] and not names_text(rows[number], "text"):
            raise UserError(f"{file.path}: the header could be line {number + 1} or line {below + 1}; {CHOOSE}.")
        return number
    return filled[0] if filled else len(lines)


def _is_value(cell: str) -> bool:
    return len(cell.split()) > 4 or bool(re.fullmatch(r"[\d\W]*\d[\d\W]*", cell))


def _dialect(header: str, is_tsv: bool) -> type[csv.Dialect]:
    """A header of one column has no separator to find, and a TSV's headings may hold commas."""
    if set(header).isdisjoint(DELIMITERS) or (is_tsv and "\t" in header):
        return csv.excel_tab if is_tsv else csv.excel
    return csv.Sniffer().sniff(header, DELIMITERS)


def csv_entries(file: InputFile, opened: TextFile, options: ReadOptions) -> Iterator[Entry]:
    """Each row under the header, as a record of strings."""
    lines = opened.lines()
    early = list(itertools.islice(lines, _LINES_SEARCHED_FOR_HEADER))
    above = _header_line(file, [line[:10_000] for line in early], options.text_field)
    if above == len(early):
        return
    is_unquoted = options.format == "unquoted_tsv"
    dialect = _dialect(early[above][:10_000], is_unquoted or file.suffix == ".tsv")
    csv.field_size_limit(MAX_ROW_BYTES)
    rows = csv.reader(
        itertools.chain(early[above:], lines),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.skipinitialspace and not early[above].endswith(" \n"),  # a padded heading
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    line, count = above + 1, 0
    may_be_unquoted = dialect.delimiter == "\t" and options.format == "auto"
    try:
        header = next(rows)
        record_of, line = _under_header(header, options.text_field), above + rows.line_num + 1
        for cells in rows:
            if may_be_unquoted and above + rows.line_num > line and _are_whole_rows(cells, len(header)):
                raise UserError(
                    f"{file.path}, line {line}: quotes join lines {line} to {above + rows.line_num}, though each has "
                    "a whole row's cells. Set `format: unquoted_tsv` if they are rows, or `format: csv` if one row."
                )
            if len(header) > 1 and cells[:1] and cells[0] in header and sorted(cells) == sorted(header):
                record_of = _under_header(cells, options.text_field)  # an appended table, perhaps in another order
            elif any(cell.strip() for cell in cells):
                count += 1
                place = f"{file.name}, line {line}"
                yield Entry(place, f"{file.id_prefix}:{count}", record_of(cells), sum(map(len, cells)))
            line = above + rows.line_num + 1
    except (csv.Error, BadRow) as error:
        remedy = "Check this row's quotes: a quoted cell ends with a quote, and doubles those inside it."
        remedy += " If quotes are part of the text, set `format: unquoted_tsv`." * (dialect.delimiter == "\t")
        raise UserError(f"{file.path}, line {line}: {error}. {remedy}") from None


def _are_whole_rows(cells: list[str], width: int) -> bool:
    """Whether each line of a row could be a row itself. A quote left in a joined cell was doubled, so it is syntax."""
    if width == 1 or any("\n" in cell and '"' in cell for cell in cells):
        return False
    lines = [line for line in "\t".join(cells).split("\n") if line]
    return len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def _under_header(header: list[str], text_field: TextField) -> Callable[[list[str]], dict[str, Any] | BadRow]:
    """Returns the function that makes a record of a row's cells."""
    titled, names = [bool(cell.strip()) for cell in header], list[str]()
    for column, name in enumerate((checked(cell).strip() for cell in header), 1):
        names.append(name if name and name not in names else f"{name or 'column'}_{column}")
    texts = [name for name in names if names_text([name], text_field)]

    def record(cells: list[str]) -> dict[str, Any] | BadRow:
        count = len(cells)
        if any(cell.strip() for cell in cells[len(names) :]) or (count == 1 and sum(titled) > 1):
            return BadRow(f"it has {count} cells under {len(names)} headings; quote text that holds a separator")
        if any(titled[count:]) and names_text([names[count - 1]], text_field):
            return BadRow(f"it ends after its text, with {count} of {len(names)} cells; quote text with a line break")
        try:
            row = {name: checked(cell) for name, kept, cell in zip(names, titled, cells, strict=False) if kept or cell}
        except BadRow as problem:
            return problem
        return row | {name: _paragraphs_in(row[name]) for name in texts if name in row}

    return record


def _paragraphs_in(cell: str) -> str | list[str]:
    """pandas and `csv` write a list of paragraphs as Python prints it."""
    if cell.startswith(("['", '["', "[]")) and cell.endswith("]"):
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            if isinstance(items := ast.literal_eval(cell), list) and all(isinstance(item, str) for item in items):
                return [without_surrogates(item) for item in items]
    return cell


# WikiExtractor


def wikiextractor_entries(file: InputFile, opened: TextFile) -> Iterator[Entry]:
    """Each `<doc>` element, without the title that its first line repeats."""
    fields, body, place = None, list[str](), file.name
    for number, line in enumerate(opened.lines(), 1):
        if fields is None and line.strip():
            fields = dict(re.findall(r'(id|url|title)="(.*?)"(?= \w+="|>$)', line))
            place = f"{file.name}, line {number}"
            if not line.startswith("<doc ") or "id" not in fields:
                raise UserError(
                    f"{file.folder}{place}: it is not WikiExtractor's <doc> element. Set the file's `format`."
                )
        elif fields is not None and line.rstrip() == "</doc>":
            text = "".join(body[html.unescape("".join(body[:1]).strip()) == html.unescape(fields.get("title", "")) :])
            yield Entry(place, fields["id"], partial(_extracted, fields, text), len(text))
            fields, body = None, []
        elif fields is not None:
            body.append(line)
    if fields is not None:
        raise UserError(f"{file.folder}{place}: its <doc> is never closed. Extract the file again.")


def _extracted(fields: dict[str, str], text: str) -> dict[str, str]:
    return {name: html.unescape(checked(value)).strip() for name, value in (fields | {"text": text}).items()}
