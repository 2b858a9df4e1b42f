"""Kills, refreshes and changed settings: nothing is lost, and nothing is fetched twice."""

import gzip
import subprocess
import threading
from collections import Counter

import pytest
from warcio.archiveiterator import ArchiveIterator

from mallam.scraping.crawl.client import worker_of
from tests.conftest import MALLAM, wait_until

from .web import Reply, article, links, page, prose, sitemap


class Stall:
    """A route that keeps its first caller waiting, so that a test can act at a known point of a crawl."""

    def __init__(self, reply):
        self.reply, self.reached, self.released = reply, threading.Event(), threading.Event()

    def __call__(self, _hit):
        if not self.reached.is_set():
            self.reached.set()
            self.released.wait(300)
        return self.reply


def start_until(run, stall):
    process = subprocess.Popen([*MALLAM, "scrape", "-c", run.file])
    wait_until(lambda: stall.reached.is_set() or process.poll() is not None)
    assert process.poll() is None
    return process


def kill_at(run, stall):
    process = start_until(run, stall)
    process.kill()
    process.wait()
    stall.released.set()


def stored_urls(run):
    urls = Counter()
    for path in run.warcs():
        gzip.decompress(path.read_bytes())
        with path.open("rb") as file:
            for record in ArchiveIterator(file, check_digests="raise"):
                record.content_stream().read()
                urls[record.rec_headers["WARC-Target-URI"]] += 1
    return urls


def small_site(serve):
    return serve({"/": page(links("/a/1", "/a/2", "/a/3")), **{f"/a/{n}": article(n) for n in (1, 2, 3)}})


@pytest.mark.slow
def test_a_kill_near_page_80_of_200_stores_every_page_once(serve, run):
    site = serve({f"/a/{n}": article(n, *(f"/a/{m}" for m in (n + 1, n + 2) if m < 200)) for n in range(200)})
    site.routes["/a/80"] = stall = Stall(site.routes["/a/80"])
    run.write({"site": {"url": f"{site.url}/a/0", "include": "/a/"}})
    kill_at(run, stall)
    (warc,) = run.warcs()
    warc.write_bytes(warc.read_bytes() + warc.read_bytes()[:150])  # as if the kill had come in mid-write
    run.scrape()
    assert stored_urls(run) == {f"{site.url}/a/{n}": 1 for n in range(200)}
    assert run.texts() == {f"/a/{n}": prose(n) for n in range(200)}
    assert [path for path, count in Counter(site.paths).items() if count > 1] == ["/a/80"]


@pytest.mark.slow
def test_a_sitemap_index_stopped_after_its_first_sitemap_fetches_the_other_two(serve, run):
    site = serve({f"/a/{n}": article(n) for n in range(3)})
    site.routes |= {f"/{n}.xml": sitemap(f"{site.url}/a/{n}") for n in range(3)}
    site.routes["/index.xml"] = sitemap(*(f"{site.url}/{n}.xml" for n in range(3)), index=True)
    site.routes["/1.xml"] = stall = Stall(site.routes["/1.xml"])
    run.write({"site": {"sitemap": f"{site.url}/index.xml"}})
    kill_at(run, stall)
    run.scrape()
    assert list(run.texts()) == ["/a/0", "/a/1", "/a/2"]
    assert site.paths.count("/index.xml") == site.paths.count("/0.xml") == 1


@pytest.mark.slow
def test_a_live_crawl_holds_up_neither_other_sources_nor_later_stages(serve, run):
    site, other = small_site(serve), small_site(serve)
    site.routes["/a/3"] = stall = Stall(site.routes["/a/3"])
    run.write({"site": site.url, "other": other.url})
    process = start_until(run, stall)
    try:
        wait_until((run.folder / "documents/other/manifest.json").exists)
        run.scrape("--set", "crawl.fetch=false")
        assert list(run.texts()) == ["/a/1", "/a/2"]
        assert (run.folder / "documents/manifest.json").exists()
    finally:
        stall.released.set()
        assert process.wait(120) == 0
    assert list(run.texts()) == ["/a/1", "/a/2", "/a/3"]


@pytest.mark.slow
def test_on_ray_hosts_are_divided_and_the_documents_are_the_same(serve, run, ray_cluster):
    sites = [small_site(serve) for _ in range(2)]
    while worker_of(sites[0].host, 2) == worker_of(sites[1].host, 2):
        sites[1] = small_site(serve)
    source = {"url": [site.url for site in sites]}
    run.write({"site": source}, executor={"kind": "ray", "workers": 2}, ray={"address": ray_cluster})
    subprocess.run([*MALLAM, "scrape", "-c", run.file], check=True)
    assert [sorted(site.paths) for site in sites] == [["/", "/a/1", "/a/2", "/a/3"]] * 2
    part = run.folder / "documents/site/part-00000.parquet"
    on_ray = part.read_bytes()
    part.unlink()
    run(source)
    assert part.read_bytes() == on_ray
    assert len(run.rows()) == 6


