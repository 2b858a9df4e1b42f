"""Estimates the memory that a step takes on one worker, and the bytes that it sends between nodes. Needs no torch."""

import math
import re
from dataclasses import astuple, dataclass

from .architecture import Shape

GIB = 2**30
GPU_RUNTIME = 2 * GIB  # CUDA context, NCCL buffers and library workspaces
_CPU_RUNTIME = 520 * 2**20  # Python with torch, transformers and DeepSpeed
_CPU_HEAP_WASTE = 1.4  # measured: the heap keeps freed blocks that later tensors do not fit


@dataclass(frozen=True)
class Device:
    name: str
    memory: int
    """Bytes that one worker may use."""
    peak_flops: float | None = None
    """Dense bf16 operations a second, where known."""
    is_gpu: bool = True
    has_bf16: bool = True


GPUS = {
    name: Device(name, int(memory * GIB), teraflops * 1e12)
    for name, memory, teraflops in [
        ("a10", 22, 125),
        ("a10g", 22, 70),
        ("a100-40gb", 39.4, 312),
        ("a100-80gb", 79.1, 312),
        ("b200", 178, 2250),
        ("h100", 79.1, 989),
        ("h100-nvl", 93, 835),
        ("h100-pcie", 79.1, 756),
        ("h200", 139, 989),
        ("h200-nvl", 139, 835),
        ("l4", 22, 121),
        ("l40s", 44.4, 362),
        ("rtx-4090", 23.5, 165),
    ]
}


def peak_flops(driver_name: str) -> float | None:
    """Looks up a GPU's peak by the driver's name for it, such as "NVIDIA H100 80GB HBM3"."""
    words = set(re.split(r"[^a-z0-9]+", driver_name.lower()))
    matches = [name for name in GPUS if set(name.split("-")) <= words]
    return GPUS[max(matches, key=len)].peak_flops if matches else None


@dataclass(frozen=True)
class Job:
    """What is to be trained, and where."""

    shape: Shape
    context: int
    global_batch: int
    optimizer: str
    workers: int
    device: Device


@dataclass(frozen=True)
class Tuning:
    """The speed settings of `train`, with every `auto` decided."""

    micro_batch: int
    precision: str
    attention: str
    loss_chunk: int
    compile: bool
    overlap_communication: bool
    activation_checkpointing: bool
    offload: str
    zero_stage: int
    reduce_precision: str
    hpz: int
    """The ranks among which hpZ keeps a second copy of the weights; 1 for none."""

    @property
    def element_bytes(self) -> int:
        return 2 if self.precision == "bf16" else 4

    @property
    def reduce_bytes(self) -> int:
        return 2 if self.reduce_precision == "bf16" else 4


@dataclass(frozen=True)
class Memory:
    """Bytes on one worker at the peak of a step."""

    state: int
    """This worker's share of the weights, gradients and optimizer state."""
    gathered: int
    """Whole parameters and gradient buckets."""
    working: int
    """Activations and the loss, or the optimizer's copies if those are larger."""
    runtime: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def bucket_elements(shape: Shape) -> int:
    """Sizes a gradient bucket: one block, or enough to hide the latency of a small model."""
    return min(shape.parameters, max(shape.block + 2 * shape.hidden_size, 4_000_000))


def update_elements(workers: int) -> int:
    """Sizes the partitions that a rank updates at a time: its copies stay small, yet Muon has work for every rank."""
    return 100_000_000 // min(workers, 4)


def optimizer_elements(shape: Shape, optimizer: str) -> int:
    """Counts the optimizer's state: two numbers a weight for AdamW, and one for Muon's matrices."""
    return 2 * shape.parameters - (shape.layers * shape.block if optimizer == "muon" else 0)


def estimate_memory(job: Job, tuning: Tuning) -> Memory:
    working = max(_activations(job, tuning) + _loss(job, tuning), _update(job, tuning))
    waste, runtime = (1.0, GPU_RUNTIME) if job.device.is_gpu else (_CPU_HEAP_WASTE, _CPU_RUNTIME)
    return Memory(_state(job, tuning), _gathered(job, tuning), round(waste * working), runtime)


