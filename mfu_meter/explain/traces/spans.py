"""Turns a trace's events into spans of work, each of a kind: kernels, or on a CPU the ops' self time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mfu_meter.explain.traces import names
from mfu_meter.explain.traces.events import Event, Role, Trace
from mfu_meter.explain.traces.intervals import Interval, Union

Thread = tuple[str, str]


@dataclass(eq=False, slots=True)
class HostCall:
    """A host event in its place in the call stack."""

    event: Event
    kind: str  # its own, unless an op that encloses it has one
    matmul: Event | None  # the outermost matmul op with recorded shapes that it is, or is part of
    op: str | None = None  # the name of the op that it is directly in
    children: list[Event] = field(default_factory=list)


class Span(NamedTuple):
    start: float
    end: float
    kind: str
    event: Event  # an op's self time is several spans of one event
    matmul: Event | None = None
    launched_by: str | None = None  # the innermost op


def device_spans(trace: Trace) -> list[Span]:
    """One for each event on the device, whether or not its launch is in the trace."""
    launches: dict[int | None, HostCall] = {
        call.event.correlation: call
        for call in _calls([*trace.ops, *trace.launches])
        if call.event.role is Role.LAUNCH and call.event.correlation is not None
    }
    updates = _updates(trace)
    spans = []
    for event in trace.device_events:
        kind = names.COPY if event.role is Role.COPY else names.kind_of_kernel(event.name)
        launch = launches.get(event.correlation) if kind in names.COMPUTE_KINDS else None
        if launch and launch.event.start in updates[_thread(launch.event)]:
            kind = names.OPTIMIZER
        elif launch and launch.kind in (names.MATMUL, names.ATTENTION):
            kind = launch.kind
        span = Span(event.start, event.end, kind, event)
        spans.append(span._replace(matmul=launch.matmul, launched_by=launch.op) if launch else span)
    return spans


def host_spans(trace: Trace) -> list[Span]:
    """For a trace with no device. Gloo's collectives are ranges on threads of their own."""
    collectives = [each for each in trace.annotations if names.kind_of_op(each.name) == names.COMMUNICATION]
    graphs = [each for each in trace.annotations if names.is_compiled_graph(each.name)]
    communicating = Union((each.start, each.end) for each in collectives)
    updates = _updates(trace)
    spans: list[Span] = []
    for call in _calls([*trace.ops, *graphs, *collectives]):
        event, kind = call.event, call.kind
        if kind != names.COMMUNICATION and event.start in updates[_thread(event)]:
            kind = names.OPTIMIZER
        own = Union((child.start, child.end) for child in call.children).gaps(event.start, event.end)
        if kind != names.COMMUNICATION and names.is_wrapper(event.name):
            # A hook that waits for a collective looks busy, but hides no communication.
            own = [gap for start, end in own for gap in communicating.gaps(start, end)]
        spans += (Span(start, end, kind, event, call.matmul) for start, end in own)
    return spans


def _calls(events: Iterable[Event]) -> Iterator[HostCall]:
    """Nests each thread's events in one pass. A call is given once all its children are known."""
    threads: dict[Thread, list[Event]] = defaultdict(list)
    for event in events:
        threads[_thread(event)].append(event)
    for thread in threads.values():
        stack: list[HostCall] = []
        for event in sorted(thread, key=lambda each: (each.start, -each.end)):
            # By its middle, because rounding can put either end on the wrong side of a neighbour's.
            while stack and stack[-1].event.end < (event.start + event.end) / 2:
                yield stack.pop()
            call = HostCall(event, names.kind_of_op(event.name), event if event.shape else None)
            if stack:
                parent = stack[-1]
                parent.children.append(event)
                call.kind = call.kind if parent.kind == names.OTHER else parent.kind
                call.matmul = parent.matmul or call.matmul
                call.op = parent.event.name if parent.event.role is Role.OP else parent.op
            stack.append(call)
        yield from stack


def _updates(trace: Trace) -> dict[Thread, Union]:
    """When each thread was updating weights.

    Given a closure, as by Lightning, `Optimizer.step` encloses forward and backward. The update follows them.
    """
    backward_ends = sorted(op.end for op in trace.ops if op.name.startswith("autograd::engine::"))
    ranges: dict[Thread, list[Interval]] = defaultdict(list)
    for event in trace.annotations:
        if event.name.startswith("Optimizer.step"):
            ended = bisect_right(backward_ends, event.end)
            start = max(event.start, backward_ends[ended - 1]) if ended else event.start
            ranges[_thread(event)].append((start, event.end))
    return defaultdict(lambda: Union(()), {thread: Union(each) for thread, each in ranges.items()})


def _thread(event: Event) -> Thread:
    return event.process, event.thread
