"""Submitting a folder. Its init container runs here as a plain process."""

import base64
import json
import os
import random
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from paceline_cli import local
from paceline_cli.errors import CliError
from paceline_cli.submit import SubmitOptions, archive, manifest, manifests, project, script, sweep
from paceline_cli.submit.options import with_defaults

OPTIONS = SubmitOptions(image="image", entry="train.py")


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def unpacked(code, pod, **env):
    """`pod` stands for /paceline."""
    parts = {k: base64.b64decode(v) for m in code.config_maps for k, v in m["binaryData"].items()}
    write(pod / "parts", parts)
    (pod / "project").mkdir()
    words = [local.expand(word, {}) for word in code.unpacker["command"][1:]]
    argv = [sys.executable, *(w.replace("/paceline/", f"{pod}/") for w in words)]
    subprocess.run(argv, cwd=pod / "project", env=os.environ | env, check=True)
    return pod / "project"


def test_a_dry_run_of_a_script_is_one_job_that_holds_it(tmp_path):
    script = write(tmp_path / "sent", {"train.py": b"print(1)"}) / "train.py"
    words = ["submit", script, "--image=i", "--discard-outputs", "--dry-run", "-ojson"]
    job = json.loads(subprocess.check_output([Path(sys.executable).with_name("paceline"), *words]))
    template, pod = job["spec"]["template"], tmp_path / "pod"
    (source,) = next(v for v in template["spec"]["volumes"] if "projected" in v)["projected"][
        "sources"
    ]
    for item in source["downwardAPI"]["items"]:
        key = item["fieldRef"]["fieldPath"].split("'")[1]
        write(pod / "parts", {item["path"]: template["metadata"]["annotations"][key].encode()})
    (unpacker,) = template["spec"]["initContainers"]
    arrived = unpacked(SimpleNamespace(config_maps=(), unpacker=unpacker), pod)
    assert contents(arrived) == {"train.py": b"print(1)"}


def test_a_project_arrives_as_it_is_without_what_git_ignores(tmp_path):
    sent = {
        ".gitignore": b"*.log\nruns/\n!keep.log\n",
        "train.py": b"",
        "keep.log": b"kept",
        "models/.gitignore": b"/local.py\r\n",
        "models/deep/local.py": b"",
        "data/na\u00efve $(name).bin": random.Random(0).randbytes(2_500_000),
    }
    left = ["a.log", "runs/a", "models/local.py", ".git/HEAD", "env/pyvenv.cfg", "__pycache__/a"]
    folder = write(tmp_path / "mine", sent | dict.fromkeys(left, b""))
    (folder / "train.py").chmod(0o700)
    code = project.read(folder, OPTIONS)
    arrived = unpacked(code, tmp_path / "pod")
    assert contents(arrived) == sent and os.access(arrived / "train.py", os.X_OK)


def test_only_a_change_of_content_makes_other_config_maps(tmp_path):
    def names(data):
        code = project.read(write(tmp_path, {"train.py": data}), OPTIONS)
        os.utime(tmp_path / "train.py", (1, 1))
        return [each["metadata"]["name"] for each in code.config_maps]

    assert names(b"a") == names(b"a") != names(b"b")


def stored_bytes(code):
    return {
        m["metadata"]["name"]: len(*m["binaryData"].values()) * 3 // 4 for m in code.config_maps
    }


@pytest.mark.parametrize("edited", ["train.py", "a/new.py", "src/17.py"])
def test_an_edit_stores_little_more(tmp_path, edited):
    noise = random.Random(0).randbytes
    files = {f"src/{n}.py": noise(5000) for n in range(200)}
    write(tmp_path, files | {"train.py": b"", "weights": noise(4 << 20)})
    before = stored_bytes(project.read(tmp_path, OPTIONS))
    after = stored_bytes(project.read(write(tmp_path, {edited: b"lr = 1"}), OPTIONS))
    assert 0 < sum(size for name, size in after.items() if name not in before) < 128 << 10
    assert max(after.values()) < 1 << 20 and len(after) < 60


