"""Describes a tokenizer in llama.cpp's terms, and refuses one that llama.cpp would split differently.

llama.cpp does not run tokenizer.json. It has a fixed list of split patterns for byte-level BPE, and its own
SentencePiece. So its way is rebuilt here with the `tokenizers` library, and the ids are compared.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from mallam.errors import UserError
from mallam.shards import Encoder

_SUFFIX, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
# llama.cpp's pre-tokenizers, each with the patterns that it applies in turn.
PRE_TOKENIZERS = {
    "qwen35": [rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"],
    "qwen2": [rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"],
    "llama-bpe": [rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"],
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    # Unlike the o200k pattern that it stands for, this one cuts a word at each combining mark.
    "gpt-4o": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?"
        rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
    ],
}
_TAKES_WHOLE_WORDS = ("llama-bpe",)  # a word that is in the vocabulary skips the merges
# Together these tell all the patterns above apart, whatever the vocabulary.
_TELLING_TEXT = "Ia didn't getValue(x) 12345,  6/\n  ya"
_MARKED_TEXT = "காலை"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class GgufTokenizer:
    def __init__(self, folder: Path) -> None:
        self._encoder = Encoder(folder)
        self._stock = AutoTokenizer.from_pretrained(folder)
        definition = json.loads(self._encoder.definition)
        model, self._added = definition["model"], {token["id"]: token for token in definition["added_tokens"]}
        if model["type"] != "BPE":
            raise UserError(f"Only a BPE tokenizer can be written as GGUF, and {folder} holds a {model['type']} one.")
        self._vocabulary: dict[str, int] = model["vocab"]
        self._merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
        self._is_sentencepiece = bool(model.get("byte_fallback"))
        self._adds_space = self._encoder.tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith("▁")
        self._pre_tokenizer = "default" if self._is_sentencepiece else self._nearest_pre_tokenizer()

    def add_to(self, writer: gguf.GGUFWriter, rows: int, end_ids: int | list[int]) -> None:
        """`rows` is the size of the embedding, which may be padded. The last of `end_ids` ends a chat's turn."""
        known = {id: token for token, id in self._encoder.tokenizer.get_vocab().items()}
        tokens = [known.get(id, f"[PAD{id}]") for id in range(rows)]
        writer.add_tokenizer_model("llama" if self._is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self._pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types([self._type(id, known.get(id)) for id in range(rows)])
        if self._is_sentencepiece:
            ranks = self._ranks()
            writer.add_token_scores([-float(ranks.get(token, len(self._merges))) for token in tokens])
            writer.add_add_space_prefix(self._adds_space_in_chat() if self._stock.chat_template else self._adds_space)
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        vocabulary = self._encoder.vocabulary
        writer.add_bos_token_id(vocabulary.end_id if vocabulary.begin_id is None else vocabulary.begin_id)
        writer.add_eos_token_id(vocabulary.end_id)
        writer.add_pad_token_id(vocabulary.pad_id)
        if isinstance(end_ids, list):
            writer.add_eot_token_id(end_ids[-1])
        writer.add_add_bos_token(self._stock("")["input_ids"][:1] == [vocabulary.begin_id])
        writer.add_add_eos_token(False)
        if self._stock.chat_template:
            writer.add_chat_template(self._chat_template())

    def _chat_template(self) -> str:
        # Only transformers knows these tags, which write nothing.
        template = re.sub(r"(\{%-?)\s*(?:end)?generation\s*(-?%\})", r"\1 set _ = 0 \2", self._stock.chat_template)
        lacks_begin = "bos_token" in template and not self._stock.bos_token  # llama.cpp always has one
        return "{% set bos_token = '' %}" * lacks_begin + template

    def _adds_space_in_chat(self) -> bool:
        """llama.cpp puts its space after every special token too, where Mistral's tokenizer puts none."""
        return bool(self._stock.tokenize(f"{self._stock.eos_token}a")[1].startswith("▁"))

    def _type(self, id: int, token: str | None) -> gguf.TokenType:
        if token is None:
            return gguf.TokenType.UNUSED
        if id in self._added and self._added[id]["special"]:
            return gguf.TokenType.CONTROL
        # These are printed as they are spelt, which would turn Gemma's runs of spaces into ▁▁.
        if id in self._added and not (self._is_sentencepiece and "▁" in token):
            return gguf.TokenType.USER_DEFINED
        return gguf.TokenType.BYTE if self._is_sentencepiece and _BYTE.fullmatch(token) else gguf.TokenType.NORMAL

    def _ranks(self) -> dict[str, int]:
        """For each merged token, the place of the first merge that makes it."""
        return {left + right: rank for rank, (left, right) in reversed(list(enumerate(self._merges)))}

    def _nearest_pre_tokenizer(self) -> str:
        def agrees(name: str, text: str) -> bool:
            own = self._encoder.tokenizer.pre_tokenizer
            return bool(own and _pieces(own, text) == _pieces(pre_tokenizer(name), text))

        return max(PRE_TOKENIZERS, key=lambda name: (agrees(name, _TELLING_TEXT), agrees(name, _MARKED_TEXT)))

    def _as_llama_cpp(self) -> Tokenizer:
        if self._is_sentencepiece:
            # It joins any two neighbours that make a token, by that token's rank, whichever pair was learnt.
            ranks, known = self._ranks(), self._vocabulary
            ordered = sorted(known, key=lambda token: ranks.get(token, len(self._merges)))
            splits = ((token[:at], token[at:]) for token in ordered for at in range(1, len(token)))
            merges = [(left, right) for left, right in splits if left in known and right in known]
            rebuilt = Tokenizer(models.BPE(known, merges, byte_fallback=True))
            prefix: list[Any] = [normalizers.Prepend("▁")] if self._adds_space else []
            rebuilt.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        else:
            whole = self._pre_tokenizer in _TAKES_WHOLE_WORDS
            rebuilt = Tokenizer(models.BPE(self._vocabulary, self._merges, ignore_merges=whole))
            rebuilt.pre_tokenizer = pre_tokenizer(self._pre_tokenizer)
        added = [token for _, token in sorted(self._encoder.tokenizer.get_added_tokens_decoder().items())]
        rebuilt.add_tokens(added)
        rebuilt.encode_special_tokens = True
        return rebuilt

    def _token_texts(self) -> Iterator[str]:
        ids = [[id] for id in self._vocabulary.values() if id not in self._added]
        return (f"a\n{text}" for text in self._encoder.tokenizer.decode_batch(ids) if "\ufffd" not in text)

    def check(self, texts: Sequence[str]) -> None:
        """Raises UserError unless llama.cpp would give the same ids for `texts` and for every token's own text."""
        texts = [*self._token_texts(), _TELLING_TEXT, *texts]
        # Two differences are not held against a tokenizer: llama.cpp composes no accents, and reads ▁ as a space.
        texts = [unicodedata.normalize("NFC", text).replace("▁", "_") for text in texts]
        rebuilt = self._as_llama_cpp()
        ours = self._encoder.tokenizer.encode_batch(texts, add_special_tokens=False)
        for text, own, other in zip(texts, ours, rebuilt.encode_batch(texts), strict=True):
            if own.ids != other.ids:
                at = next((at for at, (a, b) in enumerate(zip(own.ids, other.ids, strict=False)) if a != b), 0)
                start, stop = own.offsets[at]
                raise UserError(
                    f"llama.cpp would split {text[start : stop + 20]!r} into other tokens than the model learnt, so no "
                    "GGUF was written. Serve it with transformers, or train anew with the default `tokenizer.split`."
                )


def _pieces(splitter: Any, text: str) -> list[str]:
    return [piece for piece, _ in splitter.pre_tokenize_str(text)]


def pre_tokenizer(name: str) -> Any:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[name]]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
