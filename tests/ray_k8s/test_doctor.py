"""The doctor's decisions, with no cluster."""

import json
import os
from datetime import UTC, datetime

import pytest

from mallam.ray_k8s.diagnosis import Step, next_action, node_health
from mallam.ray_k8s.doctor import holds_up_drain, release_advice
from mallam.ray_k8s.node import gpu_problem

NOW, PATIENCE = 100_000, 100


def ago(seconds):
    return datetime.fromtimestamp(NOW - seconds, UTC).isoformat()


def node(name, step=None, since=0, gpus=8, ready="True", cluster="ns/c"):
    record = {"cluster": cluster, "step": step, "at": NOW - since, "gpus": 8}
    return {
        "metadata": {"name": name, "annotations": {"mallam/doctor": json.dumps(record)} if step else {}},
        "status": {"allocatable": {"nvidia.com/gpu": str(gpus)}, "conditions": [{"type": "Ready", "status": ready}]},
    }


def pod(on, sick_for=None, role="worker", cluster="c", namespace="ns", state=None, **metadata):
    labels = {"mallam/cluster": cluster, "mallam/role": role}
    status = {"name": "mallam", "ready": sick_for is None, "state": state or {"running": {"startedAt": ago(9000)}}}
    return {
        "metadata": {"name": f"{role}-{on}", "namespace": namespace, "labels": labels} | metadata,
        "spec": {"nodeName": on, "containers": [{"resources": {"limits": {"nvidia.com/gpu": "8"}}}]},
        "status": {
            "conditions": [{"type": "ContainersReady", "lastTransitionTime": ago(sick_for or 0)}],
            "containerStatuses": [status],
        },
    }


def decide(nodes, pods, deletions=0):
    action = next_action(node_health(nodes, pods, "ns", "c"), NOW, PATIENCE, deletions)
    return action and (action.step, action.node.name)


NO_DEVICE = {"terminated": {"reason": "StartError", "message": "nvidia-container-cli: device error"}}


@pytest.mark.parametrize(
    ("the_node", "pods", "step"),
    [
        (node("a"), [pod("a")], None),
        (node("a"), [pod("a", 50)], Step.WAIT),
        (node("a"), [pod("a", 150)], Step.RESTART_PLUGIN),
        (node("a"), [pod("a", 150, state=NO_DEVICE)], Step.RESTART_PLUGIN),
        (node("a", Step.RESTART_PLUGIN, 50), [pod("a", 200)], Step.WAIT),
        (node("a", Step.RESTART_PLUGIN, 50), [pod("a")], Step.END_REPAIR),
        (node("a", Step.RESTART_PLUGIN, 150), [pod("a", 300)], Step.CORDON),
        (node("a", Step.RESTART_PLUGIN, 150, gpus=7), [], Step.CORDON),
        (node("a", Step.RESTART_PLUGIN, 150), [], Step.WAIT),
        (node("a", Step.RESTART_PLUGIN, 900), [], Step.END_REPAIR),
        (node("a", Step.CORDON), [pod("a", 300)], Step.DRAIN),
        (node("a", Step.DRAIN), [], Step.DELETE),
    ],
)
def test_each_remedy_follows_only_when_the_last_has_failed(the_node, pods, step):
    assert decide([the_node], pods) == (step and (step, "a"))


@pytest.mark.parametrize(
    ("the_node", "the_pod"),
    [
        (node("a"), pod("a", 900, cluster="other")),
        (node("a"), pod("a", 900, namespace="other")),
        (node("a", Step.CORDON, cluster="ns/other"), pod("a", 900)),
        (node("a", ready="Unknown"), pod("a", 900)),
        (node("a"), pod("a", 900, deletionTimestamp=ago(0))),
        (node("a"), pod("a", 900, state={"waiting": {"reason": "ImagePullBackOff"}})),
        (node("a"), pod("a", 900, state={"terminated": {"reason": "OOMKilled"}})),
        (node("a", gpus=0), pod("a")),
    ],
)
def test_other_peoples_nodes_and_other_faults_are_not_its_business(the_node, the_pod):
    assert decide([the_node], [the_pod]) is None


