"""The doctor's decisions: which nodes have lost their GPUs, and the next step of the repair."""

import json
from dataclasses import dataclass
from enum import StrEnum

from . import names
from .api import seconds
from .names import Object

REPAIR_ANNOTATION = "mallam/doctor"
_START_FAILURES = {"StartError", "ContainerCannotRun"}
# If each replacement falls sick too, the fault is in the image or the node pool.
MOST_DELETIONS_AN_HOUR = 2
# A node that lost its worker under repair gives no sign either way, and is let go after this long.
_FORGET_AFTER_PATIENCES = 5


@dataclass(frozen=True)
class Repair:
    """The last step of a node's repair. It is kept on the node, so any doctor can carry on."""

    cluster: str
    step: str
    at: float
    gpus: int
    """What the node could allocate when it was well, at least."""


@dataclass(frozen=True)
class NodeHealth:
    name: str
    symptom: str | None = None
    sick_since: float = 0.0
    passes_check: bool = False
    protected: bool = False
    gpus: int = 0
    repair: Repair | None = None


def node_health(nodes: list[Object], pods: list[Object], namespace: str, cluster: str) -> list[NodeHealth]:
    """The nodes that run one of the cluster's GPU workers or are under its repair, and no other."""
    found = []
    for node in nodes:
        here = [pod for pod in pods if pod["spec"].get("nodeName") == node["metadata"]["name"]]
        workers = [pod for pod in here if _is_gpu_worker(pod, namespace, cluster)]
        repair = _repair(node)
        if repair.cluster == f"{namespace}/{cluster}" if repair else workers:
            protected = any(names.role_of(pod) == names.HEAD for pod in here)
            found.append(_examine(node, workers, protected, repair))
    return found


def _examine(node: Object, workers: list[Object], protected: bool, repair: Repair | None) -> NodeHealth:
    gpus = repair.gpus if repair else sum(map(_gpus_of, workers))
    live = [pod for pod in workers if "deletionTimestamp" not in pod["metadata"]]
    findings = [finding for finding in map(_worker_symptom, live) if finding]
    allocatable = int(node["status"].get("allocatable", {}).get(names.GPU_RESOURCE, 0))
    # A worker that still has its GPUs keeps training, whatever the device plugin says.
    if repair and not live and allocatable < gpus:
        findings.append((f"it offers {allocatable} of {gpus} GPUs", repair.at))
    # The pods of a node that is down tell nothing about its GPUs.
    symptom, since = findings[0] if findings and _is_ready(node) else (None, 0.0)
    passes = bool(live) and not findings and all(_status(pod).get("ready") for pod in live)
    return NodeHealth(node["metadata"]["name"], symptom, since, passes, protected, gpus, repair)


def _worker_symptom(pod: Object) -> tuple[str, float] | None:
    name, status = pod["metadata"]["name"], _status(pod)
    if status.get("ready"):
        return None
    conditions = {c["type"]: c.get("lastTransitionTime") for c in pod["status"].get("conditions", [])}
    since = seconds(conditions.get("ContainersReady") or pod["metadata"]["creationTimestamp"])
    if running := status.get("state", {}).get("running"):
        return f"{name} fails its GPU check", max(since, seconds(running["startedAt"]))
    for container in (_status(pod, names.NODE_CHECK), status):
        last = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated", {})
        message = last.get("message", "")
        if last.get("reason") in _START_FAILURES and "nvidia" in message.lower():
            return f"{name} cannot start with its GPUs", since
        if container.get("name") == names.NODE_CHECK and last.get("exitCode") and "CUDA" in message:
            return f"{name} cannot use CUDA", since
    return None


def _is_gpu_worker(pod: Object, namespace: str, cluster: str) -> bool:
    ours = names.labels_of(cluster, names.WORKER).items() <= pod["metadata"].get("labels", {}).items()
    return ours and pod["metadata"]["namespace"] == namespace and _gpus_of(pod) > 0


