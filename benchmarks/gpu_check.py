"""`make gpu-check`: proves the training path on this machine, with no Ray, no data and no network.

It compares loss and gradients with stock transformers, kills and resumes a run, and times the 1.1B step beside the
original's set-up. Without a GPU it does the same at toy size.
Each part is a process of its own, so that one failure hides no other.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from mallam.config.train import PRESETS
from mallam.cuda import count_gpus, probe_cuda
from mallam.errors import UserError

from .harness import ROOT
from .train_worker import Result, Setup, random_batch, rank_environment, timed_run, torchrun

LIMIT_S = 530
BUNDLED_SHARDS = "gpu-check-shards"  # writing shards takes pyarrow, which is too large for the bundle
_FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "gemma": {"head_dim": 256},
    "gemma3_text": {"head_dim": 256, "sliding_window": 24, "sliding_window_pattern": 2},
}
# As in the 3B, the head size is no multiple of 8.
_TOY = {"hidden_size": 40, "intermediate_size": 96, "layers": 2, "heads": 4, "kv_heads": 2}
_EAGER_OPERATORS = ("aten::silu", "aten::gelu", "aten::_log_softmax")
_SAVE, _KILL, _END = 4, 8, 10


def main() -> int:
    os.environ["GPU_CHECK_START"] = str(time.time())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would log each start and stop
    try:
        gpus = probe_cuda() if count_gpus() else []
    except UserError as error:
        _report(False, str(error))
        return 1
    size = f"{len(gpus)} GPUs of {min(gpus) / 2**30:.0f} GiB" if gpus else "No GPU, so all runs on CPUs at toy size"
    print(f"{size}. Results follow as they come.", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:

        def part(name: str, ranks: int = 0) -> list[Any]:
            return [
                *(torchrun(ranks) if ranks else [sys.executable]),
                "-m",
                __spec__.name,
                name,
                scratch,
                json.dumps(gpus),
            ]

        if gpus:  # mostly compiling, on the host's cores, so the first three run side by side
            os.environ["TORCH_EXTENSIONS_DIR"] = f"{scratch}/extensions"  # a killed build leaves its lock behind
            ranks = min(2, len(gpus))
            rounds = [[part("widths", ranks), part("families", ranks), part("resume")], [part("speed")]]
        else:
            rounds = [[part("widths,families", 2)], [part("resume")], [part("speed")]]
        passed = [_run_together(commands, LIMIT_S if gpus else 3 * LIMIT_S) for commands in rounds]
    _report(all(passed), "Every check passed." if all(passed) else "Some checks failed: see above.")
    return 0 if all(passed) else 1


def _run_together(commands: list[list[Any]], limit_s: float) -> bool:
    environment = os.environ | rank_environment(2 * len(commands))
    processes = [psutil.Popen([str(word) for word in command], env=environment) for command in commands]
    try:
        _, late = psutil.wait_procs(processes, max(0.0, limit_s - _elapsed()))
        if late:
            _report(False, f"Stopped at the time limit: {', '.join(process.args[-3] for process in late)}.")
        return all(process.returncode == 0 for process in processes)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()


def _elapsed() -> float:
    return time.time() - float(os.environ["GPU_CHECK_START"])


def _report(passed: bool | None, text: str) -> bool:
    if os.environ.get("RANK", "0") == "0":
        verdict = {True: "ok", False: "FAILED", None: ""}[passed]
        print(f"{_elapsed():4.0f} s  {verdict:6}  {text}", flush=True)
    return bool(passed)


def check_widths(scratch: Path, gpus: list[int]) -> bool:
    """Two blocks of each preset, the 1.1B's first."""
    names = sorted(PRESETS, key=lambda name: (name != "mallam-1.1b", -PRESETS[name]["hidden_size"]))
    models = {name: {"preset": name, "layers": 2} for name in names} if gpus else {"toy": _TOY}
    return all([_against_stock(name, model, scratch, gpus, compiled=True) for name, model in models.items()])  # noqa: C419


def check_families(scratch: Path, gpus: list[int]) -> bool:
    import torch.distributed as dist
    import transformers

    from mallam.pretrain.engine import start_process_group

    start_process_group()
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 256 if gpus else 32, "intermediate_size": 512 if gpus else 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": _vocab_size(gpus)}
    results = []
    for family, settings in _FAMILIES.items():
        if dist.get_rank() == 0:
            config = transformers.AutoConfig.for_model(family, **sizes, **settings)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch / family)
        dist.barrier()
        results.append(_against_stock(family, {"init_from": scratch / family}, scratch, gpus, compiled=bool(gpus)))
    return all(results)


