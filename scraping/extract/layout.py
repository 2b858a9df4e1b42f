"""Lays HTML out as blocks of plain text the way a browser shows it.

All text comes through here: articles, posts and selected elements. Extractors choose among whole blocks, so inline
markup can neither lose nor reorder the words of a sentence.
"""

import copy
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from lxml import etree
from lxml.html import HtmlElement

from .markup import parse

_INVISIBLE = frozenset(
    ["script", "style", "noscript", "template", "svg", "iframe", "object", "select", "textarea", "datalist", "title",
     "video", "audio", "canvas", "rt", "rp", "rtc"]
)  # fmt: skip
HEADINGS = frozenset(["h1", "h2", "h3", "h4", "h5", "h6"])
_PARAGRAPHS = frozenset(
    ["p", "div", "section", "article", "main", "header", "footer", "aside", "nav", "blockquote", "pre", "table", "td",
     "th", "ul", "ol", "dl", "figure", "figcaption", "form", "fieldset", "details", "summary", "hr", "center",
     "address", "legend", "dialog", "menu", "hgroup", *HEADINGS]
)  # fmt: skip
_BREAKS = dict.fromkeys(_PARAGRAPHS, 2) | dict.fromkeys(["li", "tr", "dt", "dd", "caption"], 1)
_REWRITTEN = frozenset(["sup", "sub", "math", "img", "script"])
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none", re.I)
_BLOCK_STYLE = re.compile(r"display\s*:\s*(?:block|list-item)", re.I)
_RAISED_STYLE = re.compile(r"vertical-align\s*:\s*(sup|sub)", re.I)
_PREFORMATTED_STYLE = re.compile(r"white-space\s*:\s*pre(?!-line)", re.I)
# Text for screen readers alone, and the drawn copy of a formula whose source is on the page too.
_HIDDEN_CLASS = re.compile(r"(?<!\S)(?:sr-only|screen-reader-text|visually-?hidden|katex-html|MathJax_Preview)(?!\S)")
_FORMULA_IMAGE = re.compile(r"\b(?:math|(?:la)?tex|equation|formula|codecogs|mimetex|ql-img)\b", re.I)
_SPACE = re.compile(r"[ \t\r\n\f\xa0]+")
_CODE_SPACE = re.compile(r"[ \t\r\n\f]+")  # forums indent code with no-break spaces
_OWN_NUMBER = re.compile(r"\(?(?:\d{1,3}|[a-z]|[ivx]+)[.)]\s")
_LIST_STYLES = {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "upper-latin": "A", "lower-roman": "i",
                "upper-roman": "I", "none": ""}  # fmt: skip
_ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
# What follows a number as part of its word, in Latin letters: ordinals, mostly. Other letters there are an exponent.
_NUMBER_ENDING = re.compile(
    r"[eoaºª]|(?i:st|nd|rd|th|[ap]m|tm|bis|ter|[eoa]s|i?[eè](?:re?|me)s?|(?:r|m|n?d|s?t)es?|e?[drtmvn][oa]s?|[èéú]|er?n)"
)
_DIGITS = "0123456789+-−=()"
_MINUS_SIGNS = str.maketrans("‐‑‒–", "−−−−")
_SCRIPT_DIGITS = {"sup": str.maketrans(_DIGITS, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾"), "sub": str.maketrans(_DIGITS, "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎")}
_MATHML = {
    "msup": "{}^{}", "msub": "{}_{}", "msubsup": "{}_{}^{}", "mover": "{}^{}", "munder": "{}_{}",
    "munderover": "{}_{}^{}", "mfrac": "{}/{}", "mroot": "{}^(1/{})",
}  # fmt: skip
_MAX_EXPONENT = 30  # characters
_MAX_COLUMNS = 30
_MAX_CELL = 400  # characters; a table with a longer cell of several blocks lays out the page
_MAX_REPEATED_CELL = 80


@dataclass(slots=True, eq=False)
class Block:
    """A paragraph, heading, list item, table row or piece of code."""

    text: str
    element: HtmlElement
    """The innermost element that holds all of it."""
    tag: str
    """That of the innermost block element."""
    linked: int
    """How many of its characters are in links."""
    breaks: int
    """The line breaks before it."""
    number: str = ""
    """That of the ordered list's item which it starts, such as "3. "."""

    @property
    def numbered_text(self) -> str:
        return self.text if not self.number or _OWN_NUMBER.match(self.text) else self.number + self.text


def blocks_of(root: HtmlElement, without: Collection[HtmlElement] = ()) -> list[Block]:
    return _Layout(without).read(root)


def join_blocks(blocks: Iterable[Block]) -> str:
    return "".join(f"{chr(10) * block.breaks}{block.numbered_text}" for block in blocks).lstrip("\n")


def render(root: HtmlElement, without: Collection[HtmlElement] = ()) -> str:
    """Return an element's text: paragraphs apart, a line for each item or row, and code as it is."""
    return join_blocks(blocks_of(root, without))


def fragment_text(markup: str) -> str:
    """Return the text of a piece of HTML, such as a field of a JSON reply."""
    return render(parse(f"<div>{markup}</div>"))


_Open = tuple[HtmlElement, str, bool, str]
"""An open element, its block's tag, whether it is in a link, and how it treats white space: "", "pre" or "code"."""


class _Layout:
    """One walk over a tree. A space or break is only owed until more text comes, so none pile up or dangle."""

    def __init__(self, without: Collection[HtmlElement]) -> None:
        self._without = without
        self._blocks: list[Block] = []
        self._open: list[_Open] = []
        self._pieces: list[str] = []
        self._holder: _Open | None = None
        self._holder_depth = self._lowest_depth = 0
        self._linked = self._breaks = 0
        self._space = ""
        self._own_lines: set[HtmlElement] = set()
        """The inline elements that their style puts on a line of their own."""
        self._numbers: dict[HtmlElement, str] = {}
        self._number = ""

    def read(self, root: HtmlElement) -> list[Block]:
        self._open.append((root, "div", False, ""))
        walk = etree.iterwalk(root, events=("start", "end"))
        for event, element in walk:
            if event == "end":
                self._close(element, has_tail=element is not root)
            elif not self._enter(element, is_root=element is root):
                walk.skip_subtree()
        self._end_block(2)
        return self._blocks

    def _enter(self, element: HtmlElement, is_root: bool) -> bool:
        """Open an element, and return whether its children are still to be read."""
        tag, (_, block_tag, in_link, spacing) = element.tag, self._open[-1]
        style = element.get("style")
        if tag in _BREAKS:
            self._end_block(_BREAKS[tag])
            block_tag = tag
        if tag == "pre" or (style and _PREFORMATTED_STYLE.search(style) and tag in ("div", "code")):
            spacing = "pre"
        elif tag == "code":
            spacing = spacing or "code"
        if tag == "a" and (target := element.get("href")) is not None:
            in_link = in_link or not (block_tag in HEADINGS and target.startswith("#"))  # a section's own anchor
        self._open.append((element, block_tag, in_link, spacing))
        if not is_root and self._is_hidden(element, tag, style):
            return False
        if tag == "ol" and not spacing:  # in code, it numbers the lines
            self._numbers.update(_item_numbers(element))
        elif tag == "li":
            self._number += self._numbers.get(element, "")
        if style and tag in ("span", "font"):
            if raised := _RAISED_STYLE.search(style):  # word processors write <sup> and <sub> so
                tag = raised[1].lower()
            elif _BLOCK_STYLE.search(style) and "float" not in style:  # a floating one is a drop cap
                self._own_lines.add(element)
                self._space = "\n"
        if tag == "br":
            self._line_break()
        elif tag in _REWRITTEN and (text := _rewritten(element, tag, self._text_before())) is not None:
            if not (text.startswith("$") and self._pieces[-1:] == [text]):  # a formula, and its fallback image
                self._write(text)
            return False
        elif tag == "table" and _holds_data(element):
            self._write_table(element)
            return False
        elif text := element.text:
            self._write(text)
        return True

    def _is_hidden(self, element: HtmlElement, tag: str, style: str | None) -> bool:
        if element in self._without or (tag in _INVISIBLE and tag != "script"):
            return True
        if tag == "button":  # unless a sentence names it, or it is the heading of a section that unfolds
            block_tag = self._open[-1][1]
            is_named = (self._pieces or block_tag == "p") and (element.tail or "").strip()
            return not (is_named or (block_tag in HEADINGS and not self._pieces))
        names = element.get("class", "")
        if style and _HIDDEN_STYLE.search(style):
            return tag not in ("html", "body") and "spoiler" not in names
        return tag == "span" and (bool(_HIDDEN_CLASS.search(names)) or element.get("hidden") is not None)

    def _close(self, element: HtmlElement, has_tail: bool) -> None:
        tag = element.tag
        if tag in _BREAKS:
            self._end_block(_BREAKS[tag])
            if element in self._numbers:
                self._number = ""
        elif element in self._own_lines:
            self._space = "\n"
        self._open.pop()
        self._lowest_depth = min(self._lowest_depth, len(self._open))
        if has_tail and (tail := element.tail):
            self._write(tail)
        elif tag == "del" and getattr(element.getnext(), "tag", "") == "ins":  # 50 corrected to 40 is not 5040
            self._write(" ")

    def _text_before(self) -> str:
        """Return the last two characters written."""
        return f"  {''.join(piece[-2:] for piece in self._pieces[-2:])}{self._space}"[-2:]

    def _line_break(self) -> None:
        if self._open[-1][3] == "pre":
            self._write("\n")
        elif self._space == "\n":
            self._end_block(2)
        elif self._pieces:
            self._space = "\n"
        else:
            self._breaks = min(2, self._breaks + 1)

    def _write(self, text: str) -> None:
        _, _, in_link, spacing = self._open[-1]
        if spacing == "pre":
            words, trailing = text, ""
        else:
            words = text.strip(" \t\r\n\f" if spacing else " \t\r\n\f\xa0")
            if not words or text[0] != words[0]:
                self._space = self._space or " "
            if not words:
                return
            trailing = "" if text[-1] == words[-1] else " "
            if "  " in words or not words.isprintable():
                words = (_CODE_SPACE if spacing else _SPACE).sub(" ", words)
        if not self._pieces:
            self._holder, self._holder_depth = self._open[-1], len(self._open)
            self._lowest_depth = len(self._open)
        else:
            if self._space:
                self._pieces.append(self._space)
            if self._lowest_depth < self._holder_depth:
                self._holder, self._holder_depth = self._open[self._lowest_depth - 1], self._lowest_depth
        self._pieces.append(words)
        self._linked += len(words) * in_link
        self._space = trailing

    def _end_block(self, breaks: int) -> None:
        if self._pieces and self._holder:
            # Soft hyphens and byte-order marks are invisible, and would split a word for every later stage.
            text = "".join(self._pieces).replace("\xad", "").replace("\ufeff", "").replace("\xa0", " ")
            if text := text.strip("\r\n").rstrip():
                self._blocks.append(Block(text, *self._holder[:2], self._linked, self._breaks, self._number))
                self._breaks, self._number = 0, ""
            self._pieces, self._linked = [], 0
        self._breaks, self._space = max(self._breaks, breaks), ""

    def _write_table(self, table: HtmlElement) -> None:
        """Write a line for each row, with every cell in its own column."""
        for caption in table.iterchildren("caption"):
            self._blocks += blocks_of(caption, self._without)
        spanning: dict[int, tuple[int, str]] = {}  # column -> the last row that a cell from above covers, and its text
        for number, row in enumerate(table.iter("tr")):
            if self._is_hidden(row, "tr", row.get("style")):
                continue
            texts = {column: text for column, (last, text) in spanning.items() if last >= number}
            column = linked = 0
            for cell in row.iterchildren("td", "th"):
                inner = [] if self._is_hidden(cell, "td", cell.get("style")) else blocks_of(cell, self._without)
                text = " ".join(" ".join(block.numbered_text for block in inner).split())
                linked += sum(block.linked for block in inner)
                while column in texts:
                    column += 1
                width, height = (_span(cell, name) if column < _MAX_COLUMNS else 1 for name in ("colspan", "rowspan"))
                for covered in range(column, column + (width if column + width <= _MAX_COLUMNS else 1)):
                    texts[covered] = own = text if covered == column else ""
                    if height > 1 and width <= _MAX_COLUMNS:
                        spanning[covered] = number + height - 1, own if len(own) <= _MAX_REPEATED_CELL else ""
            cells = [texts.get(index, "") for index in range(max(texts, default=-1) + 1)]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                self._blocks.append(Block(" | ".join(cells).lstrip(), row, "tr", linked, self._breaks, self._number))
                self._breaks, self._number = 1, ""


def _item_numbers(ordered: HtmlElement) -> Iterator[tuple[HtmlElement, str]]:
    """Yield the items of an ordered list, each with the number or letter that a browser shows before it."""
    styles = (
        _LIST_STYLES.get(word) for word in re.findall(r"list-style[\w-]*\s*:\s*([\w-]+)", ordered.get("style", ""))
    )
    kind = next((style for style in styles if style is not None), ordered.get("type") or "1")
    items = [item for item in ordered.iterchildren("li") if not _HIDDEN_STYLE.search(item.get("style", ""))]
    step = 1 if ordered.get("reversed") is None else -1
    number = _integer(ordered, "start", 1 if step > 0 else len(items)) - step
    for item in items if kind else ():
        label = str(number := _integer(item, "value", number + step))
        if kind in ("a", "A") and 0 < number <= 26:
            label = chr(ord(kind) + number - 1)
        elif kind in ("i", "I") and 0 < number < 40:
            label = "x" * (number // 10) + _ROMAN_UNITS[number % 10]
        yield item, f"{label.upper() if kind == 'I' else label}. "


def _integer(element: HtmlElement, name: str, default: int) -> int:
    value = element.get(name, "").strip()[:9]
    return int(value) if value.removeprefix("-").isdecimal() else default


def _span(cell: HtmlElement, name: str) -> int:
    return max(1, _integer(cell, name, 1))


def _holds_data(table: HtmlElement) -> bool:
    """Tell a table of data, whose rows are lines, from one that lays out a page, whose cells are blocks."""
    if next(table.iterdescendants("table", "pre", "form", "h1", "h2"), None) is not None:
        return False
    if not any(len(row) > 1 for row in table.iter("tr")) or _has_text_outside_cells(table):
        return False
    cells = (cell for cell in table.iter("td") if next(cell.iter("p", "div", "br", "li"), None) is not None)
    return all(len(" ".join(cell.text_content().split())) <= _MAX_CELL for cell in cells)


def _has_text_outside_cells(element: HtmlElement) -> bool:
    if (element.text or "").strip() or any((child.tail or "").strip() for child in element):
        return True
    cells = ("td", "th") if element.tag == "tr" else ("caption",)
    return any(_has_text_outside_cells(child) for child in element if child.tag not in cells)


def _rewritten(element: HtmlElement, tag: str, before: str) -> str | None:
    """Return the text for an element whose meaning is not in its characters alone, or None to read it as usual."""
    if tag == "script":
        return _tex(element.text or "") if element.get("type", "").startswith("math/tex") else ""
    if tag == "img":
        return _image_text(element)
    if tag == "math":
        source = element.get("alttext") or element.xpath("string(.//annotation[contains(@encoding, 'tex')])")
        return _tex(source) if source.strip() else _mathml(element)
    return _raised_or_lowered(element, tag, before)


def _raised_or_lowered(element: HtmlElement, tag: str, before: str) -> str | None:
    text: str = element.text_content().translate(_MINUS_SIGNS)
    if len(text.strip()) > _MAX_EXPONENT:
        return None
    if 0 < len(element.xpath(".//sup | .//sub")) < 5:  # 2 to the 2³ is not 2²³
        inner = copy.copy(element)
        inner.tag, inner.attrib["style"] = "span", ""
        text = text.replace(text.strip(), render(inner))
    word = text.strip()
    if re.fullmatch(r"[-−+(]*[0-9][-−+=()0-9]*|[-−+]", word):
        return text.translate(_SCRIPT_DIGITS[tag])
    # 1st, 2e and Mme are words, and [3] is a note; 2^mn, e^kt and V_max are not.
    is_variable = before[1].islower() and not before[0].isalpha()
    is_ending = word.isalpha() and not is_variable and len(word) > 1
    if before[1].isdigit() or before[1] == ")":
        is_ending = bool(_NUMBER_ENDING.fullmatch(word)) or (is_ending and not word.isascii())
    if (tag == "sup" and is_ending) or not re.match(r"[\w)][-−+±√(]*\w", before[1] + text):
        return None
    return ("^" if tag == "sup" else "_") + text.replace(word, _grouped(word))


def _grouped(term: str) -> str:
    return term if re.fullmatch(r"[-−]?[\w.]*|.|\([^()]*\)", term) else f"({term})"


def _tex(source: str) -> str:
    source = re.sub(r"^\{\\(?:display|text)style\s*(.*)\}$", r"\1", " ".join(source.split())).strip("$ ")
    return f"${source}$" if source else ""


def _image_text(image: HtmlElement) -> str:
    """Return the alt text of a formula or an emoji, which is part of its sentence. A picture's is not."""
    alt: str = image.get("alt", "").strip()
    if not alt or len(alt) > 1000:
        return ""
    if len(alt) <= 12 and not re.search(r"[^\Wﷺﷻ]|[!-~]", alt):
        return alt
    is_tex = re.search(r"\\[a-zA-Z]{2}|\w\^[\w{]|^\S{1,12} ?= ?[^=]{1,30}$", alt) and not re.search(r"https?:|:\\", alt)
    named = _FORMULA_IMAGE.search(image.get("class", "")) or re.search(r"latex|/math/render", image.get("src", ""))
    return _tex(alt) if is_tex or named else ""


def _mathml(element: HtmlElement, depth: int = 0) -> str:
    if element.tag in ("annotation", "annotation-xml") or depth > 100:
        return ""
    terms = [_mathml(child, depth + 1) + (child.tail or "").strip() for child in element]
    if (form := _MATHML.get(element.tag)) and form.count("{}") == len(terms):
        return form.format(*map(_grouped, terms))
    separator = {"mtable": "; ", "mtr": ", ", "mfenced": ", "}.get(element.tag, "")
    own: str = element.text or ""
    text = (own if element.tag == "mtext" else own.strip()) + separator.join(terms)
    return {"msqrt": f"√{_grouped(text)}", "mfenced": f"({text})"}.get(element.tag, text)
