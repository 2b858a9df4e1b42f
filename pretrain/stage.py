"""The train stage: shards in, checkpoints out."""

import os
from functools import partial

from mallam import runlog
from mallam.config import RunConfig
from mallam.config.train import MixPhase
from mallam.console import say
from mallam.errors import UserError
from mallam.lease import Lease
from mallam.pipeline import run_stage
from mallam.shards import read_catalog
from mallam.shards.catalog import source_of
from mallam.shards.mixing import check_mix

from .checkpoints import (
    Checkpoint,
    Damaged,
    find_origin,
    fork,
    is_forked_from,
    is_rolling_back,
    list_checkpoints,
    roll_back_to,
)
from .engine.architecture import check_base, check_init_from, model_config
from .evaluation.tasks import check_tasks
from .launch import launcher
from .launch.rank import Task
from .release.models import refuse_damaged
from .resume import Resume


def train(
    config: RunConfig,
    rollback_to: int | None = None,
    origin: str | None = None,
    profile: tuple[int, int] | None = None,
) -> None:
    """Trains to `train.steps`, or as far as a cap allows. Raises `Paused` if it must stop before its rate decays."""
    run_stage("train", config, rollback_to=rollback_to, origin=origin, profile=profile)  # `check`, then `run`, below


def check(config: RunConfig) -> None:
    if config.sources and not config.train.shards:
        check_mix(config.train.mix, config.sources)
    if config.train.tasks_every and not config.eval.tasks:
        raise UserError("train.tasks_every is set, but there is no task to score. Name their files in eval.tasks.")
    if config.model.init_from and why_outdated(config):
        check_base(config)
    if (newest := _newest(config)) is None or config.model.init_from:
        return
    catalog = None if config.train.shards else read_catalog(config.data_dir / "shards")
    saved, resume = newest.manifest, Resume(config, newest)
    size = catalog.vocabulary.size if catalog else saved["model_config"]["vocab_size"]
    tokenizer, context = (
        (catalog.vocabulary.digest, catalog.context) if catalog else (saved["tokenizer"], saved["context"])
    )
    resume.refuse_another_model(model_config(resume.kept_config().model, size, context), tokenizer, context)


def why_outdated(config: RunConfig) -> str | None:
    newest = _newest(config)
    if newest is None:
        return "there is no checkpoint yet"
    if newest.step < (steps := _steps(config, newest)):
        return f"saved at step {newest.step:,} of {steps:,}"
    if not newest.seems_whole:
        return f"the checkpoint {newest.name} lacks some of its bytes"
    return _changes_after_the_end(config, newest)


def run(
    config: RunConfig,
    rollback_to: int | None = None,
    origin: str | None = None,
    profile: tuple[int, int] | None = None,
) -> None:
    """Refuses what the run's checkpoints rule out, and launches the training if any is left."""
    if (newest := _newest(config)) and (newest.step if rollback_to is None else rollback_to) > _steps(config, newest):
        saved = ", ".join(str(checkpoint.step) for checkpoint in list_checkpoints(config.run_dir))
        raise UserError(
            f"train.steps is {_steps(config, newest):,}, and the run is already at step {newest.step:,}. Set it back, "
            "or train the shorter run in another run_dir. To end earlier here, go back to a step below it with "
            f"`mallam train --rollback-to STEP`; export.step takes a checkpoint as it is. The saved steps are {saved}."
        )
    if rollback_to is None and newest:
        if profile and profile[1] <= newest.step:
            raise UserError(f"--profile: the run is already past those steps, at step {newest.step}. Name later ones.")
        if changes := _changes_after_the_end(config, newest):
            raise UserError(
                f"The run finished at step {newest.step:,}, so no step is left for this change: {changes}. Set it "
                "back, raise train.steps (or the cap that ended it), train in another run_dir, or start again with "
                "`mallam train --rollback-to 0`."
            )
    if rollback_to is not None or origin or why_outdated(config):
        launch(Task(config, profile), rollback_to, origin)


def launch(task: Task, rollback_to: int | None = None, origin: str | None = None) -> None:
    """Starts the ranks and supervises them or, under torchrun or Slurm, is one of them."""
    if not is_a_rank():
        launcher.supervise(task, partial(_prepare, task.config, rollback_to, origin))
        return
    from .launch.external import train_as_rank

    restarted = any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    train_as_rank(task, partial(_prepare, task.config, None if restarted else rollback_to, origin))


def is_a_rank() -> bool:
    """Whether torchrun or Slurm started this process as one of a group. One task under srun runs the launcher."""
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys() or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def _prepare(config: RunConfig, rollback_to: int | None, origin: str | None, lease: Lease) -> None:
    """Checks the inputs and applies `--from` or `--rollback-to`: once, under the lease, before any rank trains."""
    from mallam.shards import claim_shards, data_order, run_shards

    shards = run_shards(config)
    data_order(shards, config.train)  # for its errors
    check_init_from(config.model, config.data_dir / "tokenizer")
    if config.model.init_from and _newest(config) is None:
        refuse_damaged(config.model.init_from)
    model_config(config.model, shards.vocabulary.size, shards.context)  # likewise
    if config.train.tasks_every:
        check_tasks(config)
    if origin and rollback_to is not None:
        raise UserError("Give --from or --rollback-to, not both.")
    if origin and not is_forked_from(config.run_dir, origin):
        resume = Resume(config, source := find_origin(origin))
        model = model_config(resume.kept_config().model, shards.vocabulary.size, shards.context)
        resume.refuse_another_model(model, shards.vocabulary.digest, shards.context)
        fork(config, lease.fence, origin, source)
    if rollback_to is not None and is_rolling_back(runlog.read_events(config.run_dir), rollback_to):
        say(f"The rollback to step {rollback_to:,} was made before an interruption, so it is not made again.")
    elif rollback_to is not None:
        roll_back_to(config, lease.fence, rollback_to)
    claim_shards(shards, config.run_dir)


def _steps(config: RunConfig, newest: Checkpoint) -> int:
    return Resume(config, newest).last_step()


def _changes_after_the_end(config: RunConfig, newest: Checkpoint) -> str | None:
    resume = Resume(config, newest)
    if newest.step < (steps := resume.last_step()):
        return None
    if newest.step > steps:
        return f"train.steps is {steps:,}, and the run is already at step {newest.step:,}"
    added = [f"the text of {name} was added" for name in _added_sources(config, newest)]
    return "; ".join(resume.recipe_changes() + added) or None


def _added_sources(config: RunConfig, newest: Checkpoint) -> list[str]:
    """The sources and additions that were packed after the checkpoint, and that the last mix would train on."""
    if config.train.shards or not config.sources or (catalog := read_catalog(config.data_dir / "shards")) is None:
        return []
    mix = config.train.mix[-1] if config.train.mix else MixPhase()
    weights = mix.weights or dict.fromkeys(config.sources, 1) | (mix.epochs or {})
    wanted = (name for name in catalog.sources if weights.get(source_of(name, config.sources)))
    trained = newest.manifest["settings"]["sources"]
    return [name for name in wanted if name not in trained and catalog.sources[name].train.samples]


def _newest(config: RunConfig) -> Checkpoint | None:
    for checkpoint in reversed(list_checkpoints(config.run_dir)):
        try:
            checkpoint.verify_manifest()
        except Damaged:
            continue
        return checkpoint
    return None
