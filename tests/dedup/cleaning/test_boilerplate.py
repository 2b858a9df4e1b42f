import random

import pytest

from mallam.config.data import Boilerplate
from mallam.dedup.cleaning import boilerplate
from mallam.documents import from_rows

from .samples import PROSE, article, chat, cleaned, reasons, texts


def site(host, bodies):
    return [{"url": f"https://{host}/{number}", "text": body} for number, body in enumerate(bodies)]


@pytest.mark.parametrize("footer", ["Hak cipta 2024 Berita Kita", "版权所有", "பதிப்புரிமை", "حق چيڤتا ترڤليهارا"])
def test_lines_that_repeat_across_a_site_are_removed_there_alone(footer):
    bodies = [f"{article(number)}\n\n  {article(-number - 1)}" for number in range(8)]
    pages = site("www.berita.test", [f"Utama | Sukan\r\n\n{body}\n{footer} " for body in bodies])
    elsewhere = site("lain.test", [f"{PROSE['ms']}\n{footer}"])
    result = cleaned(pages + elsewhere)
    assert result.kept["text"].to_pylist() == [*bodies, elsewhere[0]["text"]]
    assert result.tally.changes["Latin"]["boilerplate"][0] == 8


def test_a_page_of_nothing_else_is_dropped():
    pages = site("berita.test", [*(f"Utama dan sukan\n{article(number)}" for number in range(6)), "Utama dan sukan"])
    assert reasons(pages) == {6: "boilerplate"}


@pytest.mark.parametrize(
    "ending", [lambda number: "", lambda number: f"\nDikemas kini {number}", lambda n: "\n" + article(n, 2)]
)
def test_an_article_that_is_copied_many_times_is_left_for_dedup(ending):
    story = "\n".join(article(number) for number in range(100, 104))
    bodies = [story + ending(number) for number in range(12)]
    assert texts(site("berita.test", bodies)) == bodies


def test_a_line_on_few_of_a_sites_pages_stays():
    bodies = [article(number) + "\nTerima kasih." * (number < 6) for number in range(100)]
    assert texts(site("forum.test", bodies)) == bodies
    assert "Terima" not in "".join(texts(site("forum.test", bodies), boilerplate={"min_share": 0.05}))


def test_code_tables_and_chats_keep_their_lines():
    shared = "```python\nimport os\n```\n| Nama | Harga |\n* * *"
    modules = [f"import os\nx_{n} = 1\ny_{n} = 2\nz = {n}\n# {article(n)}" for n in range(8)]
    for bodies in ([f"{article(number)}\n{shared}" for number in range(8)], modules):
        assert texts(site("kod.test", bodies)) == bodies
    chats = [chat("Ringkaskan berita ini", article(number)) | {"url": "https://a.test/"} for number in range(8)]
    assert texts(chats) == [each["text"] for each in chats]


def test_without_addresses_only_a_label_on_many_documents_goes():
    bodies = [f"Soalan:\n{article(number)}\nelse" for number in range(60)]
    pages = [f"{body}\nIklan" for body in bodies]
    assert texts(pages) == bodies
    assert texts(pages[:30]) == pages[:30]
    assert texts(pages, skip=["boilerplate"]) == texts(pages, profile="code") == pages


def test_the_sample_is_bounded_and_the_same_however_the_documents_are_cut(monkeypatch):
    monkeypatch.setattr(boilerplate, "_PAGES_A_SITE", 20)
    monkeypatch.setattr(boilerplate, "_PAGES_IN_ALL", 50)
    rows = [page for host in "abcd" for page in site(f"{host}.test", [f"Menu\n{article(n)}" for n in range(100)])]
    random.Random(0).shuffle(rows)
    table = from_rows(rows)
    samples = [
        boilerplate.merged(boilerplate.sample_pages(table.slice(start, size)) for start in range(0, 400, size))
        for size in (400, 33, 7)
    ]
    assert len(samples[0]) == 50
    assert samples[0] == samples[1] == samples[2]
    assert len(boilerplate.repeated_lines(samples[:1], Boilerplate())) == 4
