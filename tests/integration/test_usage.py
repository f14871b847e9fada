"""The record of usage, and what a user with only the chart's roles sees of it."""

import json
from pathlib import Path

import pytest

from lab.api import Api
from lab.paths import NAMESPACE
from paceline_core.api import API_VERSION, usage_record
from paceline_core.contract import gang
from tests.integration.space import SCHEDULER_FLAGS
from tests.support import eventually


def lines(command, *words, **env):
    return json.JSONDecoder().raw_decode(command("usage", "-ojson", *words, **env))[0]


def test_usage_outlives_the_scheduler_and_takes_over_the_first_format(
    plane, services, command, space
):
    home, old = Api(plane, NAMESPACE), Path(__file__).parents[1] / "core" / usage_record.FIRST_KEY
    services.stop("scheduler")
    home.delete("configmaps", fieldSelector=f"metadata.name={usage_record.CONFIG_MAP}")
    data = {usage_record.FIRST_KEY: old.read_text()}
    home.create("configmaps", {"metadata": {"name": usage_record.CONFIG_MAP}, "data": data})
    services.start("scheduler", *SCHEDULER_FLAGS)
    space.node("a")
    space.apply(workers=1)
    space.running(1)
    (before,) = eventually(lambda: lines(command, "--by=job"))
    assert (before["namespace"], before["job"]) == (space.name, "job")
    assert list(home.get(f"configmaps/{usage_record.CONFIG_MAP}")["data"]) == [usage_record.KEY]
    services.stop("scheduler")
    try:
        assert lines(command)[0]["device_hours"] >= before["device_hours"]
        march = "--namespace=cv", "--since=2026-03-01", "--until=2026-03-02"
        assert lines(command, *march)[0]["device_hours"] == round(7260 / 3600, 4)
    finally:
        services.start("scheduler", *SCHEDULER_FLAGS)


@pytest.fixture
def member(plane, space):
    """The variables of a user who was added as the manual says, in a team of one GPU."""
    name, account = space.name, f"--serviceaccount={space.name}:default"
    plane.kubectl("create", "rolebinding", name, "--clusterrole=edit", account, "-n", name)
    plane.kubectl("create", "clusterrolebinding", name, "--clusterrole=paceline-nodes", account)
    token = plane.kubectl("create", "token", "default", "-n", name).strip()
    spec = {"namespaces": [name, "absent"], "guaranteed": [{"model": "T4", "count": 1}]}
    team = {"apiVersion": API_VERSION, "kind": "TeamQuota", "metadata": {"name": name}}
    space.api.create("teamquotas", team | {"spec": spec})
    yield {"KUBECONFIG": str(plane.write_kubeconfig(name, token))}
    space.api.delete(f"teamquotas/{name}")
    eventually(
        lambda: not space.api.items("configmaps", fieldSelector="metadata.name=paceline-team")
    )


def test_a_user_sees_their_own_team_and_the_nodes_and_no_other_team(plane, command, space, member):
    node, others = space.node("a", gpus=3), Api(plane, "default")
    own = space.manifest("own", workers=1)
    own["metadata"]["annotations"] = {gang.USER: "student"}
    space.api.create("trainingjobs", own)
    space.apply("large", workers=4)
    others.create("trainingjobs", space.manifest("secret-project", workers=1))
    try:
        eventually(lambda: lines(command, "--namespace=default", "--by=job"))

        def seen():
            found = lines(command, "--by=team,job,user", **member)
            assert [(each["job"], each["user"]) for each in found] == [
                ("large", ""),
                ("own", "student"),
            ]
            return found

        large, own = eventually(seen)
        assert large["waited_hours"] > large["device_hours"] == 0 < own["device_hours"]
        assert own["team"] == space.name
        eventually(lambda: "Held: 1 Tesla T4 (0 borrowed)" in command("quota", **member))
        listed = command("nodes", "-ojson", **member)
        (found,) = (n for n in json.JSONDecoder().raw_decode(listed)[0] if n["name"] == node)
        assert found["free_gpus"] == {"nvidia.com/gpu": 1} and "secret" not in listed
        assert "forbidden" in command("usage", "--namespace=default", code=2, **member)
    finally:
        others.delete("trainingjobs/secret-project")
        others.delete("pods", gracePeriodSeconds="0", labelSelector=f"{gang.JOB}=secret-project")
