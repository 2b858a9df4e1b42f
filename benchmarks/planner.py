"""The planner's memory estimate.

The estimate beside the measured peak of the fuller of the workers, over two steps with 32,000 tokens in the
vocabulary and the default recipe. On a CPU there are two workers and the peak is that of a whole process. On GPUs it
is that of the tensors, so the estimate leaves out its allowance for the runtime. The CPU's two constants, for the
runtime and for waste in the heap, were set from runs that included the two larger sizes.
"""

from dataclasses import replace

from mallam.pretrain.engine.estimates import GPU_RUNTIME

from .harness import Bench, Figure
from .train_worker import Setup, timed_run

_FASTEST = {"precision": "fastest"}
CPU_SETUPS = {
    "20M, 4 x 1,024 tokens, fp32": Setup("ours", {"hidden_size": 256, "layers": 4}, 1024, 2, 4, {"micro_batch": 4}),
    "58M, 2,048 tokens": Setup("ours", {"hidden_size": 512, "layers": 8}, 2048, 2, 1, _FASTEST | {"micro_batch": 1}),
    "125M, 1,024 tokens": Setup("ours", "mallam-125m", 1024, 2, 1, _FASTEST | {"micro_batch": 1}),
}


def run(bench: Bench) -> list[Figure]:
    import torch

    gpus = torch.cuda.device_count()
    on_gpus = {name: Setup("ours", name, 4096, gpus, 8) for name in ("mallam-125m", "mallam-350m", "mallam-1.1b")}
    figures = []
    for name, setup in list((on_gpus if gpus else CPU_SETUPS).items())[: 1 if bench.quick else None]:
        result = timed_run(replace(setup, timed_steps=1, context=64 if bench.quick else setup.context), bench.scratch)
        estimate = result.estimated_bytes - (GPU_RUNTIME if gpus else 0)
        note = f"{estimate / 1e9:.2f} GB against {result.peak_bytes / 1e9:.2f}, {result.precision}"
        figures.append(Figure(f"Estimate over peak: {name}", estimate / result.peak_bytes, "x", 0.8, 1.2, note))
    return figures
