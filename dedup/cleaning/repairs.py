"""Repairs one text. This is the slow path: `measuring` says which texts need it."""

import html
import re
import unicodedata
from collections.abc import Collection
from html.entities import html5

import regex

from .measuring import CONTROL_CHARACTERS, CONTROLS, ENCODING, LINE_BREAKS, MARKUP, MAX_LINE_BREAKS, NFC, measure

_FLAGS = {"markup": MARKUP, "encoding": ENCODING, "controls": CONTROLS, "nfc": NFC, "line_breaks": LINE_BREAKS}
_CONTROLS = re.compile(CONTROL_CHARACTERS)
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_LINE_BREAKS = re.compile("[\r\n]" * (MAX_LINE_BREAKS + 1) + "+")
# Two or more of the characters that a one-byte codec yields, or a control character from Latin-1's upper half.
_HIGH = r"[\x80-\u0491\u2010-\u25ff\ufb01\ufb02]"
_MAY_BE_MISREAD = re.compile(rf"{_HIGH}(?:{_HIGH}+|(?<=[\x80-\x9f]))")
_BLOCK_TAGS = ("p", "div", "li", "tr", "blockquote", "h1", "h2", "h3", "h4", "h5", "h6", "hr")
_TAGS = "|".join(_BLOCK_TAGS) + "|br|a|b|i|u|em|strong|span|font|img|ul|ol|table|tbody|td|th|center|figure|iframe"
_TAG_OR_ENTITY = re.compile(
    rf"""(?i)</?(?P<name>{_TAGS})(?:\s+[\w:-]+=(?:"[^"<]*"|'[^'<]*'|[^\s<>]+))*\s*/?>"""
    r"|&(?:amp;)*(?:#[0-9]{2,6}|#x[0-9a-f]{2,5}|[a-z]{2,8});"
)
_HIDDEN = re.compile(r"(?is)<(script|style)\b[^<>]{0,300}>.{0,5000}?</\1>")
_ABOUT_MARKUP = re.compile(r"(?i)`|(?<![./])\b(?:x?html5?|xml|css)\b")
_SOUND = regex.compile(
    r"((?<=[\p{Lu}“‘«„])[Â-ß][”’»›“…–—®™ \xa0]|(?<=\p{Ll})[à-ï][”’»…–—\xa0]{2}"
    r"|(?<=[ -~]{5})[ -~]{20,}(?=[ -~]{5}))"  # and long stretches of ASCII, on which ftfy would spend its time
)


def repair(text: str, suspected: int, skip: Collection[str] = ()) -> tuple[str, list[str]]:
    """Returns the repaired text, and the repairs that changed it."""
    made: list[str] = []
    for name, step in _STEPS.items():
        # One repair can call for the next: taking a control character away joins what it stood between.
        if (made or suspected & _FLAGS[name]) and name not in skip and (new := step(text)) != text:
            text = new
            made.append(name)
    return text, made


def repaired(texts: list[str]) -> list[str]:
    """Returns the texts with every repair made, so that they compare with cleaned documents."""
    return [repair(text, flags)[0] for text, flags in zip(texts, measure(texts).suspected.tolist(), strict=True)]


def _fix_encoding(text: str) -> str:
    """Line by line, since a page often mixes sound and misread parts."""
    return "\n".join(map(_fix_line, text.split("\n")))


def _looks_misread(line: str) -> bool:
    """ftfy's own test, which is slow, on the few places that can fail it."""
    from ftfy.badness import is_bad

    return any(is_bad(line[max(run.start() - 3, 0) : run.end() + 3]) for run in _MAY_BE_MISREAD.finditer(line))


def _fix_line(line: str) -> str:
    """Capitals that are UTF-8 by chance, as in “XÃ”, change only if the whole line was misread."""
    from ftfy import fix_encoding

    if line.isascii() or not _looks_misread(line):
        return line
    pieces = _SOUND.split(line)
    fixed = "".join(
        piece if index % 2 or piece.isascii() else fix_encoding(piece) for index, piece in enumerate(pieces)
    )
    if fixed == line:
        return line
    try:  # one layer at a time, since ftfy would go on into the sound text beneath
        return _fix_line(line.encode("sloppy-windows-1252").decode())
    except UnicodeError:
        return fixed


def _remove_markup(text: str) -> str:
    """Removes tags and entities that an extractor left, unless the text is about them or quotes code."""
    if not _TAG_OR_ENTITY.search(text) or _ABOUT_MARKUP.search(_TAG_OR_ENTITY.sub(" ", text)):
        return text

    def replacement(found: re.Match[str]) -> str:
        if not (name := (found["name"] or "").lower()):
            return _unescaped(found[0].replace("&amp;", "&", found[0].count(";") - 1))
        if found[0] == f"<{name}>" and name not in ("br", "hr") and f"</{name}>" not in closed:
            return found[0]  # as in "if a <b> c"
        is_closing, follows_text = found[0][1] == "/", found.start() and found.string[found.start() - 1] not in "\n>"
        if name == "br" or (name in _BLOCK_TAGS and (is_closing or follows_text)):
            return "\n"
        return " " if name in ("td", "th") and is_closing else ""

    closed = {f"</{name.lower()}>" for name in re.findall(r"</(\w+)>", text)}
    return _TAG_OR_ENTITY.sub(replacement, _HIDDEN.sub("", text))


def _unescaped(entity: str) -> str:
    """html.unescape alone would find an entity at the start of any word, and make "¬es;" of "&notes;"."""
    return html.unescape(entity).replace("\xa0", " ") if entity[1] == "#" or entity[1:] in html5 else entity


def _remove_controls(text: str) -> str:
    """A form feed or vertical tab parts words, so it becomes a line break."""
    return _CONTROLS.sub("", _TERMINAL_COLOUR.sub("", text).replace("\f", "\n").replace("\v", "\n"))


def _cap_line_breaks(text: str) -> str:
    if "\r" not in text and "\n" * (MAX_LINE_BREAKS + 1) not in text:  # far quicker than the pattern
        return text
    return _LINE_BREAKS.sub(lambda run: run[0].replace("\r\n", "\n")[:MAX_LINE_BREAKS], text)


_STEPS = {
    "markup": _remove_markup,
    "encoding": _fix_encoding,
    "controls": _remove_controls,
    "nfc": lambda text: unicodedata.normalize("NFC", text),
    "line_breaks": _cap_line_breaks,
}
