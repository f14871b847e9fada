"""A TrainingJob as the operator reads it, and the names that it derives from one."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import orjson
from pydantic import ValidationError

from paceline_core.api import API_VERSION, KIND, outputs
from paceline_core.api.base import explain
from paceline_core.api.spec import RunPolicy, TrainingJobSpec
from paceline_core.api.status import Attempt, TrainingJobStatus
from paceline_core.api.template import PodMetadata
from paceline_core.contract import gang, kueue, submission
from paceline_core.pods import Json
from paceline_core.times import parse_time

# Annotations may hold a whole script, and the jobs of a sweep all have the same.
_POD_METADATA: WeakValueDictionary[bytes, PodMetadata] = WeakValueDictionary()
_FOR_KUEUE = kueue.QUEUE, kueue.PRIORITY_CLASS, kueue.MAX_SECONDS


class OpenSubmission(NamedTuple):
    name: str
    until: float


@dataclass(frozen=True)
class Job:
    namespace: str
    name: str
    uid: str
    generation: int
    version: str
    created: str
    deleting: bool
    status: TrainingJobStatus
    policy: RunPolicy
    digest: str
    """Differs when the spec would give other pods."""
    spec: TrainingJobSpec | None
    """None if it has a mistake that the schema could not catch."""
    mistake: str = ""
    kueue_labels: Mapping[str, str] = field(default_factory=dict)
    """Those of its own labels that its pods must carry for Kueue."""
    submission: OpenSubmission | None = None
    user: str | None = None
    own_folder: str | None = None
    place: outputs.Place | None = None
    """Of its checkpoints and outputs."""
    is_scaled: bool = False
    """Whether its spec differs from its attempt's in the number of workers alone."""

    @property
    def owns_outputs(self) -> bool:
        """They are on a claim that is deleted with it."""
        return bool(self.spec and self.spec.outputs and not self.spec.checkpoint)

    @property
    def reference(self) -> Json:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    @property
    def service_name(self) -> str:
        return f"{self._stem}-{digest(self.uid)[:6]}"

    def gang_name(self, attempt: int) -> str:
        """New for each attempt, so that a stuck pod neither blocks nor reaches the next gang."""
        return f"{self.service_name}-{attempt}"

    def pod_name(self, attempt: int, index: int, generation: int = 0) -> str:
        return f"{self.gang_name(attempt)}-{index}" + (f"-{generation}" if generation else "")

    def logs_name(self, attempt: int) -> str:
        return f"{self.gang_name(attempt)}-logs"

    @property
    def _stem(self) -> str:
        """A job's name may hold dots, start with a digit and fill a label; a host name may not."""
        return re.sub(r"^(?=\d)", "j", self.name.replace(".", "-"))[:40].rstrip("-")


def read_job(body: Json) -> Job:
    metadata, written = body["metadata"], body["spec"]
    try:
        spec, mistake = _sharing_metadata(TrainingJobSpec.model_validate(written)), ""
    except ValidationError as error:
        spec, mistake = None, "; ".join(explain(error, "spec")[:5])
    shaping = {key: value for key, value in written.items() if key != "runPolicy"}
    labels = metadata.get("labels", {})
    status = TrainingJobStatus.model_validate(body.get("status") or {})
    return Job(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        generation=metadata["generation"],
        version=metadata["resourceVersion"],
        created=metadata["creationTimestamp"],
        deleting="deletionTimestamp" in metadata,
        status=status,
        policy=RunPolicy.model_validate(written.get("runPolicy") or {}),
        # Stored in the status: a new default in the CRD must not enter it, or an upgrade would
        # restart every running job.
        digest=digest(shaping),
        spec=spec,
        mistake=mistake,
        kueue_labels={k: labels[k] for k in _FOR_KUEUE if k in labels},
        submission=read_submission(metadata),
        user=metadata.get("annotations", {}).get(gang.USER, "")[:200] or None,
        own_folder=outputs.own_folder(body),
        place=outputs.place_of(body),
        is_scaled=_is_scaled(shaping, status.attempt),
    )


def _is_scaled(shaping: Json, attempt: Attempt | None) -> bool:
    if (
        not (attempt and attempt.regroups)
        or attempt.verdict
        or attempt.spec_digest == digest(shaping)
    ):
        return False
    sizes = range(len(attempt.workers or ()), 0, -1)
    return any(digest(shaping | {"workers": size}) == attempt.spec_digest for size in sizes)


def _sharing_metadata(spec: TrainingJobSpec) -> TrainingJobSpec:
    if (own := spec.template.metadata) is None:
        return spec
    shared = _POD_METADATA.setdefault(hashlib.sha256(orjson.dumps(own.to_json())).digest(), own)
    return spec.model_copy(
        update={"template": spec.template.model_copy(update={"metadata": shared})}
    )


def read_submission(metadata: Json) -> OpenSubmission | None:
    """None too for a job whose spec someone has changed. It is theirs now."""
    try:
        until = parse_time(metadata["annotations"][submission.OPEN_UNTIL])
        found = OpenSubmission(metadata["labels"][submission.ID], until)
    except (KeyError, ValueError):
        return None
    return found if metadata["generation"] == 1 else None


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]
