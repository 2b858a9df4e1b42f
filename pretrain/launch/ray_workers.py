"""Workers on Ray: a placement group with one actor a node, which holds that node's GPUs and runs its ranks.

The group is kept while its nodes are, so after a rank fails the same actors fork new ranks. Ray restarts nothing.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import psutil

from mallam import ray_runtime
from mallam.config import RunConfig
from mallam.executor import usable_cores
from mallam.ray_runtime import ClusterView

from ..outcomes import HeadLost, Outcome
from .fork_server import SHARED
from .monitor import Monitor, sighup_blocked
from .rank import Job, RankStatus
from .workers import Node, free_port, group_environment, local_gpus, most_workers

_START_S = 90.0  # for an actor to be placed and to import mallam
_LEAVING_S = 10.0


class Report(NamedTuple):
    address: str
    free_port: int
    ranks: dict[int, RankStatus]


class NodeActor:
    """A `Node` as a Ray actor. Every call answers with the node's report."""

    def __init__(self, gpus: bool, cpus: int, shared_server: str | None) -> None:
        import ray

        self._node, self._address = Node(gpus, cpus, shared_server), ray.util.get_node_ip_address()
        self._terminated = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._terminated.set())  # the ranks must save first

    def start(self, job: Job, ranks: range, environment: Mapping[str, str]) -> Report:
        self._terminated.clear()
        self._node.start(job, ranks, {**environment, **gloo_interface(self._address)})
        return self.poll(False)

    def poll(self, request_stop: bool) -> Report:
        return Report(self._address, free_port(), self._node.poll(request_stop or self._terminated.is_set()))

    def stop(self) -> Report:
        self._node.stop()
        return self.poll(False)

    def close(self) -> None:
        self._node.close()


def gloo_interface(address: str) -> dict[str, str]:
    """Names the interface of this address. gloo would take the hostname's, often 127.0.1.1, which no peer reaches."""
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                return {"GLOO_SOCKET_IFNAME": name}
    return {}


class _RemoteNode:
    """The launcher's handle on one actor. It never blocks: calls run in order, and only the last one is awaited."""

    def __init__(self, node_id: str, ranks: range, actor: Any) -> None:
        self.id, self.ranks, self.actor = node_id, ranks, actor
        self.report: Report | None = None
        self.call("stop")

    def call(self, method: str, *arguments: Any) -> None:
        self._answer, self._asked = getattr(self.actor, method).remote(*arguments), time.monotonic()
        if self.report and method != "poll":
            self.report = self.report._replace(ranks={})

    def poll(self, request_stop: bool, patience_s: float) -> Outcome | None:
        """Takes the report if it has come, and asks for the next. Returns the failure, if the actor has failed."""
        import ray

        try:
            self.report = ray.get(self._answer, timeout=0)
        except ray.exceptions.GetTimeoutError:
            late = time.monotonic() - self._asked > (patience_s if self.report else _START_S)
            return self.lost("does not answer") if late else None
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
                return Outcome("crashed", f"{error}\nRay killed a worker as its node ran out of memory.", self.ranks[0])
            if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                return Outcome("crashed", str(error).strip(), self.ranks[0])
            if isinstance(error, ray.exceptions.ActorDiedError):
                return Outcome("killed", f"Ray's worker process on the node {self.id[:8]} died.", self.ranks[0])
            return self.lost("does not answer")
        self.call("poll", request_stop)
        return None

    def lost(self, how: str) -> Outcome:
        return Outcome("lost", f"The node {self.id[:8]} {how}.", self.ranks[0])


