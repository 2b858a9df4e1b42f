import bz2
import csv
import gzip
import io
import json
import lzma
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.errors import UserError
from mallam.readers import ReadOptions, blocks, find_files, formats, source_name

TEXTS = ['Kata dia, "baik";\nesok\tjumpa – café', "ڤڠاجين جاوي", "தமிழ் மொழி", "中文\u2028文本", "    return x"]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def jsonl(rows, end="\n", ascii=False):
    return "".join(json.dumps(row, ensure_ascii=ascii) + end for row in rows)


def spreadsheet(rows, delimiter=",", above=""):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([list(rows[0]), *(row.values() for row in rows)])
    return above + file.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def read_all(path, block_bytes=1 << 20, full=True, **options):
    pieces = blocks(find_files([path], portable=True), "s", ReadOptions(**options), block_bytes)
    rows = [pickle.loads(pickle.dumps(block)).read(full) for block in pieces]
    tables = ([row.documents for row in rows], [row.skipped for row in rows])
    return [
        [{k: v for k, v in row.items() if v is not None and k != "source"} for t in each for row in t.to_pylist()]
        for each in tables
    ]


def renamed(name):
    return [{"id": row["id"], name: row["text"]} for row in ROWS]


FORMS = {
    "plain.jsonl": jsonl(ROWS),
    "escaped.jsonl": jsonl(ROWS, ascii=True),
    "bom.jsonl": "\ufeff" + jsonl(ROWS),
    "joined.jsonl": "\ufeff" + jsonl(ROWS[:2]) + "\ufeff" + jsonl(ROWS[2:]),
    "crlf.jsonl": jsonl(ROWS, "\r\n"),
    "mac.jsonl": jsonl(ROWS, "\r"),
    "blank.jsonl": "\n" + jsonl(ROWS, "\n \n"),
    "unended.jsonl": jsonl(ROWS).rstrip("\n"),
    "wide.jsonl": jsonl(ROWS).encode("utf-16"),
    "joined.csv": "\ufeff" + spreadsheet(ROWS[:2]) + "\ufeff" + spreadsheet(ROWS[2:]),
    "dated.csv": spreadsheet(ROWS, above="Dieksport,2026-01-02\r\n"),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS[:2]).encode()) + gzip.compress(jsonl(ROWS[2:]).encode()),
    "a.jsonl.zst": zstandard.compress(jsonl(ROWS[:2]).encode()) + zstandard.compress(jsonl(ROWS[2:]).encode()),
    "a.jsonl.bz2": bz2.compress(jsonl(ROWS).encode()),
    "A.JSONL.XZ": lzma.compress(jsonl(ROWS).encode()),
    "a.jl": jsonl(ROWS),
    "a.jsonlines": jsonl(ROWS),
    "a.json-00001-of-00002.gz": gzip.compress(jsonl(ROWS).encode()),
    "wide_32.jsonl": jsonl(ROWS).encode("utf-32"),
    "columns.json": json.dumps({"id": [row["id"] for row in ROWS], "konten": TEXTS}),
    "pandas.json": json.dumps({key: {row["id"]: row[key] for row in ROWS} for key in ("id", "text")}),
    "pandas_index.json": json.dumps({row["id"]: row for row in ROWS}, indent=1),
    "pandas_split.json": json.dumps({"columns": ["id", "text"], "data": [list(row.values()) for row in ROWS]}),
    "lines.json": jsonl(ROWS),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "pretty.jsonl": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"count": 5, "data": ROWS}),
    "upper.jsonl": jsonl(renamed("Text")),
    "teks.jsonl": jsonl(renamed("teks")),
    "drifting.jsonl": jsonl(ROWS[:2] + renamed("content")[2:]),
    "comma.csv": spreadsheet(ROWS),
    "semicolon.csv": "\ufeff" + spreadsheet(renamed(" BODY "), ";", "Senarai teks, 2026;\r\n;\r\n") + ";\r\n",
    "tab.tsv": spreadsheet(ROWS, "\t").encode("utf-16"),
    "a.parquet": parquet(ROWS),
    "content.parquet": parquet(renamed("content")),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("block_bytes", [16, 1 << 20])
