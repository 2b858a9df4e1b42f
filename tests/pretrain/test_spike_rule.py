import math
import random

import pytest

from mallam.config.train import SpikeConfig, TrainConfig
from mallam.pretrain.recovery import spikes
from mallam.pretrain.recovery.spikes import Deferral, Guard, Rollback, first_untouched, lr_factor, sample_numbers
from mallam.pretrain.resume import State, moves_the_loss

RULE = SpikeConfig()


def calm(steps, noise=0.05, seed=0):
    draw = random.Random(seed)
    return [(3 + 7 / (1 + step / 30) + draw.gauss(0, noise), draw.lognormvariate(0, 0.4)) for step in range(steps)]


def first_spike(history, rule=RULE):
    guard = Guard()
    for step, (loss, norm) in enumerate(history, 1):
        if (guard := guard.after(loss, norm, rule)).is_spiking(rule):
            return step
    return None


@pytest.mark.parametrize("noise", [0, 0.02, 0.2, 0.8])
def test_a_calm_run_has_no_spike(noise):
    assert first_spike(calm(3000, noise)) is None


def test_lone_outliers_are_no_spike():
    history = [(9.0, 50.0) if step % 50 > 46 else pair for step, pair in enumerate(calm(600))]
    assert first_spike(history) is None


@pytest.mark.parametrize("bad", [(6.0, 1.0), (3.5, 100.0), (math.nan, 1.0), (3.5, math.inf)])
def test_a_sustained_rise_is_a_spike(bad):
    assert first_spike(calm(300) + [bad] * 20) == 300 + RULE.patience


def test_a_slow_climb_does_not_become_the_new_normal():
    climb = [(3.4 + 0.01 * step, 1.0) for step in range(200)]
    assert first_spike(calm(500) + climb) < 560


def test_with_the_guard_off_only_endless_nans_stop_the_run():
    off = SpikeConfig(enabled=False)
    assert first_spike(calm(100) + [(20.0, 99.0)] * 100, off) is None
    assert first_spike(calm(100) + [(math.nan, math.nan)] * 100, off) == 150


@pytest.mark.parametrize(
    ("steps", "safe", "every", "expected"),
    [
        ([10, 20, 23, 30], 25, 10, 20),
        ([7, 10], 8, 10, 0),
        ([480, 490], 495, 1000, 490),  # saves were made rarer
        ([473, 491], 480, 10, 473),  # or more frequent
        ([500], 480, 10, 500),
    ],
)
def test_the_way_back_is_a_scheduled_save_if_there_is_one(steps, safe, every, expected):
    assert spikes.way_back(steps, lambda step: step % 10 == 0, safe, every) == expected


def test_the_rate_is_lowered_then_ramps_back():
    rollback = Rollback(25, 20, "", 0.5, low_until=27, ramp_steps=3)
    factors = [lr_factor([rollback], step) for step in range(20, 33)]
    assert factors == [1, *[0.5] * 7, 0.625, 0.75, 0.875, 1, 1]
    assert lr_factor([rollback, rollback], 22) == 0.25


def test_deferred_batches_come_later_and_before_the_end():
    rule = SpikeConfig(defer_steps=50, patience=1)
    rollback = spikes.plan_rollback(Guard(streak=1), rule, step=6, to_step=0, position=12, batch=2, steps=8)
    assert sample_numbers([rollback], 0, 16) == [*range(6), *range(12, 16), *range(6, 12)]


@pytest.mark.parametrize("seed", range(20))
def test_no_sample_is_dropped_or_repeated_by_any_deferrals(seed):
    draw, rollbacks = random.Random(seed), []
    for _ in range(4):
        start = draw.randrange(40)
        deferral = Deferral(start, start + draw.randint(1, 15), draw.randint(1, 40))
        before = sample_numbers(rollbacks, 0, start)
        rollbacks.append(Rollback(0, 0, "", 1, 0, 0, deferral))
        assert sample_numbers(rollbacks, 0, start) == before
    numbers = sample_numbers(rollbacks, 0, 100)
    assert sorted(numbers) == list(range(100))
    assert all(max(numbers[:at]) < first_untouched(rollbacks, at) for at in range(1, 100))


def test_the_guard_forgets_its_level_only_for_changes_that_move_the_loss_by_themselves():
    assert all(moves_the_loss({key: []}) for key in ("train.mix", "sources", "train.steps"))
    assert not moves_the_loss({"train.workers.max": []})
    assert not moves_the_loss({"train.steps": [], "train.lr": []})
    state = State(step=8, guard=Guard((1.0,) * 8, (1.0,) * 8))
    assert state.after(5, 1, 1, TrainConfig()).guard.streak == 1
    assert state.after(5, 1, 1, TrainConfig(mix=[{"from_step": 9}])).guard.streak == 0
