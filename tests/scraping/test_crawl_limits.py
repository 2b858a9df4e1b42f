"""Odd pages cost only themselves, traps end, and private addresses are not dialled."""

import asyncio
import datetime
import gzip
import secrets
import threading

import pytest

from mallam.config.sources import CrawlConfig, Source
from mallam.scraping.crawl.archive import Request
from mallam.scraping.crawl.client import Fetcher
from mallam.scraping.crawl.scope import Scope
from mallam.scraping.crawl.urls import is_public, is_worth_following, normalise

from .web import Reply, article, links, page, prose, redirect


def test_each_failing_page_is_counted_with_its_reason(serve, run):
    bad = {
        "/hilang": (Reply(status=404), "http_404"),
        "/putus": (None, "connection_failed"),
        "/pendek": (Reply(article(1), headers={"Content-Length": 99999, "Connection": "close"}), "connection_failed"),
        "/bom": (Reply(gzip.compress(b" " * 20_000_000), headers={"Content-Encoding": "gzip"}), "too_large"),
        "/gambar": (Reply(b"\x89PNG", type="image/png"), "not_text"),
        "/kosong": ("", "no_text"),
        "/sendiri": (redirect("/sendiri"), "too_many_redirects"),
        "/fail": (redirect("ftp://files.invalid/x"), "bad_redirect"),
        "/rosak": (Reply(b"%PDF-1.4 nothing", type="application/pdf"), "unreadable_pdf"),
    }
    site = serve({path: reply for path, (reply, _) in bad.items()})
    site.routes |= {"/": article(0, *bad, "/r", "/lama"), "/lama": redirect("/baru"), "/baru": article(2)}
    site.routes["*"] = lambda hit: redirect(f"{hit.path}r")
    run({"url": site.url}, max_body="1MB", max_redirects=3)
    assert list(run.texts()) == ["/", "/baru"]
    assert run.drops() == {path: reason for path, (_, reason) in bad.items()} | {"/rrrr": "too_many_redirects"}


def test_a_reply_that_never_comes_times_out(serve):
    released = threading.Event()
    site = serve({"/": lambda _: released.wait(60) and None})
    response = get(site.url, configured=True, timeout_seconds=0.2)
    released.set()
    assert (response.reason, response.is_transient) == ("timeout", True)


def test_a_huge_table_or_colspan_costs_only_its_own_page(serve, run):
    table = page("<table>" + "<tr><td>1</td></tr>" * 1_000_000 + "</table>")
    span = page(f'<article><p>{prose(98)}</p><table><tr><td colspan="999999999">a</td><td>b</td></table></article>')
    deep = page("<div>" * 5000 + prose(99))
    normal = {f"/a/{n}": article(n) for n in range(10)}
    site = serve({"/jadual": table, "/span": span, "/dalam": deep, **normal})
    run({"url": [site.url + path for path in site.routes], "max_depth": 0})
    texts = run.texts()
    assert prose(98) in texts["/span"]
    assert len(texts.pop("/span")) < 2000
    assert texts == {f"/a/{n}": prose(n) for n in range(10)}
    assert run.drops() == {"/jadual": "too_large", "/dalam": "too_large"}


def calendar(hit):
    day = datetime.date.fromisoformat(hit.path.rpartition("=")[2])
    around = [f"/acara?d={day + datetime.timedelta(days)}" for days in (-1, 1)]
    return page(f"<h1>{day:%A %d %B %Y}</h1><p>{prose('tiada acara')}</p>{links(*around)}")


def sessions(name):
    return lambda _: page(f"<p>{prose(1)}</p>" + f'<a href="/b?{name}={secrets.token_hex(16)}">Lagi</a>' * 2)


@pytest.mark.parametrize(
    ("start", "trap", "most"),
    [
        ("/acara?d=2024-01-01", calendar, 250),
        ("/b", sessions("PHPSESSID"), 3),
        ("/b", sessions("lawatan"), 4),
        ("/b/", lambda hit: article(hit.path, "b/"), 6),
    ],
    ids=["calendar", "session", "unknown session", "growing path"],
)
def test_a_trap_ends_by_itself(serve, run, start, trap, most):
    site = serve({"/": page(links(start, "/berita")), "/berita": article(7), "*": trap})
    run({"url": site.url, "max_pages": 1000, "keep": "/berita"})
    assert len(site.paths) <= most
    assert list(run.texts()) == ["/berita"]


