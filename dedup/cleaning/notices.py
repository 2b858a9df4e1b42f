"""Finds the pages that are only a notice: an error, a login wall, a cookie banner or a plea for JavaScript."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from .filters import Finding
from .measuring import Lexicon, Measures, hashed, word_list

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


def _plain(text: str) -> str:
    return str(_NOT_WORD.sub(" ", unicodedata.normalize("NFC", text).lower())).strip()


@functools.cache
def _any_of(patterns: tuple[str, ...]) -> "regex.Pattern[str]":
    """The longest match. Whole words in ASCII; other scripts may have no spaces, or join particles to a word."""
    return regex.compile(rf"(?<![a-z0-9])(?:{'|'.join(patterns) or '(?!)'})(?![a-z0-9])", regex.POSIX)


class Notices:
    """Tells a page that is a notice from one that mentions it."""

    def __init__(self, more: Mapping[str, Sequence[str]], skip: Collection[str] = ()) -> None:
        lists = {name: [line.replace("'", " ") for line in lines] for name, lines in word_list("notices").items()}
        errors = [status for status in HTTPStatus if status >= 400]
        hints, codes = lists.pop("hints"), [str(status.value) for status in errors]
        self._keys = Lexicon([hashed(lists.pop("weak keys")) | hashed([*lists.pop("keys"), *codes], 2)])
        self._hints, self._sequels = tuple(hints), tuple(hints + lists.pop("sequels"))
        lists["error_page"] += (_plain(f"{status.value} {status.phrase}") for status in errors)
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
