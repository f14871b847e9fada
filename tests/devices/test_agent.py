"""The agent's collector agrees with torch about the GPUs. On the CPU, the lab simulates one."""

import ctypes
import sys

import pytest
import torch

from lab import programs
from lab.gpus.driver import Driver
from lab.gpus.models import A100
from paceline_agent.collectors.gpu import Gpus
from paceline_core.contract import node
from tests.devices.nvml import Nvml
from tests.support import skip_tier

GIB = 1 << 30


class RealGpu:
    library = "libnvidia-ml.so.1"

    def __init__(self):
        found = torch.cuda.get_device_properties(0)
        self.uuid, self.name, self.memory = f"GPU-{found.uuid}", found.name, found.total_memory
        self.capability = f"{found.major}.{found.minor}"
        torch.cuda.empty_cache()

    def occupy(self, nbytes):
        torch.ones(nbytes, dtype=torch.uint8, device="cuda")  # torch's allocator keeps the memory.
        torch.cuda.synchronize()


class SimulatedGpu:
    name, memory, capability = A100.name, A100.memory_mib << 20, A100.compute_capability

    def __init__(self, folder):
        driver = Driver(folder)
        driver.install("a", [A100])
        driver.load()
        self.library, [self._gpu] = driver.library, driver.gpus
        self.uuid = self._gpu.uuid

    def occupy(self, nbytes):
        self._gpu.write(memory_used_mib=nbytes >> 20)


@pytest.fixture
def gpu(platform, tmp_path):
    if platform.device == "cuda":
        return RealGpu()
    if sys.platform != "linux" or not programs.has_compiler():
        skip_tier("this needs Linux and a C compiler, which `make setup` gets on Debian")
    return SimulatedGpu(tmp_path)


@pytest.fixture(params=["pynvml", "ctypes"])
def collector(request, gpu, monkeypatch):
    library = ctypes.CDLL(gpu.library)
    if request.param == "ctypes":
        return Gpus(Nvml(library))
    pynvml = pytest.importorskip("pynvml")
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return Gpus(pynvml)


def scrape(collector, gpu):
    """The readings of that GPU, by name."""
    readings = collector.collect()
    [index] = [r.labels[node.GPU_LABEL] for r in readings if r.labels.get("uuid") == gpu.uuid]
    return {r.name: r for r in readings if r.labels.get(node.GPU_LABEL) == index}


def test_a_gpu_is_described_and_its_use_is_seen(collector, gpu):
    before = scrape(collector, gpu)
    gpu.occupy(2 * GIB)
    after = scrape(collector, gpu)
    labels = after[node.GPU_INFO].labels
    assert (labels[node.MODEL_LABEL], labels[node.CAPABILITY_LABEL]) == (gpu.name, gpu.capability)
    assert labels[node.DRIVER_LABEL].partition(".")[0].isdecimal()
    assert after[node.GPU_UP].value == 1
    # NVML also counts the memory that the driver keeps for itself.
    assert gpu.memory <= after[node.GPU_MEMORY_TOTAL].value < 1.1 * gpu.memory
    assert after[node.GPU_MEMORY_USED].value - before[node.GPU_MEMORY_USED].value > GIB
    assert 5e8 < after[node.GPU_MAX_CLOCK].value < 5e9
    assert 0 <= after[node.GPU_UTILISATION].value <= 1