@pytest.mark.parametrize(
    ("message", "step"), [("torch, built for CUDA 13, cannot use a GPU", Step.RESTART_PLUGIN), ("RDMA needs", None)]
)
def test_a_node_that_fails_the_cuda_check_is_repaired(message, step):
    worker = pod("a", 900, state={"waiting": {"reason": "PodInitializing"}})
    failure = {"terminated": {"exitCode": 2, "reason": "Error", "message": message}}
    worker["status"]["initContainerStatuses"] = [{"name": "check-node", "lastState": failure}]
    assert decide([node("a")], [worker]) == (step and (step, "a"))


def test_a_slow_image_pull_does_not_count_as_time_spent_sick():
    assert decide([node("a")], [pod("a", 900, state={"running": {"startedAt": ago(5)}})]) == (Step.WAIT, "a")


@pytest.mark.parametrize("step", [None, Step.RESTART_PLUGIN, Step.CORDON, Step.DRAIN])
def test_no_heads_node_is_touched(step):
    pods = [pod("a", 900), pod("a", role="head", cluster="other", namespace="other")]
    assert decide([node("a", step, 500)], pods) == (Step.HOLD, "a")


def test_one_node_is_treated_at_a_time():
    nodes = [node("b", Step.RESTART_PLUGIN, 10), *map(node, "acdef")]
    assert decide(nodes, [pod("a", 900), pod("b", 200), *map(pod, "cdef")]) == (Step.WAIT, "b")


def test_it_stops_when_many_look_bad_or_replacements_keep_failing():
    assert decide(list(map(node, "abcde")), [pod("a", 900), pod("b", 900), *map(pod, "cde")])[0] is Step.HOLD
    assert decide([node("a", Step.RESTART_PLUGIN, 150)], [pod("a", 900)], deletions=2) == (Step.HOLD, "a")


def test_a_drain_waits_for_a_save_but_not_for_a_stuck_pod_or_a_daemon():
    assert holds_up_drain(pod("a", deletionTimestamp=ago(-60)), NOW)
    assert not holds_up_drain(pod("a", deletionTimestamp=ago(1)), NOW)
    assert not holds_up_drain(pod("a", ownerReferences=[{"kind": "DaemonSet"}]), NOW)


@pytest.mark.parametrize(
    ("provider", "advice"),
    [
        ("azure:///subscriptions/1/virtualMachines/3", "--nodepool-name=gpu --machine-names=n"),
        ("aws:///ap-southeast-5a/i-0abc", "aws ec2 terminate-instances --instance-ids=i-0abc"),
        ("gce://team/asia-southeast1-c/vm", "instances delete vm --project=team --zone=asia-southeast1-c"),
        ("aws:///zone/i-1; reboot", "'--instance-ids=i-1; reboot'"),
        ("", "release it yourself"),
    ],
)
def test_the_command_that_frees_the_machine_is_named(provider, advice):
    metadata = {"name": "n", "labels": {"kubernetes.azure.com/agentpool": "gpu"}}
    assert advice in release_advice({"metadata": metadata, "spec": {"providerID": provider}})


@pytest.mark.parametrize(
    ("script", "timeout", "problem"),
    [
        ("echo GPU-a, 81920 MiB; echo GPU-b, 81920 MiB", 60, None),
        ("echo GPU-a, 81920 MiB", 60, "Only 1 of 2 GPUs answer."),
        ("echo GPU-a, 81920 MiB; echo 'GPU-b, [GPU is lost]'", 60, "Only 1 of 2 GPUs answer."),
        ("echo Failed to initialize NVML; exit 255", 60, "nvidia-smi exited with 255: Failed to initialize NVML"),
        ("exec sleep 600", 0.1, "nvidia-smi gave no answer in 0.1 s."),
    ],
)
def test_the_gpu_check_notices_missing_broken_and_hung_gpus(tmp_path, monkeypatch, script, timeout, problem):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert gpu_problem(2, timeout) == problem
