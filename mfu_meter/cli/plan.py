"""`plan`: turn work into hours and money."""

import argparse
import math
from functools import partial
from typing import Any, NamedTuple

from mfu_meter.base.quantities import format_money, format_si, parse_amount, parse_fraction, parse_price
from mfu_meter.cli.arguments import BadInput, one_card, read_job, typed
from mfu_meter.cli.tables import print_table
from mfu_meter.hardware.table import parse_precision
from mfu_meter.report.job import Job

_DEFAULTS = {"count": 1, "precision": "bf16", "mfu": 0.4, "goodput": 1.0}
# About the largest models and data sets. Beyond them, `6,738B` or `1,500T` more likely has a decimal comma.
_MOST_PARAMS, _MOST_TOKENS = 1e12, 1e14


class _Peak(NamedTuple):
    device: str
    flops_per_second: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    amount, share = typed(parse_amount), typed(_positive_share)
    params, tokens = (typed(partial(parse_amount, plausible=most)) for most in (_MOST_PARAMS, _MOST_TOKENS))
    parser.add_argument(
        "run_dir", nargs="?", metavar="RUN_DIR", help="take the work and the defaults from a run"
    )
    parser.add_argument("--flops", type=amount, help="all the work, such as 3.6e20")
    parser.add_argument("--params", type=params, help="such as 7B; the work is 6 x params x tokens")
    parser.add_argument("--tokens", type=tokens, help="such as 1.5T; with RUN_DIR, at its FLOPs per token")
    parser.add_argument("--device", action="append", metavar="NAME", help="repeat it to compare several")
    parser.add_argument("--count", type=typed(_whole), help="devices (default: 1)")
    parser.add_argument("--precision", type=typed(parse_precision), help="default: bf16")
    parser.add_argument("--mfu", type=share, help="default: 40%%")
    parser.add_argument("--goodput", type=share, help="default: 100%%")
    parser.add_argument("--price-per-hour", action="append", metavar="PRICE", help="one for each device")


def main(arguments: argparse.Namespace) -> int:
    job = read_job(arguments.run_dir) if arguments.run_dir else None
    flops, measured = _work(arguments, job), _settings_of(job)
    given = {name: value for name in _DEFAULTS if (value := getattr(arguments, name)) is not None}
    count, precision, mfu, goodput = {**_DEFAULTS, **measured, **given}.values()
    peaks = _peaks(arguments, job, precision)
    own_price = job.totals.price_per_hour if job and not arguments.device else None
    prices = _prices(arguments) or [own_price]
    if len(prices) not in (1, len(peaks)):
        raise BadInput(
            f"there are {len(prices)} prices for {len(peaks)} devices; give one each, in the same order"
        )
    rows = [["device", "peak TFLOP/s", "hours", "days", "device-hours", "cost"]]
    for (name, peak), price in zip(peaks, prices * len(peaks), strict=False):
        device_hours = flops / peak / mfu / goodput / 3600
        if not math.isfinite(device_hours * (price or 1)):
            raise BadInput("that is more work than can be written down; check the exponents")
        times = (device_hours / count, device_hours / count / 24, device_hours)
        cost = "" if price is None else format_money(device_hours * price)
        rows.append([f"{count:,} x {name}", f"{peak / 1e12:,.5g}", *map(_decimal, times), cost])
    print(f"{flops:.4g} FLOPs ({format_si(flops, 'FLOP')}) in {precision}", end=" ")
    print(f"at {100 * mfu:.3g}% MFU and {100 * goodput:.3g}% goodput\n")
    print_table(rows if prices[0] is not None else [row[:-1] for row in rows])
    if "mfu" not in {**measured, **given}:
        print("\nThe MFU is an assumption. Give --mfu, or the folder of a short run.")
    if arguments.params:
        print("\n6 x params x tokens leaves attention out, which matters at long contexts.")
    return 0


def _work(arguments: argparse.Namespace, job: Job | None) -> float:
    if arguments.flops and (arguments.params or arguments.tokens):
        raise BadInput("give the work once: --flops, or --params and --tokens")
    if arguments.flops or (arguments.params and arguments.tokens):
        return float(arguments.flops or 6 * arguments.params * arguments.tokens)
    if job is None or arguments.params:
        raise BadInput("give the work: --flops, or --params and --tokens, or a run's folder")
    kept = job.totals.kept
    if not kept.flops or (arguments.tokens and not kept.tokens):
        raise BadInput(f"{arguments.run_dir} counted no {'tokens' if kept.flops else 'FLOPs'}; give --flops")
    return kept.flops * float(arguments.tokens / kept.tokens if arguments.tokens else 1)


def _settings_of(job: Job | None) -> dict[str, Any]:
    if job is None:
        return {}
    # Time between steps lowers both MFU and goodput. Effective MFU / MFU is a goodput that leaves it to MFU.
    mfu, effective = job.sums.mfu, job.effective_mfu
    goodput = min(effective / mfu, 1) if mfu and effective else job.totals.goodput
    settings = {
        "count": job.first.world_size,
        "precision": job.first.precision,
        "mfu": mfu,
        "goodput": goodput,
    }
    return {name: value for name, value in settings.items() if value}


def _peaks(arguments: argparse.Namespace, job: Job | None, precision: str) -> list[_Peak]:
    if not arguments.device:
        if job is None or job.sums.peak_flops is None or precision != job.first.precision:
            raise BadInput('name a device, as in --device "H100 SXM"')
        return [_Peak(str(job.first.device), job.sums.peak_flops)]
    cards = [one_card(name) for names in arguments.device for name in names.split(",")]
    for card in cards:
        if precision not in card.peaks:
            raise BadInput(f"{card.name} has no {precision} peak; use --precision {' or '.join(card.peaks)}")
    return [_Peak(card.name, card.peaks[precision]) for card in cards]


def _prices(arguments: argparse.Namespace) -> list[float | None]:
    texts = arguments.price_per_hour or []
    if len(texts) == 1 and "," in texts[0] and any("," in names for names in arguments.device or []):
        raise BadInput(
            f"--price-per-hour {texts[0]!r} could be one price or a list, as --device is; write one price "
            "with a decimal point, or repeat the flag for each device"
        )
    try:
        return list(map(typed(parse_price), texts))
    except argparse.ArgumentTypeError as error:
        raise BadInput(f"--price-per-hour {error}") from None


def _decimal(value: float) -> str:
    return f"{value:,.1f}" if value >= 1 else f"{value:.2g}"


def _positive_share(text: str) -> float:
    if not (share := parse_fraction(text)):
        raise ValueError("must be above 0%")
    return share


def _whole(text: str) -> int:
    if not (count := parse_amount(text)).is_integer():
        raise ValueError("is not a whole number")
    return int(count)
