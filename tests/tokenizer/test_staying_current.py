"""What is redone when something changes, and what never is."""

import json
import shutil
import subprocess
import sys

import pytest

from mallam import pipeline
from mallam.config import load_config
from mallam.errors import UserError
from mallam.lease import Lease
from mallam.shards import Encoder, claim_shards, data_order, held_out_documents, open_shards, run_shards, write_shards
from mallam.tokenizer import windows

from .corpus import contents, rows, token_lists, unpacked, write_dedup, write_jsonl


def reasons(run_file, *overrides):
    config = load_config(run_file, overrides)
    return [pipeline.stage(name).why_outdated(config) for name in ("tokenizer", "pack")]


def times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def train_a_little(data_dir, run_dir):
    claim_shards(open_shards(data_dir / "shards"), run_dir)
    (checkpoint := run_dir / "train/checkpoints/step-1-a1").mkdir(parents=True)
    (checkpoint / "manifest.json").write_text("{}")


def test_a_second_run_does_nothing_and_imports_nothing_heavy(packed):
    script = (
        "import sys; from mallam.cli import main\n"
        "for stage in 'tokenizer', 'pack': main([stage, '-c', sys.argv[1]])\n"
        "print({'numpy', 'pyarrow', 'tokenizers', 'torch'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", script, packed], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == ["tokenizer: up to date", "pack: up to date", "set()"]


def test_a_copied_folder_is_up_to_date(packed, tmp_path_factory):
    copy = shutil.copytree(packed.parent, tmp_path_factory.mktemp("elsewhere") / "copy")
    assert reasons(copy / "run.yaml", "executor.workers=3", "seed=9") == [None, None]


def test_the_tokenizer_stays_when_sources_change_until_retrain(packed, cli, sources):
    before = contents(packed.parent / "tokenizer")
    write_dedup(packed.parent, sources | {"wiki": rows("zh", 200)})
    assert reasons(packed) == [None, "wiki is new"]
    cli("tokenizer", "-c", packed)
    assert contents(packed.parent / "tokenizer") == before
    cli("tokenizer", "-c", packed, "--retrain")
    assert contents(packed.parent / "tokenizer")["tokenizer.json"] != before["tokenizer.json"]
    assert "the tokenizer changed" in reasons(packed)[1]
    with pytest.raises(UserError, match="another tokenizer"):
        run_shards(load_config(packed))


def test_a_changed_setting_is_named(packed):
    assert reasons(packed, "tokenizer.vocab_size=400")[0] == "tokenizer.vocab_size changed from 500 to 400"
    assert "pack.context changed from 64 to 32" in reasons(packed, "pack.context=32")[1]


def test_a_new_comparison_leaves_the_tokenizer_and_the_shards(packed, cli, tokenizer):
    train_a_little(packed.parent, packed.parent)
    made = (packed.parent / "tokenizer/tokenizer.json").stat().st_mtime_ns
    assert "ours / theirs" in cli("tokenizer", "-c", packed, "--compare", tokenizer).stdout
    assert (packed.parent / "tokenizer/tokenizer.json").stat().st_mtime_ns == made
    assert reasons(packed) == [None, None]


def test_a_source_can_be_added_to_a_run_in_progress_and_the_others_shards_stay(packed, cli, sources):
    folder = packed.parent
    train_a_little(folder, folder)
    before, saved = times(folder / "shards/news"), data_order(open_shards(folder / "shards"))
    write_dedup(folder, sources | {"wiki": rows("zh", 50)})
    cli("pack", "-c", packed)
    assert times(folder / "shards/news") == before
    order = data_order(open_shards(folder / "shards")).resumed(saved.to_dict(), 30)
    assert [order[sample] for sample in range(30)] == [saved[sample] for sample in range(30)]
    assert order.drawn(300)["wiki"] > 0


