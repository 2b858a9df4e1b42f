"""The pod template of each role, and the nodes that it may run on. No command passes through a shell."""

from dataclasses import dataclass

from mallam.config.k8s import K8sConfig, PodConfig
from mallam.ray_runtime import RECONNECT_VARIABLE, SELF_CHECK_VARIABLE

from . import names
from .names import Object
from .syntax import literal, merged, quantity

CONFIG_FOLDER = "/etc/mallam"
CONFIG_FILE = "run.yaml"
OPTIONAL_SECRET = "mallam-secrets"
SCRATCH_VOLUMES = ("home", "tmp", "shm", "config")
_USER = 1000
_HELPER = PodConfig(cpus=1, memory=512 * 2**20, disk=2**30)
_DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
_KEEP_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", _DO_NOT_DISRUPT: "true"}
_HARDENED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
# Kubernetes' default leaves a pod on an unreachable node for 300 s.
_LOST_NODE_TOLERATION_S = 30


@dataclass(frozen=True)
class Profile:
    spot_label: str
    storage_class: str | None


PROFILES = {
    "plain": Profile("mallam/spot=true", None),
    "aks": Profile("kubernetes.azure.com/scalesetpriority=spot", "azurefile-csi-premium"),
    "eks": Profile("eks.amazonaws.com/capacityType=SPOT", "efs-sc"),
    "karpenter": Profile("karpenter.sh/capacity-type=spot", "efs-sc"),
    "gke": Profile("cloud.google.com/gke-spot=true", "standard-rwx"),
}


def head_pod(k8s: K8sConfig) -> Object:
    arguments = ["node", f"--head-port={names.HEAD_PORT}", f"--port={names.RAYLET_PORT}"]
    listening = {"tcpSocket": {"port": names.HEAD_PORT}}
    probes = {
        "ports": [{"name": "gcs", "containerPort": names.HEAD_PORT}],
        "startupProbe": listening | {"periodSeconds": 2, "failureThreshold": 150},
        "readinessProbe": listening | {"periodSeconds": 5},
        "livenessProbe": listening | {"periodSeconds": 10, "failureThreshold": 6},
    }
    own = merged(_in_container(probes), {"spec": _on_stable_nodes(k8s) | {"terminationGracePeriodSeconds": 30}})
    return _pod(k8s, names.HEAD, k8s.head, arguments, _ray_parts(k8s, k8s.head), own)


def worker_pod(k8s: K8sConfig) -> Object:
    workers = k8s.workers
    # Ray learns how many ranks fit a pod from its GPUs or, when it has none, from its CPUs.
    offer = [f"--cpus={workers.cpus if workers.gpus else 1}", f"--gpus={workers.gpus}"]
    spec = _on_training_nodes(k8s) | {"serviceAccountName": names.worker_account(k8s.name)}
    parts = [*_member_parts(k8s, workers), _raylet_probes(), _accelerators(k8s), {"spec": spec}]
    if k8s.spot:  # Karpenter would not evict the pod at an interruption, so it would get no SIGTERM
        parts.append({"metadata": {"annotations": {_DO_NOT_DISRUPT: None}}})
    return _with_node_check(k8s, _pod(k8s, names.WORKER, workers, ["node", *_join_options(k8s), *offer], *parts))


def _with_node_check(k8s: K8sConfig, template: Object) -> Object:
    """Adds an init container with the worker's own devices, mounts and variables, patches included."""
    workers = k8s.workers
    if not workers.gpus:
        return template
    shared = ("image", "imagePullPolicy", "command", "env", "resources", "securityContext", "volumeMounts")
    check = {key: value for key, value in template["spec"]["containers"][0].items() if key in shared}
    arguments = [names.NODE_CHECK, f"--gpus={workers.gpus}", *(["--rdma"] if workers.rdma or workers.efa else [])]
    own = {"name": names.NODE_CHECK, "args": arguments, "terminationMessagePolicy": "FallbackToLogsOnError"}
    return merged(template, {"spec": {"initContainers": [own | check]}})


def data_worker_pod(k8s: K8sConfig) -> Object:
    pod = k8s.data_workers
    spec = _on_stable_nodes(k8s) | {"serviceAccountName": names.worker_account(k8s.name)}
    arguments = ["node", *_join_options(k8s), f"--cpus={pod.cpus}"]
    parts = [*_member_parts(k8s, pod), _raylet_probes(), {"spec": spec}]
    return _pod(k8s, names.DATA_WORKER, pod, arguments, *parts)


