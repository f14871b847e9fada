"""What each dashboard shows."""

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.panels import Contents, board, figure, lines, listing, matrix, rows
from paceline_core.contract import control, graph, node, worker

_JOB = 'namespace="$namespace",training_job="$job"'
_GPU_USE = "GPU utilisation"
_ESTIMATE = "An estimate where jobs share a node."
_SERVICES = '{job=~"paceline-(operator|scheduler|agent)"}'


def render() -> dict[str, str]:
    """By file name."""
    return {
        f"{build.__name__}.json": JSONEncoder(sort_keys=True, indent=1).encode(build().build())
        + "\n"
        for build in (cluster, job, scheduler, teams)
    }


def _rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def cluster() -> Dashboard:
    def of(metric: str, *more: str, rate: bool = False) -> dict[str, str]:
        series, labels = f'{metric}{{node=~"$node"}}', ("node", *more)
        legend = " ".join(f"{{{{{label}}}}}" for label in labels)
        return {legend: f"max by ({', '.join(labels)}) ({_rate(series) if rate else series})"}

    (links,) = of(node.LINK_BANDWIDTH, "peer").values()
    (models,) = of(node.GPU_INFO, "gpu", "model").values()
    contents: Contents = {
        "What each node can do": [
            lines("Speed of one core", "flops", of(node.CPU_CORE_FLOPS)),
            lines("Usable cores", "short", of(node.CPU_USABLE_CORES)),
            lines("Memory bandwidth", "Bps", of(node.MEMORY_BANDWIDTH)),
        ],
        "How much of it is free": [
            lines("Busy cores", "short", of(node.CPU_BUSY, rate=True)),
            lines("Withheld by the hypervisor", "percentunit", of(node.CPU_STOLEN)),
            lines("Free memory", "bytes", of(node.MEMORY_FREE)),
        ],
        "Links": [
            matrix("From each peer (column) to each node (row)", "Bps", links, "node", "peer"),
            lines("Traffic", "Bps", of(node.NETWORK_BYTES, "direction", rate=True)),
        ],
        "GPUs": [
            listing("Models", models),
            lines("Use", "percentunit", of(node.GPU_UTILISATION, "gpu")),
            lines("Memory in use", "bytes", of(node.GPU_MEMORY_USED, "gpu")),
            lines("Clock", "hertz", of(node.GPU_CLOCK, "gpu")),
            lines("Throttled", "bool", of(node.GPU_THROTTLED, "gpu", "reason")),
            lines("Answering", "bool", of(node.GPU_UP, "gpu")),
        ],
    }
    return rows(board("Cluster", node=f"label_values({node.CPU_CORE_FLOPS}, node)"), contents)


def job() -> Dashboard:
    def one(metric: str) -> str:
        return f"max({metric}{{{_JOB}}})"

    def per_second(metric: str, by: str) -> str:
        return f"sum by ({by}) ({_rate(f'{metric}{{{_JOB}}}')})"

    def by_rank(metric: str, more: str = "", *, rate: bool = False) -> dict[str, str]:
        series = f"{metric}{{{_JOB}{more}}}"
        return {
            "{{rank}} on {{node}}": f"max by (rank, node) ({_rate(series) if rate else series})"
        }

    def phase(name: worker.Phase, about: str) -> object:
        queries = by_rank(worker.TIME, f',phase="{name}"', rate=True)
        return lines(f"Time in {name}", "percentunit", queries, about)

    step = f"({one(worker.STEP)} > 0)"  # it is 0 while an attempt starts
    total, seconds = one(worker.TOTAL_STEPS), one(worker.STEP_SECONDS)
    plan = f"max by (algorithm, segment_bytes, depth, bucket_bytes) ({worker.ALLREDUCE}{{{_JOB}}})"
    reused, run = per_second(graph.REUSED, "rank"), per_second(graph.OPERATORS, "rank")
    contents: Contents = {
        "Progress": [
            figure("Done", "percentunit", f"{step} / {total}"),
            figure("Time left", "s", f"({total} - {step}) * {seconds}"),
            figure("Step", "none", step),
            figure("Last saved step", "none", one(worker.SAVED_STEP)),
            figure("Restarts", "none", one(control.ATTEMPT)),
            figure("Retries spent", "none", one(control.FAILURES)),
            lines("Loss", "short", {"loss": one(worker.LOSS)}, signed=True),
            lines("Step time", "s", {"real": seconds, "predicted": one(control.PREDICTED_STEP)}),
            listing("Allreduce", plan),
        ],
        "Workers": [
            phase(worker.Phase.COMPUTE, "The worker with the most sets the pace."),
            phase(worker.Phase.COMMUNICATION, "The exchange that backward did not hide."),
            phase(worker.Phase.WAITING, "Idle until the last worker has its gradients."),
            phase(worker.Phase.LOADING, "Waiting for data."),
            lines("Share of the batch", "percentunit", by_rank(worker.SHARE)),
            lines("Samples per second of compute", "short", by_rank(worker.SPEED)),
            lines(_GPU_USE, "percentunit", {"in use": one(control.GPU_UTILISATION)}, _ESTIMATE),
        ],
        "Embedding tables": [
            lines("Cache hits", "percentunit", by_rank(worker.TABLE_HIT_RATIO)),
            lines("Rows moved", "Bps", {"{{path}}": per_second(worker.TABLE_MOVED, "path")}),
            lines(
                "Stalled",
                "percentunit",
                {"{{rank}} {{stage}}": per_second(worker.TABLE_STALLS, "rank, stage")},
            ),
        ],
        "Dynamic graphs": [
            lines(
                "Operators reused", "percentunit", {"{{rank}}": f"{reused} / ({reused} + {run})"}
            ),
            lines("Kept between steps", "bytes", by_rank(graph.CACHE_BYTES)),
            lines("Lanes", "none", by_rank(graph.LANES)),
        ],
    }
    # The operator knows a job before it runs. Of other controllers' jobs, only the workers speak.
    either = f'__name__=~"{control.ATTEMPT}|{worker.STEP}"'
    namespaces = f"label_values({{{either}}}, namespace)"
    jobs = f'label_values({{{either},namespace="$namespace"}}, training_job)'
    return rows(board("Job", namespace=namespaces, job=jobs), contents)


