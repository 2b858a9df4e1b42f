"""Decides where a source's crawl starts, and how far it may go."""

import re
from collections.abc import Iterator

from mallam.config.sources import NumberedPages, Source

from ..pages import Skip
from . import crossref
from .archive import Request
from .urls import host_of, is_worth_following, normalise

_PLACEHOLDER = "9081726354"


def _address(configured: str) -> str:
    return normalise(configured) or configured


def numbered_url(pages: NumberedPages, number: int) -> str:
    return _address(pages.url.replace("{n}", str(number)))


def _series_pattern(pages: NumberedPages) -> re.Pattern[str]:
    """Match the series' URLs with or without a trailing slash, since sites redirect from one to the other."""
    path, mark, query = numbered_url(pages, int(_PLACEHOLDER)).partition("?")
    pattern = f"{re.escape(path.removesuffix('/'))}/?{re.escape(mark + query)}"
    return re.compile(pattern.replace(_PLACEHOLDER, r"(-?\d{1,18})"))


def _any_match(patterns: tuple[str, ...], url: str) -> bool:
    return any(re.search(pattern, url) for pattern in patterns)


class Scope:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._starts = frozenset(map(_address, (*source.url, *source.sitemap, *source.feed)))
        firsts = [numbered_url(pages, pages.first) for pages in source.pages]
        searches = [_address(source.crossref.url)] if source.crossref else []
        named = [_address(f"http://{host}") for host in source.hosts if not host.startswith("*")]
        self._hosts = frozenset(map(host_of, [*self._starts, *firsts, *searches, *named]))
        self._sites = frozenset(host.removeprefix("www.") for host in self._hosts)
        self._domains = tuple(host[1:] for host in source.hosts if host.startswith("*"))
        self._numbered = [_series_pattern(pages) for pages in source.pages]

    def starts(self) -> Iterator[Request]:
        source = self.source
        yield from (Request(_address(url), "listing") for url in (*source.sitemap, *source.feed))
        yield from (Request(_address(url)) for url in source.url)
        for pages in source.pages:
            last = pages.first if pages.last is None else pages.last
            yield from (Request(numbered_url(pages, n)) for n in range(pages.first, last + 1, pages.step))
        if source.crossref:
            yield from (crossref.search(source.crossref, keyword) for keyword in source.crossref.keywords)

    def numbering(self, url: str) -> tuple[NumberedPages, int] | None:
        """Return the series that this address belongs to, and its number there."""
        for pages, pattern in zip(self.source.pages, self._numbered, strict=True):
            if match := pattern.fullmatch(url):
                return pages, int(match[1])
        return None

    def is_configured(self, url: str) -> bool:
        """Tell whether the user wrote this very host and port. No other may be a private address."""
        return host_of(url) in self._hosts

    def has_host(self, url: str) -> bool:
        host = host_of(url)
        named = host.removeprefix("www.") in self._sites or f".{host}".endswith(self._domains)
        return named or self.source.crossref is not None

    def wants(self, request: Request) -> bool:
        """Tell whether `include` and `exclude` let it through. A URL that the user named always passes."""
        origin = request.origin
        if origin in self._starts or request.role == "search" or self.numbering(origin):
            return True
        included = not self.source.include or request.role == "listing" or _any_match(self.source.include, origin)
        return included and not _any_match(self.source.exclude, request.url)

    def follows(self, request: Request) -> bool:
        """Tell whether a link that a page merely contains is fetched."""
        depth, url = self.source.max_depth, request.url
        if depth is None and not self.source.url:
            depth = 1  # the pages that the listings name, and no further
        in_reach = (depth is None or request.depth <= depth) and self.has_host(url)
        return in_reach and not self.numbering(url) and self.wants(request) and is_worth_following(url)

    def keeps(self, url: str) -> bool:
        return not self.source.keep or _any_match(self.source.keep, url)

    def refusal(self, request: Request) -> Skip | None:
        """Return why a listed address, or the target of a redirect, is counted but not fetched."""
        if request.url.startswith(crossref.NO_ADDRESS):
            return Skip("no_pdf", "Crossref gives no address for this work")
        if not self.has_host(request.url):
            return Skip("out_of_scope", f"add {host_of(request.url)} to `hosts` to fetch it")
        return None if self.wants(request) else Skip("out_of_scope", "it matches `exclude`")
