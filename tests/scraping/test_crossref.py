import json
from urllib.parse import parse_qs, urlsplit

from mallam.config.sources import CrossrefSearch
from mallam.scraping.crawl import crossref
from mallam.scraping.crawl.archive import Response

from .web import Reply, page, pdf


def paper(name):
    return Reply(pdf([f"Kajian tentang {name} di Malaysia."]), type="application/pdf")


class Search:
    """Like Crossref, it hands out the same cursor for every page, and forgets it after a failure."""

    def __init__(self, pages, fail_at=None):
        self.pages, self.fail_at, self.position = pages, fail_at, None

    def __call__(self, hit):
        first = parse_qs(urlsplit(hit.path).query)["cursor"] == ["*"]
        self.position = 0 if first else None if self.position is None else self.position + 1
        if self.position in (None, self.fail_at):
            self.position = self.fail_at = None
            return Reply(status=404)
        items = self.pages[self.position] if self.position < len(self.pages) else []
        return Reply(json.dumps({"message": {"items": items, "next-cursor": "a+b="}}), type="application/json")


def test_a_search_is_paged_and_leads_to_the_pdfs(serve, run):
    inner = serve({"*": paper("rahsia")})
    landing = page("Abstrak", '<meta name="citation_pdf_url" content="/article/download/3/9">')
    journal = serve({"/1.pdf": paper("satu"), "/article/download/2/8": paper("dua"), "/article/view/3": landing})
    journal.routes |= {"/article/download/3/9": paper("tiga"), "/4.pdf": Reply(pdf(None)), "/5": page("Bayar dahulu")}
    urls = [journal.url + path for path in ("/1.pdf", "/article/view/2/8", "/4.pdf")] + [f"{inner.url}/6.pdf"]
    works = [{"DOI": f"10.1/{n}", "title": ["Tajuk"], "link": [{"URL": url}]} for n, url in enumerate(urls)]
    others = [{"resource": {"primary": {"URL": journal.url + path}}} for path in ("/article/view/3", "/5")]
    api = serve({"*": Search([works[:2], works[2:], [*others, {"DOI": "10.1/x"}]])})
    run({"crossref": {"keywords": "melayu", "url": f"{api.url}/works"}, "hosts": journal.host}, contact="a@b.my")
    assert [text.split()[2] for text in run.texts().values()] == ["satu", "dua", "tiga"]
    assert json.loads(run.rows()[0]["meta"]) == {"doi": "10.1/0", "title": "Tajuk"}
    assert run.drops() == {"/4.pdf": "scanned_pdf", "/5": "no_pdf", "doi:10.1/x": "no_pdf", "/6.pdf": "private_address"}
    assert inner.hits == []
    queries = [parse_qs(urlsplit(path).query) for path in api.paths]
    assert [query.pop("cursor") for query in queries] == [["*"], ["a+b="], ["a+b="], ["a+b="]]
    assert all(query == {"query": ["melayu"], "rows": ["100"], "mailto": ["a@b.my"]} for query in queries)


def test_a_search_that_breaks_off_starts_again_and_fetches_no_pdf_twice(serve, run):
    site = serve({f"/{n}.pdf": paper(n) for n in range(3)})
    site.routes["*"] = Search([[{"link": [{"URL": f"{site.url}/{n}.pdf"}]}] for n in range(3)], fail_at=2)
    source = {"crossref": {"keywords": "melayu", "url": f"{site.url}/works"}}
    assert "did not reach its end" in run(source, status=1).stderr
    run.scrape()
    assert (len(run.texts()), run.drops()) == (3, {})
    run.scrape("--refresh")
    assert [path for path in site.paths if path.endswith(".pdf")] == ["/0.pdf", "/1.pdf", "/2.pdf"]


def test_a_real_reply_gives_its_cursor_and_papers(shared_data):
    body = (shared_data / "formats/crossref/works_cursor_1.json").read_bytes()
    settings = CrossrefSearch.model_validate("malay")
    following, *papers = crossref.read_reply(settings, Response(crossref.search(settings, "malay"), 200, {}, body))
    assert parse_qs(urlsplit(following.url).query)["cursor"] == [json.loads(body)["message"]["next-cursor"]]
    assert len(papers) == 5
    assert papers[0].url == "http://downloads.hindawi.com/archive/2010/505436.pdf"
    assert papers[0].meta["license"] == "http://creativecommons.org/licenses/by/3.0/"
