"""Starting Ray on a machine that is too slow for it."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from mallam import ray_runtime
from mallam.errors import RunError

SLOW_FIRST_AGENT = """
import pathlib, sys, time

slept = pathlib.Path(__file__).with_name("slept")
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv) and not slept.exists():
    slept.touch()
    time.sleep(20)
"""
USE_RAY = """
import psutil
from mallam import ray_runtime

with ray_runtime.connected(num_cpus=1):
    import ray

    heads = [child for child in psutil.Process().children() if child.name() == "gcs_server"]
    print("answer", ray.get(ray.remote(lambda: 6 * 7).remote()), "heads", len(heads))
"""


@pytest.mark.slow
def test_an_embedded_ray_whose_agent_is_late_starts_again_and_leaves_no_first_head(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_FIRST_AGENT)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", USE_RAY], env=env, capture_output=True, text=True)
    assert "answer 42 heads 1" in done.stdout, done.stderr
    assert "Trying again" in done.stderr


@pytest.mark.parametrize(
    ("message", "raised", "tries"),
    [("The current node timed out during startup.", RunError, 3), ("No such resource.", ValueError, 1)],
)
def test_only_a_late_start_is_tried_again_and_not_for_ever(message, raised, tries):
    start = Mock(side_effect=ValueError(message))
    with pytest.raises(raised):
        ray_runtime.started(start, num_cpus=1)
    assert start.call_count == tries


def test_each_private_name_of_ray_that_we_use_is_there():
    from ray._private.node import Node
    from ray._private.worker import Worker
    from ray._raylet import GcsClient, InnerGcsClient
    from ray.cluster_utils import Cluster
    from ray.core.generated import autoscaler_pb2, gcs_pb2, gcs_service_pb2
    from ray.experimental import internal_kv

    assert {"check_alive", "allow_graceful", "wait"} <= inspect.signature(Node.kill_all_processes).parameters.keys()
    assert "gcs_client" in inspect.getsource(inspect.getmodule(Worker))
    for call in ("get_all_resource_usage", "get_draining_nodes", "get_all_node_info", "drain_node"):
        assert callable(getattr(InnerGcsClient, call))
    assert callable(GcsClient)
    node = gcs_pb2.GcsNodeInfo(node_id=b"1", node_manager_address="here", resources_total={"CPU": 1})
    assert node.state == node.ALIVE
    usage = gcs_service_pb2.GetAllResourceUsageReply().resource_usage_data
    assert usage.batch.add(node_id=b"1", resources_available={"CPU": 1})
    assert autoscaler_pb2.DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
    assert callable(internal_kv._internal_kv_reset) and callable(Cluster.list_all_nodes)


def test_only_two_files_use_rays_private_names():
    root, private = Path(__file__).parents[2], re.compile(r"\bray\.(_\w+|core\.generated|experimental|cluster_utils)")
    folders = ("mallam", "scraping", "dedup", "tokenizer", "pretrain", "ray_k8s", "report")
    users = {path.name for name in folders for path in (root / name).rglob("*.py") if private.search(path.read_text())}
    assert users == {"ray_runtime.py", "cluster.py"}
