"""Tuning as a run of its own, in finetune/, which the train and export stages take like any other."""

import math
from pathlib import Path

from mallam.config import RunConfig
from mallam.config.release import FinetuneConfig
from mallam.config.train import ModelConfig, TrainConfig
from mallam.errors import UserError
from mallam.shards import read_catalog

from ..engine.architecture import pretrained_config
from ..release.places import FINETUNE, MODEL, chats_of

SOURCE = "chats"
_LEAST_STEPS_AN_EPOCH = 16
# These `train` keys were chosen for pretraining's data and length, so tuning takes their defaults.
_NOT_INHERITED = ("optimizer", "schedule", "decay_steps", "final_lr_ratio", "heldout_every", "mix", "shards")


def base_of(config: RunConfig) -> Path:
    return config.finetune.base or config.run_dir / MODEL


def context_of(config: RunConfig) -> int:
    return config.finetune.context or config.pack.context


def prepared_run(config: RunConfig) -> RunConfig:
    folder = config.run_dir / FINETUNE
    catalog = read_catalog(folder / "shards")
    if catalog is None or chats_of(folder) is None:
        raise UserError(f"{folder} holds no tuning. Run `mallam finetune` first.")
    name = config.export.name or config.run_dir.name
    return config.model_copy(
        update={
            "run_dir": folder,
            "data_dir": folder,
            "sources": {},
            "finetune": config.finetune.model_copy(update={"data": ()}),
            "pack": config.pack.model_copy(update={"context": catalog.context}),
            "model": ModelConfig(init_from=base_of(config), sliding_window=_wider_window(config, catalog.context)),
            "train": training_settings(config.train, config.finetune, catalog.sources[SOURCE].train.samples),
            "wandb": config.wandb.model_copy(update={"name": f"{config.wandb.name or config.run_dir.name}-finetune"}),
            "export": config.export.model_copy(update={"step": None, "name": f"{name}-instruct"}),
        }
    )


def training_settings(train: TrainConfig, finetune: FinetuneConfig, sequences: int) -> TrainConfig:
    batch = finetune.global_batch or max(1, min(train.global_batch, sequences // _LEAST_STEPS_AN_EPOCH))
    own = {
        "global_batch": batch,
        "steps": finetune.steps or math.ceil(finetune.epochs * sequences / batch),
        "lr": finetune.lr,
        "warmup_steps": finetune.warmup_steps,
    }
    if finetune.context:  # what fitted at pretraining's length may not fit at this one
        own["micro_batch"] = "auto"
    defaults = TrainConfig()
    return train.model_copy(update={key: getattr(defaults, key) for key in _NOT_INHERITED} | own)


def _wider_window(config: RunConfig, context: int) -> int | None:
    """Attention reaches across the whole sequence, unless the user chose a window for this model."""
    window = pretrained_config(base_of(config))["sliding_window"]
    return context if window and window < context and config.model.sliding_window is None else None
