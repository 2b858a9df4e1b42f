"""`mallam dedup FILE... --out` and the function behind it."""

import errno
import gzip
import json
import os
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from mallam import sinks
from mallam.dedup import dedup
from mallam.dedup.duplicates import inputs, search
from mallam.errors import UserError
from tests.conftest import MALLAM

from .support import brute_force, families, read_rows, removals, text, write_texts

ODD_ROWS = [
    b'{ "Tag":[1.50,{"a":1e3}], "teks":"satu \\u0064ua", "id": 7 }\n',
    b'{"teks": "SATU DUA!", "id": 8, "Tag": 2}\n',
    '{"teks":"tiga\u2028empat","big":123456789012345678901234567890}\n'.encode(),
]


def test_kept_lines_come_out_as_they_went_in(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(b"".join(ODD_ROWS))
    command = [*MALLAM, "dedup", "in.jsonl", "--out", "new/kept.jsonl"]
    assert "Kept 2 of 3" in subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert (tmp_path / "new/kept.jsonl").read_bytes() == ODD_ROWS[0] + ODD_ROWS[2]
    assert read_rows(tmp_path / "new/kept.dropped.jsonl") == [
        {"id": 8, "text": "SATU DUA!", "source": "in", "Tag": 2}
        | {"reason": "near_duplicate", "kept_source": "in", "kept_id": "7", "similarity": 1}
    ]
    assert sorted(os.listdir(tmp_path / "new")) == ["kept.dropped.jsonl", "kept.jsonl"]


CLEAN = '{"text": "café satu"}\n{"text": "dua"}\n{"text": "Café, satu"}\n{"text": "tiga"}\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\n\n \n").encode(),
        CLEAN.replace("{", "\ufeff{").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        gzip.compress(CLEAN.encode()),
    ],
    ids=["clean", "unended", "crlf", "blanks", "joined boms", "bom", "utf-16", "cp1252", "gzip"],
)
def test_an_untidy_file_gives_the_result_of_a_clean_one(tmp_path, content):
    (path := tmp_path / ("in.jsonl.gz" if content.startswith(b"\x1f") else "in.jsonl")).write_bytes(content)
    result = dedup(path, tmp_path / "kept.jsonl")
    assert result.out.read_bytes() == CLEAN.replace('{"text": "Café, satu"}\n', "").encode()
    assert [(row["id"], row["kept_id"]) for row in read_rows(result.dropped_out)] == [("in:3", "in:1")]


def test_the_lines_of_many_small_files_are_copied_as_they_are(tmp_path):
    (tmp_path / "in").mkdir()
    lines = [f'{{"n": 1.0, "text": "berita {number % 39}"}}\n' for number in range(40)]
    for number, line in enumerate(lines):
        (tmp_path / f"in/{number:02}.jsonl").write_text(line + '{"text": null}')
    result = dedup(tmp_path / "in", tmp_path / "kept.jsonl")
    assert result.out.read_text() == "".join(lines[:39])
    assert [row["id"] for row in read_rows(result.dropped_out) if row["reason"] != "empty"] == ["39:1"]


def test_a_later_rows_own_text_field_is_the_one_compared(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"content":"iklan"}\n{"content":"iklan","text":"berita penting"}\n')
    assert dedup(tmp_path / "in.jsonl", tmp_path / "kept.jsonl").kept == 2


def test_rows_that_are_bare_strings_stay_so(tmp_path):
    (tmp_path / "in.jsonl").write_text('"ya"\n"tak"\n"ya"\n')
    assert dedup(tmp_path / "in.jsonl", tmp_path / "kept.jsonl").out.read_text() == '"ya"\n"tak"\n'


