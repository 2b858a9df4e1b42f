"""Finds the requests that a response leads to: links, sitemaps, feeds, API replies and numbered pages.

A live crawl and the replay of its WARC files use the same function.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import xxhash
from lxml.html import HtmlElement

from ..extract.forums import thread_place
from ..extract.json_api import load_json, values_at
from ..extract.markup import parse
from ..pages import Skip
from . import crossref
from .archive import Request, Response
from .listings import read_listing
from .scope import Scope, numbered_url
from .urls import looks_like_calendar, normalise, without_tokens

_MISSES_THAT_END_A_SERIES = 3
_TINY_PAGE = 200  # characters


@dataclass(frozen=True)
class Findings:
    listed: list[Request] = field(default_factory=list)
    """Named by a listing, an API or a redirect."""
    links: list[Request] = field(default_factory=list)
    """Merely linked, and so subject to the guards against traps."""
    next_in_series: Request | None = None
    content: str | None = None
    """A digest of the page's text and links. A page that repeats another leads nowhere new."""
    template: str | None = None
    """A digest of its text alone, and without digits if the page could belong to an endless series."""
    is_document: bool = True
    """False for what only points elsewhere."""


def findings_of(response: Response, scope: Scope) -> tuple[Findings, Skip | None]:
    """Return what the response leads to, or why that cannot be told. One odd page never stops a crawl."""
    try:
        return _examine(response, scope), None
    except Skip as skip:
        return Findings(), skip
    except Exception as error:
        return Findings(), Skip("unreadable", f"{type(error).__name__}: {error}")


def _examine(response: Response, scope: Scope) -> Findings:
    """Raise Skip for a listing, a reply or a landing page that cannot be used."""
    request, source = response.request, scope.source
    if response.reason is None and (target := response.redirect):
        moved = request.redirected(target)
        if scope.numbering(target) == scope.numbering(request.url) is not None:
            return Findings([moved], is_document=False)  # the same page, spelt otherwise, is no miss
        # A numbered page may redirect to one that is known already, as WordPress's first does.
        return Findings([moved], [], _next_in_series(request, scope, request.misses + 1), is_document=False)
    if not response.ok:
        return Findings(next_in_series=_next_in_series(request, scope, request.misses + 1))
    if source.crossref:
        return _of_crossref(response, scope)
    if (entries := read_listing(response.page, request.role == "listing")) is not None:
        listed = [
            Request(url, "listing") if entry.is_listing else Request(url, depth=1, stamp=entry.stamp)
            for entry in entries
            if (url := normalise(entry.link, request.url))
        ]
        following = _next_in_series(request, scope) if entries else None
        wanted = [found for found in listed if scope.wants(found)]
        return Findings(wanted, [], following, _digest(repr(entries)), is_document=False)
    if request.role == "listing":
        raise Skip("bad_listing", "this is neither a sitemap nor a feed")
    if source.api and response.body.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"["):
        return _of_api(response, scope)
    if response.page.kind == "html":
        return _of_html(response, scope)
    return Findings(next_in_series=_next_in_series(request, scope), content=response.digest)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode("utf-8", "replace"))


def _next_in_series(request: Request, scope: Scope, misses: int = 0) -> Request | None:
    numbering = scope.numbering(request.origin)
    if numbering is None or numbering[0].last is not None or misses >= _MISSES_THAT_END_A_SERIES:
        return None
    pages, number = numbering
    return Request(numbered_url(pages, number + pages.step), misses=misses)


def cuts_series_short(response: Response, scope: Scope) -> bool:
    """Tell whether numbered pages stop here because the site refuses or fails, rather than at their real end."""
    request = response.request
    if not (response.status in (401, 403, 451) or response.is_transient):
        return False
    is_open = _next_in_series(request, scope) is not None
    return is_open and _next_in_series(request, scope, request.misses + 1) is None


def _of_crossref(response: Response, scope: Scope) -> Findings:
    request, settings = response.request, scope.source.crossref
    if settings and request.role == "search":
        found = [found for found in crossref.read_reply(settings, response) if scope.wants(found)]
        return Findings(found, is_document=False)
    if response.page.kind == "pdf":
        return Findings()
    tree = parse(response.page.text) if response.page.kind == "html" else None
    url = crossref.pdf_of_landing_page(tree, request.url) if tree is not None and request.depth == 1 else None
    if url is None or url in (*request.via, request.url):
        raise Skip("no_pdf", "the page neither is a PDF nor names one")
    return Findings([replace(request, url=url, depth=2, via=())], is_document=False)


def _of_api(response: Response, scope: Scope) -> Findings:
    request, api = response.request, scope.source.api
    assert api is not None
    reply = load_json(response.page)
    items = values_at(reply, api.items)
    if not items:
        return Findings(is_document=False)
    own_pages = [link for item in items for link in values_at(item, api.url)] if api.url and not api.text else []
    listed = [Request(url, depth=1) for link in own_pages if (url := normalise(str(link), request.url))]
    further = [normalise(str(link), request.url) for link in values_at(reply, api.next)] if api.next else []
    following = Request(further[0]) if further and further[0] else _next_in_series(request, scope)
    wanted = [found for found in listed if scope.wants(found)]
    return Findings(wanted, [], following, _digest(repr(items)), is_document=bool(api.text))


def _of_html(response: Response, scope: Scope) -> Findings:
    request = response.request
    try:
        tree = parse(response.page.text)
    except Skip:  # it is stored all the same, and counted when its text is taken
        return Findings(next_in_series=_next_in_series(request, scope, request.misses + 1))
    links = [found for found in _links(tree, request) if scope.follows(found)]
    text = " ".join(" ".join(tree.xpath("//body//text()[not(parent::script or parent::style)]")).split())
    if numbering := scope.numbering(request.origin):
        # Past its end, a series often answers "Page 41: nothing found" for ever.
        near = {str(numbering[1] + steps * numbering[0].step) for steps in range(-5, 6)}
        unnumbered = re.sub(r"\d+ ?", lambda number: "" if number[0].strip() in near else number[0], text)
        content = _digest(unnumbered + repr([link.url for link in links]))
        return Findings([], links, _next_in_series(request, scope), content)
    content = _digest(repr([text, *(without_tokens(link.url) for link in links)]))
    endless = looks_like_calendar(request.url) or len(text) < _TINY_PAGE
    return Findings([], links, None, content, _digest(re.sub(r"[\d\s]+", "", text) if endless else text))


def _links(tree: HtmlElement, request: Request) -> Iterator[Request]:
    if "nofollow" in " ".join(tree.xpath("//meta[@name='robots' or @name='ROBOTS']/@content")).lower():
        return
    base = normalise(next(iter(tree.xpath("//base/@href")), ""), request.url) or request.url
    thread = thread_place(request.url)[0]
    targets = tree.xpath("//a/@href | //area/@href | //link[@rel='next']/@href | //frame/@src")
    for url in dict.fromkeys(normalise(target, base) for target in dict.fromkeys(targets)):
        if url and url != request.url:
            # The further pages of a thread are no deeper than its first.
            same_thread = request.depth > 0 and thread_place(url)[0] == thread
            yield Request(url, depth=request.depth + (not same_thread))
