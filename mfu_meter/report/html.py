"""The report as one page that needs no network, and no script unless it is live. page.html has all the markup."""

import base64
import hashlib
import html
from functools import cache
from importlib import resources
from typing import NamedTuple

import jinja2

from mfu_meter.base.quantities import format_percent, format_seconds, format_si
from mfu_meter.report import sentences
from mfu_meter.report.charts import charts_of
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job, Part
from mfu_meter.report.modules import lines_of
from mfu_meter.report.ranks import HEADS, rank_rows
from mfu_meter.report.rest_of_step import parts_of_rest
from mfu_meter.report.roofline_plot import roofline_plot
from mfu_meter.report.runs import Runs
from mfu_meter.report.verdict import verdict


class _Bar(NamedTuple):
    """A row of the waterfall. `start` and `width` are shares of the row."""

    part: Part
    start: float
    width: float


def notebook_html(job: Job) -> str:
    """In a frame, so that neither the page's styles nor the notebook's reach the other."""
    page = html.escape(report_html(job))
    style = "width:100%;height:720px;border:0;resize:vertical"
    return f'<iframe title="mfu_meter report" sandbox="" style="{style}" srcdoc="{page}"></iframe>'


@cache
def template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(
        percent=format_percent, seconds=format_seconds, si=format_si, share=sentences.share
    )
    markup, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "refresh.js")
    )
    digest = base64.b64encode(
        hashlib.sha256(script.encode()).digest()
    ).decode()  # the page may run no other script
    return environment.from_string(
        markup, globals={"script": script, "script_digest": digest, "rank_heads": HEADS}
    )


def report_html(job: Job, runs: Runs | None = None, *, is_live: bool = False) -> str:
    """`runs` puts their table above the job's own report. A live page refreshes itself."""
    has_peak = job.sums.peak_flops is not None
    return template().render(
        is_live=is_live,
        ranks=rank_rows(job) if is_live or len(job.ranks) > 1 else [],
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
        chart=charts_of(job, has_peak),
    )


def _bars(job: Job) -> list[_Bar]:
    """Each loss ends where the one before it starts, and the result starts at zero."""
    bars, left = [], 1.0
    for part in job.waterfall:
        left = 0 if part is job.waterfall[-1] else left - part.share
        bars.append(_Bar(part, max(left, 0), min(max(part.share, 0), 1)))
    return bars
