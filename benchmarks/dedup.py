"""Deduplication.

`mallam dedup`, JSONL in and JSONL out, with word 5-grams and a threshold of 0.95 unless said otherwise. All inputs are
made by recombining the corpus's sentences; in the large ones, one document in twenty is an exact or near copy. mallam
and rensa are timed as whole commands on one core; mallam runs before and after it, and the mean counts. rensa 0.5.0 has
128 permutations in 16 bands. marin-dupekit 0.1.1 (128 permutations of character 5-grams, in 4 bands) and dolma 1.2.1 (a
Bloom filter of word 5-grams, which marks copies but writes no documents) get the first 50 MB, and their imports are
left out. Only mallam checks its candidates' true similarity. Half of its time goes to reading and writing.

A planted pair is a document and the same with some words replaced; its true similarity comes from plain Python
sets. Of the short documents, the last 30% repeat one drawn from anywhere before, half of them in capitals, so
that they must be read again and compared.

The estimates are for 349 GB in 200 million documents. Time and disk are the large input's cost a byte plus the
short documents' cost a document, which counts some costs twice. They assume a disk that keeps up.
"""

import itertools
import json
import os
import random
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean

from .harness import MALLAM, ONE_CORE, ROOT, Bench, Figure, Usage, measure, peer_python, run_peer

PEERS = ("rensa", "dupekit", "dolma")
SCRIPTS = {"Malay": "ms_news", "Tamil": "ta_*", "Mandarin": "zh_*", "Arabic": "ar_*"}
FULL_BYTES, FULL_DOCUMENTS = 349e9, 200e6
# The command's bookkeeping at that size: five bits a document, 2 kB a block, and two indexes for each spilled run.
FULL_BOOKKEEPING = FULL_DOCUMENTS * 5 / 8 + FULL_BYTES / 2**22 * 2000 + FULL_DOCUMENTS * 9 / 2**20 * 2 * 2**15


def run(bench: Bench) -> list[Figure]:
    large, part = (bench.recombined(size) for size in ((20, 5) if bench.quick else (2000, 50)))
    short_documents = 50_000 if bench.quick else 20_000_000
    removed = _removed(_mallam(bench, part))  # which also compiles the kernels
    rensa = [peer_python("rensa"), ROOT / "benchmarks/peers/rensa_dedup.py", large, bench.scratch / "kept.rensa"]
    before, theirs, after = _mallam(bench, large, cores=1), measure(rensa, ONE_CORE), _mallam(bench, large, cores=1)
    ours, one_core = _rate(large, mean([before.cpu_seconds, after.cpu_seconds])), after.wall_seconds
    with _work_disk(bench) as large_disk:
        two_cores = _mallam(bench, large)
    short = _short_documents(bench, short_documents)
    with _work_disk(bench) as short_disk:
        short_run = _mallam(bench, short)
    per_byte, per_document = FULL_BYTES / large.stat().st_size, FULL_DOCUMENTS / short_documents
    times = f"{two_cores.wall_seconds:.1f} s against {one_core:.1f} s"
    return [
        _speed(f"rensa, {_size(large)}", ours, _rate(large, theirs.cpu_seconds), at_least=7),
        *_against_compiled_peers(bench, part, ours, removed),
        Figure("Two cores against one", one_core / two_cores.wall_seconds, "x", at_least=1.7, note=times),
        _peak_memory(_size(large), two_cores),
        *_short_figures(short, short_documents, short_run),
        _template(bench),
        *(figure for threshold in (0.95, 0.8) for figure in _planted(bench, threshold)),
        Figure(
            "Estimate for 349 GB: time on these 2 cores",
            (two_cores.wall_seconds * per_byte + short_run.wall_seconds * per_document) / 60,
            "min",
        ),
        Figure(
            "Estimate for 349 GB: working disk, beside the input and the output",
            (max(large_disk) * per_byte + max(short_disk) * per_document) / 1e9,
            "GB",
        ),
        Figure(
            "Estimate for 349 GB: memory with 2 workers",
            (max(two_cores.peak_bytes, short_run.peak_bytes) + FULL_BOOKKEEPING) / 1e6,
            "MB",
            note=f"the higher peak above, and {FULL_BOOKKEEPING / 1e6:.0f} MB of bookkeeping",
        ),
    ]


def _mallam(bench: Bench, source: Path, *options: object, cores: int = 2) -> Usage:
    for old in bench.scratch.glob("kept.*"):
        old.unlink()
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    return measure(
        ["taskset", "-c", allowed, *MALLAM, "dedup", source, "--out", bench.scratch / "kept.jsonl", *options]
    )


def _size(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:,.0f} MB"


def _rate(path: Path, seconds: float) -> float:
    return path.stat().st_size / 1e6 / seconds


def _removed(usage: Usage) -> int:
    kept, received = re.findall(r"Kept ([\d,]+) of ([\d,]+)", usage.stdout)[0]
    return int(received.replace(",", "")) - int(kept.replace(",", ""))


def _speed(peer: str, ours: float, theirs: float, at_least: float, more: str = "") -> Figure:
    note = f"{ours:.0f} against {theirs:.1f} MB a CPU-second{more}"
    return Figure(f"Speed against {peer}", ours / theirs, "x", at_least, note=note)


def _against_compiled_peers(bench: Bench, part: Path, ours: float, removed: int) -> Iterator[Figure]:
    for name, result in {
        "marin-dupekit": run_peer(peer_python("dupekit"), "dupekit_dedup", part, bench.scratch / "kept.dupekit"),
        "dolma": run_peer(peer_python("dolma"), "dolma_steps", part, bench.scratch / "dolma", "dedup"),
    }.items():
        counts = f"; it removes {result['removed']:,} documents where we remove {removed:,}"
        yield _speed(name, ours, _rate(part, result["seconds"]), 1, counts)


