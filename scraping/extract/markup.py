"""Parsing HTML within limits, and writing an element out as plain text."""

import codecs
import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

import charset_normalizer
from lxml import etree, html
from lxml.cssselect import CSSSelector
from lxml.html import HtmlElement

from ..pages import Skip

_BOMS = ((codecs.BOM_UTF8, "utf-8-sig"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_HEADER_CHARSET = re.compile(r"charset\s*=\s*[\"']?([\w.:-]+)", re.I)
_PAGE_CHARSET = re.compile(rb"<(?:meta[^>]{0,200}?charset|\?xml[^>]{0,50}?encoding)\s*=\s*[\"']?([\w.:-]+)", re.I)
_NON_ASCII_RUN = re.compile(rb"[^<>\n\x80-\xff]{0,60}[\x80-\xff][^<>\n]{0,2000}")
_NON_ASCII = re.compile(rb"[\x80-\xff]")

# As browsers do: pages that declare the first use characters of the second.
_SUPERSETS = {
    "ascii": "cp1252", "iso8859-1": "cp1252", "iso8859-9": "cp1254", "gb2312": "gb18030", "gbk": "gb18030",
    "big5": "big5hkscs", "shift_jis": "cp932", "euc_kr": "cp949", "tis-620": "cp874",
}  # fmt: skip
_ALIASES = {"x-gbk": "gbk", "windows-874": "cp874", "x-sjis": "shift_jis", "windows-31j": "cp932"}
_WEB_ENCODINGS = ["cp1252", "gb18030", "cp1256", "big5", "cp1251", "cp932", "euc_jp", "cp949", "cp874", "cp1253"]


def decode(body: bytes, content_type: str = "") -> str:
    """A BOM wins, then valid UTF-8, then what the server or the page declares, then a guess."""
    for bom, name in _BOMS:
        if body.startswith(bom):
            return body.decode(name, "replace")
    declared = _declared(body, content_type)
    seven_bit = [name for name in declared if name.startswith("iso2022") or (name.startswith("utf-16") and 0 in body)]
    if (text := _first_exact(body, [*seven_bit, "utf-8"])) is not None:
        return text
    if _is_damaged_utf8(lenient := body.decode("utf-8", "replace")):
        return lenient
    legacy = [name for name in declared if not name.startswith("utf")]
    # Many servers add Latin-1 to every response, and it decodes nearly anything, so it is believed last.
    if (text := _first_exact(body, [name for name in legacy if name != "cp1252"])) is not None:
        return text
    if _looks_western(body):
        return body.decode("cp1252", "replace")
    name = next((name for name in legacy if name != "cp1252"), None) or _guess(body)
    return body.decode(name, "replace")


def _declared(body: bytes, content_type: str) -> list[str]:
    labels = _HEADER_CHARSET.findall(content_type)
    if found := _PAGE_CHARSET.search(body):
        labels.append(found[1].decode())
    return [name for label in labels if (name := _codec(label))]


def _codec(label: str) -> str | None:
    try:
        name = codecs.lookup(_ALIASES.get(label.lower(), label)).name
        b"<>  ".decode(name)  # refuses codecs such as zip and hex, which are not charsets
    except (LookupError, ValueError):
        return None
    return _SUPERSETS.get(name, name)


def _first_exact(body: bytes, names: list[str]) -> str | None:
    for name in names:
        try:
            return body.decode(name)
        except UnicodeError:
            continue
    return None


def _is_damaged_utf8(text: str) -> bool:
    """True for UTF-8 with a few stray bytes, as when a template cuts a summary in mid-character."""
    damaged = text.count("\ufffd")
    sound = len(text) - len(text.encode("ascii", "ignore")) - damaged
    return sound >= 2 * damaged


def _looks_western(body: bytes) -> bool:
    """Accents and curly quotes stand alone among ASCII; other scripts come in runs."""
    in_runs = sum(len(run) for run in re.findall(rb"[\x80-\x9f\xa1-\xff]{3,}", body))
    return in_runs * 5 < len(_NON_ASCII.findall(body))


def _guess(body: bytes) -> str:
    """Guess from the passages that are not ASCII, however far down the page they start."""
    sample = b"\n".join(_NON_ASCII_RUN.findall(body)[:200])
    best = charset_normalizer.from_bytes(sample, cp_isolation=_WEB_ENCODINGS, preemptive_behaviour=False).best()
    if best is None:
        raise Skip("unknown_encoding", "the bytes are not text in any usual encoding")
    return _codec(best.encoding) or best.encoding


MAX_HTML_BYTES = 10_000_000
MAX_ELEMENTS = 100_000

_INVISIBLE = frozenset(
    ["script", "style", "noscript", "template", "svg", "iframe", "object", "button", "select", "textarea", "head"]
)
_PARAGRAPHS = frozenset(
    ["p", "div", "section", "article", "main", "header", "footer", "aside", "nav", "blockquote", "pre", "table",
     "ul", "ol", "dl", "figure", "figcaption", "form", "fieldset", "details", "summary", "hr", "center", "address",
     "h1", "h2", "h3", "h4", "h5", "h6"]
)  # fmt: skip
_LINES = frozenset(["li", "tr", "dt", "dd", "caption"])
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none", re.I)
_SPACE = re.compile(r"[ \t\r\n\f\xa0]+")
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_CLOSING = re.compile(r"</(?:body|html)\s*>", re.I)


def parse(text: str) -> HtmlElement:
    """The tree of a page, or Skip when it is empty or past a limit."""
    # libxml2 discards what follows a stray </html>, which browsers show.
    data = _CLOSING.sub("", _CONTROLS.sub("", text)).encode("utf-8", "replace")
    if len(data) > MAX_HTML_BYTES:
        raise Skip("too_large", f"{len(data):,} bytes of HTML; the limit is {MAX_HTML_BYTES:,}")
    if (tags := data.count(b"<") - data.count(b"</")) > MAX_ELEMENTS:
        raise Skip("too_large", f"{tags:,} elements; the limit is {MAX_ELEMENTS:,}")
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    tree = etree.fromstring(data, parser) if data.strip() else None
    if tree is None:
        raise Skip("no_text", "the page is empty")
    if any("depth" in error.message for error in parser.error_log):
        raise Skip("too_large", "elements are nested more than 2,048 deep")
    return tree


@lru_cache(maxsize=256)
def _compiled(selector: str) -> CSSSelector:
    return CSSSelector(selector, translator="html")


def select(element: HtmlElement, selector: str) -> list[HtmlElement]:
    return list(_compiled(selector)(element))


def outermost(elements: list[HtmlElement]) -> list[HtmlElement]:
    chosen = set(elements)
    return [element for element in elements if chosen.isdisjoint(element.iterancestors())]


def remove(elements: Iterable[HtmlElement]) -> None:
    for element in elements:
        if element.getparent() is not None:
            element.drop_tree()


def title_of(tree: HtmlElement) -> str:
    return " ".join((tree.findtext(".//title") or "").split())


def visible_length(text: str) -> int:
    """In bytes, so that a Han character weighs about what a short word does."""
    return len("".join(text.split()).encode())


def _shown(root: HtmlElement, without: Iterable[HtmlElement]) -> Iterator[tuple[str, str, str | None]]:
    """Each tag that is opened, closed or left out, with the text that follows it."""
    left_out = without if isinstance(without, set) else set(without)
    walk = etree.iterwalk(root, events=("start", "end"))
    skipped = None
    for event, element in walk:
        if event == "end" and element is not root:
            yield "leave" if element is skipped else "close", element.tag, element.tail
        elif event == "start" and element is not root and (element in left_out or _is_hidden(element)):
            skipped = element
            walk.skip_subtree()
        elif event == "start":
            yield "open", element.tag, element.text


def render(root: HtmlElement, without: Iterable[HtmlElement] = ()) -> str:
    """The text as a browser lays it out: paragraphs apart, an item or row a line, code as it is."""
    layout = _Layout()
    for step, tag, text in _shown(root, without):
        if step == "open":
            layout.open(tag)
        elif step == "close":
            layout.close(tag)
        elif tag in _PARAGRAPHS:
            layout.gap(1)
        layout.write(text)
    return layout.text()


def text_length(root: HtmlElement, without: Iterable[HtmlElement], enough: float = math.inf) -> int:
    """The visible length of what `render` would give, counted no further than is `enough`."""
    length = 0
    for _, _, text in _shown(root, without):
        if text and (length := length + visible_length(text)) > enough:
            break
    return length


def fragment_text(markup: str) -> str:
    """The text of a piece of HTML, such as a field of a JSON reply."""
    return render(parse(f"<div>{markup}</div>"))


def _is_hidden(element: HtmlElement) -> bool:
    if element.tag in _INVISIBLE:
        return True
    shown_later = element.tag == "body" or "spoiler" in element.get("class", "")
    return not shown_later and bool(_HIDDEN_STYLE.search(element.get("style", "")))


class _Layout:
    """Collects text. Breaks and spaces are only owed until more text comes, so none pile up or dangle."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._breaks = 0
        self._space = ""
        self._preformatted = 0

    def gap(self, breaks: int) -> None:
        self._breaks = max(self._breaks, breaks)

    def open(self, tag: str) -> None:
        self._preformatted += tag == "pre"
        if tag == "br":
            self._breaks = min(2, self._breaks + 1)
        elif tag in ("td", "th"):
            self._space = " | "
        self._edge(tag)

    def close(self, tag: str) -> None:
        self._preformatted -= tag == "pre"
        self._edge(tag)

    def _edge(self, tag: str) -> None:
        self.gap(2 if tag in _PARAGRAPHS else 1 if tag in _LINES else 0)

    def write(self, text: str | None) -> None:
        if not text:
            return
        spaced = text if self._preformatted else _SPACE.sub(" ", text)
        words = text if self._preformatted else spaced.strip(" ")
        if spaced != words and spaced.startswith(" "):
            self._space = self._space or " "
        if words:
            self._pieces += ["\n" * self._breaks or self._space, words]
            self._breaks, self._space = 0, " " if spaced != words and spaced.endswith(" ") else ""

    def text(self) -> str:
        return "".join(self._pieces[1:]).strip("\n").rstrip()
