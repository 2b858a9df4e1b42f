"""The engine on real ZeRO ranks. The probes measure, and these tests judge."""

import math

import numpy as np
import pytest

from .cases import LAYOUTS, PATHS, RESUMES
from .group_runner import run_probes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="module")
def two(folder):
    return run_probes(f"{__package__}.two_rank_probes", 2, folder / "two")


@pytest.fixture(scope="module")
def three(two, folder):
    return run_probes(f"{__package__}.three_rank_probes", 3, folder / "three")


@pytest.fixture(scope="module")
def four(folder):
    return run_probes(f"{__package__}.four_rank_probes", 4, folder / "four")


@pytest.mark.slow
def test_hpz_gives_the_losses_of_plain_zero_3_through_a_rollback_and_in_a_later_engine(four):
    plain, *with_hpz = four["hpz"]
    assert np.isfinite(plain).all()
    assert with_hpz == [plain] * 3


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_planner_counts_the_bytes_that_the_collectives_move_between_nodes(four, layout):
    estimated, counted = four["traffic"][layout]
    assert estimated == pytest.approx(counted, rel=0.08)


@pytest.mark.slow
def test_muon_gives_every_rank_as_many_matrices(four):
    assert sorted(four["muon"].values()) == [3, 3, 4, 4]


@pytest.mark.parametrize("path", PATHS)
def test_loss_and_gradients_equal_stock_mistrals_on_the_documents_one_by_one(two, path):
    errors = two["paths"][path]
    assert max(errors["loss"], errors["evaluation"]) < (1e-3 if path == "bf16" else 1e-6)
    assert max(errors["norm"], errors["gradients"]) < (0.05 if path == "bf16" else 1e-5)


def test_each_rank_holds_half_the_model_at_the_start_after_a_step_and_after_evaluating(two):
    for start in two.ranks("start"):
        assert start["zero"] == "DeepSpeedZeroOptimizer_Stage3"
        for held in start["held"]:
            assert held["parameters"] / held["total_parameters"] == pytest.approx(0.5, abs=0.005)
            assert held["optimizer"] / held["total_parameters"] == pytest.approx(1.0, abs=0.005)


def test_matrices_start_with_std_002_and_norms_at_one(two):
    spread = two["start"]["spread"]
    assert {"model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"} < set(spread)
    for name, (mean, std) in spread.items():
        assert (mean, std) == pytest.approx((1, 0) if "norm" in name else (0, 0.02), abs=0.0015), name
    assert len({std for name, (_, std) in spread.items() if "norm" not in name}) == 2 * 7 + 2


@pytest.mark.parametrize("attention", ["sdpa", "split"])
def test_a_document_does_not_see_the_one_before_it(two, attention):
    apart, joined = (two["isolation"][attention, is_apart] for is_apart in (True, False))
    assert apart[0] == apart[1] > 0
    assert abs(joined[0] - joined[1]) > 0.01


def test_any_split_of_a_batch_gives_the_same_step_even_with_a_rank_that_has_no_rows(two):
    first, second = two.ranks("splits")
    assert first["steps"] == second["steps"]
    wanted = first["steps"][0]
    for step in first["steps"]:
        assert (step.tokens, step.positions) == (wanted.tokens, 5 * 24)
        assert (step.loss, step.grad_norm) == pytest.approx((wanted.loss, wanted.grad_norm), rel=1e-6)
    assert max(first["errors"]) < 1e-5


def test_a_batch_with_no_tokens_has_no_loss_and_no_gradient(two):
    empty = two["splits"]["empty"]
    assert (empty.loss, empty.grad_norm, empty.tokens) == (0, 0, 0)


@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw", 1e-4), ("unfused", 1e-4), ("muon", 1e-3)])
def test_updates_equal_torchs_with_clipping_by_the_raw_norm_and_no_decay_of_norms(two, optimizer, tolerance):
    found = two["updates"][optimizer]
    assert min(found["wanted_norms"]) > 0.5, "the gradients must be large enough to be clipped"
    assert found["norms"] == pytest.approx(found["wanted_norms"], rel=tolerance / 10)
    assert found["error"] < tolerance


@pytest.mark.parametrize("recipe", RESUMES)
def test_a_resume_and_a_rollback_are_exact(two, recipe):
    found = two["resumes"][recipe]
    assert found["unbroken"] == found["resumed"] == found["rolled_back"]


@pytest.mark.parametrize("recipe", RESUMES)
def test_three_ranks_start_as_two_do_and_go_on_from_their_state(two, three, recipe):
    found = three["resized"][recipe]
    assert found["same_start"]
    tolerance = 0.02 if recipe == "bf16" else 2e-5
    np.testing.assert_allclose(found["resumed"], two["resumes"][recipe]["unbroken"], rtol=tolerance)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_nan_on_one_rank_is_seen_by_all_and_leaves_no_trace(two, stage):
    for found in two.ranks("not_finite"):
        norm, afterwards, clean = found[stage]
        assert math.isnan(norm)
        assert afterwards == clean


def test_a_slow_rank_shows_as_compute_and_its_peer_as_communication(two):
    (waiting, _, _), (slow, _, _) = two.ranks("timings")
    assert slow["compute_s"] >= 0.5
    assert waiting["communication_s"] > slow["communication_s"]
    assert slow["compute_s"] > waiting["compute_s"]


def test_collectives_are_counted_in_bytes_and_the_count_starts_again(two):
    step, nothing, held = two["timings"]
    assert set(step["collectives"]) == {"all_gather", "all_reduce", "all_to_all", "reduce_scatter"}
    for kind in ("all_gather", "reduce_scatter"):  # one pass moves each parameter once, each way
        assert step["collectives"][kind]["bytes"] == pytest.approx(4 * held["total_parameters"], rel=0.02)
    assert sum(kind["seconds"] for kind in step["collectives"].values()) >= 0.9 * step["communication_s"]
    assert step["peak_memory_bytes"] > 10**8
    assert (nothing["collectives"], nothing["compute_s"]) == ({}, 0)


def test_micro_batch_auto_is_tried_once_recorded_and_repeated(two):
    for found in two.ranks("auto"):
        assert found["sizes"] == (3, 2, 4)
        assert found["untouched"]
    (entry,) = two["auto"]["record"]["fits"].values()
    assert entry["micro_batch"] == 3
    assert entry["measured_bytes"] > 10**8


def test_a_trial_that_fills_the_device_steps_down(two):
    chosen, tried = two["too_full"]
    assert tried[:2] == [1, 8]
    assert chosen == tried[-1] <= 3


def test_running_out_of_memory_steps_down_while_it_can_and_then_says_what_to_change(two):
    fixed, *automatic, last = two["out_of_memory"]
    assert fixed.startswith("UserError") and "train.micro_batch to 1" in fixed
    for ending, setting in zip(automatic, ["micro_batch 2", "micro_batch 1", "checkpointing True"], strict=True):
        assert ending.startswith("RunError") and setting in ending
    assert last.startswith("UserError") and "smaller model" in last


def test_a_closed_engine_leaves_no_tensor(two):
    assert two.ranks("closed") == [[0, 0]] * 2


def test_bf16_gradients_are_summed_across_ranks_in_fp32_unless_asked(two):
    assert two["sums"] == {"auto": True, "bf16": False}
