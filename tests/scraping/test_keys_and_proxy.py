"""Keys in a source's URLs are sent and never stored; a proxy is used when asked for, behind the address guard."""

import base64
import gzip
import json

import pyarrow.parquet as pq
import pytest

from mallam.scraping.crawl.archive import Request, Response, to_record

from .web import Reply, article, prose, redirect

KEY = "k3y9Zq7Lm2Xv81"


def everything_stored(folder):
    for path in folder.rglob("*"):
        if path.suffix == ".parquet":
            yield repr(pq.read_table(path).to_pylist()).encode()
        elif path.is_file() and path.name != "run.yaml":
            yield gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@pytest.mark.parametrize("written", ["${NEWS_KEY}", KEY])
def test_a_key_is_sent_but_is_in_nothing_stored_or_printed(serve, run, monkeypatch, written):
    monkeypatch.setenv("NEWS_KEY", KEY)
    first = {"items": [{"text": prose(1)}], "next": f"/moved?api_key={KEY}"}
    second = {"items": [{"text": prose(2)}], "next": f"/broken?api_key={KEY}"}
    site = serve(
        {
            f"/one?api_key={KEY}": Reply(json.dumps(first), type="application/json", headers={"X-Key": KEY}),
            f"/moved?api_key={KEY}": redirect(f"/two?api_key={KEY}"),
            f"/two?api_key={KEY}": Reply(json.dumps(second), type="application/json"),
            f"/broken?api_key={KEY}": Reply(headers={"Content-Length": "many"}),
        }
    )
    result = run(
        {"url": f"{site.url}/one?api_key={written}", "api": {"items": "items", "text": "text", "next": "next"}}
    )
    assert sorted(run.texts().values()) == [prose(1), prose(2)]
    assert list(run.drops().values()) == ["connection_failed"]
    assert KEY not in result.stdout + result.stderr
    assert not any(KEY.encode() in content for content in everything_stored(run.folder))


def test_a_key_in_a_crawl_that_an_earlier_release_stored_reaches_no_document(serve, run):
    site = serve({})
    (folder := run.folder / "crawl/site").mkdir(parents=True)
    stored = Response(Request(f"{site.url}/?api_key={KEY}"), 200, {"content-type": "text/html"}, article(1).encode())
    (folder / "000001-00000.warc.gz").write_bytes(to_record(stored))
    run({"url": stored.request.url, "max_depth": 0})
    assert (list(run.texts().values()), site.paths) == ([prose(1)], [])
    assert not any(KEY.encode() in content for content in everything_stored(run.folder / "documents"))


def test_an_unset_key_is_named_before_any_request(serve, run):
    site = serve({"*": article(1)})
    assert "UNSET_KEY" in run({"url": site.url + "/?key=${UNSET_KEY}"}, status=2).stderr
    assert site.hits == []


@pytest.fixture
def proxy(serve, monkeypatch):
    """Answers for the sites itself, and dials nothing."""
    server = serve({"*": Reply(status=404)})
    monkeypatch.setenv("http_proxy", f"http://ali:{KEY}@{server.host}")
    for name in ("https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.setenv(name, "")
    return server


def test_the_proxy_is_used_only_when_asked_for_and_not_for_no_proxy_hosts(serve, run, proxy, monkeypatch):
    site, near = serve({"/": article(1)}), serve({"/": article(2)})
    run.write({"direct": site.url})
    run.scrape()
    assert (site.paths, proxy.hits) == (["/"], [])
    proxy.routes[f"{site.url}/"] = article(3)
    monkeypatch.setenv("no_proxy", near.host)
    run({"url": [site.url, near.url]}, proxy=True)
    assert (site.paths, sorted(row["text"] for row in run.rows())) == (["/"], [prose(2), prose(3)])
    login = base64.b64encode(f"ali:{KEY}".encode()).decode()
    assert {hit.headers["Proxy-Authorization"] for hit in proxy.hits} == {f"Basic {login}"}


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_the_proxy_is_never_asked_for_a_private_address_that_was_not_configured(serve, run, proxy, name):
    site, inner = serve({}), serve({})
    proxy.routes[f"{site.url}/robots.txt"] = redirect(inner.url.replace("127.0.0.1", name))
    assert "private_address" in run({"url": site.url}, status=2, proxy=True).stderr
    assert ([hit.path for hit in proxy.hits], inner.hits) == ([f"{site.url}/robots.txt"], [])


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_refuses_is_a_network_failure_and_its_password_is_not_kept(serve, run, proxy, scheme):
    proxy.routes["*"], site = Reply(status=407), serve({})
    message = run({"url": f"{scheme}://{site.host}/"}, status=1, proxy=True).stderr
    assert ("407" in message, KEY in message, site.hits) == (True, False, [])
    assert not any(KEY.encode() in content for content in everything_stored(run.folder))


def test_the_stand_alone_command_takes_the_proxy_too(serve, proxy, cli, tmp_path):
    site = serve({})
    proxy.routes[f"{site.url}/"] = article(1)
    assert prose(1) in cli("scrape", site.url, "--proxy", "--rate", 1000).stdout
    cli("scrape", site.url, "--proxy", "--rate", 1000, "--out", tmp_path / "docs.jsonl")
    assert (json.loads((tmp_path / "docs.jsonl").read_text())["text"], site.hits) == (prose(1), [])


def test_asking_for_a_proxy_without_one_is_refused(serve, run, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", "")
    assert "HTTPS_PROXY" in run({"url": serve({}).url}, status=2, proxy=True).stderr
