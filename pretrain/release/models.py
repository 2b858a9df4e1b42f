"""Finds the model that a user names, and the runs that trained it. Nothing heavy is imported."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from mallam.config import RunConfig, load_config
from mallam.config.load import SAVED_CONFIG
from mallam.errors import UserError
from mallam.files import describe, digest_of, expand_home
from mallam.hub_names import downloaded_name, existing_folder_or_hub_name
from mallam.manifest import Format, Manifest, read_manifest
from mallam.shards import read_catalog
from mallam.shards.catalog import read_vocabulary

from ..checkpoints import Checkpoint, Damaged, find_checkpoint, list_checkpoints, read_lineage

EXPORT = Format("model", 1)
CHATS = Format("chats", 1)
CARD = "README.md"
MODEL, FINETUNE = "model", "finetune"
BASE = "base"
"""What tables call the model that a run continued."""
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True)
class ModelRef:
    """A model that has been found but not loaded."""

    name: str
    weights: Checkpoint | str
    """A checkpoint, or a model's folder or Hub name."""
    tokenizer: str
    digest: str | None = None
    """Of the weights, if mallam wrote them. Only then is an earlier score reused."""
    step: int | None = None
    run: RunConfig | None = None
    """The run that trained it, if that can be found."""

    @property
    def id(self) -> str:
        return self.digest or self.name


def checkpoint_model(config: RunConfig, checkpoint: Checkpoint) -> ModelRef:
    tokenizer = str(tokenizer_of(config, checkpoint))
    return ModelRef(
        f"step {checkpoint.step}", checkpoint, tokenizer, checkpoint_id(checkpoint), checkpoint.step, config
    )


def find_model(name: str | Path, config: RunConfig | None = None, chat: bool = False) -> ModelRef:
    """The model in a folder or on the Hub. A run folder stands for its model or, with `chat`, its tuned one."""
    path = existing_folder_or_hub_name(name)
    if isinstance(path, str):
        return ModelRef(path, path, path)
    candidates = (path, *([path / FINETUNE / MODEL] if chat else []), path / MODEL)
    folder = next((folder for folder in candidates if (folder / "config.json").is_file()), None)
    if folder is None:
        raise UserError(f"{path} holds no exported model. `mallam export -c run.yaml` writes one.")
    if (manifest := read_export(folder)) is None:
        return ModelRef(str(name), str(folder), str(folder))
    run_dir = (folder / manifest.details.get("run", "..")).resolve()
    run = config if config and config.run_dir == run_dir else stored_run(run_dir)
    return ModelRef(str(name), str(folder), str(folder), manifest.digest, manifest.details["step"], run)


def base_model(config: RunConfig) -> ModelRef | None:
    """The model that the run continued, if it is still there."""
    folder = config.model.init_from
    if folder is None or not (folder / "config.json").is_file():
        return None
    tokenizer = folder if tokenizer_files(folder) else config.data_dir / "tokenizer"
    return replace(find_model(folder), name=BASE, tokenizer=str(tokenizer))


def model_name(folder: Path) -> str:
    """The Hub name of a model that mallam or the Hub's client downloaded, and else its folder's name."""
    cached = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/", folder.as_posix())
    return downloaded_name(folder) or ("/".join(cached.groups()) if cached else folder.name)


def stored_run(run_dir: Path) -> RunConfig | None:
    """The config that a run folder last ran with. Paths that moved with the folder are followed."""
    if not (run_dir / SAVED_CONFIG).is_file():
        return None
    config = load_config(run_dir / SAVED_CONFIG)

    def moved(path: Path) -> Path:
        here = (run_dir / os.path.relpath(path, config.run_dir)).resolve()
        return here if here.exists() else path

    model = config.model.model_copy(update={"init_from": config.model.init_from and moved(config.model.init_from)})
    return config.model_copy(update={"run_dir": run_dir, "data_dir": moved(config.data_dir), "model": model})


