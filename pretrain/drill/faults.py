"""Trains a run through a plan of faults. The train loop knows nothing of them.

A run's `faults.json` lists [name, step] pairs. Each strikes once, and leaves its time in a marker file. The last rank
causes it, or waits while `FaultyRun` sees the marker and acts on the launcher or the cluster.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mallam import backup
from mallam.backup.store import read_snapshot
from mallam.buckets import Bucket, open_bucket
from mallam.config import RunConfig, load_config
from mallam.config.load import SAVED_CONFIG, save_config
from mallam.errors import RunError, UserError
from mallam.files import read_json, write_json, write_text
from mallam.retry import wait_until

from ..checkpoints import find_checkpoint, rank_file
from ..launch.launcher import supervise
from ..launch.rank import NODE_PID, Job, RankState, Task
from ..outcomes import Outcome
from .cluster import LoopbackCluster

if TYPE_CHECKING:
    from ..loop import Trainer

PLAN, OUTPUT = "faults.json", "output.log"
_ENTRY = "mallam.pretrain.drill.faults:run_rank"
_DEADLINE_S = 3600.0  # workers may have to come up first; a run that is stuck ends itself sooner
_LEAVING_S = 120.0
_IN_UPLOAD, _CUT = "machine-in-upload", "cut-upload"
_POISONED_RATE = 1.0
_SIGNALS = {"kill": signal.SIGKILL, "corrupt": signal.SIGKILL, "freeze": signal.SIGSTOP, "notice": signal.SIGTERM}
_NODE_FAULTS = {
    "drain": (LoopbackCluster.drain_node, LoopbackCluster.add_node),
    "replace": (LoopbackCluster.kill_node, LoopbackCluster.add_node),
    "shrink": (LoopbackCluster.kill_node,),
    "grow": (LoopbackCluster.add_node,),
}


def marker(run_dir: Path, name: str) -> Path:
    return run_dir / "struck" / name


def train_here(config: RunConfig, plan: Sequence[tuple[str, int]]) -> None:
    write_json(config.run_dir / PLAN, plan)
    supervise(Task(config, entry=_ENTRY), prepare=lambda lease: None)


class FaultyRun:
    """A real launcher in a process of its own, and the faults that come from outside its ranks."""

    def __init__(self, config: RunConfig, plan: Sequence[tuple[str, int]], cluster: LoopbackCluster | None) -> None:
        self._config, self._plan, self._cluster = config, plan, cluster

    def run(self) -> int:
        """Trains to the end through the faults, and returns the exit status."""
        write_json(self._config.run_dir / PLAN, self._plan)
        self._start()
        pending, deadline = [name for name, _ in self._plan], time.monotonic() + _DEADLINE_S
        try:
            while self._launcher.poll() is None and time.monotonic() < deadline:
                if pending and marker(self._config.run_dir, pending[0]).exists():
                    self._strike(pending.pop(0))
                time.sleep(0.02)
        finally:
            self._launcher.kill()
        return self._launcher.wait()

    def _start(self) -> None:
        config = self._config
        if self._cluster:
            config = config.model_copy(update={"ray": config.ray.model_copy(update={"address": self._cluster.address})})
        save_config(config)
        with (config.run_dir / OUTPUT).open("ab") as output:
            command = [sys.executable, "-P", "-m", __name__, str(config.run_dir / SAVED_CONFIG)]
            self._launcher = subprocess.Popen(command, stdout=output, stderr=output)

    def _strike(self, name: str) -> None:
        if name == "driver":
            self._launcher.kill()
            self._launcher.wait()
            self._start()
        elif name.startswith("machine"):
            self._lose_machine(name)
        elif self._cluster and name == "head":
            self._cluster.kill_head()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._launcher.wait(_LEAVING_S)
            if self._launcher.poll():  # it must fail visibly, not hang
                self._cluster.restart()
                self._start()
        elif self._cluster and name in _NODE_FAULTS:
            for act in _NODE_FAULTS[name]:
                act(self._cluster)

    def _lose_machine(self, name: str) -> None:
        """Kills everything and deletes the run folder: once the last save is backed up, or while it is uploaded."""
        run_dir, bucket = self._config.run_dir, open_bucket(str(self._config.backup))
        if name == _IN_UPLOAD:
            wait_until(marker(run_dir, _CUT).exists, _LEAVING_S)
        else:
            wait_until(lambda: read_snapshot(bucket).step == find_checkpoint(run_dir).step, _LEAVING_S, every_s=0.5)
        self._launcher.kill()  # its ranks end with it
        self._launcher.wait()
        for path in run_dir.iterdir():
            if path.name not in (PLAN, OUTPUT, marker(run_dir, name).parent.name):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._start()


def _hang_in_upload(config: RunConfig) -> None:
    """Makes the upload of the last checkpoint before `_IN_UPLOAD` stop after half of a file."""
    step = dict(read_json(config.run_dir / PLAN)).get(_IN_UPLOAD)
    if step is None or marker(config.run_dir, _CUT).exists():
        return
    upload, checkpoint = Bucket.upload, f"/step-{step - step % config.checkpoint.every_steps}-"

    def upload_half(bucket: Bucket, key: str, source: Path | bytes) -> None:
        if checkpoint in key and isinstance(source, Path):
            upload(bucket, key, source.read_bytes()[: source.stat().st_size // 2])
            write_text(marker(config.run_dir, _CUT), str(time.time()))
            threading.Event().wait()
        upload(bucket, key, source)

    Bucket.upload = upload_half  # type: ignore[assignment]


def run_rank(job: Job, rank: RankState) -> Outcome:
    """`loop.run_rank`, with the faults of the run's plan."""
    from ..loop import Trainer, train

    trainer, run_dir = Trainer(job, rank), job.task.config.run_dir
    due = [(name, step) for name, step in read_json(run_dir / PLAN) if not marker(run_dir, name).exists()]
    plan, next_batch = trainer.group.from_leader(lambda: due), trainer.next_batch

    def after_faults(step: int) -> Any:
        for name in (name for name, at in plan if at == step):
            trainer.saver.wait()  # so that the steps replayed do not depend on the disk's speed
            if name == "poison":
                _poison(trainer)
            if trainer.group.rank == trainer.group.size - 1:
                _strike(name, run_dir, rank)
        return next_batch(step)

    trainer.next_batch = after_faults  # type: ignore[method-assign]
    outcome = train(trainer)
    trainer.close()
    return outcome


