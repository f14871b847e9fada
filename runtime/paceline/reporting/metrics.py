"""The pod's `/metrics`. Series are built when scraped, so training pays nothing for them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.common.log import logger
from paceline.reporting.progress import Progress
from paceline_core.contract import worker
from paceline_core.contract.worker import Phase

registry = CollectorRegistry()
"""All that is served. An optional part of the runtime may add a collector of its own."""


def serve(progress: Progress, port: int) -> None:
    """Serve from a background thread. A port that is taken costs the metrics, not the job."""
    registry.register(ProgressCollector(progress))
    # "::" takes IPv4 too, but only where the kernel has IPv6.
    for address in ("::", "0.0.0.0"):
        try:
            start_http_server(port, address, registry)
            return
        except OSError as error:
            problem = error
    logger.warning("training goes on without metrics: cannot listen on port %d: %s", port, problem)


class ProgressCollector(Collector):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def collect(self) -> Iterator[Metric]:
        if self._progress.seats == ():
            return
        families = *_worker_metrics(self._progress), *_table_metrics(self._progress)
        yield from (family for family in families if family.samples)
        if self._progress.is_first:
            yield from _job_metrics(self._progress)


def _worker_metrics(progress: Progress) -> list[Metric]:
    by_rank = [worker.RANK_LABEL]
    info = GaugeMetricFamily(
        worker.INFO, "The rank's device.", labels=[*by_rank, worker.DEVICE_LABEL]
    )
    speed = GaugeMetricFamily(worker.SPEED, "Samples per second of compute.", labels=by_rank)
    share = GaugeMetricFamily(worker.SHARE, "The rank's part of the global batch.", labels=by_rank)
    samples = CounterMetricFamily(worker.SAMPLES, "Samples trained on.", labels=by_rank)
    seconds = CounterMetricFamily(
        worker.TIME, "Time in the training loop.", labels=[*by_rank, worker.PHASE_LABEL]
    )
    saved = GaugeMetricFamily(worker.PADDING_SAVED, "Tokens not computed.", labels=by_rank)
    ranks, padding = progress.by_seat(), progress.padding_saved
    for rank, device in progress.devices.items():
        label = str(rank)
        info.add_metric([label, device], 1)
        if padding:
            saved.add_metric([label], padding)
        if rank in ranks:
            speed.add_metric([label], ranks[rank].samples_per_second)
            share.add_metric([label], ranks[rank].share)
            samples.add_metric([label], ranks[rank].samples)
            seconds.add_metric([label, Phase.COMPUTE], ranks[rank].compute_seconds)
            seconds.add_metric([label, Phase.COMMUNICATION], ranks[rank].communication_seconds)
            seconds.add_metric([label, Phase.WAITING], ranks[rank].waiting_seconds)
            seconds.add_metric([label, Phase.LOADING], ranks[rank].loading_seconds)
    return [info, speed, share, samples, seconds, saved]


def _table_metrics(progress: Progress) -> list[Metric]:
    by = [worker.RANK_LABEL, worker.TABLE_LABEL]
    rows = GaugeMetricFamily(worker.TABLE_ROWS, "Rows that the rank owns.", labels=by)
    hits = CounterMetricFamily(worker.TABLE_HITS, "Distinct rows found in the cache.", labels=by)
    misses = CounterMetricFamily(worker.TABLE_MISSES, "Distinct rows not found there.", labels=by)
    ratio = GaugeMetricFamily(worker.TABLE_HIT_RATIO, "Hits over hits and misses.", labels=by)
    moved = CounterMetricFamily(
        worker.TABLE_MOVED, "Ids, rows and gradients moved.", labels=[*by, worker.PATH_LABEL]
    )
    stalls = CounterMetricFamily(
        worker.TABLE_STALLS, "Time waited for a stage.", labels=[*by, worker.STAGE_LABEL]
    )
    for table, by_rank in progress.tables.items():
        for rank in progress.devices:
            own, labels = by_rank[rank], [str(rank), table]
            rows.add_metric(labels, own.rows)
            hits.add_metric(labels, own.hits)
            misses.add_metric(labels, own.misses)
            if own.hits + own.misses:
                ratio.add_metric(labels, own.hits / (own.hits + own.misses))
            moved.add_metric([*labels, "to_cache"], own.bytes_to_cache)
            moved.add_metric([*labels, "to_host"], own.bytes_to_host)
            moved.add_metric([*labels, "network"], own.bytes_sent)
            stalls.add_metric([*labels, "loading"], own.loading_stall_seconds)
            stalls.add_metric([*labels, "cache"], own.cache_stall_seconds)
    return [rows, hits, misses, ratio, moved, stalls]


def _job_metrics(progress: Progress) -> Iterator[Metric]:
    # Where Paceline cannot resume a job, its script may.
    resumable = False if progress.has_fixed_size else progress.resumable or None
    if choice := progress.allreduce:
        info = GaugeMetricFamily(worker.ALLREDUCE, "How gradients travel.", labels=list(choice))
        info.add_metric([str(value) for value in choice.values()], 1)
        yield info
    if progress.metrics:
        own = GaugeMetricFamily(worker.METRIC, "The script's own.", labels=[worker.NAME_LABEL])
        for name, number in progress.metrics.items():
            own.add_metric([name], number)
        yield own
    for name, meaning, value in (
        (worker.STEP, "Steps done.", progress.step),
        (worker.TOTAL_STEPS, "The step at which training ends.", progress.total_steps),
        (worker.LOSS, "The last loss reported.", progress.loss),
        (worker.STEP_SECONDS, "Median wall time of recent steps.", progress.step_seconds),
        (worker.LAST_STEP_TIME, "When the last step ended.", progress.last_step_time),
        (worker.GLOBAL_BATCH, "Samples per step over all ranks.", progress.global_batch),
        (worker.GRADIENT_BYTES, "Size of the gradients of a step.", progress.gradient_bytes),
        (worker.GATHERED_BYTES, "Parameters gathered in a step.", progress.gathered_bytes),
        (worker.SHARDED_BYTES, "State divided between the ranks.", progress.sharded_bytes),
        (worker.UNIT_BYTES, "Working room that each rank needs.", progress.unit_bytes),
        (worker.BALANCED, "1 if shares follow speed.", progress.balanced),
        (worker.SAVED_STEP, "Step of the newest checkpoint.", progress.claim(progress.saved_step)),
        (
            worker.RESUMED_STEP,
            "Step at which this attempt began.",
            progress.claim(progress.resumed_step),
        ),
        (worker.RESUMABLE, "1 if a restart would resume.", resumable),
        (worker.REGROUPS, "1 if single workers can come and go.", progress.regroups),
        (worker.REGROUP_SECONDS, "The stall when they last did.", progress.regroup_seconds),
    ):
        if value is not None:
            yield GaugeMetricFamily(name, meaning, float(value))
