"""`mallam plan`: the command and its tables."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from mallam.config import RunConfig
from mallam.config.train import PlanConfig
from mallam.console import human_bytes, human_seconds, say, table, warn
from mallam.options import ConfigOption, SetOption, run_config
from mallam.sizing import EVIDENCE

from ..engine.estimates import GIB, GPUS
from .budget import Comparison, Option, compare_options
from .cost import HOUR
from .estimate import MOST_FIXED_DECAY_EPOCHS, Plan, find_corpus, make_plan, most_epochs


def plan(
    config: ConfigOption = None,
    set_: SetOption = None,
    gpu: Annotated[str | None, typer.Option(help="The GPU to plan for (plan.gpu).")] = None,
    price: Annotated[float | None, typer.Option(help="Of a GPU for an hour (train.price_per_gpu_hour).")] = None,
    link: Annotated[float | None, typer.Option(help="Gb/s between nodes (plan.link_gbps).")] = None,
    budget: Annotated[float | None, typer.Option(help="Compare the new and open models that this sum trains.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Estimate a run's tokens, memory, disk, hours and cost, before any GPU is rented."""
    shorthands = {"plan.gpu": gpu, "plan.link_gbps": link, "train.price_per_gpu_hour": price}
    overrides = [f"{key}={value}" for key, value in shorthands.items() if value is not None]
    settings = run_config(config, [*(set_ or ()), *overrides])
    corpus = find_corpus(settings)
    result = make_plan(settings, corpus)
    options = None if budget is None else compare_options(settings, corpus, budget)
    if as_json:
        extras = {"memory_bytes": result.memory.total} | (asdict(options) if options else {"sizes": []})
        say(json.dumps(asdict(result) | extras, indent=1))
        return
    _print_plan(result, settings.plan)
    if options:
        say(f"\nWhat {budget:,.2f} buys")
        _print_options(options, settings)
    for warning in result.warnings:
        warn(warning)


def _print_plan(plan: Plan, assumed: PlanConfig) -> None:
    say(f"{plan.parameters:,} parameters; {plan.steps:,} steps; {plan.tokens:,} tokens\n")
    if plan.sources:
        rows = [(name, s.tokens, s.trained_tokens, round(s.epochs, 2)) for name, s in plan.sources.items()]
        table(["source", "tokens", "trained on", "epochs"], rows)
        say()
    _print_memory(plan)
    sizes = [*plan.disk.items(), ("in all", sum(plan.disk.values()))]
    table(["disk", "at most"], [(name, human_bytes(size)) for name, size in sizes])
    say()
    if plan.traffic[0].bytes:
        _print_traffic(plan, assumed.link_gbps)
    _print_time(plan, assumed.mfu)


def _print_options(options: Comparison, config: RunConfig) -> None:
    def row(each: Option) -> tuple[object, ...]:
        verdict = (
            "best" if each is options.best else "over budget" if not each.steps else "does not fit" * (not each.fits)
        )
        return (*(value for key, value in asdict(each).items() if key != "fits"), verdict)

    columns = ["parameters", "steps", "tokens", "epochs", "hours", "cost", "predicted loss", ""]
    epochs = most_epochs(config.train.weight_decay)
    table([f"from scratch, to {epochs} epochs", *columns], list(map(row, options.sizes)))
    say()
    table([f"continued, to {MOST_FIXED_DECAY_EPOCHS} epochs", *columns], list(map(row, options.continued)))
    say("\nThe loss comes from a scaling law fitted on other text. Use it to rank the models, not as a promise.")
    assumed = config.plan
    say(f"It assumes that what a base knows is worth {assumed.base_tokens:,} tokens of your text (plan.base_tokens),")
    if config.model.init_from:
        say(f"and that a new model's own tokenizer takes at least {assumed.bytes_per_token:g} bytes a token.")
    else:
        say("and that an open model has a preset's shape and splits your text as well as your own tokenizer.")
    if options.break_even_tokens:
        say(f"Continuing wins if the base is worth at least {options.break_even_tokens:,} tokens.")
    say(EVIDENCE)


def _print_memory(plan: Plan) -> None:
    memory, tuning = plan.memory, plan.tuning
    parts = [
        ("share of weights, gradients and optimizer", memory.state),
        ("gathered weights and buckets", memory.gathered),
        ("activations and loss", memory.working),
        ("runtime", memory.runtime),
        (f"in all, of {GPUS[plan.gpu].memory / GIB:.0f}", memory.total),
    ]
    table([f"memory on each {plan.gpu}", "GiB"], [(name, round(size / GIB, 1)) for name, size in parts])
    checkpointing = "on" if tuning.activation_checkpointing else "off"
    say(f"micro-batch {tuning.micro_batch}, activation checkpointing {checkpointing}, offload {tuning.offload}\n")


def _print_traffic(plan: Plan, link_gbps: float) -> None:
    rows = [
        (
            each.settings or "this run's settings",
            human_bytes(each.bytes),
            round(each.network_seconds, 2),
            round(each.step_seconds, 2),
            "cheapest" if each is plan.cheapest else "",
        )
        for each in plan.traffic
    ]
    table([f"between nodes, at {link_gbps:g} Gb/s", "a node a step", "network s", "step s", ""], rows)
    say()


def _print_time(plan: Plan, mfu: float) -> None:
    saving = plan.saving
    useful = plan.steps * plan.step_seconds
    say(f"Speed: {plan.tokens / useful:,.0f} tokens/s on {plan.workers} x {plan.gpu}, assuming {mfu:.0%} MFU")
    say(f"Time:  {plan.hours:,.1f} hours, {1 - useful / HOUR / plan.hours:.0%} of them lost to saves and evictions")
    price = "give --price to see it" if plan.cost is None else f"{plan.cost:,.2f}"
    say(f"Cost:  {price}, for {plan.hours * plan.workers:,.1f} GPU-hours")
    storage = plan.storage
    say(f"       and {storage.disk_cost:,.2f} for the disk, while it trains")
    if storage.backup_bytes:
        kept = f"then {storage.backup_cost_a_month:,.2f} a month"
        say(f"       and {storage.backup_cost:,.2f} for the backup's {human_bytes(storage.backup_bytes)}, {kept}")
    say(f"Saves: {human_bytes(saving.checkpoint_bytes)} every {_interval(plan, saving.every_steps)}")
    if saving.best_every_steps is not None:
        say(f"       least is lost by saving every {_interval(plan, saving.best_every_steps)}")


def _interval(plan: Plan, steps: int) -> str:
    return f"{steps:,} steps ({human_seconds(steps * plan.step_seconds)})"
