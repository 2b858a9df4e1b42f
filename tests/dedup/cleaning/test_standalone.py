import gzip
import json

import pyarrow.parquet as pq
import pytest

from benchmarks.clean import kept_articles, language_accuracy
from mallam.dedup import clean
from mallam.dedup.cleaning import cleaner

from .samples import CODE, PROSE, article, chat, read_rows, write_rows


def test_files_in_and_a_file_out_with_the_drops_beside_it(cli, tmp_path):
    rows = [
        {"id": 1, "teks": PROSE["ms"] + "\0", "tahun": 2024},
        {"id": 2, "teks": "404 Not Found"},
        {"id": 3, "teks": ""},
    ]
    shown = cli("clean", write_rows(tmp_path / "news.jsonl", rows), "--out", tmp_path / "kept.jsonl").stdout
    assert read_rows(tmp_path / "kept.jsonl") == [
        {
            "id": 1,
            "text": PROSE["ms"],
            "source": "news",
            "lang": "ms",
            "quality": pytest.approx(0.9, abs=0.1),
            "tahun": 2024,
        }
    ]
    assert [row["reason"] for row in read_rows(tmp_path / "kept.dropped.jsonl")] == ["error_page", "empty"]
    assert shown.splitlines()[1].split() == ["news", "Latin", "2", "1", "1", "error_page", "1", "controls"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.dropped.jsonl", "kept.jsonl", "news.jsonl"]


def test_options_reach_the_rules(cli, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [PROSE["ms"] + " a@b.test", PROSE["id"], "ya", PROSE["ta"]])
    options = ["--language", "ms,ta", "--redact", "email", "--profile", "forum", "--workers", 1]
    cli("clean", source, "--out", tmp_path / "kept.parquet", *options)
    assert pq.read_table(tmp_path / "kept.parquet")["text"].to_pylist() == [PROSE["ms"] + " [EMAIL]", "ya", PROSE["ta"]]


def test_a_folder_of_code_gets_the_code_profile(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "sizes.py").write_text(CODE)
    (row,) = read_rows(clean(tmp_path / "src", tmp_path / "kept.jsonl").out)
    assert (row["text"], row["lang"]) == (CODE, "code")


@pytest.mark.parametrize("count", [0, 1, 50])
def test_good_documents_all_come_out_in_order(tmp_path, count):
    documents = [article(number) for number in range(count)]
    result = clean(write_rows(tmp_path / "in.jsonl", documents), tmp_path / "kept.jsonl")
    assert [row["text"] for row in read_rows(result.out)] == documents
    assert (result.received, result.kept, read_rows(result.dropped_out)) == (count, count, [])


def test_a_great_loss_stops_and_says_how_to_go_on(cli, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [article(0, 40), *["ya"] * 30])
    message = cli("clean", source, "--out", tmp_path / "kept.jsonl", status=2).stderr
    assert "'in' would lose 97% of its documents (97% to too_short)" in message
    assert "--max-loss 1" in message
    assert not (tmp_path / "kept.jsonl").exists()
    assert len(read_rows(tmp_path / "kept.dropped.jsonl")) == 30
    cli("clean", source, "--out", tmp_path / "kept.jsonl", "--max-loss", 1)
    assert len(read_rows(tmp_path / "kept.jsonl")) == 1


def test_a_refused_run_spares_the_last_ones_files(cli, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [PROSE["ms"], "404 Not Found"])
    earlier = clean(source, tmp_path / "kept.jsonl")
    message = cli("clean", source, "--out", earlier.out, "--language", "ta", status=2).stderr
    assert [len(read_rows(path)) for path in (earlier.out, earlier.dropped_out)] == [1, 1]
    assert "kept.refused.jsonl" in message
    assert [row["reason"] for row in read_rows(tmp_path / "kept.refused.jsonl")] == ["language", "error_page"]


def test_a_text_beside_a_chat_is_carried_along(tmp_path):
    talk = chat("Apa khabar semua?", "Khabar baik sahaja.")
    source = write_rows(tmp_path / "in.jsonl", [talk | {"text": "Tulis kepada a@b.test"}, talk, PROSE["ms"]])
    rows = read_rows(clean(source, tmp_path / "kept.jsonl", redact=["email"]).out)
    assert [row["text"] for row in rows] == [talk["text"], talk["text"], PROSE["ms"]]
    assert [row.get("input_text") for row in rows] == ["Tulis kepada [EMAIL]", None, None]


LINE = json.dumps({"text": PROSE["ta"]}, ensure_ascii=False).encode() + b"\n"


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("cut.jsonl", LINE * 2 + LINE[:11], "cut.jsonl, line 3"),
        ("bad.jsonl", LINE + b"{oops}\n" + LINE, "bad.jsonl, line 2"),
        ("cut.jsonl.gz", gzip.compress(LINE * 50, mtime=0)[:-12], "cut.jsonl.gz"),
    ],
    ids=["cut mid-character", "one bad line", "cut gzip"],
)
def test_a_broken_file_is_named_and_nothing_is_written(cli, tmp_path, name, content, place):
    (tmp_path / name).write_bytes(content)
    assert place in cli("clean", tmp_path / name, "--out", tmp_path / "kept.jsonl", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_bad_row_can_be_skipped_and_is_counted(tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(LINE + b"{oops}\n" + LINE)
    ledger = clean(tmp_path / "bad.jsonl", tmp_path / "kept.jsonl", skip_bad_rows=True).sources["bad"]
    assert (ledger.received, ledger.kept, ledger.dropped) == (3, 2, {"bad_row": 1})


def test_the_output_does_not_depend_on_workers_or_cuts(tmp_path, monkeypatch):
    rows = [
        {"url": f"https://s{n % 3}.test/{n}", "text": f"Menu utama\n{article(n)}\0" if n % 9 else "404 Not Found"}
        for n in range(200)
    ]
    source = write_rows(tmp_path / "in.jsonl", rows)
    whole = clean(source, tmp_path / "whole.jsonl", workers=1)
    monkeypatch.setattr("mallam.inputs.BLOCK_BYTES", 9000)
    monkeypatch.setattr(cleaner, "_SLICE_BYTES", 5000)
    cut = clean(source, tmp_path / "cut.jsonl", workers=3)
    assert b"Menu" not in whole.out.read_bytes()
    assert (cut.out.read_bytes(), cut.dropped_out.read_bytes()) == (
        whole.out.read_bytes(),
        whole.dropped_out.read_bytes(),
    )
    assert cut.rules == whole.rules


def test_real_articles_are_kept_in_every_file(shared_data, tmp_path):
    figures = kept_articles(shared_data, tmp_path)
    assert figures[-1].at_least == 97
    assert [figure for figure in figures if not figure.met] == []


def test_languages_are_told_apart_in_real_text(shared_data, tmp_path):
    assert [figure for figure in language_accuracy(shared_data, tmp_path) if not figure.met] == []
