"""What the crawler and the extractors share: a page, how its bytes become text, and the reason for dropping one."""

import codecs
import re
from dataclasses import dataclass, field
from typing import Any

import webencodings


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
_HEADER_CHARSET = re.compile(r"charset\s*=\s*[\"']?([\w.:-]+)", re.I)
_PAGE_CHARSET = re.compile(
    rb"<!--.{0,2000}?-->|<(?:meta[^>]{0,200}?charset|\?xml[^>]{0,50}?encoding)\s*=\s*[\"']?([\w.:-]+)", re.I | re.S
)
_NON_ASCII_PASSAGE = re.compile(rb"[^<>\n\x80-\xff]{0,60}[\x80-\xff][^<>\n]{0,2000}")
# What a wrong charset leaves: undecodable bytes, control codes, a run of accents, or a symbol inside a word.
_GARBLE = re.compile(r"[\ufffd\x00-\x08\x80-\x9f]|([¡-ÿ])(?!\1\1)[¡-ÿ]{4,}|[¡-¬¯±³¶¸¹¼-¿](?<=[a-z].)(?=[a-z])")
_TELLTALE_BYTES = {"utf-16-le": b"\0", "utf-16-be": b"\0", "iso2022_jp": b"\x1b"}
_LEAST_CONFIDENCE = 0.2
_CYRILLIC = ("cp1251", "koi8-r", "koi8-u", "cp866", "iso8859-5", "mac-cyrillic")
_CAPITALISED = re.compile(r"(?<![^\s>])[А-Я][а-я]{3}")
# Browsers know these euro signs, and Python's codecs do not.
_EURO_SIGNS = {"big5": b"\xa3\xe1", "big5hkscs": b"\xa3\xe1", "gb18030": b"\x80"}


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


def _euro_or_replacement(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    euro = _EURO_SIGNS.get(error.encoding)
    return (
        ("€", error.start + len(euro)) if euro and error.object.startswith(euro, error.start) else ("\ufffd", error.end)
    )


codecs.register_error("mallam.euro", _euro_or_replacement)


def decode(body: bytes, content_type: str = "") -> str:
    """Decode by the byte-order mark, else as UTF-8 if it is that, else by the declared charset, else by chardet's."""
    if body.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return str(webencodings.decode(body, "utf-8")[0])
    declared = _declared(body, content_type)
    if _TELLTALE_BYTES.keys().isdisjoint(declared):  # those charsets' bytes can be valid UTF-8 too
        text = body.decode("utf-8", "replace")
        # A few stray bytes are allowed, as when a template cuts a summary in mid-character.
        if not (damaged := text.count("\ufffd") - body.count("\ufffd".encode())) or _non_ascii(text) >= 5 * damaged:
            return text
    declared = [_cyrillic_charset(body, charset) if charset in _CYRILLIC else charset for charset in declared]
    readings = [body.decode(charset, "mallam.euro") for charset in declared]
    for text in readings:
        if _garbled_characters(text) <= _non_ascii(text) / 10:
            return text
    import chardet

    guess = chardet.detect(_sample(body), encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO)
    text = body.decode(guess["encoding"] or "cp1252", "mallam.euro")
    # A doubtful guess is harmless where it agrees with the web's default, as for Malay with curly quotes.
    if guess["confidence"] >= _LEAST_CONFIDENCE or text == body.decode("cp1252", "replace"):
        return text
    if readings and not is_garbled(readings[0]):
        return readings[0]
    raise Skip("unknown_encoding", "it declares no charset that fits its bytes, and none can be told from them")


def _sample(body: bytes) -> bytes:
    """Return the passages that are not ASCII, however far down the page they start."""
    return b"\n".join(_NON_ASCII_PASSAGE.findall(body)[:200]) or body


def _cyrillic_charset(body: bytes, declared: str) -> str:
    """Check a Cyrillic label with chardet: the wrong one gives other letters, and no visible damage."""
    import chardet

    sample = _sample(body)
    guessed = chardet.detect(sample, include_encodings=_CYRILLIC)["encoding"] or declared
    # chardet misreads text in capitals, so its guess must also give far more words that start with one.
    ours, theirs = (len(_CAPITALISED.findall(sample.decode(charset, "replace"))) for charset in (declared, guessed))
    return guessed if theirs > 2 * ours + 1 else declared


def _declared(body: bytes, content_type: str) -> list[str]:
    """Return the codecs that the header and the page name. Many servers add Latin-1 to everything, so it comes last."""
    in_page = next((found[1].decode() for found in _PAGE_CHARSET.finditer(body) if found[1]), "")  # not in a comment
    labels = [*_HEADER_CHARSET.findall(content_type), in_page]
    names = [found.codec_info.name for label in labels if (found := webencodings.lookup(label))]
    usable = [name for name in names if name not in ("replacement", "x-user-defined")]
    # A label cannot be right if the page has none of the bytes that its charset always uses.
    usable = [name for name in usable if _TELLTALE_BYTES.get(name, b"") in body]
    return sorted(("gb18030" if name == "gbk" else name for name in usable), key=lambda name: name == "cp1252")


def _non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _garbled_characters(text: str) -> int:
    return sum(len(found[0]) for found in _GARBLE.finditer(text))


def is_garbled(text: str) -> bool:
    """Tell whether a wrong charset has spoilt over a hundredth of the text, beyond what the clean stage can repair."""
    most = max(2, len(text) / 100)
    if text.isascii() or _garbled_characters(text) <= most:
        return False
    import ftfy

    return _garbled_characters(ftfy.fix_encoding(text)) > most
