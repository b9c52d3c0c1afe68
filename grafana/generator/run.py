"""The dashboard of one run."""

from grafana_foundation_sdk.builders import bargauge, dashboard, stat, table, timeseries
from grafana_foundation_sdk.models.common import FieldTextAlignment
from grafana_foundation_sdk.models.dashboard import DashboardLinkType

from grafana.generator.dcgm import dcgm_row
from grafana.generator.generation import generation_row
from grafana.generator.padding_and_pipelines import padding_and_pipeline_row
from grafana.generator.page import FLEET_UID, RUN_UID, any_of, one_of, page
from grafana.generator.panels import (
    BAR,
    BLUE,
    COLOUR_TEXT,
    DASHED,
    DATASOURCE,
    GOODPUT_LEVELS,
    GREEN,
    GREY,
    LATELY,
    ORANGE,
    PERCENT,
    PHASE_COLOURS,
    PHASES,
    PURPLE,
    RED,
    STATE_COLOURS,
    UNBOOKED,
    Column,
    bars,
    chart,
    coloured,
    graded,
    grid,
    number,
    worded,
)
from grafana.generator.queries import PROCESS, RANGE, TRAIN_PHASES, Ranks, either, over
from grafana.generator.remaining import remaining_panels

# Grafana's own escaping breaks on a name with ' or ". Between backticks, PromQL takes text as it is.
_THIS_RUN = 'job=~"$job", run=`${run:raw}`'
_ALL = Ranks(_THIS_RUN)
_CHOSEN = Ranks(f'{_THIS_RUN}, rank=~"$rank"')
_NO_STEPS = "No steps"
_HELD = "eval or rollout"
_NO_FLOOR = "No timed steps with counted bytes, a peak and a bandwidth"


def run_dashboard() -> dashboard.Dashboard:
    fleet = dashboard.DashboardLink("All runs").type(DashboardLinkType.LINK).keep_time(True).icon("dashboard")
    board = (
        page("MFU meter / Run", RUN_UID, "Is this run wasting its devices, and why?", "30m")
        .refresh("30s")
        .with_variable(one_of("run", 'job=~"$job"'))
        .with_variable(any_of("rank", _THIS_RUN))
        .link(fleet.url(f"/d/{FLEET_UID}?${{datasource:queryparam}}"))
        .annotation(
            dashboard.AnnotationQuery()
            .name("Restarts")
            .datasource(DATASOURCE)
            .icon_color(PHASE_COLOURS["lost"])
            .expr(_restarted())
            .step("15s")
            .title_format("The run was resumed")
        )
    )
    for panel in (*_glance(), _utilisation(), _wall_time(), _ceiling(), _mbu()):
        board.with_panel(panel)
    board.with_row(dashboard.Row("The whole run"))
    for panel in (*remaining_panels(_CHOSEN), _ledger(), _goodput()):
        board.with_panel(panel)
    board.with_row(dashboard.Row("Steps and ranks"))
    board.with_panel(_step_time()).with_panel(_step_parts())
    board.with_panel(_ranks()).with_panel(_whereabouts()).with_panel(_trust())
    for row in (generation_row, dcgm_row, padding_and_pipeline_row):
        board.with_row(row(_CHOSEN))
    return board


