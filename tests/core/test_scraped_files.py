"""Files as scrapers save them. The texts are model-written."""

import bz2
import gzip
import io
import json
import tarfile
import zipfile
from xml.sax.saxutils import escape

import pytest

from mallam.errors import UserError
from mallam.readers import ReadOptions, blocks, find_files
from mallam.readers.wikipedia import Wiki

from .test_misreads import TURNS, texts
from .test_readers import ROWS, jsonl, read_all

ARTICLE = """{{Infobox bandar
| nama = Taiping
| gambar = [[Fail:Tasik.jpg|200px]]
}}
[[Fail:Taman Tasik.jpg|thumb|Taman Tasik, di [[Perak]]]]
'''Taiping''' ({{IPA|taipiŋ}}; {{lang|zh|太平}}) ialah [[bandar]] di [[Perak Darul Ridzuan|Perak]].<ref name="a">{{cite web|title=x}}</ref> \
Luasnya {{convert|186|km2|sqmi}}&nbsp;atau 10<sup>8</sup> ''meter persegi.<!-- semak -->

== Sejarah ==
=== Awal ===
Ia dibuka pada 1874 ({{tarikh|1874}}).<ref name="a" />
* [https://example.my Laman rasmi]
* Muzium [https://example.my/m Perak]
{| class="wikitable"
| Tahun || Penduduk
|}
== Rujukan ==
{{reflist}}
[[Kategori:Bandar]] [[Imej:Peta.png]] __NOTOC__
[[en:Taiping, Perak]]"""  # noqa: E501
PROSE = (
    "Taiping (太平) ialah bandar di Perak. Luasnya 186 km2\xa0atau 10⁸ meter persegi.\n\n"
    "Sejarah\n\nAwal\n\nIa dibuka pada 1874.\n- Muzium Perak"
)


def page(id, title, *revisions, namespace=0, extra=""):
    history = "".join(f"<revision><id>9</id><text>{escape(text)}</text></revision>" for text in revisions)
    return f"<page><title>{title}</title><ns>{namespace}</ns><id>{id}</id>{extra}{history}</page>"


DUMP = [
    '<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/"><siteinfo>'
    '<base>https://ms.wikipedia.org/wiki/Laman_Utama</base><namespaces><namespace key="0" />'
    '<namespace key="6">Fail</namespace><namespace key="14">Kategori</namespace></namespaces></siteinfo>',
    page(1, "Taiping, Perak", "Draf.", ARTICLE) + page(2, "Templat:Kotak", "Kotak", namespace=10),
    page(3, "Klian Pauh", "#LENCONG [[Taiping]]", extra='<redirect title="Taiping" />') + page(4, "Ipoh", "{{tunas}}"),
    "</mediawiki>",
]


@pytest.mark.parametrize("name", ["mswiki-latest-pages-articles.xml.bz2", "mswiki-pages-articles1.xml-p1p400.bz2"])
def test_a_wikipedia_dump_gives_each_article_without_markup(read, name):
    streams = [bz2.compress(piece.encode()) for piece in DUMP]
    (article,), skipped = read(name, b"".join(streams))
    url = "https://ms.wikipedia.org/wiki/Taiping,_Perak"
    assert article == {"id": "1", "text": PROSE, "url": url, "meta": '{"title":"Taiping, Perak"}'}
    assert [row["reason"] for row in skipped] == ["not_article", "not_article", "empty"]
    with pytest.raises(UserError, match="cut short"):
        read(name, b"".join(streams[:-1]), skip_bad_rows=True)


def test_a_dump_that_is_cut_before_its_first_article_is_not_passed_over(tmp_path):
    (tmp_path / "mswiki.xml").write_text(DUMP[0][:100])
    with pytest.raises(UserError, match="cut short"):
        read_all(tmp_path)


