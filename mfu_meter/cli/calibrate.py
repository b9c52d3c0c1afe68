"""`calibrate`: measure this machine's best matmul rates and memory bandwidth."""

import argparse

from mfu_meter.base.problems import describe
from mfu_meter.base.quantities import format_percent, format_si, parse_amount
from mfu_meter.cli.arguments import BadInput, typed
from mfu_meter.cli.tables import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="as torch names it, such as cuda:1 (default: the one training would use)"
    )
    parser.add_argument(
        "--seconds", type=typed(parse_amount), default=1.0, help="for each figure (default: 1)"
    )


def main(arguments: argparse.Namespace) -> int:
    import torch

    from mfu_meter.hardware.devices import default_device, describe_device
    from mfu_meter.hardware.measure import best_matmul_rate, best_memory_rate
    from mfu_meter.hardware.precision import DTYPES

    try:
        device = torch.zeros(1, device=arguments.device or default_device()).add_(1).device
        torch.ones(1, device=device).item()
    except Exception as error:
        raise BadInput(
            f"--device {arguments.device} cannot be used ({describe(error)}); try cpu or cuda:0"
        ) from None
    info = describe_device(device)
    card = info.card
    rows, rates = [[info.name, "measured", "datasheet", "share"]], {}
    for precision in DTYPES:
        if device.type == "cpu" and precision in ("fp8", "int8"):  # emulated, and nothing trains in them
            continue
        torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        if rate := best_matmul_rate(device, precision, arguments.seconds):
            rates[precision] = rate
            rows.append(_row(precision, rate, card.peaks.get(precision) if card else None, "FLOP/s"))
    listed_bandwidth = card.memory_bytes_per_second if card else None
    if bandwidth := best_memory_rate(device, arguments.seconds):
        rows.append(_row("memory", bandwidth, listed_bandwidth, "B/s"))
    print_table(rows)
    if card:
        print("\nThe meter uses the datasheet's figures for this device, as published MFUs do.")
    else:
        print("\nThis device is not in the table. To hold runs against these figures, use either of:")
        print("  peak_flops={" + ", ".join(f'"{name}": {rate:.3g}' for name, rate in rates.items()) + "}")
        print("  MFU_METER_PEAK_FLOPS=" + ",".join(f"{name}={rate:.3g}" for name, rate in rates.items()))
        print("A measured peak is below a datasheet's, so MFU against it reads higher than published ones.")
    if bandwidth and not listed_bandwidth:
        print("\nThe table has no memory bandwidth for it. For a ceiling from this figure, use either of:")
        print(f"  memory_bandwidth={bandwidth:.3g}\n  MFU_METER_MEMORY_BANDWIDTH={bandwidth:.3g}")
    return 0


def _row(name: str, measured: float, datasheet: float | None, unit: str) -> list[str]:
    beside = [format_si(datasheet, unit), format_percent(measured / datasheet)] if datasheet else ["-", "-"]
    return [name, format_si(measured, unit), *beside]
