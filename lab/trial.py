"""A checkpointing job on the lab, to aim faults at and to judge afterwards."""

import json
import math
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from lab import jobs
from lab.shape import STANDARD
from lab.shell import LabError, run, wait_until
from lab.user import CLAIM, User
from paceline_core.contract import env
from paceline_core.pods import Json

NAME = "trial"
_SCRIPT = Path(__file__).with_name("trial_script.py")
_OWNED = "pods,services,configmaps,secrets,networkpolicies"


class Trial:
    def __init__(
        self, user: User, pod: Json | None = None, *, in_place: bool = False, **spec: Any
    ) -> None:
        """Returns once the job trains. Unless it is `in_place`, every change restarts it."""
        self.user, self.lab, self.in_place = user, user.lab, in_place
        self.folder = user.add_claim()
        (self.folder / "steps").touch()
        (self.folder / "steps").chmod(0o666)
        command = ["python", "-c", _SCRIPT.read_text(), "/paceline/checkpoints"]
        # A start on the slowest node takes half a minute, and shows nothing more.
        quick = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["slow"]}
        terms = {"nodeSelectorTerms": [{"matchExpressions": [quick]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
        spec = {"workload": {"gradientSize": "1Ki"}, "checkpoint": {"claimName": CLAIM}} | spec
        spec = {"runPolicy": {"backoffLimit": 10}} | spec
        trainer = most_of_a_node(user) | spec.pop("trainer", {})
        node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
        restarts = [] if in_place else [{"name": env.IN_PLACE, "value": "0"}]
        trainer["env"] = [*trainer.get("env", ()), node, *restarts]
        user.apply(NAME, command, 2, trainer, {"affinity": affinity, **(pod or {})}, **spec)
        self.next_step(0, 0)

    def job(self) -> Any:
        return self.user.get("trainingjob", NAME)

    def attempt(self) -> int:
        return int(self.job()["status"]["attempt"]["number"])

    def worker(self, index: int) -> Json:
        return jobs.workers(self.job())[index]

    def next_step(self, after: float, attempt: int) -> float:
        """Wait for a step after this time, by this attempt or a later one. Return its time."""

        def times() -> list[float]:
            return [at for by, at, _ in self._steps() if by >= attempt and at > after]

        try:
            wait_until(times, f"a step of attempt {attempt}", timeout=300)
        except LabError as error:
            raise LabError(f"{error}: {self.job().get('status')}") from None
        return times()[0]

    def steps_lost(self, attempt: int) -> int:
        """How many of the steps up to this attempt's end a later one had to do again."""
        steps = self._steps()
        reached = [number for by, _, number in steps if by <= attempt][-1]
        resumed = next((number - 1 for by, _, number in steps if by > attempt), reached)
        return max(0, reached - resumed)

    def set_policy(self, **fields: Any) -> None:
        patch = json.dumps({"spec": {"runPolicy": fields}})
        self.user.kubectl("patch", "trainingjob", NAME, "--type=merge", f"--patch={patch}")

    def settle(self) -> None:
        """Until the status shows the gang that trains, and it has made a few steps."""
        self.user.wait(NAME, "Running")
        if self.in_place:
            self.wait_for_members(2)
        self.next_step(time.time() + 1, self.attempt())

    def wait_for_members(self, count: int, departures: int = 0) -> None:
        """Until the status shows a gang of this size that can regroup, after so many departures."""

        def reached() -> bool:
            status = self.job()["status"]
            attempt, gone = status["attempt"], status.get("departures", ())
            members = [each for each in attempt.get("workers", ()) if "presence" not in each]
            return (
                bool(attempt.get("regroups")) and len(members) == count and len(gone) >= departures
            )

        try:
            wait_until(reached, f"{count} members", timeout=300, every=1)
        except LabError as error:
            raise LabError(f"{error}: {self.job().get('status')}") from None

    def seconds_lost(self, since: float) -> float:
        """From then to the latest step, beyond what as many steps usually take."""
        steps = self._steps()
        usual = median(b[1] - a[1] for a, b in pairwise(steps))
        _, began, first = [step for step in steps if step[1] <= since][-1]
        _, ended, last = steps[-1]
        return ended - began - (last - first) * usual

    def finish(self) -> None:
        """Raise unless the job succeeds, with the parameters of one undisturbed process."""
        (self.folder / "hurry").touch()
        self.user.wait(NAME, "Succeeded")
        found = json.loads((self.folder / "parameters.json").read_text())
        if (error := math.dist(found, _undisturbed())) > 1e-9:
            raise LabError(f"the parameters are {error:.3g} away from an undisturbed run's")

    def leaks(self) -> list[str]:
        """What outlasts its use: pods once the job has ended, anything once it is deleted, and
        room that is still held for it."""
        last = {worker["pod"] for worker in jobs.workers(self.job())}
        if self.in_place:  # A worker that failed alone is kept for its log.
            failed = self.user.get("pods", "--field-selector=status.phase=Failed")["items"]
            last |= {pod["metadata"]["name"] for pod in failed}
        found = self._remaining("pods", but=last)
        self.user.kubectl("delete", "trainingjob", NAME)
        found += self._remaining(_OWNED, but={"kube-root-ca.crt"})
        try:
            fill_the_cluster(self.user)
        except LabError as error:
            found.append(f"a reservation ({error})")
        return found

    def _steps(self) -> list[tuple[int, float, int]]:
        """Each step's attempt, time and number."""
        rows = (line.split() for line in (self.folder / "steps").read_text().split("\n")[:-1])
        return [(int(by), float(at), int(number)) for by, at, number in rows]

    def _remaining(self, kinds: str, but: set[str]) -> list[str]:
        def names() -> list[str]:
            items = self.user.get(kinds)["items"]
            return [
                each["metadata"]["name"] for each in items if each["metadata"]["name"] not in but
            ]

        with suppress(LabError):
            wait_until(lambda: not names(), "the garbage collector", timeout=90, every=1)
        return names()


def most_of_a_node(user: User) -> Json:
    """Trainer settings under which a node holds one worker. The lab's nodes have no GPU to take."""
    kibibytes = int(user.get("node", "fast")["status"]["allocatable"]["memory"].removesuffix("Ki"))
    return {"resources": {"requests": {"memory": f"{kibibytes * 6 // 10}Ki"}}}


def fill_the_cluster(user: User, **pod: Any) -> None:
    """Run a gang that needs every node, to its end."""
    user.apply("filler", ["true"], len(STANDARD) - 1, most_of_a_node(user), pod)
    user.wait("filler", "Succeeded")
    user.kubectl("delete", "trainingjob", "filler")


@cache
def _undisturbed() -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "hurry").touch()
        alone = {"PYTHONSAFEPATH": "1", "CUDA_VISIBLE_DEVICES": ""}
        run(sys.executable, _SCRIPT, folder, env=alone)
        return list(json.loads((folder / "parameters.json").read_text()))
