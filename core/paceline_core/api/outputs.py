"""Where a job keeps its checkpoints and its outputs. The operator and the command must agree."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from paceline_core.pods import Json

LABEL, VERSION = "paceline.dev/outputs", "v1"
"""On a claim that was made for a job. It has the label of an index too if it is one worker's."""

ACCESS_MODE = "paceline.dev/access-mode"
"""An annotation on a StorageClass: `ReadWriteMany` if several nodes can mount its volumes."""

DEFAULT_SIZE = "50Gi"
SHARED = "ReadWriteMany"

_OWN_CLAIM = re.compile(r".+-outputs-[0-9a-f]{8}")
_READER, _HOSTNAME = "paceline.dev/reads", "kubernetes.io/hostname"
# Kubernetes does not say which modes a class serves. With others, each worker gets a volume.
_FILE_SYSTEMS = re.compile(r"\b(nfs|efs|cephfs|filestore|glusterfs|juicefs|beegfs|weka)\b|^file\.")


class Place(NamedTuple):
    claim: str
    folder: str
    """Of the checkpoints, within the claim."""

    @property
    def outputs_folder(self) -> str:
        """Beside the checkpoints, since a script may take whatever is among those for its own."""
        return f"{posixpath.normpath(self.folder)}.outputs"

    def outputs_of(self, attempt: int) -> str:
        """Where each worker has a claim. A rank that alone found a checkpoint would stray."""
        return self.outputs_folder + f"-attempt-{attempt}" * (attempt > 0)

    def of_worker(self, index: int) -> "Place":
        """Where each worker has a claim."""
        return self._replace(claim=f"{self.claim}-{index}") if index else self


def place_of(job: Json) -> Place | None:
    metadata, spec = job["metadata"], job["spec"]
    if checkpoint := spec.get("checkpoint"):
        return Place(checkpoint["claimName"], checkpoint.get("path") or own_folder(job))
    if spec.get("outputs"):
        return Place(f"{metadata['name']}-outputs-{metadata['uid'][:8]}", own_folder(job))
    return None


def own_folder(job: Json) -> str:
    """No other job has it, though one may have had the name. A status that names none is older."""
    metadata, status = job["metadata"], job.get("status") or {}
    if "observedGeneration" in status:
        return str(status.get("folder", metadata["name"]))
    day = metadata["creationTimestamp"][:10].replace("-", "")
    return f"{metadata['name']}-{day}-{metadata['uid'][:8]}"


def may_be_own(claim: str) -> bool:
    """Whether the name is like that of a claim which is made for a job."""
    return bool(_OWN_CLAIM.fullmatch(claim))


def is_own(claim: Json) -> bool:
    return LABEL in claim["metadata"].get("labels", {})


def is_shared(storage_class: Json) -> bool:
    if mode := storage_class["metadata"].get("annotations", {}).get(ACCESS_MODE):
        return bool(mode == SHARED)
    return bool(_FILE_SYSTEMS.search(storage_class["provisioner"]))


def is_on_one_node(spec: Json) -> bool:
    selector = spec["template"]["spec"].get("nodeSelector")
    return spec["workers"] == 1 or (isinstance(selector, dict) and _HOSTNAME in selector)


def join_readers(pod: Json, claims: Iterable[Json]) -> None:
    """Hold the pod to the node on which others read those claims that only one node can mount."""
    for claim in claims:
        if SHARED not in claim["spec"]["accessModes"]:
            mark = {f"{_READER}-{claim['metadata']['uid']}": "true"}
            pod["metadata"].setdefault("labels", {}).update(mark)
            near = pod["spec"].setdefault("affinity", {}).setdefault("podAffinity", {})
            near.setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(
                {"labelSelector": {"matchLabels": mark}, "topologyKey": _HOSTNAME}
            )
