"""Reads the addresses that a sitemap or a feed lists."""

import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lxml import etree

from ..pages import Page, Skip

MAX_LISTING_BYTES = 52_428_800  # the sitemap protocol's own limit
_ROOT = re.compile(r"<(?:[\w.-]+:)?(urlset|sitemapindex|rss|feed|RDF|html)[\s>/]")
# What may stand before a root element: a byte-order mark, declarations and comments.
_BEFORE_ROOT = re.compile(r"(?:[\s\xef\xbb\xbf\xfe\xff]|<\?.*?\?>|<!--.*?-->|<!DOCTYPE(?:[^>\[]|\[.*?\])*+>)*+", re.S)
_PROLOGUE = re.compile(r"\A\s*(?:<\?xml[^>]*>)?")
_BARE_AMPERSAND = re.compile(r"(<!\[CDATA\[.*?\]\]>)|&(?!#?\w+;)", re.S)
_ADDRESS_LINE = re.compile(r"^[ \t]*(sitemap *:[ \t]*)?(https?://\S+)[ \t]*$", re.I | re.M)


@dataclass(frozen=True)
class Entry:
    link: str
    is_listing: bool = False
    stamp: str | None = None


def read_listing(page: Page, expected: bool) -> list[Entry] | None:
    """Return a sitemap's or feed's entries, or None if it is neither. Plain lines count only where `expected`."""
    page = replace(page, body=_gunzipped(page.body))
    if page.kind == "pdf":
        return None
    start = page.body[:4096].replace(b"\0", b"").decode("latin-1")
    first = _ROOT.match(start, prologue.end() if (prologue := _BEFORE_ROOT.match(start)) else 0)
    # Pages quote and embed these elements, so only what should be a listing may have junk before its root.
    root = first or (_ROOT.search(start) if expected or page.kind == "xml" else None)
    if root and root[1] != "html":
        is_sitemap = root[1] in ("urlset", "sitemapindex")
        entries = list(_sitemap(page.text)) if is_sitemap else _feed(page)
        return entries if entries or (first and root[1] != "RDF") else None
    if _ROOT.search(start) or not (expected or re.search(r"sitemap[^/]*$", page.id)):
        return None
    lines = _ADDRESS_LINE.findall(page.text.replace("\r", "\n"))
    return [Entry(link, is_listing=bool(prefix)) for prefix, link in lines] or None


def _gunzipped(body: bytes) -> bytes:
    if not body.startswith(b"\x1f\x8b"):
        return body
    inflater = zlib.decompressobj(wbits=31)
    try:
        content = inflater.decompress(body, MAX_LISTING_BYTES)
    except zlib.error as error:
        raise Skip("bad_listing", f"its gzip data is damaged ({error})") from None
    if not inflater.eof:
        raise Skip("bad_listing", f"it is cut short, or unpacks to more than {MAX_LISTING_BYTES:,} bytes")
    return content


def _sitemap(text: str) -> Iterator[Entry]:
    xml = _BARE_AMPERSAND.sub(lambda match: match[1] or "&amp;", _PROLOGUE.sub("", text)).encode()
    options = {"recover": True, "resolve_entities": False, "no_network": True}
    for _, element in etree.iterparse(io.BytesIO(xml), tag=("{*}url", "{*}sitemap"), **options):
        if link := (element.findtext("{*}loc") or element.text or "").strip():
            stamp = (element.findtext("{*}lastmod") or "").strip()
            yield Entry(link, element.tag.endswith("sitemap"), stamp or None)
        element.clear()


def _feed(page: Page) -> list[Entry]:
    import feedparser

    # As a stream: given bare bytes, feedparser would first try them as the name of a file.
    headers = {"content-location": page.url or "", "content-type": page.content_type or "application/xml"}
    feed = feedparser.parse(io.BytesIO(page.body), response_headers=headers, sanitize_html=False)
    entries = [dict(entry) for entry in feed.entries]
    older = [link["href"] for link in feed.feed.get("links", ()) if link.get("rel") == "next" and "href" in link]
    return [
        *(Entry(e["link"], stamp=e.get("updated") or e.get("published")) for e in entries if e.get("link")),
        *(Entry(link, is_listing=True) for link in older if entries),
    ]
