"""Real ranks on this machine, with no Ray."""

import json
import re
import shutil

import numpy as np
import pytest

from mallam import runlog
from mallam.pretrain import stage
from mallam.pretrain.checkpoints import find_checkpoint
from mallam.pretrain.drill.faults import flip_a_bit
from mallam.pretrain.outcomes import GaveUp
from mallam.shards import DataOrder, open_shards, write_shards
from mallam.shards.order import Phase

from .tiny import CONTEXT, Run, documents, write_data


def test_a_run_learns_saves_and_logs(unbroken, cli):
    assert unbroken.losses[-1] < unbroken.losses[0] - 0.2
    assert unbroken.saved == ["step-4-a1", "step-8-a1", "step-12-a1"]
    assert [row["samples"] for row in unbroken.rows] == [[[5 * n, 5 * n + 5]] for n in range(12)]
    early, late = unbroken.events("heldout")
    assert late["loss"] < early["loss"] and late["sources"].keys() == {"a", "b"}
    assert [len(row["compute_s"]) for row in runlog.read_ranks(unbroken.dir, 99)] == [2] * 12
    assert all(r["parameters"] < 0.6 * r["total_parameters"] for r in unbroken.events("start")[0]["ranks"])
    assert "up to date" in cli("train", "-c", unbroken.file).stdout


def test_kills_and_notices_in_warm_up_and_decay_change_nothing(tiny_run, unbroken):
    faults = [("SIGTERM", 2, [1]), ("SIGKILL", 7, [2]), ("SIGTERM", 11, [3])]
    tiny_run.train(*(("signal_at", *fault) for fault in faults))
    assert [event["kind"] for event in tiny_run.events("failure")] == ["evicted", "killed", "evicted"]
    assert [event["step"] for event in tiny_run.events("start")] == [0, 2, 4, 11]
    tiny_run.assert_same_as(unbroken)


def test_a_damaged_checkpoint_is_set_aside_and_a_copied_folder_resumes(tmp_path, unbroken, cli):
    run = unbroken.copy(tmp_path)
    shutil.rmtree(run.dir / "train" / ".lease")
    last, before = (find_checkpoint(run.dir, step).path for step in (12, 8))
    (last / "rank-00000.safetensors").write_bytes(b"")
    flip_a_bit(before / "rank-00001.safetensors")
    assert "step-8-a1 is damaged" in cli("train", "-c", run.file).stderr
    assert run.saved == ["step-4-a1", "step-8-a2", "step-12-a2"]
    assert (before / "rank-00001.safetensors").exists()
    run.assert_same_as(unbroken)


def test_if_all_are_damaged_the_run_stops_and_says_so(tmp_path, unbroken, cli):
    run = unbroken.copy(tmp_path, train__steps=13)
    for path in run.dir.glob("train/checkpoints/*/rank-00001.safetensors"):
        flip_a_bit(path)
    assert "Every checkpoint" in cli("train", "-c", run.file, status=1).stderr
    assert len(run.events("start")) == 1


def test_a_full_disk_is_a_clear_error_and_the_same_command_goes_on(tiny_run, unbroken):
    with pytest.raises(GaveUp, match=r"Step 8 could not be saved\. No room .*rank-00001"):
        tiny_run.train(("disk_full_at", 8))
    assert [path.name for path in tiny_run.dir.glob("train/checkpoints/*")] == ["step-4-a1"]
    tiny_run.train().assert_same_as(unbroken)


def test_a_non_finite_update_is_never_applied(tiny_run):
    tiny_run.set(train__steps=3, checkpoint__every_steps=1).train(("not_finite_at", [2]))
    assert [(row["loss"] is None, "skipped" in row) for row in tiny_run.rows] == [(0, 0), (1, 1), (0, 0)]
    first, second, third = (tiny_run.tensors(step) for step in (1, 2, 3))
    assert all(np.array_equal(first[name], second[name]) for name in first)
    assert all(np.isfinite(third[name]).all() and (third[name] != second[name]).any() for name in first)


def test_three_identical_crashes_stop_the_run_with_the_real_error(tiny_run):
    with pytest.raises(GaveUp, match=r"(?s)3 times.* rank 1 .*ValueError: a bug in process"):
        tiny_run.train(("crash_at", 2))
    assert len(tiny_run.events("start")) == 3
    assert [event["step"] for event in tiny_run.events("failure")] == [1, 1, 1]
    assert tiny_run.events("exit")[-1]["outcome"] == "gave_up"


