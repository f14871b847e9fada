"""The name under which a worker's series are filed, as Prometheus's own relabelling gives it."""

import json

import yaml

from lab.shell import run
from tests.integration.test_chart import render
from tests.support import promtool

GANG = {"paceline_dev_gang": "gang"}
JOB = GANG | {"batch_kubernetes_io_job_name": "job"}
JOBSET = JOB | {"jobset_sigs_k8s_io_jobset_name": "trainjob"}
PODS = {"gang": GANG, "job": JOB, "trainjob": JOBSET, "ours": JOBSET | {"paceline_dev_job": "ours"}}


def test_a_pod_of_another_controller_is_named_by_its_jobset_its_job_or_its_gang(tmp_path):
    stored = (text for each in render() for text in each.get("data", {}).values())
    config = yaml.safe_load(next(text for text in stored if "scrape_configs" in text))
    (scrape,) = (job for job in config["scrape_configs"] if job["job_name"] == "paceline-worker")
    del scrape["kubernetes_sd_configs"]
    scrape["static_configs"] = [
        {
            "targets": ["127.0.0.1:1"],  # only listed, never scraped
            "labels": {
                "__meta_kubernetes_pod_name": name,
                "__meta_kubernetes_pod_container_port_name": "paceline",
                **{f"__meta_kubernetes_pod_label_{key}": value for key, value in labels.items()},
            },
        }
        for name, labels in PODS.items()
    ]
    (file := tmp_path / "config.json").write_text(json.dumps({"scrape_configs": [scrape]}))
    listed = run(promtool(), "check", "service-discovery", "--timeout=1s", file, "paceline-worker")
    names = {each["labels"]["pod"]: each["labels"]["training_job"] for each in json.loads(listed)}
    assert names == {name: name for name in PODS}
