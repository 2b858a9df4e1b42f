"""Against llama.cpp's own programs. The texts are model-written."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mallam import pipeline
from mallam.errors import UserError
from mallam.pretrain import generate
from mallam.pretrain.release import stage
from mallam.pretrain.release.gguf_file import check_architecture, write_gguf
from mallam.pretrain.release.gguf_tokenizer import PRE_TOKENIZERS, GgufTokenizer, pre_tokenizer
from mallam.shards.encoder import CHAT_TEMPLATE
from mallam.tokenizer import bpe, extension
from tests.conftest import wait_until
from tests.pretrain.finetuning.test_finetune import ANSWERS, chat, with_chats
from tests.tokenizer.bases import PUBLISHED

UNMARKED = [
    "Pada 31 Ogos 1957, kanak-kanak itu membeli 12345 biji kuih (RM1,250.50).\r\n\tKata O'Neil:  I'LL go; didn't he?",
    "سلامت داتڠ ک مليسيا، نڬارا يڠ ڤنوه دڠن ڤلباݢاي بوداي.",
    "你好，世界。今天是2018年，天气很好！“真的”",
    "def getValue(x):\n    return x[10:]  # a/b\n\n\n        100 + self.HTTPServer",
]
TEXTS = [*UNMARKED, "வணக்கம், காலை உணவு சாப்பிட்டீர்களா? 2018 இல்", "Ẹgbẹ́ àwọn ọ̀rẹ́ mi", "السَّلَامُ عَلَيْكُمْ"]
SEARCH_PATH = os.pathsep.join([str(Path(__file__).parents[3] / ".tools/llama/bin"), os.environ["PATH"]])


@contextlib.contextmanager
def served(folder):
    """Yields a function that posts to llama-server. llama-completion may exit before its text is flushed."""
    if not (program := shutil.which("llama-server", path=SEARCH_PATH)):
        pytest.skip("llama.cpp is not on PATH or in .tools/llama/bin; .ci/run installs it")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --jinja --temp 0 -t 1 -np 1 -ctk f32 -ctv f32 -fa off".split()

    def post(path, **body):
        assert server.poll() is None
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST", path, json.dumps(body))
            return json.load(connection.getresponse())

    def is_up():
        with contextlib.suppress(ConnectionError):
            return "tokens" in post("/tokenize", content="a")

    with subprocess.Popen([program, "-m", folder / "model.gguf", *options]) as server:
        try:
            wait_until(is_up)
            yield post
        finally:
            server.kill()


def assert_same_in_llama_cpp(folder, prompt=TEXTS[0]):
    """The same ids for every script, and the same greedy continuation."""
    tokenizer, text = AutoTokenizer.from_pretrained(folder), " ".join(TEXTS)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    # The server refuses to return a broken character, which a random model soon writes.
    banned = [id for id in range(len(tokenizer)) if id < 16 or "\ufffd" in tokenizer.decode([id])]
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(ids, max_new_tokens=8, suppress_tokens=banned)[0, ids.numel() :].tolist()
    assert len(set(expected)) > 2
    with served(folder) as post:
        assert post("/tokenize", content=text, add_special=True)["tokens"] == tokenizer(text).input_ids
        bias = [[id, False] for id in banned]
        assert (
            post("/completion", prompt=prompt, n_predict=8, logit_bias=bias, return_tokens=True)["tokens"] == expected
        )


def with_pattern(name, texts=TEXTS):
    tokenizer = Tokenizer(models.BPE(ignore_merges=name == "llama-bpe"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer(name), decoders.ByteLevel()
    alphabet = bpe.pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": bpe.SPECIAL_TOKENS, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=600, **options))
    return tokenizer


def random_model(folder, tokenizer, family="mistral", **settings):
    folder.mkdir(exist_ok=True)
    if isinstance(tokenizer, Tokenizer):
        bpe.save(tokenizer, folder)
    else:
        tokenizer.save_pretrained(folder)
    stored = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(stored | {"model_max_length": 256}))
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": len(tokenizer.get_vocab()), "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, initializer_range=0.2, **sizes | settings))
    for name, parameter in model.named_parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            parameter.data *= 0.1 if family.startswith("gemma") else 1  # or it only repeats its input
    model.save_pretrained(folder)
    check_architecture(json.loads((folder / "config.json").read_text()))
    GgufTokenizer(folder).check([])
    write_gguf(folder, folder / "model.gguf", "test", 16)
    return folder


TOKENIZERS = {
    "o200k": lambda: bpe.train_byte_level(UNMARKED, 500, "o200k"),
    "default": lambda: bpe.train_byte_level(TEXTS, 600),
    "sentencepiece": lambda: bpe.train_sentencepiece(TEXTS * 2, 600),
    **{name: lambda name=name: with_pattern(name) for name in PRE_TOKENIZERS},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_each_kind_of_tokenizer_gives_the_same_ids(kind, tmp_path):
    assert_same_in_llama_cpp(random_model(tmp_path, TOKENIZERS[kind]()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["smollm", "sentencepiece"])
def test_an_extended_base_gives_the_same_ids_and_text(kind, tmp_path):
    known = UNMARKED[::3] * 2
    bpe.save(with_pattern(kind, known) if kind == "smollm" else bpe.train_sentencepiece(known, 400), tmp_path)
    assert extension.extend(tmp_path, TEXTS * 5, 150) > 100
    folder = random_model(tmp_path / "model", Tokenizer.from_file(str(tmp_path / "tokenizer.json")), "llama")
    assert_same_in_llama_cpp(folder, TEXTS[4])


INST_TEMPLATE = "{{ bos_token }}{% for turn in messages %}[INST] {{ turn.content }}[/INST]{% endfor %}"


@pytest.mark.slow
@pytest.mark.parametrize("base", PUBLISHED)
def test_a_published_kind_of_tokenizer_gives_the_same_chat_and_decodes_it(base, tmp_path):
    tokenizer, text = PUBLISHED[base](), " ".join(TEXTS)
    tokenizer.chat_template = INST_TEMPLATE if base == "mistral" else CHAT_TEMPLATE
    messages = chat(TEXTS[3])["messages"]
    with served(random_model(tmp_path, tokenizer)) as post:
        prompt = post("/apply-template", messages=messages)["prompt"]
        ids = post("/tokenize", content=prompt, add_special=True)["tokens"]
        assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert post("/detokenize", tokens=tokenizer.encode(text, add_special_tokens=False))["content"].strip() == text


@pytest.mark.parametrize(
    "settings",
    [{"sliding_window_pattern": 2}, {"attention_bias": True}, {"hidden_activation": "silu"}, {"head_dim": 128}],
)
def test_a_setting_that_the_file_cannot_carry_is_refused(settings):
    rope = {"full_attention": {"rope_type": "default"}}
    gemma = {"model_type": "gemma3_text", "head_dim": 256, "rope_parameters": rope}
    check_architecture(gemma)
    with pytest.raises(UserError, match="cannot be written as GGUF"):
        check_architecture(gemma | settings)


def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused(tmp_path):
    bpe.save(bpe.train_byte_level(TEXTS, 600, "o200k"), tmp_path)
    with pytest.raises(UserError, match="into other tokens"):
        GgufTokenizer(tmp_path).check([])


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "mistral": {},
    "llama": {"rope_parameters": {**LLAMA3_ROPE, "original_max_position_embeddings": 16, "rope_theta": 500.0}},
    "qwen2": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3": {},
    "gemma": {},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 32},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_same_greedy_text(family, tmp_path):
    folder = random_model(
        tmp_path / "model", TOKENIZERS.get(family, TOKENIZERS["default"])(), family, **FAMILIES[family]
    )
    assert_same_in_llama_cpp(folder)


@pytest.mark.slow
def test_a_trained_and_a_tuned_model_say_the_same_in_llama_cpp(run, cli):
    for bits in (16, 8):
        cli("export", "-c", run.file, "--gguf", "--bits", bits)
        assert_same_in_llama_cpp(run.dir / "model", "Ibu saya")
    pairs = list(ANSWERS.items())[:4]
    pipeline.run(with_chats(run, [chat(*pair) for pair in pairs], steps=40, lr=0.005).config)
    cli("export", "-c", run.file, "--finetuned", "--gguf")
    with served(run.dir / "finetune" / "model") as post:
        for prompt, _ in pairs[:2]:
            (reply,) = post("/v1/chat/completions", **chat(prompt), max_tokens=40)["choices"]
            assert reply["message"]["content"] == generate(run.dir, prompt, chat=True, temperature=0)
            assert reply["finish_reason"] == "stop"
    recipe = (run.dir / "finetune" / "model" / "Modelfile").read_text()
    assert "{{ .Content }}<|end|><|assistant|>{{ else" in recipe and "<s>" not in recipe


def test_the_gguf_follows_the_model_and_replaces_no_file_of_the_users(run, cli):
    folder = run.dir / "model"
    (folder / "model.gguf").write_text("mine")
    assert "did not export" in cli("export", "-c", run.file, "--gguf", status=2).stderr
    (folder / "model.gguf").rename(folder / "Modelfile")
    cli("export", "-c", run.file, "--gguf", "--bits", 8)
    assert (folder / "Modelfile").read_text() == "mine"
    assert "FROM ./model.gguf" in (folder / "Modelfile.generated").read_text()
    before = (folder / "model.gguf").read_bytes()
    cli("export", "-c", run.set(export__step=20).file)
    assert (folder / "model.gguf").read_bytes() != before and stage.why_outdated(run.config) is None
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}
    assert [kinds[f"blk.0.{name}.weight"] for name in ("ffn_up", "ffn_down", "ffn_norm")] == ["Q8_0", "F16", "F32"]
