"""The pack stage: which sources must be packed and whether that is allowed, in a run or alone.

Shards that a run depends on are never changed. Documents that such a source gains are packed beside it, as the
additions SOURCE+1, SOURCE+2 and so on. Heavy modules load only when there is work.
"""

import itertools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mallam import manifest
from mallam.config import RunConfig
from mallam.config.data import PackConfig
from mallam.console import say, table, warn
from mallam.errors import UserError
from mallam.executor import Executor, local_executor, open_executor
from mallam.files import digest_of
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
from mallam.manifest import RULES, Fingerprint
from mallam.rules import wanted_fingerprint, with_rules
from mallam.shards.catalog import (
    HELD_OUT,
    SHARDS,
    TRAIN,
    Catalog,
    Claim,
    Counts,
    SourceSummary,
    addition_name,
    read_catalog,
    read_vocabulary,
    refuse_changing,
    standing_claims,
)
from mallam.shards.mixing import check_mix
from mallam.stage import Runner

from . import existing

if TYPE_CHECKING:
    from .held_out import Candidates
    from .pack_workers import Packer

_TEXT, _TOKENIZER, _EARLIER = "its text", "the tokenizer", "its earlier shards"


class _Target(NamedTuple):
    """A subfolder of the shards: a source, or an addition to one."""

    source: str
    fingerprint: Fingerprint
    earlier: tuple[str, ...]
    """The subfolders that hold the source's other documents."""


@dataclass(frozen=True)
class _Plan:
    folder: Path
    pack: PackConfig
    tokenizer: Path
    sources: Mapping[str, str]
    """The digest of each source's documents."""
    versioned: Callable[[Path, Fingerprint], Fingerprint]
    """Adds the version of the rules to a subfolder's fingerprint."""

    def targets(self) -> dict[str, _Target]:
        """Each source's subfolders in use, and a last one for its present documents unless those have them."""
        used, targets = self.in_use(), {}
        for source, digest in self.sources.items():
            earlier: list[str] = []
            for name in map(partial(addition_name, source), itertools.count()):
                if earlier and name in self.sources:
                    raise UserError(f"Text added to '{source}' is packed as '{name}'. Rename the source of that name.")
                made = self._made(name) if name in used else None
                inputs = {_TOKENIZER: self.tokenizer_digest, _TEXT: made.inputs.get(_TEXT, "") if made else digest}
                if earlier:
                    inputs[_EARLIER] = digest_of([used[each].sources[each] for each in earlier])
                targets[name] = _Target(source, self._wanted(name, inputs, made), tuple(earlier))
                if inputs[_TEXT] == digest and (not made or addition_name(source, len(earlier) + 1) not in used):
                    break
                earlier.append(name)
        return targets

    def stale(self) -> dict[str, str]:
        """The subfolders to pack, each with the reason."""
        targets = self.targets().items()
        reasons = {name: manifest.why_outdated(self.folder / name, SHARDS, each.fingerprint) for name, each in targets}
        return {name: reason for name, reason in reasons.items() if reason}

    def listed(self) -> list[str]:
        """The folder's sources. One that a run depends on stays, even if this config does not name it."""
        filled = [name for name, target in self.targets().items() if not target.earlier or self._has_documents(name)]
        return list(dict.fromkeys([*filled, *self.in_use()]))

    def why_outdated(self) -> str | None:
        catalog = read_catalog(self.folder)
        if catalog is None:
            return "it has not finished" if self.folder.is_dir() else "it has not run"
        if stale := self.stale():
            name = next(iter(stale))
            source, more = self.targets()[name].source, f"; and {len(stale) - 1} more sources" * (len(stale) > 1)
            if name in catalog.sources:
                return f"{name}: {stale[name]}{more}"
            return f"{name} is new{more}" if name == source else f"{source}: {_TEXT} changed{more}"
        if {name: self.summary(name) for name in self.listed()} != catalog.sources:
            return "its list of sources changed"
        return None if (self.folder / "index.json").is_file() else "its index is missing"

    def in_use(self) -> dict[str, Claim]:
        """For each subfolder whose present shards a run depends on, one such run."""
        used = {}
        for claim in standing_claims(self.folder):
            for name, digest in claim.sources.items():
                if (made := self.summary(name)) and made.digest == digest:
                    used[name] = claim
        return used

    def refuse_overwriting(self) -> None:
        """Spares others' files, and shards in use. Repairing a damaged shard is allowed: it makes the same bytes."""
        if not (self.folder / ".lease").exists() and read_catalog(self.folder) is None:
            inner = (f"{name}/{split}" for name in self.sources for split in (TRAIN, HELD_OUT))
            for path in (self.folder / name for name in ("index.json", *inner) if (self.folder / name).exists()):
                raise UserError(f"{path} would be overwritten, and mallam did not write it. Choose another folder.")
        for name, claim in self.in_use().items():
            made = self._made(name)
            inputs = {**made.inputs, _TOKENIZER: self.tokenizer_digest} if self.sources else made.inputs
            if changes := self._wanted(name, inputs, made).changes_since(made):
                raise _refusal(self.folder / name, "; ".join(changes), claim)

    def summary(self, name: str) -> SourceSummary | None:
        made = manifest.read_manifest(self.folder / name, SHARDS)
        return SourceSummary.of(made) if made else None

    def _has_documents(self, name: str) -> bool:
        return bool((made := self.summary(name)) and (made.train.documents or made.held_out))

    def _wanted(self, name: str, inputs: Mapping[str, str], in_use: Fingerprint | None) -> Fingerprint:
        """Shards in use stay under the rules of the release that made them."""
        wanted = self.versioned(self.folder / name, Fingerprint(self._settings, inputs))
        if in_use is None:
            return wanted
        rules = {key: value for key, value in in_use.settings.items() if key == RULES}
        return replace(wanted, settings={"pack": wanted.settings["pack"], **rules})

    def _made(self, name: str) -> Fingerprint:
        made = manifest.read_manifest(self.folder / name, SHARDS)
        assert made is not None
        return made.fingerprint

    @cached_property
    def _settings(self) -> dict[str, Any]:
        changed = self.pack.model_dump(mode="json", exclude_defaults=True, exclude={"keep_in_use"})
        if not changed.get("held_out"):
            changed.pop("held_out", None)
        return {"pack": {"context": self.pack.context, "method": self.pack.method, **changed}}

    @cached_property
    def tokenizer_digest(self) -> str:
        return existing.tokenizer_digest(self.tokenizer)


