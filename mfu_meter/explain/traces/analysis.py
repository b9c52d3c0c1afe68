"""Works out where one trace's time went."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mfu_meter.base.breakdown import Profile
from mfu_meter.explain.traces import names
from mfu_meter.explain.traces.events import BadTrace, Trace
from mfu_meter.explain.traces.intervals import Union
from mfu_meter.explain.traces.matmuls import Matmul, Roofline, matmuls_of
from mfu_meter.explain.traces.shapes import Shape
from mfu_meter.explain.traces.spans import Span, device_spans, host_spans
from mfu_meter.explain.traces.verdict import PAUSE_MILLISECONDS, Shares, Verdict, verdict_of
from mfu_meter.hardware.table import Card, find_card

_TOP_KERNELS = 20
_SHORTEST_MICROSECONDS = 1e-4  # a trace's times are in whole nanoseconds, so this is zero, or rounding
# Dispatching an op under the profiler takes a few microseconds, so a shorter self time is mostly that.
_DISPATCH_MICROSECONDS = 10
# FLOPs a byte below which a matmul is taken as bound by memory, for the verdict alone, where the roofline is
# unknown. An A100's tensor cores turn at 153 in bf16 and 76 in TF32. Its plain fp32 turns at 10, as does a
# server's CPU with 2 TFLOP/s and 200 GB/s.
_TENSOR_CORE_RIDGE, _PLAIN_RIDGE = 64, 10


class Kernel(NamedTuple):
    """All calls of one kernel, or on a CPU of one op."""

    name: str
    kind: str
    calls: int
    seconds: float
    launched_by: str | None  # the op that launched it most often


@dataclass(frozen=True)
class Analysis:
    profile: Profile
    verdict: Verdict
    top_kernels: list[Kernel]
    matmuls: list[Matmul]
    device_name: str | None
    rank: int | None
    world_size: int | None
    notes: list[str]  # what a reader needs to know before trusting the figures


class _Times(NamedTuple):
    """In seconds. Compute hides communication, and both hide copies."""

    total: float
    compute: float
    exposed_communication: float
    exposed_copy: float
    idle: float
    communication: float
    idle_in_loader: float
    idle_in_pauses: float


def analyze(trace: Trace, card: Card | None = None, given: Roofline | None = None) -> Analysis:
    """The roofline is `given`. What that lacks is taken from `card`, by default the trace's own device."""
    has_device = bool(trace.device_events)
    if not has_device and any("Launch" in launch.name for launch in trace.launches):
        raise BadTrace("has kernel launches but no kernels; see the profiler's warnings about CUPTI")
    spans = device_spans(trace) if has_device else host_spans(trace)
    spans = [span for span in spans if span.end - span.start > _SHORTEST_MICROSECONDS]
    if not spans:
        raise BadTrace("holds no kernels and no torch ops; profile at least one whole step")
    times = _times(trace, spans)
    kernel_seconds = dict.fromkeys(names.COMPUTE_KINDS, 0.0)
    for span in spans:
        if span.kind in kernel_seconds:
            kernel_seconds[span.kind] += (span.end - span.start) / 1e6
    matmuls = matmuls_of(spans, _roofline(trace, card, given or Roofline()))
    verdict = verdict_of(_shares(times, spans, matmuls, has_device), has_device=has_device)
    profile = Profile(
        total_seconds=times.total,
        compute_seconds=times.compute,
        exposed_communication_seconds=times.exposed_communication,
        exposed_copy_seconds=times.exposed_copy,
        idle_seconds=times.idle,
        communication_seconds=times.communication,
        verdict=verdict.name,
        kernel_seconds=kernel_seconds,
        has_device=has_device,
        steps=_steps(trace),
    )
    device_name = trace.device_name if has_device else "CPU"
    return Analysis(
        profile,
        verdict,
        _top_kernels(spans),
        matmuls,
        device_name,
        trace.rank,
        trace.world_size,
        _notes(trace),
    )


def _times(trace: Trace, spans: list[Span]) -> _Times:
    def union(*kinds: str) -> Union:
        return Union((span.start, span.end) for span in spans if span.kind in kinds)

    first, last = min(span.start for span in spans), max(span.end for span in spans)
    compute = union(*names.COMPUTE_KINDS).length
    not_copying = union(*names.COMPUTE_KINDS, names.COMMUNICATION).length
    busy = union(*names.COMPUTE_KINDS, names.COMMUNICATION, names.COPY)
    loading = (each for each in trace.annotations if each.name.startswith("enumerate(DataLoader)"))
    in_loader = Union(
        gap for each in loading for gap in busy.gaps(max(each.start, first), min(each.end, last))
    )
    microseconds = (
        last - first,
        compute,
        not_copying - compute,
        busy.length - not_copying,
        last - first - busy.length,
        union(names.COMMUNICATION).length,
        in_loader.length,
        sum(end - start for start, end in busy.gaps(first, last) if end - start > 1e3 * PAUSE_MILLISECONDS),
    )
    return _Times(*(max(each, 0.0) / 1e6 for each in microseconds))  # rounding can leave a hair below zero


