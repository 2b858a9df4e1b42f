"""Where a crawl starts, and how far it goes."""

import gzip
import json
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

import mallam
from mallam.scraping.crawl.listings import read_listing
from mallam.scraping.pages import Page

from .web import Reply, article, links, page, prose, redirect, sitemap


def chain(length):
    return {
        "/": page(links("/a/1")),
        **{f"/a/{n}": article(n, f"/a/{min(n + 1, length)}") for n in range(1, length + 1)},
    }


def test_the_demo_site_is_crawled_by_its_robots_txt(serve, run):
    root = Path(mallam.__file__).parent / "demo_site"
    site = serve({f"/{path.relative_to(root)}": path.read_bytes() for path in root.rglob("*") if path.is_file()})
    run({"url": f"{site.url}/index.html"})
    assert run.drops() == {"/index.html": "listing", "/sulit/draf.html": "robots_disallowed"}
    assert "/sulit/draf.html" not in site.paths
    assert len(run.texts()) == 23
    assert not any("Model-written" in text or "Laman utama" in text for text in run.texts().values())


@pytest.mark.parametrize(("limit", "kept"), [({"max_depth": 2}, 2), ({"max_pages": 4}, 3), ({"exclude": "/a/5"}, 4)])
def test_limits_end_a_crawl(serve, run, limit, kept):
    site = serve(chain(9))
    run({"url": site.url, **limit})
    assert list(run.texts()) == [f"/a/{n}" for n in range(1, kept + 1)]
    assert len(site.paths) == kept + 1


def test_raising_a_limit_carries_the_crawl_on(serve, run):
    site = serve(chain(9))
    for limit in ({"max_depth": 2}, {"max_pages": 6}, {}):
        run({"url": site.url, **limit})
    assert len(run.texts()) == 9
    assert len(site.paths) == 10


def test_max_pages_holds_across_hosts(serve, run):
    sites = [serve(chain(9)) for _ in range(4)]
    run({"url": [site.url for site in sites], "max_pages": 10})
    assert sum(len(site.paths) for site in sites) == 10


def test_patterns_and_hosts_make_the_scope(serve, run):
    other, stranger = serve({"/berita/2": article(2)}), serve({"*": article(3)})
    targets = ["/senarai", "/iklan/1", f"{other.url}/berita/2", f"{stranger.url}/berita/3", "/berita/foto.jpg"]
    site = serve({"/": page(links(*targets)), "/senarai": article(0, "/berita/1"), "/berita/1": article(1)})
    run({"url": site.url, "hosts": other.host, "include": ["/berita/", "/senarai"], "keep": "/berita/"})
    assert sorted(run.texts()) == ["/berita/1", "/berita/2"]
    assert run.drops() == {"/": "not_kept", "/senarai": "not_kept"}
    assert sorted(site.paths) == ["/", "/berita/1", "/senarai"]
    assert stranger.hits == []


def test_sitemaps_of_every_form_and_feeds_are_followed_no_further_than_their_pages(serve, run):
    site = serve({f"/a/{n}": article(n, "/lain") for n in range(1, 6)})
    rss = '<rss version="2.0"><channel><item><link>/a/4</link></item></channel></rss>'
    atom = f'<feed xmlns="http://www.w3.org/2005/Atom"><entry><link href="{site.url}/a/5"/></entry></feed>'
    site.routes |= {
        "/robots.txt": Reply(f"Sitemap: {site.url}/index.xml", type="text/plain"),
        "/index.xml": sitemap(*(f"{site.url}/{name}" for name in ("1.xml", "2.xml.gz", "3.txt", "4.xml")), index=True),
        "/1.xml": sitemap(f"{site.url}/a/1", "http://elsewhere.invalid/x"),
        "/2.xml.gz": Reply(gzip.compress(sitemap(f"{site.url}/a/2").body.encode()), type="application/gzip"),
        "/3.txt": Reply(f"\ufeff{site.url}/a/3\r\n", type="text/plain"),
        "/4.xml": page("Laman tidak ditemui"),
        "/rss": Reply(rss, type="application/rss+xml"),
        "/atom": Reply(atom, type="text/html"),
    }
    run({"sitemap": f"{site.url}/robots.txt", "feed": [f"{site.url}/rss", f"{site.url}/atom"]})
    assert run.texts() == {f"/a/{n}": prose(n) for n in range(1, 6)}
    assert run.drops() == {"/x": "out_of_scope", "/4.xml": "bad_listing"}
    assert "/lain" not in site.paths


@pytest.mark.parametrize(
    "after_the_end",
    [Reply(status=404), redirect("/"), lambda hit: page(f"<p>Halaman {hit.path[6:]}: tiada berita.</p>")],
    ids=["404", "redirect", "empty page"],
)
def test_numbered_pages_go_on_to_their_end_past_a_gap(serve, run, after_the_end):
    listings = {f"/page/{n}": page(links(f"/a/{n}", f"/page/{n + 1}")) for n in (1, 2, 4, 5)}
    articles = {f"/a/{n}": article(n) for n in (1, 2, 4, 5)}
    site = serve({**listings, **articles, "/page/3": Reply(status=500), "/": page(""), "*": after_the_end})
    run({"pages": f"{site.url}/page/{{n}}", "keep": "/a/"})
    assert sorted(run.texts()) == sorted(articles)
    assert len(site.paths) < 15


