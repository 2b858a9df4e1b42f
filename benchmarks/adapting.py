"""Training from scratch against continuing an open model.

Each model trains for six minutes of one core's CPU time on Malay news, Tamil headlines and stories, and English news
and stories, mixed 2:2:1, in sequences of 128 tokens. The new model is `small` (4,096 tokens in its vocabulary, 32
sequences a step, `embedding_lr_ratio: 1`). The base is SmolLM2-135M (4 sequences a step), as it is and with 8,000 more
tokens. Rates are the defaults, warmed up over 5% of the time, with no warm-up of embeddings. `mallam compare` scores
the openings of 24 unseen documents a language, 21 kB in all. There is one seed, and the base may have seen the stories.
"""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import yaml

from mallam.config import load_config
from mallam.shards import Loader, data_order, run_shards

from .harness import MALLAM, Bench, Figure, measure

BASE = "HuggingFaceTB/SmolLM2-135M"
CPU_SECONDS, SCHEDULE_STEPS, ADDED_TOKENS = 360, 100, 8000
FILES = {"Malay": "ms_news", "Tamil": "ta_*", "English": "en_*"}
MIX = {"Malay": 2, "Tamil": 2, "English": 1}
DOCUMENTS, OPENING_BYTES = 24, 300
MODELS = {  # by folder
    "scratch": "From scratch",
    "continued": "Continued",
    "extended": "Continued with added tokens",
    "base": "The base, untrained",
    "pieces": "With added tokens, untrained",
    "random": "The same with random embeddings",
}


def prepare() -> str:
    from huggingface_hub import snapshot_download

    return str(snapshot_download(BASE, allow_patterns=["*.json", "model.safetensors"]))


def write_texts(bench: Bench) -> None:
    for language, pattern in FILES.items():
        texts = list(dict.fromkeys(text for _, text in bench.corpus(pattern)))[:1500]
        unseen = texts[:: len(texts) // DOCUMENTS][: 2 if bench.quick else DOCUMENTS]
        openings = [text.encode()[:OPENING_BYTES].decode(errors="ignore").rpartition(" ")[0] for text in unseen]
        for name, part in {f"{language}-train": [t for t in texts if t not in unseen], language: openings}.items():
            (bench.scratch / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))


def write_run(bench: Bench, name: str, batch: int, **sections: Any) -> Path:
    """Writes a run file, and makes its shards."""
    train = {"steps": SCHEDULE_STEPS, "warmup_steps": 5, "global_batch": batch, "micro_batch": batch, "mix": MIX}
    train["embedding_lr_ratio"] = 1
    sources = {language: {"path": f"{language}-train.jsonl"} for language in FILES}
    path = bench.scratch / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"sources": sources, "pack": {"context": 128}, "train": train} | sections))
    measure([*MALLAM, "run", "-c", path, "--until", "pack"])
    return path


def train(run_file: Path, out: Path, cpu_seconds: float) -> int:
    """Trains until the CPU time is spent, saves the model in `out`, and returns the tokens that it read."""
    from safetensors.torch import save_file

    from mallam.pretrain.engine import Engine

    config = load_config(run_file)
    shards, size, tokens = run_shards(config), config.train.global_batch, 0
    engine = Engine(config, vocab_size=shards.vocabulary.size, context=shards.context)
    order = data_order(shards, config.train, seed=config.seed, global_batch=size)
    loader = Loader(shards, order, (range(start, start + size) for start in range(0, 10**9, size)))
    began = time.process_time()
    while (spent := time.process_time() - began) < cpu_seconds:
        tokens += engine.gradients(next(loader)).tokens
        engine.apply(engine.learning_rate(1 + int(SCHEDULE_STEPS * spent / cpu_seconds)))
    shutil.copytree(config.data_dir / "tokenizer", out, ignore=shutil.ignore_patterns("manifest.json"))
    (out / "config.json").write_text(json.dumps(engine.model_config))
    weights = {part.name: part.tensor.view(part.shape) for part in engine.state() if "optimizer." not in part.name}
    save_file({name: tensor.clone() for name, tensor in weights.items()}, out / "model.safetensors")
    loader.close()
    engine.close()
    return tokens


def with_random_rows(model: Path, out: Path) -> None:
    """Copies a model, with its added rows drawn from a normal of the old rows' mean and spread in each dimension."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = load_file(shutil.copytree(model, out) / "model.safetensors")
    old, new = weights["model.embed_tokens.weight"].tensor_split([-ADDED_TOKENS])
    new.normal_(generator=torch.Generator().manual_seed(0)).mul_(old.std(0)).add_(old.mean(0))
    save_file(weights, out / "model.safetensors")


def compared(bench: Bench, tokens: dict[str, int]) -> list[Figure]:
    texts = [f"--text={bench.scratch / language}.jsonl" for language in FILES]
    command = [*MALLAM, "compare", *(bench.scratch / folder for folder in MODELS), *texts, "--json"]
    result = json.loads(measure([*command, "--out", bench.scratch / "compare.html"]).stdout)
    rows, figures = {Path(row["name"]).name: row for row in result["variants"]}, []
    for folder, name in MODELS.items():
        notes = [f"{language} {rows[folder]['sources'][language]['bits_per_byte']:.3f}" for language in FILES]
        notes += [f"{tokens[folder]:,} tokens read"] if folder in tokens else []
        figures.append(Figure(name, rows[folder]["total"]["bits_per_byte"], "bits/byte", note=", ".join(notes)))
    return figures


def run(bench: Bench) -> list[Figure]:
    (base := bench.scratch / "base").symlink_to(prepare())
    write_texts(bench)
    model, tokenizer = {"init_from": str(base)}, {"use": str(base)}
    files = {
        "scratch": write_run(bench, "scratch", 32, model="small", tokenizer={"vocab_size": 4096}),
        "continued": write_run(bench, "continued", 4, model=model, tokenizer=tokenizer),
        "extended": write_run(bench, "extended", 4, model=model, tokenizer=tokenizer | {"add_tokens": ADDED_TOKENS}),
    }
    tokens = {
        name: train(file, bench.scratch / name, 1 if bench.quick else CPU_SECONDS) for name, file in files.items()
    }
    train(files["extended"], bench.scratch / "pieces", 0)
    with_random_rows(bench.scratch / "pieces", bench.scratch / "random")
    return compared(bench, tokens)
