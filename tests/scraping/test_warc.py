"""WARC files from other crawlers."""

import gzip
import zlib
from pathlib import Path

import pyarrow as pa
import pytest

from .web import Reply, article, page, prose, warc

RECORDS = {
    "http://w.my/a": Reply(article(1)),
    "http://w.my/b": Reply(status=404),
    "http://w.my/c": ("conversion", "ڤڠ தமிழ்"),
}


@pytest.mark.parametrize("extractor", ["exact", "fast"])
def test_warc_and_wet_records_become_documents(run, extractor):
    (run.folder / "a.warc.gz").write_bytes(warc(RECORDS, compressed=True))
    run({"path": "a.warc.gz", "extractor": extractor})
    assert (run.texts(), run.drops()) == ({"/a": prose(1), "/c": "ڤڠ தமிழ்"}, {"/b": "http_404"})


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("cut", [9, 60, 200, 330])
def test_a_cut_warc_is_never_a_silent_success(run, compressed, cut):
    (run.folder / "a.warc").write_bytes(warc(RECORDS, compressed) + warc(RECORDS, compressed)[:cut])
    assert "a.warc is cut short" in run("a.warc", status=2).stderr


def test_real_warc_files_give_their_one_response_each(shared_data, run):
    run(shared_data / "formats/warc")
    assert len(run.rows()) == 3
    assert any("Escopete" in row["text"] for row in run.rows())


def test_a_crawlers_own_records_and_keys_never_become_documents(run):
    own = {
        "metadata://gnu.org/software/wget/warc/wget_arguments.txt": ("resource", '"--header=X-Key: rahsia123"'),
        "metadata://gnu.org/software/wget/warc/wget.log": ("resource", "Connecting with rahsia123"),
        "urn:X-wpull:log": ("resource", "INFO rahsia123"),
        "dns:w.my": ("response", "w.my. 60 IN A 192.0.2.1"),
    }
    (run.folder / "a.warc").write_bytes(warc(own | {"http://w.my/a?api_key=rahsia123": Reply(article(1))}))
    run("a.warc")
    assert (list(run.texts().values()), run.ledger()["dropped"]) == ([prose(1)], {"not_a_page": 4})
    assert "rahsia123" not in repr(run.rows() + run.rows(kind="dropped"))


def test_every_content_and_transfer_encoding_is_undone(run):
    plain = article(1).encode()
    brotli, zstd = (pa.compress(plain, codec, asbytes=True) for codec in ("brotli", "zstd"))
    bodies = [("br", brotli), ("ZSTD", zstd), ("x-gzip", gzip.compress(plain)), ("br, gzip", gzip.compress(brotli))]
    bodies += [("deflate", zlib.compress(plain, wbits=bits)) for bits in (15, -15)]
    bodies += [(name, plain) for name in ("br", "zstd", "gzip", "identity")]  # stored decoded, with the header left
    records = {}
    for number, (name, body) in enumerate(bodies):
        chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:50], body[50:], b""))
        headers = {"Content-Encoding": name}
        records[f"http://w{number}.my/"] = Reply(body, headers=headers)
        records[f"http://c{number}.my/"] = Reply(chunks, headers=headers | {"Transfer-Encoding": "Chunked"})
    (run.folder / "a.warc").write_bytes(warc(records))
    run("a.warc")
    assert {row["id"]: row["text"] for row in run.rows()} == dict.fromkeys(records, prose(1))


def test_a_page_that_the_crawler_stored_in_part_is_not_kept_as_whole(run):
    whole = warc({"http://w.my/a": Reply(article(1))})
    cut = whole.replace(b"WARC-Type", b"WARC-Truncated: length\r\nWARC-Type").replace(b"w.my/a", b"w.my/b")
    (run.folder / "a.warc").write_bytes(whole + cut)
    run("a.warc")
    assert run.drops() == {"/b": "truncated"}


def test_a_body_in_brotli_gives_its_three_paragraphs(run):
    run(Path(__file__).with_name("cases") / "warc-content-encoding.warc")
    assert len(run.texts()["/a"].splitlines()) == 3


def test_a_body_that_a_lost_connection_cut_is_not_kept_as_whole(run):
    plain = page("".join(f"<p>{prose(n)}</p>" for n in range(30))).encode()
    records = {
        "http://w.my/whole": Reply(plain, headers={"Content-Length": str(len(plain))}),
        "http://w.my/length": Reply(plain[:3000], headers={"Content-Length": str(len(plain))}),
        "http://w.my/chunks": Reply(b"bb8\r\n%s\r\n" % plain[:3000], headers={"Transfer-Encoding": "chunked"}),
        "http://w.my/gzip": Reply(gzip.compress(plain)[:-200], headers={"Content-Encoding": "gzip"}),
        "http://w.my/deflate": Reply(zlib.compress(plain)[:-200], headers={"Content-Encoding": "deflate"}),
    }
    (run.folder / "a.warc").write_bytes(warc(records))
    run("a.warc")
    assert run.drops() == dict.fromkeys(["/length", "/chunks", "/gzip", "/deflate"], "truncated")