class RayWorkers:
    """The GPUs or CPUs of a Ray cluster. Each worker takes one CPU, and one GPU if there are any."""

    def __init__(self, config: RunConfig, cluster: ClusterView) -> None:
        self.gpus = config.train.device == "gpu"
        self._undecided = config.train.device == "auto"
        self._patience_s, self._cluster = config.train.recovery.node_seconds, cluster
        self._placement: Any = None
        self._nodes: list[_RemoteNode] = []
        self._room: dict[str, int] = {}
        self._waiting_job: Job | None = None
        self._broken = False
        self._most = config.train.workers.max if ray_runtime.cluster_address(config.ray.address) else 0
        self._requested: list[dict[str, int]] = []

    def capacity(self) -> int:
        self._check_head()
        nodes = self._cluster.usable_nodes()
        if self._undecided:
            self.gpus = any(node.total.get("GPU") for node in nodes.values())
        held = {node.id: len(node.ranks) for node in self._nodes if node.report}
        needs = ("CPU", "GPU") if self.gpus else ("CPU",)
        self.request_from_autoscaler([dict.fromkeys(needs, 1)] * (self._most or 0))
        self._room = {
            name: int(1e-6 + min(min(node.total.get(r, 0), node.free.get(r, 0) + held.get(name, 0)) for r in needs))
            for name, node in nodes.items()
        }
        return sum(self._room.values())

    def draining(self) -> bool:
        nodes = self._cluster.nodes
        return any(node.id in nodes and nodes[node.id].draining for node in self._nodes)

    def start(self, job: Job, size: int) -> None:
        usable = all(self._room.get(node.id, 0) >= len(node.ranks) for node in self._nodes)
        if self._broken or not usable or size != sum(len(node.ranks) for node in self._nodes):
            self.release()
            self._place(spread_over(self._room, size))
        self._waiting_job, self._undecided = job, False

    def poll(self, request_stop: bool) -> dict[int, RankStatus]:
        self._check_head()
        statuses: dict[int, RankStatus] = {}
        for node in self._nodes:
            gone = node.id not in self._cluster.nodes
            failure = node.lost("is gone") if gone else node.poll(request_stop, self._patience_s)
            statuses |= node.report.ranks if node.report else {}
            if failure:
                self._broken = True
                statuses[node.ranks[0]] = replace(statuses.get(node.ranks[0], RankStatus()), outcome=failure)
                if failure.kind == "lost":
                    self._cluster.suspect(node.id)
        if self._waiting_job and (first := self._nodes[0].report) and all(node.report for node in self._nodes):
            environment = group_environment(self._nodes[-1].ranks.stop, first.address, first.free_port)
            for node in self._nodes:
                node.call("start", self._waiting_job, node.ranks, environment)
            self._waiting_job = None
        return statuses

    def stop(self) -> None:
        for node in self._nodes:
            node.call("stop")

    def release(self) -> None:
        import ray

        if self._placement is None:
            return
        # A call to a head that has been replaced ends the process, with the status of giving up.
        if self._cluster.head_answers():
            closing = [node.actor.close.remote() for node in self._nodes if node.id in self._cluster.usable_nodes()]
            ray.wait(closing, num_returns=len(closing), timeout=1)
            for node in self._nodes:
                ray.kill(node.actor)
            ray.util.remove_placement_group(self._placement)
        self._placement, self._nodes, self._broken = None, [], False

    def request_from_autoscaler(self, bundles: list[dict[str, int]]) -> None:
        """Asks Ray's autoscaler, if the cluster has one, for room for these workers."""
        from ray.autoscaler.sdk import request_resources

        if bundles != self._requested and self._cluster.head_answers():
            request_resources(bundles=bundles)
            self._requested = bundles

    def _place(self, ranks_by_node: Mapping[str, range]) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._check_head()
        bundles = [dict.fromkeys(("CPU", "GPU")[: 1 + self.gpus], len(ranks)) for ranks in ranks_by_node.values()]
        labels = [{"ray.io/node-id": name} for name in ranks_by_node]
        self._placement = ray.util.placement_group(bundles, bundle_label_selector=labels)
        for index, (name, ranks) in enumerate(ranks_by_node.items()):
            place = PlacementGroupSchedulingStrategy(self._placement, index)
            remote = ray.remote(num_cpus=len(ranks), num_gpus=len(ranks) * self.gpus, scheduling_strategy=place)
            cpus = int(self._cluster.nodes[name].total["CPU"]) if name in self._cluster.nodes else 1
            actor = remote(NodeActor).remote(self.gpus, cpus, os.environ.get(SHARED))
            self._nodes.append(_RemoteNode(name, ranks, actor))

    def _check_head(self) -> None:
        if self._cluster.head_is_lost:
            raise HeadLost


def spread_over(room: Mapping[str, int], size: int) -> dict[str, range]:
    """Gives each node its ranks. The roomiest nodes come first, so that fewer links are crossed."""
    ranks, start = {}, 0
    for node in sorted(room, key=lambda node: (-room[node], node)):
        if count := min(room[node], size - start):
            ranks[node], start = range(start, start + count), start + count
    return ranks


def free_workers(config: RunConfig) -> tuple[int, bool]:
    """How many workers the user's cluster has free, and whether they are GPUs."""
    patience_s = 3 * config.train.recovery.node_seconds
    with ray_runtime.connected(config.ray.address), contextlib.closing(ClusterView(patience_s)) as cluster:
        workers = RayWorkers(config, cluster)
        return workers.capacity(), workers.gpus


@contextlib.contextmanager
def ray_workers(config: RunConfig, monitor: Monitor) -> Iterator[RayWorkers]:
    """Joins the user's cluster, or starts an embedded Ray, for a `with` block."""
    address, offer = ray_runtime.cluster_address(config.ray.address), {}
    head_patience_s = 3 * config.train.recovery.node_seconds
    if address is None:
        gpus = local_gpus(config.train)
        offer = {
            "num_gpus": gpus,
            "num_cpus": max(usable_cores(), gpus or most_workers(config.train.workers, False) or 0),
        }
    else:  # Ray must outwait us, or it ends the command with the status of giving up
        os.environ[ray_runtime.RECONNECT_VARIABLE] = str(int(head_patience_s + _LEAVING_S) + 30)
    left = threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(left.set)
        with sighup_blocked():  # an embedded Ray must live until the save is done
            stack.enter_context(ray_runtime.connected(address, **offer))
        stack.enter_context(monitor.taking_signals())  # again: Ray takes SIGTERM for itself
        cluster = stack.enter_context(contextlib.closing(ClusterView(head_patience_s)))
        threading.Thread(target=_exit_without_head, args=(cluster, left, monitor), daemon=True).start()
        workers = RayWorkers(config, cluster)
        stack.callback(workers.request_from_autoscaler, [])
        yield workers


def _exit_without_head(cluster: ClusterView, left: threading.Event, monitor: Monitor) -> None:
    """Ends the process if the head is lost and the launcher hangs: Ray's calls then block for minutes."""
    while not cluster.head_is_lost:
        if left.wait(0.5):
            return
    if not left.wait(_LEAVING_S):
        monitor.log_exit(HeadLost())
        os._exit(HeadLost.exit_status)
