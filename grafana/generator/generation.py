"""The row for rollouts and inference. A run that only trains exports none of its series."""

from grafana_foundation_sdk.builders import bargauge, dashboard, stat, timeseries

from grafana.generator.panels import BLUE, GREEN, GREY, LATELY, ORANGE, PURPLE, bars, chart, coloured, number
from grafana.generator.queries import RANGE, Ranks, over

# Each kind's legend and colour, by its label.
_WORKING = {
    "train": ("training", GREEN),
    "prefill": ("prefill", BLUE),
    "decode": ("decode", PURPLE),
    "forward": ("other passes", GREY),
}
_KINDS = _WORKING | {"rollout_wait": ("waiting", ORANGE)}
_COLOURS = {legend: coloured(colour) for legend, colour in _KINDS.values()}
_NO_GENERATION = "No generation"


def generation_row(ranks: Ranks) -> dashboard.Row:
    row = dashboard.Row("Generation, rollouts and inference").collapsed(True)
    for figure, span in zip((*_speeds(ranks), *_totals(ranks)), (5, 5, 5, 4, 5), strict=True):
        row.with_panel(figure.span(span))
    for panel in (_time(ranks), _mfu(ranks), _mbu(ranks)):
        row.with_panel(panel.span(8))
    return row


def _speeds(ranks: Ranks) -> list[stat.Panel]:
    rank = ranks.each("run, rank")

    def through(kind: str) -> str:
        return ranks.of_all_devices(
            ranks.lately(lambda window: rank.of_kinds("kind_tokens_total", window, f'kind="{kind}"'))
        )

    def generated(window: str) -> str:
        return rank.ratio("generated_tokens_total", "kind_seconds_total", window)

    speeds = {
        "Prefill tokens/s": ("Prompt tokens, padding included, per second of prefill.", through("prefill")),
        "Decode tokens/s": (
            "Tokens through the model per second of decoding. Each beam counts, and so does the padding after a "
            "sequence has ended.",
            through("decode"),
        ),
        "Generated tokens/s": (
            "Tokens that generation produced, per second of all kinds of work, training and waiting included.",
            ranks.of_all_devices(ranks.lately(generated)),
        ),
    }
    return [
        number(
            title,
            f"{about} It is summed over the chosen ranks. {LATELY}",
            query,
            unit="short",
            caption="{{over}}",
            absent=_NO_GENERATION,
        )
        for title, (about, query) in speeds.items()
    ]


def _totals(ranks: Ranks) -> list[stat.Panel]:
    tokens = ranks.total("run_generated_tokens")
    return [
        number(
            "Tokens generated",
            "Over the whole run, on the chosen ranks. Prompts, padding, what a restart lost and a separate "
            "server's tokens are left out.",
            tokens,
            unit="short",
            caption="whole run",
            absent=_NO_GENERATION,
        ),
        number(
            "Cost per million generated tokens",
            "The whole run's cost over its generated tokens. Training, waiting and startup are part of that cost.",
            over(f"1e6 * {ranks.total('run_cost')}", tokens),
            unit="currencyUSD",
            decimals=2,
            caption="whole run",
            absent="No price or no generation",
        ),
    ]


def _time(ranks: Ranks) -> bargauge.Panel:
    whole = ranks.rate("kind_seconds_total", RANGE)
    return bars(
        "Time by kind",
        "Each kind's share of the time spent on work, over the selected range. **waiting** is the rest of a "
        "rollout: environments, rewards or a separate server. A wait counts once it has ended.",
        {
            legend: over(ranks.rate("kind_seconds_total", RANGE, f'kind="{kind}"'), whole)
            for kind, (legend, _) in _KINDS.items()
        },
        unit="percentunit",
        absent="No rollouts or inference",
        overrides=_COLOURS,
    ).max(1)


def _mfu(ranks: Ranks) -> timeseries.Panel:
    return chart(
        "MFU by kind",
        "Each kind's model FLOPs over its own time x peak. **decode** is far below the others, since each token "
        "reads all the weights: judge it by its MBU. A kind has a line only while it runs.",
        _by_kind(ranks, "kind_ideal_seconds_total"),
        unit="percentunit",
        absent="No rollouts or inference with a known peak",
        overrides=_COLOURS,
    )


def _mbu(ranks: Ranks) -> timeseries.Panel:
    return chart(
        "MBU by kind",
        "The bytes that each kind's matmuls, convolutions and attention must move, over its own time x bandwidth. "
        "In **decode** those are the weights and the cache. Near 100%, use a larger batch or smaller weights. If "
        "MFU is low too, the device is waiting for the host.",
        _by_kind(ranks, "kind_streaming_seconds_total"),
        unit="percentunit",
        absent="No rollouts or inference with a known peak and bandwidth",
        overrides=_COLOURS,
    )


def _by_kind(ranks: Ranks, name: str) -> dict[str, str]:
    def line(kind: str) -> str:
        return ranks.smoothed(lambda window: ranks.of_kinds(name, window, f'kind="{kind}"'))

    return {legend: line(kind) for kind, (legend, _) in _WORKING.items()}
