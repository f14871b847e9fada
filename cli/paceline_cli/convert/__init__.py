"""Turns Kubeflow's PyTorchJob and MPIJob into a TrainingJob, and says what does not carry over."""

import copy
from pathlib import Path

from paceline_cli import documents, jobfile
from paceline_cli.convert import common, mpi, pytorch
from paceline_cli.convert.mistake import MistakeError
from paceline_cli.errors import CliError
from paceline_core.api import API_VERSION, KIND
from paceline_core.pods import Json

_CONVERTERS = {"PyTorchJob": pytorch.convert, "MPIJob": mpi.convert}


def convert_file(path: Path) -> tuple[list[Json], list[str]]:
    """The file's objects, with others than jobs left as they are; and the warnings."""
    objects, source = documents.read(path), documents.name_of(path)
    places = [n for n, each in enumerate(objects) if str(each.get("kind")) in _CONVERTERS]
    if not places:
        raise CliError(f"{source} holds no PyTorchJob or MPIJob")
    warnings = []
    for place in places:
        found: list[str] = []
        objects[place] = _convert(objects[place], source, found)
        name = jobfile.check(objects[place], source).name
        warnings += [f"{name}: {warning}" for warning in found]
    return objects, warnings


def _convert(theirs: Json, source: str, warnings: list[str]) -> Json:
    try:
        metadata = common.metadata(theirs.get("metadata") or {}, warnings)
        rest = theirs["spec"]
        spec = _CONVERTERS[theirs["kind"]](rest, warnings) | common.run_policy(rest, warnings)
    except MistakeError as error:
        raise CliError(f"{source}{error.place}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        place = documents.locate(theirs, "kind")
        raise CliError(f"{source}{place}: not a valid {theirs['kind']}: {why}") from None
    warnings += [f"spec.{key} has no counterpart, and is dropped" for key in rest]
    ours = copy.copy(theirs)  # with its lines
    ours.clear()
    ours.update(apiVersion=API_VERSION, kind=KIND, metadata=metadata, spec=spec)
    return ours
