"""What a run keeps, and what the user may change, once it has a checkpoint."""

import json
import tarfile
from itertools import pairwise

import pytest

from mallam.config import load_config
from mallam.config.load import SAVED_CONFIG, save_config
from mallam.config.train import ModelConfig, TrainConfig
from mallam.pretrain.checkpoints import find_checkpoint
from mallam.pretrain.resume import Resume
from mallam.shards import write_shards

from .tiny import CONTEXT, ROOT, VOCABULARY, Run, documents


@pytest.fixture
def half_trained(tmp_path, fork_server):
    """Step 12 of 24 with every default of the recipe, as the first release left it. Never remake it."""
    with tarfile.open(ROOT / "tests/fixtures/half-trained-1.tar.gz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    text = (tmp_path / "stored/run.yaml").read_text()
    run = Run(tmp_path / "stored", ".")
    run.file.write_text(text)
    return run


def test_a_run_of_the_first_release_goes_on_with_its_losses_whatever_a_later_one_would_choose(half_trained):
    run, expected = half_trained, json.loads((half_trained.dir / "expected.json").read_text())
    save_config(run.config)
    assert not Resume(load_config(run.dir / SAVED_CONFIG), find_checkpoint(run.dir)).changes
    run.train(("as_a_later_release",), ("killed_once_at", 14, 1))
    assert [row["lr"] for row in run.rows] == expected["rates"]
    assert run.losses == pytest.approx(expected["losses"], abs=1e-5)
    (note,) = run.events("note")
    assert "train.lr 0.0094 (not 0.05)" in note["message"]
    assert "train.weight_decay 0.1 (not auto)" in note["message"]
    assert not run.events("change")
    assert find_checkpoint(run.dir).manifest["recipe"]["lr"] == 0.0094
    asking = load_config(run.file, ["train.weight_decay=auto"])
    assert Resume(asking, find_checkpoint(run.dir)).changes == {"train.weight_decay": [0.1, "auto"]}


def test_weight_decay_rises_with_repeats_and_resumes_exactly(tmp_path, fork_server):
    data = tmp_path / "data"
    write_shards(data / "shards", {"a": documents(0, 10)}, vocabulary=VOCABULARY, context=CONTEXT)
    settings = {"train__optimizer": "muon", "train__workers": 1}
    whole = Run(tmp_path / "whole", data, **settings).train()
    Run(tmp_path / "killed", data, **settings).train(("killed_once_at", 10, 0)).assert_same_as(whole)
    fixed = Run(tmp_path / "fixed", data, **settings, train__weight_decay=0.1).train()
    decays = [row["weight_decay"] for row in whole.rows]
    assert decays == sorted(decays) and decays[0] == 0.1 and decays[-1] > 1
    assert whole.losses[:2] == fixed.losses[:2] and whole.losses[-1] != fixed.losses[-1]


def test_a_default_is_kept_until_the_user_states_or_removes_a_value(tmp_path, unbroken, monkeypatch):
    def resumed(**changes):
        config = unbroken.copy(tmp_path, **changes).config
        later = {key: value for key, value in {"clip": 0.5}.items() if key not in config.train.model_fields_set}
        train = TrainConfig.model_construct(config.train.model_fields_set, **dict(config.train) | later)
        resume = Resume(config.model_copy(update={"train": train}), find_checkpoint(unbroken.dir))
        return resume.kept_config().train, resume.changes

    train, changes = resumed()
    assert (train.clip, train.decay_steps, changes) == (1.0, 5, {})
    train, changes = resumed(train__clip=0.5, train__lr="auto")
    assert (train.clip, train.lr) == (0.5, "auto")
    assert changes == {"train.clip": [1.0, 0.5], "train.lr": [0.003, "auto"]}
    assert resumed(train__decay_steps=5)[1] == {}  # what `auto` came to
    assert resumed(train__steps=100)[0].decay_steps == "auto"


def test_a_models_default_is_kept_too(unbroken):
    config = unbroken.config
    later = ModelConfig.model_construct(config.model.model_fields_set, **dict(config.model) | {"rope_theta": 5e5})
    resume = Resume(config.model_copy(update={"model": later}), find_checkpoint(unbroken.dir))
    assert resume.kept_config().model.rope_theta == 10_000


@pytest.mark.parametrize("command", ["train", "run"])
def test_a_changed_rate_on_a_finished_run_is_refused_with_the_ways_on(tmp_path, unbroken, cli, command):
    run = unbroken.copy(tmp_path)
    error = cli(command, "-c", run.file, "--set", "train.lr=0.001", status=2).stderr
    assert "train.lr was 0.003 and is now 0.001" in error and "raise train.steps" in error
    assert "up to date" in cli("train", "-c", run.file, "--set", "train.workers=1").stdout


def test_a_run_lengthened_in_its_decay_warms_up_again_also_through_a_kill(tmp_path, unbroken):
    run = unbroken.copy(tmp_path, train__steps=40).train(("killed_once_at", 18, 1))
    rates = [row["lr"] / 0.003 for row in run.rows]
    assert rates[11] == pytest.approx(1 / 6)
    assert [after - before for before, after in pairwise(rates[11:22])] == pytest.approx([1 / 12] * 10)
    assert rates[21:24] == [1, 1, 1] and rates[-1] < 0.1


def test_fewer_steps_than_were_trained_are_refused_with_the_ways_on(tmp_path, unbroken, cli):
    run = unbroken.copy(tmp_path, train__steps=10)
    assert "already at step 12" in cli("run", "-c", run.file, "--dry-run").stdout
    for options in ([], ["--rollback-to", 12]):
        assert "saved steps are 4, 8, 12" in cli("train", "-c", run.file, *options, status=2).stderr
    cli("train", "-c", run.file, "--rollback-to", 4)
    assert find_checkpoint(run.dir).step == 10
