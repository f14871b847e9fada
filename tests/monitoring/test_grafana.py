"""The dashboards as Grafana's own packages read them. Nothing is drawn."""

import json
import os
import subprocess

import pytest

from lab import programs
from tests.monitoring.test_dashboards import SHIPPED
from tests.support import skip_tier

PANELS = [panel for text in SHIPPED.values() for panel in json.loads(text)["panels"]]
LINKS = "From each peer (column) to each node (row)"
# As Grafana's data source hands on an instant query in the format `table`.
ROWS = {
    LINKS: [
        {"Time": 1, "node": "a", "peer": "b", "Value": 1.18e9},
        {"Time": 1, "node": "b", "peer": "a", "Value": 1.21e9},
    ],
    "Models": [{"Time": 1, "gpu": "GPU-0", "model": "Tesla T4", "node": "a", "Value": 1}],
    "Allreduce": [{"Time": 1, "algorithm": "ring", "Value": 1}],
}
MISTAKEN = {
    "fieldConfig": {"defaults": {"unit": "furlongs", "color": {"mode": "plaid"}}},
    "targets": [{"expr": "sum by (a (up)"}],
}


@pytest.fixture(scope="module")
def read():
    if not programs.has_grafana_packages():
        skip_tier("this needs Grafana's packages, which `make setup` installs on Linux")
    done = subprocess.run(
        [programs.BIN / "node", programs.GRAFANA_SOURCES / "check.cjs"],
        input=json.dumps({"panels": [*PANELS, MISTAKEN], "rows": ROWS}),
        env=os.environ | {"NODE_PATH": str(programs.GRAFANA / "node_modules")},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_knows_every_unit_colour_and_query_but_the_mistaken_ones(read):
    assert read["unknown"] == ["furlongs", "plaid", "sum by (a (up)"]


def test_listings_show_only_their_labels(read):
    assert list(read["tables"]["Models"]) == ["gpu", "model", "node"]
    assert list(read["tables"]["Allreduce"]) == ["algorithm"]


def test_even_links_have_about_the_same_colour(read):
    links = read["tables"][LINKS]
    (text, place), (other_text, other_place) = links["b"][0], links["a"][1]
    assert (text, other_text) == ("1.18 GB/s", "1.21 GB/s") and other_place - place < 0.05
