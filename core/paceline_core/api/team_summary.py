"""A team's quota and standing, as the scheduler writes them into each of the team's namespaces.

A TeamQuota belongs to no namespace, so no role could show users their own team's and no other.
"""

from paceline_core.api.base import Model
from paceline_core.api.team_quota import DeviceCount, ModelUse
from paceline_core.pods import Json

CONFIG_MAP, KEY = "paceline-team", "team.v1.json"


class TeamSummary(Model):
    name: str
    namespaces: list[str]
    guaranteed: list[DeviceCount]
    limit: list[DeviceCount]
    models: list[ModelUse]
    waiting: int


def read(config_map: Json | None) -> TeamSummary | None:
    """Raises ValueError if it is damaged."""
    text = ((config_map or {}).get("data") or {}).get(KEY)
    return None if text is None else TeamSummary.model_validate_json(text)
