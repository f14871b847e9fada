"""A job for each value of a parameter, or for each combination of several."""

import itertools
import math
import re
import secrets
from collections.abc import Mapping, Sequence

from paceline_cli.errors import CliError
from paceline_cli.submit import manifests
from paceline_cli.submit.code import Code
from paceline_cli.submit.options import SubmitOptions
from paceline_core.contract import sweep
from paceline_core.pods import Json

Axes = Mapping[str, Sequence[object]]
"""Each parameter's values."""

MAX_JOBS = 256
_AXIS = re.compile(r"-{0,2}([A-Za-z_][-\w.]*)=(.+)", re.DOTALL)
_PLACEHOLDER = re.compile(r"\{([-\w.]+)\}")


def jobs(code: Code, arguments: Sequence[str], options: SubmitOptions, axes: Axes) -> list[Json]:
    """A value replaces `{NAME}` in the arguments and variables, or else is passed as `--NAME`."""
    name = options.name or f"{manifests.stem(code)}-{secrets.token_hex(2)}"
    placed = {key for text in (*arguments, *options.env) for key in _PLACEHOLDER.findall(text)}
    made = []
    for number, values in enumerate(_combinations(axes)):
        flags = [word for k, v in values.items() if k not in placed for word in (f"--{k}", v)]
        own = {"name": f"{name}-{number}", "env": [_filled(text, values) for text in options.env]}
        words = [*(_filled(word, values) for word in arguments), *flags]
        job = manifests.job(code, words, options.model_copy(update=own))
        job["metadata"].setdefault("labels", {})[sweep.NAME] = name
        said = " ".join(f"{key}={value}" for key, value in values.items())
        job["metadata"]["annotations"] = {sweep.VALUES: said}
        made.append(job)
    return made


def read_axes(texts: Sequence[str]) -> Axes:
    values: dict[str, list[str]] = {}
    for text in texts:
        if not (found := _AXIS.fullmatch(text)) or "" in (each := _split(found[2])):
            raise CliError(f"--sweep takes NAME=VALUE,VALUE,..., not {text!r}")
        if values.setdefault(found[1], each) is not each:
            raise CliError(f"--sweep names {found[1]} twice; give all its values at once")
    return values


def _combinations(axes: Axes) -> list[dict[str, str]]:
    if odd := [name for name, each in axes.items() if isinstance(each, str) or not len(each)]:
        raise CliError(f"a sweep needs a list of values for {odd[0]}")
    values = {name: list(map(str, each)) for name, each in axes.items()}
    if (count := math.prod(map(len, values.values()))) > MAX_JOBS:
        raise CliError(f"that sweep has {count} jobs, and one may have at most {MAX_JOBS}")
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _split(values: str) -> list[str]:
    return [value.strip() for value in values.split(",")]


def _filled(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)
