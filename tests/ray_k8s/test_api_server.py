"""The manifests against a real API server and scheduler."""

import gzip
import json
import subprocess

import pytest

from mallam.config import load_config
from mallam.ray_k8s import render
from mallam.ray_k8s.api import Api, ApiError
from mallam.ray_k8s.controller import MOST_EVICTIONS, Controller
from mallam.ray_k8s.pods import PROFILES
from tests.conftest import wait_until

from .cluster import ROOT, SPOT, objects_in, write_run
from .control_plane import program
from .test_render import AWKWARD_TEXTS, EVERYTHING, templates

pytestmark = pytest.mark.slow
STRICT = ("apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def restricted(plane):
    """The default namespace of a run file, under the strictest pod security standard."""
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    plane.api.create("/api/v1/namespaces", {"metadata": {"name": "mallam", "labels": labels}})
    plane.api.create("/api/v1/namespaces", {"metadata": {"name": "lenient"}})


@pytest.mark.parametrize("profile", PROFILES)
def test_every_profile_passes_strict_validation_and_the_restricted_standard(plane, restricted, tmp_path, profile):
    render(write_run(tmp_path, k8s={"profile": profile}), tmp_path / "out")
    assert "job.batch/" in plane.kubectl(*STRICT, "-k", tmp_path / "out").stdout


def test_every_option_at_once_is_valid_and_a_misspelt_patch_is_not(plane, restricted, tmp_path):
    run = write_run(tmp_path, k8s=EVERYTHING)
    render(run, tmp_path / "out")
    plane.kubectl(*STRICT, "-k", tmp_path / "out")
    render(run, tmp_path / "out", ["k8s.workers.patch.spec.hostNetwrk=true"])
    assert "hostNetwrk" in plane.kubectl(*STRICT, "-k", tmp_path / "out", check=False).stderr


@pytest.mark.parametrize("folder", ["mallam-5b", "mallam-1.1b-3b"])
def test_the_ready_made_folders_are_valid(plane, restricted, folder):
    plane.kubectl(*STRICT, "-k", ROOT / "ray_k8s/kustomize" / folder)


def test_the_ray_job_fits_kuberays_schema(plane, restricted, shared_data, tmp_path):
    definition = gzip.decompress((shared_data / "kuberay/ray.io_rayjobs.yaml.gz").read_bytes()).decode()
    plane.kubectl("apply", "--server-side", "-f", "-", stdin=definition)
    wait_until(lambda: plane.kubectl("get", "rayjobs", check=False).returncode == 0)
    k8s = EVERYTHING | {"namespace": "lenient", "kuberay": True}
    runs = [write_run(tmp_path, name, k8s=k8s | {"profile": name}) for name in PROFILES]
    for run in runs:
        render(run, tmp_path / "out")
        assert "rayjob.ray.io/" in plane.kubectl(*STRICT, "-k", tmp_path / "out").stdout
    # The schema does not notice a dangling mount, but the rules for pods do.
    for number, template in enumerate(templates(objects_in(tmp_path / "out"))):
        metadata = template["metadata"] | {"name": f"template-{number}"}
        body = {"metadata": metadata, "template": template}
        plane.api.create("/api/v1/namespaces/lenient/podtemplates?dryRun=All&fieldValidation=Strict", body)
    render(runs[0], tmp_path / "out", ["k8s.workers.patch.spec.hostNetwrk=true"])
    assert "hostNetwrk" in plane.kubectl(*STRICT, "-k", tmp_path / "out", check=False).stderr


def test_awkward_text_comes_through_kustomize_and_the_server_unchanged(plane, restricted, tmp_path):
    # kustomize itself reads a variable's U+0085 as a space.
    env = {f"V{number}": text.replace("\x85", "") for number, text in enumerate(AWKWARD_TEXTS)}
    name = "\n".join(AWKWARD_TEXTS)
    run = tmp_path / "run.yaml"
    run.write_text(json.dumps({"wandb": {"name": name}, "k8s": {"env": env}}))
    render(run, tmp_path / "out")
    stored = json.loads(plane.kubectl(*STRICT, "-k", tmp_path / "out", "-o", "json").stdout)["items"]
    (config_map,) = [obj for obj in stored if obj["kind"] == "ConfigMap"]
    run.write_text(config_map["data"]["run.yaml"])
    assert load_config(run).wandb.name == name
    (job,) = [obj for obj in stored if obj["kind"] == "Job"]
    variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
    found = {variable["name"]: variable.get("value", "") for variable in variables if variable["name"] in env}
    assert found == {name: text.replace("$", "$$") for name, text in env.items()}


def test_workers_land_on_spot_gpu_nodes_and_all_else_off_them(cluster):
    """Spot nodes are untainted on EKS, so only the head's own rule keeps it away from them."""
    cluster.add_node("cpu")
    cluster.add_node("on-demand-gpu", gpus=8)
    for name, profile in PROFILES.items():
        cluster.add_node(f"{name}-cpu", spot=profile.spot_label, tainted=False)
        cluster.add_node(f"{name}-gpu", gpus=8, spot=profile.spot_label, tainted=name != "eks")
    small = {"memory": "1GiB", "cpus": 1}
    for name in PROFILES:
        cluster.apply(
            cluster.run_file(
                name, k8s={"name": name, "profile": name, "driver": small, "storage": {"class_name": "nfs"}}
            )
        )
        assert cluster.find("pods", f"mallam/cluster={name},mallam/role=worker") == []
        account = {"metadata": {"name": f"{name}-worker-made-by-keeper"}}
        cluster.api.create(cluster.api.path("serviceaccounts"), account)
    cluster.until(lambda: len(cluster.nodes_of("worker")) == len(PROFILES))
    for name in PROFILES:
        (worker,) = cluster.find("pods", f"mallam/cluster={name},mallam/role=worker")
        assert worker["spec"]["nodeName"] == f"{name}-gpu"
    for role in ("head", "driver", "keeper", "doctor"):
        assert cluster.until(lambda r=role: len(cluster.nodes_of(r)) == len(PROFILES))
        assert set(cluster.nodes_of(role)) == {"cpu"}


def test_a_worker_waits_for_a_node_with_enough_disk(cluster):
    cluster.add_node("small-disk", gpus=8, spot=SPOT, disk="17Gi")
    cluster.apply(cluster.run_file())
    cluster.api.create(cluster.api.path("serviceaccounts"), {"metadata": {"name": "mallam-worker-made-by-keeper"}})
    cluster.until(lambda: "Insufficient ephemeral-storage" in json.dumps(cluster.find("pods", "mallam/role=worker")))


def test_a_job_whose_driver_is_always_evicted_fails(cluster, tmp_path):
    cluster.apply(cluster.run_file())
    (job,) = cluster.job_endings()
    api = Api(cluster.namespace, cluster.plane.kubeconfig_of(cluster.namespace, "mallam-keeper", tmp_path / "keeper"))
    labels = {"mallam/cluster": "mallam", "batch.kubernetes.io/job-name": job}
    spec = {"serviceAccountName": "mallam-driver", "containers": [{"name": "mallam", "image": "mallam"}]}
    status = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: ephemeral-storage."}
    for number in range(MOST_EVICTIONS):
        assert "AlwaysEvicted" not in cluster.reasons("mallam-keeper")
        cluster.api.create(api.path("pods"), {"metadata": {"name": f"d-{number}", "labels": labels}, "spec": spec})
        cluster.api.patch(api.path("pods", f"d-{number}/status"), {"status": status})
        Controller(api, "mallam", 8, None, False).reconcile()
    cluster.until(lambda: cluster.job_endings() == {job: "DeadlineExceeded"})
    assert "low on resource" in cluster.events("mallam-keeper")[-1]["message"]


def test_accounts_may_not_do_more_than_their_job(cluster, tmp_path):
    cluster.apply(cluster.run_file())
    forbidden = [
        lambda api: api.find(api.path("secrets")),
        lambda api: api.get(api.path("secrets", "mallam-secrets")),
        lambda api: api.create(api.path("pods"), {}),
        lambda api: api.create(api.path("jobs"), {}),
        lambda api: api.patch(api.path("statefulsets", "mallam-worker"), {}),
        lambda api: api.patch(api.path("statefulsets", "mallam-head/scale"), {}),
        lambda api: api.find(api.path("jobs", namespace="default")),
    ]
    for role in ("driver", "keeper", "doctor"):
        api = Api(cluster.namespace, cluster.plane.kubeconfig_of(cluster.namespace, f"mallam-{role}", tmp_path / role))
        for request in forbidden + [lambda api: api.find(api.path("nodes"))] * (role != "doctor"):
            with pytest.raises(ApiError, match="forbidden"):
                request(api)


def test_undeploying_spares_other_runs_and_the_volume_and_so_does_a_careless_delete(cluster):
    def undeploy(folder):
        env = {"PATH": f"{cluster.bin}:/usr/bin:/bin", "HOME": cluster.folder}
        subprocess.run([ROOT / "ray_k8s/undeploy.sh", folder], env=env, check=True)

    cluster.install("kubectl", f'exec "{program("kubectl")}" --kubeconfig="{cluster.plane.kubeconfig}" "$@"')
    cluster.apply(cluster.run_file("first"))
    first = cluster.manifests.rename(cluster.folder / "first")
    cluster.apply(cluster.run_file("second"))
    undeploy(first)
    assert len(cluster.find("jobs")) == 1 and len(cluster.find("statefulsets")) == 2
    undeploy(cluster.manifests)
    undeploy(cluster.manifests)
    left = cluster.plane.kubectl("get", "-k", cluster.manifests, "--ignore-not-found", "-o", "name").stdout
    assert left.split() == [f"namespace/{cluster.namespace}", "persistentvolumeclaim/mallam-data"]
    cluster.kubectl("delete", "pvc", "mallam-data", "--wait=false")
    claim = cluster.api.path("persistentvolumeclaims", "mallam-data")
    cluster.until(lambda: cluster.api.get(claim)["metadata"]["finalizers"] == ["mallam/keeps-your-checkpoints"])
