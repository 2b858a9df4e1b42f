"""Tokens, bytes a token and round trip for each language, for this tokenizer and any others."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mallam.console import say, table
from mallam.errors import UserError

from . import existing
from .extension import split_limits

OURS, BASE = "this", "base"
_SHOWN_LANGUAGES = 12

Codec = tuple[Callable[[list[str]], list[list[int]]], Callable[[list[int]], str]]
"""Texts to ids, and one text's ids back to text."""


def load(name: Path | str) -> Codec:
    """A folder, a Hub name, a URL, a tokenizer.json, or a SentencePiece model file."""
    path = existing.locate(name)
    if isinstance(path, Path) and path.is_file():
        return _from_json(path) if path.suffix == ".json" else _from_sentencepiece(path)
    if isinstance(path, Path) and existing.is_ready(path):
        return _from_json(path / "tokenizer.json")
    with tempfile.TemporaryDirectory() as folder:
        existing.fetch(name, Path(folder), for_training=False)
        return _from_json(Path(folder, "tokenizer.json"))


def _from_json(path: Path) -> Codec:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer that `tokenizers` can load: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return (
        lambda texts: [result.ids for result in tokenizer.encode_batch_fast(texts, add_special_tokens=False)],
        lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
    )


def _from_sentencepiece(path: Path) -> Codec:
    try:
        import gigatoken

        tokenizer = gigatoken.Tokenizer.from_sentencepiece(path)
    except Exception as error:  # any of protobuf's faults
        raise UserError(f"Cannot read {path} as a SentencePiece BPE model ({error}). Name a folder.") from None
    return tokenizer.encode_batch_list, lambda ids: tokenizer.decode(ids).decode(errors="replace")


def measure(codecs: Mapping[str, Codec], texts: Mapping[str, list[str]]) -> list[dict[str, Any]]:
    """A row for each language, largest first, and tokenizer. `round_trip` is the share of exact documents."""
    sizes = {language: sum(len(text.encode()) for text in group) for language, group in texts.items()}
    rows = []
    for language in sorted(sizes, key=lambda language: (-sizes[language], language)):
        for name, (encode, decode) in codecs.items():
            encoded = encode(texts[language])
            tokens = sum(map(len, encoded))
            exact = sum(decode(ids) == text for ids, text in zip(encoded, texts[language], strict=True))
            row = {"language": language, "tokenizer": name, "documents": len(encoded), "bytes": sizes[language]}
            rates = {"bytes_per_token": sizes[language] / max(tokens, 1), "round_trip": exact / len(encoded)}
            rows.append({**row, "tokens": tokens, **rates})
    return rows


def show(rows: Sequence[Mapping[str, Any]]) -> None:
    ours = {row["language"]: row["tokens"] for row in rows if row["tokenizer"] == OURS}
    shown = list(ours)[:_SHOWN_LANGUAGES]
    lines = [
        (
            *(row[key] for key in ("language", "tokenizer", "tokens")),
            round(row["bytes_per_token"], 2),
            "exact" if row["round_trip"] == 1 else f"{row['round_trip']:.1%}",
            None if row["tokenizer"] == OURS else round(ours[row["language"]] / max(row["tokens"], 1), 3),
        )
        for row in rows
        if row["language"] in shown
    ]
    columns = 5 if len(rows) == len(ours) else 6
    header = ["held-out text", "tokenizer", "tokens", "bytes a token", "round trip", "ours / theirs"]
    if lines:
        table(header[:columns], [line[:columns] for line in lines])


def show_split_limits(rows: Sequence[Mapping[str, Any]], folder: Path, texts: Mapping[str, list[str]]) -> None:
    """Says for which languages more added tokens would not help."""
    base = {row["language"]: row["tokens"] for row in rows if row["tokenizer"] == BASE}
    for language, fewest in split_limits(folder, {name: texts[name] for name in list(base)[:_SHOWN_LANGUAGES]}).items():
        say(
            f"The base's split pattern cuts up words in {language}, so no added tokens can bring it below "
            f"{fewest / base[language]:.2f} of the base's count."
        )
