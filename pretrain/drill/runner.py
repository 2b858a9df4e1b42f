"""Runs the drill: a small copy of the run in a scratch folder, once unbroken and once under each fault."""

import contextlib
import random
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mallam import ray_runtime
from mallam.buckets import open_bucket
from mallam.config import RunConfig
from mallam.config.load import validated
from mallam.console import say, table
from mallam.errors import RunError, UserError, nearest_hint
from mallam.files import is_url
from mallam.shards import run_shards, write_shards

from ..engine.architecture import Shape, model_config
from ..engine.recipe import choose_recipe
from ..launch.fork_server import shared_fork_server
from ..stage import is_a_rank
from .cluster import loopback_cluster
from .faults import OUTPUT, FaultyRun
from .verdict import FAULTS, Fault, Verdict, judge

STEPS, EVERY, BATCH = 24, 4, 5  # two workers do not divide the batch
_VOCABULARY, _CONTEXT, _ROWS, _SOURCES = 512, 64, 64, 4
_SPECIAL = 4
_FROZEN_S = 5.0
_SETTINGS: dict[str, dict[str, Any]] = {
    "resize": {"workers": [1, 2]},
    "freeze": {"recovery": {"stall_seconds": _FROZEN_S}},
}


def run_drill(config: RunConfig, names: Sequence[str], keep: bool) -> None:
    theirs = config.train.launcher == "ray" and ray_runtime.cluster_address(config.ray.address) is not None
    own_ray = config.train.launcher == "ray" and not theirs
    faults, at_hand = _chosen(names), {"nothing": True, "ray": theirs or own_ray, "own nodes": own_ray}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder(config, keep))
        if not theirs:
            stack.enter_context(shared_fork_server())
        _write_data(config, folder / "data")
        cluster = stack.enter_context(loopback_cluster(nodes=2)) if own_ray else None

        def train(name: str, label: str, plan: Sequence[tuple[str, int]]) -> int:
            say(f"Drill: {label}")
            if cluster:
                cluster.reset()
            small = _shrunken(config, folder / name, folder / "data", not theirs, _SETTINGS.get(name, {}))
            if name == "machine":
                small = stack.enter_context(_with_backup(small, config))
            return FaultyRun(small, plan, cluster).run()

        if train("unbroken", "the unbroken run", ()) != 0:
            output = (folder / "unbroken" / OUTPUT).read_text(errors="replace")
            raise RunError(f"The drill's unbroken run failed:\n{output[-3000:]}")
        verdicts = {
            fault: judge(fault, train(fault.name, fault.label, fault.plan), folder / fault.name, folder / "unbroken")
            for fault in faults
            if at_hand[fault.needs]
        }
        _show(verdicts, [fault for fault in faults if fault not in verdicts], theirs)
        if failed := [fault.label for fault, verdict in verdicts.items() if verdict.problem]:
            raise RunError(f"The drill failed: {', '.join(failed)}.")


@contextlib.contextmanager
def scratch_folder(config: RunConfig, keep: bool) -> Iterator[Path]:
    """A folder on the run's own storage. It is deleted afterwards, unless something failed."""
    if is_a_rank():
        raise UserError("The drill starts its own workers. Run it once, without torchrun or srun.")
    folder = config.run_dir / f"drill-{secrets.token_hex(3)}"
    folder.mkdir(parents=True)
    try:
        yield folder
    except Exception:
        keep = any(folder.iterdir())
        raise
    finally:
        if keep:
            say(f"The logs are in {folder}.")
        else:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _with_backup(small: RunConfig, config: RunConfig) -> Iterator[RunConfig]:
    """The small run with its data in its own folder, and a backup: in the run's own bucket, if it has one."""
    scratch = small.run_dir.parent
    shutil.copytree(small.data_dir, small.run_dir)
    in_bucket = config.backup and is_url(config.backup)
    bucket = open_bucket(f"{config.backup}/{scratch.name}" if in_bucket else scratch / "backup")
    bucket.sizes()  # for its errors
    try:
        yield small.model_copy(update={"data_dir": small.run_dir, "backup": bucket.url})
    finally:
        for key in bucket.sizes() if in_bucket else ():
            bucket.delete(key)


