"""Sizes the first run that `mallam init` writes, for the amount of text and for this machine."""

import contextlib
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cuda import count_gpus

MOST_EPOCHS = 12
"""Of a new model under `weight_decay: auto`: as far as benchmarks/repeats.py measures."""
EVIDENCE = (
    f"With train.weight_decay: auto, repeats paid up to {MOST_EPOCHS} epochs on models under 1M parameters. Larger "
    "ones have not been measured: `mallam sweep --vary train.steps=A,B` checks yours."
)
_BYTES_A_TOKEN = 4
_LEAST_STEPS_AN_EPOCH = 40  # with only a few, a small text is learnt less well and memorised sooner
# What a core trains of the CPU model in about six minutes.
_TOKENS_A_CORE = {"bf16": 800_000, "fp32": 400_000}
# Preset, parameters, and the bytes of GPU memory that training it needs in all.
_GPU_MODELS = (("mallam-1.1b", 1.1e9, 40e9), ("mallam-350m", 350e6, 16e9), ("mallam-125m", 125e6, 6e9))
_TOKENS_A_PARAMETER = 20
_EPOCHS_OF_A_BASE = 2
# Parameters times tokens that a core trains in about 20 minutes.
_PARAMETER_TOKENS_A_CORE = 1e13


@dataclass(frozen=True)
class Machine:
    cores: int
    gpu_memory: tuple[int, ...] = ()
    """The bytes of each GPU."""
    has_bf16: bool = False
    """Whether the cores compute in bf16, which is about twice as fast."""


def this_machine() -> Machine:
    """Describes this machine without loading torch."""
    from .executor import usable_cores

    gpus: tuple[int, ...] = ()
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        mebibytes = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.split()
        gpus = tuple(int(size) << 20 for size in mebibytes)[: count_gpus()]  # nvidia-smi also lists hidden ones
    return Machine(usable_cores(), gpus, cpu_has_bf16())


def cpu_has_bf16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text().split()


def first_run(text_bytes: int, machine: Machine) -> dict[str, Any]:
    """Returns the tokenizer, pack, model, train and checkpoint sections."""
    available = MOST_EPOCHS * text_bytes // _BYTES_A_TOKEN
    if machine.gpu_memory:
        fitting = (
            (preset, int(size * _TOKENS_A_PARAMETER))
            for preset, size, memory in _GPU_MODELS
            if size * _TOKENS_A_PARAMETER <= available and memory <= sum(machine.gpu_memory)
        )
        model, wanted = next(fitting, ("small", available))
        workers = len(machine.gpu_memory)
        vocabulary, context, batch = (8192, 1024, 32) if model == "small" else (32_000, 2048, 256)
    else:
        workers = min(max(machine.cores // 2, 2), 8)
        busy_cores = min(machine.cores, 2 * workers)  # more threads do not speed up so narrow a model
        model, wanted = "small", _TOKENS_A_CORE["bf16" if machine.has_bf16 else "fp32"] * busy_cores
        vocabulary, context, batch = 4096, 256, 8 * workers
    batch = min(batch, workers * max(1, text_bytes // (_BYTES_A_TOKEN * context * _LEAST_STEPS_AN_EPOCH * workers)))
    steps = max(int(float(f"{min(wanted, available) / (context * batch):.2g}")), 50)
    train = {"steps": steps, "global_batch": batch, "workers": workers, "precision": "fastest"}
    return {
        "tokenizer": {"vocab_size": min(vocabulary, max(text_bytes // 200 // 256 * 256, 512))},
        "pack": {"context": context},
        "model": model,
        "train": train,
        "checkpoint": {"every_steps": min(max(steps // 10, 10), 500)},
    }


def epochs_of(sections: dict[str, Any], text_bytes: int) -> float:
    """Estimates how often a run with these sections reads its text."""
    tokens: int = sections["train"]["steps"] * sections["train"]["global_batch"] * sections["pack"]["context"]
    return tokens * _BYTES_A_TOKEN / max(1, text_bytes)


def continued_run(text_bytes: int, machine: Machine, parameters: int) -> dict[str, Any]:
    """Returns the pack, train and eval sections for continuing a base of so many parameters."""
    workers = len(machine.gpu_memory) or 1
    if machine.gpu_memory:
        context, wanted = 2048, _TOKENS_A_PARAMETER * parameters
    else:
        context, wanted = 512, int(_PARAMETER_TOKENS_A_CORE * min(machine.cores, 8) / parameters)
    tokens = min(wanted, _EPOCHS_OF_A_BASE * text_bytes // _BYTES_A_TOKEN)
    batch = workers * max(2, min(256, tokens // context // 1000) // workers)  # about 1,000 steps, if there is the text
    steps = max(int(float(f"{tokens / (context * batch):.2g}")), 20)
    train = {"steps": steps, "global_batch": batch, "workers": workers, "precision": "fastest"}
    sections: dict[str, Any] = {"pack": {"context": context}, "train": train}
    return sections if machine.gpu_memory else sections | {"eval": {"heldout_tokens": 5000}}
