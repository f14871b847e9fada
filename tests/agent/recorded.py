"""Answers NVML's calls from what `nvidia-smi -q -x` recorded, with pynvml's own errors."""

import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pynvml

REASON_BITS = {"sw_power_cap": 0x4, "hw_slowdown": 0x8, "sw_thermal_slowdown": 0x20}
# Made up, for tests that must run without the public recordings.
SAMPLE = """
<nvidia_smi_log>
  <driver_version>580.65.06</driver_version>
  <gpu><product_name>NVIDIA L4</product_name><capability>8.9</capability>
    <fb_memory_usage><total>23034 MiB</total><used>100 MiB</used></fb_memory_usage>
    <utilization><gpu_util>40 %</gpu_util></utilization>
    <clocks><sm_clock>1000 MHz</sm_clock></clocks>
    <max_clocks><sm_clock>2000 MHz</sm_clock></max_clocks>
    <clocks_event_reasons><sw_thermal_slowdown>Active</sw_thermal_slowdown></clocks_event_reasons>
    <nvlinks>2</nvlinks>
  </gpu>
  <gpu><lost/></gpu>
</nvidia_smi_log>
"""


def _number(element, path):
    found = re.match(r"\d+", element.findtext(path, ""))
    if not found:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return int(found[0])


def _reasons(gpu):
    listed = gpu.find("clocks_event_reasons")
    if listed is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    return _bits(listed)


def _bits(listed):
    if listed is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    active = [each.tag for each in listed if each.text == "Active"]
    return sum(
        bit for name, bit in REASON_BITS.items() if any(tag.endswith(name) for tag in active)
    )


ANSWERS = {
    "Name": lambda gpu: gpu.findtext("product_name"),
    "UUID": lambda gpu: gpu.findtext("uuid"),
    "CudaComputeCapability": lambda gpu: (
        _number(gpu, "capability"),
        int(gpu.findtext("capability")[-1]),
    ),
    "MemoryInfo": lambda gpu: SimpleNamespace(
        total=_number(gpu, "fb_memory_usage/total") << 20,
        used=_number(gpu, "fb_memory_usage/used") << 20,
    ),
    "UtilizationRates": lambda gpu: SimpleNamespace(gpu=_number(gpu, "utilization/gpu_util")),
    "ClockInfo": lambda gpu, _: _number(gpu, "clocks/sm_clock"),
    "MaxClockInfo": lambda gpu, _: _number(gpu, "max_clocks/sm_clock"),
    "CurrentClocksEventReasons": _reasons,
    "CurrentClocksThrottleReasons": lambda gpu: _bits(gpu.find("clocks_throttle_reasons")),
    "TotalEccErrors": lambda gpu, *_: _number(gpu, "ecc_errors/volatile/dram_uncorrectable"),
    "MaxPcieLinkGeneration": lambda gpu: _number(gpu, ".//max_link_gen"),
    "CurrPcieLinkWidth": lambda gpu: _number(gpu, ".//current_link_width"),
    "NvLinkState": lambda gpu, link: link < _number(gpu, "nvlinks"),
    "NvLinkVersion": lambda gpu, _: 4,
    "MaxMigDeviceCount": lambda gpu: len(gpu.findall(".//mig_device")),
    "MigDeviceHandleByIndex": lambda gpu, index: gpu.findall(".//mig_device")[index],
}


class RecordedNvml:
    def __init__(self, xml):
        self.opened = 0
        self.load(xml)

    def load(self, xml):
        log = ElementTree.fromstring(xml)
        self._gpus, self._driver = log.findall("gpu"), log.findtext("driver_version", "")

    def nvmlInit(self):
        self.opened += 1

    def nvmlShutdown(self):
        self.opened -= 1

    def nvmlSystemGetDriverVersion(self):
        return self._driver

    def nvmlDeviceGetCount(self):
        return len(self._gpus)

    def nvmlDeviceGetHandleByIndex(self, index):
        if self._gpus[index].find("lost") is not None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return self._gpus[index]

    def __getattr__(self, name):
        real = getattr(pynvml, name)  # so a name that pynvml lacks fails here too
        return (
            ANSWERS[name.removeprefix("nvmlDeviceGet")]
            if name.startswith("nvmlDeviceGet")
            else real
        )
