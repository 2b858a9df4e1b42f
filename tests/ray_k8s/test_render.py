import json
import re
import resource
from unittest.mock import Mock

import pytest
import yaml

from mallam.config import load_config
from mallam.errors import UserError
from mallam.ray_k8s import node, render
from mallam.ray_k8s.objects import RAY_VERSION
from mallam.ray_k8s.syntax import merged

from .cluster import ROOT, objects_in, write_run

READY_MADE = {"mallam-5b": ["mallam-5b"], "mallam-1.1b-3b": ["mallam-1.1b", "mallam-3b"]}
AWKWARD_TEXTS = [
    *("y", "no", "1e3", "0o7", "0x1F", "1_000", "12:30", "2026-01-01", "~", "null", "", " lead", "trail ", "a:"),
    *("$(RAY_AUTH_TOKEN)", "$$", "`id`; $HOME", "a: b # c", "x\n---\nkind: Secret\n", "\ttab\t# x", "'\"\\"),
    *("جاوي தமிழ் 中文", "a\u2028b\x85c\x1b[0m", "*anchor", "{{ x }}", "<<", "="),
]
EVERYTHING = {
    "image": "example.org/team/mallam:1",
    "pull_secrets": ["registry"],
    "secrets": ["wandb"],
    "token_secret": "our-token",
    "spot_label": "example.org/cheap=yes",
    "env": {"NCCL_IB_HCA": "mlx5", "NCCL_CROSS_NIC": 1},
    "patch": {"metadata": {"annotations": {"team": "bahasa"}}},
    "data_workers": {"pods": 3},
    "workers": {
        "max_pods": 5,
        "rdma": {"rdma/ib": 8},
        "efa": 4,
        "node_selector": {"pool": "a100"},
        "patch": {"spec": {"containers": [{"name": "mallam", "env": [{"name": "NCCL_DEBUG", "value": "INFO"}]}]}},
    },
}


def templates(value):
    """Every pod template, wherever it stands."""
    if isinstance(value, dict) and "containers" in value.get("spec", {}):
        return [value]
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [template for child in children for template in templates(child)]


def rendered(tmp_path, **values):
    render(write_run(tmp_path / "configs", **values), tmp_path / "out")
    return objects_in(tmp_path / "out")


def pod(objects, role):
    (found,) = [t for t in templates(objects) if t["metadata"]["labels"]["mallam/role"] == role]
    return found["spec"]


def variables(spec):
    return {item["name"]: item.get("value", item.get("valueFrom")) for item in spec["containers"][0]["env"]}


def run_text(objects):
    (config_map,) = [obj for obj in objects if obj["kind"] == "ConfigMap"]
    return config_map["data"]["run.yaml"]


@pytest.mark.parametrize("folder", READY_MADE)
def test_the_ready_made_folders_are_what_render_gives(tmp_path, folder):
    render([ROOT / "configs" / f"{name}.yaml" for name in READY_MADE[folder]], tmp_path)
    committed = {path.name: path.read_text() for path in (ROOT / "ray_k8s/kustomize" / folder).iterdir()}
    assert committed == {path.name: path.read_text() for path in tmp_path.iterdir()}, "run `make kustomize`"


@pytest.mark.parametrize("folder", READY_MADE)
def test_the_ready_made_runs_load_and_ask_for_forty_gpus(tmp_path, folder):
    ranks = 0
    for obj in objects_in(ROOT / "ray_k8s/kustomize" / folder):
        if obj["kind"] == "ConfigMap":
            (tmp_path / "run.yaml").write_text(obj["data"]["run.yaml"])
            ranks += load_config(tmp_path / "run.yaml").train.workers.max
    assert ranks == 40


@pytest.mark.parametrize("name", ["mallam-1.1b", "mallam-3b", "mallam-5b"])
def test_the_cluster_gets_the_same_settings_as_the_run_file(tmp_path, name):
    file = ROOT / "configs" / f"{name}.yaml"
    places = render(file, tmp_path / "out")
    (tmp_path / "run.yaml").write_text(run_text(objects_in(tmp_path / "out")))
    skipped = {"k8s": True, "executor": True, "train": {"device"}}
    expected = load_config(file).model_dump_json(exclude=skipped)
    for here, there in places.items():
        expected = expected.replace(f'"{here}"', f'"{there}"')
    assert load_config(tmp_path / "run.yaml").model_dump_json(exclude=skipped) == expected


