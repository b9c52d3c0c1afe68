"""`explain`: say where the time went in torch profiler traces, and what to try next."""

import argparse
import json
from pathlib import Path
from typing import Any

from mfu_meter.cli.arguments import BadInput, one_card
from mfu_meter.cli.explain_text import explanation_text
from mfu_meter.explain.traces.analysis import analyze
from mfu_meter.explain.traces.as_json import explanation_data
from mfu_meter.explain.traces.events import BadTrace
from mfu_meter.explain.traces.files import read_trace
from mfu_meter.explain.traces.matmuls import Roofline
from mfu_meter.hardware.table import PRECISIONS
from mfu_meter.options import parse_option
from mfu_meter.report.text import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traces", nargs="+", metavar="TRACE", help="one for each rank, plain or gzipped, or a folder of them"
    )
    parser.add_argument("--json", action="store_true", help="versioned JSON, to stdout")
    parser.add_argument("--device", metavar="NAME", help="whose roofline to use (default: the trace's own)")
    parser.add_argument("--peak-flops", metavar="FLOP/S", help="such as 989e12, or bf16=989e12,tf32=495e12")
    parser.add_argument("--memory-bandwidth", metavar="BYTES/S", help="such as 3.35e12")


def main(arguments: argparse.Namespace) -> int:
    card = None if arguments.device is None else one_card(arguments.device)
    given = Roofline(_peaks(arguments), _option(arguments, "memory_bandwidth"))
    analyses = {}
    for path in dict.fromkeys(path for text in arguments.traces for path in _files(text)):
        try:
            analyses[path] = analyze(read_trace(path), card, given)  # so one trace is in memory at a time
        except BadTrace as reason:
            raise BadInput(f"{path} {reason}") from None
    analyses = dict(sorted(analyses.items(), key=lambda item: item[1].rank or 0))
    if arguments.json:
        print(json.dumps(explanation_data(analyses), indent=2))
    else:
        print_report(explanation_text(analyses))
    return 0


def _option(arguments: argparse.Namespace, name: str) -> Any:
    try:
        return parse_option(name, getattr(arguments, name), f"--{name.replace('_', '-')}")
    except ValueError as error:
        raise BadInput(str(error)) from None


def _peaks(arguments: argparse.Namespace) -> dict[str, float]:
    peaks = _option(arguments, "peak_flops") or {}
    if peaks == "measure":
        raise BadInput("--peak-flops needs a number here; `mfu-meter calibrate` measures it on the device")
    return peaks if isinstance(peaks, dict) else dict.fromkeys(PRECISIONS, peaks)


def _files(text: str) -> list[Path]:
    if not text.strip():
        raise BadInput(f"{text!r} is not a file; give a trace, or a folder of them")
    try:
        path = Path(text).expanduser()
        if not path.is_dir():
            return [path]
        files = (each for each in path.iterdir() if each.is_file() and not each.name.startswith("."))
        found = sorted(each for each in files if each.suffix.lower() in (".json", ".gz"))
    except (OSError, RuntimeError) as error:  # RuntimeError is for a `~user` that does not exist
        raise BadInput(f"{text} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not found:
        raise BadInput(f"{text} holds no .json or .gz file; give the folder that the traces are in")
    return found
