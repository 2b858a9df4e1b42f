import json
import shutil
from functools import partial

import pytest
import transformers
from pydantic import ValidationError

from mallam.config import load_config
from mallam.config.train import ModelConfig
from mallam.errors import UserError
from mallam.pretrain.engine import check_init_from, model_config
from mallam.pretrain.engine.architecture import FAMILIES, Shape, check_base, check_weights, pretrained_config
from mallam.tokenizer import bpe

from .cases import save_base

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 100,
}


def checkpoint(folder, vocabulary=None, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    (folder / "model.safetensors").touch()
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary or {"a": 0, "b": 1}}}))
    return folder


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("mallam-1.1b", 1_123_117_056),
        ("mallam-3b", 3_027_113_600),
        ("mallam-5b", 5_001_973_760),
        ({"preset": "mallam-1.1b", "tie_embeddings": True}, 1_123_117_056 - 32_000 * 2048),
    ],
)
def test_the_originals_shapes_have_its_parameter_counts(model, parameters):
    import torch
    from transformers import MistralConfig, MistralForCausalLM

    config = model_config(ModelConfig.model_validate(model), 32_000, 4096)
    with torch.device("meta"):
        built = MistralForCausalLM(MistralConfig.from_dict(config))
    assert built.num_parameters() == Shape.of(config).parameters == parameters
    assert (built.config.sliding_window, built.config.max_position_embeddings) == (4096, 32_768)
    assert (built.config.rms_norm_eps, built.config.rope_parameters["rope_theta"]) == (1e-5, 10_000)


def test_keys_change_a_preset_and_a_width_alone_is_enough():
    assert ModelConfig(preset="mallam-3b", layers=2).sizes()["intermediate_size"] == 8640
    assert ModelConfig(preset="mallam-3b", layers=2).sizes()["layers"] == 2
    assert list(map(ModelConfig(hidden_size=384).sizes().get, ["intermediate_size", "heads"])) == [1024, 6]
    assert ModelConfig(heads=4).sizes()["kv_heads"] == 4


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("mallam-1b", "Did you mean 'mallam-1.1b'"),
        ({"hidden_size": 100, "heads": 3}, "multiple of twice the heads"),
        ({"hidden_size": 64, "heads": 4, "kv_heads": 3}, "multiple of kv_heads"),
    ],
)
def test_an_impossible_shape_is_refused(model, message):
    with pytest.raises(ValidationError, match=message):
        ModelConfig.model_validate(model)


def test_an_old_llama_config_is_read_as_transformers_would(tmp_path):
    folder = checkpoint(tmp_path, rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2.0})
    config = model_config(ModelConfig(init_from=folder), 100, 4096)
    assert config["rope_parameters"] == {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    assert (config["num_key_value_heads"], config["head_dim"], config["sliding_window"]) == (4, 8, None)
    assert model_config(ModelConfig(init_from=folder, sliding_window=64), 100, 4096)["sliding_window"] == 64


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"model_type": "gpt2"}, {}, "'gpt2' model, which mallam cannot train"),
        ({"model_type": "gemma2"}, {}, "'gemma2' model"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, {}, "quantised"),
        ({"model_type": "qwen2"}, {"sliding_window": 8}, "sliding_window cannot be set"),
        ({"hidden_size": None}, {}, "lacks hidden_size"),
        ({}, {"layers": 3}, "model.layers is 3"),
    ],
)
def test_a_checkpoint_that_cannot_be_continued_is_refused(tmp_path, changes, settings, message):
    with pytest.raises(UserError, match=message):
        model_config(ModelConfig(init_from=checkpoint(tmp_path, **changes), **settings), 100, 64)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_json_leaves_out_is_what_transformers_assumes(tmp_path, family):
    from transformers import AutoConfig

    folder = checkpoint(tmp_path, model_type=family, num_attention_heads=32, hidden_size=64)
    ours = AutoConfig.for_model(**model_config(ModelConfig(init_from=folder), 100, 64)).to_dict()
    theirs = AutoConfig.from_pretrained(folder).to_dict()
    keys = theirs.keys() - {"architectures", "_name_or_path", "pad_token_id", "head_dim"}
    assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}
    assert ours["head_dim"] == (theirs.get("head_dim") or 2)


def _cut_short(base):
    file = min(base.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-10])


_ADDING = ["tokenizer.use=./fine", "tokenizer.add_tokens=5"]


def _reconfigure(base, **changes):
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (None, ["model.init_from=modles/base"], "modles/base/config.json"),
        (partial(_reconfigure, model_type="phi3"), [], "'phi3' model"),
        (partial(_reconfigure, num_hidden_layers=3), [], "lacks model.layers.2"),
        (partial(_reconfigure, intermediate_size=64), [], "has the shape"),
        (partial(_reconfigure, tie_word_embeddings=True), [], "Set tie_word_embeddings to false"),
        (_cut_short, [], "Download it again"),
        (lambda base: (base / "tokenizer.json").unlink(), _ADDING, "has no tokenizer.json"),
        (None, ["model.layers=5"], "model.layers is 5"),
        (None, ["tokenizer.use=null"], "Set tokenizer.use"),
        (None, ["tokenizer.use=./other"], "is not that of model.init_from"),
        (None, ["tokenizer.use=hf://Someone/Other"], "hf://Someone/Other is not that of model.init_from"),
    ],
)
def test_an_unusable_base_is_refused_before_any_data_work(cli, tmp_path, monkeypatch, spoil, settings, message):
    monkeypatch.chdir(tmp_path)
    save_base("mistral", tmp_path / "base")
    shutil.copy(checkpoint(tmp_path / "same") / "tokenizer.json", tmp_path / "base")
    checkpoint(tmp_path / "other", vocabulary={"z": 0})
    bpe.save(bpe.train_byte_level(["ab"], 300), checkpoint(tmp_path / "fine"))
    from_folder = transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: from_folder(tmp_path / "fine"))
    if spoil:
        spoil(tmp_path / "base")
    (tmp_path / "text.jsonl").write_text('{"text": "Selamat pagi"}\n')
    run_file = "{run_dir: run, sources: {a: text.jsonl}, model: {init_from: base}, tokenizer: {use: ./base}}"
    (tmp_path / "run.yaml").write_text(run_file)
    overrides = [word for setting in settings for word in ("--set", setting)]
    assert message in cli("run", "-c", "run.yaml", *overrides, status=2).stderr
    assert not (tmp_path / "run" / "documents").exists()


