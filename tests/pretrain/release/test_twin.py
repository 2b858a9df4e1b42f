"""Adding the difference of the base's instruct twin."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mallam import pipeline
from mallam.errors import UserError
from mallam.pretrain.release import stage
from tests.tokenizer.bases import PUBLISHED

from .runs import _trained, new_run
from .test_gguf import served

TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def change_weights(folder, change):
    torch.manual_seed(0)
    weights = {name: change(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def adapting(tmp_path, tmp_path_factory, fork_server):
    """A run that has not begun. Its twin renames one of the base's special tokens, and ends turns with it."""
    inputs, base, twin = _trained(tmp_path_factory.getbasetemp() / "release"), tmp_path / "base", tmp_path / "twin"
    shutil.copytree(inputs / "run/model", base, ignore=shutil.ignore_patterns("manifest.json", ".*"))
    shutil.copytree(base, twin)
    change_weights(twin, lambda tensor: tensor + 0.01 * torch.randn_like(tensor))
    edit(twin / "tokenizer.json", "<|end|>", "<|stop|>")
    (twin / "chat_template.jinja").write_text(TEMPLATE)
    (twin / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    run = new_run(tmp_path / "run", ".", inputs).set(model={"init_from": str(base)}, train__steps=2, train__lr=0.001)
    return run.set(tokenizer={"use": str(base), "add_tokens": 10}, export__instruct_twin=str(twin))


@pytest.mark.slow
def test_the_export_is_the_run_plus_the_difference_and_chats_as_the_twin_does(adapting, tmp_path, cli):
    pipeline.run(adapting.config)
    folder, trained = adapting.dir / "model", adapting.tensors()
    base, twin, exported = (
        load_file(at / "model.safetensors") for at in (tmp_path / "base", tmp_path / "twin", folder)
    )
    splitter, ours = (Tokenizer.from_file(str(at / "tokenizer.json")) for at in (tmp_path / "base", folder))
    added = [ours.id_to_token(id) for id in range(splitter.get_vocab_size(), ours.get_vocab_size())]
    assert added
    for name, tensor in exported.items():
        difference = twin[name] - base[name]
        if len(tensor) > len(difference):
            means = [difference[[piece.id for piece in splitter.model.tokenize(token)]].mean(0) for token in added]
            difference = torch.cat([difference, torch.stack(means)])
        torch.testing.assert_close(tensor, torch.from_numpy(trained[name]).view_as(tensor) + difference)

    messages, stop = [{"role": "user", "content": "Ibu saya"}], splitter.token_to_id("<|end|>")
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert ids[-2:] == [stop, splitter.token_to_id("<|assistant|>")]
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [2, 3, stop]
    assert "difference between twin and that base" in (folder / "README.md").read_text()

    assert stage.why_outdated(adapting.config) is None
    change_weights(tmp_path / "twin", lambda tensor: tensor * 1.01)
    assert "twin" in stage.why_outdated(adapting.config)
    cli("export", "-c", adapting.file, "--gguf")
    assert "{{ .Content }}<|stop|><|assistant|>" in (folder / "Modelfile").read_text()
    with served(folder) as post:
        reply = post("/v1/chat/completions", messages=messages, max_tokens=6)
    assert reply["usage"]["prompt_tokens"] == len(ids)


def published_base(folder, family, tokenizer, rows):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
    config = AutoConfig.for_model(family, num_attention_heads=2, num_key_value_heads=1, vocab_size=rows, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_gemma_3_chat_model_is_continued_though_a_token_has_no_row_and_still_ends_its_turns(adapting, tmp_path):
    tokenizer = PUBLISHED["gemma3"]()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}<end_of_turn>\n{% endfor %}"
    base = str(published_base(tmp_path / "gemma", "gemma3_text", tokenizer, len(tokenizer) - 1))
    pipeline.run(adapting.set(model={"init_from": base}, tokenizer={"use": base}, export={}).config)
    stop_ids = json.loads((adapting.dir / "model/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(stop_ids) == ["<eos>", "<end_of_turn>"]


@pytest.mark.slow
def test_a_token_that_only_the_bases_settings_list_keeps_its_row_beside_added_tokens(adapting, tmp_path):
    tokenizer = PUBLISHED["qwen"]()
    base, think = published_base(tmp_path / "qwen", "qwen3", tokenizer, len(tokenizer) + 4), len(tokenizer)
    twin = shutil.copytree(base, tmp_path / "qwen-chat")
    tokenizer.add_tokens(["<think>"])
    listed = {id: {"content": t.content, "special": t.special} for id, t in tokenizer.added_tokens_decoder.items()}
    edit(base / "tokenizer_config.json", '"eos_token"', f'"added_tokens_decoder": {json.dumps(listed)}, "eos_token"')
    tokenizer.chat_template, tokenizer.eos_token = TEMPLATE, "<|im_end|>"
    tokenizer.save_pretrained(twin)
    change_weights(twin, lambda tensor: tensor + 0.01 * torch.randn_like(tensor))
    adapting.set(model={"init_from": str(base)}, tokenizer__use=str(base), export__instruct_twin=str(twin))
    pipeline.run(adapting.config)
    rows = [load_file(at / "model.safetensors")["model.embed_tokens.weight"] for at in (adapting.dir / "model", twin)]
    torch.testing.assert_close(rows[0][think], rows[1][think], rtol=0, atol=1e-4)
    assert len(rows[0]) == think + 1 + 10
    assert AutoTokenizer.from_pretrained(adapting.dir / "model").encode("<think>") == [think]


def add_a_token(twin):
    tokenizer = Tokenizer.from_file(str(twin / "tokenizer.json"))
    tokenizer.add_special_tokens(["<think>"])
    tokenizer.save(str(twin / "tokenizer.json"))


def drop_the_template(twin):
    (twin / "chat_template.jinja").unlink()
    edit(twin / "tokenizer_config.json", '"chat_template"', '"unused"')


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda twin: change_weights(twin, torch.randn_like), "its weights are unrelated"),
        (lambda twin: edit(twin / "config.json", '"num_hidden_layers": 2', '"num_hidden_layers": 1'), "is 1, not 2"),
        (lambda twin: edit(twin / "tokenizer.json", '"~":', '"~~":'), "its tokenizer is another"),
        (lambda twin: (twin / "model.safetensors").write_bytes(b"cut"), "cannot read"),
        (add_a_token, "take the same ids"),
        (drop_the_template, "has no chat template"),
        (shutil.rmtree, "Fix the path"),
    ],
)
def test_a_twin_that_does_not_match_is_refused_before_any_work(adapting, tmp_path, spoil, message):
    spoil(tmp_path / "twin")
    with pytest.raises(UserError, match=f"export.instruct_twin: .*{message}"):
        pipeline.run(adapting.config)
    assert not (adapting.dir / "documents").exists()
