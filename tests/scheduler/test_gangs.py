from hypothesis import given
from hypothesis import strategies as st

from paceline_core.contract import gang
from paceline_scheduler.cluster.gangs import form
from paceline_scheduler.cluster.objects import GangPod, read_pod
from paceline_scheduler.cluster.volumes import Volumes

TIME = "2026-01-01T00:00:00Z"
RELEASED = ["planned", "running", "succeeded", "failed", "terminating"]


def worker(index, state, size, world_size=0, cpu="1"):
    notes = {gang.SIZE: str(size), gang.MIN_SIZE: "1"}
    metadata = {
        "name": f"p{index}",
        "namespace": "n",
        "uid": f"u{index}",
        "creationTimestamp": TIME,
    }
    metadata |= {"labels": {gang.GANG: "g", gang.INDEX: str(index)}, "annotations": notes}
    container = {"name": "trainer", "resources": {"requests": {"cpu": cpu}}}
    spec = {"schedulerName": "paceline", "containers": [container]}
    if state == "gated":
        spec["schedulingGates"] = [{"name": gang.GATE}]
    else:
        notes |= {gang.PLANNED_NODE: "a", gang.PLANNED_AT: TIME, gang.WORLD_SIZE: str(world_size)}
        spec |= {} if state == "planned" else {"nodeName": "a"}
    metadata |= {"deletionTimestamp": TIME} if state == "terminating" else {}
    pod = read_pod({"metadata": metadata, "spec": spec, "status": {"phase": state.title()}})
    return GangPod(pod, pod.member)


@given(
    st.lists(st.sampled_from([*RELEASED, "gated", None]), min_size=1, max_size=4), st.integers(0, 4)
)
def test_once_a_gang_has_started_its_spares_never_do(states, spares):
    world, size = len(states), len(states) + spares
    states = [*states, *["gated"] * spares]
    group = form(
        [worker(i, state, size, world) for i, state in enumerate(states) if state], [], Volumes()
    )
    if any(state in RELEASED for state in states):
        assert all(each.member.index < world for each in group.unplanned)
        assert not group.unplanned or group.world_size == world


def test_a_gang_is_planned_only_when_all_its_pods_exist():
    pods = [worker(index, "gated", 3) for index in (2, 0, 1)]
    assert form(pods[:2], [], Volumes()).obstacle == "only 2 of its 3 pods exist"
    assert [each.member.index for each in form(pods, [], Volumes()).unplanned] == [0, 1, 2]


def test_unlike_pods_keep_their_own_sizes():
    group = form([worker(0, "gated", 2), worker(1, "gated", 2, cpu="4")], [], Volumes())
    assert [each.footprint.requests["cpu"] for each in group.gang.demands] == [1000, 4000]
