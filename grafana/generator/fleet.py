"""The dashboard of all runs."""

from grafana_foundation_sdk.builders import dashboard, stat, table, timeseries
from grafana_foundation_sdk.models.dashboard import FieldColorModeId

from grafana.generator.page import FLEET_UID, RUN_UID, any_of, page
from grafana.generator.panels import (
    BAR,
    BLUE,
    COLOUR_TEXT,
    GOODPUT_LEVELS,
    GREEN,
    PERCENT,
    RED,
    STATE_COLOURS,
    Column,
    chart,
    coloured,
    graded,
    grid,
    number,
    worded,
)
from grafana.generator.queries import RANGE, Ranks, labelled, over

# Grafana's own escaping breaks on a name with ". Between backticks, PromQL takes a regex as it is.
_RUNS = Ranks('job=~"$job", run=~`${run:regex}`')
_HOURS, _MONEY = {"unit": "short", "decimals": 1}, {"unit": "currencyUSD", "decimals": 2}
_OWNERS = {
    "user": "It is the job's user, unless the option `labels` names another.",
    "team": "It is from the option `labels`, or else the Slurm account.",
    "job": "It is Prometheus's job.",
}
_NO_RUNS = "No runs"


def fleet_dashboard() -> dashboard.Dashboard:
    board = page("MFU meter / Fleet", FLEET_UID, "Which runs waste the most?", "6h").refresh("1m")
    board.with_variable(any_of("run", 'job=~"$job"'))
    for panel in (*_totals(), _table(), *map(_by_owner, _OWNERS), _history()):
        board.with_panel(panel)
    return board


def _listed(query: str) -> str:
    """Only for runs that have had a step, and were alive in the time range. A gateway keeps older ones."""
    seconds = _RUNS.series("run_device_seconds")
    moved = f"{_RUNS.last('run_device_seconds')} unless {seconds} == {seconds} offset {RANGE}"
    return f"({query})\nand on (run) {_RUNS.last('last_step_timestamp_seconds')}\nand on (run) ({moved})"


def _hours(seconds: str) -> str:
    return _listed(f"{seconds} / 3600")


def _totals() -> list[stat.Panel]:
    troubles = " or ".join(labelled("vector(1)", "status", state) for state in ("stalled", "gone"))
    ideal = _RUNS.rate("timed_bf16_ideal_seconds_total", RANGE)
    taken = f"sum({_RUNS.rate('timed_seconds_total', RANGE)} and {ideal})"
    return [
        number(
            "16-bit MFU",
            "The time that all runs' model FLOPs would take at their devices' 16-bit peak, over their train "
            "time. A large run weighs more than a small one.",
            over(f"sum({ideal})", taken),
            unit="percentunit",
            decimals=1,
            colour=BLUE,
            caption="selected range",
            absent="Unknown",
        ),
        number(
            "Runs",
            "Runs that have had a step and are still reporting, stalled ones included.",
            f"count({_RUNS.devices()} and on (run) {_RUNS.live()}) or vector(0)",
            unit="none",
            caption="live now",
            absent=_NO_RUNS,
        ),
        number(
            "Devices",
            "The ranks of those runs, at one device each.",
            f"sum({_RUNS.devices()} and on (run) {_RUNS.live()}) or vector(0)",
            unit="none",
            caption="live now",
            absent=_NO_RUNS,
        ),
        number(
            "Need attention",
            "Runs in the table that are stalled, or that stopped reporting without finishing.",
            f"count({_listed(_RUNS.state())}\nand on (status) ({troubles})) or vector(0)",
            unit="none",
            colour=GREEN,
            levels=[(1, RED)],
            caption="stalled or gone",
            absent=_NO_RUNS,
        ),
        number(
            "Device-hours lost",
            "Device time that went to anything but kept steps, over the whole life of the runs in the table.",
            f"sum({_hours(_RUNS.wasted('run_device_seconds'))})",
            unit="short",
            decimals=1,
            caption="whole runs",
            absent=_NO_RUNS,
        ),
        number(
            "Money lost",
            "What those device-hours cost. Runs with no `price_per_hour` are left out.",
            f"sum({_listed(_RUNS.wasted('run_cost'))})",
            unit="currencyUSD",
            decimals=2,
            caption="whole runs",
            absent="No price",
        ),
    ]


