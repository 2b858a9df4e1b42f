"""Connects to Ray, the user's cluster or an embedded one that talks to loopback only, and watches its nodes.

Apart from the drill's cluster, this is the only file that uses Ray's private names.
"""

import contextlib
import logging
import math
import os
import secrets
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .console import warn
from .errors import RunError, UserError

T = TypeVar("T")
_STARTS = 3
_REFRESH_S = 0.25
_PROBE_S = 10.0

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}
"""For every Ray process, on any cluster."""

ONE_MACHINE = {
    # Otherwise Ray finds its own address by routing to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "RAY_worker_niceness": "0",
}

KEEPALIVE = {"RAY_grpc_client_keepalive_time_ms": "30000"}
"""A worker drops its connections during a cut of the link, and a caller learns of it only by its own ping: after five
minutes, unless set. Workers ping every 10 s, so a healthy connection never needs this one."""

RECONNECT_VARIABLE = "RAY_gcs_rpc_server_reconnect_timeout_s"
"""How long a Ray process goes without a head before it exits with status 1; 60 unless set."""

SELF_CHECK_VARIABLE = "RAY_raylet_liveness_self_check_interval_ms"
"""How often a node asks whether the head still knows it, and so learns of a new head; 60,000 unless set."""


def cluster_address(configured: str | None) -> str | None:
    """The cluster to join, or None for an embedded Ray."""
    address = configured or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def quiet_home(folder: Path) -> dict[str, str]:
    """Variables for starting a Ray head. With no such file at home it asks the clouds' metadata addresses."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Workers inherit this home, and must still find the user's caches and keys.
    home = Path.home()
    kept = {
        "XDG_CACHE_HOME": home / ".cache",
        "XDG_CONFIG_HOME": home / ".config",
        "PYTHONUSERBASE": home / ".local",
        "NETRC": home / ".netrc",
        "AWS_CONFIG_FILE": home / ".aws/config",
        "AWS_SHARED_CREDENTIALS_FILE": home / ".aws/credentials",
        "CLOUDSDK_CONFIG": home / ".config/gcloud",
    }
    pointers = {name: str(path) for name, path in kept.items() if name not in os.environ and path.exists()}
    return {"HOME": str(folder), **pointers}


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def started(start: Callable[..., T], **arguments: Any) -> T:
    """Calls what starts a Ray node here, and again if the node dies as it starts.

    A node allows its agents a fixed 15 s to import Ray, which a busy machine or a cold disk can outlast.
    """
    for left in reversed(range(_STARTS)):
        try:
            return start(**arguments)
        except Exception as error:
            if "timed out during startup" not in str(error):
                raise
            _end_half_started_node(error)
        if left:
            warn("Ray did not start in time. Trying again.")
    raise RunError(
        f"Ray did not start in {_STARTS} tries. If the machine is busy, free it and run the same command; "
        "otherwise see raylet.out in Ray's logs (/tmp/ray)."
    )


def _end_half_started_node(error: Exception) -> None:
    """Its constructor raised, so only the traceback leads to its processes."""
    from ray._private.node import Node

    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(node := frame.f_locals.get("self"), Node):
            node.kill_all_processes(check_alive=False, wait=True)


def _join(ray: Any, address: str, options: Mapping[str, Any]) -> None:
    try:
        ray.init(address=address, **options)
    except ConnectionError as error:
        raise UserError(
            f"No Ray cluster answers at {address} ({error}). Start it, or correct ray.address or RAY_ADDRESS."
        ) from None


@contextlib.contextmanager
def connected(address: str | None = None, **embedded: Any) -> Iterator[bool]:
    """Ray for a `with` block, and whether it will be left after it: an open connection is used and stays open.

    `embedded` holds further arguments of `ray.init`, for when there is no cluster to join.
    """
    address = cluster_address(address)
    os.environ.update(QUIET)
    for name, value in (KEEPALIVE | {"RAY_LOG_TO_DRIVER": "0"}).items():  # failures are reported once, in our words
        os.environ.setdefault(name, value)
    if address is None:
        os.environ.update({name: os.environ.get(name, value) for name, value in ONE_MACHINE.items()})
        # Some of Ray's ports bind every interface even so, and they run any code that they are sent.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    if ray.is_initialized():
        yield False
        return
    with contextlib.ExitStack() as stack:
        options = {"logging_level": logging.ERROR}
        if address is None:
            home = Path(tempfile.mkdtemp(prefix="mallam-ray-"))
            stack.callback(shutil.rmtree, home, ignore_errors=True)
            # Naming the TPU count keeps Ray from asking Google's metadata server for it.
            resources = {"TPU": 0, **embedded.pop("resources", {})}
            local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "resources": resources}
            with _environment(quiet_home(home)):
                started(ray.init, address="local", **{**options, **local, **embedded})
        else:
            _join(ray, address, options)
        stack.callback(ray.shutdown)
        yield True


@dataclass(frozen=True)
class ClusterNode:
    address: str
    total: Mapping[str, float]
    free: Mapping[str, float]
    draining: bool


class ClusterView:
    """The live nodes of the connected cluster. A thread refreshes it, since Ray's calls hang while its head is away."""

    def __init__(self, head_patience_s: float) -> None:
        self.nodes: dict[str, ClusterNode] = {}
        self._patience_s = head_patience_s
        self._probes: dict[str, list[tuple[float, Any]]] = {}
        self._closed = threading.Event()
        self._refresh()
        self._thread = threading.Thread(target=self._keep_refreshing, name="cluster-view", daemon=True)
        self._thread.start()

    @property
    def head_is_lost(self) -> bool:
        return time.monotonic() - self._refreshed > self._patience_s

    def head_answers(self) -> bool:
        """Waits for a refresh that began after this call, or until the head counts as lost."""
        asked = time.monotonic()
        while self._refreshed < asked and not self.head_is_lost:
            time.sleep(0.02)
        return not self.head_is_lost

    def usable_nodes(self) -> dict[str, ClusterNode]:
        return {name: node for name, node in self.nodes.items() if not node.draining and name not in self._probes}

    def suspect(self, node_id: str) -> None:
        """Counts a node as unusable until it answers a probe. Ray believes in a silent node for up to a minute."""
        self._probes.setdefault(node_id, [])

    def reason_to_wait(self, probed: Collection[str]) -> str | None:
        """What keeps tasks from finishing, if the cluster does. `probed` are nodes that were suspected a while ago."""
        if self.head_is_lost:
            return "Ray's head, which does not answer"
        nodes = self.nodes
        if silent := {nodes[name].address for name in probed if name in nodes and name in self._probes}:
            return f"the Ray node at {', '.join(sorted(silent))}, which does not answer"
        return None if any(node.total.get("CPU") for node in nodes.values()) else "a Ray node with a CPU"

    def close(self) -> None:
        """Ends the thread: Ray ends the whole process if a thread calls it while it shuts down."""
        self._closed.set()
        self._thread.join(timeout=2)
        self._refreshed = -math.inf if self.head_is_lost else math.inf

    def _keep_refreshing(self) -> None:
        import ray

        while not self._closed.wait(_REFRESH_S):
            with contextlib.suppress(Exception):  # the view's age tells of a head that is away
                try:
                    self._refresh()
                    self._probe()
                except ray.exceptions.AuthenticationError:  # another head answers, so ours will not be back
                    self._refreshed = -math.inf

    def _refresh(self) -> None:
        # No public call gives a node's draining, and `ray.nodes` ends the process when another head answers.
        from ray._private.worker import global_worker

        began, head = time.monotonic(), global_worker.gcs_client
        usage, draining = head.get_all_resource_usage().resource_usage_data.batch, head.get_draining_nodes()
        free = {node.node_id.hex(): dict(node.resources_available) for node in usage}
        alive = {node.node_id.hex(): node for node in head.get_all_node_info().values() if node.state == node.ALIVE}
        self.nodes = {
            name: ClusterNode(
                node.node_manager_address, dict(node.resources_total), free.get(name, {}), name in draining
            )
            for name, node in alive.items()
        }
        self._refreshed = began

    def _probe(self) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for name, probes in self._probes.copy().items():
            if name not in self.nodes or any(_has_succeeded(probe) for _, probe in probes):
                del self._probes[name]
            elif not probes or time.monotonic() - probes[-1][0] > _PROBE_S:
                there = NodeAffinitySchedulingStrategy(name, soft=False)
                probes.append((time.monotonic(), ray.remote(num_cpus=0, scheduling_strategy=there)(_answer).remote()))


def _answer() -> None:
    """The task that probes a node."""


def _has_succeeded(task: Any) -> bool:
    import ray

    try:
        ray.get(task, timeout=0)
    except ray.exceptions.RayError:
        return False
    return True
