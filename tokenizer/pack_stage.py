"""The pack stage: dedup/ to shards/ in a run, or files to --out. Heavy modules load only when there is work."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mallam.config import RunConfig
from mallam.config.data import PackConfig
from mallam.console import say, table, warn
from mallam.errors import UserError
from mallam.executor import Executor, local_executor, open_executor
from mallam.inputs import (
    Input,
    Paths,
    content_digests,
    file_inputs,
    output_folder,
    refuse_changed,
    split_settings,
    stored_inputs,
)
from mallam.ledger import SourceFolder, committed_sources, readable_sources
from mallam.manifest import RULES
from mallam.rules import wanted_fingerprint, with_rules
from mallam.shards.catalog import (
    Catalog,
    Counts,
    read_catalog,
    read_vocabulary,
    refuse_changing,
)
from mallam.shards.mixing import check_mix
from mallam.stage import Runner

from . import existing
from .pack_plan import TEXT, Plan, Target, refusal

if TYPE_CHECKING:
    from .held_out import Candidates
    from .pack_workers import WindowEncoder


def _pack(
    plan: Plan, inputs: Sequence[Input], data_dir: Path | None, executor: AbstractContextManager[Executor]
) -> Catalog:
    """Packs what is out of date, and commits the folder. `data_dir` is that of the run, if there is one."""
    from .pack_workers import ShardSink, WindowEncoder, pack_sources

    existing.check_folder(plan.tokenizer)
    plan.refuse_overwriting()
    sources = {each.name: each for each in inputs}
    encoder = WindowEncoder(plan.tokenizer, plan.tokenizer_digest, plan.pack.repeat_quality)
    with Runner(ShardSink(plan.folder, plan.pack, read_vocabulary(plan.tokenizer)), executor) as runner:
        targets, chosen = plan.targets(), []
        for name in plan.stale():
            target = targets[name]
            chosen.append(_documents_of(runner, plan, name, target, sources[target.source], encoder, data_dir))
            runner.open(name, target.fingerprint)
        if chosen:
            pack_sources(runner, chosen, encoder)
        refuse_changed(inputs)
        _check_outcome(plan, runner)
        for name, output in runner.outputs.items():
            if skipped := sum(part.details.get("skipped", 0) for part in output.parts.values()):
                warn(f"{name}: {skipped:,} rows were empty or could not be read, and were left out.")
            repeated = sum(part.details.get("repeated", 0) for part in output.parts.values())
            runner.commit_source(name, {"skipped_rows": skipped, "repeated_tokens": repeated})
        runner.commit(plan.listed())
        catalog = read_catalog(plan.folder)
    assert catalog is not None
    _show(catalog)
    return catalog


def _documents_of(
    runner: Runner,
    plan: Plan,
    name: str,
    target: Target,
    source: Input,
    encoder: "WindowEncoder",
    data_dir: Path | None,
) -> "Candidates":
    """Returns the documents that belong in a subfolder: all of the source's, or those that the earlier ones lack."""
    from .additions import find_additions
    from .held_out import candidates

    settings, used = plan.pack.held_out, plan.in_use()
    if target.fingerprint.inputs[TEXT] != plan.sources[source.name]:
        raise UserError(
            f"{plan.stale()[name]}, and cannot be made again, because the text of {source.name} has changed since it "
            f"was packed. Restore the file from a copy or, to give up the run that depends on it, {used[name].remedy}."
        )
    if not target.earlier:  # the first release held out by text, and its shards are repaired the same way
        return candidates(source, settings, data_dir if RULES in target.fingerprint.settings else None)
    found = find_additions(runner, source, target.earlier, encoder, plan.pack.context)
    lost, new = f"{found.lost:,} of its packed documents changed or went", sum(int(only.sum()) for only in found.only)
    if found.lost and not plan.pack.keep_in_use and name not in used:
        keep = ", or set pack.keep_in_use=true to keep these shards as they are and add the new documents"
        raise refusal(plan.folder / source.name, lost, used[source.name], keep)
    if found.lost:
        warn(f"{source.name}: {lost}. Training goes on reading them as they were packed.")
    if new:
        say(f"{source.name} has {new:,} new documents. They join the mix as {name} at the step where training resumes.")
    added = candidates(replace(source, name=name), settings.model_copy(update={"min_documents": 0}), None)
    return added._replace(windows=partial(found.windows, source))