def _glance() -> list[stat.Panel]:
    return [
        number(
            "MFU",
            f"Model FLOPs over train time x peak. Data wait lowers it; eval and checkpoints do not. {LATELY} "
            "If the device's peak is not known, pass `peak_flops=`.",
            _CHOSEN.lately(_CHOSEN.mfu),
            unit="percentunit",
            decimals=1,
            colour=BLUE,
            caption="{{over}}",
            absent="Unknown",
        ),
        number(
            "Goodput",
            "The share of the whole run's wall time that went into steps that were kept, across restarts. It is "
            "the lowest rank's, as the others wait for that one inside their steps.",
            _CHOSEN.extreme("min", "goodput_ratio"),
            unit="percentunit",
            decimals=1,
            colour=RED,
            levels=GOODPUT_LEVELS,
            caption="whole run",
            absent=_NO_STEPS,
        ),
        number(
            "TFLOP/s per device",
            f"Model FLOPs per second of train time on one device. It needs no peak. {LATELY}",
            _CHOSEN.lately(_CHOSEN.flops_per_second),
            unit="flops",
            caption="{{over}}",
            absent="Unknown",
        ),
        number(
            "Tokens/s",
            f"Tokens per second of train time, padding included, summed over the chosen ranks. {LATELY}",
            _CHOSEN.of_all_devices(_CHOSEN.lately(_CHOSEN.tokens_per_second)),
            unit="short",
            caption="{{over}}",
            absent="No tokens",
        ),
        number(
            "Last step",
            "Time since a step, a rollout or a call in one ended. **stalled**: the process is alive, but makes no "
            "progress. **stopped**: it closed in good order, short of its end. **gone**: it stopped reporting "
            "without finishing. **ended**: nothing tells a finish from a crash.",
            # Another host's clock may be a little ahead.
            f"clamp_min({_ALL.step_age()}, 0)\n* on (run) group_left (status) {_ALL.state()}",
            unit="s",
            decimals=0,
            caption="{{status}}",
            absent=_NO_STEPS,
            overrides={state: coloured(colour) for state, colour in STATE_COLOURS.items()},
        ),
        number(
            "Cost so far",
            "Device time x `price_per_hour` over the whole run, for the chosen ranks. Downtime is not billed.",
            _CHOSEN.total("run_cost"),
            unit="currencyUSD",
            decimals=2,
            caption="whole run",
            absent="No price",
        ),
    ]


def _utilisation() -> timeseries.Panel:
    return chart(
        "MFU, compute MFU and HFU",
        "**Compute MFU** leaves out the time between steps: far above MFU, the device is waiting for data or the "
        "host; low itself, look at the model and its kernels. **HFU** adds recomputed FLOPs: its gap to MFU is "
        "what recomputation takes. Where no step ended, there is no line.",
        {
            "compute MFU": _CHOSEN.smoothed(_CHOSEN.compute_mfu),
            "HFU": _CHOSEN.smoothed(_CHOSEN.hfu),
            "MFU": _CHOSEN.smoothed(_CHOSEN.mfu),
        },
        unit="percentunit",
        absent="No timed steps with a known peak",
        overrides={
            "MFU": coloured(BLUE) | {"custom.fillOpacity": 15},
            "compute MFU": coloured(GREEN) | DASHED,
            "HFU": coloured(PURPLE) | {"custom.lineWidth": 1},
        },
    )


def _wall_time() -> timeseries.Panel:
    rank = _CHOSEN.each("run, rank")

    def shares(window: str) -> str:
        booked = f"({rank.rate('phase_seconds_total', window)} > 0)"
        stepping = rank.rate("phase_seconds_total", window, 'phase="step"')
        worst = f"({booked} and bottomk(1, {stepping} / {booked}))"
        by_phase = f"rate({_CHOSEN.series('phase_seconds_total')}[{window}])"
        return f"sum by (run, phase) ({by_phase}\n/ on (run, rank) group_left () {worst})"

    advancing = _CHOSEN.smoothed(lambda window: f"{_CHOSEN.rate('phase_seconds_total', window)} > 0")
    holding = _CHOSEN.is_holding("$__rate_interval")
    return chart(
        "Where wall time goes",
        "Each moment's time by phase, on the rank that spent the least of it in steps. All that is not green is "
        f"overhead. Time is booked when a step ends, so a hang, a long compile or a rollout's long wait shows as "
        f"**{UNBOOKED}**. **{_HELD}** is passes without a gradient that may yet turn out to be either.",
        {
            # Series come sorted by their labels, so this extra one puts `step` at the bottom of the stack.
            "{{phase}}": f'label_replace({_CHOSEN.smoothed(shares)}, "first", "yes", "phase", "step")',
            _HELD: f"{holding}\nunless ({advancing})",
            UNBOOKED: f"group by (run) ({_CHOSEN.live()})\nunless ({advancing})\nunless {holding}",
        },
        unit="percentunit",
        absent=_NO_STEPS,
        stacked=True,
        overrides=PHASES | {_HELD: coloured("#C0D8FF")},
    ).max(1)