def passes_per_step(job: Job, tuning: Tuning) -> int:
    return math.ceil(math.ceil(job.global_batch / job.workers) / tuning.micro_batch)


def network_bytes(job: Job, tuning: Tuning, workers_per_node: int) -> int:
    """Counts the bytes that each node sends to the others in a step, and receives from them, in ring collectives."""
    if job.workers <= workers_per_node:
        return 0
    passes = passes_per_step(job, tuning)
    if tuning.zero_stage < 3:  # DeepSpeed all-reduces there, which is twice a reduce-scatter
        gathers, reductions = 1, 2 * (passes if tuning.zero_stage == 2 else 1)
    elif tuning.hpz > 1 and workers_per_node % tuning.hpz == 0:
        gathers, reductions = 1, passes
    else:
        gathers, reductions = passes * (2 if tuning.activation_checkpointing else 1), passes
    whole = job.shape.parameters * (gathers * tuning.element_bytes + reductions * tuning.reduce_bytes)
    # Muon sends each worker's part of the matrices away in fp32, and gets it back.
    muon = 8 * job.shape.layers * job.shape.block if job.optimizer == "muon" else 0
    share = workers_per_node / job.workers
    return round(whole * (1 - 1 / job.workers) + muon * share * (1 - share))


def _state(job: Job, tuning: Tuning) -> int:
    count, size = job.shape.parameters, tuning.element_bytes
    offload = tuning.offload if job.device.is_gpu else "none"
    weights = 0 if offload == "all" else size * count
    # In fp32, stage 3 updates the weights themselves and needs no master copy.
    master = 0 if size == 4 and tuning.zero_stage == 3 else 4 * count
    optimizer = master + 4 * (count + optimizer_elements(job.shape, job.optimizer))
    shared = optimizer if offload == "none" else 0
    if tuning.zero_stage == 3:
        return (weights + shared) // job.workers + (weights // tuning.hpz if tuning.hpz > 1 else 0)
    return weights + shared // job.workers + (size * count if tuning.zero_stage == 1 else 0)


def _gathered(job: Job, tuning: Tuning) -> int:
    shape = job.shape
    buckets = 3 * max(bucket_elements(shape), shape.embedding // 2) * tuning.reduce_bytes
    if tuning.zero_stage < 3:
        return buckets
    # Without checkpointing, a block stays gathered from its forward pass to its backward pass.
    whole = 3 * shape.block + shape.embedding if tuning.activation_checkpointing else shape.parameters
    return buckets + tuning.element_bytes * whole


def _activations(job: Job, tuning: Tuning) -> int:
    shape, size = job.shape, tuning.element_bytes
    masked = tuning.attention == "sdpa"
    attention = 2 * shape.head_dim * (shape.heads + (shape.heads if masked else shape.kv_heads))
    if tuning.compile:  # norms and SiLU are fused and recomputed
        block = size * (4 * shape.hidden_size + attention + 3 * shape.intermediate_size)
    else:  # each norm keeps its input in fp32, and two more copies
        block = 8 * shape.hidden_size + size * (4 * shape.hidden_size + attention + 4 * shape.intermediate_size)
    if masked:  # on a CPU in bf16, each head's attention weights are kept
        block += size * job.context * (shape.heads if size == 2 and not job.device.is_gpu else 1)
    elif tuning.attention == "split":
        block += size * shape.heads * shape.head_dim
    kept = shape.layers * block
    if tuning.activation_checkpointing:
        kept = shape.layers * size * shape.hidden_size + block
    in_flight = size * (6 * shape.hidden_size + 2 * shape.intermediate_size)
    return tuning.micro_batch * job.context * (kept + in_flight)


def _loss(job: Job, tuning: Tuning) -> int:
    chunk = min(tuning.loss_chunk, tuning.micro_batch * job.context)
    return (4 + tuning.element_bytes) * (chunk * job.shape.vocab_size + job.shape.embedding)


def _update(job: Job, tuning: Tuning) -> int:
    elements = min(
        update_elements(job.workers) + job.shape.embedding // job.workers, job.shape.parameters // job.workers
    )
    return 4 * elements * (4 if job.optimizer == "muon" else 1)
