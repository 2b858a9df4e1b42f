"""Finds the main text of a page that is not a forum thread.

Prose counts for the elements around it, and links count against them. The element with the best balance near the
headline is the article. Its blocks are kept, except those that the markup shows to be clutter or that the site's
template repeats.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate, chain, islice, takewhile
from typing import Any

from lxml import etree
from lxml.html import HtmlElement

from ..pages import Skip
from .layout import HEADINGS, Block, blocks_of, fragment_text, join_blocks
from .markup import title_of


class _Mark(IntEnum):
    """What an element's tag and names say about it."""

    NONE = 0
    CLUTTER = 1
    """Navigation, sharing or advertising. Layouts give such names to an article's wrappers too."""
    FOREIGN = 2
    """Text about the article or from elsewhere, however much it reads like prose: comments, captions, other stories."""


_FOREIGN_WORDS = re.compile(
    r"comments?|comment(?:list|area|aires?|arios?)|komen(?:tar)?|kommentare?|disqus|respond|\w*caption|credits?|byline"
    r"|breadcrumbs?|cookies?|consent|gdpr|related\w*|recommend\w*|outbrain|taboola|copyright|disclaimer|bio"
)
_CLUTTER_WORDS = re.compile(
    r"nav|navbar|navigation|menu|sidebar|aside|rail|footer|masthead|toolbar|pagination|pager|shar(?:e|ing)\w*|social"
    r"|newsletter|subscri\w+|signup|login|promo\w*|sponsor\w*|ads?|advert\w*|banner|popup|modal|widget|teaser|popular"
    r"|trending|tags|meta|author|date|timestamp|gallery|slideshow|carousel|player|nocontent|cta|excerpt"
)
_CLUTTER_TAGS = frozenset(["nav", "aside", "footer", "form", "dialog", "menu", "label"])
_CLUTTER_ROLES = frozenset(["navigation", "banner", "contentinfo", "complementary", "dialog", "search"])
_CONTAINERS = frozenset(["div", "section", "article", "header", "table", "td", "ul", "ol", *_CLUTTER_TAGS])
_ITEMS = frozenset(["li", "tr", "dt", "dd", "pre"])
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
# These do not say what an element is: a fact about the post, such as WordPress's tag-social, and the word that
# Elementor has for every part of a page.
_EMPTY_NAME = re.compile(
    r"(?<!\S)(?:tag|category|has|no|with|is|format|type)[-_]\S*|[-_]+(?:has|with|no)[-_]\S*|elementor-widget"
)
_BODY_CLASS = re.compile(r"(?<!\S)(?:post-body|entry-content)(?!\S)")
_WIDE_CHARACTER = re.compile("[\u2e80-\u9fff\uac00-\ud7af]")
_FULL_STOP = re.compile(r"(?<!\.)[.。।۔።။។։།][\"'”’»“)」]*$")
# Headlines end so too, and Thai and Lao have no full stop.
_OTHER_END = re.compile(r"[?!？！؟\u0e00-\u0eff][\"'”’»“)」]*$")
_AD_LABEL = re.compile(
    r"\W*(?:advert(?:isement)?|sponsored|iklan|anzeige|publicidade?|publicité|реклама|广告)\W*", re.I
)

FEWEST_TEMPLATE_PAGES = 4
_MOST_FOLDS = 200
_FEWEST_ITEMS = 4
_DEEPEST_MARK = 50  # ancestors of a block that are looked at, which bounds the time for a page of unclosed tags

# Sizes are in characters.
_SENTENCE = 60
_SHORT_ARTICLE = 200
_LONG_PARAGRAPH = 400
_DEPTH_DISCOUNT = 0.7
_TRUST = {_Mark.NONE: 1.0, _Mark.CLUTTER: 0.5, _Mark.FOREIGN: 0.1}
_WORTH_WIDENING = 0.25


@dataclass(slots=True, eq=False)
class _Node:
    """An element that holds text, with totals over its blocks that leave out those in marked descendants."""

    element: HtmlElement
    parent: "_Node | None"
    mark: _Mark
    first: int
    """The index of its first block."""
    last: int = 0
    prose: float = 0.0
    links: float = 0.0
    near_prose: float = 0.0
    """Its prose, discounted by how deep it lies."""

    @property
    def purity(self) -> float:
        return self.prose / (self.prose + self.links + 1)

    def lineage(self) -> Iterator["_Node"]:
        node: _Node | None = self
        while node:
            yield node
            node = node.parent

    def unmark(self) -> None:
        """Let its text count for its ancestors after all."""
        self.mark = _Mark.NONE
        for ancestor in self.parent.lineage() if self.parent else ():
            ancestor.prose, ancestor.links = ancestor.prose + self.prose, ancestor.links + self.links
            if ancestor.mark:
                break


