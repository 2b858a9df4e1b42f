"""`mallam sweep`: trains every combination of some settings with several seeds, and compares them.

A trial is an ordinary run in sweep/, named by its settings. So the same command resumes, and a wider sweep reuses the
trials of a narrower one.
"""

import itertools
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer
import yaml

from mallam import pipeline
from mallam.config import RunConfig
from mallam.config.load import with_overrides
from mallam.console import say
from mallam.errors import RunError, UserError
from mallam.files import digest_of, write_text
from mallam.lease import Lease
from mallam.options import ConfigOption, SetOption, run_config

from .. import stage
from ..launch.monitor import clearing_stop_file
from ..outcomes import Paused
from ..release.models import checkpoint_model, final_checkpoint
from .compare import PAGE, Variant, compare_variants, learning_settings, print_comparison
from .trials import train_trials

FOLDER = "sweep"
UNCHANGED = "unchanged"
"""As a value of --vary: what the run file says."""
# Each folder of `data_dir`, and the sections beyond those of the folders before it that decide its content.
_DATA_FOLDERS = {
    "crawl": (),
    "documents": ("sources", "crawl"),
    "clean": ("clean",),
    "dedup": ("dedup",),
    "tokenizer": ("tokenizer",),
    "shards": ("pack",),
}
_DATA_SECTIONS = {section for sections in _DATA_FOLDERS.values() for section in sections}
_SEEDED = ".seeded"


@dataclass(frozen=True)
class Trial:
    overrides: tuple[str, ...]
    """The varied keys, as after --set."""
    label: str
    config: RunConfig

    @property
    def name(self) -> str:
        return f"{self.label}, seed {self.config.seed}"


def sweep(
    vary: Annotated[
        list[str], typer.Option(metavar="KEY=A,B", help=f"A key and its values, of which `{UNCHANGED}` may be one.")
    ],
    config: ConfigOption = None,
    set_: SetOption = None,
    seeds: Annotated[int, typer.Option(min=1, help="Trials of each setting, from the run file's seed up.")] = 2,
    text: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Compare on this, not held-out text.")] = None,
) -> None:
    """Train each combination of values, and say which is best. The same command resumes.

    train.max_hours and train.max_cost cap all the trials together.
    """
    base = run_config(config, set_)
    trials = plan_trials(base, config, set_ or [], vary, seeds)
    page = base.run_dir / FOLDER / PAGE
    _check(base, trials, text or (), page)
    with Lease(page.parent), clearing_stop_file(page.parent):
        for run in {trial.config.data_dir: trial.config for trial in trials}.values():
            if run.data_dir != base.data_dir:
                _seed_data(run, [base, *(trial.config for trial in trials)])
            pipeline.run(run, until="pack")
        try:
            train_trials({trial.name: trial.config for trial in trials}, base, page.parent)
        except Paused as pause:
            if pause.outcome == "budget" and len(_finished(trials)) > 1:
                _conclude(trials, base, text or (), page)
            raise
        if finished := _finished(trials):
            _conclude(trials, base, text or (), page)
    if len(finished) < len(trials):
        raise RunError(f"{len(trials) - len(finished)} of {len(trials)} trials failed, and are not in the comparison.")


def _finished(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if not stage.why_outdated(trial.config)]


def _conclude(trials: Sequence[Trial], base: RunConfig, files: Sequence[str], page: Path) -> None:
    finished = _finished(trials)
    result = compare_variants(_variants(finished), base.eval, files)
    pipeline.comparison_page().write(result, page)
    write_text(page.with_suffix(".json"), json.dumps(result, indent=1))
    print_comparison(result)
    if unfinished := [trial.name for trial in trials if trial not in finished]:
        say(f"Not finished, and so not compared: {'; '.join(unfinished)}.")
    first, *others = result["variants"]
    beaten = [row["total"]["is_worse"] and row["total"]["covers_seeds"] for row in others]
    best = next(trial for trial in trials if trial.label == first["name"])
    _print_advice(best, sure=bool(others) and all(beaten) and not unfinished)
    say(f"The page is {page}")


