import random

import pytest

from mallam import inputs
from mallam.dedup.duplicates import search


@pytest.fixture
def rng():
    return random.Random(7)


@pytest.fixture
def tiny_tasks(monkeypatch):
    """Cuts a small corpus into as many blocks, runs and batches as a huge one has."""

    def shrink():
        monkeypatch.setattr(inputs, "BLOCK_BYTES", 20_000)
        monkeypatch.setattr(search, "MOST_RECORDS", 300)
        monkeypatch.setattr(search, "_PAIRS_PER_RUN", 200)
        monkeypatch.setattr(search, "_PAIRS_AT_ONCE", 50)
        monkeypatch.setattr(search, "_NGRAM_BYTES_AT_ONCE", 10_000)

    return shrink
