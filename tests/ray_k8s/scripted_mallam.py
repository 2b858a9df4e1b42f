"""`mallam` with its real keeper and driver, but no Ray and stages that only do as a test says.

A phase appends what happens to `<run_dir>/log`, and ends with the status that is written to `<run_dir>/NAME.exit`.
"""

import contextlib
import signal
import sys
import time
from types import SimpleNamespace

from mallam import cli, pipeline, runlog
from mallam.config import load_config
from mallam.errors import UserError
from mallam.ray_k8s import driver, node

REFUSED_SEED = 13


def _done_file(stage, config):
    if stage in pipeline.DATA_STAGES:
        return config.data_dir / "data.done"
    return config.run_dir / f"{stage}-{config.train.steps}.done"


def _check(config):
    if config.seed == REFUSED_SEED:
        raise UserError("This seed is unlucky.")


def _stage(name):
    return SimpleNamespace(check=_check, why_outdated=lambda c: None if _done_file(name, c).exists() else "new")


def _act_out(name, config):
    def note(text):
        with (config.run_dir / "log").open("a") as log:
            print(text, file=log)

    def save(*_):
        time.sleep(1)
        note("saved")
        sys.exit(75)

    config.run_dir.mkdir(exist_ok=True)
    signal.signal(signal.SIGTERM, save)
    note(f"{name} {config.train.steps}" if name == "train" else name)
    order = config.run_dir / f"{name}.exit"
    while name in ("pack", "train") and not (order.exists() and order.read_text()):
        time.sleep(0.05)
    word = order.read_text() if order.exists() else "0"
    if word == "0":
        _done_file(name, config).touch()
    else:
        order.unlink()
    if (name, word) == ("train", "1"):
        runlog.log_event(config.run_dir, "exit", 1, outcome="gave_up")
    return 0 if word == "stop" else int(word)


def main(command, *arguments):
    if command == "report":
        return 0
    if command != "k8s":
        name = "pack" if command == "run" else command
        return _act_out(name, load_config(arguments[arguments.index("-c") + 1]))
    never_lost = SimpleNamespace(is_lost=lambda: False, turns_out_lost=lambda: False)
    node.joined = lambda *_: contextlib.nullcontext(never_lost)
    pipeline.stage = _stage
    driver.MALLAM = ["mallam"]
    return cli.main([command, *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
