import json
import shutil
import signal
import subprocess
import time

import pytest

from mallam import pipeline, runlog
from mallam.config.train import Workers
from mallam.lease import seems_held
from mallam.pretrain.checkpoints import find_checkpoint
from mallam.pretrain.experiments.compare import Variant, _differing
from mallam.pretrain.experiments.trials import divide, find_slots, spent_together
from mallam.pretrain.plan.cost import Attempt
from tests.conftest import MALLAM, wait_until
from tests.pretrain.release.runs import articles, new_run, write_rows


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sibling(run, name, **settings):
    other = new_run(run.dir.parent / name, run.dir, run.dir).set(sources=run.values["sources"], **settings)
    pipeline.run(other.config, until="train")
    return other


def trials(run):
    return sorted(run.dir.glob("sweep/trial-*"))


def test_checkpoints_and_outside_models_are_compared_by_the_scores_of_eval(run, tmp_path, cli):
    outside = shutil.copytree(run.dir / "model", tmp_path / "<b>", ignore=shutil.ignore_patterns("manifest.json"))
    result = json.loads(cli("compare", find_checkpoint(run.dir, 20).path, run.file, outside, "--json").stdout)
    late, same, early = result["variants"]
    stored = json.loads((run.dir / "eval" / "results.json").read_text())["heldout"][0]
    assert late["total"]["bits_per_byte"] == pytest.approx(stored["total"]["bits_per_byte"])
    assert late["languages"]["ms"]["bits_per_byte"] == pytest.approx(stored["languages"]["ms"]["bits_per_byte"])
    assert (late["settings"], early["settings"], same["settings"]) == ({"step": 40}, {"step": 20}, None)
    assert 0 < early["total"]["interval"][0] < early["total"]["difference"] < early["total"]["interval"][1]
    tie, gap, unknown = result["verdicts"]
    assert tie.startswith("Cannot tell") and "With one seed each" in gap and "may have seen" in unknown
    page = (tmp_path / "compare.html").read_text()
    assert page.count("<polyline") == 4 and "by tokens" in page and "by worker-hours" in page and "<b>" not in page


def test_two_seeds_of_one_config_are_not_ranked(run, cli):
    again = sibling(run, "again", seed=1, train__micro_batch=2)
    cli("train", "-c", run.file, "--set", "train.lr=0.5", status=2)  # refused, and so no setting of this model
    told = cli("compare", run.dir, again.dir).stdout
    assert "Not ranked: these differ only in their seed" in told and "better than" not in told


def test_mistakes_are_refused_before_any_work(run, tmp_path, cli):
    (tmp_path / "compare.html").write_text("mine")
    early = find_checkpoint(run.dir, 20).path
    assert "not a comparison" in cli("compare", run.dir, early, status=2).stderr
    assert "does not exist" in cli("compare", run.dir, "runs/typo", status=2).stderr
    assert "two different" in cli("compare", run.dir, run.file, status=2).stderr
    seen = write_rows(tmp_path / "seen.jsonl", list(articles("berita"))[:1])
    assert "none of these" in cli("compare", run.dir, early, "--text", seen, "-o", "x.html", status=2).stderr
    for vary, complaint in [
        ("train.lr", "KEY=A,B"),
        ("train.rl=1,2", "unknown key"),
        ("train.lr=0.1,fast", "fast"),
        ("train.lr=0.01,unchanged", "the same model"),
        ("seed=1,2", "--seeds"),
    ]:
        assert complaint in cli("sweep", "-c", run.file, "--vary", vary, status=2).stderr
    assert not (run.dir / "sweep").exists() and (tmp_path / "compare.html").read_text() == "mine"


@pytest.mark.slow
def test_a_sweep_finds_the_better_rate_with_no_data_work_and_is_not_repeated(run, cli):
    command = ["sweep", "-c", run.set(train__steps=10).file, "--vary", "train.lr=1e-6,0.01"]
    told = cli(*command).stdout
    assert "train.lr=0.01 is better than train.lr=1e-6" in told and "train:\n  lr: 0.01\n" in told
    assert told.count("Finished") == len(trials(run)) == 4 and " took " not in told
    assert (run.dir / "sweep" / "compare.html").read_text().count("<polyline") == 8
    again = cli(*command).stdout
    assert "Started" not in again and again.endswith(told[told.index("Bits per byte of") :])
    capped = cli(*command[:-1], "train.lr=1e-6,0.01,0.02", "--set", "train.max_hours=1e-7", status=3).stdout
    assert "not compared: train.lr=0.02, seed 0; train.lr=0.02, seed 1." in capped and "not shown to be" in capped