def _roofline(trace: Trace, card: Card | None, given: Roofline) -> Roofline:
    if card is None and trace.device_events:
        card = find_card(trace.device_name or "", trace.sm_count, trace.architecture, trace.memory_bytes)
    if card is None:
        return given
    return Roofline({**card.peaks, **given.peaks}, given.bytes_per_second or card.memory_bytes_per_second)


def _shares(times: _Times, spans: list[Span], matmuls: list[Matmul], has_device: bool) -> Shares:
    thin_shapes = {matmul.shape for matmul in matmuls if _is_memory_bound(matmul, has_device)}
    sums: dict[str, float] = defaultdict(float)
    for span in spans:
        if span.kind in names.COMPUTE_KINDS:
            sums[_limit_of(span, thin_shapes, has_device)] += span.end - span.start
    # Kernels that overlap add up to more than the compute time.
    scale = times.compute / times.total / (sum(sums.values()) or 1)
    return Shares(
        arithmetic=scale * sums["arithmetic"],
        memory=scale * (sums["memory"] + sums["optimizer"]) + times.exposed_copy / times.total,
        host=scale * sums["host"] + times.idle / times.total,
        communication=times.exposed_communication / times.total,
        loader=times.idle_in_loader / times.total,
        pauses=times.idle_in_pauses / times.total,
        copies=times.exposed_copy / times.total,
        optimizer=scale * sums["optimizer"],
    )


def _limit_of(span: Span, thin_shapes: set[Shape], has_device: bool) -> str:
    if not has_device and span.end - span.start < _DISPATCH_MICROSECONDS:
        return "host"
    if span.kind not in (names.MATMUL, names.ATTENTION):
        return "optimizer" if span.kind == names.OPTIMIZER else "memory"
    is_thin = span.matmul.shape in thin_shapes if span.matmul else names.is_memory_bound(span.event.name)
    return "memory" if is_thin else "arithmetic"


def _is_memory_bound(matmul: Matmul, has_device: bool) -> bool:
    if matmul.bound_by:
        return matmul.bound_by == "memory"
    has_tensor_cores = has_device and matmul.precision not in ("fp32", "fp64")
    ridge = _TENSOR_CORE_RIDGE if has_tensor_cores else _PLAIN_RIDGE
    return matmul.shape.flops < ridge * matmul.shape.bytes_moved


def _top_kernels(spans: Iterable[Span]) -> list[Kernel]:
    groups: dict[tuple[str, str], list[Span]] = defaultdict(list)
    for span in spans:
        groups[span.event.name, span.kind].append(span)
    kernels = []
    for (name, kind), group in groups.items():
        calls = len({id(span.event) for span in group})
        seconds = sum(span.end - span.start for span in group) / 1e6
        ops = Counter(span.launched_by for span in group if span.launched_by)
        kernels.append(Kernel(name, kind, calls, seconds, ops.most_common(1)[0][0] if ops else None))
    return sorted(kernels, key=lambda kernel: -kernel.seconds)[:_TOP_KERNELS]


def _steps(trace: Trace) -> int:
    """Those with any work: a profiler that stops just after its `step()` has begun one more."""
    ran = {event.correlation for event in trace.device_events}
    work = [*trace.ops, *(launch for launch in trace.launches if launch.correlation in ran)]
    starts = sorted(event.start for event in work)
    steps = (each for each in trace.annotations if each.name.startswith("ProfilerStep#"))
    return len(
        {each.name for each in steps if bisect_left(starts, each.start) < bisect_left(starts, each.end)}
    )


def _notes(trace: Trace) -> list[str]:
    devices = len({event.process for event in trace.device_events})
    if devices > 1:
        return [f"The trace has {devices} devices, taken as one: it is idle only when all of them are."]
    if not devices and trace.device_name:
        return [
            f"The trace has no events from its machine's {trace.device_name}. If the job ran there, these "
            "times are only the host's: add ProfilerActivity.CUDA to the profiler's activities."
        ]
    return []