def test_wikitext_that_only_looks_like_markup_stays():
    text = "[[Star Trek: Voyager]] dan [[:Kategori:Filem|filem]]: 3 < 5, https://example.my <math>x^2</math>"
    assert Wiki().prose(text) == "Star Trek: Voyager dan filem: 3 < 5, https://example.my $x^2$"


def test_wikiextractor_s_output_in_both_forms(read):
    head = '<doc id="7" url="https://ms.wikipedia.org/wiki?curid=7" title="A &amp; &quot;B&quot;">\nA &amp; "B"\n\n'
    (document,), _ = read("wiki_00", f"{head}Satu &lt; dua.\nTiga.\n\n</doc>\n")
    assert (document["id"], document["text"]) == ("7", "Satu < dua.\nTiga.")
    assert json.loads(document["meta"]) == {"title": 'A & "B"'}
    assert read("wiki_01.bz2", bz2.compress(jsonl(ROWS).encode())) == [ROWS, []]
    with pytest.raises(UserError, match="never closed"):
        read("wiki_02", f"{head}Satu")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    ("value", "text_field", "expected"),
    [
        ({"content": ["Satu.", "Dua."]}, None, ["Satu.\n\nDua."]),
        ({"url": "u", "content": ["Satu.", None, " ", "Dua."], "tags": ["a"]}, None, ["Satu.\n\nDua."]),
        ({"tajuk": ["a", "b"], "konten": ["Satu.", "Dua."]}, None, ["Satu.", "Dua."]),
        ({"tajuk": ["a", "b"], "konten": ["Satu.", "Dua."]}, ["tajuk", "konten"], ["a\n\nSatu.", "b\n\nDua."]),
        ({"original": {"summary": "Satu."}}, "original.summary", ["Satu."]),
        ({"title": "T", "body": {"paragraphs": ["a", "b"]}}, ["title", "body.paragraphs"], ["T\n\na\n\nb"]),
        ({"posts": [{"by": "x", "said": "a"}, {"said": "b"}]}, "posts.said", ["a\n\nb"]),
        ({"a.b": "Satu."}, "a.b", ["Satu."]),
    ],
)
def test_text_in_lists_columns_and_paths(read, name, value, text_field, expected):
    assert texts(read(name, json.dumps(value), text_field=text_field)) == expected


def test_a_text_file_needs_none_of_the_fields_that_its_source_s_rows_have(read):
    assert texts(read("a.txt", "Satu.\n", id_field="n", text_field=["title", "body"])) == ["Satu.\n"]


def test_rows_whose_lists_are_equally_long_are_not_columns(read):
    row = {"tags": ["a", "b"], "content": ["Satu.", "Dua."]}
    for name, content in {"a.jsonl": jsonl([row] * 2), "a.json": json.dumps(row, indent=1) * 2}.items():
        assert texts(read(name, content)) == ["Satu.\n\nDua."] * 2


def test_a_row_may_lack_one_field_of_several_but_a_misspelled_one_is_refused(read):
    content = jsonl([{"body": {"text": "a", "by": "x"}}, {"title": "T", "body": {"text": "b"}}])
    documents, _ = read("a.jsonl", content, text_field=["title", "body.text"])
    assert [row["text"] for row in documents] == ["a", "T\n\nb"]
    assert json.loads(documents[0]["meta"]) == {"body": {"by": "x"}}
    with pytest.raises(UserError, match=r"no field 'body\.txt'"):
        read("a.jsonl", content, text_field=["title", "body.txt"], skip_bad_rows=True)


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Apa khabar?"}, {"from": "gpt", "value": "Baik."}]},
        {"instruction": "Apa khabar?", "input": "", "output": "Baik."},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]},
        TURNS,
    ],
)
def test_every_shape_of_chat_is_one_document(read, row):
    documents, _ = read("a.jsonl", jsonl([{"text": "Satu."}, row]))
    assert (documents[1]["text"], documents[1]["messages"]) == ("Apa khabar?\n\nBaik.", TURNS)


