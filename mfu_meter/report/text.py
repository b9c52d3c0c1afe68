"""The report as text of at most 80 columns."""

from os.path import commonprefix

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from mfu_meter.base.quantities import format_percent, format_seconds
from mfu_meter.base.text import printable
from mfu_meter.report import sentences
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job, Part
from mfu_meter.report.rest_of_step import parts_of_rest
from mfu_meter.report.verdict import verdict

WIDTH = 80
# With its sign, its three figures and the gaps, a row of the waterfall then fits in WIDTH.
_LABEL_COLUMNS = _BAR_COLUMNS = 21
_MOST_MODULES = 4  # so that the report stays about one screen; the HTML report has them all
_MODULE_COLUMNS = 46
_SMALLEST_SHARE = 0.00005  # a smaller loss would print as 0.00%
_FACT_NAMES = (
    "Hang|Now|Time|Speed|Stages|Tokens|Count|Masks|Unseen|Peak|"
    "Ceiling|GPU|Energy|Cost|Left|Meter|Errors|Unused"
)


def job_text(job: Job) -> str:
    lines = [
        *wrapped("mfu_meter: ", job.first.run),
        *wrapped("", sentences.overview(job)),
        "",
        *hang_lines(job),
    ]
    lines += [
        *headline_lines(job),
        *wrapped("", verdict(job) or ""),
        "",
        *_waterfall(job),
        "",
        *_kinds(job),
        *_modules(job),
    ]
    for name, text in sentences.facts(job):
        lines += wrapped(f"{name:<8}", text)
    for number, finding in enumerate(findings_of(job), 1):
        lines += ["", *wrapped(f"{number}. ", finding.title)]
        lines += wrapped("   ", f"{finding.evidence} {sentences.gain(job, finding)}")
        lines += wrapped("   Next: ", finding.action)
    return "\n".join(line.rstrip() for line in lines)


def print_report(report: str) -> None:
    """In colour on a terminal."""
    console = Console(force_jupyter=False)
    with console.capture() as captured:  # left to write by itself, rich exits the program on a broken pipe
        console.print(styled(encodable(f"\n{report}", console)), soft_wrap=True)
    print(captured.get(), end="", flush=True)


def encodable(report: str, console: Console) -> str:
    """Where stdout is not Unicode, bars are `#` and what it lacks is `?`."""
    if not console.options.ascii_only:
        return report
    return report.replace("█", "#").encode(console.encoding, "replace").decode(console.encoding)


def styled(report: str) -> Text:
    text = Text(report)
    for pattern, style in (
        (r"(?m)^(mfu_meter: |MFU (?!is)|\d\. |Where |Kinds of |Slowest |Largest |rank +host ).*", "bold"),
        (r"█+|INEXACT|\(holds the job up\)", "yellow"),
        (r"(?m)^= .*", "bold green"),
        (rf"(?m)^({_FACT_NAMES}) |   Next:", "cyan"),
    ):
        text.highlight_regex(pattern, style)
    return text


def headline_lines(job: Job) -> list[str]:
    return wrapped("", "   ".join(f"{name} {figure}" for name, figure in sentences.headline(job)))


def wrapped(lead: str, text: str) -> list[str]:
    if not text:
        return []
    lines = Text(printable(text)).wrap(Console(width=WIDTH), WIDTH - len(lead))
    return [f"{' ' * len(lead) if index else lead}{line.plain}" for index, line in enumerate(lines)]


def hang_lines(job: Job, most_groups: int = 4) -> list[str]:
    if job.hang is None:
        return []
    lines = wrapped("Hang    ", job.hang.reason)
    for who, where in sentences.hang_places(job.hang, most_groups):
        lines += wrapped("        ", who)
        lines += [f"          {_end_of(line, WIDTH - 10)}" for line in map(printable, where.splitlines())]
    return [*lines, ""]


