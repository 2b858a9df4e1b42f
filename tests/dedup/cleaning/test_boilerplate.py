import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.config.data import CleanConfig
from mallam.dedup.cleaning import boilerplate, cleaner, learning
from mallam.documents import from_rows
from mallam.errors import UserError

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
    pages = [f"{body}\nPromosi" for body in bodies]
    assert texts(pages) == bodies
    assert texts(pages[:15]) == pages[:15]
    assert texts(pages, skip=["boilerplate"]) == texts(pages, profile="code") == pages


def test_the_sample_is_bounded_and_the_same_however_the_documents_are_cut(monkeypatch):
    for name, value in {"_PAGES_A_SITE": 20, "_PAGES_OF_SITES": 50, "_PAGES_OF_ANY_SITE": 10}.items():
        monkeypatch.setattr(boilerplate, name, value)
    monkeypatch.setattr(learning, "_TEXTS_IN_ALL", 120)
    rows = [
        row for host in "abcd" for row in site(f"{host}.test", [f"Menu\n{article(f'{host}{n}')}" for n in range(100)])
    ]
    random.Random(0).shuffle(rows)
    table, rules = from_rows(row | {"source": row["url"][8]} for row in rows), cleaner.Cleaner.of(CleanConfig())
    cuts = [[rules.sample(table.slice(start, size)) for start in range(0, 400, size)] for size in (400, 33, 7)]
    samples = [learning.Sample.merged(cut) for cut in cuts]
    assert (len(samples[0].pages), len(samples[0].texts)) == (50, 120)
    assert samples[0] == samples[1] == samples[2]
    assert len({rules.learn(cut).digest for cut in cuts}) == 1


def pages_with(head, tail, count=12):
    bodies = [f"{article(number)}\n{article(-number - 1)}" for number in range(count)]
    return bodies, [head(number) + body + tail(number) for number, body in enumerate(bodies)]


MONTHS, NAMES = ["January", "Mac", "ogos", "Disember"], ["Ali Hassan", "eddy", "Siti Nur Aisyah", "Tan", "Devi"]


@pytest.mark.parametrize(
    ("head", "tail"),
    [
        (lambda n: f"Dihantar pada {n + 1} {MONTHS[n % 4]} 20{n + 10} oleh {NAMES[n % 5]}\n", lambda n: ""),
        (lambda n: f"Isnin, {n + 1} {MONTHS[n % 4]} 2021\n", lambda n: f"\nPelawat: {37 * n}"),
        (lambda n: "", lambda n: f"\n{n} suka\nWartawan: {NAMES[n % 5].title()}"),
        (lambda n: "", lambda n: " Ikuti kami di Twitter, Facebook dan Telegram  "),
        (lambda n: "", lambda n: "Langgan surat berita kami untuk berita terkini. Terima kasih.\nUtama"),
        (lambda n: "", lambda n: f"\nArtikel sebelumnya{article(n + 50, 1)}Artikel seterusnya{article(n + 90, 1)}"),
        (lambda n: "", lambda n: f"\nRelated Posts\n{article(n + 50, 1)}\n{article(n + 90, 1)}"),
    ],
)
def test_lines_that_differ_in_a_date_name_or_number_go_and_so_do_footers_and_tails(head, tail):
    bodies, pages = pages_with(head, tail)
    assert texts(site("berita.test", pages)) == bodies


def test_tags_above_the_title_go_and_a_poem_above_a_footer_stays():
    bodies, pages = pages_with(
        lambda n: f"tag{n}\nMotor {'abcdefghijkl'[n]}\n{'ABCDEFGHIJKL'[n]}ata\nPos {n}\n", lambda n: ""
    )
    assert texts(site("moto.test", pages)) == [
        f"{title}ata\n{body}" for title, body in zip("ABCDEFGHIJKL", bodies, strict=True)
    ]
    poems = ["\n".join(article(f"{n}{line}", 1)[:30].strip() for line in range(8)) for n in range(12)]
    assert texts(site("sajak.test", [f"{poem}\nPelawat: {n}" for n, poem in enumerate(poems)])) == poems


def test_a_dialogues_turns_and_sentences_that_differ_in_a_number_are_text():
    dialogues = ["\n".join(["Ali: Ya", *(f"Abu: {article(f'{n}{turn}', 1)}" for turn in range(5))]) for n in range(12)]
    dialogues = [f"Cikgu: Selamat Pagi {NAMES[n % 5].title()}\n{text[8:]}" for n, text in enumerate(dialogues)]
    prices = pages_with(lambda n: f"Harga emas hari ini ialah {250 + n} ringgit.\n", lambda n: "")[1]
    for pages in (dialogues, prices):
        assert texts(site("berita.test", pages)) == pages


