"""A real control plane on loopback, with the chart installed and Paceline's services running.

There are no kubelets: a test reports what containers do by writing the pods' status.
"""

import os
import subprocess
import uuid

import pytest

from lab import programs
from lab.api import Api
from lab.control_plane import DRA_GATES, on_loopback
from lab.services import Services
from paceline_core.api import API_VERSION
from tests.cli.test_run import PACELINE
from tests.integration.space import SCHEDULER_FLAGS, Space
from tests.support import eventually, need_programs


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    need_programs(*programs.CONTROL_PLANE)
    with on_loopback(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture(scope="package")
def services(plane):
    services = Services(plane)
    try:
        services.install_chart()
        services.start("operator")
        services.start("scheduler", *SCHEDULER_FLAGS)
        services.start_kube_scheduler(*DRA_GATES)
        yield services
        for name in ("operator", "scheduler"):
            log = services.log(name).read_text()
            assert '"exception"' not in log and "Traceback" not in log, log
            assert "cannot list" not in log and 'User \\"system:serviceaccount' not in log, log
    finally:
        services.stop_all()


@pytest.fixture
def space(plane, services):
    """A namespace and a pool of nodes for one test."""
    name = f"t{uuid.uuid4().hex[:8]}"
    api = Api(plane, name)
    api.create("namespaces", {"metadata": {"name": name}})
    eventually(lambda: api.items("serviceaccounts"))
    yield Space(api)
    api.delete("trainingjobs")
    api.delete("jobs")
    api.delete("pods", gracePeriodSeconds="0")
    api.delete("nodes", labelSelector=f"pool={name}")


@pytest.fixture
def quota(space):
    def create(name, *namespaces, **spec):
        body = {"apiVersion": API_VERSION, "kind": "TeamQuota", "metadata": {"name": name}}
        space.api.create("teamquotas", body | {"spec": {"namespaces": namespaces, **spec}})

    yield create
    space.api.delete("teamquotas")


@pytest.fixture
def guest(plane, space):
    """Another namespace on the same nodes."""
    api = Api(plane, f"{space.name}-guest")
    api.create("namespaces", {"metadata": {"name": api.namespace}})
    eventually(lambda: api.items("serviceaccounts"))
    other = Space(api)
    other.name = space.name
    yield other
    api.delete("trainingjobs")
    api.delete("pods", gracePeriodSeconds="0")


@pytest.fixture
def command(plane, space):
    def run(*words, code=0, **env):
        env = os.environ | {"KUBECONFIG": str(plane.kubeconfig), **env}
        argv = [PACELINE, words[0], "-n", space.name, *words[1:]]
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    return run
