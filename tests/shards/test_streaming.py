"""Against the real mosaicml-streaming, in both directions."""

import sys

import numpy as np
import pytest

from mallam.errors import UserError
from mallam.shards import Encoded, Vocabulary, open_shards, remote, write_shards

from .helpers import flip, numbered_documents, real_streaming

TOKENS = Vocabulary(1000)
ROWS = [[1, 5, 2, 1, 6, 7], [8, 2, 1, 9, 2, 1], [4, 4, 4, 4, 4, 4]] * 9


@pytest.fixture(scope="module")
def streaming():
    return real_streaming()


def write_foreign(streaming, folder, rows, encoding="ndarray:uint16", dtype="uint16", name="input_ids", **options):
    columns = {"id": "int", name: encoding, "url": "str"}
    with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=700, **options) as writer:
        for number, row in enumerate(rows):
            writer.write({"id": number, name: np.array(row, dtype), "url": "u" * number})


def read_foreign(folder, **options):
    options = {"tokenizer": TOKENS, "cache_dir": folder / ".cache"} | options
    split = open_shards(folder, **options).sources["data"].train
    return split.batch(range(len(split)))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_streaming_dataset_reads_our_shards(streaming, tmp_path, compression):
    documents = numbered_documents(40)
    sources = {"a": documents[:25], "b": Encoded.of(documents[25:], masks=[[0, *[1] * 7]] * 15)}
    options = {"context": 17, "shard_size": 700, "compression": compression}
    write_shards(tmp_path / "ours", sources, vocabulary=TOKENS, held_out={"a": {"ms": [[1, 2]]}}, **options)
    checked = {"batch_size": 1, "validate_hash": "xxh3_64"}
    samples = list(streaming.StreamingDataset(remote=str(tmp_path / "ours"), local=str(tmp_path / "all"), **checked))
    found = [piece.tolist() for s in samples for piece in np.split(s["input_ids"], s["lengths"].cumsum())[:-1]]
    assert sorted(found) == documents
    assert sum(sample["loss_mask"].sum() for sample in samples if "loss_mask" in sample) == 7 * 15
    held_out = streaming.StreamingDataset(local=str(tmp_path / "ours/a"), split="heldout", **checked)
    assert [sample["lengths"].tolist() for sample in held_out] == [[2]]


def test_mds_writer_makes_the_same_bytes_from_our_samples(streaming, tmp_path):
    write_shards(tmp_path / "ours", {"a": numbered_documents(9)}, vocabulary=TOKENS, context=17)
    entry = open_shards(tmp_path / "ours").sources["a"].train.files[0].entry
    columns = dict(zip(entry["column_names"], entry["column_encodings"], strict=True))
    with streaming.MDSWriter(out=str(tmp_path / "theirs"), columns=columns, hashes=["xxh3_64"]) as writer:
        for sample in streaming.LocalDataset(str(tmp_path / "ours"))[:]:
            writer.write(sample)
    ours, theirs = (next((tmp_path / name).rglob("*.mds")).read_bytes() for name in ("ours", "theirs"))
    assert ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "ndarray:uint16:6"},
        {"encoding": "ndarray:int32", "dtype": "int32", "name": "tokens", "compression": "zstd:7", "hashes": ["sha1"]},
        {"encoding": "ndarray", "dtype": "int64", "compression": "gz", "hashes": ["xxh64"]},
        {"compression": "br"},
    ],
)
def test_we_read_what_mds_writer_wrote_with_boundaries_at_end_tokens(streaming, tmp_path, options):
    write_foreign(streaming, tmp_path, ROWS, **options)
    batch = read_foreign(tmp_path)
    assert batch.input_ids.tolist() == ROWS
    assert batch.position_ids[:3].tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 2, 0], [0, 1, 2, 3, 4, 5]]
    assert batch.labels[1].tolist() == [-100, 2, -100, 9, 2, -100]


def test_we_read_the_original_mallams_redefined_uint16(streaming, tmp_path, monkeypatch):
    encodings = streaming.base.format.mds.encodings

    class Array(encodings.Encoding):
        def encode(self, obj):
            return obj.tobytes()

        def decode(self, data):
            return np.frombuffer(data, np.uint16)

    monkeypatch.setitem(encodings._encodings, "uint16", Array)
    with streaming.MDSWriter(out=str(tmp_path), columns={"input_ids": "uint16"}, hashes=["sha1", "xxh64"]) as writer:
        for row in ROWS:
            writer.write({"input_ids": np.array(row, np.uint16)})
    assert read_foreign(tmp_path).input_ids.tolist() == ROWS


@pytest.mark.parametrize(("pad_id", "row"), [(0, [5, 6, 2]), (0, [5, 6, 2, 0, 0]), (2, [5, 6, 2, 2, 2])])
def test_foreign_padding_is_not_trained_on(streaming, tmp_path, pad_id, row):
    write_foreign(streaming, tmp_path, [row, [pad_id]])
    labels = read_foreign(tmp_path, tokenizer=Vocabulary(9, pad_id), context=5).labels
    assert labels.tolist() == [[-100, 6, 2, -100, -100], [-100] * 5]


def test_each_subfolder_of_foreign_shards_is_a_source(streaming, tmp_path):
    write_foreign(streaming, tmp_path / "code", ROWS[:2])
    write_foreign(streaming, tmp_path / "web", ROWS)
    sources = open_shards(tmp_path, tokenizer=TOKENS).sources
    assert {name: len(source.train) for name, source in sources.items()} == {"code": 2, "web": 27}


@pytest.mark.parametrize(
    ("written", "opened", "message"),
    [
        ({}, {"context": 4}, "has 6 tokens. Set pack.context"),
        ({}, {"tokenizer": Vocabulary(5)}, "Set tokenizer.use"),
        ({}, {"tokenizer": None}, "which tokenizer"),
        ({"name": "pixels"}, {}, r"Its columns are id \(int\), pixels"),
        ({"encoding": "pkl"}, {}, "no array of integers"),
    ],
)
def test_foreign_shards_that_do_not_fit_are_explained(streaming, tmp_path, written, opened, message):
    write_foreign(streaming, tmp_path, ROWS, **written)
    with pytest.raises(UserError, match=message):
        read_foreign(tmp_path, **opened)


def test_a_foreign_shard_is_checked_against_its_hash_when_it_is_unpacked(streaming, tmp_path):
    write_foreign(streaming, tmp_path, ROWS, compression="zstd", hashes=["sha1"])
    flip(tmp_path / "shard.00001.mds.zstd", -5)
    with pytest.raises(UserError, match=r"shard\.00001\.mds\.zstd is damaged"):
        read_foreign(tmp_path)


def test_without_the_library_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "streaming", None)
    with pytest.raises(UserError, match="pip install --no-deps mosaicml-streaming"):
        remote.streaming()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://host/x", "must start with s3://"),
        ("hf://x/y", "datasets"),
        ("s3://id:key@bucket", "credentials"),
        ("azure://me.blob.core.windows.net/c", "azure://CONTAINER"),
    ],
)
def test_an_unknown_kind_of_url_is_refused(url, message):
    with pytest.raises(UserError, match=message):
        remote.check_url(url)
