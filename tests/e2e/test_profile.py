"""`paceline profile` on the lab, whose nodes have only cores to measure."""

import json

import pytest

from lab.paths import NAMESPACE
from lab.user import User
from paceline_cli.profile.pod import LABEL
from paceline_core.contract.device_profiles import CONFIG_MAP, KEY, parse_profiles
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
