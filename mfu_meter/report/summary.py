"""The short forms of the report: the closing summary, and the status line."""

from mfu_meter.base.quantities import format_percent, format_seconds
from mfu_meter.report import sentences
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job, label_of
from mfu_meter.report.text import hang_lines, headline_lines, wrapped
from mfu_meter.report.verdict import verdict
from mfu_meter.timing import phases

_MOST_LINES = 24  # and a blank one is printed before them
_SMALLEST_SHARE, _MOST_PHASES = 0.01, 4
_GOODPUT_SECONDS = 300  # before which it tells only how long the start took
# The parts that are left out where the summary would be too long, from the first to go.
_DISPENSABLE = (
    "Peak",
    "evidence 3",
    "evidence 2",
    "Time",
    "Tokens",
    "Stages",
    "Left",
    "evidence 1",
    "action 3",
    "Cost",
    "title 3",
    "action 2",
)
_FACTS = ("Stages", "Tokens", "Count", "Peak", "Cost", "Left", "Errors")


def summary_text(job: Job, how_to_see_more: str) -> str:
    """At most 24 lines of 80 columns."""
    facts = dict(sentences.facts(job))
    parts = {
        "run": [*wrapped("mfu_meter: ", job.first.run)[:2], *wrapped("", sentences.overview(job)), ""],
        "speed": [
            *headline_lines(job),
            *wrapped("" if job.sums.timed_calls else "Speed: ", sentences.throughput(job)),
        ],
        "verdict": [*wrapped("", verdict(job) or ""), ""],
        "hang": hang_lines(job, most_groups=1),
        "Time": wrapped("Time    ", _phases(job)),
        **{name: wrapped(f"{name:<8}", facts[name]) for name in _FACTS if name in facts},
        "gap": [""] * bool(findings_of(job)),
    }
    for number, finding in enumerate(findings_of(job), 1):
        parts[f"title {number}"] = wrapped(f"{number}. ", f"{finding.title}{sentences.short_gain(finding)}")
        parts[f"evidence {number}"] = wrapped("   ", finding.evidence)
        parts[f"action {number}"] = wrapped("   Next: ", finding.action)
    last = ["", *wrapped("", f"The whole report: {how_to_see_more}")[:3]]
    for name in _DISPENSABLE:
        if sum(map(len, parts.values())) + len(last) > _MOST_LINES:
            parts.pop(name, None)
    lines = [line for part in parts.values() for line in part][: _MOST_LINES - len(last)]
    return "\n".join(line.rstrip() for line in (*lines, *last))


def status_line(job: Job, address: str | None) -> str:
    """Of the last seconds. Rates are the whole job's, with the other ranks taken to be like this one."""
    rank, left = job.first, job.left
    mfu = rank.reading.recent_mfu
    figures = [
        f"step {job.steps or 0:,}",
        f"MFU {'about ' * (mfu is not None and not job.flops_exact)}{format_percent(mfu)}",
        *sentences.recent_rates(job),
        job.wall_seconds >= _GOODPUT_SECONDS and f"goodput {format_percent(job.totals.goodput)}",
        left and left.seconds and f"{format_seconds(left.seconds)} left",
        (still := rank.stillness) and sentences.stillness(still.seconds),
    ]
    live = f". Live: http://{address}/" if address else "."
    return f"mfu_meter: {', '.join(str(each) for each in figures if each)}{live}"


def _phases(job: Job) -> str:
    names = sorted(job.totals.by_phase, key=job.share, reverse=True)[:_MOST_PHASES]
    labels = {phases.STEP: "steps", phases.OTHER: "other"}
    return ", ".join(
        f"{job.share(name):.0%} {labels.get(name) or label_of(name)}"
        for name in names
        if job.share(name) >= _SMALLEST_SHARE
    )
