"""What the driver and the keeper decide, with no cluster."""

import pytest

from mallam.config import load_config
from mallam.pipeline import STAGES
from mallam.ray_k8s.controller import demand, is_stranded, worker_pods
from mallam.ray_k8s.driver import precedes
from mallam.ray_k8s.phases import PhaseResult, phases, result_of

from .cluster import write_run


@pytest.fixture
def by_name(tmp_path):
    config = load_config(write_run(tmp_path, executor="ray", train={"workers": [8, 40]}))
    return {phase.name: phase for phase in phases(config, list(STAGES), data_pods=3)}


def job(name, run, ranks=0, created="2026-01-01T00:00:00Z"):
    metadata = {"name": name, "creationTimestamp": created, "labels": {"mallam/run": run}}
    return {"metadata": metadata | {"annotations": {"mallam/wants-workers": str(ranks)}}}


def driver(job_name, phase="Running"):
    return {"metadata": {"labels": {"batch.kubernetes.io/job-name": job_name}}, "status": {"phase": phase}}


def test_only_training_asks_for_gpus(by_name):
    assert {name: phase.wants for name, phase in by_name.items()} == {
        "data": {"data-worker": 3},
        "train": {"worker": 40},
        "eval": {},
        "export": {},
        "finetune": {"worker": 40},
    }


@pytest.mark.parametrize(
    ("name", "status", "logged", "outcome"),
    [
        ("train", 1, "gave_up", PhaseResult.GAVE_UP),
        ("train", 1, None, PhaseResult.CRASHED),
        ("train", 1, "done", PhaseResult.CRASHED),
        ("train", 3, "budget", PhaseResult.BUDGET_CAP),
        ("train", 75, "interrupted", PhaseResult.AGAIN),
        ("train", -9, None, PhaseResult.CRASHED),
        ("data", 1, None, PhaseResult.CRASHED),
        ("data", 2, None, PhaseResult.USER_ERROR),
    ],
)
def test_a_crash_or_a_failed_data_stage_is_retried_but_giving_up_is_not(by_name, name, status, logged, outcome):
    assert result_of(by_name[name], status, logged) is outcome


def test_a_run_counts_once_and_only_while_its_driver_runs():
    jobs = [job("old", "a", 20), job("new", "a", 24), job("killed", "b", 20), job("unplaced", "c", 20)]
    pods = [driver("old"), driver("new"), driver("killed", "Failed"), driver("unplaced", "Pending")]
    assert demand(jobs, pods, "worker") == [24]


@pytest.mark.parametrize(("ranks", "most", "pods"), [([], 5, 0), ([20], None, 3), ([20, 20], None, 5), ([40, 8], 5, 5)])
def test_runs_share_pods_up_to_the_cap(ranks, most, pods):
    assert worker_pods(ranks, 8, most) == pods


def test_a_job_ends_only_earlier_jobs_of_its_own_run():
    later = job("a", "run", created="2026-01-01T00:00:01Z")
    assert precedes(job("z", "run"), later) and not precedes(later, job("z", "run"))
    assert precedes(job("a", "run"), job("b", "run")) != precedes(job("b", "run"), job("a", "run"))
    assert not precedes(job("z", "other"), later) and not precedes(later, later)


@pytest.mark.parametrize(
    ("reason", "ready", "now", "stranded"),
    [
        ("DeletionByTaintManager", "False", 0, True),
        ("DeletionByTaintManager", "True", 0, False),
        ("DeletionByTaintManager", "True", 301, True),
        ("EvictionByEvictionAPI", "False", 0, False),
    ],
)
def test_a_pod_that_may_be_saving_is_not_cleared_away(reason, ready, now, stranded):
    conditions = [{"type": "DisruptionTarget", "status": "True", "reason": reason}, {"type": "Ready", "status": ready}]
    metadata = {"deletionTimestamp": "1970-01-01T00:05:00Z", "deletionGracePeriodSeconds": 300}
    assert is_stranded({"metadata": metadata, "status": {"conditions": conditions}}, now) is stranded
