"""Adds up finished steps: the sums of each kind, the FLOPs of each precision, and a histogram of their times."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

from mfu_meter.timing.step import TRAIN, Step
from mfu_meter.timing.sums import Sums

# The upper bounds of the histogram of step times. They are the `le` labels of a released series.
BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180, 600)


@dataclass(slots=True)
class _Tally:
    times: int = 0
    booked_seconds: float = 0
    timed: int = 0
    train_seconds: float = 0
    step_seconds: float = 0


class StepTotals:
    """Equal steps are only tallied, and `flush` multiplies them out. Until then the sums leave them out."""

    def __init__(self) -> None:
        self.by_kind: dict[str, Sums] = defaultdict(Sums, {TRAIN: Sums()})
        self.flops_by_precision: dict[str, float] = defaultdict(int)
        self.steps_by_bucket = [0] * (len(BUCKET_SECONDS) + 1)
        self.bucketed_seconds = 0.0
        # The outermost calls, which stand for steps unless the job trains.
        self.outermost_calls = Sums()
        self._tallies: dict[Step, _Tally] = defaultdict(_Tally)

    @property
    def sums(self) -> Sums:
        """Of all kinds. It may be the running sums themselves, so copy it to keep it."""
        if len(self.by_kind) == 1:
            return self.by_kind[TRAIN]
        sums = reduce(Sums.plus, self.by_kind.values())
        return sums if sums.steps else sums.plus(self.outermost_calls)

    def add(
        self, step: Step, booked_seconds: float, step_seconds: float | None, before: float, times: int = 1
    ) -> None:
        """`step_seconds` is None for a step that is not timed. Train time is that, and the seconds `before` it."""
        tally = self._tallies[step]
        tally.times += times
        tally.booked_seconds += booked_seconds
        if step_seconds is not None:
            tally.timed += times
            tally.train_seconds += step_seconds + before
            tally.step_seconds += step_seconds

    def time_later(self, step: Step, step_seconds: float, before: float) -> None:
        """For a step that was added as not timed."""
        self.add(step, 0, step_seconds, before, times=0)
        self._tallies[step].timed += 1

    def add_duration(self, seconds: float) -> None:
        self.steps_by_bucket[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.bucketed_seconds += seconds

    def add_updates(self, times: int) -> None:
        """Those that ran between steps, or with -1 one that changed nothing."""
        self.flush()
        self.by_kind[TRAIN].optimizer_steps = max(self.by_kind[TRAIN].optimizer_steps + times, 0)

    def flush(self) -> None:
        while self._tallies:
            step, tally = self._tallies.popitem()
            sums = self.by_kind[step.kind]
            sums.add(step, tally.times, tally.timed, tally.train_seconds, tally.step_seconds)
            sums.booked_seconds += tally.booked_seconds
            for precision, flops in step.work.flops_by_precision.items():
                self.flops_by_precision[precision] += tally.times * flops