def _refusal(folder: Path, cause: str, claim: Claim, other_way: str = "") -> UserError:
    return UserError(
        f"The shards in {folder} would be overwritten ({cause}), but the run in {claim.run_dir} depends on them. To go "
        f"on with that run, undo the change{other_way}. For a new model, set another run_dir and data_dir. To give "
        f"that run up, {claim.remedy}."
    )


def _pack(
    plan: _Plan, inputs: Sequence[Input], data_dir: Path | None, executor: AbstractContextManager[Executor]
) -> Catalog:
    """Packs what is out of date, and commits the folder. `data_dir` is that of the run, if there is one."""
    from .pack_workers import Packer, ShardSink, pack_sources

    existing.check_folder(plan.tokenizer)
    plan.refuse_overwriting()
    sources, packer = (
        {each.name: each for each in inputs},
        Packer(plan.tokenizer, plan.tokenizer_digest, plan.pack.repeat_quality),
    )
    with Runner(ShardSink(plan.folder, plan.pack, read_vocabulary(plan.tokenizer)), executor) as runner:
        targets, chosen = plan.targets(), []
        for name in plan.stale():
            chosen.append(
                _documents(runner, plan, name, targets[name], sources[targets[name].source], packer, data_dir)
            )
            runner.open(name, targets[name].fingerprint)
        if chosen:
            pack_sources(runner, chosen, packer)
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


def _documents(
    runner: Runner, plan: _Plan, name: str, target: _Target, source: Input, packer: "Packer", data_dir: Path | None
) -> "Candidates":
    """Returns the documents that belong in a subfolder: all of the source's, or those that the earlier ones lack."""
    from .additions import find_additions
    from .held_out import candidates

    settings, used = plan.pack.held_out, plan.in_use()
    if target.fingerprint.inputs[_TEXT] != plan.sources[source.name]:
        raise UserError(
            f"{plan.stale()[name]}, and cannot be made again, because the text of {source.name} has changed since it "
            f"was packed. Restore the file from a copy or, to give up the run that depends on it, {used[name].remedy}."
        )
    if not target.earlier:  # the first release held out by text, and its shards are repaired the same way
        return candidates(source, settings, data_dir if RULES in target.fingerprint.settings else None)
    found = find_additions(runner, source, target.earlier, packer, plan.pack.context)
    lost, new = f"{found.lost:,} of its packed documents changed or went", sum(int(only.sum()) for only in found.only)
    if found.lost and not plan.pack.keep_in_use and name not in used:
        keep = ", or set pack.keep_in_use=true to keep these shards as they are and add the new documents"
        raise _refusal(plan.folder / source.name, lost, used[source.name], keep)
    if found.lost:
        warn(f"{source.name}: {lost}. Training goes on reading them as they were packed.")
    if new:
        say(f"{source.name} has {new:,} new documents. They join the mix as {name} at the step where training resumes.")
    added = candidates(replace(source, name=name), settings.model_copy(update={"min_documents": 0}), None)
    return added._replace(windows=partial(found.windows, source))


def _check_outcome(plan: _Plan, runner: Runner) -> None:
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


def _run_plan(config: RunConfig, sources: Mapping[str, SourceFolder]) -> _Plan:
    digests, data = {name: source.digest for name, source in sources.items()}, config.data_dir
    return _Plan(data / "shards", config.pack, data / "tokenizer", digests, partial(wanted_fingerprint, config, "pack"))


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
        plan = _Plan(folder, config, place, digests, lambda _, fingerprint: with_rules("pack", fingerprint))
        catalog = _pack(plan, inputs, None, local_executor(workers))
    if before and (left_out := [name for name in before.sources if name not in catalog.sources]):
        warn(f"{out} no longer lists {', '.join(left_out)}. To add a source, name the earlier files with the new one.")
    return catalog
