"""A page, as the crawler and the extractors share it, and the reason for dropping one."""

import re
from dataclasses import dataclass, field
from typing import Any


class Skip(Exception):
    """Raised to drop a page. The ledger counts the reason, and the detail is stored with the drop."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


def opted_out(signal: str) -> Skip:
    return Skip("ai_opt_out", f"it opts out of AI training ({signal}); with its owner's consent, set `permission`")


PAGE_TYPES = {".html": "text/html", ".htm": "text/html", ".xhtml": "text/html", ".pdf": "application/pdf"}
"""The files that are pages, by suffix."""
_MARKUP = re.compile(rb"<(!doctype html|html|head|body|div|p|article|meta|title|h1|ul|table)[\s>]", re.I)
_VAGUE_TYPES = ("", "application/octet-stream", "binary/octet-stream", "application/download")


@dataclass(frozen=True)
class Page:
    """The body of a response or a file, already decompressed."""

    id: str
    body: bytes
    content_type: str = ""
    url: str | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    opt_out: str | None = None
    """The header or site-wide file that opts it out of AI training."""
    skip: Skip | None = None
    """Why it gives no document, where that is known before its text is read."""

    @property
    def text(self) -> str:
        """The body as a browser decodes it, except that UTF-8 stays UTF-8: scrapers save so under the old label."""
        from w3lib.encoding import html_to_unicode

        content_type = "charset=utf-8" if _is_utf8(self.body) else self.content_type
        return html_to_unicode(content_type, self.body, url=self.url)[1]

    @property
    def site(self) -> str:
        """Its host, or the folder of a saved page."""
        return self.url.split("/")[2] if self.url else self.id.rpartition("/")[0]

    @property
    def media_type(self) -> str:
        return self.content_type.partition(";")[0].strip().lower()

    @property
    def kind(self) -> str:
        """pdf, html, json, xml, text or other. Servers mislabel, so the first bytes count too."""
        start, media = self.body[:2048].lstrip(b"\xef\xbb\xbf \t\r\n"), self.media_type
        if start.startswith(b"%PDF-"):
            return "pdf"
        if "json" in media:
            return "json"
        if "html" in media:
            return "html"
        if (media in _VAGUE_TYPES or media == "application/pdf") and _MARKUP.search(start):
            return "html"
        if media == "application/pdf":
            return "pdf"
        if "xml" in media:
            return "xml"
        return "text" if media in ("text/plain", "text/markdown") else "other"


def _is_utf8(body: bytes) -> bool:
    """A few stray bytes are allowed, as when a template cuts a summary in mid-character."""
    text = body.decode(errors="ignore")
    sound, plain = len(text.encode()), len(text.encode("ascii", "ignore"))
    return sound - plain > 5 * (len(body) - sound)
