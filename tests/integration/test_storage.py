"""What submitted projects and ended jobs cost the cluster, and for how long."""

import asyncio
import json
import random
import re
from types import SimpleNamespace

import pytest

from lab.paths import NAMESPACE, ROOT
from paceline_core.contract import storage
from paceline_core.kube import connect
from paceline_operator.cluster.controller import Controller, Indices
from paceline_operator.model.job import read_job
from tests.cli.test_project import contents, unpacked, write
from tests.integration.test_daily_use import holders, projects
from tests.support import eventually


def arriving(space, name, folder):
    """The files that the job's init container makes of the ConfigMaps that it mounts."""
    pod = space.job(name)["spec"]["template"]["spec"]
    sources = next(each["projected"] for each in pod["volumes"] if "projected" in each)["sources"]
    parts = [space.api.get(f"configmaps/{each['configMap']['name']}") for each in sources]
    code = SimpleNamespace(config_maps=parts, unpacker=pod["initContainers"][0])
    return contents(unpacked(code, folder))


def versions(space):
    return {(p["metadata"]["name"], p["metadata"]["resourceVersion"]) for p in projects(space)}


def test_an_edit_writes_one_part_and_each_lives_as_long_as_a_job_needs_it(command, space, tmp_path):
    files = {"train.py": b"", "weights": random.Random(0).randbytes(1 << 20)}
    words = "submit", write(tmp_path / "p", files), "--entry=train.py", "--image=i"
    command(*words, "--name=first")
    before = versions(space)
    write(tmp_path / "p", files := files | {"train.py": b"lr = 1"})
    command(*words, "--name=second")
    assert before < versions(space) and len(versions(space)) == len(before) + 1
    space.api.delete("trainingjobs/first")
    eventually(lambda: len(versions(space)) == len(before))
    assert arriving(space, "second", tmp_path / "pod") == files
    space.api.delete("trainingjobs/second")
    eventually(lambda: not projects(space) and not holders(space))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_project_is_run_again(command, space, tmp_path, version):
    *parts, job = json.loads((ROOT / f"tests/cli/project.{version}.json").read_text())["items"]
    for part in parts:
        space.api.create("configmaps", part)
    space.api.create("trainingjobs", job)
    command("rerun", "stored", "--name=again")
    space.condition("Created", name="again")
    files = {"train.py": b'print("trained")\n', "models/net.py": b"WIDTH = 8\n"}
    assert arriving(space, "again", tmp_path) == files
    assert "ownerReferences" not in projects(space)[0]["metadata"]


def test_a_namespace_keeps_no_more_than_its_limit(command, space, tmp_path):
    def limit(text):
        notes = {"annotations": {storage.LIMIT: text}}
        space.api.patch(f"namespaces/{space.name}", {"metadata": notes})

    files = {"train.py": b"#" * 100_000, "weights": random.Random(0).randbytes(1 << 20)}
    words = "submit", write(tmp_path, files), "--entry=train.py", "--image=i"
    limit("1.5Mi")
    command(*words)
    command(*words)
    write(tmp_path, {"train.py": random.Random(1).randbytes(600_000)})
    said = command("submit", tmp_path / "train.py", "--image=i", "--sweep=a=1,2,3", code=2)
    assert re.search(r"keeps 1\.[01] MiB.* would add 0\.6 MiB.* may keep 1\.5 MiB", said)
    limit("plenty")
    assert "'plenty' is not a quantity" in command(*words, code=2)
    assert len(space.api.items("trainingjobs")) == 2


def test_the_operator_shelves_an_ended_job_and_still_minds_it(plane, space, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    space.node("a")
    uid = space.apply(workers=1)["metadata"]["uid"]
    waiting = space.apply("waiting", runPolicy={"suspend": True})["metadata"]["uid"]
    space.exit(*space.running(1), 0)
    space.condition("Succeeded")

    async def what_a_new_operator_holds():
        async with connect("test") as kube:
            controller = Controller(kube, NAMESPACE, Indices({}, {}), keep_logs=False)
            running = asyncio.create_task(controller.run(asyncio.Event()))  # so it only reads
            await controller.jobs.loaded.wait()
            running.cancel()
            await asyncio.wait([running])
            return {job.uid for job in controller.jobs.all()}

    assert asyncio.run(what_a_new_operator_holds()) & {uid, waiting} == {waiting}
    space.api.patch("trainingjobs/job", {"spec": {"runPolicy": {"ttlSecondsAfterFinished": 3}}})
    eventually(lambda: len(space.api.items("trainingjobs")) == 1)


def test_the_operator_holds_a_sweeps_script_once(space):
    def read(name, script):
        job = space.manifest(name, runPolicy={"suspend": True})
        job["spec"]["template"]["metadata"] = {"annotations": {"script": script}}
        return read_job(space.api.create("trainingjobs", job)).spec.template.metadata

    first, second, other = read("a", "same"), read("b", "same"), read("c", "other")
    assert first is second and other.annotations == {"script": "other"}


@pytest.mark.long
def test_thirty_edits_of_a_large_project_store_it_about_once(command, space, tmp_path):
    write(tmp_path, {"data": random.Random(0).randbytes(40 << 20)})
    for edit in range(30):
        write(tmp_path, {"train.py": b"lr = %d" % edit})
        command("submit", tmp_path, "--entry=train.py", "--image=i", "--discard-outputs")
    kept = (*projects(space), *space.api.items("trainingjobs"))
    total = sum(int(each["metadata"]["annotations"][storage.BYTES]) for each in kept)
    print(f"{total / 2**20:.1f} MiB")
    assert 40 << 20 < total < 44 << 20
