"""`compare`: show what changed between two runs, and fail on a real drop in useful work a second."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from mfu_meter.base.quantities import format_money, format_percent, format_seconds, format_si, parse_fraction
from mfu_meter.base.text import printable
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.cli.arguments import BadInput, read_job, typed
from mfu_meter.cli.tables import print_table
from mfu_meter.goodput.status import ENDED, FINISHED
from mfu_meter.report.changed_modules import ModuleChange, changed_modules
from mfu_meter.report.compare import INCONCLUSIVE, PASS, REGRESSION, Comparison, Incomparable, compare
from mfu_meter.report.job import label_of
from mfu_meter.report.kinds import LABELS
from mfu_meter.report.saved import SavedReport, report_of, saved_report
from mfu_meter.timing.step import DECODE, PREFILL, TRAIN
from mfu_meter.timing.sums import ratio

_SMALLEST_SHARE_CHANGE = 0.005  # half a point; a row for each smaller change would bury the real ones
_LARGEST_REPORT_BYTES = 10**9  # each rank adds about 10 kB
_EXIT_STATUS = {PASS: 0, REGRESSION: 1, INCONCLUSIVE: 2}
_HEADINGS = {PASS: "No regression", REGRESSION: "REGRESSION", INCONCLUSIVE: "Inconclusive"}


class _Figure(NamedTuple):
    value: float | None
    show: Callable[[float], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="the baseline: a run_dir, or a file from `report --json`")
    parser.add_argument("after", metavar="B", help="the new run, likewise")
    parser.add_argument(
        "--max-mfu-drop",
        type=typed(parse_fraction),
        default=0.1,
        metavar="SHARE",
        help="exit with 1 if useful work a second fell by more than this share of A's (default: 10%%)",
    )
    parser.add_argument("--json", action="store_true", help="print the outcome and the figures as JSON")


def main(arguments: argparse.Namespace) -> int:
    before, after = runs = _read(arguments.before), _read(arguments.after)
    try:
        result = compare(before, after, arguments.max_mfu_drop)
    except Incomparable as error:
        if not arguments.json:
            raise BadInput(str(error)) from None
        result = Comparison(INCONCLUSIVE, str(error), arguments.max_mfu_drop)
    if arguments.json:
        data = {"format": "mfu_meter.comparison", "version": 1, **asdict(result), "notes": list(_notes(runs))}
        print(json.dumps(data | {"a": asdict(before), "b": asdict(after)}, indent=2))
        return _EXIT_STATUS[result.outcome]
    print_table(list(_rows(runs)))
    if changes := changed_modules(before, after):
        print()
        print_table([["modules that changed", "A", "B", "time", "FLOPs"], *map(_module_row, changes)])
    print("", *map(printable, (*_notes(runs), f"{_HEADINGS[result.outcome]}: {result.reason}")), sep="\n")
    return _EXIT_STATUS[result.outcome]


def _read(text: str) -> SavedReport:
    try:
        path = Path(text).expanduser()
        if path.name != "ledger.json" and path.exists() and not path.is_dir():  # so also a pipe
            if path.stat().st_size > _LARGEST_REPORT_BYTES:
                raise BadInput(f"{text} is over 1 GB, and so is no file from `mfu-meter report --json`")
            return saved_report(path.read_bytes())
    except Unreadable as reason:
        raise BadInput(
            f"{text} {reason}; give a run's folder, or a file from `mfu-meter report --json`"
        ) from None
    except OSError as error:
        raise BadInput(f"{text} cannot be read: {error.strerror}") from None
    except RuntimeError:  # a `~user` that does not exist, which `read_job` explains
        pass
    try:
        return report_of(read_job(text))
    except Unreadable as reason:
        raise BadInput(f"{text} {reason}") from None


def _rows(runs: Sequence[SavedReport]) -> Iterator[list[str]]:
    yield ["run", *(run.run for run in runs), "change"]
    yield ["status", *(run.status for run in runs), ""]
    yield ["devices", *(f"{run.world_size} x {run.device}" for run in runs), ""]
    yield ["precision", *(str(run.precision) for run in runs), ""]
    has_masks = any(run.unpadded_tokens is not None for run in runs)
    # Overall MFU also moves with the mix of the kinds, such as when answers get longer. Each kind's own does not.
    kinds = [name for name in LABELS if any(name in run.by_kind for run in runs)]
    kinds = kinds if any(run.has_rollouts for run in runs) else []
    before, after = (_figures(run, has_masks, kinds) for run in runs)
    for name, (old, show) in before.items():
        if (new := after[name].value) or old:
            yield [
                name,
                *("unknown" if each is None else show(each) for each in (old, new)),
                _relative(old, new),
            ]
    losses = [
        {label_of(part.cause): float(part.share) for part in run.waterfall[:-1]}
        | {LABELS[name]: run.share_of_kind(name) for name in kinds}
        for run in runs
    ]
    for label in losses[0] | losses[1]:
        old, new = (shares.get(label, 0) for shares in losses)
        if abs(new - old) >= _SMALLEST_SHARE_CHANGE:
            yield [
                f"share of {label}",
                format_percent(old),
                format_percent(new),
                f"{100 * (new - old):+.1f} points",
            ]


def _figures(run: SavedReport, has_masks: bool, kinds: Sequence[str]) -> dict[str, _Figure]:
    decode, steps = run.kind(DECODE), (run.steps or 0) * (run.reporting_ranks or run.world_size)
    shares = {
        "bf16 MFU": run.bf16_mfu,
        "MFU": run.mfu,
        "compute MFU": run.compute_mfu,
        "HFU": run.hfu,
        "ceiling MFU": run.ceiling_mfu,
        "MBU": run.mbu,
        "goodput": run.goodput,
        "effective MFU": run.effective_mfu,
        "pipeline bubble": run.pipeline_bubble,
    }
    for name in kinds:
        shares |= {f"{LABELS[name]} MFU": run.kind(name).mfu, f"{LABELS[name]} MBU": run.kind(name).mbu}
    amounts = {
        "samples/s": run.samples_per_second,
        "tokens/s": run.tokens_per_second,
        "unpadded tokens/s": run.real_tokens_per_second if has_masks else None,
        "prefill tokens/s": run.tokens_per_second_by_kind.get(PREFILL),
        "decode tokens/s": run.tokens_per_second_by_kind.get(DECODE),
        "decode batch": ratio(decode.tokens or 0, decode.calls),
        "FLOP/s per device": run.flops_per_second,
        "FLOPs a step": ratio(run.model_flops or 0, steps) or None,
    }
    costs = {
        "cost per million tokens": run.cost_per_million_tokens,
        "cost per million generated": run.cost_per_million_generated_tokens,
        "cost per exaFLOP": run.cost_per_exaflop,
    }
    groups = (amounts, format_si), ({"train time a step": run.step_seconds}, format_seconds)
    return {
        name: _Figure(value, show)
        for group, show in (*groups, (shares, format_percent), (costs, format_money))
        for name, value in group.items()
    }


def _notes(runs: Sequence[SavedReport]) -> Iterator[str]:
    before, after = runs
    if before.status not in (FINISHED, ENDED):
        yield f"A did not finish: its status is {before.status}."
    if before.by_kind and after.by_kind and before.by_kind.keys() != after.by_kind.keys():
        old, new = (", ".join(LABELS.get(name, name) for name in run.by_kind) for run in runs)
        yield f"The runs do different kinds of work. A: {old}. B: {new}."
    for name, run in zip("AB", runs, strict=True):
        if run.unpadded_tokens is run.padding_share is None and any(each.unpadded_share < 1 for each in runs):
            yield f"{name} showed no masks, so it is taken to have no padding."
    if any(run.has_rollouts and TRAIN in run.by_kind for run in runs):
        yield "A step's FLOPs and train time include its share of the rollouts."
    if not (before.flops_exact and after.flops_exact):
        yield "A run's FLOP count is inexact, and so are the figures that follow from it."


def _module_row(change: ModuleChange) -> list[str]:
    rows = [line.row if line else None for line in (change.before, change.after)]
    times = [row.seconds if row else None for row in rows]
    flops = [row.model_flops if row else None for row in rows]
    cells = ("-" if seconds is None else format_seconds(seconds) for seconds in times)
    return [change.label, *cells, _relative(*times), _relative(*flops)]


def _relative(old: float | None, new: float | None) -> str:
    return f"{new / old - 1:+.1%}" if old and new else ""
