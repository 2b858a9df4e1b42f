import re
from pathlib import Path

import pytest
import webencodings
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.extraction import article_f1, forum_f1, gold_pages, ours, outputs, recall
from mallam.config.sources import Source
from mallam.scraping.extract.documents import read_page
from mallam.scraping.extract.layout import fragment_text
from mallam.scraping.pages import Page, Skip

from .web import Reply, article, links, page, prose, warc

MANDARIN = "小镇老街上的一家咖啡店已经营业六十年，最近由店主的孙女正式接手。她原本在城里当会计师，决定辞职回乡。"
ARABIC = "افتتحت المدينة مكتبة جديدة قرب النهر، ويمكن للأطفال استعارة الكتب مجانا طوال أيام الأسبوع."
RUSSIAN = "Ученики читают новую книгу в библиотеке, которая открылась вчера в Казани."
CASES = Path(__file__).with_name("cases")
ANY = Source.model_validate({"url": "http://site.invalid/"})


def text_of(html, source=ANY, type="text/html"):
    content = read_page(Page("p", html.encode() if isinstance(html, str) else html, type), source)
    return content.text or "\n\n".join(passage.text for post in content.posts for passage in post)


def test_legacy_encodings_after_20_kb_of_ascii_give_the_exact_text(serve, run):
    routes, expected = {}, {}
    for charset, text in (("gb2312", MANDARIN), ("windows-1256", ARABIC)):
        ways = {"header": (charset, ""), "meta": ("", charset), "none": ("", ""), "stale": (charset, "utf-8")}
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
        ("咖啡每杯€3，蛋糕€五。", "cp950", "big5"),
        (ARABIC, "utf-8", "windows-1256"),
        (MANDARIN, "utf-8", "gb2312"),
        (RUSSIAN, "koi8-r", ""),
        (RUSSIAN.upper() * 20, "cp1251", "windows-1251"),
        (RUSSIAN.upper() * 20, "koi8-r", "koi8-r"),
        ("Учні читають нову книжку в бібліотеці, що відкрилася вчора.", "koi8-u", "koi8-u"),
    ],
)
def test_a_page_is_decoded_as_its_author_meant(text, encoding, declared):
    assert Page("p", f"<p>{text}</p>".encode(encoding), f"text/html; charset={declared}").text == f"<p>{text}</p>"


def test_a_charset_in_a_comment_is_not_the_pages():
    html = '<!-- <meta charset="iso-8859-5"> --><meta charset="windows-1251"><p>Ученики читают новую книгу</p>'
    assert Page("p", html.encode("cp1251")).text == html


def test_one_cut_character_does_not_garble_the_rest():
    cut = MANDARIN.encode() + "店".encode()[:2] + b"..."
    for label in ("", "; charset=utf-8", "; charset=iso-8859-1", "; charset=gb2312"):
        assert Page("p", cut, f"text/html{label}").text == MANDARIN + "\ufffd..."


def test_a_bare_list_and_nested_posts_give_every_item_in_order_without_navigation(serve, run):
    items = [f"Perkara nombor {n}" for n in range(40)]
    posts = ["Setuju.", prose(1), "Tak setuju.", prose(2), "Ya"]
    opened = "".join(f'<div class="comment"><p>{post}</p>' for post in posts[:3]) + "</div>" * 3
    nested = opened + "".join(f'<div class="comment"><p>{post}</p></div>' for post in posts[3:])
    bare = "<ul>" + "".join(f"<li>{item}</li>" for item in items) + "</ul>"
    site = serve({"/senarai": page(links("/x", "/y") + bare), "/bebenang": page(nested)})
    run({"url": [site.url + path for path in site.routes], "max_depth": 0})
    assert run.texts() == {"/senarai": "\n".join(items), "/bebenang": "\n\n".join(posts)}


