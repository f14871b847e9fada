"""The end-to-end tier runs the queries."""

import json
import re

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.boards import render
from lab.paths import CHART

SHIPPED = {file.name: file.read_text() for file in CHART.glob("dashboards/*.json")}


def filled(text):
    return json.loads(text, object_hook=lambda fields: {k: v for k, v in fields.items() if v != {}})


def test_the_chart_has_the_current_dashboards():
    assert render() == SHIPPED, "run `make generate`"


@pytest.mark.parametrize("name", SHIPPED)
def test_grafanas_models_read_it_whole_and_its_variables_exist(name):
    register_default_plugins()
    board = json.loads(SHIPPED[name])
    assert filled(JSONEncoder().encode(Dashboard.from_json(board))) == filled(SHIPPED[name])
    declared = {variable["name"] for variable in board["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]\w+)", SHIPPED[name])) == declared
    for panel in board["panels"]:
        if panel["type"] in ("timeseries", "stat"):
            assert panel["fieldConfig"]["defaults"]["unit"], panel["title"]


@pytest.mark.parametrize("name", SHIPPED)
def test_each_panel_has_an_id_of_its_own(name):
    ids = [panel["id"] for panel in json.loads(SHIPPED[name])["panels"]]
    assert all(ids) and len(set(ids)) == len(ids)


def test_colours_are_scaled_from_zero_and_only_the_loss_may_be_negative():
    panels = [panel for text in SHIPPED.values() for panel in json.loads(text)["panels"]]
    fields = [(p, p["fieldConfig"]["defaults"]) for p in panels if "fieldConfig" in p]
    scaled = [f for _, f in fields if f.get("color", {}).get("mode", "").startswith("continuous")]
    assert scaled and all(field["min"] == 0 for field in scaled)
    assert [p["title"] for p, f in fields if p["type"] == "timeseries" and "min" not in f] == [
        "Loss"
    ]
