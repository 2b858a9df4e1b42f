"""The main text of a page that is not a thread."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from lxml import etree
from lxml.html import HtmlElement

from ..pages import Skip
from .markup import remove, render, select, text_length, visible_length

_FURNITURE = etree.XPath(
    "//nav | //aside | //footer | //header[not(ancestor::article)]"
    " | //*[@role='navigation' or @role='banner' or @role='contentinfo']"
)
_FURNITURE_NAME = re.compile(
    r"(?:site-|main-|top-)?(?:nav|navbar|navigation|menu|sidebar|footer|breadcrumbs?|pagination)"
)
_POST_NAME = re.compile(r"post|comment|message|reply|komen|^article$", re.I)
_CAPTIONS = etree.XPath("//figcaption | //*[contains(@class, 'wp-caption-text')]")
_LINKS = etree.XPath("//a[@href]")
_EMPTY_CELLS = re.compile(r"(?:\| *){5,}")
_LONG = 1500
_SHORT = 200  # bytes: less than this beside a list is a heading or a lead-in, not an article
_MAX_COLUMNS = 30


def article_text(tree: HtmlElement) -> str:
    """Trafilatura's text, except for short pages and those that are only a list or posts, where it errs."""
    furniture = _furniture(tree)
    length = text_length(tree, furniture, enough=4 * _SHORT)
    if _prose_length(tree, furniture) <= min(_SHORT, length / 4):
        # A tag left open can put a whole article inside the navigation.
        if _prose_length(tree, [], _LONG) > _LONG:
            return _main_text(tree)
        raise Skip("listing", "the page is a list of links") if length else Skip("no_text", "the page has no text")
    if length <= _SHORT * 1.5 or _is_only_items(tree, furniture, length):
        return render(tree, without=[*furniture, *_link_blocks(tree)])
    return _main_text(tree) or render(tree, without=furniture)


def _prose_length(tree: HtmlElement, without: list[HtmlElement], enough: int = _SHORT) -> int:
    return text_length(tree, [*without, *_LINKS(tree), *tree.iter("h1")], enough)


def _main_text(tree: HtmlElement) -> str:
    import trafilatura

    _tame_tables(tree)
    remove(_CAPTIONS(tree))
    headings = {_letters(element.text_content()) for element in tree.iter("h1", "h2", "h3", "h4", "h5", "h6")}
    headlines = {_letters(element.text_content()) for element in tree.iter("h1")}
    pointers = set(_pointers(tree))
    text = _EMPTY_CELLS.sub("| ", trafilatura.extract(tree, fast=True, include_comments=False) or "")
    lines = [line for line in text.split("\n") if _letters(line) not in pointers]
    lines[:3] = [line for line in lines[:3] if _letters(line) not in headlines]  # it is kept as the title
    while lines and _letters(lines[-1]) in headings:  # what stood under it was clutter
        lines.pop()
    trimmed = "\n".join(lines)
    return trimmed if len(trimmed) > len(text) / 2 else text


def _letters(text: str) -> str:
    return "".join(text.removeprefix("- ").split())


def _pointers(tree: HtmlElement) -> Iterator[str]:
    """Paragraphs that are little more than a link to another story, such as "Baca juga: ..."."""
    for block in {parent for link in _LINKS(tree) for parent in islice(link.iterancestors("p", "div", "li"), 1)}:
        if block.tag != "li" and len(block) < 5:
            whole = _letters(block.text_content())
            linked = sum(len(_letters(link.text_content())) for link in block.iter("a"))
            if whole and linked >= 0.75 * len(whole) and not whole.startswith("http"):
                yield whole


def fast_text(source: str) -> str:
    """About ten times as fast and less exact: for bulk WARC files."""
    from resiliparse.extract.html2text import extract_plain_text

    text: str = extract_plain_text(source, main_content=True, alt_texts=False, list_bullets=False, comments=False)
    return text


def _furniture(tree: HtmlElement) -> list[HtmlElement]:
    named = [
        element
        for element in tree.iter("div", "ul")
        if _FURNITURE_NAME.fullmatch(element.get("id") or element.get("class") or "")
    ]
    return [*_FURNITURE(tree), *named]


def _is_only_items(tree: HtmlElement, furniture: list[HtmlElement], length: int) -> bool:
    items = select(tree, "li, dd, dt") + _repeated_posts(tree)
    if len(items) < 3 or _prose_length(tree, [*furniture, *items]) >= min(_SHORT, length / 4):
        return False
    # One item with nearly all the text is an article in a wrapper.
    return max(_own_lengths(tree, set(items)).values(), default=0) < 0.8 * text_length(tree, furniture)


def _own_lengths(tree: HtmlElement, items: set[HtmlElement]) -> Counter[HtmlElement]:
    """The length of each item's text, without that of the items inside it."""
    lengths, around = Counter[HtmlElement](), list[HtmlElement]()
    for event, element in etree.iterwalk(tree, events=("start", "end")):
        if element in items:
            around = [*around, element] if event == "start" else around[:-1]
        if around and not (event == "start" and element.tag in ("script", "style")):
            lengths[around[-1]] += visible_length((element.text if event == "start" else element.tail) or "")
    return lengths


def _repeated_posts(tree: HtmlElement) -> list[HtmlElement]:
    """Blocks named like a post, of which the page has several alike."""
    alike = defaultdict(list)
    for element in tree.iter("div", "article", "section"):
        if _POST_NAME.search(name := element.get("class") or element.tag):
            alike[name.split()[0]].append(element)
    return [element for group in alike.values() if len(group) >= 3 for element in group]


def _link_blocks(tree: HtmlElement) -> list[HtmlElement]:
    """Lists and bars that hold nothing but links: navigation that is not marked as such."""
    blocks = {parent for link in _LINKS(tree) for parent in islice(link.iterancestors("ul", "ol", "div", "p"), 1)}
    links = set(_LINKS(tree))
    short = (block for block in blocks if text_length(block, links, enough=_SHORT) <= _SHORT)
    return [block for block in short if not re.search(r"\w", render(block, without=links))]


def _tame_tables(tree: HtmlElement) -> None:
    """Trafilatura fills in every spanned or missing cell, which a small page can make billions of."""
    etree.strip_attributes(tree, "colspan", "rowspan")
    for row in [row for row in tree.iter("tr") if len(row) > _MAX_COLUMNS]:
        for cell in row[_MAX_COLUMNS:]:
            cell.tag, cell.tail = "span", " "
            row[_MAX_COLUMNS - 1].append(cell)
