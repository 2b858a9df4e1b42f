import json
import math
from collections import Counter

import numpy as np
import pytest

from mallam.config.load import validated
from mallam.config.train import MixConfig, MixPhase
from mallam.errors import UserError
from mallam.shards import DataOrder
from mallam.shards.mixing import check_mix, whole_weights
from mallam.shards.order import Phase


def order_of(sizes, *phases, **options):
    shard_sizes = {name: size if isinstance(size, list) else [size] for name, size in sizes.items()}
    return DataOrder(shard_sizes, [Phase(*phase) for phase in phases or [(0, dict.fromkeys(sizes, 1))]], **options)


def samples(order, start, stop):
    source, index = order.locate(range(start, stop))
    return [(order.names[s], i) for s, i in zip(source.tolist(), index.tolist(), strict=True)]


def indices(drawn, name):
    return [index for source, index in drawn if source == name]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 100, 1001])
def test_each_epoch_holds_every_sample_once_in_a_fresh_order(size):
    epochs = np.reshape(indices(samples(order_of({"a": size}), 0, 3 * size), "a"), (3, size))
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 16 or len({tuple(epoch) for epoch in epochs}) == 3


def test_the_shuffle_is_global_and_depends_on_the_seed():
    first, second = (order_of({"a": 100_000}, seed=seed).locate(range(5000))[1] for seed in (0, 1))
    assert np.bincount(first // 10_000).min() > 420
    for one, other in (first[:-1], first[1:]), (first, np.arange(5000)), (first, second):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.05


def test_the_order_never_changes_between_releases():
    phases = (0, {"a": 3, "b": 1}), (1000, {"a": 1, "b": 1})
    order, windowed = (order_of({"a": [500] * 4, "b": 22_000_000}, *phases, seed=7, window=w) for w in (None, 2))
    assert [order[sample] for sample in (0, 1, 999, 10**12)] == [
        ("b", 20942854),
        ("a", 501),
        ("a", 1405),
        ("b", 20911177),
    ]
    assert [windowed[sample] for sample in (1, 2, 10**12 + 1)] == [("a", 281), ("a", 106), ("a", 1717)]


@pytest.mark.parametrize("weights", [{"a": 3, "b": 1}, dict(zip("abcdefg", [5, 1, 9, 2, 2, 30, 7], strict=True))])
def test_proportions_are_exact_each_period_and_close_at_every_sample(weights):
    order, period = order_of(dict.fromkeys(weights, 11), (0, weights)), sum(weights.values())
    drawn = samples(order, 0, 3 * period)
    for count in range(1, len(drawn) + 1):
        seen = Counter(name for name, _ in drawn[:count])
        assert {name: seen[name] for name in weights} == order.drawn(count)
        slack = math.ceil(math.log2(len(weights))) if count % period else 1e-9
        assert all(abs(seen[name] - count * weight / period) < slack for name, weight in weights.items())


def test_weights_too_large_for_64_bits_stay_exact():
    weights = {"a": 3 * 10**12 + 1, "b": 10**12}
    order = order_of({"a": 50, "b": 50}, (0, weights))
    seen = Counter(name for name, _ in samples(order, 10**12, 10**12 + 400))
    assert seen["a"] == order.drawn(10**12 + 400)["a"] - order.drawn(10**12)["a"] == 300


def test_a_mix_by_epochs_reads_each_source_just_that_often():
    sizes = {"a": 40, "b": 7, "c": 10, "d": 5}
    weights = whole_weights(MixPhase(epochs={"b": 3, "c": 0.5, "d": 0}), sizes)
    seen = Counter(samples(order_of(sizes, (0, weights)), 0, 66))
    assert Counter((name, times) for (name, _), times in seen.items()) == {("a", 1): 40, ("b", 3): 7, ("c", 1): 5}


def test_a_change_of_mix_repeats_and_skips_nothing():
    sizes = {"a": 30, "b": 30}
    drawn = samples(order_of(sizes, (0, {"a": 3, "b": 1}), (22, {"b": 1}), (30, {"a": 1, "b": 2})), 0, 90)
    assert {name for name, _ in drawn[22:30]} == {"b"}
    for name in sizes:
        taken = indices(drawn, name)
        assert taken == indices(samples(order_of({name: 30}), 0, len(taken)), name)


def test_a_weighted_mix_resumed_twice_running_gives_the_samples_of_an_unbroken_run():
    def fresh():
        return order_of({"a": 60, "b": 40}, (0, {"a": 7, "b": 3}), (100, {"a": 1, "b": 1}), seed=3)

    drawn, saved = [], fresh().to_dict()
    for start, stop in (0, 40), (40, 40), (40, 100), (100, 100), (100, 160), (160, 160), (160, 250):
        order = fresh().resumed(json.loads(json.dumps(saved)), start)
        drawn += samples(order, start, stop)
        saved = order.to_dict()
    assert drawn == samples(fresh(), 0, 250)
    assert saved == fresh().to_dict()


def test_a_resume_just_where_a_mix_is_repeated_gives_the_samples_of_an_unbroken_run():
    order = order_of({"a": 60, "b": 40}, (0, {"a": 7, "b": 3}), (32, {"a": 7, "b": 3}))
    assert samples(order.resumed(order.to_dict(), 32), 0, 99) == samples(order, 0, 99)


def test_a_source_added_to_a_run_in_progress_leaves_its_past_and_the_others_places():
    before = order_of({"m": 50, "z": 50})
    after = order_of({"a": 20, "m": 50, "z": 50}).resumed(before.to_dict(), 41)
    assert samples(after, 0, 41) == samples(before, 0, 41)
    assert sorted(indices(samples(after, 41, 101), "a")) == list(range(20))
    assert indices(samples(after, 0, 200), "m")[:50] == indices(samples(before, 0, 100), "m")


def test_a_removed_source_is_not_drawn_again():
    after = order_of({"b": 50}).resumed(order_of({"a": 50, "b": 50}).to_dict(), 40)
    assert {name for name, _ in samples(after, 40, 90)} == {"b"}
    with pytest.raises(IndexError, match="removed"):
        after.locate(range(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, "seed was 0"), ({"window": 2}, "shuffle_window"), ({"digests": {"a": "new"}}, "source 'a'")],
)
def test_a_resume_that_would_reshuffle_is_refused(change, message):
    saved = order_of({"a": 9}, digests={"a": "old"}).to_dict()
    with pytest.raises(UserError, match=message):
        order_of({"a": 9}, **change).resumed(saved, 3)


