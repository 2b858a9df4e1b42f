"""Saving and recovery.

The same Mistral trains in fp32 under ZeRO-3 on two Ray nodes on loopback: once with mallam, and once with stock
Ray Train, Trainer and DeepSpeed checkpoints at Ray's default time-outs. Each side starts cold. A recovery runs
from the fault to the next finished step, and is measured once. A lost node is killed with no notice, and a new
one starts at once. The share of useful time is a model, not a measurement: [Recovery](recovery.md#useful-time)
gives its formula and assumptions.
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from mallam import runlog
from mallam.config import RunConfig
from mallam.config.train import CheckpointConfig
from mallam.pretrain.drill.cluster import LoopbackCluster, loopback_cluster
from mallam.pretrain.drill.faults import OUTPUT, FaultyRun, marker
from mallam.pretrain.engine.architecture import Shape, model_config
from mallam.shards import write_shards

from .harness import Bench, Figure

VOCABULARY, CONTEXT, EVERY, STEPS = 4096, 64, 5, 19
OUR_PLAN = [("kill", 8), ("worker", 13), ("replace", 18)]
STOCK_PLAN = [("kill", 8), ("replace", 18)]
_DEADLINE_S = 600

# The assumptions of the model of the 5B run.
STATE_BYTES, GPUS, STORAGE_BYTES_PER_S, COMPILE_S, EVICTIONS_PER_S = 60e9, 40, 1e9, 60, 1 / 3600


def _config(bench: Bench) -> RunConfig:
    draw = random.Random(0)
    documents = [[1, *draw.choices(range(4, VOCABULARY), k=CONTEXT - 2), 2] for _ in range(200)]
    write_shards(bench.scratch / "ours" / "shards", {"made-up": documents}, vocabulary=VOCABULARY, context=CONTEXT)
    train = {"steps": STEPS, "global_batch": 2, "workers": 2, "device": "cpu", "optimizer": "adamw"}
    return RunConfig(
        run_dir=bench.scratch / "ours",
        model={"hidden_size": 64, "layers": 1} if bench.quick else {"hidden_size": 512, "layers": 9},
        train=train | {"precision": "fp32", "micro_batch": 1},
        checkpoint={"every_steps": EVERY},
        wandb={"mode": "disabled"},
    )


def _after(times: list[float], struck: Path) -> float:
    at = float(struck.read_text())
    return next(when for when in times if when > at) - at


def _ours(config: RunConfig, cluster: LoopbackCluster) -> dict[str, float]:
    if FaultyRun(config, OUR_PLAN, cluster).run():
        raise RuntimeError((config.run_dir / OUTPUT).read_text())
    rows, events = runlog.read_metrics(config.run_dir), runlog.read_events(config.run_dir)
    # Each attempt's first step: rank 0 may log the step before a fault just after the fault's marker.
    times = sorted({row["attempt"]: row["time"] for row in reversed(rows)}.values())
    return {
        "held": median(row["save_s"] for row in rows if row["save_s"]),
        "bytes": next(event["bytes"] for event in events if event["event"] == "save"),
        **{name: _after(times, marker(config.run_dir, name)) for name, _ in OUR_PLAN},
    }


def _stock(model: dict[str, object], folder: Path, cluster: LoopbackCluster) -> dict[str, float]:
    folder.mkdir()
    job = {"folder": str(folder), "address": cluster.address, "model": model, "context": CONTEXT}
    (folder / "job.json").write_text(json.dumps(job | {"steps": STEPS, "every": EVERY, "plan": STOCK_PLAN}))
    with (folder / OUTPUT).open("w") as output:
        command = [sys.executable, "-m", "benchmarks.recovery_stock", folder]
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _DEADLINE_S
        while not (folder / "replace").exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        cluster.kill_node()
        cluster.add_node()
        if process.wait(max(1, deadline - time.monotonic())):
            raise RuntimeError((folder / OUTPUT).read_text()[-6000:])
    finally:
        process.kill()
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    times = [row["time"] for row in log if "step" in row]
    held = median(row["held_s"] for row in log if "held_s" in row)
    return {"held": held, **{name: _after(times, folder / name) for name, _ in STOCK_PLAN}}


def useful_share(restart_s: float, held_s: float, interval_s: float) -> float:
    moving_s = STATE_BYTES / STORAGE_BYTES_PER_S
    eviction_s = (interval_s / 2 + moving_s) + restart_s + moving_s + COMPILE_S
    return 1 - held_s / interval_s - eviction_s * EVICTIONS_PER_S


def run(bench: Bench) -> list[Figure]:
    config = _config(bench)
    model = model_config(config.model, VOCABULARY, CONTEXT)
    with loopback_cluster(nodes=2) as cluster:
        ours = _ours(config, cluster)
        cluster.restart()
        stock = _stock(model, bench.scratch / "stock", cluster)

    def ratio(what: str, mine: str, theirs: str, at_most: float) -> Figure:
        note = f"{ours[mine]:.3g} s against {stock[theirs]:.3g} s"
        return Figure(what, ours[mine] / stock[theirs], "x", at_most=at_most, note=note)

    held_5b = ours["held"] * (STATE_BYTES / GPUS) / (ours["bytes"] / 2)
    size = f"{Shape.of(model).parameters / 1e6:.0f}M parameters"
    return [
        ratio(f"Training held by a save, against `save_checkpoint`, {size}", "held", "held", 0.2),
        ratio("From a rank's SIGKILL to the next step, against stock", "kill", "kill", 1),
        ratio("The same when Ray's worker process dies with it", "worker", "kill", 1),
        ratio("From a node's loss to the next step, against stock", "replace", "replace", 1),
        *(
            Figure(
                f"Modelled useful time: 5B, 40 GPUs, an eviction an hour, a save every {minutes:g} minutes",
                100 * useful_share(ours["replace"], held_5b, 60 * minutes),
                "%",
                note=f"restart {ours['replace']:.0f} s, a save holds {held_5b:.2g} s",
            )
            for minutes in (CheckpointConfig().every_minutes or 10, 2)
        ),
    ]
