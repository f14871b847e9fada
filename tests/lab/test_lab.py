import os
import subprocess
import sys

import pytest

from lab import cgroups, kind
from lab.cluster import Lab
from lab.namespaces import Namespaces
from lab.network import Network
from lab.paths import ROOT
from lab.shape import STANDARD
from lab.shell import LabError, persist, spawn
from tests.support import eventually


@pytest.fixture
def network():
    if obstacle := Namespaces().obstacle():
        pytest.skip(f"the namespace back end cannot run: {obstacle}")
    network = Network(f"paceline-test-{os.getpid()}")
    yield network
    network.destroy()


def test_hosts_have_no_route_out_and_what_a_crash_left_is_replaced(network):
    network.create(3)
    (host,) = network.create(1)
    assert [route.split()[0] for route in host.run("ip", "route").splitlines()] == ["10.201.0.0/24"]
    with pytest.raises(LabError):
        network.host(2).run("true")


def test_a_group_ends_all_that_was_started_in_it_and_nothing_else(network, tmp_path):
    group = cgroups.Cgroup.below_current(f"paceline-test-{os.getpid()}").create()
    outside = subprocess.Popen(["sleep", "60"])
    try:
        daemon = ["sh", "-c", "setsid sleep 600 & sleep 600"]
        inside = spawn(group.child("inner").create().command(daemon), tmp_path / "log")
        eventually(lambda: len(group.processes()) >= 2)
    finally:
        group.destroy()
        survived = outside.poll() is None
        outside.kill()
        outside.wait()
    assert survived and inside.wait(10) in (-9, 137)  # the shell may see its child die first
    assert not any(folder.exists() for folder in group.folders)


def test_kinds_link_limit_can_be_set_changed_and_lifted(network):
    (host,) = network.create(1)
    try:
        host.run("ip", "link", "add", "probe", "type", "ifb")
    except LabError:
        pytest.skip("this kernel has no ifb devices")
    for bits_per_second, limited in [(1e9, 0), (1e8, 2), (None, 0)]:
        for command in kind.shape_link(bits_per_second):
            host.run(*command)
        assert host.run("tc", "qdisc").count("rate 100Mbit") == limited
        assert host.run("tc", "filter", "show", "dev", "eth0", "ingress").count("mirred") == 1


def test_kind_gets_the_standard_nodes():
    nodes = kind.cluster_config()["nodes"]
    assert [node["role"] for node in nodes] == ["control-plane", *["worker"] * 4]
    assert all(
        name in node["kubeadmConfigPatches"][0] for name, node in zip(STANDARD, nodes, strict=True)
    )


def test_an_unknown_back_end_is_refused():
    environment = os.environ | {"LAB_BACKEND": "minikube"}
    command = [sys.executable, "-m", "lab", "up"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "must be 'kind' or 'namespaces'" in done.stderr


def test_an_unknown_kind_of_gpus_is_refused():
    command = [sys.executable, "-m", "lab", "--gpus=8", "up"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "GPUS is '8'; it must be 'simulated'" in done.stderr


def test_kind_refuses_simulated_gpus_before_it_starts_anything():
    with pytest.raises(LabError, match="the kind back end cannot simulate GPUs"):
        Lab(kind.Kind()).up(simulated_gpus=True)


def test_a_passing_failure_is_tried_again_and_a_lasting_one_is_not_for_ever(tmp_path):
    third_time = ["sh", "-c", 'echo >> "$0"; test "$(wc -l < "$0")" -ge 3 && echo done']
    assert persist(*third_time, tmp_path / "a") == "done\n"
    with pytest.raises(LabError):
        persist(*third_time, tmp_path / "b", tries=2)
