"""Lays out the roofline plot: each module's speed against its FLOPs per byte, under the device's limits."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mfu_meter.base.quantities import format_si
from mfu_meter.report.job import Job
from mfu_meter.report.modules import ModuleLine

# In pixels. The width is that of the page's body.
_WIDTH, _HEIGHT = 860, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 96, 30, 12, 44
_SMALLEST_RADIUS, _LARGEST_RADIUS = 8, 22  # the first holds a number of two digits
_MOST_POINTS = 12
_MARGIN = 1.5  # by this factor, every point is inside the axes


class Tick(NamedTuple):
    pixel: float
    label: str


class Point(NamedTuple):
    x: float
    y: float
    radius: float  # its area grows with its time
    line: ModuleLine


class RooflinePlot(NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    roof: str  # the `d` of an SVG path
    points: list[Point]
    step: tuple[float, float]  # where the whole step is
    width: int = _WIDTH
    height: int = _HEIGHT


def roofline_plot(job: Job) -> RooflinePlot | None:
    """Both axes are logarithmic, so a module without FLOPs has no point. None if there is nothing to draw."""
    sums = job.sums
    figures = (
        sums.peak_flops,
        job.first.memory_bandwidth,
        sums.model_flops,
        sums.bytes_moved,
        job.step_seconds,
    )
    peak, bandwidth, flops, moved, seconds = (figure or 0 for figure in figures)
    if min(peak, bandwidth, flops, moved, seconds, sums.known_flops) <= 0:
        return None
    ridge, step = peak / bandwidth, (flops / moved, sums.known_flops / sums.timed_steps / seconds)
    places = [
        (line, row.model_flops / row.bytes_moved, row.model_flops / row.seconds)
        for line in job.module_lines
        if (row := line.row).model_flops and row.bytes_moved and row.seconds
    ][:_MOST_POINTS]
    x_powers = _powers([ridge, step[0], *(intensity for _, intensity, _ in places)])
    lowest, highest = 10.0 ** x_powers[0], 10.0 ** x_powers[-1]
    y_powers = _powers([peak, lowest * bandwidth * _MARGIN, step[1], *(speed for *_, speed in places)])
    x, y = _scale(x_powers, _LEFT, _WIDTH - _RIGHT), _scale(y_powers, _HEIGHT - _BOTTOM, _TOP)
    growth = _LARGEST_RADIUS - _SMALLEST_RADIUS
    return RooflinePlot(
        x_ticks=[Tick(x(10.0**power), f"{10.0**power:,g}") for power in x_powers],
        y_ticks=[Tick(y(10.0**power), format_si(10.0**power, "FLOP/s")) for power in y_powers],
        roof=f"M{x(lowest)} {y(lowest * bandwidth)}L{x(ridge)} {y(peak)}H{x(highest)}",
        points=[
            Point(
                x(intensity),
                y(speed),
                round(_SMALLEST_RADIUS + growth * math.sqrt(line.time_share or 0), 1),
                line,
            )
            for line, intensity, speed in places
        ],
        step=(x(step[0]), y(step[1])),
    )


def _powers(values: Sequence[float]) -> range:
    """The powers of ten that an axis needs."""
    return range(
        math.floor(math.log10(min(values) / _MARGIN)), math.ceil(math.log10(max(values) * _MARGIN)) + 1
    )


def _scale(powers: range, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (math.log10(value) - powers[0]) / (len(powers) - 1), 1)
