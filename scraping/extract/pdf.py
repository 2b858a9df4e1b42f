"""The text of a PDF, with its lines joined into paragraphs."""

import re
import threading
from collections import Counter
from contextlib import closing

from ..pages import Skip

MAX_PDF_PAGES = 5000

_MIN_CHARACTERS_A_PAGE = 20
_EDGE = 4  # lines at the top and foot of a page where running heads are looked for
_SENTENCE_END = re.compile(r"[.!?:。！？؟۔][\"'”’)\]」]*\d{0,3}$")
_ITEM = re.compile(r"[•▪●◦\uf0b7]|(?:\(?[a-z]\)|\(?[ivx]+\)|\d{1,2}[.)]|\[\d+\])\s")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_UNREADABLE = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_HYPHEN_AT_LINE_END = re.compile("(\\w+)[\x02\ufffe](?:\r?\n)?(\\w+)")  # how PDFium marks one
_PDFIUM = threading.Lock()  # the library is not thread-safe


def pdf_text(data: bytes) -> str:
    pages, pictured = _read(data)
    with_text = sum(len("".join(page.split())) >= _MIN_CHARACTERS_A_PAGE for page in pages)
    if pictured and with_text < pictured / 4:
        raise Skip("scanned_pdf", f"{pictured} of {len(pages)} pages are pictures without text")
    whole = _mend_hyphens("\f".join(pages))
    if len(_UNREADABLE.findall(whole)) > len(whole) / 5:
        raise Skip("unreadable_pdf", "its fonts do not say which letters they draw")
    lines = [_lines(page) for page in _UNREADABLE.sub("", whole).split("\f")]
    return join_lines([line for page in without_running_heads(lines) for line in page])


def _read(data: bytes) -> tuple[list[str], int]:
    """The text of each page, and how many pages are a picture and no text."""
    import pypdfium2

    texts, pictured = [], 0
    try:
        with _PDFIUM, closing(pypdfium2.PdfDocument(data)) as document:
            if len(document) > MAX_PDF_PAGES:
                raise Skip("too_large", f"{len(document):,} pages; the limit is {MAX_PDF_PAGES:,}")
            for page in document:
                texts.append(page.get_textpage().get_text_range())
                if len("".join(texts[-1].split())) < _MIN_CHARACTERS_A_PAGE:
                    pictured += any(True for _ in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
                page.close()
    except pypdfium2.PdfiumError as error:
        raise Skip("unreadable_pdf", str(error)) from error
    return texts, pictured


def _lines(page: str) -> list[str]:
    return [" ".join(line.split()) for line in page.splitlines() if line.strip()]


def _mend_hyphens(text: str) -> str:
    """Join a word cut at a line's end, but keep the hyphen of `kanak-kanak` and of words seen with one."""
    hyphenated = set(re.findall(r"\b\w+-\w+", text.lower()))

    def mend(cut: re.Match[str]) -> str:
        left, right = cut[1], cut[2]
        doubled = len(right) > 2 and (left.lower().endswith(right[1:4]) or right[1:4] in left.lower()[1:])
        keep = doubled or not right[0].islower() or f"{left}-{right}".lower() in hyphenated
        return f"{left}-{right}" if keep else left + right

    return re.sub("[\x02\ufffe]", "-", re.sub("\\b" + _HYPHEN_AT_LINE_END.pattern, mend, text))


def without_running_heads(pages: list[list[str]]) -> list[list[str]]:
    """Remove page numbers, and the lines that recur at the edge of many pages."""

    def shape(line: str) -> str:
        return re.sub(r"\d+", "0", line.replace(" ", ""))

    seen = Counter(form for page in pages for form in {shape(line) for line in page[:_EDGE] + page[-_EDGE:]})
    running = {form for form, count in seen.items() if count >= max(3, len(pages) * 0.4)} | {"0"}
    return [
        [line for row, line in enumerate(page) if _EDGE <= row < len(page) - _EDGE or shape(line) not in running]
        for page in pages
    ]


def join_lines(lines: list[str]) -> str:
    """A paragraph ends at a line that stops short of its neighbours' width, or before a list item."""
    pieces = []
    for row, line in enumerate(lines[:-1]):
        nearby = sorted(len(other) for other in lines[max(0, row - 6) : row + 7])
        pieces += [line, _separator(line, lines[row + 1], width=nearby[len(nearby) * 3 // 4])]
    return "".join(pieces + lines[-1:])


def _separator(line: str, following: str, width: int) -> str:
    ended = bool(_SENTENCE_END.search(line))
    if ended and (len(line) < 0.85 * width or _ITEM.match(following)):
        return "\n\n"
    if not ended and len(line) < 0.6 * width and not following[0].islower():
        return "\n\n"
    if _UNSPACED.match(line[-1]) and _UNSPACED.match(following[0]):
        return ""
    return "" if re.search(r"\w-$", line) else " "
