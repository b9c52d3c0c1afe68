"""Counts what runs between two steps, or after a call, and books it if it turns out to be work."""

from mfu_meter.core.counters import OF_GAP, OF_WAIT, Counters
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.batches import Signature
from mfu_meter.flops.call_shapes import ModelCall
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.gaps import Gaps
from mfu_meter.flops.estimating.keys import Key, key_of_call, key_of_gap
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.phases import WAIT
from mfu_meter.timing.step import ROLLOUT_WAIT, TRAIN

_OUTSIDE_ROLLOUTS = 2  # the fingerprint of such a call's gap. A wait's says whether it is its rollout's last.


class GapRecorder:
    """For the training thread, and one gap at a time. Whoever opens a gap has the counters follow the phase."""

    def __init__(self, loop: LoopState, log: MarkLog, counters: Counters) -> None:
        self.gaps: Gaps | None = None  # the open gap's series; None if there is nothing to close
        self.was_broken = False  # by a rollout or by evaluation, which may have taken some of its work
        self._loop, self._log, self._counters = loop, log, counters
        self._counter: StepCounter | None = None
        self._follows: Signature | ModelCall = ()

    def open(self, gaps: Gaps, follows: Signature | ModelCall, *, is_wanted: bool = False) -> None:
        if (depth := gaps.plan(is_wanted=is_wanted)) is None:
            return
        if counter := self._counters.start(depth, OF_WAIT if self._loop.phase is WAIT else OF_GAP):
            counter.most_matmuls = gaps.most_matmuls
        self.gaps, self._counter, self._follows, self.was_broken = gaps, counter, follows, False

    def close(self, signature: Signature | None = None) -> None:
        """A gap after a step is booked only before another step, which has this signature."""
        if isinstance(follows := self._follows, ModelCall):
            self._book(follows.kind, key_of_call(follows, _OUTSIDE_ROLLOUTS))
        elif signature is not None:
            self._book(TRAIN, key_of_gap(follows, signature, self.was_broken))
        else:
            self._counters.stop(self._counter)
            self.gaps = self._counter = None

    def close_wait(self, *, is_last: bool) -> None:
        if self.gaps is not None and isinstance(self._follows, ModelCall):
            self._book(ROLLOUT_WAIT, key_of_call(self._follows, int(is_last)))

    def finish(self) -> None:
        """As the meter closes."""
        if self.gaps is not None and not isinstance(follows := self._follows, ModelCall):
            self.gaps.close_last(key_of_gap(follows, follows, False), self._counters.stop(self._counter))
            self._counters.report(self._counter)
        self.close()

    def _book(self, kind: str, key: Key) -> None:
        gaps, counter, self.gaps, self._counter = self.gaps, self._counters.stop(self._counter), None, None
        if gaps is not None and (record := gaps.close(kind, key, counter)):
            self._log.note(record)
        self._counters.report(counter)
