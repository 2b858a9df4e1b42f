"""The train stage: shards in, checkpoints out."""

from functools import partial
from typing import TYPE_CHECKING

from mallam.config import RunConfig
from mallam.console import say
from mallam.errors import UserError
from mallam.shards import read_catalog
from mallam.shards.mixing import check_mix

from .checkpoints import Checkpoint, Damaged, list_checkpoints
from .engine import check_init_from, model_config
from .recovery.changes import refuse_another_model

if TYPE_CHECKING:
    from mallam.lease import Lease

    from .launch.messages import Task


def check(config: RunConfig) -> None:
    if config.sources and not config.train.shards:
        check_mix(config.train.mix, config.sources)
    if (newest := _newest(config)) is None:
        return
    catalog = None if config.train.shards else read_catalog(config.data_dir / "shards")
    saved = newest.manifest
    size = catalog.vocabulary.size if catalog else saved["model_config"]["vocab_size"]
    tokenizer, context = (
        (catalog.vocabulary.digest, catalog.context) if catalog else (saved["tokenizer"], saved["context"])
    )
    if config.model.init_from is None:
        refuse_another_model(saved, model_config(config.model, size, context), tokenizer, context)


def why_outdated(config: RunConfig) -> str | None:
    newest = _newest(config)
    if newest is None:
        return "there is no checkpoint yet"
    if newest.step < config.train.steps:
        return f"saved at step {newest.step:,} of {config.train.steps:,}"
    return None if newest.seems_whole else f"the checkpoint {newest.name} lacks some of its bytes"


def run(
    config: RunConfig,
    rollback_to: int | None = None,
    origin: str | None = None,
    profile: tuple[int, int] | None = None,
) -> None:
    """Train to `train.steps`, from wherever the run stands. Raises `Paused` if it is asked to end earlier."""
    from .launch.messages import Task

    newest = _newest(config)
    if profile and newest and profile[1] <= newest.step and rollback_to is None:
        raise UserError(f"--profile: the run is already past those steps, at step {newest.step}. Name later ones.")
    if rollback_to is not None or origin or why_outdated(config):
        launch(Task(config, profile), rollback_to, origin)


def launch(task: "Task", rollback_to: int | None = None, origin: str | None = None) -> None:
    from .launch import driver, external

    as_rank = external.is_a_rank()
    prepare = partial(_prepare, task.config, None if as_rank and external.is_a_restart() else rollback_to, origin)
    (external.train_as_rank if as_rank else driver.drive)(task, prepare)


def _prepare(config: RunConfig, rollback_to: int | None, origin: str | None, lease: "Lease") -> None:
    """What is done once, under the lease and before any worker starts."""
    from mallam.runlog import read_events
    from mallam.shards import claim_shards, data_order, run_shards

    from .checkpoints import find_origin, fork, is_forked_from, is_rolling_back, roll_back_to

    shards = run_shards(config)
    data_order(shards, config.train)  # for its errors
    check_init_from(config.model, config.data_dir / "tokenizer")
    model = model_config(config.model, shards.vocabulary.size, shards.context)
    if origin and rollback_to is not None:
        raise UserError("Give --from or --rollback-to, not both.")
    if origin and not is_forked_from(config.run_dir, origin):
        source = find_origin(origin)
        refuse_another_model(source.manifest, model, shards.vocabulary.digest, shards.context)
        fork(config, lease.fence, origin, source)
    if rollback_to is not None and is_rolling_back(read_events(config.run_dir), rollback_to):
        say(f"The rollback to step {rollback_to:,} was made before an interruption, so it is not made again.")
    elif rollback_to is not None:
        roll_back_to(config, lease.fence, rollback_to)
    claim_shards(shards, config.run_dir)


def _newest(config: RunConfig) -> Checkpoint | None:
    for checkpoint in reversed(list_checkpoints(config.run_dir)):
        try:
            checkpoint.verify_manifest()
        except Damaged:
            continue
        return checkpoint
    return None
