"""Clean with no run file: any files in, one file out, and the dropped documents beside it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import pyarrow as pa

from mallam.config.data import CleanConfig, Profile
from mallam.config.load import validated
from mallam.console import Progress
from mallam.documents import ledger_of
from mallam.errors import UserError, nearest_hint
from mallam.executor import Executor, local_executor
from mallam.ledger import Ledger
from mallam.readers import Block, InputFile, ReadOptions, blocks
from mallam.readers.finding import mostly_code
from mallam.standalone import Filtered, Paths, drafting, name_sources, read_options
from mallam.writers import DocumentWriter, beside, check_out, json_lines

from .boilerplate import merged, repeated_lines, sample_pages
from .cleaner import Cleaner, slices
from .keep_list import check_keep_list
from .tally import MIN_DOCUMENTS_TO_COUNT, Tally
from .transforms import Function

_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class CleanResult(Filtered):
    rules: Mapping[str, Tally]
    """For each source, `outcomes` and `changes` by script and rule, and the kept documents' `languages`."""


def clean(
    files: Paths,
    out: str | os.PathLike[str],
    *,
    profile: Profile | None = None,
    languages: str | Sequence[str] = (),
    functions: Sequence[str | Function] = (),
    text_field: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> CleanResult:
    """Writes to `out` the documents that pass the rules, repaired and with their `lang`.

    The suffix of `out` picks JSONL (plain, .gz or .zst) or Parquet. `settings` are the keys of a run file's `clean`
    section, and `functions` may also hold the functions themselves. Bad input raises `UserError`.
    """
    config = validated(CleanConfig, settings)
    options, sources = read_options(text_field, encoding, skip_bad_rows), name_sources(files)
    out, inputs = Path(out).expanduser(), [file for own in sources.values() for file in own]
    check_out(out, (file.path for file in inputs), ("dropped", "refused"))
    common = _cleaner(config, profile, languages, functions)
    cleaners = {name: replace(common, profile=profile or _likely_profile(own)) for name, own in sources.items()}
    threads = common.suits_threads(sum(file.path.stat().st_size for file in inputs))
    with drafting(out) as (_, draft), local_executor(workers, threads) as executor:
        read = partial(_blocks, sources, options, cleaners)
        repeated, size = _survey(read(), config, executor)
        tasks = ((replace(cleaner, repeated_lines=repeated), block) for cleaner, block in read())
        ledgers, tallies = _write(tasks, size, list(sources), draft, executor)
        _refuse_loss(tallies, config.max_loss, out, beside(draft, "dropped"))
    return CleanResult(out, beside(out, "dropped"), ledgers, tallies)


def _cleaner(
    config: CleanConfig, profile: str | None, languages: str | Sequence[str], functions: Sequence[str | Function]
) -> Cleaner:
    if profile is not None and profile not in get_args(Profile):
        raise UserError(f"There is no profile '{profile}'. {nearest_hint(profile, get_args(Profile))}")
    keep = [languages] if isinstance(languages, str) else list(languages)
    check_keep_list("The list of languages", keep, config.language_words)
    named = [
        validated(CleanConfig, {"functions": each}).functions[0] if isinstance(each, str) else each
        for each in functions
    ]
    return replace(Cleaner.of(config, named), languages=keep)


def _likely_profile(files: Sequence[InputFile]) -> Profile:
    return "code" if mostly_code(file.path for file in files) else "prose"


def _blocks(
    sources: Mapping[str, Sequence[InputFile]], options: ReadOptions, cleaners: Mapping[str, Cleaner]
) -> Iterator[tuple[Cleaner, Block]]:
    for name, files in sources.items():
        yield from ((cleaners[name], block) for block in blocks(files, name, options, _BLOCK_BYTES))


def _survey(tasks: Iterable[tuple[Cleaner, Block]], config: CleanConfig, executor: Executor) -> tuple[Any, int]:
    """The lines that repeat across a site, whose pages may lie in several files; and the input's size."""
    with Progress("find boilerplate") as progress:

        def with_pages() -> Iterator[Block]:
            for cleaner, block in tasks:
                if cleaner.removes_boilerplate:
                    yield block
                progress.advance(block.size)

        return repeated_lines(executor.map(_sample_block, with_pages()), config.boilerplate), int(progress.done)


def _sample_block(block: Block) -> pa.Table:
    return merged(map(sample_pages, slices(block.read().documents)))


class _Done(NamedTuple):
    source: str
    size: int
    kept: "bytes | pa.Table"
    dropped: "bytes | pa.Table"
    ledger: Ledger
    tally: Tally


def _write(
    tasks: Iterable[tuple[Cleaner, Block]], size: int, names: Sequence[str], out: Path, executor: Executor
) -> tuple[dict[str, Ledger], dict[str, Tally]]:
    ledgers, tallies = dict.fromkeys(names, Ledger()), dict.fromkeys(names, Tally())
    with DocumentWriter(out) as kept, DocumentWriter(beside(out, "dropped")) as dropped, Progress("clean", size) as bar:
        for done in executor.map(partial(_clean_block, kept.takes_lines), tasks):
            for writer, documents in ((kept, done.kept), (dropped, done.dropped)):
                (writer.write_lines if kept.takes_lines else writer.write)(documents)
            ledgers[done.source] = Ledger.total([ledgers[done.source], done.ledger])
            tallies[done.source] = Tally.total([tallies[done.source], done.tally])
            bar.advance(done.size)
    return ledgers, tallies


def _clean_block(as_lines: bool, task: tuple[Cleaner, Block]) -> _Done:
    cleaner, block = task
    rows = block.read()
    kept, dropped, tally = cleaner.clean(rows.documents)
    dropped = pa.concat_tables([dropped, rows.skipped])
    ledger = ledger_of(rows.received, kept, dropped)
    kept, dropped = (json_lines(table) if as_lines else table for table in (kept, dropped))
    return _Done(block.source, block.size, kept, dropped, ledger, tally)


def _refuse_loss(tallies: Mapping[str, Tally], max_loss: float, out: Path, drops: Path) -> None:
    """A file of a few documents, such as one page among many, is judged only as a part of the whole.

    An earlier run's output is spared, and so are the drops that belong to it.
    """
    judged = {
        f"'{name}'": tally for name, tally in tallies.items() if tally.documents.total() >= MIN_DOCUMENTS_TO_COUNT
    }
    for name, tally in (judged | {"The input": Tally.total(tallies.values())}).items():
        if loss := tally.excessive_loss(max_loss):
            shown = drops.replace(beside(out, "refused" if out.exists() else "dropped"))
            raise UserError(
                f"{name} would lose {loss}. That is more than max_loss ({max_loss}), so {out} was not written. "
                f"See why in {shown}. Then change --profile or --language, turn a rule off with "
                "--skip, or accept the loss with --max-loss 1."
            )
