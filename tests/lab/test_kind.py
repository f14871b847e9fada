"""The kind back end on machines that differ. Shell scripts stand in for Docker and the kernel."""

import os

import pytest

from lab import cluster, kind, machine
from lab.shape import STANDARD


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a script on the PATH, and returns the file in which it notes its calls."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(kind, "BIN", tmp_path)
    monkeypatch.setattr(kind, "RUN", tmp_path / "run")

    def install(name, script=""):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >> "$0.calls"\n{script}\n')
        (tmp_path / name).chmod(0o755)
        return tmp_path / f"{name}.calls"

    return install


WATCHES = "sudo sysctl fs.inotify.max_user_watches=524288"
INSTANCES = "sudo sysctl fs.inotify.max_user_instances=512"


@pytest.mark.parametrize(
    ("limits", "advised"),
    [
        ({"max_user_watches": 8192, "max_user_instances": 128}, [WATCHES, INSTANCES]),
        ({"max_user_watches": 1048576, "max_user_instances": 128}, [INSTANCES]),
        ({"max_user_watches": 524288, "max_user_instances": 512}, []),
        ({}, []),
    ],
)
def test_low_inotify_limits_get_their_commands(
    program, tmp_path, monkeypatch, capsys, limits, advised
):
    monkeypatch.setattr(machine, "INOTIFY", tmp_path)
    for name, value in limits.items():
        (tmp_path / name).write_text(f"{value}\n")
    calls = program("kind")
    kind.Kind().start(["control-plane"])
    said = capsys.readouterr().err.splitlines()
    assert [line.strip() for line in said if "sysctl" in line] == advised
    assert calls.read_text().startswith("create cluster")


@pytest.mark.parametrize(
    ("lacking", "outcome"),
    [
        ("tbf", "goes on with even links"),
        *((module, "limits only what leaves") for module in ("ifb", "u32", "mirred")),
        ("nothing", None),
    ],
)
def test_a_kernel_that_cannot_limit_links_is_named_once_and_cores_are_still_limited(
    program, capsys, lacking, outcome
):
    kernel = (
        f'case " $* " in *" show "*) exit 1;; *" {lacking} "*) echo no {lacking}; exit 2;; esac'
    )
    for name in ("tc", "ip"):
        program(name, kernel)
    program("kubectl", "printf kind://docker/lab/node")
    program("docker", 'shift 2; exec "$@"')
    quotas = program("systemctl")
    cluster.Lab(kind.Kind()).reshape(STANDARD)
    said = capsys.readouterr().err
    assert quotas.read_text().count("CPUQuota=") == len(STANDARD)
    if outcome:
        assert said.count("warning") == 1 and outcome in said and f"no {lacking}" in said
    else:
        assert not said


@pytest.mark.parametrize(("option", "as_user"), [("name=rootless", False), ("name=seccomp", True)])
def test_only_rootless_docker_writes_as_the_containers_root(program, tmp_path, option, as_user):
    calls = program("docker", f"""echo '["{option}"]'""")
    kind.Kind().run_in_base("true", tmp_path)
    assert (f"--user={os.getuid()}" in calls.read_text().splitlines()[-1]) == as_user


def test_dockers_own_error_says_why_it_cannot_be_used(program, monkeypatch):
    denied = "permission denied while trying to connect to the Docker daemon socket"
    program("docker", f"echo {denied} >&2; exit 1")
    monkeypatch.setenv("LAB_BACKEND", "kind")
    with pytest.raises(cluster.NoBackendError, match=denied):
        cluster.choose()


def test_docker_that_is_absent_is_told_from_docker_that_runs(program, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert kind.Kind().obstacle() == "Docker is not installed"
    program("docker")
    assert kind.Kind().obstacle() is None