def _ceiling() -> timeseries.Panel:
    return chart(
        "MFU against its ceiling",
        "The **ceiling** is the MFU if every op ran at the device's peak or at its memory bandwidth, whichever is "
        "slower, with no gaps. It is a bound and not a forecast: tuned runs stay well below it. A low ceiling means "
        "that the model is bound by memory. It can pass 100%, since causal attention skips FLOPs that MFU counts, "
        "and caches can let a run beat it. Both lines cover only the steps and ranks that have a ceiling.",
        {"ceiling": _CHOSEN.smoothed(_CHOSEN.ceiling_mfu), "MFU": _CHOSEN.smoothed(_CHOSEN.bounded_mfu)},
        unit="percentunit",
        absent=_NO_FLOOR,
        overrides={"MFU": coloured(BLUE) | {"custom.fillOpacity": 15}, "ceiling": coloured(ORANGE) | DASHED},
    )


def _mbu() -> timeseries.Panel:
    return chart(
        "Memory bandwidth utilisation",
        "**MBU** is the bytes that matmuls, convolutions and attention must move, over train time x the device's "
        "bandwidth. The bytes are a lower bound and not a measurement, and other ops' are left out. With large "
        "matmuls it is low, and that is no fault. Near 100%, only larger batches or smaller weights will help. If "
        "the bandwidth is not known, pass `memory_bandwidth=`.",
        {"MBU": _CHOSEN.smoothed(_CHOSEN.mbu)},
        unit="percentunit",
        absent=_NO_FLOOR,
        overrides={"MBU": coloured(PURPLE) | {"custom.fillOpacity": 15}},
    )


def _ledger() -> bargauge.Panel:
    lowest = f"bottomk(1, {_CHOSEN.latest('goodput_ratio')})"
    return bars(
        "Ledger",
        "Every second since the run first began, on the rank with the lowest goodput. **step** is kept work. "
        "**lost** is steps made after the checkpoint that a restart went back to: checkpoint more often. "
        "**downtime** is time with no process alive.",
        {
            "{{phase}}": f"sort_desc(sum by (phase) ({_CHOSEN.last('run_seconds')}\nand on ({PROCESS}) {lowest}) > 0)"
        },
        unit="s",
        absent=_NO_STEPS,
        overrides=PHASES,
    )


def _restarted() -> str:
    """Has a value at the first point after each resume. Every attempt has a rank 0."""
    restarts = _ALL.series("restarts", 'rank="0"')
    before = f"max by (run) (max_over_time({restarts}[2d] offset $__interval))"
    return f"max by (run) (max_over_time({restarts}[$__rate_interval]))\n> {before}"


def _goodput() -> timeseries.Panel:
    # Until its first step, a resumed process may not have loaded the run's totals.
    stepping = _CHOSEN.training()
    return chart(
        "Goodput and restarts",
        "The whole run's figures as they stood at each moment. **Effective MFU** is kept FLOPs over wall time x "
        "peak: what the bill bought. Both drop at a **restart**, when lost work and downtime are booked.",
        {
            "goodput": f"min by (run) ({_CHOSEN.series('goodput_ratio')} and {stepping})",
            "effective MFU": f"min by (run) ({_CHOSEN.series('effective_mfu_ratio')} and {stepping})",
            "restart": f"group by (run) ({_restarted()})",
        },
        unit="percentunit",
        absent=_NO_STEPS,
        overrides={
            "goodput": coloured(GREEN) | {"custom.fillOpacity": 15},
            "effective MFU": coloured(BLUE),
            "restart": coloured(PHASE_COLOURS["lost"])
            | {"custom.drawStyle": "bars", "custom.barMaxWidth": 3, "custom.fillOpacity": 100},
        },
    ).axis_soft_max(1)


