"""Dedup with no run file: any files in, one file out, and the removals beside it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

import pyarrow as pa

from mallam.config.data import DedupConfig
from mallam.config.load import validated
from mallam.console import Progress
from mallam.documents import DUPLICATE_SCHEMA, text_bytes, with_column
from mallam.executor import Executor, local_executor
from mallam.ledger import Ledger
from mallam.readers.finding import plain_bytes
from mallam.standalone import Filtered, Paths, drafting, name_sources, read_options
from mallam.writers import DocumentWriter, beside, check_out, json_lines

from .direct import DirectWriter
from .inputs import FilePiece, changed_meanwhile, cut_pieces, state_of
from .search import Findings, find_duplicates
from .signatures import Span, sign
from .verdicts import Verdicts

Batch: TypeAlias = "bytes | memoryview | pa.Table"
_DEFAULT = DedupConfig.model_construct()


@dataclass(frozen=True)
class DedupResult(Filtered):
    """Each document in `dropped_out` also names its keeper and their similarity."""

    overflowed: int
    """Documents that were compared with only a sample of their look-alikes."""
    pairs_compared: int
    bytes_read_again: int
    """The text and n-grams that were read to check candidates."""


def dedup(
    files: Paths,
    out: str | os.PathLike[str],
    *,
    threshold: float = _DEFAULT.threshold,
    ngram: int = _DEFAULT.ngram,
    scope: Literal["all", "source"] = _DEFAULT.scope,
    near: bool = _DEFAULT.near,
    bucket_size: int = _DEFAULT.bucket_size,
    text_field: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    workers: int | None = None,
) -> DedupResult:
    """Writes to `out` the documents that are not exact or near copies of an earlier one.

    The suffix of `out` picks JSONL (plain, .gz or .zst) or Parquet. The settings are those of a run file's
    `dedup` section. Bad input raises `UserError`. After a kill, the same call reuses its signatures.
    """
    settings = {"threshold": threshold, "ngram": ngram, "scope": scope, "near": near, "bucket_size": bucket_size}
    config = validated(DedupConfig, settings)
    options, sources = read_options(text_field, encoding, skip_bad_rows), name_sources(files)
    out = Path(out).expanduser()
    inputs = [file for own in sources.values() for file in own]
    check_out(out, (file.path for file in inputs))
    with drafting(out, resumable=True) as (lease, draft), local_executor(workers, threads=True) as executor:
        states, scratch = {name: state_of(own) for name, own in sources.items()}, draft.parent
        cut = cut_pieces(sources, options, scratch)
        pieces, corpus = sign(cut, plain_bytes(inputs), config, executor, lease.folder / "signatures")
        found = find_duplicates(pieces, corpus, len(sources), config, executor, scratch)
        ledgers = _write(pieces, list(sources), found, draft, executor)
        if changed := [name for name, own in sources.items() if state_of(own) != states[name]]:
            raise changed_meanwhile(changed[0])
    overflowed = sum(found.overflowed)
    return DedupResult(out, beside(out, "dropped"), ledgers, overflowed, found.pairs_compared, found.bytes_read_again)


def _write(
    pieces: Sequence[FilePiece], names: Sequence[str], findings: Findings, out: Path, executor: Executor
) -> dict[str, Ledger]:
    ledgers: dict[str, list[Ledger]] = {name: [] for name in names}
    tasks = ((piece, findings.corpus.whole(index)) for index, piece in enumerate(pieces))
    with (
        DirectWriter(out) if out.suffix.lower() in (".jsonl", ".ndjson") else DocumentWriter(out) as kept_file,
        DocumentWriter(beside(out, "dropped")) as dropped_file,
        Progress("writing", sum(piece.size for piece in pieces)) as progress,
    ):
        split = partial(_split, findings.verdicts, names, kept_file.takes_lines)
        _append(dropped_file, DUPLICATE_SCHEMA.empty_table())
        for piece, (kept, dropped, ledger) in zip(pieces, executor.map(split, tasks), strict=True):
            _append(kept_file, kept)
            _append(dropped_file, dropped)
            ledgers[names[piece.source]].append(ledger)
            progress.advance(piece.size)
    return {name: Ledger.total(own) for name, own in ledgers.items()}


def _append(writer: DocumentWriter | DirectWriter, batch: Batch) -> None:
    if isinstance(batch, bytes | memoryview):
        writer.write_lines(batch)
    else:
        assert isinstance(writer, DocumentWriter)
        writer.write(batch)


def _split(
    verdicts: Verdicts, names: Sequence[str], as_lines: bool, task: tuple[FilePiece, Span]
) -> tuple[Batch, Batch, Ledger]:
    """A piece's kept documents, its dropped ones, and their count."""
    piece, span = task
    removals = verdicts.removals(span.documents)
    if as_lines and (lines := piece.lines(len(span.rows), span.places())):
        kept, skipped = lines.copy(removals.stays), lines.skipped
        removed = with_column(lines.parse(~removals.stays, full=True), "id", span.ids().take(removals.rows))
    else:
        rows = piece.block.read()
        table, skipped = rows.documents.filter(removals.stays), rows.skipped
        kept, removed = json_lines(table) if as_lines else table, rows.documents.take(removals.rows)
    dropped = pa.concat_tables([removals.explained(removed, names), skipped], promote_options="default")
    reasons = {
        entry["values"]: entry["counts"] for entry in dropped["reason"].combine_chunks().value_counts().to_pylist()
    }
    kept_bytes = span.file.text_bytes - text_bytes(removed)
    ledger = Ledger(len(span.rows) + len(skipped), int(removals.stays.sum()), kept_bytes, reasons)
    return kept, json_lines(dropped) if as_lines else dropped, ledger
