"""One rank of a timed training run: ours, or transformers' Trainer. `timed_run` starts the ranks."""

import json
import os
import statistics
import sys
import time
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from .harness import ROOT, measure

VOCAB_SIZE = 32_000


@dataclass(frozen=True)
class Setup:
    kind: str
    """`ours`, `trainer` (with our ZeRO-3 settings) or `original`."""
    model: str | dict[str, int]
    context: int
    workers: int
    rows: int
    """For each worker, in a step."""
    train: dict[str, Any] = field(default_factory=dict)
    packed: bool = False
    """Rows hold many documents, and not one."""
    warm_steps: int = 1
    timed_steps: int = 3
    profiled: bool = False
    """One more step, of ours, is profiled."""


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_bytes: int
    """Of the fullest rank: a GPU's tensors, or a whole process."""
    estimated_bytes: int
    precision: str
    mfu: float | None
    kernel_seconds: dict[str, float]
    """Of the profiled step: a GPU's kernels, or else operators."""


def torchrun(workers: int) -> list[Any]:
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", workers, *address]


def rank_environment(processes: int) -> dict[str, str]:
    threads = max(1, len(os.sched_getaffinity(0)) // processes)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


def timed_run(setup: Setup, scratch: Path) -> Result:
    measure(
        [*torchrun(setup.workers), "-m", __name__, json.dumps(asdict(setup)), scratch], rank_environment(setup.workers)
    )
    return Result(**json.loads((scratch / "result.json").read_text()))


def random_batch(rows: int, context: int, vocab_size: int, seed: int, median_length: int | None) -> SimpleNamespace:
    """Rows of documents of log-normal length, or with no `median_length`, of one document each."""
    random = np.random.default_rng(seed)
    ids = random.integers(4, vocab_size, (rows, context))
    positions = np.tile(np.arange(context), (rows, 1))
    for row in positions if median_length else ():
        for start in np.cumsum(random.lognormal(np.log(median_length), 1, context)).astype(int):
            row[start:] = np.arange(max(0, context - start))
    return SimpleNamespace(input_ids=ids, position_ids=positions, labels=np.where(positions == 0, -100, ids))


def _batch(setup: Setup, rows: int, seed: int) -> SimpleNamespace:
    """Speed depends on the documents' lengths, not on their words."""
    return random_batch(rows, setup.context, VOCAB_SIZE, seed, 400 if setup.packed else None)


def _now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _ours(setup: Setup, config: Any) -> tuple[list[float], int, dict[str, float]]:
    import torch

    from mallam.pretrain.engine import Engine

    def train(step: int) -> None:
        engine.gradients(_batch(setup, setup.rows, step * setup.workers + engine.rank))
        engine.apply(engine.learning_rate(step))

    engine = Engine(config, vocab_size=VOCAB_SIZE, context=setup.context)
    ends, peak = [], 0
    for step in range(1, config.train.steps + 1):
        train(step)
        peak = max(peak, engine.timings()["peak_memory_bytes"])
        ends.append(_now())
    if not setup.profiled:
        return ends, peak, {}
    with torch.profiler.profile(acc_events=True) as profile:
        train(config.train.steps)
        _now()
    events = [event for event in profile.key_averages() if not event.is_user_annotation]
    kernels = {event.key: event.self_device_time_total / 1e6 for event in events if event.device_type.name == "CUDA"}
    return (
        ends,
        peak,
        kernels if engine.device.type == "cuda" else {event.key: event.self_cpu_time_total / 1e6 for event in events},
    )


def _trainer(setup: Setup, config: Any, job: Any, tuning: Any) -> list[float]:
    """Stock Mistral with plain causal attention, which is its fastest: documents are not kept apart."""
    import transformers

    from mallam.pretrain.engine import model_config

    original, ends = setup.kind == "original", []
    micro_batch = setup.rows if original else tuning.micro_batch
    arguments = transformers.TrainingArguments(
        str(config.run_dir),
        max_steps=config.train.steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=setup.rows // micro_batch,
        activation_checkpointing=original,
        bf16=tuning.precision == "bf16",
        use_cpu=not job.device.is_gpu,
        deepspeed=_trainer_deepspeed(job, tuning, original=original),
        learning_rate=1e-4,
        weight_decay=0.1,
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    shape = model_config(config.model, VOCAB_SIZE, setup.context) | {"sliding_window": None, "use_cache": False}
    attention = "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else "sdpa"
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.MistralConfig.from_dict(shape), attn_implementation=attention
    )

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(_now())

    rows = _batch(setup, config.train.steps * config.train.global_batch, 0).input_ids
    samples = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Clock()]).train()
    return ends


def _trainer_deepspeed(job: Any, tuning: Any, *, original: bool) -> dict[str, Any]:
    from mallam.pretrain.engine.zero import deepspeed_config

    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    settings = deepspeed_config(job, tuning, dict.fromkeys(automatic, "auto"))
    if not original:
        return settings
    for key in ("communication_data_type", "data_types"):  # it sums gradients in bf16, DeepSpeed's default
        settings.pop(key, None)
    in_host_memory = {"device": "cpu", "pin_memory": job.device.is_gpu}
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    settings["zero_optimization"] = {
        "stage": 3,
        "overlap_comm": True,
        "offload_optimizer": in_host_memory,
        "offload_param": in_host_memory,
        **dict.fromkeys(sizes, "auto"),
    }
    schedule = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}
    settings["scheduler"] = {"type": "WarmupDecayLR", "params": schedule}
    if job.device.is_gpu:  # DeepSpeed's own AdamW, which it compiles on first use
        settings["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}
    return settings


def _measure(setup: Setup, scratch: Path) -> None:
    import torch.distributed as dist

    from mallam.config import RunConfig
    from mallam.pretrain.engine import model_config
    from mallam.pretrain.engine.architecture import Shape
    from mallam.pretrain.engine.device import from_all_ranks, peak_memory, smallest_device, start_process_group
    from mallam.pretrain.engine.estimates import Job, estimate_memory
    from mallam.pretrain.engine.recipe import choose_recipe
    from mallam.pretrain.engine.tuning import choose_tuning
    from mallam.pretrain.group import HostGroup

    device = start_process_group()
    batch, steps = setup.rows * setup.workers, setup.warm_steps + setup.timed_steps
    config = RunConfig(run_dir=scratch, model=setup.model, train=setup.train | {"global_batch": batch, "steps": steps})
    shape = Shape.of(model_config(config.model, VOCAB_SIZE, setup.context))
    optimizer = choose_recipe(config.train, steps, shape, continued=False).optimizer
    job = Job(shape, setup.context, batch, optimizer, setup.workers, smallest_device(device))
    tuning = choose_tuning(config.train, job)
    ends, peak, kernels = (
        _ours(setup, config) if setup.kind == "ours" else (_trainer(setup, config, job, tuning), 0, {})
    )
    step_seconds = statistics.median(end - start for start, end in pairwise(ends[setup.warm_steps - 1 :]))
    rate, peak_flops = batch * setup.context / step_seconds, job.device.peak_flops
    mfu = rate * shape.flops_per_token(setup.context) / (peak_flops * setup.workers) if peak_flops else None
    peak = max(from_all_ranks(max(peak, peak_memory(device))))
    if dist.get_rank() == 0:
        result = Result(rate, peak, estimate_memory(job, tuning).total, tuning.precision, mfu, kernels)
        (scratch / "result.json").write_text(json.dumps(asdict(result)))
    HostGroup().close()
    dist.destroy_process_group()


if __name__ == "__main__":
    _measure(Setup(**json.loads(sys.argv[1])), Path(sys.argv[2]))
