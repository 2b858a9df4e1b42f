"""The plan of a run: tokens, memory, time, money and disk, from its config alone. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mallam.config import RunConfig
from mallam.config.train import MixPhase
from mallam.errors import UserError, nearest_hint
from mallam.shards.mixing import check_mix, whole_weights

from ..engine.architecture import Shape, model_config
from ..engine.devices import GPUS, Device
from ..engine.memory import Job, Memory, Tuning, estimate_memory, optimizer_elements
from ..engine.recipe import Recipe, choose_recipe
from ..engine.tuning import choose_tuning, fits, memory_advice
from .corpus import Corpus
from .cost import HOUR

MOST_USEFUL_EPOCHS = 4
_DAY = 24 * HOUR
_PARQUET_SHARE = 1 / 3  # of the text's size, under zstd
_COPY_TO_HOST = 5e9  # bytes a second
_AGREEING_TO_SAVE = 1.0  # seconds


@dataclass(frozen=True)
class SourcePlan:
    tokens: int
    trained_tokens: int
    epochs: float


@dataclass(frozen=True)
class Saving:
    """Training pauses while the state is copied to the host, and goes on while it is written."""

    checkpoint_bytes: int
    pause_seconds: float
    write_seconds: float
    every_steps: int
    """What the `checkpoint` section amounts to."""
    best_every_steps: int | None
    """The interval that loses least time; None if no eviction is expected."""


@dataclass(frozen=True)
class Plan:
    parameters: int
    steps: int
    tokens: int
    sources: dict[str, SourcePlan]
    gpu: str
    workers: int
    tuning: Tuning
    memory: Memory
    fits: bool
    step_seconds: float
    saving: Saving
    hours: float
    """With the time lost to saving and evictions."""
    cost: float | None
    disk: dict[str, int]
    warnings: list[str]


def make_plan(config: RunConfig, corpus: Corpus) -> Plan:
    train = config.train
    shape = Shape.of(model_config(config.model, corpus.vocab_size, corpus.context))
    recipe = choose_recipe(train, train.steps, shape, continued=config.model.init_from is not None)
    workers = train.workers.max or train.workers.min
    job = Job(shape, corpus.context, train.global_batch, recipe.optimizer, workers, _gpu(config.plan.gpu))
    tuning = choose_tuning(train, job)
    step_seconds = _step_seconds(job, tuning, config.plan.mfu)
    saving = _saving(config, job, step_seconds)
    hours = train.steps * step_seconds * _slowdown(config, saving, step_seconds) / HOUR
    cost = None if train.price_per_gpu_hour is None else hours * job.workers * train.price_per_gpu_hour
    sources = _sources(config, corpus)
    return Plan(
        parameters=job.shape.parameters,
        steps=train.steps,
        tokens=train.steps * train.global_batch * job.context,
        sources=sources,
        gpu=job.device.name,
        workers=job.workers,
        tuning=tuning,
        memory=estimate_memory(job, tuning),
        fits=fits(job, tuning),
        step_seconds=step_seconds,
        saving=saving,
        hours=hours,
        cost=cost,
        disk=_disk(config, corpus, job, saving),
        warnings=_data_warnings(corpus, sources)
        + _job_warnings(job, tuning, recipe)
        + _cap_warnings(config, hours, cost),
    )


def _gpu(name: str) -> Device:
    if name.lower() not in GPUS:
        raise UserError(f"plan.gpu: '{name}' is not a GPU that mallam knows. {nearest_hint(name.lower(), GPUS)}")
    return GPUS[name.lower()]


def _sources(config: RunConfig, corpus: Corpus) -> dict[str, SourcePlan]:
    if not corpus.samples:
        return {}
    drawn = _samples_drawn(config, corpus)
    return {
        name: SourcePlan(corpus.tokens[name], round(epochs * corpus.tokens[name]), epochs)
        for name, samples in corpus.samples.items()
        for epochs in [drawn[name] / max(1, samples)]
    }


def _samples_drawn(config: RunConfig, corpus: Corpus) -> Mapping[str, float]:
    train = config.train
    check_mix(train.mix, [*corpus.samples, *corpus.uncounted])
    mixes = {1: MixPhase()} | {mix.from_step: mix for mix in train.mix if mix.from_step <= train.steps}
    sizes = dict.fromkeys(corpus.uncounted, 1) | corpus.samples
    drawn = dict.fromkeys(sizes, 0.0)
    for (first, mix), end in zip(mixes.items(), [*list(mixes)[1:], train.steps + 1], strict=True):
        weights = whole_weights(mix, sizes)
        for name, weight in weights.items():
            drawn[name] += (end - first) * train.global_batch * weight / sum(weights.values())
    return drawn


def _step_seconds(job: Job, tuning: Tuning, mfu: float) -> float:
    """The busiest worker sets the pace. Checkpointing adds a forward pass to three passes' worth of work."""
    tokens = math.ceil(job.global_batch / job.workers) * job.context
    work = tokens * job.shape.flops_per_token(job.context) * (4 / 3 if tuning.activation_checkpointing else 1)
    return work / (mfu * (job.device.peak_flops or math.nan))


