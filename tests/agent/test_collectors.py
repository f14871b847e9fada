import shutil
import sys
import threading
from pathlib import Path

import pynvml
import pytest

from paceline_agent.collectors import Collectors, Reading, cpu, memory, network, pressure
from paceline_agent.collectors.gpu import Gpus
from paceline_core.contract import node
from tests.agent.recorded import SAMPLE, RecordedNvml
from tests.support import eventually, public_data


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def failing(code):
    def call():
        raise pynvml.NVMLError(code)

    return call


def values(readings, name):
    return [reading.value for reading in readings if reading.name == name]


@pytest.mark.parametrize(
    "files",
    [
        {
            "cpuacct/cpuacct.usage": "7000000000",
            "cpuacct/kubepods/cpuacct.usage": "5000000000",
            "cpu/kubepods/cpu.stat": "nr_periods 9\nthrottled_time 2000000000\n",
        },
        {
            "cpu.stat": "usage_usec 7000000\n",
            "kubepods.slice/cpu.stat": "usage_usec 5000000\nthrottled_usec 2000000\n",
        },
    ],
    ids=["version 1", "version 2"],
)
def test_both_kinds_of_cgroup_tree_give_seconds(tmp_path, files):
    tree(tmp_path / "fs/cgroup", files)
    readings = list(cpu.collect(tmp_path, tmp_path))
    assert (values(readings, node.CPU_BUSY), values(readings, node.CPU_THROTTLED)) == ([7], [2])
    assert cpu.pod_seconds(tmp_path) == 5


def test_real_cards_and_rdma_ports_are_reported_and_virtual_links_are_not(tmp_path):
    files = {
        "net/ens1/device/vendor": "",
        "net/ens1/speed": "25000\n",
        "net/ens1/statistics/rx_bytes": "11",
        "net/ens2/device/vendor": "",
        "net/ens2/speed": "-1\n",
        "net/veth1/statistics/rx_bytes": "99",
        "infiniband/mlx5_0/ports/1/state": "4: ACTIVE\n",
        "infiniband/mlx5_0/ports/1/rate": "200 Gb/sec (4X HDR)\n",
        "infiniband/mlx5_1/ports/1/state": "1: DOWN\n",
        "infiniband/mlx5_1/ports/1/rate": "10 Gb/sec (4X SDR)\n",
    }
    tree(tmp_path / "class", files)
    readings = list(network.collect(tmp_path))
    assert values(readings, node.NETWORK_SPEED) == [25e9 / 8]
    assert values(readings, node.NETWORK_BYTES) == [11]
    assert values(readings, node.RDMA_SPEED) == [25e9, 0]


def test_pressure_is_reported_where_the_kernel_has_it(tmp_path):
    tree(tmp_path, {"pressure/cpu": "some avg10=0.00 avg60=0.00 avg300=0.00 total=1500000\n"})
    assert list(pressure.collect(tmp_path)) == [Reading(node.PRESSURE, 1.5, {"resource": "cpu"})]


@pytest.mark.skipif(sys.platform != "linux", reason="the agent runs on Linux")
def test_this_machine_can_be_read():
    total, free = (reading.value for reading in memory.collect(Path("/proc")))
    assert total > free > 0
    assert cpu.busy_seconds(Path("/proc"), Path("/absent")) > 0


def test_a_collector_that_raises_or_hangs_fails_alone():
    stuck, calls = threading.Event(), []

    def hangs():
        calls.append(1)
        stuck.wait(60)
        return []

    well = Reading(node.LOAD, 1)
    collectors = Collectors(
        {"well": lambda: [well], "raises": lambda: 1 / 0, "hangs": hangs}, timeout=1
    )
    for _ in range(2):
        readings = collectors.read()
        assert well in readings and values(readings, node.COLLECTOR_UP) == [1, 0, 0]
    stuck.set()
    assert len(calls) == 1