def scheduler() -> Dashboard:
    def quantiles(histogram: str) -> dict[str, str]:
        buckets = f"sum by (le) (rate({histogram}_bucket[15m]))"
        return {f"{q:.0%}": f"histogram_quantile({q}, {buckets})" for q in (0.5, 0.95)}

    def by_job(metric: str) -> str:
        return f"max by (namespace, training_job) ({metric})"

    real, predicted = by_job(worker.STEP_SECONDS), by_job(control.PREDICTED_STEP)
    hourly = {
        "started": f"sum(increase({control.STARTS}[1h]))",
        "{{reason}}": f"sum by (reason) (increase({control.EVICTIONS}[1h]))",
    }
    contents: Contents = {
        "Queue": [
            lines("Waiting gangs", "none", {"gangs": f"max({control.WAITING})"}),
            lines("Wait before a start", "s", quantiles(control.WAIT_SECONDS), "Over 15 minutes."),
            lines("Jobs", "none", {"{{state}}": f"count by (state) ({control.STATE})"}),
        ],
        "Decisions": [
            lines(
                "Real over predicted step time",
                "none",
                {"{{namespace}}/{{training_job}}": f"{real} / {predicted}"},
                "Far from 1 on a workload's first run, unless it has hints.",
            ),
            lines("Starts and evictions in the last hour", "short", hourly),
            lines("Measured nodes", "none", {"nodes": f"max({control.MEASURED})"}),
        ],
        "Paceline's own services": [
            lines("Pods that answer", "none", {"{{job}}": f"sum by (job) (up{_SERVICES})"}),
            lines("One pass over the queue", "s", quantiles(control.CYCLE_SECONDS)),
            lines("Scheduler reaches Prometheus", "bool", {"up": f"min({control.PROMETHEUS_UP})"}),
            lines(
                "Cores, of the busiest pod",
                "short",
                {"{{job}}": f"max by (job) ({_rate('process_cpu_seconds_total' + _SERVICES)})"},
            ),
            lines(
                "Memory, of the largest pod",
                "bytes",
                {"{{job}}": f"max by (job) (process_resident_memory_bytes{_SERVICES})"},
            ),
        ],
    }
    return rows(board("Scheduler"), contents)


def teams() -> Dashboard:
    def devices(counter: str, by: str = "team") -> str:
        return f"sum by ({by}) ({_rate(counter)})"

    def by_team(query: str) -> dict[str, str]:
        return {"{{team}}": query}

    by_job = f"max by (namespace, training_job) ({control.GPU_UTILISATION})"
    held = devices(control.TEAM_HELD)
    measured = f"({held} - {devices(control.TEAM_UNMEASURED)} > 0)"
    contents: Contents = {
        "Devices": [
            lines("Guaranteed", "none", by_team(f"max by (team) ({control.TEAM_GUARANTEED})")),
            lines("Held", "short", by_team(held), "Namespaces in no team share the unnamed line."),
            lines("Borrowed", "short", by_team(devices(control.TEAM_BORROWED))),
            lines("Waited for", "none", by_team(f"max by (team) ({control.TEAM_WAITING})")),
            lines(
                "Held, by namespace and model",
                "short",
                {"{{namespace}}: {{model}}": devices(control.TEAM_HELD, "namespace, model")},
            ),
            lines(
                "Time spent computing",
                "percentunit",
                by_team(f"{devices(control.TEAM_COMPUTING)} / {measured}"),
                "Of the devices whose scripts report their times.",
            ),
            lines("Held, but idle", "short", by_team(devices(control.TEAM_IDLE))),
            lines(
                "Waited for, by model",
                "short",
                {"{{model}}": devices(control.TEAM_WAITED, "model")},
            ),
            lines(
                f"{_GPU_USE}, by job",
                "percentunit",
                {"{{namespace}}/{{training_job}}": by_job},
                _ESTIMATE,
            ),
        ],
    }
    return rows(board("Teams"), contents)
