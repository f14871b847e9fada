"""What a pod's volume claims say of its nodes, as far as the planner can tell."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from paceline_core.pods import Json
from paceline_scheduler.model.records import Demand
from paceline_scheduler.model.rules import NodeRules, Requirement, Term, Toleration, read_terms

_ZONE_LABELS = ("topology.kubernetes.io/", "failure-domain.beta.kubernetes.io/")
_ANY_TAINT = (Toleration("", None, ""),)


@dataclass(frozen=True, slots=True)
class VolumeClaim:
    """A PersistentVolumeClaim. `volume` is empty until it is bound."""

    namespace: str
    name: str
    volume: str
    storage_class: str
    for_one_pod: bool


@dataclass(frozen=True, slots=True)
class Storage:
    """A PersistentVolume, or a StorageClass that waits for a pod before it binds a claim."""

    name: str
    nodes: tuple[Term, ...] = ()
    """A node must satisfy one of these, if there are any."""
    complete: bool = True
    """Nothing but `nodes` limits where it can be used."""


def read_claim(body: Json) -> VolumeClaim | None:
    metadata, spec = body["metadata"], body["spec"]
    if "deletionTimestamp" in metadata:
        return None
    bound = body.get("status", {}).get("phase") == "Bound"
    return VolumeClaim(
        metadata["namespace"],
        metadata["name"],
        spec["volumeName"] if bound else "",
        spec.get("storageClassName", ""),
        "ReadWriteOncePod" in spec.get("accessModes", ()),
    )


def read_volume(body: Json) -> Storage:
    metadata = body["metadata"]
    terms = body["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", [])
    zonal = any(key.startswith(_ZONE_LABELS) for key in metadata.get("labels", {}))
    return Storage(metadata["name"], read_terms(terms), complete=bool(terms) or not zonal)


def read_storage_class(body: Json) -> Storage | None:
    if body.get("volumeBindingMode") != "WaitForFirstConsumer":
        return None
    allowed = (each["matchLabelExpressions"] for each in body.get("allowedTopologies", ()))
    terms = (
        Term(tuple(Requirement(e["key"], "In", tuple(e["values"])) for e in t)) for t in allowed
    )
    provisions = body["provisioner"] != "kubernetes.io/no-provisioner"
    return Storage(body["metadata"]["name"], tuple(terms), complete=provisions)


class Volumes:
    """The cluster's claims and storage at one moment. Unless `loaded`, none is known."""

    def __init__(
        self,
        claims: Iterable[VolumeClaim] = (),
        volumes: Iterable[Storage] = (),
        classes: Iterable[Storage] = (),
        *,
        loaded: bool = False,
    ) -> None:
        self._claims = {(claim.namespace, claim.name): claim for claim in claims}
        self._volumes = {each.name: each for each in volumes}
        self._classes = {each.name: each for each in classes}
        self._loaded = loaded

    def obstacle(self, namespace: str, names: Iterable[str]) -> str:
        """Why a pod with these claims can bind on no node at all. Empty if it may."""
        for name in names if self._loaded else ():
            if (claim := self._claims.get((namespace, name))) is None:
                return f"the volume claim {name} does not exist, or is being deleted"
            if not claim.volume and claim.storage_class not in self._classes:
                return f"the volume claim {name} is not bound to a volume yet"
        return ""

    def narrow(self, demand: Demand, names: Iterable[str]) -> Demand:
        """The demand of a pod that also needs these claims."""
        for name in names:
            claim, storage = self._claims.get((demand.footprint.namespace, name)), None
            if claim and claim.volume:
                storage = self._volumes.get(claim.volume)
            elif claim:
                storage = self._classes.get(claim.storage_class)
            if storage and storage.nodes:
                rules = NodeRules((storage.nodes,), _ANY_TAINT, "the reach of its volumes")
                demand = replace(demand, rules=(*demand.rules, rules))
            if not (claim and storage and storage.complete) or claim.for_one_pod:
                demand = replace(demand, unchecked=f"the volume claim {name}")
        return demand
