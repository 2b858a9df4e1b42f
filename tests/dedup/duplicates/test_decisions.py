"""Which documents go, and in favour of which."""

import gzip
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.dedup import dedup
from mallam.dedup.duplicates.signatures import MAX_HASHES, MISS_CHANCE, band_keys, choose_bands, digests
from mallam.words import ngram_hashes

from .support import (
    LETTERS,
    brute_force,
    families,
    jaccard,
    joined,
    ngrams,
    read_rows,
    removals,
    text,
    words,
    write_texts,
)


def test_arabic_script_documents_are_told_apart(tmp_path, rng):
    texts = [text(rng, 40, "arabic") for _ in range(100)]
    assert removals(tmp_path, texts + texts[:5]) == {100 + number: (number, 1) for number in range(5)}


def test_mandarin_with_one_character_changed_is_a_near_copy(tmp_path, rng):
    first = text(rng, 1000, "han")
    assert removals(tmp_path, [first, first[:500] + "龍" + first[501:]]) == {1: (0, 991 / 1001)}


def test_one_of_each_cluster_remains(tmp_path, rng):
    one, two, five = (text(rng, 200) for _ in range(3))
    texts = [five, two, one, *(f"{five} {number}" for number in range(4)), two.upper()]
    assert {gone: keeper for gone, (keeper, _) in removals(tmp_path, texts).items()} == {3: 0, 4: 0, 5: 0, 6: 0, 7: 1}


def test_nothing_is_removed_by_a_chain(tmp_path, rng):
    long = words(rng, 400)
    texts = [joined(long[start : start + 204]) for start in range(0, 160, 4)]
    assert jaccard(ngrams(texts[0]), ngrams(texts[-1])) < 0.2
    assert removals(tmp_path, texts) == {link: (link - 1, 196 / 204) for link in range(1, 40, 2)}


def test_an_exact_copy_follows_its_first_to_the_keeper(tmp_path, rng):
    first = text(rng, 104)
    assert removals(tmp_path, [first, first + " x", first + " x", first]) == {
        1: (0, 100 / 101),
        2: (0, 100 / 101),
        3: (0, 1),
    }
    reasons = [row["reason"] for row in read_rows(tmp_path / "kept.dropped.jsonl")]
    assert reasons == ["near_duplicate", "near_duplicate", "exact_duplicate"]


def test_texts_shorter_than_an_ngram_are_compared_whole(tmp_path):
    assert removals(tmp_path, ["ya", "tak", "ya"]) == {2: (0, 1)}
    assert removals(tmp_path, ["ya tak", "tak ya", "Ya, tak!", "ya"]) == {2: (0, 1)}


def test_texts_without_words_go_only_as_exact_copies(tmp_path):
    assert removals(tmp_path, ["❤️", "☀️", "...", " ", "❤️"]) == {4: (0, 1)}


@pytest.mark.parametrize("count", [0, 1, 50])
def test_without_duplicates_the_output_is_the_input(tmp_path, rng, count):
    assert removals(tmp_path, [text(rng) for _ in range(count)]) == {}
    assert (tmp_path / "kept.jsonl").read_bytes() == (tmp_path / "in.jsonl").read_bytes()


def test_a_pair_exactly_at_the_threshold_goes_and_one_just_below_stays(tmp_path, rng):
    at, below = text(rng, 23), text(rng, 22)
    assert removals(tmp_path, [at, at + " x", below, below + " x"]) == {1: (0, 0.95)}


def test_exact_only_keeps_near_copies(tmp_path, rng):
    first = text(rng, 200)
    assert removals(tmp_path, [first, first + ".", first], near=False) == {2: (0, 1)}


def test_a_huge_group_of_near_copies_leaves_one(tmp_path, rng):
    base = text(rng, 200)
    assert len(removals(tmp_path, [f"{base} {number}" for number in range(1000)])) == 999


