"""The training image has what GPUs and RDMA need of it, as far as a machine without them shows."""

import pytest

# Triton builds a Python extension like this one when it starts, and NCCL loads these libraries.
EXTENSION = """
import ctypes, pathlib, subprocess, sysconfig
pathlib.Path("a.c").write_text("#include <Python.h>\\nint major(void) { return PY_MAJOR_VERSION; }")
headers = sysconfig.get_config_var("INCLUDEPY")
subprocess.run(["gcc", "-shared", "-fPIC", f"-I{headers}", "-o", "a.so", "a.c"], check=True)
verbs, provider = ctypes.CDLL("libibverbs.so.1"), ctypes.CDLL("libmlx5.so.1")
print(ctypes.CDLL("./a.so").major(), bool(verbs.ibv_open_device and provider.mlx5dv_is_supported))
"""
COMPILE = """
import torch
print(torch.compile(lambda x: x * 2 + 1, fullgraph=True)(torch.arange(3.0)).tolist())
"""


def printed(user, script):
    user.apply("image", ["python", "-c", script], workers=1, runPolicy={"backoffLimit": 0})
    return user.logs(user.wait("image", "Succeeded")).splitlines()


def test_a_job_can_build_a_python_extension_and_load_the_rdma_libraries(user):
    assert "3 True" in printed(user, EXTENSION)


def test_the_runtime_is_there_without_the_control_plane(user):
    names = ["paceline", "paceline_cli", "paceline_operator", "kopf", "kubernetes"]
    find = f"import importlib.util as u; print(list(filter(u.find_spec, {names})))"
    assert "['paceline']" in printed(user, find)


@pytest.mark.long
def test_a_job_can_use_torch_compile(user):
    assert "[1.0, 3.0, 5.0]" in printed(user, COMPILE)
