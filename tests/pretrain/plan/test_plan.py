import json
import subprocess
import sys
from pathlib import Path

import pytest

from mallam.config import load_config
from mallam.shards import Encoded, data_order, open_shards, write_shards

RUN = """
model: mallam-1.1b
train: {steps: 1000, global_batch: 480, workers: 20, warmup_steps: 100}
plan: {tokens: {web: 3B, chat: 100M}, evictions_per_day: 0, link_gbps: 1600}
"""
TOKENS = 1000 * 480 * 4096


@pytest.fixture
def run_file(tmp_path):
    (tmp_path / "run.yaml").write_text(RUN + "run_dir: run\n")
    return tmp_path / "run.yaml"


@pytest.fixture
def plan(cli, run_file):
    def make(*settings, options=()):
        overrides = [word for setting in settings for word in ("--set", setting)]
        return json.loads(cli("plan", "-c", run_file, "--json", *overrides, *options).stdout)

    return make


def test_a_plan_needs_no_shards_no_torch_and_writes_nothing(run_file):
    code = "import sys; from mallam.cli import main; assert main(sys.argv[1:]) == 0; assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "plan", "-c", run_file, "--price", "2", "--budget", "500"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for expected in ("1,123,117,056 parameters", "web", "micro-batch", "checkpoints", "GPU-hours", "best"):
        assert expected in printed
    assert list(run_file.parent.iterdir()) == [run_file]


def test_hours_and_cost_follow_the_formula(plan):
    found = plan(options=["--gpu", "H100", "--price", "2.5"])
    work = 6 * (1_123_117_056 - 32_000 * 2048 + 22 * 2048 * 4096)
    assert found["tokens"] == TOKENS
    assert found["hours"] == pytest.approx(TOKENS * work / (0.4 * 989e12 * 20) / 3600, rel=0.01)
    assert found["cost"] == pytest.approx(found["hours"] * 20 * 2.5)


def test_a_slow_link_sets_the_pace_and_the_cheapest_setting_that_fits_is_named(plan, cli, run_file):
    big = ["model=mallam-5b", "train.workers=40", "train.global_batch=960", "plan.link_gbps=25"]
    found = plan(*big, "train.micro_batch=3", "train.reduce_precision=bf16")
    own, best = found["traffic"][0], found["cheapest"]
    assert (own["bytes"], found["step_seconds"]) == pytest.approx((156e9, 50), rel=0.01)
    assert any(best["settings"] in warning for warning in found["warnings"])

    found = plan(*big)
    sent = {each["settings"]: round(each["bytes"] / 1e9) for each in found["traffic"]}
    assert sent["train.zero_stage=1 train.reduce_precision=bf16"] == 29
    for other in found["traffic"][1:]:
        followed = plan(*big, *other["settings"].split())
        assert (followed["step_seconds"], followed["fits"]) == (other["step_seconds"], True)
        assert found["cheapest"]["step_seconds"] <= 1.03 * other["step_seconds"]
    assert "between nodes, at 10 Gb/s" in cli("plan", "-c", run_file, "--link", "10").stdout
    assert plan("train.workers=8")["traffic"][0]["bytes"] == 0


def test_epochs_follow_the_mix_and_warn_past_what_the_weight_decay_allows(plan):
    assert plan()["warnings"] == []
    found = plan("train.mix=[{from_step: 501, weights: {web: 1, chat: 1}}]")
    assert found["sources"]["chat"]["epochs"] == pytest.approx(TOKENS / 2 * (1 / 31 + 1 / 2) / 1e8, rel=1e-3)
    assert found["warnings"] == []
    (warning,) = plan("train.mix={web: 3, chat: 1}", "train.weight_decay=0.1")["warnings"]
    assert "'chat' is read 4.9 times. Past 4, a fixed" in warning
    (warning,) = plan("train.mix={web: 1, chat: 3}")["warnings"]
    assert "'chat' is read 14.7 times. Past 12" in warning


def test_shards_overrule_the_expected_counts_and_give_the_epochs_of_the_real_order(plan, run_file):
    documents = {"web": [[1, 5, 6, 2]] * 400, "chat": [[1, 7, 2]] * 100}
    write_shards(run_file.parent / "run" / "shards", documents, vocabulary=100, context=16)
    found = plan("train.mix={web: 3, chat: 1}")
    order = data_order(open_shards(run_file.parent / "run" / "shards"), {"mix": {"web": 3, "chat": 1}})
    assert {name: source["epochs"] for name, source in found["sources"].items()} == order.epochs(480_000)
    assert (found["sources"]["web"]["tokens"], found["tokens"]) == (1600, 480_000 * 16)


def test_disk_counts_the_checkpoints_that_are_kept(plan):
    disk = plan("checkpoint.keep_last=5", "checkpoint.keep_every=500")["disk"]
    assert disk["checkpoints"] == (5 + 3 + 2) * 12 * 1_123_117_056
    assert disk["shards"] == pytest.approx(2 * 3.1e9, rel=1e-3)