def training_runs(model: ModelRef) -> list[RunConfig]:
    """The model's run and those that it was continued or forked from, as far as their shards are at hand."""
    runs: dict[Path, RunConfig] = {}
    waiting = [model.run]
    while waiting:
        if (run := waiting.pop()) and run.run_dir not in runs:
            runs[run.run_dir] = run
            waiting += [base.run if (base := base_model(run)) else None, _forked_from(run)]
    return [run for run in runs.values() if run.train.shards or read_catalog(run.data_dir / "shards")]


def run_of_checkpoint(folder: Path) -> RunConfig | None:
    return stored_run((folder / "../../..").resolve())


def _forked_from(run: RunConfig) -> RunConfig | None:
    lineage = read_lineage(run.run_dir)
    if lineage.forked_run:
        return stored_run((run.run_dir / lineage.forked_run).resolve())
    if lineage.forked_from is None:
        return None
    # The first release stored only what was typed: RUN:STEP with a run file or folder, or a checkpoint's folder.
    name, _, step = lineage.forked_from.rpartition(":")
    if not (name and step.isdecimal()):
        return run_of_checkpoint(expand_home(lineage.forked_from))
    path = expand_home(name).resolve()
    return load_config(path) if path.is_file() else stored_run(path)


def read_export(folder: Path) -> Manifest | None:
    """The folder's manifest, if mallam exported it. Other people's models may have any manifest.json."""
    try:
        manifest = read_manifest(folder)
    except UserError:
        return None
    return read_manifest(folder, EXPORT) if manifest and manifest.format.name == EXPORT.name else None


def weight_paths(folder: Path, manifest: Manifest) -> list[Path]:
    return [folder / name for name in manifest.files if name.endswith(".safetensors")]


def refuse_damaged(folder: Path) -> None:
    """Reads the weight files of a model that mallam exported, and names one that has changed since."""
    if manifest := read_export(folder):
        for path in weight_paths(folder, manifest):
            if not path.is_file() or describe(path) != manifest.files[path.name]:
                state = "damaged" if path.exists() else "missing"
                raise UserError(f"{path} is {state}. Copy it again, or run `mallam export` to rewrite it.")


def checkpoint_id(checkpoint: Checkpoint) -> str:
    """A digest of its weights: the files' entries hold the checksums of their headers, and so of every value."""
    return digest_of([checkpoint.step, checkpoint.manifest["files"]])


def better_step(config: RunConfig) -> int | None:
    """The step that stands for the run in place of its newest, because held-out loss has risen since."""
    live = list_checkpoints(config.run_dir)
    return live[-1].better_step if live and config.checkpoint.keep_best and config.export.step is None else None


def final_checkpoint(config: RunConfig) -> Checkpoint:
    """The checkpoint that is the run's model: that of `export.step`, or else the best, or else the newest."""
    if (step := better_step(config)) and all(found.step != step for found in list_checkpoints(config.run_dir)):
        raise UserError(
            f"The best checkpoint, of step {step:,}, is missing or damaged, and the later ones have a higher held-out "
            f"loss. Put it back, or take the newest with --set export.step={find_checkpoint(config.run_dir).step}."
        )
    return find_checkpoint(config.run_dir, step or config.export.step)


def chosen_checkpoint(config: RunConfig) -> Checkpoint | None:
    """The final checkpoint, if it is there."""
    try:
        (checkpoint := final_checkpoint(config)).verify_manifest()
    except (UserError, Damaged):  # the train stage must get its turn to set a damaged one aside
        return None
    return checkpoint


def tokenizer_of(config: RunConfig, checkpoint: Checkpoint) -> Path:
    folder = config.data_dir / "tokenizer"
    if checkpoint.manifest["tokenizer"] not in ("", read_vocabulary(folder).digest):
        raise UserError(
            f"{checkpoint.path} was trained with another tokenizer than {folder}. "
            "Name the run file of the run that wrote it."
        )
    return folder


def tokenizer_files(folder: Path) -> list[Path]:
    return [folder / name for name in _TOKENIZER_FILES if (folder / name).is_file()]


def read_chats_manifest(run_dir: Path) -> Manifest | None:
    """The record of the chats that this run tunes on; None for a pretraining run."""
    return read_manifest(run_dir, CHATS) if run_dir.name == FINETUNE else None
