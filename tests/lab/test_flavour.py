"""The training image gets the flavour of torch that was asked for, or is not built."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

from lab.paths import ROOT

VERSION = re.search(r"torch==(\S+)", (ROOT / "requirements/train.txt").read_text())[1]
# As at PyTorch, the index of a flavour that was dropped has only older versions.
INDEXES = {
    "pypi": [VERSION],
    "whl/cpu": [f"{VERSION}+cpu"],
    "whl/cu128": ["2.0.0+cu128"],
    "mirror": [f"{VERSION}+cu126", f"{VERSION}+cu132"],
}


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    root = tmp_path_factory.mktemp("indexes")
    for index, versions in INDEXES.items():
        folder = root / index / "torch"
        folder.mkdir(parents=True)
        for version in versions:
            with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as wheel:
                metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
                wheel.writestr(f"torch-{version}.dist-info/METADATA", metadata)
                wheel.writestr(f"torch-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        links = [f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in folder.iterdir()]
        (folder / "index.html").write_text("\n".join(["<!DOCTYPE html>", *links]))
    return root.as_uri()


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def pin(**build_arguments):
    return python(ROOT / "requirements/pin_torch.py", **build_arguments)


@pytest.mark.parametrize(
    ("flavour", "index", "installed"),
    [
        ("", "", VERSION),
        ("", "whl/cpu/", f"{VERSION}+cpu"),
        ("cu126", "mirror", f"{VERSION}+cu126"),
        ("", "whl/cu128", None),
        ("cu128", "mirror", None),
    ],
)
def test_pip_takes_that_flavour_or_none(indexes, tmp_path, flavour, index, installed):
    arguments = {"TORCH_FLAVOUR": flavour, "PIP_EXTRA_INDEX_URL": index and f"{indexes}/{index}"}
    (tmp_path / "torch.txt").write_text(pin(**arguments).stdout)
    done = python(
        *["-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet", "--report=-"],
        *["--disable-pip-version-check", "--no-cache-dir", f"--index-url={indexes}/pypi"],
        f"--requirement={tmp_path}/torch.txt",
        PIP_CONFIG_FILE=os.devnull,
        **arguments,
    )
    if installed:
        assert json.loads(done.stdout)["install"][0]["metadata"]["version"] == installed
    else:
        assert done.returncode and f"torch=={VERSION}+cu128" in done.stderr


def test_a_flavour_comes_from_pytorchs_index_unless_another_is_named():
    assert pin(TORCH_FLAVOUR="cu126").stdout.splitlines() == [
        "--extra-index-url https://download.pytorch.org/whl/cu126",
        f"torch=={VERSION}+cu126",
    ]


@pytest.mark.parametrize(
    ("flavour", "complaint"), [("12.6", "must be like cpu"), ("cu126", "ask for cpu and cu126")]
)
def test_a_wrong_flavour_and_two_flavours_are_refused(indexes, flavour, complaint):
    done = pin(TORCH_FLAVOUR=flavour, PIP_EXTRA_INDEX_URL=f"{indexes}/whl/cpu")
    assert done.returncode == 1 and complaint in done.stderr


def test_the_manual_lists_the_flavours_of_the_pinned_version():
    assert f"PyTorch {VERSION}" in (ROOT / "docs/install.md").read_text()
