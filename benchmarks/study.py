"""What the training studies share: a small run on some texts, and `mallam sweep` over it."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

import mallam
from mallam.pretrain.experiments.sweep import sweep
from mallam.shards import open_shards

from .clean import read_rows
from .harness import ROOT, Bench
from .line_plot import Line, line_plot

CONTEXT, BATCH = 128, 8
RELEASED = ("train.weight_decay=0.1", "train.embedding_lr_ratio=1")
"""The defaults of release 0.1.0."""
_TEST_TEXTS, _TEST_CHARACTERS = 60, 1000


def split(path: Path, train_bytes: int) -> tuple[list[str], list[str]]:
    """Draws a file's distinct texts at random: some to train on, and the beginnings of others to score."""
    texts = sorted({row["text"] for row in read_rows(path)})
    random.Random(1).shuffle(texts)
    train, test = [], [texts.pop()[:_TEST_CHARACTERS] for _ in range(_TEST_TEXTS)]
    while train_bytes > 0:
        train.append(texts.pop())
        train_bytes -= len(train[-1].encode())
    return train, test


class Study:
    """A packed run in `folder`. `sections` are those of a run file."""

    def __init__(self, folder: Path, train: Sequence[str], test: Sequence[str], **sections: Any) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        for name, texts in (("train", train), ("test", test)):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        settings = {
            "run_dir": "run",
            "sources": {"text": "train.jsonl"},
            "tokenizer": {"vocab_size": 512},
            "pack": {"context": CONTEXT, "held_out": {"fraction": 0}},
            "model": "tiny",
            "train": {"global_batch": BATCH, "micro_batch": BATCH, "workers": 1, "launcher": "local", "device": "cpu"},
            "checkpoint": {"every_steps": 10_000},
            "wandb": {"mode": "disabled"},
        }
        (folder / "run.yaml").write_text(yaml.safe_dump(settings | sections))
        mallam.run(mallam.load_config(folder / "run.yaml"), until="pack")
        self.counts = open_shards(folder / "run" / "shards").sources["text"].summary.train

    def sweep(self, epochs: Sequence[float], *vary: str) -> dict[float, list[dict[str, Any]]]:
        """Trains two seeds of each setting. Returns compare's variants for each number of epochs, the best first."""
        steps = {each: max(1, round(each * self.counts.samples / BATCH)) for each in epochs}
        axes = [f"train.steps={','.join(map(str, steps.values()))}", *vary]
        sweep(axes, self._folder / "run.yaml", text=[str(self._folder / "test.jsonl")])
        variants = json.loads((self._folder / "run" / "sweep" / "compare.json").read_text())["variants"]
        return {each: [row for row in variants if row["models"][0]["step"] == steps[each]] for each in epochs}


def bits(variant: dict[str, Any]) -> float:
    """The mean over seeds, in bits per byte."""
    return variant["total"]["bits_per_byte"]


def seed_lines(name: str, variants: dict[float, dict[str, Any]]) -> list[Line]:
    """One line for each seed, by epochs."""
    by_seed = zip(*(variant["total"]["seeds"] for variant in variants.values()), strict=True)
    return [Line(name, list(variants), scores) for scores in by_seed]


def write_plot(bench: Bench, name: str, lines: Sequence[Line], x_label: str) -> None:
    folder = bench.scratch if bench.quick else ROOT / "docs"
    (folder / f"{name}.svg").write_text(line_plot(lines, x_label, "Held-out bits per byte"))
