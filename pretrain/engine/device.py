"""Binds this worker to its device in the process group, and measures that device."""

import contextlib
import functools
import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from mallam.sizing import cpu_has_bf16

from ..group import join_process_group
from .estimates import Device, peak_flops
from .zero import start_deepspeed

T = TypeVar("T")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def start_process_group(timeout_s: float = 1800, *, wanted: str = "auto") -> torch.device:
    """Joins the launcher's group, adopts one that exists, or forms a group of one. Returns the device.

    `wanted` is `train.device`. Call it before anything imports DeepSpeed, which picks its accelerator on import.
    """
    join_process_group(wanted, timedelta(seconds=timeout_s))
    device = _bind_device()
    start_deepspeed(device)
    return device


def _bind_device() -> torch.device:
    if "nccl" not in dist.get_backend():
        os.environ.setdefault("LOCAL_RANK", "0")
        return torch.device("cpu")
    # Slurm may show each task only its own GPU, and DeepSpeed takes LOCAL_RANK for the device's number.
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(index)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def host_group() -> dist.ProcessGroup | None:
    """Returns a group for values that live on the host, so that agreeing on them never waits for a GPU."""
    return _gloo_beside(dist.group.WORLD) if "nccl" in dist.get_backend() else None


@functools.cache
def _gloo_beside(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo")


def from_all_ranks(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=host_group())
    return values


def smallest_device(device: torch.device) -> Device:
    """Describes the device that all ranks plan for."""
    hosts = from_all_ranks(socket.gethostname())
    ours = _gpu(device) if device.type == "cuda" else _cpu(workers=hosts.count(socket.gethostname()))
    return min(from_all_ranks(ours), key=lambda found: (found.has_bf16, found.memory))


def peak_memory(device: torch.device) -> int:
    """Returns the bytes at the fullest moment: of a GPU's tensors since the last call, or of the process ever."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    with contextlib.suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return int(psutil.Process().memory_info().rss)


def _gpu(device: torch.device) -> Device:
    found = torch.cuda.get_device_properties(device)
    return Device(found.name, found.total_memory, peak_flops(found.name), has_bf16=found.major >= 8)


def _cpu(workers: int) -> Device:
    memory = psutil.virtual_memory().total
    for limit in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    return Device("the CPU", memory // workers, is_gpu=False, has_bf16=cpu_has_bf16())
