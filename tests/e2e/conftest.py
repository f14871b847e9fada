"""The whole path on the lab: real kubelets, images, DNS, limits and Prometheus."""

import pytest

from lab import cluster
from lab.user import new_user
from tests.support import skip_tier


def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1200))  # the first builds the images


@pytest.fixture(scope="package")
def lab():
    try:
        with cluster.running() as lab:
            yield lab
    except cluster.NoBackendError as error:
        skip_tier(f"the end-to-end tier is skipped: {error}")


@pytest.fixture
def user(lab):
    with new_user(lab) as user:
        yield user
