"""Pages through a Crossref search, and finds each work's PDF."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlencode

from lxml.html import HtmlElement

from mallam.config.sources import CrossrefSearch

from ..extract.json_api import load_json, values_at
from ..pages import Skip
from .archive import Request, Response
from .urls import normalise

NO_ADDRESS = "doi:"
_OJS_VIEWER = re.compile(r"/article/view(?:File)?/([^/]+/[^/]+)")


def search(settings: CrossrefSearch, keyword: str, cursor: str = "*", number: int = 0) -> Request:
    """Return the request for one page. Crossref may repeat a cursor, so the URL's fragment numbers the pages."""
    query = {"query": keyword, "filter": settings.filter, "rows": settings.rows, "cursor": cursor}
    text = urlencode({name: value for name, value in query.items() if value}, quote_via=quote)
    url = f"{settings.url}{'&' if '?' in settings.url else '?'}{text}#{number}"
    return Request(url, "search", meta={"keyword": keyword, "number": number})


def read_reply(settings: CrossrefSearch, response: Response) -> Iterator[Request]:
    """Yield the next page of the search, unless this one is the last, and each work's paper."""
    message = next(iter(values_at(load_json(response.page), "message")), None)
    if not isinstance(message, dict) or not isinstance(works := message.get("items"), list):
        raise Skip("bad_reply", "this is not a list of Crossref works")
    keyword, number = response.request.meta["keyword"], response.request.meta["number"]
    if keyword not in settings.keywords:
        return
    more = (number + 1) * len(works) < message.get("total-results", float("inf"))
    if works and more and message.get("next-cursor"):
        yield search(settings, keyword, message["next-cursor"], number + 1)
    yield from map(_paper, works)


def _paper(work: dict[str, Any]) -> Request:
    facts = {"doi": "DOI", "title": "title", "license": "license.URL"}
    meta = {name: found[0] for name, path in facts.items() if (found := values_at(work, path))}
    return Request(pdf_address(work) or f"{NO_ADDRESS}{quote(meta.get('doi', ''))}", "paper", 1, meta=meta)


def pdf_address(work: dict[str, Any]) -> str | None:
    """Return a link that is said or seems to be the PDF, or else the work's own page, which may name it."""
    links = [link for link in values_at(work, "link") if isinstance(link, dict) and link.get("URL")]
    stated = [link["URL"] for link in links if link.get("content-type") == "application/pdf"]
    likely = [link["URL"] for link in links if re.search(r"pdf|/article/(view|download)", link["URL"], re.I)]
    candidates = [*stated, *likely, *values_at(work, "resource.primary.URL")]
    return next((url for link in candidates if (url := normalise(_download_link(link)))), None)


def pdf_of_landing_page(tree: HtmlElement, url: str) -> str | None:
    links = tree.xpath("//meta[@name='citation_pdf_url']/@content")
    links += [link for link in tree.xpath("//a/@href") if _OJS_VIEWER.search(link) and link.startswith(f"{url}/")]
    return normalise(_download_link(links[0]), url) if links else None


def _download_link(link: str) -> str:
    """Open Journal Systems shows a PDF in a viewer at /view/, and serves the file at /download/."""
    return _OJS_VIEWER.sub(r"/article/download/\1", link)
