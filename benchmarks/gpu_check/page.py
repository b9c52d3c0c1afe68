"""The page of results, in Markdown."""

import re
import socket
from collections import Counter
from datetime import date
from pathlib import PurePath

from benchmarks.gpu_check.cases import FAILED, NOT_RUN, PASSED, SKIPPED

TITLES = {
    "cuda": "GPU check results",
    "simulated": "Rehearsal of the GPU check on the simulated card",
    "cpu": "CPU rehearsal of the GPU check",
}
_LONGEST_REASON = 300
_FOLDERS_OF_AN_ABSOLUTE_PATH = re.compile(r"(?<![\w./)\]])/(?:[\w.+@-]+/)+")


def render(device, facts, cases, benchmark_table, seconds):
    counts = Counter(case.outcome for case in cases)
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in (PASSED, FAILED, SKIPPED, NOT_RUN))
    lines = [f"# {TITLES[device]}", ""]
    if device != "cuda":
        lines += ["**No GPU was found. Nothing here was run on one.**", ""]
    lines += [f"`make gpu-check` on {date.today()}, in {seconds:.0f} s: {totals}.", ""]
    lines += ["| Part | Found |", "|---|---|", *(_row(name, fact) for name, fact in facts.items()), ""]
    lines += [
        "## Cases",
        "",
        '"Against unmetered" is the largest difference from a run without the meter in any loss, weight or gradient,',
        "as a share of that tensor's largest value.",
        "",
        "| Case | Result | Seconds | Figures, or the reason |",
        "|---|---|---:|---|",
        *map(_case_row, cases),
    ]
    if benchmark_table:
        lines += [
            "",
            "## Overhead",
            "",
            "From `python -m benchmarks.whole_run`. Each figure is the median of the extra time over a stretch with no",
            "callback, with its 95% interval. A scrape's is over a metered stretch.",
            "",
            benchmark_table.strip(),
        ]
    return "\n".join(lines) + "\n"


def _case_row(case):
    file, _, test = case.node.partition("::")
    name = f"`{PurePath(file).stem.removeprefix('test_')}`"
    if test:
        name += f": `{test.removeprefix('test_')}`"
    figures = "; ".join(f"{figure} {value}" for figure, value in case.figures.items())
    notes = [_anonymous(case.reason)[:_LONGEST_REASON], _anonymous(figures)]
    result = case.outcome if case.outcome in (PASSED, SKIPPED) else f"**{case.outcome}**"
    return _row(name, result, f"{case.seconds:.1f}" if case.seconds else "", "; ".join(filter(None, notes)))


def _anonymous(text):
    """Without this machine's name and folders, since the page is published."""
    text = _FOLDERS_OF_AN_ABSOLUTE_PATH.sub("", text)
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", text)


def _row(*cells):
    escaped = (re.sub(r"[|<]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
    return f"| {' | '.join(escaped)} |"
