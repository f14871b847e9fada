"""The end-to-end tier runs the queries."""

import json
import re

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.boards import render
from lab.paths import CHART
from lab.shell import run
from tests.support import promtool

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


def test_the_job_dashboard_lists_jobs_that_wait_and_those_of_other_controllers(tmp_path):
    series = [
        'paceline_trainingjob_attempt{namespace="a",training_job="waits"}',
        'paceline_job_step{namespace="a",training_job="trainjob"}',
        'paceline_job_step{namespace="b",training_job="elsewhere"}',
    ]
    listed = {"namespace": ["a", "b"], "training_job": ["waits", "trainjob"]}
    checks = []
    for variable in json.loads(SHIPPED["job.json"])["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        samples = [{"labels": f'{{{label}="{each}"}}', "value": 1} for each in listed.pop(label)]
        query = f"group by ({label}) ({selector.replace('$namespace', 'a')})"
        checks.append({"expr": query, "exp_samples": samples})
    case = {"input_series": [{"series": s, "values": "0"} for s in series], "interval": "1m"}
    (tmp_path / "test.json").write_text(
        json.dumps({"tests": [case | {"promql_expr_test": checks}]})
    )
    assert not listed and "SUCCESS" in run(promtool(), "test", "rules", tmp_path / "test.json")


def test_colours_are_scaled_from_zero_and_only_the_loss_may_be_negative():
    panels = [panel for text in SHIPPED.values() for panel in json.loads(text)["panels"]]
    fields = [(p, p["fieldConfig"]["defaults"]) for p in panels if "fieldConfig" in p]
    scaled = [f for _, f in fields if f.get("color", {}).get("mode", "").startswith("continuous")]
    assert scaled and all(field["min"] == 0 for field in scaled)
    assert [p["title"] for p, f in fields if p["type"] == "timeseries" and "min" not in f] == [
        "Loss"
    ]
