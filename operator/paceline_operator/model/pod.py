"""What the operator keeps of a worker's pod."""

import re
from dataclasses import dataclass

from paceline_core.api import KIND
from paceline_core.contract import gang, kueue
from paceline_core.contract.worker import Outcome, Summary, parse_summary
from paceline_core.pods import Json, trainer_in
from paceline_core.times import parse_time

DEVICE_REFUSAL = "UnexpectedAdmissionError"
"""A kubelet's reason when it cannot give a pod the devices that the node offers."""
# The reasons for which a container waits when all is well.
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
# torchrun exits with 1 whatever its processes did, and ends its log with their codes.
_UNDER_TORCHRUN = re.compile(
    r"Root Cause \(first observed failure\):.*?exitcode *: (-?[0-9]{1,3})\b", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class Exit:
    code: int
    reason: str
    time: float
    message: str
    summary: Summary | None = None
    container: str | None = None
    """Named only if it is not the trainer."""

    @property
    def script_code(self) -> int:
        """The code of the process that failed first, where a launcher hides it."""
        if self.code != 1 or not (found := _UNDER_TORCHRUN.search(self.message)):
            return self.code
        code = int(found[1])
        return code if code > 0 else 128 - code


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod:
    namespace: str
    name: str
    uid: str
    job_uid: str
    attempt: int
    index: int
    trainer: str = gang.TRAINER
    """The container's name."""
    generation: int = 0
    """Above 0 for a newcomer."""
    in_place: bool = False
    """It was told that single workers are replaced."""
    gang_size: int | None = None
    """How many pods the gang was meant to have when this one was made."""
    queue: str = ""
    """The Kueue queue that its label names."""
    in_kueue: bool = False
    """Kueue has taken it, as one of a group whose size is fixed."""
    node: str | None = None
    world_size: int | None = None
    """None while the scheduler holds the pod back."""
    explanation: str = ""
    """The scheduler's: why the gang waits, or why it went where it did."""
    not_growing: str = ""
    """The scheduler's: why an elastic gang stays at its size."""
    predicted_step: float | None = None
    move_until: float | None = None
    """The scheduler asks for a successor, and would release it until then."""
    started: bool = False
    exit: Exit | None = None
    stopped: bool = False
    """All of its containers have ended."""
    has_sidecar: bool = False
    """A container beside the trainer has not ended, and the kubelet will not end it."""
    gone_by: float | None = None
    """It is being deleted, and its grace period ends then."""
    disruption: str | None = None
    with_gang: bool = False
    """The scheduler or Kueue stops it, and means the whole gang."""
    deactivated: bool = False
    """Kueue has stopped it, and would not admit its group again."""
    rejection: str | None = None
    """Why its kubelet refused to run it."""
    obstacle: tuple[str, str] | None = None
    """The reason and message of whatever keeps it from starting."""

    @property
    def outcome(self) -> Outcome | None:
        """By its summary."""
        return self.exit.summary.outcome if self.exit and self.exit.summary else None

    @property
    def title(self) -> str:
        where = f" on {self.node}" if self.node else ""
        return f"worker {self.index} (pod {self.name}{where})"


def read_pod(body: Json) -> Pod | None:
    """None for a pod that has our labels but that no TrainingJob controls."""
    metadata, status = body["metadata"], body.get("status", {})
    owners = metadata.get("ownerReferences", ())
    owner = next((o for o in owners if o["kind"] == KIND and o.get("controller")), None)
    if owner is None:
        return None
    notes = metadata.get("annotations", {})
    name = trainer_in(body)["name"]
    states = {each["name"]: each["state"] for each in status.get("containerStatuses", ())}
    trainer: Json = states.get(name, {})
    deleted = metadata.get("deletionTimestamp")
    why = _disruption(status)
    by_kueue = any(each["type"] == kueue.STOPPED for each in status.get("conditions", ()))
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        job_uid=owner["uid"],
        attempt=int(metadata["labels"][gang.ATTEMPT]),
        index=int(metadata["labels"][gang.INDEX]),
        trainer=name,
        generation=int(made) if (made := notes.get(gang.GENERATION, "")).isdecimal() else 0,
        in_place=notes.get(gang.IN_PLACE) == "true",
        gang_size=int(size) if (size := notes.get(gang.SIZE, "")).isdecimal() else None,
        queue=metadata["labels"].get(kueue.QUEUE, ""),
        in_kueue=kueue.MANAGED in metadata["labels"],
        node=body["spec"].get("nodeName"),
        world_size=int(notes[gang.WORLD_SIZE]) if gang.WORLD_SIZE in notes else None,
        explanation=notes.get(gang.PLACEMENT) or notes.get(gang.WAITING, ""),
        not_growing=notes.get(gang.NOT_GROWING, ""),
        predicted_step=_number(notes.get(gang.PREDICTED_STEP)),
        move_until=_time(notes.get(gang.MOVE_TO, "").partition("=")[2]),
        started="running" in trainer or "terminated" in trainer,
        exit=_exit(status, trainer),
        stopped=status.get("phase") in ("Succeeded", "Failed"),
        has_sidecar=any(
            each["name"] != name and "terminated" not in states.get(each["name"], ())
            for each in body["spec"]["containers"]
        ),
        gone_by=parse_time(deleted) if deleted else None,
        disruption=why and (notes.get(gang.EVICTED) or notes.get(gang.EVICTED_ALONE, why)),
        with_gang=by_kueue or gang.EVICTED in notes,
        deactivated=any(
            each["type"] == kueue.STOPPED and each.get("reason", "").startswith(kueue.DEACTIVATED)
            for each in status.get("conditions", ())
        ),
        rejection=_rejection(status),
        obstacle=_obstacle(status),
    )


