"""Copies the logs to wandb from a separate process, so no outage or crash there reaches training."""

import contextlib
import itertools
import json
import os
import secrets
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mallam import runlog
from mallam.console import warn
from mallam.files import read_json, write_json

if TYPE_CHECKING:
    from mallam.config import RunConfig

_FINISH_S = 20.0
_RETRY_S = 60.0
_LOOK_S = 2.0
_OF_A_TASK = ("accuracy", "answer_bits_per_byte")
_MIRRORED = (
    "attempt",
    "loss",
    "lr",
    "weight_decay",
    "grad_norm",
    "total_tokens",
    "tokens_per_s",
    "mfu",
    "workers",
    "peak_memory_bytes",
)


@contextlib.contextmanager
def tracking(config: "RunConfig") -> Iterator[None]:
    if config.wandb.mode == "disabled":
        yield
        return
    folder = runlog.folder(config.run_dir)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    options = config.wandb.model_dump() | {"name": config.wandb.name or config.run_dir.name}
    options["config"] = config.model_dump(mode="json", include={"seed", "model", "train", "checkpoint"})
    command = [sys.executable, "-P", "-m", __name__, str(folder), json.dumps(options)]
    with (folder / "logs" / "wandb.log").open("ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_FINISH_S)  # the end of its input tells it to finish
        if process.returncode != 0:
            process.kill()
            process.wait()
            warn(f"wandb lacks some metrics; the next start sends them. See {folder / 'logs' / 'wandb.log'}.")


def _ended(wait_s: float) -> bool:
    return bool(select.select([sys.stdin], [], [], wait_s)[0])


def _mirror(folder: Path, options: dict[str, Any]) -> None:
    """One wandb run across restarts. wandb's own step cannot go back, so it counts rows, and plots use `step`."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    record = folder / "wandb.json"
    if not record.exists():
        write_json(record, {"id": secrets.token_hex(6)})
    run_id = read_json(record)["id"]
    earlier = list(folder.glob(f"wandb/offline-run-*-{run_id}"))
    settings = wandb.Settings(
        console="off",
        silent=True,
        disable_git=True,
        x_disable_stats=True,
        x_disable_meta=True,
        x_save_requirements=False,
    )
    run = wandb.init(id=run_id, resume="allow", dir=folder, settings=settings, **options)
    run.define_metric("*", step_metric="step")
    # Online, the server says how many rows it has. Offline that is none, so each start writes the whole history.
    held, numbers = run.step, itertools.count()
    followers = [runlog.Follower(folder / name) for name in (runlog.EVENTS, runlog.METRICS)]
    ended = False
    while not ended:
        ended = _ended(_LOOK_S)
        rows = sorted((row for follower in followers for row in follower.news()), key=lambda row: row["time"])
        for values in filter(None, map(mirrored, rows)):
            if (number := next(numbers)) >= held:
                run.log(values, step=number, commit=True)
    current = Path(run.dir).parent.name
    run.finish()
    for superseded in earlier:
        if superseded.name != current:
            shutil.rmtree(superseded, ignore_errors=True)


def mirrored(row: runlog.Row) -> dict[str, Any] | None:
    if "event" not in row:
        return {key: row[key] for key in ("step", *_MIRRORED) if row.get(key) is not None}
    if row["event"] == "tasks":
        scores = {f"{key}/{name}": score[key] for name, score in row["scores"].items() for key in _OF_A_TASK}
        return {"step": row["step"]} | {key: value for key, value in scores.items() if value is not None}
    if row["event"] != "heldout":
        return None
    sources = {f"heldout/{name}": loss for name, loss in row["sources"].items()}
    return {"step": row["step"], "heldout_loss": row["loss"], **sources}


def _mirror_until_ended(folder: Path, options: dict[str, Any]) -> int:
    metrics = folder / runlog.METRICS
    while not (metrics.exists() and metrics.stat().st_size):  # a run that cannot start is no run
        if _ended(0.2) and not (metrics.exists() and metrics.stat().st_size):
            return 0
    while True:
        try:
            _mirror(folder, options)
        except Exception as error:
            print(repr(error), flush=True)
            if _ended(_RETRY_S):
                return 1
        else:
            return 0


if __name__ == "__main__":
    sys.exit(_mirror_until_ended(Path(sys.argv[1]), json.loads(sys.argv[2])))
