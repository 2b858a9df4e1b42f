"""Tokenizer.

A vocabulary of 32,000 is trained at the default settings on the real corpus, less every tenth document and all
its copies. Those documents are then encoded by it and by Mistral's own tokenizer (`tokenizer.model.v1`, run by
SentencePiece). A result is our tokens divided by Mistral's. For `add_tokens`, SmolLM2-135M's tokenizer gains 8,000
tokens from the Malay and Tamil of the same training text, and is set against itself on the same unseen documents.

Trainers are timed by CPU on one core, from texts in memory to merges: on that text, and on 200 MB of recombined text,
the default sample's size. rustbpe 0.1.0 is given our split pattern. gigatoken 0.10.0 can only use GPT-2's, which splits
Tamil words, so mallam has its own trainer.
"""

import itertools
import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from mallam.shards import Encoder
from mallam.tokenizer.bpe import SPLIT_PATTERNS

from .harness import MALLAM, ROOT, Bench, Figure, measure, peer_python, run_peer

PEERS = ["mistral", "trainers"]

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
    theirs = run_peer(peer_python("mistral"), "mistral_tokens", texts)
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
        Figure("The whole command's time", usage.wall_seconds, "s", note=size),
        *_trainers(bench, seen, texts, sum(map(len, encoder.encode(unseen["Tamil"])))),
        *_added_tokens(bench, unseen),
    ]


def _trainers(bench: Bench, seen: Path, unseen: Path, tamil_tokens: int) -> Iterator[Figure]:
    pattern, rivals = "|".join(SPLIT_PATTERNS["qwen3.5"]), peer_python("trainers")
    size = 2000 if bench.quick else 32_000  # gigatoken takes minutes if the text runs out of pairs
    for label, source in {"real text": seen, "recombined text": bench.recombined(1 if bench.quick else 200)}.items():
        ours = run_peer(sys.executable, "train_bpe", source, "mallam", size, pattern)["seconds"]
        for name in ("rustbpe", "gigatoken"):
            theirs = run_peer(rivals, "train_bpe", source, name, size, pattern, unseen)
            note = f"{ours:.1f} against {theirs['seconds']:.1f} CPU-seconds"
            yield Figure(f"Training speed against {name}, {label}", theirs["seconds"] / ours, "x", 1, note=note)
    note = f"{tamil_tokens:,} against {theirs['tamil_pieces']:,}"
    what = "Tamil, tokens against the fewest that gigatoken's pattern allows"
    yield Figure(what, tamil_tokens / theirs["tamil_pieces"], "x", note=note)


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
