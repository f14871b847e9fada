"""Writing a TrainingJob and reading its status, for the demo, tests and benchmarks."""

from typing import Any

from paceline_core.api import API_VERSION, KIND
from paceline_core.pods import Json


def manifest(
    name: str = "job",
    workers: int = 2,
    trainer: Json | None = None,
    pod: Json | None = None,
    **spec: Any,
) -> Json:
    container = {"name": "trainer", "image": "image", "command": ["python", "train.py"]}
    template = {"spec": {"containers": [container | (trainer or {})], **(pod or {})}}
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": name},
        "spec": {"workers": workers, "template": template, **spec},
    }


def condition(job: Json, kind: str) -> dict[str, str]:
    """Empty if the job does not have it."""
    conditions = job.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == kind), {})


def holds(job: Json, kind: str) -> bool:
    return condition(job, kind).get("status") == "True"


def has_ended(job: Json) -> bool:
    return holds(job, "Succeeded") or holds(job, "Failed")


def workers(job: Json) -> list[Json]:
    return list(job.get("status", {}).get("attempt", {}).get("workers", ()))
