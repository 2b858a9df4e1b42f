"""Quality scores and taught languages.

`clean` runs with its defaults on whole files, without their labels. The labels of the Icelandic text (TQ-IS) and of the
web excerpts (HPLT) are those of the people who made these sets. The signals and limits were chosen on one half of each
set; every figure here is of the other half, which stayed closed until then. FineWeb2's filters are datatrove's, with
FineWeb2's limits for Icelandic and without its language model, GlotLID, which would drop the foreign text. A NusaX text
or a SIB-200 document is three consecutive rows. The taught languages are Minangkabau, Banjar, Acehnese and Ewe, each by
about 100 kB of another subject.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from . import harness
from .clean import cleaned_rows, read_rows
from .harness import ROOT, Bench, Figure, peer_python

PEERS = ("datatrove",)
_NUSAX = {"minangkabau": "min", "banjarese": "bjn", "acehnese": "ace", "indonesian": "id", "english": "en"}
_OPEN_SIB_ROWS = 48


def run(bench: Bench) -> list[Figure]:
    quality, languages = bench.data / "quality", bench.data / "languages"
    return [
        *_icelandic(quality, bench.scratch),
        _web_excerpts(quality, bench.scratch),
        _taught(languages, bench.scratch),
        _strangers(languages, bench.scratch),
    ]


def is_closed(row: dict) -> bool:
    return zlib.crc32(row["id"].encode()) % 2 == 1


def _judged(rows: Sequence[dict], scratch: Path, **settings: object) -> tuple[float, np.ndarray, np.ndarray]:
    """Of the closed half: the AUC of `quality`, whether each document was dropped, and whether it is good."""
    results = cleaned_rows([row["text"] for row in rows], scratch, **settings)
    closed = [(out.get("quality", 0), "reason" in out, row["good"]) for row, out in zip(rows, results, strict=True)]
    scores, dropped, good = (np.array(column)[list(map(is_closed, rows))] for column in zip(*closed, strict=True))
    auc = (np.sign(scores[good][:, None] - scores[~good]).mean() + 1) / 2 if not good.all() else np.nan
    return auc, dropped, good


def _icelandic(folder: Path, scratch: Path) -> list[Figure]:
    rows = read_rows(path := folder / "icelandic_web.jsonl.gz")
    auc, dropped, good = _judged(rows, scratch)
    with_sample, _, _ = _judged(rows, scratch, quality={"sample": folder / "icelandic_good_sample.jsonl.gz"})
    _, lost, _ = _judged([row for row in rows if row["good"]], scratch)
    peer = harness.measure([peer_python("datatrove"), ROOT / "benchmarks" / "peers" / "fineweb2_filters.py", path])
    theirs = np.isin([row["id"] for row in rows if is_closed(row)], json.loads(peer.stdout.splitlines()[-1]))
    junk_note, good_note = (f"of {each.sum()}; FineWeb2's filters {theirs[each].mean():.1%}" for each in (~good, good))
    return [
        Figure("Icelandic junk dropped", 100 * dropped[~good].mean(), "%", at_least=80, note=junk_note),
        Figure("Icelandic good text dropped", 100 * dropped[good].mean(), "%", at_most=2, note=good_note),
        Figure("The same, when the input has no junk", 100 * lost.mean(), "%"),
        Figure("Icelandic AUC", auc, at_least=0.97, note=f"{with_sample:.3f} with a good sample"),
    ]


def _web_excerpts(folder: Path, scratch: Path) -> Figure:
    judged = [_judged(rows, scratch) for rows in _by_language(read_rows(folder / "web_excerpts.jsonl.gz")).values()]
    aucs = [auc for auc, _, _ in judged if not np.isnan(auc)]
    dropped, good = (np.concatenate([each[column] for each in judged]) for column in (1, 2))
    note = f"{len(aucs)} languages; {dropped[~good].mean():.0%} of junk and {dropped[good].mean():.1%} of good text go"
    return Figure("Mean AUC on web excerpts", np.mean(aucs), at_least=0.8, note=note)


def _by_language(rows: Sequence[dict]) -> dict[str, list[dict]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["language"]].append(row)
    return groups


def _labelled(groups: dict[str, list[dict]], scratch: Path, **settings: object) -> list[tuple[str, str]]:
    """The language and clean's label of each three rows."""
    texts = [
        (language, " ".join(row["text"] for row in rows[start : start + 3]))
        for language, rows in groups.items()
        for start in range(0, len(rows) - 2, 3)
    ]
    results = cleaned_rows([text for _, text in texts], scratch, **settings)
    return [(language, result["lang"]) for (language, _), result in zip(texts, results, strict=True)]


def _taught(folder: Path, scratch: Path) -> Figure:
    samples = {code: folder / f"sample_{code}_Latn.jsonl.gz" for code in ("min", "bjn", "ace", "ewe")}
    rows = [row for row in read_rows(folder / "nusax.jsonl.gz") if is_closed(row)]
    labels = _labelled(_by_language(rows), scratch, language_samples=samples)
    right = [label == _NUSAX[language] for language, label in labels if language in _NUSAX]
    taken = [label in samples for language, label in labels if language not in _NUSAX]
    note = (
        f"of {len(right)}, with Indonesian and English; {np.mean(taken):.1%} of seven untaught neighbours pass for one"
    )
    return Figure("NusaX texts named rightly", 100 * np.mean(right), "%", at_least=97, note=note)


def _strangers(folder: Path, scratch: Path) -> Figure:
    groups = _by_language(read_rows(folder / "sib200.jsonl.gz"))
    others = {name: rows[_OPEN_SIB_ROWS:] for name, rows in groups.items() if name[:3] not in ("eng", "zsm", "ind")}
    wrong = [label in ("en", "ms", "ms-Arab", "id") for _, label in _labelled(others, scratch)]
    note = f"of {len(wrong):,} in {len(others)} languages"
    return Figure(
        "SIB-200 documents called English, Malay or Indonesian", 100 * np.mean(wrong), "%", at_most=2, note=note
    )