def test_the_advised_save_interval_loses_less_time_than_a_shorter_or_longer_one(plan):
    def at(evictions, *settings):
        return plan(f"plan.evictions_per_day={evictions}", "checkpoint.every_minutes=null", *settings)

    best = at(8)["saving"]["best_every_steps"]
    assert at(2)["saving"]["best_every_steps"] == pytest.approx(2 * best, abs=2)
    shorter, advised, longer = (at(8, f"checkpoint.every_steps={n}")["hours"] for n in (best // 2, best, best * 2))
    assert advised < min(shorter, longer)


def test_more_money_favours_a_larger_model_and_no_size_overspends(plan):
    def best(budget):
        sizes = plan("plan.tokens.web=90B", options=["--price", "1", "--budget", budget])["sizes"]
        assert all(size["cost"] <= budget and size["epochs"] < 12.01 for size in sizes)
        return min(sizes, key=lambda size: size["predicted_loss"])["parameters"]

    assert best(10) < best(300) < best(20_000)


def test_continuing_wins_from_the_worth_of_a_base_that_the_plan_names(plan, cli, run_file):
    def compared(*settings):
        found = plan("plan.tokens.web=200M", *settings, options=["--price", "1", "--budget", 3000])
        return found, *(min(each["predicted_loss"] for each in found[kind]) for kind in ("continued", "sizes"))

    least = compared()[0]["break_even_tokens"]
    assert least > 0
    for worth, wins in ((least, True), (least // 2, False)):
        _, continued, scratch = compared(f"plan.base_tokens={worth}")
        assert (continued <= scratch) == wins
    shown = cli("plan", "-c", run_file, "--price", 1, "--budget", 100, "--set", "plan.tokens={web: 50M}").stdout
    assert [line[:4] for line in shown.splitlines() if line.endswith("best")] == ["open"]
    assert "worth 1,000,000,000 tokens" in shown


def test_a_run_with_a_base_is_set_beside_new_models_with_their_own_tokenizer(cli, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    (tmp_path / "open").mkdir()
    (tmp_path / "open/config.json").write_text(json.dumps(sizes | {"model_type": "llama", "vocab_size": 300}))
    text = Encoded.of([[1, *range(5, 101), 2]] * 400, text_bytes=400 * 98)  # a token a byte
    write_shards(tmp_path / "shards", {"ta": text}, vocabulary=300, context=98)
    (tmp_path / "run.yaml").write_text("{run_dir: ., model: {init_from: open}, train: {global_batch: 1}}")
    found = json.loads(cli("plan", "-c", tmp_path / "run.yaml", "--json", "--price", 1, "--budget", 1000).stdout)
    (base,) = found["continued"]
    assert (base["model"], base["parameters"], base["tokens"]) == ("open", found["parameters"], 4 * 400 * 98)
    assert found["sizes"][0]["tokens"] == pytest.approx(12 * 400 * 98 / 3.85, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (["train.max_hours=0.5"], "train.max_hours would stop the run near step"),
        (["train.global_batch=30"], "multiple of 20"),
        (["train.warmup_steps=auto"], "Warm-up takes 2,000 of 1,000"),
        (["train.micro_batch=400"], "may not fit"),
        (["plan.gpu=l4", "train.workers=1"], "Offload is on"),
    ],
)
def test_a_costly_mistake_gets_a_warning(plan, settings, warning):
    assert any(warning in text for text in plan(*settings)["warnings"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "h1000"], "Did you mean 'h100'"),
        (["--budget", "100"], "--price"),
        (["--price", "1", "--budget", "0"], "above 0"),
        (["--set", "train.mix={wep: 1}"], "Did you mean 'web'"),
    ],
)
def test_bad_input_is_named(cli, run_file, arguments, message):
    assert message in cli("plan", "-c", run_file, *arguments, status=2).stderr


@pytest.mark.parametrize("size", ["1.1b", "3b", "5b"])
def test_the_manual_gives_what_the_planner_says_of_the_originals_run(cli, size):
    root = Path(__file__).parents[3]
    assert load_config(root / "configs" / f"mallam-{size}.yaml").k8s.workers.rdma
    cells = []
    for mfu in (0.23, 0.4):
        result = cli("plan", "-c", root / "configs" / f"mallam-{size}.yaml", "--json", "--set", f"plan.mfu={mfu}")
        found = json.loads(result.stdout)
        cells += [f"{found['hours'] / 24:.1f}", f"{round(found['cost'], -2):,.0f}"]
    row = f"| {size.upper()} | {found['workers']} | {' | '.join(cells)} |"
    assert row in (root / "docs" / "planning.md").read_text()


def test_storage_is_priced_by_the_gigabyte_and_month(plan, cli, run_file):
    assert plan()["storage"]["backup_cost"] == 0
    found = plan("backup=s3://bucket/run", "plan.disk_price=0.2", "plan.bucket_price=0.02")
    disk, months = found["disk"], found["hours"] / 720
    held = disk["shards"] + disk["checkpoints"] + disk["model"]
    costs = {"disk_cost": sum(disk.values()) * 0.2e-9 * months, "backup_cost": held * 0.02e-9 * months}
    assert found["storage"] == pytest.approx(costs | {"backup_bytes": held, "backup_cost_a_month": held * 0.02e-9})
    assert "for the backup's" in cli("plan", "-c", run_file, "--set", "backup=s3://bucket/run").stdout
