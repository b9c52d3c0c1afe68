"""`report`: say where a run's time and money went, and what to fix first; or list many runs."""

import argparse
import json
import math
import sys
from pathlib import Path

from mfu_meter.base.quantities import parse_fraction
from mfu_meter.base.text import printable
from mfu_meter.cli.arguments import BadInput, read_job, typed
from mfu_meter.cli.run_folders import runs_under
from mfu_meter.cli.tables import print_table
from mfu_meter.goodput.status import FAILED, HUNG, SILENT
from mfu_meter.report.as_json import report_data, runs_data
from mfu_meter.report.job import Job
from mfu_meter.report.runs import Runs
from mfu_meter.report.text import job_text, print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir",
        nargs="?",
        metavar="RUN_DIR",
        help="of a finished, live or crashed run, or a folder of many",
    )
    parser.add_argument(
        "--all", action="store_true", help="list the runs, also the earlier ones in a run's own folder"
    )
    for flag, about in (("--json", "versioned JSON"), ("--html", "one self-contained page")):
        parser.add_argument(flag, nargs="?", const="-", metavar="FILE", help=f"{about}, to FILE or to stdout")
    parser.add_argument(
        "--min-mfu",
        type=typed(parse_fraction),
        metavar="SHARE",
        help="exit with 1 if MFU is below this, such as 35%%, or if the run has crashed",
    )


def main(arguments: argparse.Namespace) -> int:
    for flag in ("json", "html"):  # in `report --json DIR`, the flag has taken the folder for its file
        if arguments.run_dir is None and getattr(arguments, flag) not in (None, "-"):
            arguments.run_dir = getattr(arguments, flag)
            setattr(arguments, flag, "-")
    if arguments.run_dir is None:
        raise BadInput("report needs the run's folder, as in: mfu-meter report RUN_DIR")
    listed = runs_under(arguments.run_dir, even_of_a_run=arguments.all)
    runs = Runs(listed) if len(listed) > 1 or (listed and arguments.all) else None
    # With many runs, --json and --html still hold the latest one's report, which programs rely on.
    job = runs.latest if runs else listed[0].job if listed else read_job(arguments.run_dir)
    if arguments.json == arguments.html == "-":
        raise BadInput("--json and --html cannot both go to stdout; give one of them a FILE")
    if arguments.json:
        _write(arguments.json, json.dumps(report_data(job) | (runs_data(runs) if runs else {}), indent=2))
    if arguments.html:
        from mfu_meter.report.html import report_html  # here, so that no other command imports jinja2

        _write(arguments.html, report_html(job, runs).encode("ascii", "xmlcharrefreplace").decode())
    if "-" not in (arguments.json, arguments.html):
        _print_runs(runs) if runs else print_report(job_text(job))
    if arguments.min_mfu is not None and (failure := _failure(job, arguments.min_mfu)):
        print(f"mfu-meter: {failure}", file=sys.stderr)
        return 1
    return 0


def _failure(job: Job, least: float) -> str | None:
    if job.status in (FAILED, SILENT, HUNG):
        return f"the run's status is {job.status}, so it does not pass --min-mfu"
    if (mfu := job.sums.mfu) is None:
        return "the run's MFU is unknown, so it does not pass --min-mfu"
    is_below = mfu < least and not math.isclose(mfu, least)
    return f"MFU is {100 * mfu:.4g}%, below --min-mfu {100 * least:g}%" if is_below else None


def _print_runs(runs: Runs) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"

    def shown(text: str) -> str:
        return printable(text).encode(encoding, "replace").decode(encoding)

    print_table([list(map(shown, row)) for row in runs.table], text_columns=runs.table[0].index("status") + 1)
    print("", *map(shown, runs.notes), "For one run's report, give its folder.", sep="\n")


def _write(target: str, text: str) -> None:
    if target == "-":
        return print(text)
    try:
        Path(target).write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{target} cannot be written: {error.strerror}") from None
    return None
