"""The pod template. Only what Paceline itself reads is spelled out; the rest passes through."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from paceline_core import quantity
from paceline_core.api.base import Model, rules
from paceline_core.contract import env, gang


def _quantity(value: Any) -> Any:
    quantity.parse_quantity(value if isinstance(value, int | float) else str(value))
    return value


Quantity = Annotated[
    Any,
    PlainValidator(_quantity),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": quantity.PATTERN}),
]
# A pod takes `cpu: 0.5`, which a schema's int-or-string would refuse.
_PodQuantity = Annotated[
    Any, PlainValidator(_quantity), WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})
]


def of_trainer(pod_spec: str, test: str) -> str:
    """A CEL expression for a test that the trainer container, `{0}` in it, must pass."""
    containers, named = f"{pod_spec}.containers", f"c.name == '{gang.TRAINER}'"
    by_name = f"{containers}.all(c, !({named}) || ({test.format('c')}))"
    return f"({containers}.exists(c, {named}) ? {by_name} : ({test.format(f'{containers}[0]')}))"


class _Open(Model):
    model_config = ConfigDict(extra="allow", populate_by_name=False)


class Variable(_Open):
    name: str = Field(max_length=1024)
    """The variable's name."""
    value: str | None = None
    """Its value. Quote numbers."""


class Resources(_Open):
    requests: dict[str, _PodQuantity] | None = None
    """What is set aside for the container."""
    limits: dict[str, _PodQuantity] | None = None
    """What the container may not exceed."""


class Container(_Open):
    name: str
    """The container named `trainer`, or else the first, does the training."""
    image: str = Field(min_length=1)
    """The container's image."""
    command: list[str] | None = None
    """`[python, train.py]` for one process a worker; `[torchrun, train.py]` for several."""
    args: list[str] | None = None
    """Arguments that follow the command."""
    env: list[Variable] | None = Field(None, max_length=2000)
    """Environment variables. Those that carry ranks and addresses are Paceline's to set."""
    resources: Resources | None = None
    """CPU, memory and GPUs for each worker."""

    @property
    def words(self) -> list[str]:
        return [*(self.command or ()), *(self.args or ())]

    @property
    def program(self) -> str:
        """Empty if it is the image's entry point."""
        return self.command[0].rpartition("/")[2] if self.command else ""


_RESERVED = sorted(env.RESERVED)
_LEAVES_RANKS = (
    of_trainer("self", f"!has({{0}}.env) || {{0}}.env.all(v, !(v.name in {_RESERVED}))"),
    f"the trainer's env may not set what Paceline sets: {', '.join(_RESERVED)}",
)


class PodSpec(_Open):
    model_config = ConfigDict(json_schema_extra=rules(_LEAVES_RANKS))

    containers: list[Container] = Field(min_length=1, max_length=64)
    """The pod's containers."""
    termination_grace_period_seconds: int | None = Field(None, ge=0)
    """Time to save after SIGTERM. Default: 300 with `checkpoint` or `outputs`, else 30."""

    @property
    def trainer(self) -> Container:
        return next((c for c in self.containers if c.name == gang.TRAINER), self.containers[0])

    @property
    def master_port(self) -> int:
        chosen = [v.value or "" for v in self.trainer.env or () if v.name == "MASTER_PORT"]
        if not chosen:
            return env.DEFAULT_MASTER_PORT
        if not (chosen[-1].isdecimal() and 0 < int(chosen[-1]) < 65536):
            raise ValueError("MASTER_PORT must be a literal port number; or leave it out")
        return int(chosen[-1])

    @model_validator(mode="after")
    def _leaves_rendezvous_to_us(self) -> Self:
        if taken := sorted({v.name for v in self.trainer.env or ()} & env.RESERVED):
            raise ValueError(f"remove {', '.join(taken)} from the trainer's env: Paceline sets it")
        _ = self.master_port
        return self

    @model_validator(mode="after")
    def _joins_no_pod_group(self) -> Self:
        # kube-scheduler would preempt for such a group by itself, pod by pod.
        if (self.model_extra or {}).get("schedulingGroup"):
            raise ValueError("remove schedulingGroup: Paceline makes the workers a gang itself")
        return self


class PodMetadata(_Open):
    labels: dict[str, str] | None = None
    """Labels for every worker."""
    annotations: dict[str, str] | None = None
    """Annotations for every worker."""


class PodTemplate(Model):
    metadata: PodMetadata | None = None
    """The pods' labels and annotations."""
    spec: PodSpec
    """An ordinary pod spec: see `kubectl explain pod.spec`."""
