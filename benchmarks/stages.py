"""The data stages beside release 0.1.0.

The release is taken from git (commit 2806dc8) and runs in the same environment, on the same recombined JSONL, after a
first run of each has compiled the kernels. Times are of whole commands. The five stages are timed on 200 MB with a
tokenizer sample of 20 MB, each release with its own default rules. Dedup is also timed on 2 GB, after a clean that
does not redact. Reads are the bytes that the kernel counts for a scrape with one worker, less those for a scrape of one
line, on text that compresses to almost nothing. The tiny files hold one sentence each; they and the same sentences as
one JSONL file go through `mallam run --until dedup`. The release is not given them: it takes minutes.

In a run, dedup decodes zstd Parquet three times and encodes it once. Alone, it only copies the lines that it keeps.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .harness import ROOT, Bench, Figure, Usage, measure

_COMMIT = "2806dc8"
_STAGES = ("scrape", "clean", "dedup", "tokenizer", "pack")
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


@dataclass(frozen=True)
class _Version:
    folder: Path
    python_path: Path | None

    def python(self, *arguments: object) -> Usage:
        path = {"PYTHONPATH": str(self.python_path)} if self.python_path else {}
        return measure([sys.executable, "-P", *arguments], path)

    def mallam(self, *arguments: object) -> Usage:
        return self.python("-m", "mallam", *arguments)

    def counted(self, *arguments: object) -> list[int]:
        return [int(count) for count in self.python("-c", _COUNTING, *arguments).stdout.split()[-2:]]

    def new_run(self, source: Path, **sections: object) -> Path:
        """Returns the run file of an empty run, in place of the last one."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        settings = {"run_dir": ".", "sources": {"text": str(source)}, "tokenizer": {"sample_size": _SAMPLE}}
        (self.folder / "run.yaml").write_text(json.dumps(settings | sections))
        return self.folder / "run.yaml"


