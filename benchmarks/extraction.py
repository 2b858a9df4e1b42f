"""Extraction.

Real pages with gold text. Articles are half of Zyte's benchmark, scored by its F1 over 4-word shingles; forums are
the WCXB threads, scored by its F1 over words. Each peer is scored in each of its modes and its best is given. Speed is
CPU time over the article pages, imports excluded.
"""

import gzip
import json
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from mallam.config.sources import Source
from mallam.scraping.extract.documents import rows_of
from mallam.scraping.pages import Page

from .harness import Bench, Figure

Pairs = list[tuple[str, str]]
"""Each page's output and its gold text."""
Extractor = Callable[[bytes], str | None]


def gold_pages(data: Path, name: str) -> list[dict]:
    folder = data / "html" / name
    pages = [json.loads(line) for line in (folder / "gold.jsonl").read_bytes().splitlines()]
    return [page | {"html": gzip.decompress((folder / page["file"]).read_bytes())} for page in pages]


def _shingles(text: str) -> Counter:
    words = re.findall(r"\w+", text)
    return Counter(tuple(words[start : start + 4]) for start in range(max(len(words) - 3, bool(words))))


def article_f1(pairs: Pairs) -> float:
    counts = [(_shingles(output), _shingles(gold)) for output, gold in pairs]
    precision = fmean((output & gold).total() / output.total() for output, gold in counts if output)
    recall = fmean((output & gold).total() / gold.total() for output, gold in counts if gold)
    return 2 * precision * recall / (precision + recall)


def forum_f1(pairs: Pairs) -> float:
    counts = [[Counter(re.findall(r"\w+", text.lower())) for text in pair] for pair in pairs]
    return fmean(2 * (output & gold).total() / (output.total() + gold.total()) for output, gold in counts)


def _ours(mode: str) -> Extractor:
    source = Source.model_validate({"path": "pages", "extractor": mode})
    return lambda html: next(rows_of([Page("page", html, "text/html")], source))["text"]


def _peers() -> dict[str, Extractor]:
    from resiliparse.extract.html2text import extract_plain_text
    from trafilatura import extract

    return {
        "trafilatura": lambda html: extract(html, include_comments=False),
        "trafilatura with comments": lambda html: extract(html),
        "trafilatura, fast": lambda html: extract(html, fast=True, include_comments=False),
        "resiliparse": lambda html: extract_plain_text(html.decode(), main_content=True, alt_texts=False),
    }


def _measure(extract: Extractor, pages: list[dict], score: Callable[[Pairs], float]) -> tuple[float, float]:
    """F1, and pages a CPU-second."""
    extract(pages[0]["html"])
    started = time.process_time()
    outputs = [extract(page["html"]) or "" for page in pages]
    seconds = time.process_time() - started
    return score([(output, page["text"]) for output, page in zip(outputs, pages, strict=True)]), len(pages) / seconds


def run(bench: Bench) -> list[Figure]:
    figures = []
    sets = (("Articles", "articles", article_f1, 0.968), ("Forums", "forums_wcxb", forum_f1, 0.85))
    for title, name, score, target in sets:
        pages = gold_pages(bench.data, name)[: 10 if bench.quick else None]
        peers = {peer: _measure(extract, pages, score) for peer, extract in _peers().items()}
        best = max(peers, key=lambda peer: peers[peer][0])
        f1, speed = _measure(_ours("exact"), pages, score)
        note = f"{len(pages)} pages; the best peer ({best}) has {peers[best][0]:.3f}"
        figures.append(Figure(f"{title}, F1", f1, at_least=target, note=note))
        if name == "articles":
            fast_f1, fast_speed = _measure(_ours("fast"), pages, score)
            note = f"{speed:.0f} pages a second against {peers[best][1]:.0f}"
            figures.append(Figure("Articles, speed against that peer", speed / peers[best][1], "x", note=note))
            note = f"{fast_speed:.0f} pages a second, at an F1 of {fast_f1:.3f}"
            figures.append(Figure("`extractor: fast`, speed against the default", fast_speed / speed, "x", note=note))
    return figures
