"""`mallam init`: looks at the user's files once, and writes a run file for them."""

import itertools
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from . import readers
from .console import human_bytes, say, warn
from .errors import UserError
from .files import expand_home, write_text
from .folders import DATA_FOLDERS, RUN_FOLDERS
from .hub_names import HUB_PREFIX, existing_folder_or_hub_name
from .inputs import is_address, name_sources, unused_name
from .readers import BadRow, InputFile, ReadOptions, find_files, mostly_code, source_name
from .readers.files import PAGE_SUFFIXES, ROW_FORMATS, NotArticle, format_of, open_text
from .sizing import EVIDENCE, continued_run, epochs_of, first_run, this_machine
from .url_keys import UrlKeys

_COMPRESSION_RATIO = 3
_BYTES_GUESSED_FOR_A_SITE = 20_000_000
_MOST_FILES_AS_SOURCES = 64
_FILES_TRIED = 100  # of each suffix in a source
_ROWS_TRIED = 50
_PROBLEMS_SHOWN = 10
_EXTRACTED = (*PAGE_SUFFIXES, ".pdf", ".warc", ".wet")
_OWN_FOLDERS = ("crawl", *DATA_FOLDERS.values(), *RUN_FOLDERS.values())


class _Found(NamedTuple):
    name: str
    entry: dict[str, Any]
    """The source's keys in the run file."""
    text_bytes: int
    problems: list[str]


def init(
    folder: Annotated[Path, typer.Argument(help="The run folder, which gets run.yaml.", metavar="DIR")],
    data: Annotated[list[str], typer.Option(help="Files, folders, globs or sites to train on.", metavar="PATH...")],
    more_data: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    base: Annotated[
        str | None, typer.Option(help="An open model to continue: a folder or Hub name.", metavar="NAME")
    ] = None,
    instruct_twin: Annotated[
        str | None, typer.Option(help="The base's chat model, which makes the export chat.", metavar="NAME")
    ] = None,
    add_tokens: Annotated[int, typer.Option(min=0, help="Tokens to add to the base's, learnt from your text.")] = 0,
) -> None:
    """Write DIR/run.yaml for your data, sized for this machine. DIR is the run folder."""
    from .config import load_config, yaml_files

    if not base and (instruct_twin or add_tokens):
        raise UserError("--instruct-twin and --add-tokens go with --base NAME.")
    folder = expand_home(folder)
    if (path := folder / "run.yaml").exists():
        raise UserError(f"{path} exists already. Edit it, or choose another folder.")
    _refuse_own_folders(folder)
    found = [each for given in [*data, *(more_data or ())] for each in _sources(given, Path(os.path.abspath(folder)))]
    sources: dict[str, Any] = {}
    for name, entry, _, _ in found:
        name = unused_name(name, {taken.casefold() for taken in sources})
        sources[name] = entry if len(entry) > 1 else next(iter(entry.values()))
        if settings := [f"{key}: {value}" for key, value in list(entry.items())[1:]]:
            say(f"{name}: found {', '.join(settings)}")
    size, machine = sum(each.text_bytes for each in found), this_machine()
    hardware = f"{len(machine.gpu_memory)} GPUs" if machine.gpu_memory else f"{machine.cores} CPU cores"
    summary = f"about {human_bytes(size)} of text on {hardware}"
    if base:
        model = _with_base(base, instruct_twin, add_tokens)
        sized = model | continued_run(size, machine, _parameters(folder, model))
    else:
        sized = first_run(size, machine)
    sections = yaml_files.dump({"run_dir": ".", "sources": sources, **sized})
    write_text(path, f"# Sized for {summary}. docs/config.md lists every key.\n{sections}")
    load_config(path)
    problems = [problem for each in found for problem in each.problems]
    for problem in problems[:_PROBLEMS_SHOWN]:
        warn(problem)
    if len(problems) > _PROBLEMS_SHOWN:
        warn(f"At least {len(problems) - _PROBLEMS_SHOWN} more files cannot be read.")
    say(f"Wrote {path}: {len(sources)} source{'s' * (len(sources) > 1)}, {summary}.")
    if not base and (epochs := epochs_of(sized, size)) >= 2:
        say(f"It reads the text about {epochs:,.0f} times. {EVIDENCE}")
    say(f"Next: {'see to the warnings above, then ' * bool(problems)}mallam run -c {shlex.quote(str(path))}")