def test_links_empty_folders_and_parts_that_repeat_arrive_too(tmp_path):
    files = {"train.py": b"", "tiles": random.Random(0).randbytes(224 << 10) * 6, "é" * 99: b"a"}
    folder = write(tmp_path / "mine", files)
    (folder / "out").mkdir()
    (folder / "data").symlink_to("/mnt/data")
    code = project.read(folder, OPTIONS)
    assert len(code.config_maps) < len(code.unpacker["command"][-1].split(","))
    arrived = unpacked(code, tmp_path / "pod")
    assert contents(arrived) == files and (arrived / "out").is_dir()
    assert str((arrived / "data").readlink()) == "/mnt/data"


def test_a_part_that_was_changed_is_noticed(tmp_path, code, capfd):
    (data,) = (each["binaryData"] for each in code.config_maps)
    data |= dict.fromkeys(data, "AAAA")
    with pytest.raises(subprocess.CalledProcessError):
        unpacked(code, tmp_path / "pod")
    assert "submit it again" in capfd.readouterr().err


USES_EXTRA = b"""
import subprocess, typer
subprocess.run(["extra"], check=True)
subprocess.run(["python", "-c", "import extra; extra.main()"], check=True)
"""
# pytest stands for torchrun: a program of the image, which must see the new packages.
SHELL_SCRIPT = b"""#!/opt/elsewhere/bash -e
python train.py
yes "$1" | head -n 1
pytest -p extra --version --version > /dev/null
"""


