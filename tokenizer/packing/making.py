"""Packing the sources that a plan finds out of date."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from mallam.console import Progress, say, table, warn
from mallam.errors import UserError
from mallam.executor import Executor
from mallam.lease import Lease
from mallam.output import Output, Part
from mallam.shards.catalog import SHARDS, Catalog, Counts
from mallam.shards.claims import refuse_changing
from mallam.shards.folder import commit_folder, commit_source, training_digest, training_shards
from mallam.shards.vocabulary import read_vocabulary

from ..held_out import HeldOut, survey
from ..windows import Corpus
from .plan import Plan
from .worker import Packer, Task


def make(plan: Plan, corpus: Corpus, executor: Executor) -> Catalog:
    vocabulary = read_vocabulary(plan.tokenizer)
    plan.refuse_overwriting()
    with Lease(plan.folder) as lease:
        outputs = {name: Output(plan.folder / name, SHARDS, plan.fingerprint(name), lease) for name in plan.stale()}
        if outputs:
            _pack(plan, corpus, executor, outputs)
        _check_outcome(plan, outputs)
        for name, output in outputs.items():
            if skipped := sum(part.details.get("skipped", 0) for part in output.parts.values()):
                warn(f"{name}: {skipped:,} rows were empty or could not be read, and were left out.")
            commit_source(output, {"skipped_rows": skipped})
        catalog = commit_folder(lease, plan.listed(), plan.pack.context, vocabulary)
    show(catalog)
    return catalog


def _check_outcome(plan: Plan, outputs: Mapping[str, Output]) -> None:
    """While the folder is still as it was. A source that is only mended must have come out the same."""
    plan.refuse_overwriting()  # a run may have started meanwhile
    kept = {name: made for name in plan.listed() if name not in outputs and (made := plan.summary(name))}
    if not any(map(training_shards, outputs.values())) and not any(made.train.samples for made in kept.values()):
        raise UserError("There are no documents to pack. Check the sources and what was dropped.")
    digests = {name: made.digest for name, made in kept.items()}
    refuse_changing(plan.folder, digests | {name: training_digest(output) for name, output in outputs.items()})


def _pack(plan: Plan, corpus: Corpus, executor: Executor, outputs: Mapping[str, Output]) -> None:
    """If any check doubts gigatoken, nothing that it encoded is kept."""
    settings, held_out = plan.pack.held_out, dict.fromkeys(outputs, HeldOut())
    if settings.fraction:
        held_out = {name: s.held_out(settings) for name, s in survey(corpus, outputs, settings, executor).items()}
    packer = Packer(plan.pack, plan.tokenizer, plan.tokenizer_digest)
    _run("packing", packer, corpus, outputs, held_out, executor)
    parts = [(output, key, part.details) for output in outputs.values() for key, part in output.parts.items()]
    if doubt := next((notes["doubt"] for _, _, notes in parts if notes.get("doubt")), None):
        warn(f"Encoded with `tokenizers`, which is slower, and not with gigatoken: {doubt}.")
        for output, key, notes in parts:
            if notes.get("fast"):
                del output.parts[key]
        _run("packing again", replace(packer, allow_fast=False), corpus, outputs, held_out, executor)


def _run(
    label: str,
    packer: Packer,
    corpus: Corpus,
    outputs: Mapping[str, Output],
    held_out: Mapping[str, HeldOut],
    executor: Executor,
) -> None:
    def tasks() -> Iterator[tuple[str, str, Task, Path]]:
        for name, output in outputs.items():
            for window in corpus.windows([name]):
                yield name, str(window.number), (window, held_out[name].limit), output.scratch
            if held_out[name].documents:
                yield name, "held out", held_out[name].documents, output.scratch

    missing = (task for task in tasks() if task[1] not in outputs[task[0]].parts)
    with Progress(label, unit="windows") as progress:
        for name, key, part in executor.map(partial(_call, packer), missing):
            outputs[name].add(key, part)
            progress.advance()


def _call(packer: Packer, task: tuple[str, str, Task, Path]) -> tuple[str, str, Part]:
    return task[0], task[1], packer(task[2], task[3])


def show(catalog: Catalog) -> None:
    rows = {name: (s.train, sum(s.held_out.values(), Counts())) for name, s in catalog.sources.items()}
    if len(rows) > 1:
        train, held_out = (sum(column, Counts()) for column in zip(*rows.values(), strict=True))
        rows["(all)"] = train, held_out
    table(
        ["source", "documents", "tokens", "samples", "padding", "held-out documents"],
        [
            (name, train.documents, train.tokens, train.samples, _padding(train, catalog.context), held.documents)
            for name, (train, held) in rows.items()
        ],
    )
    say(f"A sample has {catalog.context:,} tokens, of a vocabulary of {catalog.vocabulary.size:,}.")


def _padding(counts: Counts, context: int) -> str:
    return f"{1 - counts.tokens / (counts.samples * context):6.2%}" if counts.samples else ""
