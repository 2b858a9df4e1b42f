"""A user's own files as the corpus of `tokenizer` and `pack`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from mallam.errors import UserError
from mallam.files import content_checksums, digest_of, expand_home
from mallam.inputs import Paths, name_sources, source_files
from mallam.readers import InputFile, ReadOptions, blocks
from mallam.readers.finding import plain_bytes

from .windows import Corpus, Window, in_windows

# Small enough for the allocator to reuse one block's memory for the next.
_BLOCK_BYTES = 4 << 20


def output_folder(out: str | Path) -> Path:
    folder = expand_home(out).resolve()
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UserError(f"{file} is a file, and --out must name a folder. Choose another.")
    return folder


def files_by_source(patterns: Paths, own: Sequence[Path] = ()) -> dict[str, list[InputFile]]:
    return source_files(name_sources(patterns), own)


def digests_of(sources: Mapping[str, Sequence[InputFile]], options: ReadOptions, out: Path) -> dict[str, str]:
    """Of each source's content, its files' names, which become ids, and the way in which they are read."""
    paths = [file.path for files in sources.values() for file in files]
    checksums = dict(zip(paths, content_checksums(paths, out / ".inputs.json"), strict=True))
    reading = options.model_dump(mode="json", exclude_defaults=True)
    return {
        name: digest_of([reading, [(file.name, checksums[file.path]) for file in files]])
        for name, files in sources.items()
    }


def corpus_of_files(sources: Mapping[str, Sequence[InputFile]], options: ReadOptions) -> Corpus:
    sizes = {name: size for name, files in sources.items() if (size := plain_bytes(files)) is not None}
    windows = {name: partial(_file_windows, name, files, options) for name, files in sources.items()}
    return Corpus(windows, sizes if len(sizes) == len(sources) else None)


def _file_windows(name: str, files: Sequence[InputFile], options: ReadOptions) -> Iterator[Window]:
    return in_windows(name, ((block, block.size) for block in blocks(files, name, options, _BLOCK_BYTES)))
