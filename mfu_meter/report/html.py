"""The report as one page that needs no script and no network. page.html has all the markup."""

import html
import math
from importlib import resources
from typing import NamedTuple

import jinja2

from mfu_meter.base.quantities import format_percent, format_seconds, format_si
from mfu_meter.report import sentences
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job, Part
from mfu_meter.report.modules import lines_of
from mfu_meter.report.rest_of_step import parts_of_rest
from mfu_meter.report.roofline_plot import Tick, roofline_plot
from mfu_meter.report.runs import Runs
from mfu_meter.report.verdict import verdict

# The chart's size and margins, in pixels. The width is that of the page's body.
_WIDTH, _HEIGHT = 860, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 30, 10, 28
_INTERVALS = 4  # between the ticks of each axis
_SHORTEST_GAP_SECONDS = 1e-6  # blocks that are closer than this differ only by rounding


class _Bar(NamedTuple):
    """A row of the waterfall. `start` and `width` are shares of the row."""

    part: Part
    start: float
    width: float


class _Chart(NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    line: str  # the `d` of an SVG path
    width: int = _WIDTH
    height: int = _HEIGHT


def notebook_html(job: Job) -> str:
    """In a frame, so that neither the page's styles nor the notebook's reach the other."""
    page = html.escape(report_html(job))
    style = "width:100%;height:720px;border:0;resize:vertical"
    return f'<iframe title="mfu_meter report" sandbox="" style="{style}" srcdoc="{page}"></iframe>'


def report_html(job: Job, runs: Runs | None = None) -> str:
    """`runs` puts their table above the job's own report."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(
        percent=format_percent, seconds=format_seconds, si=format_si, share=sentences.share
    )
    page = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    has_peak = job.sums.peak_flops is not None
    return page.render(
        job=job,
        runs=runs,
        sentences=sentences,
        findings=findings_of(job),
        verdict=verdict(job),
        bars=_bars(job),
        rest=parts_of_rest(job),
        untimed=[line for line in lines_of(job.module_rows) if line.row.seconds is None and line.is_module],
        roofline=roofline_plot(job),
        has_peak=has_peak,
        chart=_chart(job, has_peak),
    )


def _bars(job: Job) -> list[_Bar]:
    """Each loss ends where the one before it starts, and the result starts at zero."""
    bars, left = [], 1.0
    for part in job.waterfall:
        left = 0 if part is job.waterfall[-1] else left - part.share
        bars.append(_Bar(part, max(left, 0), min(max(part.share, 0), 1)))
    return bars


def _chart(job: Job, has_peak: bool) -> _Chart | None:
    """MFU over wall time, or FLOP/s with no peak. None if there is nothing to draw."""
    blocks = [block for block in job.first.history if block.train_seconds]
    values = [(block.ideal_seconds if has_peak else block.flops) / block.train_seconds for block in blocks]
    if not any(values):
        return None
    interval = _round_up(max(values) / _INTERVALS)
    seconds = max(job.wall_seconds, blocks[-1].end, 1e-9)

    def x(at: float) -> float:
        return round(_LEFT + at / seconds * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - value / (_INTERVALS * interval) * (_HEIGHT - _BOTTOM - _TOP), 1)

    x_ticks, y_ticks = [], []
    for index in range(_INTERVALS + 1):
        at, value = index * seconds / _INTERVALS, index * interval
        x_ticks.append(Tick(x(at), format_seconds(at)))
        y_ticks.append(Tick(y(value), f"{100 * value:g}%" if has_peak else format_si(value)))
    line, end = "", -math.inf
    for block, value in zip(blocks, values, strict=True):
        command = "L" if block.start - end < _SHORTEST_GAP_SECONDS else "M"  # a restart leaves a gap
        line += f"{command}{x(block.start)} {y(value)}H{x(block.end)}"
        end = block.end
    return _Chart(x_ticks, y_ticks, line)


def _round_up(value: float) -> float:
    """To a number that reads well on an axis."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 1.5, 2, 2.5, 5, 10) if step * power >= value)
