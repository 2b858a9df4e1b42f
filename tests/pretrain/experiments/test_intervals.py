import numpy as np
import pytest

from mallam.pretrain.experiments.intervals import difference, t_quantile


def share_found(documents, seeds, seed_noise, true_gap=0.0, trials=1500):
    """Documents differ in length and difficulty, and each setting and seed is better at some than at others."""
    draw, found = np.random.default_rng(0), 0
    for _ in range(trials):
        sizes = draw.lognormal(7, 0.7, documents)
        shared = draw.normal(2, 0.3, documents)
        first, second = (
            sizes * (shared + gap + draw.normal(0, 0.02, documents) + draw.normal(0, seed_noise, (seeds, 1)))
            + np.sqrt(sizes) * draw.normal(0, 0.1, (seeds, documents))
            for gap in (true_gap, 0)
        )
        found += difference(first, second, sizes).is_real
    return found / trials


@pytest.mark.parametrize(
    ("documents", "seeds", "seed_noise", "least"),
    [(100, 1, 0, 0.035), (8, 1, 0, 0.02), (100, 2, 0.05, 0.035), (100, 4, 0.02, 0.035), (100, 2, 0.005, 0.005)],
)
def test_with_no_true_difference_one_is_found_at_most_about_5_percent_of_the_time(documents, seeds, seed_noise, least):
    assert least <= share_found(documents, seeds, seed_noise) <= 0.065


def test_a_true_difference_is_found():
    assert share_found(100, 2, 0.005, true_gap=0.05, trials=200) > 0.9


def test_one_document_shows_nothing():
    assert not difference(np.array([[900.0]]), np.array([[100.0]]), np.array([100.0])).is_real


@pytest.mark.parametrize(("freedom", "rate", "tabled"), [(1, 0.05, 12.706), (2, 0.01, 9.925), (5000, 0.05, 1.960)])
def test_the_quantiles_are_those_of_the_tables(freedom, rate, tabled):
    assert t_quantile(freedom, rate) == pytest.approx(tabled, abs=2e-3)
