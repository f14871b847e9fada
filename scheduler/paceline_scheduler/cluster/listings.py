"""Lists the queue for each namespace, as `paceline queue` shows it."""

from collections import defaultdict
from collections.abc import Mapping

from paceline_core.api.queue_listing import QueuedGang, QueueListing
from paceline_core.contract.gang import JOB
from paceline_core.times import format_time
from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.queue.decisions import Wait
from paceline_scheduler.queue.quotas import Quotas

# Together these keep a listing within a ConfigMap's 1 MiB.
_MAX_GANGS, _MAX_MESSAGE = 1500, 400


def listings(
    quotas: Quotas,
    waits: Mapping[Wait, str],
    starts: Mapping[str, float],
    groups: Mapping[str, PodGroup],
) -> dict[str, str]:
    """The text for each namespace. `waits` has each gang's message, in the order of the queue."""
    queued: defaultdict[str, list[QueuedGang]] = defaultdict(list)
    place = 0
    for wait, message in waits.items():
        gang, place = wait.gang, place + (not wait.fits_nowhere)
        team, start = quotas.team(gang.namespace), starts.get(gang.name)
        entry = QueuedGang(
            name=_name(groups[gang.name]),
            place=None if wait.fits_nowhere else place,
            team=team.name if team in quotas.teams else None,
            gpus=gang.gpus(gang.min_size),
            waits_for=message[:_MAX_MESSAGE],
            expected_start=None if start is None else format_time(start),
        )
        queued[gang.namespace].append(entry)
    for group in groups.values():
        if group.obstacle:
            entry = QueuedGang(name=_name(group), waits_for=group.obstacle[:_MAX_MESSAGE])
            queued[group.workers[0].pod.namespace].append(entry)
    return {
        namespace: QueueListing(gangs=gangs[:_MAX_GANGS]).model_dump_json(
            by_alias=True, exclude_none=True
        )
        for namespace, gangs in queued.items()
    }


def _name(group: PodGroup) -> str:
    pod, member = group.workers[0]
    return pod.footprint.labels.get(JOB, member.gang)
