"""A run small enough to train in a second, and ways to look at what it did."""

import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml

from mallam import runlog
from mallam.config import load_config
from mallam.pretrain import stage
from mallam.pretrain.checkpoints import Reader, find_checkpoint, list_checkpoints
from mallam.pretrain.launch.rank import Task
from mallam.shards import write_shards
from tests.conftest import MALLAM, wait_until

VOCABULARY, CONTEXT = 64, 32
ROOT = Path(__file__).parents[2]


def documents(seed, count):
    """Each token mostly follows from the last, so there is something to learn."""
    random, made = np.random.default_rng(seed), []
    for length in random.integers(5, 50, count):
        tokens = [int(random.integers(4, VOCABULARY))]
        for jump in random.integers(0, 3, length):
            tokens.append(4 + (7 * tokens[-1] + int(jump)) % (VOCABULARY - 4))
        made.append([1, *tokens, 2])
    return made


def write_data(folder, names=("a", "b")):
    sources = {name: documents(ord(name), 120) for name in names}
    held_out = {name: {"ms": documents(1000 + ord(name), 6)} for name in names}
    write_shards(folder / "shards", sources, vocabulary=VOCABULARY, context=CONTEXT, held_out=held_out)
    return folder


class Run:
    def __init__(self, folder, data_dir, **overrides):
        """Overrides are dotted keys with `__` for the dot."""
        folder.mkdir(parents=True, exist_ok=True)
        self.dir, self.file = folder, folder / "run.yaml"
        train = {"steps": 12, "global_batch": 5, "workers": 2, "launcher": "local", "device": "cpu"}
        train |= {"optimizer": "adamw", "lr": 0.003, "warmup_steps": 4, "micro_batch": 8, "heldout_every": 0}
        self.values = {
            "run_dir": ".",
            "data_dir": str(data_dir),
            "model": {"hidden_size": 32, "intermediate_size": 50, "layers": 1, "heads": 2},
            "train": train,
            "checkpoint": {"every_steps": 4, "patience_seconds": 0.2},
            "wandb": {"mode": "disabled"},
        }
        self.set(**overrides)

    def set(self, **overrides):
        for dotted, value in overrides.items():
            *sections, key = dotted.split("__")
            place = self.values
            for section in sections:
                place = place.setdefault(section, {})
            place[key] = value
        self.file.write_text(yaml.safe_dump(self.values))
        return self

    @property
    def config(self):
        return load_config(self.file)

    def train(self, *mishaps, **options):
        """In this process. Each mishap is a function of mishaps.py with its arguments."""
        if mishaps:
            (self.dir / "mishaps.json").write_text(json.dumps(mishaps))
            stage.launch(Task(self.config, entry="tests.pretrain.mishaps:work"))
        else:
            stage.check(self.config)
            stage.run(self.config, **options)
        return self

    def copy(self, folder, **overrides):
        shutil.copytree(self.dir, folder, dirs_exist_ok=True)
        twin = Run(folder, self.values["data_dir"])
        twin.values = copy.deepcopy(self.values)
        return twin.set(**overrides)

    @property
    def saved(self):
        return [checkpoint.name for checkpoint in list_checkpoints(self.dir)]

    @contextlib.contextmanager
    def started(self, *arguments, command=MALLAM, **options):
        """`mallam train` as a process of its own."""
        with (self.dir / "output").open("a") as output:
            line = [*command, "train", "-c", str(self.file), *arguments]
            process = subprocess.Popen(line, stdout=output, stderr=output, **options)
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            print(self.output)

    def started_with(self, *mishaps, before=(sys.executable,), env=None):
        """The same, with mishaps. `before` is what runs the module: Python, or torchrun."""
        (self.dir / "mishaps.json").write_text(json.dumps(mishaps))
        env = env or os.environ
        env = {**env, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))}
        return self.started(command=[*before, "-m", "tests.pretrain.mishaps"], env=env)

    @property
    def output(self):
        return (self.dir / "output").read_text()

    def events(self, kind):
        return [event for event in runlog.read_events(self.dir) if event["event"] == kind]

    @property
    def rows(self):
        return runlog.standing(runlog.read_metrics(self.dir), runlog.read_events(self.dir))

    @property
    def losses(self):
        return [row["loss"] for row in self.rows]

    def reach(self, step, process, attempt=1):
        def reached():
            assert process.poll() is None, self.output
            last = runlog.read_tail(runlog.folder(self.dir) / runlog.METRICS, 1)
            return last and last[0]["step"] >= step and last[0]["attempt"] >= attempt

        wait_until(reached, 300)

    def pid(self, rank):
        return self.events("start")[-1]["ranks"][rank]["pid"]

    def tensors(self, step=None):
        checkpoint = find_checkpoint(self.dir, step)
        reader = Reader(checkpoint)
        return {name: reader.read(name, 0, int(np.prod(shape))) for name, shape in checkpoint.shapes.items()}

    def assert_same_as(self, other):
        assert self.losses == other.losses
        assert [row["lr"] for row in self.rows] == [row["lr"] for row in other.rows]
        assert [row["samples"] for row in self.rows] == [row["samples"] for row in other.rows]
        ours, theirs = self.tensors(), other.tensors()
        assert ours.keys() == theirs.keys()
        assert all(ours[name].tobytes() == theirs[name].tobytes() for name in ours)
