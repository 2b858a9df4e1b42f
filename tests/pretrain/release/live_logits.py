"""`python -m ...live_logits RUN_FILE...` trains each run, and saves the logits that its live engine ends with."""

import multiprocessing
import os
import socket
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed  # noqa: F401  (imported once, before the ranks are forked)
import torch

from mallam.config import load_config
from mallam.pretrain import stage
from mallam.pretrain.engine.core import Engine
from mallam.pretrain.engine.kernels import LossHead
from mallam.shards import Batch


def probe():
    ids = torch.arange(10, 250, 6)[None]
    return Batch(ids, torch.arange(ids.shape[1])[None], torch.cat([torch.tensor([[-100]]), ids[:, 1:]], dim=1))


def train_as(rank, config, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(config.train.workers.max))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    evaluate, forward, logits = Engine.token_losses, LossHead.forward, []

    def recording(head, hidden, targets):
        logits[:] = [hidden[targets != -100] @ head.weight.T]  # only here is the weight gathered
        return forward(head, hidden, targets)

    def probing(engine, batch):
        padding = config.pack.context - probe().input_ids.shape[1]
        filled = zip(probe(), (0, 0, -100), strict=True)
        evaluate(engine, Batch(*(torch.nn.functional.pad(part, (0, padding), value=fill) for part, fill in filled)))
        torch.save(logits[0].detach(), config.run_dir / f"logits-{rank}.pt")
        return evaluate(engine, batch)

    Engine.token_losses, LossHead.forward = probing, recording
    stage.run(config)


def main():
    for file in sys.argv[1:]:
        config = load_config(file)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=train_as, args=(n, config, port)) for n in range(config.train.workers.max)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert not any(process.exitcode for process in ranks)


if __name__ == "__main__":
    main()