def test_every_form_gives_the_same_documents(read, name, block_bytes):
    assert read(name, FORMS[name], block_bytes) == [ROWS, []]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_windows_1252_is_read_and_other_code_pages_are_refused_until_named(read, name):
    def form(text):
        rows = [{"text": text}]
        forms = {"a.jsonl": jsonl(rows), "a.json": f"[{jsonl(rows)}]", "a.csv": spreadsheet(rows), "a.txt": text}
        return forms[name]

    western, chinese = "“Kafé” itu menjual kopi – RM5 secawan…", "马来西亚的语言"
    assert read(name, form(western).encode("cp1252"))[0][0]["text"] == western
    with pytest.raises(UserError, match="encoding"):
        read(name, form(chinese).encode("gbk"))
    assert read(name, form(chinese).encode("gbk"), encoding="gbk")[0][0]["text"] == chinese


@pytest.mark.parametrize(
    "text",
    [
        "Pemain itu dibeli dengan harga £5 juta.",
        "Hak cipta © 2020, luasnya ± 40 hektar.",
        "“CAFÉ” itu dibuka – semalam",
        "L’ÉTÉ\xa0: un café à Paris, très bon",
        "Dia memang naïve. " + "Itu kata orang kampung. " * 30 + "Betulkah?",
    ],
)
def test_excels_windows_1252_is_read_whatever_few_signs_it_has(read, text):
    assert read("a.csv", spreadsheet([{"text": text}]).encode("cp1252"))[0][0]["text"] == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "Itu kata orang kampung. " * 300 + "马来西亚"),
        ("cp1250", "Jutro pójdę na targ, żeby kupić świeży chleb i masło."),
        ("cp1254", "Sabah erkenden çarşıya gittik, ama dükkânların çoğu henüz açılmamıştı."),
        ("cp1250", "Ráno jsme šli na trh, ale většina obchodů byla ještě zavřená."),
    ],
)
def test_another_code_page_does_not_pass_for_windows_1252(read, encoding, text):
    with pytest.raises(UserError, match="`encoding`"):
        read("a.txt", text.encode(encoding))
    assert read("a.txt", text.encode(encoding), encoding=encoding)[0][0]["text"] == text


@pytest.mark.parametrize("half", ["\\ud83d", "\\ude00"])
def test_a_lone_surrogate_becomes_the_replacement_character(read, half):
    assert read("a.jsonl", f'{{"text": "a{half} \\ud83d\\ude00"}}')[0][0]["text"] == "a\ufffd 😀"


def test_bare_strings_and_missing_ids_are_numbered_by_row(read):
    expected = [{"id": "a:1", "text": "ya"}, {"id": "a:2", "text": "tak"}]
    assert read("a.jsonl", '"ya"\n\n"tak"\n', 4)[0] == expected
    assert read("a.jsonl", '{"text":"ya"}\n\n{"text":"tak","id":null}\n')[0] == expected


def test_other_fields_are_carried_whatever_their_types(read):
    rows = [{"id": 7, "text": "a", "n": 1}, {"id": 7, "text": "b", "n": ["x"]}, {"id": 2**70, "text": "c"}]
    documents, _ = read("a.jsonl", jsonl(rows))
    assert [row["id"] for row in documents] == ["7", "7", str(2**70)]
    assert [json.loads(row["meta"]).get("n") for row in documents] == [1, ["x"], None]


def test_null_and_empty_texts_are_counted(read):
    documents, skipped = read("a.jsonl", '{"text":null}\n{"text":""}\n{"text":"ya"}\n{"text":NaN}\n')
    assert [row["id"] for row in documents] == ["a:3"]
    assert [row["reason"] for row in skipped] == ["empty"] * 3


