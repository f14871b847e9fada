"""A run's results for a terminal. Every cell is plain text, whatever a node calls its devices."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from paceline_cli.columns import Columns
from paceline_cli.profile.run import ModelResult
from paceline_core.contract.device_profiles import DeviceProfile

_FIGURES = ("DTYPE", "TFLOP/s", "MEMORY GB/s", "FROM HOST", "TO HOST")


def results(found: Sequence[ModelResult]) -> RenderableType:
    """The figures in a table, then a line for each model that has none."""
    rows, lines = [], []
    for result in found:
        if result.profile:
            rows.append(_cells(result.profile))
        else:
            driver = f", driver {result.driver}" if result.driver else ""
            what = f"{result.outcome} {result.model}{driver}: {result.reason or result.node}"
            lines.append(Text(what))
    table = Columns(("MODEL", "DRIVER", "NODE", *_FIGURES), rows)
    return Group(table, *lines) if rows else Group(*lines)


def _cells(profile: DeviceProfile) -> list[str]:
    bandwidths = (profile.memory_bandwidth, profile.host_to_device, profile.device_to_host)
    return [
        profile.model,
        profile.driver or "-",
        profile.node,
        profile.dtype,
        f"{profile.matmul_flops / 1e12:.4g}",
        *(f"{rate / 1e9:.1f}" if rate else "-" for rate in bandwidths),
    ]
