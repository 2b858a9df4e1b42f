"""Tiny tokenizers that are laid out as the published bases' are. The text is model-written."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

KNOWN = 3 * [
    "The old fisherman didn't sell 12 boats at the town market, because of the rain.\n\nHe said so.",
    "def getValue(x):\n    return x[10:]  # a/b\n\n\n        100 + self.HTTPServer",
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _learnt(pre_tokenizer, first_tokens, alphabet):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    options = {"special_tokens": first_tokens, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(KNOWN, trainers.BpeTrainer(vocab_size=400, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def _byte_level():
    split = pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _sentencepiece(special):
    return _learnt(pre_tokenizers.Metaspace(), [*special, *(f"<0x{byte:02X}>" for byte in range(256))], [])


def _plain(*tokens):
    return [AddedToken(token, normalized=False) for token in tokens]


def qwen():
    """NFC, no begin token, and added tokens after the vocabulary, of which some are not special."""
    tokenizer = Qwen2Tokenizer(*_learnt(_byte_level(), [], pre_tokenizers.ByteLevel.alphabet()))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(_plain("<tool_call>"))
    return tokenizer


def llama3():
    """A word that is in the vocabulary skips the merges."""
    learnt = _learnt(_byte_level(), [], pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE(*learnt, ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = _byte_level(), decoders.ByteLevel()
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, add_bos_token=True, **roles)


def mistral():
    """A space before the first word of a text, and none after a special token."""
    vocabulary, merges = _sentencepiece(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    tokenizer = LlamaTokenizer(vocabulary, merges, add_bos_token=True)
    tokenizer.add_tokens(["[INST]", "[/INST]"], special_tokens=True)
    return tokenizer


def gemma3():
    """Runs of spaces and newlines are added tokens, and the last token has no row in the text models."""
    runs = ["▁▁", "▁▁▁▁", "\n", "\n\n", "<table>"]
    vocabulary, merges = _sentencepiece(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>", *runs])
    tokenizer = GemmaTokenizer(vocabulary, [*merges, ("▁", "▁"), ("▁▁", "▁▁")], add_bos_token=True)
    tokenizer.add_tokens(_plain(*runs))
    tokenizer.add_tokens(["<end_of_turn>", "<image_soft_token>"], special_tokens=True)
    return tokenizer


PUBLISHED = {make.__name__: make for make in (qwen, llama3, mistral, gemma3)}
