"""The GPU path's code on a CPU: flash attention with a plain stand-in for its kernel, and torch.compile."""

import functools
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.nn.attention import varlen

from mallam.pretrain.engine import core, tuning

from .helpers import against_stock, documents, make_engine, packed


def _kernel(query, key, value, starts, key_starts, longest, longest_key, *unused, **options):
    """What aten's flash attention computes, with the conditions that it sets."""
    assert starts.dtype == torch.int32 and torch.equal(starts, key_starts)
    assert query.shape[-1] % 8 == 0 and starts[-1] == len(query) and starts.diff().max() <= longest
    return _attend(query, key, value, starts, options), torch.zeros(query.shape[1], len(query)), *torch.empty(3, 0)


def _attend(query, key, value, starts, options):
    allowed = torch.zeros(len(query), len(query), dtype=torch.bool)
    for start, stop in pairwise(starts.tolist()):
        allowed[start:stop, start:stop] = True
    allowed.tril_(options["window_size_right"])
    if options["window_size_left"] >= 0:
        allowed.triu_(-options["window_size_left"])
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, allowed, scale=options["scale"], enable_gqa=True
    )
    return output.transpose(0, 1).contiguous()


def _kernel_backward(slope, query, key, value, output, lse, starts, *unused, **options):
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set() - torch._C.DispatchKeySet(keys.AutogradCPU)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        inputs = [tensor.detach().clone().requires_grad_() for tensor in (query, key, value)]
        gradients = torch.autograd.grad(_attend(*inputs, starts, options), inputs, slope)
    return tuple(gradient.contiguous() for gradient in gradients)


_ATEN = torch.library.Library("aten", "IMPL")
_ATEN.impl("_flash_attention_forward", _kernel, "CPU")
_ATEN.impl("_flash_attention_backward", _kernel_backward, "CPU")


def _with_flash(model=None, **train):
    def choose(*arguments):
        return replace(tuning.choose_tuning(*arguments), attention="flash")

    with (
        mock.patch.object(core, "choose_tuning", choose),
        mock.patch.object(varlen, "_should_use_cudnn", lambda index: False),
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend="aot_eager")),
    ):
        return against_stock(model, **train)


def probe_flash(folder):
    return [_with_flash(), _with_flash({"sliding_window": 5})]


def probe_compiled(folder):
    errors = [_with_flash({"layers": 3}, compile=True, micro_batch=1, loss_chunk=64, z_loss=0.01)]
    graphs, breaks = counters["stats"]["unique_graphs"], list(counters["graph_break"])
    errors.append(_with_flash({"layers": 3}, compile=True, micro_batch=1, activation_checkpointing=True))
    return {"errors": errors, "graphs": graphs, "breaks": breaks}


def probe_many_engines(folder):
    graphs, full = [], ""
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend="eager")):
        with mock.patch("mallam.pretrain.engine.model._MOST_GRAPHS", 1):
            for width in (12, 18, 24):
                counters.clear()
                engine = make_engine({"hidden_size": width, "layers": 1}, compile=True, loss_chunk=64)
                engine.gradients(packed(documents(0, rows=1)))
                engine.discard()
                graphs.append(counters["stats"]["unique_graphs"])
        try:
            engine.gradients(packed(documents(0, rows=2)))
        except Exception as error:
            full = str(error)
    return {"graphs": graphs, "full": full}
