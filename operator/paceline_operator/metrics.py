"""What the leading operator exports about the jobs that have not ended."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline_core.contract import control
from paceline_operator.job import Job
from paceline_operator.pod import Pod


class JobCollector(Collector):
    def __init__(self, jobs: Callable[[], Iterable[tuple[Job, list[Pod]]]]) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        labels = ["namespace", "training_job"]
        state = GaugeMetricFamily(control.STATE, "Always 1.", labels=[*labels, "state"])
        attempt = GaugeMetricFamily(control.ATTEMPT, "Restarts so far.", labels=labels)
        failures = GaugeMetricFamily(control.FAILURES, "Attempts that failed.", labels=labels)
        predicted = GaugeMetricFamily(control.PREDICTED_STEP, "The scheduler's.", labels=labels)
        for job, pods in self._jobs():
            status, who = job.status, [job.namespace, job.name]
            if status.completion_time:
                continue
            state.add_metric([*who, status.state or "Pending"], 1)
            attempt.add_metric(who, status.attempt.number if status.attempt else 0)
            failures.add_metric(who, status.failures or 0)
            if seconds := next((pod.predicted_step for pod in pods if pod.predicted_step), None):
                predicted.add_metric(who, seconds)
        yield from (state, attempt, failures, predicted)
