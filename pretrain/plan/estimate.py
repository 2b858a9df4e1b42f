"""Estimates a run's tokens, memory, time, money and disk from its config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mallam.config import RunConfig
from mallam.config.train import MixPhase
from mallam.errors import UserError, nearest_hint
from mallam.shards.catalog import read_catalog, source_of
from mallam.shards.mixing import check_mix, whole_weights
from mallam.sizing import MOST_EPOCHS

from ..engine.architecture import Shape, model_config
from ..engine.estimates import GPUS, Device, Job, Memory, Tuning, estimate_memory, network_bytes, optimizer_elements
from ..engine.recipe import Recipe, choose_recipe
from ..engine.tuning import choose_tuning, fits, memory_advice, network_options
from .cost import HOUR

MOST_FIXED_DECAY_EPOCHS = 4
_DAY = 24 * HOUR
_PARQUET_SHARE = 1 / 3  # of the text's size, under zstd
_COPY_TO_HOST = 5e9  # bytes a second
_AGREEING_TO_SAVE = 1.0  # seconds
_WORTH_A_CHANGE = 0.03  # of a step's time


@dataclass(frozen=True)
class Corpus:
    """A run's text: counted in its shards where they exist, and else as the config expects."""

    vocab_size: int
    context: int
    tokens: dict[str, int]
    unique_tokens: dict[str, int]
    """Without the copies that `pack.repeat_quality` wrote."""
    samples: dict[str, int]
    text_bytes: int
    uncounted: list[str]
    """Sources with neither shards nor an expected count."""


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
class Traffic:
    """A step's use of the network under one set of settings."""

    settings: str
    """Overrides, as `--set` takes them; empty for the run's own."""
    bytes: int
    """Out of each node, and as many into it."""
    network_seconds: float
    step_seconds: float


@dataclass(frozen=True)
class Storage:
    """The cost of holding the run's files at their largest, for as long as it trains."""

    disk_cost: float
    backup_bytes: int
    backup_cost: float
    backup_cost_a_month: float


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
    traffic: list[Traffic]
    """The run's own settings first, then those that fit and send less."""
    cheapest: Traffic
    saving: Saving
    hours: float
    """With the time lost to saving and evictions."""
    cost: float | None
    disk: dict[str, int]
    storage: Storage
    warnings: list[str]


def find_corpus(config: RunConfig) -> Corpus:
    catalog = read_catalog(Path(config.train.shards or config.data_dir / "shards"))
    packed = catalog.train_counts() if catalog else {}
    if config.sources and not config.train.shards:
        packed = {name: counts for name, counts in packed.items() if name in config.sources}
        _check_names(config)
    expected = {name: count for name, count in config.plan.tokens.items() if name not in packed}
    # A run file that asks for another context than its shards have is planned as it asks.
    context = catalog.context if catalog and (config.train.shards or not config.sources) else config.pack.context
    tokens = {name: counts.tokens for name, counts in packed.items()} | expected
    samples = {name: math.ceil(count / context) for name, count in tokens.items()}
    if catalog and catalog.context == context:
        samples |= {name: counts.samples for name, counts in packed.items()}
    unique = dict(tokens)
    summaries = catalog.sources if catalog else {}
    for name, summary in summaries.items():
        if (source := source_of(name, summaries)) in packed:
            unique[source] -= summary.repeated_tokens
    text_bytes = sum(counts.text_bytes for counts in packed.values())
    return Corpus(
        vocab_size=catalog.vocabulary.size if catalog else _expected_vocab_size(config),
        context=context,
        tokens=tokens,
        unique_tokens=unique,
        samples=samples,
        text_bytes=text_bytes + round(sum(expected.values()) * config.plan.bytes_per_token),
        uncounted=[] if config.train.shards else [name for name in config.sources if name not in tokens],
    )


def _check_names(config: RunConfig) -> None:
    for name in config.plan.tokens:
        if name not in config.sources:
            raise UserError(f"plan.tokens names '{name}', which is not a source. {nearest_hint(name, config.sources)}")


def _expected_vocab_size(config: RunConfig) -> int:
    if config.model.init_from is not None:
        return int(model_config(config.model, 0, config.pack.context)["vocab_size"]) + config.tokenizer.add_tokens
    return config.tokenizer.vocab_size


def make_plan(config: RunConfig, corpus: Corpus) -> Plan:
    train = config.train
    shape = Shape.of(model_config(config.model, corpus.vocab_size, corpus.context))
    recipe = choose_recipe(train, train.steps, shape, continued=config.model.init_from is not None)
    workers = train.workers.max or train.workers.min
    job = Job(shape, corpus.context, train.global_batch, recipe.optimizer, workers, _gpu(config.plan.gpu))
    tuning = choose_tuning(train, job)
    options = {"": tuning} | network_options(train, job, _gpus_per_node(config))
    traffic = [_traffic(config, job, settings, each) for settings, each in options.items()]
    step_seconds, cheapest = traffic[0].step_seconds, _cheapest(traffic)
    saving = _saving(config, job, step_seconds)
    hours = train.steps * step_seconds * _slowdown(config, saving, step_seconds) / HOUR
    cost = None if train.price_per_gpu_hour is None else hours * job.workers * train.price_per_gpu_hour
    sources, disk = _sources(config, corpus), _disk(config, corpus, job, saving)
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
        traffic=traffic,
        cheapest=cheapest,
        saving=saving,
        hours=hours,
        cost=cost,
        disk=disk,
        storage=_storage(config, disk, hours),
        warnings=_data_warnings(corpus, sources, recipe)
        + _job_warnings(job, tuning, recipe)
        + _network_warnings(config, traffic[0], cheapest)
        + _cap_warnings(config, hours, cost),
    )


