import pytest

from paceline_operator.model import obstacles

MOUNT = ("FailedMount", 'MountVolume.SetUp failed for volume "v" : secret "keys" not found')
VAGUE = ("FailedMount", "Unable to attach or mount volumes: timed out waiting for the condition")
SANDBOX = ("FailedCreatePodSandBox", "failed to assign an IP address to container")


@pytest.mark.parametrize(
    ("said", "obstacle"),
    [
        ([("Scheduled", "assigned"), ("DNSConfigForming", "too many")], None),
        ([MOUNT, VAGUE], MOUNT),
        ([VAGUE], VAGUE),
        ([MOUNT, SANDBOX], SANDBOX),
        ([MOUNT, ("Pulling", "a large image")], None),
    ],
)
def test_the_latest_cause_counts_until_the_kubelet_gets_further(said, obstacle):
    events = [
        {"reason": reason, "message": message, "lastTimestamp": f"2026-01-01T00:00:0{second}Z"}
        for second, (reason, message) in enumerate(said)
    ]
    assert obstacles.from_events([{}, *reversed(events)]) == obstacle


def test_a_missing_object_is_found_in_the_kubelets_words():
    assert obstacles.missing_object(MOUNT[1]) == ("Secret", "keys")
    assert obstacles.missing_object('configmap "../x" not found') is None
