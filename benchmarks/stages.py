"""The data stages beside release 0.1.0.

Both run in the same environment, with their own default rules, on 200 MB of recombined JSONL and a tokenizer sample of
20 MB. Times are of whole commands, the median of three alternating rounds. 0.1.0's dedup starts 0.35 s sooner, in part
because it patches numba's private names. Reads are the bytes that the kernel counts for a scrape with one worker, less
those for a scrape of one line, on text that compresses to almost nothing. The tiny files hold one sentence each; they
and the same sentences as one JSONL file go through `mallam run --until dedup`.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from . import versions
from .harness import Bench, Figure, Usage, memory_ratio
from .versions import STAGES, Version

prepare = versions.prepare
_SAMPLE = "20MB"
# Runs mallam, then prints the bytes that it read and how often it listed the folder named `tiny`.
_COUNTING = """
import os, sys
from mallam.cli import main
listed = []
sys.addaudithook(lambda event, given: event in ("os.scandir", "os.listdir") and listed.append(str(given[0])))
assert main(sys.argv[1:]) == 0
print(open("/proc/self/io").read().split()[1], sum(os.path.basename(name) == "tiny" for name in listed))
"""


def run(bench: Bench) -> list[Figure]:
    now, then, source = versions.checkout(bench), versions.release(bench), bench.recombined(1 if bench.quick else 200)
    rounds = [(_each_stage(now, source), _each_stage(then, source)) for _ in range(1 if bench.quick else 3)]
    compared = _against_the_release(*map(_medians, zip(*rounds, strict=True)))
    return [_reads(bench, now), _one_row_files(bench, now), *_tiny_files(bench, now), *compared]


def _counted(version: Version, *arguments: object) -> list[int]:
    return [int(count) for count in version.python("-c", _COUNTING, *arguments).stdout.split()[-2:]]


def _reads(bench: Bench, now: Version) -> Figure:
    line, source, counts = json.dumps({"text": "Selamat pagi. " * 100}) + "\n", bench.scratch / "plain.jsonl", []
    for lines in 1, 20_000 if bench.quick else 100_000:
        source.write_text(line * lines)
        counts.append(_counted(now, "scrape", "-c", now.new_run(source, executor={"workers": 1}))[0])
    reads = round((counts[1] - counts[0]) / source.stat().st_size, 1)
    return Figure("Times that a first scrape reads its input", reads, at_most=2)


def _sentences(bench: Bench, count: int) -> list[str]:
    words = [word for _, text in bench.corpus("ms_news") for word in text.split()]
    openings = itertools.islice(itertools.cycle(range(0, len(words) - 40, 11)), count)
    return [" ".join(words[at : at + 12] + words[number : number + 12]) + "." for number, at in enumerate(openings)]


def _one_row_files(bench: Bench, now: Version) -> Figure:
    (folder := bench.scratch / "rows").mkdir()
    for number, text in enumerate(texts := _sentences(bench, 100 if bench.quick else 3000)):
        (folder / f"{number}.json").write_text(json.dumps({"text": text}))
    now.mallam("run", "-c", now.new_run(folder), "--until", "dedup")
    what = f"Parquet files through dedup, from {len(texts):,} one-row JSON files"
    return Figure(what, len(list(now.folder.rglob("*.parquet"))), at_most=12)


def _tiny_files(bench: Bench, now: Version) -> Iterator[Figure]:
    (folder := bench.scratch / "tiny").mkdir()
    for number, text in enumerate(texts := _sentences(bench, 2000 if bench.quick else 100_000)):
        (folder / f"{number}.txt").write_text(text)
    (whole := bench.scratch / "whole.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    one, many = (now.mallam("run", "-c", now.new_run(each), "--until", "dedup") for each in (whole, folder))
    note = f"{many.cpu_seconds:.1f} against {one.cpu_seconds:.1f} CPU-seconds"
    what = f"CPU for {len(texts):,} tiny files over CPU for one file"
    yield Figure(what, many.cpu_seconds / one.cpu_seconds, "x", at_most=10, note=note)
    yield Figure("Times that `status` lists them", _counted(now, "status", "-c", now.folder / "run.yaml")[1], at_most=1)


def _each_stage(version: Version, source: Path) -> dict[str, Usage]:
    config, folder = version.new_run(source, tokenizer={"sample_size": _SAMPLE}), version.folder
    usages = {f"{stage} in a run": version.mallam(stage, "-c", config) for stage in STAGES}
    options = {
        **{stage: ["--out", folder / f"{stage}.jsonl"] for stage in STAGES},
        "tokenizer": ["--out", folder / "alone", "--sample-size", _SAMPLE],
        "pack": ["--out", folder / "packed", "--tokenizer", folder / "alone"],
    }
    return usages | {f"{stage} alone": version.mallam(stage, source, *options[stage]) for stage in STAGES}


def _medians(rounds: Sequence[Mapping[str, Usage]]) -> dict[str, Usage]:
    by_cpu = attrgetter("cpu_seconds")
    return {name: sorted((each[name] for each in rounds), key=by_cpu)[len(rounds) // 2] for name in rounds[0]}


def _against_the_release(ours: Mapping[str, Usage], theirs: Mapping[str, Usage]) -> Iterator[Figure]:
    for name, new in ours.items():
        old = theirs[name]
        times = f"{new.cpu_seconds:.1f} against {old.cpu_seconds:.1f} CPU-seconds"
        yield Figure(f"{name}: CPU", new.cpu_seconds / old.cpu_seconds, "x", at_most=1.1, note=times)
        yield memory_ratio(f"{name}: peak memory", new, old, at_most=1.1)