def _check_outcome(plan: Plan, runner: Runner) -> None:
    """While the folder is still as it was. A source that is only repaired must have come out the same."""
    from mallam.shards.writer import training_digest, training_shards

    plan.refuse_overwriting()  # a run may have started meanwhile
    outputs = runner.outputs
    kept = {name: made for name in plan.listed() if name not in outputs and (made := plan.summary(name))}
    if not any(map(training_shards, outputs.values())) and not any(made.train.samples for made in kept.values()):
        raise UserError("There are no documents to pack. Check the sources and what was dropped.")
    digests = {name: made.digest for name, made in kept.items()}
    refuse_changing(plan.folder, digests | {name: training_digest(output) for name, output in outputs.items()})


def _show(catalog: Catalog) -> None:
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


# In a run


def check(config: RunConfig) -> None:
    if config.sources and not config.train.shards:
        check_mix(config.train.mix, config.sources)
    _run_plan(config, {}).refuse_overwriting()


def why_outdated(config: RunConfig) -> str | None:
    sources = committed_sources(config.data_dir / "dedup")
    if sources is None:
        return "dedup has not finished"
    return _run_plan(config, sources).why_outdated()


def run(config: RunConfig) -> None:
    if why_outdated(config) is None:
        return
    sources = readable_sources(config.data_dir / "dedup")
    _pack(_run_plan(config, sources), stored_inputs(sources), config.data_dir, open_executor(config))
    mixes = config.train.mix
    if mixes and mixes[0].from_step == 1 and all(mix.weights for mix in mixes):
        for name in sources:
            if not any(name in (mix.weights or ()) for mix in mixes):
                warn(f"train.mix gives '{name}' no weight, so it will not be trained on.")


def _run_plan(config: RunConfig, sources: Mapping[str, SourceFolder]) -> Plan:
    digests, data = {name: source.digest for name, source in sources.items()}, config.data_dir
    return Plan(data / "shards", config.pack, data / "tokenizer", digests, partial(wanted_fingerprint, config, "pack"))


# Alone


def pack(
    files: Paths, out: str | os.PathLike[str], *, tokenizer: str | Path, workers: int | None = None, **settings: Any
) -> Catalog:
    """Writes MDS shards into the folder `out`, a source for each file, folder or glob, and returns the counts.

    `settings` are the keys of the `pack` section and those that say how to read files. Nothing is held out unless
    they include `held_out`.
    """
    options, config = split_settings({"held_out": {"fraction": 0}, **settings}, PackConfig)
    if config.repeat_quality:
        raise UserError("repeat_quality needs the scores that clean stores in a run. Set it in a run file.")
    folder, place = output_folder(out), existing.locate(tokenizer)
    inputs = file_inputs(files, options, [folder, place] if isinstance(place, Path) else [folder])
    for source in (source for source in inputs if (folder / source.name).is_dir()):
        if any(file.path.resolve().is_relative_to(folder / source.name) for file in source.files):
            raise UserError(
                f"The shards of {source.name} would go into {folder / source.name}, among its text. "
                "Choose another --out."
            )
    before = read_catalog(folder)
    with tempfile.TemporaryDirectory() as scratch:
        if not isinstance(place, Path) or not existing.is_ready(place):
            existing.fetch(tokenizer, place := Path(scratch))
        elif not existing.check_folder(place):  # ours was checked when it was made
            existing.check_usable(tokenizer, place)
        digests = content_digests(inputs, folder / ".inputs.json")
        plan = Plan(folder, config, place, digests, lambda _, fingerprint: with_rules("pack", fingerprint))
        catalog = _pack(plan, inputs, None, local_executor(workers))
    if before and (left_out := [name for name in before.sources if name not in catalog.sources]):
        warn(f"{out} no longer lists {', '.join(left_out)}. To add a source, name the earlier files with the new one.")
    return catalog
