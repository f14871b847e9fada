import pytest

from paceline_agent.restarts import MissingLibraryError, RestartPolicy

GPU_NODE = {"nvidia.com/gpu": "4"}


def restarts(file, allocatable, *, lacks_library=True, uptime=3600):
    """As a new container would decide."""
    try:
        RestartPolicy(file).check({"status": {"allocatable": allocatable}}, lacks_library, uptime)
    except MissingLibraryError:
        return True
    return False


@pytest.mark.parametrize("allocatable", [GPU_NODE, {"nvidia.com/mig-1g.5gb": "7"}])
def test_a_gpu_node_without_the_library_gets_two_restarts(tmp_path, allocatable, caplog):
    tries = [restarts(tmp_path / "n", allocatable, uptime=each) for each in (2, 2, 301, 9999)]
    assert tries == [True, False, True, False]
    assert "agent.runtimeClassName" in caplog.text


@pytest.mark.parametrize(
    "allocatable", [{"cpu": "8"}, {"amd.com/gpu": "8"}, {"nvidia.com/gpu": "0"}]
)
def test_other_nodes_get_none(tmp_path, allocatable):
    assert not restarts(tmp_path / "n", allocatable)


def test_each_driver_upgrade_gets_its_own_restart(tmp_path):
    for _ in range(5):
        assert restarts(tmp_path / "n", GPU_NODE, uptime=2)
        assert not restarts(tmp_path / "n", GPU_NODE, lacks_library=False)


def test_restarts_that_cannot_be_counted_are_not_made(tmp_path):
    assert not restarts(tmp_path / "absent/n", GPU_NODE)
