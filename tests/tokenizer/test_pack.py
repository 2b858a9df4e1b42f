import contextlib
import json
import shutil
import signal
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
from xxhash import xxh3_64_intdigest

import mallam
from mallam.config import load_config
from mallam.errors import UserError
from mallam.inputs import listing_once
from mallam.pretrain.plan.estimate import find_corpus
from mallam.shards import Encoder, held_out_documents, open_shards
from mallam.tokenizer import encoding, pack, train_tokenizer, windows

from .corpus import AWKWARD, contents, rows, texts, token_lists, unpacked, write_dedup, write_jsonl

KILLED_IN_THE_THIRD_SHARD = """
import os, pathlib, signal, sys
from mallam.cli import main
from mallam.tokenizer import windows

windows.WINDOW_BYTES, write, shards = 1, pathlib.Path.write_bytes, []

def write_or_die(path, data):
    shards.extend([path] if path.suffix == ".mds" else [])
    write(path, data[: len(data) // 2] if len(shards) == 3 else data)
    if len(shards) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.write_bytes = write_or_die
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def fresh_encoder():
    encoding.encoder_for.cache_clear()
    yield
    encoding.encoder_for.cache_clear()


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 1)


@pytest.mark.parametrize("method", ["best_fit", "concatenate"])
def test_every_document_can_be_read_back_from_the_shards(tmp_path, tokenizer, cli, method):
    documents = [*AWKWARD, *texts("ms", 30), *texts("zh", 5), " ".join(texts("ta", 40))]
    file = write_jsonl(tmp_path / "a.jsonl", [{"id": number, "text": text} for number, text in enumerate(documents)])
    flags = "--context", 100, "--method", method, "--shard-size", "2kB", "--workers", 1
    result = cli("pack", file, "--tokenizer", tokenizer, "--out", tmp_path / "out", *flags)
    assert unpacked(tmp_path / "out", tokenizer, "a") == {str(number): text for number, text in enumerate(documents)}
    assert "gigatoken" not in result.stderr


def test_a_special_tokens_spelling_stays_text_and_one_true_end_token_ends_it(tmp_path, tokenizer):
    pack(write_jsonl(tmp_path / "a.jsonl", ["Harga <s>RM50</s>"]), tmp_path / "out", tokenizer=tokenizer)
    [ids] = token_lists(open_shards(tmp_path / "out").sources["a"].train).values()
    assert (ids[0], ids[-1]) == (1, 2)
    assert min(ids[1:-1]) > 3


def test_a_chat_is_packed_as_the_template_lays_it_out(tmp_path, tokenizer):
    question, answer = {"role": "user", "content": "Apa?"}, {"role": "assistant", "content": "Ini."}
    chats = [{"id": "whole", "messages": [question, answer]}, {"id": "open", "messages": [question]}]
    pack(write_jsonl(tmp_path / "a.jsonl", chats), tmp_path / "out", tokenizer=tokenizer)
    whole, unanswered = "<|user|>Apa?<|end|><|assistant|>Ini.", "<|user|>Apa?<|end|>"
    assert unpacked(tmp_path / "out", tokenizer, "a") == {"whole": whole, "open": unanswered}


@pytest.mark.parametrize("fault", ["is not installed", "refuses", "gives other ids"])
def test_tokenizers_takes_over_where_the_fast_encoder_fails(tmp_path, tokenizer, monkeypatch, capfd, fault):
    import gigatoken

    files = [write_jsonl(tmp_path / f"{name}.jsonl", rows(name, 30)) for name in ("ms", "en")]
    pack(files, tmp_path / "fast", tokenizer=tokenizer, workers=1)
    encoding.encoder_for.cache_clear()
    real = gigatoken.Tokenizer.from_json

    class Faulty:
        """Right on the probes. In Malay it errs only where no check looks; in English, everywhere."""

        def __init__(self, definition):
            if fault == "refuses":
                raise ValueError("unknown pattern")
            self.real = real(definition)

        def encode_batch(self, batch, parallel):
            mistaken = [texts("ms", 30)[1], *texts("en", 30)]
            given = [bytes(text).decode() for text in batch.tolist()]
            return self.real.encode_batch(["?" if text in mistaken else text for text in given], parallel=parallel)

    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", Faulty)
    if fault == "is not installed":
        monkeypatch.setitem(sys.modules, "gigatoken", None)
    pack(files, tmp_path / "slow", tokenizer=tokenizer, workers=1)
    assert f"not with gigatoken: it {fault}" in capfd.readouterr().err
    assert contents(tmp_path / "slow") == contents(tmp_path / "fast")


def test_a_fast_encoder_whose_ids_have_another_width_is_not_misread(tmp_path, tokenizer, monkeypatch):
    import awkward
    import gigatoken

    real = gigatoken.Tokenizer.from_json

    def narrow(definition):
        encode = real(definition).encode_batch
        return SimpleNamespace(encode_batch=lambda *a, **k: awkward.values_astype(encode(*a, **k), "uint16"))

    encoding.encoder_for.cache_clear()
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", narrow)
    pack(write_jsonl(tmp_path / "a.jsonl", texts("ms", 9)), tmp_path / "out", tokenizer=tokenizer, workers=1)
    assert sorted(unpacked(tmp_path / "out", tokenizer, "a").values()) == sorted(texts("ms", 9))


def test_a_newer_tokenizer_is_refused_by_name(tmp_path, tokenizer):
    newer = shutil.copytree(tokenizer, tmp_path / "newer") / "manifest.json"
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="version 2 of the 'tokenizer' format"):
        pack(write_jsonl(tmp_path / "a.jsonl", texts("ms", 3)), tmp_path / "out", tokenizer=newer.parent)


def test_the_fast_encoder_is_built_anew_only_when_memory_has_grown(tokenizer, monkeypatch):
    sizes = iter([500 << 20, 600 << 20, 700 << 20, 550 << 20])
    monkeypatch.setattr(encoding, "_resident_bytes", lambda: next(sizes))
    monkeypatch.setattr(encoding, "_BYTES_BETWEEN_LOOKS", 1)
    encoder = encoding.FastEncoder(Encoder(tokenizer))
    used, results = [encoder._tokenizer], set()
    for _ in range(4):
        results.add(encoder(texts("ms", 3))[0].tobytes())
        used.append(encoder._tokenizer)
    assert [now is not before for before, now in pairwise(used)] == [False, False, True, False]
    assert len(results) == 1


@pytest.mark.parametrize(
    ("count", "settings", "held"),
    [
        (400, {"fraction": 0.05}, 20),
        (400, {"fraction": 0.001, "min_documents": 11}, 11),
        (400, {"fraction": 0.25, "max_bytes": 1750}, 17),
        (20, {}, 5),
        (3, {}, 0),
        (400, {"fraction": 0}, 0),
    ],
)
def test_the_held_out_split_has_a_minimum_and_a_cap(tmp_path, tokenizer, count, settings, held):
    file = write_jsonl(tmp_path / "a.jsonl", [f"{number:0100d}" for number in range(count)])
    source = pack(file, tmp_path / "out", tokenizer=tokenizer, held_out=settings, workers=1).sources["a"]
    assert sum(language.documents for language in source.held_out.values()) == held
    assert source.train.documents == count - held


def test_copies_of_a_text_are_held_out_together_and_a_book_comes_last(tmp_path, tokenizer):
    documents = [*texts("ms", 30) * 3, *(" ".join(texts("en", 30, seed)) for seed in range(30))]
    options = {"tokenizer": tokenizer, "workers": 1, "held_out": {"max_bytes": 16_000}}
    pack(write_jsonl(tmp_path / "a.jsonl", documents), tmp_path / "out", **options)
    train, held = (list(unpacked(tmp_path / "out", tokenizer, "a", s).values()) for s in ("train", "held_out"))
    assert sorted(train + held) == sorted(documents)
    assert len(held) == 6
    assert set(held) <= set(documents[:30]) - set(train)


def test_the_held_out_split_gives_text_bytes_and_tokens_by_language(run_file, cli, sources, small_windows):
    cli("tokenizer", "-c", run_file)
    cli("pack", "-c", run_file, "--held-out", 0.2)
    shards, encoder = open_shards(run_file.parent / "shards"), Encoder(run_file.parent / "tokenizer")
    source, documents = shards.sources["news"], held_out_documents(shards, "news").to_pylist()
    assert len(documents) == 32
    assert list(source.summary.held_out) == ["ms", "ta"]
    for language, counts in source.summary.held_out.items():
        held = [document["text"] for document in documents if document["lang"] == language]
        assert counts.text_bytes == len("".join(held).encode())
        assert counts.tokens == sum(len(ids) + 2 for ids in encoder.encode(held))
        assert counts.tokens == source.held_out.rows(source.held_out_ranges[language]).lengths.sum()
    trained = unpacked(shards.location, encoder.folder, "news")
    assert trained | {d["id"]: d["text"] for d in documents} == {row["id"]: row["text"] for row in sources["news"]}
    assert len(trained) == 128


def packed_with(cli, run_file, sources, name, *overrides):
    write_dedup(data_dir := run_file.parent / name, sources)
    for stage in "tokenizer", "pack":
        cli(stage, "-c", run_file, *(f"--set={o}" for o in (f"data_dir={data_dir}", *overrides)))
    return contents(data_dir)


def test_the_bytes_do_not_depend_on_the_workers(run_file, cli, sources, small_windows):
    assert packed_with(cli, run_file, sources, "one") == packed_with(
        cli, run_file, sources, "two", "executor.workers=2"
    )


@pytest.mark.slow
def test_the_bytes_are_the_same_on_ray(run_file, cli, sources, small_windows, ray_cluster):
    on_ray = packed_with(
        cli, run_file, sources, "ray", "executor={kind: ray, workers: 2}", f"ray.address={ray_cluster}"
    )
    assert on_ray == packed_with(cli, run_file, sources, "local")


@pytest.mark.slow
def test_killed_in_the_third_shard_it_resumes_to_the_bytes_of_a_clean_run(run_file, cli, sources, small_windows):
    cli("tokenizer", "-c", run_file)
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_SHARD, "pack", "-c", run_file])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="no finished shards"):
        open_shards(run_file.parent / "shards")
    first = next(run_file.parent.rglob("shard-00000-000.mds")).stat().st_mtime_ns
    cli("pack", "-c", run_file)
    assert (run_file.parent / "shards/news/train/shard-00000-000.mds").stat().st_mtime_ns == first
    resumed = contents(run_file.parent)
    assert packed_with(cli, run_file, sources, "clean").items() <= resumed.items()


def test_a_bad_row_stops_it_unless_skipping_is_allowed_and_then_it_is_counted(tmp_path, tokenizer, cli):
    (file := tmp_path / "a.jsonl").write_text('{"text": "satu"}\n{"text": \n{"text": "dua"}\n')
    command = "pack", file, "--tokenizer", tokenizer, "--out", tmp_path / "out"
    assert "a.jsonl" in cli(*command, status=2).stderr
    assert "a: 1 rows" in cli(*command, "--skip-bad-rows").stderr
    assert json.loads((tmp_path / "out/a/manifest.json").read_text())["details"]["skipped_rows"] == 1


def test_bad_arguments_are_explained_and_others_shards_are_left_alone(tmp_path, tokenizer, cli):
    command = "pack", write_jsonl(tmp_path / "a.jsonl", ["satu"]), "--out", tmp_path
    assert "--tokenizer DIR" in cli(*command, status=2).stderr
    assert "does not exist" in cli(*command, "--tokenizer", tmp_path / "absent", status=2).stderr
    assert "context" in cli(*command, "--tokenizer", tokenizer, "--context", 0, status=2).stderr
    (tmp_path / "index.json").write_text("theirs")
    assert "did not write" in cli(*command, "--tokenizer", tokenizer, status=2).stderr
    assert (tmp_path / "index.json").read_text() == "theirs"


@pytest.mark.slow
def test_padding_over_the_real_corpus_is_under_one_percent(tmp_path, shared_data):
    files = sorted((shared_data / "corpus").glob("*.jsonl.gz"))
    train_tokenizer(files, tmp_path / "tokenizer", sample_size="6MB", workers=1)
    catalog = pack(files, tmp_path / "shards", tokenizer=tmp_path / "tokenizer", workers=1)
    counts = [source.train for source in catalog.sources.values()]
    assert sum(c.tokens for c in counts) > 0.99 * 4096 * sum(c.samples for c in counts)


def test_cleaning_moves_no_document_between_training_and_the_held_out_split(tmp_path, tokenizer, cli):
    sources = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", rows(name, 100))) for name in ("ms", "en")}
    (tmp_path / "rules.py").write_text(
        "def edit(row):\n    return row['id'][-1] not in '123' and row | {'text': row['text'] + '!'}\n"
    )
    splits = {}
    for name, functions in {"plain": [], "strict": [f"{tmp_path}/rules.py:edit"]}.items():
        clean = {"functions": functions, "max_loss": 1}
        settings = {"tokenizer": {"use": tokenizer}, "clean": clean, "executor": {"workers": 1}}
        mallam.run(mallam.RunConfig(run_dir=tmp_path / name, sources=sources, **settings), until="pack")
        shards = open_shards(tmp_path / name / "shards").sources.values()
        splits[name] = [{id for each in shards for id in token_lists(getattr(each, s))} for s in ("train", "held_out")]
    (train, held_out), (strict_train, strict_held_out) = splits.values()
    assert strict_train < train
    assert set() < strict_held_out < held_out


def test_no_language_is_held_out_whole(run_file, cli, sources):
    def split(documents):
        write_dedup(run_file.parent, {"news": documents})
        for stage in "tokenizer", "pack":
            cli(stage, "-c", run_file)
        shards = open_shards(run_file.parent / "shards")
        return set(token_lists(shards.sources["news"].train)), held_out_documents(shards, "news")["id"].to_pylist()

    train, (only, first, *others) = split(sources["news"])
    rare = {only: "iba", first: "dtp", min(train): "dtp"}
    relabelled = [row | {"lang": rare.get(row["id"], "ms")} for row in sources["news"]]
    assert split(relabelled) == (train | {only}, [first, *others])


def test_a_language_with_no_label_is_spared_alike_in_one_command_and_in_two(run_file, cli, sources, tmp_path):
    first = min((row["id"] for row in sources["forum"]), key=lambda id: xxh3_64_intdigest(id.encode()))
    tamil = {"id": first, "text": texts("ta", 1)[0]}  # as after a user's function that returns `lang: None`
    write_dedup(tmp_path, {"forum": [tamil if row["id"] == first else row for row in sources["forum"]]})
    for block in (listing_once, contextlib.nullcontext):
        shutil.rmtree(tmp_path / "shards", ignore_errors=True)
        with block():
            cli("tokenizer", "-c", run_file)
            cli("pack", "-c", run_file)
        assert first in token_lists(open_shards(tmp_path / "shards").sources["forum"].train)


def test_a_source_whose_ids_all_repeat_is_still_held_out_from(run_file, cli, sources):
    write_dedup(run_file.parent, {"news": [row | {"id": "1"} for row in sources["news"]]})
    for stage in "tokenizer", "pack":
        cli(stage, "-c", run_file)
    assert len(held_out_documents(open_shards(run_file.parent / "shards"), "news")) == 8


def test_better_documents_are_packed_more_often_and_held_out_ones_once(run_file, cli, sources):
    scores = {row["id"]: (0.5, 0.85, 0.95, None)[number % 4] for number, row in enumerate(sources["news"])}
    write_dedup(run_file.parent, {"news": [row | {"quality": scores[row["id"]]} for row in sources["news"]]})
    cli("tokenizer", "-c", run_file)
    counts = []
    for repeats in ("{}", "{0.8: 2, 0.9: 4}"):
        cli("pack", "-c", run_file, "--set", f"pack.repeat_quality={repeats}")
        shards = open_shards(run_file.parent / "shards")
        counts.append(shards.sources["news"].summary)
    held_out = set(held_out_documents(shards, "news")["id"].to_pylist())
    times = [{0.85: 2, 0.95: 4}.get(score, 1) for name, score in scores.items() if name not in held_out]
    assert (counts[0].train.documents, counts[1].train.documents) == (len(times), sum(times))
    assert counts[0].held_out == counts[1].held_out
    corpus = find_corpus(load_config(run_file))
    assert (corpus.unique_tokens["news"], corpus.tokens["news"]) == (counts[0].train.tokens, counts[1].train.tokens)


def test_the_fast_encoder_serves_a_tokenizer_that_lacks_some_bytes_as_smollm2_does(tmp_path, tokenizer):
    folder = shutil.copytree(tokenizer, tmp_path / "tokenizer")
    definition = json.loads((folder / "tokenizer.json").read_text())
    for byte, other in (("Ą", "<unused0>"), ("ñ", "<unused1>")):  # 0x04 and 0xF1
        definition["model"]["vocab"][other] = definition["model"]["vocab"].pop(byte)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    encoder = encoding.TableEncoder(folder)
    assert encoder._unusable is None
    assert encoder._same(["", "\x04", *texts("ms", 2), "..\x04.. \U00050000", "", "ya", "\x04a"])
    encoder.reference.encode = lambda _: pytest.fail("an ordinary document took the slow way")
    encoder._fast(texts("ms", 2))


def test_held_out_texts_are_not_passed_over_when_their_manifest_is_lost(packed):
    (packed.parent / "shards/news/manifest.json").unlink()
    with pytest.raises(UserError, match=r"news/manifest\.json is missing"):
        held_out_documents(open_shards(packed.parent / "shards"), "news")
