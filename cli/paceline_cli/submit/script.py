"""A script and a few text files. They travel in the pod's annotations, so the job is one object."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from paceline_cli.errors import CliError
from paceline_cli.submit import shell
from paceline_cli.submit.code import Code

MAX_BYTES = 200 << 10
"""Kubernetes allows an object 256 KiB of annotations."""
_FOLDER = "/paceline/script"
_SUBMIT_THE_FOLDER = "submit the whole folder, with --entry"


def read(files: Sequence[Path]) -> Code:
    """The first file is the script."""
    notes = {f"script.paceline.dev/file-{n}": text for n, text in enumerate(_texts(files))}
    items = [
        {"path": place, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
        for place, key in zip(_places(files), notes, strict=True)
    ]
    return Code(
        title=files[0].stem,
        target=[f"{_FOLDER}/{files[0].name}"],
        shell=shell.interpreter(files[0]),
        trainer={"volumeMounts": [{"name": "script", "mountPath": _FOLDER}]},
        volumes=[{"name": "script", "downwardAPI": {"items": items}}],
        annotations=notes,
    )


def _places(files: Sequence[Path]) -> list[str]:
    """A file in a subfolder of the script's keeps its path. Any other lands beside the script."""
    paths = [Path(os.path.relpath(file, files[0].parent)) for file in files]
    places = [path.name if path.parts[0] == ".." else path.as_posix() for path in paths]
    if twice := [place for place, count in Counter(places).items() if count > 1]:
        raise CliError(f"two files would land as {twice[0]}; {_SUBMIT_THE_FOLDER}")
    return places


def _texts(files: Sequence[Path]) -> list[str]:
    texts, room = [], MAX_BYTES
    for file in files:
        try:
            with file.open("rb") as stream:
                data = stream.read(room + 1)
        except OSError as error:
            raise CliError(f"cannot read {file}: {error.strerror}") from None
        if (room := room - len(data)) < 0:
            limit = f"{MAX_BYTES >> 10} KiB"
            raise CliError(f"with {file} the files pass {limit}; {_SUBMIT_THE_FOLDER}")
        try:
            texts.append(data.decode())
        except UnicodeDecodeError:
            raise CliError(f"{file} is not UTF-8 text; {_SUBMIT_THE_FOLDER}") from None
    return texts
