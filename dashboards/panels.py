"""The few kinds of panel that the dashboards use."""

import zlib
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = models.DataSourceRef("prometheus", "${datasource}")
Contents = dict[str, list[Any]]
"""Panels by the title of their row."""


def board(name: str, **variables: str) -> dashboard.Dashboard:
    """Each variable is filled by a query. `node` takes several values, and the others one."""
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    made = dashboard.Dashboard(f"Paceline / {name}").uid(f"paceline-{name.lower()}")
    made.tags(["paceline"]).refresh("30s").time("now-1h", "now").with_variable(source)
    made.tooltip(models.DashboardCursorSync.CROSSHAIR)
    for key, query in variables.items():
        variable = dashboard.QueryVariable(key).datasource(SOURCE).query(query)
        variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        variable.sort(models.VariableSort.ALPHABETICAL_ASC)
        if key == "node":
            variable.multi(True).include_all(True).all_value(".*")
        made.with_variable(variable)
    return made


def rows(made: dashboard.Dashboard, contents: Contents) -> dashboard.Dashboard:
    for title, panels in contents.items():
        made.with_row(dashboard.Row(title).id(_identify(title)))
        for panel in panels:
            made.with_panel(panel.datasource(SOURCE).id(_identify(title, panel.build().title)))
    return made


def _identify(*titles: str) -> int:
    """Links and alerts name a panel by its id, which so must not change when others are added."""
    return zlib.crc32("/".join(titles).encode()) % 1_000_000


def lines(
    title: str, unit: str, queries: dict[str, str], about: str = "", *, signed: bool = False
) -> timeseries.Panel:
    """`queries` are by legend. The axis starts at 0, unless the values are `signed`."""
    panel = timeseries.Panel().title(title).description(about).unit(unit).span(8).height(8)
    if not signed:
        panel.min(0)
    panel.legend(common.VizLegendOptions().show_legend(True))
    for letter, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return panel


def figure(title: str, unit: str, query: str) -> stat.Panel:
    plain = dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text")
    panel = stat.Panel().title(title).unit(unit).color_scheme(plain).span(4).height(4)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.with_target(prometheus.Dataquery().ref_id("A").expr(query))


def listing(title: str, query: str) -> table.Panel:
    """The labels of series whose value says nothing."""
    hidden = {"excludeByName": {"Time": True, "Value": True}}
    organise = models.DataTransformerConfig("organize", options=hidden)
    return _table(title, query).span(8).with_transformation(organise)


def matrix(title: str, unit: str, query: str, row: str, column: str) -> table.Panel:
    axes = {"rowField": row, "columnField": column, "valueField": "Value", "emptyValue": "null"}
    pivot = models.DataTransformerConfig("groupingToMatrix", options=axes)
    colours = dashboard.FieldColor().mode(models.FieldColorModeId.CONTINUOUS_RD_YL_GR)
    filled = models.DynamicConfigValue("custom.cellOptions", {"type": "color-background"})
    # On a scale from the least value, the slowest of several even links would be red.
    panel = _table(title, query).span(16).unit(unit).min(0).color_scheme(colours)
    return panel.with_transformation(pivot).override_by_field_type("number", [filled])


def _table(title: str, query: str) -> table.Panel:
    target = prometheus.Dataquery().ref_id("A").expr(query).instant().format(PromQueryFormat.TABLE)
    return table.Panel().title(title).height(8).show_header(True).with_target(target)
