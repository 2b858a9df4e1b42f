"""Training while the backup's bucket is slow or down.

`mallam train` trains a small Mistral on one CPU worker, with a save every 20 steps: with no backup; against moto behind
a proxy that passes a tenth of the bytes that the saves make; and with that proxy dropping all connections for a minute.
Speed is the mean time from step to step in that minute, saves included. The next 15 s are shown apart: the backup then
catches up at full speed, and moto and the proxy work on training's cores. Memory is the peak of the command's own
process, which uploads. Disk is the peak of the run folder, with a hard-linked file counted once.
"""

import contextlib
import os
import random
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from mallam import runlog
from mallam.backup.store import read_snapshot
from mallam.buckets import open_bucket
from mallam.pretrain.launch.fork_server import shared_fork_server
from mallam.retry import wait_until
from mallam.shards import write_shards

from .harness import MALLAM, Bench, Figure

VOCABULARY, CONTEXT, EVERY = 4096, 128, 20
_KEYS = {"AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "bench", "AWS_DEFAULT_REGION": "us-east-1"}


class _Link(socketserver.ThreadingTCPServer):
    """A TCP proxy whose connections share one upload rate, and which can be down."""

    daemon_threads = True

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port, self.bytes_per_s, self.down, self._turn = port, None, False, threading.Lock()

    def finish_request(self, client, _) -> None:
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(target=self._copy, args=(server, client, False), daemon=True).start()
            self._copy(client, server, True)

    def _copy(self, source: socket.socket, target: socket.socket, throttled: bool) -> None:
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.down:
                if throttled and (rate := self.bytes_per_s):
                    with self._turn:
                        time.sleep(len(data) / rate)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _bucket() -> Iterator[_Link]:
    import boto3

    code = "from moto.server import ThreadedMotoServer as S; s = S('127.0.0.1', 0, verbose=False); s.start()\n"
    code += "print(s.get_host_and_port()[1], flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as moto, _Link(int(moto.stdout.readline())) as link:
        threading.Thread(target=link.serve_forever, daemon=True).start()
        os.environ.update(_KEYS, S3_ENDPOINT_URL=f"http://127.0.0.1:{link.server_address[1]}", NO_PROXY="127.0.0.1")
        boto3.client("s3", endpoint_url=os.environ["S3_ENDPOINT_URL"]).create_bucket(Bucket="bench")
        try:
            yield link
        finally:
            link.shutdown()
            moto.kill()


@dataclass(frozen=True)
class _Run:
    step_s: float
    later_step_s: float
    memory: int
    disk: int
    checkpoint_bytes: int


def _disk(folder: Path) -> int:
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = Path(parent, name).stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _step_s(folder: Path, start: float, stop: float) -> float:
    times = [row["time"] for row in runlog.read_metrics(folder) if start <= row["time"] <= stop]
    return (stop - start) if len(times) < 2 else (times[-1] - times[0]) / (len(times) - 1)


def _train(bench: Bench, name: str, link: _Link, bytes_per_s: float | None = None, down: bool = False) -> _Run:
    folder, seconds = bench.scratch / name, 10 if bench.quick else 75
    backup = f"s3://bench/{name}" if bytes_per_s or down else None
    train = {"steps": 10**6, "global_batch": 4, "micro_batch": 4, "workers": 1, "launcher": "local", "device": "cpu"}
    values = {
        "run_dir": str(folder),
        "data_dir": str(bench.scratch),
        "backup": backup,
        "model": {"hidden_size": 64, "layers": 1} if bench.quick else {"hidden_size": 256, "layers": 2},
        "train": train | {"optimizer": "adamw", "weight_decay": 0.1, "heldout_every": 0, "spikes": {"enabled": False}},
        "checkpoint": {"every_steps": EVERY},
        "wandb": {"mode": "disabled"},
    }
    (file := bench.scratch / f"{name}.yaml").write_text(yaml.safe_dump(values))
    with subprocess.Popen([*map(str, MALLAM), "train", "-c", str(file)], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len(runlog.read_metrics(folder)) >= 5 or process.poll() is not None, 600)
            link.bytes_per_s, began, memory, disk = bytes_per_s, time.time(), 0, 0
            while (elapsed := time.time() - began) < seconds:
                link.down = down and elapsed < 0.8 * seconds
                memory, disk = max(memory, psutil.Process(process.pid).memory_info().rss), max(disk, _disk(folder))
                time.sleep(0.25)
            link.bytes_per_s, link.down = None, False
            (runlog.folder(folder) / "stop").touch()
            process.wait(300)
        finally:
            process.kill()
    last = [event for event in runlog.read_events(folder) if event["event"] == "save"][-1]
    if process.returncode or (backup and read_snapshot(open_bucket(backup)).step != last["step"]):
        raise RuntimeError(f"The run '{name}' failed, or its last save is not in the backup.")
    steps = _step_s(folder, began, began + 0.8 * seconds), _step_s(folder, began + 0.8 * seconds, began + seconds)
    return _Run(*steps, memory, disk, last["bytes"])


def run(bench: Bench) -> list[Figure]:
    draw = random.Random(0)
    documents = [[1, *draw.choices(range(4, VOCABULARY), k=CONTEXT - 2), 2] for _ in range(2000)]
    write_shards(bench.scratch / "shards", {"made-up": documents}, vocabulary=VOCABULARY, context=CONTEXT)
    os.environ["OMP_NUM_THREADS"] = "1"  # so that a core is left for the bucket, which is elsewhere in real use
    with shared_fork_server(), _bucket() as link:
        alone = _train(bench, "alone", link)
        rate = alone.checkpoint_bytes / (EVERY * alone.step_s) / 10
        runs = {
            f"throttled to {rate / 1e6:.2g} MB/s": _train(bench, "throttled", link, bytes_per_s=rate),
            "down for a minute": _train(bench, "down", link, down=True),
        }
    figures = []
    for name, each in runs.items():
        times = f"{each.step_s * 1e3:.0f} ms against {alone.step_s * 1e3:.0f}"
        memory = f"{each.memory / 1e6:.0f} MB against {alone.memory / 1e6:.0f}"
        extra = (each.disk - alone.disk) / alone.checkpoint_bytes
        figures += [
            Figure(f"Time of a step, {name}", each.step_s / alone.step_s, "x", at_most=1.05, note=times),
            Figure(f"More memory, {name}", (each.memory - alone.memory) / 1e6, "MB", note=memory),
            Figure(
                f"More disk, {name}",
                extra,
                "checkpoints",
                at_most=1.1,
                note=f"of {alone.checkpoint_bytes / 1e6:.0f} MB",
            ),
        ]
    catching_up = runs["down for a minute"].later_step_s / alone.step_s
    return [*figures, Figure("Time of a step, as it catches up", catching_up, "x")]
