"""The row of what the cards say: through dcgm-exporter, or else through the meter's own NVML series."""

from grafana_foundation_sdk.builders import dashboard

from grafana.generator.panels import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, chart, coloured
from grafana.generator.queries import PROCESS, Ranks, either, over

_WINDOW = "$__rate_interval"
_REASONS = {"thermal": RED, "hardware_slowdown": PURPLE, "power_cap": ORANGE}
_ABSENT = "Neither NVML nor dcgm-exporter has this for the run's GPUs"


def dcgm_row(ranks: Ranks) -> dashboard.Row:
    info = ranks.series("info", 'gpu_uuid!=""')
    cards = f'label_replace({info}, "UUID", "$1", "gpu_uuid", "(.+)")'
    # Only while the process lives: afterwards the GPU is another job's.
    gpus = f"({cards} and on ({PROCESS}) {ranks.live()})"

    # Each of these gives one value for each card, however many ranks or exporters report it.
    def from_dcgm(field: str, window: str = _WINDOW) -> str:
        return f"max by (UUID) (avg_over_time(DCGM_FI_{field}[{window}]))"

    def from_nvml(function: str, name: str, window: str = _WINDOW) -> str:
        return f"max by (UUID) ({cards}\n* on ({PROCESS}) group_left () {function}({ranks.series(name)}[{window}]))"

    def of_run(*choices: str) -> str:
        return f"(({either(*choices, on='UUID')})\nand on (UUID) {gpus})"

    def power(window: str) -> str:
        return of_run(
            from_dcgm("DEV_POWER_USAGE", window), from_nvml("rate", "gpu_energy_joules_total", window)
        )

    def throttled(reason: str) -> str:
        """The share of scrapes in which the worst card gave this reason. Each scrape has one reason's series."""

        def scrapes(*matchers: str) -> str:
            return (
                f"sum by ({PROCESS}) (count_over_time({ranks.series('gpu_throttled', *matchers)}[{_WINDOW}]))"
            )

        given = scrapes(f'reason="{reason}"')
        share = either(f"{given}\n/ {scrapes()}", f"0 * {scrapes()}", on=PROCESS)
        return f"max(({share})\nand on ({PROCESS}) {ranks.live()})"

    def tokens_per_joule(window: str) -> str:
        process, watts = ranks.each(PROCESS), power(window)
        tokens = over(process.rate("tokens_total", window), process.rate("phase_seconds_total", window))
        by_rank = f"max by (run, rank, UUID) ({cards}\n* on ({PROCESS}) group_left () ({tokens}))"
        return f"sum by (run) ({by_rank}\nand on (UUID) {watts})\n/ on () group_left () (sum({watts}) > 0)"

    watts = power(_WINDOW)
    busy = of_run(f"{from_dcgm('DEV_GPU_UTIL')} / 100", from_nvml("avg_over_time", "gpu_utilization_ratio"))
    memory = of_run(f"{from_dcgm('DEV_FB_USED')} * 2^20", from_nvml("avg_over_time", "gpu_memory_used_bytes"))
    panels = [
        chart(
            "GPU utilisation beside MFU",
            "**GPU utilisation** only says that some kernel was running, even one that waits for the network, so "
            "it can be 100% at any MFU. **Tensor cores active** is closer: far above MFU, they do work that is not "
            "the model's, such as recomputation. That line needs dcgm-exporter.",
            {
                "GPU utilisation": f"avg({busy})",
                "tensor cores active": f"avg({of_run(from_dcgm('PROF_PIPE_TENSOR_ACTIVE'))})",
                "MFU": ranks.smoothed(ranks.mfu),
            },
            unit="percentunit",
            absent=_ABSENT,
            overrides={
                "GPU utilisation": coloured(GREY),
                "tensor cores active": coloured(PURPLE),
                "MFU": coloured(BLUE) | {"custom.fillOpacity": 15},
            },
        ),
        chart(
            "Power per GPU",
            "Power drawn by the run's GPUs. One far below the rest is idle or throttled. A fall in all of them at "
            "full utilisation often means that they are waiting in a collective.",
            {"highest": f"max({watts})", "mean": f"avg({watts})", "lowest": f"min({watts})"},
            unit="watt",
            absent=_ABSENT,
            overrides={"mean": coloured(ORANGE)}
            | {name: coloured(GREY) | {"custom.lineWidth": 1} for name in ("highest", "lowest")},
        ),
        chart(
            "Tokens per joule",
            "Tokens per second of wall time over the GPUs' power, on the GPUs that report it. "
            "Higher is better. The rest of the node's power is left out.",
            {"tokens per joule": tokens_per_joule(_WINDOW)},
            unit="short",
            absent=_ABSENT,
            overrides={"tokens per joule": coloured(GREEN)},
        ),
        chart(
            "GPU memory in use",
            "By all processes on a card, with what torch's allocator has cached and not handed out.",
            {"highest": f"max({memory})", "lowest": f"min({memory})"},
            unit="bytes",
            absent=_ABSENT,
            overrides={"highest": coloured(BLUE), "lowest": coloured(GREY) | {"custom.lineWidth": 1}},
        ),
        chart(
            "Why clocks are held down",
            "The share of time for each reason, on the card that it affects most. A busy card commonly runs at its "
            "**power_cap**. **thermal** and **hardware_slowdown** are faults, and the report names the rank.",
            {reason: throttled(reason) for reason in _REASONS},
            unit="percentunit",
            absent="It needs mfu-meter[nvml]",
            overrides={reason: coloured(colour) for reason, colour in _REASONS.items()},
        ).max(1),
        chart(
            "Clock and tensor utilisation",
            "**clock** is over the clock that the datasheet's peak is for: under a heavy load the power cap holds it "
            "below 100%, and MFU with it. **tensor utilisation** is the work that really ran, by the card's own "
            "counters, on Hopper and later. Far above **HFU**, the meter misses work, or another process has the card.",
            {
                "clock": f"avg({of_run(from_nvml('avg_over_time', 'gpu_clock_ratio'))})",
                "tensor utilisation": f"avg({of_run(from_nvml('avg_over_time', 'gpu_tensor_utilization_ratio'))})",
                "HFU": ranks.smoothed(ranks.hfu),
            },
            unit="percentunit",
            absent="It needs mfu-meter[nvml]",
            overrides={
                "clock": coloured(GREY),
                "tensor utilisation": coloured(PURPLE),
                "HFU": coloured(BLUE),
            },
        ),
    ]
    row = dashboard.Row("GPU telemetry (needs mfu-meter[nvml] or dcgm-exporter)").collapsed(True)
    for panel in panels:
        row.with_panel(panel.span(8))
    return row
