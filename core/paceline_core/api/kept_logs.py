"""The end of each worker's output, kept in a ConfigMap beside the job once its pods are deleted."""

import base64
import gzip
import re
import zlib
from collections.abc import Mapping
from typing import Any

from paceline_core.contract import gang

LABEL, VERSION = "paceline.dev/logs", "v1"
MAX_LINES, MAX_BYTES = 1000, 64 << 10
"""For each worker."""
MAX_WORKERS = 128
# Half of what a ConfigMap can hold, in case the text does not compress.
_ATTEMPT_BYTES = 512 << 10
_KEY = re.compile(r"worker-([0-9]{1,4})\.log\.gz")


def bytes_for_each(workers: int) -> int:
    return min(MAX_BYTES, _ATTEMPT_BYTES // workers)


def labels(job: str, attempt: int) -> dict[str, str]:
    return {gang.JOB: job, gang.ATTEMPT: str(attempt), LABEL: VERSION}


def encode(logs: Mapping[int, bytes]) -> dict[str, str]:
    """A ConfigMap's `binaryData`, from the output by worker."""
    packed = {index: gzip.compress(text, compresslevel=3) for index, text in logs.items()}
    return {f"worker-{i}.log.gz": base64.b64encode(data).decode() for i, data in packed.items()}


def decode(config_map: Mapping[str, Any]) -> dict[int, bytes]:
    """Raises ValueError if it is damaged. Anyone who may edit the namespace can have written it."""
    logs = {}
    for key, text in (config_map.get("binaryData") or {}).items():
        if found := _KEY.fullmatch(key):
            try:
                unpacker = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
                logs[int(found[1])] = unpacker.decompress(base64.b64decode(text), MAX_BYTES)
            except zlib.error as error:
                raise ValueError(f"{key}: {error}") from None
    return logs