def _strike(name: str, run_dir: Path, rank: RankState) -> None:
    if name == "torn-save":
        _die_in_next_save(run_dir)
        return
    if name == "corrupt":
        flip_a_bit(max(find_checkpoint(run_dir).path.glob("*.safetensors")))
    write_text(marker(run_dir, name), str(time.time()))
    if name == "worker":
        os.kill(int(os.environ[NODE_PID]), signal.SIGKILL)
    if name in _SIGNALS:
        os.kill(os.getpid(), _SIGNALS[name])
    with rank.during("waiting for the drill"):
        while name not in (*_SIGNALS, "poison") and not rank.stop_requested:
            time.sleep(0.02)


def _die_in_next_save(run_dir: Path) -> None:
    write = rank_file.write

    def write_half(path: Path, *arguments: Any) -> None:
        os.truncate(path, write(path, *arguments)["size"] // 2)
        write_text(marker(run_dir, "torn-save"), str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)

    rank_file.write = write_half  # type: ignore[assignment]


def _poison(trainer: "Trainer") -> None:
    """Makes the next update wreck the weights, as the batch at the root of a real spike does."""
    engine, apply = trainer.engine, trainer.engine.apply

    def apply_once(*_: float) -> None:
        del engine.apply
        apply(_POISONED_RATE)

    engine.apply = apply_once  # type: ignore[assignment]


def flip_a_bit(path: Path) -> None:
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))


def _main(config: RunConfig) -> None:
    _hang_in_upload(config)
    with backup.session(config):
        backup.data_is_ready(config)
        supervise(Task(config, entry=_ENTRY), prepare=lambda lease: None)


if __name__ == "__main__":
    try:
        _main(load_config(sys.argv[1]))
    except (RunError, UserError) as error:
        print(error, file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 2))
