"""Puts the scheduler's decisions into words that a person can act on."""

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence

from paceline_core.contract.gang import JOB
from paceline_scheduler.model.records import Gang, OrdinaryPod, RunningGang, Tenant
from paceline_scheduler.model.teams import Team
from paceline_scheduler.placement.domains import Domains, is_constrained
from paceline_scheduler.placement.gangs import is_simple
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.room import Room
from paceline_scheduler.placement.search import TIE, Placement
from paceline_scheduler.placement.sharding import memories_on, with_state
from paceline_scheduler.queue import victims
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Wait, WaitReason
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import Policy
from paceline_scheduler.queue.snapshot import Snapshot

_NODES_NAMED = 6
# Counts of nodes and places change with every job that ends, and each change is a write. So only
# this many gangs are told them. The rest are told what stays true.
_IN_DETAIL = 5
_FAILED_TO_BIND = "it could not bind in the room that it was given before"


def placed(ledger: Ledger, gang: Gang, placement: Placement) -> str:
    basis = (
        "estimated from the same script with other arguments or code"
        if gang.workload.borrowed
        else "estimated from earlier runs"
        if gang.workload.seconds
        else "estimated from your hints"
        if gang.workload.hinted_seconds
        else "a guess, as this workload is new and has no workload.stepSeconds"
    )
    text = f"{_placement(gang, placement)}; {basis}."
    if state := gang.workload.divided_bytes:
        memory = _size(sum(memories_on(ledger, gang, placement.nodes)))
        text += f" Its {_size(state)} of state is divided over {_holders(gang)}"
        text += f" that have {memory} together."
    if second := placement.runner_up:
        text += f" Runner-up: {_placement(gang, second)}."
        if second.prediction.step * TIE < placement.prediction.step:
            text += " Its link is much slower, and data and checkpoints must cross that."
    if blind := [n for n in dict.fromkeys(placement.nodes) if not ledger.hosts[n].profile.measured]:
        text += f" No current measurements of {_names(blind)}."
    if gang.min_size <= len(placement.nodes) < gang.size:
        text += f" Of the sizes that fit now, {len(placement.nodes)} is predicted fastest."
    if gang.only_model:
        text += (
            " Its GPU model was chosen by what it and its namespace's other gangs gain from each."
        )
    if doubtful := [name for name in gang.avoided if name in placement.nodes]:
        text += f" It would avoid {_names(doubtful)}, but nothing else has room."
    elif left := gang.unbarred().avoided:
        text += f" It avoids {_names(list(left))}, for recent failures."
    return text + _advice(ledger, gang, placement) + _not_modelled(gang)


def shortage(ledger: Ledger, gang: Gang) -> str:
    """How many workers fit, and the nodes by what rules them out."""
    if not gang.demands:
        return f"{_fit(ledger, gang)}. Nodes: {_causes(ledger, gang)}"
    roles = with_state(gang, 0).roles
    role, workers = min(roles, key=lambda r: Room(ledger, r.gang).workers / r.gang.size)
    nodes = f"Nodes, for the pods like worker {workers[0]}: {_causes(ledger, role)}"
    return f"{_fit(ledger, gang)}. {nodes}"


def _causes(ledger: Ledger, gang: Gang) -> str:
    footprint, usable, causes = gang.demand.footprint, ledger.eligible(gang), Counter[str]()
    domains = Domains(ledger, gang.demand) if is_constrained(ledger, gang.demand) else None
    for name, host in ledger.hosts.items():
        if name not in usable:
            causes[host.objection(gang)] += 1
        elif domains and (objection := domains.objection(host)):
            causes[objection] += 1
        else:
            slots = min(host.slots(footprint), gang.min_size)
            causes[f"with room for {slots}" if slots else host.shortage(footprint)] += 1
    return ", ".join(f"{count} {cause}" for cause, count in causes.most_common(6)) or "none"


