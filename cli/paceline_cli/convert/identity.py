"""Replaces the ways in which pods learned their place from the old controller: its labels, its
variables and its host names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paceline_cli.convert.mistake import RefusalError
from paceline_core.contract import env, gang
from paceline_core.pods import Json

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
INDEX = {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{gang.INDEX}']"}}}
FIRST_HOST = {"value": "$(MASTER_ADDR)"}
_OLD_KEY = re.compile(
    r"metadata\.(?:labels|annotations)\['((?:(?:training|trainer)\.kubeflow\.org"
    r"|jobset\.sigs\.k8s\.io|batch\.kubernetes\.io|volcano\.sh)/.*|job-name)'\]"
)
_REFERENCE = r"\$(?:\(\w+\)|\{\w+\}|\w+)"
_OLD_INPUTS = re.compile(r"/etc/volcano\b|\$[({]?(V[CK]_\w+|PET_RDZV_\w+)")
_INSTEAD = "Use RANK, WORLD_SIZE and MASTER_ADDR, which every worker gets"


@dataclass(frozen=True, kw_only=True)
class Identity:
    """What the old controller told the pods. Each value is a variable, without its name."""

    job: str
    roles: Sequence[str]
    """As they stand in host names. The first holds the first worker."""
    first: str = "0"
    """What follows its role in the first worker's host name."""
    keys: Mapping[str, Json] = field(default_factory=dict)
    """By label or annotation. One that is absent has no counterpart."""
    variables: Mapping[str, Json] = field(default_factory=dict)
    """Those that it set unasked."""


def carry_over(pod: Json, trainer: Json, old: Identity) -> None:
    """In place."""
    given = {each["name"] for each in trainer.get("env", ())}
    implied = [{"name": name, **each} for name, each in old.variables.items() if name not in given]
    if implied:
        trainer["env"] = [*implied, *trainer.get("env", ())]
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        for variable in container.get("env") or ():
            _repoint(variable, old)
        for holder, key in _texts(container):
            holder[key] = _rename_hosts(holder[key], old, is_trainer=container is trainer)
    known = {each["name"] for each in trainer.get("env", ())}
    for found in _OLD_INPUTS.finditer(text_of(trainer)):
        if found[1] not in known:
            what = found[1] or found[0]
            raise RefusalError(f"it reads {what}, which only its old controller gives. {_INSTEAD}")


def drop_reserved(trainer: Json, workers: int, warnings: list[str]) -> None:
    variables = trainer.get("env", [])
    for variable in [each for each in variables if each["name"] in env.RESERVED]:
        name, value = variable["name"], variable.get("value", "")
        variables.remove(variable)
        other_size = name == "WORLD_SIZE" and value.isdecimal() and int(value) != workers
        if other_size and re.search(r"\$[({]?WORLD_SIZE\b", text_of(trainer)):
            raise RefusalError(
                f"its command reads WORLD_SIZE as {value}, and Paceline sets that to the number of "
                f"workers, {workers}. Give the variable another name"
            )
        warnings.append(f"the variable {name} is dropped: Paceline sets it")


def text_of(container: Json) -> str:
    return "\n".join(holder[key] for holder, key in _texts(container))


def _texts(container: Json) -> Iterator[tuple[Any, str | int]]:
    for words in (container.get("command") or [], container.get("args") or []):
        yield from ((words, n) for n in range(len(words)))
    yield from ((each, "value") for each in container.get("env") or () if each.get("value"))


def _repoint(variable: Json, old: Identity) -> None:
    reference = (variable.get("valueFrom") or {}).get("fieldRef") or {}
    if found := _OLD_KEY.fullmatch(reference.get("fieldPath", "")):
        if found[1] not in old.keys:
            raise RefusalError(
                f"the variable {variable['name']} is read from {found[1]}, which has no "
                f"counterpart in this job and would be empty. {_INSTEAD}"
            )
        del variable["valueFrom"]
        variable.update(old.keys[found[1]])


def _rename_hosts(text: str, old: Identity, *, is_trainer: bool) -> str:
    """Pods have new names in each attempt, and only the first worker's is in a variable."""
    # After a single slash it is part of a path.
    job = rf"(?:(?<=//)|(?<![-\w/]))(?:{re.escape(old.job) or '(?!)'}|{_REFERENCE})"
    domain = rf"(?:\.(?:[-a-z0-9]|{_REFERENCE})+)*(?![-\w])"
    first = rf"{job}-(?:{re.escape(old.roles[0])}|{_REFERENCE})-{old.first}{domain}"
    first = rf"(?!{_REFERENCE}-{_REFERENCE}-{old.first}(?![.:])){first}"  # or it is just a name
    if is_trainer:
        text = re.sub(first, FIRST_HOST["value"], text)
    roles = "|".join(map(re.escape, old.roles))
    if other := re.search(rf"{job}-(?:{roles})-(?:\d|\$)[-\w.$(){{}}]*", text):
        raise RefusalError(f"it names the host {other[0]}, which will not exist. {_INSTEAD}")
    return text