def test_posts_of_an_unknown_forum_come_out_of_a_wrapper_that_is_named_like_clutter():
    posts = "".join(f'<article class="comment"><p>{prose(n)}</p></article>' for n in range(4))
    assert text_of(page(f'<div class="layout-sidebar">{posts}</div>')) == "\n\n".join(map(prose, range(4)))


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "score", "least"),
    [("articles", article_f1, 0.975), ("world_news", article_f1, 0.96), ("forums_wcxb", forum_f1, 0.92)],
)
def test_real_pages_reach_their_f1(shared_data, folder, score, least):
    pairs = outputs(ours(), gold_pages(shared_data, folder))
    assert score(pairs) >= least
    assert folder != "world_news" or min(recall(*pair) for pair in pairs) > 0.5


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


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("html-superscript", "Kosnya 10⁶ ringgit"),
        ("html-math", "Luas bulatan ialah A=πr^2 bagi setiap jejari."),
        ("html-time", "It opens on 3 May at the pier."),
        ("html-table-span", "Negeri | Bandar | Penduduk\nPerak | Ipoh | 700\nPerak | Taiping | 240"),
        ("html-pre-br", "def f(x):\n    if x:\n        return 1"),
        ("html-ruby", "明日は学校の先生も来ます。"),
        ("html-json-ld", "pada hujung minggu."),
        ("charset-label", "הספרייה החדשה"),
        ("charset-undeclared", "Öğrenciler için yeni kütüphane yarın sabah şehrin ışıklı meydanında açılıyor."),
    ],
)
def test_a_page_says_what_it_said(name, expected):
    assert expected in text_of((CASES / f"{name}.html").read_bytes())


@pytest.mark.parametrize("name", ["html-article-cut", "html-noscript"])
def test_every_paragraph_of_a_page_comes_out(name):
    html = (CASES / f"{name}.html").read_text()
    assert re.split("\n+", text_of(html)) == re.findall("<p>(.*?)</p>", html)


@pytest.mark.parametrize("inside", [range(1), range(2, 4), range(1, 7), range(6, 7)], ids=str)
@pytest.mark.parametrize("name", ["sidebar-grid__content", "has-comments", "ad-wrapper"])
def test_a_wrappers_name_does_not_cut_an_article(name, inside):
    paragraphs = [f"<p>{prose(n)}</p>" for n in range(7)]
    paragraphs[inside[0]] = f'<div class="{name}">{paragraphs[inside[0]]}'
    paragraphs[inside[-1]] += "</div>"
    assert text_of(page(f"<article>{''.join(paragraphs)}</article>")) == "\n".join(map(prose, range(7)))


def test_a_large_section_with_a_misleading_name_stays_and_a_side_box_goes():
    section = f'<div class="rail-layout"><h2>Lagi</h2><p>{prose(4)}</p><p>{prose(5)}</p></div>'
    story = "".join(f"<p>{prose(n)}</p>" for n in (1, 2, 3)) + section + f'<div class="rail">{prose(6, 20)}</div>'
    assert text_of(page(f"<article>{story}</article>")).split("\n") == [
        *map(prose, (1, 2, 3)),
        "Lagi",
        prose(4),
        prose(5),
    ]


def test_longer_text_before_the_headline_or_long_after_it_is_not_the_article():
    other = "<div>" * 5 + "".join(f"<p>{prose(n)}</p>" for n in range(10, 15)) + "</div>" * 5
    story = "<article><h1>Tajuk</h1>" + "".join(f"<p>{prose(n)}</p>" for n in range(4)) + "</article>"
    assert text_of(page(other + story)) == text_of(page(story + other)) == "\n".join(map(prose, range(4)))


def test_parts_of_an_article_in_wrappers_of_one_name_all_come_out():
    parts = [f"<div><p>{prose(n)}</p><p>{prose(-n)}</p></div>" for n in (1, 2, 3)]
    story = "".join(f'<div class="sidebar-grid">{part}</div>' for part in ("<h1>Tajuk</h1>" + parts[0], *parts[1:]))
    assert text_of(page(story)) == "\n".join(map(prose, (1, -1, 2, -2, 3, -3)))


