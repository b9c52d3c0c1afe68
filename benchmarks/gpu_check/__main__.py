"""Runs the GPU cases and the whole-run benchmark before a deadline, and writes a page of results."""

import argparse
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_check import page
from benchmarks.gpu_check.cases import FAILED, NOT_RUN, PASSED, Case, CollectionError, collect, run_in_turn
from benchmarks.gpu_check.processes import ROOT, describe_exit, interrupted, is_past, run_python
from benchmarks.gpu_check.wheels import unpack_missing

DOCS_PAGE = Path("docs/gpu-results.md")
# The shares of the deadline by which the first two stages must end, so that hangs there leave time for the third.
EXCLUSIVE_SHARE, BENCHMARK_SHARE = 0.35, 0.6


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description=__doc__)
    add = parser.add_argument
    add("tests", nargs="*", type=Path, help="files, folders or test ids, in place of tests/gpu")
    add("-k", dest="keywords", help="only the cases that match, as in pytest")
    add(
        "--output", type=Path, help=f"where the page goes; a whole run on a GPU writes {DOCS_PAGE} by default"
    )
    add("--deadline", type=float, default=540, metavar="SECONDS", help="for the whole check (%(default)s)")
    add("--case-seconds", type=float, default=120, help="after which a case has hung (%(default)s)")
    add(
        "--benchmark-seconds",
        type=float,
        default=45,
        help="at most, for each model; 0 for none (%(default)s)",
    )
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="cases at a time (%(default)s)")
    add("--wheels", type=Path, default=ROOT / "wheels", help="of packages that this Python may lack")
    return parser.parse_args(arguments)


def output_path(options, device):
    """Only a whole run on a real GPU replaces the page in the docs unasked."""
    is_whole = options.benchmark_seconds and not (options.tests or options.keywords or interrupted.is_set())
    return options.output or (ROOT / DOCS_PAGE if device == "cuda" and is_whole else None)


def run_benchmark(case, seconds, deadline):
    """Its table, as far as it got. The result goes into `case`."""
    if is_past(deadline):
        return ""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as table:
        command = ["-m", "benchmarks.whole_run", seconds]
        status = run_python(command, lambda: is_past(deadline), table, stderr=None)
        case.seconds = time.monotonic() - started
        if status is None:
            case.reason = "the time was up while it ran"
        else:
            case.outcome, case.reason = (FAILED, f"it {describe_exit(status)}") if status else (PASSED, "")
        table.seek(0)
        return table.read()


def main():
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as lent:
        unpack_missing(options.wheels, lent)
        os.environ["PYTHONPATH"] = os.pathsep.join([lent, os.environ.get("PYTHONPATH", "")])
        check(options)


def check(options):
    started = time.monotonic()
    for number in (signal.SIGINT, signal.SIGTERM):  # the page is still written
        signal.signal(number, lambda *_: interrupted.set())

    def deadline(share=1):
        return started + share * options.deadline

    selection = [path.absolute() for path in options.tests] or [ROOT / "tests/gpu"]
    try:
        device, facts, cases = collect([*selection, "-k", options.keywords or ""], deadline())
    except CollectionError as error:
        sys.exit(f"{error}\nNo case was found, so nothing ran. `make gpu-wheels` gathers the dependencies.")
    print(page.TITLES[device], facts["Card"], sep="\nCard: ", file=sys.stderr)

    exclusive, shared = ([case for case in cases if case.exclusive == kind] for kind in (True, False))
    # They compile nothing, and one that hangs holds up all the others, so each gets less time.
    run_in_turn(exclusive, deadline(EXCLUSIVE_SHARE), options.case_seconds / 2)
    table = ""
    if options.benchmark_seconds:
        cases.append(Case("benchmarks/whole_run.py"))
        table = run_benchmark(cases[-1], options.benchmark_seconds, deadline(BENCHMARK_SHARE))
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda case: run_in_turn([case], deadline(), options.case_seconds), shared))
    run_in_turn(exclusive, deadline(), options.case_seconds / 2)  # any that their stage had no time for

    text = page.render(device, facts, cases, table, time.monotonic() - started)
    print(text, end="")
    if output := output_path(options, device):
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    sys.exit(any(case.outcome in (FAILED, NOT_RUN) for case in cases))


if __name__ == "__main__":
    main()
