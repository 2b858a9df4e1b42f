"""What a data stage reads: sources cut into pieces, from an earlier stage's folder or from a user's files."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from . import readers
from .config.base import Section
from .config.load import validated
from .errors import UserError
from .files import FileEntry, content_checksums, digest_of, expand_home
from .ledger import SourceFolder
from .readers import InputFile, ReadOptions, find_files, plain_bytes, source_name

if TYPE_CHECKING:
    from .readers import Rows

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Value = TypeVar("Value")
Settings = TypeVar("Settings", bound=Section)

BLOCK_BYTES = 4 << 20
"""Small enough for the allocator to reuse one block's memory for the next. It decides where shards are cut."""
_memory: ContextVar[dict[Hashable, object] | None] = ContextVar("listings", default=None)
_PAGES = "pages"
_PAGE_NAME = re.compile(r".*\.(x?html?|pdf)(\.(gz|zstd?|bz2|xz))?", re.IGNORECASE | re.DOTALL)


class Piece(Protocol):
    """Some megabytes of one source, which any worker can read any number of times."""

    @property
    def size(self) -> int:
        """Roughly its bytes of text."""

    def read(self, full: bool = True) -> "Rows":
        """Without `full`, the column `meta` may be empty or absent, which is faster."""


@dataclass(frozen=True)
class StoredPiece:
    """A Parquet part that an earlier stage committed."""

    path: Path
    entry: FileEntry
    size: int

    def read(self, full: bool = True) -> "Rows":
        from .documents import NO_DROPS, SCHEMA, read_part

        columns = None if full else [name for name in SCHEMA.names if name != "meta"]
        return readers.Rows(read_part(self.path, self.entry, columns), NO_DROPS)


@dataclass(frozen=True)
class Input:
    """One source. Its pieces are cut by its content alone, so results do not depend on the workers."""

    name: str
    pieces: Callable[[], Iterable[Piece]]
    size: int | None
    """The pieces' sizes in all, unless compression hides that."""
    digest: str
    """Differs whenever the documents do."""
    files: Sequence[InputFile] = ()
    options: ReadOptions | None = None


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """Within this block, `remembered` does its work, such as listing a source's files, only once. It can be nested."""
    token = _memory.set({} if (outer := _memory.get()) is None else outer)
    try:
        yield
    finally:
        _memory.reset(token)


def remembered(key: Hashable, compute: Callable[[], Value]) -> Value:
    memory = _memory.get()
    if memory is None:
        return compute()
    if key not in memory:
        memory[key] = compute()
    return cast(Value, memory[key])


def total_size(inputs: Iterable[Input]) -> int | None:
    sizes = [source.size for source in inputs]
    return None if None in sizes else sum(filter(None, sizes))


def stored_inputs(sources: Mapping[str, SourceFolder]) -> list[Input]:
    """The kept documents of an earlier stage."""
    return [
        Input(name, partial(_stored_pieces, source), source.ledger.kept_bytes, source.digest)
        for name, source in sources.items()
    ]


