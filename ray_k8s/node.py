"""Checks a pod's node, and starts Ray in the pod."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from mallam.console import human_bytes, say
from mallam.cuda import probe_cuda
from mallam.errors import RunError, UserError
from mallam.ray_runtime import KEEPALIVE, QUIET, RECONNECT_VARIABLE, SELF_CHECK_VARIABLE, quiet_home
from mallam.retry import wait_until

# Long enough for the head's node to be made and to pull the image.
_WAIT_FOR_HEAD_S = 1800
# A head that only restarts is back by then.
_LONG_WAIT_S = 120
_WAIT_FOR_RAYLET_S = 300
# A raylet waits for each port that an agent chooses, and dies after 15 s, so they are given beforehand.
_PORTS = ("node-manager", "dashboard-agent-grpc", "dashboard-agent-listen", "metrics-export", "runtime-env-agent")
_QUERY = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader"]
_LEAST_LOCKED_BYTES = 4 * 2**30
# Naming the TPU count keeps Ray from asking a metadata server for it.
_FIXED_OPTIONS = (
    "--block",
    "--disable-usage-stats",
    "--min-worker-port=0",
    "--max-worker-port=0",
    '--resources={"TPU": 0}',
)


def become_head(head_port: int, port: int) -> NoReturn:
    options = ["--head", f"--port={head_port}", "--include-dashboard=false", "--no-monitor"]
    _become(_ray_start(port, 0, 0, *options), quiet_home(Path.home()))


def become_worker(address: str, port: int, cpus: int, gpus: int) -> NoReturn:
    _wait_for_head(address)
    _become(_ray_start(port, cpus, gpus, f"--address={address}"), {})


@dataclass(frozen=True)
class RayNode:
    """The driver's own Ray node. Ray ends it when the head is lost or replaced, and so it tells of that."""

    process: subprocess.Popen[bytes]
    port: int

    def is_lost(self) -> bool:
        return self.process.poll() is not None or not answers(_pod_ip(), self.port)

    def turns_out_lost(self) -> bool:
        """A stage can fail for want of the head before Ray gives the head up, or sees that it is another one."""
        giving_up_s = float(os.environ.get(RECONNECT_VARIABLE, 60))
        seeing_s = float(os.environ.get(SELF_CHECK_VARIABLE, 60_000)) / 1000
        deadline = time.monotonic() + giving_up_s + seeing_s + 15
        while not (lost := self.is_lost()) and time.monotonic() < deadline:
            time.sleep(0.5)
        return lost


@contextlib.contextmanager
def joined(address: str, port: int, cpus: int, on_long_wait: Callable[[], None] | None = None) -> Iterator[RayNode]:
    """A Ray program needs a node in its own pod. `on_long_wait` is called once if the head stays away."""
    _wait_for_head(address, on_long_wait)
    command = _ray_start(port, cpus, 0, f"--address={address}")
    env = os.environ | QUIET | KEEPALIVE | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        _wait_for_raylet(process, address, port)
        yield RayNode(process, port)
    finally:
        end_process(process, patience_s=15)


def end_process(process: subprocess.Popen[bytes], patience_s: float) -> None:
    """SIGTERM for a group's leader, and then SIGKILL for whatever is left of the group."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience_s)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def _ray_start(port: int, cpus: int, gpus: int, *options: str) -> list[str]:
    node = [f"--node-ip-address={_pod_ip()}", *(f"--{name}-port={port + n}" for n, name in enumerate(_PORTS))]
    offer = [f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
    return [sys.executable, "-m", "ray.scripts.scripts", "start", *options, *node, *offer, *_FIXED_OPTIONS]


def _become(command: list[str], variables: dict[str, str]) -> NoReturn:
    """Ray takes this process's place, so that the kubelet's SIGTERM reaches it and drains the node."""
    os.execve(command[0], command, os.environ | QUIET | KEEPALIVE | variables)


def _wait_for_head(address: str, on_long_wait: Callable[[], None] | None = None) -> None:
    host, _, port = address.rpartition(":")
    began = time.monotonic()
    if not answers(host, int(port)):
        say(f"Waiting for Ray's head at {address}.")
    while not answers(host, int(port)):
        waited = time.monotonic() - began
        if on_long_wait and waited > _LONG_WAIT_S:
            on_long_wait()
            on_long_wait = None
        if waited > _WAIT_FOR_HEAD_S:
            raise RunError(f"Ray's head at {address} does not answer. Look at its pod with kubectl describe.")
        time.sleep(0.5)


def _wait_for_raylet(process: subprocess.Popen[bytes], address: str, port: int) -> None:
    wait_until(lambda: process.poll() is not None or answers(_pod_ip(), port), _WAIT_FOR_RAYLET_S, every_s=0.2)
    if not answers(_pod_ip(), port):
        raise RunError(f"This pod could not join Ray at {address}. Ray's own message is above.")


def _pod_ip() -> str:
    return os.environ.get("POD_IP") or socket.gethostbyname(socket.gethostname())


def check_node(gpus: int, rdma: bool) -> None:
    """Refuses a node on which a worker would train slowly or not at all. It runs before the worker joins Ray."""
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if rdma and locked != resource.RLIM_INFINITY and locked < _LEAST_LOCKED_BYTES:
        raise UserError(
            f"RDMA needs locked memory, and this node allows a container only {human_bytes(locked)}. Set "
            "LimitMEMLOCK=infinity on the node's containerd service, or remove k8s.workers.rdma and efa."
        )
    if gpus and (found := len(probe_cuda())) < gpus:
        raise UserError(f"CUDA sees only {found} of this pod's {gpus} GPUs.")


def check_volume(*folders: Path) -> None:
    """Some storage drivers ignore `fsGroup`, and leave the volume to root."""
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except PermissionError:
            raise UserError(
                f"User {os.getuid()} may not write to {folder}. Give that user the volume, as step 1 of "
                "docs/kubernetes.md shows, and apply again."
            ) from None


def gpu_problem(expected: int, timeout_s: float) -> str | None:
    """What is wrong with this container's GPUs, or None. Unlike CUDA, nvidia-smi takes no memory from training."""
    try:
        status, output = _ask_driver(timeout_s)
    except subprocess.TimeoutExpired:
        return f"nvidia-smi gave no answer in {timeout_s:g} s."
    except OSError as error:
        return f"nvidia-smi cannot be run: {error}."
    if status != 0:
        return f"nvidia-smi exited with {status}: {output.strip()[:300]}"
    sound = [line for line in output.splitlines() if line.startswith("GPU-") and not _is_error(line)]
    return None if len(sound) >= expected else f"Only {len(sound)} of {expected} GPUs answer."


def _is_error(line: str) -> bool:
    return any(word in line.lower() for word in ("error", "err!", "lost", "reset"))


def _ask_driver(timeout_s: float) -> tuple[int, str]:
    # A process stuck in the GPU's driver outlives SIGKILL, so neither it nor a pipe of its is waited for.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(_QUERY, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            process.kill()
            raise
        output.seek(0)
        return status, output.read()
