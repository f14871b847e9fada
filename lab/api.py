"""A blocking client for a control plane on loopback. kubectl is too slow to call in loops."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import urllib3

from lab.control_plane import ControlPlane
from lab.shell import LabError
from paceline_core.contract import gang
from paceline_core.pods import Json

_GROUPS = {
    "daemonsets": "/apis/apps/v1",
    "jobs": "/apis/batch/v1",
    "leases": "/apis/coordination.k8s.io/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "priorityclasses": "/apis/scheduling.k8s.io/v1",
    "teamquotas": "/apis/paceline.dev/v1alpha1",
    "trainingjobs": "/apis/paceline.dev/v1alpha1",
    **dict.fromkeys(
        ("deviceclasses", "resourceclaims", "resourceclaimtemplates", "resourceslices"),
        "/apis/resource.k8s.io/v1",
    ),
}
_CLUSTER_WIDE = (
    "deviceclasses",
    "namespaces",
    "nodes",
    "priorityclasses",
    "resourceslices",
    "teamquotas",
)


class RefusedError(LabError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """A `resource` is a plural, then optionally a name and a subresource: `pods/a/status`."""

    def __init__(self, plane: ControlPlane, namespace: str | None = None) -> None:
        self.plane, self.namespace = plane, namespace
        token = json.loads(plane.kubeconfig.read_text())["users"][0]["user"]["token"]
        self._headers = {"Authorization": f"Bearer {token}"}
        self._pool = urllib3.HTTPSConnectionPool(
            plane.address,
            plane.api_port,
            ca_certs=str(plane.folder / "ca.crt"),
            maxsize=16,
            timeout=120,
        )

    def get(self, resource: str, **query: str) -> Any:
        return self._request("GET", resource, query)

    def items(self, resource: str, **query: str) -> list[Json]:
        return list(self.get(resource, **query)["items"])

    def watch(self, resource: str, **query: str) -> Iterator[bytes]:
        """Events from now on, as lines of JSON that are not parsed."""
        url = self._url(resource, {**query, "watch": "true"})
        response = self._pool.urlopen("GET", url, headers=self._headers, preload_content=False)

        def lines() -> Iterator[bytes]:
            rest = b""
            try:
                for chunk in response.stream(None):
                    *whole, rest = (rest + chunk).split(b"\n")
                    yield from whole
            finally:
                response.close()

        return lines()

    def create(self, resource: str, body: Json) -> Any:
        return self._request("POST", resource, {"fieldValidation": "Strict"}, body)

    def patch(self, resource: str, body: Json) -> Any:
        return self._request("PATCH", resource, {}, body)

    def delete(self, resource: str, **query: str) -> None:
        try:
            self._request("DELETE", resource, query)
        except RefusedError as error:
            if error.status != 404:
                raise

    def add_node(
        self, name: str, *, gpus: int = 0, cpu: int = 8, labels: Json | None = None
    ) -> None:
        """A Node object with no kubelet behind it."""
        room = {"cpu": str(cpu), "memory": "64Gi", "pods": "110"}
        room |= {gang.GPU_RESOURCE: str(gpus)} if gpus else {}
        ready = [{"type": "Ready", "status": "True"}]
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
        status = {"capacity": room, "allocatable": room, "conditions": ready}
        self.create("nodes", {"metadata": metadata, "status": status})
        # Admission taints a new node, and here no node controller takes that off.
        self.patch(f"nodes/{name}", {"spec": {"taints": None}})

    def _request(
        self, method: str, resource: str, query: dict[str, str], body: Json | None = None
    ) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self._pool.urlopen(
            method,
            self._url(resource, query),
            body=None if body is None else json.dumps(body),
            headers={**self._headers, "Content-Type": kind},
        )
        answer = json.loads(response.data)
        if response.status >= 400:
            raise RefusedError(response.status, answer["message"])
        return answer

    def _url(self, resource: str, query: dict[str, str]) -> str:
        plural = resource.partition("/")[0]
        scoped = self.namespace and plural not in _CLUSTER_WIDE
        scope = f"/namespaces/{self.namespace}" if scoped else ""
        return f"{_GROUPS.get(plural, '/api/v1')}{scope}/{resource}?{urlencode(query)}"
