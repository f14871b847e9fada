"""What `paceline profile` decides: which device to measure, and what a pod's status means."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_cli.profile import pod
from paceline_cli.profile.choice import Candidate, Occupant, select
from paceline_cli.profile.installation import training_image
from paceline_cli.profile.pod import NotMeasuredError, PodSettings, SkippedError
from paceline_cli.profile.run import as_profile
from paceline_core.times import format_time
from paceline_scheduler.model.records import Node
from paceline_scheduler.model.rules import Taint

GPU = "nvidia.com/gpu"
SETTINGS = PodSettings(namespace="n", image="train:1", timeout_seconds=900)
FIGURES = {
    "device_type": "cuda",
    "dtype": "float16",
    "matmul_flops": 4e13,
    "memory_bandwidth": 2e11,
}
HOLDER, WEB = Occupant(name="team/a", gpus={GPU: 1}), Occupant(name="team/web")
CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


def gpus(*occupants, name="a", count=2, taints=(), **fields):
    node = Node(name, {GPU: count}, {}, tuple(taints))
    fields = {"model": "T4", "resource": GPU, "cores": 8} | fields
    return Candidate(node=node, occupants=occupants, **fields)


def manifest(target, **settings):
    return pod.manifest(target, replace(SETTINGS, **settings), "token")


def cores(*occupants, **fields):
    return gpus(*occupants, count=0, model="cpu", resource=None, **fields)


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        (gpus(HOLDER, HOLDER), "no nvidia.com/gpu is free"),
        (gpus(HOLDER, count=8, shared=True), "team/a has a time-sliced replica"),
        (gpus(replace(HOLDER, bound=False)), "team/a is about to start"),
        (gpus(replace(WEB, claims_devices=True)), "team/web has claimed devices"),
        (gpus(busy_gpus=1), "sees 1 of its GPUs at work"),
        (gpus(HOLDER, busy_gpus=1), "sees 1 of its GPUs at work"),
        (gpus(unfit="a GPU is hot"), "a GPU is hot"),
        (gpus(taints=[CORDON]), "cordoned"),
        (gpus(taints=[Taint("team", "vision", "NoSchedule")]), "--tolerate team"),
        (gpus(taints=[Taint(GPU, "", "NoExecute")]), "has a taint"),
        (gpus(taints=[Taint("nvidia.com/gpu-unhealthy", "", "NoSchedule")]), "has a taint"),
        (cores(taints=[Taint(GPU, "", "NoSchedule")]), "has a taint"),
        (cores(WEB), "it runs the pod team/web"),
        (cores(replace(WEB, bound=False)), "team/web is about to start"),
        (cores(busy_cores=1.5), "1.5 cores at work"),
        (cores(cores=0.4, busy_cores=0.3), "0.3 cores at work"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_device_that_is_not_free_is_skipped_with_the_reason(candidate, reason):
    (selection,) = select([candidate], tolerated=[CORDON.key])
    assert selection.target is None
    assert selection.reason.startswith("a: ") and reason in selection.reason


@pytest.mark.parametrize(
    "candidate",
    [
        gpus(HOLDER),
        gpus(WEB, shared=True, busy_cores=7),
        gpus(taints=[Taint(GPU, "present", "NoSchedule"), Taint("sku", "gpu", "NoSchedule")]),
        gpus(taints=[Taint("spot", "", "NoExecute")]),
        cores(replace(WEB, daemon=True), busy_cores=0.3),
    ],
)
def test_a_free_device_is_chosen_and_its_pod_tolerates_the_node(candidate):
    assert select([candidate], tolerated=["spot"])[0].target == candidate
    tolerations = manifest(candidate)["spec"]["tolerations"]
    tolerated = {(each["key"], each["effect"]) for each in tolerations}
    assert tolerated >= {(taint.key, taint.effect) for taint in candidate.node.taints}


FLEETS = st.lists(
    st.builds(
        lambda occupants, **fields: gpus(*occupants, **fields),
        st.lists(st.sampled_from([HOLDER, WEB]), max_size=3),
        name=st.text("abc", min_size=1),
        model=st.sampled_from(["T4", "L4"]),
        driver=st.sampled_from(["570", "580"]),
        shared=st.booleans(),
        busy_gpus=st.integers(0, 1),
    ),
    unique_by=lambda each: each.node.name,
)


@given(FLEETS)
def test_each_model_and_driver_gets_its_emptiest_idle_node_if_it_has_one(fleet):
    selections = select(fleet)
    assert selections == select(reversed(fleet))
    assert [(s.model, s.driver) for s in selections] == sorted({(c.model, c.driver) for c in fleet})
    for selection in selections:
        idle = [
            each
            for each in fleet
            if (each.model, each.driver) == (selection.model, selection.driver)
            and each.occupants.count(HOLDER) < (1 if each.shared else 2)
            and not each.busy_gpus
        ]
        if idle:
            assert selection.target in idle
            assert len(selection.target.occupants) == min(len(each.occupants) for each in idle)
        else:
            assert selection.target is None and selection.reason


def test_the_reasons_of_a_large_fleet_are_cut_short():
    (selection,) = select(gpus(name=f"n{n}", busy_gpus=2) for n in range(500))
    assert selection.reason.endswith("at work; and 497 more nodes")


@pytest.mark.parametrize(
    ("target", "option", "expected"),
    [
        (gpus(runtime_class="nvidia"), None, "nvidia"),
        (gpus(runtime_class="nvidia"), "cdi", "cdi"),
        (gpus(runtime_class="nvidia"), "", None),
        (cores(runtime_class="nvidia"), "cdi", None),
    ],
)
def test_only_pods_on_gpus_take_a_runtime_class(target, option, expected):
    spec = manifest(target, runtime_class=option)["spec"]
    assert spec.get("runtimeClassName") == expected


def test_the_kubelet_finds_nothing_to_expand_in_the_program():
    assert "$" not in "".join(manifest(gpus())["spec"]["containers"][0]["command"])


@pytest.mark.parametrize(
    ("installed", "image"),
    [
        ("localhost/paceline:dev", "localhost/paceline-train:dev"),
        ("registry:5000/team/paceline:0.1.0", "registry:5000/team/paceline-train:0.1.0"),
        ("registry:5000/paceline", "registry:5000/paceline-train"),
        ("paceline:0.1.0@sha256:abc", "paceline-train:0.1.0"),
    ],
)
def test_the_default_image_is_the_one_built_beside_the_installed(installed, image):
    assert training_image(installed) == image


def pod_with(state=None, node="a", **status):
    body = manifest(gpus())
    body["metadata"]["creationTimestamp"] = format_time(0)
    body["spec"]["nodeName"] = node
    containers = [{"name": "measure", "state": state}] if state else []
    return body | {"status": {"containerStatuses": containers, **status}}


def ended(code, message, reason="Error"):
    state = {"exitCode": code, "message": message, "reason": reason, "finishedAt": format_time(20)}
    return pod_with({"terminated": state})


def unplaced(reason):
    return pod_with(node=None, conditions=[{"type": "PodScheduled", "reason": reason}])


@pytest.mark.parametrize(
    ("body", "error", "saying"),
    [
        (ended(1, '{"error": "the driver is too old"}'), NotMeasuredError, "driver is too old"),
        (ended(0, '{"skipped": "in use"}'), SkippedError, "in use"),
        (ended(1, "Traceback\nNo module named 'torch'\n"), NotMeasuredError, "Error: No module"),
        (ended(137, "", "OOMKilled"), NotMeasuredError, "137: OOMKilled"),
        (ended(139, json.dumps(FIGURES)), NotMeasuredError, "exited with 139"),
        (ended(0, "[]"), NotMeasuredError, "exited with 0"),
        (pod_with({"waiting": {"reason": "ErrImagePull"}}), NotMeasuredError, "train:1"),
        (pod_with(phase="Failed", reason="OutOfcpu"), NotMeasuredError, "OutOfcpu"),
        (unplaced("Unschedulable"), SkippedError, "does not fit"),
        (unplaced("SchedulerError"), NotMeasuredError, "paceline doctor"),
        (pod_with(node=None), NotMeasuredError, "paceline doctor"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_pod_without_figures_says_why(body, error, saying):
    with pytest.raises(error, match=saying):
        pod.read_figures(body, waited_seconds=60)


def test_a_pod_is_given_time_to_be_placed_and_to_pull():
    assert pod.read_figures(unplaced("Unschedulable"), waited_seconds=5) is None
    assert pod.read_figures(pod_with({"waiting": {"reason": "ContainerCreating"}}), 600) is None
    assert pod.read_figures(ended(0, json.dumps(FIGURES)), 600) == FIGURES


def test_a_pod_is_abandoned_only_well_after_its_run_would_have_deleted_it():
    assert [pod.is_abandoned(ended(0, ""), now) for now in (30, 100)] == [False, True]
    assert [pod.is_abandoned(pod_with(), now) for now in (910, 1000)] == [False, True]


def test_a_pod_cannot_say_whose_figures_it_has():
    profile = as_profile(gpus(driver="580"), FIGURES | {"model": "H100", "driver": "1"}, 0)
    assert (profile.model, profile.driver, profile.node) == ("T4", "580", "a")


@pytest.mark.parametrize(
    ("target", "figures"),
    [
        (gpus(), FIGURES | {"device_type": "cpu"}),
        (cores(), FIGURES),
        (gpus(), FIGURES | {"matmul_flops": float("inf")}),
    ],
)
def test_figures_that_are_unsound_or_another_devices_make_no_profile(target, figures):
    with pytest.raises(NotMeasuredError):
        as_profile(target, figures, 0)
