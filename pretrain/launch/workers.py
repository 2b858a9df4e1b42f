"""The ranks of one machine, and the interface through which the launcher gets its workers."""

import os
import socket
from collections.abc import Mapping
from typing import Protocol

from mallam.config.train import TrainConfig, Workers
from mallam.cuda import count_gpus
from mallam.errors import UserError
from mallam.executor import usable_cores
from mallam.ray_runtime import ONE_MACHINE

from .fork_server import ForkServer
from .rank import Job, RankProcess, RankStatus

CPU_WORKERS = 2


class WorkerGroup(Protocol):
    """`LocalWorkers` or `RayWorkers`. A worker is a GPU, or a share of the CPUs; it runs one rank in each attempt."""

    gpus: bool

    def capacity(self) -> int:
        """How many workers could train now, those that already do included."""

    def draining(self) -> bool:
        """Whether a node of the present group is about to go."""

    def start(self, job: Job, size: int) -> None: ...

    def poll(self, request_stop: bool) -> dict[int, RankStatus]:
        """The status of each rank that has been started. `request_stop` asks them to save and end."""

    def stop(self) -> None:
        """Kills the ranks."""

    def release(self) -> None:
        """Gives the workers back."""


class Node:
    """Starts, polls and kills the ranks of one machine. Its fork server stays warm from one attempt to the next."""

    def __init__(self, gpus: bool, cpus: int, shared_server: str | None = None) -> None:
        self._gpus, self._cpus = gpus, min(cpus, usable_cores())
        self._server = ForkServer(gpus, shared_server)
        self._ranks: list[RankProcess] = []

    def start(self, job: Job, ranks: range, environment: Mapping[str, str]) -> None:
        self.stop()
        if not self._server.alive:
            self._server.close()
            self._server = ForkServer(self._gpus)
        variables = {"LOCAL_WORLD_SIZE": str(len(ranks)), "OMP_NUM_THREADS": str(max(1, self._cpus // len(ranks)))}
        variables |= {**environment, **({} if self._gpus else {"CUDA_VISIBLE_DEVICES": ""})}
        for local, rank in enumerate(ranks):
            self._ranks.append(RankProcess(self._server.address, job, rank, variables | {"LOCAL_RANK": str(local)}))

    def poll(self, request_stop: bool) -> dict[int, RankStatus]:
        for process in self._ranks if request_stop else ():
            process.request_stop()
        return {process.rank: process.status() for process in self._ranks}

    def stop(self) -> None:
        while self._ranks:
            self._ranks.pop().kill()

    def close(self) -> None:
        self.stop()
        self._server.close()


class LocalWorkers:
    """This machine's GPUs or CPUs, with no Ray."""

    def __init__(self, train: TrainConfig) -> None:
        count = local_gpus(train)
        self.gpus = count > 0
        self._capacity = count or most_workers(train.workers, gpus=False) or 0
        self._node = Node(self.gpus, usable_cores())

    def capacity(self) -> int:
        return self._capacity

    def draining(self) -> bool:
        return False

    def start(self, job: Job, size: int) -> None:
        self._node.start(job, range(size), ONE_MACHINE | group_environment(size, "127.0.0.1", free_port()))

    def poll(self, request_stop: bool) -> dict[int, RankStatus]:
        return self._node.poll(request_stop)

    def stop(self) -> None:
        self._node.stop()

    def release(self) -> None:
        self._node.close()


def group_environment(size: int, address: str, port: int) -> dict[str, str]:
    """The variables that all ranks share. The launcher's own OMP_NUM_THREADS, if set, holds for each."""
    threads = {name: value for name, value in os.environ.items() if name == "OMP_NUM_THREADS"}
    return {"WORLD_SIZE": str(size), "MASTER_ADDR": address, "MASTER_PORT": str(port), **threads}


def most_workers(workers: Workers, gpus: bool) -> int | None:
    return workers.max or (None if gpus else max(workers.min, CPU_WORKERS))


def local_gpus(train: TrainConfig) -> int:
    """This machine's GPUs, or 0 to train on its CPUs. No more will come, so too few is an error."""
    count = 0 if train.device == "cpu" else count_gpus()
    if (count or train.device == "gpu") and count < train.workers.min:
        raise UserError(
            f"train.workers needs {train.workers.min} GPUs and this machine has {count}. Lower it, "
            "set ray.address to a cluster, or set train.device to cpu."
        )
    return count


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
