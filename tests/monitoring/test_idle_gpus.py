"""Which GPUs count as held and idle."""

import json

from lab.shell import run
from paceline_core.readings import gpus
from paceline_scheduler.cluster import objects, usage
from tests.scheduler.build import GPU, ledger_of
from tests.scheduler.cluster import pod
from tests.support import promtool

# By node, each GPU's utilisation over ten minutes. None where the driver does not give it.
NODES = {
    "idle": ["0+0x10", "0.9+0x3 0.01+0x6"],
    "pausing": ["0+0x7 0.9 0 0", "0+0x10"],
    "partitioned": ["0+0x10", None],
    "silent": ["0+0x7 stale"],
}


def test_a_node_counts_only_while_its_agent_knows_every_gpu(tmp_path):
    series = []
    for node, devices in NODES.items():
        for gpu, values in enumerate(devices):
            labels = f'{{job="paceline-agent",node="{node}",gpu="{gpu}"}}'
            series.append({"series": f"paceline_gpu_up{labels}", "values": "1+0x10"})
            if values:
                series.append(
                    {"series": f"paceline_gpu_utilization_ratio{labels}", "values": values}
                )
    working = [{"labels": '{node="idle"}', "value": 0}, {"labels": '{node="pausing"}', "value": 1}]
    check = {"expr": gpus._WORKING, "eval_time": "10m", "exp_samples": working}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.json").write_text(json.dumps({"tests": [case]}))
    assert "SUCCESS" in run(promtool(), "test", "rules", tmp_path / "test.json")


def test_idle_gpus_are_those_held_beyond_those_that_work():
    nodes = {name: {"gpus": 4} for name in ("half", "busy", "unknown")}
    nodes["shared"] = {"gpus": 4, "gpu_replicas": 4}
    pods = [objects.read_pod(pod(name, nodeName=name, requests={GPU: "3"})) for name in nodes]
    working = {"half": 1, "busy": 4, "shared": 1}
    assert usage.idle_gpus(ledger_of(nodes), pods, working) == {"half": 2}
