import pytest

from .group_runner import run_probes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return run_probes(f"{__package__}.gpu_path_probes", 2, tmp_path_factory.mktemp("flash"))


def test_the_call_of_flash_attention_keeps_documents_windows_and_odd_head_sizes(on_cpu):
    assert all(max(errors.values()) < 1e-5 for errors in on_cpu["flash"]), on_cpu["flash"]


def test_compiled_blocks_give_stock_gradients_under_zero_3(on_cpu):
    assert all(max(errors.values()) < 1e-5 for errors in on_cpu["compiled"]["errors"])


def test_a_block_is_one_graph_that_all_layers_and_batches_share(on_cpu):
    assert on_cpu["compiled"]["breaks"] == []
    assert on_cpu["compiled"]["graphs"] <= 4


def test_a_later_engine_is_compiled_too_and_a_full_cache_is_an_error(on_cpu):
    assert on_cpu["many_engines"]["graphs"] == [2, 2, 2]
    assert "recompile_limit" in on_cpu["many_engines"]["full"]
