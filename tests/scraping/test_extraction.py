import pytest

from benchmarks.extraction import article_f1, forum_f1, gold_pages
from mallam.config.sources import Source
from mallam.scraping.extract.documents import read_page
from mallam.scraping.extract.markup import decode, fragment_text
from mallam.scraping.extract.pdf import join_lines, pdf_text
from mallam.scraping.pages import Page, Skip

from .web import Reply, article, links, page, pdf, prose

MANDARIN = "小镇老街上的一家咖啡店已经营业六十年，最近由店主的孙女正式接手。她原本在城里当会计师，决定辞职回乡。"
ARABIC = "افتتحت المدينة مكتبة جديدة قرب النهر، ويمكن للأطفال استعارة الكتب مجانا طوال أيام الأسبوع."
ANY = Source.model_validate({"url": "http://site.invalid/"})


def text_of(html):
    return read_page(Page("p", html.encode(), "text/html"), ANY).text


def test_legacy_encodings_after_20_kb_of_ascii_give_the_exact_text(serve, run):
    routes, expected = {}, {}
    for charset, text in (("gb2312", MANDARIN), ("windows-1256", ARABIC)):
        ways = {"header": (charset, ""), "meta": ("", charset), "none": ("", ""), "wrong": ("iso-8859-1", "utf-8")}
        for way, (header, meta) in ways.items():
            head = f"<style>{'p { margin: 0 } ' * 1300}</style>" + f'<meta charset="{meta}">' * bool(meta)
            body = page(f"<p>{text}</p>", head).encode(charset)
            routes[f"/{charset}/{way}"] = Reply(body, type="text/html" + f"; charset={header}" * bool(header))
            expected[f"/{charset}/{way}"] = text
    site = serve(routes)
    run({"url": [site.url + path for path in routes], "max_depth": 0})
    assert run.texts() == expected


@pytest.mark.parametrize(
    ("text", "encoding", "declared"),
    [
        ("Kafé itu “sedap” – RM5", "cp1252", ""),
        ("Kafé itu “sedap”", "cp1252", "iso-8859-1"),
        ("தமிழ் ڤڠ", "utf-8", "iso-8859-1"),
        ("தமிழ்", "utf-16", ""),
        ("朱镕基", "gbk", "gb2312"),
        ("小鎮老街上的一家咖啡店已經營業六十年，最近由店主的孫女正式接手。", "big5", ""),
        ("biasa", "ascii", "zip"),
    ],
)
def test_a_page_is_decoded_as_its_author_meant(text, encoding, declared):
    assert decode(f"<p>{text}</p>".encode(encoding), f"text/html; charset={declared}") == f"<p>{text}</p>"


def test_one_cut_character_does_not_garble_the_rest():
    assert decode(MANDARIN.encode() + "店".encode()[:2] + b"...") == MANDARIN + "\ufffd..."


def test_a_bare_list_and_nested_posts_give_every_item_in_order_without_navigation(serve, run):
    items = [f"Perkara nombor {n}" for n in range(40)]
    posts = ["Setuju.", prose(1), "Tak setuju.", prose(2), "Ya"]
    opened = "".join(f'<div class="comment"><p>{post}</p>' for post in posts[:3]) + "</div>" * 3
    nested = opened + "".join(f'<div class="comment"><p>{post}</p></div>' for post in posts[3:])
    bare = "<ul>" + "".join(f"<li>{item}</li>" for item in items) + "</ul>"
    site = serve({"/senarai": page(links("/x", "/y") + bare), "/bebenang": page(nested)})
    run({"url": [site.url + path for path in site.routes], "max_depth": 0})
    assert run.texts() == {"/senarai": "\n".join(items), "/bebenang": "\n\n".join(posts)}


def test_an_article_is_taken_without_its_comments():
    comments = "".join(f'<div class="comment"><p>{prose(n)}</p></div>' for n in range(1, 20))
    assert text_of(page(f'<article><p>{prose(0)}</p></article><div id="comments">{comments}</div>')) == prose(0)


def test_markup_is_laid_out_as_text():
    html = (
        "a <b>b</b>c<br>d<script>x</script><pre>if a:\n    b</pre><table><tr><td>1<td>2<tr><td>3<td>4</table></html>e"
    )
    assert fragment_text(html) == "a bc\nd\n\nif a:\n    b\n\n1 | 2\n3 | 4\n\ne"


def test_selectors_choose_the_text_and_a_page_without_them_is_counted(serve, run):
    story = page('<h2>Judul</h2><div class="isi">Satu <i class="iklan">beli</i>dua</div><div class="isi">Tiga</div>')
    site = serve({"/": article(0, "/a"), "/a": story})
    run({"url": site.url, "select": {"text": "div.isi", "title": "h2", "remove": ".iklan"}})
    assert [(row["text"], row["meta"]) for row in run.rows()] == [("Satu dua\n\nTiga", '{"title": "Judul"}')]
    assert run.drops() == {"/": "no_match"}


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


@pytest.mark.parametrize(
    ("folder", "score", "least"), [("articles", article_f1, 0.968), ("forums_wcxb", forum_f1, 0.85)]
)
def test_real_pages_reach_their_f1(shared_data, run, folder, score, least):
    run({"path": shared_data / "html" / folder / "pages"})
    gold, texts = gold_pages(shared_data, folder), run.texts()
    assert len(texts) == len(gold)
    assert score([(texts[page["file"]], page["text"]) for page in gold]) >= least


def test_the_headline_and_pointers_to_other_stories_are_not_the_text():
    pointer = '<p>Baca: <a href="/lain">Harga ikan naik lagi di seluruh negeri</a></p>'
    story = f"<article><h1>Judul</h1><p>{prose(1)}</p>{pointer}<p>{prose(2)}</p><h3>Komen</h3></article>"
    assert text_of(page(story)) == f"{prose(1)}\n{prose(2)}"


def test_an_article_survives_a_header_that_was_left_open():
    assert prose(1, 300) in text_of(f"<html><body><header>Menu<main><article><p>{prose(1, 300)}</p>")


def test_spans_and_ragged_rows_do_not_multiply_a_table():
    wide = "<tr>" + "<td>kata</td>" * 1000 + "</tr>"
    table = "<table>" + wide + '<tr><td colspan="99" rowspan="99">a</td></tr>' * 1000 + "</table>"
    text = text_of(page(f"<article><p>{prose(1)}</p>{table}</article>"))
    assert (text.count("kata"), prose(1) in text) == (1000, True)
    assert len(text) < 15_000
