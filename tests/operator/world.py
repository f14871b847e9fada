"""Carries out the operator's plans on plain records, with a clock that the test moves."""

from dataclasses import replace

from paceline_core.times import parse_time
from paceline_operator.model.job import read_job
from paceline_operator.model.pod import Exit, Pod
from paceline_operator.model.team import Team
from paceline_operator.planning.plan import plan
from paceline_operator.planning.records import Observed
from tests.support import training_job


def job_of(body):
    metadata = {"namespace": "space", "uid": "uid", "generation": 1, "resourceVersion": "1"}
    metadata["creationTimestamp"] = "2026-01-01T00:00:00Z"
    return read_job(body | {"metadata": metadata | body["metadata"]})


class World:
    def __init__(self, predecessor=None, **options):
        self.predecessor, self.awaited = predecessor, False
        self.body = training_job(**options)
        self.job = job_of(self.body)
        self.pods, self.lost, self.refusal, self.live = {}, set(), None, {}
        self.now, self.deleted, self.made = 1_000_000.0, False, 0
        self.give_way, self.departed = None, []
        self.team, self.idle_nodes = Team(), set()
        self.settle()

    @property
    def status(self):
        return self.job.status

    @property
    def gang(self):
        return [pod for pod in self.pods.values() if pod.attempt == self.status.attempt.number]

    def condition(self, kind):
        return next(each for each in self.status.conditions if each.type == kind)

    def edit(self, **spec):
        self.body["spec"] |= spec
        self.job = job_of(self.body | {"status": self.status.to_json()})
        self.settle()

    def step(self):
        """One reconcile. True if it changed anything."""
        pods, departed, self.departed = list(self.pods.values()), self.departed, []
        seen = Observed(pods, self.lost, self.refusal, self.live, self.give_way, None, departed)
        seen = replace(
            seen, predecessor=self.predecessor and self.predecessor.job, awaited=self.awaited
        )
        seen = replace(seen, team=self.team, idle_nodes=self.idle_nodes)
        self.plan = plan(self.job, seen, self.now)
        if self.plan.suspend:
            self.body["spec"].setdefault("runPolicy", {})["suspend"] = True
        made = [(index, 0) for index in self.plan.create]
        made += [(each.worker, each.generation) for each in self.plan.newcomers]
        changed = self.plan.status != self.status or made or self.plan.delete
        # Through JSON, as a restarted operator would find it.
        self.job = job_of(self.body | {"status": self.plan.status.to_json()})
        self.deleted |= self.plan.delete_job
        for pod in self.plan.delete:
            self.delete(pod)
        for index, generation in made:
            self.made += 1
            number = self.status.attempt.number
            name = self.job.pod_name(number, index, generation)
            self.pods[name] = Pod(
                namespace="space",
                name=name,
                uid=f"u{self.made}",
                job_uid="uid",
                attempt=number,
                index=index,
                generation=generation,
                in_place="checkpoint" in self.body["spec"],
            )
        return changed

    def settle(self):
        for _ in range(6):
            if not self.step():
                return
        raise AssertionError("the operator does not come to rest")

    def wait(self, seconds):
        """Reconcile only when a plan asked for it, as the controller does."""
        end = self.now + seconds
        while (at := self.plan.look_again_at) is not None and at <= end:
            assert at > self.now, "a plan at rest asks to be looked at again at once"
            self.now = at
            self.settle()
        self.now = end

    def change(self, pod, **fields):
        self.pods[pod.name] = replace(self.pods[pod.name], **fields)

    def start(self, size=None, **fields):
        size = size or len(self.gang)
        for pod in self.gang[:size]:
            self.change(
                pod, **{"node": f"n{pod.index}", "world_size": size, "started": True} | fields
            )
        self.settle()

    def exit(self, index, code, message="", *, reason="Error", summary=None, stopped=True, skew=0):
        end = Exit(code, reason, self.now + skew, message, summary)
        self.change(next(pod for pod in self.gang if pod.index == index), exit=end, stopped=stopped)
        self.settle()

    def leave(self, index, summary):
        """A worker that was told to stop exits, and its pod goes before the next reconcile."""
        pod = self.pods.pop(next(pod.name for pod in self.gang if pod.index == index))
        self.departed.append(replace(pod, exit=Exit(143, "Error", self.now, "", summary)))
        self.settle()

    def delete(self, pod):
        if pod.node is None or pod.stopped:
            del self.pods[pod.name]
        else:
            self.change(pod, gone_by=self.now + 30)

    def restart(self):
        """Let the attempt end, and return the seconds from its verdict to the next attempt."""
        number = self.status.attempt.number
        for _ in range(1000):
            if self.status.attempt.number > number or self.status.completion_time:
                return self.now - parse_time(self.status.history[-1].end_time)
            self.wait(1)
            self.reap()
        raise AssertionError("the attempt does not end")

    def reap(self):
        self.pods = {name: pod for name, pod in self.pods.items() if not pod.gone_by}
        self.settle()


def running(**options):
    world = World(**options)
    world.start()
    return world
