"""Every data stage at ten times the size.

Each stage of a run, with its default settings and all cores, on 200 MB and on 2 GB of recombined JSONL in one file.
Time is the whole command's; memory is the peak sum over its processes. The tokenizer's sample is set to 50 MB at both
sizes. Clean's memory takes one step, from threads to a process a core, at 200 MB of text, and is flat above it.
"""

from . import versions
from .harness import Bench, Figure, memory_ratio


def run(bench: Bench) -> list[Figure]:
    now, usages, figures = versions.checkout(bench), {stage: [] for stage in versions.STAGES}, []
    for size in (1, 5) if bench.quick else (200, 2000):
        config = now.new_run(bench.recombined(size), tokenizer={"sample_size": "50MB"})
        for stage in usages:
            usages[stage].append(now.mallam(stage, "-c", config))
    for stage, (small, large) in usages.items():
        times = f"{large.wall_seconds:.1f} s against {small.wall_seconds:.1f} s"
        figures.append(Figure(f"{stage}: time", large.wall_seconds / small.wall_seconds, "x", at_most=12, note=times))
        figures.append(memory_ratio(f"{stage}: peak memory", large, small, at_most=1.5))
    return figures