def article_text(tree: HtmlElement, template: Collection[str] = ()) -> str:
    """Return the page's main text. `template` holds the text of the blocks that its site repeats on most pages."""
    _unfold(tree)
    blocks, title = blocks_of(tree), title_of(tree)
    page = _Outline(blocks, title, template)
    text = page.main_text()
    if template and (_size(text) < _SENTENCE or page.is_mostly_template):  # a copy of other pages, for dedup to judge
        text = _Outline(blocks, title, ()).main_text()
    for_crawlers = max(_text_for_crawlers(tree, title), key=len, default="")
    if len(for_crawlers) > 2 * len(text) and (_size(for_crawlers) > _SHORT_ARTICLE or not blocks):
        return for_crawlers
    if _size(text) < _SENTENCE and tree.xpath("//*[@style]//p"):  # a page that JavaScript reveals once it has loaded
        etree.strip_attributes(tree, "style")
        if _size(revealed := _Outline(blocks_of(tree), title, template).main_text()) >= _SHORT_ARTICLE:
            return revealed
    return text if _size(text) >= _SHORT_ARTICLE else page.short_text()


def _unfold(tree: HtmlElement) -> None:
    """Show the paragraphs that a click on "Read more", a question or a tab would, unless they copy other text."""
    for element in tree.xpath("//*[contains(@style, 'none')][p]")[:_MOST_FOLDS]:
        before, first = element.getprevious(), element.find("p").text_content().strip()
        follows_text = before is not None and (before.tag in HEADINGS or next(before.iter("p"), None) is not None)
        if follows_text and _size(first) >= _SENTENCE and element.getparent().text_content().count(first) == 1:
            del element.attrib["style"]


def site_template(trees: Iterable[HtmlElement]) -> frozenset[str]:
    """Return the text of the blocks that a site repeats on many of these pages.

    Pages with the same title and main headings count once, so that an article under several URLs is no template.
    """
    pages = {}
    for tree in trees:
        blocks = blocks_of(tree)
        name = (title_of(tree), *(block.text for block in blocks if block.tag == "h1"))
        pages[name] = {block.text for block in blocks if block.tag not in HEADINGS}
    counts = Counter(text for texts in pages.values() for text in texts)
    return frozenset(text for text, count in counts.items() if count >= max(FEWEST_TEMPLATE_PAGES, 0.4 * len(pages)))


def _size(text: str) -> int:
    """Count characters, where one of Han or Hangul says about as much as three letters."""
    return len(text) if text.isascii() else len(text) + 2 * len(_WIDE_CHARACTER.findall(text))


@lru_cache(maxsize=20_000)
def _mark_by_names(names: str) -> _Mark:
    words = [word.lower() for word in _NAME_WORD.findall(_EMPTY_NAME.sub("", names))]
    if any(map(_FOREIGN_WORDS.fullmatch, words)):
        return _Mark.FOREIGN
    return _Mark.CLUTTER if any(map(_CLUTTER_WORDS.fullmatch, words)) else _Mark.NONE


def _mark(element: HtmlElement) -> _Mark:
    tag = element.tag
    if tag in ("html", "body", "main", "code") or element.get("itemprop") == "articleBody":
        return _Mark.NONE
    if tag == "figcaption":
        return _Mark.FOREIGN
    # Where an id is a target for links, as on a heading or a paragraph, it names the subject.
    anchor = element.get("id", "") if tag in _CONTAINERS else ""
    if named := _mark_by_names(f"{element.get('class', '')} {anchor}"):
        return named
    is_clutter = tag in _CLUTTER_TAGS or element.get("role") in _CLUTTER_ROLES or element.get("hidden") is not None
    return _Mark.CLUTTER if is_clutter else _Mark.NONE


def _ends_sentence(block: Block) -> bool:
    end = block.text[-5:]
    return bool(_FULL_STOP.search(end) or (_OTHER_END.search(end) and _size(block.text) - block.linked >= _SENTENCE))


def _is_link(block: Block) -> bool:
    """Tell a block that is little more than a link, such as a menu item or "Baca juga: ...", from a sentence."""
    if block.linked <= 0.7 * len(block.text) or block.text.startswith(("http", "www.")):
        return False
    if len(block.element) and (block.element[-1].tail or "").strip() in ("?", "!", "？", "！", "؟"):
        return False  # a linked headline has its question mark inside the link
    # A link around a whole paragraph element is a card that leads to another page.
    return not _ends_sentence(block) or next(_holder(block).iterancestors("a"), None) is not None


