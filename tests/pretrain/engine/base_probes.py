"""Two ranks continue a tiny random model of each family."""

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models

from .cases import BASES, WARMUPS, save_base
from .helpers import VOCAB, against_stock, documents, make_engine, reader, stock_loss, train_steps, whole


def probe_continued(folder):
    found = {}
    for name in BASES:
        stock = save_base(name, folder / name)  # only rank 0 writes
        dist.barrier()
        base = {"init_from": folder / name}
        engine = make_engine(base, attention="split")
        first = stock_loss(stock, documents(1)), train_steps(engine, [1])[0][0]
        saved, unbroken = whole(engine.state()), train_steps(engine, [2])
        engine.load_state(reader(saved))
        found[name] = {
            "first": first,
            "resumed": train_steps(engine, [2]) == unbroken,
            "parameters": (engine.residency()["total_parameters"], stock.num_parameters()),
            "errors": against_stock(base, optimizer="muon"),
        }
    return found


def probe_warmup(folder):
    found = {}
    for name, (family, rows, train) in WARMUPS.items():
        base = folder / f"grown-{family}"
        save_base(family, base, rows)
        if dist.get_rank() == 0:
            for place, size in ((base, 40), (folder / "tokenizer", VOCAB)):
                place.mkdir(exist_ok=True)
                Tokenizer(models.BPE({chr(256 + id): id for id in range(size)}, [])).save(str(place / "tokenizer.json"))
        dist.barrier()
        engine = make_engine({"init_from": base}, folder, embedding_warmup_steps=2, warmup_steps=2, **train)
        first, losses = whole(engine.state()), train_steps(engine, [1], 0.001)
        saved = whole(engine.state())
        losses += train_steps(engine, [1], 0.001)
        warm = whole(engine.state())
        losses += train_steps(engine, [1, 1], 0.001)
        last = whole(engine.state())
        engine.load_state(reader(saved))
        resumed = train_steps(engine, [1, 1, 1], 0.001) == losses[1:]
        weights = [key for key in first if not key.startswith("optimizer.")]
        moved = {key: (warm[key] != first[key]).view(len(warm[key]), -1).any(1).nonzero() for key in weights}
        found[name] = {
            "moved": {key: [rows.min().item(), rows.max().item()] for key, rows in moved.items() if len(rows)},
            "first_move": max((saved[key] - first[key]).abs().max().item() for key in weights),
            "still": [key for key in weights if torch.equal(last[key][:40], first[key][:40])],
            "losses": [loss for loss, _ in losses],
            "resumed": resumed and all(torch.equal(last[key], value) for key, value in whole(engine.state()).items()),
        }
    return found
