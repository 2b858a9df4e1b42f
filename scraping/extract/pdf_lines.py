"""Reads a PDF's lines in reading order, from the positions of its glyphs.

It runs as a program of its own, from a PDF on stdin to JSON on stdout, so that a file which crashes or hangs PDFium
costs nothing else. PDFium's own text is not used: it scrambles right-to-left ligatures and interleaves columns.
"""

import contextlib
import ctypes
import json
import math
import re
import resource
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, groupby, pairwise
from statistics import median
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

MAX_PAGES = 5000
MAX_CPU_SECONDS = 600
MAX_MEMORY_BYTES = 4 << 30

_MIN_GLYPHS_A_PAGE = 20
_EDGE = 4  # lines at the top and foot of a page where running heads are looked for
_LINE_END_HYPHEN = 2  # PDFium's code for one
_RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_SHAPED = re.compile("[\u0590-\u109f\u1780-\u17ff]")
_SYLLABIC = re.compile("[\u0900-\u109f\u1780-\u17ff]")  # India and South-East Asia
_UNREADABLE = re.compile("[\x00-\x1f\ue000-\uf8ff\ufffd]")
_SUPERSCRIPTS = str.maketrans("0123456789+-−–", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻")
# Over the direction of each glyph: a run of Latin words, or a number.
_LEFT_TO_RIGHT_RUN = re.compile(r"[LN]*L(?:[^R]*L)?[LN]*|N+(?:\.N+)*")
# Widths are in ems.
_WORD_GAP = 0.22
_GUTTER = 0.8


@dataclass(slots=True)
class Glyph:
    text: str
    """Several letters for a ligature, and U+FFFD if its font does not say which letter it draws."""
    left: float
    right: float
    baseline: float
    index: int
    after_space: bool
    non_joiner: str = ""
    """The zero-width non-joiner after it, where PDFium left that out."""


@dataclass
class Line:
    glyphs: list[Glyph]
    """In the order that PDFium gave them."""
    em: float

    def spans(self) -> list[tuple[float, float]]:
        """Return the stretches of text from left to right, between gaps as wide as a gutter."""
        spans: list[tuple[float, float]] = []
        for left, right in sorted((glyph.left, glyph.right) for glyph in self.glyphs if glyph.text != " "):
            if spans and left - spans[-1][1] < _GUTTER * self.em:
                left, right = spans[-1][0], max(right, spans.pop()[1])
            spans.append((left, right))
        return spans


def _lines(page: Any) -> list[Line]:
    text_page = page.get_textpage()
    handle, count = text_page.raw, text_page.count_chars()
    angle = median(pdfium.FPDFText_GetCharAngle(handle, count * n // 9) for n in range(9)) if count else 0
    quarter_turns = round(angle / math.pi * 2) % 4
    box, x, y = pdfium.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    lines, separator, by_origin = list[Line](), "\n", dict[tuple[float, float], Glyph]()
    for index in range(count):
        code = pdfium.FPDFText_GetUnicode(handle, index)
        pdfium.FPDFText_GetLooseCharBox(handle, index, box)
        is_mapped = pdfium.FPDFText_HasUnicodeMapError(handle, index) != 1
        if is_mapped and (code in (10, 13) or (code == 32 and box.left == box.right)):  # PDFium's own additions
            separator = "\n" if code != 32 else separator or " "
            continue
        pdfium.FPDFText_GetCharOrigin(handle, index, x, y)
        glyph = Glyph(_letter(code, is_mapped), *_upright(box, x.value, y.value, quarter_turns), index, bool(separator))
        cluster = by_origin.setdefault((x.value, y.value), glyph)
        if cluster is not glyph and _is_one_cluster(cluster, glyph):
            cluster.text += glyph.text
            cluster.left, cluster.right = min(cluster.left, glyph.left), max(cluster.right, glyph.right)
            continue
        if lines and (separator != "\n" or abs(glyph.baseline - lines[-1].glyphs[-1].baseline) <= lines[-1].em / 2):
            if separator == "\n":  # PDFium breaks the line around a superscript
                glyph.after_space = _is_apart(lines[-1].glyphs[-1], glyph, lines[-1].em)
            lines[-1].glyphs.append(glyph)
        else:
            lines.append(Line([glyph], _em(handle, index)))
        separator = "\n" * (is_mapped and code == _LINE_END_HYPHEN)
    if not quarter_turns and any(_SHAPED.match(glyph.text) for line in lines for glyph in line.glyphs):
        lines = list(map(_without_repeated_clusters, lines))
        _widen_clusters(page, handle, lines)
    return [line for line in lines if line.spans()]


def _is_apart(first: Glyph, second: Glyph, em: float) -> bool:
    return max(second.left - first.right, first.left - second.right) > _WORD_GAP * em


def _without_repeated_clusters(line: Line) -> Line:
    """PDFium gives a syllable again for a mark that is drawn by itself, if it sorts that after the next letter."""
    kept, follows_repeat = list[Glyph](), False
    for glyph in line.glyphs:
        middle = (glyph.left + glyph.right) / 2
        if _SYLLABIC.match(glyph.text) and any(
            other.text == glyph.text and other.left <= middle <= other.right for other in kept[-4:]
        ):
            follows_repeat = True
            continue
        if follows_repeat:
            glyph.after_space, follows_repeat = _is_apart(kept[-1], glyph, line.em), False
        kept.append(glyph)
    return Line(kept, line.em)


def _is_one_cluster(first: Glyph, second: Glyph) -> bool:
    """Tell whether two characters with one origin are a ligature, a syllable, or a letter and its mark."""
    is_next = second.index == first.index + len(first.text)
    return (
        (is_next and ((first.left, first.right) == (second.left, second.right) or bool(_SYLLABIC.match(first.text))))
        or _is_mark(first.text)
        or _is_mark(second.text)
    )


def _is_mark(text: str) -> bool:
    return all(map(unicodedata.combining, text))


def _letter(code: int, is_mapped: bool) -> str:
    if code == _LINE_END_HYPHEN and is_mapped:
        return "-"
    letter = chr(code) if is_mapped and code <= sys.maxunicode else "\ufffd"
    return " " if letter.isspace() else "\ufffd" if _UNREADABLE.match(letter) else letter


def _upright(box: Any, x: float, y: float, quarter_turns: int) -> tuple[float, float, float]:
    """Return a glyph's left, right and baseline on a page whose text is turned clockwise."""
    match quarter_turns:
        case 1:
            return -box.top, -box.bottom, x
        case 2:
            return -box.right, -box.left, -y
        case 3:
            return box.bottom, box.top, -x
    return box.left, box.right, y


def _em(handle: Any, index: int) -> float:
    pdfium.FPDFText_GetMatrix(handle, index, matrix := pdfium.FS_MATRIX())
    return max(1.0, abs(float(pdfium.FPDFText_GetFontSize(handle, index))) * math.hypot(matrix.a, matrix.b))


def _widen_clusters(page: Any, handle: Any, lines: list[Line]) -> None:
    """Give each cluster of several glyphs its whole width. PDFium measures only the first, and sees a space."""
    last_glyph = {
        ctypes.cast(pdfium.FPDFText_GetTextObject(handle, glyph.index), ctypes.c_void_p).value: (line, position)
        for line in lines
        for position, glyph in enumerate(line.glyphs)
    }
    owner = None
    for drawn in page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT]):
        if own := last_glyph.get(ctypes.cast(drawn.raw, ctypes.c_void_p).value):
            owner = own
        elif _is_non_joiner(drawn):
            _restore_non_joiner(drawn.get_matrix().on_point(0, 0), lines)
        elif owner:
            (line, position), (left, _, right, _) = owner, drawn.get_bounds()
            glyph = line.glyphs[position]
            is_mark_of_another = any(g is not glyph and g.left <= left and right <= g.right for g in line.glyphs)
            if right > left and not is_mark_of_another and max(left - glyph.right, glyph.left - right) < line.em / 2:
                glyph.left, glyph.right = min(glyph.left, left), max(glyph.right, right)
                for following in (
                    line.glyphs[position + 1 : position + 2] if not _RIGHT_TO_LEFT.search(glyph.text) else ()
                ):
                    following.after_space = following.left - glyph.right > _WORD_GAP * line.em


def _is_non_joiner(drawn: Any) -> bool:
    """Chromium draws one as an empty glyph with an ActualText, and PDFium's text skips empty glyphs."""
    text, size = (ctypes.c_ubyte * 4)(), ctypes.c_ulong()
    for index in range(pdfium.FPDFPageObj_CountMarks(drawn.raw)):
        pdfium.FPDFPageObjMark_GetParamBlobValue(
            pdfium.FPDFPageObj_GetMark(drawn.raw, index), b"ActualText", text, len(text), size
        )
    return bytes(text) == "\ufeff\u200c".encode("utf-16-be")


def _restore_non_joiner(origin: tuple[float, float], lines: list[Line]) -> None:
    """Put it after the right-to-left letter that ends where it is drawn."""
    x, y = origin
    for line in (line for line in lines if abs(line.glyphs[0].baseline - y) < line.em):
        letters = (glyph for glyph in line.glyphs if _RIGHT_TO_LEFT.match(glyph.text) and not _is_mark(glyph.text))
        near = [
            g for g in letters if max(abs(g.left - x), abs(g.baseline - y)) < line.em / 2 and g.left + g.right > 2 * x
        ]
        if near:
            min(near, key=lambda glyph: glyph.left + glyph.right).non_joiner = "\u200c"


def _line_text(line: Line, page_is_rtl: bool) -> str:
    baseline = median(glyph.baseline for glyph in line.glyphs)
    glyphs = [
        replace(g, text=g.text.translate(_SUPERSCRIPTS)) if 0.25 < (g.baseline - baseline) / line.em < 0.6 else g
        for g in line.glyphs
    ]
    if any(_RIGHT_TO_LEFT.match(glyph.text) for glyph in glyphs):
        return " ".join(_bidi_text(Line(glyphs, line.em), page_is_rtl).split())
    return " ".join("".join(" " * glyph.after_space + glyph.text for glyph in glyphs).split())


@cache
def _ligatures() -> set[str]:
    """Return the letters of each Arabic ligature that Unicode knows, such as lam-alef."""
    forms = map(chr, [*range(0xFBEA, 0xFDFC), *range(0xFEF5, 0xFEFD)])
    return {unicodedata.normalize("NFKC", form) for form in forms} | {"لله"}


def _logical_order(ligature: str) -> str:
    """PDFium reverses right-to-left text letter by letter, within a ligature too, unless that was one character."""
    if len(ligature) == 1 or not _RIGHT_TO_LEFT.search(ligature):
        return ligature
    letters = "".join(letter for letter in ligature if not unicodedata.combining(letter))
    marks = "".join(letter for letter in ligature if unicodedata.combining(letter))
    return (letters if letters in _ligatures() and letters[::-1] not in _ligatures() else letters[::-1]) + marks


def _direction(text: str) -> str:
    """Return R, L, N for a digit, a full stop for what can stand inside a number, or else a space."""
    kinds = {"R": "R", "AL": "R", "L": "L", "EN": "N", "AN": "N", "CS": "."}
    return "N" if text in "⁺⁻" else kinds.get(unicodedata.bidirectional(text[0]), " ")


def _visual_order(line: Line) -> list[str]:
    """Return the line's letters from left to right, each with its marks, and a space for each gap between words."""
    words = accumulate(glyph.after_space for glyph in line.glyphs)
    bases = [(glyph, word) for glyph, word in zip(line.glyphs, words, strict=True) if not _is_mark(glyph.text)]
    bases.sort(key=lambda base: base[0].left + base[0].right)
    seen = [_logical_order(glyph.text) for glyph, _ in bases]
    for mark in (glyph for glyph in line.glyphs if bases and _is_mark(glyph.text)):
        middle = (mark.left + mark.right) / 2
        distances = [max(glyph.left - middle, middle - glyph.right) for glyph, _ in bases]
        seen[distances.index(min(distances))] += mark.text
    seen = [letter + glyph.non_joiner for letter, (glyph, _) in zip(seen, bases, strict=True)]
    reaches = list(accumulate((glyph.right for glyph, _ in bases), max))
    for position in reversed(range(1, len(bases))):
        (glyph, word), (_, word_before) = bases[position], bases[position - 1]
        # A narrow gap is enough where PDFium saw a space too.
        if glyph.left - reaches[position - 1] > _WORD_GAP * line.em * (1 if word == word_before else 0.5):
            seen.insert(position, " ")
    return seen


def _bidi_text(line: Line, page_is_rtl: bool) -> str:
    """Turn a line with right-to-left letters from the order in which it is seen to that in which it is read."""
    seen = _visual_order(line)
    directions = "".join(map(_direction, seen))
    is_rtl = directions.count("R") * (3 if page_is_rtl else 1) > directions.count("L")
    for run in re.finditer(".+" if is_rtl else "R(?:[^L]*R)?", directions):
        backwards = seen[run.start() : run.end()][::-1]
        for inner in _LEFT_TO_RIGHT_RUN.finditer(run[0][::-1]):
            backwards[inner.start() : inner.end()] = backwards[inner.start() : inner.end()][::-1]
        seen[run.start() : run.end()] = backwards
    return _with_brackets_facing_in("".join(seen))


def _with_brackets_facing_in(text: str) -> str:
    """Writers disagree on whether a mirrored bracket is stored as it looks or as it reads, so its place decides."""
    for opening, closing in ("()", "[]", "«»"):
        either = f"[{re.escape(opening + closing)}]"
        text = re.sub(rf"(?<!\S){either}(?=\w)", opening, text)
        text = re.sub(rf"(?<=\S){either}(?!\w)", closing, text)
    return text


def _in_reading_order(lines: list[Line], is_rtl: bool) -> Iterator[Line]:
    """Yield columns one after the other where the file draws them row by row. Any other order is kept."""
    spans, start = [line.spans() for line in lines], 0
    while start < len(lines):
        for gap in _gaps(sorted(spans[start] + (spans[start + 1] if start + 1 < len(lines) else []))):
            end, middle = _gutter(spans, start, gap, _GUTTER * lines[start].em)
            if columns := _columns(lines[start:end], middle):
                for column in columns[:: -1 if is_rtl else 1]:
                    yield from _in_reading_order(column, is_rtl)
                start = end
                break
        else:
            yield lines[start]
            start += 1


def _gaps(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(before[1], after[0]) for before, after in pairwise(spans) if before[1] < after[0]]


def _gutter(
    spans: list[list[tuple[float, float]]], start: int, gap: tuple[float, float], least: float
) -> tuple[int, float]:
    """Return the first line from `start` that closes the gap, and the middle of what stayed open until there."""
    for end in range(start, len(spans)):
        free = _gaps(
            [(-math.inf, gap[0]), *(s for s in spans[end] if s[1] > gap[0] and s[0] < gap[1]), (gap[1], math.inf)]
        )
        widest = max(free, key=lambda each: each[1] - each[0], default=(0.0, 0.0))
        if widest[1] - widest[0] < least:
            return end, sum(gap) / 2
        gap = widest
    return len(spans), sum(gap) / 2


def _columns(lines: list[Line], middle: float) -> list[list[Line]]:
    """Return the lines on each side, if they alternate and both sides are running text, unlike a table's cells."""
    sides = [side for line in lines for side in sorted({glyph.left > middle for glyph in line.glyphs})]
    if len(list(groupby(sides))) < 4:
        return []
    halves = (
        [Line([g for g in line.glyphs if (g.left > middle) == side], line.em) for line in lines] for side in (0, 1)
    )
    columns = [[line for line in half if line.spans()] for half in halves]
    for column in columns:
        widths = [max(right - left for left, right in line.spans()) / line.em for line in column]
        capitals = sum(line.glyphs[0].text.isupper() or line.glyphs[0].text.isdigit() for line in column)
        if not column or median(widths) < 8 or capitals > 0.7 * len(column):
            return []
    return columns


def _without_running_heads(pages: list[list[Line]]) -> list[list[Line]]:
    """Remove the lines at a page's edge that many pages repeat, or whose number counts the pages.

    Lines that are only alike, such as the rows of a table or "Article 7" and "Article 12", stay.
    """
    edges = {
        (number, row): _line_text(line, page_is_rtl=False)
        for number, page in enumerate(pages)
        for row, line in enumerate(page)
        if row < _EDGE or row >= len(page) - _EDGE
    }
    lines = {(number, text) for (number, _), text in edges.items()}
    repeats = Counter(text for _, text in lines)
    counting = Counter(form for number, text in lines for form in _page_counts(text, number))

    def is_running(number: int, row: int) -> bool:
        if (text := edges.get((number, row))) is None:
            return False
        is_page_number = row in (0, len(pages[number]) - 1) and text.isdecimal() and len(text) < 4
        counts_pages = any(counting[form] >= 3 for form in _page_counts(text, number))
        return is_page_number or counts_pages or repeats[text] >= max(3, len(pages) * 0.4)

    return [[line for row, line in enumerate(page) if not is_running(number, row)] for number, page in enumerate(pages)]


def _page_counts(text: str, page: int) -> Iterator[tuple[str, int, str]]:
    """Yield, for each number in a line, what is the same on the next page if that number is the page's."""
    for found in re.finditer(r"\d{1,6}", text):
        yield text[: found.start()], int(found[0]) - page, text[found.end() :]


def read(data: bytes) -> dict[str, Any]:
    """Return the PDF's `lines`, or the `reason` and `detail` for dropping it."""
    document = pypdfium2.PdfDocument(data)
    if len(document) > MAX_PAGES:
        return {"reason": "too_large", "detail": f"{len(document):,} pages; the limit is {MAX_PAGES:,}"}
    pages, with_text, pictured = [], 0, 0
    for page in document:
        pages.append(_lines(page))
        if sum(len(line.glyphs) for line in pages[-1]) >= _MIN_GLYPHS_A_PAGE:
            with_text += 1
        else:
            pictured += any(True for _ in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]))
        page.close()
    if with_text < pictured / 4:
        return {"reason": "scanned_pdf", "detail": f"{pictured} of {len(pages)} pages are pictures without text"}
    texts = []
    for lines in _without_running_heads(pages):
        letters = "".join(glyph.text for line in lines for glyph in line.glyphs)
        is_rtl = len(_RIGHT_TO_LEFT.findall(letters)) > sum(map(str.isalpha, letters)) / 2
        texts += [_line_text(line, is_rtl) for line in _in_reading_order(lines, is_rtl)]
    return {"lines": texts}


def main() -> None:
    for kind, most in (
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_DATA, MAX_MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(kind, (most, most))
    try:
        result = read(sys.stdin.buffer.read())
    except pypdfium2.PdfiumError as error:
        result = {"reason": "unreadable_pdf", "detail": str(error)}
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main()
