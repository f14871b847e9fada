"""Paceline as users install it, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile

import pytest

from lab.paths import ROOT
from lab.shell import run


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that changes not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "--message=test"]):
        run("git", "-C", folder, *identity, *command)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_six_parts_and_nothing_for_contributors(wheel):
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    parts = {f"paceline_{part}" for part in ("agent", "cli", "core", "operator", "scheduler")}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"paceline", *parts}


@pytest.mark.parametrize("source", ["folder", pytest.param("git", marks=pytest.mark.long)])
def test_the_runtime_installs_alone_and_needs_little_beside_torch(repository, tmp_path, source):
    alone, whole = (
        tomllib.loads((repository / folder / "pyproject.toml").read_text())["project"]
        for folder in ("runtime", ".")
    )
    assert alone["version"] == whole["version"] and len(alone["dependencies"]) <= 4
    url = f"git+{repository.as_uri()}#subdirectory=runtime"
    requirement = url if source == "git" else repository / "runtime"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, requirement)
    script = "import sys, paceline; paceline.init(); print(paceline.__file__, *sys.modules)"
    here = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}, "text": True}
    file, *modules = subprocess.check_output([sys.executable, "-c", script], **here).split()
    assert file.startswith(str(tmp_path))
    assert not {"aiohttp", "kopf", "kubernetes", "pydantic"} & set(modules)
    packages = {path.name for path in tmp_path.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"paceline", "paceline_core"}


@pytest.mark.parametrize(
    ("source", "epochs", "accuracy"),
    [("wheel", 2, 0.5), pytest.param("git", 10, 0.97, marks=pytest.mark.long)],
)
def test_paceline_run_trains_the_example(request, repository, tmp_path, source, epochs, accuracy):
    home = tmp_path / "venv"
    venv.create(home)
    python = home / "bin/python"
    requirement = (
        request.getfixturevalue("wheel") if source == "wheel" else f"git+{repository.as_uri()}"
    )
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    # Borrow the dependencies. A path file adds the folder, but not the editable install in it.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    here = {"cwd": tmp_path, "env": environment, "text": True, "timeout": 280}
    where = subprocess.check_output(
        [python, "-c", "import paceline_cli as p; print(p.__file__)"], **here
    )
    assert where.startswith(str(home))

    job = shutil.copytree(repository / "examples/digits", tmp_path / "digits") / "job.yaml"
    job.write_text(job.read_text().replace("train.py]", f"train.py, --epochs={epochs}]"))
    output = subprocess.check_output([home / "bin/paceline", "run", job], **here)
    assert "between 3 ranks" in output
    assert float(re.search(r"\[0\] test accuracy: (\S+)", output)[1]) >= accuracy
