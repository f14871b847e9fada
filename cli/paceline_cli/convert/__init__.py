"""Turns Kubeflow's PyTorchJob and MPIJob into a TrainingJob, and says what does not carry over."""

import copy
from pathlib import Path

from paceline_cli import jobfile
from paceline_cli.convert import common, mpi, pytorch
from paceline_cli.errors import CliError
from paceline_core.api import API_VERSION, KIND
from paceline_core.pods import Json

_CONVERTERS = {"PyTorchJob": pytorch.convert, "MPIJob": mpi.convert}


def convert_file(path: Path) -> tuple[list[Json], list[str]]:
    """The file's objects, with others than jobs left as they are; and the warnings."""
    documents = [each for each in jobfile.documents(path) if isinstance(each, dict)]
    if not any(str(each.get("kind")) in _CONVERTERS for each in documents):
        raise CliError(f"{path} holds no PyTorchJob or MPIJob")
    objects, warnings = [], []
    for document in documents:
        if (converter := _CONVERTERS.get(str(document.get("kind")))) is None:
            objects.append(document)
            continue
        found: list[str] = []
        try:
            metadata = common.metadata(document.get("metadata") or {}, found)
            rest = copy.deepcopy(document["spec"])
            spec = converter(rest, found) | common.run_policy(rest, found)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else error
            raise CliError(f"{path}: not a valid {document['kind']}: {why}") from None
        found += [f"spec.{key} has no counterpart, and is dropped" for key in rest]
        job = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
        name = jobfile.check(job, f"{path}, once converted").name
        objects.append(job)
        warnings += [f"{name}: {warning}" for warning in found]
    return objects, warnings