def _stored_pieces(source: SourceFolder) -> list[StoredPiece]:
    parts, text = source.parts, source.ledger.kept_bytes
    stored = sum(entry.size for entry in parts.values())
    return [StoredPiece(path, entry, entry.size * text // stored) for path, entry in parts.items()]


def split_settings(settings: Mapping[str, object], section: type[Settings]) -> tuple[ReadOptions, Settings]:
    """Splits a stand-alone function's keywords into how to read the files and the stage's own section."""
    reading = {key: value for key, value in settings.items() if key in ReadOptions.model_fields}
    own = {key: value for key, value in settings.items() if key not in reading}
    return validated(ReadOptions, reading), validated(section, own)


def file_inputs(arguments: Paths, options: ReadOptions, own: Sequence[Path] = ()) -> list[Input]:
    """The files, folders and globs that a stand-alone command names."""
    return [
        Input(
            name,
            partial(readers.blocks, files, name, options, BLOCK_BYTES),
            plain_bytes(files),
            files_state(files, options),
            files,
            options,
        )
        for name, files in source_files(name_sources(arguments), own).items()
    ]


def files_state(files: Iterable[InputFile], options: ReadOptions) -> str:
    """A digest that differs once a file has been written to. No file is read."""
    found = ((file, file.path.stat()) for file in files)
    states = [(str(file.path), file.name, now.st_size, now.st_mtime_ns, now.st_ctime_ns) for file, now in found]
    return digest_of([states, options.model_dump(mode="json"), BLOCK_BYTES])


def content_digests(inputs: Sequence[Input], memory: Path) -> dict[str, str]:
    """Digests that survive copying: of each source's content, its files' names, and the way in which they are read."""
    paths = [file.path for source in inputs for file in source.files]
    checksums, digests = dict(zip(paths, content_checksums(paths, memory), strict=True)), {}
    for source in inputs:
        reading = source.options.model_dump(mode="json", exclude_defaults=True) if source.options else {}
        digests[source.name] = digest_of([reading, [(file.name, checksums[file.path]) for file in source.files]])
    return digests


def refuse_changed(inputs: Iterable[Input]) -> None:
    """Called before a result is published: its passes must all have read the same files."""
    for source in inputs:
        if source.options and files_state(source.files, source.options) != source.digest:
            raise UserError(
                f"{source.name} changed while it was being read. Run the command again when it is complete."
            )


def output_folder(out: str | os.PathLike[str]) -> Path:
    """The folder that --out names."""
    folder = expand_home(Path(out)).resolve()
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UserError(f"{file} is a file, and --out must name a folder. Choose another.")
    return folder


def is_address(argument: str) -> bool:
    return bool(re.match(r"\w+://", argument))


def name_sources(arguments: Paths) -> dict[str, list[str]]:
    """Groups a command's arguments into named sources. All five data commands use this rule.

    A file, folder or glob is a source named after it, and so is a host with all its addresses. Single web pages and
    PDFs together are the source `pages`. A name that is taken gets a number: news, news_2.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for given in [arguments] if isinstance(arguments, str | os.PathLike) else arguments:
        argument = os.fspath(given)
        if is_address(argument):
            key = source_name(re.split(r"[/?#]", argument)[2].removeprefix("www.")), "host"
        elif _PAGE_NAME.fullmatch(argument):
            key = _PAGES, "page"
        else:
            key = source_name(argument), os.path.abspath(expand_home(argument))
        groups.setdefault(key, []).append(argument)
    if not groups:
        raise UserError("Name at least one file or folder to read.")
    named, taken = {}, set[str]()
    for (name, _), group in groups.items():
        named[name := unused_name(name, taken)] = group
        taken.add(name.casefold())
    return named


def unused_name(name: str, taken: Container[str]) -> str:
    """`taken` is case-folded: names become folders, which some disks match in any case."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in names if each.casefold() not in taken)


def source_files(sources: Mapping[str, Sequence[str]], own: Sequence[Path] = ()) -> dict[str, list[InputFile]]:
    """Each source's files. A file that is named twice belongs to the first source.

    The command's `own` folders may lie within a named one, and are not read as text.
    """
    found, seen = {}, set[str]()
    for name, patterns in sources.items():
        named = [expand_home(pattern).resolve() for pattern in patterns]
        if both := next((folder for folder in own if folder in named), None):
            raise UserError(f"{both} is named as text to read, and also as --out or --tokenizer. Keep the two apart.")
        # Pages of one name in different folders keep their paths as ids.
        files = find_files(patterns, portable=len(patterns) == 1 and not _PAGE_NAME.fullmatch(patterns[0]))
        inner = tuple(f"{folder}{os.sep}" for folder in own if not any(path.is_relative_to(folder) for path in named))
        if inner or len(sources) > 1:
            real = {os.path.realpath(file.path): file for file in files}
            files = [file for path, file in real.items() if path not in seen and not path.startswith(inner)]
            seen.update(real)
        if files:
            found[name] = files
    if not found:
        raise UserError("The named folders hold nothing but this command's own output. Name the text to read.")
    return found
