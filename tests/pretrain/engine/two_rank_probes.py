"""What two ranks measure for test_engine.py."""

import gc
import json
import time
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist

from mallam.errors import RunError, UserError
from mallam.pretrain.engine import Engine
from mallam.pretrain.engine.device import from_all_ranks
from mallam.pretrain.engine.estimates import estimate_memory

from . import helpers
from .cases import PATHS, RESUMES
from .helpers import documents, make_engine, my_batch, packed, reader, relative_error, train_steps, whole


def probe_paths(folder):
    return {name: helpers.against_stock(**settings) for name, settings in PATHS.items()}


def probe_start(folder):
    engine = make_engine({"hidden_size": 96, "intermediate_size": 200}, vocab_size=1500)
    weights = {name: tensor for name, tensor in whole(engine.state()).items() if "optimizer" not in name}
    held = [engine.residency()]
    train_steps(engine, [0, 1, 2])
    held.append(engine.residency())
    engine.evaluate(my_batch(0))
    spread = {name: (tensor.mean().item(), tensor.std().item()) for name, tensor in weights.items()}
    return {"held": [*held, engine.residency()], "spread": spread, "zero": type(engine._zero.engine.optimizer).__name__}


def probe_isolation(folder):
    """The loss of a row's second document, as its first changes."""
    losses = {}
    for attention in ("sdpa", "split"):
        engine = make_engine({"init_std": 0.3}, attention=attention)
        for first in ([5, 6, 7, 8], [50, 60, 70, 80]):
            for apart in (True, False):
                batch = packed([[first, [9, 10, 11]] if apart else [[*first, 9, 10, 11]]])
                batch.labels[:, :5] = -100
                losses.setdefault((attention, apart), []).append(engine.evaluate(batch)[0])
    return losses


def probe_splits(folder):
    rows, rank, results = documents(3), dist.get_rank(), []
    for mine, micro_batch in [(rows[rank::2], 3), (rows[rank::2], 1), (rows if rank else [], 2)]:
        engine = make_engine(micro_batch=micro_batch)
        results.append((engine.gradients(packed(mine)), helpers.gradients_of(engine)))
    engine.discard()
    errors = [relative_error(gradients, results[0][1]) for _, gradients in results]
    return {"steps": [result for result, _ in results], "errors": errors, "empty": engine.gradients(packed([]))}


def probe_updates(folder):
    """Three clipped updates, beside torch's own optimizers on stock Mistral."""
    return {
        "adamw": _against_torch("adamw"),
        "unfused": _against_torch("adamw", fused_optimizer=False),
        "muon": _against_torch("muon"),
    }


