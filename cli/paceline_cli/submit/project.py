"""A whole folder. It travels packed in ConfigMaps, and an init container unpacks it."""

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from paceline_cli import output
from paceline_cli.errors import CliError
from paceline_cli.submit import archive, parts, selection, shell, unpack
from paceline_cli.submit.code import Code, literal
from paceline_cli.submit.options import SubmitOptions
from paceline_core.pods import Json

_PARTS_VOLUME = "project-parts"
_MOST_INSIDE = 200 << 10
"""Kubernetes allows an object 256 KiB of annotations."""

_FOLDER, _PARTS, _VENV = "/paceline/project", "/paceline/parts", "/paceline/venv"


def read(folder: Path, options: SubmitOptions, *, runs_entry: bool = True) -> Code:
    if runs_entry and not options.entry:
        raise CliError(f"{folder} is a folder: say which script in it to run, with --entry")
    chosen = selection.select(folder, options.include)
    target = _target(folder, chosen, options.entry) if runs_entry and options.entry else []
    wanted = options.requirements and _sent(folder, chosen, options.requirements, "--requirements")
    for note in chosen.notes():
        output.tell(note)
    _warn_of_links(folder, chosen.sizes)
    return replace(
        packed({path: folder / path for path in chosen.sizes}, _FOLDER, wanted),
        title=folder.resolve().name,
        target=target,
        shell=shell.interpreter(folder / target[0]) if len(target) == 1 else (),
    )


def packed(sources: Mapping[Path, Path], folder: str, requirements: str | None = None) -> Code:
    """The files as they arrive in the pod's `folder`, with nothing to run yet."""
    pieces = archive.pack(sources)
    digests = ",".join(parts.digest(part.data) for part in pieces)
    stored = {each["metadata"]["name"]: each for each in map(parts.config_map, pieces)}
    install = [requirements, _VENV] if requirements else []
    # The volume's name tells the operator that other code is another workload.
    mounts = [{"name": f"project-{parts.digest(digests.encode())}", "mountPath": folder}]
    mounts += [{"name": "venv", "mountPath": _VENV}] if install else []
    maps = [{"configMap": {"name": name}} for name in stored]
    words = ["python", "-I", "-c", inspect.getsource(unpack), _PARTS, digests, *install]
    return Code(
        activator=f"{_VENV}/bin/{unpack.ACTIVATOR}" if install else None,
        trainer={"workingDir": folder, "volumeMounts": mounts},
        volumes=[
            *({"name": mount["name"], "emptyDir": {}} for mount in mounts),
            {"name": _PARTS_VOLUME, "projected": {"sources": maps}},
        ],
        unpacker={
            "command": [literal(word) for word in words],
            "workingDir": folder,
            "volumeMounts": [*mounts, {"name": _PARTS_VOLUME, "mountPath": _PARTS}],
        },
        config_maps=list(stored.values()),
    )


def parts_of(job: Json) -> list[str]:
    """The names of the ConfigMaps that hold the job's project, if it has one."""
    volumes = job["spec"]["template"]["spec"].get("volumes") or ()
    return [
        source["configMap"]["name"]
        for volume in volumes
        if volume.get("name") == _PARTS_VOLUME and "projected" in volume
        for source in volume["projected"]["sources"]
        if "configMap" in source
    ]


def carry_inside(jobs: Iterable[Json], config_maps: Iterable[Json]) -> bool:
    """Move a small project into the jobs' annotations, so that they need nothing beside them."""
    data = {name: text for each in config_maps for name, text in each["binaryData"].items()}
    if sum(map(len, data.values())) > _MOST_INSIDE:
        return False
    notes = {f"paceline.dev/{name}": text for name, text in data.items()}
    items = [
        {"path": name + unpack.AS_TEXT, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
        for name, key in zip(data, notes, strict=True)
    ]
    for template in (job["spec"]["template"] for job in jobs):
        metadata = template.setdefault("metadata", {})
        metadata["annotations"] = metadata.get("annotations", {}) | notes
        for volume in template["spec"]["volumes"]:
            if volume["name"] == _PARTS_VOLUME:
                volume["projected"] = {"sources": [{"downwardAPI": {"items": items}}]}
    return True


def _target(folder: Path, chosen: selection.Selection, entry: str) -> list[str]:
    module = Path(*entry.split("."))
    if not (folder / entry).is_file() and (
        Path(f"{module}.py") in chosen.sizes or module / "__main__.py" in chosen.sizes
    ):
        return ["-m", entry]
    path = _sent(folder, chosen, entry, "--entry")
    return [f"./{path}" if path.startswith("-") else path]


def _sent(folder: Path, chosen: selection.Selection, name: str, flag: str) -> str:
    path = Path(os.path.relpath(folder / name, folder))
    if (folder / path).is_file():
        if path in chosen.sizes:
            return path.as_posix()
        if reason := chosen.why_not(path):
            raise CliError(f"{flag} {name} would not be sent, since {reason}. Add --include {path}")
    raise CliError(f"{flag} takes a file's path within {folder}, and there is no {name} in it")


def _warn_of_links(folder: Path, files: Iterable[Path]) -> None:
    root = folder.resolve()
    for path in files:
        if (link := root / path).is_symlink():
            target = link.readlink()
            place = Path(os.path.normpath(link.parent / target))
            if target.is_absolute() or not place.is_relative_to(root):
                warning = f"{path} is sent as a link to {target}, which the workers must have too"
                output.tell(f"warning: {warning}")
