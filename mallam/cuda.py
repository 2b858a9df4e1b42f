"""Checks that torch can compute on this machine's GPUs. nvidia-smi answers even when the driver is too old for torch.

`python -m mallam.cuda` prints each GPU's bytes of memory, or exits with status 1 and CUDA's own error.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from .errors import UserError


def count_gpus() -> int:
    """Counts the GPUs that are assigned to this process, or else present, whether or not they work."""
    if (assigned := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(name not in ("", "-1", "NoDevFiles") for name in assigned.split(","))
    listing = ""
    if shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=120, check=False).stdout
    # After a driver upgrade with no reboot, nvidia-smi lists nothing.
    return sum(line.startswith("GPU ") for line in listing.splitlines()) or len(list(Path("/dev").glob("nvidia[0-9]*")))


def require_cuda(index: int | None = None) -> list[int]:
    """Runs a kernel on one GPU, or on all, and returns their bytes of memory. Raises `UserError` if CUDA fails.

    It initialises CUDA, so a process that will fork or must stay light calls `probe_cuda` instead.
    """
    import torch

    try:
        torch.cuda.init()  # is_available() would swallow the reason
        indices = range(torch.cuda.device_count()) if index is None else [index % torch.cuda.device_count()]
        for each in indices:
            torch.ones(1, device=torch.device("cuda", each)).add_(1).item()
        return [torch.cuda.get_device_properties(each).total_memory for each in indices]
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        raise UserError(
            f"torch {torch.__version__}, {build}, cannot use a GPU: {' '.join(str(error).split()).rstrip('.')}. "
            "Install a torch build that matches the NVIDIA driver (CUDA 13 needs driver 580, CUDA 12 needs 525), "
            "or set train.device to cpu."
        ) from error


def probe_cuda(timeout_s: float = 120) -> list[int]:
    """Does what `require_cuda` does for all GPUs, in a child process that is killed if the driver hangs."""
    command = [sys.executable, "-P", "-W", "ignore", "-m", "mallam.cuda"]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=timeout_s, check=False)
    except subprocess.TimeoutExpired:
        raise UserError(f"CUDA gave no answer in {timeout_s:g} s. Restart or replace this machine.") from None
    if child.returncode:
        raise UserError(child.stderr.strip() or f"The CUDA probe ended with status {child.returncode}.")
    return [int(size) for size in child.stdout.split()]


if __name__ == "__main__":
    try:
        print(*require_cuda())
    except UserError as problem:
        sys.exit(str(problem))