def driver_pod(k8s: K8sConfig, config_map: str) -> Object:
    arguments = [
        "driver",
        f"--config={CONFIG_FOLDER}/{CONFIG_FILE}",
        *_join_options(k8s),
        f"--cpus={k8s.driver.cpus}",
        f"--data-pods={k8s.data_workers.pods}",
        f"--grace={k8s.grace_s}",
        f"--doctor-wait={_doctor_wait_s(k8s)}",
    ]
    job = _from_field("JOB_NAME", f"metadata.labels['{names.JOB_LABEL}']")
    spec = _on_stable_nodes(k8s) | _account(k8s, names.DRIVER) | {"restartPolicy": "Never"}
    # With no CPU limit, a pool would size itself to the node and outgrow the pod's memory.
    env = [job, _namespace(), *_variables({"LOKY_MAX_CPU_COUNT": k8s.driver.cpus})]
    own = [run_file(config_map), _in_container({"env": env}), {"spec": spec}]
    return _pod(k8s, names.DRIVER, k8s.driver, arguments, *_member_parts(k8s, k8s.driver), *own)


def _doctor_wait_s(k8s: K8sConfig) -> int:
    """The doctor's two spells of patience, the drain, and a margin for the probe and its rounds."""
    return 2 * k8s.doctor.patience_s + k8s.grace_s + 120 if k8s.doctor.enabled and k8s.workers.gpus else 0


def helper_pod(k8s: K8sConfig, role: str, arguments: list[str]) -> Object:
    """The keeper or the doctor: they talk to the API server, and have neither Ray nor the volume."""
    small = _in_container({"env": [_namespace()], "resources": {"requests": {"cpu": "50m"}}})
    spec = _on_stable_nodes(k8s) | _account(k8s, role)
    return _pod(k8s, role, _HELPER, [role, f"--cluster={k8s.name}", *arguments], small, {"spec": spec})


def run_file(config_map: str) -> Object:
    return _mount("config", CONFIG_FOLDER, {"configMap": {"name": config_map}})


def user_secrets(k8s: K8sConfig) -> Object:
    optional = [] if OPTIONAL_SECRET in k8s.secrets else [{"name": OPTIONAL_SECRET, "optional": True}]
    references = [*optional, *({"name": name} for name in k8s.secrets)]
    return _in_container({"envFrom": [{"secretRef": reference} for reference in references]})


def _pod(k8s: K8sConfig, role: str, pod: PodConfig, arguments: list[str], *parts: Object) -> Object:
    memory = quantity(pod.memory)
    requests = {"cpu": str(pod.cpus), "memory": memory, "ephemeral-storage": quantity(pod.disk)}
    container = {
        "name": names.CONTAINER,
        "image": k8s.image,
        "command": ["mallam", "k8s"],
        "args": [literal(argument) for argument in arguments],
        "env": _variables({"HOME": "/home/mallam"}),
        "resources": {"requests": requests, "limits": {"memory": memory}},
        "securityContext": _HARDENED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = _closed_spec(k8s) | {"nodeSelector": pod.node_selector or None, "containers": [container]}
    base = {"metadata": {"labels": names.labels_of(k8s.name, role)}, "spec": merged({}, spec)}
    scratch = [_mount("home", "/home/mallam", {"emptyDir": {}}), _mount("tmp", "/tmp", {"emptyDir": {}})]
    return merged(base, *scratch, *parts, k8s.patch, pod.patch)


def _closed_spec(k8s: K8sConfig) -> Object:
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": name} for name in k8s.pull_secrets] or None,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _ray_parts(k8s: K8sConfig, pod: PodConfig) -> Object:
    """What every node of the Ray cluster has: the token, the volume and shared memory."""
    secret = {"name": k8s.token_secret or names.token_secret(k8s.name), "key": names.TOKEN_KEY}
    env = [
        _from_field("POD_IP", "status.podIP"),
        {"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": secret}},
        *_variables(_ray_variables(k8s, pod)),
    ]
    ports = [{"name": "raylet", "containerPort": names.RAYLET_PORT}]
    # The pod's first process then reaps the orphans of killed ranks.
    spec = {"shareProcessNamespace": True, "terminationGracePeriodSeconds": k8s.grace_s}
    return merged(
        {"metadata": {"annotations": _KEEP_NODE}, "spec": spec},
        _in_container({"env": env, "ports": ports}),
        _mount("data", k8s.storage.mount, {"persistentVolumeClaim": {"claimName": k8s.storage.claim}}),
        _mount("shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": quantity(pod.memory)}}),
    )


def _member_parts(k8s: K8sConfig, pod: PodConfig) -> list[Object]:
    return [_ray_parts(k8s, pod), user_secrets(k8s)]