def _saving(config: RunConfig, job: Job, step_seconds: float) -> Saving:
    size = 4 * (job.shape.parameters + optimizer_elements(job.shape, job.optimizer))
    pause = _AGREEING_TO_SAVE + size / job.workers / _COPY_TO_HOST
    write = size / config.plan.storage_speed
    every = config.checkpoint.every_steps
    if config.checkpoint.every_minutes is not None:
        every = min(every, math.ceil(60 * config.checkpoint.every_minutes / step_seconds))
    best = None
    if config.plan.evictions_per_day:  # Young's interval, but no shorter than a write
        best = math.ceil(max(write, math.sqrt(2 * pause * _DAY / config.plan.evictions_per_day)) / step_seconds)
    return Saving(size, pause, write, every, best)


def _slowdown(config: RunConfig, saving: Saving, step_seconds: float) -> float:
    """An eviction costs half an interval, the save that was being written, and a restart."""
    useful = saving.every_steps * step_seconds
    interval = max(useful, saving.write_seconds) + saving.pause_seconds
    lost = interval / 2 + saving.write_seconds + 60 * config.plan.restart_minutes
    return interval / useful * (1 + lost * config.plan.evictions_per_day / _DAY)


def _disk(config: RunConfig, corpus: Corpus, job: Job, saving: Saving) -> dict[str, int]:
    parquet = round(corpus.text_bytes * _PARQUET_SHARE)
    shards = sum(corpus.samples.values()) * corpus.context * (2 if corpus.vocab_size <= 2**16 else 4)
    milestones = config.train.steps // config.checkpoint.keep_every if config.checkpoint.keep_every else 0
    # Besides the newest: the spike guard's way back, and the one being written.
    kept = min(config.checkpoint.keep_last + 2, math.ceil(config.train.steps / saving.every_steps)) + milestones
    return dict.fromkeys(("documents", "clean", "dedup"), parquet) | {
        "shards": shards,
        "checkpoints": kept * saving.checkpoint_bytes,
        "model": 4 * job.shape.parameters,
    }


def _data_warnings(corpus: Corpus, sources: Mapping[str, SourcePlan]) -> list[str]:
    warnings = [
        f"'{name}' is read {source.epochs:.1f} times. Past {MOST_USEFUL_EPOCHS}, repeats teach less and less: "
        "lower train.steps or its weight in train.mix, or add text."
        for name, source in sources.items()
        if round(source.epochs, 1) > MOST_USEFUL_EPOCHS
    ]
    if corpus.uncounted or not sources:
        warnings.append(
            f"There are no shards and no token counts for {', '.join(corpus.uncounted) or 'any source'}, so "
            "epochs and disk leave that text out. Give counts under plan.tokens, such as {news: 2B}."
        )
    return warnings


def _job_warnings(job: Job, tuning: Tuning, recipe: Recipe) -> list[str]:
    warnings = []
    if recipe.warmup_steps > recipe.steps / 2:
        warnings.append(f"Warm-up takes {recipe.warmup_steps:,} of {recipe.steps:,} steps: lower train.warmup_steps.")
    if not fits(job, tuning):
        warnings.append(f"The model may not fit. {memory_advice(job, tuning)}")
    if tuning.offload != "none":
        warnings.append("Offload is on, and its slowdown is not in the hours. More workers would avoid it.")
    idle = 1 - job.global_batch / (job.workers * math.ceil(job.global_batch / job.workers))
    if idle > 0.05:
        warnings.append(f"Workers wait {idle:.0%} of the time: make train.global_batch a multiple of {job.workers}.")
    return warnings


def _cap_warnings(config: RunConfig, hours: float, cost: float | None) -> list[str]:
    caps = (("max_hours", config.train.max_hours, hours), ("max_cost", config.train.max_cost, cost))
    return [
        f"train.{key} would stop the run near step {int(config.train.steps * cap / needed):,}, before its rate "
        "has decayed. Raise the cap or lower train.steps."
        for key, cap, needed in caps
        if cap and needed and cap < needed
    ]
