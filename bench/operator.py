"""The operator with 1,000 jobs of 8 workers, against Kubernetes' own Job controller.

Each run has a control plane of its own, with no scheduler. The jobs exist before their controller
starts, and the clock runs from the first pod created to the last.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from bench.harness import Result, chosen_cases, interleave, publish, speedup
from bench.scale import fleet
from lab import jobs
from lab.api import Api
from lab.control_plane import ControlPlane
from lab.services import quiet_plane
from lab.shell import wait_until

JOBS, WORKERS, IDLE_SECONDS = 1000, 8, 60
PODS = JOBS * WORKERS
ENDED = 20_480
_Found = tuple[list[Result], dict[str, object]]
_WRITES = re.compile(
    r'^apiserver_request_total\{(.*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*)\} (\S+)', re.MULTILINE
)


def _seconds_to_create(events: Iterator[bytes]) -> float:
    added = (event for event in events if event.startswith(b'{"type":"ADDED"'))
    times = [time.perf_counter() for _, _ in zip(range(PODS), added, strict=False)]
    if len(times) < PODS:
        raise TimeoutError(f"only {len(times)} of {PODS} pods were created")
    return times[-1] - times[0]


def job_controller() -> float:
    template = jobs.manifest()["spec"]["template"]
    template["spec"]["restartPolicy"] = "Never"
    size = {"completionMode": "Indexed", "completions": WORKERS, "parallelism": WORKERS}
    spec = {**size, "template": template}
    with quiet_plane() as (plane, _):
        api = Api(plane, "default")
        bodies = ({"metadata": {"name": f"job-{i}"}, "spec": spec} for i in range(JOBS))
        fleet.each(lambda body: api.create("jobs", body), bodies)
        events = api.watch("pods", timeoutSeconds="600")
        alone = [f"--kubeconfig={plane.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        unlimited = ["--kube-api-qps=100000", "--kube-api-burst=100000"]
        plane.spawn("kube-controller-manager", [*alone, "--controllers=job", *unlimited])
        return _seconds_to_create(events)


def operator(costs: dict[str, list[float]]) -> float:
    """The first run goes on to watch the operator at rest."""
    with quiet_plane() as (plane, services):
        api = Api(plane, "default")
        bodies = (jobs.manifest(f"job-{i}", WORKERS) for i in range(JOBS))
        fleet.each(lambda body: api.create("trainingjobs", body), bodies)
        events = api.watch("pods", timeoutSeconds="600")
        services.start("operator", wait=False)
        seconds = _seconds_to_create(events)
        if not costs:

            def all_created() -> bool:
                return all(jobs.holds(job, "Created") for job in api.items("trainingjobs"))

            wait_until(all_created, "every job's status", every=3)
            time.sleep(3)
            before = _writes(plane)
            time.sleep(IDLE_SECONDS)
            costs["idle_writes"].append(_writes(plane) - before)
        costs["rss_mib"].append(services.peak_mebibytes("operator"))
        return seconds


def _writes(plane: ControlPlane) -> float:
    """By anyone, as the API server counts them."""
    rows = _WRITES.findall(plane.kubectl("get", "--raw=/metrics"))
    return sum(float(count) for labels, count in rows if 'resource="leases"' not in labels)


def ended() -> _Found:
    """The operator ends one job, and the others get copies of its status."""
    script = {"annotations": {"script": "#" * 8000}}

    def create(number: int) -> None:
        body = jobs.manifest(f"job-{number}", runPolicy={"cancel": True})
        body["spec"]["template"]["metadata"] = script
        api.create("trainingjobs", body)

    def end(number: int) -> None:
        create(number)
        api.patch(f"trainingjobs/job-{number}/status", {"status": status})

    with quiet_plane() as (plane, services):
        api = Api(plane, "default")
        create(0)
        services.start("operator")
        wait_until(lambda: jobs.holds(api.get("trainingjobs/job-0"), "Failed"), "the job's end")
        status, alone = api.get("trainingjobs/job-0")["status"], services.peak_mebibytes("operator")
        services.stop("operator")
        fleet.each(end, range(1, ENDED))
        services.start("operator", wait=False)
        create(ENDED)  # It is served only once all the others have been read.
        last = f"trainingjobs/job-{ENDED}"
        wait_until(lambda: jobs.holds(api.get(last), "Failed"), "the last job's end", timeout=600)
        peak = services.peak_mebibytes("operator")
    case = f"the peak as it starts beside {ENDED} ended jobs; beside one it is {alone:.0f}"
    return [Result("ended_rss_mib", peak, case, at_most=512)], {"ended_rss_mib": [alone, peak]}


def creating() -> _Found:
    costs: dict[str, list[float]] = defaultdict(list)
    contenders = {"job_controller": job_controller, "paceline": lambda: operator(costs)}
    seconds = interleave(contenders, rounds=5, warmup=0)
    ratio = speedup(seconds["job_controller"], seconds["paceline"])
    idle = costs["idle_writes"][0] * 60 / IDLE_SECONDS
    results = [
        Result("create_rate_vs_job_controller", ratio, f"{JOBS} jobs of {WORKERS}", at_least=0.5),
        *(
            Result(f"create_rate_{n}", PODS / median(s), "pods a second")
            for n, s in seconds.items()
        ),
        Result("rss_mib", max(costs["rss_mib"]), "the operator's peak", at_most=300),
        Result("idle_writes_per_minute", idle, "with every job waiting; leases aside", at_most=0),
    ]
    return results, {"seconds": seconds, **costs}


def main() -> None:
    cases = {case.__name__: case for case in (creating, ended)}
    found = [cases[name]() for name in chosen_cases(__doc__, cases)]
    samples = {name: values for _, each in found for name, values in each.items()}
    publish("operator", [result for each, _ in found for result in each], samples)


if __name__ == "__main__":
    main()