def waiting(cycle: Cycle, waits: Sequence[Wait]) -> dict[Wait, str]:
    """The message for each gang that the cycle left waiting."""
    hopeless = (wait.gang for wait in waits if wait.fits_nowhere)
    newest = heapq.nlargest(_IN_DETAIL, hopeless, key=lambda gang: (gang.queued_at, gang.name))
    outlines: dict[Hashable, str] = {}
    messages = {}
    for wait in waits:
        gang = wait.gang
        if wait.reason in (WaitReason.AT_LIMIT, WaitReason.BEHIND_TEAMMATE):
            messages[wait] = _limited(cycle.quotas.team(gang.namespace), wait)
            continue
        if not wait.fits_nowhere:
            messages[wait] = _queued(cycle.ledger, wait) + _not_modelled(gang)
            if wait.ahead < _IN_DETAIL:
                messages[wait] += _in_its_way(cycle.occupancy, wait)
            continue
        if gang in newest:
            text = shortage(cycle.occupancy.emptied(gang), gang)
        else:
            key = cycle.occupancy.shape(gang), gang.min_size, gang.priority, gang.demand.topology
            text = outlines[key] = outlines.get(key) or _outline(
                cycle.occupancy.emptied(gang), gang
            )
        messages[wait] = f"{text}. It would not fit even if every other gang ended."
        messages[wait] += _not_modelled(gang)
        if gang in newest:
            messages[wait] += _in_its_way(cycle.occupancy, wait)
    return messages


def not_growing(gang: RunningGang, snapshot: Snapshot, policy: Policy) -> str:
    """Why a gang that runs below its size stays so, in words that seldom change."""
    if gang.regrouping and gang.regrouping.seconds and gang.regrouping.newcomers:
        if snapshot.cooldowns.is_pinned(gang):
            return "it has been shrunk or moved too often, and stays until a job arrives or ends"
        return "no idle room would make it faster"
    if not gang.resumable:
        return "it has not reported a checkpoint from which it would resume"
    if gang.protected:
        return "a PodDisruptionBudget forbids the restart"
    if snapshot.cooldowns.is_pinned(gang):
        return "it has been restarted too often, and stays until a job arrives or ends"
    if snapshot.now < (settled := policy.moves_from(gang)):
        return f"it is left to run for {settled - gang.released_at:.0f} s first"
    if gang.steps_left is None:
        return "its length is unknown, so a restart might not pay"
    faster = f"{policy.min_speedup} times faster"
    return f"no room is free that would make it {faster}, and repay the restart"


def _queued(ledger: Ledger, wait: Wait) -> str:
    if wait.reason is WaitReason.WHOLE_NODES:
        text = "It would fit scattered, but is predicted to end sooner if it waits for whole nodes."
    elif wait.ahead < _IN_DETAIL:
        text = f"{shortage(ledger, wait.gang)}. Place in the queue: {wait.ahead + 1}."
    else:
        text = f"It waits for other gangs to end. Place in the queue: beyond {_IN_DETAIL}."
    match wait.reason:
        case WaitReason.MIGHT_NOT_BIND:
            why = f"only kube-scheduler can check {wait.gang.unchecked}"
            text += f" It evicts nothing, since {why if wait.gang.unchecked else _FAILED_TO_BIND}."
        case WaitReason.RECLAIMING:
            text += " Its team's guaranteed devices are being taken back for it."
        case WaitReason.CANNOT_RECLAIM:
            text += (
                " It is within its team's guarantee, but cannot take the room back from borrowers."
            )
        case WaitReason.CLEARING:
            text += " Room is being cleared for it."
    return f"{text} Room is reserved for it as other gangs end." if wait.reserved else text


def _in_its_way(occupancy: Occupancy, wait: Wait) -> str:
    """Only what is in the gang's own namespace is named. Its user may not see the rest."""
    gang, tenants = wait.gang, occupancy.awaited.get(wait.gang.name)
    stuck = wait.reason is WaitReason.CANNOT_RECLAIM or (wait.fits_nowhere and occupancy.ordinary)
    if stuck and not tenants:
        everyone: list[Tenant] = [*occupancy.running, *occupancy.ordinary]
        with occupancy.ledger.without(occupancy.leaving):
            tenants = victims.fewest(occupancy.ledger, gang, everyone)
    own, others = [], Counter[str]()
    for tenant in tenants or ():
        if isinstance(tenant, OrdinaryPod):
            kind, name = "pod", tenant.name
        else:
            job = tenant.demand.footprint.labels.get(JOB)
            kind, name = "job", job or tenant.name.rpartition("/")[2]
        if tenant.namespace == gang.namespace:
            own.append(f"the {kind} {name}")
        else:
            others[kind] += 1
    parts = [_names(sorted(own))] if own else []
    if counts := [f"{n} {kind}{'s' * (n > 1)}" for kind, n in sorted(others.items())]:
        parts.append(f"{' and '.join(counts)} of other namespaces")
    return f" In its way: {', and '.join(parts)}." if parts else ""


