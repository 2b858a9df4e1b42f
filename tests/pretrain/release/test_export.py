import json
import shutil

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from mallam import runlog
from mallam.pretrain import export
from mallam.pretrain.checkpoints import find_checkpoint
from mallam.pretrain.release import stage, weights

from .runs import CONTEXT, contents, new_run, write_rows


def holds_checkpoint(folder, run, step, dtype=torch.float32):
    model, saved = AutoModelForCausalLM.from_pretrained(folder), run.tensors(step)
    pairs = [(ours.flatten(), torch.from_numpy(saved[name]).to(dtype)) for name, ours in model.named_parameters()]
    return model.dtype == dtype and all(torch.equal(*pair) for pair in pairs)


def test_stock_transformers_loads_the_model_and_its_tokenizer(run):
    assert holds_checkpoint(run.dir / "model", run, 40)
    tokenizer = AutoTokenizer.from_pretrained(run.dir / "model")
    text = "سلامت ڤاݢي\r\n\tகாலை 早上"
    assert tokenizer.decode(tokenizer(text).input_ids) == "<s>" + text
    assert tokenizer.model_max_length == CONTEXT and tokenizer.chat_template
    assert AutoModelForCausalLM.from_pretrained(run.dir / "model").generation_config.eos_token_id == 2
    assert stage.why_outdated(run.config) is None
    assert len({path.stat().st_mode for path in (run.dir / "model").glob("*.*") if path.is_file()}) == 1


def test_version_4_of_transformers_finds_the_dtype_and_the_chat_template(run):
    config, tokenizer = (json.loads((run.dir / "model" / f"{n}config.json").read_text()) for n in ("", "tokenizer_"))
    assert config["torch_dtype"] == "float32"
    assert tokenizer["chat_template"] == (run.dir / "tokenizer" / "chat_template.jinja").read_text()


def test_a_flipped_bit_in_an_exported_file_is_named_and_repaired(run, cli):
    path = run.dir / "model" / "model.safetensors"
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    assert stage.why_outdated(run.config) == f"{path} is damaged"
    assert f"{path} is damaged" in cli("generate", run.dir, "Hai", status=2).stderr
    assert f"{path} is damaged" in cli("eval", "-c", run.file, "--model", path.parent, status=2).stderr
    more = new_run(run.dir.parent / "more", run.dir, run.dir).set(sources={}, model={"init_from": str(path.parent)})
    assert f"{path} is damaged" in cli("train", "-c", more.file, status=2).stderr
    cli("export", "-c", run.file)
    assert holds_checkpoint(run.dir / "model", run, 40)


def test_new_settings_replace_the_weights_by_shards(run, cli):
    cli("export", "-c", run.file, "--set", "export.shard_size=90kB", "--set", "export.precision=bf16")
    files = list((run.dir / "model").glob("*.safetensors"))
    assert len(files) > 2 and all("-of-" in file.name and file.stat().st_size < 93_000 for file in files)
    assert holds_checkpoint(run.dir / "model", run, 40, torch.bfloat16)


def test_an_older_checkpoint_goes_beside_the_runs_model(run, tmp_path, cli):
    before = contents(run.dir / "model")
    cli("export", "-c", run.file, "--step", 20)
    assert holds_checkpoint(run.dir / "model-step-20", run, 20)
    assert "have not been evaluated" in (run.dir / "model-step-20" / "README.md").read_text()
    copy = shutil.copytree(find_checkpoint(run.dir, 20).path, tmp_path / "saved")
    assert holds_checkpoint(export(run.config, checkpoint=copy, out=tmp_path / "elsewhere"), run, 20)
    assert contents(run.dir / "model") == before


def test_an_interrupted_export_keeps_the_old_model_and_goes_on_where_it_stopped(run, monkeypatch):
    before, written, write_weights = contents(run.dir / "model"), [], weights.write_weights

    def failing_once(path, *arguments):
        written.append(path.name)
        write_weights(path, *arguments)
        if len(written) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(weights, "write_weights", failing_once)
    run.set(export__shard_size="200kB")
    with pytest.raises(KeyboardInterrupt):
        export(run.config)
    assert contents(run.dir / "model") == before
    assert holds_checkpoint(export(run.config), run, 40)
    assert (written.count(written[0]), written.count(written[1])) == (1, 2)


