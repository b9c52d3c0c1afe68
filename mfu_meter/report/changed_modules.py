"""The modules that differ between two runs."""

from typing import NamedTuple

from mfu_meter.report.modules import ModuleLine, lines_of, with_regions_whole
from mfu_meter.report.saved import SavedReport

# A module's time is the median of a few steps. A change is shown if it is this share of its own time, and this
# share of the step's.
_OF_MODULE, _OF_STEP = 0.2, 0.03
_SAME_FLOPS_WITHIN = 0.01  # of the step's
_MOST_MODULES = 6


class ModuleChange(NamedTuple):
    """Either line is None if that run has no such module."""

    label: str
    before: ModuleLine | None
    after: ModuleLine | None


def changed_modules(before: SavedReport, after: SavedReport) -> list[ModuleChange]:
    """Those whose time or FLOPs changed, with the largest change of time first."""
    if not all(any(row.seconds for row in run.module_rows) for run in (before, after)):
        return []
    # Where one run compiles a region that the other times module by module, both are taken as that region.
    regions = {row.name for run in (before, after) for row in run.module_rows if row.is_compiled}
    old, new = (
        {line.row.key: line for line in lines_of(with_regions_whole(run.module_rows, regions))}
        for run in (before, after)
    )
    step_seconds = max(sum(map(_seconds, lines.values())) for lines in (old, new))
    step_flops = max(sum(map(_flops, lines.values())) for lines in (old, new))
    changes = []
    for key, line in (old | new).items():
        first, second = old.get(key), new.get(key)
        least = max(_OF_STEP * step_seconds, _OF_MODULE * min(_seconds(first), _seconds(second)))
        has_other_flops = abs(_flops(second) - _flops(first)) > _SAME_FLOPS_WITHIN * step_flops
        if abs(_seconds(second) - _seconds(first)) > least or has_other_flops:
            changes.append(ModuleChange(line.label, first, second))
    return sorted(changes, key=lambda each: -abs(_seconds(each.after) - _seconds(each.before)))[
        :_MOST_MODULES
    ]


def _seconds(line: ModuleLine | None) -> float:
    return (line.row.seconds or 0) if line else 0


def _flops(line: ModuleLine | None) -> float:
    return (line.row.model_flops or 0) if line else 0
