"""Recognises files that cannot be read as they are or as their names say, and gives the remedy. It parses nothing."""

import itertools
import re

from ..config.sources import ReadOptions
from ..console import warn
from ..errors import UserError
from .files import (
    CODE_SUFFIXES,
    COMPRESSIONS,
    DELIMITERS,
    PAGE_SUFFIXES,
    BadRow,
    InputFile,
    Skipped,
    TextFile,
    WrongKind,
    format_of,
    open_text,
)
from .rows import names_text

_SCRAPE = "turn it into documents with `mallam scrape` first"
_SUBTITLES = (".srt", ".vtt", ".sbv", ".ass", ".ssa")
_HOW_TO_CONVERT = {
    suffix: remedy
    for suffixes, remedy in {
        ".xlsx .xlsm .xls .ods": "it is a spreadsheet; save it as CSV in UTF-8",
        ".docx .odt .epub .rtf": "it is a formatted document; convert it, as with `pandoc FILE -t plain -o FILE.txt`",
        ".doc .pptx .ppt": "it is an Office document; save it as plain text or PDF",
        ".zip .7z .rar": "it is an archive; unpack it, as with `unzip`, and name the folder",
        ".tar .tgz": "it is a tar archive; unpack it with `tar -xf`, and name the folder",
        ".arrow .feather .pkl .pickle .sqlite .sqlite3 .db": "it is a binary table; save it as Parquet or JSON lines",
        ".lz4 .br .lzma": "its compression is not supported; decompress it",
        ".ipynb": "it is a notebook; save its text as a file, or keep its JSON with `format: text`",
        " ".join(_SUBTITLES): "it holds subtitles; save their words as text, or keep the timings with `format: text`",
        ".mhtml .mht": "it is a page packed as MIME; save it as HTML, or keep it as it is with `format: text`",
        ".pdf": f"it is a PDF; {_SCRAPE}",
        ".warc .wet": f"it is a web archive; {_SCRAPE}",
        " ".join(PAGE_SUFFIXES): f"it is a web page; {_SCRAPE}, or keep its markup with `format: text`",
    }.items()
    for suffix in suffixes.split()
}
_MARKUP_SUFFIXES = (*PAGE_SUFFIXES, *_SUBTITLES, ".mhtml", ".mht", ".ipynb")
_SCRIPT = "it is a program in a folder that is not code; to read it, name it or set `format: text`"
_PHP = (
    "it is either a saved page or a program. For `mallam scrape` to extract pages, set `profile: prose` "
    "(--set profile=prose); for programs, set `profile: code` in a run file, or `format: text` (--format text)"
)
OTHER_XML = "it is XML but not a MediaWiki dump; convert it to JSON lines, or keep its markup with `format: text`"
_MISNAMED = {
    rb"\{\\rtf": "it is RTF; convert it, as with `pandoc FILE -f rtf -t plain -o FILE.txt`",
    rb"%PDF-": "it is a PDF; add .pdf to its name, for `mallam scrape` to read",
    rb"PK\x03\x04": "it is a zip archive or an Office file; unpack it, or save it as text or CSV",
    rb".{257}ustar[\0 ]": _HOW_TO_CONVERT[".tar"],
    rb"\x1f\x8b": "it is compressed; add .gz to its name",
    rb"\x28\xb5\x2f\xfd": "it is compressed; add .zst to its name",
    rb"BZh\d1AY&SY": "it is compressed; add .bz2 to its name",
    rb"\xfd7zXZ": "it is compressed; add .xz to its name",
}
_MAGIC = re.compile(b"|".join(b"(%s)" % magic for magic in _MISNAMED), re.DOTALL)
_PAGE_START = re.compile(r"\s*((<\?xml[^>]*>|<!--.*?-->)\s*)*+<(!doctype html|html)\b", re.IGNORECASE | re.DOTALL)
_XML_START = re.compile(r"\s*<(\?xml|svg|rss|feed)\s")
_PYTHON_START = re.compile(r"\s*\[?\{'[^'\n]+': ")
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_BEGINNINGS = {
    "parquet": r"PAR1\x15",
    "jsonl": r'\s*\{[ \t]*"[^\n]*(\}\s*\n\s*\{[ \t]*"|\}\s*\Z|[^\n]{1000}\Z)',
    "json": rf"\s*(\[\s*)?\{{\s*{_STRING}\s*:",
    "mediawiki": r"\s*(<\?xml[^>]*>\s*)?<mediawiki\b",
    "wikiextractor": r'<doc id="\d+" [^\n]*title="',
}
# A story may open with lines in quotes, so these count only where the name does not call the file text.
_UNNAMED_BEGINNINGS = {"json": rf"\s*\[\s*{_STRING}\s*[,\]]", "jsonl": rf"(?:\s*{_STRING}\r?(?:\n|\Z)){{2}}"}


