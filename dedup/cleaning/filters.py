"""The rules that drop a document by its counts: a profile's limits on length and repetition, and spam."""

import functools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from mallam.config.data import Limits

from .lines import split_lines
from .measuring import CHARACTERS_PER_WORD, SCRIPTS, Lexicon, Measures, hashed, repeats, word_list

Finding: TypeAlias = tuple[int, str, str]
"""A document's row, the rule that drops it, and the detail."""

_PHRASE_WORDS, _VERSE_LINE_BYTES = 10, 60


def beyond_limits(texts: pa.Array, measures: Measures, limits: Limits) -> Iterator[Finding]:
    """Each limit that each text breaks, in the order of the rules."""
    visible, lines = np.maximum(measures.visible, 1), split_lines(texts)
    in_lines, line_counts = lines.sum_by_text(lines.sizes), np.diff(lines.offsets)
    repeated_lines = repeats(lines.hashes, lines.offsets[:-1], line_counts, np.ones_like(line_counts), lines.sizes)
    # Ten Thai letters recur in any long text, so a phrase is longer where a character counts as a word.
    n = _PHRASE_WORDS * np.array([CHARACTERS_PER_WORD.get(name, 1) for name in SCRIPTS])[measures.script]
    repeated_phrases = repeats(measures.hashes, measures.first_word, measures.words, n)
    line_bytes = in_lines // np.maximum(line_counts, 1)
    shares = np.array([repeated_lines / in_lines.clip(1), repeated_phrases / (measures.words - n + 1).clip(1)])
    # Verse has refrains, so it may repeat as much as it has of its own before that counts.
    shares = np.where(line_bytes <= _VERSE_LINE_BYTES, (2 * shares - 1).clip(0), shares)
    for rule, values, key in (
        ("garbled", measures.garbled / visible, "max_garbled"),
        ("symbols", (measures.visible - measures.letters - measures.digits) / visible, "max_symbols"),
        ("long_words", measures.in_long_words / visible, "max_long_words"),
        ("too_short", measures.words, "min_words"),
        ("too_long", measures.words, "max_words"),
        ("few_letters", measures.letters / visible, "min_letters"),
        ("long_lines", line_bytes, "max_line_length"),
        ("repeated_lines", shares[0], "max_repeated_lines"),
        ("repeated_phrases", shares[1], "max_repeated_phrases"),
    ):
        if (limit := getattr(limits, key)) is not None:
            for row in np.flatnonzero(values < limit if key.startswith("min_") else values > limit).tolist():
                yield row, rule, f"{round(values[row].item(), 3)}, and {key} is {limit}"


@functools.cache
def _spam_words() -> Lexicon:
    """Each trade's words, those of selling and of reporting, and each trade's words that have no other use."""
    lists, trades = word_list("spam"), ("gambling", "adult")
    columns = [*(lists[name] + lists[f"{name} or innocent"] for name in trades), lists["selling"], lists["reporting"]]
    return Lexicon([hashed(each) for each in (*columns, *(lists[name] for name in trades))])


def spam(measures: Measures) -> Iterator[Finding]:
    """Spam is full of its trade's words and urges the reader on. News and medicine have words of their own."""
    every, distinct = _spam_words().scores(measures)
    words, selling, reporting = measures.words.clip(1), every[:, 2], every[:, 3]
    for column, rule in enumerate(("gambling_spam", "adult_spam")):
        topic = every[:, column]
        is_dense = (distinct[:, column] >= 3) & (topic >= 0.03 * words) & (topic + selling >= 0.1 * words)
        is_blunt = ((distinct[:, 2] >= 3) | (distinct[:, column] >= 6)) & (distinct[:, 4 + column] >= 2)
        for row in np.flatnonzero(is_dense & is_blunt & (topic + selling > 8 * reporting)).tolist():
            yield row, rule, f"{(topic[row] + selling[row]) / words[row]:.0%} of its words are typical of such spam"
