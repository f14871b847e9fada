"""Everything that a submission would create."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from paceline_cli.errors import CliError
from paceline_cli.submit import manifests, predecessor, project, script, sweep
from paceline_cli.submit.options import SubmitOptions
from paceline_core.pods import Json


class Plan(NamedTuple):
    jobs: Sequence[Json]
    config_maps: Sequence[Json]


def make(
    source: Path,
    arguments: Sequence[str],
    options: SubmitOptions,
    *,
    beside: Sequence[Path],
    axes: sweep.Axes,
    earlier: Json | None,
) -> Plan:
    """`earlier` is the job that `options.after` names."""
    for_folder = options.entry or options.requirements or options.include
    if beside if source.is_dir() else source.exists() and for_folder:
        raise CliError(
            "--with goes with a script; --entry, --requirements and --include with a folder"
        )
    options = predecessor.with_claim(options, earlier) if earlier else options
    code = project.read(source, options) if source.is_dir() else script.read([source, *beside])
    given = code, arguments, options
    jobs = sweep.jobs(*given, axes) if axes else [manifests.job(*given)]
    if earlier:
        for job in jobs:
            predecessor.add_view(job, earlier)
    return Plan(jobs, code.config_maps)