def test_only_the_users_keys_are_written_and_every_path_is_on_a_volume(tmp_path):
    own_mount = {"name": "mallam", "volumeMounts": [{"name": "models", "mountPath": "/models"}]}
    objects = rendered(
        tmp_path,
        data_dir="../corpus",
        sources={"code": "code", "news": {"path": "*.jsonl", "profile": "forum"}, "set": {"dataset": "./set"}},
        clean={"functions": ["rules.py:keep"]},
        eval={"tasks": ["/home/aisyah/task.jsonl", "/mnt/mallam/task.jsonl", "/models/task.jsonl"]},
        ray={"address": "laptop:6379"},
        k8s={"patch": {"spec": {"containers": [own_mount]}}},
    )
    values = yaml.safe_load(run_text(objects))
    assert values == {
        "run_dir": "/mnt/mallam/configs/runs/run",
        "data_dir": "/mnt/mallam/corpus",
        "sources": {
            "code": {"path": ["/mnt/mallam/configs/code"]},
            "news": {"path": ["/mnt/mallam/configs/*.jsonl"], "profile": "forum"},
            "set": {"dataset": "/mnt/mallam/configs/set"},
        },
        "clean": {"functions": ["/mnt/mallam/configs/rules.py:keep"]},
        "eval": {"tasks": ["/mnt/mallam/home/aisyah/task.jsonl", "/mnt/mallam/task.jsonl", "/models/task.jsonl"]},
        "train": {"device": "gpu"},
    }


@pytest.mark.parametrize("kuberay", [False, True])
def test_it_is_closed_by_default(tmp_path, kuberay):
    objects = rendered(tmp_path, k8s={"kuberay": kuberay})
    for template in templates(objects):
        spec, role = template["spec"], template["metadata"]["labels"]["mallam/role"]
        assert spec["securityContext"]["runAsNonRoot"]
        assert spec["automountServiceAccountToken"] == ("serviceAccountName" in spec and role != "worker")
        assert spec["containers"][0].get("command", ["mallam"])[0] == "mallam"
    assert all(obj["spec"]["clusterIP"] == "None" for obj in objects if obj["kind"] == "Service")
    assert not any("data" in obj or "stringData" in obj for obj in objects if obj["kind"] == "Secret")
    (policy,) = [obj["spec"] for obj in objects if obj["kind"] == "NetworkPolicy"]
    assert policy["ingress"][0] == {"from": [{"podSelector": policy["podSelector"]}]}
    assert all(t["metadata"]["labels"]["mallam/cluster"] == "mallam" for t in templates(objects))


