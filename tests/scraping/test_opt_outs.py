"""A site that opts out of AI training is dropped and counted, unless its source has permission."""

import json

import pytest

from mallam.scraping.robots import SiteOptOuts

from .web import Reply, article, page, pdf, prose, sitemap, warc

TDM = "/.well-known/tdmrep.json"
NO_TRAINING = "User-agent: *\nContent-Signal: search=yes, ai-train=no\nAllow: /"


def with_meta(name, content):
    return page(f"<p>{prose(1)}</p>", f'<META content="{content}" name={name}>')


def with_header(name, value):
    return Reply(article(1), headers={name: value})


OPTED_OUT = {
    "/signal": with_header("Content-Signal", "search=yes, ai-train=no"),
    "/usage": with_header("Content-Usage", "train-ai=n"),
    "/tag": with_header("X-Robots-Tag", ["noimageai, NoAI", "googlebot: noindex"]),
    "/ours": with_header("X-Robots-Tag", "mallam: noai"),
    "/tdm": with_header("TDM-Reservation", "1"),
    "/meta": with_meta("ROBOTS", "index,noai"),
    "/meta-tdm": with_meta("tdm-reservation", "1"),
    "/utf-16": Reply(with_meta("robots", "noai").encode("utf-16")),
    "/pdf": Reply(pdf(["Kertas kerja."]) + b"\n%<tdm:reservation>1</tdm:reservation>", type="application/pdf"),
}
ALLOWED = {
    "/yes": with_header("Content-Signal", "ai-train=yes, ai-input=no"),
    "/images": with_header("X-Robots-Tag", "noimageai"),
    "/others": with_header("X-Robots-Tag", "otherbot: noai"),
    "/free": with_meta("tdm-reservation", "0"),
    "/about": with_meta("description", "noai"),
}


@pytest.mark.parametrize("extractor", ["exact", "fast"])
def test_headers_and_meta_tags_are_obeyed_unless_there_is_permission(serve, run, extractor):
    site = serve(OPTED_OUT | ALLOWED)
    source = {"url": [site.url + path for path in site.routes], "max_depth": 0, "extractor": extractor}
    run(source)
    assert (set(run.texts()), run.ledger()["dropped"]) == (set(ALLOWED), {"ai_opt_out": len(OPTED_OUT)})
    run(source | {"permission": True})
    assert set(run.texts()) == set(site.routes)
    assert len(site.paths) == len(site.routes)


@pytest.mark.parametrize(
    "policy",
    [
        {"/robots.txt": "User-agent: *\nContent-Signal: ai-train=yes\nContent-Signal: /sulit ai-train=no"},
        {TDM: json.dumps([{"location": "/sulit/*", "tdm-reservation": 1}, {"location": "/", "tdm-reservation": 0}])},
    ],
    ids=["robots.txt", "tdmrep.json"],
)
def test_a_policy_file_stops_the_fetch_and_permission_can_be_given_and_withdrawn(serve, run, policy):
    site = serve({**policy, "/": article(0, "/sulit/a"), "/sulit/a": article(1)})
    run({"url": site.url})
    assert (run.drops(), site.paths) == ({"/sulit/a": "ai_opt_out"}, ["/"])
    run({"url": site.url, "permission": True})
    assert (list(run.texts()), site.paths) == (["/", "/sulit/a"], ["/", "/sulit/a"])
    (run.folder / "crawl/site/frontier.sqlite").unlink()
    run({"url": site.url})
    assert (run.drops(), site.paths) == ({"/sulit/a": "ai_opt_out"}, ["/", "/sulit/a"])


def test_a_refresh_applies_a_new_or_lifted_opt_out_to_pages_that_did_not_change(serve, run):
    site = serve({"/a": article(1)})
    site.routes["/map"] = sitemap(f"{site.url}/a", stamps={f"{site.url}/a": "2024-01-01"})
    run({"sitemap": f"{site.url}/map"})
    site.routes["/robots.txt"] = NO_TRAINING
    assert "set `permission`" in run.scrape("--refresh", status=2).stderr
    del site.routes["/robots.txt"]
    run.scrape("--refresh")
    assert list(run.texts()) == ["/a"]


def test_opt_outs_in_another_crawlers_warc_and_in_saved_pages_are_obeyed(run):
    (folder := run.folder / "in").mkdir()
    (folder / "b.html").write_text(with_meta("robots", "noai"))
    records = {
        "http://a.my/first": Reply(article(1)),
        "http://a.my/robots.txt": Reply(NO_TRAINING, type="text/plain"),
        "http://b.my/header": with_header("X-Robots-Tag", "noai"),
        "http://b.my/free": Reply(article(2)),
    }
    (folder / "a.warc").write_bytes(warc(records))
    run("in")
    assert (list(run.texts()), run.ledger()["dropped"]) == (["/free"], {"ai_opt_out": 3, "not_a_page": 1})


@pytest.mark.parametrize(
    ("robots", "opts_out"),
    [
        ("Content-Signal: ai-train=no\nUser-agent: *\nAllow: /", True),
        ("User-agent: *\nContent-Usage: /*.html$ train-ai=n", True),
        (f"{NO_TRAINING}\nUser-agent: mallam\nCrawl-delay: 3", True),
        (f"{NO_TRAINING}\nUser-agent: mallam\nContent-Signal: ai-train=yes", False),
        ("User-agent: GPTBot\nContent-Signal: ai-train=no\nUser-agent: *\nAllow: /", False),
        ("User-agent: *\n# Content-Signal: ai-train=no\nContent-Signal: /b ai-train=no", False),
    ],
)
def test_a_signal_binds_by_its_group_and_path(robots, opts_out):
    sites = SiteOptOuts()
    sites.read("https://x.invalid/robots.txt", robots.encode())
    assert bool(sites.opt_out("https://x.invalid/a.html")) == opts_out
    assert sites.opt_out("https://y.invalid/a.html") is None
