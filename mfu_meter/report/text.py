"""The report as text of at most 80 columns."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from mfu_meter.base.quantities import format_percent, format_seconds
from mfu_meter.base.text import printable
from mfu_meter.report import sentences
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from mfu_meter.run_dir.rank_files import LeftOut
from mfu_meter.snapshot import Details

WIDTH = 80
# With its sign, its three figures and the gaps, a row of the waterfall then fits in WIDTH.
_LABEL_COLUMNS = _BAR_COLUMNS = 21
_SMALLEST_SHARE = 0.00005  # a smaller loss would print as 0.00%


def report_text(ranks: Sequence[Details], left_out: Sequence[LeftOut] = ()) -> str:
    """For a meter, whose own figures are the first of `ranks`."""
    return job_text(Job(ranks, left_out, is_from_rank=True))


def job_text(job: Job) -> str:
    lines = [*wrapped("mfu_meter: ", job.first.run), *wrapped("", sentences.overview(job)), ""]
    lines += [
        "   ".join(f"{name} {figure}" for name, figure in sentences.headline(job)),
        "",
        *_waterfall(job),
        "",
    ]
    for name, text in sentences.facts(job):
        lines += wrapped(f"{name:<7}", text)
    for number, finding in enumerate(findings_of(job), 1):
        lines += ["", *wrapped(f"{number}. ", finding.title)]
        lines += wrapped("   ", f"{finding.evidence} {sentences.gain(job, finding)}")
        lines += wrapped("   Next: ", finding.action)
    return "\n".join(line.rstrip() for line in lines)


def print_report(report: str) -> None:
    """In colour on a terminal. Where stdout is not Unicode, bars are `#` and what it lacks is `?`."""
    console = Console(force_jupyter=False)
    if console.options.ascii_only:
        report = report.replace("█", "#").encode(console.encoding, "replace").decode(console.encoding)
    text = Text(f"\n{report}")
    for pattern, style in (
        (r"(?m)^(mfu_meter: |MFU |\d\. |Where ).*", "bold"),
        (r"█+|INEXACT", "yellow"),
        (r"(?m)^= .*", "bold green"),
        (r"(?m)^(Speed|Count|Peak|Cost|Errors|Unused)  ?|   Next:", "cyan"),
    ):
        text.highlight_regex(pattern, style)
    with console.capture() as captured:  # left to write by itself, rich exits the program on a broken pipe
        console.print(text, soft_wrap=True)
    print(captured.get(), end="", flush=True)


def wrapped(lead: str, text: str) -> list[str]:
    lines = Text(printable(text)).wrap(Console(width=WIDTH), WIDTH - len(lead))
    return [f"{' ' * len(lead) if index else lead}{line.plain}" for index, line in enumerate(lines)]


def _waterfall(job: Job) -> list[str]:
    *losses, result = job.waterfall
    whole = "the peak" if result.cause == "effective_mfu" else "wall time"
    unit = "cost" if job.is_priced else "device-hours"
    lines = [f"{f'Where {whole} went':<{_LABEL_COLUMNS + 2}}{'share':>8}{'time':>11}{unit:>14}"]
    left = 1.0
    for part in (*(part for part in losses if abs(part.share) >= _SMALLEST_SHARE), result):
        left = 0 if part is result else left - part.share
        start, width = (round(min(max(share, 0), 1) * _BAR_COLUMNS) for share in (left, part.share))
        label = printable(part.label)
        label = (
            set_cell_size(label, _LABEL_COLUMNS - 3) + "..."
            if cell_len(label) > _LABEL_COLUMNS
            else set_cell_size(label, _LABEL_COLUMNS)
        )
        sign = "=" if part is result else "-"
        figures = f"{format_percent(part.share):>8}{format_seconds(part.spend.seconds):>11}"
        row = f"{sign} {label}{figures}{sentences.spent(job, part.spend):>14}  {' ' * start}{'█' * width}"
        lines.append(set_cell_size(row, WIDTH))
    return lines
