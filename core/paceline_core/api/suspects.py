"""The nodes under suspicion, and the evidence against them, as they are stored.

The operator keeps them in a ConfigMap of Paceline's namespace. The scheduler reads it, and an
administrator's `paceline nodes --clear` writes to it. Times are in seconds of Unix time.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from paceline_core.api.base import Model

CONFIG_MAP = "paceline-suspect-nodes"
KEY = "suspects.v1.json"
"""Fields may be added. Any other change needs a new key beside this one."""

Seconds = Annotated[int, Field(ge=0, le=10**11)]


class Accusation(Model):
    """One job's failure that points at a node."""

    namespace: str
    job: str
    uid: str
    time: Seconds
    refused_devices: bool = False
    """The kubelet could not give the job its devices, which no script can bring about."""


class Suspicion(Model):
    evidence: Literal["jobs", "agent"]
    message: str
    until: Seconds


class NodeRecord(Model):
    suspicion: Suspicion | None = None
    accusations: tuple[Accusation, ...] = ()
    device_faults: int = 0
    """Lost GPUs and uncorrected memory errors, as its agent last counted them."""
    device_faults_time: Seconds = 0
    """When that count last changed."""
    cleared_time: Seconds = 0
    """Evidence up to this time no longer counts."""


class Suspects(Model):
    nodes: dict[str, NodeRecord] = Field(default_factory=dict)

    def at(self, now: float) -> dict[str, Suspicion]:
        """A suspicion ends by itself, even while no operator runs."""
        found = ((name, record.suspicion) for name, record in self.nodes.items())
        return {name: each for name, each in found if each and now < each.until}

    def cleared(self, name: str, now: float) -> Self:
        fields = {"suspicion": None, "accusations": (), "cleared_time": int(now) + 1}
        record = self.nodes.get(name, NodeRecord()).model_copy(update=fields)
        return self.model_copy(update={"nodes": self.nodes | {name: record}})

    def written_into(self, config_map: dict[str, Any] | None) -> dict[str, Any]:
        """It keeps the version that was read, so a write in between makes this one fail."""
        body = config_map or {"metadata": {"name": CONFIG_MAP}}
        text = self.model_dump_json(by_alias=True, exclude_defaults=True)
        return body | {"data": (body.get("data") or {}) | {KEY: text}}


def read(config_map: dict[str, Any] | None) -> Suspects:
    """A store that is missing or damaged holds nothing against any node."""
    try:
        return Suspects.model_validate_json(((config_map or {}).get("data") or {}).get(KEY, "{}"))
    except ValidationError:
        return Suspects()