def _end_of(text: str, columns: int) -> str:
    """Of a name or a path, the end says the most."""
    return text if cell_len(text) <= columns else "..." + set_cell_size(text[::-1], columns - 3)[::-1]


def _waterfall(job: Job) -> list[str]:
    *losses, result = job.waterfall
    whole = "the peak" if result.cause == "effective_mfu" else "wall time"
    unit = "cost" if job.is_priced else "device-hours"
    lines = [f"{f'Where {whole} went':<{_LABEL_COLUMNS + 2}}{'share':>8}{'time':>11}{unit:>14}"]
    left = 1.0
    for part in (*(part for part in losses if abs(part.share) >= _SMALLEST_SHARE), result):
        left = 0 if part is result else left - part.share
        start, width = (round(min(max(share, 0), 1) * _BAR_COLUMNS) for share in (left, part.share))
        lines.append(
            set_cell_size(
                f"{_row(job, '=' if part is result else '-', part)}  {' ' * start}{'█' * width}", WIDTH
            )
        )
        if note := sentences.note(job, part):
            lines.append(f"    ({note})")
        if part.cause == "rest_of_step":
            lines += [_row(job, "   ", each) for each in parts_of_rest(job) if each.share >= _SMALLEST_SHARE]
    return lines


def _row(job: Job, lead: str, part: Part) -> str:
    label, columns = printable(f"{lead} {part.label}"), _LABEL_COLUMNS + 2
    label = (
        set_cell_size(label, columns - 3) + "..."
        if cell_len(label) > columns
        else set_cell_size(label, columns)
    )
    figures = f"{format_percent(part.share):>8}{format_seconds(part.spend.seconds):>11}"
    return f"{label}{figures}{sentences.spent(job, part.spend):>14}"


def _kinds(job: Job) -> list[str]:
    if not job.has_rollouts:
        return []
    rows = [["Kinds of work", "share", "time", "MFU", "MBU"]]
    rows += [[f"  {kind.label}", *sentences.kind_cells(job, kind)] for kind in job.kinds.values()]
    return [
        *("{:<{}}{:>8}{:>11}{:>14}{:>9}".format(label, _LABEL_COLUMNS + 2, *cells) for label, *cells in rows),
        "",
    ]


def _told_apart(labels: list[str]) -> list[str]:
    """Each keeps its end. Where that makes two alike, they also keep the part at which they first differ."""
    columns, shortened = _MODULE_COLUMNS - 2, []
    for label in labels:
        short = _end_of(label, columns)
        twins = [each for each in labels if each != label and _end_of(each, columns) == short]
        lead = ""
        for at in sorted({commonprefix([label, each]).rfind(".") + 1 for each in twins}):  # noqa: RUF071
            lead += _end_of(label[at:].partition(".")[0], columns // 4) + "."
        shortened.append(lead[:-1] + _end_of(label, columns - cell_len(lead[:-1])))
    return shortened


def _modules(job: Job) -> list[str]:
    shown = [line for line in job.module_lines if line.time_share or line.flops_share][:_MOST_MODULES]
    if not shown:
        return []
    title = "Slowest modules" if shown[0].time_share else "Largest modules"
    title += " in training" * job.trains_and_more
    lines = [f"{title:<{_MODULE_COLUMNS}}{'of step':>8}{'time':>10}{'FLOPs':>8}{'bytes':>8}"]
    labels = _told_apart([printable(line.label) + " [compiled]" * line.row.is_compiled for line in shown])
    for line, label in zip(shown, labels, strict=True):
        seconds = line.row.seconds
        lines.append(
            f"  {set_cell_size(label, _MODULE_COLUMNS - 2)}{sentences.share(line.time_share):>8}"
            f"{'-' if seconds is None else format_seconds(seconds):>10}"
            f"{sentences.share(line.flops_share):>8}{sentences.share(line.bytes_share):>8}"
        )
    return [*lines, ""]
