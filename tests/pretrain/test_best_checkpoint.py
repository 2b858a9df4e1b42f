"""Training for too long gives the best checkpoint, and not the last."""

import json
import shutil

import numpy as np
import pytest

from mallam import pipeline
from mallam.pretrain.checkpoints import find_checkpoint
from mallam.pretrain.evaluation.best import Best, best_after, is_due
from mallam.pretrain.evaluation.in_training import spread
from mallam.pretrain.release.models import final_checkpoint
from mallam.shards import write_shards

from .release.runs import articles, new_run, write_rows
from .tiny import CONTEXT, VOCABULARY, Run, documents

OVERFIT = {"train__steps": 40, "train__workers": 1, "train__lr": 0.02, "train__heldout_every": 5}
OVERFIT["train__weight_decay"] = 0.1


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory, fork_server):
    """Forty passes over five sequences."""
    data = tmp_path_factory.mktemp("little")
    held_out = {"a": {"ms": documents(1, 20)}}
    write_shards(data / "shards", {"a": documents(0, 5)}, vocabulary=VOCABULARY, context=CONTEXT, held_out=held_out)
    return Run(tmp_path_factory.mktemp("overfitted"), data, **OVERFIT, checkpoint__keep_last=1).train()


def lowest(run):
    return min(run.events("heldout"), key=lambda event: event["loss"])["step"]


def measured(step, losses):
    return Best(step, {"a": 1}, {"a": [(100 * loss, 100) for loss in losses]})


def test_only_a_rise_beyond_the_noise_counts_and_a_later_fall_undoes_it():
    random = np.random.default_rng(0)
    level = random.normal(4, 0.5, 32)  # sequences differ far more than steps do
    best = measured(1, level)

    def after(rise, best=best, may_save=True):
        return best_after(best, measured(2, level + random.normal(rise, 0.05, 32)), may_save)

    assert sum(after(0).is_ahead for _ in range(200)) < 12
    risen = after(0.06)
    assert (risen.step, risen.is_ahead) == (1, True)
    assert after(-0.06, risen).step == 2
    assert after(-0.06, risen, may_save=False) == best
    assert best_after(best, measured(2, [*level + 0.1 * random.random(32), 0, 0]), True).is_ahead
    assert best_after(best, Best(2, {"b": 1}, {"b": [(900, 100)]}), True).step == 2


def test_sources_weigh_as_in_the_mix_and_a_new_mix_keeps_a_best_that_wins_on_each():
    def of(step, mix, **losses):
        return Best(step, mix, {name: [(100 * loss + n, 100) for n in range(32)] for name, loss in losses.items()})

    best = of(1, {"web": 99, "songs": 1}, web=3, songs=3)
    assert best_after(best, of(2, best.mix, web=2.7, songs=5), True).step == 2
    assert best_after(best, of(2, best.mix, web=3.1, songs=2), True).is_ahead
    even = {"web": 1, "songs": 1}
    assert best_after(best, of(2, even, web=3.5, songs=2.9), True).step == 2
    assert best_after(best, of(2, even, web=3.5, songs=3.4), True).is_ahead
    assert best_after(best, of(2, {"songs": 1}, songs=3.4), True).is_ahead


def test_a_repeated_text_is_measured_early_and_a_larger_sample_extends_a_smaller():
    assert [step for step in range(1, 201) if is_due(step, 1000, None, 10)] == [12, 25, 50, 100, 200]
    assert [step for step in range(1, 201) if is_due(step, 1000, None, 5000)] == [100, 200]
    assert spread(100, 9)[:4] == spread(100, 4) and sorted(spread(8, 4)) == [0, 2, 4, 6]


def test_the_best_is_kept_and_announced(overfitted, cli):
    best = lowest(overfitted)
    assert best < 30 and final_checkpoint(overfitted.config).step == best
    assert overfitted.saved == [f"step-{best}-a1", "step-36-a1", "step-40-a1"]
    assert [(e["best"]["step"], e["is_last"]) for e in overfitted.events("upturn")] == [(best, False), (best, True)]
    told = cli("status", "-c", overfitted.file).stdout
    assert f"step {best} is kept" in told and f"so step {best} is the model" in told and "on a sample" in told


@pytest.mark.slow
def test_the_best_survives_kills_a_resize_a_rollback_and_a_restore(tmp_path, overfitted, cli, monkeypatch):
    best, posted = lowest(overfitted), []
    run = Run(tmp_path / "run", overfitted.values["data_dir"], **OVERFIT, checkpoint__keep_last=1)
    monkeypatch.setenv(run.config.train.webhook_env, "http://127.0.0.1:1/unused")
    monkeypatch.setattr("mallam.notify._deliver", lambda _, body: posted.append(body["event"]))
    run.train(("signal_at", "SIGTERM", best, [1]), ("killed_once_at", 31, 0))
    assert final_checkpoint(run.config).manifest["best"] == final_checkpoint(overfitted.config).manifest["best"]
    assert posted.count("upturn") >= 2

    shutil.copytree(run.config.data_dir / "shards", run.dir / "shards")
    run.set(data_dir=".", backup=str(tmp_path / "bucket"), train__workers=2, train__steps=48, checkpoint__keep_last=3)
    cli("train", "-c", run.file, "--rollback-to", 36)
    shutil.rmtree(run.dir / "train")
    cli("train", "-c", run.file)
    assert find_checkpoint(run.dir).step == 48 and final_checkpoint(run.config).step == best


def test_the_end_of_a_run_that_kept_no_best_is_not_lost_by_training_on(tmp_path, overfitted):
    run = Run(tmp_path, overfitted.values["data_dir"], **OVERFIT, checkpoint__keep_last=1)
    run.set(train__steps=lowest(overfitted), train__heldout_every=0).train()
    run.set(train__steps=40, train__heldout_every=20).train()
    assert final_checkpoint(run.config).step == lowest(overfitted)


@pytest.mark.slow
def test_every_later_stage_takes_the_best(tmp_path, fork_server, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = sorted({word for row in articles("news") for word in row["text"].split()})
    random = np.random.default_rng(0)
    write_rows(tmp_path / "news.jsonl", [{"text": " ".join(random.choice(words, 30))} for _ in range(8)])
    run = new_run(tmp_path / "run", ".", tmp_path)
    del run.values["sources"]["berita"]
    run.set(**OVERFIT, tokenizer__vocab_size=400, pack__context=32, train__global_batch=16, train__decay_steps=0)
    pipeline.run(run.config)
    best = lowest(run)
    (variant, _) = json.loads(cli("compare", run.dir, run.dir / "model", "--json").stdout)["variants"]
    assert variant["models"][0]["step"] == best < variant["models"][0]["steps_trained"] == 40
    for stage in ("eval", "model"):
        assert json.loads((run.dir / stage / "manifest.json").read_text())["details"]["step"] == best
    assert "went on to step 40, but held-out loss rose" in (run.dir / "model" / "README.md").read_text()
    assert f"has risen since step {best}" in pipeline.write_report(run.config).read_text()
    scored = json.loads((run.dir / "eval" / "results.json").read_text())["heldout"][0]["total"]["loss"]
    assert f"{scored:.4f}, at step {best}, as eval scored it" in cli("status", "-c", run.file).stdout

    find_checkpoint(run.dir, best).remove()
    assert "up to date" in cli("export", "-c", run.file).stdout
    cli("export", "-c", run.file, "--set", "export.step=40")
    assert "--set export.step=40" in cli("export", "-c", run.file, status=2).stderr
