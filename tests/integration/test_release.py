"""Upgrading and uninstalling, on a control plane of its own."""

import os
import shutil

import pytest

from lab import programs
from lab.api import Api
from lab.control_plane import on_loopback
from lab.paths import CHART, ROOT
from lab.services import Services
from lab.shell import LabError, run, succeeds
from tests.integration.space import Space
from tests.operator.test_manifests import environment
from tests.support import eventually, need_programs

RELEASE = "ef26dc7"


@pytest.mark.parametrize("reuse", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_job_runs_on_through_an_upgrade_from_the_release(tmp_path, monkeypatch, reuse):
    need_programs(*programs.CONTROL_PLANE)
    if not succeeds("git", "-C", ROOT, "archive", f"--output={tmp_path / 'tar'}", RELEASE):
        pytest.skip("this checkout's history lacks the release")
    run("tar", "-xf", tmp_path / "tar", "-C", tmp_path)
    with on_loopback(tmp_path / "plane") as plane:
        services, space = Services(plane), Space(Api(plane, "team"))

        def start():
            services.start("operator")
            services.start("scheduler")
            services.start_kube_scheduler()

        try:
            services.install_chart(tmp_path / "charts/paceline")
            with monkeypatch.context() as released:
                parts = (str(tmp_path / part) for part in ("cli", "core", "operator", "scheduler"))
                released.setenv("PYTHONPATH", os.pathsep.join(parts))
                start()
            plane.kubectl("create", "namespace", "team")
            space.node("a", gpus=2)
            claim = {
                "accessModes": ["ReadWriteMany"],
                "resources": {"requests": {"storage": "1Gi"}},
            }
            space.api.create("persistentvolumeclaims", {"metadata": {"name": "c"}, "spec": claim})
            space.apply()
            pods = space.running(2)
            space.apply("paused", checkpoint={"claimName": "c"}, runPolicy={"suspend": True})
            space.condition("Suspended", name="paused")
            space.apply("next")
            space.condition("Scheduled", "False", name="next", saying="0 of 2")
            if reuse:
                with pytest.raises(LabError, match="Upgrade with --reset-then-reuse-values"):
                    services.helm("upgrade", "paceline", CHART, "--reuse-values")
                services.helm("upgrade", "paceline", CHART, "--reset-then-reuse-values")
                assert "replicas: 0" in services.helm("get", "manifest", "paceline")
            else:
                services.install_chart()
            for name in list(services.processes):
                services.stop(name)
            start()
            space.apply("last")
            space.condition("Scheduled", "False", name="last", saying="Place in the queue")
            assert not any("deletionTimestamp" in pod["metadata"] for pod in space.pods())
            for pod in pods:
                space.exit(pod, 0)
            space.condition("Succeeded")
            assert space.job()["status"]["attempt"]["number"] == 0
            space.bound(2, "next")
            space.api.patch("trainingjobs/paused", {"spec": {"runPolicy": {"suspend": False}}})
            resumed = eventually(lambda: space.pods("paused"))[0]
            assert environment(resumed)["PACELINE_CHECKPOINT_DIR"] == "/paceline/checkpoints/paused"
        finally:
            services.stop_all()


def test_an_upgrade_brings_the_crd_and_uninstalling_deletes_and_hangs_nothing(tmp_path):
    need_programs(*programs.CONTROL_PLANE)
    older = shutil.copytree(CHART, tmp_path / "older")
    crd = older / "templates/crd.yaml"
    crd.write_text(crd.read_text().replace("- tj\n", "- old\n"))
    with on_loopback(tmp_path / "plane") as plane:
        services, space = Services(plane), Space(Api(plane, "team"))

        def short_names():
            query = "--output=jsonpath={.spec.names.shortNames[*]}"
            return plane.kubectl("get", "crd/trainingjobs.paceline.dev", query)

        try:
            services.install_chart(older)
            services.start("operator")
            plane.kubectl("create", "namespace", "team")
            space.apply()
            space.condition("Created")
            before = space.job(), space.pods()
            assert short_names() == "old"
            services.install_chart()
            assert short_names() == "tj"
            services.helm("uninstall", "paceline", "--wait")
        finally:
            services.stop_all()
        assert (space.job(), space.pods()) == before
        plane.kubectl("delete", "namespace", "team", "--wait=false")
        eventually(lambda: "team" not in plane.kubectl("get", "namespaces"), every=0.5)
