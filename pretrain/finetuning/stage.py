"""The finetune stage and command: an exported model and chats in, finetune/model/ out. The base is only read."""

import math
import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from mallam import manifest, pipeline, runlog
from mallam.config import RunConfig
from mallam.config.base import resolve_path
from mallam.config.load import save_config
from mallam.config.release import FinetuneConfig
from mallam.config.train import ModelConfig, TrainConfig
from mallam.errors import RunError, UserError
from mallam.files import content_checksums, digest_of
from mallam.lease import Lease
from mallam.manifest import Fingerprint
from mallam.options import ConfigOption, SetOption, run_config
from mallam.readers import find_files
from mallam.retry import wait_until
from mallam.shards import read_catalog
from mallam.shards.catalog import read_vocabulary

from .. import stage as training
from ..checkpoints import list_checkpoints
from ..engine.architecture import pretrained_config, weight_files
from ..engine.recipe import USUAL_WEIGHT_DECAY
from ..release import stage as exporting
from ..release.models import CHATS, FINETUNE, MODEL, read_chats_manifest, read_export, refuse_damaged, tokenizer_files

_LEAST_STEPS_AN_EPOCH = 16
# These `train` keys were chosen for pretraining's data and length, so tuning takes their defaults.
_NOT_INHERITED = (
    "optimizer",
    "schedule",
    "decay_steps",
    "final_lr_ratio",
    "heldout_every",
    "tasks_every",
    "mix",
    "shards",
)
_WRITTEN = ("dropped.jsonl", "config.resolved.yaml", "tokenizer", "shards", "train", MODEL)
# A tuning can be lengthened, and the licence is only words on the card. Paths stand in it by their content.
_FREE_TO_CHANGE = {"epochs", "steps", "license", "data", "base", "context"}


def check(config: RunConfig) -> None:
    settings = config.finetune
    if not settings.enabled:
        raise UserError("There are no chats to tune on. Name their files in finetune.data, or give --data FILE.")
    find_files(settings.data)
    if settings.base:
        _check_base(config)
    folder = config.run_dir / FINETUNE
    if read_chats_manifest(folder) is None:
        taken = [name for name in _WRITTEN if (folder / name).exists()]
        if taken and not (folder / ".lease").is_dir():
            raise UserError(f"{folder} holds {taken[0]}, which mallam did not make and tuning would replace. Move it.")
        from .chats import check_first_rows, check_one_is_usable

        check_first_rows(settings)
        if tokenizer := _known_tokenizer(config):
            check_one_is_usable(config, tokenizer, context_of(config))


def why_outdated(config: RunConfig) -> str | None:
    if not (base_of(config) / "config.json").exists():
        return "there is no base model yet"
    if reason := _why_unprepared(config):
        return reason
    tuning = tuning_run(config)
    return training.why_outdated(tuning) or exporting.why_outdated(tuning)


def run(config: RunConfig, restart: bool = False) -> None:
    """Under torchrun or Slurm every rank comes here, and the first does all but the training alone."""
    leads = not training.is_a_rank() or os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == "0"
    if restart and training.is_a_rank():
        raise UserError(f"--restart cannot run under a launcher. Delete {config.run_dir / FINETUNE} instead.")
    _check_base(config)
    if not leads:
        if not wait_until(lambda: not _why_unprepared(config), config.train.recovery.wait_minutes * 60, 1):
            raise RunError("Rank 0 has not packed the chats within train.recovery.wait_minutes.")
    elif restart or _why_unprepared(config):
        _prepare(config, restart)
    tuning = tuning_run(config)
    if leads:
        save_config(tuning)
    training.run(tuning)
    if leads:
        exporting.run(tuning)


def finetune(
    config: ConfigOption = None,
    set_: SetOption = None,
    data: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Chats, instead of finetune.data; may be repeated.")
    ] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Delete the tuning's checkpoints and start again from the base.")
    ] = False,
) -> None:
    """Tune the run's model on chats. The same command resumes."""
    run = run_config(config, set_)
    if data:
        chats = run.finetune.model_copy(update={"data": tuple(map(resolve_path, data))})
        run = run.model_copy(update={"finetune": chats})
    if not run.finetune.base and not (base_of(run) / "config.json").exists() and list_checkpoints(run.run_dir):
        check(run)
        pipeline.run_stage("export", run)
    pipeline.run_stage("finetune", run, restart=restart)


def base_of(config: RunConfig) -> Path:
    return config.finetune.base or config.run_dir / MODEL


def context_of(config: RunConfig) -> int:
    return config.finetune.context or config.pack.context


def tuning_run(config: RunConfig) -> RunConfig:
    """The tuning as a run of its own, in finetune/, which the train and export stages take like any other."""
    folder = config.run_dir / FINETUNE
    catalog = read_catalog(folder / "shards")
    if catalog is None or read_chats_manifest(folder) is None:
        raise UserError(f"{folder} holds no tuning. Run `mallam finetune` first.")
    sequences = sum(source.train.samples for source in catalog.sources.values())
    train = training_settings(config.train, config.finetune, sequences)
    if train.weight_decay != "auto" and not _began_in_first_release(folder):
        # A decay that was chosen for repeated text would erase what the base knows.
        train = train.model_copy(update={"weight_decay": min(train.weight_decay, USUAL_WEIGHT_DECAY)})
    name = config.export.name or config.run_dir.name
    # For a continued run, these keys describe its own base, and not the model that is tuned.
    own_base = dict.fromkeys(("base_name", "base_license", "instruct_twin")) if config.model.init_from else {}
    return config.model_copy(
        update={
            "run_dir": folder,
            "data_dir": folder,
            "sources": {},
            "finetune": config.finetune.model_copy(update={"data": ()}),
            "pack": config.pack.model_copy(update={"context": catalog.context}),
            "model": ModelConfig(init_from=base_of(config), sliding_window=_wider_window(config, catalog.context)),
            "train": train,
            # The loss on held-out chats says little about the answers, so a tuning's model is its last step.
            "checkpoint": config.checkpoint.model_copy(update={"keep_best": False}),
            "wandb": config.wandb.model_copy(update={"name": f"{config.wandb.name or config.run_dir.name}-finetune"}),
            "export": config.export.model_copy(update={"step": None, "name": f"{name}-instruct"} | own_base),
        }
    )