def plan_trials(base: RunConfig, path: Path | None, fixed: list[str], vary: Sequence[str], seeds: int) -> list[Trial]:
    """Every setting's first seed comes before any second one, which is the better use of a cap that ends it."""
    axes, folder = [_parse_axis(text) for text in vary], base.run_dir / FOLDER
    settings: dict[str, Trial] = {}
    for combination in itertools.product(*axes):
        overrides = tuple(each for each in combination if not each.endswith(f"={UNCHANGED}"))
        config, label = run_config(path, [*fixed, *overrides]), " ".join(combination)
        shared = not (base.sources or config.sources or config.tokenizer != base.tokenizer)
        data = digest_of(config.model_dump(mode="json", include=_DATA_SECTIONS))[:8]
        config = config.model_copy(update={"data_dir": base.data_dir if shared else folder / f"data-{data}"})
        if twin := settings.get(key := digest_of([learning_settings(config), data])):
            raise UserError(f"--vary: '{twin.label}' and '{label}' would train the same model. Leave one out.")
        settings[key] = Trial(overrides, label, config)
    trials = []
    for seed, (key, trial) in itertools.product(range(base.seed, base.seed + seeds), settings.items()):
        name = f"trial-{key[:8]}-seed-{seed}"
        wandb = trial.config.wandb.model_copy(update={"name": f"{trial.label} seed={seed}"})
        export = trial.config.export.model_copy(update={"step": None})  # that is a step of the run, not of a trial
        own = {"seed": seed, "run_dir": folder / name, "wandb": wandb, "export": export, "backup": None, "on_end": None}
        trials.append(replace(trial, config=trial.config.model_copy(update=own)))
    return trials


def _parse_axis(text: str) -> list[str]:
    """`KEY=A,B` as `KEY=A` and `KEY=B`. A comma inside brackets or quotes belongs to its value."""
    key, equals, values = text.partition("=")
    if key.strip() in ("seed", "run_dir", "data_dir"):
        raise UserError(f"--vary {text}: the sweep sets {key} itself. --seeds gives the number of seeds.")
    try:
        root = yaml.compose(listed := f"[{values}]")
        nodes = root.value if isinstance(root, yaml.SequenceNode) else []
    except yaml.YAMLError:
        nodes = []
    if not (equals and nodes):
        raise UserError(f"--vary {text}: write it as KEY=A,B, such as train.lr=0.001,0.003.")
    return [f"{key.strip()}={listed[node.start_mark.index : node.end_mark.index]}" for node in nodes]


def _check(base: RunConfig, trials: Sequence[Trial], files: Sequence[str], page: Path) -> None:
    from ..evaluation.texts import file_passages

    if stage.is_a_rank():
        raise UserError("A sweep starts its own workers. Run it once, without torchrun or srun.")
    pipeline.comparison_page().check_target(page)
    pipeline.stage("eval").check(base)
    if files:
        file_passages(files)
    for trial in trials:
        pipeline.checked_stages(trial.config, until="train")


def _seed_data(config: RunConfig, donors: Sequence[RunConfig]) -> None:
    """Starts a trial's data from the most similar data at hand. The stages then redo only what is out of date."""
    if (config.data_dir / _SEEDED).exists():
        return

    def reusable(donor: RunConfig) -> list[str]:
        # A tokenizer is kept when its text changes, so trials that differ in their text share one.
        differ = {name for name in _DATA_SECTIONS if getattr(donor, name) != getattr(config, name)}
        skipped = {"tokenizer", "shards"} if "tokenizer" in differ else {"shards"} if differ else set()
        return [name for name in _DATA_FOLDERS if name not in skipped and (donor.data_dir / name).is_dir()]

    def likeness(donor: RunConfig) -> tuple[bool, list[bool], int]:
        same = [getattr(donor, name) == getattr(config, name) for names in _DATA_FOLDERS.values() for name in names]
        return "documents" in reusable(donor), same, len(reusable(donor))

    shutil.rmtree(config.data_dir, ignore_errors=True)  # what a kill left of an earlier copy
    config.data_dir.mkdir(parents=True)
    donor = max(donors, key=likeness)
    for name in reusable(donor):
        ignored = shutil.ignore_patterns(".lease", ".claims", ".work")
        shutil.copytree(donor.data_dir / name, config.data_dir / name, ignore=ignored, copy_function=_link_or_copy)
    (config.data_dir / _SEEDED).touch()


def _link_or_copy(source: str, target: str) -> None:
    """Parts and shards are never changed in place, so a hard link is as good as a copy and takes no space."""
    try:
        os.link(source, target) if source.endswith((".parquet", ".mds")) else shutil.copy2(source, target)
    except OSError:
        shutil.copy2(source, target)


def _variants(trials: Sequence[Trial]) -> list[Variant]:
    variants: dict[str, Variant] = {}
    for trial in trials:
        model = checkpoint_model(trial.config, final_checkpoint(trial.config))
        variant = variants.setdefault(trial.label, Variant(trial.label, learning_settings(trial.config), []))
        variant.models.append(replace(model, name=trial.name))
    return list(variants.values())


def _print_advice(best: Trial, sure: bool) -> None:
    heading = "The best" if sure else "The lowest score, though not shown to be better than all the others,"
    if not best.overrides:
        say(f"{heading} comes from the run file as it is.")
        return
    values = json.loads(json.dumps(with_overrides({}, best.overrides)))  # as plain types
    say(f"{heading} comes from these lines in the run file:\n\n{yaml.safe_dump(values, allow_unicode=True)}")
