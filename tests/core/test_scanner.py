"""The short cut through JSON lines agrees with a real parser, or gives up."""

import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.readers import ReadOptions
from mallam.readers.json_lines import LineBlock

scan = LineBlock("s", ReadOptions(), 0, "a.jsonl", "a", 1, 1, b"").scan
FIRST = b'{"id":"0","text":"a"}\n'
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "id", "é"]), inner),
    max_leaves=6,
)
ROWS = st.fixed_dictionaries(
    {"text": st.text(min_size=1) | st.text('ab"\\\n/é中😀', min_size=1, max_size=60)},
    optional={"id": st.text() | st.integers(0), "texts": VALUES, "": VALUES},
)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.lists(ROWS, min_size=1, max_size=4), st.booleans(), st.booleans(), st.sampled_from([None, (" , ", " : ")]))
def test_any_well_formed_rows_are_read(rows, ascii_only, sort, separators):
    lines = [json.dumps(row, ensure_ascii=ascii_only, sort_keys=sort, separators=separators) + "\n" for row in rows]
    content = "".join(lines).encode()
    ids, texts, bounds = scan(content)
    assert texts.to_pylist() == [row["text"] for row in rows]
    assert ids.to_pylist() == [str(row.get("id", "")) for row in rows]
    assert [content[start:stop].decode() for start, stop in itertools.pairwise(bounds)] == lines


def test_a_damaged_line_is_never_misread():
    sound = (
        rb'{"id": 10, "x": [1.5e+3, {"text": null}, [], {}, true, -0], "text": "\u00e9\ud83d\ude00 a\"b\\ long enough"}'
    )
    rng, accepted = random.Random(0), 0
    for _ in range(20_000):
        line = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(line))
            line[at : at + rng.choice([0, 1, 1, 9])] = rng.choices(b'{}[]",:\\ u0d.e-\n\t\xff', k=rng.randint(0, 1))
        if scanned := scan(FIRST + bytes(line) + b"\n"):
            row, accepted = json.loads(line), accepted + 1
            assert scanned.texts.to_pylist() == ["a", row["text"]]
            assert scanned.ids.to_pylist() == ["0", str(row.get("id", ""))]
    assert accepted > 500


@pytest.mark.parametrize(
    "line",
    [
        *(b"", b'"bare"', b'{"text":""}', b'{"text":null}', b'{"Text":"a"}', b'{"text":"a"}\r', b'{"text":"a\\'),
        *(b'{"text":"\\ud800"}', b'{"text":"\\u12', b'{"text":"\xe4\xb8"}', b'{"text":"a"}{"text":"b"}'),
        *(b'{"text":"a","ID":"1"}', b'{"text":"a b","prompt":"a","Answer":"b"}', b'{"text":["a"]}'),
        b'{"text":"a","x":' + b"[" * 100 + b"]" * 100 + b"}",
    ],
)
def test_whatever_needs_judgement_is_left_to_the_readers(line):
    assert scan(FIRST + line + b"\n") is None
