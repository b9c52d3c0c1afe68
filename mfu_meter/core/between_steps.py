"""Counts the gap between two steps, or the one after a call that is in no rollout."""

from mfu_meter.core.counters import Counters, OpenGap
from mfu_meter.flops.batches import Signature
from mfu_meter.flops.estimating.keys import key_of_call, key_of_gap
from mfu_meter.flops.estimating.steps import StepEstimator
from mfu_meter.timing.step import TRAIN

_OUTSIDE_ROLLOUTS = 2  # the fingerprint of such a call's gap. A wait's says whether it is its rollout's last.


class BetweenSteps:
    """For the training thread. Whoever opens a gap has the counters follow the phase."""

    def __init__(self, counters: Counters) -> None:
        self.gap: OpenGap | None = None  # None if it need not be closed
        self.was_broken = False  # by a rollout or by evaluation, which may have taken some of its work
        self.gapless_step = -1  # the latest that lasted until the next began
        self._counters = counters
        self._last_signature: Signature = ()  # of the step before

    def open(self, estimator: StepEstimator, last_signature: Signature) -> None:
        gaps, self._last_signature, self.was_broken = estimator.gaps, last_signature, False
        self.gap = self._counters.open_gap(gaps, estimator.number + 1 - gaps.absent, estimator, None)

    def close(self, signature: Signature | None = None) -> None:
        """A gap after a step is booked only before another step, which has this signature."""
        gap, self.gap = self.gap, None
        if gap is not None and gap.call is not None:
            self._counters.close_gap(gap, gap.call.kind, key_of_call(gap.call, _OUTSIDE_ROLLOUTS))
        elif gap is not None and signature is not None:
            self._counters.close_gap(gap, TRAIN, key_of_gap(self._last_signature, signature, self.was_broken))
        elif gap is not None:
            self._counters.stop(gap.counter)

    def finish(self) -> None:
        """As the meter closes."""
        if (gap := self.gap) is not None and gap.call is None:
            key = key_of_gap(self._last_signature, self._last_signature, was_broken=False)
            gap.gaps.close_last(key, self._counters.stop(gap.counter))
            self._counters.report(gap.counter)
        self.close()
