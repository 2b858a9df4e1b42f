"""Files that could be taken for something else."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mallam.errors import UserError
from mallam.readers import ReadOptions, blocks, find_files, mostly_code, to_messages

from .test_readers import ROWS, jsonl, parquet, read_all, spreadsheet

TURNS = [{"role": "user", "content": "Apa khabar?"}, {"role": "assistant", "content": "Baik."}]


def texts(result):
    return [row["text"] for row in result[0]]


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ([{"content": "a"}, {"content": "b", "text": "c"}], ("a:2", "c")),
        ([{"text": "a"}, {"text": "b", "ID": "x"}], ("x", "b")),
        ([{"text": "a"}, {"text": "", "messages": TURNS[:1]}], ("a:2", "Apa khabar?")),
    ],
)
@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_a_row_means_the_same_whatever_row_opens_its_block(read, rows, last, block_bytes):
    document = read("a.jsonl", jsonl(rows), block_bytes, full=False)[0][-1]
    assert (document["id"], document["text"]) == last


def test_a_value_that_looks_like_a_heading_is_not_the_header(read):
    assert texts(read("a.csv", ",text,type\n0,satu,article\n1,dua,berita\n")) == ["satu", "dua"]
    for rows in ("n,mesej,jenis\n1,satu,text\n2,dua,gambar\n", "mesej,jenis\nsatu,text\ndua,text\n"):
        with pytest.raises(UserError, match=r"line 2: it has no field 'text'.*'mesej'"):
            read("a.csv", rows)


@pytest.mark.parametrize("header", ["id, text", '"id", "text"'])
def test_a_space_after_each_separator_of_the_header_is_part_of_the_separator(read, header):
    assert texts(read("a.csv", f'{header}\n1, "satu, dua"\n2, tiga\n')) == ["satu, dua", "tiga"]
    assert texts(read("a.csv", "id,text\n1,    return 1\n")) == ["    return 1"]


def test_a_tsv_s_quotes_are_syntax_unless_its_format_says_otherwise(read):
    with pytest.raises(UserError, match=r"line 2: .*`format: unquoted_tsv`"):
        read("a.tsv", 'id\ttext\n1\t"Ya," katanya\n')
    assert texts(read("a.tsv", 'id\ttext\n1\t"Ya\n2\ttak"\n', format="unquoted_tsv")) == ['"Ya', 'tak"']
    long = "satu\n" + "x" * 300_000 + "\ndua"
    assert texts(read("a.tsv", spreadsheet([{"id": "1", "text": long}], "\t"))) == [long]
    assert texts(read("a.tsv", spreadsheet([{"text": "satu\n" * 60_000}], "\t"))) == ["satu\n" * 60_000]
    with pytest.raises(UserError, match="line 2"):
        read("a.tsv", 'id\ttext\n1\t"terputus')


def test_tables_beside_their_script_and_numbered_pieces_are_still_tables(tmp_path, capsys):
    files = {"a.csv": spreadsheet(ROWS), "b.json": json.dumps(ROWS), "c.jsonl.1": jsonl(ROWS)}
    files |= {"fetch.py": "x = 1"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode())
    _, skipped = result = read_all(tmp_path)
    assert texts(result) == [row["text"] for row in ROWS] * 3
    assert [row["reason"] for row in skipped] == ["not_text"] and "fetch.py is not read" in capsys.readouterr().err
    assert texts(read_all(tmp_path / "fetch.py")) == ["x = 1"]


@pytest.mark.parametrize(("name", "rows"), [("a.jsonl", [TURNS, TURNS]), ("a.json", [{"conversation": TURNS}])])
def test_a_chat_s_turns_are_not_rows(tmp_path, name, rows):
    (tmp_path / name).write_text(jsonl(rows))
    (block,) = blocks(find_files([tmp_path / name]), "s")
    assert [to_messages(entry.record()) for entry in block.entries()] == [TURNS] * len(rows)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("value", "whole", "rows"),
    [
        ({"content": "Arkib", "data": [{"text": "a"}, {"text": "b"}]}, "Arkib", ["a", "b"]),
        ({"data": [{"content": "a"}], "content": "Arkib"}, "Arkib", ["a"]),
        ({"laman": "x", "tajuk": ["A", "B"], "konten": ["a", "b"]}, "a\n\nb", ["a", "b"]),
        ([turn | {"chat_id": 1} for turn in TURNS], "Apa khabar?\n\nBaik.", ["Apa khabar?", "Baik."]),
    ],
)
def test_json_that_could_be_one_document_or_a_table_needs_its_format(read, value, whole, rows, indent):
    content = json.dumps(value, indent=indent)
    with pytest.raises(UserError, match=r"a\.json, line \d.*`format: jsonl`.*`format: json_table`"):
        read("a.json", content)
    assert texts(read("a.json", content, format="jsonl")) == [whole]
    assert texts(read("a.json", content, format="json_table")) == rows


def test_columns_beside_a_single_value_are_noticed_when_all_are_the_text(read):
    content = json.dumps({"laman": "x", "tajuk": ["A", "B"], "berita": ["a", "b"]})
    with pytest.raises(UserError, match="`format: json_table`"):
        read("a.json", content, text_field=["tajuk", "berita"])
    assert texts(read("a.json", content, text_field=["tajuk", "berita"], format="json_table")) == ["A\n\na", "B\n\nb"]


def test_a_document_may_carry_lists_that_are_not_rows(read):
    page = {"content": "a", "images": [{"src": "x"}], "tags": []}
    assert texts(read("a.json", json.dumps(page))) == ["a"]
    page["comments"] = [{"content": "b"}]
    assert texts(read("a.jsonl", jsonl([page, page]))) == ["a", "a"]
    assert texts(read("a.json", json.dumps(page), text_field=["content", "comments.content"])) == ["a\n\nb"]


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_of_turns_is_one_chat_but_one_of_speeches_is_rows(read, indent):
    assert [row["messages"] for row in read("a.json", json.dumps(TURNS, indent=indent))[0]] == [TURNS]
    speeches = [{"role": "Menteri", "content": "a"}, {"role": "Speaker", "content": "b"}]
    assert texts(read("a.json", json.dumps(speeches, indent=indent))) == ["a", "b"]


def test_a_stray_quote_does_not_join_a_tsv_s_rows(read):
    content = 'id\ttext\n1\t"Ya\n2\tentah\n3\ttak"\n'
    with pytest.raises(UserError, match=r"lines 2 to 4.*`format: unquoted_tsv`.*`format: csv`"):
        read("a.tsv", content)
    assert texts(read("a.tsv", content, format="csv")) == ["Ya\n2\tentah\n3\ttak"]


@pytest.mark.parametrize("empty", [None, ""])
@pytest.mark.parametrize(("name", "form"), [("a.jsonl", jsonl), ("a.parquet", parquet), ("a.csv", spreadsheet)])
def test_an_empty_text_does_not_hide_a_filled_content(read, name, form, empty):
    content = form([{"text": "a", "content": empty}, {"text": empty, "content": "b"}])
    with pytest.raises(UserError, match=r"'text' is empty but 'content' is not.*`text_field`"):
        read(name, content, full=False)
    assert texts(read(name, content, text_field=["text", "content"])) == ["a", "b"]
    assert texts(read(name, content, text_field="text")) == ["a"]


def test_lone_surrogates_in_a_cell_s_chat(read):
    assert to_messages({"messages": '[{"role": "user", "content": "\\ud83d"}]'})[0]["content"] == "\ufffd"


@pytest.mark.parametrize("options", [{"format": "lines"}, {"encoding": "gbk"}])
def test_a_picture_in_a_folder_is_counted_whatever_the_options(tmp_path, options):
    (tmp_path / "a.txt").write_text("satu")
    (tmp_path / "b.png").write_bytes(b"\x89PNG\r\n\0\xff\xff")
    documents, skipped = read_all(tmp_path, **options)
    assert ([row["text"] for row in documents], [row["reason"] for row in skipped]) == (["satu"], ["not_text"])


def test_a_broken_link_to_a_table_is_not_passed_over(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(ROWS))
    (tmp_path / "b.jsonl").symlink_to("unmounted/b.jsonl")
    with pytest.raises(UserError, match=r"b\.jsonl is a link"):
        find_files([tmp_path])


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~lama.jsonl").write_text(jsonl(ROWS))
    assert read_all("~lama.jsonl") == [ROWS, []]


def test_odd_values_get_a_message(read, tmp_path):
    with pytest.raises(UserError, match="row 1"):
        read("a.json", '[{"text": "a", "n": ' + "1" * 5000 + "}]")
    with pytest.raises(ValueError, match="no encoding has that name"):
        ReadOptions(encoding="base64")
    far = pa.array([2**30], pa.int32()).cast(pa.date32())
    for table, cause in (
        (pa.table([["a"], ["b"]], names=["text", "text"]), "two columns"),
        (pa.table({"text": ["a"], "day": far}), "rows 1 to 1"),
    ):
        pq.write_table(table, tmp_path / "a.parquet")
        with pytest.raises(UserError, match=cause):
            read_all(tmp_path / "a.parquet")


def test_parquet_keeps_to_the_block_size_and_the_limit(tmp_path, monkeypatch):
    rows = [{"id": datetime.date(2026, 1, day), "text": f"{day:02}" * 5000} for day in range(1, 21)]
    pq.write_table(pa.Table.from_pylist([*rows, {"text": "x" * 50_000}]), path := tmp_path / "a.parquet")
    assert max(block.size for block in blocks(find_files([path]), "s", block_bytes=20_000)) < 100_000
    monkeypatch.setattr("mallam.readers.parquet.MAX_ROW_BYTES", 40_000)
    documents, skipped = read_all(path, skip_bad_rows=True)
    assert (len(documents), documents[0]["id"], skipped[0]["reason"]) == (20, "2026-01-01", "bad_row")


def test_files_of_one_name_give_their_rows_different_ids(tmp_path):
    for name in ("all/2023/news.jsonl", "all/2024/news.jsonl", "all/news.jsonl", "more/news.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"text": "satu"}\n')
    (tmp_path / "all/news.csv").write_text("text\ndua\n")
    files = find_files([tmp_path / "all", tmp_path / "more/news.jsonl"])
    ids = [id for block in blocks(files, "s") for id in block.read().documents["id"].to_pylist()]
    assert ids == ["2023/news:1", "2024/news:1", "news:1", "news (2):1", "news (3):1"]


@pytest.mark.parametrize(
    ("sizes", "is_code"),
    [
        ({"fetch.py": 500, "news.jsonl": 50_000}, False),
        ({"fetch.py": 500, "news.csv.gz": 50_000}, False),
        ({"app.py": 5000, "example.csv": 100}, True),
        ({"app.js": 500, "package-lock.json": 50_000}, True),
        ({"app.js": 500, "index.html": 100}, False),
        ({"a.php": 500, "b.php": 500, "fetch.py": 100}, False),
    ],
)
def test_a_corpus_beside_its_script_is_not_code(tmp_path, sizes, is_code):
    for name, size in sizes.items():
        (tmp_path / name).write_text("x" * size)
    assert mostly_code(find_files([tmp_path])) == is_code
