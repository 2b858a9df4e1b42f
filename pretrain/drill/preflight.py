"""`mallam drill --preflight`: the full-size model for a few steps, a save and a reload, and what they imply."""

from pathlib import Path
from statistics import median
from typing import Any

from mallam import runlog
from mallam.config import RunConfig
from mallam.console import human_bytes, human_seconds, say, table
from mallam.shards import run_shards

from .faults import train_here
from .runner import scratch_folder

STEPS = 20


def run_preflight(config: RunConfig, keep: bool) -> None:
    run_shards(config)  # for its errors
    with scratch_folder(config, keep) as folder:
        say(f"Preflight: {STEPS} steps, then an eviction on purpose, to time a save and a reload.")
        train_here(_trial(config, folder), [("notice", STEPS)])
        logs = runlog.read_metrics(folder), runlog.read_ranks(folder, STEPS + 1), runlog.read_events(folder)
    say()
    table(["preflight", "result"], findings(config, *logs))


def _trial(config: RunConfig, folder: Path) -> RunConfig:
    no_guard = config.train.spikes.model_copy(update={"enabled": False})
    changes: dict[str, dict[str, Any]] = {
        "train": {"steps": STEPS + 1, "heldout_every": 0, "webhook_env": "", "spikes": no_guard},
        "checkpoint": {"every_steps": STEPS, "every_minutes": None, "keep_every": None},
        "wandb": {"mode": "disabled"},
    }
    sections = {name: getattr(config, name).model_copy(update=update) for name, update in changes.items()}
    return config.model_copy(update=sections | {"run_dir": folder})


def _projection(config: RunConfig, step_s: float, workers: int, save: runlog.Row) -> str:
    """A save that outlasts the steps between two saves holds training for the difference."""
    steps, every, price = config.train.steps, config.checkpoint.every_steps, config.train.price_per_gpu_hour
    total_s = steps * step_s + steps // every * max(save["held_s"], save["seconds"] - every * step_s)
    cost = "" if price is None else f", costing {total_s / 3600 * workers * price:,.2f}"
    return f"{human_seconds(total_s)} for {steps:,} steps with no failure{cost}"


def findings(
    config: RunConfig, rows: list[runlog.Row], ranks: list[runlog.Row], events: list[runlog.Row]
) -> list[tuple[str, str]]:
    settled = rows[STEPS // 4 : -1]  # the first step of each attempt compiles
    step_s, workers = median(row["seconds"] for row in settled), settled[-1]["workers"]
    save = next(event for event in events if event["event"] == "save")
    load_s = next(event["load_s"] for event in reversed(events) if event["event"] == "start")
    gathers = [row["collectives"].get("all_gather") for row in ranks[STEPS // 4 : -1]]
    moved, moving_s = (sum(each[key] for each in gathers if each) for key in ("bytes", "seconds"))
    rate = median(row["tokens_per_s"] for row in settled)
    return [
        ("step", f"{step_s:.3g} s on {workers} workers, {rate:,.0f} tokens/s"),
        ("peak memory", f"{human_bytes(max(row['peak_memory_bytes'] for row in rows))} a worker"),
        ("all-gather speed", f"{human_bytes(moved / moving_s)}/s" if moving_s and workers > 1 else "nothing to gather"),
        ("checkpoint", f"{human_bytes(save['bytes'])}; it held training for {save['held_s']:.2g} s"),
        ("storage speed, writing", f"{human_bytes(save['bytes'] / max(save['seconds'], 1e-3))}/s"),
        ("storage speed, reading", f"{human_bytes(save['bytes'] / max(load_s, 1e-3))}/s, perhaps from a cache"),
        ("restart", human_seconds(rows[-1]["time"] - rows[-2]["time"])),
        ("projected time", _projection(config, step_s, workers, save)),
    ]
