import base64
import json
import time
from email.utils import formatdate
from itertools import pairwise

import pytest

from mallam.scraping.crawl.politeness import requested_wait
from mallam.scraping.robots import Robots

from .web import Reply, article, links, page, redirect

# The suite follows Google's parser here; docs/sources.md names both.
DIFFER_FROM_THE_RFC = {("http://foo.bar/foo/bar/ツ", "FooBot"), ("http://example.com/foo/bar", "barbarbot-prod")}


def gaps(hits):
    return [later.time - earlier.time for earlier, later in pairwise(hits)]


def test_the_standard_robots_cases_pass(shared_data):
    wrong, checks = set(), 0
    for line in (shared_data / "formats/robots/cases.jsonl").read_bytes().splitlines():
        case = json.loads(line)
        content = base64.b64decode(case["robotstxt_b64"])
        for check in (check for check in case["expect"] if not check["google_specific"]):
            checks += 1
            if Robots(content, check["agent"]).allows(check["url"]) != check["allowed"]:
                wrong.add((check["url"], check["agent"]))
    assert checks > 100
    assert wrong <= DIFFER_FROM_THE_RFC


def test_our_own_group_and_the_longest_rule_win():
    robots = Robots(b"\xef\xbb\xbfUser-agent: MALLAM\nDisallow: /a\nAllow: /a/*.html$\n\nUser-agent: *\nDisallow: /\n")
    assert [robots.allows(f"http://x.invalid{path}") for path in ("/b", "/a/1", "/a/1.html")] == [True, False, True]


@pytest.mark.parametrize(
    ("name", "is_ours"), [("ma", False), ("mal*", False), ("mallam-bot", False), ("Mallam/1.0", True)]
)
def test_only_a_group_of_our_whole_name_overrides_the_general_one(name, is_ours):
    robots = Robots(f"User-agent: *\nDisallow: /\n\nUser-agent: {name}\nAllow: /\n".encode())
    assert robots.allows("http://x.invalid/a") == is_ours


@pytest.mark.parametrize("status", [401, 403, 404, 410])
def test_a_robots_txt_that_is_unavailable_allows_everything(serve, run, status):
    site = serve({"/robots.txt": Reply("User-agent: *\nDisallow: /", status), "/": article(1)})
    run({"url": site.url})
    assert list(run.texts()) == ["/"]


@pytest.mark.parametrize("failure", [Reply(status=500), Reply(status=429), None])
def test_a_robots_txt_that_fails_allows_nothing_until_it_answers(serve, run, failure):
    site = serve({"/robots.txt": failure, "/": article(1)})
    assert "robots_unreachable" in run({"url": site.url}, status=1).stderr
    assert site.paths == []
    del site.routes["/robots.txt"]
    run.scrape()
    assert (list(run.texts()), run.drops()) == (["/"], {})


def test_robots_txt_is_followed_through_redirects_and_binds_redirects_too(serve, run):
    rules = {"/robots.txt": redirect("/r1"), "/r1": redirect("/r2"), "/r2": "User-agent: *\nDisallow: /sulit"}
    site = serve({**rules, "/": article(1, "/pintu"), "/pintu": redirect("/sulit")})
    run({"url": site.url})
    assert run.drops() == {"/sulit": "robots_disallowed"}
    assert "/sulit" not in site.paths


@pytest.mark.slow
def test_crawl_delay_and_retry_after_are_kept_and_slow_no_other_site(serve, run):
    busy = Reply(status=429, headers={"Retry-After": "7"})
    slow = serve({"/robots.txt": "User-agent: *\nCrawl-delay: 2", "/": article(0, "/b"), "/b": [busy, article(1)]})
    quick = serve({"/": page(links(*range(20))), "*": lambda hit: article(hit.path)})
    run.write({"slow": slow.url, "quick": quick.url}, {"retries": 1})
    run.scrape()
    assert slow.paths == ["/", "/b", "/b"]
    assert all(gap >= least for gap, least in zip(gaps(slow.hits), (2, 2, 2, 7), strict=True))
    assert (len(run.texts("slow")), len(run.texts("quick"))) == (2, 20)
    assert quick.hits[-1].time < slow.hits[-1].time


def test_two_sources_on_one_host_share_its_rate_and_name_the_user(serve, run):
    site = serve({"*": lambda hit: Reply(article(hit.path), headers={"Set-Cookie": "a=b"})})
    sources = {name: {"url": [f"{site.url}/{name}/{n}" for n in range(4)], "max_depth": 0} for name in "ab"}
    run.write(sources, {"rate": 20, "contact": "me@example.my"})
    started = time.monotonic()
    run.scrape()
    assert len(site.hits) == 10
    assert all(hit.time - started >= number / 20 for number, hit in enumerate(site.hits))
    assert site.hits[-1].time - site.hits[0].time > 0.2
    for hit in site.hits:
        assert hit.headers["User-Agent"].startswith("mallam/")
        assert "mailto:me@example.my" in hit.headers["User-Agent"]
        assert "Cookie" not in hit.headers


def test_retries_are_bounded_and_only_for_what_may_pass(serve, run):
    sites = [serve({"/": reply}) for reply in ([Reply(status=503), article(1)], Reply(status=500), Reply(status=403))]
    run({"url": [site.url for site in sites]}, retries=1)
    assert [len(site.paths) for site in sites] == [2, 2, 1]
    assert gaps(sites[0].hits)[-1] >= 1
    assert run.ledger()["dropped"] == {"http_403": 1, "http_500": 1}


def test_a_host_that_asks_for_a_day_is_left_for_a_later_run(serve, run):
    away = Reply(status=503, headers={"Retry-After": "86400"})
    site = serve({"/": article(0, "/a", "/b"), "/a": [away, article(1)], "/b": article(2)})
    assert "more than an hour" in run({"url": site.url}, status=1, retries=2).stderr
    assert site.paths == ["/", "/a"]
    run.scrape()
    assert list(run.texts()) == ["/", "/a", "/b"]


def test_waits_are_read_in_each_form():
    assert requested_wait({"retry-after": formatdate(1030, usegmt=True), "date": formatdate(1000, usegmt=True)}) == 30
    assert requested_wait({"x-rate-limit-limit": "2", "x-rate-limit-interval": "6s"}) == 3
    assert requested_wait({"retry-after": "soon"}) == requested_wait({}) == 0
