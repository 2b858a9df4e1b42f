"""A run that its cap will stop decays its rate in time."""

import math
from itertools import pairwise

import pytest

from mallam import pipeline
from mallam.pretrain import stage
from mallam.pretrain.cap import choose_last_step
from mallam.pretrain.engine.recipe import Recipe

from .release.runs import run
from .tiny import Run

__all__ = ["run"]
LONG = {"train__steps": 1000, "train__decay_steps": 400, "train__workers": 1, "train__max_hours": 1}


def test_the_end_moves_only_when_the_rate_must_change_and_not_for_a_small_delay():
    recipe = Recipe("adamw", 1.0, "wsd", steps=1000, warmup_steps=0, decay_steps=400, final_lr_ratio=0)
    assert choose_last_step(recipe, 100, 1000, 400) == 1000
    assert choose_last_step(recipe, 300, 1000, 200) == 490
    assert choose_last_step(recipe, 700, 1000, math.inf) == 1000
    assert [choose_last_step(recipe, 400, 490, left) for left in (40, 91, 120, 200, 5000)] == [438, 490, 490, 590, 1000]
    assert choose_last_step(recipe, 490, 490, 20, cap_changed=True) == 509


def test_the_decay_resumes_exactly_and_a_raised_cap_warms_up_again(tmp_path, tiny_data, cli):
    cap = ("cap_allows", 31)
    calm = Run(tmp_path / "calm", tiny_data, **LONG).train(cap)
    rates = [row["lr"] / 0.003 for row in calm.rows]
    assert rates[17:] == pytest.approx([n / 13 for n in range(13, 0, -1)])
    Run(tmp_path / "killed", tiny_data, **LONG).train(cap, ("killed_once_at", 23, 0)).assert_same_as(calm)
    assert "30 of 1,000, and the cap allows 30" in cli("status", "-c", calm.file).stdout
    assert "up to date" in cli("train", "-c", calm.file).stdout
    assert "or the cap" in cli("train", "-c", calm.file, "--set", "train.lr=0.1", status=2).stderr

    shorter = calm.copy(tmp_path / "shorter", train__steps=29).train(rollback_to=28)
    assert stage.why_outdated(shorter.config) is None

    assert stage.why_outdated(calm.set(train__max_hours=2).config)
    rates = [row["lr"] / 0.003 for row in calm.train(("cap_allows", 80)).rows]
    assert max(after - before for before, after in pairwise(rates[29:])) < 0.1
    assert rates[40] == 1 and rates[-1] < 0.05 and 70 < len(rates) <= 80


def test_two_workers_decay_within_a_cap_on_cost_and_the_model_is_exported(run):
    """From step 40, at a step a minute, the money lasts for 30 more."""
    run.set(**LONG | {"train__workers": 2, "train__max_hours": None}, train__price_per_gpu_hour=60, train__max_cost=60)
    run.train(("steps_take", 60))
    assert 60 < (last := run.rows[-1]["step"]) < 70 and run.rows[-1]["lr"] < 0.01 * 0.05
    assert pipeline.run(run.config) == ["eval", "export"]
    assert f"{last} of 1,000" in (run.dir / "model" / "README.md").read_text()
