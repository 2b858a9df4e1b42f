"""The stages in order, and which of them must run."""

import contextlib
import glob
import importlib
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, cast

from . import backup, notify
from .config import RunConfig, yaml_files
from .config.load import SAVED_CONFIG, save_config
from .console import human_seconds, say
from .errors import UserError, nearest_hint
from .folders import DATA_FOLDERS, DOCUMENT_FOLDERS
from .inputs import listing_once
from .manifest import PRUNED
from .rules import announce_missed_changes
from .shards.catalog import standing_claims


class Stage(Protocol):
    """A module that imports nothing heavy until `run` has work to do.

    Scrape, clean and dedup also have `changed_settings(config, source)`: why they would make a source's documents
    again even if its input were unchanged.
    """

    def check(self, config: RunConfig) -> None:
        """Raises the UserErrors that can be known before any stage has run."""

    def why_outdated(self, config: RunConfig) -> str | None: ...

    def run(self, config: RunConfig, **options: Any) -> None: ...


# Stage -> its module, and the stages whose files it reads.
STAGES = {
    "scrape": ("scraping.stage", ()),
    "clean": ("dedup.cleaning.stage", ("scrape",)),
    "dedup": ("dedup.duplicates.stage", ("clean",)),
    "tokenizer": ("tokenizer.training", ("dedup",)),
    "pack": ("tokenizer.pack_stage", ("dedup", "tokenizer")),
    "train": ("pretrain.stage", ("pack",)),
    "eval": ("pretrain.evaluation.stage", ("train",)),
    "export": ("pretrain.release.stage", ("train",)),
    "finetune": ("pretrain.finetuning.stage", ("export",)),
}
DATA_STAGES = tuple(DATA_FOLDERS)


def load(name: str) -> ModuleType:
    """Imports a module outside the core, which is only ever loaded by name."""
    return importlib.import_module(f"mallam.{name}")


def stage(name: str) -> Stage:
    return cast(Stage, load(STAGES[name][0]))


def stages_of(config: RunConfig, until: str | None = None) -> list[str]:
    """The stages of this run. With no sources, or restored from its backup, it trains on the shards in `data_dir`."""
    names = list(STAGES)
    if until is not None and until not in STAGES:
        raise UserError(f"There is no stage '{until}'. {nearest_hint(until, STAGES)}")
    names = names[: names.index(until) + 1] if until else names
    if not config.sources:
        copied = ["tokenizer"] if config.tokenizer.use else []
        names = [name for name in names if name not in DATA_STAGES or name in copied]
    if backup.has_restored_data(config):
        names = [name for name in names if name not in DATA_STAGES]
    return [name for name in names if name != "finetune" or config.finetune.enabled]


def checked_stages(config: RunConfig, until: str | None = None) -> list[str]:
    """The run's stages, once each has had its chance to refuse: a mistake costs no hours of earlier stages."""
    names = stages_of(config, until)
    for name in names:
        stage(name).check(config)
    _refuse_conflicts(config, names)
    return names


def _refuse_conflicts(config: RunConfig, names: Sequence[str]) -> None:
    """Refuses to make documents again, by other settings, while a run depends on their shards."""
    stages = [name for name in names if name in DOCUMENT_FOLDERS and not config.pack.keep_in_use]
    for claim in standing_claims(config.data_dir / "shards") if stages else ():
        # A run may widen its own sources, and try other cleaning as long as it does not pack.
        own = claim.run_dir == config.run_dir
        checked = [name for name in stages if not own or (name != "scrape" and "pack" in names)]
        for name, source in itertools.product(checked, [each for each in config.sources if each in claim.sources]):
            changes = load(STAGES[name][0]).changed_settings(config, source)
            if changes or (name == "scrape" and (changes := _other_files(config, claim.run_dir, source))):
                raise UserError(
                    f"The documents of '{source}' would be overwritten ({'; '.join(changes)}), but the run in "
                    f"{claim.run_dir} depends on their shards. For a new model, set another run_dir and data_dir. To "
                    f"go on with those shards, undo the change or set pack.keep_in_use=true. To give that run up, "
                    f"{claim.remedy}."
                )


def _other_files(config: RunConfig, other_run: Path, source: str) -> list[str]:
    """Tells other files under the same source name from files that have only gained text."""
    saved, paths = other_run / SAVED_CONFIG, [str(path) for path in config.sources[source].path]
    theirs = yaml_files.read(saved).get("sources", {}).get(source, {}).get("path") if saved.exists() else None
    # Paths that no longer exist were moved, with the run.
    differs = theirs and theirs != paths and all(glob.glob(path) for path in theirs)
    return [f"sources.{source}.path changed"] if differs and stage("scrape").why_outdated(config) else []