def disk_needed(config: RunConfig) -> dict[Path, int]:
    """The most bytes in each folder of the run. Runs that share a `data_dir` have those folders in common."""
    disk = make_plan(config, find_corpus(config)).disk
    own = ("checkpoints", "model")
    return {(config.run_dir if name in own else config.data_dir) / name: size for name, size in disk.items()}


def _gpu(name: str) -> Device:
    if name.lower() not in GPUS:
        raise UserError(f"plan.gpu: '{name}' is not a GPU that mallam knows. {nearest_hint(name.lower(), GPUS)}")
    return GPUS[name.lower()]


def _sources(config: RunConfig, corpus: Corpus) -> dict[str, SourcePlan]:
    if not corpus.samples:
        return {}
    drawn = _samples_drawn(config, corpus)
    return {
        name: SourcePlan(unique, round(passes * tokens), passes * (tokens / unique if unique else 1))
        for name, samples in corpus.samples.items()
        for passes, tokens, unique in [(drawn[name] / max(1, samples), corpus.tokens[name], corpus.unique_tokens[name])]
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


def _gpus_per_node(config: RunConfig) -> int:
    return config.plan.gpus_per_node or config.k8s.workers.gpus or 1


def _traffic(config: RunConfig, job: Job, settings: str, tuning: Tuning) -> Traffic:
    """Stage 1 communicates after its last pass. The others can do so while they compute."""
    sent = network_bytes(job, tuning, _gpus_per_node(config))
    network, compute = 8 * sent / (config.plan.link_gbps * 1e9), _compute_seconds(job, tuning, config.plan.mfu)
    overlaps = tuning.overlap_communication and tuning.zero_stage > 1
    return Traffic(settings, sent, network, max(network, compute) if overlaps else network + compute)


def _cheapest(traffic: list[Traffic]) -> Traffic:
    """Picks the fastest step. Of near ties, it takes the one that changes least and gives up no precision."""
    fastest = min(each.step_seconds for each in traffic)
    ties = [each for each in traffic if each.step_seconds <= (1 + _WORTH_A_CHANGE) * fastest]
    return min(ties, key=lambda each: (len(each.settings.split()), "bf16" in each.settings, each.step_seconds))


def _compute_seconds(job: Job, tuning: Tuning, mfu: float) -> float:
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
    # Besides the newest: the spike guard's way back, the best, and the one being written.
    kept = min(config.checkpoint.keep_last + 2, math.ceil(config.train.steps / saving.every_steps)) + milestones
    kept += config.checkpoint.keep_best
    return dict.fromkeys(("documents", "clean", "dedup"), parquet) | {
        "shards": shards,
        "checkpoints": kept * saving.checkpoint_bytes,
        "model": 4 * job.shape.parameters,
    }


def _storage(config: RunConfig, disk: Mapping[str, int], hours: float) -> Storage:
    backup = disk["shards"] + disk["checkpoints"] + disk["model"] if config.backup else 0
    monthly, months = backup / 1e9 * config.plan.bucket_price, hours * HOUR / _DAY / 30
    return Storage(sum(disk.values()) / 1e9 * config.plan.disk_price * months, backup, monthly * months, monthly)


def most_epochs(weight_decay: float | str) -> int:
    return MOST_EPOCHS if weight_decay == "auto" else MOST_FIXED_DECAY_EPOCHS


def _data_warnings(corpus: Corpus, sources: Mapping[str, SourcePlan], recipe: Recipe) -> list[str]:
    most = most_epochs(recipe.weight_decay)
    risk = "the recipe is untested" if recipe.weight_decay == "auto" else "a fixed weight decay may let it overfit"
    warnings = [
        f"'{name}' is read {source.epochs:.1f} times. Past {most}, {risk}: "
        "lower train.steps or its weight in train.mix, or add text."
        for name, source in sources.items()
        if round(source.epochs, 1) > most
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


def _network_warnings(config: RunConfig, present: Traffic, cheapest: Traffic) -> list[str]:
    if cheapest is present:
        return []
    return [
        f"At {config.plan.link_gbps:g} Gb/s between nodes, the network makes a step take {present.step_seconds:.3g} s. "
        f"Use a faster link (plan.link_gbps), or set {' and '.join(cheapest.settings.split())} "
        f"for {cheapest.step_seconds:.3g} s."
    ]


def _cap_warnings(config: RunConfig, hours: float, cost: float | None) -> list[str]:
    caps = (("max_hours", config.train.max_hours, hours), ("max_cost", config.train.max_cost, cost))
    return [
        f"train.{key} would stop the run near step {int(config.train.steps * cap / needed):,}, with its rate "
        "decayed early. Raise the cap or lower train.steps."
        for key, cap, needed in caps
        if cap and needed and cap < needed
    ]
