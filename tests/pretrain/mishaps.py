"""A rank's entry for tests. Each function here arranges one mishap in the rank's own process."""

import errno
import gc
import json
import os
import signal
import sys
import time
from types import SimpleNamespace

from mallam.config import load_config
from mallam.pretrain import cap, loop, stage
from mallam.pretrain.checkpoints import rank_file
from mallam.pretrain.engine import Engine
from mallam.pretrain.launch.rank import Task
from mallam.pretrain.loop import Trainer, run_rank


def work(job, rank):
    for name, *arguments in json.loads((job.task.config.run_dir / "mishaps.json").read_text()):
        globals()[name](job, *arguments)
    return run_rank(job, rank)


def _is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def _before_each_step(act):
    next_batch = Trainer.next_batch

    def wrapped(trainer, step):
        act(trainer, step)
        return next_batch(trainer, step)

    Trainer.next_batch = wrapped


def _once(job, name):
    marker = job.task.config.run_dir / f"{name}-{os.environ['RANK']}"
    first = not marker.exists()
    marker.touch()
    return first


def signal_at(job, name, step, attempts):
    def act(trainer, now):
        if now == step and job.fence.attempt in attempts and _is_last_rank():
            trainer.saver.wait()
            os.kill(os.getpid(), signal.Signals[name])

    _before_each_step(act)


def killed_once_at(job, step, rank):
    def act(trainer, now):
        if now == step and trainer.group.rank == rank and _once(job, f"killed-{step}"):
            trainer.saver.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    _before_each_step(act)


def held_at(job, step, until_file):
    def act(trainer, now):
        while now == step and not (job.task.config.run_dir / until_file).exists():
            trainer.rank.tick()
            time.sleep(0.05)

    _before_each_step(act)


def note_live_engines(job, step):
    def act(trainer, now):
        if now == step:
            gc.collect()
            count = sum(type(each).__name__.startswith("DeepSpeedZeroOptimizer") for each in gc.get_objects())
            (job.task.config.run_dir / f"engines-{job.fence.attempt}").write_text(str(count))

    _before_each_step(act)


def note_gpus(job):
    note = [os.environ["LOCAL_RANK"], ",".join(sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(",")))]
    (job.task.config.run_dir / f"gpus-{os.environ['RANK']}").write_text(json.dumps(note))
    while sum(bool(path.read_text()) for path in job.task.config.run_dir.glob("gpus-*")) < 2:
        time.sleep(0.05)  # the first rank to fail ends the other


def as_a_later_release(job):
    """Every `auto` of the recipe comes to another value."""
    from mallam.pretrain.engine import recipe

    recipe._usual_rate, recipe.DECAY_SHARE, recipe.MUON_BELOW = lambda *_, **__: 0.05, 0.1, 0


def cap_allows(job, steps):
    """Whatever the clock says, there is room for exactly this many steps in all."""
    choose = loop.choose_last_step
    loop.choose_last_step = lambda recipe, step, last, _, changed: choose(recipe, step, last, steps - step, changed)


def steps_take(job, seconds):
    """By the cap's clock alone, so that no test waits."""
    steps = []
    cap.time, cap.median = SimpleNamespace(monotonic=lambda: sum(steps), time=time.time), lambda _: seconds
    _before_each_step(lambda *_: steps.append(seconds))


def slow_link(job, seconds):
    from torch.distributed import distributed_c10d

    from mallam.pretrain import logs

    reduce = distributed_c10d.all_reduce
    sys.modules["torch.distributed"].all_reduce = lambda *a, **k: (time.sleep(seconds), reduce(*a, **k))[1]
    logs._LINK_WINDOW_S = 0


def evicted_at_each_first_step(job, times):
    def act(trainer, step):
        if job.fence.attempt <= times and _is_last_rank():
            os.kill(os.getpid(), signal.SIGTERM)

    _before_each_step(act)


def crash_at(job, step):
    def act(trainer, now):
        if now == step and _is_last_rank():
            raise ValueError(f"a bug in process {os.getpid()} that mentions a checkpoint")

    _before_each_step(act)


def hang_at(job, step):
    _before_each_step(lambda _, now: now == step and _is_last_rank() and _once(job, "hang") and time.sleep(3600))


def not_finite_at(job, steps):
    """The loss and gradients of these steps are really NaN."""

    def act(trainer, step):
        if step in steps and _is_last_rank():
            network = trainer.engine._zero.engine.module
            hook = network.register_forward_hook(lambda _, __, loss: (hook.remove(), loss * float("nan"))[1])

    _before_each_step(act)


def wild_update_at(job, step, rate, always=False):
    def act(trainer, now):
        if now == step and (always or _once(job, "wild")):
            engine = trainer.engine
            engine.apply = lambda _, decay: (Engine.apply(engine, rate, decay), vars(engine).pop("apply"))

    _before_each_step(act)


def note_rates(job):
    apply = Engine.apply

    def noting(engine, lr, weight_decay):
        if engine.rank == 0:
            with (job.task.config.run_dir / "rates").open("a") as file:
                print(lr, file=file)
        apply(engine, lr, weight_decay)

    Engine.apply = noting


def note_tokens(job):
    next_batch = Trainer.next_batch

    def noting(trainer, step):
        batch = next_batch(trainer, step)
        path = job.task.config.run_dir / f"served-{job.fence.attempt}-{step}-{os.environ['RANK']}"
        path.write_text(json.dumps(batch.input_ids.tolist()))
        return batch

    Trainer.next_batch = noting


def slow_writes(job, seconds):
    write = rank_file.write

    def slowly(path, *arguments):
        if _is_last_rank():
            time.sleep(seconds)
            assert not (path.parent / "manifest.json").exists()
        return write(path, *arguments)

    rank_file.write = slowly


def slow_reads(job, bytes_per_second):
    read = rank_file.read

    def slowly(*arguments):
        values, size = read(*arguments)
        time.sleep(size / bytes_per_second)
        return values, size

    rank_file.read = slowly


def disk_full_at(job, step):
    write = rank_file.write

    def until_full(path, *arguments):
        if path.parent.name.startswith(f"step-{step}-") and _is_last_rank():
            path.write_bytes(b"part of it")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, *arguments)

    rank_file.write = until_full


if __name__ == "__main__":  # in place of `mallam train -c FILE`
    stage.launch(Task(load_config(sys.argv[-1]), entry="tests.pretrain.mishaps:work"))
