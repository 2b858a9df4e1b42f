import os
import re
import shutil
import subprocess
from pathlib import Path
from unicodedata import normalize

import pypdfium2
import pytest

from mallam.scraping.extract.pdf import join_lines, pdf_text
from mallam.scraping.pages import Skip

from .test_extraction import CASES, MANDARIN
from .web import pdf


def test_pdf_lines_become_paragraphs_across_pages_without_running_heads():
    wide = "penduduk kampung itu bekerja di sawah dan di kebun getah setiap"
    bodies = [["Pengenalan", f"Kebanyakan {wide}"], [f"hari, dan {wide}", "musim hujan."], [f"Maka {wide}", "minggu."]]
    text = pdf_text(pdf(*(["Jurnal Desa, jilid 3", *body, str(n)] for n, body in enumerate(bodies, 1))))
    assert text == f"Pengenalan\n\nKebanyakan {wide} hari, dan {wide} musim hujan.\n\nMaka {wide} minggu."


def test_a_cut_word_is_joined_and_a_doubled_one_keeps_its_hyphen():
    lines = ["mereka datang ke sekolah bersama kanak-", "kanak yang sangat berminat dengan pem-", "bangunan desa."]
    assert "kanak-kanak yang sangat berminat dengan pembangunan desa." in pdf_text(pdf(lines))
    assert join_lines([MANDARIN[:20], MANDARIN[20:40], MANDARIN[40:]]) == MANDARIN


def test_a_scanned_pdf_is_dropped_as_that():
    with pytest.raises(Skip) as skipped:
        pdf_text(pdf(None, None))
    assert skipped.value.reason == "scanned_pdf"


@pytest.mark.slow
def test_real_pdfs_give_paragraphs(shared_data):
    for path in (shared_data / "formats/pdf").glob("*.pdf"):
        text = pdf_text(path.read_bytes())
        in_paragraphs = sum(len(line) for line in text.splitlines() if len(line) > 200)
        assert in_paragraphs > 0.6 * len(text) > 1000, path.name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pdf-lam-alef", "تفتح المكتبة أبوابها لكل الطلاب ولا تغلق إلا في المساء."),
        ("pdf-rtl-shaped", "הספרייה החדשה נפתחת בבוקר לכל התלמידים ונסגרת רק בערב."),
        (
            "pdf-columns-by-row",
            "next spring, the harbour office said on Monday. Fishermen had asked for an earlier first",
        ),
    ],
)
def test_ligatures_directions_and_columns_come_out_as_they_read(name, expected):
    assert expected in pdf_text((CASES / f"{name}.pdf").read_bytes())


def side_by_side(*rows):
    """Lines for `pdf` that draw each row's cells 180 points apart."""
    return [") Tj 180 0 Td (".join(row) + f") Tj {-180 * (len(row) - 1)} 0 Td (" for row in rows]


def test_three_columns_drawn_by_row_are_read_in_turn_but_a_table_by_row():
    columns = [[f"baris {row} dalam lajur {column} ini" for row in "abcd"] for column in "xyz"]
    heading = (
        "Tajuk yang sangat panjang ini merentasi ketiga-tiga lajur pada halaman pertama kertas kerja yang ringkas ini"
    )
    table = [("Perak", "Ipoh"), ("Kedah", "Alor Setar"), ("Johor", "Johor Bahru")]
    text = pdf_text(pdf([heading, *side_by_side(*zip(*columns, strict=True)), heading, *side_by_side(*table)]))
    cells = [cell for part in ([heading], *columns, [heading], *table) for cell in part]
    assert text.split() == " ".join(cells).split()


def test_a_hyphen_that_belongs_to_the_word_stays():
    lines = ["Undang-undang hak cipta dan COVID-", "19 dibincang oleh anti-", "rasuah serta pakar sosio-"]
    lines += ["ekonomi; isu sosio-ekonomi dan hak-", "cipta yang memer-", "lukan perhatian, yang memerlukan masa."]
    text = pdf_text(pdf(lines))
    assert text == "".join(lines).replace("memer-", "memer")


