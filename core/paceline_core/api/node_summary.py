"""What the scheduler knows of the nodes, for users who may not read Prometheus or all pods.

It names no namespace, job or team.
"""

import base64
import gzip
import zlib

from pydantic import BaseModel

from paceline_core.api.suspects import Suspicion
from paceline_core.measurements import NodeMeasurement
from paceline_core.pods import Json

CONFIG_MAP, KEY = "paceline-nodes", "nodes.v1.json.gz"


class NodeSummary(BaseModel, frozen=True):
    at: float
    measured: dict[str, NodeMeasurement]
    """Of its links, each node has only the best, under its own name."""
    free_gpus: dict[str, dict[str, int]]
    """By node and resource."""
    suspected: dict[str, Suspicion]
    """Without their real messages, which may name jobs."""

    def encode(self) -> str:
        text = self.model_dump_json(exclude_defaults=True)
        return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def read(config_map: Json | None) -> NodeSummary | None:
    """None too if it is damaged, since it is soon written again."""
    try:
        packed = base64.b64decode((config_map or {})["data"][KEY])
        return NodeSummary.model_validate_json(gzip.decompress(packed))
    except (KeyError, ValueError, OSError, EOFError, zlib.error):
        return None
