"""Four ranks, taken as two nodes of two."""

from collections import Counter
from unittest import mock

import torch.distributed as dist

from mallam.pretrain.engine import zero
from mallam.pretrain.engine.estimates import network_bytes

from .cases import LAYOUTS, hpz
from .helpers import documents, make_engine, my_batch, packed, reader, train_steps, whole


def probe_hpz(folder):
    found = []
    for settings in ({}, hpz(2), hpz(2) | {"activation_checkpointing": True}, hpz(6)):
        engine = make_engine(micro_batch=1, **settings)
        first = whole(engine.state())
        figures = train_steps(engine, [0, 1])
        engine.evaluate(my_batch(0))
        engine.load_state(reader(first))
        found.append(figures + train_steps(engine, [2]))
    return found


def probe_traffic(folder):
    found, real, moved = {}, zero._timed_collective, []

    def counting(timer, kind, call, *args, **kwargs):
        if dist.get_world_size(kwargs.get("group")) == 4:
            size = max(map(zero._bytes_in, (*args, *kwargs.values())))
            moved.append(size * (2 if kind == "all_reduce" else 1) * 3 / 4)
        return real(timer, kind, call, *args, **kwargs)

    for name, settings in LAYOUTS.items():
        with mock.patch.object(zero, "_timed_collective", counting):
            engine = make_engine(precision="bf16", micro_batch=1, global_batch=12, **settings)
        for seed in range(2):  # the first step finds the order of the blocks
            moved.clear()
            engine.gradients(packed(documents(seed, rows=3)))
            engine.apply(0.01)
        found[name] = network_bytes(engine._job, engine._tuning, 2), sum(moved)
    return found


def probe_muon(folder):
    """With partitions of one or two matrices, as a large model on many ranks has few for each rank."""
    engine = make_engine(optimizer="muon", deepspeed={"zero_optimization": {"sub_group_size": 300}})
    return Counter(rank for each in engine._optimizer._orthogonalisers.values() for rank in each.owners.values())