def test_the_lead_and_all_parts_of_a_split_article_come_out_without_what_lies_between():
    def part(*seeds):
        return f'<section><div class="kolum">{"".join(f"<p>{prose(seed)}</p>" for seed in seeds)}</div></section>'

    between = f'<div>{links(*range(40))}</div><figure><img src="a.jpg"><p>{prose(8, 9)}</p></figure><p>Iklan</p>'
    story = f"<header><h1>Tajuk</h1><p>{prose(0, 20)}</p></header><div>{part(*range(1, 7))}{between}{part(7)}</div>"
    assert text_of(page(story)) == "\n".join([prose(0, 20), *map(prose, range(1, 8))])


def test_an_article_for_readers_without_javascript_is_found_but_a_plea_to_enable_it_is_not():
    story = f"<noscript><div><p>{prose(1)}</p><p>{prose(2)}</p></div></noscript>"
    assert text_of(page(story)) == f"{prose(1)}\n{prose(2)}"
    assert text_of(page(f'<div style="display: none"><p>{prose(1)}</p></div>')) == prose(1)
    plea = f"<p>{prose(3, 9)}</p><noscript><p>Sila aktifkan JavaScript. {prose(4)}</p></noscript>"
    assert text_of(page(plea)) == prose(3, 9)


BODY = "".join(f"<p>{prose(n)}</p>" for n in range(6))
MORE = prose("lagi", 15)
THAI = "ชาวบ้านมารวมตัวกันที่ศาลาในเช้าวันเสาร์ เพื่อหารือเกี่ยวกับแผนการสร้างสะพานใหม่ข้ามแม่น้ำ"
ITEMS = "".join(f"<li>{n} cawan gula" for n in range(5))
ROWS = "".join(f"<tr><td>Bandar {n}<td>RM{n}" for n in range(12))
ELEMENTOR = (
    '<section><div class="elementor-widget-wrap"><div class="elementor-element-{} elementor-widget">'
    '<div class="elementor-widget-container">{}</div></div></div></section>'
)
WHOLE_PAGES = {
    "Elementor": "".join(ELEMENTOR.format(n, f"<p>{prose(n)}</p>") for n in range(4)),
    "short post on Blogger": '<div class="widget Blog"><div class="post-body">hari ni aku cuti</div></div>',
    "tabs": f'<div><div>{BODY}</div><div style="display:none"><p>{prose(7)}</p><p>{prose(8)}</p></div></div>',
    "article with a forum's comments": f'<h1>Tajuk</h1><div>{BODY}</div><div data-role="commentContent">{MORE}</div>',
    "recipe": f"<div>{BODY}</div><div><h2>Bahan</h2><ul>{ITEMS}</ul></div>",
    "table after the text": f"<div>{BODY}</div><div><table>{ROWS}</table></div>",
    "table in a form": f"<form><table>{ROWS}</table></form>",
    "read more": f'{BODY}<div style="display: none"><p>{MORE}</p></div>',
    "questions": f'{BODY}<div><h3><button>Mengapa?</button></h3><div style="display:none"><p>{MORE}</p></div></div>',
    "sections named by title": f'<section id="bab"><h2>Bab</h2>{BODY}'
    f'<section id="related-work"><h3>Related work</h3><p>{MORE}</p></section></section>',
    "wiki heading": f'{BODY}<h2><span id="Social_impact">Social impact</span></h2><p>{MORE}</p>',
    "heading with an anchor": f'{BODY}<h2><a href="#kos">Kos</a></h2><p>{MORE}</p>',
    "glossary": f'{BODY}<dl><dt><a href="/kata">Kata</a><dd>{MORE}</dl>',
    "sentence in large type": f"{BODY}<h4>{MORE}</h4>",
    "question around a link": f'{BODY}<p>Adakah <a href="/x">{MORE[:-1]}</a>?</p>',
    "lead that asks": f"<header><h1>Tajuk</h1><p>{MORE[:-1]}?</p></header><div>{BODY}</div>",
    "Thai lead": f"<header><h1>Tajuk</h1><p>{THAI}</p></header><div>{f'<p>{THAI * 3}</p>' * 6}</div>",
    "sentence beside a picture": f'{BODY}<div><img src="a.jpg"><div>Tuang air dahulu.</div></div><p>{MORE}</p>',
    "unclosed link": f'<p>{MORE[:-1]} <a href="/x">di sini.{BODY}<p>{prose(7)} <a href="/y">Ini</a> juga.</p>',
    "unclosed link around a picture": f'{BODY}<a href="/x"><img src="a.jpg"><h2>Kos</h2><p>{MORE}</p>',
    "recommendations": f'{BODY}<section class="recommendations"><h2>Syor</h2><p>{MORE}</p></section>',
    "section on credit": f'{BODY}<div id="credit-risk"><h2>Risiko</h2><p>{MORE}</p></div>',
    "paragraphs with ids": f'<p id="credit-risk">Risikonya kecil.</p>{BODY}<p id="informed-consent">{MORE}</p>',
    "section on cookies": f'{BODY}<div class="cookies"><h2>Biskut</h2><p>Caranya:</p><p>{MORE}</p></div>',
    "editor's comment": f'{BODY}<div class="comment">{MORE}</div><p>{prose(7)}</p>',
    "blog lines under pictures": f'{BODY}<div><img src="a.jpg"><div>ni la anak aku masa raya</div></div><p>{MORE}</p>',
    "long introduction": f"<header><h1>Tajuk</h1>{''.join(f'<p>{prose(-n, 15)}</p>' for n in range(1, 5))}</header>"
    f"<div>{BODY}</div>",
    "comment in code": f'{BODY}<div><code class="comments">// satu</code></div><p>{MORE}</p>',
}


