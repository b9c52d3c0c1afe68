"""`report`: say where a run's time and money went, and what to fix first."""

import argparse
import json
from pathlib import Path

from mfu_meter.cli.arguments import BadInput, read_job
from mfu_meter.report.as_json import report_data
from mfu_meter.report.text import job_text, print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", nargs="?", metavar="RUN_DIR", help="of a finished, live or crashed run")
    for flag, about in (("--json", "versioned JSON"), ("--html", "one self-contained page")):
        parser.add_argument(flag, nargs="?", const="-", metavar="FILE", help=f"{about}, to FILE or to stdout")


def main(arguments: argparse.Namespace) -> int:
    for flag in ("json", "html"):  # in `report --json DIR`, the flag has taken the folder for its file
        if arguments.run_dir is None and getattr(arguments, flag) not in (None, "-"):
            arguments.run_dir = getattr(arguments, flag)
            setattr(arguments, flag, "-")
    if arguments.run_dir is None:
        raise BadInput("report needs the run's folder, as in: mfu-meter report RUN_DIR")
    job = read_job(arguments.run_dir)
    if arguments.json == arguments.html == "-":
        raise BadInput("--json and --html cannot both go to stdout; give one of them a FILE")
    if arguments.json:
        _write(arguments.json, json.dumps(report_data(job), indent=2))
    if arguments.html:
        from mfu_meter.report.html import report_html  # here, so that no other command imports jinja2

        _write(arguments.html, report_html(job).encode("ascii", "xmlcharrefreplace").decode())
    if "-" not in (arguments.json, arguments.html):
        print_report(job_text(job))
    return 0


def _write(target: str, text: str) -> None:
    if target == "-":
        return print(text)
    try:
        Path(target).write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{target} cannot be written: {error.strerror}") from None
    return None
