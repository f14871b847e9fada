"""Why a pod does not start, where the kubelet says so only in Events."""

import re
from collections.abc import Sequence

from paceline_core.pods import Json

NODE_REASONS = ("FailedCreatePodSandBox", "FailedCreatePodContainer", "NetworkNotReady")
"""Those that have nothing to do with the pod's volumes or images."""
_BLOCKING = (
    *NODE_REASONS,
    "FailedAttachVolume",
    "FailedMapVolume",
    "FailedMount",
    "FailedPrepareDynamicResources",
)
# Each shows that the kubelet has got further, or is still at work on a large volume.
_PROGRESS = ("Pulling", "Pulled", "Created", "Started", "VolumePermissionChangeInProgress")
# The kubelet's own time-out, which follows the event that has the cause.
_VAGUE = "Unable to attach or mount volumes"
_MISSING = re.compile(r'\b(configmap|secret) "([a-z0-9][-a-z0-9.]{0,252})" not found')


def from_events(events: Sequence[Json]) -> tuple[str, str] | None:
    """The reason and message of what blocks the one pod that these events are about."""
    if any(event.get("reason") in _PROGRESS for event in events):
        return None
    blocking = [
        (not message.startswith(_VAGUE), event.get("lastTimestamp") or "", event["reason"], message)
        for event in events
        if event.get("reason") in _BLOCKING and (message := event.get("message", ""))
    ]
    return max(blocking)[2:] if blocking else None


def missing_object(message: str) -> tuple[str, str] | None:
    """The kind and name of the ConfigMap or Secret that a kubelet's message says is not there."""
    if not (found := _MISSING.search(message)):
        return None
    return "ConfigMap" if found[1] == "configmap" else "Secret", found[2]
