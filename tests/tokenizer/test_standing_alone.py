"""`mallam tokenizer` and `mallam pack` on a user's own files and folders."""

import json
import shutil

import pytest
from xxhash import xxh3_64_intdigest

from mallam.shards import Encoder, read_catalog
from mallam.tokenizer import train_tokenizer

from .corpus import contents, texts, write_jsonl


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "a.jsonl", texts("ms", 20))
    return folder


def test_outputs_inside_the_input_folder_are_not_read_as_text(data, cli):
    for _ in range(2):
        learnt = cli("tokenizer", data, "--out", data / "tok", "--vocab-size", 300, "--workers", 1).stdout
    assert "Learning" not in learnt
    for _ in range(2):
        cli("pack", data, "--tokenizer", data / "tok", "--out", data / "shards", "--workers", 1)
        assert read_catalog(data / "shards").sources["data"].train.documents == 20


def test_the_only_document_of_a_language_is_learnt_and_not_held_out(tmp_path):
    tamil = min(texts("ta", 500), key=lambda text: xxh3_64_intdigest(text.encode()))  # first in line to be held out
    file = write_jsonl(tmp_path / "a.jsonl", [*texts("en", 20), tamil])
    measured = train_tokenizer([file], tmp_path / "out", vocab_size=600, workers=1)
    assert [row["language"] for row in measured] == ["en"]
    assert len(Encoder(tmp_path / "out").encode([tamil])[0]) < len(tamil.encode()) / 3


def test_shards_are_never_written_among_their_own_text(data, tokenizer, cli):
    before = contents(data)
    assert "Keep the two apart" in cli("pack", data, "--tokenizer", tokenizer, "--out", data, status=2).stderr
    assert "among its text" in cli("pack", data, "--tokenizer", tokenizer, "--out", data.parent, status=2).stderr
    assert contents(data) == before


def test_a_file_is_refused_as_the_output_folder(data, tokenizer, cli):
    out = "--out", write_jsonl(data.parent / "out.jsonl", ["satu"])
    assert "must name a folder" in cli("pack", data, "--tokenizer", tokenizer, *out, status=2).stderr
    assert "must name a folder" in cli("tokenizer", data, *out, status=2).stderr


def test_replacing_a_tokenizer_is_announced(data, cli):
    command = "tokenizer", data, "--out", data.parent / "tok", "--workers", 1, "--vocab-size"
    assert "Replacing" not in cli(*command, 300).stderr
    assert "Replacing" in cli(*command, 301).stderr


def test_a_source_that_the_folder_loses_is_named(data, tokenizer, cli):
    rest = "--tokenizer", tokenizer, "--out", data.parent / "out", "--workers", 1
    other = write_jsonl(data / "b.jsonl", ["satu"])
    cli("pack", data / "a.jsonl", *rest)
    assert "no longer lists a." in cli("pack", other, *rest).stderr
    assert "no longer" not in cli("pack", data / "a.jsonl", other, *rest).stderr


def test_input_without_documents_leaves_the_last_shards(data, tokenizer, cli):
    command = "pack", data / "a.jsonl", "--tokenizer", tokenizer, "--out", data.parent / "out", "--workers", 1
    cli(*command)
    before = contents(data.parent / "out")
    write_jsonl(data / "a.jsonl", [""])
    assert "no documents" in cli(*command, status=2).stderr
    assert contents(data.parent / "out") == before


def test_a_given_tokenizer_that_loses_text_is_warned_of_and_no_neighbour_stands_in_for_one(data, tokenizer, cli):
    given = shutil.copytree(tokenizer, data.parent / "given", ignore=shutil.ignore_patterns("manifest.json"))
    definition = json.loads((given / "tokenizer.json").read_text())
    (given / "tokenizer.json").write_text(json.dumps(definition | {"normalizer": {"type": "Lowercase"}}))
    (given / "other.json").write_text(json.dumps(definition))
    command = "pack", data, "--out", data.parent / "out", "--workers", 1, "--tokenizer"
    assert "changes some text" in cli(*command, given).stderr
    assert "other.json alone" in cli(*command, given / "other.json", status=2).stderr


def test_a_named_encoding_gives_the_same_shards_as_utf_8(tokenizer, tmp_path, cli):
    for encoding in ("utf-8", "gb18030"):
        (file := tmp_path / encoding / "a.txt").parent.mkdir()
        file.write_text("今天天气很好，我们去公园散步。", encoding)
        cli("pack", file, "--tokenizer", tokenizer, "--out", file.parent / "out", "--encoding", encoding)
    first, second = (read_catalog(tmp_path / name / "out").sources["a"] for name in ("utf-8", "gb18030"))
    assert first.digest == second.digest and first.train.text_bytes == 45