def _step_time() -> timeseries.Panel:
    def limit(share: float) -> str:
        """The top of the first bucket that holds this share of steps. An estimate inside it could be far off."""

        def query(window: str) -> str:
            buckets = _CHOSEN.each("run, le").rate("step_duration_seconds_bucket", window)
            shares = f"{buckets}\n/ on (run) group_left () ({_CHOSEN.rate('step_duration_seconds_count', window)} > 0)"
            return f"histogram_quantile(1, clamp_max({shares}, {share}))"

        return _CHOSEN.smoothed(query)

    limits = {"99% are under": (0.99, "#FFA6B0"), "half are under": (0.5, GREY)}

    return chart(
        "Step time",
        "Time inside a step, without the wait for its batch. The **mean** is exact. The other two are limits, "
        "from a scale whose marks are about 2.5 times apart. Where they part, some steps are slower than the rest.",
        {name: limit(share) for name, (share, _) in limits.items()}
        | {"mean": _CHOSEN.smoothed(_CHOSEN.step_seconds)},
        unit="s",
        absent=_NO_STEPS,
        overrides={"mean": coloured(GREEN) | {"custom.fillOpacity": 15}}
        | {name: coloured(colour) | {"custom.lineWidth": 1} for name, (_, colour) in limits.items()},
    )


def _step_parts() -> timeseries.Panel:
    def seconds(part: str) -> str:
        return _CHOSEN.smoothed(lambda window: _CHOSEN.part_seconds(part, window))

    shades = {"forward": "#96D98D", "backward": GREEN, "optimizer": "#2A6B22"}
    return chart(
        "Forward, backward and optimizer",
        "The mean time of each part of a step. Backward is normally about twice forward. Much more is "
        "recomputation, or the all-reduce waiting for the network or for a straggler.",
        {part: seconds(part) for part in shades},
        unit="s",
        absent="No backward pass was seen",
        stacked=True,
        overrides={part: coloured(colour) for part, colour in shades.items()},
    )


def _ranks() -> table.Panel:
    rank = _ALL.each("rank")
    between = rank.seconds_per_step("data_wait|other", RANGE)
    forward = rank.part_seconds("forward", RANGE)
    rollouts = over(rank.rate("kind_seconds_total", RANGE, 'kind!="train"'), rank.rate("steps_total", RANGE))

    def current(query: str) -> str:
        return f"({query})\nand on (rank) ({_ALL.current()})"

    def beyond_median(query: str) -> str:
        return f"({query})\n- scalar(quantile(0.5, {query}))"

    # Where forward has collectives (FSDP), the others wait there, and the straggler's own forward is short.
    # A rank whose rollouts end early waits there too, and that much of its forward is excused.
    nothing = f"0 * {rank.rate('steps_total', RANGE)}"
    excused = either(f"clamp_max({beyond_median(rollouts)}, 0)", nothing, on="rank")
    slow_forward = either(f"clamp_min({beyond_median(forward)}\n+ ({excused}), 0)", nothing, on="rank")
    # The median of two ranks is halfway between them.
    times = f"scalar(1 + (count({nothing}) == bool 2))"
    late = f"{times} * clamp_min({beyond_median(between)}\n+ ({slow_forward}), 0)"
    delay = f"sort_desc({current(over(late, rank.seconds_per_step(TRAIN_PHASES, RANGE)))})"
    seconds = {"unit": "s"}
    return grid(
        "Ranks, straggler first",
        "Means per step over the selected time range, for all ranks. **Delay** is the share of train time that the job "
        "waits for this rank: its time between steps and in forward, beyond the median rank's. Step "
        "time does not show a straggler, since the healthy ranks have the long steps.",
        [
            Column("Rank", label="rank", properties={"custom.width": 70}),
            Column("Host", f"group by (rank, hostname) ({_ALL.info()})", label="hostname"),
            Column(
                "Delay", delay, PERCENT | BAR | graded(GREY, (0.1, RED)) | {"max": 0.5, "custom.width": 240}
            ),
            Column("Data wait", current(rank.seconds_per_step("data_wait", RANGE)), seconds),
            Column("Other", current(rank.seconds_per_step("other", RANGE)), seconds),
            Column("Forward", current(forward), seconds),
            Column("Backward", current(rank.part_seconds("backward", RANGE)), seconds),
            Column("Step", current(rank.step_seconds(RANGE)), seconds),
            Column("MFU", current(rank.mfu(RANGE)), PERCENT),
            Column(
                "Goodput",
                rank.extreme("min", "goodput_ratio"),
                PERCENT | COLOUR_TEXT | graded(RED, *GOODPUT_LEVELS),
            ),
        ],
        first="Delay",
    ).height(8)