def _gpus_of(pod: Object) -> int:
    limits = [container.get("resources", {}).get("limits", {}) for container in pod["spec"]["containers"]]
    return sum(int(limit.get(names.GPU_RESOURCE, 0)) for limit in limits)


def _status(pod: Object, container: str = names.CONTAINER) -> Object:
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
    return next((status for status in statuses if status["name"] == container), {})


def _is_ready(node: Object) -> bool:
    return any(c["type"] == "Ready" and c["status"] == "True" for c in node["status"].get("conditions", []))


def _repair(node: Object) -> Repair | None:
    text = node["metadata"].get("annotations", {}).get(REPAIR_ANNOTATION)
    return Repair(**json.loads(text)) if text else None


class Step(StrEnum):
    """The values are the reasons of the Events."""

    RESTART_PLUGIN = "DevicePluginRestarted"
    CORDON = "NodeCordoned"
    DRAIN = "NodeDraining"
    DELETE = "NodeDeleted"
    END_REPAIR = "TreatmentEnded"
    HOLD = "RepairsHeld"
    WAIT = "Waiting"


@dataclass(frozen=True)
class Action:
    step: Step
    node: NodeHealth
    why: str


def next_action(nodes: list[NodeHealth], now: float, patience_s: float, deletions: int) -> Action | None:
    """`deletions` counts the nodes deleted in the last hour. None means that all is well."""
    sick = [node for node in nodes if node.symptom]
    in_repair = next((node for node in nodes if node.repair), None)
    if in_repair and (ending := _end_of_repair(in_repair, now, patience_s)):
        return ending
    due = [node for node in sick if now - node.sick_since >= patience_s]
    node = in_repair or min(due or sick, key=lambda p: (p.protected, p.sick_since, p.name), default=None)
    if node is None:
        return None
    if not in_repair and not due:
        return Action(Step.WAIT, node, f"{node.symptom}, but not yet for {patience_s:g} s")
    if reason := _reason_to_hold(node, sick, len(nodes)):
        return Action(Step.HOLD, node, reason)
    action = _next_step(node, now, patience_s)
    if action.step is Step.CORDON and deletions >= MOST_DELETIONS_AN_HOUR:
        return Action(Step.HOLD, node, f"{deletions} nodes were deleted in the last hour already")
    return action


def _end_of_repair(node: NodeHealth, now: float, patience_s: float) -> Action | None:
    if node.repair is None or node.repair.step != Step.RESTART_PLUGIN or node.symptom:
        return None
    if node.passes_check:
        return Action(Step.END_REPAIR, node, "its GPUs are back")
    if now - node.repair.at >= _FORGET_AFTER_PATIENCES * patience_s:
        return Action(Step.END_REPAIR, node, "it no longer runs a worker that could be checked")
    return None


def _reason_to_hold(node: NodeHealth, sick: list[NodeHealth], nodes: int) -> str | None:
    if len(sick) > max(1, nodes // 3):
        listed = ", ".join(sorted(each.name for each in sick))
        return f"{len(sick)} of {nodes} nodes look bad at once ({listed}); check the image and the GPU driver"
    if node.protected:
        return "it runs Ray's head, so it must be repaired by hand"
    return None


def _next_step(node: NodeHealth, now: float, patience_s: float) -> Action:
    repair = node.repair
    if repair is None:
        return Action(Step.RESTART_PLUGIN, node, str(node.symptom))
    if repair.step == Step.CORDON:
        return Action(Step.DRAIN, node, "it is cordoned")
    if repair.step == Step.DRAIN:
        return Action(Step.DELETE, node, "its GPUs did not come back")
    if node.symptom and now - max(repair.at, node.sick_since) >= patience_s:
        return Action(Step.CORDON, node, f"{node.symptom} after its device plugin was restarted")
    return Action(Step.WAIT, node, f"its device plugin has {patience_s:g} s to bring the GPUs back")