def test_a_turn_with_null_content_does_not_end_the_chat(read):
    turns = [TURNS[0], {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}, TURNS[1]]
    (document,), _ = read("a.jsonl", jsonl([{"messages": turns}]))
    assert [turn["content"] for turn in document["messages"]] == ["Apa khabar?", "", "Baik."]


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("x.json.nested", jsonl(ROWS), "jsonl"),
        ("x.txt", json.dumps(ROWS, indent=1), "json"),
        ("x", jsonl([{"text": "x" * 100_000}, {"text": "y"}]), "jsonl"),
        ("x", '["satu", "dua"]', "json"),
        ("x.dump", "".join(DUMP), "mediawiki"),
    ],
    ids=lambda value: value[:9],
)
def test_rows_under_another_name_are_refused_until_their_format_is_set(tmp_path, name, content, format):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"`format: {format}`"):
        read_all(tmp_path, skip_bad_rows=True)
    assert not any('"text"' in text or "[[" in text for text in texts(read_all(tmp_path, format=format)))
    assert texts(read_all(tmp_path, format="text")) == [content]


def test_an_article_a_line_gets_a_warning(read, capsys):
    content = "".join(f"Berita nombor {number}.\n" for number in range(2800))
    assert len(read("berita", content)[0]) == 1 and "`format: lines`" in capsys.readouterr().err
    assert len(read("berita", content, format="lines")[0]) == 2800 and not capsys.readouterr().err