def test_a_raised_digit_is_an_exponent():
    assert pdf_text(pdf(["Kosnya 10) Tj 4 Ts (6) Tj 0 Ts ( ringgit."])) == "Kosnya 10⁶ ringgit."
    assert pdf_text(pdf(["Tebalnya 10) Tj 4 Ts (-3) Tj 0 Ts ( meter."])) == "Tebalnya 10⁻³ meter."


def test_a_page_that_is_turned_reads_the_same():
    upright = pdf(["Baris pertama pada halaman", "yang dipusingkan ini tamat."])
    turned = upright.replace(b"50 750 Td", b"0 1 -1 0 50 50 Tm")
    assert pdf_text(turned) == pdf_text(upright) == "Baris pertama pada halaman yang dipusingkan ini tamat."


def test_vowel_signs_stored_before_their_consonants_are_a_drop(monkeypatch):
    monkeypatch.setattr("mallam.scraping.extract.pdf._read_lines", lambda _: ["ெகாழும்பு ெசல்லும் ேபருந்து"])
    with pytest.raises(Skip, match="garbled"):
        pdf_text(b"")


def test_a_pdf_that_crashes_the_parser_costs_that_file_only(run, monkeypatch):
    crash_on_cue = """
import ctypes, sys
if sys.orig_argv[-1].endswith("pdf_lines.py"):
    import pypdfium2
    opener = pypdfium2.PdfDocument
    pypdfium2.PdfDocument = lambda data: ctypes.string_at(0) if b"Ranap" in data else opener(data)
"""
    (run.folder / "sitecustomize.py").write_text(crash_on_cue)
    monkeypatch.setenv("PYTHONPATH", str(run.folder), prepend=os.pathsep)
    (run.folder / "in").mkdir()
    for name, word in zip("abc", ("Satu", "Ranap", "Tiga"), strict=True):
        (run.folder / f"in/{name}.pdf").write_bytes(pdf([word]))
    run("in")
    assert (run.texts(), run.drops()) == ({"in/a.pdf": "Satu", "in/c.pdf": "Tiga"}, {"in/b.pdf": "unreadable_pdf"})
    assert "Segmentation fault" in run.rows(kind="dropped")[0]["detail"]


FONTS = Path("/usr/share/fonts/truetype")
LATIN, NASKH = FONTS / "noto/NotoSans-Regular.ttf", FONTS / "noto/NotoNaskhArabic-Regular.ttf"
# Model-written, with ligatures, numbers, brackets, vowel marks and Latin words among the Arabic.
LANGUAGES = {
    "malay": (
        LATIN,
        "Kanak-kanak di kampung itu membaca buku fiksyen di perpustakaan baharu yang dibuka pada 12 Mei 2024. "
        "Mereka berasa gembira kerana koleksinya sangat efisien dan pelbagai.",
    ),
    "arabic": (
        NASKH,
        "افتتحت المدينة مكتبة جديدة لكل الطلاب ولا تغلق إلا في المساء، وفيها 250 كتابًا عن الإسلام (والتاريخ) من دار "
        "PDF Press للنشر. والحمد لله على هذه النعمة الكبيرة في سنة 2024.",
    ),
    "jawi": (
        NASKH,
        "اسلام اداله اݢام يڠ دأنوتي اوليه راماي ڤندودوق كامڤوڠ ايت. موريد٢ يڠ راجين سلالو ممباچ بوكو دڤرڤوستاكاءن "
        "سكوله سبلوم ڤولڠ كرومهڽ.",
    ),
    "tamil": (
        FONTS / "noto/NotoSansTamil-Regular.ttf",
        "மாணவர்கள் புதிய நூலகத்தில் கதைப் புத்தகங்களைப் படித்தனர். கொழும்பு செல்லும் பேருந்து காலை ஏழு மணிக்குப் "
        "புறப்படும் என்று ஆசிரியர் சொன்னார்.",
    ),
    "persian": (
        NASKH,
        "بچه\u200cها کتاب\u200cهای تازه را در کلاس\u200cها می\u200cخوانند و به خانه\u200cی خود می\u200cروند.",
    ),
    "mandarin": (FONTS / "wqy/wqy-microhei.ttc", MANDARIN),
}
BY_CHROMIUM = {
    "thai": (FONTS / "noto/NotoSansThai-Regular.ttf", "ชาวบ้านที่ศาลาในเช้าวันเสาร์ เพื่อหารือเรื่องข้ามแม่น้ำ"),
    "hindi": (FONTS / "noto/NotoSansDevanagari-Regular.ttf", "राष्ट्र की स्त्री और लक्ष्मी ने बच्चों को किताबें दीं।"),
    "vowelled": (LATIN, "بِسْمِ اللَّهِ الرَّحْمَٰنِ الرَّحِيمِ الْحَمْدُ لِلَّهِ رَبِّ الْعَالَمِينَ."),
    "raised": (LATIN, "Hadiah 1<sup>st</sup>, bernilai 10<sup>6</sup> ringgit."),
    "raised-arabic": (NASKH, "بلغت التكلفة 10<sup>6</sup> دينار في هذه السنة."),
}
needs_fonts = pytest.mark.skipif(
    not all(font.exists() for font, _ in LANGUAGES.values()), reason="install fonts-noto-core and fonts-wqy-microhei"
)


