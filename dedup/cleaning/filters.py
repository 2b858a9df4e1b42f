"""The fixed rules that drop a document: notice pages, spam, and a profile's limits on length and repetition."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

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


_MAX_PAGE_BYTES = 2000
# A page with this much prose of its own is kept, whatever else it says.
_ENOUGH_PROSE_BYTES = 300
# A notice as brief as "404 Not Found" still outweighs one sentence that the lists do not know.
_MIN_NOTICE_BYTES = 100
_MENU_LINE_BYTES, _MENU_LINE_WORDS, _SERVER_NAME_LENGTH = 40, 3, 20

_SENTENCE_END = re.compile(r"(?<=[.!?؟])\s+|(?<=[。！？])|\s*[\n|]\s*")
_LABEL_END = re.compile(r"[\n|:]")
_HEADING_END = re.compile(r"^.{0,40}(?::| [-–—]) ")
_NOT_WORD = regex.compile(r"[^\p{L}\p{M}\p{N}]+")
_QUOTED = re.compile(r'"[^"]*"|“[^”]*”|‘[^’]*’(?!\w)|「[^」]*」|«[^»]*»')
# What may stand before a phrase in a sentence that is the notice itself, rather than a report of one.
_OPENING = re.compile(
    r"(?: (?:\d+|oops|whoops|sorry|we|are|re|but|the|this|that|an?|our|it|looks|like|seems|you|your|error|http|warning"
    r"|notice|note|please|unfortunately|maaf|harap|minta|ops|alamak|ralat|amaran|notis|sila|mohon|anda|nampaknya))* ?"
)


def _status_lines() -> Iterator[str]:
    return (_plain(f"{status.value} {status.phrase}") for status in HTTPStatus if status >= 400)


def _plain(text: str) -> str:
    return str(_NOT_WORD.sub(" ", unicodedata.normalize("NFC", text).lower())).strip()


@functools.cache
def _any_of(patterns: tuple[str, ...]) -> "regex.Pattern[str]":
    """The longest match. Whole words in ASCII; other scripts may have no spaces, or join particles to a word."""
    return regex.compile(rf"(?<![a-z0-9])(?:{'|'.join(patterns) or '(?!)'})(?![a-z0-9])", regex.POSIX)


class Notices:
    """Tells a page that is a notice (an error, a login wall, a cookie banner) from one that mentions it."""

    def __init__(self, more: Mapping[str, Sequence[str]], skip: Collection[str] = ()) -> None:
        lists = {name: [line.replace("'", " ") for line in lines] for name, lines in word_list("notices").items()}
        hints, codes = lists.pop("hints"), [str(status.value) for status in HTTPStatus if status >= 400]
        self._keys = Lexicon([hashed(lists.pop("weak keys")) | hashed([*lists.pop("keys"), *codes], 2)])
        self._hints, self._sequels = tuple(hints), tuple(hints + lists.pop("sequels"))
        lists["error_page"] += _status_lines()
        self._own = {_plain(phrase): rule for rule in more if rule not in skip for phrase in more[rule]}
        self._rules = {rule: "|".join(patterns) for rule, patterns in lists.items() if rule not in skip}
        patterns = [*self._own, *self._rules.values()]
        self._phrases = tuple(patterns)
        self._sieve = "|".join(patterns).replace(" ", r"(?:[^a-z0-9]+)")

    def find(self, texts: pa.Array, measures: Measures) -> Iterator[Finding]:
        """(text, rule, phrase) for each text that is a notice."""
        is_short = pc.binary_length(texts).to_numpy() <= _MAX_PAGE_BYTES
        keys = self._keys.scores(replace(measures, words=measures.words * is_short))[1][:, 0]
        short = np.flatnonzero(is_short if self._own else keys >= 2)
        if not self._sieve or not len(short):
            return
        suspect = pc.match_substring_regex(pc.utf8_lower(texts.take(short)), self._sieve)
        for row in short[suspect.to_numpy(zero_copy_only=False)].tolist():
            if phrase := self._verdict(texts[row].as_py()):
                built_in = (rule for rule, pattern in self._rules.items() if re.fullmatch(pattern, phrase))
                yield row, self._own.get(phrase) or next(built_in), f"says '{phrase}'"

    def _verdict(self, text: str) -> str | None:
        """The first phrase of a page whose notice outweighs its prose."""
        first, notice, prose = None, 0, 0
        for sentence in _SENTENCE_END.split(text):
            size = len(sentence.encode())
            if phrase := self._announced(sentence):
                first, notice = first or phrase, notice + max(size, _MIN_NOTICE_BYTES)
            elif not _is_menu_item(sentence, size) and not _any_of(self._hints).search(_plain(sentence)):
                prose += size
            if prose >= _ENOUGH_PROSE_BYTES:
                return None
        return first or self._in_labels(text) if prose <= max(notice, _MIN_NOTICE_BYTES) else None

    def _in_labels(self, text: str) -> str | None:
        """A phrase that is two labels in a row, as those of a login form are."""
        labels = filter(None, map(_plain, _LABEL_END.split(text)))
        return next((pair for pair in map(" ".join, pairwise(labels)) if _any_of(self._phrases).fullmatch(pair)), None)

    def _announced(self, sentence: str) -> str | None:
        """The phrase that opens the sentence or fills half of it. A quoted phrase is only mentioned."""
        words = " " + _plain(_QUOTED.sub(" quote ", sentence))
        found = _any_of(self._phrases).search(words)
        if not found or 2 * len(found[0]) >= len(words):
            return found[0] if found else None
        opens = _OPENING.fullmatch(words[: found.start()]) and not sentence.endswith("?")
        return found[0] if opens and self._goes_on_as_notice(sentence, found[0], words[found.end() :]) else None

    def _goes_on_as_notice(self, sentence: str, phrase: str, rest: str) -> bool:
        """Not so "Error 404 means that..." or "Something went wrong during the landing"."""
        if len(rest) < _SERVER_NAME_LENGTH or _any_of(self._phrases).search(rest):
            return True
        if any(map(str.isdigit, phrase)):
            return bool(_HEADING_END.search(sentence) or _any_of(self._hints).search(rest))
        # The lists know nothing of the language of a user's phrase.
        return phrase in self._own or bool(_any_of(self._sequels).search(rest))


def _is_menu_item(sentence: str, size: int) -> bool:
    """A line of verse or of a recipe is as short, but has more words."""
    is_short = size < _MENU_LINE_BYTES and len(sentence.split()) <= _MENU_LINE_WORDS
    return is_short and not sentence.endswith((".", "!", "?", "。", "؟"))