def _ray_variables(k8s: K8sConfig, pod: PodConfig) -> dict[str, str | int]:
    ours: dict[str, str | int] = {
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": k8s.grace_s - 5,
        RECONNECT_VARIABLE: 30,
        SELF_CHECK_VARIABLE: 5000,
    }
    if pod is k8s.workers and k8s.workers.gpus:
        ours["NCCL_DEBUG"] = "WARN"
    if pod is k8s.workers and k8s.workers.efa:
        ours |= {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": 1}
    return ours | k8s.env


def _raylet_probes() -> Object:
    listening = {"tcpSocket": {"port": names.RAYLET_PORT}}
    liveness = listening | {"initialDelaySeconds": 180, "periodSeconds": 10, "failureThreshold": 6}
    return _in_container({"livenessProbe": liveness, "readinessProbe": listening | {"periodSeconds": 5}})


def _accelerators(k8s: K8sConfig) -> Object:
    workers = k8s.workers
    wanted = {names.GPU_RESOURCE: workers.gpus, "vpc.amazonaws.com/efa": workers.efa, **workers.rdma}
    devices = {name: str(count) for name, count in wanted.items() if count}
    container: Object = {"resources": {"requests": devices, "limits": devices}}
    if workers.gpus:
        container["readinessProbe"] = _gpu_probe(workers.gpus, k8s.doctor.check_timeout_s)
    return _in_container(container)


def _gpu_probe(gpus: int, timeout_s: int) -> Object:
    """A GPU worker is Ready exactly when its GPUs answer, Ray or no Ray: this is what the doctor reads."""
    command = ["mallam", "k8s", "check-gpus", f"--gpus={gpus}", f"--timeout={timeout_s}"]
    timing = {"periodSeconds": timeout_s, "timeoutSeconds": timeout_s + 10, "failureThreshold": 2}
    return {"tcpSocket": None, "exec": {"command": command}} | timing


def _join_options(k8s: K8sConfig) -> list[str]:
    return [f"--address={names.name_of(k8s.name, names.HEAD)}:{names.HEAD_PORT}", f"--port={names.RAYLET_PORT}"]


def _account(k8s: K8sConfig, role: str) -> Object:
    return {"serviceAccountName": names.name_of(k8s.name, role), "automountServiceAccountToken": True}


def _mount(name: str, path: str, source: Object) -> Object:
    mount = _in_container({"volumeMounts": [{"name": name, "mountPath": path}]})
    return merged(mount, {"spec": {"volumes": [{"name": name} | source]}})


def _in_container(fields: Object) -> Object:
    return {"spec": {"containers": [{"name": names.CONTAINER} | fields]}}


def _variables(values: dict[str, str | int]) -> list[Object]:
    return [{"name": name, "value": literal(str(value))} for name, value in values.items()]


def _from_field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _namespace() -> Object:
    return _from_field("POD_NAMESPACE", "metadata.namespace")


def _on_stable_nodes(k8s: K8sConfig) -> Object:
    """For pods whose loss stops training: never on spot nodes, and by choice not on a node with GPUs."""
    no_gpus = {"key": "nvidia.com/gpu.present", "operator": "NotIn", "values": ["true"]}
    return {
        "affinity": {"nodeAffinity": _required(_off_spot(k8s)) | _preferred([no_gpus])},
        "tolerations": _lost_node_tolerations(),
    }


def _on_training_nodes(k8s: K8sConfig) -> Object:
    tolerations = [*_lost_node_tolerations(), _toleration(names.GPU_RESOURCE)]
    if not k8s.spot:
        return {"affinity": {"nodeAffinity": _required(_off_spot(k8s))}, "tolerations": tolerations}
    label = _spot_label(k8s)
    # A plain cluster need not have any spot nodes.
    rule = _preferred if k8s.profile == "plain" and k8s.spot_label is None else _required
    return {
        "affinity": {"nodeAffinity": rule([_match(label, "In")])},
        "tolerations": [*tolerations, _toleration(label.partition("=")[0])],
    }


def _spot_label(k8s: K8sConfig) -> str:
    return k8s.spot_label or PROFILES[k8s.profile].spot_label


def _off_spot(k8s: K8sConfig) -> list[Object]:
    """Every platform's label is avoided, so that a wrong profile or a mixed cluster cannot cost the head."""
    labels = {profile.spot_label for profile in PROFILES.values()} | {_spot_label(k8s)}
    return [_match(label, "NotIn") for label in sorted(labels)]


def _match(label: str, operator: str) -> Object:
    key, _, value = label.partition("=")
    return {"key": key, "operator": operator, "values": [value]}


def _required(matches: list[Object]) -> Object:
    terms = [{"matchExpressions": matches}]
    return {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}


def _preferred(matches: list[Object]) -> Object:
    term = {"weight": 100, "preference": {"matchExpressions": matches}}
    return {"preferredDuringSchedulingIgnoredDuringExecution": [term]}


def _toleration(key: str, effect: str = "NoSchedule") -> Object:
    return {"key": key, "operator": "Exists", "effect": effect}


def _lost_node_tolerations() -> list[Object]:
    return [
        _toleration(f"node.kubernetes.io/{state}", "NoExecute") | {"tolerationSeconds": _LOST_NODE_TOLERATION_S}
        for state in ("not-ready", "unreachable")
    ]