def _chosen(names: Sequence[str]) -> list[Fault]:
    known = [fault.name for fault in FAULTS]
    for name in names:
        if name not in known:
            raise UserError(f"--fault {name}: there is no such fault. {nearest_hint(name, known)}")
    return [fault for fault in FAULTS if fault.name in (names or known)]


def _write_data(config: RunConfig, folder: Path) -> None:
    """Writes a few rows of each of the run's sources, with a small vocabulary and context."""
    try:
        sources = list(run_shards(config).sources.items())
        splits = {name: source.train for name, source in sources if len(source.train)}
        rows = {n: s.rows(range(min(_ROWS, len(s)))).input_ids.tolist() for n, s in list(splits.items())[:_SOURCES]}
    except UserError:
        say("The run's shards cannot be read yet, so the drill trains on made-up tokens.")
        draw = random.Random(0)
        rows = {"made-up": [[int(draw.paretovariate(0.5)) for _ in range(_CONTEXT)] for _ in range(_ROWS)]}
    documents = {name: [_document(row, number) for number, row in enumerate(each)] for name, each in rows.items()}
    write_shards(folder / "shards", documents, vocabulary=_VOCABULARY, context=_CONTEXT)


def _document(row: list[int], number: int) -> list[int]:
    """Of unequal lengths, so that the ranks hold unequal numbers of tokens."""
    tokens = row[: _CONTEXT - 2 - number % 16]
    return [1, *(_SPECIAL + token % (_VOCABULARY - _SPECIAL) for token in tokens), 2]


def _shrunken(config: RunConfig, run_dir: Path, data_dir: Path, on_cpus: bool, changes: Mapping[str, Any]) -> RunConfig:
    """The run with its own recipe, precision and launcher, and a tiny model."""
    shape = Shape.of(model_config(config.model, config.tokenizer.vocab_size, config.pack.context))
    continued = config.model.init_from is not None
    optimizer = choose_recipe(config.train, config.train.steps, shape, continued=continued).optimizer
    most = min(2, config.train.workers.max or 2) if not on_cpus else 2
    kept = config.train.model_dump(
        mode="json",
        include={"schedule", "betas", "eps", "weight_decay", "clip", "z_loss", "precision", "zero_stage", "launcher"},
    )
    train = kept | {
        "steps": STEPS,
        "global_batch": BATCH,
        "micro_batch": 2,
        "optimizer": optimizer,
        "lr": 1e-3,
        "warmup_steps": 6,
        "workers": most,
        "device": "cpu" if on_cpus else config.train.device,
        "compile": False,
        "spikes": {"patience": 3, "low_steps": 0, "ramp_steps": 0, "lr_factor": 0.9},
        "recovery": {"stall_seconds": 60, "node_seconds": 5, "grow_seconds": 0.1, "slow_seconds": 600},
        "webhook_env": "",
    }
    model = {"hidden_size": 64, "layers": 1, "heads": 2, "kv_heads": 1, "tie_embeddings": shape.tied}
    checkpoint = {"every_steps": EVERY, "patience_seconds": config.checkpoint.patience_seconds}
    values = {"run_dir": run_dir, "data_dir": data_dir, "seed": config.seed, "ray": config.ray.model_dump()}
    sections = {"model": model, "train": train | dict(changes), "checkpoint": checkpoint, "wandb": {"mode": "disabled"}}
    return validated(RunConfig, values | sections)


def _show(verdicts: dict[Fault, Verdict], left_out: list[Fault], theirs: bool) -> None:
    header = ["fault", "seconds to recover", "steps replayed", "difference from the unbroken run", "result"]
    rows = [
        [
            fault.label,
            v.recovery_s and round(v.recovery_s, 1),
            v.replayed,
            v.difference,
            f"FAILED: {v.problem}" if v.problem else "ok",
        ]
        for fault, v in verdicts.items()
    ]
    say()
    table(header, rows)
    if left_out:
        why = "on your cluster, where the drill touches only its own workers" if theirs else "without Ray"
        say(f"Not caused {why}: {', '.join(fault.label for fault in left_out)}.")
    if any(fault.name == "freeze" for fault in verdicts):
        say(f"Here a frozen rank is noticed after {_FROZEN_S:g} s; in your run, after train.recovery.stall_seconds.")
    if not theirs:
        say("The workers ran on CPUs. They shared one import of torch, which a new machine takes longer to make.")
