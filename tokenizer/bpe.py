"""Our two kinds of BPE, their special tokens and their chat template."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mallam.shards.encoder import CHAT_TEMPLATE

from .merges import count_words, learn_merges

PAD, BEGIN, END, UNKNOWN = "<pad>", "<s>", "</s>", "<unk>"
SPECIAL_TOKENS = [
    *(PAD, BEGIN, END, UNKNOWN),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"),
    *(f"<|spare_{number}|>" for number in range(7)),
]

# OpenAI's o200k pattern and Qwen 3.5's. GPT-2's would cut a Tamil word at every vowel sign.
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")
SPLIT_PATTERNS = {
    "o200k": [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", *_SPACES),
    ],
    "qwen3.5": [_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", *_SPACES],
}

_SPACE_MARK = "▁"
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# SentencePiece reads a "▁" in the text as a space. Spelling it with noncharacters keeps the round trip exact.
_ESCAPES = [("\ufdd0", "\ufdd0\ufdd1"), (_SPACE_MARK, "\ufdd0\ufdd2"), (" ", _SPACE_MARK)]
_MARKED_WORDS = r"▁?[\p{L}\p{M}]+|\p{N}{1,3}|▁?[^▁\s\p{L}\p{M}\p{N}]+|[▁\s]+(?![^▁\s])|[▁\s]"


def train_byte_level(texts: Sequence[str], vocab_size: int, split: str = "qwen3.5") -> Tokenizer:
    pattern, letters = "|".join(SPLIT_PATTERNS[split]), sorted(pre_tokenizers.ByteLevel.alphabet())
    # A byte that is visible in Latin-1 is written as itself, and the others as the letters from U+0100 on.
    visible = bytes(ord(letter) for letter in letters if ord(letter) < 256)
    alphabet = visible + bytes(byte for byte in range(256) if byte not in visible)
    tokens, merges = letters, []
    for left, right in learn_merges(count_words(texts, pattern), alphabet, vocab_size - len(SPECIAL_TOKENS) - 256):
        merges.append((tokens[left], tokens[right]))
        tokens.append(tokens[left] + tokens[right])
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(SPECIAL_TOKENS + tokens)}, merges))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def train_sentencepiece(texts: Sequence[str], vocab_size: int) -> Tokenizer:
    """Merges are learnt within words. A rare character is spelt in bytes, so none is unknown."""
    tokenizer = Tokenizer(models.BPE(unk_token=UNKNOWN, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(*pair) for pair in _ESCAPES])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_MARKED_WORDS), "isolated")
    common = common_characters(texts, (vocab_size - len(SPECIAL_TOKENS) - len(_BYTE_TOKENS)) // 2)
    alphabet = sorted({_SPACE_MARK, *common} - {" "})
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[*SPECIAL_TOKENS, *_BYTE_TOKENS],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    # The byte tokens were special only to get their ids.
    stored = json.loads(tokenizer.to_str())
    stored["added_tokens"] = stored["added_tokens"][: len(SPECIAL_TOKENS)]
    tokenizer = Tokenizer.from_str(json.dumps(stored))
    tokenizer.pre_tokenizer = None
    unescape = [decoders.Replace(written, meant) for meant, written in reversed(_ESCAPES)]
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), *unescape])
    return tokenizer


def common_characters(texts: Sequence[str], most: int) -> list[str]:
    """The commonest first."""
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    for start in range(0, len(texts), 1000):
        points = np.frombuffer("".join(texts[start : start + 1000]).encode("utf-32-le"), np.uint32)
        counts += np.bincount(points, minlength=len(counts))
    return [chr(point) for point in np.argsort(-counts, kind="stable")[:most] if counts[point] > 1]


def save(tokenizer: Tokenizer, folder: Path) -> None:
    """As the files that AutoTokenizer loads."""
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BEGIN} $A", pair=f"{BEGIN} $A {BEGIN} $B", special_tokens=[(BEGIN, SPECIAL_TOKENS.index(BEGIN))]
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": PAD,
        "bos_token": BEGIN,
        "eos_token": END,
        "unk_token": UNKNOWN,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1) + "\n")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
