"""Recognises forum threads, takes their posts without signatures or repeated quotes, and orders their pages."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from lxml.html import HtmlElement

from .layout import render
from .markup import outermost, remove, select


@dataclass(frozen=True)
class Engine:
    name: str
    markers: tuple[str, ...]  # a cheap test on the page's source, so that other pages cost no selector
    posts: str
    quotes: str
    clutter: str


ENGINES = (
    Engine(
        "discourse",  # its view for crawlers, which browsers get inside <noscript>, or a page saved once drawn
        markers=("crawler-post", "topic-body"),
        posts=".crawler-post > .post, .topic-body .cooked",
        quotes="aside.quote, blockquote",
        clutter="aside.onebox, aside.quote > .title, .lightbox-wrapper .meta, .poll-info, .cooked-selection-barrier",
    ),
    Engine(
        "xenforo",
        markers=("message-userContent", "messageText", "message-body"),
        posts=".message-userContent, article.message-body .bbWrapper, .messageContent .messageText",
        quotes=".bbCodeBlock--quote, .bbCodeQuote",
        clutter=".message-signature, .message-attachments, .message-lastEdit, .bbCodeBlock-expandLink, "
        ".quoteExpand, .bbCodeBlock--unfurl, .bbCodeBlock--code .bbCodeBlock-title, .bbCodeCode .type",
    ),
    Engine(
        "invision",
        markers=("commentContent", "post_text", "postcolor", "post_body"),
        posts="[data-role=commentContent], div.post_text, div.postcolor, .post_body .post.entry-content",
        quotes=".ipsQuote, .ipsBlockquote, .quotemain",
        clutter="[data-role=memberSignature], .ipsTruncate_more, [data-excludequote], .edit, .ipsEdited, "
        ".quotetop, .spoilertop, .codetop, p.citation",
    ),
    Engine(
        "discuz",
        markers=("t_f", "t_msgfont"),
        posts="td.t_f, div.t_f, .t_msgfont",
        quotes="div.quote",
        clutter=".pstatus, .jammer, .sign, .attach_nopermission, .aimg_tip, .tip, .locked, .a_pr, .blockcode > em",
    ),
    Engine(
        "vbulletin",
        markers=("post_message_", "js-post__content-text"),
        posts="[id^=post_message_], .js-post__content-text",
        quotes=".bbcode_quote, td.alt2, div.alt2",
        clutter=".signaturecontainer, .post-signature, .lastedited, .bbcode_description, div.smallfont, label",
    ),
    Engine(
        "phpbb",
        markers=("postbody",),
        posts=".postbody .content, table.tablebg div.postbody:first-of-type",
        quotes="blockquote, .quotecontent",
        clutter=".notice, .codebox > p, .codebox > dt, .attachbox, .inline-attachment, .quotetitle",
    ),
)
_ANY_QUOTE = "blockquote, div.quote"
_SIGNATURES = ".signature"
# A quote that links to a post repeats that post, even one on a page that we lack. A mere name may be a newspaper's.
_POST_LINK = (
    "[data-source^=post], aside[data-post], [data-ipsquote-contentcommentid], [data-cid], .bbCodeBlock-sourceJump, "
    "a.AttributionLink, .bbcode_postedby a, cite a[href*=viewtopic], a[href*=findpost], a[href*='#post']"
)
_QUOTE_TITLES = ".quotetop, .quotetitle, p.citation"  # these stand before their quote
_QUOTE_HEADINGS = (
    ".bbCodeBlock-title, .attribution, .ipsQuote_citation, .bbcode_postedby, blockquote > div > cite:first-child"
)
_QUOTE_MARK = "\ue000"
_SHORT_REPLY = 80  # characters
_ARTICLE = 600  # characters
_RUN = 24  # characters; long enough that two texts do not share a run by chance, in any script
_PAGE_MARK = re.compile(
    r"[?&;](?:page|paged|pg|start|st|offset|halaman)=(?P<a>\d{1,9})(?=[&;]|$)"
    r"|/\+(?P<b>\d{1,9})/?(?=\?|$)"
    r"|[/-](?:page|halaman)[-/_]?(?P<c>\d{1,9})(?:\.html?|/)?(?=[?&]|$)"
    r"|/index(?P<d>\d{0,9})\.html?$"
)
_THREAD_ID = re.compile(
    r"(?P<root>.*?)(?:index|forum|viewtopic|showthread|viewthread)\.php\?(?:.*[&;])?(?:t|tid|showtopic)=(?P<id>\d+)"
)
_DISCUZ_REWRITE = re.compile(r"(?P<root>.*/)thread-(?P<id>\d+)-(?P<page>\d{1,9})-\d+\.html")
_DISCOURSE_TOPIC = re.compile(r"(?P<root>.*?)/t/[^/]*[^/\d][^/]*/(?P<id>\d+)/?")
_SLUG_WITH_ID = re.compile(r".*?[/?](?:threads/[^/]*?\d+|topic/\d+[^/?]*)(?=/?(?:[?&]|$))")


@dataclass(frozen=True)
class Passage:
    text: str
    quoted: bool


Post = list[Passage]


def recognise(source: str, tree: HtmlElement) -> tuple[Engine, list[HtmlElement]] | None:
    """Return the engine that made this page and the bodies of its posts, or None if it is not a thread."""
    if "post_text" in source and "wp-content/themes" in source:  # blog themes use Invision's name for an article
        return None
    for engine in ENGINES:
        if any(marker in source for marker in engine.markers) and (bodies := outermost(select(tree, engine.posts))):
            return engine, bodies
    return None


def follows_article(post: HtmlElement) -> bool:
    """Tell whether paragraphs lie between the headline and the first post, as where posts are an article's comments."""
    return sum(len(paragraph.text_content()) for paragraph in post.xpath("preceding::p[preceding::h1[1]]")) > _ARTICLE