@pytest.mark.parametrize("html", WHOLE_PAGES.values(), ids=list(WHOLE_PAGES))
def test_a_page_that_is_no_plain_news_story_keeps_every_word(html):
    expected = re.sub("<h1>.*</h1>|<[^>]*>", " ", html)
    assert re.findall(r"\w+", text_of(page(f"<main>{html}</main>"))) == re.findall(r"\w+", expected)


def test_a_hidden_copy_and_a_box_of_related_stories_stay_out():
    copy = f'<div style="display:none"><p>{prose(0)}</p></div>'
    box = f'<div id="related-posts"><h3>Related posts</h3><a href="/x">Harga ikan naik lagi</a><p>{MORE}</p></div>'
    assert text_of(page(f"<main>{BODY}{copy}{box}</main>")) == "\n".join(map(prose, range(6)))


def test_recommended_stories_a_card_and_a_pictures_credit_stay_out():
    others = f'<div class="recommendations"><h3><a href="/x">Harga ikan naik</a></h3><p>{MORE}</p></div>'
    card = f'<a href="/y"><div><p>{MORE}</p></div></a>'
    picture = '<figure><img src="a.jpg"><span>Sawah di Kedah</span></figure><p class="photo-credit">Foto: Arkib.</p>'
    assert text_of(page(f"<main>{picture}{BODY}{others}{card}</main>")) == "\n".join(map(prose, range(6)))


def test_a_cookie_banner_a_blogs_sidebar_and_a_lone_comment_stay_out():
    banner = f'<div class="cookies"><h2>Kuki</h2><p>{MORE}</p><button>Setuju</button></div>'
    widgets = f'<div class="widget"><h2>Saya</h2><p>{prose(8)}</p></div><div class="widget">{links(*range(40))}</div>'
    comment = f'<div id="comments"><h3>1 komen</h3><div class="comment"><h4>Ali</h4><p>{prose(9)}</p></div></div>'
    for box in (banner, f'<div class="sidebar">{widgets}</div>', comment):
        assert text_of(page(f"<main>{BODY}{box}</main>")) == "\n".join(map(prose, range(6)))


