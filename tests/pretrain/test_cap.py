"""A run that its cap will stop decays its rate in time."""

import math
from itertools import pairwise

import pytest

from mallam.pretrain import Paused
from mallam.pretrain.cap import choose_last_step
from mallam.pretrain.engine.recipe import Recipe

from .tiny import Run

LONG = {"train__steps": 1000, "train__decay_steps": 400, "train__workers": 1, "train__max_hours": 1}


def test_the_end_moves_only_when_the_rate_must_change_and_not_for_a_small_delay():
    recipe = Recipe("adamw", 1.0, "wsd", steps=1000, warmup_steps=0, decay_steps=400, final_lr_ratio=0)
    assert choose_last_step(recipe, 100, 1000, 400) == 1000
    assert choose_last_step(recipe, 300, 1000, 200) == 490
    assert choose_last_step(recipe, 700, 1000, math.inf) == 1000
    assert [choose_last_step(recipe, 400, 490, left) for left in (40, 91, 120, 200, 5000)] == [438, 490, 490, 590, 1000]
    assert choose_last_step(recipe, 490, 490, 20, cap_changed=True) == 509


def until_the_cap(run, *mishaps):
    with pytest.raises(Paused) as paused:
        run.train(*mishaps)
    assert paused.value.code == 3
    return run


def test_the_decay_resumes_exactly_and_a_raised_cap_warms_up_again(tmp_path, tiny_data, cli):
    cap = ("cap_allows", 31)
    calm = until_the_cap(Run(tmp_path / "calm", tiny_data, **LONG), cap)
    rates = [row["lr"] / 0.003 for row in calm.rows]
    assert rates[17:] == pytest.approx([n / 13 for n in range(13, 0, -1)])
    until_the_cap(Run(tmp_path / "killed", tiny_data, **LONG), cap, ("killed_once_at", 23, 0)).assert_same_as(calm)
    assert "30 of 1,000, and the cap allows 30" in cli("status", "-c", calm.file).stdout
    assert len(until_the_cap(calm, cap).rows) == 30

    until_the_cap(calm.set(train__max_hours=2), ("cap_allows", 80))
    rates = [row["lr"] / 0.003 for row in calm.rows]
    assert max(after - before for before, after in pairwise(rates[29:])) < 0.1
    assert rates[40] == 1 and rates[-1] < 0.05 and 70 < len(rates) <= 80


@pytest.mark.slow
def test_a_cap_on_cost_ends_the_run_at_a_low_rate_by_the_real_clock(tiny_run):
    tiny_run.set(**LONG, train__price_per_gpu_hour=3600, train__max_cost=15, checkpoint__every_steps=1000)
    until_the_cap(tiny_run, ("slow_steps", 0.2))
    assert tiny_run.rows[-1]["lr"] < 0.003 * 0.25 and 11 < tiny_run.events("exit")[-1]["cost"] < 17
