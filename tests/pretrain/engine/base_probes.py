"""Two ranks continue a tiny random model of each family."""

import torch.distributed as dist

from .cases import BASES, save_base
from .helpers import against_stock, documents, make_engine, reader, stock_loss, train_steps, whole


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
