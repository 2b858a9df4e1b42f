"""The keeper pod's control loop: it scales the workers, generates Ray's token, and replaces pods on lost nodes.

It runs apart from the drivers, so that GPUs are released however a driver ends.
"""

import base64
import math
import secrets
import time
from dataclasses import dataclass

from . import names
from .api import Api, seconds
from .names import Object

_LOST_NODE = "DeletionByTaintManager"
MOST_EVICTIONS = 5


def demand(jobs: list[Object], pods: list[Object], role: str) -> list[int]:
    """What each run asks for. A run whose driver is not running asks for nothing."""
    running = {_labels(pod).get(names.JOB_LABEL) for pod in pods if pod["status"].get("phase") == "Running"}
    runs: dict[str, int] = {}
    for job in jobs:
        if job["metadata"]["name"] in running:
            # For a moment a run has two Jobs, while one hands over to the other.
            run = _labels(job)[names.RUN_LABEL]
            runs[run] = max(runs.get(run, 0), wanted_by(job, role))
    return list(runs.values())


def wanted_by(job: Object, role: str) -> int:
    return int(job["metadata"].get("annotations", {}).get(names.wants_annotation(role), 0))


def worker_pods(ranks: list[int], ranks_per_pod: int, max_pods: int | None) -> int:
    pods = math.ceil(sum(ranks) / ranks_per_pod)
    return pods if max_pods is None else min(pods, max_pods)


def is_stranded(pod: Object, now: float) -> bool:
    """Evicted from a lost node. No kubelet will confirm its end, and until then nothing replaces it."""
    conditions = pod["status"].get("conditions", [])
    lost = any(c.get("reason") == _LOST_NODE and c["status"] == "True" for c in conditions)
    if not lost or not pod["metadata"].get("deletionGracePeriodSeconds"):
        return False
    # A taint can also evict from a live node, where the pod may be saving.
    unready = any(c["type"] == "Ready" and c["status"] != "True" for c in conditions)
    return unready or seconds(pod["metadata"]["deletionTimestamp"]) < now


@dataclass(frozen=True)
class Controller:
    api: Api
    cluster: str
    ranks_per_pod: int
    max_pods: int | None
    makes_token: bool

    def reconcile(self) -> None:
        if self.makes_token:
            self._make_token()
        ours = f"{names.CLUSTER_LABEL}={self.cluster}"
        jobs = self.api.find(self.api.path("jobs"), labels=f"{ours},{names.RUN_LABEL}")
        pods = self.api.find(self.api.path("pods"), labels=ours)
        sizes = {
            names.WORKER: worker_pods(demand(jobs, pods, names.WORKER), self.ranks_per_pod, self.max_pods),
            names.DATA_WORKER: max(demand(jobs, pods, names.DATA_WORKER), default=0),
        }
        self._admit_workers()
        for role, size in sizes.items():
            self._scale(role, size)
        for pod in pods:
            if is_stranded(pod, time.time()):
                self._clear(pod)
        for job in jobs:
            self._fail_if_always_evicted(job, pods)

    def _admit_workers(self) -> None:
        account = names.worker_account(self.cluster)
        if self.api.get(self.api.path("serviceaccounts", account)) is not None:
            return
        self._scale(names.DATA_WORKER, 0)
        if (workers := self._scale(names.WORKER, 0)) is not None:
            owner = {"apiVersion": "apps/v1"} | workers
            metadata = {"name": account, "ownerReferences": [owner]}
            body = {"metadata": metadata, "automountServiceAccountToken": False}
            self.api.create(self.api.path("serviceaccounts"), body)

    def _scale(self, role: str, size: int) -> Object | None:
        """Returns a reference to the role's StatefulSet, if the cluster has one."""
        name = names.name_of(self.cluster, role)
        path = self.api.path("statefulsets", f"{name}/scale")
        if (scale := self.api.get(path)) is None:
            return None
        reference = {"kind": "StatefulSet", "name": name, "uid": scale["metadata"]["uid"]}
        if scale["spec"].get("replicas", 0) != size:
            self.api.patch(path, {"spec": {"replicas": size}})
            self._event(reference, "Scaled", f"{name} is scaled to {size}, which is what the runs need.")
        return reference

    def _clear(self, pod: Object) -> None:
        """Safe even if the machine lives on: the run's lease keeps an old attempt from committing."""
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        # A Job replaces only a pod that has failed.
        failed = {"metadata": {"uid": uid}, "status": {"phase": "Failed"}}
        self.api.patch(self.api.path("pods", f"{name}/status"), failed)
        self.api.delete(self.api.path("pods", name), uid, gracePeriodSeconds=0)
        message = f"{name} is removed from the lost node {pod['spec']['nodeName']}, so that it is replaced."
        self._event({"kind": "Pod", "name": name, "uid": uid}, "ClearedFromLostNode", message)

    def _fail_if_always_evicted(self, job: Object, pods: list[Object]) -> None:
        """A Job cannot tell a drain from a node that is short of disk or memory, and would retry both for ever."""
        name = job["metadata"]["name"]
        own = [pod["status"] for pod in pods if _labels(pod).get(names.JOB_LABEL) == name]
        evicted = [status for status in own if status.get("reason") == "Evicted"]
        if len(evicted) >= MOST_EVICTIONS and "activeDeadlineSeconds" not in job["spec"]:
            self.api.patch(self.api.path("jobs", name), {"spec": {"activeDeadlineSeconds": 1}})
            message = (
                f"{name} is ended, since the kubelet evicted its driver {len(evicted)} times. "
                f"{evicted[-1].get('message', '')} Give the CPU nodes more disk or memory, or raise k8s.driver.disk."
            )
            about = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
            self._event(about, "AlwaysEvicted", message, warning=True)

    def _make_token(self) -> None:
        path = self.api.path("secrets", names.token_secret(self.cluster))
        secret = self.api.get(path)
        if secret is not None and names.TOKEN_KEY not in secret.get("data", {}):
            token = base64.b64encode(secrets.token_hex(32).encode()).decode()
            unchanged = {"resourceVersion": secret["metadata"]["resourceVersion"]}
            self.api.patch(path, {"metadata": unchanged, "data": {names.TOKEN_KEY: token}})

    def _event(self, about: Object, reason: str, message: str, warning: bool = False) -> None:
        self.api.event(names.name_of(self.cluster, names.KEEPER), about, reason, message, warning)


def _labels(obj: Object) -> dict[str, str]:
    return dict(obj["metadata"].get("labels", {}))
