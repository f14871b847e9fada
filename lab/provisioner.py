"""The lab's storage provisioner: a folder for each claim, gone with the claim.

It runs from its source in the control plane's image, or as a process beside a control plane.
"""

import asyncio
import shutil
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from paceline_core.kube import ApiError, Kube, connect, path
from paceline_core.pods import Json

NAME = "paceline.dev/lab"


async def provision(kube: Kube, root: Path, claim: Json) -> None:
    """If the class waits for a pod, the volume is held to that pod's node, as a local disk is."""
    metadata, spec = claim["metadata"], claim["spec"]
    notes, folder = metadata.get("annotations", {}), root / f"pvc-{metadata['uid']}"
    if notes.get("volume.kubernetes.io/storage-provisioner") != NAME or "volumeName" in spec:
        return
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o777)
    volume = {
        "accessModes": spec["accessModes"],
        "capacity": spec["resources"]["requests"],
        "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
        "hostPath": {"path": str(folder)},
        "persistentVolumeReclaimPolicy": "Delete",
        "storageClassName": spec["storageClassName"],
    }
    if node := notes.get("volume.kubernetes.io/selected-node"):
        on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        volume["nodeAffinity"] = {
            "required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}
        }
    named = {"name": folder.name, "annotations": {"pv.kubernetes.io/provisioned-by": NAME}}
    await kube.create(path("persistentvolumes"), {"metadata": named, "spec": volume})


async def reclaim(kube: Kube, root: Path, volume: Json) -> None:
    name = volume["metadata"]["name"]
    if volume.get("status", {}).get("phase") == "Released" and (root / name).exists():
        shutil.rmtree(root / name, ignore_errors=True)
        await kube.delete(path("persistentvolumes", None, name), None)


async def follow(
    kube: Kube, root: Path, plural: str, act: Callable[[Kube, Path, Json], Awaitable[None]]
) -> None:
    """Each watch begins with all that exists, so whatever failed is tried again."""
    while True:
        with suppress(ApiError):
            async for event in kube.watch(path(plural), 300):
                if event["type"] in ("ADDED", "MODIFIED"):
                    await act(kube, root, event["object"])
        await asyncio.sleep(1)


async def serve(root: Path) -> None:
    async with connect("lab-provisioner") as kube:
        await asyncio.gather(
            follow(kube, root, "persistentvolumeclaims", provision),
            follow(kube, root, "persistentvolumes", reclaim),
        )


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1])))
