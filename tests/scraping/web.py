"""Real HTTP servers on loopback, and pages for them to serve."""

import io
import random
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

POLICIES = ("/robots.txt", "/.well-known/tdmrep.json")
WORDS = ("pasar", "sungai", "kampung", "nelayan", "sekolah", "hujan", "petang", "jambatan", "sawah", "murid")


def prose(seed, words=70):
    chosen = random.Random(seed).choices(WORDS, k=words)
    return f"Cerita {seed} bermula di {' '.join(chosen)}."


def page(body, head=""):
    nav = '<nav><a href="/">Laman utama</a> Menu hiburan</nav>'
    return f"<html><head><title>Tajuk</title>{head}</head><body>{nav}{body}<footer>Hak cipta</footer></body></html>"


def links(*targets):
    return "<ul>" + "".join(f'<li><a href="{target}">Baca {target}</a></li>' for target in targets) + "</ul>"


def article(seed, *targets):
    return page(f"<article><p>{prose(seed)}</p></article><aside>{links(*targets)}</aside>")


def sitemap(*urls, index=False, stamps=None):
    outer, inner = ("sitemapindex", "sitemap") if index else ("urlset", "url")
    dates = {url: f"<lastmod>{stamp}</lastmod>" for url, stamp in (stamps or {}).items()}
    entries = "".join(f"<{inner}><loc>{url}</loc>{dates.get(url, '')}</{inner}>" for url in urls)
    xml = f'<?xml version="1.0"?><{outer} xmlns="http://www.sitemaps.org/schemas/sitemap/0.9">{entries}</{outer}>'
    return Reply(xml, type="application/xml")


def pdf(*pages):
    """Each page is a list of lines, or None for a picture."""
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"", b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]
    for lines in pages:
        text = "".join(f"({line}) Tj T* " for line in lines or ())
        picture = "500 0 0 700 50 50 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI"
        stream = (f"BT /F 10 Tf 14 TL 50 750 Td {text}ET" if lines else picture).encode()
        objects.append(b"<</Length %d>>\nstream\n%s\nendstream" % (len(stream), stream))
        resources = b"/MediaBox[0 0 600 800]/Resources<</Font<</F 3 0 R>>>>"
        objects.append(b"<</Type/Page/Parent 2 0 R%s/Contents %d 0 R>>" % (resources, len(objects)))
    kids = b" ".join(b"%d 0 R" % number for number in range(5, len(objects) + 1, 2))
    objects[1] = b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages))
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R>>\n%%EOF"


@dataclass
class Reply:
    body: str | bytes = ""
    status: int = 200
    type: str = "text/html"
    headers: dict = field(default_factory=dict)


def redirect(target):
    return Reply(status=302, headers={"Location": target})


def warc(records, compressed=False):
    """`records` maps a URI to a Reply, or to a record's type and its plain text."""
    writer = WARCWriter(buffer := io.BytesIO(), gzip=compressed)
    for uri, record in records.items():
        if isinstance(record, Reply):
            headers = [("Content-Type", record.type), *record.headers.items()]
            kind, body = "response", record.body
            options = {"http_headers": StatusAndHeaders(f"{record.status} Status", headers, "HTTP/1.1")}
        else:
            (kind, body), options = record, {"warc_content_type": "text/plain"}
        body = body.encode() if isinstance(body, str) else body
        writer.write_record(writer.create_warc_record(uri, kind, io.BytesIO(body), len(body), **options))
    return buffer.getvalue()


@dataclass
class Hit:
    path: str
    time: float
    headers: dict


class Site:
    """`routes` maps a path to a page, a Reply, a list of them (one a request) or a function of the Hit.

    The route "*" answers all other paths. A reply of None hangs up.
    """

    def __init__(self, routes):
        self.routes, self.hits = routes, []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self._server.handle_error = lambda *_: None  # the crawler hangs up on purpose
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def paths(self):
        """What was asked for, without the site's policy files."""
        return [hit.path for hit in self.hits if hit.path not in POLICIES]

    def answer(self, hit):
        self.hits.append(hit)
        missing = Reply(status=404)
        found = self.routes.get(hit.path, missing if hit.path in POLICIES else self.routes.get("*", missing))
        if isinstance(found, list):
            found = found.pop(0) if len(found) > 1 else found[0]
        found = found(hit) if callable(found) else found
        return Reply(found) if isinstance(found, str | bytes) else found


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        reply = self.server.site.answer(Hit(self.path, time.monotonic(), dict(self.headers)))
        if reply is None:
            self.close_connection = True
            return
        body = reply.body.encode() if isinstance(reply.body, str) else reply.body
        self.send_response(reply.status)
        for name, value in {"Content-Type": reply.type, "Content-Length": len(body), **reply.headers}.items():
            for each in value if isinstance(value, list) else [value]:
                self.send_header(name, each)
        self.end_headers()
        self.wfile.write(body)

    do_CONNECT = do_GET

    def log_message(self, *_):
        pass
