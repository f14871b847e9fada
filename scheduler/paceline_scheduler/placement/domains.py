"""Checks pod affinity, anti-affinity and spreading as kube-scheduler does, one pod after another.

A domain is the nodes that share one value of a label: a zone, a rack, or a single host.
"""

from collections import Counter
from collections.abc import Iterator

from paceline_scheduler.model.records import Demand, Footprint, Node
from paceline_scheduler.model.rules import NodeRules, PodSelector
from paceline_scheduler.model.topology import Spread
from paceline_scheduler.placement.ledger import Host, Ledger

_Domain = tuple[str, str | None]


def is_constrained(ledger: Ledger, demand: Demand) -> bool:
    """Whether a pod's nodes depend on what runs on other nodes."""
    pod = demand.footprint
    return bool(demand.topology or pod.domain_anti_affinity) or any(_barred_from(ledger, pod))


def attracts(demand: Demand, other: Footprint) -> bool:
    """Whether the pod's affinity asks to be near this one."""
    terms = demand.topology.affinity
    return bool(terms) and all(_picks(term.pods, other) for term in terms)


def hinders(other: Footprint, demand: Demand) -> bool:
    """Whether this pod can keep the other off nodes besides its own."""
    pod = demand.footprint
    own = [t.pods for t in pod.domain_anti_affinity] + [s.pods for s in demand.topology.spreads]
    return any(_picks(pods, other) for pods in own) or any(
        _picks(term.pods, pod) for term in other.domain_anti_affinity
    )


class Domains:
    """What one kind of pod must know of each domain. `add` counts one more such pod."""

    def __init__(self, ledger: Ledger, demand: Demand) -> None:
        self._demand, self._pod = demand, demand.footprint
        self._near: set[_Domain] = set()
        self._barred = set(_barred_from(ledger, self._pod))
        self._counts = {spread: Counter[str]() for spread in demand.topology.spreads}
        self._least: dict[Spread, int] = {}
        for host in ledger.hosts.values():
            self._count(host.node, host.tenants)

    @property
    def is_first(self) -> bool:
        """The pods want to be near each other, and none is placed yet: the first goes anywhere."""
        return not self._near and attracts(self._demand, self._pod)

    def add(self, host: Host) -> None:
        self._count(host.node, [self._pod])
        self._least.clear()

    def objection(self, host: Host) -> str:
        """Why one more pod cannot go there, to follow a count of nodes. Empty if it can."""
        labels = host.node.labels
        for _, key in self._demand.topology.affinity:
            if key not in labels or not ((key, labels[key]) in self._near or self.is_first):
                return "away from the pods that its pod affinity asks for"
        if self._barred and not self._barred.isdisjoint(labels.items()):
            return "barred by anti-affinity"
        for spread, counts in self._counts.items():
            if (value := labels.get(spread.topology_key)) is None:
                return f"without the label {spread.topology_key}"
            if (
                counts[value] + _picks(spread.pods, self._pod) - self._floor(spread)
                > spread.max_skew
            ):
                return "barred by its topology spread constraints"
        return ""

    def _floor(self, spread: Spread) -> int:
        if spread not in self._least:
            counts = self._counts[spread]
            self._least[spread] = min(counts.values()) if len(counts) >= spread.min_domains else 0
        return self._least[spread]

    def _count(self, node: Node, pods: list[Footprint]) -> None:
        labels, affinity = node.labels, self._demand.topology.affinity
        if affinity and any(attracts(self._demand, pod) for pod in pods):
            self._near.update((key, labels[key]) for _, key in affinity if key in labels)
        for selector, key in self._pod.domain_anti_affinity:
            if any(_picks(selector, pod) for pod in pods):
                self._barred.add((key, labels.get(key)))
        for spread, counts in self._counts.items():
            if self._takes_part(node, spread):
                counts[labels[spread.topology_key]] += sum(_picks(spread.pods, p) for p in pods)

    def _takes_part(self, node: Node, spread: Spread) -> bool:
        if any(each.topology_key not in node.labels for each in self._counts):
            return False
        own = self._demand.rules[0] if self._demand.rules else NodeRules()
        rules = own if spread.honours_affinity else NodeRules((), own.tolerations)
        taints = node.taints if spread.honours_taints else ()
        return not rules.objection(node.name, node.labels, taints)


def _barred_from(ledger: Ledger, pod: Footprint) -> Iterator[_Domain]:
    """The domains that other pods' anti-affinity closes to this one."""
    for name, other in ledger.domain_repellers:
        for selector, key in other.domain_anti_affinity:
            if _picks(selector, pod):
                yield key, ledger.hosts[name].node.labels.get(key)


def _picks(selector: PodSelector, pod: Footprint) -> bool:
    return selector.selects(pod.namespace, pod.labels)