def _peak_memory(what: str, usage: Usage) -> Figure:
    read_again = re.findall(r"for which (.* was read again)", usage.stdout)[0]
    return Figure(f"Peak memory, {what}", usage.peak_bytes / 1e6, "MB", at_most=1000, note=read_again)


@contextmanager
def _work_disk(bench: Bench) -> Iterator[list[int]]:
    """Samples of the working files' size, without the output that is being written among them."""
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.3):
            with suppress(FileNotFoundError):
                files = (bench.scratch / ".kept.jsonl.work").rglob("*")
                samples.append(sum(file.stat().st_size for file in files if file.name not in ("kept", "dropped")))

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()


def _short_documents(bench: Bench, count: int) -> Path:
    """Each original is a different pair of seven-word fragments."""
    words = [word for _, text in bench.corpus("ms_news") for word in re.findall("[a-z]+", text.lower())]
    fragments = list(dict.fromkeys(" ".join(words[at : at + 7]).encode() for at in range(0, len(words) - 7, 7)))
    rng, originals, path = random.Random(0), count * 7 // 10, bench.scratch / "short.jsonl"

    def line(number: int) -> bytes:
        turn, first = divmod(number if number < originals else rng.randrange(originals), len(fragments))
        text = b"%s %s" % (fragments[first], fragments[(first + 997 * (turn + 1)) % len(fragments)])
        return b'{"id":"%d","text":"%s"}\n' % (number, text.upper() if number >= originals and number % 2 else text)

    with path.open("wb", buffering=1 << 22) as file:
        file.writelines(map(line, range(count)))
        os.fsync(file.fileno())
    return path


def _short_figures(source: Path, count: int, usage: Usage) -> list[Figure]:
    what, removed = f"{count:,} short documents ({_size(source)})", f"{_removed(usage) / count:.2%} were removed"
    source.unlink()
    return [_peak_memory(what, usage), Figure("Time for them", usage.wall_seconds, "s", note=removed)]


def _write(path: Path, texts: list[str]) -> Path:
    rows = (json.dumps({"id": str(number), "text": text}, ensure_ascii=False) for number, text in enumerate(texts))
    path.write_text("\n".join(rows) + "\n", encoding="utf-8")
    return path


def _template(bench: Bench) -> Figure:
    words = [word for _, text in itertools.islice(bench.corpus("ms_news"), 50) for word in text.split()]
    rng, template, count = random.Random(0), " ".join(words[:200]), 2000 if bench.quick else 100_000
    texts = [f"{template} {' '.join(rng.choices(words, k=11))}" for _ in range(count)]
    half, whole = (_mallam(bench, _write(bench.scratch / "t.jsonl", part)) for part in (texts[: count // 2], texts))
    return Figure(
        f"Time for {count:,} variants of one template, each pair about 0.9 alike, over time for half as many",
        whole.cpu_seconds / half.cpu_seconds,
        "x",
        at_most=2.5,
        note=f"{whole.cpu_seconds:.1f} and {half.cpu_seconds:.1f} CPU-seconds",
    )


def _planted_pairs(bench: Bench, pattern: str, threshold: float) -> Iterator[tuple[str, str, float]]:
    """Pairs whose similarity is spread to both sides of the threshold."""
    from mallam.words import split_words

    texts = [text for _, text in itertools.islice(bench.corpus(pattern), 400)]
    pieces = (piece for text in texts for piece in re.split(r"[.!?؟。\n]", text))
    sentences = [words for words in map(split_words, dict.fromkeys(pieces)) if 5 <= len(words) <= 40]
    rng, space = random.Random(0), "" if pattern.startswith("zh") else " "
    for _ in range(100 if bench.quick else 2000):
        first = list(itertools.chain(*rng.choices(sentences, k=160)))[: rng.randint(200, 800)]
        second = first.copy()
        for _ in range(max(round(rng.uniform(0, 2) * len(first) / 5 * (1 - threshold) / (1 + threshold)), 1)):
            second[rng.randrange(len(second))] = rng.choice(rng.choice(sentences))
        pair = space.join(first), space.join(second)
        both = (first, second) if space else map(split_words, pair)  # without spaces, Latin words may have joined
        left, right = ({tuple(own[at : at + 5]) for at in range(len(own) - 4)} for own in both)
        yield *pair, len(left & right) / len(left | right)


def _planted(bench: Bench, threshold: float) -> Iterator[Figure]:
    pairs = [(name, *pair) for name, pattern in SCRIPTS.items() for pair in _planted_pairs(bench, pattern, threshold)]
    texts = [pair[1] for pair in pairs] + [pair[2] for pair in pairs]
    _mallam(bench, _write(bench.scratch / "planted.jsonl", texts), "--threshold", threshold)
    with (bench.scratch / "kept.dropped.jsonl").open("rb") as lines:
        broken = {int(json.loads(line)["id"]) % len(pairs) for line in lines}
    for script in SCRIPTS:
        above = {number for number, (name, *_, score) in enumerate(pairs) if name == script and score >= threshold}
        what, found = f"Planted {script} pairs at or above {threshold} that lose a member", len(above & broken)
        yield Figure(what, 100 * found / len(above), "%", 99.5, note=f"{found:,} of {len(above):,}")
    below = {number for number, (*_, score) in enumerate(pairs) if score < threshold}
    what = f"Planted pairs below {threshold} that lose a member"
    yield Figure(what, len(below & broken), at_most=0, note=f"of {len(below):,}, in all four scripts")
