"""Finds a user's files, tells their formats by name, and opens them."""

import contextlib
import glob
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import xz
from frostwork.encoding import autodetect_encoding

from ..config.sources import ReadOptions
from ..errors import UserError
from ..files import expand_home

MAX_ROW_BYTES = 100_000_000
"""Of a line, a record or a whole-file document. A long book is 5 MB."""
TOO_LARGE = f"it is larger than the limit of {MAX_ROW_BYTES // 10**6} MB for one document; split it"
HEAD_BYTES = 1 << 20

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
ROW_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
DELIMITERS = ",;\t|"
PAGE_SUFFIXES = (".html", ".htm", ".xhtml")
_CODE = "py pyi c h cc cpp hpp cs css js jsx ts tsx go rs java kt scala swift sql r rb php sh lua pl hs dart"
CODE_SUFFIXES = frozenset(f".{suffix}" for suffix in _CODE.split())
_CORPUS_SUFFIXES = ("", ".txt", ".md", ".xml", ".pdf", ".warc", ".wet")
_PROJECT_NOTES = ("licen", "copying", "notice", "readme", "change")
_BYTE_ORDER_MARKS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_UTF8_BY_CHANCE = re.compile(rb"(?<=[A-Z])[\xc4-\xdf][\x85\x91-\x97\xa0\xbb]")  # as in CAFÉ” in Windows-1252
_ACCENT_IN_WORD, _OTHER_SCRIPT = re.compile(rb"[\xa1-\xff][a-z\xa1-\xff]"), re.compile(rb"[\xa1-\xff]{4}")
_LFS_POINTER = b"version https://git-lfs"
_NEVER_TEXT = ("__pycache__", "node_modules", "__MACOSX")
# As in news.jsonl.1, c4.json-00001-of-00008 and mswiki-pages-articles1.xml-p1p41242.
_PIECE_NUMBER = re.compile(r"(\.\d+|-\d+-of-\d+|-p\d+p\d+)$")
# As wget saves news.csv?download=true and style.css?ver=5.8.1. With --adjust-extension, .html follows the query.
_QUERY = re.compile(r"\?(?!.*\.(html|pdf|jsonl?|txt)$)[\w-]+=.*", re.IGNORECASE)


class BadRow(Exception):
    """Says why one row cannot be read, in a phrase that follows its file and line."""


class Skipped(BadRow):
    """Something that is not meant to be a document. It is counted under `reason`, and stops nothing."""

    reason = "not_text"


class NotArticle(Skipped):
    reason = "not_article"


class WrongKind(BadRow):
    """A whole file of a kind that cannot be read. The message has the remedy."""


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: str
    """What ids and stored details call it."""
    in_folder: bool = False
    """Found in a folder rather than named, so it may be no text at all."""
    among_code: bool = False
    """Its folder is mostly source code."""
    id_prefix: str = ""
    """A row with no id of its own is called PREFIX:ROW. No two files of a source share one."""
    size: int = 0
    """Its bytes on disk, when it was found."""
    beside_code: bool = False
    """Its folder holds some source code."""

    def is_code(self, options: ReadOptions) -> bool:
        """Whether it is one file of a project, so that a .json or .csv is not a table of documents."""
        return self.among_code or (options.is_code and self.beside_code)

    @property
    def is_compressed(self) -> bool:
        return self.path.name.lower().endswith(tuple(COMPRESSIONS))

    @property
    def is_packed(self) -> bool:
        """Whether its size tells little of how much text it holds."""
        return self.is_compressed or ROW_FORMATS.get(self.suffix) == "parquet"

    @cached_property
    def suffix(self) -> str:
        """In lower case, and without that of any compression, a URL's query or the number of a piece."""
        name = _QUERY.sub("", _uncompressed(self.path.name))
        return os.path.splitext(_PIECE_NUMBER.sub("", name))[1].lower()

    @property
    def folder(self) -> str:
        """What a message puts before `name` to give the whole path. Nothing that is stored holds it."""
        path = _as_text(self.path)
        return path.removesuffix(self.name) if path.endswith(self.name) else ""


def format_of(file: InputFile, options: ReadOptions) -> str:
    """The format that the user set, or else the one that the file's name tells."""
    if options.format != "auto":
        return options.format
    suffix = file.suffix
    if file.is_code(options) and suffix in (".json", ".csv", ".tsv", ".xml"):
        return "text"
    if suffix == ".jl" and (options.is_code or file.among_code):  # Julia, not Scrapy's JSON lines
        return "text"
    if suffix == ".xml":
        return "mediawiki"
    if not suffix and re.fullmatch(r"wiki_\d+", _uncompressed(file.path.name)):
        return "wikiextractor"
    return ROW_FORMATS.get(suffix, "text")


