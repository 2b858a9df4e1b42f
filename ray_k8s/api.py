"""The Kubernetes API as plain JSON. The official client finds the credentials and sends the requests."""

import json
import os
import time
from datetime import UTC, datetime

from mallam.console import say, warn
from mallam.errors import RunError, UserError

from .names import Object

_TIMEOUT_S = 20


class ApiError(RunError):
    """The API server refused a request (`status` is its code) or could not be reached (`status` is 0)."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """One namespace of one cluster, found through `kubeconfig`, else `$KUBECONFIG`, the pod or `~/.kube`."""

    def __init__(self, namespace: str, kubeconfig: str | None = None, context: str | None = None) -> None:
        from kubernetes import client, config

        self.namespace = namespace
        self._settings = client.Configuration()
        kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
        try:
            if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(self._settings)
            else:
                config.load_kube_config(kubeconfig, context, self._settings, persist_config=False)
        except config.ConfigException as error:
            place = kubeconfig or "~/.kube/config"
            raise UserError(f"No cluster in {place}: {error} Pass --kubeconfig and --context.") from error
        self._settings.retries = False  # each caller knows whether its request can be repeated
        self._client = client.ApiClient(self._settings)

    def path(self, resource: str, name: str = "", namespace: str | None = None) -> str:
        """The address of a collection or an object. The namespace "" means all of them, or none."""
        root = {"jobs": "/apis/batch/v1", "statefulsets": "/apis/apps/v1"}.get(resource, "/api/v1")
        namespace = self.namespace if namespace is None else namespace
        scope = f"/namespaces/{namespace}" if namespace and resource != "nodes" else ""
        return f"{root}{scope}/{resource}/{name}".rstrip("/")

    def get(self, path: str) -> Object | None:
        return self._unless_absent("GET", path)

    def find(self, path: str, labels: str = "", fields: str = "") -> list[Object]:
        return list(self._request("GET", path, labelSelector=labels, fieldSelector=fields)["items"])

    def create(self, path: str, body: Object) -> Object:
        return self._request("POST", path, body)

    def patch(self, path: str, body: Object) -> None:
        self._request("PATCH", path, body)

    def delete(self, path: str, uid: str, **options: object) -> None:
        """Delete the object that was seen, never a newer one of the same name."""
        self._unless_absent("DELETE", path, {"preconditions": {"uid": uid}, **options})

    def event(self, component: str, about: Object, reason: str, message: str, warning: bool = False) -> None:
        """Print the message and record it as an Event on `about` (kind, name, uid)."""
        (warn if warning else say)(message)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"name": f"{about['name'][:200].rstrip('.-')}.{time.time_ns():x}"},
            "involvedObject": about | {"namespace": self.namespace},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": component},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        try:
            self.create(self.path("events"), event)
        except ApiError as error:
            warn(f"That was not recorded as an Event: {error}")

    def _unless_absent(self, method: str, path: str, body: Object | None = None) -> Object | None:
        try:
            return self._request(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _request(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        request = self._client.param_serialize(
            method, path, query_params=query, header_params=headers, body=body, auth_settings=["BearerToken"]
        )
        try:
            reply = self._client.call_api(*request, _request_timeout=_TIMEOUT_S)
            content = reply.read()
        except (HTTPError, ApiException) as error:
            raise ApiError(f"Cannot reach the Kubernetes API at {self._settings.host}: {error}") from error
        if reply.status >= 300:
            raise ApiError(f"Kubernetes refused {method} {path}: {_explanation(content)}", reply.status)
        return dict(json.loads(content))


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _explanation(reply: bytes) -> str:
    try:
        return str(json.loads(reply)["message"])
    except (ValueError, KeyError):
        return reply[:200].decode(errors="replace")