def how_to_convert(file: InputFile, options: ReadOptions) -> str | None:
    """What to do with a file whose suffix says that it cannot be read as it is."""
    if (suffix := file.suffix) in _MARKUP_SUFFIXES and (options.format != "auto" or options.is_code or file.among_code):
        return None
    is_outside_code = file.in_folder and not (options.is_code or file.among_code)
    if is_outside_code and suffix in CODE_SUFFIXES and options.format in ("auto", "lines", "paragraphs"):
        return _PHP if suffix == ".php" else _SCRIPT
    return _HOW_TO_CONVERT.get(suffix) if options.format in ("auto", "text", "lines", "paragraphs") else None


def likely_format(file: InputFile, opened: TextFile) -> str:
    """What a file that its name calls text begins like. It serves messages and `mallam init`, and never reading."""
    start = opened.start(1 << 16)
    beginnings = [*_BEGINNINGS.items(), *(() if file.suffix else _UNNAMED_BEGINNINGS.items())]
    if found := next((format for format, pattern in beginnings if re.match(pattern, start)), None):
        return found
    headings = [cell.strip('"\r') for cell in re.split(f"[{DELIMITERS}](?! )", start.partition("\n")[0][:1000])]
    if len(headings) > 1 and names_text(headings, None) and all(len(cell.split()) < 3 for cell in headings):
        return "text" if file.suffix == ".md" else "csv"  # Markdown's tables have bars
    if file.suffix == "" or (file.suffix == ".txt" and file.size > 5_000_000):
        lines = opened.start().strip().splitlines()
        return "lines" if len(lines) >= 100 and all(lines) else "text"
    return "text"


def why_not_text(opened: TextFile, searched: int = 8192) -> str | None:
    """Names a binary file by its signature, or by a NUL among its first `searched` bytes."""
    if magic := _MAGIC.match(opened.head):
        return list(_MISNAMED.values())[(magic.lastindex or 1) - 1]
    if "\0" in opened.start(searched):
        return "it is a binary file, or UTF-16 with no byte-order mark, which needs `encoding: utf-16-le`"
    return None


def why_unreadable(file: InputFile, opened: TextFile, options: ReadOptions) -> BadRow | None:
    """Judges a file that is to be read as text by its first bytes."""
    is_of_project = file.is_code(options) and file.suffix != ".jl" and file.size < 1_000_000  # such as its settings
    format = likely_format(file, opened) if options.format == "auto" and not is_of_project else "text"
    if format not in ("text", "lines"):
        raise UserError(
            f"{file.path} begins like {format}, but its name does not say so. Set `format: {format}` "
            f"(--format {format}) or rename it. `format: text` keeps it as one document."
        )
    is_code = options.is_code or file.among_code
    if problem := why_not_text(opened):
        # A folder's pictures are passed over, but not a file that was meant as text.
        is_packed_text = file.suffix in ("", *COMPRESSIONS) and _MAGIC.match(opened.head)
        is_meant = not is_code and (file.suffix == ".txt" or is_packed_text)
        return (WrongKind if is_meant or not file.in_folder else Skipped)(problem)
    return _markup(file, opened.start(4096)) if options.format == "auto" and not is_code else None


def _markup(file: InputFile, start: str) -> BadRow | None:
    """Refuses what would be trained on with its tags or its quoting."""
    keep = "or keep it as it is with `format: text`"
    if _PAGE_START.match(start):
        return WrongKind(f"it is a web page; add .html to its name, for `mallam scrape` to read, {keep}")
    if _PYTHON_START.match(start):
        return WrongKind(f"it holds rows as Python prints them; write each with json.dumps to a .jsonl file, {keep}")
    if _XML_START.match(start):
        return (Skipped if file.in_folder else WrongKind)(OTHER_XML)
    return None


def warn_of_doubts(files: list[InputFile], options: ReadOptions) -> None:
    """Warns of files in a folder that are left out, and of a text that seems to hold a document a line."""
    found = [file for file in files if file.in_folder and not file.is_code(options) and file.suffix != ".php"]
    if left := [(file, remedy) for file in found if (remedy := how_to_convert(file, options))]:
        others = f" Nor are {len(left) - 1:,} more of such kinds." * (len(left) > 1)
        warn(f"{left[0][0].path} is not read: {left[0][1]}.{others}")
    unnamed = (file for file in files if file.size > 2000 and not file.among_code and file.suffix in ("", ".txt"))
    for file in itertools.islice(unnamed, 3 if options.format == "auto" and not options.is_code else 0):
        with open_text(file.path, options.encoding) as opened:
            if format_of(file, options) == "text" and likely_format(file, opened) == "lines":
                warn(
                    f"{file.path} is read as one document. If each of its lines is one, set `format: lines` "
                    "(--format lines); otherwise `format: text` ends this warning."
                )
                return