def test_ray_nodes_have_the_token_shared_memory_and_time_to_save(tmp_path):
    objects = rendered(tmp_path, k8s={"grace_s": 100})
    for role in ("head", "worker", "driver"):
        spec = pod(objects, role)
        assert variables(spec)["RAY_AUTH_MODE"] == "token"
        assert variables(spec)["RAY_AUTH_TOKEN"] == {"secretKeyRef": {"name": "mallam-token", "key": "auth_token"}}
        assert [v["emptyDir"]["medium"] for v in spec["volumes"] if v["name"] == "shm"] == ["Memory"]
        assert [t["tolerationSeconds"] for t in spec["tolerations"] if t["effect"] == "NoExecute"] == [30, 30]
        assert ("nvidia.com/gpu" in spec["containers"][0]["resources"]["limits"]) == (role == "worker")
    worker = pod(objects, "worker")
    assert (
        90 <= int(variables(worker)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < worker["terminationGracePeriodSeconds"]
    )


@pytest.mark.parametrize("kuberay", [False, True])
def test_devices_variables_secrets_and_patches_reach_the_workers(tmp_path, kuberay):
    objects = rendered(tmp_path, k8s=EVERYTHING | {"kuberay": kuberay})
    spec = pod(objects, "worker")
    container = spec["containers"][0]
    devices = {"nvidia.com/gpu": "8", "rdma/ib": "8", "vpc.amazonaws.com/efa": "4"}
    assert devices.items() <= container["resources"]["limits"].items()
    assert {"NCCL_CROSS_NIC": "1", "NCCL_DEBUG": "INFO", "FI_PROVIDER": "efa"}.items() <= variables(spec).items()
    assert {"secretRef": {"name": "wandb"}} in container["envFrom"]
    assert spec["nodeSelector"] == {"pool": "a100"} and "check-gpus" in container["readinessProbe"]["exec"]["command"]
    assert "example.org/cheap" in [toleration["key"] for toleration in spec["tolerations"]]
    assert all(template["metadata"]["annotations"]["team"] == "bahasa" for template in templates(objects))
    assert yaml.safe_load(run_text(objects))["train"]["workers"] == {"min": 1, "max": 40}


@pytest.mark.parametrize("spot", [True, False])
def test_karpenter_may_evict_spot_workers_so_that_they_get_their_notice(tmp_path, spot):
    pods = templates(rendered(tmp_path, k8s={"profile": "karpenter", "spot": spot}))
    marked = [t["metadata"] for t in pods if "karpenter.sh/do-not-disrupt" in t["metadata"].get("annotations", {})]
    assert {each["labels"]["mallam/role"] for each in marked} == {"head", "driver", *([] if spot else ["worker"])}


@pytest.mark.parametrize("kuberay", [False, True])
def test_a_worker_starts_only_where_cuda_works_and_memory_can_be_locked(tmp_path, cli, monkeypatch, kuberay):
    spec = pod(rendered(tmp_path, k8s=EVERYTHING | {"kuberay": kuberay}), "worker")
    (check,), worker = spec["initContainers"], spec["containers"][0]
    assert all(check[key] == worker[key] for key in ("resources", "env", "volumeMounts"))
    command = [*check["command"][1:], *check["args"]]
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
    assert "LimitMEMLOCK=infinity" in cli(*command, status=2).stderr
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(node, "probe_cuda", lambda: [80] * 7)
    assert "only 7 of" in cli(*command, status=2).stderr
    monkeypatch.setattr(node, "probe_cuda", lambda: [80] * 8)
    cli(*command)


def test_a_volume_that_belongs_to_root_is_named(tmp_path, monkeypatch):
    node.check_volume(tmp_path / "run")
    monkeypatch.setattr(node.tempfile, "TemporaryFile", Mock(side_effect=PermissionError))
    with pytest.raises(UserError, match="may not write to"):
        node.check_volume(tmp_path / "run")


@pytest.mark.parametrize(("workers", "replicas"), [([8, 40], [1, 1, 5]), (16, [2, 2, 2])])
def test_a_ray_job_starts_with_the_fewest_workers_and_does_not_wait_for_ever(tmp_path, workers, replicas):
    objects = rendered(tmp_path, k8s={"kuberay": True}, train={"workers": workers, "recovery": {"wait_minutes": 10}})
    (spec,) = [obj["spec"] for obj in objects if obj["kind"] == "RayJob"]
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    assert [group[key] for key in ("replicas", "minReplicas", "maxReplicas")] == replicas
    assert spec["rayClusterSpec"].get("enableInTreeAutoscaling", False) == (workers == [8, 40])
    assert spec["preRunningDeadlineSeconds"] == 2400


def test_a_changed_run_makes_a_new_job_and_touches_nothing_shared(tmp_path):
    before, after = rendered(tmp_path, seed=1), rendered(tmp_path, seed=2, train={"workers": 16})
    changed = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
    same_name = {old["kind"]: old["metadata"]["name"] == new["metadata"]["name"] for old, new in changed}
    assert same_name == {"ConfigMap": True, "Job": False}


@pytest.mark.parametrize("name", ["Larian Pertama; rm -rf $(x)", "جاوي", "5b", "-" * 80, "é" * 100])
def test_any_run_folder_gives_valid_names(tmp_path, name):
    (job,) = [obj for obj in rendered(tmp_path, run_dir=name) if obj["kind"] == "Job"]
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,55}[a-z0-9]", job["metadata"]["name"])


