"""Rules about where other pods are: pod affinity, anti-affinity and topology spread constraints.

Anti-affinity by host is in `rules.py`: it is common, and the ledger checks it node by node.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from paceline_core.pods import Json
from paceline_scheduler.model import rules
from paceline_scheduler.model.rules import HOSTNAME, PodSelector, Requirement


class PodTerm(NamedTuple):
    """Some pods, and the node label whose value says what counts as near them."""

    pods: PodSelector
    topology_key: str


class Spread(NamedTuple):
    """A topology spread constraint that kube-scheduler enforces."""

    pods: PodSelector
    topology_key: str
    max_skew: int
    min_domains: int = 1
    honours_affinity: bool = True
    honours_taints: bool = False


@dataclass(frozen=True, slots=True)
class TopologyRules:
    """A pod's required pod affinity, and its spreading. False if it has neither."""

    affinity: tuple[PodTerm, ...] = ()
    spreads: tuple[Spread, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.affinity or self.spreads)


def read_topology_rules(spec: Json, namespace: str, labels: Mapping[str, str]) -> TopologyRules:
    spreads = (
        _spread(each, namespace, labels)
        for each in spec.get("topologySpreadConstraints", ())
        if each["whenUnsatisfiable"] == "DoNotSchedule" and "labelSelector" in each
    )
    affinity = rules.pod_terms(spec, "podAffinity")
    # An existing pod counts only if it matches every term, so a part of them would mislead.
    readable = all(map(rules.is_readable, affinity))
    return TopologyRules(_terms(affinity if readable else [], namespace), tuple(spreads))


def read_domain_anti_affinity(spec: Json, namespace: str) -> tuple[PodTerm, ...]:
    terms = filter(rules.is_readable, rules.pod_terms(spec, "podAntiAffinity"))
    return _terms([term for term in terms if term["topologyKey"] != HOSTNAME], namespace)


def _terms(terms: list[Json], namespace: str) -> tuple[PodTerm, ...]:
    return tuple(PodTerm(rules.read_pod_selector(t, namespace), t["topologyKey"]) for t in terms)


def _spread(constraint: Json, namespace: str, labels: Mapping[str, str]) -> Spread:
    keys = (key for key in constraint.get("matchLabelKeys", ()) if key in labels)
    like_it = (Requirement(key, "In", (labels[key],)) for key in keys)
    selector = (*rules.read_selector(constraint["labelSelector"]), *like_it)
    return Spread(
        PodSelector(selector, frozenset([namespace])),
        constraint["topologyKey"],
        constraint["maxSkew"],
        constraint.get("minDomains", 1),
        honours_affinity=constraint.get("nodeAffinityPolicy") != "Ignore",
        honours_taints=constraint.get("nodeTaintsPolicy") == "Honor",
    )
