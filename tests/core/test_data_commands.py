"""What all five data commands share, through the one reader and the one runner."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mallam
from mallam import sinks
from mallam.dedup import clean, dedup
from mallam.documents import arrow_array
from mallam.scraping import scrape, stage
from mallam.shards import read_catalog
from mallam.tokenizer import bpe, pack, train_tokenizer
from tests.dedup.cleaning.samples import article, read_rows, write_rows
from tests.tokenizer.corpus import unpacked
from tests.tokenizer.test_staying_current import train_a_little


def test_the_same_files_give_the_same_documents_and_sources_in_all_five_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [article(number) for number in range(10)]
    for folder in "a", "b", "notes":
        (tmp_path / folder).mkdir()
    write_rows(tmp_path / "a/news.jsonl", [{"teks": texts[0]}, {"teks": texts[1]}])
    (tmp_path / "b/news.jsonl.gz").write_bytes(gzip.compress(json.dumps({"content": texts[2:4]}).encode()))
    turns = [{"from": "human", "value": texts[4]}, {"from": "gpt", "value": texts[5]}]
    write_rows(tmp_path / "talk.jsonl", [{"conversations": turns}, {"instruction": texts[6], "output": texts[7]}])
    (tmp_path / "notes/one.txt").write_text(texts[8], "utf-16")
    (tmp_path / "notes/two.csv").write_text(f'text\n"{texts[9]}"\n')
    files = ["a/news.jsonl", "b/news.jsonl.gz", "talk.jsonl", "notes", "./a/news.jsonl"]
    expected = {
        ("news", "news:1"): texts[0],
        ("news", "news:2"): texts[1],
        ("news_2", "news:1"): "\n\n".join(texts[2:4]),
        ("talk", "talk:1"): "\n\n".join(texts[4:6]),
        ("talk", "talk:2"): "\n\n".join(texts[6:8]),
        ("notes", "notes/one.txt"): texts[8],
        ("notes", "two:1"): texts[9],
    }
    for command in scrape, clean, dedup:
        command(files, out := f"{command.__name__}.parquet", workers=1)
        assert {(row["source"], row["id"]): row["text"] for row in pq.read_table(out).to_pylist()} == expected

    sample, train = set(), bpe.train_byte_level
    monkeypatch.setattr(bpe, "train_byte_level", lambda texts, *rest: sample.update(texts) or train(texts, *rest))
    train_tokenizer(files, "tokenizer", vocab_size=400, temperature=1, workers=1)
    assert sample == set(expected.values())
    names = list(json.loads((tmp_path / "tokenizer/manifest.json").read_text())["fingerprint"]["inputs"])
    assert names == list(pack(files, "shards", tokenizer="tokenizer", workers=1).sources)
    packed = {(name, id): text for name in names for id, text in unpacked("shards", "tokenizer", name).items()}
    chat = "<|user|>{}<|end|><|assistant|>{}".format
    assert packed == expected | {("talk", "talk:1"): chat(*texts[4:6]), ("talk", "talk:2"): chat(*texts[6:8])}


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("command", "suffix"), [(scrape, ".jsonl.gz"), (clean, ".jsonl"), (clean, ".parquet"), (dedup, ".jsonl.zst")]
)
def test_an_interrupted_out_file_resumes_after_its_last_sound_piece(tmp_path, monkeypatch, command, suffix):
    files = [write_rows(tmp_path / f"{n}.jsonl", [article(n), "", article(n + 10), article(0)]) for n in range(6)]
    command(files, calm := tmp_path / "calm" / f"kept{suffix}", workers=1)
    out, encoded, encode, deaths = tmp_path / "killed" / calm.name, [], sinks._encode, [4]

    def dying(*arguments):
        if len(encoded) in deaths:
            raise Killed(deaths.pop())
        encoded.append(arguments)
        return encode(*arguments)

    monkeypatch.setattr(sinks, "_encode", dying)
    with pytest.raises(Killed):
        command(files, out, workers=1)
    assert not out.exists()
    draft = out.with_name(f".{out.name}.work") / "kept"
    draft.write_bytes(draft.read_bytes()[:-3] + b"torn")
    command(files, out, workers=1)
    assert len(encoded) == 4 + 3
    resumed, unbroken = ({path.name: path.read_bytes() for path in each.parent.iterdir()} for each in (out, calm))
    assert resumed == unbroken


def test_an_interrupted_out_file_is_not_reused_for_other_input(tmp_path, monkeypatch):
    files = [write_rows(tmp_path / f"{name}.jsonl", [article(number)]) for number, name in enumerate("ab")]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sinks.FileSink, "commit", lambda *_: 1 / 0)
        dedup(files, tmp_path / "kept.jsonl")
    write_rows(files[0], [article(1), article(2)])
    assert read_rows(dedup(files, tmp_path / "kept.jsonl").out) == read_rows(files[0])


@pytest.mark.parametrize(
    "values",
    [["", "جاوي", "a"], np.arange(20)[::3], np.arange(11) % 3 == 0, np.array([0.5]), np.empty(0, np.uint8)],
    ids=lambda values: str(getattr(values, "dtype", "str")),
)
def test_an_array_from_buffers_is_the_one_that_arrow_would_make(values):
    assert arrow_array(values).equals(pa.array(values))


def test_dedup_and_pack_of_json_lines_do_not_import_pandas(tmp_path):
    file = write_rows(tmp_path / "news.jsonl", [{"text": article(number % 9)} for number in range(12)])
    train_tokenizer(file, tmp_path / "tokenizer", vocab_size=300, workers=1)
    script = (
        "import sys; from mallam.dedup import dedup; from mallam.tokenizer import pack\n"
        "pack(dedup('news.jsonl', 'kept.jsonl', workers=1).out, 'shards', tokenizer='./tokenizer', workers=1)\n"
        "sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_weeks_files_in_a_folder_are_packed_for_a_run_in_progress(tmp_path, monkeypatch):
    (folder := tmp_path / "news").mkdir()
    # The footer is on too few pages of the first week to be boilerplate, and on enough of both.
    pages = [{"url": f"https://a.test/{n}", "text": article(n) + "\nIkuti kami di sini" * (n > 17)} for n in range(30)]
    write_rows(folder / "week-1.jsonl", pages[:20])
    settings = {"tokenizer": {"vocab_size": 400}, "pack": {"context": 64}, "executor": {"workers": 1}}
    config = mallam.RunConfig(run_dir=tmp_path / "run", sources={"news": str(folder)}, **settings)
    mallam.run(config, until="pack")
    train_a_little(config.data_dir, config.run_dir)
    write_rows(folder / "week-2.jsonl", pages[20:])
    listings, find_files = [], stage.find_files
    monkeypatch.setattr(stage, "find_files", lambda *a, **k: listings.append(a) or find_files(*a, **k))
    assert mallam.run(config, until="pack") == ["scrape", "clean", "dedup", "pack"]
    assert read_catalog(config.data_dir / "shards").sources["news+1"].train.documents == 10
    assert len(listings) == 1
