"""Chooses the speed settings from the device and the memory estimate, and records what fitted. Needs no torch."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mallam.config.train import RecipeConfig
from mallam.errors import UserError
from mallam.files import digest_of, read_json, write_json
from mallam.manifest import Format

from .estimates import GIB, Job, Tuning, estimate_memory, network_bytes

HPZ_KEY = "zero_hpz_partition_size"
_FIT_FORMAT = Format("fit", 1)
USABLE_MEMORY = 0.85  # the rest is left to fragmentation
_SURELY_TOO_MUCH = 1.5
# Larger passes are no faster.
_MOST_TOKENS_A_PASS = {"gpu": 65_536, "cpu": 4096}
# Up to this context, one masked call costs less than a call for each document.
_SHORT_CONTEXT = 256


def choose_tuning(train: RecipeConfig, job: Job, underestimate: float = 1.0) -> Tuning:
    """Returns the fastest settings that fit, or the leanest allowed if none does.

    `underestimate` is the ratio of the memory that a step was seen to take to its estimate.
    """
    options = list(_fastest_first(train, job))
    return next((tuning for tuning in options if fits(job, tuning, underestimate)), options[-1])


def refit(train: RecipeConfig, job: Job, tuning: Tuning, underestimate: float) -> int:
    """Returns the largest micro-batch that fits with the other settings unchanged."""
    sizes = _micro_batches(train, job)
    return next((rows for rows in sizes if fits(job, replace(tuning, micro_batch=rows), underestimate)), 1)


def fits(job: Job, tuning: Tuning, underestimate: float = 1.0) -> bool:
    return underestimate <= headroom(job, tuning)


def headroom(job: Job, tuning: Tuning) -> float:
    """Returns how many times the estimate goes into the usable memory."""
    return USABLE_MEMORY * job.device.memory / estimate_memory(job, tuning).total


def refuse_hopeless(job: Job, tuning: Tuning) -> None:
    """Refuses a model that is far too large. On a CPU the kernel would kill the worker with no message."""
    if estimate_memory(job, tuning).total > _SURELY_TOO_MUCH * job.device.memory:
        raise UserError(f"Training would run out of memory. {memory_advice(job, tuning)}")


def memory_advice(job: Job, tuning: Tuning) -> str:
    """Says what to change when a step does not fit, the cheapest remedy first."""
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


def network_options(train: RecipeConfig, job: Job, workers_per_node: int) -> dict[str, Tuning]:
    """Finds the settings that fit and would send fewer bytes between nodes, the fewest first, by their `--set` text."""
    present = choose_tuning(train, job)
    hpz = {"deepspeed": {"zero_optimization": {HPZ_KEY: workers_per_node}}}
    layouts: dict[str, dict[str, Any]] = {
        "": {},
        f"train.deepspeed.zero_optimization.{HPZ_KEY}={workers_per_node}": hpz,
    }
    if train.offload != "all":
        layouts["train.zero_stage=1"] = {"zero_stage": 1}
    sums: dict[str, dict[str, Any]] = {"": {}, "train.reduce_precision=bf16": {"reduce_precision": "bf16"}}
    options: dict[str, Tuning] = {}
    for sum_text, sum_keys in sums.items():
        for layout_text, layout_keys in layouts.items():
            tuning = choose_tuning(train.model_copy(update=layout_keys | sum_keys), job)
            is_new = tuning != present and tuning not in options.values()
            if is_new and fits(job, tuning) and tuning.offload in ("none", present.offload):
                options[f"{layout_text} {sum_text}".strip()] = tuning
    sent = {text: network_bytes(job, tuning, workers_per_node) for text, tuning in options.items()}
    limit = network_bytes(job, present, workers_per_node)
    return {text: options[text] for text in sorted(sent, key=sent.__getitem__) if sent[text] < limit}


def communication_advice(train: RecipeConfig, job: Job, workers_per_node: int) -> str:
    """Says what to change when steps wait for communication."""
    per_node = workers_per_node if job.workers > workers_per_node else 1  # on one node, the links between GPUs count
    advice = "Run `mallam drill --preflight` to see the link's speed and whether NCCL uses RDMA."
    for text, tuning in network_options(train, job, per_node).items():
        share = network_bytes(job, tuning, per_node) / network_bytes(job, choose_tuning(train, job), per_node)
        return f"{advice} With {' and '.join(text.split())}, which fits, a step would send {share:.0%} of the bytes."
    return f"{advice} No other ZeRO setting that fits sends less."


class FitRecord:
    """Keeps train/fit.json: the micro-batch found for each job, and how far off the memory estimate was.

    A resume repeats its micro-batch. Another number of workers takes the corrected estimate, with no new trial.
    """

    def __init__(self, run_dir: Path, job: Job) -> None:
        self._path, self._job = run_dir / "train" / "fit.json", job
        self._model_key = digest_of([asdict(job.shape), job.context, job.optimizer, job.device.name])

    def underestimate(self) -> float | None:
        """Returns the ratio of real to estimated memory for this model on this kind of device, if it is known."""
        ratio: float | None = self._read()["underestimates"].get(self._model_key)
        return ratio

    def micro_batch(self, tuning: Tuning) -> int | None:
        """Returns the size recorded for these other settings, unless it was found with clearly more memory."""
        entry = self._read()["fits"].get(self._key(tuning))
        if entry is None or entry["device_bytes"] > 1.02 * self._job.device.memory:
            return None
        return int(entry["micro_batch"])

    def save(self, tuning: Tuning, underestimate: float, measured_bytes: int | None) -> None:
        content = self._read()
        content["underestimates"][self._model_key] = underestimate
        content["fits"][self._key(tuning)] = {
            "device": self._job.device.name,
            "device_bytes": self._job.device.memory,
            "workers": self._job.workers,
            "micro_batch": tuning.micro_batch,
            "estimated_bytes": estimate_memory(self._job, tuning).total,
            "measured_bytes": measured_bytes,
        }
        write_json(self._path, content)

    def step_down(self, train: RecipeConfig, failed: Tuning) -> Tuning | None:
        """Records that `failed` ran out of memory, and returns the leaner settings of the next start, if any."""
        halved = replace(failed, micro_batch=max(1, failed.micro_batch // 2))
        underestimate = headroom(self._job, halved) * (1.001 if halved == failed else 1)
        leaner = choose_tuning(train, self._job, underestimate)
        if estimate_memory(self._job, leaner).total >= estimate_memory(self._job, failed).total:
            return None
        write_json(self._path, self._read() | {"fits": {}})  # any of them may be too large as well
        self.save(leaner, underestimate, None)
        return leaner

    def _key(self, tuning: Tuning) -> str:
        """Hashes exactly what format 1 has always hashed, so that stored entries are found."""
        job = asdict(replace(self._job, device=replace(self._job.device, memory=0)))
        settings = asdict(replace(tuning, micro_batch=0))
        del settings["reduce_precision"], job["shape"]["block_vectors"]
        if tuning.hpz == 1:
            del settings["hpz"]
        return digest_of([job, settings])

    def _read(self) -> dict[str, Any]:
        content = read_json(self._path) if self._path.exists() else {}
        _FIT_FORMAT.refuse_newer(self._path, content.get("version", 1))
        return {"version": _FIT_FORMAT.version, "fits": {}, "underestimates": {}, **content}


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
    """Lists the sizes that divide a worker's rows into nearly equal passes, largest first."""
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
    hpz = train.deepspeed.get("zero_optimization", {}).get(HPZ_KEY, 1)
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
        reduce_precision=precision if train.reduce_precision == "bf16" else "fp32",
        # hpZ's groups must divide the workers, whose number may change at any restart.
        hpz=math.gcd(hpz, job.workers) if train.zero_stage == 3 else 1,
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