def test_variants_of_a_template_cost_linear_work_and_are_reported(tmp_path, rng, capfd):
    template = text(rng, 40)
    texts = [f"{template} {number} {number}" for number in range(100_000)]
    assert jaccard(ngrams(texts[0]), ngrams(texts[1])) == 0.9
    texts += [texts[number].upper() for number in range(0, 100_000, 1000)]
    result = dedup(write_texts(tmp_path / "in.jsonl", texts), tmp_path / "kept.jsonl")
    assert result.kept == 100_000
    assert result.pairs_compared < 16 * choose_bands(0.95).number * len(texts)
    assert f"{result.overflowed:,} documents each resemble more than 128 others" in capfd.readouterr().err


@pytest.mark.parametrize("threshold", [0.95, 0.8])
@pytest.mark.parametrize("script", LETTERS)
def test_planted_pairs_around_the_threshold(tmp_path, rng, script, threshold):
    texts, expected = [], {}
    for _ in range(600):
        count = rng.choice([24, 44, 104])
        longer = words(rng, count, script)
        cut = round((count - 4) * (1 - threshold)) + rng.choice([0, 0, 1])
        texts += [joined(longer, script), joined(longer[:-cut], script)]
        if (similarity := (count - 4 - cut) / (count - 4)) >= threshold:
            expected[len(texts) - 1] = (len(texts) - 2, similarity)
    found = removals(tmp_path, texts, threshold=threshold)
    assert found.items() <= expected.items()
    assert len(found) >= 0.995 * len(expected) > 300


def _meet(texts, threshold, n):
    """Whether every pair that meets the threshold shares a band, which all but one in 1,000 do."""
    keys, sets = (
        band_keys(ngram_hashes(texts, n, keep_short=True), choose_bands(threshold)),
        [ngrams(t, n) for t in texts],
    )
    apart = np.argwhere(~(keys[:, None] == keys[None]).any(axis=2))
    return all(jaccard(sets[left], sets[right]) < threshold for left, right in apart)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    odd=st.lists(st.text("ab A中文.\n", min_size=1, max_size=12), max_size=15),
    threshold=st.sampled_from([0.3, 0.5, 0.8, 0.9, 0.95, 1.0]),
    n=st.sampled_from([1, 2, 5]),
)
def test_the_result_is_that_of_brute_force(tmp_path_factory, seed, odd, threshold, n):
    rng = random.Random(seed)
    texts = families(rng, rng.randrange(40), rng.choice([3, 12, 60])) + odd
    rng.shuffle(texts)
    found = removals(tmp_path_factory.mktemp("case"), texts, threshold=threshold, ngram=n, workers=1)
    for gone, (keeper, similarity) in found.items():
        assert keeper < gone and keeper not in found and similarity >= threshold
        assert texts[gone] == texts[keeper] or similarity == jaccard(ngrams(texts[gone], n), ngrams(texts[keeper], n))
    assert found == brute_force(texts, threshold, n) or not _meet(texts, threshold, n)


def test_real_abstracts_give_the_result_of_brute_force(tmp_path, shared_data):
    with gzip.open(shared_data / "corpus" / "ms_abstracts.jsonl.gz") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    expected = brute_force(texts, 0.8)
    assert any(similarity < 1 for _, similarity in expected.values())
    assert removals(tmp_path, texts, threshold=0.8) == expected


def test_bands_fit_the_signature_and_miss_little_at_any_threshold():
    for threshold in np.linspace(0.1, 1, 91):
        bands = choose_bands(threshold)
        assert bands.number * bands.rows <= MAX_HASHES
        assert (1 - threshold**bands.rows) ** bands.number <= MISS_CHANCE


def test_bands_match_as_often_as_theory_says(rng):
    long = [text(rng, 24) for _ in range(4000)]
    bands = choose_bands(0.95)
    left, right = (band_keys(ngram_hashes(texts, 5), bands) for texts in (long, [t[:-14] for t in long]))
    assert (left == right).mean() == pytest.approx(0.9**bands.rows, abs=0.01)
    assert (left != right).all(axis=1).mean() == pytest.approx((1 - 0.9**bands.rows) ** bands.number, abs=0.012)


def test_a_digest_depends_on_every_byte_and_on_the_length():
    base = "a" * 9000
    texts = [base[:at] + "b" + base[at + 1 :] for at in range(9000)] + ["\0" * count for count in range(70)]
    values = digests([*texts, texts[0]])
    assert len(np.unique(values)) == 2 * len(texts)
    assert (values[0] == values[-1]).all()
