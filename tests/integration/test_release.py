"""Upgrading and uninstalling, on a control plane of its own."""

import shutil

from lab import programs
from lab.api import Api
from lab.control_plane import on_loopback
from lab.paths import CHART
from lab.services import Services
from tests.integration.space import Space
from tests.support import eventually, need_programs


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