def reason_to_run(config: RunConfig, name: str, earlier: Mapping[str, str | None]) -> str | None:
    """Why the stage would run now, given the earlier stages' reasons; None if it would not."""
    waiting = [needed for needed in STAGES[name][1] if earlier.get(needed)]
    follows = waiting and name != "tokenizer"  # a tokenizer is kept when its sources change
    return stage(name).why_outdated(config) or (f"if {waiting[0]} changes its output" if follows else None)


@listing_once()
def outdated(config: RunConfig, names: Iterable[str]) -> dict[str, str | None]:
    reasons: dict[str, str | None] = {}
    for name in names:
        reasons[name] = reason_to_run(config, name, reasons)
    return reasons


@listing_once()
def run_stage(name: str, config: RunConfig, **options: Any) -> None:
    """One stage, as its own command runs it. `options` go to the stage's `run`."""
    notify.check_urls(config)
    uses_backup = name not in DATA_STAGES
    session = backup.session(config, [options.get("rollback_to")], beside_training=name in ("eval", "export"))
    with session if uses_backup else contextlib.nullcontext():
        stage(name).check(config)
        _refuse_conflicts(config, [name])
        if not (uses_backup and backup.has_restored_data(config)):
            _refuse_outdated_inputs(name, config, **options)
        announce_missed_changes(config)
        if uses_backup:
            backup.data_is_ready(config)
        _run_checked(name, config, **options)


def _refuse_outdated_inputs(name: str, config: RunConfig, retrain: bool = False, **_: Any) -> None:
    """Stops a stage that would work on data which the run file no longer describes."""
    if name == "tokenizer" and (config.tokenizer.is_taken_whole or not (retrain or stage(name).why_outdated(config))):
        return  # it reads no text
    if name not in DATA_STAGES and config.train.shards:
        return
    if not (config.sources and (config.data_dir / "documents").is_dir()):
        return  # only the shards were copied here, or nothing has run, which the stage itself reports
    stages = DATA_STAGES[: DATA_STAGES.index(name)] if name in DATA_STAGES else DATA_STAGES
    for earlier in stages:
        try:
            reason = stage(earlier).why_outdated(config)
        except UserError:
            if earlier != "scrape":
                raise
            continue  # the sources are not on this machine, and their documents stand for them
        if reason:
            raise UserError(
                f"{name} depends on {earlier}, which is out of date: {reason}. "
                f"Run `mallam run --until {stages[-1]}` with the same -c and --set first."
            )


def _run_checked(name: str, config: RunConfig, **options: Any) -> None:
    module = stage(name)
    reason = module.why_outdated(config)
    if reason is None and all(value is None or value is False for value in options.values()):
        say(f"{name}: up to date")
        return
    save_config(config)
    if name in DATA_STAGES:
        backup.forget_restored_data(config)
    _restore_pruned_inputs(name, config)
    say(f"== {name}" + (f": {reason}" if reason else ""))
    started = time.monotonic()
    module.run(config, **options)
    say(f"== {name} took {human_seconds(time.monotonic() - started)}\n")


def _restore_pruned_inputs(name: str, config: RunConfig) -> None:
    for earlier in STAGES[name][1]:
        documents = config.data_dir / DATA_FOLDERS.get(earlier, earlier)
        if (documents / PRUNED).exists():
            for marker in [*documents.glob(f"*/{PRUNED}"), documents / PRUNED]:
                marker.unlink()
            _run_checked(earlier, config)


@listing_once()
def run(config: RunConfig, until: str | None = None) -> list[str]:
    """Runs every stage that is out of date, in order, and returns their names."""
    notify.check_urls(config)
    with backup.session(config):
        names = checked_stages(config, until)
        announce_missed_changes(config)
        done = _run_outdated([name for name in names if name in DATA_STAGES], config)
        if until not in DATA_STAGES[:-1]:
            backup.data_is_ready(config)
        if "train" not in names:
            return done
        results = names[names.index("train") + 1 :]
        if done:  # more can be checked now, and no GPU is paid for yet
            for name in results:
                stage(name).check(config)
        done += _run_outdated(["train"], config)
        if stage("train").why_outdated(config):  # stopped on request before its last step
            return done
        try:
            return done + _run_outdated(results, config)
        except UserError as error:
            raise backup.LateUserError(str(error)) from error


def _run_outdated(names: Iterable[str], config: RunConfig) -> list[str]:
    done = []
    for name in names:
        if stage(name).why_outdated(config) is not None:
            stage(name).check(config)  # again, now that its inputs exist
            _run_checked(name, config)
            done.append(name)
    return done


def write_report(config: RunConfig) -> Path:
    return cast(Path, load("report").write_report(config))


def comparison_page() -> ModuleType:
    return load("report.comparison")
