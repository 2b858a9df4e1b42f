"""The Kubernetes objects of a cluster and of its runs. Adding a run changes none that the others use."""

from mallam.config.k8s import K8sConfig
from mallam.files import digest_of

from . import names, pods
from .controller import worker_pods
from .names import Object
from .run_files import Run
from .syntax import merged, quantity

VOLUME_FINALIZER = "mallam/keeps-your-checkpoints"
RAY_VERSION = "2.61.0"
_RETRIES = 6
_OPERATORS_FIELDS = ("command", "args", "ports", "startupProbe", "livenessProbe")
# For a node to be made and to pull the image.
_NODE_START_S = 1800


def labelled(k8s: K8sConfig, api: str, kind: str, name: str, **body: object) -> Object:
    """An object that goes when the cluster is undeployed."""
    metadata = {"name": name, "namespace": k8s.namespace, "labels": {names.CLUSTER_LABEL: k8s.name}}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **body}


def storage(k8s: K8sConfig) -> list[Object]:
    """The namespace and the volume. They carry no cluster label, so they outlive the cluster."""
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": k8s.namespace}}
    return [namespace, _claim(k8s)] if k8s.storage.create else [namespace]


def ray_cluster(k8s: K8sConfig) -> list[Object]:
    objects = [
        *_stateful_set(k8s, names.HEAD, pods.head_pod(k8s), replicas=1),
        *_stateful_set(k8s, names.WORKER, pods.worker_pod(k8s)),
    ]
    if k8s.data_workers.pods:
        objects += _stateful_set(k8s, names.DATA_WORKER, pods.data_worker_pod(k8s))
    if k8s.token_secret is None:
        objects.append(labelled(k8s, "v1", "Secret", names.token_secret(k8s.name), type="Opaque"))
    return [*objects, _keeper(k8s)]


def doctor(k8s: K8sConfig) -> Object:
    return _deployment(k8s, names.DOCTOR, ["--act", "--watch", f"--patience={k8s.doctor.patience_s}"])


def _claim(k8s: K8sConfig) -> Object:
    class_name = k8s.storage.class_name or pods.PROFILES[k8s.profile].storage_class
    spec = {
        "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": quantity(k8s.storage.size)}},
    } | ({"storageClassName": class_name} if class_name else {})
    # Without the finalizer, a bare `kubectl delete -k` would take the corpus and every checkpoint with it.
    metadata = {"name": k8s.storage.claim, "namespace": k8s.namespace, "finalizers": [VOLUME_FINALIZER]}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def _stateful_set(k8s: K8sConfig, role: str, template: Object, **size: int) -> list[Object]:
    """With no size, the keeper sets it (see `names.worker_account`)."""
    name, labels = names.name_of(k8s.name, role), names.labels_of(k8s.name, role)
    port = names.HEAD_PORT if role == names.HEAD else names.RAYLET_PORT
    service = {"clusterIP": "None", "selector": labels, "ports": [{"name": "ray", "port": port}]}
    spec = size | {
        "serviceName": name,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": template,
    }
    return [
        labelled(k8s, "v1", "Service", name, spec=service),
        labelled(k8s, "apps/v1", "StatefulSet", name, spec=spec),
    ]


def _keeper(k8s: K8sConfig) -> Object:
    arguments = [f"--ranks-per-pod={k8s.workers.gpus or 1}"]
    if k8s.workers.max_pods:
        arguments.append(f"--max-pods={k8s.workers.max_pods}")
    if k8s.token_secret is None:
        arguments.append("--make-token")
    return _deployment(k8s, names.KEEPER, arguments)


def _deployment(k8s: K8sConfig, role: str, arguments: list[str]) -> Object:
    spec = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": names.labels_of(k8s.name, role)},
        "template": pods.helper_pod(k8s, role, arguments),
    }
    return labelled(k8s, "apps/v1", "Deployment", names.name_of(k8s.name, role), spec=spec)


def config_map(k8s: K8sConfig, run: Run) -> Object:
    return _of_run(run, labelled(k8s, "v1", "ConfigMap", _config_name(k8s, run), data={pods.CONFIG_FILE: run.text}))