def prepare() -> Path:
    """Unpacks the release, with its folders where its packaging puts them. Returns the folder to import it from."""
    folder = ROOT / ".bench" / f"release-{_COMMIT}"
    if not folder.exists():
        (draft := folder.with_suffix(f".{os.getpid()}")).mkdir(parents=True)
        archive = subprocess.run(["git", "-C", ROOT, "archive", _COMMIT], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", draft], input=archive, check=True)
        for name in ("scraping", "dedup", "tokenizer", "pretrain", "ray_k8s", "report"):
            (draft / name).rename(draft / "mallam" / name)
        draft.rename(folder)
    return folder


def run(bench: Bench) -> list[Figure]:
    now, then = _Version(bench.scratch / "now", None), _Version(bench.scratch / "then", prepare())
    for version in now, then:  # compiles the kernels
        version.mallam("run", "-c", version.new_run(small := bench.recombined(1)), "--until", "pack")
        version.mallam("dedup", small, "--out", version.folder / "kept.jsonl")
    ours, theirs = (_each_stage(version, bench.recombined(1 if bench.quick else 200)) for version in (now, then))
    return [
        _dedup_in_a_run(bench, now, ours, theirs),
        _reads(bench, now, then),
        _one_row_files(bench, now, then),
        *_tiny_files(bench, now),
        *_against_the_release(ours, theirs),
    ]


def _dedup_in_a_run(bench: Bench, now: _Version, *smaller: Mapping[str, Usage]) -> Figure:
    source = bench.recombined(5 if bench.quick else 2000)
    now.mallam("run", "-c", config := now.new_run(source, clean={"redact": []}), "--until", "clean")
    in_run = now.mallam("dedup", "-c", config).wall_seconds
    now.new_run(source)
    alone = now.mallam("dedup", source, "--out", now.folder / "kept.jsonl").wall_seconds
    ours, theirs = (each["dedup in a run"].wall_seconds / each["dedup alone"].wall_seconds for each in smaller)
    note = f"{in_run:.1f} s against {alone:.1f} s; on the smaller input {ours:.2f}×, and the release {theirs:.2f}×"
    what = f"dedup of {source.stat().st_size / 1e6:,.0f} MB: time in a run over time alone"
    return Figure(what, in_run / alone, "x", at_most=1.2, note=note)


def _reads(bench: Bench, now: _Version, then: _Version) -> Figure:
    line, source, reads = json.dumps({"text": "Selamat pagi. " * 100}) + "\n", bench.scratch / "plain.jsonl", []
    for version in now, then:
        counts = []
        for lines in 1, 20_000 if bench.quick else 100_000:
            source.write_text(line * lines)
            counts.append(version.counted("scrape", "-c", version.new_run(source), "--set", "executor.workers=1")[0])
        reads.append(round((counts[1] - counts[0]) / source.stat().st_size, 1))
    return Figure("Times that a first scrape reads its input", reads[0], at_most=2, note=f"the release: {reads[1]}")


def _sentences(bench: Bench, count: int) -> list[str]:
    words = [word for _, text in bench.corpus("ms_news") for word in text.split()]
    openings = itertools.islice(itertools.cycle(range(0, len(words) - 40, 11)), count)
    return [" ".join(words[at : at + 12] + words[number : number + 12]) + "." for number, at in enumerate(openings)]


def _one_row_files(bench: Bench, now: _Version, then: _Version) -> Figure:
    (folder := bench.scratch / "rows").mkdir()
    for number, text in enumerate(texts := _sentences(bench, 100 if bench.quick else 3000)):
        (folder / f"{number}.json").write_text(json.dumps({"text": text}))
    counts = []
    for version in now, then:
        version.mallam("run", "-c", version.new_run(folder), "--until", "dedup")
        counts.append(len(list(version.folder.rglob("*.parquet"))))
    what = f"Parquet files through dedup, from {len(texts):,} one-row JSON files"
    return Figure(what, counts[0], at_most=12, note=f"the release: {counts[1]:,}")


def _tiny_files(bench: Bench, now: _Version) -> Iterator[Figure]:
    (folder := bench.scratch / "tiny").mkdir()
    for number, text in enumerate(texts := _sentences(bench, 2000 if bench.quick else 100_000)):
        (folder / f"{number}.txt").write_text(text)
    (whole := bench.scratch / "whole.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    one, many = (now.mallam("run", "-c", now.new_run(each), "--until", "dedup") for each in (whole, folder))
    note = f"{many.cpu_seconds:.1f} against {one.cpu_seconds:.1f} CPU-seconds"
    what = f"CPU for {len(texts):,} tiny files over CPU for one file"
    yield Figure(what, many.cpu_seconds / one.cpu_seconds, "x", at_most=10, note=note)
    yield Figure("Times that `status` lists them", now.counted("status", "-c", now.folder / "run.yaml")[1], at_most=1)


def _each_stage(version: _Version, source: Path) -> dict[str, Usage]:
    config, folder = version.new_run(source), version.folder
    usages = {f"{stage} in a run": version.mallam(stage, "-c", config) for stage in _STAGES}
    options = {
        **{stage: ["--out", folder / f"{stage}.jsonl"] for stage in _STAGES},
        "tokenizer": ["--out", folder / "alone", "--sample-size", _SAMPLE],
        "pack": ["--out", folder / "packed", "--tokenizer", folder / "alone"],
    }
    return usages | {f"{stage} alone": version.mallam(stage, source, *options[stage]) for stage in _STAGES}


def _against_the_release(ours: Mapping[str, Usage], theirs: Mapping[str, Usage]) -> Iterator[Figure]:
    for name, new in ours.items():
        old = theirs[name]
        times = f"{new.cpu_seconds:.1f} against {old.cpu_seconds:.1f} CPU-seconds"
        peaks = f"{new.peak_bytes / 1e6:,.0f} against {old.peak_bytes / 1e6:,.0f} MB"
        yield Figure(f"{name}: CPU", new.cpu_seconds / old.cpu_seconds, "x", at_most=1.1, note=times)
        yield Figure(f"{name}: peak memory", new.peak_bytes / old.peak_bytes, "x", at_most=1.1, note=peaks)