def _holder(block: Block) -> HtmlElement:
    """Return the block-level element around a block."""
    element = block.element
    return element if element.tag == block.tag else next(element.iterancestors(block.tag), element)


def _style(block: Block) -> tuple[str, str] | None:
    """Return what a paragraph has in common with the others of its article: its class, or else its parent's."""
    holder = _holder(block)
    names = holder.get("class") or next((parent.get("class") for parent in holder.iterancestors()), None)
    return (block.tag, names) if names else None


class _Outline:
    """A page's blocks, and the tree of the elements that hold them."""

    def __init__(self, blocks: list[Block], title: str, template: Collection[str]) -> None:
        self._blocks, self._template = blocks, template
        self._headline = _headline(blocks, title)
        self.is_mostly_template = False
        self._nodes: dict[HtmlElement, _Node] = {}
        """Parents come before their children."""
        self._prose = [self._add(index, block) for index, block in enumerate(blocks)]
        self._prose_before = [0.0, *accumulate(self._prose)]
        for node in reversed(self._nodes.values()):
            node.mark = self._mark_in_context(node)
            if parent := node.parent:
                parent.last = max(parent.last, node.last)
                if not node.mark:
                    parent.prose += node.prose
                    parent.links += node.links
                    parent.near_prose += node.near_prose * (1 if node.first == node.last else _DEPTH_DISCOUNT)

    def _add(self, index: int, block: Block) -> float:
        """Count a block for its element, and return how much prose it is."""
        if block.tag == "p" and _ends_sentence(block):  # inline markup has no say over a sentence, even a whole one
            block.element = _holder(block)
        element, missing = block.element, []
        while element is not None and element not in self._nodes:
            missing.append(element)
            element = element.getparent()
        node = self._nodes.get(element)
        for element in reversed(missing):
            node = self._nodes[element] = _Node(element, node, _mark(element), index)
        assert node
        node.last, size = index, _size(block.text)
        if _is_link(block) or block.text in self._template:
            node.links += size
            return 0.0
        own = 0.0 if block.tag in HEADINGS else size * (1 - block.linked / len(block.text) / 2)
        prose = own if own >= _SENTENCE else own * own / _SENTENCE / 2
        node.prose += prose
        node.near_prose += prose
        return prose

    def _mark_in_context(self, node: _Node) -> _Mark:
        """Correct the mark from an element's names by what it holds."""
        blocks = self._blocks[node.first : min(node.last + 1, node.first + 50)]
        all_prose = self._prose_before[node.last + 1] - self._prose_before[node.first]
        is_wrapper = node.mark == _Mark.CLUTTER and all_prose > 0.8 * self._prose_before[-1]
        if is_wrapper and node.element.tag == "form" and len(blocks) > 10:  # ASP.NET puts the whole page in one
            return _Mark.NONE
        if is_wrapper or node.first <= self._headline <= node.last:
            return _Mark.NONE if all_prose > _SHORT_ARTICLE else node.mark
        if node.mark:
            return _Mark.NONE if _reads_as_text(node, blocks, self._blocks[node.first - 1]) else node.mark
        return _Mark.CLUTTER if _is_picture(node, blocks) else _Mark.NONE

    def main_text(self) -> str:
        if (core := self._core()) is None:
            return ""
        # A name that the article's own wrappers bear is no sign of clutter, there or around its other parts.
        wrappers = set(core.lineage())
        names = {node.element.get("class") for node in wrappers} - {None, ""}
        for node in self._nodes.values():
            if node.mark and (node in wrappers or (node.mark == _Mark.CLUTTER and node.element.get("class") in names)):
                node.unmark()
        article = self._widened(core)
        body = next((node for node in core.lineage() if node.first < node.last), core)
        repeated = (block.text for block in self._blocks[body.first : body.last + 1] if block.text in self._template)
        self.is_mostly_template = sum(map(_size, repeated)) > 2 * body.prose
        candidates = [*self._lead(article), *self._blocks[article.first : article.last + 1]]
        kept = [block for block in candidates if not self._is_clutter(block, article)]
        while kept and self._is_trailer(kept[-1]):
            kept.pop()
        return "\n".join(block.numbered_text for block in kept)

    def _core(self) -> _Node | None:
        """Return the element with the most prose of its own, unless another lies closer after the headline."""
        marks: dict[_Node | None, _Mark] = {None: _Mark.NONE}
        for node in self._nodes.values():
            marks[node] = max(node.mark, marks[node.parent])
        unmarked = [not marks[self._nodes[block.element]] for block in self._blocks]
        before = [0.0, *accumulate(prose * counts for prose, counts in zip(self._prose, unmarked, strict=True))]

        def score(node: _Node) -> float:
            own = node.near_prose * node.purity * _TRUST[marks[node]]
            if self._headline < 0:
                return own
            if node.last < self._headline:
                return own * 0.3
            between = max(0.0, before[node.first] - before[self._headline] - _LONG_PARAGRAPH)
            return own / (1 + between / 1000)

        core = max((node for node in self._nodes.values() if node.prose), key=score, default=None)
        if core is None or (marks[core] and core.prose < _SHORT_ARTICLE):
            return None
        is_only_comments = marks[core] == _Mark.FOREIGN and before[-1] < _SHORT_ARTICLE
        return None if is_only_comments else core

    def _widened(self, core: _Node) -> _Node:
        """Return the ancestor that holds the rest of an article which is split among several elements."""
        style = _style(self._blocks[max(range(core.first, core.last + 1), key=self._prose.__getitem__)])
        best = core
        for height, node in enumerate(core.lineage()):
            added, links = node.prose - best.prose, node.links - best.links
            is_much = added - 2 * links > _WORTH_WIDENING * best.prose or (best.first == best.last and added > links)
            others = chain(range(node.first, best.first), range(best.last + 1, node.last + 1))
            goes_on = added and height <= 4 and any(self._continues(i, style, best, node) for i in others)
            if is_much or goes_on or (height <= 2 and self._has_items_after(best, node)):
                best = node
            if node.element.tag == "article" and node.first <= self._headline <= node.last:
                break
        return best

    def _continues(self, index: int, style: tuple[str, str] | None, part: _Node, whole: _Node) -> bool:
        """Tell whether a block outside a part of the article is a paragraph beside it, or one in the same style."""
        block = self._blocks[index]
        if self._prose[index] <= _SENTENCE or self._is_clutter(block, whole):
            return False
        is_beside = block.tag == "p" and _holder(block).getparent() is part.element.getparent()
        return is_beside or (style is not None and _style(block) == style)

    def _has_items_after(self, part: _Node, whole: _Node) -> bool:
        """Tell whether mostly lists or tables without links follow a part of the article, as in a recipe."""
        after = [block for block in self._blocks[part.last + 1 : whole.last + 1] if block.tag not in HEADINGS]
        items = sum(block.tag in _ITEMS and not block.linked and not self._is_clutter(block, whole) for block in after)
        return whole.element.tag not in ("body", "html") and items >= max(_FEWEST_ITEMS, len(after) / 2)

    def _lead(self, article: _Node) -> list[Block]:
        """Return the paragraphs between the headline and the article's body."""
        between = range(self._headline + 1, article.first) if self._headline >= 0 else ()
        body = {block.text for block in self._blocks[article.first : article.last + 1]}
        lead = {
            block.text: block
            for block in (self._blocks[index] for index in between if self._prose[index] > _SENTENCE)
            if block.tag != "li" and _ends_sentence(block) and not self._is_clutter(block, article)
        }
        return [block for text, block in lead.items() if text not in body]

    def _is_clutter(self, block: Block, article: _Node) -> bool:
        if (_is_link(block) and block.tag not in ("tr", "dt")) or _AD_LABEL.fullmatch(block.text):
            return True
        if self._headline >= 0 and block is self._blocks[self._headline]:  # it is kept as the title
            return True
        if block.text in self._template and _size(block.text) >= _SENTENCE:
            return True
        for node in islice(self._nodes[block.element].lineage(), _DEEPEST_MARK):
            if node.first <= article.first and article.last <= node.last:
                break
            # Whatever its name, a part with half as much prose as the rest belongs to the article.
            is_body = node.mark == _Mark.CLUTTER and node.prose > 0.5 * article.prose and node.purity > 0.9
            if node.mark and not is_body:
                return True
        return False

    def _is_trailer(self, block: Block) -> bool:
        """Tell what cannot end an article: a heading over nothing, a line of the template, or a label and its link."""
        if block.text in self._template and block.tag not in _ITEMS:
            return True
        if block.tag in HEADINGS:  # some writers use one for large type
            return not (_ends_sentence(block) and _size(block.text) >= _SENTENCE)
        is_label = block.linked > 0.3 * len(block.text) and block.tag not in _ITEMS and _size(block.text) < _SENTENCE
        return is_label and not _ends_sentence(block)

    def short_text(self) -> str:
        """Return all but the navigation of a page without an article: a notice, a list or a few posts."""
        own = [block for block in self._blocks if not self._is_navigation(block)]
        kept = [block for block in own if not _is_link(block)]
        kept = [block for block in kept if block.text not in self._template] or kept
        prose = sum(len(block.text) - block.linked * (not _ends_sentence(block)) for block in kept if block.tag != "h1")
        if own and prose <= sum(len(block.text) for block in own) / 4:
            raise Skip("listing", "the page is a list of links")
        return join_blocks(kept)

    def _is_navigation(self, block: Block) -> bool:
        ancestors = islice(self._nodes[block.element].lineage(), _DEEPEST_MARK)
        lineage = list(takewhile(lambda node: not _BODY_CLASS.search(node.element.get("class", "")), ancestors))
        tags = {node.element.tag for node in lineage}
        return any(node.mark == _Mark.CLUTTER for node in lineage) or ("header" in tags and "article" not in tags)