FORMS = {
    "recipe": "Bahan-bahan\n{n}00 g ayam\n2 biji telur\n½ cawan gula\nGaram secukupnya\nCara memasak\n"
    "Panaskan minyak dalam kuali.\n{0}\n{1}",
    "law": "BAB I\nPasal 1\nDalam peraturan ini yang dimaksud dengan:\n{0}\nPasal 2\n{1}\nPasal 3\nCukup jelas.",
    "debate": "Tuan Speaker\n{0}\nMenteri Kewangan\n{1}\nTuan Speaker\n{2}",
    "thread": "{0}\nSetuju\nTerima kasih bro\n{1}",
    "entry": "{0}\nkata kerja\n{1}\nContoh\n{2}",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_formulaic_lines_of_a_recipe_law_or_debate_stay_and_the_furniture_around_them_goes(form):
    bodies = [FORMS[form].format(*(article(f"{n}-{part}", 2) for part in range(3)), n=n) for n in range(60)]
    titled = [f"{article(n, 1)[:-1]}\n{body}" for n, body in enumerate(bodies)]
    assert texts(site("a.test", [f"Utama | Arkib\n{page}\nPelawat: {n}" for n, page in enumerate(titled)])) == titled
    assert texts(bodies) == bodies


def test_a_sentence_that_opens_like_a_dateline_stays():
    page = f"{article(0)}\nDiterbitkan pada tahun 1961 oleh Dewan Bahasa, novel ini laris.[1]"
    assert texts([page, f"{article(0)}\nDiterbitkan pada 3 Mei 2020"]) == [page, article(0)]


def test_a_date_link_or_appeal_goes_from_between_paragraphs_too():
    pages = [f"{article(n)}\n{n + 1} Mac 2021\nwww.berita.test\nLanggan kami!\n{article(-n - 1)}" for n in range(12)]
    assert texts(site("berita.test", pages)) == pages_with(str, str)[0]


def test_script_notices_go_from_a_single_article():
    notice = " This email address is being protected from spambots. You need JavaScript enabled to view it."
    script = "\n(adsbygoogle = window.adsbygoogle || []).push({});"
    assert texts([f"{article(0)}{notice} {article(1)}{script}\n{article(2)}"]) == [
        f"{article(0)} {article(1)}\n{article(2)}"
    ]
    about = f"{article(0)} Untuk menguji, please enable JavaScript dalam tetapan. {article(1)}"
    assert texts([about]) == [about]


def test_a_passage_that_repeats_across_sites_keeps_one_copy():
    pages = [{"url": f"https://{n}.test/", "text": f"{article(n)}\n{PROSE['ms']}\n{article(-n - 1)}"} for n in range(9)]
    kept = texts(pages)
    assert sum(PROSE["ms"] in text for text in kept) == 1
    assert [text.replace(PROSE["ms"] + "\n", "") for text in kept] == pages_with(str, str, 9)[0]


def test_the_users_own_pattern_is_stripped():
    page = f"[foto 1]\n{article(0)} [foto 2]\n{article(1)}\nSumber berita"
    assert texts([page], strip=[r" ?\[foto \d\]", "^Sumber .*$"]) == [f"{article(0)}\n{article(1)}"]
    with pytest.raises(UserError, match=r"clean\.strip's '\(' is not a regular expression"):
        cleaned([page], strip=["("])


def test_the_commonest_removed_lines_are_counted_without_personal_data():
    pages = pages_with(lambda n: f"Pelawat: {n}\n", lambda n: "\nHubungi ali@contoh.test" * (n < 9))[1]
    removed = cleaned(site("berita.test", pages)).tally.removed
    assert list(removed.values()) == [["Pelawat: 0", 12], ["Hubungi [EMAIL]", 9]]


ODD = [
    "\n",
    "\r\n",
    " ",
    "\xa0",
    "Iklan",
    "Hits: 12",
    "```",
    "|",
    ". ",
    "Related Posts",
    "中",
    "é",
    "a@b.my",
    article(0),
]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(ODD), max_size=12).map("".join), min_size=1, max_size=12))
def test_any_pages_lose_only_whole_characters_and_are_all_accounted_for(bodies):
    result = cleaned(site("a.test", bodies), boilerplate={"min_pages": 2}, redact=[], skip=["line_breaks"])
    assert len(result.kept) + len(result.dropped) == len(bodies)
    for row in result.kept.to_pylist():
        original = iter(bodies[int(row["id"])])
        assert all(character in original for character in row["text"])
