import time

from lab import jobs
from paceline_core.times import format_time
from tests.support import eventually, training_job

SCHEDULER_FLAGS = ["--bind-seconds=8"]
ONE_GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}


class Space:
    def __init__(self, api):
        self.api, self.name = api, api.namespace

    def node(self, name, *, gpus=1, model="Tesla-T4", **labels):
        labels |= {"pool": self.name, "nvidia.com/gpu.product": model}
        self.api.add_node(f"{self.name}-{name}", gpus=gpus, labels=labels)
        return f"{self.name}-{name}"

    def manifest(self, name="job", workers=2, trainer=None, pod=None, **spec):
        pod = {"nodeSelector": {"pool": self.name}} | (pod or {})
        return training_job(name, workers, ONE_GPU | (trainer or {}), pod, **spec)

    def apply(self, *arguments, **options):
        return self.api.create("trainingjobs", self.manifest(*arguments, **options))

    def job(self, name="job"):
        return self.api.get(f"trainingjobs/{name}")

    def condition(self, kind, status="True", *, name="job", saying=""):
        def probe():
            job = self.job(name)
            found = jobs.condition(job, kind)
            assert found.get("status") == status and saying in found["message"], job.get("status")
            return found

        return eventually(probe)

    def pods(self, name="job", attempt=None):
        selector = f"paceline.dev/job={name}"
        if attempt is not None:
            selector += f",paceline.dev/attempt={attempt}"
        return self.api.items("pods", labelSelector=selector)

    def bound(self, count, name="job", attempt=0):
        def probe():
            pods = [pod for pod in self.pods(name, attempt) if pod["spec"].get("nodeName")]
            assert len(pods) == count, self.job(name).get("status")
            return pods

        return eventually(probe)

    def running(self, count, name="job", attempt=0):
        pods = self.bound(count, name, attempt)
        for pod in pods:
            self.report(pod, "Running", {"running": {"startedAt": format_time(time.time())}})
        self.condition("Running", name=name)
        return pods

    def exit(self, pod, code, message="", reason=None, phase=None):
        ended = {"exitCode": code, "message": message, "finishedAt": format_time(time.time())}
        ended["reason"] = reason or ("Error" if code else "Completed")
        self.report(pod, phase or ("Failed" if code else "Succeeded"), {"terminated": ended})

    def report(self, pod, phase, state):
        container = {"name": "trainer", "image": "image", "imageID": "", "ready": False}
        status = {
            "phase": phase,
            "containerStatuses": [container | {"restartCount": 0, "state": state}],
        }
        self.api.patch(f"pods/{pod['metadata']['name']}/status", {"status": status})

    def finish_deleting(self, pods):
        """Wait until each is being deleted, then remove it as its kubelet would."""

        def probe():
            uids = {pod["metadata"]["uid"] for pod in pods}
            left = [pod for pod in self.api.items("pods") if pod["metadata"]["uid"] in uids]
            return all("deletionTimestamp" in pod["metadata"] for pod in left)

        eventually(probe)
        for pod in pods:
            self.api.delete(f"pods/{pod['metadata']['name']}", gracePeriodSeconds="0")


def nodes_of(pods):
    return sorted(pod["spec"]["nodeName"] for pod in pods)