def test_wrongly_written_weights_fail_the_check_and_replace_nothing(run, cli, monkeypatch):
    before, write_weights = contents(run.dir / "model"), weights.write_weights
    run.set(export__step=20)
    with monkeypatch.context() as patch:
        patch.setattr(
            weights,
            "write_weights",
            lambda path, tensors: write_weights(path, {name: 1.001 * tensor for name, tensor in tensors.items()}),
        )
        assert "failed its check" in cli("export", "-c", run.file, status=1).stderr
    assert contents(run.dir / "model") == before
    assert holds_checkpoint(export(run.config), run, 20)


def test_a_flipped_bit_in_the_checkpoint_is_never_exported(run, cli):
    file = next(find_checkpoint(run.dir, 20).path.glob("*.safetensors"))
    content = bytearray(file.read_bytes())
    content[8 + int.from_bytes(content[:8], "little") + 100] ^= 1
    file.write_bytes(content)
    assert "damaged" in cli("export", "-c", run.file, "--step", 20, status=1).stderr
    assert not list((run.dir / "model-step-20").glob("*.safetensors"))


def test_a_folder_of_the_users_and_another_tokenizer_are_refused(run, tmp_path, cli):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("{}")
    (tmp_path / "mine" / ".lease").mkdir()  # as `eval --out` leaves
    assert "did not export" in cli("export", "-c", run.file, "--out", tmp_path / "mine", status=2).stderr
    assert contents(tmp_path / "mine") == {"config.json": b"{}"}
    with (run.dir / "tokenizer" / "tokenizer.json").open("a") as file:
        file.write(" ")
    assert "another tokenizer" in cli("export", "-c", run.file, "--step", 20, status=2).stderr


def test_the_card_tells_the_runs_records_and_no_path(run, tmp_path):
    card = (run.dir / "model" / "README.md").read_text()
    assert sorted(yaml.safe_load(card.split("---")[1])["language"]) == ["en", "ms"]
    bits = json.loads((run.dir / "eval" / "results.json").read_text())["heldout"][0]["total"]["bits_per_byte"]
    for fact in (
        f"{run.rows[-1]['total_tokens']:,} tokens",
        "| berita | CC BY 4.0 |",
        "| news | not stated |",
        "| dedup | 162 | 160 | 2 exact_duplicate |",
        "| Steps | 40 of 40 |",
        "| Peak learning rate | 0.01 |",
        f"| {bits:.4g} |",
        "replaced by placeholders: none.",
        "None: no failure",
        "| Workers | 1 |",
    ):
        assert fact in card
    assert str(tmp_path.parent) not in card


def test_the_card_lists_incidents_up_to_its_checkpoint_without_their_error_text(run):
    saved = find_checkpoint(run.dir, 20).manifest["time"]
    failure = {"step": 9, "kind": "evicted", "error": "node-7.internal"}
    runlog.log_event(run.dir, "failure", 1, time=saved - 0.01, **failure)
    runlog.log_event(run.dir, "rollback", 1, time=saved + 0.01, step=33, to_step=20, lr_factor=0.5)
    card = (export(run.config, step=20) / "README.md").read_text()
    assert "| 9 | The workers were restarted (evicted). |" in card
    assert "node-7" not in card and "went back" not in card


def test_new_scores_and_licences_rewrite_only_the_card(run, tmp_path, cli):
    written = (run.dir / "model" / "model.safetensors").stat().st_mtime_ns
    quiz = write_rows(tmp_path / "ujian.jsonl", [{"question": "?", "choices": ["ya", "tak"], "answer": 0}])
    cli("eval", "-c", run.file, "--task", quiz, "--shots", 0, "--model", run.dir / "model")
    assert "scores" in stage.why_outdated(run.config)
    cli("export", "-c", run.set(sources__news__license="a | <img src=x>\n# b", export__license="mit").file)
    card = (run.dir / "model" / "README.md").read_text()
    assert str(tmp_path) not in card
    assert card.count("| ujian | 0 | step 40 | 1 of 1 |") == 1 and 'license: "mit"' in card
    assert r"| news | a \| \<img src=x\> # b |" in card
    assert (run.dir / "model" / "model.safetensors").stat().st_mtime_ns == written


def test_an_edited_card_is_kept(run, cli):
    (run.dir / "model" / "README.md").write_text("My own words")
    assert stage.why_outdated(run.config) is None
    assert "was edited" in cli("export", "-c", run.set(export__step=20).file).stderr
    assert (run.dir / "model" / "README.md").read_text() == "My own words"
    assert "20 of 40" in (run.dir / "model" / "README.generated.md").read_text()
