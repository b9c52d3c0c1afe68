"""Prices and books a run of decoding passes as one. Doing that for each token would cost several times as much."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mfu_meter.base.work import Traffic, Work
from mfu_meter.timing.step import Step


@dataclass(frozen=True, eq=False, slots=True)
class Stride:
    """Calls whose costs grow in a straight line. On a mark, it says that its next call has ended."""

    first: Step
    last: Step  # after `most_calls`
    most_calls: int
    are_steps: bool = False  # as each outermost call is in a job that never trains

    def record(self, start: int, calls: int) -> Step:
        """One for so many of its calls, after the first `start`. For any thread."""
        first, last = self.first, self.last
        rises, span = calls * start + calls * (calls - 1) // 2, max(self.most_calls - 1, 1)

        def total(at_first: float, at_last: float) -> float:
            return calls * at_first + rises * (at_last - at_first) / span

        def peak(at_first: float | None, at_last: float | None) -> float | None:
            """That of a mix of precisions moves with the mix. What is linear is the time at the peak."""
            if at_first == at_last or not (at_first and at_last and work.flops):
                return at_first
            return work.flops / total(first.work.flops / at_first, last.work.flops / at_last)

        starts, ends = first.work.amounts, last.work.amounts
        work = Work.from_amounts(
            {name: total(starts.get(name, 0), ends.get(name, 0)) for name in {*starts, *ends}}
        )
        return replace(
            first,
            flops=None if first.flops is None else work.flops,
            work=work,
            traffic=first.traffic and last.traffic and Traffic(*map(total, first.traffic, last.traffic)),
            peak_flops=peak(first.peak_flops, last.peak_flops),
            bf16_peak_flops=peak(first.bf16_peak_flops, last.bf16_peak_flops),
            samples=first.samples and calls * first.samples,
            tokens=first.tokens and calls * first.tokens,
            assumed_tokens=calls * first.assumed_tokens,
            calls=calls,
        )


@dataclass(slots=True)
class EndedCalls:
    """Those of one stride that the timeline has seen end, and has not booked yet."""

    stride: Stride | None = None
    booked: int = 0  # before them
    calls: int = 0
    seconds: float = 0
    at: float = 0  # which the last one ended
