"""Cleaning and language labels.

Speed is JSONL in and JSONL out, per CPU-second, with the default rules, on 200 MB of recombined text. mallam's time
includes starting the command. Release 0.1.0 runs with its own defaults, which neither redact nor score. dolma 1.2.1
tags the first 5 MB with its fastest Gopher, C4, personal-data and CLD2 taggers, timed after its imports; its fastText
taggers download their models, and were not run. An article is a document of the corpus with 200 characters or more. The
word lists that tell languages apart are model-written, and were neither drawn from nor tuned on NTREX or the UDHR.
"""

import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import pycld2

from mallam.dedup import clean

from . import versions
from .harness import Bench, Figure, peer_python, run_peer, speed_ratio

PEERS = ("dolma",)
prepare = versions.prepare
ARTICLE_CHARACTERS = 200


def run(bench: Bench) -> list[Figure]:
    return [*_speed(bench), *kept_articles(bench.data, bench.scratch), *language_accuracy(bench.data, bench.scratch)]


def _speed(bench: Bench) -> list[Figure]:
    size, part = (5, 1) if bench.quick else (200, 5)
    now, then = versions.checkout(bench), versions.release(bench)
    one, before, two = (
        version.mallam("clean", bench.recombined(size), "--out", version.folder / f"{cores}.jsonl", "--workers", cores)
        for version, cores in ((now, 1), (then, 1), (now, 2))
    )
    taggers = run_peer(peer_python("dolma"), "dolma_steps", bench.recombined(part), bench.scratch / "dolma", "tag")
    ours, theirs = size / one.cpu_seconds, part / sum(taggers.values())
    note = f"{ours:.0f} MB/s against {theirs:.2f}, or {part / (sum(taggers.values()) - taggers['gopher_v2']):.1f}"
    return [
        speed_ratio("Speed against release 0.1.0", one, before, at_least=1),
        Figure("Speed against dolma's taggers", ours / theirs, "x", at_least=1, note=f"{note} without Gopher's rules"),
        Figure("Two cores against one", one.wall_seconds / two.wall_seconds, "x", note="start-up included"),
        Figure("Peak memory with two workers", two.peak_bytes / 1e6, "MB"),
    ]


def read_rows(path: Path) -> list[dict]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
        return [json.loads(line) for line in lines]


def cleaned_rows(texts: Sequence[str], scratch: Path, **settings: object) -> list[dict]:
    """What clean makes of each text, kept or dropped."""
    source = scratch / "unlabelled.jsonl"
    source.write_text("".join(json.dumps({"id": str(n), "text": text}) + "\n" for n, text in enumerate(texts)))
    result = clean(source, scratch / "labelled.jsonl", max_loss=1, **settings)
    return sorted(read_rows(result.out) + read_rows(result.dropped_out), key=lambda row: int(row["id"]))


def kept_articles(data: Path, scratch: Path) -> list[Figure]:
    files = sorted([*(data / "corpus").glob("*.jsonl.gz"), *(data / "news").glob("*.jsonl.gz")])
    result = clean(files, scratch / "corpus.jsonl")
    received = {path.name.split(".")[0]: sum(map(_is_article, read_rows(path))) for path in files}
    dropped = Counter(row["source"] for row in read_rows(result.dropped_out) if _is_article(row))
    shares = sorted((1 - dropped[name] / count, name) for name, count in received.items())
    note = ", ".join(f"{name} {share:.1%}" for share, name in shares[:3])
    total = sum(received.values())
    return [
        Figure("Articles kept", 100 * (1 - dropped.total() / total), "%", note=f"of {total:,} in {len(files)} files"),
        Figure("Articles kept in the file that loses most", 100 * shares[0][0], "%", at_least=97, note=note),
    ]


def _is_article(row: dict) -> bool:
    return len(row["text"]) >= ARTICLE_CHARACTERS


def language_accuracy(data: Path, scratch: Path) -> list[Figure]:
    ntrex, udhr = (read_rows(data / "langid" / name) for name in ("ntrex.jsonl", "udhr.jsonl"))
    sentences = [row for row in ntrex if row["lang"] in ("ms", "id")]
    grouped = defaultdict(list)
    for row in sentences:
        grouped[row["lang"], row["doc"]].append(row["text"])
    documents = [{"lang": lang, "text": "\n".join(texts)} for (lang, _), texts in grouped.items()]
    trials = [
        ("Malay or Indonesian, NTREX sentences", sentences, 91.8),
        ("Malay or Indonesian, NTREX documents", documents, 100),
        ("Jawi or Arabic, UDHR paragraphs", [row for row in udhr if row["lang"] in ("ms-Arab", "ar")], 95),
        (
            "English, Mandarin, Tamil or Arabic, NTREX sentences",
            [r for r in ntrex if r["lang"] not in ("ms", "id")],
            None,
        ),
    ]
    return [_accuracy(what, rows, target, scratch) for what, rows, target in trials]


def _accuracy(what: str, rows: Sequence[dict], target: float | None, scratch: Path) -> Figure:
    results = cleaned_rows([row["text"] for row in rows], scratch)
    right = sum(result["lang"] == row["lang"] for result, row in zip(results, rows, strict=True))
    peer = sum(
        pycld2.detect(row["text"], bestEffort=True)[2][0][1].removesuffix("-Hant") == row["lang"] for row in rows
    )
    note = f"of {len(rows):,}; pycld2 alone {peer / len(rows):.1%}"
    return Figure(what, 100 * right / len(rows), "%", at_least=target, note=note)
