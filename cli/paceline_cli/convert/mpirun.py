"""Moves an MPIJob's mpirun command from its Launcher to the workers."""

import posixpath
import re

from paceline_cli.convert import scalars
from paceline_cli.convert.mistake import MistakeError
from paceline_core import mpi
from paceline_core.pods import Json

# How many values follow each of mpiexec's flags, where that is not one.
_ARITY = dict.fromkeys(["mca", "gmca", "omca", "pmixmca", "prtemca", "genv", "env"], 2)
_ARITY |= dict.fromkeys(
    [
        *("allow-run-as-root", "oversubscribe", "nooversubscribe", "use-hwthread-cpus", "nolocal"),
        *("tag-output", "timestamp-output", "merge-stderr-to-stdout", "prepend-rank", "l", "xml"),
        *("display-map", "display-allocation", "report-bindings", "print-rank-map", "noprefix"),
        *("verbose", "v", "quiet", "q", "d", "debug-daemons", "leave-session-attached"),
        *("bynode", "byslot", "bycore", "pernode", "bind-to-core", "bind-to-socket"),
        *("genvall", "envall", "genvnone", "envnone", "enable-recovery", "continuous"),
    ],
    0,
)
_AS_PACELINE_DOES = {("allow-run-as-root",), ("bind-to", "none"), ("map-by", "slot")}
_OWN_PATH = re.compile(r"\$[({]?PATH\b")


def move(launcher: Json, trainer: Json, ranks: int, warnings: list[str]) -> None:
    """What followed mpirun becomes the trainer's command, and its flags variables."""
    scalars.retype(launcher, "V1Container")
    words = [word for key in ("command", "args") for word in launcher.pop(key, None) or ()]
    if not words or posixpath.basename(words[0]) not in ("mpirun", "mpiexec"):
        raise MistakeError(launcher, "command", "of the Launcher must start with mpirun or mpiexec")
    program = words.pop(0)
    variables = {each["name"]: each for each in trainer.get("env", ())}
    passed = {each["name"]: each for each in launcher.pop("env", None) or ()}
    if folder := launcher.pop("workingDir", None):
        trainer["workingDir"] = folder  # mpirun starts the ranks in its own
    while words[0].startswith("-"):
        flag, *values = words.pop(0).lstrip("-").split("=", 1)
        values += [words.pop(0) for _ in range(_ARITY.get(flag, 1) - len(values))]
        if variable := _variable(flag, values):
            variables[variable["name"]] = variable
        elif flag == "x":
            variables |= {name: passed[name] for name in values if name in passed}
        elif flag in ("wdir", "wd"):
            trainer["workingDir"] = posixpath.join(trainer.get("workingDir", ""), values[0])
        elif flag == "prefix":
            program = posixpath.join(values[0], "bin", posixpath.basename(program))
        elif flag in ("n", "np"):
            if values != [str(ranks)]:
                warnings.append(f"-{flag} {values[0]} is dropped: all {ranks} slots run")
        elif (flag, *values) not in _AS_PACELINE_DOES:
            warnings.append(f"mpiexec's -{' '.join([flag, *values])} is dropped")
    lost = (name for name, each in passed.items() if variables.get(name) != each)
    warnings += [f"the Launcher's variable {name} is dropped" for name in lost]
    _keep_findable(program, variables, passed, warnings)
    trainer["command"] = words
    trainer.pop("env", None)
    if variables:
        trainer["env"] = list(variables.values())


def _keep_findable(program: str, variables: Json, passed: Json, warnings: list[str]) -> None:
    """A worker looks for python3 and mpiexec on its own PATH, where the Launcher had its own."""
    if "/" in program:
        variables[mpi.MPIEXEC] = {"name": mpi.MPIEXEC, "value": program}
    elif "PATH" in passed and "PATH" not in variables:
        warnings.append(
            f"{program} was found on the Launcher's PATH, {passed['PATH'].get('value')}. Unless "
            f"the image's PATH has it too, set {mpi.MPIEXEC} to its full path"
        )
    if _OWN_PATH.search(path := variables.get("PATH", {}).get("value") or ""):
        del variables["PATH"]
        warnings.append(
            f"PATH={path} is dropped: Kubernetes does not put the image's PATH into it, so python3 "
            "would not be found. Write all its folders out"
        )


def _variable(flag: str, values: list[str]) -> Json | None:
    if flag in ("mca", "gmca", "omca"):
        return {"name": f"OMPI_MCA_{values[0]}", "value": values[1]}
    if flag in ("genv", "env"):
        return {"name": values[0], "value": values[1]}
    if flag == "x" and "=" in values[0]:
        return dict(zip(("name", "value"), values[0].split("=", 1), strict=True))
    return None
