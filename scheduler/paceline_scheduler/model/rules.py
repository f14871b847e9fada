"""Which nodes a pod may use: selectors, node affinity, taints, and anti-affinity by host.

Rules that reach beyond one node are in `topology.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from paceline_core.pods import Json

HOSTNAME = "kubernetes.io/hostname"
HOLD_TAINT = "paceline.dev/preempting"
"""Keeps other schedulers' pods out of preempted room. The planner reserves that room itself."""
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Requirement(NamedTuple):
    """One expression of a label selector."""

    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        try:
            difference = int(value or "") - int(self.values[0])
        except ValueError:
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0


Selector = tuple[Requirement, ...]


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    for requirement in selector:  # noqa: SIM110 (twice as fast as `all`, and it runs for each node)
        if not requirement.holds(labels):
            return False
    return True


def read_selector(selector: Json, expressions: str = "matchExpressions") -> Selector:
    exact = (Requirement(k, "In", (v,)) for k, v in selector.get("matchLabels", {}).items())
    listed = selector.get(expressions, ())
    return (
        *exact,
        *(Requirement(e["key"], e["operator"], tuple(e.get("values", ()))) for e in listed),
    )


class Taint(NamedTuple):
    """A node's taint."""

    key: str
    value: str
    effect: str


class Toleration(NamedTuple):
    """A pod's toleration."""

    key: str
    value: str | None
    """None for any."""
    effect: str
    operator: str = "Equal"

    def covers(self, taint: Taint) -> bool:
        if self.key not in ("", taint.key) or self.effect not in ("", taint.effect):
            return False
        if self.operator in ("Gt", "Lt"):
            return Requirement("", self.operator, (self.value or "",)).holds({"": taint.value})
        return self.value in (None, taint.value)


class Term(NamedTuple):
    """A node selector term: both its labels and its fields must match."""

    labels: Selector
    fields: Selector = ()


class PodSelector(NamedTuple):
    """Picks pods by their labels, within some namespaces."""

    selector: Selector
    namespaces: frozenset[str] | None
    """None for all."""

    def selects(self, namespace: str, labels: Mapping[str, str]) -> bool:
        in_scope = self.namespaces is None or namespace in self.namespaces
        return in_scope and matches(self.selector, labels)


@dataclass(frozen=True, slots=True)
class NodeRules:
    """A pod's node selector, required node affinity and tolerations."""

    choices: tuple[tuple[Term, ...], ...] = ()
    """The node must satisfy one term of each."""
    tolerations: tuple[Toleration, ...] = ()
    source: str = "the pods' selector or affinity"

    def objection(self, name: str, labels: Mapping[str, str], taints: tuple[Taint, ...]) -> str:
        """Why the node cannot be used, to follow a count of nodes. Empty if it can."""
        for taint in taints:
            if taint.key != HOLD_TAINT and not any(t.covers(taint) for t in self.tolerations):
                return f"with the taint {taint.key}"
        fields = {"metadata.name": name}
        for terms in self.choices:
            if not any(matches(t.labels, labels) and matches(t.fields, fields) for t in terms):
                return f"outside {self.source}"
        return ""


def read_node_rules(spec: Json, *, narrowed: bool = False) -> NodeRules:
    """`narrowed` says that the required affinity is our own, and no rule of the pod's owner."""
    choices: list[tuple[Term, ...]] = []
    if spec.get("nodeSelector"):
        choices.append((Term(read_selector({"matchLabels": spec["nodeSelector"]})),))
    if not narrowed and (terms := required_terms(spec)) is not None:
        choices.append(read_terms(terms))
    tolerations = (
        Toleration(
            each.get("key", ""),
            None if each.get("operator") == "Exists" else each.get("value", ""),
            each.get("effect", ""),
            each.get("operator", "Equal"),
        )
        for each in spec.get("tolerations", ())
        if each.get("key") != HOLD_TAINT
    )
    return NodeRules(tuple(choices), tuple(tolerations))


def read_terms(terms: list[Json]) -> tuple[Term, ...]:
    read = (Term(read_selector(term), read_selector(term, "matchFields")) for term in terms)
    return tuple(term for term in read if any(term))  # an empty term matches nothing


def required_terms(spec: Json) -> list[Json] | None:
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED)
    return required["nodeSelectorTerms"] if required else None


def narrowed_to(nodes: list[str]) -> Json:
    """Node affinity for just these. `matchFields` takes one value, so each is a term."""
    field = {"key": "metadata.name", "operator": "In"}
    terms = [{"matchFields": [{**field, "values": [name]}]} for name in dict.fromkeys(nodes)]
    return {REQUIRED: {"nodeSelectorTerms": terms}}


def with_gpu_memory(least: float) -> Json:
    """Node affinity that tells an autoscaler which nodes not to buy. It allows a node that has
    neither label, since only its agent can tell."""

    def enough(key: str) -> Json:
        # Labels count mebibytes, and may leave out what the driver keeps.
        return {"key": key, "operator": "Gt", "values": [str(int(0.9 * least / 2**20))]}

    labels = "karpenter.k8s.aws/instance-gpu-memory", "nvidia.com/gpu.memory"
    unknown = [{"key": key, "operator": "DoesNotExist"} for key in labels]
    terms = [*([enough(key)] for key in labels), unknown]
    return {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": each} for each in terms]}}


def read_anti_affinity(spec: Json, namespace: str) -> tuple[PodSelector, ...]:
    """The pods that may not share its node."""
    terms = filter(_by_host, pod_terms(spec, "podAntiAffinity"))
    return tuple(read_pod_selector(term, namespace) for term in terms)


def read_pod_selector(term: Json, namespace: str) -> PodSelector:
    spaces = None if "namespaceSelector" in term else frozenset(term.get("namespaces", [namespace]))
    return PodSelector(read_selector(term["labelSelector"]), spaces)


def depends_on_node_alone(spec: Json) -> bool:
    """Whether a node's labels, taints and own pods are all that kube-scheduler will check."""
    volumes = spec.get("volumes", ())
    return not (
        any("persistentVolumeClaim" in volume or "ephemeral" in volume for volume in volumes)
        or spec.get("resourceClaims")
        or spec.get("topologySpreadConstraints")
        or pod_terms(spec, "podAffinity")
        or not all(map(_by_host, pod_terms(spec, "podAntiAffinity")))
    )


def unchecked(spec: Json) -> str:
    """A rule of the pod that only kube-scheduler can check, in words. Empty if there is none."""
    terms = [*pod_terms(spec, "podAffinity"), *pod_terms(spec, "podAntiAffinity")]
    return "" if all(map(is_readable, terms)) else "the selectors of its pod affinity"


def pod_terms(spec: Json, kind: str) -> list[Json]:
    terms: list[Json] = spec.get("affinity", {}).get(kind, {}).get(REQUIRED, [])
    return terms


def is_readable(term: Json) -> bool:
    """Namespaces' labels are not watched."""
    return "labelSelector" in term and not term.get("namespaceSelector")


def _by_host(term: Json) -> bool:
    return term["topologyKey"] == HOSTNAME and is_readable(term)
