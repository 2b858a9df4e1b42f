"""The text that a tokenizer is trained on: bounded, seeded, from every source, balanced among languages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from mallam.config.data import HeldOutConfig

from ..held_out import without_held_out
from ..languages import with_languages
from ..windows import Window, utf8_texts

MAX_REPEATS = 4
# BPE training is quadratic in the length of a word, and a line of Mandarin can be a single one.
PASSAGE_BYTES = 4096


def sampling_rates(sizes: Mapping[str, int], budget: int, temperature: float) -> dict[str, float]:
    """How often each language's text is counted, so that its share is its size to the power 1 / temperature.

    The largest language is counted at most once, and a small one at most MAX_REPEATS times.
    """
    largest = max(sizes.values())
    boosts = {language: (largest / size) ** (1 - 1 / temperature) for language, size in sizes.items() if size}

    def rates(scale: float) -> dict[str, float]:
        return {language: min(scale * boost, MAX_REPEATS) for language, boost in boosts.items()}

    def fits(scale: float) -> bool:
        return sum(rate * sizes[language] for language, rate in rates(scale).items()) <= budget

    low, high = float(fits(1.0)), 1.0
    for _ in range(60):
        low, high = (middle, high) if fits(middle := (low + high) / 2) else (low, middle)
    return rates(low)


@dataclass(frozen=True)
class Sampler:
    rates: Mapping[str, float]
    limits: Mapping[str, int]
    """Each source's held-out limit."""
    held_out: HeldOutConfig
    seed: int

    def __call__(self, window: Window) -> tuple[int, dict[str, list[str]]]:
        """The window's size, and its share of the sample by language."""
        table = with_languages(without_held_out(window.read(), self.limits[window.source], self.held_out))
        passages: dict[str, list[bytes]] = {}
        for language, text in zip(table["lang"].to_pylist(), utf8_texts(table), strict=True):
            passages.setdefault(language, []).extend(_passages(text))
        name = f"{self.seed}/{window.source}/{window.number}"
        drawn = {lang: list(_draw(found, self.rates.get(lang, 0), name)) for lang, found in passages.items()}
        return window.size, drawn


def _passages(text: bytes) -> list[bytes]:
    """Cut before a space where one is near, so that words stay whole."""
    if len(text) <= PASSAGE_BYTES:
        return [text] if text else []
    marks = range(PASSAGE_BYTES, len(text), PASSAGE_BYTES)
    cuts = [space if (space := text.rfind(b" ", mark - 200, mark)) > 0 else mark for mark in marks]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


def _draw(passages: list[bytes], rate: float, name: str) -> Iterator[str]:
    """`rate` times the passages' bytes. Rounds over them are whole, but for the last."""
    left = int(rate * sum(map(len, passages)))
    order = np.argsort([xxh3_64_intdigest(f"{name}/{at}".encode()) for at in range(len(passages))], kind="stable")
    while left > 0:
        for at in order.tolist():
            yield passages[at][:left].decode(errors="ignore")
            if (left := left - len(passages[at])) <= 0:
                return