def test_requirements_reach_child_processes_on_top_of_the_images_packages(tmp_path):
    files = {"train.py": USES_EXTRA, "run": SHELL_SCRIPT}
    folder = write(tmp_path / "mine", files | {"r.txt": b"extra-1-py3-none-any.whl\ntyper"})
    with zipfile.ZipFile(folder / "extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "def main(): print('extra')")
        wheel.writestr("extra-1.dist-info/entry_points.txt", "[console_scripts]\nextra=extra:main")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    options = SubmitOptions(image="image", entry="run", requirements="r.txt", gpus=2)
    code = project.read(folder, options)
    arrived = unpacked(code, tmp_path / "pod", PIP_NO_INDEX="1")
    (trainer,) = manifests.job(code, ["a; $b"], options)["spec"]["template"]["spec"]["containers"]
    argv = [
        local.expand(w, {}).replace("/paceline/", f"{tmp_path}/pod/") for w in trainer["command"]
    ]
    env = {"PATH": f"{sysconfig.get_path('scripts')}:{os.defpath}"}
    done = subprocess.run(argv, cwd=arrived, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("extra\nextra\na; $b\n", "", 0)


@pytest.mark.parametrize(
    ("name", "text", "starter"),
    [
        ("run.sh", b"echo", ["bash"]),
        ("run.sh", b"#! /bin/sh\n", ["sh"]),
        ("run", b"#!/usr/bin/env -S bash -eu\n", ["bash", "-eu"]),
        ("run", b"#!/usr/bin/env python\n", ["python"]),
        ("run.py", b"#!/bin/sh\n", ["python"]),
    ],
)
def test_a_shell_script_runs_under_the_shell_that_it_names(tmp_path, name, text, starter):
    job = manifest([write(tmp_path, {name: text}) / name], [], OPTIONS)
    assert job["spec"]["template"]["spec"]["containers"][0]["command"][:-1] == starter


@pytest.mark.parametrize(("text", "named"), [(b"echo\r\n", "line ends"), (b"echo", "--balance")])
def test_a_shell_script_that_cannot_work_is_refused(tmp_path, text, named):
    file = write(tmp_path, {"run.sh": text}) / "run.sh"
    with pytest.raises(CliError, match=named):
        manifest([file], [], SubmitOptions(image="image", balance=True))


@pytest.mark.parametrize(
    ("files", "entry", "named"),
    [
        ({"train.py": b""}, None, "with --entry"),
        ({"train.py": b""}, "../train.py", "there is no ../train.py"),
        ({"train.py": b"", ".gitignore": b"*.py"}, "train.py", "git ignores it. Add --include"),
        (
            {"train.py": b"", "data/a": bytes(3 << 20)},
            "train.py",
            r"largest parts are data \(3 MiB",
        ),
    ],
    ids=range(4),
)
def test_a_project_that_cannot_be_sent_is_refused(tmp_path, monkeypatch, files, entry, named):
    monkeypatch.setattr(archive, "MAX_BYTES", 2 << 20)
    with pytest.raises(CliError, match=named):
        project.read(write(tmp_path, files), OPTIONS.model_copy(update={"entry": entry}))


def test_a_script_arrives_with_only_the_files_that_are_named(tmp_path):
    files = {"train.py": b"", "models/net.py": b"\xff"}
    folder = write(tmp_path / "mine", files | {"other.py": b"", "../far.py": b"far"})
    (folder / "link.py").symlink_to("../far.py")
    code = script.read([folder / name for name in (*files, "../far.py", "link.py")])
    arrived = contents(unpacked(code, tmp_path / "pod"))
    assert arrived == files | {"far.py": b"far", "link.py": b"far"}
    with pytest.raises(CliError, match=r"two files would land as far\.py"):
        script.read([folder / "train.py", tmp_path / "far.py", tmp_path / "far.py"])


def test_flags_win_over_the_projects_defaults(tmp_path):
    write(tmp_path, {"paceline.toml": b'image = "a"\nmin-workers = 2\ncpu = 4\nsecret = ["s"]'})
    options = with_defaults(tmp_path, {"image": "b", "cpu": None, "secret": []})
    assert options == SubmitOptions(image="b", min_workers=2, cpu="4", secret=("s",))


@pytest.mark.parametrize(
    ("text", "named"),
    [(b"wokers = 2", "wokers"), (b'workers = "many"', "workers"), (b"a = ", "cannot read")],
)
def test_a_mistake_in_the_defaults_is_named(tmp_path, text, named):
    with pytest.raises(CliError, match=named):
        with_defaults(write(tmp_path, {"paceline.toml": text}), {"image": "a"})


@pytest.fixture
def code(tmp_path):
    return project.read(write(tmp_path, {"train.py": b""}), OPTIONS)


def test_the_flags_reach_the_pod_and_a_secret_only_by_its_name(code):
    flags = {"gpus": 2, "balance": True, "secret": ["hub"], "volume": ["d:/a", "d:/b:ro"]}
    flags |= {"tolerate": ["pool=x"], "priority": "high", "min_gpu_memory": "24Gi"}
    spec = manifests.job(code, [], SubmitOptions(image="image", **flags))["spec"]
    pod = spec["template"]["spec"]
    (trainer,) = pod["containers"]
    assert trainer["command"] == ["torchrun", "-m", "paceline", "train.py"]
    assert trainer["envFrom"] == [{"secretRef": {"name": "hub"}}]
    assert [each["key"] for each in pod["tolerations"]] == ["nvidia.com/gpu", "pool"]
    assert sum("persistentVolumeClaim" in each for each in pod["volumes"]) == 1
    assert (pod["priorityClassName"], spec["devices"]) == ("high", {"minMemory": "24Gi"})


def test_a_sweep_has_a_job_for_each_combination(code):
    jobs = sweep.jobs(code, ["seed={seed}"], OPTIONS, sweep.read_axes(["lr=0.1,0.2", "seed=1, 2"]))
    commands = [job["spec"]["template"]["spec"]["containers"][0]["command"][2:] for job in jobs]
    assert commands == [[f"seed={s}", "--lr", lr] for lr in ("0.1", "0.2") for s in "12"]
    assert len({job["metadata"]["name"] for job in jobs}) == 4


@pytest.mark.parametrize(
    ("axes", "named"),
    [
        (["lr"], "NAME=VALUE"),
        (["lr=1,,2"], "NAME=VALUE"),
        (["a=1", "a=2"], "twice"),
        ([f"{name}=1,2,3,4,5,6,7" for name in "abc"], "343 jobs"),
    ],
)
def test_a_mistake_in_a_sweep_is_named(code, axes, named):
    with pytest.raises(CliError, match=named):
        sweep.jobs(code, [], OPTIONS, sweep.read_axes(axes))
