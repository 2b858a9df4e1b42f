import json
import os
import time

import pyarrow.parquet as pq
import pytest

from mallam.errors import UserError
from mallam.executor import local_executor
from mallam.manifest import Fingerprint
from mallam.readers import blocks, find_files
from mallam.sinks import FileSink, Result
from mallam.stage import Job, Runner

ROWS = [
    {"id": 1, "text": "satu", "source": "akhbar", "year": 2020, "tags": ["a"], "odd": 1},
    {"id": 2, "text": "دوا", "source": "blog", "year": 2021.5, "tags": [], "odd": "x"},
]


def copy(source, out, block_bytes=10):
    def read(block):
        rows = block.read()
        return Result.of(rows.received, rows.documents, rows.skipped)

    files = find_files([source])
    with Runner(FileSink(out, files), local_executor(1)) as runner:
        runner.open("s", Fingerprint())
        runner.write("copy", [Job("s", read, blocks(files, "s", block_bytes=block_bytes))], None)
        runner.commit(["s"])


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".jsonl.zst"])
def test_jsonl_gives_back_every_field(source, tmp_path, suffix):
    copy(source, tmp_path / f"middle{suffix}")
    copy(tmp_path / f"middle{suffix}", tmp_path / "out.jsonl")
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == ROWS


def test_parquet_gives_each_field_a_column_of_one_type(source, tmp_path):
    copy(source, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "id": ["1", "2"],
        "text": ["satu", "دوا"],
        "source": ["s", "s"],
        "input_source": ["akhbar", "blog"],
        "year": [2020.0, 2021.5],
        "tags": [["a"], []],
        "odd": ["1", '"x"'],
    }


@pytest.mark.parametrize("block_bytes", [1, 10_000])
def test_parquet_changes_no_value_wherever_the_blocks_are_cut(source, tmp_path, block_bytes):
    deep = json.loads("[" * 150 + "]" * 150)
    rows = [
        {"text": "a", "input_source": "x", "source": "y", "flag": 1.5, "long": 2**60 + 1, "deep": deep, "of": {}},
        {"text": "b", "flag": True, "long": 0.5, "of": {"n": [1]}},
    ]
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    copy(source, tmp_path / "out.parquet", block_bytes)
    columns = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (columns["flag"], columns["long"]) == (["1.5", "true"], [str(2**60 + 1), "0.5"])
    assert (json.loads(columns["deep"][0]), columns["of"]) == (deep, [{"n": None}, {"n": [1]}])
    assert (columns["input_source"][0], columns["input_input_source"][0]) == ("x", "y")


def test_a_failure_leaves_the_last_output(source, tmp_path):
    copy(source, out := tmp_path / "out.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.glob("*out*")}
    source.write_text('{"text": "tiga"}\n{broken\n')
    with pytest.raises(UserError):
        copy(source, out)
    assert {path: path.read_bytes() for path in tmp_path.glob("*out*")} == before


def test_an_input_is_never_overwritten(source):
    with pytest.raises(UserError, match="would overwrite the input"):
        copy(source, source)
    with pytest.raises(UserError, match="end the name with"):
        copy(source, source.with_suffix(".xlsx"))


@pytest.mark.parametrize("command", ["scrape", "clean", "dedup"])
@pytest.mark.parametrize("name", ["out.jsonl", "out.dropped.jsonl"])
def test_a_file_that_mallam_did_not_make_is_never_overwritten(source, tmp_path, cli, command, name):
    (theirs := tmp_path / name).write_text('{"text": "a week of labelling"}\n')
    assert f"{theirs} exists" in cli(command, source, "--out", tmp_path / "out.jsonl", status=2).stderr
    assert theirs.read_text() == '{"text": "a week of labelling"}\n'


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet"])
def test_an_earlier_result_is_replaced_unless_it_was_edited_since(source, tmp_path, suffix):
    source.write_text(source.read_text() + '{"text": ""}\n')
    for _ in range(2):
        copy(source, out := tmp_path / f"out{suffix}")
    os.utime(out, (time.time() + 600,) * 2)
    with pytest.raises(UserError, match="Delete it, or choose another --out"):
        copy(source, out)