def training_settings(train: TrainConfig, finetune: FinetuneConfig, sequences: int) -> TrainConfig:
    batch = finetune.global_batch or max(1, min(train.global_batch, sequences // _LEAST_STEPS_AN_EPOCH))
    own = {
        "global_batch": batch,
        "steps": finetune.steps or math.ceil(finetune.epochs * sequences / batch),
        "lr": finetune.lr,
        "embedding_lr_ratio": 1.0,
        "warmup_steps": finetune.warmup_steps,
    }
    if finetune.context:  # what fitted at pretraining's length may not fit at this one
        own["micro_batch"] = "auto"
    defaults = TrainConfig()
    return train.model_copy(update={key: getattr(defaults, key) for key in _NOT_INHERITED} | own)


def _wider_window(config: RunConfig, context: int) -> int | None:
    """Attention reaches across the whole sequence, unless the user chose a window for this model."""
    base = pretrained_config(base_of(config))
    window = base["sliding_window"] if base["model_type"] == "mistral" else None
    return context if window and window < context and config.model.sliding_window is None else None


def _check_base(config: RunConfig) -> None:
    base = base_of(config)
    if config.run_dir / FINETUNE in (base, *base.parents):
        raise UserError(f"finetune.base lies in {config.run_dir / FINETUNE}, which tuning writes. Copy it elsewhere.")
    if not (base / "config.json").is_file():
        raise UserError(
            f"{base} holds no model to tune. Run `mallam export`, or name a model's folder in finetune.base."
        )
    pretrained_config(base)
    if not (base / "tokenizer.json").is_file():
        raise UserError(f"{base} has no tokenizer.json. Put the model's tokenizer files beside its weights.")
    read_vocabulary(base)
    weight_files(base)


def _known_tokenizer(config: RunConfig) -> Path | None:
    """The folder whose chat template the base has or will have, if that is on disk yet."""
    if config.finetune.base or not exporting.why_outdated(config):
        return base_of(config)
    to_be_made = "tokenizer" in pipeline.stages_of(config) and pipeline.stage("tokenizer").why_outdated(config)
    folder = config.tokenizer.use if to_be_made else config.data_dir / "tokenizer"
    names = ("tokenizer.json", "tokenizer_config.json")
    return folder if isinstance(folder, Path) and all((folder / name).is_file() for name in names) else None


def _prepare(config: RunConfig, restart: bool) -> None:
    from .chats import pack_chats

    refuse_damaged(base_of(config))
    folder = config.run_dir / FINETUNE
    with Lease(folder) as lease, Lease(runlog.folder(folder)) as training_lease:
        fingerprint, before = _fingerprint(config), read_chats_manifest(folder)
        changes = fingerprint.changes_since(before.fingerprint) if before else []
        if changes and not restart and list_checkpoints(folder):
            raise UserError(
                f"{folder} holds checkpoints of another tuning: {'; '.join(changes[:3])}. `mallam finetune --restart` "
                "deletes them and starts again from the base model. To keep them, move that folder first."
            )
        if restart or changes:
            _empty(training_lease.folder)
        pack_chats(lease, config, base_of(config), context_of(config), fingerprint)


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_file():
            path.unlink()
        elif path.name != ".lease":
            shutil.rmtree(path)


def _why_unprepared(config: RunConfig) -> str | None:
    return manifest.why_outdated(config.run_dir / FINETUNE, CHATS, _fingerprint(config))


def _fingerprint(config: RunConfig) -> Fingerprint:
    folder, base = config.run_dir / FINETUNE, base_of(config)
    settings = config.finetune.model_dump(mode="json", exclude_defaults=True, exclude=_FREE_TO_CHANGE)
    chats = content_checksums([file.path for file in find_files(config.finetune.data)], folder / ".chats.json")
    if ours := read_export(base):
        weights = ours.digest if "twin" in ours.details else str(ours.details["checkpoint"])
    else:
        weights = digest_of(content_checksums([*weight_files(base), *tokenizer_files(base)], folder / ".base.json"))
    inputs = {"the base model": weights, "finetune.data": digest_of(chats)}
    recorded = {"finetune": settings | {"context": context_of(config)}, "clean": config.clean.redaction}
    if _began_in_first_release(folder):
        del recorded["clean"]
    return Fingerprint(recorded, inputs)


def _began_in_first_release(folder: Path) -> bool:
    """Such a tuning goes on as it began: with unredacted chats, and with pretraining's weight decay."""
    packed = read_chats_manifest(folder)
    return bool(packed and "redactions" not in packed.details and list_checkpoints(folder))
