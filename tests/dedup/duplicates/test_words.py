import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.documents import utf8_buffers
from mallam.words import PhraseIndex, ngram_hashes, split_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Kanak-kanak BERMAIN, RM50!", ["kanak", "kanak", "bermain", "rm50"]),
        ("ڤلاجر ڬمبيرا، بوکن؟", ["ڤلاجر", "ڬمبيرا", "بوکن"]),
        ("كَتَبَ الوَلَدُ ٣", ["كَتَبَ", "الوَلَدُ", "٣"]),
        ("தமிழ் ஒரு மொழி.", ["தமிழ்", "ஒரு", "மொழி"]),
        ("我用iPhone15。𠀀", ["我", "用", "iphone15", "𠀀"]),
        ("ไทย カナ", ["ไ", "ท", "ย", "カ", "ナ"]),
        ("ሰላም፡ዓለም Ẹ̀kọ́", ["ሰላም", "ዓለም", "ẹ̀kọ́"]),
        ("İzmir ΟΔΟΣ οδος", ["izmir", "οδοσ", "οδοσ"]),
        ("def add_one(x):\n\treturn x+1", ["def", "add", "one", "x", "return", "x", "1"]),
        ("❤️ … \U0010ffff", []),
    ],
)
def test_words_in_each_script(text, words):
    assert split_words(text) == words
    assert ngram_hashes([text], 1).values.tolist() == ngram_hashes(words, 1).values.tolist()
    assert len(ngram_hashes([text], 1).values) == len(words)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.text() | st.text("aAbB 中文éÉி.", max_size=30)), st.integers(1, 6), st.booleans())
def test_hashes_are_equal_exactly_when_the_words_are(texts, n, keep_short):
    hashes = ngram_hashes(texts, n, keep_short=keep_short)
    pairs = set()
    for index, text in enumerate(texts):
        words = split_words(text)
        grams = [tuple(words[at : at + n]) for at in range(len(words) - n + 1)]
        if keep_short and 0 < len(words) < n:
            grams = [tuple(words)]
        pairs |= set(zip(grams, hashes.of(index).tolist(), strict=True))
    assert len(pairs) == len({gram for gram, _ in pairs}) == len({value for _, value in pairs})


def test_every_arrow_layout_gives_the_same_hashes():
    texts = ["satu dua", "", "tiga 中"]
    expected = ngram_hashes(texts, 1)
    for layout in (
        pa.array(["x", *texts, "y"]).slice(1, 3),
        pa.chunked_array([texts[:1], texts[1:]]),
        pa.array(["satu dua", None, "tiga 中"]),
        pa.array(texts).dictionary_encode(),
    ):
        hashes = ngram_hashes(layout, 1)
        assert np.array_equal(hashes.values, expected.values)
        assert np.array_equal(hashes.offsets, expected.offsets)
    assert utf8_buffers(pa.chunked_array([], pa.string()))[1].tolist() == [0]


def test_a_cut_character_does_not_run_into_the_next_text():
    cut = pa.array([b"satu \xe4\xb8", b"dua"]).view(pa.string())
    assert ngram_hashes(cut, 1).values.tolist() == ngram_hashes(["satu", "dua"], 1).values.tolist()


def test_phrases_are_found_whole_or_by_a_long_run():
    phrases = [
        "Apakah ibu negara Malaysia?",
        "a b c d e f g",
        "ya",
        "马来西亚的首都",
        "apakah ibu negara malaysia",
    ]
    index = PhraseIndex(phrases, n=5, min_words=3)
    documents = [
        "ya, ibu negara Malaysia",
        "Q: apakah IBU negara Malaysia",
        "x c d e f g",
        "a b c d",
        "问马来西亚的首都吗",
        "问马来西亚的",
    ]
    assert index.find(documents).tolist() == [[1, 0], [1, 4], [2, 1], [4, 3]]
    assert index.searched.tolist() == [True, True, False, True, True]
    assert PhraseIndex(["a <u>b</u> c d e"]).find(["a b c d e"]).tolist() == [[0, 0]]
    assert PhraseIndex([]).find(documents).tolist() == index.find([]).tolist() == []


@pytest.mark.parametrize(
    "forms",
    [
        ("Işık ırmağın İstanbul için", "IŞIK IRMAĞIN İSTANBUL İÇİN", "Işık ırmağın İstanbul için".lower()),
        ("die große Straße", "DIE GROSSE STRASSE", "DIE GROẞE STRAẞE"),
        ("ﬁnal οδος", "FINAL ΟΔΟΣ"),
    ],
)
def test_case_is_folded_as_in_turkish_and_german(forms):
    hashes = ngram_hashes(forms, 1)
    assert len({tuple(hashes.of(index)) for index in range(len(forms))}) == 1
    assert len({tuple(split_words(form)) for form in forms}) == 1
