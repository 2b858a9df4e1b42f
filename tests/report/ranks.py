"""Entries for ranks that are slow in one way, or that note what they were served."""

import json
import os
import statistics
import time

from mallam.pretrain.engine import Engine
from mallam.pretrain.loop import Trainer, run_rank
from mallam.shards import Rows


def _delay(owner, name, seconds):
    function = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (time.sleep(seconds), function(*arguments))[1])


def slow_second_rank(job, rank):
    if os.environ["RANK"] == "1":
        _delay(Engine, "gradients", 0.4)
    return run_rank(job, rank)


def slow_loader(job, rank):
    """A batch takes several steps' time however busy the machine is, so prefetching cannot hide it."""
    gradients, batch, seconds = Engine.gradients, Rows.batch, [0.1]

    def timed(*arguments):
        began, result = time.monotonic(), gradients(*arguments)
        seconds.append(time.monotonic() - began)
        return result

    Engine.gradients = timed
    Rows.batch = lambda rows: (time.sleep(0.3 + 3 * statistics.median(seconds)), batch(rows))[1]
    return run_rank(job, rank)


def noting_tokens(job, rank):
    next_batch = Trainer.next_batch

    def noting(trainer, step):
        batch = next_batch(trainer, step)
        path = job.task.config.run_dir / f"served-{job.fence.attempt}-{step}-{os.environ['RANK']}"
        path.write_text(json.dumps(batch.input_ids.tolist()))
        return batch

    Trainer.next_batch = noting
    return run_rank(job, rank)