def _vocab_size(gpus: list[int]) -> int:
    return 32_000 if gpus else 256


def _against_stock(name: str, model: dict[str, Any], scratch: Path, gpus: list[int], *, compiled: bool) -> bool:
    """Compares the second step with stock transformers in fp32 on the documents one by one.

    In bf16, each gradient may be three times as far off as stock transformers' own is in bf16.
    """
    import torch

    from mallam.config import RunConfig
    from mallam.pretrain.engine import Engine

    context = 1024 if gpus else 64
    train = {"micro_batch": 1, "compile": compiled, "optimizer": "adamw"}
    engine = Engine(RunConfig(run_dir=scratch, model=model, train=train), vocab_size=_vocab_size(gpus), context=context)
    batches = [random_batch(2, context, _vocab_size(gpus), rank, context // 4) for rank in range(engine.world_size)]
    engine.gradients(batches[engine.rank])
    engine.apply(1e-5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        loss = engine.gradients(batches[engine.rank]).loss
    eager = sorted({event.key for event in profile.key_averages()} & set(_EAGER_OPERATORS))

    settings, gradients = engine.settings(), _whole(engine._zero.gradients(), engine.device)
    config, weights = engine.model_config, _whole(engine._zero.weights(), engine.device)
    engine.close()
    wanted_loss, wanted = _stock_step(config, weights, batches, torch.float32)
    errors, allowed = _errors(gradients, wanted), dict.fromkeys(wanted, 1e-3)
    if is_bf16 := settings["precision"] == "bf16":
        rounding = _errors(_stock_step(config, weights, batches, torch.bfloat16)[1], wanted)
        allowed = {key: 0.01 + 3 * error for key, error in rounding.items()}
    worst = max(errors, key=lambda key: errors[key] / allowed[key])
    how = ("compiled" if not eager else f"NOT compiled: {', '.join(eager)}") if compiled else "eager"
    return _report(
        abs(loss / wanted_loss - 1) < (2e-3 if is_bf16 else 1e-5)
        and all(errors[key] < allowed[key] for key in errors)
        and bool(eager) != compiled,
        f"{name}, width {config['hidden_size']} ({settings['precision']}, {settings['attention']}, {how}): "
        f"loss {loss:.5f} against stock's {wanted_loss:.5f}; "
        f"worst gradient off by {errors[worst]:.2g}, of {allowed[worst]:.2g} allowed",
    )


def _whole(slices: Any, device: Any) -> dict[str, Any]:
    """Joins all ranks' slices. Under stage 3 every rank has a part of every tensor, in the same order."""
    import torch
    import torch.distributed as dist

    tensors = {}
    for name, shape, start, part in slices:
        tensors[name] = torch.zeros(shape, device=device)
        tensors[name].view(-1)[start : start + len(part)] = part
        dist.all_reduce(tensors[name])
    return tensors


def _stock_step(config: dict[str, Any], weights: dict[str, Any], batches: list[Any], dtype: Any) -> tuple[float, Any]:
    import numpy as np
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    device = next(iter(weights.values())).device
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | {"pad_token_id": None}), dtype=dtype)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    ids, positions = (
        np.concatenate([getattr(batch, key).ravel() for batch in batches]) for key in ("input_ids", "position_ids")
    )
    documents = [
        torch.tensor(each, device=device) for each in np.split(ids, np.flatnonzero(positions == 0)) if len(each) > 1
    ]
    tokens, total = sum(len(document) - 1 for document in documents), 0.0
    for document in documents:
        loss = (
            model(input_ids=document[None], labels=document[None], use_cache=False).loss * (len(document) - 1) / tokens
        )
        loss.backward()
        total += loss.item()
    return total, {name: parameter.grad for name, parameter in model.named_parameters()}


def _errors(found: dict[str, Any], wanted: dict[str, Any]) -> dict[str, float]:
    return {name: ((found[name] - tensor).norm() / tensor.norm()).item() for name, tensor in wanted.items()}


def write_random_shards(folder: Path) -> None:
    import numpy as np

    from mallam.shards import write_shards

    random = np.random.default_rng(0)
    documents = [[1, *(4 + random.zipf(1.5, size) % 250), 2] for size in random.integers(8, 128, 500)]
    write_shards(folder, {"random": documents}, vocabulary=256, context=128)


def check_resume(scratch: Path, gpus: list[int]) -> bool:
    """Kills a rank of a real run, and compares the steps that are trained twice."""
    from mallam import runlog
    from mallam.config import RunConfig
    from mallam.pretrain.drill.faults import train_here

    run_dir = scratch / "run"
    if (ROOT / BUNDLED_SHARDS).is_dir():
        shutil.copytree(ROOT / BUNDLED_SHARDS, run_dir / "shards")
    else:
        write_random_shards(run_dir / "shards")
    workers = len(gpus) or 2
    train = {"steps": _END, "global_batch": 2 * workers, "workers": workers, "launcher": "local", "heldout_every": 0}
    config = RunConfig(
        run_dir=run_dir,
        model={"preset": "mallam-125m", "layers": 2} if gpus else _TOY,
        train=train | {"device": "gpu" if gpus else "cpu", "webhook_env": ""},
        checkpoint={"every_steps": _SAVE, "every_minutes": None},
        wandb={"mode": "disabled"},
    )
    with (scratch / "resume.log").open("w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        train_here(config, [("kill", _KILL)])
    rows = runlog.read_metrics(run_dir)
    first, again = (
        {row["step"]: row["loss"] for row in rows if row["attempt"] == rows[end]["attempt"]} for end in (0, -1)
    )
    steps = range(_SAVE + 1, _KILL)
    resumed = min(again) == steps[0] and max(again) == _END
    difference = max(abs(again.get(step, 0) / first[step] - 1) for step in steps)
    # Flash attention's backward pass adds in no fixed order, so on a GPU only the first step must be exact.
    return _report(
        resumed and again[steps[0]] == first[steps[0]] and difference <= (1e-3 if gpus else 0),
        f"A rank of {workers} was killed at step {_KILL}, and training resumed at step {min(again)}; "
        f"the repeated losses differ by {difference:.2g}",
    )


def check_speed(scratch: Path, gpus: list[int]) -> bool:
    setup = Setup("ours", _TOY, 64, workers=2, rows=2, profiled=True)
    if gpus:
        rows = 24 if min(gpus) > 70e9 else 4
        setup = Setup("ours", "mallam-1.1b", 4096, len(gpus), rows, warm_steps=2, timed_steps=3, profiled=True)
    setup = replace(setup, train={"optimizer": "adamw"})
    ours = timed_run(setup, scratch)
    name = f"The {'1.1B' if gpus else 'toy'} step, {setup.workers} workers x {setup.rows} x {setup.context} tokens"
    heading = "Its costliest kernels:" if ours.kernel_seconds else "The profiler recorded no kernel: check CUPTI."
    _report(True, f"{name}: {_speed(ours)}. {heading}")
    total = sum(ours.kernel_seconds.values())
    for kernel, seconds in Counter(ours.kernel_seconds).most_common(10):
        print(f"{'':16}{seconds / total:4.0%}  {kernel[:100]}", flush=True)
    try:
        original = timed_run(replace(setup, kind="original", warm_steps=1, timed_steps=2, profiled=False), scratch)
    except subprocess.CalledProcessError:  # it is only the yardstick, and on a GPU needs nvcc to build its optimizer
        _report(None if gpus else False, "The original's set-up could not run here: see above.")
        return bool(gpus)
    ratio = ours.tokens_per_second / original.tokens_per_second
    return _report(True, f"The original's set-up: {_speed(original)}. Ours is {ratio:.2f} times as fast.")


def _speed(result: Result) -> str:
    mfu = "unknown" if result.mfu is None else f"{result.mfu:.1%}"
    return f"{result.tokens_per_second:,.0f} tokens/s, MFU {mfu}, peak memory {result.peak_bytes / 2**30:.1f} GiB"


def _run_parts(names: str, scratch: str, gpus: str) -> None:
    checks = {"widths": check_widths, "families": check_families, "resume": check_resume, "speed": check_speed}
    passed = [checks[name](Path(scratch), json.loads(gpus)) for name in names.split(",")]
    if "RANK" in os.environ:
        import torch.distributed as dist

        dist.barrier()
    os._exit(0 if all(passed) else 1)  # gloo's threads can abort an orderly exit


if __name__ == "__main__":
    sys.exit(_run_parts(*sys.argv[1:]) if sys.argv[1:] else main())
