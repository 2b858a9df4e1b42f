"""A real Ray of several nodes on this machine's loopback, whose nodes can be drained, killed and added."""

import contextlib
import logging
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from mallam import ray_runtime

_NODE = {"resources": {"TPU": 0}, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
_NOTICE_S = 120


class LoopbackCluster:
    """A head that trains nothing, and nodes of one CPU each."""

    def __init__(self, nodes: int, port: int | None = None) -> None:
        """With a `port`, the address stays the same after a restart."""
        self._size, self._port = nodes, port
        self._start()

    def _start(self) -> None:
        from ray.cluster_utils import Cluster

        head = {**_NODE, "num_cpus": 0, "include_dashboard": False, "gcs_server_port": self._port}
        self._cluster = ray_runtime.started(Cluster, initialize_head=True, head_node_args=head)
        self._nodes: list[Any] = []
        self.address: str = self._cluster.address
        self.reset()

    def reset(self) -> None:
        """Goes back to its first size, with no drained node."""
        for node in self._cluster.worker_nodes - set(self._nodes):
            self._cluster.remove_node(node, allow_graceful=True)
        while len(self._nodes) < self._size:
            self.add_node()

    def add_node(self) -> None:
        self._nodes.append(ray_runtime.started(self._cluster.add_node, num_cpus=1, wait=False, **_NODE))

    def kill_node(self) -> None:
        """Kills a node with no word to the head."""
        self._cluster.remove_node(self._nodes.pop(), allow_graceful=False)

    def drain_node(self) -> None:
        from ray._raylet import GcsClient
        from ray.core.generated.autoscaler_pb2 import DrainNodeReason

        reason, deadline_ms = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, int(time.time() + _NOTICE_S) * 1000
        GcsClient(address=self.address).drain_node(self._nodes.pop().node_id, reason, "drill", deadline_ms)

    def kill_head(self) -> None:
        self._cluster.head_node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)

    def restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        from ray.experimental import internal_kv

        for node in self._cluster.list_all_nodes():
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        internal_kv._internal_kv_reset()


@contextlib.contextmanager
def loopback_cluster(nodes: int, port: int | None = None) -> Iterator[LoopbackCluster]:
    with tempfile.TemporaryDirectory(prefix="mallam-ray-") as home:
        variables = ray_runtime.QUIET | ray_runtime.ONE_MACHINE | ray_runtime.quiet_home(Path(home))
        with mock.patch.dict(os.environ, variables):
            os.environ.pop("RAY_ADDRESS", None)
            if "ray" not in sys.modules:  # Ray reads these once a process
                os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
            import ray  # noqa: F401  (it sets its log level as it loads)

            logging.getLogger("ray").setLevel(logging.ERROR)
            with contextlib.closing(LoopbackCluster(nodes, port)) as cluster:
                yield cluster
