import pytest
from pydantic import ValidationError

from mallam.config.train import ModelConfig, RecipeConfig
from mallam.pretrain.engine import model_config
from mallam.pretrain.engine.architecture import Shape
from mallam.pretrain.engine.recipe import choose_recipe


def recipe(steps=100, preset="small", continued=False, **train):
    shape = Shape.of(model_config(ModelConfig(preset=preset), 32_000, 4096))
    return choose_recipe(RecipeConfig(**train), steps, shape, continued=continued)


def rates(steps, **train):
    return list(map(recipe(steps, **{"lr": 1.0} | train).learning_rate, range(1, steps + 1)))


@pytest.mark.parametrize(("steps", "warmup"), [(5000, 2000), (30, 1), (10, 10)])
def test_the_originals_schedule_is_deepspeeds_at_every_step(steps, warmup):
    import torch
    from deepspeed.runtime.lr_schedules import WarmupDecayLR

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    scheduler = WarmupDecayLR(optimizer, steps, 0.0, 1e-4, warmup)
    applied = []
    for _ in range(steps):  # DeepSpeed's engine updates, and then moves the schedule on
        applied.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert rates(steps, lr=1e-4, schedule="warmup_decay", warmup_steps=warmup) == pytest.approx(applied, rel=1e-12)


def test_wsd_rises_holds_and_falls_and_wastes_no_step():
    assert rates(9, warmup_steps=2, decay_steps=3) == [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert rates(3, warmup_steps=0, decay_steps=1, final_lr_ratio=0.5) == [1, 1, 0.75]
    assert rates(2, warmup_steps=0, decay_steps=0) == [1, 1]


def test_a_wsd_run_is_extended_or_ended_early_without_changing_its_past():
    planned = rates(1000)
    assert rates(50_000)[:600] == planned[:600]
    ended = rates(330, decay_steps=30)
    assert ended[:300] == planned[:300]
    assert ended[-1] < 0.04


def test_cosine_falls_from_the_peak_to_its_floor():
    found = rates(109, schedule="cosine", warmup_steps=10, final_lr_ratio=0.1)
    assert (found[9], found[59], found[-1]) == pytest.approx((1, 0.55, 0.1), abs=1e-3)
    assert found[9:] == sorted(found[9:], reverse=True)


def test_muon_is_the_default_only_for_new_models_under_a_billion_parameters():
    assert recipe(preset="mallam-350m").optimizer == "muon"
    assert recipe(preset="mallam-1.1b").optimizer == recipe(continued=True).optimizer == "adamw"
    assert recipe(continued=True).lr < recipe(optimizer="adamw").lr / 5


def test_only_a_new_model_under_muon_has_a_higher_rate_for_its_embedding():
    tied = Shape.of(model_config(ModelConfig(tie_embeddings=True), 32_000, 4096))
    others = (recipe(optimizer="adamw"), recipe(continued=True, optimizer="muon"))
    assert recipe().embedding_lr_ratio == 4
    assert {each.embedding_lr_ratio for each in (*others, choose_recipe(RecipeConfig(), 9, tied, continued=False))} == {
        1
    }


def decay(epochs, unique_tokens=1e9, step_tokens=2**19, **settings):
    return recipe(preset="mallam-1.1b", **settings).weight_decay_at(epochs, unique_tokens, step_tokens, 1_100_000_000)


def test_weight_decay_is_the_usual_one_in_a_first_pass_and_rises_with_repeats():
    """Runs record the rule by its name, so these values must never change."""
    assert decay(1) == decay(1, unique_tokens=1e5) == decay(1, lr=1.0) == 0.1
    assert [decay(4), decay(16), decay(100)] == pytest.approx([0.478, 1.988, 1.988], abs=1e-3)
    assert decay(4, unique_tokens=1e8) == pytest.approx(1.294, abs=1e-3)


@pytest.mark.parametrize(("epoch_steps", "memory"), [(4000, 1000), (100, 30), (10, 10), (1, 5)])
def test_weight_decay_leaves_the_weights_some_steps_of_memory(epoch_steps, memory):
    assert 1 / (0.01 * decay(16, 1e6, 1e6 / epoch_steps, lr=0.01)) == pytest.approx(memory)


def test_weight_decay_rises_faster_where_an_epoch_is_a_few_steps():
    assert decay(4, step_tokens=1e9 / 7.5) - 0.1 == pytest.approx(2 * (decay(4) - 0.1))


def test_a_stated_weight_decay_and_a_continued_models_do_not_rise():
    assert (decay(12, weight_decay=0.0), decay(12, weight_decay=0.3), decay(12, continued=True)) == (0, 0.3, 0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_cost": 10}, "price_per_gpu_hour"),
        ({"offload": "all", "zero_stage": 2}, "zero_stage: 3"),
        ({"deepspeed": {"gradient_clipping": 1.0}}, "use train.clip"),
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, "use train.zero_stage"),
    ],
)
def test_settings_that_would_be_ignored_or_do_harm_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        RecipeConfig(**settings)
