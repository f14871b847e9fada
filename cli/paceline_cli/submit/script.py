"""A script and the files beside it, as a project of their own."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from paceline_cli.errors import CliError
from paceline_cli.submit import project, shell
from paceline_cli.submit.code import Code

_FOLDER = "/paceline/script"


def read(files: Sequence[Path]) -> Code:
    """The first file is the script."""
    for file in files:
        if not os.path.isfile(file):  # noqa: PTH113 (Path's raises where it may not look)
            raise CliError(f"cannot read {file}: there is no such file")
    sources = {place: file.resolve() for place, file in zip(_places(files), files, strict=True)}
    return replace(
        project.packed(sources, _FOLDER),
        title=files[0].stem,
        target=[f"{_FOLDER}/{files[0].name}"],
        shell=shell.interpreter(files[0]),
    )


def _places(files: Sequence[Path]) -> list[Path]:
    """A file in a subfolder of the script's keeps its path. Any other lands beside the script."""
    paths = [Path(os.path.relpath(file, files[0].parent)) for file in files]
    places = [Path(path.name) if path.parts[0] == ".." else path for path in paths]
    if twice := [place for place, count in Counter(places).items() if count > 1]:
        raise CliError(f"two files would land as {twice[0]}; submit the whole folder, with --entry")
    return places