@pytest.mark.parametrize(
    "command",
    [
        ["pack"],
        ["pack", "--context", 32],
        ["pack", "--context", 32, "--set", "pack.keep_in_use=true"],
        ["tokenizer", "--retrain"],
        ["tokenizer", "--vocab-size", 400],
    ],
)
def test_what_another_run_folders_checkpoints_depend_on_is_never_overwritten(packed, cli, sources, command):
    folder, other = packed.parent, packed.parent / "runs/other"
    train_a_little(folder, other)
    before = contents(folder / "shards"), contents(folder / "tokenizer")
    write_dedup(folder, sources | {"news": sources["news"][1:]})
    message = cli(*command, "-c", packed, status=2).stderr
    assert f"the run in {other} depends on" in message
    assert (contents(folder / "shards"), contents(folder / "tokenizer")) == before
    assert f"delete {other / 'train'}" in message
    shutil.rmtree(other / "train")
    cli(*command, "-c", packed)


def test_keep_in_use_adds_a_source_even_though_dedup_changed_an_old_one(packed, cli, sources):
    train_a_little(packed.parent, packed.parent)
    before = times(packed.parent / "shards/news")
    write_dedup(packed.parent, {"wiki": rows("zh", 50)} | sources | {"news": sources["news"][1:]})
    assert "pack.keep_in_use=true" in cli("pack", "-c", packed, status=2).stderr
    cli("pack", "-c", packed, "--set", "pack.keep_in_use=true")
    assert times(packed.parent / "shards/news") == before
    assert list(open_shards(packed.parent / "shards").sources) == ["wiki", "news", "forum"]
    assert reasons(packed, "pack.keep_in_use=true") == [None, None]


def test_a_live_run_with_no_checkpoint_yet_and_a_run_that_was_moved_both_count(packed, cli):
    run_dir = packed.parent / "runs/live"
    with Lease(run_dir / "train"):
        claim_shards(open_shards(packed.parent / "shards"), run_dir)
        cli("pack", "-c", packed, "--context", 32, status=2)
    run_dir.rename(run_dir.with_name("moved"))
    [claim] = (packed.parent / "shards/.claims").iterdir()
    assert f"delete {claim}" in cli("pack", "-c", packed, "--context", 32, status=2).stderr


def test_a_source_in_use_outlives_its_removal_from_another_config(packed, cli, sources):
    train_a_little(packed.parent, packed.parent / "runs/other")
    write_dedup(packed.parent, {"news": sources["news"]})
    cli("pack", "-c", packed)
    assert list(open_shards(packed.parent / "shards").sources) == ["news", "forum"]
    shutil.rmtree(packed.parent / "runs/other/train")
    cli("pack", "-c", packed)
    assert list(open_shards(packed.parent / "shards").sources) == ["news"]


def test_a_lost_shard_of_a_run_in_progress_is_made_again_byte_for_byte(packed, cli):
    train_a_little(packed.parent, packed.parent)
    before = contents(packed.parent / "shards")
    next(packed.parent.glob("shards/news/train/*.mds")).unlink()
    assert "is missing" in cli("pack", "-c", packed).stdout
    assert contents(packed.parent / "shards") == before


def test_mending_that_would_give_other_bytes_leaves_the_shards_of_a_run_in_progress(packed, cli, monkeypatch):
    train_a_little(packed.parent, packed.parent)
    next(packed.parent.glob("shards/news/train/*.parquet")).unlink()
    before = contents(packed.parent / "shards")
    monkeypatch.setattr(windows, "WINDOW_BYTES", 1)  # as another release might
    assert "depends on them" in cli("pack", "-c", packed, status=2).stderr
    assert contents(packed.parent / "shards") == before


def test_shards_in_use_are_kept_even_if_their_own_manifests_are_lost(packed, cli):
    train_a_little(packed.parent, packed.parent)
    for manifest in packed.parent.glob("shards/*/manifest.json"):
        manifest.unlink()
    assert "depends on them" in cli("pack", "-c", packed, "--context", 32, status=2).stderr
    cli("pack", "-c", packed)