def _number(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None


def _time(text: str) -> float | None:
    try:
        return parse_time(text)
    except ValueError:
        return None


def _exit(status: Json, trainer: Json) -> Exit | None:
    ended, container = trainer.get("terminated"), None
    if status.get("phase") == "Failed":
        if status.get("reason") == "Evicted":  # for its own use of storage, or else disrupted
            return Exit(137, "Evicted", 0, status.get("message", ""))
        for init in status.get("initContainerStatuses", ()) if ended is None else ():
            if init["state"].get("terminated", {}).get("exitCode"):
                ended, container = init["state"]["terminated"], init["name"]
                break
        else:
            ended = ended or {"exitCode": 1, **status}
    if ended is None:
        return None
    summary = parse_summary(ended.get("message"), ended["exitCode"])
    # A process can no longer choose its code when it learns that its last save has failed.
    has_failed = summary and summary.outcome == Outcome.FAILED and summary.error
    return Exit(
        code=ended["exitCode"] or int(bool(has_failed)),
        reason=ended.get("reason", "Error"),
        time=parse_time(ended["finishedAt"]) if ended.get("finishedAt") else 0,
        message=(summary.error or "") if summary else ended.get("message", ""),
        summary=summary,
        container=container,
    )


def _disruption(status: Json) -> str | None:
    for condition in status.get("conditions", ()):
        if (
            condition["type"] in ("DisruptionTarget", kueue.STOPPED)
            and condition["status"] == "True"
        ):
            why = str(condition.get("message") or condition.get("reason"))
            return f"Kueue stopped it: {why}" if condition["type"] == kueue.STOPPED else why
    return None


def _rejection(status: Json) -> str | None:
    """A kubelet that refuses a pod, for lack of room say, fails it before anything has run."""
    reason, message = status.get("reason", ""), status.get("message", "")
    refused = message.startswith("Pod was rejected") or reason.startswith((DEVICE_REFUSAL, "OutOf"))
    return f"{reason}: {message}" if refused and status.get("phase") == "Failed" else None


def _obstacle(status: Json) -> tuple[str, str] | None:
    for container in (
        *status.get("initContainerStatuses", ()),
        *status.get("containerStatuses", ()),
    ):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") not in (None, *_ORDINARY_WAITS):
            # The kubelet alternates between these two, which would rewrite the status each time.
            if waiting["reason"] in ("ErrImagePull", "ImagePullBackOff"):
                return "ImagePullBackOff", f"cannot pull the image {container['image']}"
            return waiting["reason"], waiting.get("message", "")
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            return "Unschedulable", condition.get("message", "")
    return None
