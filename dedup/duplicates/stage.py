"""The dedup stage: clean/ to dedup/ in a run, or files to --out. Heavy modules load only when there is work."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mallam import manifest
from mallam.config import RunConfig
from mallam.config.data import DedupConfig
from mallam.console import human_bytes, say
from mallam.executor import local_executor, open_executor
from mallam.files import digest_of
from mallam.inputs import Input, Paths, file_inputs, refuse_changed, split_settings, stored_inputs, total_size
from mallam.ledger import DOCUMENTS, Filtered, SourceFolder, committed_sources, print_ledgers, readable_sources
from mallam.manifest import Fingerprint
from mallam.rules import changes_to, wanted_fingerprint, with_rules
from mallam.stage import Job, Runner

if TYPE_CHECKING:
    from .search import Findings

SIGNATURES = ".signatures"


def _dedup(runner: Runner, inputs: Sequence[Input], config: DedupConfig, as_lines: bool) -> "Findings":
    """Searches all the inputs, then writes and commits those that the runner has opened."""
    from .inputs import SignedPiece, keyed_pieces, split
    from .search import find_duplicates
    from .signatures import sign

    names, cache = [each.name for each in inputs], runner.lease.folder / SIGNATURES
    pieces, corpus = sign(keyed_pieces(inputs, runner.scratch), total_size(inputs), config, runner.executor, cache)
    findings = find_duplicates(pieces, corpus, len(names), config, runner.executor, runner.scratch)
    signed: dict[str, list[SignedPiece]] = {name: [] for name in names}
    for index, piece in enumerate(pieces):
        signed[names[piece.source]].append(SignedPiece(piece, corpus.whole(index)))
    function = partial(split, findings.verdicts, names, as_lines)
    total = sum(piece.size for name in runner.outputs for piece in signed[name])
    runner.write("writing", (Job(name, function, signed[name]) for name in runner.outputs), total)
    for name, overflowed in zip(names, findings.overflowed, strict=True):
        if name in runner.outputs:
            runner.commit_source(name, {"overflowed": overflowed})
    return findings


def _fingerprints(config: DedupConfig, digests: Mapping[str, str]) -> dict[str, Fingerprint]:
    """A source's fate depends on the sources before it, and never on those after it."""
    fingerprints, earlier = {}, ""
    for name, digest in digests.items():
        inputs = {f"clean/{name}": digest, "the earlier sources": earlier}
        fingerprints[name] = Fingerprint({"dedup": config.model_dump(mode="json")}, inputs)
        if config.scope == "all":
            earlier = digest_of(inputs)
    return fingerprints


# In a run


def check(config: RunConfig) -> None:
    """The config's types say all that can be known before the documents exist."""


def changed_settings(config: RunConfig, name: str) -> list[str]:
    return changes_to(config, "dedup", name, Fingerprint({"dedup": config.dedup.model_dump(mode="json")}))


def why_outdated(config: RunConfig) -> str | None:
    sources = committed_sources(config.data_dir / "clean")
    if sources is None:
        return "clean has not finished"
    folder = config.data_dir / "dedup"
    reason = manifest.why_outdated(folder, DOCUMENTS, _whole_fingerprint(config, sources))
    for name, fingerprint in _source_fingerprints(config, sources).items():
        reason = reason or manifest.why_outdated(folder / name, DOCUMENTS, fingerprint)
    return reason


def run(config: RunConfig) -> None:
    if why_outdated(config) is None:
        return
    from mallam.sinks import FolderSink

    sources, folder = readable_sources(config.data_dir / "clean"), config.data_dir / "dedup"
    with Runner(FolderSink(folder), open_executor(config, threads=True)) as runner:
        for name, fingerprint in _source_fingerprints(config, sources).items():
            runner.open(name, fingerprint)
        if runner.outputs:
            findings = _dedup(runner, stored_inputs(sources), config.dedup, as_lines=False)
            runner.lease.check()
            _keep_signatures(folder / SIGNATURES, findings)
        runner.commit(sources, _whole_fingerprint(config, sources))
    print_ledgers({name: source.ledger for name, source in readable_sources(folder).items()})


def _keep_signatures(cache: Path, findings: "Findings") -> None:
    files = findings.corpus.files
    for unused in set(cache.iterdir()) - {file.path for file in files}:
        unused.unlink(missing_ok=True)
    say(
        f"Reused the signatures of {sum(file.reused for file in files):,} of {len(files):,} parts. Compared "
        f"{findings.pairs_compared:,} pairs, for which {human_bytes(findings.bytes_read_again)} was read again."
    )


def _whole_fingerprint(config: RunConfig, sources: Mapping[str, SourceFolder]) -> Fingerprint:
    inputs = {f"clean/{name}": source.digest for name, source in sources.items()}
    settings = {"dedup": config.dedup.model_dump(mode="json")}
    return Fingerprint(settings, {**inputs, "the order of the sources": digest_of(list(sources))})


def _source_fingerprints(config: RunConfig, sources: Mapping[str, SourceFolder]) -> dict[str, Fingerprint]:
    plain = _fingerprints(config.dedup, {name: source.digest for name, source in sources.items()})
    return {name: wanted_fingerprint(config, "dedup", config.data_dir / "dedup" / name, plain[name]) for name in plain}


# Alone


@dataclass(frozen=True)
class DedupResult(Filtered):
    """Each document in `dropped_out` also names its keeper and their similarity."""

    overflowed: int
    """Documents that were compared with only a sample of their look-alikes."""
    pairs_compared: int
    bytes_read_again: int
    """The text and n-grams that were read to check candidates."""


def dedup(files: Paths, out: str | os.PathLike[str], *, workers: int | None = None, **settings: Any) -> DedupResult:
    """Writes to `out` the documents that are not exact or near copies of an earlier one.

    The suffix of `out` picks JSONL (plain, .gz or .zst) or Parquet. `settings` are the keys of a run file's `dedup`
    section and those that say how to read files. Bad input raises `UserError`. After a kill, the same call reuses its
    signatures and what it had written.
    """
    from mallam.documents import DUPLICATE_SCHEMA
    from mallam.sinks import FileSink

    options, config = split_settings(settings, DedupConfig)
    inputs = file_inputs(files, options)
    sink = FileSink(out, (file for each in inputs for file in each.files), DUPLICATE_SCHEMA)
    with Runner(sink, local_executor(workers, threads=True)) as runner:
        for name, fingerprint in _fingerprints(config, {each.name: each.digest for each in inputs}).items():
            runner.open(name, with_rules("dedup", fingerprint))
        found = _dedup(runner, inputs, config, sink.takes_lines)
        refuse_changed(inputs)
        runner.commit(runner.outputs)
    ledgers = {name: runner.ledger(name) for name in runner.outputs}
    counts = sum(found.overflowed), found.pairs_compared, found.bytes_read_again
    return DedupResult(sink.out, sink.dropped_out, ledgers, *counts)