def test_a_long_archive_by_date_is_no_trap(serve, run):
    days = [f"/arkib/{datetime.date(2020, 1, 1) + datetime.timedelta(n):%Y/%m/%d}/" for n in range(60)]
    site = serve({day: article(day, *days[n + 1 : n + 2]) for n, day in enumerate(days)})
    run({"url": site.url + days[0], "keep": days[-1]})
    assert list(run.texts()) == [days[-1]]


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ("HTTP://Example.MY:80/a/../b?utm_source=x&id=2#top", "http://example.my/b?id=2"),
        ("x;jsessionid=AB12?sid=7&s=cari", "https://example.my/d/x?sid=7&s=cari"),
        ("/hansard?session=3&sess=2024&session_id=9", "https://example.my/hansard?session=3&sess=2024"),
        ("/hansard?session=" + "a1" * 16, "https://example.my/hansard"),
        ("/topic/1/+20?s=" + "a1" * 16, "https://example.my/topic/1/+20"),
        ("/新闻 1", "https://example.my/%E6%96%B0%E9%97%BB%201"),
        *((link, None) for link in ["javascript:go()", "mailto:a@b.my", "ftp://a.my/", "http://[", "//u:p@a.my/"]),
    ],
)
def test_an_address_has_one_spelling(link, expected):
    assert normalise(link, "https://example.my/d/") == expected


def test_actions_are_not_followed():
    paths = ["/login/", "/index.php?act=Login", "/viewtopic.php?p=5", "/threads/a.1/post-9", "/t/1/?do=findComment&c=2"]
    assert not any(is_worth_following(f"https://f.my{path}") for path in paths)
    pages = ["/viewtopic.php?f=1&t=5", "/login-palsu/", "/?p=5", "/?view=post&id=5", "/?mod=reports", "/?view=report"]
    assert all(is_worth_following(f"https://f.my{path}") for path in pages)


def test_only_public_addresses_are_public():
    private = [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.0.7",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
    ]
    private += ["::1", "fe80::1", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2130706433", "127.1"]
    assert [address for address in private if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"]))


def test_only_what_the_user_wrote_may_be_private():
    scope = Scope(Source.model_validate({"url": "http://wiki.lan:81/", "hosts": ["*.example.my", "cdn.lan"]}))
    urls = ["http://wiki.lan:81/x", "https://cdn.lan/", "http://a.example.my/", "http://wiki.lan:82/"]
    assert [scope.is_configured(url) for url in urls] == [True, True, False, False]
    assert [scope.has_host(url) for url in [*urls, "http://badexample.my/"]] == [True, True, True, False, False]


def get(url, configured, **settings):
    async def once():
        fetcher = Fetcher(CrawlConfig(**settings), {})
        scope = Scope(Source.model_validate({"url": url if configured else "http://other.invalid/"}))
        fetched = await fetcher.fetch(Request(url), scope, {})
        await fetcher.close()
        return fetched.response

    return asyncio.run(once())


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_a_private_address_is_not_dialled_under_any_name(serve, name):
    site = serve({"/": article(1)})
    assert get(site.url.replace("127.0.0.1", name), configured=False).reason == "private_address"
    assert site.hits == []
    assert get(site.url, configured=True).ok


def test_links_and_redirects_do_not_reach_a_server_that_was_not_configured(serve, run):
    inner = serve({"*": article(1)})
    site = serve({"/": article(0, f"{inner.url}/pautan", "/pergi"), "/pergi": redirect(f"{inner.url}/dalam")})
    sly = serve({"/robots.txt": redirect(f"{inner.url}/peraturan"), "/lain": article(2)})
    run({"url": [site.url, f"{sly.url}/lain"]})
    assert inner.hits == []
    assert run.drops() == {"/dalam": "out_of_scope", "/lain": "private_address"}


def test_pages_that_read_alike_but_link_elsewhere_are_all_followed(serve, run):
    def gallery(hit):
        return page(f'<p>{prose(0)}</p><a href="/berita{hit.path}"><img src="x.png"></a>')

    sites = [serve({"/": page(links("/1", "/2")), "/1": gallery, "/2": gallery, "*": article(1)}) for _ in range(2)]
    run({"url": [site.url for site in sites], "keep": "/berita/"})
    assert len(run.rows()) == 4