def test_config_text_stays_text(tmp_path):
    text = "\n".join(AWKWARD_TEXTS)
    (tmp_path / "in.yaml").write_text(json.dumps({"wandb": {"name": text, "project": "1e3", "entity": "no"}}))
    render(tmp_path / "in.yaml", tmp_path / "out")
    (tmp_path / "run.yaml").write_text(run_text(objects_in(tmp_path / "out")))
    assert load_config(tmp_path / "run.yaml").wandb == load_config(tmp_path / "in.yaml").wandb


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("k8s.name=My_Cluster", "k8s.name"),
        ("k8s.profile=azure", "aks"),
        ("k8s.workers.gpu=8", "gpus"),
        ("k8s.env.WANDB_API_KEY=sesame", "k8s.env.WANDB_API_KEY seems to hold a secret"),
        ("k8s.env.HTTPS_PROXY=http://me:sesame@proxy.invalid", "mallam-secrets"),
        ("k8s.patch={spec: {containers: [{name: mallam, env: [{name: HF_TOKEN, value: sesame}]}]}}", "HF_TOKEN"),
        ("k8s.workers.patch={spec: {containers: [{name: worker, env: []}]}}", "called 'mallam'"),
        ("k8s.patch={nodeSelector: {a: b}}", "`metadata` and `spec`"),
        ("k8s.patch={spec: 3}", "`metadata` and `spec`"),
        ("k8s.workers.max_pods=1", "room for 8"),
        ("k8s.workers.disk=20GB", "train.shard_cache_limit"),
        ("k8s.storage.size=1MB", "`mallam plan` counts"),
        ("train.launcher=local", "train.launcher"),
        ("train.device=cpu", "stand idle"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, cli, setting, message):
    run = write_run(tmp_path, train={"workers": 9})
    error = cli("k8s", "render", "-c", run, "--out", tmp_path / "out", "--set", setting, status=2).stderr
    assert message in error and "sesame" not in error
    assert not (tmp_path / "out").exists()


def test_runs_on_one_cluster_must_agree_on_it_and_keep_apart(tmp_path, cli):
    one, out = write_run(tmp_path, "one", run_dir="r"), ("--out", tmp_path / "out")
    other = write_run(tmp_path, "other", k8s={"profile": "gke"})
    assert "k8s.profile" in cli("k8s", "render", "-c", one, "-c", other, *out, status=2).stderr
    other = write_run(tmp_path, "other", run_dir="r")
    assert "same run_dir" in cli("k8s", "render", "-c", one, "-c", other, *out, status=2).stderr


def test_render_replaces_its_own_files_only(tmp_path, cli):
    run = write_run(tmp_path)
    assert "/mnt/mallam/" in cli("k8s", "render", "-c", run, "--out", tmp_path).stdout
    render(run, tmp_path, ["k8s.doctor.enabled=false"])
    assert run.exists() and not (tmp_path / "4-doctor.yaml").exists()
    (tmp_path / "kustomization.yaml").write_text("resources: [mine.yaml]\n")
    assert "was not written by render" in cli("k8s", "render", "-c", run, "--out", tmp_path, status=2).stderr


def test_patches_merge_by_name_append_the_rest_and_delete_with_null():
    base = {"env": [{"name": "A", "value": "1"}], "args": ["a"], "tolerations": [{"key": "k", "effect": "X"}], "x": 1}
    patch = {
        "env": [{"name": "A", "value": "2"}, {"name": "B"}],
        "args": ["b"],
        "tolerations": [{"key": "k", "effect": "Y"}],
        "x": None,
    }
    assert merged(base, patch) == {
        "env": [{"name": "A", "value": "2"}, {"name": "B"}],
        "args": ["b"],
        "tolerations": [{"key": "k", "effect": "X"}, {"key": "k", "effect": "Y"}],
    }


def test_the_ray_job_names_the_ray_that_the_image_holds():
    assert f"ray=={RAY_VERSION}" in (ROOT / "constraints.txt").read_text().split()
