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
_METADATA = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")
# Older controllers' keys have no prefix. Any other prefix is the cluster's, which still sets it.
_OLD_KEY = re.compile(
    r"[^/]*|(?:.*\.)?(?:kubeflow\.org|jobset\.sigs\.k8s\.io|batch\.kubernetes\.io|volcano\.sh"
    r"|scheduling\.(?:x-)?k8s\.io|kueue\.x-k8s\.io|kai\.scheduler)/.*"
)
_REFERENCE = r"\$(?:\(\w+\)|\{\w+\}|\w+)"
_OLD_INPUTS = re.compile(r"/etc/volcano\b|\$[({]?(V[CK]_\w+|PET_RDZV_\w+)")
_OWN_NAME = [{"fieldRef": {"fieldPath": "metadata.name", **v}} for v in ({}, {"apiVersion": "v1"})]
_PARSES = r"(?:\| *(?:awk|cut|grep|rev|sed)\b|=[=~] )"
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


def carry_over(template: Json, trainer: Json, old: Identity) -> None:
    """In place."""
    pod, given = template["spec"], {each["name"] for each in trainer.get("env", ())}
    implied = [{"name": name, **each} for name, each in old.variables.items() if name not in given]
    if implied:
        trainer["env"] = [*implied, *trainer.get("env", ())]
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        for variable in container.get("env") or ():
            _repoint(variable, template, old)
        for holder, key in _texts(container):
            holder[key] = _rename_hosts(holder[key], old, is_trainer=container is trainer)
    _check_files(template)
    _check_inputs(trainer)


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


def _lost_key(source: Json, template: Json) -> str | None:
    """The label or annotation that `source` reads, if the new pods will not have it."""
    found = _METADATA.fullmatch((source.get("fieldRef") or {}).get("fieldPath", ""))
    if not found or found[2] in template.get("metadata", {}).get(found[1], ()):
        return None
    return found[2] if _OLD_KEY.fullmatch(found[2]) else None


def _would_be_empty(what: str, key: str) -> RefusalError:
    return RefusalError(
        f"{what} is read from {key}, which has no counterpart in this job and would be empty. "
        + _INSTEAD
    )


def _repoint(variable: Json, template: Json, old: Identity) -> None:
    if key := _lost_key(variable.get("valueFrom") or {}, template):
        if key not in old.keys:
            raise _would_be_empty(f"the variable {variable['name']}", key)
        del variable["valueFrom"]
        variable.update(old.keys[key])


def _check_files(template: Json) -> None:
    for volume in template["spec"].get("volumes") or ():
        for source in (volume.get("projected") or {}).get("sources") or [volume]:
            for file in (source.get("downwardAPI") or {}).get("items") or ():
                if key := _lost_key(file, template):
                    raise _would_be_empty(f"the file {file['path']}", key)


def _check_inputs(trainer: Json) -> None:
    variables, text = trainer.get("env", ()), text_of(trainer)
    known = {each["name"] for each in variables}
    for found in _OLD_INPUTS.finditer(text):
        if found[1] not in known:
            what = found[1] or found[0]
            raise RefusalError(f"it reads {what}, which only its old controller gives. {_INSTEAD}")
    own = [each["name"] for each in variables if each.get("valueFrom") in _OWN_NAME]
    name = "|".join(map(re.escape, ["HOSTNAME", "hostname", *own]))
    if parsed := re.search(rf"""\$\{{(?:{name})[#%/]|[$(`{{](?:{name})[)}}"]* *{_PARSES}""", text):
        raise RefusalError(
            f"it takes its place from its pod's name, at `{parsed[0]}`, and pods are named in "
            f"another way now. {_INSTEAD}"
        )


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
