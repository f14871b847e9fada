"""NVIDIA GPUs, through NVML. A field that a device does not support has no series."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from paceline_agent.collectors import Reading
from paceline_core.contract import node

# Bytes a second in one direction, for one PCIe lane by generation and one NVLink by version.
# NVML numbers NVLink 2.2, 3.0, 3.1, 4.0 and 5.0 as 3 to 7.
_PCIE_LANE = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
_NVLINK = {1: 20e9, 7: 50e9}
_NVLINK_USUAL = 25e9
_MAX_NVLINKS = 36
# Bits of NVML's clock event reasons. Idling and set clocks are no fault, so they are left out.
_THROTTLES = {"power_cap": 0x4, "thermal": 0x20 | 0x40, "hardware": 0x8 | 0x80}


class Gpus:
    """Opens NVML for each scrape and closes it again, since an open handle blocks MIG changes and
    driver upgrades. `nvml` is the `pynvml` module."""

    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self._most_seen = 0
        self.lacks_library: bool | None = None
        """The library is missing, or is another driver's. None before the first scrape."""

    def collect(self) -> list[Reading]:
        if not self._open():
            return list(self._missing(present=0))
        try:
            return list(self._devices())
        finally:
            with suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()

    def _open(self) -> bool:
        """False if there is no driver to ask. One can still arrive."""
        nvml = self._nvml
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            self.lacks_library = error.value in (
                nvml.NVML_ERROR_LIBRARY_NOT_FOUND,
                nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
            )
            if error.value in (
                nvml.NVML_ERROR_LIBRARY_NOT_FOUND,
                nvml.NVML_ERROR_DRIVER_NOT_LOADED,
            ):
                return False
            raise
        self.lacks_library = False
        return True

    def _devices(self) -> Iterator[Reading]:
        count, driver = self._nvml.nvmlDeviceGetCount(), ""
        with suppress(self._nvml.NVMLError):
            driver = self._nvml.nvmlSystemGetDriverVersion()
        for index in range(count):
            labels = {node.GPU_LABEL: str(index)}
            try:
                readings = list(self._device(self._nvml.nvmlDeviceGetHandleByIndex(index), driver))
            except self._nvml.NVMLError:  # it has fallen off the bus; the others may be well
                yield Reading(node.GPU_UP, 0, labels)
                continue
            yield Reading(node.GPU_UP, 1, labels)
            for reading in readings:
                yield Reading(reading.name, reading.value, {**labels, **reading.labels})
        yield from self._missing(present=count)

    def _missing(self, present: int) -> Iterator[Reading]:
        """Once NVML is opened again, it may not count a lost GPU at all."""
        self._most_seen = max(self._most_seen, present)
        for index in range(present, self._most_seen):
            yield Reading(node.GPU_UP, 0, {node.GPU_LABEL: str(index)})

    def _ask(self, question: str, device: Any, *arguments: int) -> Any:
        """None if the device or its driver cannot say."""
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{question}")(device, *arguments)
        except self._nvml.NVMLError as error:
            if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None

    def _device(self, device: Any, driver: str) -> Iterator[Reading]:
        capability = self._ask("CudaComputeCapability", device) or ()
        identity = {
            node.MODEL_LABEL: self._ask("Name", device) or "",
            node.CAPABILITY_LABEL: ".".join(map(str, capability)),
            node.DRIVER_LABEL: driver,
            "uuid": self._ask("UUID", device) or "",
        }
        yield Reading(node.GPU_INFO, 1, identity)
        if memory := self._ask("MemoryInfo", device):
            yield Reading(node.GPU_MEMORY_TOTAL, memory.total)
            yield Reading(node.GPU_MEMORY_USED, memory.used)
        if use := self._ask("UtilizationRates", device):
            yield Reading(node.GPU_UTILISATION, use.gpu / 100)
        yield from self._health(device)
        yield from self._links(device)
        yield from self._partitions(device)

    def _health(self, device: Any) -> Iterator[Reading]:
        for name, question in ((node.GPU_CLOCK, "ClockInfo"), (node.GPU_MAX_CLOCK, "MaxClockInfo")):
            if megahertz := self._ask(question, device, self._nvml.NVML_CLOCK_SM):
                yield Reading(name, megahertz * 1e6)
        # Drivers before 535 have only the older name.
        bits = self._ask("CurrentClocksEventReasons", device)
        if bits is None:
            bits = self._ask("CurrentClocksThrottleReasons", device)
        for reason, mask in _THROTTLES.items() if bits is not None else ():
            yield Reading(node.GPU_THROTTLED, float(bool(bits & mask)), {"reason": reason})
        kind = (self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self._nvml.NVML_VOLATILE_ECC)
        if (errors := self._ask("TotalEccErrors", device, *kind)) is not None:
            yield Reading(node.GPU_ERRORS, errors)

    def _links(self, device: Any) -> Iterator[Reading]:
        # An idle GPU lowers its generation to save power, but not its width.
        lane = _PCIE_LANE.get(self._ask("MaxPcieLinkGeneration", device))
        if lane and (width := self._ask("CurrPcieLinkWidth", device)):
            yield Reading(node.GPU_PCIE_SPEED, lane * width)
        active = [link for link in range(_MAX_NVLINKS) if self._ask("NvLinkState", device, link)]
        if active:
            each = _NVLINK.get(self._ask("NvLinkVersion", device, active[0]), _NVLINK_USUAL)
            yield Reading(node.GPU_NVLINK_SPEED, each * len(active))

    def _partitions(self, device: Any) -> Iterator[Reading]:
        for index in range(self._ask("MaxMigDeviceCount", device) or 0):
            part = self._ask("MigDeviceHandleByIndex", device, index)
            if part is not None and (memory := self._ask("MemoryInfo", part)):
                yield Reading(node.GPU_MIG_MEMORY, memory.total, {"mig": str(index)})
