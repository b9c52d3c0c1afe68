"""Translates between the classes that the meter computes with and the records that it stores.

Fields go across by name, as keywords. So a field that is renamed or added on one side alone raises a TypeError,
and cannot be lost or read as zero.
"""

from collections.abc import Callable
from typing import Any

from mfu_meter.base.breakdown import ModuleRow, OptimizerKind, Profile
from mfu_meter.base.hangs import Activity, Collective, Hang, RankGroup, Stillness
from mfu_meter.base.pipeline import Pipeline
from mfu_meter.goodput.forecast import Forecast
from mfu_meter.goodput.points import Point
from mfu_meter.goodput.state import Identity, Ledger, State
from mfu_meter.goodput.totals import Progress, Spend, Totals
from mfu_meter.hardware.telemetry import Telemetry
from mfu_meter.snapshot import Details
from mfu_meter.stored import records
from mfu_meter.timing.history import Block
from mfu_meter.timing.phases import STEP, STEP_PARTS
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import TRAIN
from mfu_meter.timing.sums import Sums

_RECORD_OF: dict[type, type] = {
    Spend: records.SpendRecord,
    Progress: records.ProgressRecord,
    Totals: records.TotalsRecord,
    Block: records.BlockRecord,
    Point: records.PointRecord,
    Identity: records.IdentityRecord,
    Activity: records.ActivityRecord,
    Collective: records.CollectiveRecord,
    Stillness: records.StillnessRecord,
    RankGroup: records.RankGroupRecord,
    Hang: records.HangRecord,
    State: records.StateRecord,
    Ledger: records.LedgerRecord,
    Sums: records.SumsRecord,
    Pipeline: records.PipelineRecord,
    Reading: records.ReadingRecord,
    ModuleRow: records.ModuleRecord,
    OptimizerKind: records.OptimizerRecord,
    Profile: records.ProfileRecord,
    Forecast: records.ForecastRecord,
    Telemetry: records.TelemetryRecord,
    Details: records.RankRecord,
}
_CLASS_OF = {record: live for live, record in _RECORD_OF.items()}
# The fields of `Reading` that are stored under other names.
_STORED_NAMES = {
    "pending_seconds": "unsettled_seconds",
    "finished_compile_seconds": "settled_compile_seconds",
}
# The fields of `Sums` that older files lack, and the field that each was then equal to.
_BEFORE_ROLLOUTS = {
    "calls": "steps",
    "call_tokens": "tokens",
    "timed_calls": "timed_steps",
    "timed_call_tokens": "timed_tokens",
}


def to_record(value: Any) -> Any:
    if type(value) not in _RECORD_OF:
        return _for_items(to_record, value)
    fields = {name: to_record(each) for name, each in vars(value).items()}
    if isinstance(value, Sums):
        fields |= {f"{part}_seconds": seconds for part, seconds in fields.pop("part_seconds").items()}
    elif isinstance(value, Reading):
        fields = {_STORED_NAMES.get(name, name): each for name, each in fields.items()}
        if value.by_kind.keys() <= {TRAIN}:
            fields["by_kind"] = None
    return _RECORD_OF[type(value)](**fields)


def from_record(value: Any) -> Any:
    if type(value) not in _CLASS_OF:
        return _for_items(from_record, value)
    fields = {name: from_record(each) for name, each in vars(value).items()}
    if isinstance(value, records.SumsRecord):
        fields["part_seconds"] = {part: fields.pop(f"{part}_seconds") for part in STEP_PARTS}
        if value.calls is None:
            fields |= {name: fields[older] for name, older in _BEFORE_ROLLOUTS.items()}
    elif isinstance(value, records.ReadingRecord):
        for name, stored_name in _STORED_NAMES.items():
            fields[name] = fields.pop(stored_name)
        if value.sums.calls is None:
            fields["sums"].booked_seconds = value.seconds.get(STEP, 0)
        fields["open_seconds"] = fields["open_seconds"] or {}
        fields["by_kind"] = fields["by_kind"] or {TRAIN: fields["sums"]}
    return _CLASS_OF[type(value)](**fields)


def _for_items(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    return type(value)(map(convert, value)) if isinstance(value, list | tuple) else value
