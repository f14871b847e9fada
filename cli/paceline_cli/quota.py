"""The team of the user's namespace: what it is promised, and what it holds."""

from collections.abc import Sequence

from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.api import team_summary
from paceline_core.api.team_quota import DeviceCount
from paceline_core.api.team_summary import TeamSummary


async def read(cluster: Cluster) -> TeamSummary | None:
    try:
        return team_summary.read(await cluster.find("ConfigMap", team_summary.CONFIG_MAP))
    except ValueError as error:
        raise CliError(f"the ConfigMap {team_summary.CONFIG_MAP} is damaged: {error}") from None


def in_words(team: TeamSummary) -> str:
    held = (f"{each.used} {each.model} ({each.borrowed} borrowed)" for each in team.models)
    facts = {
        "Team": team.name,
        "Namespaces": ", ".join(team.namespaces),
        "Guaranteed": _counts(team.guaranteed),
        "Limit": _counts(team.limit),
        "Held": ", ".join(held),
        "Waited for": team.waiting,
    }
    return "\n".join(f"{topic}: {text or 'none'}" for topic, text in facts.items())


def _counts(entries: Sequence[DeviceCount]) -> str:
    return ", ".join(f"{each.count} {each.model or 'of any model'}" for each in entries)
