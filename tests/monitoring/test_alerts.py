"""Each alert fires for its fault and for nothing else, as promtool evaluates it."""

import json
import re

import yaml

from lab.paths import CHART
from lab.shell import run
from tests.support import promtool

RULES = CHART / "alerts.yaml"
JOB = 'namespace="team",training_job="job"'
WAITING = f'paceline_worker_time_seconds_total{{{JOB},phase="waiting",rank="%s",node="%s"}}'
LINK = 'paceline_link_bandwidth_bytes_per_second{node="a",peer="%s"}'
THROTTLED = 'paceline_gpu_throttled{node="a",gpu="0",reason="%s"}'
LAST_STEP = f"paceline_job_last_step_timestamp_seconds{{{JOB}}}"
IDLE = 'paceline_scheduler_idle_gpus{name="a",node="system"}'
ERRORS = 'paceline_gpu_uncorrected_errors_total{node="a",gpu="0"}'
# An hour, a sample a minute. One slow peer, a power cap and an old error are no fault.
HEALTHY = {
    WAITING % (0, "a"): "0+3x60",
    WAITING % (1, "b"): "0+1x60",
    LINK % "b": "100+0x60",
    LINK % "c": "100+0x40 10+0x19",
    'paceline_gpu_up{node="a",gpu="0"}': "1+0x60",
    ERRORS: "2+0x60",
    THROTTLED % "power_cap": "1+0x60",
    IDLE: "0+0x40 2+0x19",
    LAST_STEP: "0+60x60",
    f"paceline_job_step_duration_seconds{{{JOB}}}": "1+0x60",
    'up{job="paceline-agent",node="a"}': "1+0x60",
    'up{job="paceline-scheduler",instance="1"}': "1+0x60",
    'up{job="paceline-scheduler",instance="2"}': "0+0x60",
    'up{job="paceline-operator"}': "1+0x60",
}
GPU, DIES = 'node="a",gpu="0"', "1+0x40 0+0x19"
FAULTS = [
    ("Straggler", f'{JOB},node="b",rank="1"', {WAITING % (0, "a"): "0+40x60"}),
    ("LinkDegraded", 'node="a"', {LINK % "b": "100+0x40 30+0x19"}),
    ("GpuFailing", GPU, {f"paceline_gpu_up{{{GPU}}}": DIES}),
    ("GpuFailing", GPU, {ERRORS: "2+0x40 3+0x19"}),
    ("GpuFailing", GPU, {THROTTLED % "thermal": "1+0x60"}),
    ("NodeSuspected", 'node="a"', {'paceline_suspect_node{name="a",node="system"}': "1+0x60"}),
    ("AgentSilent", 'node="a"', {'up{job="paceline-agent",node="a"}': DIES}),
    ("AgentSilent", 'node="a"', {'paceline_agent_collector_up{node="a"}': DIES}),
    ("JobStalled", JOB, {LAST_STEP: "0+60x40 2400+0x19"}),
    ("GpusIdle", 'node="a"', {IDLE: "0+0x20 2+0x39"}),
    ("SchedulerDown", "", {'up{job="paceline-scheduler",instance="1"}': DIES}),
    ("OperatorDown", "", {'up{job="paceline-operator"}': DIES}),
]


def case(changes, firing):
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    check = {
        "expr": 'sum without (severity, alertstate) (ALERTS{alertstate="firing"})',
        "eval_time": "60m",
        "exp_samples": [{"labels": labels, "value": 1} for labels in firing],
    }
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_fault_fires_its_own_alert_and_health_none(tmp_path):
    cases = [case({}, [])]
    for name, labels, changes in FAULTS:
        cases.append(case(changes, [f'{{alertname="Paceline{name}",{labels}}}']))
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    assert "SUCCESS" in run(promtool(), "test", "rules", tmp_path / "test.json")


def test_every_alert_is_tested_says_what_to_do_and_names_only_labels_that_it_has():
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    labels = {f"Paceline{name}": text for name, text, _ in FAULTS}
    assert {rule["alert"] for rule in group["rules"]} == labels.keys()
    for rule in group["rules"]:
        named = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        assert rule["annotations"]["action"] and all(
            f"{n}=" in labels[rule["alert"]] for n in named
        )
