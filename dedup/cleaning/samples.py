"""Reads a user's sample of a language, or of good text."""

import re
from pathlib import Path

from mallam.errors import UserError
from mallam.readers import blocks, find_files

from .repairs import repaired

_SAMPLE_CHARACTERS, _PIECE_CHARACTERS, _MIN_SAMPLE_CHARACTERS = 1_000_000, 1000, 2000


def read_sample(path: Path) -> list[str]:
    """The start of a sample's text, in pieces of one size, whether it is one book or many sentences."""
    text = ""
    for block in blocks(find_files([path]), "sample"):
        try:
            text += "".join(f"{each}\n" for each in block.read().documents["text"].to_pylist())
        except UserError as error:
            remedy = "Options for reading do not apply to a sample: fix the file, or save its text as a UTF-8 .txt."
            raise UserError(f"{error} {remedy}") from None
        if len(text) >= _SAMPLE_CHARACTERS:
            break
    if len(text) < _MIN_SAMPLE_CHARACTERS:
        raise UserError(f"The sample {path} has only {len(text):,} characters of text. Give about 100 kB.")
    return repaired(re.findall(rf"(?s).{{1,{_PIECE_CHARACTERS}}}\S{{0,40}}", text[:_SAMPLE_CHARACTERS]))