def _table() -> table.Panel:
    url = f"/d/{RUN_UID}?var-run=${{__value.text:percentencode}}&${{datasource:queryparam}}&${{__url_time_range}}"
    states = {state: (state, colour) for state, colour in STATE_COLOURS.items()}
    return grid(
        "Runs, lowest 16-bit MFU first",
        "Click a run to open it. **16-bit MFU** holds every run against its card's 16-bit peak, so a slow precision "
        "cannot flatter it; runs with no peak come last. Both MFUs cover the selected time range, and the other "
        "columns the whole run. **Lost** is the worst rank's time outside kept steps, times the devices. Of a "
        "run that has **ended**, nothing tells a finish from a crash.",
        [
            Column(
                "Run", label="run", properties={"links": [{"title": "Open", "url": url}], "custom.width": 260}
            ),
            Column(
                "State",
                _listed(_RUNS.state()),
                worded(states) | COLOUR_TEXT | {"custom.align": "left", "custom.width": 90},
                label="status",
            ),
            Column("Devices", _listed(_RUNS.devices()), {"custom.width": 90}),
            Column(
                "16-bit MFU",
                f"sort({_RUNS.bf16_mfu(RANGE)})",
                PERCENT | BAR | coloured(BLUE) | {"max": 1, "custom.width": 240},
            ),
            Column("MFU", _RUNS.mfu(RANGE), PERCENT),
            Column(
                "Goodput",
                _listed(_RUNS.extreme("min", "goodput_ratio")),
                PERCENT | COLOUR_TEXT | graded(RED, *GOODPUT_LEVELS),
            ),
            Column("Restarts", _listed(_RUNS.extreme("max", "restarts"))),
            Column("Device-hours", _hours(_RUNS.total("run_device_seconds")), _HOURS),
            Column("Hours lost", _hours(_RUNS.wasted("run_device_seconds")), _HOURS),
            Column("Cost", _listed(_RUNS.total("run_cost")), _MONEY),
            Column("Money lost", _listed(_RUNS.wasted("run_cost")), _MONEY),
        ],
        first="16-bit MFU",
    ).height(13)


def _by_owner(label: str) -> table.Panel:
    """A run counts for one owner, also if it reaches Prometheus in two ways."""
    owners = f"topk by (run) (1, group by (run, {label}) ({_RUNS.last('owner_info')}))"
    owners = f'label_replace({owners}, "{label}", "(none)", "{label}", "")'

    def summed(by_run: str) -> str:
        return f"sum by ({label}) (({by_run})\n* on (run) group_left ({label}) {owners})"

    ideal = _RUNS.rate("timed_bf16_ideal_seconds_total", RANGE)
    taken = f"{_RUNS.rate('timed_seconds_total', RANGE)} and {ideal}"
    return (
        grid(
            f"By {label}",
            f"The runs above, added up by the label `{label}`, with the most device-hours lost first. {_OWNERS[label]}",
            [
                Column(label.capitalize(), label=label),
                Column(
                    "Runs",
                    summed(_listed(f"group by (run) ({_RUNS.last('finished')})")),
                    {"custom.width": 60},
                ),
                Column("16-bit MFU", over(summed(ideal), summed(taken)), PERCENT),
                Column(
                    "Hours lost", f"sort_desc({summed(_hours(_RUNS.wasted('run_device_seconds')))})", _HOURS
                ),
                Column("Money lost", summed(_listed(_RUNS.wasted("run_cost"))), _MONEY),
            ],
            first="Hours lost",
        )
        .span(8)
        .height(7)
    )


def _history() -> timeseries.Panel:
    return (
        chart(
            "16-bit MFU by run",
            "Each run's MFU against its card's 16-bit peak. Runs that fall together point to something that they "
            "share, such as storage or the network.",
            {"{{run}}": _RUNS.smoothed(_RUNS.bf16_mfu)},
            unit="percentunit",
            absent="No timed steps with a known peak",
        )
        .span(24)
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
    )
