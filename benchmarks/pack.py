"""Packing.

From JSONL to finished shards of 4,096 tokens, with a vocabulary of 32,000, per CPU-second on one core. Ours is the
whole `mallam pack` command, start-up and checksums included. The original's way is a transformers tokenizer called on
batches, Python lists and MDSWriter; it gets the first 20 MB of the same file, and its start-up is left out. The sides
take turns for three rounds, and each one's median counts. gigatoken's encoding and our start-up alone take about what
the target allows. Recombined text has fewer distinct words than new text, which favours an encoder that remembers
words, so the real corpus is given too.
"""

import shutil
import sys
from pathlib import Path
from statistics import median

from mallam.shards import read_catalog
from mallam.shards.catalog import Counts

from .harness import MALLAM, ONE_CORE, Bench, Figure, Usage, measure, memory_ratio, run_peer


def run(bench: Bench) -> list[Figure]:
    small, large, theirs = (5, 20, 1) if bench.quick else (400, 2000, 20)
    corpus = sorted((bench.data / "corpus").glob("*.jsonl.gz"))[: 2 if bench.quick else None]
    measure([*MALLAM, "tokenizer", *corpus, "--out", bench.scratch / "tokenizer"])
    runs, peer_seconds = [], []
    for _ in range(1 if bench.quick else 3):
        runs.append(_pack(bench, [bench.recombined(small)])[0])
        peer_seconds.append(_original_seconds(bench, bench.recombined(theirs)))
    large_run, (real, counts) = _pack(bench, [bench.recombined(large)])[0], _pack(bench, corpus)
    (line := bench.scratch / "line.jsonl").write_text('{"text": "Selamat pagi."}\n')

    def speed(size: int, seconds: float, at_least: float | None) -> Figure:
        rate, peer = size / seconds, theirs / median(peer_seconds)
        note = f"{rate:.0f} against {peer:.2f} MB/s"
        return Figure(f"Speed against the original's way, {size:,} MB", rate / peer, "x", at_least, note=note)

    seconds, padding = median(usage.cpu_seconds for usage in runs), 1 - counts.tokens / (counts.samples * 4096)
    return [
        speed(small, seconds, at_least=50),
        speed(large, large_run.cpu_seconds, at_least=None),
        Figure("Our start-up", _pack(bench, [line])[0].cpu_seconds, "s", note=f"of {seconds:.2f} s at {small} MB"),
        memory_ratio(f"Peak memory, {large:,} MB against {small} MB", large_run, runs[0], at_most=1.25),
        Figure("Speed on the real corpus", counts.text_bytes / 1e6 / real.cpu_seconds, "MB/s", note="gzipped"),
        Figure(
            "Padding on the real corpus", 100 * padding, "%", at_most=1, note=f"{len(corpus)} sources, packed apart"
        ),
    ]


def _original_seconds(bench: Bench, file: Path) -> float:
    seconds = run_peer(sys.executable, "original_tokens", file, bench.scratch / "tokenizer", bench.scratch / "theirs")
    shutil.rmtree(bench.scratch / "theirs")
    return seconds


def _pack(bench: Bench, files: list[Path]) -> tuple[Usage, Counts]:
    out, tokenizer = bench.scratch / "shards", bench.scratch / "tokenizer"
    usage = measure([*MALLAM, "pack", *files, "--tokenizer", tokenizer, "--out", out, "--workers", 1], ONE_CORE)
    counts = sum((source.train for source in read_catalog(out).sources.values()), Counts())
    shutil.rmtree(out)
    return usage, counts