def _with_base(base: str, twin: str | None, add_tokens: int) -> dict[str, Any]:
    def as_written(name: str) -> str:
        return str(found) if isinstance(found := existing_folder_or_hub_name(name), Path) else HUB_PREFIX + found

    tokenizer = {"use": as_written(base)} | ({"add_tokens": add_tokens} if add_tokens else {})
    sections = {"model": {"init_from": as_written(base)}, "tokenizer": tokenizer}
    return sections | ({"export": {"instruct_twin": as_written(twin)}} if twin else {})


def _parameters(folder: Path, sections: dict[str, Any]) -> int:
    """Reads only the base's config.json, and refuses a base that cannot be trained."""
    from . import pipeline
    from .config import RunConfig
    from .config.load import validated

    architecture = pipeline.load("pretrain.engine.architecture")
    config = validated(RunConfig, {"run_dir": folder} | sections)
    return int(architecture.Shape.of(architecture.model_config(config.model, 0, 0)).parameters)


def _refuse_own_folders(folder: Path) -> None:
    """Unless a run made them, folders with the stages' names hold the user's own files."""
    from .config.load import SAVED_CONFIG

    for own in (folder / name for name in _OWN_FOLDERS if not (folder / SAVED_CONFIG).exists()):
        if own.is_file() or (own.is_dir() and any(own.iterdir())):
            raise UserError(
                f"{own} holds your files, and a run in {folder} would write there. "
                f"Choose another run folder, as in `mallam init {shlex.quote(str(folder / 'run'))} --data ...`."
            )


def _sources(given: str, run_folder: Path) -> Iterator[_Found]:
    """A few tables in a folder are a source each; any other folder is one."""
    if is_address(given):
        if not given.startswith(("http://", "https://")):
            raise UserError(f"--data takes local files and http(s) sites. Download {given.partition('?')[0]} first.")
        url = UrlKeys().collect(given)
        unset = [name for name in re.findall(r"\$\{(\w+)\}", url) if not os.environ.get(name)]
        problems = [f"No key is stored. Put it in the environment variable {name}." for name in unset]
        yield _Found(next(iter(name_sources(given))), {"url": url}, _BYTES_GUESSED_FOR_A_SITE, problems)
        return
    files = find_files([given])
    tables = [file for file in files if file.suffix in ROW_FORMATS and not file.among_code]
    are_apart = len(tables) == len(files) <= _MOST_FILES_AS_SOURCES
    for location, own in [(file.path, [file]) for file in files] if are_apart else [(expand_home(given), files)]:
        entry = {"path": _as_written(location, run_folder)}
        settings, problems = _inspect(own)
        size = sum(file.size * (_COMPRESSION_RATIO if file.is_packed else 1) for file in own)
        yield _Found(source_name(location), entry | settings, size, problems)


def _as_written(location: Path, run_folder: Path) -> str:
    """Data inside the run folder moves with it; other data stays where it is."""
    location = Path(os.path.abspath(location))
    if run_folder.is_relative_to(location):
        raise UserError(f"The run folder {run_folder} lies inside the data {location}. Choose a folder outside it.")
    return str(location.relative_to(run_folder) if location.is_relative_to(run_folder) else location)