def test_an_articles_ordered_list_keeps_its_numbers():
    steps = '<ol start="3"><li>Basuh beras.<li><p>Masak:</p><ol type="a"><li>rebus<li>kukus</ol></ol>'
    assert text_of(page(f"<main>{BODY}{steps}</main>")).endswith("\n3. Basuh beras.\n4. Masak:\na. rebus\nb. kukus")


KATEX = '<math><semantics><mi>x</mi><annotation encoding="application/x-tex">x^2</annotation></semantics></math>'


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("H<sub>2</sub>O, 10<sup>-3</sup> m<sup>2</sup>, Na<sup>+</sup>", "H₂O, 10⁻³ m², Na⁺"),
        ("2<sup>n</sup>, x<sup>n+1</sup>, V<sub>max</sub>, 10<sup>2.5</sup>", "2^n, x^(n+1), V_max, 10^2.5"),
        ("1<sup>st</sup>, 2<sup>e</sup>, fakta<sup><a href=#n>[3]</a></sup>", "1st, 2e, fakta[3]"),
        ('a <script type="math/tex">x^2</script> b', "a $x^2$ b"),
        (f'a <span class="katex">{KATEX}<span class="katex-html">x2</span></span> b', "a $x^2$ b"),
        ('a <math alttext="{\\displaystyle x^2}"></math><img class="mwe-math" alt="x^2"> b', "a $x^2$ b"),
        ('a <img class="latex" alt="x+1"> <img alt="😀"> <img alt="Gambar sawah"> b', "a $x+1$ 😀 b"),
        (
            "<math><mfrac><mrow><mi>a</mi><mo>+</mo><mn>1</mn></mrow><msqrt><mi>b</mi></msqrt></mfrac></math>",
            "(a+1)/(√b)",
        ),
        ("10<sup>–3</sup> e<sup>kt</sup> M<sup>me</sup> x<sup>(n+1)</sup>", "10⁻³ e^kt Mme x^(n+1)"),
        ("2<sup>2<sup>3</sup></sup>, 10<sup>±2</sup>", "2^2³, 10^(±2)"),
        ('10<span style="vertical-align:super">6</span> H<span style="vertical-align: sub">2</span>O', "10⁶ H₂O"),
        ('Satu<span style="display:block">dua</span>tiga', "Satu\ndua\ntiga"),
        ('<span style="display:block; float:left">S</span>atu<span hidden>palsu</span>', "Satu"),
        ('Nabi <img alt="ﷺ"> bersabda', "Nabi ﷺ bersabda"),
        ("2<sup>mn</sup> (a+b)<sup>mn</sup> 4<sup>TH</sup> 1<sup>ère</sup>", "2^mn (a+b)^mn 4TH 1ère"),
        ("<ruby>明<rt>あ<rb>日<rp>(<rt>す<rp>)<rb>朝<rt>あさ</ruby>は", "明日朝は"),
        ("<ol reversed><li>a<li><li>b</ol>c", "3. a\n1. b\n\nc"),
        ('<ol type="I"><li value="14">a<li style="display:none">b<li>c</ol>', "XIV. a\nXV. c"),
        ('<ol style="list-style-type: lower-alpha"><li>satu<li>(b) dua</ol>', "a. satu\n(b) dua"),
        ('<ol style="list-style: none"><li>a</ol><pre><ol><li>b = 1</ol></pre>', "a\n\nb = 1"),
        ("RM<del>50</del><ins>40</ins>", "RM50 40"),
        ("<p>Tekan <button>OK</button> dahulu.</p><button>Kongsi</button>", "Tekan OK dahulu."),
        ("per&shy;pus<wbr>takaan", "perpustakaan"),
        ("<code>if a:<br>&nbsp;&nbsp;b</code>", "if a:\n  b"),
        ("<table><tr><td colspan=2>a<td>b<tr><td>1<td><td>3<tr><td><td><p>x<p>y</table>", "a |  | b\n1 |  | 3\n| x y"),
        ("<table>lepas<tr><td>a<td>b</table>", "lepas\n\na\n\nb"),
    ],
)
def test_markup_that_carries_meaning_keeps_it(html, expected):
    assert fragment_text(html) == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Uczniowie będą mogli wypożyczać książki w nowej bibliotece, którą otwarto wczoraj nad rzeką.", "cp1250"),
        ("Žáci si budou moci půjčovat knihy v nové knihovně, která byla včera otevřena u řeky.", "iso8859-2"),
        ("Mokiniai galės skolintis knygų naujoje bibliotekoje, kuri vakar atidaryta prie upės už miesto.", "cp1257"),
        ("Nxënësit do të mund të marrin libra në bibliotekën e re që u hap dje pranë lumit.", "cp1252"),
    ],
)
def test_an_undeclared_charset_gives_the_text(text, encoding):
    assert text_of(f"<p>{text}</p>".encode(encoding)) == text


