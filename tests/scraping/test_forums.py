import json
import re

import pytest

from mallam.config.sources import Source
from mallam.scraping.crawl.archive import Request
from mallam.scraping.crawl.scope import Scope
from mallam.scraping.extract.forums import thread_place

from .test_extraction import text_of
from .web import links, page, prose

# A post, a quote that links to an earlier one, and the address of page n (from 1).
ENGINES = {
    "discourse": (
        '<div class="topic-body crawler-post"><div class="crawler-post-meta">Ali</div><div class="post">{}'
        '<aside class="onebox">Pratonton</aside></div></div>',
        '<aside class="quote" data-post="1"><div class="title">Ali:</div><blockquote>{}</blockquote></aside>',
        lambda n: "/t/cili/7" + f"?page={n}" * (n > 1),
    ),
    "xenforo": (
        '<article><a class="username">Ali</a><div class="message-userContent"><div class="bbWrapper">{}</div></div>'
        '<aside class="message-signature">Tandatangan</aside></article>',
        '<blockquote class="bbCodeBlock--quote" data-source="post: 1">{}</blockquote>',
        lambda n: "/threads/cili.7/" + f"page-{n}" * (n > 1),
    ),
    "invision": (
        '<div data-role="commentContent"><p>{}</p></div><div data-role="memberSignature">Tandatangan</div>',
        '<blockquote class="ipsQuote" data-ipsquote-contentcommentid="1">{}</blockquote>',
        lambda n: "/topic/7-cili/" + f"page/{n}/" * (n > 1),
    ),
    "lowyat": (
        '<div class="postcolor post_text">{}<span class="edit">Disunting</span></div><div class="signature">T</div>',
        '<div class="quotetop">QUOTE(Ali)<a href="?act=findpost"></a></div><div class="quotemain">{}</div>',
        lambda n: "/topic/7" + f"/+{20 * (n - 1)}" * (n > 1),
    ),
    "discuz": (
        '<table><tr><td class="t_f"><i class="pstatus">Disunting</i>{}</td></tr></table><div class="sign">T</div>',
        '<div class="quote"><blockquote><a href="/forum.php?mod=redirect&goto=findpost">Ali</a>{}</blockquote></div>',
        lambda n: "/forum.php?mod=viewthread&tid=7" + f"&extra=&page={n}" * (n > 1),
    ),
    "phpbb": (
        '<div class="postbody"><h3>Re: Cili</h3><div class="content">{}</div><div class="signature">T</div></div>',
        '<blockquote><div><cite>Ali <a href="viewtopic.php?p=1#p1">wrote</a>:</cite>{}</div></blockquote>',
        lambda n: f"/viewtopic.php?f=2&t=7&start={15 * (n - 1)}" if n > 1 else "/viewtopic.php?t=7",
    ),
    "vbulletin": (
        '<div id="post_message_1">{}</div><div>______<br>Tandatangan</div>',
        '<div><div class="smallfont">Quote:</div><table><tr><td class="alt2"><div>Originally Posted by '
        '<strong>Ali</strong><a href="showthread.php?p=1#post1"></a></div><div>{}</div></td></tr></table></div>',
        lambda n: "/showthread.php?7-Cili" + f"/page{n}" * (n > 1),
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_thread_is_one_document_in_order_without_signatures_or_quotes(serve, run, engine):
    post, quote, address = ENGINES[engine]
    posts = {n: [prose(f"{n}a", 9), prose(f"{n}b", 9)] for n in range(1, 12)}
    pager = links(*map(address, reversed(posts)))
    site = serve({"/": page(links(address(1)))})
    for n, (first, second) in posts.items():
        site.routes[address(n)] = page(post.format(first) + post.format(quote.format("Lama") + second) + pager)
    run({"url": site.url, "max_depth": 1})
    assert run.texts() == {address(1): "\n\n".join(text for pair in posts.values() for text in pair)}
    assert json.loads(run.rows()[0]["meta"])["pages"] == 11


@pytest.mark.parametrize("engine", ENGINES)
def test_a_quote_that_only_names_its_source_stays_unless_it_repeats_a_post(serve, run, engine):
    post, quote, _ = ENGINES[engine]
    quote = re.sub(r'<a .*?</a>| data-[\w-]+="[^"]*"', "", quote)
    posts = [quote.format(prose(1)) + prose(2), quote.format(prose(2)) + prose(3)]
    run({"url": serve({"/": page("".join(map(post.format, posts)))}).url, "max_depth": 0})
    assert run.texts() == {"/": "\n\n".join(map(prose, (1, 2, 3)))}


def test_lines_of_code_in_a_post_are_not_numbered():
    code = '<div class="blockcode"><div><ol><li>a = 1<li>b = 2</ol></div></div>'
    assert text_of(ENGINES["discuz"][0].format(f"<ol><li>Taip:</ol>{code}")) == "1. Taip:\n\na = 1\nb = 2"


def test_a_quote_from_outside_stays_and_repeats_across_pages_go(serve, run):
    def thread(*posts):
        return page("".join(f'<div class="kata">{post}</div>' for post in posts) + links("/t?page=1", "/t?page=2"))

    opening = f"Baca ini:<blockquote>{prose(1)}</blockquote>Betulkah?"
    first = thread(opening, opening, prose(2))
    second = thread(opening, f"<blockquote>{prose(2)[20:300]}</blockquote>Setuju.", "Setuju.")
    site = serve({"/t": first, "/t?page=1": first, "/t?page=2": second})
    run({"url": f"{site.url}/t", "include": "/t", "select": {"posts": ".kata"}})
    assert run.texts() == {"/t": "\n\n".join(["Baca ini:", prose(1), "Betulkah?", prose(2), "Setuju.", "Setuju."])}
    assert run.drops() == {"/t?page=1": "repeated_page"}


def test_different_threads_are_not_joined():
    paths = ["/threads/a.1/", "/threads/a.12/", "/threads/1mdb.3/", "/threads/2020/a", "/threads/2020/b", "/topic/1"]
    paths += ["/topic/12", "/thread-1-1-1.html", "/thread-2-1-1.html", "/t?id=1&page=2", "/t?page=2&id=2", "/?p=1"]
    paths += ["/t/cili/7", "/t/cili/71", "/t/2020/7", "/t/2021/7"]
    assert len({thread_place(f"https://f.my{path}")[0] for path in paths}) == len(paths)


def test_real_threads_are_split_into_their_posts(shared_data, run):
    folder = shared_data / "html/forums_harvest"
    run({"path": folder / "pages"})
    found = {row["id"]: json.loads(row["meta"]) for row in run.rows()}
    for gold in map(json.loads, (folder / "gold.jsonl").read_bytes().splitlines()):
        assert found[gold["file"]]["engine"] == gold["engine"]
        assert abs(found[gold["file"]]["posts"] - len(gold["posts"])) <= 1


@pytest.mark.parametrize(
    ("settings", "host", "listing", "document", "other"),
    [
        ({"recipe": "lowyat"}, "forum.lowyat.net", "/Kopitiam/+30", "/topic/1/+20", "/index.php?showuser=1"),
        (
            {"recipe": "cari"},
            "b.cari.com.my",
            "/forum.php?mod=forumdisplay&fid=2&page=3",
            "/forum.php?mod=viewthread&tid=1&page=2",
            "/home.php?mod=space&uid=1",
        ),
        ({"recipe": "carigold"}, "carigold.com", "/forum/forums/a.2/", "/forum/threads/a.1/page-2", "/forum/members/"),
        ({"recipe": "wordpress", "url": "https://w.my"}, "w.my", "/page/2/", "/2024/01/banjir/", "/tag/banjir/"),
    ],
)
def test_a_recipe_walks_listings_and_keeps_documents(settings, host, listing, document, other):
    scope = Scope(Source.model_validate(settings))
    urls = [f"https://{host}{path}" for path in (listing, document, other)]
    assert [scope.follows(Request(url, depth=3)) for url in urls] == [True, True, False]
    assert [scope.keeps(url) for url in urls[:2]] == [False, True]
