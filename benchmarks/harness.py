"""What the benchmarks share: figures, measured commands, peers' environments and large inputs."""

import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
MALLAM = [sys.executable, "-m", "mallam"]
ONE_CORE = {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SENTENCE_END = re.compile(r"(?<=[.!?؟])\s+|(?<=[。！？])|\n+")


@dataclass(frozen=True)
class Figure:
    """One row of docs/benchmarks.md."""

    what: str
    value: float
    unit: str = ""
    """Such as "x" for a ratio, "MB/s" or "%"."""
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    """The two sides of a ratio, or the cause of a shortfall."""

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


@dataclass(frozen=True)
class Usage:
    wall_seconds: float
    cpu_seconds: float
    """User and system time of the command and of the children that it waited for."""
    peak_bytes: int
    """The larger of the biggest process's peak and the highest sampled sum over all its processes."""
    stdout: str


def speed_ratio(what: str, ours: Usage, theirs: Usage, at_least: float) -> Figure:
    note = f"{ours.cpu_seconds:.1f} against {theirs.cpu_seconds:.1f} CPU-seconds"
    return Figure(what, theirs.cpu_seconds / ours.cpu_seconds, "x", at_least, note=note)


def memory_ratio(what: str, ours: Usage, theirs: Usage, at_most: float) -> Figure:
    note = f"{ours.peak_bytes / 1e6:,.0f} against {theirs.peak_bytes / 1e6:,.0f} MB"
    return Figure(what, ours.peak_bytes / theirs.peak_bytes, "x", at_most=at_most, note=note)


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Usage:
    """Runs a command to its end; it must succeed."""
    started, peak = time.perf_counter(), 0
    # pip compiles what it installs. A checkout would be compiled again at every start if this were set.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", **(env or {})}
    with tempfile.TemporaryFile("w+") as stdout:
        process = subprocess.Popen([str(word) for word in command], stdout=stdout, env=variables)
        polls = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if (polls := polls + 1) % 20 == 0:
                peak = max(peak, _resident_bytes(process.pid))
            time.sleep(0.01)
        stdout.seek(0)
        wall, output = time.perf_counter() - started, stdout.read()
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args, output)
    usage = ended[2]
    # A child's ru_maxrss starts from this process's own peak, so it only counts when it is above that.
    own = max(psutil.Process().memory_info().rss, _own_peak())
    biggest = usage.ru_maxrss * 1024 if usage.ru_maxrss * 1024 > own else 0
    return Usage(wall, usage.ru_utime + usage.ru_stime, max(peak, biggest), output)


def _own_peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _resident_bytes(pid: int) -> int:
    try:
        parent = psutil.Process(pid)
        return sum(process.memory_info().rss for process in [parent, *parent.children(recursive=True)])
    except psutil.Error:
        return 0


def peer_python(name: str) -> Path:
    """The Python of an environment that holds benchmarks/peers/NAME.txt, installed on first use."""
    requirements = ROOT / "benchmarks" / "peers" / f"{name}.txt"
    folder = ROOT / ".bench" / "peers" / name
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != requirements.read_text():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "-q", "-r", requirements], check=True)
        stamp.write_text(requirements.read_text())
    return folder / "bin" / "python"


def run_peer(python: Path | str, script: str, *arguments: object) -> Any:
    """Runs benchmarks/peers/SCRIPT.py with one thread, and returns the JSON on its last line."""
    usage = measure([python, ROOT / "benchmarks" / "peers" / f"{script}.py", *arguments], ONE_CORE)
    return json.loads(usage.stdout.splitlines()[-1])


@dataclass(frozen=True)
class Bench:
    """What a benchmark's `run(bench) -> list[Figure]` is given."""

    data: Path
    """The folder of real data, with corpus/, html/, langid/ and instructions/."""
    scratch: Path
    """Empty, and deleted afterwards."""
    quick: bool
    """Shrink the inputs: the run only proves that the benchmark works, and is not recorded."""

    def corpus(self, pattern: str = "*") -> Iterator[tuple[str, str]]:
        """(source, text) of each real document in the files that match."""
        for path in sorted((self.data / "corpus").glob(f"{pattern}.jsonl.gz")):
            with gzip.open(path, "rb") as lines:
                yield from ((path.name.split(".")[0], json.loads(line)["text"]) for line in lines)

    def recombined(self, megabytes: int) -> Path:
        """JSONL of that size, kept between runs. Each document has the length of a real one, and is made of
        sentences drawn at random from that one's source. One in twenty repeats an earlier one, half of those with
        its last word changed. A smaller file is the start of a larger one."""
        path = ROOT / ".bench" / "inputs" / f"recombined-{megabytes}MB.jsonl"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            with partial.open("wb") as file:
                for number, text in enumerate(self._recombined_texts()):
                    file.write(b'{"id":"%d","text":"%s"}\n' % (number, text))
                    if file.tell() >= megabytes * 10**6:
                        break
            partial.rename(path)
        return path

    def _recombined_texts(self) -> Iterator[bytes]:
        sentences: dict[str, list[bytes]] = {}
        shapes = []
        for source, text in self.corpus():
            pieces = [piece for piece in _SENTENCE_END.split(text) if piece.strip()]
            sentences.setdefault(source, []).extend(json.dumps(p, ensure_ascii=False)[1:-1].encode() for p in pieces)
            shapes.append((source, max(len(pieces), 2)))
        rng, earlier = random.Random(0), []
        while True:
            source, count = rng.choice(shapes)
            drawn = rng.choices(sentences[source], k=count)
            text = b"\\n".join(b" ".join(drawn[start : start + 3]) for start in range(0, count, 3))
            if earlier and rng.random() < 0.05:
                text = rng.choice(earlier)
                text = text.rpartition(b" ")[0] + b" lagi" if b" " in text and rng.random() < 0.5 else text
            elif len(earlier) < 20_000:
                earlier.append(text)
            else:
                earlier[rng.randrange(len(earlier))] = text
            yield text
