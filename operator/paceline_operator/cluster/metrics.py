"""What the leading operator exports about the jobs that have not ended, and about bad nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline_core.api.suspects import Suspicion
from paceline_core.contract import control
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod


class OperatorCollector(Collector):
    def __init__(
        self,
        jobs: Callable[[], Iterable[tuple[Job, list[Pod]]]],
        suspects: Callable[[], Mapping[str, Suspicion]],
    ) -> None:
        self._jobs, self._suspects = jobs, suspects

    def collect(self) -> Iterator[Metric]:
        labels = ["namespace", "training_job"]
        state = GaugeMetricFamily(control.STATE, "Always 1.", labels=[*labels, "state"])
        attempt = GaugeMetricFamily(control.ATTEMPT, "Restarts so far.", labels=labels)
        failures = GaugeMetricFamily(control.FAILURES, "Retries spent.", labels=labels)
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
        suspect = GaugeMetricFamily(control.SUSPECT_NODE, "Always 1.", labels=["name", "evidence"])
        for name, suspicion in self._suspects().items():
            suspect.add_metric([name, suspicion.evidence], 1)
        yield from (state, attempt, failures, predicted, suspect)
