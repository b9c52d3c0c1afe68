"""The row for two losses that MFU does not tell apart from work: padding, and a pipeline's bubbles."""

from grafana_foundation_sdk.builders import dashboard

from grafana.generator.panels import BLUE, GREEN, GREY, ORANGE, chart, coloured
from grafana.generator.queries import PROCESS, Ranks


def padding_and_pipeline_row(ranks: Ranks) -> dashboard.Row:
    def unpadded(window: str) -> str:
        return ranks.tokens_per_second(window, "unpadded_tokens_total")

    def bubble(aggregate: str) -> str:
        return f"{aggregate} by (run) ({ranks.series('pipeline_bubble_ratio')}\nand on ({PROCESS}) {ranks.live()})"

    panels = [
        chart(
            "Tokens/s with and without padding",
            "MFU counts padding as work, so the gap between these lines is what packing could win. The lower one "
            "needs batches that have an attention mask, or that are flattened.",
            {
                "all tokens": ranks.of_all_devices(ranks.smoothed(ranks.tokens_per_second)),
                "without padding": ranks.of_all_devices(ranks.smoothed(unpadded)),
            },
            unit="short",
            absent="No tokens",
            overrides={"all tokens": coloured(GREY), "without padding": coloured(GREEN)},
        ),
        chart(
            "Pipeline bubble",
            "The share of step time in which a rank's stages had nothing to compute, since its process began. More "
            "micro-batches lower the **busiest rank**'s. If that is far below the **mean**, it holds a slow stage.",
            {"idlest rank": bubble("max"), "mean": bubble("avg"), "busiest rank": bubble("min")},
            unit="percentunit",
            absent="No pipeline",
            overrides={
                "idlest rank": coloured(GREY),
                "mean": coloured(ORANGE),
                "busiest rank": coloured(BLUE),
            },
        ),
    ]
    row = dashboard.Row("Padding and pipelines").collapsed(True)
    for panel in panels:
        row.with_panel(panel.span(12))
    return row