def test_new_selectors_and_new_sources_fetch_nothing_again(serve, run):
    site, other = small_site(serve), small_site(serve)
    run({"url": site.url})
    hits = len(site.hits)
    assert "up to date" in run({"url": site.url, "license": "CC0", "languages": "ms", "rate": 9}).stdout
    run.write({"site": {"url": site.url, "select": {"text": "footer"}}, "other": other.url})
    run.scrape()
    assert set(run.texts().values()) == {"Hak cipta"}
    assert (len(site.hits), len(run.texts("other"))) == (hits, 3)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"rosak" * 999)])
def test_the_frontier_is_rebuilt_from_the_warc_files(serve, run, damage):
    site = small_site(serve)
    run({"url": site.url, "max_pages": 2})
    damage(run.folder / "crawl/site/frontier.sqlite")
    run({"url": site.url})
    assert site.paths == ["/", "/a/1", "/a/2", "/a/3"]
    assert len(run.texts()) == 3


def test_a_damaged_record_costs_no_other_and_is_fetched_again(serve, run):
    site = small_site(serve)
    run({"url": site.url})
    content = bytearray(run.warcs()[0].read_bytes())
    content[content.index(b"\x1f\x8b\x08\0\0\0\0\0", 1) + 100] ^= 0xFF
    run.warcs()[0].write_bytes(content)
    (run.folder / "crawl/site/frontier.sqlite").unlink()
    assert "damaged record" in run.scrape("--refresh").stderr
    assert run.texts() == {f"/a/{n}": prose(n) for n in (1, 2, 3)}


def test_a_refresh_fetches_only_what_is_new_or_changed(serve, run):
    def tagged(hit):
        same = hit.headers.get("If-None-Match") == '"1"'
        return Reply(status=304) if same else Reply(article("tag"), headers={"ETag": '"1"'})

    def listed(**stamps):
        urls = [f"{site.url}/{name}" for name in (*stamps, "tag", "hilang")]
        return sitemap(*urls, stamps={f"{site.url}/{name}": stamp for name, stamp in stamps.items()})

    site = serve({"/tag": tagged, "/sama": article(1), "/ubah": article(2), "/hilang": article(3)})
    site.routes["/s.xml"] = listed(sama="2024-01-01", ubah="2024-01-01")
    run({"sitemap": f"{site.url}/s.xml"})
    site.hits.clear()
    site.routes |= {"/ubah": article(4), "/baru": article(5), "/hilang": Reply(status=404)}
    site.routes["/s.xml"] = listed(sama="2024-01-01", ubah="2024-02-02", baru="2024-02-02")
    run.scrape("--refresh")
    assert sorted(site.paths) == ["/baru", "/hilang", "/s.xml", "/tag", "/ubah"]
    assert stored_urls(run)[f"{site.url}/tag"] == 1
    seeds = {"/sama": 1, "/ubah": 4, "/baru": 5, "/hilang": 3, "/tag": "tag"}
    assert run.texts() == {path: prose(seed) for path, seed in seeds.items()}
    before = stored_urls(run)
    run.scrape("--refresh")
    assert stored_urls(run) == before


def test_a_refresh_finds_new_links_and_retries_failures(serve, run):
    site = small_site(serve)
    site.routes["/a/2"] = [Reply(status=500), article(2)]
    assert "--refresh" in run({"url": site.url}).stderr
    site.routes |= {"/": page(links("/a/4")), "/a/4": article(4)}
    run.scrape("--refresh")
    assert (list(run.texts()), run.drops()) == (["/a/1", "/a/2", "/a/3", "/a/4"], {"/": "listing"})


def test_an_outage_in_mid_crawl_leaves_the_rest_queued(serve, run):
    def go_down(_hit):
        site.routes = {"*": None, "/robots.txt": None}

    pages = {f"/{n}": article(n) for n in range(30)}
    site = serve({"/": page(links(*pages)), **pages, "/5": go_down})
    assert "stopped answering" in run({"url": site.url}, status=1).stderr
    assert len(set(site.paths)) < 12
    assert "stopped answering" in run.scrape(status=1).stderr
    site.routes = pages
    run.scrape()
    assert len(run.texts()) == 30


def test_another_site_under_the_same_name_brings_none_of_the_old_pages(serve, run):
    old, new = small_site(serve), serve({"/": article(9)})
    run({"url": old.url})
    run({"url": new.url})
    assert run.texts() == {"/": prose(9)}


def test_a_newer_crawl_format_is_refused(serve, run):
    run({"url": small_site(serve).url})
    (run.folder / "crawl/site/crawl.json").write_text('{"format": "crawl", "version": 99}')
    assert "version 99" in run.scrape(status=2).stderr


def test_a_crawl_that_came_to_nothing_is_tried_afresh(serve, run):
    site = serve({"/robots.txt": "User-agent: *\nDisallow: /", "/": article(1)})
    assert "robots_disallowed" in run({"url": site.url}, status=2).stderr
    del site.routes["/robots.txt"]
    run.scrape()
    assert list(run.texts()) == ["/"]
