"""Measures one device's throughput: `python measure.py accelerator`, or `cpu`.

This file's text is the command of a profiling pod, so it imports only torch and the standard
library. It prints one JSON object: the figures, or `error`, or `skipped`.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch

_MIB = 1 << 20
_ROUNDS = 5
# This process's own context takes up to about half as much.
_IDLE_BYTES = 1536 * _MIB


def measure(device: torch.device, seconds: float = 2.0) -> dict[str, str | float]:
    """The measured fields of a `DeviceProfile`. Each rate takes about `seconds` to find."""
    if device.type == "cpu":
        dtype, side = torch.float32, 1024 if torch.get_num_threads() <= 8 else 4096
        copy_bytes = 256 * _MIB
    else:
        capability = torch.cuda.get_device_capability(device) if _is_nvidia(device) else None
        dtype = matrix_dtype(capability)
        side, copy_bytes = sizes(torch.accelerator.get_memory_info(device)[0], dtype)
    rate = partial(per_second, synchronize=partial(_synchronize, device), seconds=seconds)
    figures: dict[str, str | float] = {
        "device_type": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "torch_version": str(torch.__version__),
        "matmul_flops": 2 * side**3 * rate(_product(side, dtype, device)),
        "memory_bandwidth": 2 * copy_bytes * rate(_copy(copy_bytes, device, device)),
    }
    if device.type != "cpu":
        host, nbytes = torch.device("cpu"), min(copy_bytes, 128 * _MIB)
        figures["host_to_device"] = nbytes * rate(_copy(nbytes, host, device))
        figures["device_to_host"] = nbytes * rate(_copy(nbytes, device, host))
    return figures


def matrix_dtype(compute_capability: tuple[int, int] | None) -> torch.dtype:
    """A type that the hardware multiplies itself. The capability is None unless it is NVIDIA's.

    torch also reports bfloat16 as supported where it is emulated, as on a T4 and older AMD GPUs.
    """
    if compute_capability is None:
        return torch.float16
    if compute_capability >= (8, 0):
        return torch.bfloat16
    return torch.float16 if compute_capability >= (7, 0) else torch.float32


def sizes(free_bytes: int, dtype: torch.dtype) -> tuple[int, int]:
    """A matrix's side and a copy's bytes: enough to fill any GPU, within half its free memory."""
    side, copy_bytes = 8192, 512 * _MIB
    # Freed matrices stay in torch's cache, so the two tests are counted together.
    while 3 * side**2 * dtype.itemsize + 2 * copy_bytes > free_bytes / 2 and side > 256:
        side, copy_bytes = side // 2, copy_bytes // 4
    return side, copy_bytes


def per_second(
    operation: Callable[[], object],
    synchronize: Callable[[], None],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """How often the device can do this: the median of rounds that each wait for it only once."""

    def timed(repeats: int) -> float:
        synchronize()
        began = clock()
        for _ in range(repeats):
            operation()
        synchronize()
        return clock() - began

    timed(1)  # loads kernels and touches pages
    repeats = 1
    while timed(repeats) < seconds / (2 * _ROUNDS):
        repeats *= 2
    return repeats / median(timed(repeats) for _ in range(_ROUNDS))


def _product(side: int, dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    # Constant matrices draw less power, and so run at clocks that training never sees.
    left, right, out = (torch.randn(side, side, dtype=dtype, device=device) for _ in range(3))
    return partial(torch.mm, left, right, out=out)


def _copy(nbytes: int, source: torch.device, target: torch.device) -> Callable[[], object]:
    read, written = (
        torch.ones(nbytes // 4, device=end, pin_memory=end.type == "cpu" and source != target)
        for end in (source, target)
    )
    return partial(written.copy_, read, non_blocking=True)


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _allotted_accelerator() -> torch.device:
    """The one device that the pod was given. There is no falling back on the CPU."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        raise RuntimeError("CUDA cannot start: this torch is built for CPUs only (see --image)")
    if device.type == "cuda":
        try:
            torch.cuda.init()  # `is_available` would hide the reason
        except RuntimeError as error:
            raise RuntimeError(
                "CUDA cannot start (check the driver's version, the image's library path and "
                f"--runtime-class): {error}"
            ) from None
    if (count := torch.accelerator.device_count()) != 1:
        raise RuntimeError(f"the pod was given one device, but sees {count}")
    return device


def _reason_to_skip(device: torch.device) -> str | None:
    """The last guard, for a device that no agent sees, or that was taken a moment ago."""
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        return "MPS gives a pod only a part of the device, which would pass for the whole"
    if device.type == "cuda" and torch.cuda.get_device_properties(device).is_integrated:
        return None  # its memory is the host's, and so is always in use
    free, total = torch.accelerator.get_memory_info(device)
    if total - free > _IDLE_BYTES:
        return f"another process has the device: {(total - free) // _MIB} MiB are in use"
    return None


def _report(kind: str, seconds: float) -> dict[str, str | float]:
    try:
        if kind == "cpu":
            return measure(torch.device("cpu"), seconds)
        device = _allotted_accelerator()
        reason = _reason_to_skip(device)
        return {"skipped": reason} if reason else measure(device, seconds)
    except RuntimeError as error:
        # After its first line, a CUDA error gives only advice on debugging.
        cause = str(error).strip().partition("\n")[0][:500]
        return {"error": f"torch {torch.__version__}: {cause}"}


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure one device's throughput.")
    parser.add_argument("kind", choices=["accelerator", "cpu"])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    parser.add_argument("--output", type=Path, help="also write the report to this file")
    options = parser.parse_args()
    report = _report(options.kind, options.seconds)
    print(json.dumps(report))
    if options.output:
        options.output.write_text(json.dumps(report))
    return 1 if "error" in report else 0


if __name__ == "__main__":
    sys.exit(main())
