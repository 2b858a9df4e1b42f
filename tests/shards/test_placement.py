import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.shards.placement import METHODS, best_fit, concatenate

LENGTHS = st.lists(st.integers(0, 70), max_size=40).map(lambda values: np.array(values, np.int64))
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.mark.parametrize("method", METHODS)
@seeded
@given(LENGTHS, st.integers(2, 30))
def test_every_token_is_placed_once_and_no_sample_overflows(method, lengths, context):
    pieces = METHODS[method](lengths, context)
    placed = [(d, o + at) for d, o, n in zip(*pieces[1:], strict=True) for at in range(n)]
    assert sorted(placed) == [(document, at) for document, length in enumerate(lengths) for at in range(length)]
    used = np.bincount(pieces.sample, pieces.length)
    assert len(used) == pieces.samples
    assert ((used > 0) & (used <= context)).all()
    assert (np.diff(pieces.sample) >= 0).all()


@seeded
@given(LENGTHS, st.integers(2, 30))
def test_best_fit_cuts_a_document_no_more_than_its_length_demands(lengths, context):
    cuts = np.bincount(best_fit(lengths, context).document, minlength=len(lengths))
    assert cuts.tolist() == [-(-length // context) for length in lengths]


def test_best_fit_takes_the_tightest_gap_not_the_first():
    pieces = best_fit(np.array([12, 9, 9, 2, 8]), 20)
    assert [pieces.length[pieces.sample == sample].tolist() for sample in (0, 1)] == [[12, 8], [9, 9, 2]]
    pieces = best_fit(np.array([12, 9, 9, 2]), 20)
    assert pieces.length[pieces.sample == 1].tolist() == [9, 9, 2]


def test_concatenation_keeps_the_order_and_pads_only_the_last_sample():
    pieces = concatenate(np.array([3, 6, 2]), 4)
    assert [column.tolist() for column in pieces] == [
        [0, 0, 1, 2, 2],
        [0, 1, 1, 1, 2],
        [0, 0, 1, 5, 0],
        [3, 1, 4, 1, 2],
    ]