def test_a_chat_gets_its_text_from_its_turns(read):
    turns = [{"role": "user", "content": "Apa khabar?"}, {"role": "assistant", "content": "Baik."}]
    expected = [{"id": "a:1", "text": "Apa khabar?\n\nBaik.", "messages": turns}]
    assert read("a.jsonl", jsonl([{"messages": turns}]))[0] == expected


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"text": "terputus', "not valid JSON"),
        ('{"text": "中文'.encode()[:-1], "cannot be decoded"),
        (b'{"text": "a"} {"text": "b"}', "not valid JSON"),
        (b'{"tajuk": "a"}', "no field 'text'.*'tajuk'"),
        (b'{"body": "a", "content": "b"}', "could be in"),
        (b'{"text": {"a": 1}}', "holds a dict"),
        (b'{"text": "a", "x": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_or_counted(read, bad, cause):
    content = jsonl(ROWS).encode() + b"\n" + bad + b"\n"
    for block_bytes in (30, 1 << 20):
        with pytest.raises(UserError, match=f"a.jsonl, line 7: .*{cause}"):
            read("a.jsonl", content, block_bytes)
    documents, skipped = read("a.jsonl", content, skip_bad_rows=True)
    assert documents == ROWS and [row["reason"] for row in skipped] == ["bad_row"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())[:-12]),
        ("a.jsonl.zst", zstandard.compress(jsonl(ROWS).encode())[:-12]),
        ("a.jsonl.bz2", bz2.compress(jsonl(ROWS).encode())[:-12]),
        ("a.jsonl.xz", lzma.compress(jsonl(ROWS).encode())[:-12]),
        ("a.json", json.dumps(ROWS)[:-1]),
        ("a.csv", spreadsheet(ROWS) + '9,"terputus'),
        ("a.parquet", parquet(ROWS)[:-12]),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_cut_file_is_never_a_success(read, name, content):
    with pytest.raises(UserError, match=rf"{name}.*(line|row) \d"):
        read(name, content, skip_bad_rows=True)


def test_a_row_over_the_limit_costs_that_row_alone(read, monkeypatch):
    monkeypatch.setattr("mallam.readers.json_lines.MAX_ROW_BYTES", 200)
    content = jsonl([*ROWS[:2], {"text": "x" * 5000}, *ROWS[2:]])
    with pytest.raises(UserError, match=r"line 3: .*limit"):
        read("a.jsonl", content, 64)
    documents, skipped = read("a.jsonl", content, 64, skip_bad_rows=True)
    assert documents == ROWS and len(skipped) == 1


def test_spreadsheet_cells_may_be_long(read):
    assert read("a.csv", spreadsheet([{"text": "a,\n" * 200_000}]))[0][0]["text"] == "a,\n" * 200_000
    assert read("a.tsv", 'id\ttext\n1\t"Ya," katanya\n', format="unquoted_tsv")[0] == [
        {"id": "1", "text": '"Ya," katanya'}
    ]
    with pytest.raises(UserError, match="line 2: it has 3 cells"):
        read("a.csv", "id,text\n1,satu,dua\n")


def test_a_text_file_can_be_cut_into_lines_or_paragraphs(read):
    content = "\r\nsatu\r\n  dua\r\n \r\n\r\ntiga"
    assert [row["text"] for row in read("a.txt", content, format="lines")[0]] == ["satu", "  dua", "tiga"]
    assert [row["text"] for row in read("a.txt", content, format="paragraphs")[0]] == ["satu\n  dua", "tiga"]


def test_folders_globs_and_home(tmp_path, monkeypatch):
    folder = tmp_path / "kod [lama] தமிழ்"
    (folder / ".git").mkdir(parents=True)
    for name, content in {
        "a.py": b"x = 1\r\n",
        "b.json": b"{}",
        "c.png": b"\x89PNG\0",
        ".git/d": b"x",
    }.items():
        (folder / name).write_bytes(content)
    documents, skipped = read_all(folder)
    assert documents == [
        {"id": f"{folder.name}/a.py", "text": "x = 1\n"},
        {"id": f"{folder.name}/b.json", "text": "{}"},
    ]
    assert [row["reason"] for row in skipped] == ["not_text"]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert [file.path.name for file in find_files([f"~/{folder.name}/*.py"])] == ["a.py"]
    assert source_name(folder / "*.py") == "kod_lama_தமிழ்"
    with pytest.raises(UserError, match="matches no file"):
        find_files(["~/*.jsonl"])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(min_size=1), min_size=1, max_size=8), st.integers(1, 200), st.booleans())
def test_any_texts_survive_any_cut(tmp_path_factory, texts, block_bytes, full):
    folder = tmp_path_factory.mktemp("any")
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    forms = {"a.jsonl": jsonl(rows).encode(), "a.json": json.dumps(rows).encode(), "a.parquet": parquet(rows)}
    if not any("\r" in text for text in texts):
        forms["a.csv"] = spreadsheet(rows).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_CHUNK", block_bytes)
        for name, content in forms.items():
            (folder / name).write_bytes(content)
            assert read_all(folder / name, block_bytes, full) == [rows, []]
