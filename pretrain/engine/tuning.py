"""Decide the speed settings from the device and the memory estimate. Needs no torch."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mallam.config.train import RecipeConfig
from mallam.errors import UserError

from .devices import GIB
from .memory import Job, Tuning, estimate_memory

USABLE_MEMORY = 0.85  # the rest is left to fragmentation
_SURELY_TOO_MUCH = 1.5
# Larger passes are no faster.
_MOST_TOKENS_A_PASS = {"gpu": 65_536, "cpu": 4096}
# Up to this context, one masked call costs less than a call for each document.
_SHORT_CONTEXT = 256


def choose_tuning(train: RecipeConfig, job: Job) -> Tuning:
    """The fastest settings that fit, or the leanest allowed if none does."""
    options = list(_fastest_first(train, job))
    return next((tuning for tuning in options if fits(job, tuning)), options[-1])


def refit(train: RecipeConfig, job: Job, tuning: Tuning, underestimate: float) -> int:
    """The largest micro-batch that fits, given the ratio of a measured peak to its estimate."""
    sizes = _micro_batches(train, job)
    return next((rows for rows in sizes if fits(job, replace(tuning, micro_batch=rows), underestimate)), 1)


def fits(job: Job, tuning: Tuning, underestimate: float = 1.0) -> bool:
    return underestimate * estimate_memory(job, tuning).total <= USABLE_MEMORY * job.device.memory


def refuse_hopeless(job: Job, tuning: Tuning) -> None:
    """On a CPU there would be no error to explain: the kernel would kill the worker."""
    if estimate_memory(job, tuning).total > _SURELY_TOO_MUCH * job.device.memory:
        raise UserError(f"Training would run out of memory. {memory_advice(job, tuning)}")


def memory_advice(job: Job, tuning: Tuning) -> str:
    """What to change when a step does not fit, the cheapest remedy first."""
    remedies = [
        (tuning.micro_batch > 1, f"set train.micro_batch to {tuning.micro_batch // 2} (the batch stays the same)"),
        (not tuning.activation_checkpointing, "set train.activation_checkpointing to true"),
        (tuning.zero_stage < 3, "set train.zero_stage to 3"),
        (job.device.is_gpu and tuning.offload == "none", "set train.offload to optimizer"),
        (job.device.is_gpu, "raise train.workers"),
        (True, "choose a smaller model or pack.context"),
    ]
    return (
        f"A pass of {tuning.micro_batch} x {job.context} tokens needs about "
        f"{estimate_memory(job, tuning).total / GIB:.1f} GiB of the {job.device.memory / GIB:.1f} GiB that a "
        f"worker has on {job.device.name}. Try in this order: "
        f"{'; '.join(text for applies, text in remedies if applies)}."
    )


def _fastest_first(train: RecipeConfig, job: Job) -> Iterator[Tuning]:
    kernels = _kernels(train, job)
    recompute = [False, True] if train.activation_checkpointing == "auto" else [train.activation_checkpointing]
    for offload in _offloads(train, job):
        for checkpointing in recompute:
            for rows in _micro_batches(train, job):
                yield replace(kernels, offload=offload, activation_checkpointing=checkpointing, micro_batch=rows)


def _offloads(train: RecipeConfig, job: Job) -> list[str]:
    if train.offload != "auto":
        return [train.offload]
    if not job.device.is_gpu:
        return ["none"]
    return ["none", "optimizer", "all"] if train.zero_stage == 3 else ["none", "optimizer"]


def _micro_batches(train: RecipeConfig, job: Job) -> list[int]:
    """The sizes that divide a worker's rows into nearly equal passes, largest first."""
    if train.micro_batch != "auto":
        return [train.micro_batch]
    rows = math.ceil(job.global_batch / job.workers)
    most = max(1, _MOST_TOKENS_A_PASS["gpu" if job.device.is_gpu else "cpu"] // job.context)
    return sorted({math.ceil(rows / math.ceil(rows / size)) for size in range(1, most + 1)}, reverse=True)


def _kernels(train: RecipeConfig, job: Job) -> Tuning:
    gpu = job.device.is_gpu
    precision = _precision(train, job)
    attention = _attention(train, job, has_flash=gpu and precision == "bf16" and job.shape.head_dim <= 256)
    # A chunk's logits stay near the cache on a CPU, and fill the cores on a GPU.
    chunk = max(1024, 2**28 // job.shape.vocab_size) if gpu else max(256, 2**21 // job.shape.vocab_size)
    return Tuning(
        micro_batch=1,
        precision=precision,
        attention=attention,
        loss_chunk=2 ** int(math.log2(chunk)) if train.loss_chunk == "auto" else train.loss_chunk,
        compile=attention == "flash" if train.compile == "auto" else train.compile,
        overlap_communication=gpu if train.overlap_communication == "auto" else train.overlap_communication,
        activation_checkpointing=False,
        offload="none",
        zero_stage=train.zero_stage,
    )


def _precision(train: RecipeConfig, job: Job) -> str:
    if train.precision == "bf16" and job.device.is_gpu and not job.device.has_bf16:
        raise UserError(f"train.precision is bf16, which {job.device.name} lacks. Set it to auto.")
    if train.precision in ("bf16", "fp32"):
        return train.precision
    wanted = job.device.is_gpu or train.precision == "fastest"
    return "bf16" if wanted and job.device.has_bf16 else "fp32"


def _attention(train: RecipeConfig, job: Job, *, has_flash: bool) -> str:
    if train.attention == "flash" and not has_flash:
        raise UserError("train.attention is flash, which needs bf16 on an Ampere or newer GPU. Set it to auto.")
    if train.attention != "auto":
        return train.attention
    if has_flash:
        return "flash"
    return "sdpa" if job.context <= _SHORT_CONTEXT else "split"
