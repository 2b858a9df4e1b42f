"""`mallam drill --preflight`: measures the link, a few steps of the full-size model, a save and a reload."""

import os
import re
import socket
from pathlib import Path
from statistics import median
from typing import Any

from mallam import runlog
from mallam.config import RunConfig
from mallam.console import human_bytes, human_seconds, say, table, warn
from mallam.files import read_json, write_json
from mallam.shards import run_shards

from ..launch.launcher import supervise
from ..launch.rank import Job, RankState, Task
from ..outcomes import Outcome
from . import faults
from .runner import scratch_folder

STEPS = 20
_LINK = "link.json"
_TRANSPORT = re.compile(r" via (P2P|SHM|NET/[^/\n]+)(?:\S*(/GDRDMA))?")


def run_preflight(config: RunConfig, keep: bool) -> None:
    run_shards(config)  # for its errors
    with scratch_folder(config, keep) as folder:
        say(f"Preflight: {STEPS} steps, then an eviction on purpose, to time a save and a reload.")
        write_json(folder / faults.PLAN, [("notice", STEPS)])
        supervise(Task(_trial(config, folder), entry=f"{__name__}:run_rank"), prepare=lambda lease: None)
        logs = runlog.read_metrics(folder), runlog.read_ranks(folder, STEPS + 1), runlog.read_events(folder)
        link = read_json(folder / _LINK)
    say()
    table(["preflight", "result"], [*_link_findings(link), *_findings(config, *logs)])
    if "NET/Socket" in link["transports"]:
        warn(
            "NCCL sends over TCP, not RDMA. Give the pods RDMA devices (k8s.workers.rdma or efa) and unlimited locked "
            "memory. Without RDMA, set NCCL_SOCKET_IFNAME to the fastest interface, and see what "
            f"`mallam plan --link {link['gbps']:.3g}` advises."
        )


def run_rank(job: Job, rank: RankState) -> Outcome:
    """Measures the link while nothing else runs, and then trains."""
    from ..engine.device import from_all_ranks, start_process_group
    from ..engine.timing import link_speed
    from ..group import join_process_group

    config = job.task.config
    log = runlog.folder(config.run_dir) / "logs" / f"nccl-{os.environ['RANK']}.log"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(log))
    join_process_group(config.train.device)
    device = start_process_group()
    speed = link_speed(device)
    used = nccl_transports(log.read_text(errors="replace")) if log.exists() else set()
    hosts, speeds, transports = zip(*from_all_ranks((socket.gethostname(), speed, used)), strict=True)
    if os.environ["RANK"] == "0":
        found = sorted(set().union(*transports)) if device.type == "cuda" else ["gloo over TCP"]
        sizes = {"workers": len(hosts), "nodes": len(set(hosts)), "gbps": 8 * min(speeds) / 1e9}
        write_json(config.run_dir / _LINK, sizes | {"transports": found})
    return faults.run_rank(job, rank)


def nccl_transports(log: str) -> set[str]:
    """Lists what NCCL's log says that its channels go through, such as P2P, NET/Socket or NET/IB/GDRDMA."""
    return {"".join(parts) for parts in _TRANSPORT.findall(log)}


def _link_findings(link: dict[str, Any]) -> list[tuple[str, str]]:
    if link["workers"] == 1:
        return [("link speed", "one worker needs no link")]
    where = f"between {link['nodes']} nodes, for plan.link_gbps" if link["nodes"] > 1 else "inside one node"
    return [
        ("link speed", f"{link['gbps']:.3g} Gb/s {where}"),
        ("transport", ", ".join(link["transports"]) or "NCCL's log does not say"),
    ]


def _trial(config: RunConfig, folder: Path) -> RunConfig:
    no_guard = config.train.spikes.model_copy(update={"enabled": False})
    changes: dict[str, dict[str, Any]] = {
        "train": {"steps": STEPS + 1, "heldout_every": 0, "tasks_every": None, "webhook_env": "", "spikes": no_guard},
        "checkpoint": {"every_steps": STEPS, "every_minutes": None, "keep_every": None},
        "wandb": {"mode": "disabled"},
    }
    sections = {name: getattr(config, name).model_copy(update=update) for name, update in changes.items()}
    return config.model_copy(update=sections | {"run_dir": folder, "backup": None})


def _projection(config: RunConfig, step_s: float, workers: int, save: runlog.Row) -> str:
    """A save that outlasts the steps between two saves holds training for the difference."""
    steps, every, price = config.train.steps, config.checkpoint.every_steps, config.train.price_per_gpu_hour
    total_s = steps * step_s + steps // every * max(save["held_s"], save["seconds"] - every * step_s)
    cost = "" if price is None else f", costing {total_s / 3600 * workers * price:,.2f}"
    return f"{human_seconds(total_s)} for {steps:,} steps with no failure{cost}"


def _findings(
    config: RunConfig, rows: list[runlog.Row], ranks: list[runlog.Row], events: list[runlog.Row]
) -> list[tuple[str, str]]:
    settled = rows[STEPS // 4 : -1]  # the first step of each attempt compiles
    step_s, workers = median(row["seconds"] for row in settled), settled[-1]["workers"]
    save = next(event for event in events if event["event"] == "save")
    load_s = next(event["load_s"] for event in reversed(events) if event["event"] == "start")
    waiting = median(min(row["communication_s"]) for row in ranks[STEPS // 4 : -1]) / step_s
    rate = median(row["tokens_per_s"] for row in settled)
    return [
        ("step", f"{step_s:.3g} s on {workers} workers, {rate:,.0f} tokens/s"),
        ("peak memory", f"{human_bytes(max(row['peak_memory_bytes'] for row in rows))} a worker"),
        ("waiting for communication", f"{waiting:.0%} of a step"),
        ("checkpoint", f"{human_bytes(save['bytes'])}; it held training for {save['held_s']:.2g} s"),
        ("storage speed, writing", f"{human_bytes(save['bytes'] / max(save['seconds'], 1e-3))}/s"),
        ("storage speed, reading", f"{human_bytes(save['bytes'] / max(load_s, 1e-3))}/s, perhaps from a cache"),
        ("restart", human_seconds(rows[-1]["time"] - rows[-2]["time"])),
        ("projected time", _projection(config, step_s, workers, save)),
    ]
