"""Turns other controllers' jobs into TrainingJobs that run as they did, or says why it cannot."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

from paceline_cli import documents, jobfile
from paceline_cli.convert import common, jobset, leftovers, mpi, pytorch, trainjob, volcano
from paceline_cli.convert.mistake import MistakeError, RefusalError
from paceline_cli.errors import CliError
from paceline_core.api import API_VERSION, KIND
from paceline_core.contract import kueue
from paceline_core.pods import Json

_Converter = Callable[[common.Source], Json]
_CONVERTERS: dict[str, _Converter] = {
    "PyTorchJob": pytorch.convert,
    "MPIJob": mpi.convert,
    "TrainJob": trainjob.convert,
    "JobSet": jobset.convert,
}
_RUNTIMES = ("ClusterTrainingRuntime", "TrainingRuntime")


def convert_file(path: Path) -> tuple[list[Json], list[str]]:
    """The file's objects, with others than jobs left as they are; and the warnings."""
    objects, source = documents.read(path), documents.name_of(path)
    if not any(map(_converter, objects)):
        raise CliError(f"{source} holds no PyTorchJob or MPIJob, TrainJob, JobSet or Volcano Job")
    warnings = []
    for place, theirs in enumerate(objects):
        if converter := _converter(theirs):
            found: list[str] = []
            objects[place] = _convert(converter, theirs, objects, source, found)
            name = jobfile.check(objects[place], source).name
            warnings += [f"{name}: {warning}" for warning in dict.fromkeys(found)]
    return [each for each in objects if each.get("kind") not in _RUNTIMES], warnings


def _converter(theirs: Json) -> _Converter | None:
    kind, group = str(theirs.get("kind")), str(theirs.get("apiVersion")).partition("/")[0]
    return (
        volcano.convert if (group, kind) == ("batch.volcano.sh", "Job") else _CONVERTERS.get(kind)
    )


def _convert(
    converter: _Converter, theirs: Json, others: Sequence[Json], source: str, warnings: list[str]
) -> Json:
    place = f"{source}{documents.locate(theirs, 'kind')}"
    try:
        metadata = common.metadata(theirs.get("metadata") or {}, warnings)
        rest = theirs["spec"] or {}
        spec = converter(common.Source(metadata.get("name", ""), rest, others, warnings))
        spec |= common.run_policy(rest, warnings)
    except MistakeError as error:
        raise CliError(f"{source}{error.place}: {error}") from None
    except RefusalError as error:
        raise CliError(f"{place}: this {theirs['kind']} cannot be converted: {error}") from None
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise CliError(f"{place}: not a valid {theirs['kind']}: {why}") from None
    leftovers.warn(rest, "spec", warnings)
    if kueue.QUEUE in metadata.get("labels", ()) and spec.get("runPolicy", {}).pop("suspend", None):
        warnings.append("suspend is dropped: Kueue holds the job back by its pods")
    ours = copy.copy(theirs)  # with its lines
    ours.clear()
    ours.update(apiVersion=API_VERSION, kind=KIND, metadata=metadata, spec=spec)
    return ours
