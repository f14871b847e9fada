"""The GPUs at hand, and how to start ranks on them. Run alone, it names them or fails."""

import os
import sys

# NCCL refuses two ranks on one GPU only if they are also on one host. With a host id each they
# pass, and must then talk over sockets.
_OVER_SOCKETS = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_MAX_NCHANNELS": "2",
}


def gpu_names() -> list[str]:
    """Exits with the reason if there is no GPU that torch can use."""
    try:
        import torch
    except ModuleNotFoundError:
        sys.exit(f"No GPU can be used: {sys.executable} has no torch. Name another with PYTHON=.")
    if not torch.cuda.is_available():
        sys.exit(f"No GPU can be used: torch {torch.__version__} sees no CUDA device.")
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def rank_env(rank: int, ranks: int, gpus: int) -> dict[str, str]:
    """A GPU for each rank if there are enough, else the first for all, or with none the CPU."""
    if not gpus:
        return {"CUDA_VISIBLE_DEVICES": ""}
    env = {"NCCL_SOCKET_IFNAME": "lo"}
    if gpus < ranks:
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        env |= {"CUDA_VISIBLE_DEVICES": first, "NCCL_HOSTID": f"rank{rank}", **_OVER_SOCKETS}
    return env


if __name__ == "__main__":
    print("GPUs:", ", ".join(gpu_names()))
