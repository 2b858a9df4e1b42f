"""Mends one text. This is the slow path: `measuring` says which texts need it."""

import re
import unicodedata
from collections.abc import Collection

import regex

from .measuring import CONTROL_CHARACTERS, CONTROLS, ENCODING, LINE_BREAKS, MAX_LINE_BREAKS, NFC

_FLAGS = {"encoding": ENCODING, "controls": CONTROLS, "nfc": NFC, "line_breaks": LINE_BREAKS}
_CONTROLS = re.compile(CONTROL_CHARACTERS)
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_LINE_BREAKS = re.compile("[\r\n]" * (MAX_LINE_BREAKS + 1) + "+")
_TWO_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]{2}|[\x80-\x9f]")
_UTF8_BY_CHANCE = regex.compile(r"((?<=[\p{Lu}“‘«„])[Â-ß][”’»›“…–—®™ \xa0]|(?<=\p{Ll})[à-ï][”’»…–—\xa0]{2})")


def repair(text: str, suspected: int, skip: Collection[str] = ()) -> tuple[str, list[str]]:
    """The mended text, and the repairs that changed it."""
    made: list[str] = []
    for name, mend in _STEPS.items():
        # One repair can call for the next: taking a control character away joins what it stood between.
        if (made or suspected & _FLAGS[name]) and name not in skip and (mended := mend(text)) != text:
            text = mended
            made.append(name)
    return text, made


def _mend_encoding(text: str) -> str:
    """Line by line, since a page often mixes sound and misread parts."""
    return "\n".join(_fix_line(line) if _TWO_BEYOND_ASCII.search(line) else line for line in text.split("\n"))


def _fix_line(line: str) -> str:
    """Capitals that are UTF-8 by chance, as in “XÃ”, change only if the whole line was misread."""
    from ftfy import fix_encoding

    pieces = _UTF8_BY_CHANCE.split(line)
    fixed = "".join(piece if index % 2 else fix_encoding(piece) for index, piece in enumerate(pieces))
    if fixed == line:
        return line
    try:  # one layer at a time, since ftfy would go on into the sound text beneath
        return _fix_line(line.encode("sloppy-windows-1252").decode())
    except UnicodeError:
        return fixed


def _remove_controls(text: str) -> str:
    """A form feed or vertical tab parts words, so it becomes a line break."""
    return _CONTROLS.sub(lambda found: "\n" * (found[0] in "\f\v"), _TERMINAL_COLOUR.sub("", text))


def _cap_line_breaks(text: str) -> str:
    return _LINE_BREAKS.sub(lambda run: run[0].replace("\r\n", "\n")[:MAX_LINE_BREAKS], text)


_STEPS = {
    "encoding": _mend_encoding,
    "controls": _remove_controls,
    "nfc": lambda text: unicodedata.normalize("NFC", text),
    "line_breaks": _cap_line_breaks,
}
