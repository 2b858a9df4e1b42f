"""Tiny engines, packed batches, and stock Mistral as the reference."""

import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from mallam.config.run import RunConfig
from mallam.pretrain.engine import Engine
from mallam.pretrain.engine.device import from_all_ranks

VOCAB, CONTEXT = 101, 24
# No size divides by four, so that shares are padded; heads share keys.
SHAPE = {"hidden_size": 30, "intermediate_size": 47, "layers": 2, "heads": 3, "kv_heads": 1}


def make_engine(model=None, run_dir=None, seed=0, vocab_size=VOCAB, context=CONTEXT, **train):
    model = model if model and "init_from" in model else SHAPE | (model or {})
    train = {"micro_batch": 2, "global_batch": 5, "loss_chunk": 16, "optimizer": "adamw"} | train
    config = RunConfig(run_dir=run_dir or tempfile.gettempdir(), seed=seed, model=model, train=train)
    return Engine(config, vocab_size=vocab_size, context=context)


def documents(seed, rows=5):
    """For each row, documents of unequal length that leave some padding."""
    random = np.random.default_rng(seed)
    return [
        [random.integers(4, VOCAB, size) for size in random.integers(1, CONTEXT // count + 1, count)]
        for count in [1 + (row + seed) % 3 for row in range(rows)]
    ]


def packed(rows):
    ids, positions = np.zeros((2, len(rows), CONTEXT), np.int64)
    labels = np.full_like(ids, -100)
    for row, row_documents in enumerate(rows):
        start = 0
        for document in row_documents:
            stop = start + len(document)
            ids[row, start:stop], positions[row, start:stop] = document, range(len(document))
            labels[row, start + 1 : stop] = document[1:]
            start = stop
    return SimpleNamespace(input_ids=ids, position_ids=positions, labels=labels)


def my_batch(seed):
    return packed(documents(seed)[dist.get_rank() :: dist.get_world_size()])


def train_steps(engine, seeds, lr=0.01):
    figures = []
    for seed in seeds:
        result = engine.gradients(my_batch(seed))
        engine.apply(lr)
        figures.append((result.loss, result.grad_norm))
    return figures


def whole(slices):
    """All ranks' slices joined. An element that no rank holds stays NaN."""
    tensors = {}
    for held in from_all_ranks([part._replace(tensor=part.tensor.cpu().clone()) for part in slices]):
        for name, shape, start, part in held:
            tensor = tensors.setdefault(name, torch.full(shape, torch.nan))
            tensor.view(-1)[start : start + len(part)] = part
    return tensors


def reader(state):
    return lambda name, start, stop: state[name].flatten()[start:stop]


def stock_model(config, state):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | {"pad_token_id": None}))
    for name, parameter in model.named_parameters():
        parameter.data.copy_(state[name])
    return model


def stock_loss(model, rows, z_loss=0.0):
    """The mean loss of the documents taken one by one. Its gradients are left in the model."""
    alone = [torch.tensor(document)[None] for row in rows for document in row if len(document) > 1]
    tokens = sum(ids.shape[1] - 1 for ids in alone)
    total = 0.0
    model.zero_grad()
    for ids in alone:
        output = model(input_ids=ids, labels=ids)
        loss = output.loss * (ids.shape[1] - 1) / tokens
        (loss + z_loss * output.logits[0, :-1].logsumexp(-1).square().sum() / tokens).backward()
        total += loss.item()
    return total


def gradients_of(engine):
    return whole(engine._zero.gradients())


def relative_error(found, wanted):
    """The worst tensor's error, as a share of its norm."""
    assert wanted
    errors = [(found[name] - tensor).norm() / tensor.norm() for name, tensor in wanted.items()]
    return torch.stack(errors).max().item()


def against_stock(model=None, **train):
    """After two updates, a dropped step and an evaluation, so that anything stale would show."""
    engine = make_engine(model, **train)
    train_steps(engine, [5, 6])
    engine.gradients(my_batch(9))
    engine.discard()
    held_out, tokens = engine.evaluate(my_batch(1))
    stock = stock_model(engine.model_config, whole(engine.state()))
    loss = stock_loss(stock, documents(1), train.get("z_loss", 0.0))
    wanted = {name: parameter.grad for name, parameter in stock.named_parameters()}
    result = engine.gradients(my_batch(1))
    norm = torch.nn.utils.get_total_norm(wanted.values()).item()
    return {
        "loss": abs(result.loss / loss - 1),
        "evaluation": abs(held_out / tokens / loss - 1),
        "norm": abs(result.grad_norm / norm - 1),
        "gradients": relative_error(gradients_of(engine), wanted),
    }
