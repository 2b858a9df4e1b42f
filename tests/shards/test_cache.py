from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mallam.errors import UserError
from mallam.shards import data_order, open_shards, write_shards
from mallam.shards.storage import Cache

from .helpers import numbered_documents


@pytest.fixture
def compressed(tmp_path):
    options = {"vocabulary": 300, "context": 8, "shard_size": 800, "compression": "zstd"}
    write_shards(tmp_path / "shards", {"a": numbered_documents(200)}, **options)
    return open_shards(tmp_path / "shards", cache_dir=tmp_path / "cache", cache_limit=2500)


def test_the_cache_stays_under_its_limit_and_evicted_shards_are_unmapped(compressed, tmp_path):
    split, order = compressed.sources["a"].train, data_order(compressed, {"shuffle_window": 3})
    assert len(split.files) > 10
    for index in order.locate(range(400))[1]:
        assert split.rows([index]).input_ids[0, 1] == 10 + index
        assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) <= 2500
    assert sum(str(tmp_path / "cache") in entry.path for entry in psutil.Process().memory_maps()) <= 4


@pytest.mark.parametrize("window", [None, 4])
def test_a_shuffle_that_the_cache_cannot_hold_is_refused(compressed, window):
    with pytest.raises(UserError, match=r"shard_cache_limit is 2\.5 kB.*shuffle_window"):
        data_order(compressed, {"shuffle_window": window})


def test_readers_that_want_one_file_at_once_fetch_it_once(tmp_path):
    fetched = []

    def fill(path):
        fetched.append(path.write_bytes(b"content"))

    with ThreadPoolExecutor(8) as pool:
        assert {bytes(data) for data in pool.map(lambda _: Cache(tmp_path).open("ab", fill), range(8))} == {b"content"}
    assert len(fetched) == 1


def test_an_interrupted_fetch_leaves_nothing_that_could_be_read(tmp_path):
    def fail(path):
        path.write_bytes(b"half")
        raise ConnectionError

    with pytest.raises(ConnectionError):
        Cache(tmp_path).open("ab", fail)
    assert bytes(Cache(tmp_path).open("ab", lambda path: path.write_bytes(b"whole"))) == b"whole"