def job(k8s: K8sConfig, run: Run) -> Object:
    evicted = {"type": "DisruptionTarget", "status": "True"}
    rules = [
        {"action": "Ignore", "onPodConditions": [evicted]},
        _on_exit("Ignore", names.EXIT_INTERRUPTED),
        _on_exit("FailJob", names.EXIT_USER_ERROR, names.EXIT_GAVE_UP),
    ]
    template = pods.driver_pod(k8s, _config_name(k8s, run))
    template["metadata"]["labels"][names.RUN_LABEL] = run.name
    spec = {"backoffLimit": _RETRIES, "podFailurePolicy": {"rules": rules}, "template": template}
    # A Job can be neither changed nor run again, so each change makes a new one, which takes over.
    name = f"{run.name}-{digest_of([run.text, spec])[:6]}"
    return _of_run(run, labelled(k8s, "batch/v1", "Job", name, spec=spec))


def _config_name(k8s: K8sConfig, run: Run) -> str:
    return f"{k8s.name}-run-{run.name}"


def _of_run(run: Run, obj: Object) -> Object:
    obj["metadata"]["labels"][names.RUN_LABEL] = run.name
    return obj


def _on_exit(action: str, *statuses: int) -> Object:
    codes = {"containerName": names.CONTAINER, "operator": "In", "values": list(statuses)}
    return {"action": action, "onExitCodes": codes}


def ray_job(k8s: K8sConfig, run: Run) -> Object:
    """The run as a KubeRay RayJob, from the same pod templates. The operator starts Ray and makes the token."""
    workers, head = _worker_group(k8s, run), _head_group(k8s, run)
    cluster: Object = {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"} | ({"secretName": k8s.token_secret} if k8s.token_secret else {}),
        "headGroupSpec": head,
        "workerGroupSpecs": [workers],
    }
    # The operator starts the job only when every replica is ready, so the rest come through Ray's autoscaler.
    if workers["minReplicas"] < workers["maxReplicas"]:
        closed = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        cluster |= {"enableInTreeAutoscaling": True, "autoscalerOptions": {"securityContext": closed}}
        head["template"]["spec"]["automountServiceAccountToken"] = True
    spec = {
        "entrypoint": f"mallam run -c {pods.CONFIG_FOLDER}/{pods.CONFIG_FILE} --set ray.address=auto",
        "backoffLimit": 3,
        "preRunningDeadlineSeconds": _NODE_START_S + round(run.wait_s),
        "shutdownAfterJobFinishes": True,
        "submitterPodTemplate": _submitter(k8s),
        "rayClusterSpec": cluster,
    }
    return _of_run(run, labelled(k8s, "ray.io/v1", "RayJob", run.name, spec=spec))


def _head_group(k8s: K8sConfig, run: Run) -> Object:
    # The entrypoint runs in the head's pod, which therefore takes the driver's size, config and secrets.
    sized = k8s.head.model_copy(update=k8s.driver.model_dump(include={"cpus", "memory", "disk"}))
    head = pods.head_pod(k8s.model_copy(update={"head": sized}))
    template = merged(head, pods.run_file(_config_name(k8s, run)), pods.user_secrets(k8s))
    return {
        "serviceType": "ClusterIP",
        "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
        "template": _for_operator(template),
    }


def _worker_group(k8s: K8sConfig, run: Run) -> Object:
    workers = k8s.workers
    least, most = (worker_pods([ranks], workers.gpus or 1, workers.max_pods) for ranks in run.ranks)
    return {
        "groupName": "workers",
        "replicas": least,
        "minReplicas": least,
        "maxReplicas": most,
        "rayStartParams": {"num-cpus": str(workers.cpus if workers.gpus else 1), "num-gpus": str(workers.gpus)},
        "template": _for_operator(pods.worker_pod(k8s)),
    }


def _submitter(k8s: K8sConfig) -> Object:
    template = _for_operator(pods.helper_pod(k8s, names.DRIVER, []))
    return merged(template, {"spec": {"restartPolicy": "Never", "automountServiceAccountToken": False}})


def _for_operator(template: Object) -> Object:
    first, *others = template["spec"]["containers"]
    container = {key: value for key, value in first.items() if key not in _OPERATORS_FIELDS}
    container = _without_token(container)
    if "tcpSocket" in container.get("readinessProbe", {}):
        del container["readinessProbe"]
    spec = template["spec"] | {"containers": [container, *others]}
    if "initContainers" in spec:
        spec["initContainers"] = [_without_token(each) for each in spec["initContainers"]]
    cluster = template["metadata"]["labels"][names.CLUSTER_LABEL]
    if spec.get("serviceAccountName") in (names.worker_account(cluster), names.name_of(cluster, names.DRIVER)):
        del spec["serviceAccountName"]
    return template | {"spec": spec}


def _without_token(container: Object) -> Object:
    return container | {"env": [each for each in container.get("env", []) if not each["name"].startswith("RAY_AUTH_")]}
