"""Turns a PDF into paragraphs, or says why its text cannot be trusted."""

import json
import re
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

from ..pages import Skip

_READER = [sys.executable, "-P", str(Path(__file__).with_name("pdf_lines.py"))]
_SENTENCE_END = re.compile(r"[.!?:。！？؟۔][\"'”’)\]」]*[\d⁰¹²³⁴-⁹]{0,3}$")
_ITEM = re.compile(r"[•▪●◦]|(?:\(?[a-z]\)|\(?[ivx]+\)|\d{1,2}[.)]|\[\d+\])\s")
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_PRESENTATION_FORMS = re.compile(
    "[\u2f00-\u2fdf\ufb00-\ufdf9\ufe70-\ufefc]+"
)  # Kangxi radicals, ligatures, Arabic shapes
_CUT_WORD = re.compile(r"(?<![\w-])([\w-]*\w)-\n(\w+)")
_COMPOUND_STARTS = frozenset(["al", "anti", "e", "half", "non", "pasca", "self", "well"])
_MOST_DAMAGED_WORDS = 0.01


def pdf_text(data: bytes) -> str:
    text = "\n".join(_read_lines(data))
    _require_sound(text)
    text = _PRESENTATION_FORMS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text.replace("\ufffd", ""))
    lines = [line.strip() for line in text.replace("\xad\n", "-\n").replace("\xad", "").split("\n") if line.strip()]
    return _join_cut_words(join_lines(lines))


def _read_lines(data: bytes) -> list[str]:
    # In a session of its own, so that Ctrl-C is not taken for the file's fault.
    reader = subprocess.run(_READER, input=data, capture_output=True, start_new_session=True, check=False)
    if reader.returncode:
        cause = signal.strsignal(-reader.returncode) if reader.returncode < 0 else reader.stderr.decode()[-200:].strip()
        raise Skip("unreadable_pdf", f"the parser crashed on it, or ran out of time or memory ({cause})")
    result = json.loads(reader.stdout)
    if "reason" in result:
        raise Skip(result["reason"], result["detail"])
    return list(result["lines"])


def _require_sound(text: str) -> None:
    words = text.split()
    most = _MOST_DAMAGED_WORDS * max(len(words), len(text) / 8)
    # A lone unknown glyph is a bullet or a symbol, but one after a letter is a hole in a word.
    holes = sum(unicodedata.category(found[0])[0] in "LM" for found in re.finditer("[^\ufffd](?=\ufffd)", text))
    if holes > most or text.count("\ufffd") > len(text) / 5:
        raise Skip("unreadable_pdf", "its fonts do not say which letters they draw")
    # No word starts with a vowel sign, but in Tamil and its kin some are drawn before their consonant.
    if sum(unicodedata.category(word[0]) == "Mc" for word in words) > most:
        raise Skip("garbled", "it stores letters in the order in which they are drawn, not read")


def join_lines(lines: list[str]) -> str:
    """Join lines into paragraphs, but keep the break after a hyphen.

    A paragraph ends at a line that stops short of its neighbours' width, or before a list item.
    """
    pieces = []
    for row, line in enumerate(lines[:-1]):
        nearby = sorted(len(other) for other in lines[max(0, row - 6) : row + 7])
        pieces += [line, _separator(line, lines[row + 1], width=nearby[len(nearby) * 3 // 4])]
    return "".join(pieces + lines[-1:])


def _separator(line: str, following: str, width: int) -> str:
    if re.search(r"\w-$", line):
        return "\n" if following[0].isalnum() else ""
    ended = bool(_SENTENCE_END.search(line))
    if ended and (len(line) < 0.85 * width or _ITEM.match(following)):
        return "\n\n"
    if not ended and len(line) < 0.6 * width and not following[0].islower():
        return "\n\n"
    return "" if _UNSPACED.match(line[-1]) and _UNSPACED.match(following[0]) else " "


def _join_cut_words(text: str) -> str:
    """Join each word that a line's end cut, and keep its hyphen if that belongs to the word."""
    words = set(re.findall(r"\w+(?:-\w+)*", _CUT_WORD.sub(" ", text).lower()))
    verdicts = {cut.groups(): _has_own_hyphen(cut[1], cut[2], words) for cut in _CUT_WORD.finditer(text)}
    # Word processors do not hyphenate by default, and then every hyphen is the word's own.
    known = [verdict for verdict in verdicts.values() if verdict is not None]
    usually = len(known) >= 3 and sum(known) > 0.9 * len(known)

    def join(cut: re.Match[str]) -> str:
        verdict = verdicts[cut.groups()]
        return f"{cut[1]}-{cut[2]}" if (usually if verdict is None else verdict) else cut[1] + cut[2]

    return re.sub(r"(?<=\w-)\n(?=\w)", "", _CUT_WORD.sub(join, text))


def _has_own_hyphen(left: str, right: str, words: set[str]) -> bool | None:
    """Judge by the document's other words, then by the word's shape; None if neither tells."""
    is_name_or_number = not (left[-1] + right[0]).isalpha() or (right[0].isupper() and not (left + right).isupper())
    left, right = left.lower(), right.lower()
    if f"{left}-{right}" in words or left + right in words:
        return f"{left}-{right}" in words
    is_doubled = len(right) > 2 and right[1:4] in left[1:]  # kanak-kanak, berlari-lari, sayur-mayur
    are_words = min(len(left), len(right)) > 2 and {left, right} <= words
    return is_name_or_number or is_doubled or are_words or left in _COMPOUND_STARTS or None
