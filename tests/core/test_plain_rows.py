"""Arrow's reading of JSON lines is only a short cut: it must give what Python gives."""

import json
import random

import numpy as np
import pytest

from mallam.readers import ReadOptions
from mallam.readers.json_lines import LineBlock, plain_columns

KEYS = ["text", "Text", "content", "id", "ID", "url", "lang", " Lang", "messages", "score", "meta", "prompt", "answer"]
VALUES = ["satu", "", "é", "\ud800", "\U0001f600", None, 7, 2**70, 1.5, True, ["a"], {"site": "b"}, {"n": [1]}]
VALUES += [[{"role": "user", "content": "Apa?"}]]


def lines_mostly_alike(rng):
    first = {key: rng.choice(VALUES) for key in rng.sample(KEYS, rng.randrange(4))}
    first[rng.choice(KEYS[:3])] = "teks"
    changed = first | {rng.choice([*KEYS, *first]): rng.choice(VALUES)}
    fewer = {key: value for key, value in first.items() if rng.random() < 0.8}
    lines = [json.dumps(row).encode() for row in (first, rng.choice([first, changed]), fewer)]
    lines[-1] = lines[-1].replace(b"\\u00e9", rng.choice([b"\xe9", b"\xc3\xa9"]))
    return b"\n".join(lines) + b"\n"


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("text_field", [None, "content", "id", "meta.site"])
def test_arrow_and_python_agree(full, text_field):
    rng, options = random.Random(0), ReadOptions(skip_bad_rows=True, text_field=text_field)
    for _ in range(400):
        content = lines_mostly_alike(rng)
        block = LineBlock("s", options, len(content), "a.jsonl", "a", 1, 1, content)
        assert block.read(full) == block.rows_of(block.entries(), full), content


def test_rows_with_other_fields_are_still_read_by_arrow():
    row = {"id": 3, "text": "satu", "score": 1, "tags": ["a"], "meta": {"site": None, "paid": False}}
    lines = [json.dumps(row).encode() + b"\n", json.dumps(row | {"score": 0.5, "meta": {"site": "b"}}).encode() + b"\n"]
    columns = plain_columns(b"".join(lines), np.array([0, len(lines[0])]), ReadOptions(), full=False)
    assert (columns["id"].to_pylist(), columns["text"].to_pylist()) == (["3", "3"], ["satu", "satu"])
