"""A stand-in for the kubelet, which runs the pods' own commands as local processes.

In place of a network and a file system for each pod, it rewrites ports, the Services' names and the paths of
ConfigMaps and empty folders. The shared volume is a folder that exists under its mount path.
"""

import base64
import contextlib
import functools
import os
import re
import subprocess
import threading
import time
from datetime import UTC, datetime

import psutil

from mallam.ray_k8s.api import ApiError
from mallam.ray_k8s.node import answers

from .control_plane import free_port

# A pod's processes see only each other and end together. The shell stands for the pause container.
SANDBOX = ["unshare", *(["--map-root-user"] if os.getuid() else []), "--pid", "--mount-proc", "--kill-child"]
_PAUSE = ["sh", "-c", 'mount --bind "$0" "$RAY_TMPDIR" && "$@"; exit $?']
_POLL_S = 0.2


@functools.cache
def _port_of(_namespace, _pod, _port):
    return free_port()


def address_of(namespace, service, port):
    return f"127.0.0.1:{_port_of(namespace, f'{service}-0', port)}"


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Kubelet(threading.Thread):
    """Serves every node. A pod whose role is not in `runs` is only reported as running."""

    def __init__(self, plane, folder, image_env):
        super().__init__(daemon=True)
        self.plane, self.folder, self.image_env = plane, folder, image_env
        self.runs, self.lost_nodes, self.pods = set(), set(), {}
        self._ending = threading.Event()

    def run(self):
        while not self._ending.wait(_POLL_S):
            bound = self.plane.api.find("/api/v1/pods", fields="spec.nodeName!=")
            current = {pod["metadata"]["uid"]: pod for pod in bound}
            for uid, pod in current.items():
                if uid not in self.pods:
                    self.pods[uid] = Pod(self, pod)
                    self.pods[uid].start()
                self.pods[uid].object = pod
            for uid, pod in self.pods.items():
                pod.gone = uid not in current or pod.node in self.lost_nodes

    def stop(self):
        self._ending.set()
        self.join()
        for pod in self.pods.values():
            pod.gone = True
        for pod in self.pods.values():
            pod.join()

    def logs(self):
        return "\n".join(f"--- {pod.folder.name}\n{pod.log()[-5000:]}" for pod in list(self.pods.values()))


