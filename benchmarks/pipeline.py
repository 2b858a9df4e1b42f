"""The whole pipeline.

One `mallam run --until pack` takes 2 GB of recombined JSONL through scrape, clean, dedup, the tokenizer and pack, on
all cores. Release 0.1.0 (commit 2806dc8) does the same in the same environment. Each has its own defaults, so only this
release redacts, scores and removes boilerplate, and cleaning takes nearly half of its time. Memory is the peak sum over
all processes. Dedup is then timed by itself: in that run, where it decodes and encodes zstd Parquet, and alone, where
it copies the lines that it keeps.

The estimate scales the measured time by bytes and cores, and was not run. It is a lower bound: one process cuts the
input, the disk must keep up, and new text has more distinct words than recombined text.
"""

import os
import re
import shutil

from . import versions
from .harness import Bench, Figure, Usage, memory_ratio, speed_ratio

_FULL_BYTES, _FULL_CORES = 349e9, 16
prepare = versions.prepare


def run(bench: Bench) -> list[Figure]:
    source = bench.recombined(5 if bench.quick else 2000)
    now, then = versions.checkout(bench), versions.release(bench)
    theirs = then.mallam("run", "-c", then.new_run(source), "--until", "pack")
    shutil.rmtree(then.folder)
    ours = now.mallam("run", "-c", config := now.new_run(source), "--until", "pack")
    shutil.rmtree(now.folder / "dedup")
    in_run = now.mallam("dedup", "-c", config)
    alone = now.mallam("dedup", source, "--out", now.folder / "kept.jsonl")
    size, cores = source.stat().st_size, len(os.sched_getaffinity(0))
    estimate = ours.wall_seconds * _FULL_BYTES / size * cores / _FULL_CORES / 60
    return [
        speed_ratio("Speed against release 0.1.0, per CPU-second", ours, theirs, at_least=1.5),
        Figure("The same by the clock", theirs.wall_seconds / ours.wall_seconds, "x", note=_times(ours, theirs)),
        Figure(f"Time for {size / 1e6:,.0f} MB", ours.wall_seconds, "s", note=_by_stage(ours)),
        memory_ratio("Peak memory against release 0.1.0", ours, theirs, at_most=1),
        Figure(
            "Dedup: time in a run over time alone",
            in_run.wall_seconds / alone.wall_seconds,
            "x",
            at_most=1.2,
            note=_times(in_run, alone),
        ),
        Figure(f"Estimate for 349 GB on {_FULL_CORES} cores", estimate, "min"),
    ]


def _times(first: Usage, second: Usage) -> str:
    return f"{first.wall_seconds:.1f} s against {second.wall_seconds:.1f} s"


def _by_stage(usage: Usage) -> str:
    return ", ".join(map(" ".join, re.findall(r"^== (\w+) took (.*)", usage.stdout, re.M)))