def test_a_sites_country_settles_a_short_text_that_two_charsets_fit():
    text = "A tanulók az új könyvtárból kölcsönözhetnek, amely hétfőn nyílt meg a gyönyörű folyó előtt."
    assert Page("p", text.encode("cp1250"), url="http://example.hu/").text == text


def test_garbled_text_is_dropped_unless_cleaning_can_repair_it():
    for garbled in (ARABIC.encode("cp1256").decode("cp1252"), MANDARIN.encode("gbk").decode("utf-8", "replace")):
        with pytest.raises(Skip, match="garbled"):
            text_of(f"<p>{garbled}</p>")
    repairable = "Ученики читают новую книгу".encode().decode("cp1252")
    assert text_of(f"<p>{repairable}</p>") == repairable


SENTENCES = [
    "Murid datang ke sekolah sebelum hujan turun",
    "Élèves naïfs déjà arrivés après l’été",
    "Žáci půjčují książki łódź könyvtár előtt",
    "Öğrenciler şehrin ışıklı meydanında",
    "Mokiniai galės skolintis knygų šķēps",
    "Ученики читают новую книгу дома",
    "Οι μαθητές διαβάζουν νέο βιβλίο",
    "הספרייה החדשה נפתחת בבוקר",
    "افتتحت المدينة مكتبة جديدة ڤڠاجرن",
    "นักเรียน อ่าน หนังสือ ใหม่",
    "மாணவர்கள் புதிய நூலகம் வந்தனர்",
    "छात्र नई किताब पढ़ते हैं",
    "学生 在 图书馆 学校 先生 老街",
    "がっこう の せんせい も きます",
    "학생들이 새 도서관에 왔다",
    "Học sinh đến thư viện mới",
]
INLINE = [
    *("b", "i", "em", "strong", "u", "s", "mark", "small", "big", "abbr", "cite", "q", "dfn", "code", "kbd", "samp"),
    *(
        "var",
        "time",
        "data",
        "bdi",
        "bdo",
        "ins",
        "del",
        "font",
        "tt",
        "nobr",
        "ruby",
        "label",
        "my-word",
        "sup",
        "sub",
    ),
    *('a href="/x"', 'span class="date share"', 'span class="comment"', 'span style="color: red"', "span aria-hidden"),
]
CHARSETS = sorted(set(webencodings.LABELS.values()) - {"replacement", "x-user-defined"})
PLACES = {
    "article": ("<article>{}</article>", ANY),
    "post": ('<div class="postbody"><div class="content">{}</div></div>', ANY),
    "selected": ("<main>{}</main>", Source.model_validate({"url": "http://s.invalid/", "select": {"text": "main"}})),
}


