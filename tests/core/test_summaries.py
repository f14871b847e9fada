"""What the scheduler writes for users still opens."""

import base64
import gzip
from pathlib import Path

from paceline_core.api import node_summary, team_summary
from paceline_core.measurements import best_links

HERE = Path(__file__).parent


def test_a_teams_summary_opens():
    team = team_summary.read({"data": {team_summary.KEY: (HERE / "team.v1.json").read_text()}})
    assert [(each.model, each.count) for each in team.guaranteed] == [("H100", 8), (None, 4)]
    assert (team.namespaces, team.models[0].borrowed, team.waiting) == (["cv"], 2, 8)


def test_the_nodes_summary_opens_and_a_damaged_one_counts_as_none():
    packed = base64.b64encode(gzip.compress((HERE / "nodes.v1.json").read_bytes())).decode()
    found = node_summary.read({"data": {node_summary.KEY: packed}})
    assert (
        found.measured["a"].gpus.groups[0].count == 4 and found.suspected["a"].evidence == "agent"
    )
    assert best_links(found.measured) == {"a": 1.25e9}
    assert node_summary.read({"data": {node_summary.KEY: found.encode()}}) == found
    assert node_summary.read({"data": {node_summary.KEY: packed[:40]}}) is None