@pytest.mark.slow
def test_a_source_can_be_left_out_and_is_still_scored(run, cli):
    told = cli(
        "sweep", "-c", run.set(train__steps=8).file, "--vary", "sources.news=null,unchanged", "--seeds", 1
    ).stdout
    assert "== tokenizer" not in told and len(list(run.dir.glob("sweep/data-*"))) == 2
    rows = {line.split()[0]: line.split()[1:] for line in told.splitlines() if line.strip()}
    assert rows["sources.news"] == ["used", "left", "out"]
    assert float(rows["news"][0]) < float(rows["news"][1])
    assert "not shown to be better" in told and "the run file as it is" in told


def test_stop_reaches_a_sweep_while_no_trial_is_training(run, cli, monkeypatch):
    def stopped_meanwhile(*arguments):
        assert "Asked" in cli("stop", "-c", run.file, "--no-wait").stdout
        return find_slots(*arguments)

    monkeypatch.setattr("mallam.pretrain.experiments.trials.find_slots", stopped_meanwhile)
    assert "The same command resumes" in cli("sweep", "-c", run.file, "--vary", "train.lr=0.01,0.02").stdout
    assert not trials(run) and not (run.dir / "sweep" / "stop").exists()


def test_the_cap_is_on_the_whole_sweep(run, cli):
    run.set(train__steps=4, backup=str(run.dir.parent / "backup"), export__step=20)
    command = ["sweep", "-c", run.file, "--seeds", 1, "--vary"]
    cli(*command, "train.lr=0.01")
    assert "train.max_hours" in cli(*command, "train.lr=0.01,0.02", "--set", "train.max_hours=1e-7", status=3).stderr
    assert (
        sum(bool(runlog.read_events(trial)) for trial in trials(run)) == 1 and not (run.dir.parent / "backup").exists()
    )


@pytest.mark.slow
def test_a_killed_sweep_over_tokenizers_goes_on(run, cli):
    run.set(train__steps=100, checkpoint__every_steps=5)
    command = ["sweep", "-c", str(run.file), "--vary", "tokenizer.vocab_size=400,600", "--seeds", "1"]
    with subprocess.Popen([*MALLAM, *command]) as process:
        try:
            saved = "sweep/*/train/checkpoints/*/manifest.json"
            wait_until(lambda: process.poll() is not None or any(run.dir.glob(saved)), 300)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: not any(seems_held(runlog.folder(trial)) for trial in trials(run)), 10)
    told = cli(*command).stdout
    assert "tokenizer.vocab_size" in told and "== clean" not in told
    starts = [[e["step"] for e in runlog.read_events(trial) if e["event"] == "start"] for trial in trials(run)]
    assert len(starts) == 2 and max(steps[-1] for steps in starts) >= 5


def test_a_mix_is_shown_as_it_is_typed():
    mixes = [[], [{"from_step": 1, "weights": {"news": 3.0}, "epochs": None}]]
    shown = _differing([Variant("", {"train.mix": mix}, []) for mix in mixes])
    assert shown == [{"train.mix": "[]"}, {"train.mix": "[{from_step: 1, weights: {news: 3.0}}]"}]


def test_the_workers_are_divided_among_the_trials(run, monkeypatch):
    assert divide(8, 12, Workers(), gpus=True) == (1, 8)
    assert divide(8, 2, Workers(), gpus=True) == (4, 2)
    assert divide(8, 12, Workers(min=3), gpus=True) == (3, 2)
    assert divide(0, 4, Workers(min=2, max=4), gpus=True) == (2, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,5,7")
    slots = find_slots(run.set(train__device="auto", train__workers=2).config, trials=6)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in slots.environments] == ["2,3", "5,7"]
    spent = spent_together([[Attempt(0, 7200, 2)], [Attempt(1800, 3600, 2)], [Attempt(9000, 10800, 1)]], gpus=0)
    assert (spent.hours, spent.gpu_hours) == (2.5, 5.5)


@pytest.mark.slow
def test_on_ray_trials_run_side_by_side_and_stop_together_at_the_cap(run, ray_cluster):
    run.set(train__launcher="ray", ray__address=ray_cluster, train__workers=2, train__steps=100_000)
    run.set(train__price_per_gpu_hour=1, train__max_cost=100)
    command = [*MALLAM, "sweep", "-c", run.file, "--vary", "train.lr=0.001,0.002,0.003", "--seeds", "1"]

    def training():
        return [trial for trial in trials(run) if runlog.read_metrics(trial)]

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: process.poll() is not None or len(training()) == 2, 300)
            for trial in training():  # neither reaches the cap alone
                runlog.log_event(trial, "launch", 1, workers=2, gpus=0, time=time.time() - 30 * 3600)
            assert process.wait(120) == 3
        finally:
            process.kill()
        assert "Trials to train: 3. At a time: 2. Workers for each: 2." in process.stdout.read()
    assert len(training()) == 2
    assert all(find_checkpoint(trial).step == runlog.read_metrics(trial)[-1]["step"] for trial in training())
