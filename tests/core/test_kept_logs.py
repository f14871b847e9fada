import json
import random
from pathlib import Path

import pytest

from paceline_core.api import kept_logs


def test_version_1_still_opens():
    stored = json.loads(Path(__file__).with_name("logs.v1.json").read_text())
    assert kept_logs.decode(stored) == {3: b"step 1\n"}


@pytest.mark.parametrize("workers", [1, 8, 9, kept_logs.MAX_WORKERS])
def test_any_output_fits_in_a_config_map(workers):
    size = kept_logs.bytes_for_each(workers)
    logs = {index: random.Random(index).randbytes(size) for index in range(workers)}
    data = kept_logs.encode(logs)
    assert len(json.dumps(data)) < 1 << 20 and kept_logs.decode({"binaryData": data}) == logs


def test_an_edited_copy_is_bounded_or_refused():
    huge = {"binaryData": kept_logs.encode({0: bytes(1 << 22)})}
    assert len(kept_logs.decode(huge)[0]) == kept_logs.MAX_BYTES
    with pytest.raises(ValueError, match="worker-0"):
        kept_logs.decode({"binaryData": {"worker-0.log.gz": "bm90IGd6aXA="}})
