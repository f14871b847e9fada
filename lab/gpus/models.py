"""The GPU models that the lab simulates, and which nodes get them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Model:
    """What NVML says of every device of one model."""

    name: str
    compute_capability: str
    memory_mib: int
    max_clock_mhz: int
    pcie_generation: int
    pcie_width: int = 16
    nvlinks: int = 0
    nvlink_version: int = 0
    """In NVML's numbering, where NVLink 3.0 is 4."""


H100 = Model(
    name="NVIDIA H100 PCIe (simulated)",
    compute_capability="9.0",
    memory_mib=81559,
    max_clock_mhz=1755,
    pcie_generation=5,
)
A100 = Model(
    name="NVIDIA A100-SXM4-40GB (simulated)",
    compute_capability="8.0",
    memory_mib=40960,
    max_clock_mhz=1410,
    pcie_generation=4,
    nvlinks=12,
    nvlink_version=4,
)
T4 = Model(
    name="Tesla T4 (simulated)",
    compute_capability="7.5",
    memory_mib=15360,
    max_clock_mhz=1590,
    pcie_generation=3,
)

# The fastest GPUs are not on the fastest node, so only knowing the GPUs leads a job to them.
SIMULATED = {"fast": [A100] * 2, "medium": [H100] * 2, "far": [T4] * 4}
