"""Releases of other libraries that are older or newer than the tested ones."""

import ast
import os
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.launcher.api import LaunchConfig
from torch.utils.data import DataLoader

import paceline
from paceline.checkpoints.sigterm import Sigterm
from paceline.compat import fsdp2, libraries
from paceline.hardware import devices
from paceline.job import session, speed_probe
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, mlp

ROOT = Path(__file__).resolve().parents[2]


def start_on(version):
    session.current().close()
    torch.__version__ = version
    paceline.init()
    paceline.prepare(fully_shard(mlp()), DataLoader(Points(), 4))


@pytest.mark.parametrize(("version", "warnings"), [("2.100.0a0+git1", 1), ("2.16.7+cu130", 0)])
def test_a_newer_release_gets_one_warning_in_the_job(version, warnings):
    ranks = run(2, start_on, version)
    assert [len(rank.logged("is newer than")) for rank in ranks] == [warnings, 0]


def start_without(name):
    session.current().close()
    model = fully_shard(mlp()) if paceline.init() and name == "mp_policy" else None
    if model:
        del fsdp2.groups_of(model)[0].fsdp_params[0].mp_policy
        paceline.prepare(model, DataLoader(Points(), 4))
    session.current().close()
    delattr(torch._C, name)
    paceline.init()


@pytest.mark.parametrize("name", ["_will_engine_execute_node", "mp_policy"])
def test_a_private_name_of_torchs_that_has_gone_is_named_before_training(name):
    (alone,) = launch(1, start_without, name)
    assert re.search(rf"torch \S+ has no \S*{name}\S*, which Paceline needs", alone.error)


def test_every_private_name_that_is_used_is_checked():
    runtime = Path(paceline.__file__).parent
    files = [*runtime.glob("compat/*.py"), *runtime.glob("trainers/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
    }
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    unchecked = used - set(re.findall(r"\w+", " ".join(texts)))
    assert {name for name in unchecked if re.match("_[a-zA-Z]", name)} == {"_paceline_settings"}


def test_the_manual_names_the_tested_releases():
    manual = (ROOT / "docs" / "trainers.md").read_text().lower()
    for library, (oldest, newest) in libraries.TESTED.items():
        row = rf"\| {library.removeprefix('pytorch_')}[^|]*\| {oldest} \| {newest}\b"
        assert re.search(row, manual), library


def catch_twice():
    os.environ.update(TORCHELASTIC_RUN_ID="test", PET_SHUTDOWN_TIMEOUT="300")
    for _ in range(2):
        Sigterm().catch()
    return hasattr(LaunchConfig, "shutdown_timeout")


def catch_under_an_old_torchrun():
    if hasattr(LaunchConfig, "shutdown_timeout"):
        del LaunchConfig.shutdown_timeout
    catch_twice()


def test_a_torchrun_that_would_cut_a_save_short_gets_one_warning():
    (old,), (installed,) = run(1, catch_under_an_old_torchrun), run(1, catch_twice)
    assert len(old.logged("kills its workers 30 s after SIGTERM")) == 1
    assert bool(installed.logged("kills its workers")) is not installed.value


def bytes_timed(capacity):
    sizes, ones = [], torch.ones
    torch.ones = lambda count, **options: sizes.append(4 * count) or ones(1, **options)
    device = devices.Device(torch.device("cpu"))
    device.capacity, speed_probe._SECONDS = lambda: capacity, 0.01
    speed_probe.of(device, session.current().peers)
    return sizes[0] >> 20


def every_capacity():
    return [bytes_timed(capacity) for capacity in (0, 1 << 30, 80 << 30)]


def test_the_first_guess_at_speed_outgrows_a_gpus_cache_but_not_its_memory():
    assert run(1, every_capacity)[0].value == [16, 256, 512]
