"""`tokenizer.add_tokens`: goes on with an existing BPE's merges on new text.

The text is encoded by the base, each of its tokens is written as one character, and the stock trainer learns merges
over those. They are appended after the base's own, so old ids stay and no text takes more tokens than before.
"""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from mallam.batching import in_groups
from mallam.errors import UserError

from .bpe import SPLIT_PATTERNS, common_characters

_FIRST_SYMBOL = 0x10000  # from here on, a million code points hold no space or surrogate
_BATCH_BYTES = 1_000_000
_DIGITS = frozenset("0123456789")
_Merge = tuple[str, str]


def extend(folder: Path, texts: Sequence[str], count: int) -> int:
    """Adds up to `count` tokens to the folder's tokenizer.json, and returns how many the text was enough for."""
    definition = read_extensible(folder)
    model = definition["model"]
    # The library renumbers added tokens that the model lacks whenever the model grows.
    model["vocab"] |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    model["merges"] = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    characters = _missing_characters(definition, texts)[: count // 2]
    definition = _with_tokens(definition, characters, [])
    wanted = count - len(characters)
    merges = _usable(_learn(_load(definition), definition, texts, wanted + wanted // 4 + 100), definition)
    grown = _load(_with_tokens(definition, ["".join(merge) for merge in merges], merges)).model
    reachable = [merge for merge in merges if len(grown.tokenize("".join(merge))) == 1]
    merges = _usable(reachable, definition)[:wanted]
    definition = _with_tokens(definition, ["".join(merge) for merge in merges], merges)
    (folder / "tokenizer.json").write_text(Tokenizer.from_str(json.dumps(definition)).to_str(), encoding="utf-8")
    return len(characters) + len(merges)


def read_extensible(folder: Path) -> dict[str, Any]:
    definition: dict[str, Any] = json.loads((folder / "tokenizer.json").read_bytes())
    model = definition["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UserError(
            f"tokenizer.add_tokens extends byte-level and SentencePiece BPE, and tokenizer.use names another kind "
            f"({model.get('type', 'unknown')}). Remove add_tokens, or choose another base."
        )
    return definition


def split_limits(folder: Path, texts: dict[str, list[str]]) -> dict[str, int]:
    """For each language whose words the tokenizer's split pattern cuts up, the fewest tokens that it can reach."""
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json")).pre_tokenizer
    ours, limits = pre_tokenizers.Split(Regex("|".join(SPLIT_PATTERNS["o200k"])), "isolated"), {}
    for language, group in texts.items() if theirs else ():
        pieces, words = (sum(len(split.pre_tokenize_str(text)) for text in group) for split in (theirs, ours))
        if pieces > 1.5 * words:
            limits[language] = pieces
    return limits


def _missing_characters(definition: dict[str, Any], texts: Sequence[str]) -> list[str]:
    """What must become a token before any merge is learnt."""
    wanted = []
    if _is_byte_level(definition):  # SmolLM2 lacks some bytes, and loses them from any text
        wanted = sorted(pre_tokenizers.ByteLevel.alphabet())
    elif definition["model"].get("byte_fallback"):  # tokens such as <0xE0> cannot be merged
        wanted = list(filter(_is_letter, common_characters(texts, 1 << 16)))
    return [character for character in wanted if character not in definition["model"]["vocab"]]


def _learn(base: Tokenizer, definition: dict[str, Any], texts: Sequence[str], count: int) -> list[_Merge]:
    spellings = {number: token for token, number in definition["model"]["vocab"].items()}
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    alphabet = [chr(_FIRST_SYMBOL + number) for number in spellings]
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + count, initial_alphabet=alphabet, min_frequency=2, show_progress=False
    )
    learner.train_from_iterator(list(_as_symbols(base, texts, by_letters=not _is_byte_level(definition))), trainer)

    def spelt(symbols: str) -> str:
        return "".join(spellings[ord(symbol) - _FIRST_SYMBOL] for symbol in symbols)

    return [(spelt(left), spelt(right)) for left, right in json.loads(learner.to_str())["model"]["merges"]]


def _as_symbols(base: Tokenizer, texts: Sequence[str], by_letters: bool) -> Iterator[str]:
    """Each text as a character a token, with a space wherever no merge may cross.

    That is between the base's own words and, for a SentencePiece base, which may have none, around all but letters.
    Numbers stay spelt as the base model learnt them.
    """
    for batch, _ in in_groups(((text, len(text)) for text in texts), _BATCH_BYTES):
        for encoding in base.encode_batch(batch, add_special_tokens=False):
            symbols, last_word, is_open = [], None, False
            for number, token, word in zip(encoding.ids, encoding.tokens, encoding.word_ids, strict=True):
                is_number = not _DIGITS.isdisjoint(token)
                joins = word == last_word and is_open and not is_number and (not by_letters or _is_letter(token[0]))
                symbols.append(" " * (not joins) + chr(_FIRST_SYMBOL + number))
                last_word, is_open = word, not is_number and (not by_letters or token == "▁" or _is_letter(token[-1]))
            yield "".join(symbols)


def _usable(merges: Sequence[_Merge], definition: dict[str, Any]) -> list[_Merge]:
    """Those that make a new token from known ones. Making an old token could forge a special one."""
    known, usable = set(definition["model"]["vocab"]), []
    added = {token["content"] for token in definition["added_tokens"]}
    for left, right in merges:
        if left in known and right in known and left + right not in known and added.isdisjoint((left, right)):
            known.add(left + right)
            usable.append((left, right))
    return usable


def _with_tokens(definition: dict[str, Any], tokens: Sequence[str], merges: Sequence[_Merge]) -> dict[str, Any]:
    model = definition["model"]
    numbered = {token: number for number, token in enumerate(tokens, max(model["vocab"].values()) + 1)}
    return definition | {"model": model | {"vocab": model["vocab"] | numbered, "merges": [*model["merges"], *merges]}}


def _load(definition: dict[str, Any]) -> Tokenizer:
    tokenizer = Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))
    tokenizer.encode_special_tokens = True
    return tokenizer


def _is_byte_level(definition: dict[str, Any]) -> bool:
    return '"ByteLevel"' in json.dumps(definition["pre_tokenizer"])


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"