def _limited(team: Team, wait: Wait) -> str:
    gpus = wait.gang.gpus(wait.gang.min_size)
    limits = " and ".join(f"{each.count} {each.model or 'of any model'}" for each in team.limit)
    text = f"Its {gpus} GPUs would take the team {team.name} past its limit of {limits}"
    if wait.reason is WaitReason.BEHIND_TEAMMATE:
        return f"{text}, counting those that are kept for an earlier gang of the team."
    return f"{text}."


def _outline(ledger: Ledger, gang: Gang) -> str:
    """A shortage without counts, and without the nodes that are of no use to the gang."""
    if not is_simple(ledger, gang):
        return _fit(ledger, gang)
    footprint = gang.demand.footprint
    if not (usable := ledger.eligible(gang).values()):
        return (
            f"0 of {gang.min_size} workers fit. No node suits its tolerations, selectors and GPUs"
        )
    causes = sorted({host.shortage(footprint) for host in usable if not host.slots(footprint)})
    return _fit(ledger, gang) + (f". Some nodes are {' or '.join(causes)}" if causes else "")


def _fit(ledger: Ledger, gang: Gang) -> str:
    fit, known = Room(ledger, with_state(gang, 0)).workers, gang.workload
    models = "" if gang.mixes or not gang.demand.gpus else " on one GPU model"
    text = f"{fit} of {gang.min_size} workers fit{models}"
    if known.divided_bytes and (missing := Room(ledger, gang).missing_bytes):
        lack = (
            f"{_size(missing / known.fill)} of memory is missing: the {_holders(gang)} that it"
            f" could get{models} cannot hold its {_size(known.divided_bytes)} of state beside"
            " working room and activations"
        )
        return lack if fit >= gang.min_size else f"{text}. {lack}"
    if fit >= gang.min_size and not is_simple(ledger, gang):
        return "Its workers do not fit together, given their sizes, pod affinity and spreading"
    if fit >= gang.min_size > Room(ledger, gang).workers:
        return "No one GPU model has both enough GPUs and enough memory for its state"
    return text


def _holders(gang: Gang) -> str:
    return "devices" if gang.demand.gpus else "pods"


def _size(nbytes: float) -> str:
    amount, unit = (nbytes / 2**30, "GiB") if nbytes >= 2**30 else (nbytes / 2**20, "MiB")
    return f"{max(amount, 0.1):.1f}".removesuffix(".0") + f" {unit}"


def _not_modelled(gang: Gang) -> str:
    parts = dict.fromkeys(
        part for each in gang.demands or [gang.demand] for part in each.unmodelled
    )
    return f" Not modelled of its resource claims: {_names(list(parts))}." if parts else ""


def _advice(ledger: Ledger, gang: Gang, placement: Placement) -> str:
    if not gang.demand.gpus:
        return ""
    counts, text = Counter(placement.nodes), ""
    gpus = {name: ledger.hosts[name].gpu_for(gang) for name in counts}
    if any(count > 1 and gpus[name].whole for name, count in counts.items()):
        text += (
            " Pods on one node exchange gradients over the network stack, not NVLink or PCIe:"
            " run one pod per node, with fewer workers and more GPUs for each."
        )
    if faulty := [name for name, gpu in gpus.items() if gpu.memory_errors]:
        text += f" A GPU on {_names(faulty)} has memory errors, but nothing else has room."
    return text


def _placement(gang: Gang, placement: Placement) -> str:
    prediction = placement.prediction
    counts = Counter(placement.nodes)
    nodes = _names([name if count == 1 else f"{count} on {name}" for name, count in counts.items()])
    if prediction.exchange > prediction.compute:
        limit = prediction.narrowest
    elif gang.workload.balanced or len(counts) == 1:
        limit = "compute"
    else:
        limit = f"compute on {prediction.slowest}"
    return (
        f"{nodes}: {prediction.step:.3g} s per step"
        f" ({prediction.compute:.3g} computing, {prediction.exchange:.3g} exchanging),"
        f" limited by {limit}"
    )


def _names(names: list[str]) -> str:
    rest = len(names) - _NODES_NAMED
    return ", ".join(names[:_NODES_NAMED]) + (f" and {rest} more" if rest > 0 else "")
