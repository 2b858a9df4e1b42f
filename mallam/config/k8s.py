"""The `k8s:` section: the cluster that `mallam k8s render` describes."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, StringConstraints

from .base import Section, Size

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
# Short enough that every name derived from it stays within Kubernetes' 63 characters.
ClusterName = Annotated[str, StringConstraints(pattern=r"^[a-z]([-a-z0-9]*[a-z0-9])?$", max_length=36)]
Namespace = Annotated[str, StringConstraints(pattern=rf"^{_LABEL}$", max_length=63)]
ObjectName = Annotated[str, StringConstraints(pattern=rf"^{_LABEL}(\.{_LABEL})*$", max_length=253)]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
NodeLabel = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w./-]*=[\w.-]+$")]
_GIB = 2**30


def _check_patch(patch: dict[str, Any]) -> dict[str, Any]:
    if not all(key in ("metadata", "spec") and isinstance(part, dict) for key, part in patch.items()):
        raise ValueError("a patch holds the mappings `metadata` and `spec` of a pod, and nothing else")
    containers = patch.get("spec", {}).get("containers", [])
    for container in containers if isinstance(containers, list) else [None]:
        if not isinstance(container, dict) or (container.get("name") != "mallam" and "image" not in container):
            raise ValueError("list the containers by name: ours is called 'mallam', and a new one needs an image")
    return patch


Patch = Annotated[dict[str, Any], AfterValidator(_check_patch)]


class StorageConfig(Section):
    """The ReadWriteMany volume that holds data and checkpoints."""

    claim: ObjectName = "mallam-data"
    """Name of the PersistentVolumeClaim; clusters that name the same claim share their files."""
    create: bool = True
    """Render the claim; turn this off to use one that exists."""
    class_name: ObjectName | None = None
    """Storage class of the claim; unset means the profile's."""
    size: Size = Field(default=200 * _GIB, gt=0)
    """Size of the claim; render refuses less than `mallam plan` counts. It can be raised later, but not lowered."""
    mount: str = Field(default="/mnt/mallam", pattern=r"^(/[\w-][\w.-]*)+$")
    """Where the pods see the volume."""


class PodConfig(Section):
    """A pod that needs no GPU."""

    cpus: int = Field(default=2, ge=1)
    """CPU cores that the pod requests."""
    memory: Size = Field(default=8 * _GIB, gt=0)
    """Memory of the pod, as both request and limit."""
    disk: Size = Field(default=2 * _GIB, gt=0)
    """Disk that the pod requests on its node, for logs and caches."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that the pod's node must have."""
    patch: Patch = Field(default_factory=dict)
    """Merged into the pod's template (`metadata`, `spec`) after `k8s.patch`."""


class DriverConfig(PodConfig):
    """The pod that runs the stages of one run."""

    cpus: int = Field(default=4, ge=1)
    """CPU cores that the driver requests; the data stages use them."""
    memory: Size = Field(default=32 * _GIB, gt=0)
    """Memory of the driver, as both request and limit; evaluation loads the whole model into it."""
    disk: Size = Field(default=30 * _GIB, gt=0)
    """Disk that the pod requests on its node, for `/tmp` and downloads."""


class DataWorkersConfig(DriverConfig):
    """CPU pods that join Ray while a data stage runs with `executor: ray`."""

    pods: int = Field(default=0, ge=0)
    """Number of pods; with none, the data stages run in the driver's pod."""
    cpus: int = Field(default=14, ge=1)
    """CPU cores that each pod requests."""
    memory: Size = Field(default=48 * _GIB, gt=0)
    """Memory of each pod, as both request and limit."""


class WorkersConfig(PodConfig):
    """The pods that train."""

    gpus: int = Field(default=8, ge=0)
    """GPUs in each pod; with 0, each pod trains one rank on its CPUs."""
    max_pods: int | None = Field(default=None, ge=1)
    """Most pods at once, over all runs; unset means as many as their `train.workers` add up to."""
    cpus: int = Field(default=32, ge=1)
    """CPU cores that each pod requests."""
    memory: Size = Field(default=512 * _GIB, gt=0)
    """Memory of each pod, as both request and limit, `/dev/shm` included."""
    disk: Size = Field(default=80 * _GIB, gt=0)
    """Disk that each pod requests on its node, for the shard cache and compiled kernels."""
    rdma: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """RDMA devices for each pod, by the device plugin's resource name, such as `{rdma/ib: 8}`."""
    efa: int = Field(default=0, ge=0)
    """AWS Elastic Fabric Adapters for each pod."""


class DoctorConfig(Section):
    """The Deployment that repairs nodes whose GPUs have gone."""

    enabled: bool = True
    """Render the doctor, and its rights over nodes, when the workers have GPUs."""
    check_timeout_s: int = Field(default=20, ge=1)
    """Seconds after which a silent `nvidia-smi` counts as a failed GPU check."""
    patience_s: int = Field(default=180, ge=1)
    """Seconds that a node may look bad before the first remedy, and again before it is cordoned."""


class K8sConfig(Section):
    """Kubernetes manifests for this run."""

    name: ClusterName = "mallam"
    """Name of the Ray cluster; runs with the same name and namespace share its workers."""
    namespace: Namespace = "mallam"
    """Namespace of every object."""
    profile: Literal["plain", "aks", "eks", "karpenter", "gke"] = "plain"
    """The platform, which decides spot labels, tolerations and the storage class."""
    image: str = Field(default="mallam:latest", pattern=r"^[A-Za-z0-9][\w./:@-]*$")
    """Container image of every pod, built from `ray_k8s/Dockerfile`."""
    pull_secrets: list[ObjectName] = Field(default_factory=list)
    """Secrets that hold the credentials of the image's registry."""
    spot: bool = True
    """Put the workers on spot nodes; off keeps them away from spot nodes."""
    spot_label: NodeLabel | None = None
    """The `key=value` that spot nodes carry as a label and perhaps a taint, in place of the profile's."""
    grace_s: int = Field(default=300, ge=20)
    """Seconds between SIGTERM and SIGKILL for a worker or driver: the time that a save may take."""
    env: dict[Variable, str | int] = Field(default_factory=dict)
    """Environment variables, such as NCCL's, for the head, the workers and the driver; never secrets."""
    secrets: list[ObjectName] = Field(default_factory=list)
    """Secrets whose keys become variables of the workers and the driver, besides `mallam-secrets`."""
    token_secret: ObjectName | None = None
    """A Secret of your own with Ray's token under `auth_token`; unset, one is generated in the cluster."""
    patch: Patch = Field(default_factory=dict)
    """Merged into every pod's template (`metadata`, `spec`)."""
    kuberay: bool = False
    """Render a KubeRay RayJob in place of the StatefulSets and the Job."""
    storage: StorageConfig = Field(default_factory=StorageConfig)
    """The shared volume."""
    head: PodConfig = Field(default_factory=PodConfig)
    """Ray's head."""
    driver: DriverConfig = Field(default_factory=DriverConfig)
    """The pod that runs the stages."""
    workers: WorkersConfig = Field(default_factory=WorkersConfig)
    """The pods that train."""
    data_workers: DataWorkersConfig = Field(default_factory=DataWorkersConfig)
    """CPU pods for the data stages."""
    doctor: DoctorConfig = Field(default_factory=DoctorConfig)
    """Repair of GPU nodes."""