def test_the_log_tells_what_was_served_through_changes_of_mind_and_a_rollback(tmp_path, unbroken):
    more = write_data(tmp_path / "data", names=("a", "b", "c"))
    mix = [{"weights": {"a": 1, "c": 1}}, {"from_step": 29, "weights": {"b": 1}}]
    changes = {"steps": 30, "lr": 0.001, "global_batch": 2, "workers": 3, "mix": mix, "heldout_every": 0}
    spikes = {"patience": 2, "defer_steps": 3}
    run = unbroken.copy(tmp_path / "run", data_dir=str(more), train__spikes=spikes, checkpoint__keep_last=9)
    run.set(**{f"train__{key}": value for key, value in changes.items()})
    run.train(("note_tokens",), ("wild_update_at", 22, 1.0))

    recorded = run.events("change")[0]
    assert recorded["step"] == 12
    assert recorded["changes"]["train.global_batch"] == [5, 2]
    assert recorded["changes"]["sources"] == [["a", "b"], ["a", "b", "c"]]
    assert run.events("rollback")[0]["deferred"]
    numbers = [number for row in run.rows for number in runlog.sample_numbers(row)]
    assert numbers != sorted(numbers) == list(range(12 * 5 + 18 * 2))

    shards, saved = open_shards(more / "shards"), run.events("start")[-1]["order"]
    sizes = {name: source.train.shard_sizes for name, source in shards.sources.items()}
    order = DataOrder(sizes, [Phase(**phase) for phase in saved["phases"]], saved["seed"])
    for row in run.rows[12:]:
        files = sorted(run.dir.glob(f"served-{row['attempt']}-{row['step']}-*"))
        served = [ids for path in files for ids in json.loads(path.read_text())]
        places = [order[number] for number in runlog.sample_numbers(row)]
        assert served == [shards.sources[name].train.rows([at]).input_ids[0].tolist() for name, at in places]
        assert {name for name, _ in places} <= ({"b"} if row["step"] >= 29 else {"a", "c"})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.layers=2", "model.layers was 1 and is now 2"),
        ("model.tie_embeddings=true", "model.tie_embeddings"),
        ("train.optimizer=muon", "train.optimizer was adamw"),
        ("seed=1", "seed was 0"),
    ],
)
def test_a_change_that_the_checkpoint_cannot_follow_is_refused_by_name(tmp_path, unbroken, cli, change, named):
    run = unbroken.copy(tmp_path, train__steps=13)
    assert named in cli("train", "-c", run.file, "--set", change, status=2).stderr
    assert run.saved == unbroken.saved


def test_another_tokenizer_is_refused(tmp_path, unbroken, cli):
    from mallam.shards import Vocabulary

    write_shards(tmp_path / "shards", {"a": documents(0, 9)}, vocabulary=Vocabulary(64, digest="x"), context=CONTEXT)
    run = unbroken.copy(tmp_path / "run", data_dir=str(tmp_path))
    assert "The tokenizer is not the one" in cli("train", "-c", run.file, status=2).stderr


def test_a_fork_goes_on_from_another_run_and_needs_it_no_more(tmp_path, tiny_run, unbroken, cli):
    parent = unbroken.copy(tmp_path / "parent")
    origin = f"{parent.dir}:8"
    assert "4, 8, 12" in cli("train", "-c", tiny_run.file, "--from", f"{parent.dir}:9", status=2).stderr
    assert "another run_dir" in cli("train", "-c", parent.file, "--from", origin, status=2).stderr
    cli("train", "-c", tiny_run.file, "--from", origin)
    assert tiny_run.losses == unbroken.losses[8:]
    shutil.rmtree(parent.dir)
    cli("train", "-c", tiny_run.file, "--from", origin, "--set", "train.steps=13")
    assert tiny_run.events("start")[-1]["step"] == 12


def test_a_rollback_by_hand_lowers_the_rate_for_a_while(tmp_path, unbroken, cli):
    run = unbroken.copy(tmp_path, train__spikes={"low_steps": 2, "ramp_steps": 1})
    cli("train", "-c", run.file, "--rollback-to", 4)
    factors = [row["lr"] / calm["lr"] for row, calm in zip(run.rows, unbroken.rows, strict=True)]
    assert factors == pytest.approx([1, 1, 1, 1, 0.5, 0.5, 0.75, 1, 1, 1, 1, 1])


def test_a_profile_is_one_trace_of_those_steps_on_all_ranks(tiny_run, cli):
    assert "--profile 3" in cli("train", "-c", tiny_run.file, "--profile", "3", status=2).stderr
    cli("train", "-c", tiny_run.file, "--profile", "2:3", "--set", "train.steps=4")
    (path,) = tiny_run.dir.glob("train/profile*")
    events = json.loads(path.read_text())["traceEvents"]
    steps = {(event["pid"], event["name"]): event for event in events if event["name"].startswith("step ")}
    assert steps.keys() == {(rank, f"step {step}") for rank in (0, 1) for step in (2, 3)}
    one, other = steps[0, "step 3"], steps[1, "step 3"]
    assert one["ts"] < other["ts"] + other["dur"] and other["ts"] < one["ts"] + one["dur"]
    assert any("gloo" in event["name"] for event in events)


def test_training_without_shards_is_the_users_error(tmp_path, cli):
    run = Run(tmp_path, tmp_path / "nothing")
    assert "mallam pack" in cli("train", "-c", run.file, status=2).stderr
    assert stage.why_outdated(run.config)


def test_ray_the_default_launcher_trains_the_same_and_prints_nothing_of_its_own(tiny_run, unbroken):
    del tiny_run.values["train"]["launcher"]
    with tiny_run.set().started() as process:
        assert process.wait(300) == 0
    tiny_run.assert_same_as(unbroken)
    assert all(re.match("== train|Training (from|is done)|train: |$", line) for line in tiny_run.output.splitlines())


def test_a_run_that_waits_for_its_link_says_so_once_with_the_remedy(tiny_run, capfd):
    tiny_run.set(train__steps=15).train(("slow_link", 0.05), ("killed_once_at", 10, 1))
    (note,) = tiny_run.events("note")
    assert re.match(r"Training waits for communication for \d\d% of its time\. \w", note["message"])
    assert capfd.readouterr().err.count("waits for communication") == 1
