"""`demo`: train a small GPT for a few seconds, with a live page, and print the summary."""

import argparse
import sys

from mfu_meter.base.quantities import parse_amount
from mfu_meter.cli.arguments import add_meter_flags, meter_flags, typed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    seconds = typed(lambda text: parse_amount(text.removesuffix("s")))
    parser.add_argument("--seconds", type=seconds, default=20.0, help="how long to train (default: 20)")
    add_meter_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    options = meter_flags(arguments)
    sys.argv[0] = "demo"  # which the run is named after
    from mfu_meter.cli.demo.train import train

    train(arguments.seconds, options)
    return 0