def _inspect(files: list[InputFile]) -> tuple[dict[str, Any], list[str]]:
    """Returns the keys that a source of these files needs, and why some of them still cannot be read."""
    if mostly_code(files):
        return {"profile": "code"}, []
    seen: Counter[str] = Counter()
    tried = []
    for file in files:
        seen[file.suffix] += 1
        if seen[file.suffix] <= _FILES_TRIED and file.suffix not in _EXTRACTED:
            tried.append(file)
    settings: dict[str, Any] = {}
    likely = {_likely_format(file) for file in tried}
    # One `format` holds for every file of a source, pages included.
    if len(likely) == 1 and not seen.keys() & _EXTRACTED and likely != {format_of(tried[0], ReadOptions())}:
        settings["format"] = likely.pop()
    first_rows = {file: _first_rows(file, ReadOptions(**settings)) for file in tried}
    rows = [row for found in first_rows.values() if isinstance(found, list) for row in found]
    if text_field := _likely_text_field([row for _, row in rows if isinstance(row, dict)]):
        settings["text_field"] = text_field
    problems = (_problem(file, found, ReadOptions(**settings)) for file, found in first_rows.items())
    return settings, [problem for problem in problems if problem]


def _likely_format(file: InputFile) -> str:
    from .readers.kinds import likely_format

    if (format := format_of(file, ReadOptions())) == "text":
        try:
            with open_text(file.path) as opened:
                likely = likely_format(file, opened)
        except UserError:
            return format
        return format if likely == "lines" and file.suffix else likely  # a long book looks the same
    needs_quotes_off = format == "csv" and "If quotes are part of the text" in str(_first_rows(file, ReadOptions()))
    return "unquoted_tsv" if needs_quotes_off else format


def _first_rows(file: InputFile, options: ReadOptions) -> list[tuple[str, Any]] | str:
    """Returns each row's place and its record or BadRow, or else why the file cannot be read at all."""
    rows = []
    try:
        for block in itertools.islice(readers.blocks([file], "", options, 1 << 18, warns=False), 1):
            for entry in itertools.islice(block.entries(), _ROWS_TRIED):
                try:
                    rows.append((entry.place, entry.record()))
                except BadRow as problem:
                    rows.append((entry.place, problem))
    except UserError as error:
        return str(error)
    return rows


def _problem(file: InputFile, rows: list[tuple[str, Any]] | str, options: ReadOptions) -> str | None:
    from .readers.kinds import how_to_convert
    from .readers.rows import to_document

    if isinstance(rows, str):
        return rows
    if remedy := how_to_convert(file, options):
        return f"{file.name} cannot be read: {remedy}."
    for place, row in rows:
        try:
            if isinstance(row, BadRow):
                raise row
            to_document(row, options, with_meta=False)
        except BadRow as problem:
            is_other_xml = file.suffix == ".xml" and not isinstance(problem, NotArticle)
            if is_other_xml or not isinstance(problem, readers.Skipped):  # a picture is no problem
                return f"{place} cannot be read: {problem}."
    return None


def _likely_text_field(rows: list[dict[str, Any]]) -> str | None:
    """The path that holds the most text, unless the rows are chats or already call their text `text`."""
    from .readers.rows import USUAL_TEXT_NAMES, may_be_chat, names_text

    if any(names_text(list(row), "text") or may_be_chat(tuple(row)) for row in rows):
        return None
    lengths: Counter[str] = Counter()
    for row in rows:
        for path, text in _strings(row, ""):
            # Addresses and markup are long too, and a usual name beats a slightly longer field.
            weight = 0 if text.startswith("http") else 0.1 if "</" in text else 1
            lengths[path] += round(len(text) * weight * (3 if path.strip().lower() in USUAL_TEXT_NAMES else 1))
    best = next((path for path, length in lengths.most_common(1) if length), None)
    differ = best and any(names_text(list(row), None) and not names_text(list(row), best) for row in rows)
    return None if differ else best


def _strings(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list | dict) and depth < 6:
        for key, inner in value.items() if isinstance(value, dict) else (("", item) for item in value):
            yield from _strings(inner, ".".join(filter(None, [path, key])), depth + 1)
