"""The measuring program's choices. tests/devices runs it on a device."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline_cli.profile import measure


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_without_its_gpu_the_program_says_why_and_measures_nothing_else(tmp_path):
    blocked = ("paceline", "paceline_cli", "paceline_core", "pydantic", "kubernetes", "typer")
    only_torch = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    program, output = Path(measure.__file__).read_text(), tmp_path / "report"
    argv = [sys.executable, "-c", only_torch + program, "accelerator", f"--output={output}"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    report = json.loads(output.read_text())
    assert report.keys() == {"error"} and report == json.loads(done.stdout)
    assert torch.__version__ in report["error"] and "CUDA" in report["error"]


class QueuedDevice:
    """Takes work at once and does it later, as a GPU does. Its first operation is slow."""

    def __init__(self, seconds):
        self.seconds, self.now, self.done_at, self.loading = seconds, 0.0, 5.0, 3.0

    def launch(self):
        self.done_at = max(self.done_at, self.now) + self.seconds + self.loading
        self.loading = 0.0
        self.now += 1e-6

    def synchronize(self):
        self.now = max(self.now, self.done_at) + 1e-4


@given(st.floats(1e-4, 3))
def test_a_rate_is_the_devices_and_not_the_hosts(seconds):
    device = QueuedDevice(seconds)
    rate = measure.per_second(device.launch, device.synchronize, 2, lambda: device.now)
    assert rate == pytest.approx(1 / seconds, rel=0.01)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        pytest.param((6, 1), torch.float32, id="GTX 1080"),
        pytest.param((7, 0), torch.float16, id="V100"),
        pytest.param((7, 5), torch.float16, id="T4"),
        pytest.param((8, 0), torch.bfloat16, id="A100"),
        pytest.param((10, 0), torch.bfloat16, id="B200"),
        pytest.param(None, torch.float16, id="AMD"),
    ],
)
def test_matrices_have_a_type_that_the_hardware_multiplies(capability, dtype):
    assert measure.matrix_dtype(capability) == dtype


@given(st.integers(64 << 20, 300 << 30), st.sampled_from([torch.float16, torch.float32]))
def test_the_tensors_fit_in_the_free_memory(free, dtype):
    side, copy_bytes = measure.sizes(free, dtype)
    assert 3 * side**2 * dtype.itemsize + 2 * copy_bytes <= free / 2


def test_the_smallest_mig_slice_does_the_same_work_as_a_whole_gpu():
    assert measure.sizes(4 << 30, torch.bfloat16) == measure.sizes(80 << 30, torch.bfloat16)
