"""What the scheduler exports about itself."""

from collections.abc import Mapping

from prometheus_client import Counter, Gauge, Histogram

from paceline_core.contract import control
from paceline_scheduler.queue import decisions

CYCLE_SECONDS = Histogram(control.CYCLE_SECONDS, "One pass over the queue.")
WAITING = Gauge(control.WAITING, "Gangs in the queue.")
WAIT_SECONDS = Histogram(
    control.WAIT_SECONDS,
    "From a gang's creation to its release.",
    buckets=[1, 3, 10, 30, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400],
)
MEASURED = Gauge(control.MEASURED, "Nodes with current measurements.")
PROMETHEUS_UP = Gauge(control.PROMETHEUS_UP, "0 while old measurements are in use.")
STARTS = Counter(control.STARTS, "Gangs released.")
EVICTIONS = Counter(control.EVICTIONS, "Gangs evicted or shrunk.", ["reason"])
SWAPS = Counter(control.SWAPS, "Pods sent to another node than planned.")
_IDLE_GPUS = Gauge(control.IDLE_GPUS, "GPUs that pods hold, and that do no work.", ["name"])

_USE = ["team", "namespace", "model"]
TEAM_USE = {
    "held": Counter(control.TEAM_HELD, "Devices held by bound pods.", _USE),
    "borrowed": Counter(control.TEAM_BORROWED, "Those beyond the team's guarantee.", _USE),
    "computing": Counter(control.TEAM_COMPUTING, "Those that computed.", _USE),
    "unmeasured": Counter(control.TEAM_UNMEASURED, "Those of pods that report no times.", _USE),
    "idle": Counter(control.TEAM_IDLE, "Those that ran no kernel.", _USE),
    "waited": Counter(control.TEAM_WAITED, "Devices that waiting gangs asked for.", _USE),
}
_UTILISATION = Gauge(
    control.GPU_UTILISATION, "Of the GPUs that a job holds.", ["namespace", "training_job"]
)
_TEAM_GUARANTEED = Gauge(control.TEAM_GUARANTEED, "Devices that a team is promised.", ["team"])
_TEAM_WAITING = Gauge(control.TEAM_WAITING, "Devices that its waiting gangs ask for.", ["team"])

# A counter that first appears at 1 shows no increase.
for _reason in (
    decisions.PREEMPTED,
    decisions.YIELDED,
    decisions.MOVED,
    decisions.INCOMPLETE,
    decisions.RECLAIMED,
):
    EVICTIONS.labels(_reason)


def set_idle_gpus(by_node: Mapping[str, int]) -> None:
    _IDLE_GPUS.clear()
    for node, count in by_node.items():
        _IDLE_GPUS.labels(node).set(count)


def set_utilisation(by_job: Mapping[tuple[str, str], float]) -> None:
    _UTILISATION.clear()
    for job, part in by_job.items():
        _UTILISATION.labels(*job).set(part)


def set_teams(guaranteed: Mapping[str, int], waiting: Mapping[str, int]) -> None:
    """Teams that are not named lose their series."""
    for gauge, values in ((_TEAM_GUARANTEED, guaranteed), (_TEAM_WAITING, waiting)):
        gauge.clear()
        for team, value in values.items():
            gauge.labels(team).set(value)
