"""The stored form of device profiles. The sample's figures are made up; never regenerate it."""

import json
from dataclasses import fields, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_core.contract.device_profiles import KEY, DeviceProfile, parse_profiles, with_profile

STORED = (Path(__file__).parent / KEY).read_text()
DEEP = pytest.param("[" * 100_000, id="deep")
T4 = DeviceProfile(
    model="Tesla T4",
    driver="580.65.06",
    device_type="cuda",
    dtype="float16",
    matmul_flops=40e12,
    memory_bandwidth=240e9,
    host_to_device=12e9,
    device_to_host=13e9,
    node="gpu-1",
    torch_version="2.13.0+cu130",
    measured_at="2026-12-26T10:00:00Z",
)


def test_the_first_format_is_read_and_written_as_it_was():
    gpu, cpu = parse_profiles(STORED)
    assert gpu == T4
    assert (cpu.device_type, cpu.driver, cpu.host_to_device) == ("cpu", "", None)
    assert with_profile(with_profile(None, gpu), cpu) == STORED


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["", "1", "2"]))))
def test_the_last_profile_of_each_model_and_driver_is_kept(keys):
    text, last = None, {}
    for flops, (model, driver) in enumerate(keys, 1):
        last[model, driver] = replace(T4, model=model, driver=driver, matmul_flops=flops)
        text = with_profile(text, last[model, driver])
    found = parse_profiles(text)
    assert len(found) == len(last) and set(found) == set(last.values())


def test_what_a_newer_release_added_is_ignored_and_kept():
    entries = [json.loads(STORED)[0] | {"watts": 70}, {"model": "TPU", "systolic_flops": 1e15}]
    assert parse_profiles(json.dumps(entries)) == [T4]
    assert json.loads(with_profile(json.dumps(entries), replace(T4, model="L4")))[:2] == entries


@pytest.mark.parametrize("text", [None, "", "{", "{}", "3", "[3, null, []]", DEEP])
def test_text_that_holds_no_profiles_reads_as_none_and_can_be_written_over(text):
    assert parse_profiles(text) == []
    assert parse_profiles(with_profile(text, T4)) == [T4]


@pytest.mark.parametrize("field", [field.name for field in fields(DeviceProfile)])
def test_a_wrong_value_is_never_believed_and_spoils_no_other_entry(field):
    gpu, cpu = json.loads(STORED)
    for wrong in (None, True, 0, -1, float("nan"), float("inf"), 10**400, [], "", "\ud800"):
        *spoilt, other = parse_profiles(json.dumps([gpu | {field: wrong}, cpu]))
        assert other.device_type == "cpu"
        assert all(getattr(profile, field) in (None, "") for profile in spoilt)
