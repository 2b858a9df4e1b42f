"""Forms the process group, and lets its ranks agree on small values."""

import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from mallam.cuda import count_gpus, require_cuda
from mallam.errors import RunError, UserError

T = TypeVar("T")
_TIMEOUT = timedelta(days=1)  # the deadlines that count are those of `train.recovery`


def join_process_group(device: str = "auto", timeout: timedelta = _TIMEOUT) -> None:
    """Joins the group that the environment describes, or forms a group of one. An existing group is kept.

    `device` is `train.device`. GPUs that were asked for, found or assigned must work: there is no fall-back to CPUs.
    """
    if dist.is_initialized():
        return
    on_gpu = device == "gpu" or (device == "auto" and (torch.cuda.is_available() or count_gpus() > 0))
    if on_gpu:
        try:
            require_cuda(int(os.environ.get("LOCAL_RANK", 0)))
        except UserError as error:  # a restart may cure it: the GPU may be busy, or its node be replaced
            raise RunError(str(error)) from error
    if "RANK" in os.environ:
        shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = fresh_store(shared, rank, size, timeout)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", next(n for n in psutil.net_if_addrs() if n.startswith("lo")))
        store, rank, size = dist.HashStore(), 0, 1
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size, timeout=timeout)


def fresh_store(shared: dist.Store, rank: int, size: int, timeout: timedelta = _TIMEOUT) -> dist.Store:
    """Agrees on a part of the store that no earlier group has used.

    torchrun keeps its store across restarts, with the dead ranks' addresses in it, and each of its agents counts
    restarts differently. So rank 0 opens a new round, and each other rank claims its place in the newest one.
    """
    store = dist.PrefixStore(f"mallam/{size}", shared)
    if rank == 0:
        number = store.add("rounds", 1)
        store.wait([f"{number}/rank-{other}" for other in range(1, size)])
        store.set(f"{number}/complete", "yes")
    else:
        number, deadline = 0, time.monotonic() + timeout.total_seconds()
        while not store.check([f"{number}/complete"]):
            if time.monotonic() > deadline:
                raise RunError(f"The group of {size} ranks did not form. Check that every rank was started.")
            newest = store.add("rounds", 0)
            if newest != number and store.add(f"{newest}/rank-{rank}", 1) == 1:
                number = newest
            time.sleep(0.01)
    return dist.PrefixStore(f"{number}/group", store)


class HostGroup:
    """All ranks in a gloo group of their own, which never waits for a GPU. Each is for one thread."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.leads = self.rank == 0
        self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part of the items. The parts differ by at most one, and may be empty."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def join(self, share: list[T]) -> list[T]:
        """All ranks' parts, in order."""
        return [item for part in self.gather(share) for item in part]

    def from_leader(self, decide: Callable[[], T]) -> T:
        """Calls `decide` on rank 0, and returns its result on every rank."""
        box: list[Any] = [decide() if self.leads else None]
        dist.broadcast_object_list(box, 0, group=self._group)
        return box[0]  # type: ignore[no-any-return]

    def columns(self, row: Sequence[float]) -> list[list[float]]:
        """Gathers each of the numbers from every rank, in one collective that is cheap enough for every step."""
        table = torch.zeros(len(row), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(row, dtype=torch.float64)
        dist.all_reduce(table, group=self._group)
        return table.tolist()

    def all_arrive(self, seconds: float) -> bool:
        """A barrier that returns False if some rank does not come in time."""
        try:
            dist.monitored_barrier(self._group, timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    def close(self) -> None:
        dist.barrier(self._group)
        dist.destroy_process_group(self._group)
        # This joins the group's threads. One that frees a tensor while Python exits aborts the process.
        del self._group
