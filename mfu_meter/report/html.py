"""The report as one page that needs no script and no network."""

import math
from html import escape
from importlib import resources
from string import Template

from mfu_meter.base.quantities import format_percent, format_seconds, format_si
from mfu_meter.report import sentences
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 860, 220, 84, 10, 28


def report_html(job: Job) -> str:
    page = Template(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    has_peak = job.sums.peak_flops is not None
    return page.substitute(
        run=escape(job.first.run),
        overview=escape(sentences.overview(job)),
        headline="".join(f"<div><b>{figure}</b>{name}</div>" for name, figure in sentences.headline(job)),
        findings=_findings(job),
        whole="the peak" if job.effective_mfu is not None else "wall time",
        unit="cost" if job.is_priced else "device-hours",
        waterfall=_waterfall(job),
        charted="MFU" if has_peak else "FLOP/s",
        chart=_chart(job, has_peak),
        facts="".join(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in sentences.facts(job)),
    )


def _findings(job: Job) -> str:
    items = "".join(
        f"<li><b>{escape(finding.title)}</b><p>{escape(finding.evidence)} {escape(sentences.gain(job, finding))}"
        f"</p><p><i>Next:</i> {escape(finding.action)}</p></li>"
        for finding in findings_of(job)
    )
    return f"<ol>{items}</ol>" if items else '<p class="quiet">Nothing stands out.</p>'


def _waterfall(job: Job) -> str:
    rows, left = [], 1.0
    for part in job.waterfall:
        is_result = part is job.waterfall[-1]
        left = 0 if is_result else left - part.share
        kind = "result" if is_result else "loss" if part.share else "quiet"
        bar = f'<span style="margin-left:{max(left, 0):.2%};width:{min(max(part.share, 0), 1):.2%}"></span>'
        cells = (
            format_percent(part.share),
            format_seconds(part.spend.seconds),
            sentences.spent(job, part.spend),
        )
        figures = "".join(f"<td>{cell}</td>" for cell in cells)
        rows.append(
            f'<tr class="{kind}"><th>{escape(part.label)}</th>{figures}<td class="bar">{bar}</td></tr>'
        )
    return "".join(rows)


def _chart(job: Job, has_peak: bool) -> str:
    blocks = [block for block in job.first.history if block.train_seconds]
    values = [(block.ideal_seconds if has_peak else block.flops) / block.train_seconds for block in blocks]
    if job.first.rank and not blocks:
        return '<p class="quiet">Only the file of rank 0 has a history to draw.</p>'
    if not any(values):
        return '<p class="quiet">Too few steps were timed to draw.</p>'
    tick = _round_up(max(values) / 4)
    seconds = max(job.wall_seconds, blocks[-1].end, 1e-9)

    def x(at: float) -> str:
        return f"{_LEFT + at / seconds * (_WIDTH - _LEFT - 30):.1f}"

    def y(value: float) -> str:
        return f"{_HEIGHT - _BOTTOM - value / (4 * tick) * (_HEIGHT - _BOTTOM - _TOP):.1f}"

    shapes = []
    for index in range(5):
        label = f"{100 * index * tick:g}%" if has_peak else format_si(index * tick)
        height, at = y(index * tick), index * seconds / 4
        shapes.append(f'<path class="grid" d="M{x(0)} {height}H{x(seconds)}"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{height}" dy="4" text-anchor="end">{label}</text>')
        shapes.append(f'<text x="{x(at)}" y="{_HEIGHT - 6}" text-anchor="middle">{format_seconds(at)}</text>')
    line, end = "", -math.inf
    for block, value in zip(blocks, values, strict=True):  # a restart leaves a gap
        line += f"{'L' if block.start - end < 1e-6 else 'M'}{x(block.start)} {y(value)}H{x(block.end)}"
        end = block.end
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(shapes)}<path class="line" d="{line}"/></svg>'


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 1.5, 2, 2.5, 5, 10) if step * power >= value)
