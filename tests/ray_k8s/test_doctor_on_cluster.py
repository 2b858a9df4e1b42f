"""The doctor's Deployment under its own account, with the workers' own probe and a made-up nvidia-smi."""

import json

import pytest

from .cluster import SPOT

pytestmark = pytest.mark.slow
AZURE = (
    "azure:///subscriptions/1/resourceGroups/g/providers/Microsoft.Compute/virtualMachineScaleSets/s/virtualMachines/3"
)
DEVICE_PLUGIN = {
    "metadata": {"name": "plugin"},
    "spec": {
        "selector": {"matchLabels": {"name": "nvidia-device-plugin-ds"}},
        "template": {
            "metadata": {"labels": {"name": "nvidia-device-plugin-ds"}},
            "spec": {"tolerations": [{"operator": "Exists"}], "containers": [{"name": "c", "image": "plugin"}]},
        },
    },
}


def plugins(cluster):
    pods = cluster.api.find(cluster.api.path("pods", namespace="kube-system"))
    return {pod["spec"].get("nodeName"): pod["metadata"]["uid"] for pod in pods}


def test_a_sick_node_goes_through_each_step_and_a_healthy_one_is_left_alone(cluster, cli):
    hang = f'[ -e "{cluster.folder}/$NODE_NAME.sick" ] && exec sleep 60'
    cluster.install("nvidia-smi", f'{hang}\nfor n in 1 2 3 4 5 6 7 8; do echo "GPU-$n, 81920 MiB"; done')
    cluster.kubelet.runs = {"worker", "keeper", "doctor"}
    cluster.add_node("cpu")
    for name in ("sick", "healthy"):
        cluster.add_node(name, gpus=8, spot=SPOT, provider=f"{AZURE}-{name}")
    cluster.api.create("/apis/apps/v1/namespaces/kube-system/daemonsets", DEVICE_PLUGIN)
    run = cluster.run_file(k8s={"doctor": {"patience_s": 3, "check_timeout_s": 2}})
    cluster.apply(run)
    cluster.kubectl("scale", "deployment/mallam-doctor", "--replicas=0")
    cluster.kubectl("annotate", "jobs", "--all", "mallam/wants-workers=16")
    cluster.until(lambda: cluster.nodes_of("worker") == ["healthy", "sick"])
    before = cluster.until(lambda: {"sick", "healthy"} <= (found := plugins(cluster)).keys() and found)
    (well,) = [pod for pod in cluster.find("pods", "mallam/role=worker") if pod["spec"]["nodeName"] == "healthy"]
    healthy_node = cluster.api.get(cluster.api.path("nodes", "healthy"))

    def plan():
        printed = cli("k8s", "doctor", "-c", run, "--kubeconfig", cluster.plane.kubeconfig)
        return printed.stdout + printed.stderr

    cluster.until(lambda: "healthy runs no termination handler" in plan())
    labels = {"name": "handler"}
    template = DEVICE_PLUGIN["spec"]["template"] | {"metadata": {"labels": labels}}
    handler = {"selector": {"matchLabels": labels}, "template": template}
    daemon_sets = f"/apis/apps/v1/namespaces/{cluster.namespace}/daemonsets"
    cluster.api.create(daemon_sets, {"metadata": {"name": "aks-node-termination-handler"}, "spec": handler})
    cluster.until(lambda: len(cluster.find("pods", "name=handler")) == 3 and "termination handler" not in plan())
    assert "None of the 2 GPU nodes" in plan()
    (cluster.folder / "sick.sick").touch()
    cluster.until(lambda: "With --act the doctor would restart its device plugin" in plan())
    assert plugins(cluster) == before and cluster.reasons("mallam-doctor") == []
    assert "mallam/doctor" not in json.dumps(cluster.find("nodes"))

    cluster.kubectl("scale", "deployment/mallam-doctor", "--replicas=1")
    cluster.until(lambda: plugins(cluster).get("sick") not in (None, before["sick"]))
    cluster.until(lambda: "NodeDeleted" in cluster.reasons("mallam-doctor"))
    events = cluster.events("mallam-doctor")
    assert [event["reason"] for event in events] == [
        "DevicePluginRestarted",
        "NodeCordoned",
        "NodeDraining",
        "NodeDeleted",
    ]
    assert {event["involvedObject"]["name"] for event in events} == {"sick"}
    assert "az aks nodepool delete-machines" in events[-1]["message"]
    assert [node["metadata"]["name"] for node in cluster.find("nodes")] == ["cpu", "healthy"]

    cluster.add_node("replacement", gpus=8, spot=SPOT)
    cluster.until(lambda: cluster.nodes_of("worker") == ["healthy", "replacement"])
    assert cluster.api.get(cluster.api.path("nodes", "healthy")) == healthy_node
    assert plugins(cluster)["healthy"] == before["healthy"]
    assert well["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in cluster.find("pods")]