def packed(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a.txt", "satu")
    else:
        with tarfile.open(fileobj=file, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("a.rtf", rb"{\rtf1\ansi Satu}", "pandoc"),
        ("a.txt", rb"{\rtf1\ansi Satu}", "RTF"),
        ("a.xlsx", packed("zip"), "CSV"),
        ("a.docx", packed("zip"), "pandoc"),
        ("a.zip", packed("zip"), "unzip"),
        ("a.tar.gz", gzip.compress(packed("tar")), "tar -xf"),
        ("a", packed("tar"), "tar -xf"),
        ("a.jsonl", gzip.compress(b"{}"), r"add \.gz"),
        ("a.jsonl", jsonl(ROWS).encode("utf-16-le"), "`encoding: utf-16-le`"),
        ("a.html", "<p>Satu</p>", "mallam scrape"),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nSatu\n", "subtitles.*`format: text`"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\nSatu\n", "subtitles.*`format: text`"),
        ("a.mhtml", "MIME-Version: 1.0\n\n<p>Satu=20dua</p>", "save it as HTML"),
        ("a.xml", "<rss></rss>", "not a MediaWiki dump"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_other_files_are_refused_with_their_remedy(read, name, content, remedy):
    with pytest.raises(UserError, match=remedy) as refusal:
        read(name, content)
    assert "skip_bad_rows" not in str(refusal.value)


def test_a_document_left_out_of_a_folder_is_named(tmp_path, capsys):
    (tmp_path / "a.docx").write_bytes(packed("zip"))
    assert read_all(tmp_path)[1][0]["reason"] == "not_text"
    assert "a.docx is not read" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.parquet", "a.jsonl.gz", "a.csv", "a.xml.bz2"])
def test_a_git_lfs_pointer_is_refused_as_one(tmp_path, name):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    with pytest.raises(UserError, match="git lfs pull"):
        read_all(tmp_path, skip_bad_rows=True)


@pytest.mark.parametrize(("suffix", "length"), [("json", 1), ("jsonl", 10_000), ("csv", 1)])
def test_many_small_files_share_a_block(tmp_path, suffix, length):
    for number in range(40):
        text = "" if number == 7 else f"{number:04}" * length
        (tmp_path / f"{number:02}.{suffix}").write_text(
            f"n,text\n1,{text}" if suffix == "csv" else jsonl([{"text": text}])
        )
    (block,) = blocks(find_files([tmp_path]), "s", ReadOptions())
    rows = block.read()
    assert rows.documents["id"].to_pylist() == [f"{number:02}:1" for number in range(40) if number != 7]
    assert list(rows.skipped_at) == [7]


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("excel.txt", "url\tteks\r\nu\tSatu.\r\n".encode("utf-16"), "`format: csv`"),
        ("news.csv.bak", b'"id","content"\n1,Satu.\n', "`format: csv`"),
        ("news.json.nested", json.dumps({"data": ROWS}, indent=2).encode(), "`format: json`"),
        ("printed.txt", b"{'url': 'u', 'text': 'Satu.'}\n", "json.dumps"),
        ("berita", b"<!-- cached -->\n<!DOCTYPE html><p>Satu.", "add .html"),
        ("view.aspx?id=3", b"<html lang=ms><p>Satu.", "add .html"),
        ("wide.txt", "Satu dua.".encode("utf-16-le"), "utf-16-le"),
        ("news.jsonl.gz?download=true", gzip.compress(b'{"text": "Satu."}\n'), "add .gz"),
        ("download", b"%PDF-1.7\n", "add .pdf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misnamed_file_in_a_folder_is_neither_kept_raw_nor_passed_over(tmp_path, name, content, remedy):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=remedy):
        texts_in(tmp_path)


def texts_in(folder):
    return [text for block in blocks(find_files([folder]), "s") for text in block.read().documents["text"].to_pylist()]


def test_a_query_in_a_name_does_not_hide_its_suffix(tmp_path):
    names = {"a.csv?download=true": ".csv", "b.css?ver=5.8.1": ".css", "c.php?id=3.html": ".html", "d?.txt": ".txt"}
    for name in names:
        (tmp_path / name).touch()
    assert {file.path.name: file.suffix for file in find_files([tmp_path])} == names


@pytest.mark.parametrize("name", ["fetch.ipynb", "data-00000-of-00001.arrow", "news.sqlite"])
def test_a_notebook_or_a_binary_table_beside_the_text_is_left_out_with_a_warning(tmp_path, capsys, name):
    (tmp_path / "a.txt").write_text("Teks, isi, makna")
    (tmp_path / "logo.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    (tmp_path / name).write_text('{\n "cells": []\n}')
    assert texts_in(tmp_path) == ["Teks, isi, makna"]
    assert f"{name} is not read" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "is_code"), [("corpus.txt", False), ("wiki.xml", False), ("LICENSE", True)])
def test_a_script_does_not_make_the_corpus_beside_it_code(tmp_path, name, is_code):
    (tmp_path / "fetch.py").write_text("import requests\n")
    (tmp_path / name).write_text("Satu dua tiga. " * 100)
    assert {file.among_code for file in find_files([tmp_path])} == {is_code}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (json.dumps(ROWS), "only once"),
        ([json.dumps(row) for row in ROWS], "only once"),
        ({"url": ["a", "b", "c"], "text": ["Satu.", "Dua."]}, "3 URLs and 2 texts"),
        ([{"site": "x", "url": ["a", "b"], "text": ["Satu.", "Dua."]}], "2 URLs and 2 texts"),
    ],
)
def test_rows_that_were_saved_wrongly_do_not_become_one_text(tmp_path, value, cause):
    (tmp_path / "a.json").write_text(json.dumps(value))
    with pytest.raises(UserError, match=cause):
        texts_in(tmp_path)


def test_a_list_of_paragraphs_in_a_cell_and_an_appended_table_in_another_order(tmp_path):
    (tmp_path / "a.csv").write_text(
        "url,text\nu,\"['Satu.', 'Dua\\xa0kali.']\"\nu,[]\ntext,url\nTiga.,u\n['Empat'] [1],u\n"
    )
    assert texts_in(tmp_path) == ["Satu.\n\nDua\xa0kali.", "Tiga.", "['Empat'] [1]"]


def test_a_nested_list_item_has_one_mark():
    assert Wiki().prose("# Satu\n## Dua") == "- Satu\n- Dua"