def test_write_shards_can_add_to_shards_in_use_but_neither_change_nor_drop_them(tmp_path):
    write_shards(folder := tmp_path / "shards", {"a": [[1, 5, 2]]}, vocabulary=9)
    train_a_little(tmp_path, tmp_path)
    before = contents(folder)
    for sources, fate in ({"a": [[1, 6, 2]]}, "changed"), ({"b": [[1, 5, 2]]}, "left out"):
        with pytest.raises(UserError, match=f"would be {fate}"):
            write_shards(folder, sources, vocabulary=9)
    assert contents(folder) == before
    assert list(write_shards(folder, {"a": [[1, 5, 2]], "b": [[1, 2]]}, vocabulary=9).sources) == ["a", "b"]


def test_a_source_that_is_not_packed_yet_is_named_when_a_run_opens_its_shards(packed, capfd):
    file = write_jsonl(packed.parent / "a.jsonl", ["satu"])
    run_shards(load_config(packed, [f"sources.news={file}", f"sources.wiki={file}"]))
    assert "has no shards of wiki," in capfd.readouterr().err


def test_an_existing_tokenizer_is_taken_as_it_is_and_its_folder_may_then_go(run_file, cli, tokenizer):
    given = shutil.copytree(tokenizer, run_file.parent / "given")
    for stage in "tokenizer", "pack":
        cli(stage, "-c", run_file, "--set", f"tokenizer.use={given}", "--set", "tokenizer.vocab_size=700")
    assert open_shards(run_file.parent / "shards").vocabulary == Encoder(tokenizer).vocabulary
    shutil.rmtree(given)
    assert reasons(run_file, f"tokenizer.use={given}") == [None, None]


