import re

import pytest

from mallam import runlog
from mallam.buckets import open_bucket
from mallam.pretrain.checkpoints import find_checkpoint
from mallam.pretrain.drill import verdict
from mallam.pretrain.drill.faults import marker

from .stored import write_files

KILL = verdict.FAULTS[0]


def test_the_verdict_can_fail(tiny_run, unbroken):
    assert "status 1" in verdict.judge(KILL, 1, unbroken.dir, unbroken.dir).problem
    assert "did not take effect" in verdict.judge(KILL, 0, unbroken.dir, unbroken.dir).problem

    tiny_run.train(("signal_at", "SIGKILL", 11, [1]))
    marker(tiny_run.dir, "kill").parent.mkdir()
    marker(tiny_run.dir, "kill").write_text("0")
    sound = verdict.judge(KILL, 0, tiny_run.dir, unbroken.dir)
    assert (sound.problem, sound.replayed) == (None, 2)

    checkpoint, tensors = find_checkpoint(tiny_run.dir), tiny_run.tensors()
    tensors["lm_head.weight"][0] += 1e-7
    checkpoint.commit(checkpoint.manifest | write_files(checkpoint, tensors, checkpoint.shapes, 2))
    assert "differs" in verdict.judge(KILL, 0, tiny_run.dir, unbroken.dir).problem


def test_an_unknown_fault_is_refused(tiny_run, cli):
    assert "Did you mean 'freeze'" in cli("drill", "-c", tiny_run.file, "--fault", "freze", status=2).stderr


@pytest.mark.slow
def test_the_drill_prints_its_table_and_leaves_the_run_alone(tiny_run, cli):
    faults = [word for name in ("corrupt", "poison", "drain") for word in ("--fault", name)]
    output = cli("drill", "-c", tiny_run.file, *faults).stdout
    assert re.search(r"newest checkpoint corrupted +[\d.]+ +6 +none: bit-identical +ok", output)
    assert re.search(r"poisoned batch .* ok", output)
    assert "Not caused without Ray: node drained" in output
    assert [path.name for path in tiny_run.dir.iterdir()] == ["run.yaml"]


@pytest.mark.slow
def test_a_run_outlives_three_machines_through_its_bucket(tiny_run, cli, s3_bucket):
    output = cli("drill", "-c", tiny_run.set(backup=f"{s3_bucket}/run").file, "--fault", "machine", "--keep").stdout
    assert re.search(r"machine lost three times .* none: bit-identical +ok", output)
    (folder,) = tiny_run.dir.glob("drill-*/machine")
    assert re.findall(r"Restored step (\d+)", (folder / "output.log").read_text()) in (
        ["4", step, "20"] for step in "48"
    )
    assert marker(folder, "cut-upload").exists() and not open_bucket(s3_bucket).sizes()
    assert [row["step"] for row in runlog.standing(runlog.read_metrics(folder))] == list(range(1, 25))


@pytest.mark.slow
def test_preflight_reports_speeds_and_the_projected_time(tiny_run, cli):
    output = cli("drill", "-c", tiny_run.file, "--preflight", "--set", "train.steps=100000").stdout
    for line in (
        r"link speed +[\d.]+ Gb/s inside one node",
        "transport +gloo",
        r"storage speed, reading +[\d.]+",
        "for 100,000 steps",
    ):
        assert re.search(line, output)
    assert [path.name for path in tiny_run.dir.iterdir()] == ["run.yaml"]
