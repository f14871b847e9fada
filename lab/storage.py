"""The lab's storage classes, and the pod that serves them."""

import inspect
import json
from collections.abc import Sequence

from lab import images, provisioner
from lab.shape import SYSTEM, SYSTEM_TAINT
from paceline_core.api import outputs
from paceline_core.pods import Json

DEFAULT = "storageclass.kubernetes.io/is-default-class"
_NAME, _NAMESPACE, _FOLDER = "lab-provisioner", "kube-system", "/var/lib/shared/.volumes"


def classes() -> list[Json]:
    """`shared`, the default, is like a file server, and `local` like a node's own disk."""
    kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}
    kind["provisioner"] = provisioner.NAME
    notes = {DEFAULT: "true", outputs.ACCESS_MODE: outputs.SHARED}
    return [
        {**kind, "metadata": {"name": "shared", "annotations": notes}},
        {**kind, "metadata": {"name": "local"}, "volumeBindingMode": "WaitForFirstConsumer"},
    ]


def provisioning() -> list[Json]:
    named, labels = {"name": _NAME, "namespace": _NAMESPACE}, {"app": _NAME}
    container = {
        "name": "provisioner",
        "image": images.TARGETS["control-plane"],
        "command": ["python", "-c", inspect.getsource(provisioner), _FOLDER],
        "securityContext": {"runAsUser": 0},  # to delete what any user wrote
        "volumeMounts": [{"name": "volumes", "mountPath": _FOLDER}],
    }
    pod = {
        "containers": [container],
        "volumes": [
            {"name": "volumes", "hostPath": {"path": _FOLDER, "type": "DirectoryOrCreate"}}
        ],
        "serviceAccountName": _NAME,
        "nodeSelector": {"kubernetes.io/hostname": SYSTEM},
        "tolerations": [{"key": SYSTEM_TAINT, "operator": "Exists"}],
    }
    template = {"metadata": {"labels": labels}, "spec": pod}
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": named},
        {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": _NAME},
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": "ClusterRole",
                "name": "system:persistent-volume-provisioner",
            },
            "subjects": [{"kind": "ServiceAccount", **named}],
        },
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": named,
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        },
    ]


def as_list(objects: Sequence[Json]) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
