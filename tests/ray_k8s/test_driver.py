"""How long a driver perseveres and how a run is ended, with scripted outcomes and no cluster."""

import subprocess
import sys
from unittest.mock import Mock

import pytest

from mallam import ray_runtime, runlog
from mallam.errors import RunError
from mallam.pretrain.checkpoints import Checkpoint
from mallam.ray_k8s import driver, node, render
from mallam.ray_k8s.phases import Phase, PhaseResult

from .cluster import ROOT, objects_in, write_run
from .control_plane import program

AGAIN, GAVE_UP, STOPPED = PhaseResult.AGAIN, PhaseResult.GAVE_UP, PhaseResult.STOPPED
SAVE = "save"


@pytest.fixture
def make_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_POLL_S", 0)
    monkeypatch.setattr(driver, "_checked", driver.load_config)
    file = driver.RunFile(write_run(tmp_path / "mounted", run_dir=tmp_path / "run"), tmp_path)
    return lambda doctor_s=0: driver.Driver(file, Mock(), "127.0.0.1:1", 2, 1, 0, 20, doctor_s)


@pytest.mark.parametrize(
    ("doctor_s", "script", "status", "waits"),
    [
        (0, [GAVE_UP], 3, 0),
        (0.01, [GAVE_UP, STOPPED], 0, 1),
        (0.01, [GAVE_UP, AGAIN, GAVE_UP], 3, 1),
        (0.01, [GAVE_UP, SAVE, GAVE_UP, STOPPED], 0, 2),
        (0, [AGAIN] * 11, 3, 0),
        (0, [*[AGAIN] * 10, SAVE, *[AGAIN] * 10, STOPPED], 0, 0),
    ],
)
def test_setbacks_are_borne_until_they_repeat_with_no_new_checkpoint(
    make_driver, monkeypatch, doctor_s, script, status, waits
):
    own, left = make_driver(doctor_s), list(script)

    def run_phases(_):
        if left[0] == SAVE:
            left.pop(0)
            saved = Checkpoint.of(own.file.config.run_dir, 5, 1)
            saved.path.mkdir(parents=True)
            saved.commit({})
        return left.pop(0), "train"

    monkeypatch.setattr(driver.Driver, "_run_phases", run_phases)
    assert own.drive() == status and not left
    assert [call.args[0] for call in own.job.event.call_args_list].count("WaitingForDoctor") == waits
    own.job.want.assert_not_called()


@pytest.mark.parametrize(("stage", "folder"), [("train", "."), ("finetune", "finetune")])
def test_status_1_is_giving_up_only_if_this_start_logged_it(make_driver, monkeypatch, stage, folder):
    own, phase = make_driver(), Phase((stage,), (stage,))
    run_dir = own.file.config.run_dir / folder
    log = f"from mallam.runlog import Path, log_event; log_event(Path({str(run_dir)!r}), 'exit', 1, outcome='gave_up')"
    for first, outcome in [(log, GAVE_UP), ("pass", PhaseResult.CRASHED)]:
        monkeypatch.setattr(driver, "MALLAM", [sys.executable, "-c", f"{first}; raise SystemExit(1)"])
        assert own._supervise(phase, None) is outcome
    assert len(runlog.read_events(run_dir)) == 1


@pytest.mark.parametrize(("self_check_ms", "lost"), [(60_000, True), (5000, False)])
def test_a_failed_stage_waits_until_ray_would_have_seen_a_new_head(monkeypatch, self_check_ms, lost):
    monkeypatch.setenv(ray_runtime.RECONNECT_VARIABLE, "10")
    monkeypatch.setenv(ray_runtime.SELF_CHECK_VARIABLE, str(self_check_ms))
    slept = []
    monkeypatch.setattr(node, "time", Mock(monotonic=lambda: sum(slept), sleep=slept.append))
    monkeypatch.setattr(node, "answers", lambda *_: True)
    raylet = Mock(poll=lambda: 1 if sum(slept) > 60 else None)
    monkeypatch.setenv("POD_IP", "127.0.0.1")
    assert node.RayNode(raylet, 1).turns_out_lost() is lost


def test_workers_are_released_while_the_head_stays_away(make_driver, monkeypatch):
    monkeypatch.setattr(node, "answers", lambda *_: False)
    monkeypatch.setattr(node, "time", Mock(monotonic=iter(range(0, 10_000, 50)).__next__))
    own = make_driver()
    with pytest.raises(RunError, match="does not answer"):
        own._run(Phase(("train",), ("train",), True, {"worker": 8}))
    own.job.want.assert_called_once_with({})


@pytest.mark.parametrize(
    ("k8s", "wait"), [({}, 780), ({"doctor": {"enabled": False}}, 0), ({"workers": {"gpus": 0}}, 0)]
)
def test_a_driver_waits_only_for_a_doctor_that_exists(tmp_path, k8s, wait):
    render(write_run(tmp_path, k8s=k8s), tmp_path / "out")
    (job,) = (obj for obj in objects_in(tmp_path / "out") if obj["kind"] == "Job")
    assert f"--doctor-wait={wait}" in job["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.skipif(not program("kubectl"), reason="kubectl is not installed")
def test_undeploying_first_deletes_each_runs_jobs_by_label(tmp_path):
    out, calls, fake = tmp_path / "out", tmp_path / "calls", tmp_path / "kubectl"
    render([write_run(tmp_path, name, run_dir=name, k8s={"namespace": "123"}) for name in "ab"], out)
    fake.write_text(f'#!/bin/sh\n[ "$1" = kustomize ] && exec "{program("kubectl")}" "$@"\necho "$@" >> "{calls}"\n')
    fake.chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": tmp_path, "KUBECONFIG": tmp_path / "none"}
    subprocess.run(["sh", ROOT / "ray_k8s/undeploy.sh", out], env=env, check=True)
    runs = [obj["metadata"]["labels"]["mallam/run"] for obj in objects_in(out) if obj["kind"] == "Job"]
    expected = [f"delete jobs -n 123 -l mallam/run={run} --cascade=foreground" for run in runs]
    assert calls.read_text().splitlines()[:2] == expected
