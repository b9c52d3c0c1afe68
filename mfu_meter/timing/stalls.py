"""Tells a step that hung from one that only had more to do."""

from collections import defaultdict, deque
from statistics import median

from mfu_meter.timing.step import Step

# A stall is both this many times and this much longer than expected. Garbage collection, a slow fetch and a
# busy host stay under one or the other.
_TIMES_EXPECTED = 10
SHORTEST_STALL_SECONDS = 1.0
# Enough for a median to ignore a few stalls, and few enough to follow a new batch size.
_REMEMBERED_STEPS = 16


class Baselines:
    """The FLOPs and seconds of the latest steps. Only steps of one kind, and alike in updating, are compared."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, bool], deque[tuple[float | None, float]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_STEPS)
        )

    def add(self, step: Step, seconds: float) -> None:
        self._latest[step.kind, step.updated].append((step.flops, seconds))

    def excess(self, step: Step, seconds: float) -> float:
        """How much of a step that took `seconds` was a stall."""
        latest = self._latest[step.kind, step.updated]
        if not latest:
            return 0.0
        rates = [taken / flops for flops, taken in latest if flops]
        times = [taken for _, taken in latest]
        # A small batch is bound by launches, not FLOPs, so it may take as long as the fastest full one.
        expected = max(step.flops * median(rates), min(times)) if step.flops and rates else median(times)
        stalled = seconds > _TIMES_EXPECTED * expected and seconds > expected + SHORTEST_STALL_SECONDS
        return seconds - expected if stalled else 0.0
