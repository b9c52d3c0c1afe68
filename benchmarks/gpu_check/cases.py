"""Finds the cases, and runs them so that one that crashes, hangs or breaks CUDA costs no other its result."""

import json
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu_check.processes import describe_exit, is_past, run_python

PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "failed", "skipped", "not run"


@dataclass
class Case:
    """A test and its result so far. Only the thread that runs it changes it."""

    node: str  # pytest's id, relative to `root`
    root: str = ""
    exclusive: bool = False
    outcome: str = NOT_RUN
    reason: str = "the time was up before its turn"
    seconds: float = 0
    figures: dict[str, str] = field(default_factory=dict)


class CollectionError(Exception):
    """Pytest could not list the cases. The message is its output."""


@dataclass
class PytestRun:
    status: int | None  # None if it was killed
    events: list[dict]
    output: str


def collect(selection, deadline):
    """The device, facts about the machine, and the cases. A file that could not be imported is a finished case."""
    run = _pytest(["--collect-only", *selection], deadline, silence_seconds=deadline - time.monotonic())
    machine, cases = None, []
    for event in run.events:
        if event["event"] == "machine":
            machine = event
        elif event["event"] == "case":
            cases.append(Case(event["node"], event["root"], event["exclusive"]))
        else:
            cases.append(Case(event["node"], outcome=event["outcome"], reason=event["reason"]))
    if machine is None or not cases:
        raise CollectionError(run.output)
    if any(case.outcome == FAILED for case in cases):
        print(run.output, file=sys.stderr)
    return machine["device"], machine["facts"], cases


def run_in_turn(cases, deadline, case_seconds):
    """Runs them in one process, and after any failure goes on in a new one, with a new CUDA context."""
    while (waiting := [case for case in cases if case.outcome == NOT_RUN]) and not is_past(deadline):
        arguments = [f"{case.root}/{case.node}" for case in waiting]
        stacks_before_the_kill = f"faulthandler_timeout={0.9 * case_seconds}"
        run = _pytest(["--exitfirst", "-o", stacks_before_the_kill, *arguments], deadline, case_seconds)
        _take_results(waiting, run.events)
        outcomes = {case.outcome for case in waiting}
        if FAILED not in outcomes and (run.status != 0 or NOT_RUN in outcomes):
            _blame(waiting, run, deadline, case_seconds)
        lines = [f"{case.outcome}: {case.node}\n" for case in waiting if case.outcome != NOT_RUN]
        sys.stderr.write((run.output if run.status != 0 else "") + "".join(lines))


def _take_results(cases, events):
    by_node = {case.node: case for case in cases}
    for event in events:
        if (case := by_node.get(event["node"])) and event["event"] != "uncollected":
            case.seconds += event["seconds"]
            case.figures |= event["figures"]
            if case.outcome != FAILED and (event["outcome"] != PASSED or event["event"] == "call"):
                case.outcome, case.reason = event["outcome"], event["reason"]


def _blame(cases, run, deadline, case_seconds):
    """The process ended badly, and no case reported a failure: the open case did it, or else the last."""
    ended = {event["node"] for event in run.events if event["event"] == "teardown"}
    case = next((case for case in cases if case.node not in ended), cases[-1])
    if run.status is None and is_past(deadline):
        case.outcome, case.reason = NOT_RUN, "the time was up while it ran"
        return
    happened = f"hung for {case_seconds:g} s" if run.status is None else describe_exit(run.status)
    case.outcome, case.reason = FAILED, f"its process {happened}{' after the test' * (case.node in ended)}"


def _pytest(arguments, deadline, silence_seconds):
    """It is killed at the deadline, or once it has reported nothing for `silence_seconds`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        events, log = Path(name, "events"), Path(name, "log")
        events.touch()

        def is_overdue():
            return is_past(deadline) or time.time() - events.stat().st_mtime > silence_seconds

        command = ["-m", "pytest", "-p", "benchmarks.gpu_check.plugin", f"--events={events}"]
        command += ["-p", "no:cacheprovider", f"--basetemp={name}/tmp"]
        command += ["-q", "--tb=short", "--disable-warnings", "--log-level=WARNING"]
        with log.open("w") as output:
            status = run_python([*command, *arguments], is_overdue, output)
        whole_lines = events.read_text(encoding="utf-8").split("\n")[:-1]
        return PytestRun(status, [json.loads(line) for line in whole_lines], log.read_text(errors="replace"))