def _reads_as_text(node: _Node, blocks: list[Block], previous: Block) -> bool:
    """Tell a part of the text from the box that its name suggests: "related", "cookies" and "social" are subjects too.

    It has little to click, and is either a section that follows other text, or sentences among paragraphs.
    """
    element = node.element
    if node.prose < _SENTENCE or element.tag in _CLUTTER_TAGS or "caption" in f"{element.tag} {element.get('class')}":
        return False
    links = sum(_size(block.text) for block in blocks if _is_link(block))
    if links > node.prose / 10 or next(element.iter("button", "input"), None) is not None:
        return False
    if blocks[0].tag in ("h2", "h3"):
        return not _is_link(previous) and (_ends_sentence(previous) or previous.tag in _ITEMS | HEADINGS)
    beside = sum(other is not None and other.tag == "p" for other in (element.getprevious(), element.getnext()))
    return all(map(_ends_sentence, blocks)) and beside >= (1 if node.prose > _SHORT_ARTICLE else 2)


def _is_picture(node: _Node, blocks: list[Block]) -> bool:
    """Tell a <figure> that holds only a picture and its caption."""
    element, first = node.element, blocks[0]
    if element.tag != "figure" or node.prose > _LONG_PARAGRAPH or first.tag in _ITEMS or first.tag in HEADINGS:
        return False
    return element.find(".//img") is not None and element.find(".//blockquote") is None


