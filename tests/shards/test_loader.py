import itertools
import pickle
import shutil
import threading
import time
from dataclasses import replace

import psutil
import pytest

from mallam.errors import UserError
from mallam.shards import Loader, ShardDataset, data_order, open_shards, rank_samples, write_shards
from mallam.shards import reader as reader_module
from mallam.shards.mixing import text_read
from mallam.shards.reader import Shard
from tests.conftest import wait_until

from .helpers import flip, numbered_documents

FIRST_ID = {"a": 10, "b": 200}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    sources = {"a": numbered_documents(100, FIRST_ID["a"]), "b": numbered_documents(30, FIRST_ID["b"])}
    write_shards(folder, sources, vocabulary=300, context=8, shard_size=800)
    return open_shards(folder)


def test_text_read_counts_each_sample_once_and_copies_as_repeats(shards):
    order = data_order(shards, {"mix": {"a": 1, "b": 1}})
    assert text_read(shards, order, 60) == (1, 60 * 8)
    assert text_read(shards, order, 180) == (180 / 120, 120 * 8)
    a = shards.sources["a"]
    doubled = replace(a, summary=replace(a.summary, repeated_tokens=a.summary.train.tokens // 2))
    assert text_read(replace(shards, sources={"a": doubled}), order, 180) == (180 / 140, 140 * 8)  # and b is gone


def expected(order, numbers):
    return [FIRST_ID[name] + index for name, index in map(order.__getitem__, numbers)]


def served(shards, order, plan, steps=None):
    with Loader(shards, order, itertools.islice(plan, steps), collate=lambda rows: rows) as loader:
        return [rows.input_ids[:, 1].tolist() for rows in loader]


def spy_on_reads(monkeypatch, spy):
    read = Shard.read
    monkeypatch.setattr(Shard, "read", lambda shard, row: (spy(), read(shard, row))[1])


def test_it_serves_any_lists_of_sample_numbers_even_empty_ones(shards):
    order, plan = data_order(shards, {"mix": {"a": 1, "b": 2}}, seed=5), [[7, 3, 7], [], range(1500), [10**9]]
    with Loader(shards, order, plan, pin_memory=True) as loader:
        batches = list(loader)
        assert list(loader) == []
    assert [len(batch.labels) for batch in batches] == [3, 0, 1500, 1]
    assert batches[0].input_ids[:, 1].tolist() == expected(order, plan[0])
    assert batches[3].input_ids[:, 1].tolist() == expected(order, plan[3])


def test_four_then_three_then_two_ranks_read_the_same_global_batches(shards):
    order, batches = data_order(shards), []
    for turn, ranks in enumerate((4, 3, 2)):
        shares = [served(shards, order, rank_samples(turn * 50, 10, rank, ranks), 5) for rank in range(ranks)]
        batches += [list(itertools.chain(*step)) for step in zip(*shares, strict=True)]
    assert batches == served(shards, order, rank_samples(0, 10), 15)


def test_seeking_to_step_a_million_reads_no_earlier_sample(shards, monkeypatch):
    order, reads = data_order(shards), []
    spy_on_reads(monkeypatch, lambda: reads.append(1))
    assert served(shards, order, rank_samples(4_000_000, 4), 1) == [expected(order, range(4_000_000, 4_000_004))]
    assert len(reads) == 4


def test_the_first_batch_waits_for_no_shard_but_its_own(shards, tmp_path):
    fresh, mapped = open_shards(shutil.copytree(shards.location, tmp_path / "copy")), []

    def count_maps(rows):
        mapped.append(sum(fresh.location in entry.path for entry in psutil.Process().memory_maps()))

    with Loader(fresh, data_order(fresh), rank_samples(0, 1), collate=count_maps) as loader:
        next(loader)
    assert mapped[0] == 1


def test_a_mix_changes_at_its_step(shards):
    mix = [{"weights": {"a": 1}}, {"from_step": 3, "weights": {"b": 1}}]
    batches = served(shards, data_order(shards, {"mix": mix}, global_batch=4), rank_samples(0, 4), 4)
    assert [{id >= FIRST_ID["b"] for id in batch} for batch in batches] == [{False}, {False}, {True}, {True}]


def test_slow_reads_overlap_and_the_wait_is_reported(shards, monkeypatch):
    order, threads, asked = data_order(shards), set(), threading.Event()
    spy_on_reads(monkeypatch, lambda: (asked.wait(), threads.add(threading.get_ident()), time.sleep(0.02)))
    with Loader(shards, order, [range(64)]) as loader:
        threading.Timer(0.01, asked.set).start()
        started = time.perf_counter()
        batch = next(loader)
        assert 0 < loader.waited_seconds <= time.perf_counter() - started
    assert batch.input_ids[:, 1].tolist() == expected(order, range(64))
    assert len(threads) > 2


def test_batches_keep_their_order_when_reads_turn_slow_in_the_middle_of_one(shards, monkeypatch):
    order, count = data_order(shards), itertools.count()
    spy_on_reads(monkeypatch, lambda: next(count) > 50 and time.sleep(0.001))
    plan = list(itertools.islice(rank_samples(0, 37), 12))
    assert served(shards, order, plan) == [expected(order, numbers) for numbers in plan]


def test_it_runs_a_bounded_way_ahead_and_ends_when_closed(shards):
    made, before = [], set(threading.enumerate())
    with Loader(shards, data_order(shards), rank_samples(0, 2), collate=made.append, prefetch=3) as loader:
        wait_until(lambda: len(made) == 3)
        next(loader)
        wait_until(lambda: len(made) == 4)
    wait_until(lambda: not set(threading.enumerate()) - before)
    assert len(made) == 4


def test_a_damaged_sample_stops_its_own_batch_and_no_earlier_one(tmp_path):
    write_shards(tmp_path, {"a": numbered_documents(6)}, vocabulary=99, context=8)
    flip(next(tmp_path.rglob("*.mds")), -10)
    shards = open_shards(tmp_path)
    order = data_order(shards)
    plan = sorted(([sample] for sample in range(6)), key=lambda numbers: order[numbers[0]])
    with Loader(shards, order, plan) as loader:
        assert len(list(itertools.islice(loader, 5))) == 5
        with pytest.raises(UserError, match="sample 5 fails its checksum"):
            next(loader)


def test_thousands_of_shards_hold_no_file_handles_and_a_bounded_number_of_maps(tmp_path, monkeypatch):
    monkeypatch.setattr("mallam.output.sync", lambda path: None)
    monkeypatch.setattr(reader_module, "MAX_MAPS", 1500)
    write_shards(tmp_path, {"a": numbered_documents(2000)}, vocabulary=3000, context=8, shard_size=1)
    split, handles = open_shards(tmp_path).sources["a"].train, psutil.Process().num_fds()
    assert split.rows(range(2000)).input_ids[:, 1].tolist() == list(range(10, 2010))
    assert psutil.Process().num_fds() <= handles
    assert sum(str(tmp_path) in entry.path for entry in psutil.Process().memory_maps()) == 1500


def test_the_dataset_serves_a_stock_data_loader_with_a_transform(shards):
    from torch.utils.data import DataLoader

    dataset = ShardDataset(shards.location, seed=2, transform=lambda item: item["input_ids"][1])
    ids = [id for batch in DataLoader(dataset, batch_size=16) for id in batch.tolist()]
    assert ids == expected(dataset.order, range(130))
    assert len(set(ids)) == len(dataset) == 130
    with pytest.raises(IndexError):
        dataset[130]


def test_the_dataset_can_be_sent_to_a_worker_process_after_use(shards):
    dataset = ShardDataset(shards, length=1000)
    item = dataset[999]
    assert set(item) == {"input_ids", "position_ids", "labels"}
    assert pickle.loads(pickle.dumps(dataset))[-1]["labels"].tolist() == item["labels"].tolist()
