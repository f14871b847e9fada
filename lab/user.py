"""Works in a namespace of the lab as a user would, through kubectl."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import images, jobs
from lab.cluster import Lab
from lab.paths import NAMESPACE
from lab.shell import LabError, wait_until
from paceline_core.api import suspects
from paceline_core.pods import Json

CLAIM = "saves"


@dataclass(frozen=True)
class User:
    lab: Lab
    namespace: str

    def kubectl(self, *arguments: str | Path, stdin: str | None = None) -> str:
        return self.lab.run("kubectl", f"--namespace={self.namespace}", *arguments, stdin=stdin)

    def get(self, *arguments: str) -> Any:
        return self.lab.get(f"--namespace={self.namespace}", *arguments)

    def create(self, version: str, kind: str, name: str, /, **fields: Any) -> None:
        body = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("apply", "--filename=-", stdin=json.dumps(body))

    def apply(
        self,
        name: str,
        command: list[str],
        workers: int = 2,
        trainer: Json | None = None,
        pod: Json | None = None,
        **spec: Any,
    ) -> None:
        trainer = {"image": images.TARGETS["train"], "command": command, **(trainer or {})}
        job = jobs.manifest(name, workers, trainer, pod, **spec)
        self.kubectl("apply", "--filename=-", stdin=json.dumps(job))

    def wait(self, name: str, kind: str, status: str = "True", *, saying: str = "") -> Any:
        """Return the job once it has this condition."""
        job: Json = {}

        def reached() -> bool:
            job.update(self.get("trainingjob", name))
            found = jobs.condition(job, kind)
            if found.get("status") == status and saying in found["message"]:
                return True
            if jobs.has_ended(job):
                raise LabError("the job has ended otherwise")
            return False

        try:
            wait_until(reached, f"{kind}={status}", timeout=300, every=1)
        except LabError as error:
            raise LabError(f"{error}: {job.get('status')}") from None
        return job

    def logs(self, job: Json, index: int = 0) -> str:
        return self.kubectl("logs", jobs.workers(job)[index]["pod"])

    def add_claim(self) -> Path:
        """Make the claim `saves` unless it exists, and return where this machine sees its files."""
        folder = self.lab.add_claim(self.namespace, CLAIM)
        self.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", f"pvc/{CLAIM}", "--timeout=1m")
        return folder

    def add_priority_class(self) -> str:
        self.create("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=100)
        return "urgent"


@contextmanager
def new_user(lab: Lab) -> Iterator[User]:
    user = User(lab, f"t{uuid.uuid4().hex[:8]}")
    lab.run("kubectl", "create", "namespace", user.namespace)
    try:
        wait_until(lambda: user.get("serviceaccounts")["items"], "the default ServiceAccount")
        yield user
    finally:
        user.kubectl("delete", "trainingjobs", "--all", "--cascade=foreground")
        doomed = [f"{kind}/{user.namespace}" for kind in ("namespace", "persistentvolume")]
        # What one user's faults say against a node must not steer the next user's jobs.
        doomed += [f"configmap/{suspects.CONFIG_MAP}", f"--namespace={NAMESPACE}"]
        lab.run("kubectl", "delete", *doomed, "--wait=false", "--ignore-not-found")
