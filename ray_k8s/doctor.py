"""Repairs nodes whose GPUs have gone, one step a round."""

import json
import shlex
import time
from dataclasses import asdict, dataclass, field

from mallam.console import say, warn
from mallam.errors import RunError

from . import names
from .api import Api, ApiError, seconds
from .diagnosis import REPAIR_ANNOTATION, Action, Repair, Step, next_action, node_health
from .names import Object

DEVICE_PLUGIN_LABELS = {
    ("name", "nvidia-device-plugin-ds"),
    ("app.kubernetes.io/name", "nvidia-device-plugin"),
    ("app", "nvidia-device-plugin-daemonset"),
    ("k8s-app", "nvidia-gpu-device-plugin"),
}
_STEPS = {
    Step.RESTART_PLUGIN: "restart its device plugin",
    Step.CORDON: "cordon it",
    Step.DRAIN: "drain it",
    Step.DELETE: "delete it",
}
_AKS_SPOT = ("kubernetes.azure.com/scalesetpriority", "spot")
_TRY_LATER = {404, 409, 429}  # The pod is gone, was replaced, or a disruption budget says "not yet".


@dataclass
class Doctor:
    api: Api
    cluster: str
    patience_s: float
    acts: bool
    _last_said: str = ""
    _known_nodes: set[str] = field(default_factory=set)

    @property
    def pause_s(self) -> float:
        return min(self.patience_s / 4, 15)

    def run_until_healthy(self) -> None:
        """Prints the plan or, when told to act, goes on until no node is sick."""
        while (action := self.round()) and self.acts:
            if action.step is Step.HOLD:
                raise RunError("The doctor has stopped, for the reason above. Repair by hand.")
            time.sleep(self.pause_s)

    def round(self) -> Action | None:
        """Returns what was chosen, or None if all is well."""
        nodes = {node["metadata"]["name"]: node for node in self.api.find(self.api.path("nodes"))}
        pods = self.api.find(self.api.path("pods", namespace=""), labels=names.CLUSTER_LABEL)
        found = node_health(list(nodes.values()), pods, self.api.namespace, self.cluster)
        for health in found:
            if health.passes_check and health.name not in self._known_nodes:
                self._check_termination_handler(nodes[health.name])
                self._known_nodes.add(health.name)
        action = next_action(found, time.time(), self.patience_s, self._recent_deletions())
        if action is None:
            self._say_once(f"None of the {len(found)} GPU nodes of {self.cluster} looks bad.")
        elif action.step in (Step.WAIT, Step.HOLD):
            self._report_wait(action, nodes[action.node.name])
        elif self.acts:
            self._take_step(action, nodes[action.node.name])
        else:
            self._say_once(describe(action, nodes[action.node.name]))
        return action

    def _check_termination_handler(self, node: Object) -> None:
        name = node["metadata"]["name"]
        if _AKS_SPOT in node["metadata"].get("labels", {}).items() and not any(
            "termination-handler" in pod["metadata"]["name"] for pod in self._pods_on(name)
        ):
            message = (
                f"{name} runs no termination handler, so AKS will evict it with no notice and training cannot save "
                "first. Install one, as step 1 of docs/kubernetes.md shows."
            )
            if self.acts:
                self._event("NoTerminationHandler", node, message)
            else:
                warn(message)

    def _report_wait(self, action: Action, node: Object) -> None:
        verb = "Waiting on" if action.step is Step.WAIT else "Not repairing"
        message = f"{verb} {action.node.name}: {action.why}."
        if self.acts and action.step is Step.HOLD and message != self._last_said:
            self._event(action.step, node, message)
        self._say_once(message)

    def _take_step(self, action: Action, node: Object) -> None:
        name = action.node.name
        if action.step is Step.DELETE:
            self._delete_once_drained(action, node)
            return
        # The record comes first, and only on the node as it was seen, so that two doctors cannot both act.
        self._record_step(action, node)
        done = {Step.CORDON: "Cordoned", Step.DRAIN: "Draining", Step.END_REPAIR: "Ended the repair of"}
        if action.step is Step.RESTART_PLUGIN:
            found = self._restart_plugin(name)
            done[action.step] = "Restarted the device plugin of" if found else "Found no device plugin on"
        if action.step is Step.DRAIN:
            self._evict_all(name)
        self._event(action.step, node, f"{done[action.step]} {name}: {action.why}.")

    def _record_step(self, action: Action, node: Object) -> None:
        record = Repair(f"{self.api.namespace}/{self.cluster}", action.step, time.time(), action.node.gpus)
        text = None if action.step is Step.END_REPAIR else json.dumps(asdict(record))
        metadata = {"resourceVersion": node["metadata"]["resourceVersion"]}
        patch: Object = {"metadata": metadata | {"annotations": {REPAIR_ANNOTATION: text}}}
        if action.step is Step.CORDON:
            patch["spec"] = {"unschedulable": True}
        self.api.patch(self.api.path("nodes", action.node.name), patch)

    def _restart_plugin(self, node: str) -> bool:
        pods = self._pods_on(node)
        plugins = [pod for pod in pods if DEVICE_PLUGIN_LABELS & pod["metadata"].get("labels", {}).items()]
        for plugin in plugins:
            self._evict(plugin)
        return bool(plugins)

    def _delete_once_drained(self, action: Action, node: Object) -> None:
        name = action.node.name
        if left := self._evict_all(name):
            self._say_once(f"Waiting for pods to leave {name}: {', '.join(left)}.")
            return
        self.api.delete(self.api.path("nodes", name), node["metadata"]["uid"])
        self._event(action.step, node, f"Deleted {name}: {action.why}. {release_advice(node)}")

    def _evict_all(self, node: str) -> list[str]:
        """Returns the names of the pods that a drain must still wait for."""
        left = [pod for pod in self._pods_on(node) if holds_up_drain(pod, time.time())]
        for pod in left:
            if "deletionTimestamp" not in pod["metadata"]:
                self._evict(pod)
        return [pod["metadata"]["name"] for pod in left]

    def _evict(self, pod: Object) -> None:
        name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        try:
            self.api.create(self.api.path("pods", f"{name}/eviction", namespace), eviction)
        except ApiError as error:
            if error.status not in _TRY_LATER:
                raise

    def _pods_on(self, node: str) -> list[Object]:
        return self.api.find(self.api.path("pods", namespace=""), fields=f"spec.nodeName={node}")

    def _recent_deletions(self) -> int:
        ours = f"reason={Step.DELETE},source={names.name_of(self.cluster, names.DOCTOR)}"
        events = self.api.find(self.api.path("events"), fields=ours)
        return sum(time.time() - seconds(event["lastTimestamp"]) < 3600 for event in events)

    def _event(self, reason: str, node: Object, message: str) -> None:
        about = {"kind": "Node", "name": node["metadata"]["name"], "uid": node["metadata"]["uid"]}
        component = names.name_of(self.cluster, names.DOCTOR)
        self.api.event(component, about, reason, message, warning=reason is not Step.END_REPAIR)
        self._last_said = message

    def _say_once(self, message: str) -> None:
        if message != self._last_said:
            say(message)
        self._last_said = message


