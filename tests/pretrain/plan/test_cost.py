import pytest

from mallam.config.train import RecipeConfig
from mallam.pretrain.plan.cost import Attempt, cap_reached, spending

H = 3600


def test_restarts_add_up_and_the_wait_between_them_is_paid_for():
    spent = spending([Attempt(0, 2 * H, 8), Attempt(3 * H, 4 * H, 4)], 2.0)
    assert (spent.hours, spent.idle_hours, spent.gpu_hours, spent.cost) == (4, 1, 16 + 4 + 4, 48)


def test_a_pause_on_purpose_is_free():
    spent = spending([Attempt(0, H, 8, released=True), Attempt(100 * H, 101 * H, 8)], None)
    assert (spent.hours, spent.gpu_hours, spent.cost) == (2, 16, None)


def test_clocks_that_disagree_never_count_an_hour_twice():
    assert spending([Attempt(H, 3 * H, 1), Attempt(0, 2 * H, 1)], 1.0).hours == 3
    assert spending([], 1.0).cost == 0


@pytest.mark.parametrize("cap", [{"max_hours": 10}, {"max_cost": 160, "price_per_gpu_hour": 2}])
def test_a_cap_stops_the_run_while_there_is_time_to_save(cap):
    train, spent = RecipeConfig(**cap), spending([Attempt(0, 10 * H - 100, 8)], 2.0)
    assert cap_reached(train, spent, reserve_s=99) is None
    assert f"train.{next(iter(cap))}" in cap_reached(train, spent, reserve_s=101)
    assert cap_reached(RecipeConfig(), spent, reserve_s=10**9) is None
