"""Puts the scheduler's decisions into words that a person can act on."""

from collections import Counter

from paceline_scheduler.model.records import Gang
from paceline_scheduler.placement.ledger import Ledger, Room
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue.cycle import Wait

_NODES_NAMED = 6


def placed(ledger: Ledger, gang: Gang, placement: Placement) -> str:
    basis = (
        "earlier runs"
        if gang.workload.seconds
        else "hints"
        if gang.workload.hinted_seconds
        else "defaults"
    )
    text = f"{_placement(gang, placement)}, going by {basis}."
    if placement.runner_up:
        text += f" Runner-up: {_placement(gang, placement.runner_up)}."
    if blind := [n for n in dict.fromkeys(placement.nodes) if not ledger.hosts[n].profile.measured]:
        text += f" No current measurements of {_names(blind)}."
    return text + _advice(ledger, gang, placement)


def shortage(ledger: Ledger, gang: Gang) -> str:
    footprint, causes = gang.demand.footprint, Counter[str]()
    for host in ledger.hosts.values():
        if cause := host.objection(gang):
            causes[cause] += 1
        else:
            slots = min(host.slots(footprint), gang.min_size)
            causes[f"with room for {slots}" if slots else host.shortage(footprint)] += 1
    fit = Room(ledger, gang).workers
    nodes = ", ".join(f"{count} {cause}" for cause, count in causes.most_common(6)) or "none"
    models = "" if gang.mixes or not gang.demand.gpus else " on one GPU model"
    return f"{fit} of {gang.min_size} workers fit{models}. Nodes: {nodes}"


def waiting(wait: Wait, shortage: str) -> str:
    if wait.fits_nowhere:
        return f"{shortage}. It would not fit even if every other gang ended."
    # Rounded far back, or each start would rewrite every waiting gang.
    ahead = wait.ahead
    place = str(ahead + 1) if ahead < 10 else f"beyond {10 ** (len(str(ahead)) - 1)}"
    text = f"{shortage}. Place in the queue: {place}."
    if wait.clearing:
        return f"{text} Room is being cleared for it."
    return f"{text} Room is reserved for it as other gangs end." if wait.reserved else text


def _advice(ledger: Ledger, gang: Gang, placement: Placement) -> str:
    if not gang.demand.gpus:
        return ""
    counts, text = Counter(placement.nodes), ""
    gpus = {name: ledger.hosts[name].gpu_for(gang) for name in counts}
    if any(count > 1 and gpus[name].whole for name, count in counts.items()):
        text += (
            " Pods on one node exchange gradients over the network stack, not NVLink or PCIe:"
            " run one pod a node, with fewer workers and more GPUs for each."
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
        f"{nodes}: {prediction.step:.3g} s a step"
        f" ({prediction.compute:.3g} computing, {prediction.exchange:.3g} exchanging),"
        f" limited by {limit}"
    )


def _names(names: list[str]) -> str:
    rest = len(names) - _NODES_NAMED
    return ", ".join(names[:_NODES_NAMED]) + (f" and {rest} more" if rest > 0 else "")
