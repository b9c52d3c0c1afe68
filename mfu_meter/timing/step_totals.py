"""Adds up finished steps: the sums of each kind, the FLOPs of each precision, and a histogram of their times."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from mfu_meter.timing.reading import BUCKET_SECONDS
from mfu_meter.timing.step import TRAIN, Step
from mfu_meter.timing.sums import Sums


@dataclass(slots=True)
class _Tally:
    times: int = 0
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
        self._tallies: dict[Step, _Tally] = defaultdict(_Tally)

    @property
    def sums(self) -> Sums:
        """Of all kinds. It may be the running sums themselves, so copy it to keep it."""
        return self.by_kind[TRAIN] if len(self.by_kind) == 1 else reduce(Sums.plus, self.by_kind.values())

    def add(self, step: Step, step_seconds: float, train_seconds: float | None) -> None:
        """Train time is the step's own and the wait before it. It is None for a step that is not timed."""
        self.steps_by_bucket[bisect_left(BUCKET_SECONDS, step_seconds)] += 1
        self.bucketed_seconds += step_seconds
        tally = self._tallies[step]
        tally.times += 1
        if train_seconds is not None:
            tally.timed += 1
            tally.train_seconds += train_seconds
            tally.step_seconds += step_seconds

    def add_split(self, step: Step, step_seconds: float, part_seconds: Mapping[str, float]) -> None:
        self.by_kind[step.kind].add_split(step_seconds, part_seconds)

    def add_update(self) -> None:
        """One that ran between steps."""
        self.by_kind[TRAIN].optimizer_steps += 1

    def flush(self) -> None:
        while self._tallies:
            step, tally = self._tallies.popitem()
            self.by_kind[step.kind].add(
                step, tally.times, tally.timed, tally.train_seconds, tally.step_seconds
            )
            for precision, flops in step.work.flops_by_precision.items():
                self.flops_by_precision[precision] += tally.times * flops
