"""Whether a container that was given GPUs can use them, and the likely cause if it cannot."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from paceline.hardware import devices
from paceline_core.contract import env

# GKE mounts the driver here, only in containers that were given a GPU, and sets no library path.
_GKE_DRIVER = Path("/usr/local/nvidia/lib64/libcuda.so.1")
_AMD_DRIVER = Path("/dev/kfd")
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_FLAVOUR = "Use an image with another flavour of torch (the build argument TORCH_FLAVOUR)"


@dataclass(frozen=True)
class Symptoms:
    """What a process can see of why its GPU does not start."""

    error: str
    """In torch's own words."""
    torch_version: str
    torch_cuda: str | None
    torch_rocm: bool = False
    driver_cuda: tuple[int, int] | None = None
    """The newest CUDA that NVIDIA's driver serves. None if its library cannot be loaded."""
    driver_off_path: bool = False
    amd_driver: bool = False
    mask: str | None = None
    """A variable that hides every GPU."""


def given(environ: Mapping[str, str]) -> int:
    """How many GPUs this container was given, as far as it can tell."""
    if count := environ.get(env.GPUS, "").strip():
        if not count.isdecimal():
            raise ValueError(f"{env.GPUS} must be a whole number, not {count!r}")
        return int(count)
    # The device plugin lists them here. CUDA's images say `all` on any node, which proves nothing.
    listed = environ.get("NVIDIA_VISIBLE_DEVICES", "").strip()
    if listed not in ("", "all", "none", "void"):
        return listed.count(",") + 1
    return int(_GKE_DRIVER.exists())


def problem(environ: Mapping[str, str], index: int | None) -> str | None:
    """What to tell the user, if the container was given GPUs and this process can use none."""
    if not (count := given(environ)):
        return None
    try:
        devices.try_gpu(index or 0)
    except Exception as error:  # torch raises several kinds, by build and by cause.
        cause = likely_cause(_symptoms(environ, error))
        return f"was given {count} GPU{'s' * (count > 1)} and can use none: {cause}"
    return None


def likely_cause(seen: Symptoms) -> str:
    build = f"torch {seen.torch_version}"
    if not (seen.torch_cuda or seen.torch_rocm):
        return (
            f"{build} is a build for CPUs. Use an image whose torch has a CUDA flavour that the "
            "node's driver serves, or ROCm for AMD GPUs"
        )
    if seen.mask:
        return f"{seen.mask} hides them all. Unset it"
    if seen.torch_cuda is None:
        if seen.amd_driver:
            return f"ROCm did not start: {seen.error}"
        return f"{build} is built for ROCm, and no AMD driver is here. {_FLAVOUR}"
    if seen.driver_cuda is None:
        return _why_no_driver(seen)
    if seen.driver_cuda[0] < int(seen.torch_cuda.partition(".")[0]):
        return (
            f"the driver serves CUDA {'.'.join(map(str, seen.driver_cuda))}, and {build} needs "
            f"CUDA {seen.torch_cuda}. {_FLAVOUR}, or upgrade the driver"
        )
    if "no kernel image" in seen.error:
        return f"{build}, for CUDA {seen.torch_cuda}, has no kernels for this model. {_FLAVOUR}"
    return f"the driver did not start the device: {seen.error}"


def _why_no_driver(seen: Symptoms) -> str:
    if seen.driver_off_path:
        return f"the driver is not on the library path. Add {_GKE_DRIVER.parent} to LD_LIBRARY_PATH"
    if seen.amd_driver:
        return f"they are AMD's, and torch {seen.torch_version} is built for CUDA. {_FLAVOUR}"
    return (
        "the driver's libcuda.so.1 is not on the library path. Check that the node has its driver, "
        "and whether the pod needs `runtimeClassName: nvidia`"
    )


def _symptoms(environ: Mapping[str, str], error: Exception) -> Symptoms:
    return Symptoms(
        error=str(error).strip().partition("\n")[0][:200].rstrip("."),
        torch_version=torch.__version__,
        torch_cuda=torch.version.cuda,
        torch_rocm=torch.version.hip is not None,
        driver_cuda=_driver_cuda(),
        driver_off_path=_GKE_DRIVER.exists(),
        amd_driver=_AMD_DRIVER.exists(),
        mask=next((name for name in _MASKS if environ.get(name, "0").strip() in ("", "-1")), None),
    )


def _driver_cuda() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10
