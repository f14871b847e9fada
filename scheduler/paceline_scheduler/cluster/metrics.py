"""What the scheduler exports about itself."""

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
EVICTIONS = Counter(control.EVICTIONS, "Gangs evicted.", ["reason"])
SWAPS = Counter(control.SWAPS, "Pods sent to another node than planned.")

# A counter that first appears at 1 shows no increase.
for _reason in (decisions.PREEMPTED, decisions.YIELDED, decisions.MOVED, decisions.INCOMPLETE):
    EVICTIONS.labels(_reason)
