"""Tokenizer.

A vocabulary of 32,000 is trained at the default settings on the real corpus, less every tenth document and all
its copies. Those documents are then encoded by it and by Mistral's own tokenizer (`tokenizer.model.v1`, run by
SentencePiece). A result is our tokens divided by Mistral's. For `add_tokens`, SmolLM2-135M's tokenizer gains 8,000
tokens from the Malay and Tamil of the same training text, and is set against itself on the same unseen documents.
"""

import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from mallam.shards import Encoder

from .harness import MALLAM, ROOT, Bench, Figure, measure, peer_python

PEERS = ["mistral"]

# What is measured, the files that hold it, and the target.
GROUPS = {
    "Malay news": (("ms_news",), 0.46),
    "Tamil": (("ta_",), 0.29),
    "Mandarin": (("zh_",), 1.0),
    "Arabic": (("ar_",), 1.0),
    "Jawi": (("jawi_",), 1.0),
    "English": (("en_",), 1.15),
}


def prepare() -> Path:
    from huggingface_hub import snapshot_download

    folder = ROOT / ".bench" / "smollm2-tokenizer"
    if not (folder / "tokenizer.json").exists():
        snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.txt"], local_dir=folder)
    return folder


def run(bench: Bench) -> list[Figure]:
    seen, unseen = _split(bench)
    usage = measure([*MALLAM, "tokenizer", seen, "--out", bench.scratch / "tokenizer"])
    (texts := bench.scratch / "unseen.json").write_text(json.dumps(unseen))
    theirs = json.loads(measure([peer_python("mistral"), ROOT / "benchmarks/peers/mistral_tokens.py", texts]).stdout)
    encoder, figures, exact = Encoder(bench.scratch / "tokenizer"), [], []
    for name, (_, target) in GROUPS.items():
        encoded = encoder.encode(unseen[name])
        exact += [encoder.decode(ids) == text for ids, text in zip(encoded, unseen[name], strict=True)]
        ours = sum(map(len, encoded))
        note = f"{ours:,} against {theirs[name]:,}"
        figures.append(Figure(f"{name}, tokens against Mistral's", ours / theirs[name], "x", at_most=target, note=note))
    size = f"{seen.stat().st_size / 1e6:.0f} MB of JSONL; peak memory {usage.peak_bytes / 1e6:,.0f} MB"
    return [
        *figures,
        Figure("Documents that make an exact round trip", 100 * sum(exact) / len(exact), "%", at_least=100),
        Figure("Training time", usage.wall_seconds, "s", note=size),
        *_added_tokens(bench, unseen),
    ]


def _added_tokens(bench: Bench, unseen: dict[str, list[str]]) -> Iterator[Figure]:
    with (seen := bench.scratch / "own.jsonl").open("w", encoding="utf-8") as file:
        for _, text in itertools.chain(bench.corpus("ms_*"), bench.corpus("ta_*")):
            if _is_seen(bench, text):
                print(json.dumps({"text": text}, ensure_ascii=False), file=file)
    measure([*MALLAM, "tokenizer", seen, "--use", prepare(), "--add-tokens", 8000, "--out", bench.scratch / "grown"])
    encoders = Encoder(bench.scratch / "grown"), Encoder(prepare())
    for name, target in {"Malay news": 0.58, "Tamil": 0.5, "English": 1}.items():
        ours, theirs = (sum(map(len, encoder.encode(unseen[name]))) for encoder in encoders)
        note = f"{ours:,} against {theirs:,}"
        yield Figure(f"{name}, SmolLM2 with 8,000 added tokens against SmolLM2", ours / theirs, "x", None, target, note)


def _is_seen(bench: Bench, text: str) -> bool:
    tenth = zlib.crc32(text.encode()) % 10
    return tenth == 1 or bool(tenth and not bench.quick)


def _split(bench: Bench) -> tuple[Path, dict[str, list[str]]]:
    unseen: dict[str, list[str]] = {name: [] for name in GROUPS}
    with (seen := bench.scratch / "seen.jsonl").open("w", encoding="utf-8") as file:
        for source, text in bench.corpus():
            tenth = zlib.crc32(text.encode()) % 10
            for name, (prefixes, _) in GROUPS.items():
                if tenth == 0 and source.startswith(prefixes):
                    unseen[name].append(text)
            if _is_seen(bench, text):
                print(json.dumps({"text": text}, ensure_ascii=False), file=file)
    return seen, unseen
