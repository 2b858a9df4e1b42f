"""Who may do what. The head and the workers, which run any code that Ray is sent, may do nothing."""

from mallam.config.k8s import K8sConfig

from . import names
from .names import Object
from .objects import labelled

_RBAC = "rbac.authorization.k8s.io"


def network_policy(k8s: K8sConfig) -> Object:
    ours = {"matchLabels": {names.CLUSTER_LABEL: k8s.name}}
    ingress: list[Object] = [{"from": [{"podSelector": ours}]}]
    if k8s.kuberay:
        operator = {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}}
        ingress.append({"from": [{"namespaceSelector": {}, "podSelector": operator}], "ports": [{"port": 8265}]})
    spec = {"podSelector": ours, "policyTypes": ["Ingress"], "ingress": ingress}
    return labelled(k8s, "networking.k8s.io/v1", "NetworkPolicy", k8s.name, spec=spec)


def driver_rights(k8s: K8sConfig) -> list[Object]:
    rules = [_rule("batch", "jobs", "list patch delete"), _rule("", "events", "create")]
    return _account(k8s, names.DRIVER, rules)


def keeper_rights(k8s: K8sConfig) -> list[Object]:
    scaled = [names.name_of(k8s.name, role) for role in (names.WORKER, names.DATA_WORKER)]
    rules = [
        _rule("apps", "statefulsets/scale", "get patch", *scaled),
        _rule("batch", "jobs", "list patch"),
        _rule("", "pods", "list delete"),
        _rule("", "pods/status", "patch"),
        _rule("", "serviceaccounts", "get", names.worker_account(k8s.name)),
        _rule("", "serviceaccounts", "create"),
        _rule("", "events", "create"),
    ]
    if k8s.token_secret is None:
        rules.append(_rule("", "secrets", "get patch", names.token_secret(k8s.name)))
    return _account(k8s, names.KEEPER, rules)


def doctor_rights(k8s: K8sConfig) -> list[Object]:
    """Nodes belong to no namespace, and a drain evicts from all of them."""
    rules = [
        _rule("", "nodes", "list patch delete"),
        _rule("", "pods", "list"),
        _rule("", "pods/eviction", "create"),
    ]
    everywhere = _grant(k8s, names.DOCTOR, "ClusterRole", f"{k8s.namespace}:{k8s.name}-doctor", rules)
    for obj in everywhere:
        del obj["metadata"]["namespace"]
    return [*_account(k8s, names.DOCTOR, [_rule("", "events", "create list")]), *everywhere]


def _account(k8s: K8sConfig, role: str, rules: list[Object]) -> list[Object]:
    name = names.name_of(k8s.name, role)
    return [labelled(k8s, "v1", "ServiceAccount", name), *_grant(k8s, role, "Role", name, rules)]


def _grant(k8s: K8sConfig, role: str, kind: str, name: str, rules: list[Object]) -> list[Object]:
    subject = {"kind": "ServiceAccount", "name": names.name_of(k8s.name, role), "namespace": k8s.namespace}
    reference = {"apiGroup": _RBAC, "kind": kind, "name": name}
    return [
        labelled(k8s, f"{_RBAC}/v1", kind, name, rules=rules),
        labelled(k8s, f"{_RBAC}/v1", f"{kind}Binding", name, subjects=[subject], roleRef=reference),
    ]


def _rule(group: str, resource: str, verbs: str, *only: str) -> Object:
    rule = {"apiGroups": [group], "resources": [resource], "verbs": verbs.split()}
    return rule | ({"resourceNames": list(only)} if only else {})
