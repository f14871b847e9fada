"""Names the settings that a conversion has not used."""

from typing import Any

from paceline_core.pods import Json


def warn(rest: Json, where: str, warnings: list[str], implied: Json | None = None) -> None:
    """`implied` has the values that only ask for what Paceline does anyway."""
    lost = [
        path
        for key, value in rest.items()
        for path in (
            differences(value, implied[key], f"{where}.{key}")
            if implied and key in implied
            else [f"{where}.{key}"]
        )
    ]
    warnings += [f"{path} has no counterpart, and is dropped" for path in lost]


def differences(theirs: Any, kept: Any, where: str) -> list[str]:
    """The paths of what `theirs` sets, and `kept` does not or sets otherwise."""
    if theirs in (kept, None, {}, []):
        return []
    if isinstance(theirs, dict) and isinstance(kept, dict):
        parts = [(value, kept.get(key), f"{where}.{key}") for key, value in theirs.items()]
    elif _are_named(theirs) and _are_named(kept):
        by_name = {each["name"]: each for each in kept}
        lost = (each for each in theirs if each not in kept)
        parts = [(each, by_name.get(each["name"]), f"{where}[{each['name']}]") for each in lost]
    else:
        return [where]
    return [path for part in parts for path in differences(*part)]


def _are_named(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(i, dict) and "name" in i for i in items)