def test_empty_and_skipped_rows_are_counted_and_shift_nothing(tmp_path, cli):
    source, out = tmp_path / "in.jsonl", tmp_path / "kept.jsonl"
    source.write_text('{"text":null}\n{"text":"ya"}\n{"text":\n{"text":"Ya"}\n{"text":""}\n{"text":"tak"}\n')
    assert "in.jsonl, line 3" in cli("dedup", source, "--out", out, status=2).stderr
    assert os.listdir(tmp_path) == ["in.jsonl"]
    result = dedup(source, out, skip_bad_rows=True)
    assert out.read_text() == '{"text":"ya"}\n{"text":"tak"}\n'
    assert result.sources["in"].dropped == {"bad_row": 1, "empty": 2, "near_duplicate": 1}
    assert (result.received, result.kept, result.sources["in"].kept_bytes) == (6, 2, 5)
    assert sorted(row["id"] for row in read_rows(result.dropped_out)) == ["in:1", "in:3", "in:4", "in:5"]


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("cut.jsonl", '{"text":"a"}\n{"text":"中'.encode()[:-1], "cut.jsonl, line 2"),
        ("cut.jsonl.gz", gzip.compress(CLEAN.encode() * 100)[:-20], "cut.jsonl.gz"),
    ],
)
def test_a_cut_file_is_named_and_the_last_output_is_spared(tmp_path, cli, name, content, place):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "kept.jsonl").write_text("earlier")
    (tmp_path / "kept.dropped.jsonl").touch()
    assert place in cli("dedup", tmp_path / name, "--out", tmp_path / "kept.jsonl", status=2).stderr
    assert (tmp_path / "kept.jsonl").read_text() == "earlier"


def test_two_sources_may_use_one_id(tmp_path):
    (tmp_path / "b").mkdir()
    files = [write_texts(tmp_path / "a.jsonl", ["satu"]), write_texts(tmp_path / "b/a.jsonl", ["dua", "dua", "satu"])]
    result = dedup([*files, files[0]], tmp_path / "kept.jsonl")
    assert read_rows(result.out) == [{"id": "0", "text": "satu"}, {"id": "0", "text": "dua"}]
    keepers = [(row["kept_source"], row["kept_id"]) for row in read_rows(result.dropped_out)]
    assert keepers == [("a_2", "0"), ("a", "0")]


@pytest.mark.parametrize("command", ["clean", "dedup"])
def test_a_file_and_a_folder_of_one_name_are_both_read(tmp_path, cli, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "news").mkdir()
    write_texts(tmp_path / "news.jsonl", ["satu dua tiga"])
    write_texts(tmp_path / "news/later.jsonl", ["empat lima enam"])
    cli(command, "news.jsonl", "news", "--out", "kept.jsonl")
    assert [row["text"] for row in read_rows(tmp_path / "kept.jsonl")] == ["satu dua tiga", "empat lima enam"]