@pytest.mark.parametrize(
    ("written", "real"), [("/page/{n}", "/page/{n}/"), ("/page/{n}/", "/page/{n}"), ("/?paged={n}", "/page/{n}/")]
)
def test_numbered_pages_that_redirect_to_another_spelling_are_all_read(serve, run, written, real):
    numbers = range(1, 9)
    pager = [real.format(n=n) for n in numbers]
    site = serve({written.format(n=n): redirect(real.format(n=n)) for n in numbers})
    site.routes |= {real.format(n=n): page(links(f"/a/{n}", *pager)) for n in numbers}
    site.routes |= {f"/a/{n}": article(n) for n in numbers}
    run({"pages": site.url + written, "keep": "/a/"})
    assert sorted(run.texts()) == [f"/a/{n}" for n in numbers]


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_series_that_is_refused_is_warned_of_and_a_refresh_goes_on(serve, run, status):
    site = serve({"/p/1": article(1), "*": Reply(status=status)})
    result = run({"pages": f"{site.url}/p/{{n}}", "max_depth": 0})
    assert ("--refresh" in result.stderr) == (status != 404)
    site.routes |= {f"/p/{n}": article(n) for n in range(2, 8)}
    run.scrape("--refresh")
    assert len(run.texts()) == 7


@pytest.mark.parametrize("expected", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        b'%PDF-1.4\n<x:xmpmeta><rdf:RDF xmlns:rdf="r"></rdf:RDF></x:xmpmeta>',
        b'<!-- <rdf:RDF xmlns:rdf="r"></rdf:RDF> --><html><p>Berita</p></html>',
        b'<rdf:RDF xmlns:rdf="r"><rdf:Description/></rdf:RDF>',
        b'{"text": "Gunakan <feed> atau <urlset>"}',
    ],
)
def test_a_document_that_holds_a_listings_tag_is_no_listing(body, expected):
    assert read_listing(Page("/a", body), expected) is None


def test_numbered_pages_can_be_the_documents(serve, run):
    site = serve({"*": lambda hit: article(hit.path)})
    run({"pages": {"url": f"{site.url}/isi?id={{n}}", "first": 0, "last": 40, "step": 20}, "max_depth": 0})
    assert site.paths == ["/isi?id=0", "/isi?id=20", "/isi?id=40"] == list(run.texts())


def test_a_json_api_is_read_by_field_paths_until_it_is_empty(serve, run):
    def reply(hit):
        number = int(parse_qs(urlsplit(hit.path).query)["page"][0])
        content = {"rendered": f"<p>{prose(number)}</p><p>Tamat &amp; selesai</p>"}
        posts = [{"id": number, "title": "Tajuk &#8211; \ud800", "content": content, "link": f"/p/{number}"}]
        return Reply(json.dumps({"data": {"posts": [*posts, {"id": -number}] if number < 3 else []}}), type="text/json")

    site = serve({"*": reply})
    api = {"items": "data.posts", "text": ["title", "content.rendered"], "url": "link"}
    run({"pages": f"{site.url}/api?page={{n}}", "api": api})
    assert run.texts() == {str(n): f"Tajuk – \ufffd\n\n{prose(n)}\n\nTamat & selesai" for n in (1, 2)}
    assert run.drops() == {"-1": "no_text", "-2": "no_text"}
    assert [row["url"] for row in run.rows()] == [f"{site.url}/p/1", f"{site.url}/p/2"]
    assert len(site.paths) == 3


def test_a_json_api_can_list_pages_and_name_its_next_reply(serve, run):
    replies = {"/api": {"hits": [{"to": "/a/1"}], "more": "/api?c=x"}, "/api?c=x": {"hits": [{"to": "/a/2"}]}}
    site = serve({path: Reply(json.dumps(reply), type="application/json") for path, reply in replies.items()})
    site.routes |= {"/a/1": article(1), "/a/2": article(2)}
    run({"url": f"{site.url}/api", "api": {"items": "hits", "url": "to", "next": "more"}, "max_depth": 0})
    assert run.texts() == {"/a/1": prose(1), "/a/2": prose(2)}
    assert run.drops() == {}


def test_real_sitemaps_are_read(shared_data):
    def read(name):
        return read_listing(Page(name, (shared_data / "formats/sitemaps" / name).read_bytes()), expected=True)

    for path in (shared_data / "formats/sitemaps").iterdir():
        assert all(entry.link.startswith("http") for entry in read(path.name))
    assert [entry.link for entry in read("sitemap-with-bom.txt")] == [entry.link for entry in read("sitemap.txt")]
    assert all(entry.is_listing and "&lang=en" in entry.link for entry in read("sitemap.index.xml"))
    assert not any(entry.link.endswith(".jpg") for entry in read("sitemap-images.xml"))
    assert [len(read(name)) for name in ("xmlSitemap.gz", "sitemap.ns.xml")] == [5, 2]


def test_real_feeds_give_a_link_for_each_entry_that_has_one(shared_data):
    for path in (shared_data / "formats/feeds").glob("*.xml"):
        entries = json.loads(path.with_suffix(".serde.json").read_text())["entries"]
        expected = [{link["href"] for link in entry["links"]} for entry in entries if entry["links"]]
        found = [entry.link for entry in read_listing(Page("feed", path.read_bytes()), True) if not entry.is_listing]
        assert len(found) >= len(expected), path.name
        assert all(known & set(found) for known in expected), path.name
