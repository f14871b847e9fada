"""The agent's GPU collector over the real nvidia-ml-py, and the simulated driver's library."""

import ctypes
import sys

import pynvml
import pytest

from lab import programs
from lab.gpus import driver as simulated
from lab.gpus.models import A100, H100, T4
from paceline_agent.collectors.gpu import Gpus
from paceline_core.contract import node
from tests.support import skip_tier


@pytest.fixture
def driver(tmp_path, monkeypatch):
    if sys.platform != "linux" or not programs.has_compiler():
        skip_tier("this needs Linux and a C compiler, which `make setup` gets on Debian")
    driver = simulated.Driver(tmp_path)
    driver.install("a", [A100, T4, H100])
    driver.load()
    # The library path is fixed when a process starts, so the library is handed over by name.
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(driver.library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return driver


@pytest.fixture
def collector(driver):
    return Gpus(pynvml)


def by_gpu(collector, metric, **labels):
    return {
        int(reading.labels[node.GPU_LABEL]): reading.value
        for reading in collector.collect()
        if reading.name == metric and labels.items() <= reading.labels.items()
    }


def test_each_device_is_read_as_the_model_that_it_is(collector):
    identity = {
        node.MODEL_LABEL: "Tesla T4 (simulated)",
        node.CAPABILITY_LABEL: "7.5",
        "uuid": "GPU-simulated-a-1",
    }
    assert by_gpu(collector, node.GPU_INFO, **identity) == {1: 1}
    assert by_gpu(collector, node.GPU_MEMORY_TOTAL) == {0: 40 << 30, 1: 15 << 30, 2: 81559 << 20}
    assert by_gpu(collector, node.GPU_NVLINK_SPEED) == {0: 300e9}
    pcie = by_gpu(collector, node.GPU_PCIE_SPEED)
    assert pcie == pytest.approx({0: 31.5e9, 1: 15.75e9, 2: 63e9}, rel=0.01)


def test_a_busy_device_shows_its_use(driver, collector):
    driver.gpus[2].write(utilization_percent=75, memory_used_mib=5120)
    assert by_gpu(collector, node.GPU_UTILISATION) == {0: 0, 1: 0, 2: 0.75}
    assert by_gpu(collector, node.GPU_MEMORY_USED) == {0: 0, 1: 0, 2: 5 << 30}


def test_a_hot_device_is_throttled_until_it_cools(driver, collector):
    with driver.gpus[0].overheated():
        assert by_gpu(collector, node.GPU_THROTTLED, reason="thermal") == {0: 1, 1: 0, 2: 0}
        assert by_gpu(collector, node.GPU_CLOCK)[0] == 282e6
    assert not any(by_gpu(collector, node.GPU_THROTTLED, reason="thermal").values())
    assert by_gpu(collector, node.GPU_CLOCK) == by_gpu(collector, node.GPU_MAX_CLOCK)


def test_memory_errors_are_counted(driver, collector):
    with driver.gpus[1].with_memory_errors(3):
        assert by_gpu(collector, node.GPU_ERRORS) == {0: 0, 1: 3, 2: 0}


def test_a_device_that_falls_off_the_bus_does_not_hide_the_others(driver, collector):
    with driver.gpus[1].off_the_bus():
        assert by_gpu(collector, node.GPU_UP) == {0: 1, 1: 0, 2: 1}
        assert by_gpu(collector, node.GPU_INFO).keys() == {0, 2}


def test_a_driver_that_is_loaded_late_is_found(driver, collector):
    driver.unload()
    assert not list(collector.collect())
    driver.load()
    assert by_gpu(collector, node.GPU_UP) == {0: 1, 1: 1, 2: 1}
