import json
import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.errors import UserError
from mallam.shards import Encoded, documents_of, open_shards, samples_of, write_shards

from .helpers import flip, numbered_documents, pieces_of


def written(folder, documents, vocabulary=1000, **options):
    write_shards(folder, {"a": documents}, vocabulary=vocabulary, **options)
    return open_shards(folder, cache_dir=f"{folder}/.cache").sources["a"].train


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(
    st.lists(st.lists(st.integers(0, 999), min_size=1, max_size=12), max_size=20),
    st.integers(12, 40),
    st.integers(1, 900),
    st.sampled_from([None, "zstd"]),
)
def test_what_is_written_is_read_back(documents, context, shard_size, compression):
    with tempfile.TemporaryDirectory() as folder:
        split = written(folder, documents, context=context, shard_size=shard_size, compression=compression)
        assert sorted(pieces_of(split)) == sorted(documents)


@pytest.mark.parametrize(("vocabulary", "dtype"), [(65_536, "uint16"), (65_537, "uint32")])
def test_the_highest_ids_are_read_back_exactly(tmp_path, vocabulary, dtype):
    document = [1, 65_535, vocabulary - 1, 2]
    split = written(tmp_path, [document], vocabulary, context=4)
    assert split.files[0].entry["column_encodings"][1] == f"ndarray:{dtype}:4"
    assert split.batch([0]).input_ids.tolist() == [document]


def test_an_id_beyond_the_vocabulary_is_refused_not_wrapped(tmp_path):
    with pytest.raises(ValueError, match="65536"):
        written(tmp_path, [[65_536]], 65_536)


def test_a_sample_can_hold_hundreds_of_documents(tmp_path):
    assert pieces_of(written(tmp_path, [[7]] * 300, context=512)) == [[7]] * 300


def test_a_document_of_three_shards_is_whole_and_leaves_no_empty_shard(tmp_path):
    document = list(range(990))
    split = written(tmp_path, [document], context=100, shard_size=1300)
    assert len(split.files) == len(list(tmp_path.rglob("*.mds"))) == 3
    assert all(path.stat().st_size <= 1300 for path in tmp_path.rglob("*.mds"))
    pieces = samples_of(split, "0")
    assert [id for piece in pieces for id in split.rows([piece.sample]).input_ids[0, : piece.tokens]] == document


def test_a_batch_restarts_positions_and_has_no_label_across_a_join_at_padding_or_under_the_mask(tmp_path):
    documents = Encoded.of([[1, 5, 6, 2], [1, 7, 2]], masks=[[1, 0, 1, 1], [1, 1, 1]])
    batch = written(tmp_path, documents, context=9).batch([0])
    assert batch.input_ids.tolist() == [[1, 5, 6, 2, 1, 7, 2, 0, 0]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 0, 1, 2, 0, 1]]
    assert batch.labels.tolist() == [[-100, -100, 6, 2, -100, 7, 2, -100, -100]]


def test_changing_one_document_leaves_the_logits_of_the_next_in_its_sample(tmp_path):
    import torch
    from transformers import MistralConfig, MistralForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = MistralForCausalLM(MistralConfig(vocab_size=20, num_hidden_layers=1, **shape)).eval()
    logits = []
    for name, first in ("one", [1, 5, 6, 7, 2]), ("other", [1, 9, 8, 4, 2]):
        batch = written(tmp_path / name, [first, [1, 11, 12, 2]], 20, context=10).batch([0])
        logits.append(model(**batch._asdict(), use_cache=False).logits[0])
    assert not torch.allclose(logits[0][:5], logits[1][:5], atol=1e-4)
    assert torch.allclose(logits[0][5:9], logits[1][5:9], atol=1e-6)


def test_any_flipped_byte_is_named_before_it_is_trained_on(tmp_path):
    written(tmp_path, Encoded.of([[1, 5, 2], [1, 6, 7, 2]], masks=[[1] * 3, [1] * 4]), context=4)
    [path] = tmp_path.rglob("*.mds")
    for position in range(path.stat().st_size):
        flip(path, position)
        with pytest.raises(UserError, match=f"{path} is damaged"):
            open_shards(tmp_path).sources["a"].train.rows([0, 1])
        flip(path, position)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("kept_bytes", [None, 0, 100])
def test_a_missing_or_cut_shard_is_named(tmp_path, compression, kept_bytes):
    split = written(tmp_path, numbered_documents(9), context=8, compression=compression)
    [path] = tmp_path.rglob("*.mds*")
    path.unlink() if kept_bytes is None else path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=f"{path} is (missing|damaged).*mallam pack"):
        split.rows([0])


def test_a_flipped_bit_in_a_side_table_is_named(tmp_path):
    split = written(tmp_path, numbered_documents(9), context=8)
    [path] = tmp_path.rglob("train/*.parquet")
    flip(path, 40)
    with pytest.raises(UserError, match=f"{path} is damaged"):
        documents_of(split, 0)


def test_a_sample_leads_to_its_documents_and_back(tmp_path):
    documents = [[10 + number] * length for number, length in enumerate([3, 20, 5, 4, 8, 1])]
    split = written(tmp_path, documents, context=8, shard_size=400)
    for sample in range(len(split)):
        pieces = documents_of(split, sample)
        tokens = [10 + int(piece.id) for piece in pieces for _ in range(piece.tokens)]
        assert split.rows([sample]).input_ids[0].tolist() == tokens + [0] * (8 - len(tokens))
        assert all(piece in samples_of(split, piece.id) for piece in pieces)
    assert [(piece.offset, piece.tokens) for piece in samples_of(split, "1")] == [(0, 8), (8, 8), (16, 4)]
    assert samples_of(split, "absent") == []


def test_held_out_languages_have_their_own_samples_and_counts(tmp_path):
    held_out = {"a": {"ms": Encoded.of(numbered_documents(2), text_bytes=30), "ta": [[1, 99, 2]]}}
    write_shards(tmp_path, {"a": [[1, 2]], "b": [[1, 2]]}, held_out=held_out, vocabulary=100, context=12)
    a, b = open_shards(tmp_path).sources.values()
    assert a.held_out_ranges == {"ms": range(2), "ta": range(2, 3)}
    assert a.held_out.rows(a.held_out_ranges["ta"]).input_ids[0, :4].tolist() == [1, 99, 2, 0]
    assert (a.summary.held_out["ms"].tokens, a.summary.held_out["ms"].text_bytes) == (16, 30)
    assert len(b.held_out) == 0
    assert np.shape(b.held_out.batch([]).labels) == (0, 12)


def test_a_newer_format_is_refused_by_name(tmp_path):
    written(tmp_path, [[1, 2]])
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(UserError, match="version 2 of the 'shards' format"):
        open_shards(tmp_path)


def test_a_folder_that_was_left_half_replaced_or_unfinished_is_not_opened(tmp_path):
    written(tmp_path / "old", [[1, 2]])
    written(tmp_path / "new", [[1, 3, 2]])
    shutil.copytree(tmp_path / "new/a", tmp_path / "old/a", dirs_exist_ok=True)
    with pytest.raises(UserError, match="not the one that was committed"):
        open_shards(tmp_path / "old")
    (tmp_path / "new/manifest.json").unlink()
    with pytest.raises(UserError, match="no finished shards"):
        open_shards(tmp_path / "new")