def test_a_tied_base_may_store_a_copy_of_its_embedding_as_qwen3_does(tmp_path):
    model = save_base("qwen3", tmp_path / "untied")
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    model.save_pretrained(tmp_path)
    _reconfigure(tmp_path, tie_word_embeddings=True)
    check_weights(tmp_path, Shape.of(pretrained_config(tmp_path)))
    assert b"lm_head.weight" in (tmp_path / "model.safetensors").read_bytes()


def test_only_a_hub_name_is_downloaded_and_only_once(tmp_path, monkeypatch):
    asked = []

    def download(name, local_dir, allow_patterns, **_):
        asked.append((name, "model*.safetensors" in allow_patterns))
        if len(asked) == 1:
            raise ConnectionResetError("a passing fault")
        save_base("qwen2", local_dir)

    def check(init_from):
        (tmp_path / "run.yaml").write_text(f"{{run_dir: run, model: {{init_from: '{init_from}'}}}}")
        check_base(config := load_config(tmp_path / "run.yaml"))
        return config

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    (tmp_path / "bases").mkdir()
    for mistyped in ("bases/qwne", "bsaes/qwen", "modles/qwen", "Someone/Tiny", "qwen"):
        with pytest.raises(UserError, match="Fix the path"):
            check(mistyped)
    assert asked == []
    assert check("hf://Someone/Tiny") == check("hf://Someone/Tiny")
    assert asked == [("Someone/Tiny", False)] * 2 + [("Someone/Tiny", True)]


def test_a_missing_folder_missing_weights_and_another_tokenizer_are_found_before_training(tmp_path):
    model = ModelConfig(init_from=tmp_path / "model")
    with pytest.raises(UserError, match="Fix the path"):
        check_init_from(model, tmp_path)
    check_init_from(model, checkpoint(tmp_path / "model"))
    with pytest.raises(UserError, match="own tokenizer"):
        check_init_from(model, checkpoint(tmp_path / "other", vocabulary={"a": 1, "b": 0}))
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"no model\.safetensors"):
        check_init_from(model, tmp_path / "model")


def test_pretrained_weights_are_read_by_slice_and_checked(tmp_path):
    import torch

    from mallam.pretrain.engine import Slice
    from mallam.pretrain.engine.pretrained import PretrainedWeights

    torch.save({"w": torch.arange(12.0).view(4, 3)}, tmp_path / "pytorch_model.bin")
    weights = PretrainedWeights(tmp_path, {})
    assert weights.read(Slice("w", (4, 3), 4, torch.empty(6))).tolist() == [4, 5, 6, 7, 8, 9]
    with pytest.raises(UserError, match="has the shape"):
        weights.read(Slice("w", (3, 4), 0, torch.empty(1)))
    with pytest.raises(UserError, match="lacks v"):
        weights.read(Slice("v", (4, 3), 0, torch.empty(1)))
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"cannot read .*model\.safetensors"):
        PretrainedWeights(tmp_path, {})


@pytest.mark.parametrize("stored_rows", [4, 5])  # Qwen has spare rows, which new tokens take
def test_added_tokens_start_from_their_old_pieces_in_any_slice(tmp_path, stored_rows):
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models

    from mallam.pretrain.engine import Slice
    from mallam.pretrain.engine.pretrained import PretrainedWeights, pieces_of_added_tokens

    old, merges = {"a": 0, "b": 1, "c": 2, "ab": 3}, [("a", "b")]
    (tmp_path / "new").mkdir()
    Tokenizer(models.BPE(old, merges)).save(str(tmp_path / "tokenizer.json"))
    Tokenizer(models.BPE(old | {"abc": 4, "ca": 5, "z": 6}, merges)).save(str(tmp_path / "new" / "tokenizer.json"))
    matrix = torch.randn(stored_rows, 3)
    save_file({"lm_head.weight": matrix}, tmp_path / "model.safetensors")
    wanted = torch.stack([*matrix[:4], matrix[[3, 2]].mean(0), matrix[[2, 0]].mean(0), matrix.mean(0)]).flatten()

    weights = PretrainedWeights(tmp_path, pieces_of_added_tokens(tmp_path, tmp_path / "new"))
    for start, stop in [(0, 21), (4, 14), (16, 21)]:
        found = weights.read(Slice("lm_head.weight", (7, 3), start, torch.empty(stop - start)))
        torch.testing.assert_close(found, wanted[start:stop])
    with pytest.raises(UserError, match=r"use 7 tokens.* own tokenizer"):
        PretrainedWeights(tmp_path, {}).read(Slice("lm_head.weight", (7, 3), 0, torch.empty(1)))
