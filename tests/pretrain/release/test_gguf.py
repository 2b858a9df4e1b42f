"""Against llama.cpp's own programs. The texts are model-written."""

import json
import os
import shutil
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
from mallam.tokenizer import bpe
from tests.pretrain.finetuning.test_finetune import ANSWERS, chat, with_chats

UNMARKED = [
    "Pada 31 Ogos 1957, kanak-kanak itu membeli 12345 biji kuih (RM1,250.50).\r\n\tKata O'Neil:  I'LL go; didn't he?",
    "سلامت داتڠ ک مليسيا، نڬارا يڠ ڤنوه دڠن ڤلباݢاي بوداي.",
    "你好，世界。今天是2018年，天气很好！“真的”",
    "def getValue(x):\n    return x[10:]  # a/b\n\n\n        100 + self.HTTPServer",
]
TEXTS = [*UNMARKED, "வணக்கம், காலை உணவு சாப்பிட்டீர்களா? 2018 இல்", "Ẹgbẹ́ àwọn ọ̀rẹ́ mi", "السَّلَامُ عَلَيْكُمْ"]
SEARCH_PATH = os.pathsep.join([str(Path(__file__).parents[3] / ".tools/llama/bin"), os.environ["PATH"]])


@pytest.fixture
def llama(tmp_path):
    if not shutil.which("llama-completion", path=SEARCH_PATH):
        pytest.skip("llama.cpp is not on PATH or in .tools/llama/bin; .ci/run installs it")

    def call(program, folder, prompt, *options):
        (tmp_path / "prompt").write_bytes(prompt.encode())
        line = [shutil.which(f"llama-{program}", path=SEARCH_PATH), "-m", folder / "model.gguf", "--no-escape"]
        if program == "completion":
            line += ["--temp", "0", "-t", "1", "--no-display-prompt", "--no-warmup", "-ctk", "f32", "-ctv", "f32"]
        line += ["-f", tmp_path / "prompt", *map(str, options)]
        done = subprocess.run(line, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        text = done.stdout.decode(errors="replace")
        return json.loads(text) if program == "tokenize" else text.removesuffix("\n\n")

    return call


def with_pattern(name):
    tokenizer = Tokenizer(models.BPE(ignore_merges=name == "llama-bpe"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer(name), decoders.ByteLevel()
    alphabet = bpe.pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": bpe.SPECIAL_TOKENS, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=600, **options))
    return tokenizer


def random_model(folder, tokenizer, family="mistral", **settings):
    folder.mkdir(exist_ok=True)
    bpe.save(tokenizer, folder)
    stored = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(stored | {"model_max_length": 256}))
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": tokenizer.get_vocab_size(), "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, initializer_range=0.2, **sizes | settings))
    for name, parameter in model.named_parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            parameter.data *= 0.1 if family.startswith("gemma") else 1  # or it only repeats its input
    model.save_pretrained(folder)
    check_architecture(json.loads((folder / "config.json").read_text()))
    write_gguf(folder, folder / "model.gguf", "test", GgufTokenizer(folder, []), 16)
    return folder


TOKENIZERS = {
    "o200k": lambda: bpe.train_byte_level(UNMARKED, 500, "o200k"),
    "default": lambda: bpe.train_byte_level(TEXTS, 600),
    "sentencepiece": lambda: bpe.train_sentencepiece(TEXTS * 2, 600),
    **{name: lambda name=name: with_pattern(name) for name in PRE_TOKENIZERS},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids(kind, tmp_path, llama):
    folder, text = random_model(tmp_path / "model", TOKENIZERS[kind]()), " ".join(TEXTS)
    assert (
        llama("tokenize", folder, text, "--ids", "--log-disable")
        == AutoTokenizer.from_pretrained(folder)(text).input_ids
    )


def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused(tmp_path):
    bpe.save(bpe.train_byte_level(TEXTS, 600, "o200k"), tmp_path)
    with pytest.raises(UserError, match="into other tokens"):
        GgufTokenizer(tmp_path, [])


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
def test_each_family_gives_the_same_greedy_text(family, tmp_path, llama):
    folder = random_model(tmp_path / "model", TOKENIZERS["default"](), family, **FAMILIES[family])
    expected = generate(folder, TEXTS[0], max_tokens=8, temperature=0)
    assert len(set(expected)) > 3
    assert llama("completion", folder, TEXTS[0], "-n", 8, "-no-cnv") == expected


@pytest.mark.slow
def test_a_trained_and_a_tuned_model_say_the_same_in_llama_cpp(run, cli, llama):
    for bits in (16, 8):
        cli("export", "-c", run.file, "--gguf", "--bits", bits)
        said = llama("completion", run.dir / "model", "Ibu saya", "-n", 12, "-no-cnv")
        assert said == generate(run.dir, "Ibu saya", max_tokens=12, temperature=0)
    pairs = list(ANSWERS.items())[:4]
    pipeline.run(with_chats(run, [chat(*pair) for pair in pairs], steps=40, lr=0.005).config)
    cli("export", "-c", run.file, "--finetuned", "--gguf")
    for prompt, _ in pairs[:2]:
        said = llama("completion", run.dir / "finetune" / "model", prompt, "-n", 40, "--jinja", "-cnv", "-st")
        assert said == generate(run.dir, prompt, chat=True, temperature=0) + " [end of text]\n"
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