def _whereabouts() -> table.Panel:
    def now(name: str, by: str = "rank") -> str:
        return f"max by ({by}) ({_ALL.series(name)}\nand on ({PROCESS}) {_ALL.live()})"

    waits = worded({0: ("no", RED), 1: ("yes", GREY)})
    return grid(
        "Where each rank is now",
        "The longest without progress comes first. In a hang, look for the rank that does not wait for others, or "
        "that has started fewer collectives. One that is missing here no longer answers.",
        [
            Column("Rank", label="rank", properties={"custom.width": 70}),
            Column("Phase", now("phase_age_seconds", "rank, phase"), label="phase"),
            Column("No progress for", f"sort_desc({now('phase_age_seconds')})", {"unit": "s"}),
            Column("Collectives started", now("collectives_started")),
            Column("Waits for others", now("waits_for_ranks"), waits | COLOUR_TEXT),
        ],
        first="No progress for",
    ).height(8)


def _trust() -> table.Panel:
    facts = "device, precision, peak_source, attention, version"
    kinds = f"group by ({PROCESS}, {facts}) ({_CHOSEN.info()})"

    def of_kind(aggregate: str, name: str) -> str:
        return f"{aggregate} by ({facts}) ({kinds}\n* on ({PROCESS}) group_left () {_CHOSEN.last(name)})"

    exact = worded({1: ("exact", GREEN), 0: ("estimated", ORANGE)})
    return (
        grid(
            "Can these numbers be trusted?",
            "What MFU is measured against, with a row for each kind of rank. The peak is dense, and for the precisions "
            "that really ran. With no peak there is no MFU: pass `peak_flops=`. If the count is an estimate or there "
            "are errors, the job's log has a warning from `mfu_meter` that says why.",
            [
                Column("Device", label="device", properties={"custom.width": 360}),
                Column("Ranks", f"count by ({facts}) ({kinds})"),
                Column("Precision", label="precision"),
                Column(
                    "Peak", of_kind("min", "peak_flops_per_second"), {"unit": "flops", "noValue": "unknown"}
                ),
                Column("Peak from", label="peak_source"),
                Column(
                    "Bandwidth",
                    of_kind("min", "memory_bandwidth_bytes_per_second"),
                    {"unit": "Bps", "noValue": "unknown"},
                ),
                Column("FLOP count", of_kind("min", "flops_exact"), exact | COLOUR_TEXT),
                Column("Attention", label="attention"),
                Column("Meter errors", of_kind("sum", "errors_total"), COLOUR_TEXT | graded(GREEN, (1, RED))),
                Column("Version", label="version"),
            ],
            first="Ranks",
        )
        .height(4)
        .align(FieldTextAlignment.LEFT)
    )
