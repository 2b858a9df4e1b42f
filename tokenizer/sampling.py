"""The text that a tokenizer is trained on: bounded, seeded, from every source, balanced among languages."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from mallam.config.data import TokenizerConfig
from mallam.documents import utf8_texts
from mallam.errors import UserError
from mallam.files import digest_of
from mallam.inputs import Input, total_size
from mallam.languages import with_languages
from mallam.stage import Job, Runner

from .held_out import HeldOut, Rule
from .windows import Window, windows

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


def draw_sample(
    runner: Runner, inputs: Sequence[Input], held_out: Mapping[str, HeldOut], settings: TokenizerConfig
) -> dict[str, list[str]]:
    """Returns passages by language. It is the workers' last pass."""
    sizes = sum((each.language_bytes for each in held_out.values()), Counter[str]())
    if not sizes:
        raise UserError("There is no text to train a tokenizer on. Check the sources and what was dropped.")
    rates, jobs = sampling_rates(sizes, settings.sample_size, settings.temperature), []
    for source in inputs:
        rule, seed = held_out[source.name].rule, f"{settings.seed}/{source.name}"
        key = digest_of([source.digest, rates, repr(rule), seed])
        jobs.append(Job(source.name, partial(_sample_window, rates, rule, seed), windows(source), key=key))
    sample: dict[str, list[str]] = {}
    for _, drawn in runner.map("sampling", jobs, total_size(inputs)):
        for language, texts in drawn.items():
            sample.setdefault(language, []).extend(texts)
    runner.stop_workers()
    return dict(sorted(sample.items()))


def _sample_window(rates: Mapping[str, float], rule: Rule, seed: str, window: Window) -> dict[str, list[str]]:
    table = with_languages(rule.training(window.read()))
    passages: dict[str, list[bytes]] = {}
    for language, text in zip(table["lang"].to_pylist(), utf8_texts(table), strict=True):
        passages.setdefault(language, []).extend(_passages(text))
    return {lang: list(_draw(found, rates.get(lang, 0), f"{seed}/{window.number}")) for lang, found in passages.items()}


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
