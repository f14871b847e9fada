"""The metrics that a node's agent exports. Prometheus adds the label `node` to each.

Capability says what the node could do if it were idle; availability says how much of it is taken.
"""

HELP: dict[str, str] = {}


def _metric(name: str, meaning: str) -> str:
    HELP[f"paceline_{name}"] = meaning
    return f"paceline_{name}"


PEER_LABEL = "peer"
GPU_LABEL = "gpu"
MODEL_LABEL = "model"
CAPABILITY_LABEL = "compute_capability"
DRIVER_LABEL = "driver_version"

# Capability.

CPU_CORE_FLOPS = _metric(
    "node_cpu_core_flops", "float32 operations per second of one running core."
)
CPU_USABLE_CORES = _metric("node_cpu_usable_cores", "Cores that the node's pods can really get.")
MEMORY_TOTAL = _metric("node_memory_size_bytes", "The node's memory.")
MEMORY_BANDWIDTH = _metric("node_memory_bandwidth_bytes_per_second", "What one core can copy.")
NETWORK_SPEED = _metric("node_network_speed_bytes_per_second", "What a network card advertises.")
RDMA_SPEED = _metric("node_rdma_speed_bytes_per_second", "An RDMA port's rate; 0 if it is down.")
LINK_BANDWIDTH = _metric("link_bandwidth_bytes_per_second", "One TCP stream from the peer to here.")
LINK_ROUND_TRIP = _metric("link_round_trip_seconds", "The round trip to the peer.")
GPU_INFO = _metric("gpu_info", "Always 1. The labels say what the GPU is.")
GPU_MEMORY_TOTAL = _metric("gpu_memory_size_bytes", "The GPU's memory.")
GPU_MAX_CLOCK = _metric("gpu_max_clock_hertz", "The highest clock of the GPU's processors.")
GPU_PCIE_SPEED = _metric("gpu_pcie_speed_bytes_per_second", "The GPU's PCIe link, one way.")
GPU_NVLINK_SPEED = _metric("gpu_nvlink_speed_bytes_per_second", "Its active NVLinks, one way.")
GPU_MIG_MEMORY = _metric("gpu_mig_memory_size_bytes", "The memory of a MIG instance.")

# Availability.

CPU_BUSY = _metric("node_cpu_busy_seconds_total", "Processor time used on the node.")
CPU_STOLEN = _metric("node_cpu_stolen_ratio", "Wanted processor time that a hypervisor withheld.")
CPU_THROTTLED = _metric("node_cpu_throttled_seconds_total", "Time that a quota on all pods bit.")
CPU_THERMAL_EVENTS = _metric("node_cpu_thermal_throttles_total", "Times that a core ran too hot.")
LOAD = _metric("node_load1", "The load average over one minute.")
PRESSURE = _metric("node_pressure_stalled_seconds_total", "Time that some task waited.")
MEMORY_FREE = _metric("node_memory_available_bytes", "Memory that a new process could get.")
NETWORK_BYTES = _metric("node_network_bytes_total", "Bytes through a network card.")
GPU_UP = _metric("gpu_up", "0 if the driver has lost the GPU.")
GPU_MEMORY_USED = _metric("gpu_memory_used_bytes", "The GPU's memory in use.")
GPU_UTILISATION = _metric("gpu_utilization_ratio", "The part of the time that a kernel ran.")
GPU_CLOCK = _metric("gpu_clock_hertz", "The present clock of the GPU's processors.")
GPU_THROTTLED = _metric("gpu_throttled", "1 while the clock is lowered for this reason.")
GPU_ERRORS = _metric("gpu_uncorrected_errors_total", "Memory errors since the driver loaded.")

COLLECTOR_UP = _metric("agent_collector_up", "0 if the collector failed or hung.")

# Node labels that say where a node is. The administrator sets the last two.

ZONE = "topology.kubernetes.io/zone"
RACK = "paceline.dev/rack"
FABRIC = "paceline.dev/rdma-fabric"
