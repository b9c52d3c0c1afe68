"""`peaks`: show a device's dense peaks and memory bandwidth, or those of all devices."""

import argparse
from collections.abc import Sequence

from mfu_meter.cli.arguments import one_card
from mfu_meter.cli.tables import print_table
from mfu_meter.hardware.table import PRECISIONS, Card, cards, search_cards


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="*", metavar="NAME", help="without one, this machine's device, or the table"
    )
    parser.add_argument("--all", action="store_true", help="the whole table, on any machine")


def main(arguments: argparse.Namespace) -> int:
    if name := " ".join(arguments.name):
        _print_cards(search_cards(name) or [one_card(name)])
    elif arguments.all:
        _print_cards(cards())
    else:
        from mfu_meter.hardware.devices import default_device, describe_device

        info = describe_device(default_device())
        card = info.card
        _print_cards([card] if card else cards())
        hint = "" if card else f", which {info.why_no_card}. `mfu-meter calibrate` measures it"
        print(f"\nThis machine trains on {info.name}{hint}.")
    return 0


def _print_cards(found: Sequence[Card]) -> None:
    rows = [["dense TFLOP/s", *PRECISIONS, "GB/s"]]
    for card in found:
        peaks = (f"{card.peaks[name] / 1e12:g}" if name in card.peaks else "-" for name in PRECISIONS)
        bandwidth = f"{card.memory_bytes_per_second / 1e9:g}" if card.memory_bytes_per_second else "-"
        rows.append([card.name + "*" * card.derived, *peaks, bandwidth])
    print_table(rows)
    if any(card.derived for card in found):
        print("\n* derived from a sibling part")
    if len(found) == 1:
        print(f"\nSources: {found[0].sources}")
