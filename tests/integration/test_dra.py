"""Resource claims, against the real claim controller and kube-scheduler. The slices are written by
hand, after those of NVIDIA's driver."""

import pytest

from tests.integration.space import nodes_of
from tests.support import eventually

DRIVER, GPU = "gpu.nvidia.com", "nvidia.com/gpu"
MODELS = {"H100": ("NVIDIA H100 80GB HBM3", "80Gi", "9.0.0"), "T4": ("Tesla T4", "15Gi", "7.5.0")}
OWN = f"device.attributes['{DRIVER}']"
MEMORY = f"device.capacity['{DRIVER}'].memory"


def cel(*expressions):
    return [{"cel": {"expression": each}} for each in expressions]


class Devices:
    def __init__(self, space):
        self.space, self.api = space, space.api
        selectors = cel(f"device.driver == '{DRIVER}' && {OWN}.type == 'gpu'")
        self.api.create(
            "deviceclasses", {"metadata": {"name": space.name}, "spec": {"selectors": selectors}}
        )

    def node(self, name, *models):
        node = self.space.node(name, gpus=0)
        devices = [
            {
                "name": f"gpu-{index}",
                "attributes": {
                    "type": {"string": "gpu"},
                    "productName": {"string": product},
                    "cudaComputeCapability": {"version": capability},
                },
                "capacity": {"memory": {"value": memory}},
            }
            for index, (product, memory, capability) in enumerate(map(MODELS.get, models))
        ]
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices}
        self.api.create("resourceslices", {"metadata": {"name": node}, "spec": spec})
        return node

    def template(self, name, *expressions, count=1, **more):
        exactly = {"deviceClassName": self.space.name, "count": count}
        request = {"name": "gpu", "exactly": exactly | {"selectors": cel(*expressions)}}
        spec = {"spec": {"devices": {"requests": [request], **more}}}
        self.api.create("resourceclaimtemplates", {"metadata": {"name": name}, "spec": spec})

    def job(self, name, workers, template, pod=None, **spec):
        claims = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": template}]}
        trainer = {"resources": {"claims": [{"name": "gpu"}]}}
        self.space.apply(name, workers, trainer, claims | (pod or {}), **spec)

    def allocated(self):
        return [c for c in self.api.items("resourceclaims") if c["status"].get("allocation")]


@pytest.fixture
def devices(space):
    yield Devices(space)
    space.api.delete("resourceslices")
    space.api.delete("deviceclasses")


def variable(pod, name):
    return next(v["value"] for v in pod["spec"]["containers"][0]["env"] if v["name"] == name)


def test_a_gang_takes_the_faster_devices_and_starts_a_process_for_each(space, devices):
    devices.node("slow", *["T4"] * 4)
    fast = devices.node("fast", *["H100"] * 4)
    devices.template("two", count=2)
    devices.job("job", 2, "two")
    pods = space.bound(2)
    assert nodes_of(pods) == [fast, fast]
    assert variable(pods[0], "PET_NPROC_PER_NODE") == variable(pods[0], "PACELINE_GPUS") == "2"


def test_a_gang_holds_no_device_until_all_fit_beside_what_others_were_given(space, devices):
    devices.node("a", "T4", "T4")
    devices.template("one")
    other = {
        "nodeSelector": {"pool": space.name},
        "containers": [{"name": "other", "image": "image"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one"}],
    }
    space.api.create("pods", {"metadata": {"name": "other"}, "spec": other})
    eventually(devices.allocated)
    devices.job("job", 2, "one")
    space.condition("Scheduled", "False", saying="1 of 2 workers fit")
    assert len(devices.allocated()) == 1
    space.api.delete("pods/other", gracePeriodSeconds="0")
    space.bound(2)


@pytest.mark.parametrize(
    "expression",
    [
        f"{OWN}.productName.lowerAscii().matches('^tesla')",
        f"{MEMORY}.compareTo(quantity('16Gi')) < 0",
        f"{OWN}.cudaComputeCapability.isLessThan(semver('8.0.0')) && !has({OWN}.absent)",
        f"!('x' in device.attributes['example.com']) && {MEMORY} == quantity('15360Mi')",
    ],
)
def test_a_selector_is_read_as_kube_scheduler_reads_it(space, devices, expression):
    devices.node("fast", "H100", "H100")
    slow = devices.node("slow", "T4", "H100")
    devices.template("picky", expression)
    devices.job("job", 1, "picky")
    (pod,) = space.bound(1)
    notes = pod["metadata"]["annotations"]
    assert pod["spec"]["nodeName"] == notes["paceline.dev/planned-node"] == slow
    assert "Not modelled" not in notes["paceline.dev/placement"]
    devices.job("second", 1, "picky")
    space.condition("Scheduled", "False", name="second", saying="0 of 1 workers fit")


def test_an_urgent_gang_evicts_one_whose_claims_have_other_selectors(space, devices):
    space.api.create("priorityclasses", {"metadata": {"name": space.name}, "value": 100})
    devices.node("a", "H100", "H100")
    devices.template("any")
    devices.template("large", f"{MEMORY}.isGreaterThan(quantity('40Gi'))")
    devices.job("job", 2, "any")
    lesser = space.running(2)
    devices.job("urgent", 2, "large", {"priorityClassName": space.name})
    space.finish_deleting(lesser)
    space.bound(2, "urgent")


def test_what_is_missing_or_not_modelled_is_said_on_the_job(space, devices):
    devices.node("a", "T4", "T4")
    devices.job("job", 1, "pair")
    space.condition("Created", "False", saying="the ResourceClaimTemplate pair does not exist")
    constraints = [{"matchAttribute": f"{DRIVER}/productName"}]
    devices.template("pair", "[1].all(each, each > 0)", count=2, constraints=constraints)
    said = "Not modelled of its resource claims: constraints, the selector [1].all("
    space.condition("Scheduled", saying=said)


def test_a_class_serves_an_extended_resource_where_no_plugin_does(space, devices):
    space.api.patch(f"deviceclasses/{space.name}", {"spec": {"extendedResourceName": GPU}})
    devices.node("slow", "T4", "T4")
    fast = devices.node("fast", "H100", "H100")
    space.apply("job", 2)
    assert nodes_of(space.bound(2)) == [fast, fast]
    assert len(devices.allocated()) == 2
    space.apply("second", 3)
    space.condition("Scheduled", "False", name="second", saying="2 of 3 workers fit")


def test_the_command_lists_published_gpus(space, devices, command):
    node = devices.node("a", "T4", "H100", "T4")
    devices.template("one")
    devices.job("job", 1, "one")
    space.bound(1)
    (row,) = (line for line in command("nodes").splitlines() if line.startswith(node))
    assert "2 Tesla T4" in row and "1 NVIDIA H100 80GB HBM3" in row
    assert row.split()[-2:] == ["2", "ready"]
