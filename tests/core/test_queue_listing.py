from pathlib import Path

from paceline_core.api import queue_listing


def test_a_stored_listing_opens_and_a_damaged_one_lists_nothing():
    text = Path(__file__).with_name(queue_listing.KEY).read_text()
    (gang,) = queue_listing.read({"data": {queue_listing.KEY: text}})
    assert (gang.name, gang.place, gang.expected_start) == ("detect", 2, "2026-03-01T12:00:00Z")
    assert queue_listing.read({"data": {queue_listing.KEY: text[:40]}}) == []
