"""Rules on length, symbols and repetition."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mallam.config.data import Limits
from mallam.words import ngram_hashes

from .lines import count_repeats, split_lines, sum_by_text
from .measuring import CHARACTERS_PER_WORD, SCRIPTS, Measures

_PHRASE_WORDS = 10


class Check(NamedTuple):
    rule: str
    values: NDArray[np.float64] | NDArray[np.int64]
    key: str
    """The limit's name in the profile. It begins with `min_` or `max_`."""


def failures(texts: pa.Array, measures: Measures, limits: Limits) -> Iterator[tuple[int, str, str]]:
    """(text, rule, value against limit) for each rule that a text fails, in the order of the rules."""
    for rule, values, key in _checks(texts, measures):
        if (limit := getattr(limits, key)) is not None:
            for row in np.flatnonzero(values < limit if key.startswith("min_") else values > limit).tolist():
                value = values[row].item()
                yield row, rule, f"{round(value, 3)}, and {key} is {limit}"


def _checks(texts: pa.Array, measures: Measures) -> list[Check]:
    visible = np.maximum(measures.visible, 1)
    words, repeated_phrases = _words_and_repetition(texts, measures.script)
    lines = split_lines(texts)
    in_lines = sum_by_text(lines.sizes, lines.offsets)
    repeated_lines = count_repeats(lines.hashes, lines.offsets, lines.sizes) / np.maximum(in_lines, 1)
    return [
        Check("garbled", measures.garbled / visible, "max_garbled"),
        Check("symbols", (measures.visible - measures.letters - measures.digits) / visible, "max_symbols"),
        Check("long_words", measures.in_long_words / visible, "max_long_words"),
        Check("too_short", words, "min_words"),
        Check("too_long", words, "max_words"),
        Check("few_letters", measures.letters / visible, "min_letters"),
        Check("long_lines", in_lines // np.maximum(np.diff(lines.offsets), 1), "max_line_length"),
        Check("repeated_lines", repeated_lines, "max_repeated_lines"),
        Check("repeated_phrases", repeated_phrases, "max_repeated_phrases"),
    ]


def _words_and_repetition(texts: pa.Array, scripts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Ten Thai letters recur in any long text, so a phrase is longer where a character counts as a word."""
    phrase_words = _PHRASE_WORDS * np.array([CHARACTERS_PER_WORD.get(name, 1) for name in SCRIPTS])[scripts]
    words, repetition = np.zeros(len(texts), np.int64), np.zeros(len(texts))
    for n in np.unique(phrase_words).tolist():
        rows = np.flatnonzero(phrase_words == n)
        phrases = ngram_hashes(texts if len(rows) == len(texts) else texts.take(rows), n)
        counts = np.diff(phrases.offsets)
        repetition[rows] = count_repeats(phrases.values, phrases.offsets) / np.maximum(counts, 1)
        words[rows] = np.where(counts, counts + n - 1, 0)
    short = np.flatnonzero(words == 0)
    words[short] = np.diff(ngram_hashes(texts.take(short), 1).offsets)
    return words, repetition
