"""Files that are joined, swollen or oddly named."""

import bz2
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from mallam.errors import UserError
from mallam.readers import blocks, find_files, formats

from .test_misreads import texts
from .test_readers import ROWS, jsonl, spreadsheet

PACKERS = {"bz2": bz2.compress, "xz": lzma.compress, "gz": gzip.compress}
PACKERS["zst"] = zstandard.ZstdCompressor(write_checksum=True).compress


@pytest.mark.parametrize("kind", PACKERS)
def test_joined_streams_are_all_read_and_a_damaged_one_is_no_end(read, kind):
    first, second = (PACKERS[kind](jsonl(rows).encode()) for rows in (ROWS[:2], ROWS[2:]))
    padding = b"\0" * 4 if kind == "xz" else b""
    assert read(f"a.jsonl.{kind}", first + padding + second + padding)[0] == ROWS
    for broken in (second[:-5], *(second[:at] + bytes([second[at] ^ 255]) + second[at + 1 :] for at in (0, 40))):
        with pytest.raises(UserError, match="cut short or damaged"):
            read(f"a.jsonl.{kind}", first + broken)


def test_a_flipped_bit_in_a_parquet_file_with_checksums_is_named(read):
    pq.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO(), compression="none", write_page_checksum=True)
    with pytest.raises(UserError, match=r"a\.parquet is damaged"):
        read("a.parquet", file.getvalue().replace(b"baik", b"baij"))


def test_blocks_are_cut_by_the_size_of_their_text_however_well_it_packs(tmp_path):
    for number in range(12):
        (tmp_path / f"{number}.txt.gz").write_bytes(gzip.compress(b"a" * 100_000))
    pq.write_table(pa.table({"text": ["a" * 100_000] * 200}), tmp_path / "repeated.parquet")
    counts = [len(block.read().documents) for block in blocks(find_files([tmp_path]), "s", None, 250_000)]
    assert sum(counts) == 212
    assert max(counts) <= 5


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_file_with_any_utf_8_is_never_taken_for_windows_1252(read, name):
    wanted = ["Harga naik lagi, kata peniaga di pasar itu pagi tadi."] * 20 + ["“Kafé” itu", "café"]
    content = (jsonl if name == "a.jsonl" else spreadsheet)([{"text": text} for text in wanted])
    damaged = content.encode().replace("café".encode(), b"caf\xe9")
    with pytest.raises(UserError, match=r"line 2[23]: .*`encoding`"):
        read(name, damaged)
    assert texts(read(name, damaged, skip_bad_rows=True)) == wanted[:-1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.1", '"satu"\n"dua"\n'),
        ("a.jsonl", '{"data": [{"text": "satu"}, {"text": "dua"}]}'),
        ("a.json", '{"text": \n{"text": "satu"}\n{"text": "dua"}\n'),
        ("a.csv", '"Berita" Harian\nid,text\n1,satu\n2,dua\n'),
        ("a.csv", "Content,Berita Harian\n\nid,text\n1,satu\n2,dua\n"),
        ("a.csv", "text,type\n\nsatu,article\n\ndua,berita\n"),
        ("a.csv", "text,label\nsatu,a\n\ntext,label\ndua,b\n"),
    ],
)
def test_the_content_tells_the_rows(read, name, content):
    assert texts(read(name, content, skip_bad_rows=True)) == ["satu", "dua"]


def test_a_story_in_quotes_is_one_document(read):
    assert texts(read("a.txt", '"Siapa?"\n"Saya."\n')) == ['"Siapa?"\n"Saya."\n']


def test_a_title_that_cannot_be_told_from_a_header_is_asked_about(read):
    content = "Content,Berita Harian\nid,text\n1,satu\n"
    with pytest.raises(UserError, match="could be line 1 or line 2"):
        read("a.csv", content)
    assert texts(read("a.csv", content, text_field="text")) == ["satu"]


def test_a_row_that_ends_after_its_text_may_be_half_of_one(read):
    with pytest.raises(UserError, match="line 3: it ends after its text"):
        read("a.csv", "Tajuk\nid,text,label\n2,Baris satu\nbaris dua, dan lagi,b\n")
    assert texts(read("a.csv", "text,label,note\nsatu,a\n")) == ["satu"]


@pytest.mark.parametrize(
    "value",
    [
        {"about": {"by": "x"}, "tags": ["a", "b"], "none": [], "data": ROWS, "count": 5},
        {"text": "satu " * 50, "links": [{"text": "a"}, {"text": "b"}]},
        {"messages": [{"role": "user", "content": "Apa? " * 20}, {"role": "assistant", "content": "Ini."}]},
    ],
)
def test_a_long_object_means_what_a_short_one_does(read, monkeypatch, value):
    content = json.dumps(value, indent=1)
    whole = read("a.json", content, format="jsonl")
    monkeypatch.setattr(formats, "_CHUNK", 8)
    monkeypatch.setattr(formats, "_PARSED_WHOLE", 8)
    assert read("a.json", content, format="jsonl") == whole


def test_wrapped_rows_have_no_limit_but_must_be_the_only_text(read, monkeypatch):
    for name, value in {"_CHUNK": 8, "_PARSED_WHOLE": 8, "MAX_ROW_BYTES": 400}.items():
        monkeypatch.setattr(formats, name, value)
    assert read("a.json", json.dumps({"data": ROWS * 20}, indent=1))[0] == ROWS * 20
    with pytest.raises(UserError, match="a text or a second list"):
        read("a.json", json.dumps({"data": ROWS, "more": ROWS[:1]}, indent=1))
