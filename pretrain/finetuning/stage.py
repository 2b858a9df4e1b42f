"""The finetune stage: an exported model and chats in, finetune/model/ out. The base is only read."""

import os
import shutil
import time
from itertools import islice
from pathlib import Path

from mallam import manifest, runlog
from mallam.config import RunConfig
from mallam.config.load import save_config
from mallam.errors import RunError, UserError
from mallam.files import content_checksums, digest_of
from mallam.lease import Lease
from mallam.manifest import Fingerprint
from mallam.readers import find_files

from .. import stage as training
from ..checkpoints import list_checkpoints
from ..engine.architecture import pretrained_config, weight_files
from ..release import stage as exporting
from ..release.places import CHATS, FINETUNE, chats_of, exported, tokenizer_files
from .tuning_run import base_of, context_of, prepared_run

_ROWS_CHECKED_FIRST = 1000
# A tuning can be lengthened, and the licence is only words on the card. Paths stand in it by their content.
_FREE_TO_CHANGE = {"epochs", "steps", "license", "data", "base", "context"}


def check(config: RunConfig) -> None:
    settings = config.finetune
    if not settings.enabled:
        raise UserError("There are no chats to tune on. Name their files in finetune.data, or give --data FILE.")
    find_files(settings.data)
    if settings.base:
        _check_base(config)
    if chats_of(config.run_dir / FINETUNE) is None:
        from .chats import entries, read_messages

        for entry in islice(entries(settings), _ROWS_CHECKED_FIRST):
            read_messages(entry, settings)


def why_outdated(config: RunConfig) -> str | None:
    if not (base_of(config) / "config.json").exists():
        return "there is no base model yet"
    if reason := _why_unprepared(config):
        return reason
    tuning = prepared_run(config)
    return training.why_outdated(tuning) or exporting.why_outdated(tuning)


def run(config: RunConfig, restart: bool = False) -> None:
    """Under torchrun or Slurm every rank comes here, and the first does all but the training alone."""
    from ..launch import external

    leads = not external.is_a_rank() or os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == "0"
    if restart and external.is_a_rank():
        raise UserError(f"--restart cannot run under a launcher. Delete {config.run_dir / FINETUNE} instead.")
    _check_base(config)
    if not leads:
        _await_preparation(config)
    elif restart or _why_unprepared(config):
        _prepare(config, restart)
    tuning = prepared_run(config)
    if leads:
        save_config(tuning)
    training.run(tuning)
    if leads:
        exporting.run(tuning)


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


def _prepare(config: RunConfig, restart: bool) -> None:
    from .preparing import prepare

    folder = config.run_dir / FINETUNE
    with Lease(folder) as lease, Lease(runlog.folder(folder)) as training_lease:
        fingerprint, before = _fingerprint(config), chats_of(folder)
        changes = fingerprint.changes_since(before.fingerprint) if before else []
        if changes and not restart and list_checkpoints(folder):
            raise UserError(
                f"{folder} holds checkpoints of another tuning: {'; '.join(changes[:3])}. `mallam finetune --restart` "
                "deletes them and starts again from the base model. To keep them, move that folder first."
            )
        if restart or changes:
            _empty(training_lease.folder)
        prepare(lease, config.finetune, base_of(config), context_of(config), fingerprint)


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_file():
            path.unlink()
        elif path.name != ".lease":
            shutil.rmtree(path)


def _await_preparation(config: RunConfig) -> None:
    deadline = time.monotonic() + config.train.recovery.wait_minutes * 60
    while _why_unprepared(config):
        if time.monotonic() > deadline:
            raise RunError("Rank 0 has not packed the chats within train.recovery.wait_minutes.")
        time.sleep(1)


def _why_unprepared(config: RunConfig) -> str | None:
    return manifest.why_outdated(config.run_dir / FINETUNE, CHATS, _fingerprint(config))


def _fingerprint(config: RunConfig) -> Fingerprint:
    folder, base = config.run_dir / FINETUNE, base_of(config)
    settings = config.finetune.model_dump(mode="json", exclude_defaults=True, exclude=_FREE_TO_CHANGE)
    chats = content_checksums([file.path for file in find_files(config.finetune.data)], folder / ".chats.json")
    if ours := exported(base):
        weights = str(ours.details["checkpoint"])
    else:
        weights = digest_of(content_checksums([*weight_files(base), *tokenizer_files(base)], folder / ".base.json"))
    inputs = {"the base model": weights, "finetune.data": digest_of(chats)}
    return Fingerprint({"finetune": settings | {"context": context_of(config)}}, inputs)