def without_format(name: str) -> str:
    """The name without the suffixes that say how it is stored: news for news.jsonl.gz."""
    stem, suffix = os.path.splitext(plain := _uncompressed(name))
    return stem if suffix.lower() in ROW_FORMATS or suffix.lower() == ".txt" else plain


def _uncompressed(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and f".{suffix.lower()}" in COMPRESSIONS else name


def source_name(path: str | Path) -> str:
    """Names the source that a file, folder or glob makes. The name is fit to be a folder's."""
    fixed = _fixed_part(expand_home(path))
    name = without_format(Path(os.path.abspath(fixed)).name)
    return re.sub(r"[\x00-\x2c/:-@\[-^`{-\x7f\ud800-\udfff]+", "_", name).strip("._-")[:60] or "text"


def find_files(patterns: Iterable[str | Path], portable: bool = False) -> list[InputFile]:
    """Lists each file once, in the patterns' order and then by name. Hidden files are left out of folders.

    A file's name is its path as the user gave it or, if `portable`, only the part from the named file or folder on.
    """
    found: dict[str, InputFile] = {}
    prefixes: Counter[str] = Counter()
    for pattern in patterns:
        given = expand_home(pattern)
        fixed = _fixed_part(given)
        root, files = fixed.absolute(), []
        named_from = Path(fixed.name if fixed == given else "") if portable else fixed
        start = "" if named_from == Path() else os.path.join(named_from, "")
        if not (matches := list(_matches(given, fixed))):
            problem = "holds no files" if given.is_dir() else "does not exist" if fixed == given else "matches no file"
            raise UserError(f"{pattern} {problem}. Check the path.")
        for inner, real, size, in_folder in matches:
            if real not in found:
                prefix = without_format(_as_text(inner or fixed.name))
                prefixes[prefix] += 1
                prefix += f" ({prefixes[prefix]})" * (prefixes[prefix] > 1)
                name = _as_text(start + inner if inner else named_from)
                found[real] = InputFile(root / inner, name, in_folder, False, prefix, size)
                files += [real] * in_folder
        if any(found[real].suffix in CODE_SUFFIXES for real in files):
            mostly = mostly_code([found[real] for real in files])
            found |= {real: replace(found[real], among_code=mostly, beside_code=True) for real in files}
    return list(found.values())


def plain_bytes(files: Sequence[InputFile]) -> int | None:
    """The bytes that the files' blocks will add up to, unless packing hides that."""
    return None if any(file.is_packed for file in files) else sum(file.size for file in files)


def mostly_code(files: Sequence[InputFile]) -> bool:
    """Whether a third or more of the files are programs, which outnumber the pages and outweigh the corpus.

    A saved site's scripts, styles and .php pages are not programs, and a corpus often lies beside the script that
    fetched it.
    """
    suffixes = [file.suffix for file in files]
    pages = sum(suffix in (*PAGE_SUFFIXES, ".php") for suffix in suffixes)
    of_programs = CODE_SUFFIXES - {".js", ".css", ".php"} if pages else CODE_SUFFIXES
    programs = [file.size for file, suffix in zip(files, suffixes, strict=True) if suffix in of_programs]
    if 3 * len(programs) < len(files) or len(programs) <= pages:
        return False
    tables = (file for file in files if file.suffix in ROW_FORMATS and "lock" not in file.path.name)
    texts = [file for file in files if file.suffix in _CORPUS_SUFFIXES]
    # A project has documentation too, so text counts for a tenth.
    text_bytes = sum(file.size for file in texts if not file.path.name.lower().startswith(_PROJECT_NOTES))
    return sum(programs) >= sum(file.size for file in tables) + text_bytes // 10


def _as_text(path: Path | str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _fixed_part(path: Path) -> Path:
    """The path up to its first wildcard. A name that exists is never a pattern."""
    while not path.exists() and glob.has_magic(str(path)):
        path = path.parent
    return path


class _Match(NamedTuple):
    inner: str
    """Its path from the pattern's fixed part on."""
    real: str
    size: int
    in_folder: bool


def _matches(given: Path, fixed: Path) -> Iterator[_Match]:
    if fixed == given:
        names = [""] if given.exists() else []
    else:
        names = sorted(glob.glob(str(given.relative_to(fixed)), root_dir=fixed, recursive=True))
    for name in names:
        if (path := fixed / name).is_dir():
            yield from _walk(os.path.realpath(path), name)
        elif path.is_file():
            yield _Match(name, os.path.realpath(path), path.stat().st_size, False)
        else:
            raise UserError(f"{path} is not an ordinary file. Save its content to one, which can be read twice.")


def _walk(folder: str, inner: str, above: tuple[str, ...] = ()) -> Iterator[_Match]:
    if folder in above:  # a link to one of its own parents
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in _NEVER_TEXT:
            continue
        real = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
        if entry.is_dir():
            yield from _walk(real, os.path.join(inner, entry.name), (*above, folder))
        elif entry.is_file():
            yield _Match(os.path.join(inner, entry.name), real, entry.stat().st_size, True)
        elif entry.is_symlink() and InputFile(Path(entry.path), entry.name).suffix in ROW_FORMATS:
            raise UserError(f"{entry.path} is a link to {real}, which is not a file. Fix or remove the link.")


def _decompressed(path: Path) -> Any:
    if (compression := COMPRESSIONS.get(path.suffix.lower())) is None:
        return io.FileIO(path)
    import pyarrow as pa

    # Both read joined streams, and raise on a cut or on damage. Python's bz2 and lzma stop silently at a bad stream.
    if compression == "xz":
        return pa.PythonFile(xz.open(path), "r")
    return pa.input_stream(path.open("rb"), compression)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file, decompressed as its suffix says. A cut or damaged one raises a UserError."""
    try:
        with io.BufferedReader(_decompressed(path), HEAD_BYTES) as file:
            yield file
    except (EOFError, OSError, xz.XZError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        refuse_lfs_pointer(path)
        raise UserError(
            f"{path} is cut short or damaged at line {_last_sound_line(path):,} ({error}). Copy or download it again, "
            f"or remove {path.suffix} from its name if it is not compressed."
        ) from None


def _last_sound_line(path: Path) -> int:
    lines = 1
    with contextlib.suppress(EOFError, OSError, xz.XZError), _decompressed(path) as file:
        while chunk := file.read(4096):
            lines += chunk.count(b"\n")
    return lines


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(40).startswith(_LFS_POINTER):
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def encoding_of(head: bytes) -> str:
    """What a byte-order mark names; else Windows-1252 if the bytes look like it; else UTF-8, which may fail."""
    if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None):
        return marked
    guess = autodetect_encoding(head)
    # A detector takes UTF-8 with one damaged byte for a code page, which would garble the whole file in silence.
    if guess == "UTF-8" or not _UTF8_BY_CHANCE.sub(b"", head).decode(errors="ignore").isascii():
        return "utf-8"
    # It also has too little to go on in a language without accents: to it, Malay with "£5" is Polish.
    has_few_accents = len(_ACCENT_IN_WORD.findall(head)) <= len(head) / 500 and not _OTHER_SCRIPT.search(head)
    return "cp1252" if guess == "windows-1252" or has_few_accents else "utf-8"


class TextFile(NamedTuple):
    path: Path
    text: io.TextIOWrapper
    """With `\\n` for every line end. A byte that cannot be decoded is a surrogate, for `checked` to find."""
    head: bytes
    """Its first bytes, not decoded."""

    @property
    def is_utf8(self) -> bool:
        return self.text.encoding == "utf-8-sig"

    def start(self, size: int = HEAD_BYTES) -> str:
        return self.head[:size].decode(self.text.encoding, errors="replace")

    def lines(self) -> Iterator[str]:
        """Raises at a line over the limit, without holding it whole."""
        for number, line in enumerate(iter(lambda: self.text.readline(MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise UserError(f"{self.path}, line {number}: {TOO_LARGE}.")
            yield line.removeprefix("\ufeff")  # the byte-order marks that joined files hold


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextFile]:
    """Opens a file, decompressed and decoded."""
    with open_bytes(path) as file:
        if (head := file.peek(HEAD_BYTES)).startswith(_LFS_POINTER):
            refuse_lfs_pointer(path)
        encoding = encoding or encoding_of(head)
        text = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, errors="surrogateescape")
        try:
            yield TextFile(path, text, head)
        except UnicodeError as error:
            raise UserError(f"{path} is not valid {encoding} ({error}). Save it as UTF-8.") from None


def checked(text: str) -> str:
    """Returns a piece of a TextFile, or raises BadRow if it holds a byte that could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"character {error.start + 1} cannot be decoded; save the file as UTF-8, or name its `encoding`"
        ) from None
    return text