class Pod(threading.Thread):
    def __init__(self, kubelet, pod):
        super().__init__(daemon=True)
        self.kubelet, self.api, self.object, self.gone = kubelet, kubelet.plane.api, pod, False
        self.pod_name, self.namespace, self.uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
        self.node, self.container = pod["spec"]["nodeName"], pod["spec"]["containers"][0]
        self.role = pod["metadata"].get("labels", {}).get("mallam/role")
        self.folder = kubelet.folder / f"{self.pod_name}-{self.uid[:4]}"
        (self.folder / "ray").mkdir(parents=True)
        self.process, self._reported, self._restarts = None, None, 0

    def log(self):
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def main_process(self):
        (pause,) = psutil.Process(self.process.pid).children()
        return min(pause.children(), key=psutil.Process.create_time)

    def run(self):
        real = self.role in self.kubelet.runs
        status = self._run_container() if real else self._pretend()
        while self.object["spec"]["restartPolicy"] == "Always" and not self._must_end():
            self._restarts += 1
            time.sleep(1)
            status = self._run_container()
        self._report({"terminated": {"exitCode": status}}, False, "Failed" if status else "Succeeded")
        while not self._must_end():
            time.sleep(_POLL_S)
        if not self.gone:
            with contextlib.suppress(ApiError):
                self.api.delete(self.api.path("pods", self.pod_name, self.namespace), self.uid, gracePeriodSeconds=0)

    def _must_end(self):
        return self.gone or "deletionTimestamp" in self.object["metadata"]

    def _pretend(self):
        self._report({"running": {"startedAt": _now()}}, True)
        while not self._must_end():
            time.sleep(_POLL_S)
        return 143

    def _run_container(self):
        while (env := self._environment()) is None or not self._write_volumes():
            if self._must_end():
                return 137
            time.sleep(_POLL_S)
        command = [self._local(word) for word in self.container["command"] + self.container.get("args", [])]
        with (self.folder / "log").open("a") as log:
            sandboxed = [*SANDBOX, *_PAUSE, self.folder / "ray", *command]
            self.process = subprocess.Popen(sandboxed, env=env, cwd=self.folder, stdout=log, stderr=log)
        running, next_look = {"running": {"startedAt": _now()}}, 0
        while self.process.poll() is None and not self._must_end():
            if time.monotonic() > next_look:
                self._write_volumes()
                self._report(running, self._is_ready(env))
                next_look = time.monotonic() + min(self.container.get("readinessProbe", {}).get("periodSeconds", 1), 2)
            time.sleep(_POLL_S)
        return self._terminate()

    def _terminate(self):
        deadline = time.monotonic() + self.object["metadata"].get("deletionGracePeriodSeconds", 0)
        if self.process.poll() is None and not self.gone:
            with contextlib.suppress(psutil.Error, ValueError):
                self.main_process().terminate()
        while self.process.poll() is None and not self.gone and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self.process.kill()
        return 137 if self.process.wait() < 0 else self.process.returncode

    def _is_ready(self, env):
        probe = self.container.get("readinessProbe", {})
        if "tcpSocket" in probe:
            return answers("127.0.0.1", _port_of(self.namespace, self.pod_name, probe["tcpSocket"]["port"]))
        if "exec" in probe:
            return subprocess.run(probe["exec"]["command"], env=env, capture_output=True).returncode == 0
        return True

    def _environment(self):
        env = self.kubelet.image_env | {"NODE_NAME": self.node}
        for variable in self.container.get("env", []):
            source = variable.get("valueFrom", {})
            if "secretKeyRef" in source:
                if (value := self._secret(**source["secretKeyRef"])) is None:
                    return None
            elif "fieldRef" in source:
                value = self._field(source["fieldRef"]["fieldPath"])
            else:
                value = self._local(variable.get("value", ""))
            env[variable["name"]] = value
        if self.object["spec"].get("automountServiceAccountToken"):
            account, path = self.object["spec"]["serviceAccountName"], self.folder / "kubeconfig"
            env["KUBECONFIG"] = self.kubelet.plane.kubeconfig_of(self.namespace, account, path)
        return env

    def _secret(self, name, key):
        data = (self.api.get(self.api.path("secrets", name, self.namespace)) or {}).get("data", {})
        return base64.b64decode(data[key]).decode() if key in data else None

    def _field(self, path):
        labels = {f"metadata.labels['{key}']": value for key, value in self.object["metadata"]["labels"].items()}
        return (labels | {"status.podIP": "127.0.0.1", "metadata.namespace": self.namespace})[path]

    def _write_volumes(self):
        for volume in self.object["spec"]["volumes"]:
            folder = self.folder / volume["name"]
            folder.mkdir(exist_ok=True)
            if "configMap" in volume:
                found = self.api.get(self.api.path("configmaps", volume["configMap"]["name"], self.namespace))
                if found is None:
                    return False
                for name, text in found["data"].items():
                    (folder / ".new").write_text(text)
                    (folder / ".new").replace(folder / name)
        return True

    def _local(self, text):
        for mount in self.container["volumeMounts"]:
            if mount["name"] in ("config", "home"):
                text = text.replace(mount["mountPath"], str(self.folder / mount["name"]))
        if match := re.fullmatch(r"(--address=)([\w-]+):(\d+)", text):
            assert self.api.get(self.api.path("services", match[2], self.namespace)), f"no Service {match[2]}"
            return match[1] + address_of(self.namespace, match[2], int(match[3]))
        for port in (declared["containerPort"] for declared in self.container.get("ports", [])):
            text = text.replace(f"port={port}", f"port={_port_of(self.namespace, self.pod_name, port)}")
        return text.replace("$$", "$")

    def _report(self, state, ready, phase="Running"):
        if self.gone or (state, ready) == self._reported:
            return
        self._reported = state, ready
        container = {"name": self.container["name"], "image": self.container["image"], "imageID": ""}
        status = container | {"state": state, "ready": ready, "restartCount": self._restarts}
        path = self.api.path("pods", self.pod_name, self.namespace)
        while (pod := self.api.get(path)) and pod["metadata"]["uid"] == self.uid:
            ours = [{"type": kind, "status": str(ready), "lastTransitionTime": _now()} for kind in _READINESS]
            others = [c for c in pod["status"].get("conditions", []) if c["type"] not in _READINESS]
            update = {"phase": phase, "conditions": others + ours, "containerStatuses": [status]}
            unchanged = {"resourceVersion": pod["metadata"]["resourceVersion"]}
            try:
                self.api.patch(f"{path}/status", {"metadata": unchanged, "status": update})
                return
            except ApiError as error:
                if error.status not in (404, 409):
                    raise


_READINESS = ("Ready", "ContainersReady")