@st.composite
def marked_up(draw, words):
    """The words with inline elements around runs of them, nested, and now and then inside a word."""
    if len(words) > 1 and draw(st.integers(0, 3)):
        cut = draw(st.integers(1, len(words) - 1))
        return (
            draw(marked_up(words[:cut])) + draw(st.sampled_from([" ", "\n ", "&nbsp;"])) + draw(marked_up(words[cut:]))
        )
    text = " ".join(words)
    for tag in draw(st.lists(st.sampled_from(INLINE), max_size=2, unique=True)):
        start = 0 if tag in ("sup", "sub") or "<" in text else draw(st.integers(0, 1))
        text = f"{text[:start]}<{tag}>{text[start:]}</{tag.split()[0]}>"
    return text


@pytest.mark.parametrize("charset", CHARSETS)
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_every_word_comes_out_once_and_in_order(charset, data):
    codec = webencodings.lookup(charset).codec_info.name
    vocabulary = st.sampled_from(data.draw(st.sampled_from(SENTENCES)).split())
    paragraphs = data.draw(st.lists(st.lists(vocabulary, min_size=6, max_size=30), min_size=1, max_size=4))
    paragraphs = [[*words[:-1], f"{words[-1]}."] for words in paragraphs]
    body = "".join(f"<p>{data.draw(marked_up(words))}</p>" for words in paragraphs)
    label = data.draw(st.sampled_from(sorted(name for name, own in webencodings.LABELS.items() if own == charset)))
    in_header = "utf-16" in charset or data.draw(st.booleans())
    for wrapper, source in PLACES.values():
        # As on real pages, what the charset lacks is written as a character reference.
        html = page(wrapper.format(body), f'<meta charset="{label}">' * (not in_header)).encode(
            codec, "xmlcharrefreplace"
        )
        text = text_of(html, source, "text/html" + f"; charset={label}" * in_header)
        assert text.split() == [word for words in paragraphs for word in words]


def test_what_a_site_repeats_on_every_page_is_not_its_text(serve, run):
    def story(n):
        about = f"<div><p>{prose('kami')}</p><p>{prose('dasar')}</p></div>"
        own = f"<p>{prose(n, 40)}</p><p>{prose('langgan', 15)}</p><p>Nota:</p><p>{prose(-n, 40)}</p><p>Ikuti kami</p>"
        return page(f"<div><h1>Berita {n}</h1>{own}</div>{about}")

    routes = {f"/{n}": story(n) for n in range(1, 7)}
    expected = {f"/{n}": f"{prose(n, 40)}\nNota:\n{prose(-n, 40)}" for n in range(1, 7)}
    site = serve(routes)
    run({"url": [site.url + path for path in routes], "max_depth": 0})
    assert run.texts() == expected
    (run.folder / "a.warc").write_bytes(warc({f"http://w.my{path}": Reply(html) for path, html in routes.items()}))
    run("a.warc")
    assert run.texts() == expected
    (run.folder / "in").mkdir()
    for path, html in routes.items():
        (run.folder / f"in{path}.html").write_text(html)
    run("in")
    assert list(run.texts().values()) == list(expected.values())


@pytest.mark.parametrize("headline", ["Berita", "Berita {}"])
def test_copies_of_one_article_are_not_a_template(serve, run, headline):
    shared = "".join(f"<p>{prose(n)}</p>" for n in "abcde")
    site = serve(
        {f"/{n}": page(f"<div><h1>{headline.format(n)}</h1>{shared}<p>{prose(n)}</p></div>") for n in range(6)}
    )
    run({"url": [site.url + path for path in site.routes], "max_depth": 0})
    assert run.texts() == {f"/{n}": "\n".join(map(prose, [*"abcde", n])) for n in range(6)}
