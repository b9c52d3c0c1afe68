"""The panels for the time and money that a run still needs."""

from grafana_foundation_sdk.builders import stat

from grafana.generator.panels import number
from grafana.generator.queries import PROCESS, Ranks

_HOW = "It needs `total_steps`, or a Trainer that knows its own."


def remaining_panels(ranks: Ranks) -> list[stat.Panel]:
    def while_live(name: str) -> str:
        """A rank that is both scraped and pushed counts once."""
        return f"max by (run, rank) ({ranks.series(name)}\nand on ({PROCESS}) {ranks.live()})"

    panels = [
        number(
            "Time left",
            "The optimizer steps still to come, at the pace since this process began, with its evaluation and "
            f"checkpoints. It is the slowest rank's. {_HOW}",
            f"max by (run) ({while_live('run_remaining_seconds')})",
            unit="s",
            caption="at the pace so far",
            absent="Not running, or no total",
        ),
        number(
            "Cost left",
            f"That time x `price_per_hour`, for the chosen ranks. {_HOW}",
            f"sum by (run) ({while_live('run_remaining_cost')})",
            unit="currencyUSD",
            decimals=2,
            caption="at the pace so far",
            absent="Not running, or no total or price",
        ),
    ]
    return [panel.span(12) for panel in panels]
