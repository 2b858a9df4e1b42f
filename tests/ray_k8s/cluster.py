"""One test's view of the control plane: a namespace, made-up nodes, a volume and a kubelet."""

import json
import os
import sys
import time
from pathlib import Path

import yaml

from mallam import ray_runtime
from mallam.ray_k8s import render
from mallam.ray_k8s.api import Api
from mallam.ray_k8s.pods import PROFILES
from mallam.ray_k8s.syntax import merged

from .kubelet import Kubelet

ROOT = Path(__file__).parents[2]
SPOT = PROFILES["aks"].spot_label
_INHERITED = ("HF_HUB_OFFLINE", "WANDB_MODE", "AWS_EC2_METADATA_DISABLED", "USER")


def write_run(folder, name="run", **values):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(values, ensure_ascii=False, default=str), encoding="utf-8")
    return path


def objects_in(folder):
    files = sorted(path for path in folder.glob("*.yaml") if path.name != "kustomization.yaml")
    return [obj for path in files for obj in yaml.load_all(path.read_text(), yaml.CSafeLoader)]


class Cluster:
    def __init__(self, plane, namespace, folder, ray_folder):
        self.plane, self.namespace, self.folder = plane, namespace, folder
        self.api = Api(namespace, plane.kubeconfig)
        self.volume, self.bin, self.manifests = folder / "volume", folder / "bin", folder / "manifests"
        self.volume.mkdir()
        self.bin.mkdir()
        self.install("mallam", f'exec "{sys.executable}" -m mallam "$@"')
        # What the image would hold, and what keeps Ray on loopback.
        image_env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | ray_runtime.ONE_MACHINE
        image_env |= {"PATH": f"{self.bin}:{os.environ['PATH']}", "RAY_TMPDIR": ray_folder, "LANG": "C.UTF-8"}
        # The machine may be busy.
        image_env |= {"RAY_agent_register_timeout_ms": "300000", "RAY_worker_register_timeout_seconds": "300"}
        image_env["PYTHONPATH"] = str(Path(__file__).with_name("image"))
        self.kubelet = Kubelet(plane, folder / "pods", image_env)
        self.kubelet.start()

    def close(self):
        self.kubelet.stop()
        print(self.kubelet.logs(), *(f"{event['reason']}: {event['message']}" for event in self.events()), sep="\n")
        self.plane.kubectl("delete", "statefulsets,deployments,daemonsets,jobs,nodes", "--all", "-A", "--wait=false")
        self.plane.kubectl("delete", "pods", "--all", "-A", "--force", "--wait=false")

    def install(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def kubectl(self, *arguments, **options):
        return self.plane.kubectl(f"--namespace={self.namespace}", *arguments, **options)

    def add_node(self, name, gpus=0, spot=None, tainted=True, provider="", disk="900Gi"):
        key, _, value = (spot or "").partition("=")
        taints = [{"key": key, "value": value, "effect": "NoSchedule"}] if spot and tainted else []
        taints += [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] if gpus and tainted else []
        room = {"cpu": "96", "memory": "900Gi", "ephemeral-storage": disk, "pods": "110", "nvidia.com/gpu": str(gpus)}
        node = {
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name} | ({key: value} if spot else {})},
            "spec": {"taints": taints, "providerID": provider},
            "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
        }
        self.api.create(self.api.path("nodes"), node)

    def lose_node(self, name):
        self.kubelet.lost_nodes.add(name)
        silent = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        self.api.patch(self.api.path("nodes", f"{name}/status"), silent)

    def run_file(self, name="run", k8s=(), **values):
        settings = {"namespace": self.namespace, "profile": "aks", "storage": {"mount": str(self.volume)}}
        values = {"run_dir": self.volume / name, "k8s": merged(settings, dict(k8s))} | values
        return write_run(self.folder / "configs", name, **values)

    def apply(self, *run_files, overrides=()):
        render(run_files, self.manifests, overrides)
        self._provide_volume()
        return self.plane.kubectl("apply", "-k", self.manifests)

    def find(self, resource, labels=""):
        return self.api.find(self.api.path(resource), labels=labels)

    def nodes_of(self, role):
        """Where the role's running pods are."""
        pods = self.find("pods", f"mallam/role={role}")
        live = [p for p in pods if p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"]]
        return sorted(pod["spec"]["nodeName"] for pod in live)

    def events(self, source=""):
        found = self.api.find(self.api.path("events"), fields=f"source={source}" if source else "")
        return sorted(found, key=lambda event: event["metadata"]["name"].rpartition(".")[2])

    def reasons(self, source):
        return [event["reason"] for event in self.events(source)]

    def job_endings(self):
        """For each Job, None while it runs, else `Complete` or the reason of its failure."""
        endings = {}
        for job in self.find("jobs"):
            conditions = {c["type"]: c for c in job["status"].get("conditions", [])}
            failure = conditions.get("Failed", {}).get("reason")
            endings[job["metadata"]["name"]] = "Complete" if "Complete" in conditions else failure
        return endings

    def until(self, condition, seconds=500):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.2)
        return result

    def _provide_volume(self):
        if self.api.get(f"/api/v1/persistentvolumes/{self.namespace}"):
            return
        (claim,) = [obj for obj in objects_in(self.manifests) if obj["kind"] == "PersistentVolumeClaim"]
        spec = {
            "capacity": {"storage": "100Ti"},
            "accessModes": ["ReadWriteMany"],
            "storageClassName": claim["spec"].get("storageClassName", ""),
            "hostPath": {"path": str(self.volume)},
            "claimRef": {"namespace": self.namespace, "name": claim["metadata"]["name"]},
        }
        self.api.create("/api/v1/persistentvolumes", {"metadata": {"name": self.namespace}, "spec": spec})
