"""Parses HTML within limits, and selects elements of the tree."""

import re
from collections.abc import Iterable
from functools import lru_cache

from lxml import etree
from lxml.cssselect import CSSSelector
from lxml.html import HtmlElement

from ..pages import Skip

MAX_HTML_BYTES = 10_000_000
MAX_ELEMENTS = 100_000

_CONTROL_BYTES = bytes([*range(9), 11, *range(14, 32)])
_FORM_FEED_TO_SPACE = bytes.maketrans(b"\f", b" ")
_CLOSING = re.compile(rb"</(?:body|html|BODY|HTML)\s*>")
# libxml2 puts what follows an unclosed link or ruby reading inside it. Each pattern stops at the next such tag.
_LINE_TAG = rb"/?(?:p|div|br|h[1-6]|[uod]l|li|blockquote|section|article|main)\b"
_UNCLOSED_LINK = re.compile(
    rb"<a\s(?:[^<]++|<(?!/?a\b|%b))*+(?=<%b(?:[^<]++|<(?!/?a\b))*+(?!</))" % (_LINE_TAG, _LINE_TAG), re.I
)
_UNCLOSED_READING = re.compile(rb"<r(?:tc?|p)\b(?:[^<]++|<(?!/?r(?:tc?|p|b|uby)\b))*+(?=<r(?:tc?|p|b)\b)", re.I)


def parse(text: str) -> HtmlElement:
    """Return the tree of a page, or raise Skip if it is empty or past a limit."""
    # lxml refuses to edit text with control characters, and libxml2 discards what follows a stray </html>.
    data = text.replace("\ufffe", "").replace("\uffff", "").encode("utf-8", "replace")
    data = _CLOSING.sub(b"", data.translate(_FORM_FEED_TO_SPACE, _CONTROL_BYTES))
    if len(data) > MAX_HTML_BYTES:
        raise Skip("too_large", f"{len(data):,} bytes of HTML; the limit is {MAX_HTML_BYTES:,}")
    if len(data) > 3 * MAX_ELEMENTS and (tags := data.count(b"<") - data.count(b"</")) > MAX_ELEMENTS:
        raise Skip("too_large", f"{tags:,} elements; the limit is {MAX_ELEMENTS:,}")
    data = _UNCLOSED_LINK.sub(rb"\g<0></a>", _UNCLOSED_READING.sub(b"", data))
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    parser.set_element_class_lookup(etree.ElementDefaultClassLookup(element=HtmlElement))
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
