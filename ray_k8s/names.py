"""The names, labels and ports on which the manifests and the programs in the pods agree."""

from typing import Any

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as the JSON that the API server speaks."""

CLUSTER_LABEL = "mallam/cluster"
ROLE_LABEL = "mallam/role"
RUN_LABEL = "mallam/run"
JOB_LABEL = "batch.kubernetes.io/job-name"

HEAD = "head"
WORKER = "worker"
DATA_WORKER = "data-worker"
DRIVER = "driver"
KEEPER = "keeper"
DOCTOR = "doctor"

CONTAINER = "mallam"
NODE_CHECK = "check-node"
"""The init container of a GPU worker, and its command."""
GPU_RESOURCE = "nvidia.com/gpu"
TOKEN_KEY = "auth_token"
HEAD_PORT = 6379
RAYLET_PORT = 6380

# The driver's exit statuses, which the Job's failure policy reads. Any other one is retried a few times.
EXIT_USER_ERROR = 2
EXIT_GAVE_UP = 3
EXIT_INTERRUPTED = 143


def name_of(cluster: str, role: str) -> str:
    return f"{cluster}-{role}"


def labels_of(cluster: str, role: str) -> dict[str, str]:
    return {CLUSTER_LABEL: cluster, ROLE_LABEL: role}


def token_secret(cluster: str) -> str:
    return f"{cluster}-token"


def worker_account(cluster: str) -> str:
    """The workers' service account, which the keeper makes once it has set their number.

    A manifest that gave `replicas` would reset live workers at each apply, and one that does not starts
    with one pod, which would wake a GPU node. No pod is admitted while its account is missing.
    """
    return f"{cluster}-worker-made-by-keeper"


def wants_annotation(role: str) -> str:
    """Where a driver notes on its Job how many ranks or data pods its current stage needs."""
    return f"mallam/wants-{role}s"


def role_of(obj: Object) -> str | None:
    role: str | None = obj["metadata"].get("labels", {}).get(ROLE_LABEL)
    return role