def holds_up_drain(pod: Object, now: float) -> bool:
    """A pod stuck in a dead GPU may never end, so none is waited for past its grace period."""
    metadata = pod["metadata"]
    of_the_node = any(owner["kind"] in ("DaemonSet", "Node") for owner in metadata.get("ownerReferences", []))
    overdue = "deletionTimestamp" in metadata and seconds(metadata["deletionTimestamp"]) < now
    return not (of_the_node or overdue or pod["status"].get("phase") in ("Succeeded", "Failed"))


def describe(action: Action, node: Object) -> str:
    """The plan from this action on, for a doctor that was not told to act."""
    start = f"{action.node.name}: {action.why}."
    if action.step is Step.END_REPAIR:
        return f"{start} With --act the doctor would end its repair."
    first, *later = list(_STEPS.values())[list(_STEPS).index(action.step) :]
    rest = f", then if it stays bad {', '.join(later)}" if later else ""
    return f"{start} With --act the doctor would {first}{rest}. {release_advice(node)} Nothing was changed."


def release_advice(node: Object) -> str:
    """Deleting a Node leaves its machine running and billed. This names the command that frees it."""
    command = _release_command(node)
    if command is None:
        return "Its machine is still on: repair or release it yourself."
    return f"Its machine may still be billed. Free it with: {shlex.join(command)}"


def _release_command(node: Object) -> list[str] | None:
    provider, _, address = node.get("spec", {}).get("providerID", "").partition("://")
    parts = address.strip("/").split("/")
    if provider == "azure":
        return _azure(node)
    if provider == "aws":
        return ["aws", "ec2", "terminate-instances", f"--instance-ids={parts[-1]}"]
    if provider == "gce" and len(parts) == 3:
        project, zone, instance = parts
        return ["gcloud", "compute", "instances", "delete", instance, f"--project={project}", f"--zone={zone}"]
    return None


def _azure(node: Object) -> list[str]:
    # A node does not know the name of its AKS cluster, nor that cluster's resource group.
    pool = node["metadata"].get("labels", {}).get("kubernetes.azure.com/agentpool", "POOL")
    place = ["--resource-group=GROUP", "--cluster-name=CLUSTER", f"--nodepool-name={pool}"]
    return ["az", "aks", "nodepool", "delete-machines", *place, f"--machine-names={node['metadata']['name']}"]