def test_a_newer_order_is_refused():
    with pytest.raises(UserError, match="version 2"):
        order_of({"a": 9}).resumed(order_of({"a": 9}).to_dict() | {"version": 2}, 3)


def test_a_window_needs_few_shards_at_a_time_and_still_covers_each_epoch():
    sizes = [10, 12, 7, 10, 3, 10, 9, 10]
    epochs = order_of({"a": sizes}, window=3).locate(range(2 * sum(sizes)))[1].reshape(2, -1)
    assert (np.sort(epochs) == np.arange(sum(sizes))).all()
    groups = []
    for epoch in epochs:
        shards = np.searchsorted(np.cumsum(sizes), epoch, side="right").tolist()
        live = [len(set(shards[: at + 1]) & set(shards[at:])) for at in range(len(shards))]
        assert max(live) == 3
        groups.append(set(shards[:15]))
    assert groups[0] != groups[1]


def test_the_short_forms_of_a_mix_mean_the_long_one():
    forms = {"a": 0.75, "b": 0.25}, {"weights": {"a": 0.75, "b": 0.25}}, [{"weights": {"a": 0.75, "b": 0.25}}]
    for form in forms:
        assert whole_weights(MixConfig(mix=form).mix[0], {"a": 1, "b": 1, "c": 1}) == {"a": 3, "b": 1}


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ({"weights": {"a": 1}, "epochs": {"a": 1}}, "not both"),
        ({"a": 0}, "above 0"),
        ({"a": -1}, "mix"),
        ([{"from_step": 5}, {"from_step": 5}], "later from_step"),
        ({"nwes": 1}, "Did you mean 'news'"),
    ],
)
def test_a_wrong_mix_is_explained(mix, message):
    with pytest.raises(UserError, match=message):
        check_mix(validated(MixConfig, {"mix": mix}).mix, ["a", "news"])
