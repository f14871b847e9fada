import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_operator.builders import manifests
from paceline_operator.model.pod import read_pod
from tests.operator.world import job_of
from tests.support import training_job


def pod_of(index=0, **options):
    job = job_of(training_job(**options))
    return manifests.pod(job, job.spec, 0, index)


def environment(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


@given(
    st.from_regex(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", fullmatch=True), st.integers(0, 99_999)
)
def test_derived_names_are_host_names(name, attempt):
    job = job_of(training_job(name))
    for derived in (job.service_name, job.pod_name(attempt, 4095)):
        assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", derived)


def test_the_size_of_the_state_reaches_the_scheduler():
    notes = pod_of(workload={"stateSize": "70Gi"})["metadata"]["annotations"]
    assert notes["paceline.dev/state-size"] == "70Gi"


def test_both_python_and_torchrun_find_rank_zero():
    first = pod_of(0)["spec"]
    values = environment(pod_of(1, trainer={"resources": {"limits": {"nvidia.com/gpu": "4"}}}))
    assert values["MASTER_ADDR"] == values["PET_MASTER_ADDR"]
    assert values["MASTER_ADDR"].startswith(f"{first['hostname']}.{first['subdomain']}.")
    assert (values["RANK"], values["PET_NODE_RANK"], values["PET_NPROC_PER_NODE"]) == (
        "1",
        "1",
        "4",
    )


@pytest.mark.parametrize(
    ("resources", "processes", "threads"),
    [
        ({}, None, "1"),
        ({"requests": {"cpu": 0.5}}, None, "1"),
        ({"requests": {"cpu": "2"}, "limits": {"cpu": "8"}}, 2, "4"),
        ({"limits": {"nvidia.com/gpu": 1}}, None, None),
    ],
)
def test_threads_follow_the_pods_resources(resources, processes, threads):
    pod = pod_of(trainer={"resources": resources}, processesPerWorker=processes)
    assert environment(pod).get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("resources", "gpus"),
    [
        ({"limits": {"nvidia.com/gpu": 2}, "requests": {"nvidia.com/gpu": 2}}, "2"),
        ({"limits": {"amd.com/gpu": 4}}, "4"),
        ({"limits": {"amd.com/cpx_nps4": "2"}}, "2"),
        ({"limits": {"nvidia.com/mig-1g.5gb": 1}}, "1"),
        ({"limits": {"nvidia.com/gpu.shared": 1, "nvidia.com/gpumem": 8000}}, "1"),
        ({"limits": {"nvidia.com/gpu": 0, "nvidia.com/hostdev": 1}}, None),
        ({}, None),
    ],
)
def test_a_trainer_is_told_of_its_gpus_and_gets_a_process_for_each(resources, gpus):
    values = environment(pod_of(trainer={"resources": resources}))
    assert (values.get("PACELINE_GPUS"), values["PET_NPROC_PER_NODE"]) == (gpus, gpus or "1")


def test_the_users_own_settings_win():
    env = [{"name": "OMP_NUM_THREADS", "value": "7"}, {"name": "MASTER_PORT", "value": "1234"}]
    mounts = [{"name": "mine", "mountPath": "/dev/shm"}]
    pod = pod_of(
        trainer={"env": env, "volumeMounts": mounts}, pod={"terminationGracePeriodSeconds": 5}
    )
    values, trainer = environment(pod), pod["spec"]["containers"][0]
    assert (values["OMP_NUM_THREADS"], values["PET_MASTER_PORT"]) == ("7", "1234")
    assert values["PET_SHUTDOWN_TIMEOUT"] == "5"
    assert len(values) == len(trainer["env"]) and trainer["volumeMounts"] == mounts


def test_a_checkpoint_gets_a_folder_and_time_to_save():
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "claim"}}
    pod = pod_of(checkpoint={"claimName": "claim"}, pod={"volumes": [volume]})
    assert environment(pod)["PACELINE_CHECKPOINT_DIR"] == "/paceline/checkpoints/job-20260101-uid"
    assert pod["spec"]["terminationGracePeriodSeconds"] == 300
    assert [v for v in pod["spec"]["volumes"] if "persistentVolumeClaim" in v] == [volume]


def test_only_the_container_named_trainer_is_set_up():
    containers = [{"name": "proxy", "image": "i"}, {"name": "trainer", "image": "i"}]
    proxy, trainer = pod_of(pod={"containers": containers})["spec"]["containers"]
    assert proxy == containers[0] and trainer["env"]


def ended(code):
    return {
        "terminated": {"exitCode": code, "reason": "Error", "finishedAt": "2026-01-01T00:00:00Z"}
    }


@pytest.mark.parametrize(
    ("status", "code", "rejected"),
    [
        ({"initContainerStatuses": [{"name": "fetch", "state": ended(2)}]}, 2, False),
        ({"reason": "Evicted", "message": "over its ephemeral storage"}, 137, False),
        ({"reason": "OutOfcpu", "message": "Pod was rejected: no room"}, 1, True),
        ({"reason": "DeadlineExceeded"}, 1, False),
    ],
)
def test_a_pod_that_failed_before_its_trainer_exited_still_has_an_end(status, code, rejected):
    body = pod_of() | {"status": {"phase": "Failed", **status}}
    body["metadata"] |= {"namespace": "space", "uid": "u"}
    pod = read_pod(body)
    assert (pod.exit.code, bool(pod.rejection)) == (code, rejected)


def test_threads_follow_the_pods_own_resources_where_the_trainer_has_none():
    assert (
        environment(pod_of(pod={"resources": {"limits": {"cpu": "6"}}}))["OMP_NUM_THREADS"] == "6"
    )


def test_a_thread_count_from_env_from_wins_over_ours():
    theirs = {"configMapRef": {"name": "settings"}}
    job = job_of(training_job(trainer={"envFrom": [theirs], "resources": {"limits": {"cpu": 3}}}))
    pod, (_, ours) = manifests.pod(job, job.spec, 0, 0), manifests.companions(job, job.spec)
    sources = [{"configMapRef": {"name": ours["metadata"]["name"]}}, theirs]
    assert pod["spec"]["containers"][0]["envFrom"] == sources
    assert ours["data"] == {"OMP_NUM_THREADS": "3"} and "OMP_NUM_THREADS" not in environment(pod)


def test_a_sidecar_that_a_mesh_puts_first_is_not_the_trainer():
    pod = pod_of(trainer={"name": "pytorch"})
    pod["metadata"] |= {"namespace": "n", "uid": "u"}
    pod["spec"]["containers"].insert(0, {"name": "istio-proxy"})
    assert read_pod(pod).trainer == "pytorch"
