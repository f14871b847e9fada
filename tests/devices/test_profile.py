"""The program that `paceline profile` runs in its pods."""

import runpy

import torch

from lab.paths import ROOT
from paceline_core.contract.device_profiles import read_profile


def measure(device):
    """From the file alone, as in a pod. A GPU machine need not have the command installed."""
    program = runpy.run_path(ROOT / "cli/paceline_cli/profile/measure.py")
    return program["measure"](torch.device(device), seconds=0.05)


def test_a_device_gives_figures_that_can_be_stored(platform, one_process):
    profile = read_profile(one_process(measure, platform.device) | {"model": "any"})
    assert profile.device_type == platform.device
    # Timed without waiting for the device, these would pass what any hardware can do.
    assert profile.matmul_flops < 1e16 and profile.memory_bandwidth < 2e13
    for copy in (profile.host_to_device, profile.device_to_host):
        assert copy is None if platform.device == "cpu" else copy < 1e12
