"""Each shape of matmul that a trace ran, against the least time that the device allows it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from mfu_meter.explain.traces import names
from mfu_meter.explain.traces.events import Role
from mfu_meter.explain.traces.shapes import Shape
from mfu_meter.explain.traces.spans import Span


@dataclass(frozen=True)
class Roofline:
    """As much as is known of a device's limits."""

    peaks: Mapping[str, float] = field(default_factory=dict)  # FLOP/s by precision
    bytes_per_second: float | None = None


@dataclass(frozen=True)
class Matmul:
    """All calls of one shape."""

    shape: Shape
    precision: str  # that it ran in, which for fp32 inputs may be tf32
    calls: int
    seconds: float
    compute_floor_seconds: float | None  # None, like the next, unless both limits are known
    memory_floor_seconds: float | None

    @property
    def flops_per_second(self) -> float:
        return self.calls * self.shape.flops / self.seconds

    @property
    def share_of_roofline(self) -> float | None:
        if self.compute_floor_seconds is None or self.memory_floor_seconds is None:
            return None
        return max(self.compute_floor_seconds, self.memory_floor_seconds) / self.seconds

    @property
    def is_above_roofline(self) -> bool:
        """Its data was in a cache, or the limits are not this device's."""
        return (self.share_of_roofline or 0) > 1

    @property
    def bound_by(self) -> str | None:
        if self.compute_floor_seconds is None or self.memory_floor_seconds is None:
            return None
        return "memory" if self.memory_floor_seconds > self.compute_floor_seconds else "compute"


def matmuls_of(spans: Iterable[Span], roofline: Roofline) -> list[Matmul]:
    """The longest first."""
    by_call: dict[int, list[Span]] = defaultdict(list)
    for span in spans:
        if span.matmul:
            by_call[id(span.matmul)].append(span)
    by_shape: dict[tuple[Shape, bool], list[float]] = defaultdict(list)
    for call in by_call.values():
        shape = call[0].matmul.shape if call[0].matmul else None
        # A trace can end between a call's memset and its kernel.
        if shape and any(span.event.role is not Role.MEMSET for span in call):
            is_tf32 = shape.precision == "fp32" and any(names.is_tf32(span.event.name) for span in call)
            by_shape[shape, is_tf32].append(sum(span.end - span.start for span in call) / 1e6)
    matmuls = (_matmul(shape, is_tf32, seconds, roofline) for (shape, is_tf32), seconds in by_shape.items())
    return sorted(matmuls, key=lambda matmul: -matmul.seconds)


def _matmul(shape: Shape, is_tf32: bool, call_seconds: list[float], roofline: Roofline) -> Matmul:
    calls, seconds, peaks = len(call_seconds), sum(call_seconds), roofline.peaks
    flops = calls * shape.flops
    # Not every TF32 kernel has it in its name, but only TF32 can pass the fp32 peak.
    if shape.precision == "fp32" and "fp32" in peaks and "tf32" in peaks:
        is_tf32 = is_tf32 or peaks["fp32"] < flops / seconds <= peaks["tf32"]
    precision = "tf32" if is_tf32 else shape.precision
    if precision not in peaks or roofline.bytes_per_second is None:
        return Matmul(shape, precision, calls, seconds, None, None)
    memory_seconds = calls * shape.bytes_moved / roofline.bytes_per_second
    return Matmul(shape, precision, calls, seconds, flops / peaks[precision], memory_seconds)
