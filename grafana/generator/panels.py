"""The look of each kind of panel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

DATASOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")

GREEN, BLUE, ORANGE, RED, PURPLE, GREY = "#56A64B", "#5794F2", "#FF9830", "#E02F44", "#B877D9", "#8E939E"
UNBOOKED = "no step ending"
LATELY = (
    "It covers the last five minutes while steps are ending. Otherwise, and where a round of rollout and "
    "updates takes over a minute, it covers the selected time range."
)
PHASE_COLOURS = {
    "step": GREEN,
    "data_wait": ORANGE,
    "eval": BLUE,
    "checkpoint": PURPLE,
    "compile": "#F2CC0C",
    "startup": "#6ED0E0",
    "stall": RED,
    "other": GREY,
    "shutdown": "#447EBC",
    "lost": "#FF85B3",
    "downtime": "#A0724F",
    UNBOOKED: "#8F1D2C",
}
STATE_COLOURS = {
    "finished": BLUE,
    "running": GREEN,
    "stopped": ORANGE,
    "ended": GREY,
    "stalled": RED,
    "gone": RED,
}

Properties = Mapping[str, Any]  # Grafana's field options, by their ids


def coloured(colour: str) -> dict[str, Any]:
    return {"color": {"mode": "fixed", "fixedColor": colour}}


def graded(base: str, *steps: tuple[float, str]) -> dict[str, Any]:
    levels = [{"value": value, "color": colour} for value, colour in ((None, base), *steps)]
    return {"color": {"mode": "thresholds"}, "thresholds": {"mode": "absolute", "steps": levels}}


def worded(words: Mapping[Any, tuple[str, str]]) -> dict[str, Any]:
    """Shows each value as a word in a colour."""
    options = {str(value): {"text": text, "color": colour} for value, (text, colour) in words.items()}
    return {"mappings": [{"type": "value", "options": options}]}


PHASES = {phase: coloured(colour) for phase, colour in PHASE_COLOURS.items()}
COLOUR_TEXT = {"custom.cellOptions": {"type": "color-text"}}
BAR = {"custom.cellOptions": {"type": "gauge", "mode": "basic", "valueDisplayMode": "text"}, "min": 0}
DASHED = {"custom.lineStyle": {"fill": "dash", "dash": [6, 6]}, "custom.fillOpacity": 0}
PERCENT = {"unit": "percentunit", "decimals": 1}
GOODPUT_LEVELS = ((0.7, ORANGE), (0.9, GREEN))


@dataclass(frozen=True)
class Column:
    """A table's column: a query's values or, with no query, the label that `label` names."""

    title: str
    query: str = ""
    properties: Properties = field(default_factory=dict)
    label: str = ""


def number(
    title: str,
    description: str,
    query: str,
    *,
    unit: str,
    caption: str,
    absent: str,
    colour: str = "text",
    levels: Sequence[tuple[float, str]] = (),
    decimals: int | None = None,
    overrides: Mapping[str, Properties] | None = None,
) -> stat.Panel:
    """One figure under a caption. It is in `colour` below the first of the `levels`."""
    steps = [model.Threshold(value, shade) for value, shade in ((None, colour), *levels)]
    panel = (
        stat.Panel()
        .span(4)
        .height(4)
        .with_target(_target(query, 0).legend_format(caption).instant())
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(style.BigValueGraphMode.NONE)
        .text_mode(style.BigValueTextMode.VALUE_AND_NAME)
        .justify_mode(style.BigValueJustifyMode.CENTER)
        .wide_layout(False)
        .text(common.VizTextDisplayOptions().title_size(13).value_size(36))
    )
    if decimals is not None:
        panel.decimals(decimals)
    _describe(panel, title, description, unit, absent, overrides or {})
    return panel


def chart(
    title: str,
    description: str,
    queries: Mapping[str, str],
    *,
    unit: str,
    absent: str,
    stacked: bool = False,
    overrides: Mapping[str, Properties] | None = None,
) -> timeseries.Panel:
    """`queries` is by legend."""
    panel = (
        timeseries.Panel()
        .span(12)
        .height(8)
        .min(0)
        .max_data_points(400)  # each point reads every rank
        .targets(
            [_target(q, i).legend_format(legend).range() for i, (legend, q) in enumerate(queries.items())]
        )
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
        .line_width(0 if stacked else 2)
        .fill_opacity(80 if stacked else 0)
        .show_points(style.VisibilityMode.NEVER)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(
            common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING)
        )
    )
    if stacked:
        panel.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
        panel.line_interpolation(style.LineInterpolation.STEP_BEFORE)
    _describe(panel, title, description, unit, absent, overrides or {})
    return panel


def bars(
    title: str,
    description: str,
    queries: Mapping[str, str],
    *,
    unit: str,
    absent: str,
    overrides: Mapping[str, Properties],
) -> bargauge.Panel:
    """`queries` is by legend."""
    panel = (
        bargauge.Panel()
        .span(12)
        .height(8)
        .min(0)
        .targets(
            [_target(q, i).legend_format(legend).instant() for i, (legend, q) in enumerate(queries.items())]
        )
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .orientation(style.VizOrientation.HORIZONTAL)
        .display_mode(style.BarGaugeDisplayMode.BASIC)
        .value_mode(style.BarGaugeValueMode.TEXT)
        .name_placement(style.BarGaugeNamePlacement.LEFT)
        .text(common.VizTextDisplayOptions().title_size(11).value_size(14))  # Grafana cuts off larger names
    )
    _describe(panel, title, description, unit, absent, overrides)
    return panel


def grid(title: str, description: str, columns: Sequence[Column], *, first: str) -> table.Panel:
    """Rows come in the order that the column titled `first` gives them, and then those that it lacks."""
    queried = sorted((column for column in columns if column.query), key=lambda column: column.title != first)
    names = {column.title: column.label for column in columns}
    names |= {c.title: f"Value #{ascii_uppercase[i]}" for i, c in enumerate(queried) if not c.label}
    organize = {
        "excludeByName": {"Time": True}
        | {f"Value #{ascii_uppercase[i]}": True for i, c in enumerate(queried) if c.label},
        "indexByName": {name: index for index, name in enumerate(names.values())},
        "renameByName": {name: title for title, name in names.items()},
    }
    panel = (
        table.Panel()
        .span(24)
        .targets([_target(c.query, i).format(PromQueryFormat.TABLE).instant() for i, c in enumerate(queried)])
        .with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options=organize))
        .cell_height(style.TableCellHeight.SM)
        .min_width(80)
    )
    _describe(
        panel, title, description, "none", "-", {c.title: c.properties for c in columns if c.properties}
    )
    return panel


def _target(query: str, index: int) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[index]).expr(query).editor_mode(QueryEditorMode.CODE)


def _describe(
    panel: stat.Panel | timeseries.Panel | bargauge.Panel | table.Panel,
    title: str,
    description: str,
    unit: str,
    absent: str,
    overrides: Mapping[str, Properties],
) -> None:
    panel.title(title).description(description).unit(unit).no_value(absent).datasource(DATASOURCE)
    for name, properties in overrides.items():
        panel.override_by_name(
            name, [model.DynamicConfigValue(key, value) for key, value in properties.items()]
        )