def read_posts(bodies: list[HtmlElement], engine: Engine | None) -> list[Post]:
    """Return each post in page order. A reply nested in another is a post of its own."""
    every = set(bodies)
    return [_read_post(body, engine, every) for body in bodies]


def _read_post(body: HtmlElement, engine: Engine | None, bodies: set[HtmlElement]) -> Post:
    def inside(selector: str) -> list[HtmlElement]:
        return [element for element in select(body, selector) if element not in bodies]

    quote_selector = engine.quotes if engine else _ANY_QUOTE
    after_post_link = {title.getnext() for title in inside(_QUOTE_TITLES) if select(title, _POST_LINK)}
    remove(inside(f"{_SIGNATURES}, {engine.clutter}" if engine else _SIGNATURES))
    quotes = outermost(inside(quote_selector))
    remove(quote for quote in quotes if quote in after_post_link or select(quote, _POST_LINK))
    remove(inside(_QUOTE_HEADINGS))
    remove(name.getparent() for name in inside(".alt2 > div:first-child:not(:last-child) > strong"))  # vBulletin 3's
    for lines in inside(".blockcode ol"):  # Discuz numbers the lines of code
        lines.tag = "ul"
    for quote in outermost(inside(quote_selector)):
        quote.text, quote.tail = _QUOTE_MARK + (quote.text or ""), _QUOTE_MARK + (quote.tail or "")
    pieces = render(body, without=bodies).split(_QUOTE_MARK)
    return [Passage(piece.strip(), quoted=index % 2 == 1) for index, piece in enumerate(pieces) if piece.strip()]


def thread_text(posts: Iterable[Post]) -> list[str]:
    """Return the text of each post. A quote stays only if it brings words from outside the thread."""
    texts, seen, said = list[str](), set[str](), ""
    for post in posts:
        whole = "\n\n".join(passage.text for passage in post)
        # Themes show the opening post or the best answer twice. Short replies repeat by chance.
        if whole in seen and (len(whole) > _SHORT_REPLY or len(seen) == 1):
            continue
        seen.add(whole)
        if text := "\n\n".join(
            passage.text for passage in post if not (passage.quoted and _repeats(passage.text, said))
        ):
            texts.append(text)
            said = said[-200_000:] + "".join(text.split())
    return texts


def _repeats(quote: str, said: str) -> bool:
    letters = "".join(quote.split())
    runs = [letters[start : start + _RUN] for start in range(0, max(1, len(letters) - _RUN + 1), _RUN)][:40]
    return letters[-_RUN:] in said or sum(run in said for run in runs) * 2 >= len(runs)


def thread_place(url: str) -> tuple[str, int]:
    """Return a key that all pages of a thread share, and a number that sorts them: 0 or 1 for the first."""
    url = url.partition("://")[2].removeprefix("www.")
    if match := _DISCUZ_REWRITE.match(url):
        return f"{match['root']}#{match['id']}", int(match["page"])
    mark = _PAGE_MARK.search(url)
    number = int(next(filter(None, mark.groups()), 0)) if mark else 0
    if match := _THREAD_ID.match(url):
        return f"{match['root']}#{match['id']}", number
    if mark:
        rest = url[mark.end() :]
        url = url[: mark.start()] + (f"?{rest[1:]}" if mark[0].startswith("?") and rest else rest)
    if match := _DISCOURSE_TOPIC.fullmatch(url):
        return f"{match['root']}#{match['id']}", number
    match = _SLUG_WITH_ID.match(url)
    return (match[0] if match else url.rstrip("/")), number
