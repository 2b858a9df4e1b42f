import json
import random
from collections import Counter

import pytest
import regex
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from mallam.tokenizer import bpe, merges

from .corpus import AWKWARD, WORDS, texts


def _noise(count):
    """Runs of one letter, ties, and every kind of white space beside words and at the ends of texts."""
    generator = random.Random(0)
    pieces = [*"aaaab  \n\n\r\t/.'1Aé\x85\xa0\u1680\u2003\u2028\u205f\u3000“ሰ中", "'s", " the", "aaaaaaa"]
    return ["".join(generator.choices(pieces, k=generator.randrange(30))) for _ in range(count)]


@pytest.mark.parametrize("split", bpe.SPLIT_PATTERNS)
def test_words_are_counted_as_if_the_pattern_had_read_all_the_text(split, monkeypatch):
    monkeypatch.setattr(merges, "_BATCH_CHARACTERS", 5000)
    pattern, sample = "|".join(bpe.SPLIT_PATTERNS[split]), _noise(3000) + AWKWARD
    expected = Counter(word.encode() for text in sample for word in regex.findall(pattern, text))
    assert merges.count_words(sample, pattern) == expected


@pytest.mark.parametrize("split", bpe.SPLIT_PATTERNS)
@pytest.mark.parametrize(("count", "vocab_size"), [(0, 300), (40, 700), (1500, 100_000)])
def test_the_tokenizer_is_the_one_that_the_stock_trainer_makes(split, count, vocab_size):
    sample = [*_noise(count), *(text for language in WORDS for text in texts(language, count // 20))]
    ours, stock = bpe.train_byte_level(sample, vocab_size, split), Tokenizer(models.BPE())
    stock.pre_tokenizer, stock.decoder = ours.pre_tokenizer, ours.decoder
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    settings = {"special_tokens": bpe.SPECIAL_TOKENS, "initial_alphabet": alphabet, "show_progress": False}
    stock.train_from_iterator(sample, trainers.BpeTrainer(vocab_size=vocab_size, **settings))
    assert json.loads(ours.to_str()) == json.loads(stock.to_str())


def test_text_without_spaces_is_thinned_to_a_bound_and_keeps_its_weight(monkeypatch):
    pattern, sample = "|".join(bpe.SPLIT_PATTERNS["qwen3.5"]), texts("zh", 3000) + texts("ms", 1000)
    whole = merges.count_words(sample, pattern)
    monkeypatch.setattr(merges, "_DISTINCT_BYTES", 60_000)
    thinned = merges.count_words(sample, pattern)
    assert sum(map(len, thinned)) < 66_000 < sum(map(len, whole)) / 5
    assert thinned[b" sekolah"] == whole[b" sekolah"]
    schools = [sum(word.count("学校".encode()) * count for word, count in each.items()) for each in (whole, thinned)]
    assert schools[1] == pytest.approx(schools[0], rel=0.15)
