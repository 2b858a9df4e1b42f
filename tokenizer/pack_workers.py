"""What `pack` has its workers do: encode a window (some 50 MB of a source), and write its shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from mallam.config.data import PackConfig
from mallam.console import warn
from mallam.documents import write_parquet
from mallam.inputs import total_size
from mallam.lease import Lease
from mallam.manifest import Fingerprint
from mallam.output import Output, Part
from mallam.shards import Encoded
from mallam.shards.catalog import HELD_OUT_TEXTS, SHARDS, TRAIN, Vocabulary
from mallam.shards.writer import commit_folder, commit_source, held_out_part, train_part
from mallam.stage import Job, Runner, Sink

from .encoding import encoder_for
from .held_out import Candidates, HeldOut, Rule, choose
from .windows import Window


class _HeldOutPiece(NamedTuple):
    documents: pa.Table
    size: int = 0


class _Tokens(NamedTuple):
    """An encoded window, under the key TRAIN, or, by language, the encoded `held_out` documents."""

    documents: dict[str, Encoded]
    window: int
    held_out: pa.Table | None
    notes: dict[str, Any]


@dataclass(frozen=True)
class WindowEncoder:
    """Encodes pieces in a worker, and notes whether gigatoken was used (`fast`) or should not be (`doubt`)."""

    tokenizer: Path
    tokenizer_digest: str
    repeat_quality: Mapping[float, int] = field(default_factory=dict)
    allow_fast: bool = True

    def __call__(self, rule: Rule, piece: Window | _HeldOutPiece) -> _Tokens:
        notes: dict[str, Any] = {"skipped": 0, "repeated": 0}
        if isinstance(piece, _HeldOutPiece):
            table, names = piece.documents, sorted(set(piece.documents["lang"].to_pylist()))
            languages = {name: self.encode(table.filter(pc.equal(table["lang"], name)), notes) for name in names}
            return _Tokens(languages, 0, table, notes)
        encoded = []
        for table, skipped in piece.tables():
            training = rule.training(table)
            encoded.append(self.encode(_with_repeats(training, self.repeat_quality), notes))
            notes["repeated"] += int(encoded[-1].lengths[len(training) :].sum())
            notes["skipped"] += skipped
        return _Tokens({TRAIN: Encoded.joined(encoded)}, piece.number, None, notes)

    def encode(self, table: pa.Table, notes: dict[str, Any]) -> Encoded:
        encoder = encoder_for(self.tokenizer, self.tokenizer_digest)
        notes["doubt"] = notes.get("doubt") or encoder.doubt(table)
        fast = self.allow_fast and not notes["doubt"]
        notes["fast"] = notes.get("fast") or fast
        return encoder.encode(table, fast)


def _with_repeats(table: pa.Table, repeat_quality: Mapping[float, int]) -> pa.Table:
    """The documents, then a second copy of those that are good enough, then a third, and so on."""
    copies = [table]
    for copy in range(2, max(repeat_quality.values(), default=1) + 1):
        least = min(quality for quality, times in repeat_quality.items() if times >= copy)
        copies.append(table.filter(pc.greater_equal(table["quality"], least)))
    return pa.concat_tables(copies)


class ShardSink(Sink):
    """Writes the shards of what a `WindowEncoder` returns. The runner calls `store` in the same worker."""

    def __init__(self, folder: Path, settings: PackConfig, vocabulary: Vocabulary) -> None:
        super().__init__(folder, SHARDS)
        self._context, self._vocabulary = settings.context, vocabulary
        self.store = partial(_write_shards, settings, vocabulary)

    def commit_source(self, output: Output, details: Mapping[str, Any]) -> None:
        commit_source(output, details)

    def commit(self, lease: Lease, sources: list[str], fingerprint: Fingerprint) -> None:
        commit_folder(lease, sources, self._context, self._vocabulary)


def _write_shards(settings: PackConfig, vocabulary: Vocabulary, tokens: _Tokens, number: int, scratch: Path) -> Part:
    if tokens.held_out is None:
        part = train_part(scratch, tokens.window, tokens.documents[TRAIN], vocabulary, settings)
    else:
        (scratch / HELD_OUT_TEXTS).parent.mkdir(exist_ok=True)
        write_parquet(tokens.held_out.select(["id", "lang", "text"]), scratch / HELD_OUT_TEXTS)
        part = held_out_part(scratch, tokens.documents, vocabulary, settings, [HELD_OUT_TEXTS])
    return replace(part, details={**part.details, **tokens.notes})


def pack_sources(runner: Runner, sources: Sequence[Candidates], encoder: WindowEncoder) -> None:
    """Writes the parts of the opened sources. If any check doubts gigatoken, nothing that it encoded is kept."""
    held_out, total = choose(runner, sources), total_size(each.source for each in sources)
    runner.write("packing", _jobs(sources, held_out, encoder), total)
    parts = [(output, key, part.details) for output in runner.outputs.values() for key, part in output.parts.items()]
    if doubt := next((notes["doubt"] for _, _, notes in parts if notes.get("doubt")), None):
        warn(f"Encoded with `tokenizers`, which is slower, and not with gigatoken: {doubt}.")
        for output, key, notes in parts:
            if notes.get("fast"):
                del output.parts[key]
        runner.write("packing again", _jobs(sources, held_out, replace(encoder, allow_fast=False)), total)


def _jobs(sources: Iterable[Candidates], held_out: Mapping[str, HeldOut], encoder: WindowEncoder) -> Iterator[Job]:
    for each in sources:
        name = each.source.name
        rule, documents, _ = held_out[name]
        yield Job(name, partial(encoder, rule), each.windows())
        if documents:  # numbered apart from the windows, whose count is not known yet
            yield Job(name, partial(encoder, rule), [_HeldOutPiece(documents)], first=-1)
