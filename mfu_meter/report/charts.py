"""The page's charts over wall time: speed, and the phases. Positions are percentages, so they fit any width."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mfu_meter.base.quantities import format_seconds, format_si
from mfu_meter.report.job import Job, label_of
from mfu_meter.report.roofline_plot import Tick
from mfu_meter.timing import phases

_INTERVALS = 4  # between the ticks of each axis
_SHORTEST_GAP_SECONDS = 1e-6  # blocks that are closer than this differ only by rounding
_SMALLEST_SHARE = 0.005  # of a column, which is less than a pixel
_USERS, _RESTART, _UNKNOWN = "users", "restart", "unknown"
_LABELS = {
    phases.STEP: "steps",
    phases.OTHER: "other",
    _USERS: "your phases",
    _RESTART: "a restart",
    _UNKNOWN: "not recorded",
}
# From the bottom of a column to its top.
_ORDER = (phases.STEP, *(each for each in phases.OF_A_RUN if each != phases.STEP), _USERS, _RESTART, _UNKNOWN)


class Cell(NamedTuple):
    phase: str
    x: float
    width: float
    y: float
    height: float


class Charts(NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    line: str  # the `d` of an SVG path
    cells: list[Cell]
    legend: dict[str, str]  # each phase's label


def charts_of(job: Job, has_peak: bool) -> Charts | None:
    """Speed is MFU, or FLOP/s with no peak. None if no step has been timed."""
    blocks = [block for block in job.first.history if block.train_seconds]
    values = [(block.ideal_seconds if has_peak else block.flops) / block.train_seconds for block in blocks]
    if not any(values):
        return None
    interval = _round_up(max(values) / _INTERVALS)
    seconds = max(job.wall_seconds, blocks[-1].end, 1e-9)

    def x(at: float) -> float:
        return round(100 * at / seconds, 2)

    def y(value: float) -> float:
        return round(100 - 100 * value / (_INTERVALS * interval), 2)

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
    cells = [
        cell
        for start, end, by_phase in _columns(job, seconds)
        for cell in _stacked(x(start), round(x(end) - x(start), 2), by_phase)
    ]
    shown = {cell.phase for cell in cells}
    legend = {phase: _LABELS.get(phase) or label_of(phase) for phase in _ORDER if phase in shown}
    return Charts(x_ticks, y_ticks, line, cells, legend)


def _columns(job: Job, seconds: float) -> Iterator[tuple[float, float, Mapping[str, float]]]:
    """Each one's start, end and seconds by phase. A block begins and ends with an update, so there are gaps."""
    first, end = job.first, 0.0
    for block in first.history:
        yield end, block.start, {_RESTART if end else phases.STARTUP: 1}
        yield block.start, block.end, block.seconds or {_UNKNOWN: 1}
        end = block.end
    since = dict(
        first.reading.seconds_since_blocks if first.reading.blocks else {_RESTART: first.totals.restarts}
    )
    # A step that is under way is in `other` until it ends.
    since[phases.OTHER] = since.get(phases.OTHER, 0) - (pending := first.reading.pending_seconds)
    yield end, seconds - pending, since


def _stacked(x: float, width: float, by_phase: Mapping[str, float]) -> Iterator[Cell]:
    seconds = dict.fromkeys(_ORDER, 0.0)
    for phase, taken in by_phase.items():
        # Time that was booked to one phase and later moved leaves less than nothing in a block.
        seconds[phase if phase in seconds else _USERS] += max(taken, 0)
    whole, top = sum(seconds.values()), 100.0
    for phase, taken in seconds.items():
        if width > 0 and taken > _SMALLEST_SHARE * whole:
            top -= (height := 100 * taken / whole)
            yield Cell(phase, x, width, round(top, 1), round(height, 1))


def _round_up(value: float) -> float:
    """To a number that reads well on an axis."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 1.5, 2, 2.5, 5, 10) if step * power >= value)
