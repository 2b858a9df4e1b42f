import pytest

from mallam.scraping.extract.pdf import join_lines, pdf_text
from mallam.scraping.pages import Skip

from .test_extraction import MANDARIN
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


def test_real_pdfs_give_paragraphs(shared_data):
    for path in (shared_data / "formats/pdf").glob("*.pdf"):
        text = pdf_text(path.read_bytes())
        in_paragraphs = sum(len(line) for line in text.splitlines() if len(line) > 200)
        assert in_paragraphs > 0.6 * len(text) > 1000, path.name
