"""`paceline profile` on the lab, where only cores can really be measured."""

import json
import os
import subprocess

import pytest

from lab.gpus.driver import VERSION
from lab.gpus.models import SIMULATED
from lab.paths import NAMESPACE
from lab.user import User
from paceline_cli.profile.pod import LABEL
from paceline_core.contract.device_profiles import CONFIG_MAP, KEY, parse_profiles
from tests.e2e.test_gpus import simulation  # noqa: F401
from tests.support import eventually


@pytest.fixture
def home(lab):
    home = User(lab, NAMESPACE)
    yield home
    home.kubectl("delete", "configmap", CONFIG_MAP, "--ignore-not-found")


def test_an_idle_nodes_cores_are_measured_and_stored(lab, home):
    def measured():
        """Every node is passed over while an earlier test's pods are still leaving."""
        results = json.loads(lab.run("paceline", "profile", "--output=json"))
        assert [result["outcome"] for result in results] == ["stored"], results
        return results[0]

    result = eventually(measured, every=2)
    (profile,) = parse_profiles(home.get("configmap", CONFIG_MAP)["data"][KEY])
    assert vars(profile) == result["profile"]
    assert (profile.device_type, profile.dtype, profile.host_to_device) == ("cpu", "float32", None)
    assert 1e8 < profile.matmul_flops < 1e13 and 1e7 < profile.memory_bandwidth < 1e12
    eventually(lambda: not home.get("pods", f"--selector={LABEL}")["items"])


@pytest.mark.long
def test_simulated_gpus_fail_by_name_and_a_busy_one_is_left_alone(lab, home, simulation):  # noqa: F811
    simulation.node("far").driver.gpus[0].write(memory_used_mib=9000)
    eventually(lambda: lab.query("paceline_gpu_memory_used_bytes > 1e9"), every=1)
    argv = ["paceline", "profile", "--output=json", *(f"--node={name}" for name in SIMULATED)]
    done = subprocess.run(
        lab.backend.command(argv), env=os.environ | lab.environment, capture_output=True, text=True
    )
    assert done.returncode == 1, done.stderr
    a100, h100, t4 = json.loads(done.stdout)
    for result in (a100, h100):
        assert (result["outcome"], result["driver"]) == ("failed", VERSION)
        assert "CUDA cannot start" in result["reason"]
    assert (t4["outcome"], t4["reason"]) == ("skipped", "far: its agent sees 1 of its GPUs at work")
    assert not home.get("configmaps", f"--field-selector=metadata.name={CONFIG_MAP}")["items"]