def _headline(blocks: list[Block], title: str) -> int:
    """Return the index of the block that the page's title repeats, else that of its only <h1>, else -1."""
    words = set(re.findall(r"\w+", title.lower()))
    best, best_score = -1, 0.0
    for index, block in enumerate(blocks):
        if block.tag in HEADINGS and (own := re.findall(r"\w+", block.text.lower())):
            shared = sum(len(word) for word in set(own) & words)
            score = shared * (1.5 if block.tag == "h1" else 1) * (shared > 0.6 * sum(map(len, set(own))))
            if score > best_score and shared > 0.4 * sum(map(len, words)):
                best, best_score = index, score
    main = [index for index, block in enumerate(blocks) if block.tag == "h1" and not block.linked]
    return best if best >= 0 else main[0] if len(main) == 1 else -1


def _text_for_crawlers(tree: HtmlElement, title: str) -> Iterator[str]:
    """Yield what a page that JavaScript draws offers instead: its <noscript> parts, and its body in JSON-LD."""
    for element in tree.iter("noscript", "script"):
        if element.tag == "noscript":
            content = element.text_content() if len(element) else ""
            if len(content) > _SHORT_ARTICLE and (len(content) > 1000 or "javascript" not in content.lower()):
                yield _Outline(blocks_of(element), title, ()).main_text()
        elif element.get("type") == "application/ld+json" and "articleBody" in (element.text or ""):
            try:
                bodies = list(_article_bodies(json.loads(element.text, strict=False)))
            except (ValueError, RecursionError):
                continue
            if len(bodies) == 1:  # more are a listing's
                yield fragment_text(bodies[0].replace("\n", "<br>"))


def _article_bodies(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(body := value.get("articleBody"), str):
        yield body
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _article_bodies(inner)


def fast_text(html: str) -> str:
    """Return resiliparse's main text, which is faster and less exact: for bulk WARC files."""
    from resiliparse.extract.html2text import extract_plain_text

    text: str = extract_plain_text(html, main_content=True, alt_texts=False, list_bullets=False, comments=False)
    return text