def test_scope_source_compares_within_each_file(tmp_path, cli):
    files = [write_texts(tmp_path / f"{name}.jsonl", ["ya", "Ya", "ya"]) for name in "ab"]
    cli("dedup", *files, "--out", tmp_path / "kept.jsonl", "--scope", "source")
    assert [row["kept_source"] for row in read_rows(tmp_path / "kept.dropped.jsonl")] == ["a", "a", "b", "b"]


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet"])
def test_mixed_formats_in_and_each_format_out(tmp_path, suffix):
    pq.write_table(pa.table({"text": ["satu", "dua", "Satu"], "year": [1, 2, 3]}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("text,place\ndua,Ipoh\ntiga,Muar\n")
    (tmp_path / "c.jsonl").write_text('{"text":"tiga!"}\n{"text":"empat","year":4}\n')
    (tmp_path / "d.jsonl").touch()
    result = dedup(sorted(tmp_path.iterdir()), tmp_path / f"kept{suffix}")

    def rows(path):
        if suffix == ".parquet":
            return pq.read_table(path).to_pylist()
        with {".gz": gzip.open, ".zst": zstandard.open}.get(path.suffix, open)(path, "rt") as lines:
            return [json.loads(line) for line in lines]

    kept = [(row["text"], row.get("year"), row.get("place")) for row in rows(result.out)]
    assert kept == [("satu", 1, None), ("dua", 2, None), ("tiga", None, "Muar"), ("empat", 4, None)]
    assert [row["kept_id"] for row in rows(result.dropped_out)] == ["a:1", "a:2", "b:2"]


def test_how_the_work_is_cut_changes_no_byte(tmp_path, rng, tiny_tasks):
    texts = families(rng, 700)
    assert removals(tmp_path, texts, workers=1) == brute_force(texts, 0.95)
    whole = [(tmp_path / name).read_bytes() for name in ("kept.jsonl", "kept.dropped.jsonl")]
    tiny_tasks()
    for workers in (1, 2):
        result = dedup(tmp_path / "in.jsonl", tmp_path / "again.jsonl", workers=workers)
        assert [result.out.read_bytes(), result.dropped_out.read_bytes()] == whole


def test_overflowing_buckets_are_also_independent_of_the_cut(tmp_path, rng, tiny_tasks):
    template = text(rng, 60)
    texts = [f"{template} {text(rng, rng.randint(1, 3))}" for _ in range(300)]
    whole = removals(tmp_path, texts, bucket_size=4, workers=1)
    tiny_tasks()
    assert removals(tmp_path, texts, bucket_size=4, workers=2) == whole


def test_only_candidates_are_read_again(tmp_path, rng):
    texts = [text(rng, 100) for _ in range(500)]
    source = write_texts(tmp_path / "in.jsonl", [*texts, *texts[:100], texts[0] + " x"])
    assert 1400 < dedup(source, tmp_path / "kept.jsonl").bytes_read_again < 4000


def test_after_a_full_disk_only_damaged_signatures_are_made_again(tmp_path, rng, cli, tiny_tasks, monkeypatch):
    tiny_tasks()
    texts = families(rng, 300)
    source, out = write_texts(tmp_path / "in.jsonl", texts), tmp_path / "kept.jsonl"

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sinks, "_append", full)
        assert "No room is left" in cli("dedup", source, "--out", out, status=1).stderr
    assert not out.exists()
    first, second, *others = tmp_path.glob(".kept.jsonl.work/.signatures/*")
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.write_bytes(b"")
    signed, read = [], inputs.KeyedPiece.documents
    monkeypatch.setattr(inputs.KeyedPiece, "documents", lambda piece: signed.append(piece) or read(piece))
    assert dedup(source, out).kept == len(texts) - len(brute_force(texts, 0.95))
    assert len(signed) == 2 < len(others)


def test_an_input_that_changes_meanwhile_is_refused(tmp_path, monkeypatch):
    source, find = write_texts(tmp_path / "in.jsonl", ["satu", "dua"]), search.find_duplicates
    monkeypatch.setattr(
        search, "find_duplicates", lambda *given: write_texts(source, ["dua", "satu", "tiga"]) and find(*given)
    )
    with pytest.raises(UserError, match="changed while it was being read"):
        dedup(source, tmp_path / "kept.jsonl")
    assert os.listdir(tmp_path) == ["in.jsonl"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.jsonl", "--out", "in.jsonl"], "would overwrite the input"),
        (["in.jsonl", "--out", "kept.txt"], "end the name with"),
        (["none.jsonl", "--out", "kept.jsonl"], "none.jsonl does not exist"),
        (["in.jsonl", "--out", "kept.jsonl", "--threshold", "95"], "threshold"),
        (["in.jsonl", "--out", "kept.jsonl", "--scope", "each"], "scope"),
        (["in.jsonl", "--out", "kept.jsonl", "--set", "dedup.ngram=3"], "--set changes a run file"),
        (["in.jsonl"], "--out"),
    ],
)
def test_a_wrong_command_is_refused_before_any_work(tmp_path, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_texts(tmp_path / "in.jsonl", ["ya"])
    assert message in cli("dedup", *arguments, status=2).stderr
    assert os.listdir(tmp_path) == ["in.jsonl"]
