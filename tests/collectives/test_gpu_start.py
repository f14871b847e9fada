"""Starting with GPUs that do not work, and with ranks that differ in what they have."""

import logging
import os
import sys
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from paceline.hardware import devices, gpu_check
from paceline.hardware.gpu_check import Symptoms
from paceline.job import session
from paceline.startup import world
from paceline_core.contract.worker import Outcome, parse_summary
from tests.collectives.ranks import forked, launch
from tests.support import free_port

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "PACELINE_BACKEND": None}
SOUND = Symptoms("CUDA error: unknown error", "2.13.0", "13.0", driver_cuda=(13, 0))


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        ({"torch_cuda": None}, "torch 2.13.0 is a build for CPUs"),
        ({"mask": "CUDA_VISIBLE_DEVICES"}, "CUDA_VISIBLE_DEVICES hides"),
        ({"driver_cuda": (12, 4)}, "serves CUDA 12.4, and torch 2.13.0 needs CUDA 13.0"),
        ({"driver_cuda": None}, "runtimeClassName: nvidia"),
        ({"driver_cuda": None, "driver_off_path": True}, "/usr/local/nvidia/lib64 to LD_LIBRARY"),
        ({"driver_cuda": None, "amd_driver": True}, "they are AMD's"),
        ({"torch_cuda": None, "torch_rocm": True}, "built for ROCm, and no AMD driver"),
        ({"torch_cuda": None, "torch_rocm": True, "amd_driver": True}, "ROCm did not start"),
        ({"error": "CUDA error: no kernel image is available"}, "no kernels for this model"),
        ({"torch_cuda": "12.8", "driver_cuda": (12, 2)}, "did not start the device: CUDA error"),
    ],
)
def test_the_likely_cause_is_named(seen, cause):
    assert cause in gpu_check.likely_cause(replace(SOUND, **seen))


@pytest.mark.parametrize(
    ("environ", "count"),
    [
        ({"PACELINE_GPUS": "4"}, 4),
        ({"PACELINE_GPUS": "0", "NVIDIA_VISIBLE_DEVICES": "GPU-a"}, 0),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, 2),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, 0),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, 0),
        ({}, 0),
    ],
)
def test_what_counts_as_being_given_gpus(environ, count, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "_GKE_DRIVER", tmp_path / "libcuda.so.1")
    assert gpu_check.given(environ) == count


def test_a_mounted_driver_counts_as_being_given_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "_GKE_DRIVER", tmp_path)
    assert gpu_check.given({}) == 1


def join(*environs):
    os.environ.update(environs[int(os.environ["RANK"])])
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("paceline").addHandler(handler)
    return session.init(timeout=60).device.type, messages


def test_one_rank_without_its_gpu_stops_all_with_one_message():
    with forked(3, **NO_GPU) as ranks:
        errors = ranks.attempt(join, {}, {}, {"PACELINE_GPUS": "2"})
    (message,) = {str(error) for error in errors}
    assert message.startswith("rank 2 was given 2 GPUs and can use none: ")
    assert "PACELINE_BACKEND=gloo" in message


def join_with_gpus_on(ranks):
    """From torch 2.15, those with a GPU would wait in NCCL's start for the others."""
    started = []
    if int(os.environ["RANK"]) in ranks:
        dist.is_nccl_available, devices.gpu_count = lambda: True, lambda: 2
        devices.Gpu.activate = lambda self: None
    dist.init_process_group = lambda library, device_id, **_: started.append((library, device_id))
    try:
        world.join(timedelta(seconds=60))
    except world.JoinError as error:
        return str(error), started
    return None, started


def test_no_group_is_started_before_all_ranks_agree_and_nccl_is_told_its_device():
    with forked(2, **NO_GPU) as ranks:
        for error, started in ranks.run(join_with_gpus_on, [0]):
            assert "rank 0 uses nccl, but rank 1 uses gloo" in error and not started
    with forked(2, **NO_GPU, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2) as ranks:
        for _, started in ranks.run(join_with_gpus_on, [0, 1]):
            assert started == [("cpu:gloo,cuda:nccl", devices.gpu(1))]


def test_gloo_trains_on_the_cpu_when_asked_and_says_so():
    with forked(1, **NO_GPU) as ranks:
        ((device, (warning,)),) = ranks.run(
            join, {"PACELINE_GPUS": "1", "PACELINE_BACKEND": "gloo"}
        )
    assert device == "cpu" and "rank 0 trains on the CPU. It was given 1 GPU" in warning


def join_as(*backends):
    """As if some ranks had found a GPU. Both kinds of group reach each other through Gloo."""
    dist.init_process_group("gloo")
    world._backend = lambda wanted: backends[dist.get_rank()]
    world._nccl_problem = lambda place: None
    session.init(timeout=60)


def test_ranks_that_disagree_on_the_back_end_fail_together():
    with forked(3, **NO_GPU) as ranks:
        (message,) = {str(error) for error in ranks.attempt(join_as, "nccl", "gloo", "nccl")}
    assert "rank 0 uses nccl, but rank 1 uses gloo" in message


def test_the_cause_reaches_the_termination_message_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text("import paceline\npaceline.init()\n")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    done = launch(
        [*torchrun, str(tmp_path / "train.py")],
        CUDA_VISIBLE_DEVICES="",
        PACELINE_GPUS="1",
        PACELINE_TERMINATION_LOG=str(tmp_path / "message"),
    )
    summary = parse_summary((tmp_path / "message").read_text())
    assert done.returncode != 0 and summary.outcome is Outcome.FAILED
    assert summary.error.startswith("rank 0 was given 1 GPU and can use none")


def adopted(config, bound, current, allocated):
    """What `init` makes of the script's own group, as local rank 2 beside four GPUs."""
    dist.init_process_group()
    dist.get_backend_config = lambda: config
    dist.is_nccl_available = lambda: True
    if bound is not None:
        dist.group.WORLD.bound_device_id = devices.gpu(bound)
    devices.gpu_count = lambda: 4
    devices.gpu_in_use = lambda: None if current is None else devices.gpu(current)
    devices.Gpu.allocated = lambda self: int(self.place.index == allocated)
    activated = []
    devices.Gpu.activate = lambda self: activated.append(self.place)
    place = session.init()
    assert activated == [place.device] * (place.device != torch.device("cpu"))
    return place.backend, place.device.index


@pytest.mark.parametrize(
    ("config", "bound", "current", "allocated", "expected"),
    [
        ("cuda:nccl", None, None, None, ("nccl", 2)),
        ("cuda:nccl", None, 0, None, ("nccl", 2)),
        ("cuda:nccl", 3, 0, None, ("nccl", 3)),
        ("cuda:nccl", None, 1, None, ("nccl", 1)),
        ("cuda:nccl", None, 0, 3, ("nccl", 3)),
        ("cpu:gloo,cuda:gloo", None, 0, 0, ("gloo", 0)),
        ("cpu:gloo,cuda:gloo", None, None, None, ("gloo", None)),
    ],
)
def test_the_scripts_own_group_keeps_its_library_and_gpu(
    config, bound, current, allocated, expected
):
    with forked(1, **NO_GPU, LOCAL_RANK=2, LOCAL_WORLD_SIZE=4) as ranks:
        assert ranks.run(adopted, config, bound, current, allocated) == [expected]