def _against_torch(optimizer, **train):
    engine = make_engine(optimizer=optimizer, clip=0.5, weight_decay=0.3, eps=1e-4, **train)
    first = whole(engine.state())
    stock = helpers.stock_model(engine.model_config, first)
    named = dict(stock.named_parameters())
    by_muon = [name for name in named if "_proj" in name and optimizer == "muon"]
    embedding = {"lr": 0.04, "weight_decay": 0.3 / 4} if by_muon else {}
    groups = [
        {"params": [parameter], "weight_decay": 0.0 if "norm" in name else 0.3} | (embedding if "embed" in name else {})
        for name, parameter in named.items()
        if name not in by_muon
    ]
    references = [torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-4)]
    if by_muon:
        matrices = [named[name] for name in by_muon]
        references.append(torch.optim.Muon(matrices, 0.01, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"))
    norms = []
    for seed in range(3):
        helpers.stock_loss(stock, documents(seed))
        norms.append(torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5).item())
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # its Muon in fp32, as ours is
            for reference in references:
                reference.step()
    figures, last = train_steps(engine, range(3)), whole(engine.state())
    moved = {name: last[name] - first[name] for name in named}
    error = relative_error(moved, {name: named[name].detach() - first[name] for name in named})
    return {"error": error, "norms": [norm for _, norm in figures], "wanted_norms": norms}


def probe_resumes(folder):
    found = {}
    for name, settings in RESUMES.items():
        engine = make_engine(**settings)
        first = whole(engine.state())
        train_steps(engine, [0, 1])
        saved = whole(engine.state())
        unbroken = train_steps(engine, [2, 3, 4])
        engine.gradients(my_batch(8))
        engine.load_state(reader(saved))
        fresh = make_engine(seed=1, **settings)
        fresh.load_state(reader(saved))
        rolled_back, resumed = train_steps(engine, [2, 3, 4]), train_steps(fresh, [2, 3, 4])
        found[name] = {"unbroken": unbroken, "rolled_back": rolled_back, "resumed": resumed}
        if dist.get_rank() == 0:
            torch.save({"first": first, "saved": saved}, folder.parent / f"{name}.pt")
    return found


def probe_not_finite(folder):
    found = {}
    for stage in (2, 3):
        clean, engine = (make_engine(optimizer="muon", zero_stage=stage) for _ in range(2))
        poison = engine._zero.engine.module.model.norm.register_forward_hook(
            lambda module, inputs, output: output * (torch.nan if dist.get_rank() else 1.0)
        )
        spoilt = engine.gradients(my_batch(0))
        engine.apply(0.01)
        poison.remove()
        found[stage] = (spoilt.grad_norm, train_steps(engine, [1, 2]), train_steps(clean, [1, 2]))
    return found


def probe_timings(folder):
    engine = make_engine(optimizer="muon", micro_batch=3)
    train_steps(engine, [0, 1])
    engine.evaluate(my_batch(0))
    engine.timings()
    engine._zero.engine.module.model.norm.register_forward_hook(lambda *_: time.sleep(0.5 * dist.get_rank()))
    train_steps(engine, [2])
    return json.loads(json.dumps([engine.timings(), engine.timings(), engine.residency()]))


def probe_auto(folder):
    first = make_engine(run_dir=folder, micro_batch="auto")
    untouched = train_steps(first, [0, 1]) == train_steps(make_engine(micro_batch=first.micro_batch), [0, 1])
    path = folder / "train" / "fit.json"
    record = json.loads(path.read_text())
    from_all_ranks(None)
    if dist.get_rank() == 0:
        path.write_text(path.read_text().replace('"micro_batch": 3', '"micro_batch": 2'))
    with mock.patch.object(Engine, "_trial", side_effect=AssertionError("tried again")):
        resumed = make_engine(run_dir=folder, micro_batch="auto")
        resized = make_engine(run_dir=folder, micro_batch="auto", global_batch=8)
    sizes = (first.micro_batch, resumed.micro_batch, resized.micro_batch)
    return {"sizes": sizes, "record": record, "untouched": untouched}


def probe_too_full(folder):
    """One row is as estimated, but more than three fill the device."""
    tried = []

    def trial(engine, rows):
        tried.append(rows)
        engine._tuning = replace(engine._tuning, micro_batch=rows)
        return engine._job.device.memory if rows > 3 else estimate_memory(engine._job, engine._tuning).total

    with mock.patch.object(Engine, "_trial", trial):
        return make_engine(run_dir=folder / "full", micro_batch="auto", global_batch=16).micro_batch, tried


def probe_out_of_memory(folder):
    """Each start runs out of memory at its first pass."""

    def start(**train):
        dist.barrier()
        engine = make_engine(run_dir=folder / "oom", global_batch=8, **train)
        dist.barrier()
        engine._zero.engine.module.register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
        return _refusal(lambda: engine.gradients(my_batch(0)))

    return [start(), *(start(micro_batch="auto") for _ in range(4))]


def probe_closed(folder):
    def tensors():
        gc.collect()
        return sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects())

    leaked = []
    for stage in (1, 3):
        before = tensors()
        engine = make_engine(zero_stage=stage, optimizer="muon", overlap_communication=True)
        train_steps(engine, [0])
        engine.close()
        leaked.append(tensors() - before)
    return leaked


def probe_sums(folder):
    """Whether the gradients of one pass hold values that bf16 cannot."""
    finer = {}
    for precision in ("auto", "bf16"):
        engine = make_engine(precision="bf16", reduce_precision=precision, micro_batch=3)
        engine.gradients(my_batch(0))
        summed = helpers.gradients_of(engine)["lm_head.weight"]
        finer[precision] = not torch.equal(summed, summed.bfloat16().float())
    return finer


def _refusal(action):
    try:
        action()
    except (UserError, RunError) as error:
        return f"{type(error).__name__}: {error}"
    return None
