"""The part of a trace that is kept, and how it is taken from the trace's JSON."""

import math
import sys
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from mfu_meter.explain.traces.shapes import Shape, shape_of, whole


class Role(Enum):
    KERNEL = auto()
    MEMSET = auto()
    COPY = auto()
    LAUNCH = auto()  # a call of the device's runtime or driver
    OP = auto()
    ANNOTATION = auto()


# By category. The short names are older versions' of Kineto. `gpu_user_annotation` is a range, not work.
_ROLES = {
    "kernel": Role.KERNEL,
    **dict.fromkeys(("gpu_memset", "memset"), Role.MEMSET),
    **dict.fromkeys(("gpu_memcpy", "memcpy"), Role.COPY),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "runtime"), Role.LAUNCH),
    **dict.fromkeys(("cpu_op", "operator"), Role.OP),
    "user_annotation": Role.ANNOTATION,
}
_ON_DEVICE = (Role.KERNEL, Role.MEMSET, Role.COPY)
# Ranges of torch's own, which older versions record as ops.
_ANNOTATIONS = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)", "DistributedDataParallel.")
_LATEST_MICROSECOND = 1e19  # past any 64-bit clock


class BadTrace(Exception):
    """A file that cannot be explained. The message is one line, and completes "the file ..."."""


class Event(NamedTuple):
    """Times are in microseconds, as in the file."""

    role: Role
    name: str
    start: float
    end: float
    process: str  # for an event on a device, the device
    thread: str
    correlation: int | None  # the same for a launch and for what it ran on the device
    shape: Shape | None  # of a matmul op, if recorded


@dataclass(frozen=True)
class Trace:
    device_events: list[Event]
    launches: list[Event]
    ops: list[Event]
    annotations: list[Event]
    device_name: str | None
    sm_count: int | None
    architecture: str  # of an AMD Instinct, and otherwise empty
    memory_bytes: int | None
    rank: int | None
    world_size: int | None


def compact(fields: dict[str, Any]) -> Event | dict[str, Any] | None:
    """For each JSON object as it is parsed: an `Event`, None for an event of no use, or else the object."""
    if "ph" not in fields:
        return fields
    role = _ROLES.get(str(fields.get("cat")).lower())
    if role is None or fields["ph"] != "X":
        return None
    name = sys.intern(str(fields.get("name") or "(unnamed)"))
    start, duration = _time(fields.get("ts")), _time(fields.get("dur"))
    if math.isnan(start + duration) or (duration < 0 and role in _ON_DEVICE):
        raise BadTrace(f"is damaged: the event {name[:40]!r} has no usable ts and dur")
    arguments = _object(fields.get("args"))
    return Event(
        Role.ANNOTATION if role is Role.OP and name.startswith(_ANNOTATIONS) else role,
        name,
        start,
        start + max(duration, 0),  # a host op that outlived the profiler has no end
        sys.intern(str(fields.get("pid"))),
        sys.intern(str(fields.get("tid"))),
        whole(arguments.get("correlation")),
        shape_of(name, arguments.get("Input Dims"), arguments.get("Input type")),
    )


def trace_from(document: object) -> Trace:
    """`document` is a whole file's JSON, parsed with `compact`."""
    fields = _object(document)
    if not isinstance(listed := fields.get("traceEvents"), list):
        raise BadTrace("is not a trace of torch's profiler; give a file from export_chrome_trace()")
    events = [event for event in listed if isinstance(event, Event)]
    device_events = [event for event in events if event.role in _ON_DEVICE]
    device = _properties(fields.get("deviceProperties"), device_events)
    job = _object(fields.get("distributedInfo"))
    return Trace(
        device_events,
        launches=[event for event in events if event.role is Role.LAUNCH],
        ops=[event for event in events if event.role is Role.OP],
        annotations=[event for event in events if event.role is Role.ANNOTATION],
        device_name=str(device.get("name") or "").strip() or None,
        sm_count=whole(device.get("numSms")) or None,
        architecture=_architecture_of(device),
        memory_bytes=whole(device.get("totalGlobalMem")),
        rank=whole(job.get("rank")),
        world_size=whole(job.get("world_size")),
    )


def _properties(listed: object, device_events: list[Event]) -> dict[str, Any]:
    """Of the device that ran the events. A trace lists all that its process could see."""
    devices = [_object(each) for each in listed] if isinstance(listed, list) else []
    used = {event.process for event in device_events}
    # ROCm numbers events' devices differently from this list, so the ids may not match.
    devices = [device for device in devices if str(device.get("id")) in used] or devices
    return devices[0] if len({str(device.get("name")) for device in devices}) == 1 else {}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _architecture_of(device: dict[str, Any]) -> str:
    """A trace gives it as a compute capability. The size of a warp tells AMD's 9.0 from NVIDIA's."""
    is_instinct = (device.get("warpSize"), device.get("computeMajor")) == (64, 9)
    minor = whole(device.get("computeMinor")) if is_instinct else None
    return {0: "gfx90a", 4: "gfx942", 5: "gfx950"}.get(-1 if minor is None else minor, "")


def _time(value: Any) -> float:
    """NaN if `value` is no time."""
    try:
        time = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return time if abs(time) < _LATEST_MICROSECOND else math.nan