def test_a_slow_collector_answers_one_scrape_late_until_it_counts_as_hung():
    finish, reading = threading.Semaphore(0), Reading(node.LOAD, 1)

    def slow():
        finish.acquire(timeout=60)
        return [reading]

    collectors = Collectors({"slow": slow}, timeout=0.01, hung_after=1)
    assert reading not in collectors.read()
    finish.release()
    eventually(lambda: reading in collectors.read(), every=0.05)
    assert reading in collectors.read()
    eventually(lambda: values(collectors.read(), node.COLLECTOR_UP) == [0], every=0.1)
    finish.release()


def test_nvml_is_closed_after_each_scrape_even_one_that_fails():
    nvml = RecordedNvml(SAMPLE)
    gpus = Gpus(nvml)
    (info,) = (reading for reading in gpus.collect() if reading.name == node.GPU_INFO)
    assert (info.labels[node.DRIVER_LABEL], nvml.opened) == ("580.65.06", 0)
    nvml.nvmlDeviceGetCount = failing(pynvml.NVML_ERROR_UNKNOWN)
    with pytest.raises(pynvml.NVMLError):
        gpus.collect()
    assert nvml.opened == 0


def test_gpus_that_the_driver_no_longer_counts_are_lost():
    nvml = RecordedNvml("<log><gpu/><gpu/></log>")
    gpus = Gpus(nvml)
    assert values(gpus.collect(), node.GPU_UP) == [1, 1]
    nvml.load("<log><gpu/></log>")
    assert values(gpus.collect(), node.GPU_UP) == [1, 0]
    nvml.nvmlInit = failing(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert values(gpus.collect(), node.GPU_UP) == [0, 0]


@pytest.mark.parametrize(
    ("code", "lacks"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False),
    ],
)
def test_a_driver_can_arrive_after_the_agent(code, lacks):
    nvml = RecordedNvml(SAMPLE)
    gpus = Gpus(nvml)
    collectors = Collectors({"gpu": gpus.collect}, timeout=60)
    nvml.nvmlInit = failing(code)
    assert not values(collectors.read(), node.GPU_INFO) and gpus.lacks_library == lacks
    del nvml.nvmlInit
    assert values(collectors.read(), node.GPU_INFO) and not gpus.lacks_library


def test_a_lost_gpu_does_not_hide_the_others():
    readings = list(Gpus(RecordedNvml(SAMPLE)).collect())
    assert values(readings, node.GPU_UP) == [1, 0]
    assert values(readings, node.GPU_NVLINK_SPEED) == [50e9]
    assert [r.labels["reason"] for r in readings if r.name == node.GPU_THROTTLED and r.value] == [
        "thermal"
    ]


@pytest.mark.parametrize(
    ("file", "model", "mebibytes", "mig", "unsupported"),
    [
        ("a100-sxm4-v12.xml", "NVIDIA A100-SXM4-80GB", [81920], 4, [node.GPU_UTILISATION]),
        ("a10g.xml", "NVIDIA A10G", [23028], 0, [node.GPU_NVLINK_SPEED]),
        ("dual_a5000-v13.xml", "NVIDIA RTX A5000", [24564, 24564], 0, [node.GPU_ERRORS]),
        (
            "gtx-1070-ti.xml",
            "GeForce GTX 1070 Ti",
            [4096],
            0,
            [node.GPU_THROTTLED, node.GPU_MAX_CLOCK],
        ),
        ("tesla-t4.xml", "Tesla T4", [15360], 0, [node.GPU_NVLINK_SPEED]),
    ],
)
def test_recorded_devices(file, model, mebibytes, mig, unsupported):
    readings = list(Gpus(RecordedNvml((public_data("gpus") / file).read_text())).collect())
    assert {r.labels[node.MODEL_LABEL] for r in readings if r.name == node.GPU_INFO} == {model}
    assert values(readings, node.GPU_MEMORY_TOTAL) == [each << 20 for each in mebibytes]
    assert len(values(readings, node.GPU_MIG_MEMORY)) == mig
    assert not any(values(readings, name) for name in unsupported)


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has an NVIDIA driver")
def test_a_node_without_a_driver_has_no_gpus_and_no_error():
    assert list(Gpus(pynvml).collect()) == []