def test_a_tokenizer_of_another_class_with_other_special_tokens_is_used(tmp_path, tokenizer, cli):
    from transformers import AutoTokenizer

    model = json.loads((tokenizer / "tokenizer.json").read_text())["model"]
    (given := tmp_path / "gpt2").mkdir()
    (given / "vocab.json").write_text(json.dumps(model["vocab"] | {"<|endoftext|>": 700}))
    (given / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in [("#version:", "0.2"), *model["merges"]]))
    (given / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    text = "sekolah <|endoftext|> baharu"
    cli("pack", write_jsonl(tmp_path / "a.jsonl", [text]), "--tokenizer", given, "--out", tmp_path / "out")
    [ids] = token_lists(open_shards(tmp_path / "out").sources["a"].train).values()
    assert ids == [700, *AutoTokenizer.from_pretrained(given)(text, split_special_tokens=True).input_ids, 700]


def packed_texts(folder, name):
    splits = (unpacked(folder / "shards", folder / "tokenizer", name, split) for split in ("train", "held_out"))
    return sorted(text for split in splits for text in split.values())


@pytest.mark.parametrize("method", ["best_fit", "concatenate"])
def test_text_added_to_a_source_in_use_joins_the_mix_where_training_resumes(run_file, cli, sources, method):
    folder, command = run_file.parent, ("pack", "-c", run_file, "--method", method)
    cli("tokenizer", "-c", run_file)
    cli(*command)
    train_a_little(folder, folder)
    before, saved = times(folder / "shards/news"), data_order(open_shards(folder / "shards"))
    # A week's file repeats old ids, and sorts first.
    week = [row | {"id": old["id"]} for row, old in zip(rows("ms", 40, seed=1), sources["news"], strict=False)]
    write_dedup(folder, sources | {"news": week + sources["news"]})
    assert "news has 40 new documents" in cli(*command).stdout
    assert times(folder / "shards/news") == before
    assert packed_texts(folder, "news+1") == sorted(row["text"] for row in week)
    assert reasons(run_file, f"pack.method={method}") == [None, None]

    shards = run_shards(load_config(run_file, ["sources={news: a.jsonl, forum: b.jsonl}"]))
    order = data_order(shards, {"mix": {"news": 3, "forum": 1}}).resumed(saved.to_dict(), 30)
    assert [order[sample] for sample in range(30)] == [saved[sample] for sample in range(30)]
    drawn, sizes = order.drawn(100_030), {name: len(source.train) for name, source in shards.sources.items()}
    assert drawn["news"] + drawn["news+1"] == pytest.approx(75_000, abs=40)
    assert drawn["news+1"] / drawn["news"] == pytest.approx(sizes["news+1"] / sizes["news"], rel=0.01)

    claim_shards(shards, folder)
    write_dedup(folder, sources | {"news": week + sources["news"] + (later := rows("en", 5, seed=2))})
    cli(*command)
    assert packed_texts(folder, "news+2") == sorted(row["text"] for row in later)


def test_keep_in_use_adds_new_documents_but_not_edited_ones(packed, cli, sources):
    train_a_little(folder := packed.parent, folder)
    edited = [row | {"text": row["text"][:-1] + " [EMAIL]"} for row in sources["news"][:20]]
    replaced = [new | {"id": old["id"]} for new, old in zip(rows("en", 9, 3), sources["news"][20:], strict=False)]
    write_dedup(folder, sources | {"news": edited + replaced + sources["news"][29:]})
    assert "29 of its packed documents changed or went" in cli("pack", "-c", packed, status=2).stderr
    cli("pack", "-c", packed, "--set", "pack.keep_in_use=true")
    assert packed_texts(folder, "news+1") == sorted(row["text"] for row in replaced)


def test_a_vocabulary_size_that_the_used_tokenizer_lacks_is_refused(run_file, cli, tokenizer):
    command = "tokenizer", "-c", run_file, "--set", f"tokenizer.use={tokenizer}"
    assert "vocab_size is 500, but" in cli(*command, status=2).stderr
    assert not (run_file.parent / "tokenizer").exists()
    cli(*command, "--vocab-size", 700)
    assert "vocab_size is 32000, but" in cli(*command, "--vocab-size", 32000, status=2).stderr
    run_file.write_text(json.dumps({"run_dir": ".", "tokenizer": {"use": str(tokenizer)}}))
    cli("tokenizer", "-c", run_file, "--retrain")
    cli("tokenizer", "-c", run_file.parent / "config.resolved.yaml")


@pytest.mark.parametrize("name", ["tokeniser", "runs/frist", "models/tokenizer"])
def test_a_mistyped_folder_is_not_looked_up_on_the_hub(run_file, cli, monkeypatch, name):
    monkeypatch.setattr("mallam.tokenizer.existing._convert", lambda *_: pytest.fail("it asked the Hub"))
    monkeypatch.chdir(run_file.parent)
    text = write_jsonl(run_file.parent / "a.jsonl", ["satu"])
    for command in (
        ["tokenizer", "-c", run_file, "--set", f"tokenizer.use={name}"],
        ["tokenizer", "-c", run_file, "--compare", name],
        ["pack", text, "--tokenizer", name, "--out", "out"],
    ):
        assert f"{name} does not exist" in cli(*command, status=2).stderr


@pytest.mark.parametrize("name", ["tokenizer/tokenizer.json", "shards/news/heldout/documents.parquet"])
def test_damage_that_keeps_the_size_is_named(packed, cli, name):
    content = bytearray((path := packed.parent / name).read_bytes())
    content[len(content) // 2] ^= 1
    while path.stat().st_ctime_ns <= (packed.parent / "shards/manifest.json").stat().st_mtime_ns:
        path.write_bytes(content)
    assert any(f"{path} is damaged" in reason for reason in filter(None, reasons(packed)))
    if name.startswith("tokenizer"):
        alone = write_jsonl(packed.parent / "a.jsonl", ["satu"]), "--out", packed.parent / "out"
        assert f"{path} is damaged" in cli("pack", *alone, "--tokenizer", path.parent, status=2).stderr
    else:
        with pytest.raises(UserError, match=f"{path} is damaged"):
            held_out_documents(open_shards(packed.parent / "shards"), "news")