@needs_fonts
@pytest.mark.slow
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_pdf_by_fpdf2_gives_its_text_back_or_is_dropped(language):
    from fpdf import FPDF

    font, text = LANGUAGES[language]
    writer = FPDF()
    writer.add_page()
    writer.add_font("own", fname=font)
    writer.add_font("latin", fname=LATIN)
    writer.set_fallback_fonts(["latin"])
    writer.set_font("own", size=13)
    writer.set_text_shaping(True)
    writer.multi_cell(110, 8, text, align="R" if font == NASKH else "L")
    if language == "tamil":  # fpdf2 maps no letter to the second glyph of a syllable
        with pytest.raises(Skip, match="unreadable_pdf"):
            pdf_text(bytes(writer.output()))
    else:
        assert pdf_text(bytes(writer.output())) == text


@needs_fonts
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="install chromium")
def test_pdfs_by_chromium_give_their_text_back(tmp_path):
    samples = LANGUAGES | BY_CHROMIUM
    html = "<meta charset=utf-8>" + "".join(
        f"<style>@font-face {{font-family: {name}; src: url({font.as_uri()})}}</style>"
        f'<p dir=auto style="font-family: {name}; width: 400px; break-after: page">{text}</p>'
        for name, (font, text) in samples.items()
    )
    (tmp_path / "all.html").write_text(html)
    flags = ["headless", "no-first-run", "host-resolver-rules=MAP * ~NOTFOUND", "disable-background-networking"]
    flags += ["no-pdf-header-footer", "user-data-dir=profile", "print-to-pdf=all.pdf"] + ["no-sandbox"] * (
        os.geteuid() == 0
    )
    subprocess.run(["chromium", *(f"--{flag}" for flag in flags), "all.html"], cwd=tmp_path, check=True)
    for number, (_, text) in enumerate(samples.values()):
        one = pypdfium2.PdfDocument.new()
        one.import_pages(pypdfium2.PdfDocument(tmp_path / "all.pdf"), [number])
        one.save(tmp_path / "one.pdf")
        expected = re.sub("</?sup>", "", text.replace(">6<", ">⁶<"))
        # Two marks on one letter mean the same in either order.
        assert normalize("NFC", pdf_text((tmp_path / "one.pdf").read_bytes())) == normalize("NFC", expected)


def test_rows_of_figures_and_numbered_headings_at_a_pages_edge_are_not_running_heads():
    bodies = [
        [f"Perkara {7 * n}", f"Hasil daerah {name}.", f"{3 * n} {50 - n} 17", f"{1990 + 5 * n}"]
        for n, name in enumerate(["Kinta", "Larut", "Manjung", "Kerian"], 1)
    ]
    pages = ([f"Laporan 2024, halaman {n} daripada 90", *body] for n, body in enumerate(bodies, 41))
    assert pdf_text(pdf(*pages)).split() == " ".join(line for body in bodies for line in body).split()
