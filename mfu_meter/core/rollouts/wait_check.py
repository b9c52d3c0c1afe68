"""Looks at a few of a rollout's waits, in case they hold matmuls of a model that the meter was not given."""

import math

from mfu_meter.core.loop_state import LoopState
from mfu_meter.core.rollouts.call_recorder import CallRecorder
from mfu_meter.core.rollouts.counters import PhaseCounter
from mfu_meter.flops.formulas.pairs import FULL
from mfu_meter.timing.phases import WAIT
from mfu_meter.timing.sums import NEGLIGIBLE_SHARE
from mfu_meter.torch_glue import mode_stack

_FIRST_WAITS = 4  # of the first rollout. Of later ones it is the last, where rewards are computed.
_MOST_WAITS = 8  # in one rollout
_MOST_TRIES = 8  # rollouts in a row, until the last wait of one was watched
_GROWTH = 16  # from the number of one rollout that is checked to the next
_UNSEEN = (
    "a rollout ran matmuls outside the calls of the meter's models, and they are not counted. Give the meter each "
    "model that runs there, and call it as `model(batch)`."
)


class WaitCheck:
    """For the training thread, once rollouts are known to be work. Each `begin_wait` is followed by `end_wait`."""

    def __init__(self, loop: LoopState, calls: CallRecorder) -> None:
        self.is_on = False  # in the open rollout
        self.waits = 0  # that have begun in it
        self._loop = loop
        self._calls = calls
        self._counter: PhaseCounter | None = None
        self._rollouts = self._last_waits = self._watched = self._tries = 0
        self._next_rollout = 1
        self._seen_flops = self._flops_before = 0.0

    @property
    def not_due(self) -> float:
        """How many more waits may begin, and only be added to `waits`, before one is to be watched."""
        if self._counter is not None:
            return 0
        if not self.is_on or self._watched == _MOST_WAITS:
            return math.inf
        if self._rollouts == 1:
            return math.inf if self.waits >= _FIRST_WAITS else 0
        return self._last_waits - self.waits - 1

    def begin_rollout(self, *, is_wanted: bool) -> None:
        self._rollouts += is_wanted
        self.is_on = (
            is_wanted and self._rollouts >= self._next_rollout and _UNSEEN not in self._calls.records.doubts
        )
        self.waits = self._watched = 0
        self._seen_flops, self._flops_before = 0.0, self._calls.flops
        self.begin_wait()

    def begin_wait(self) -> None:
        self.waits += 1
        if not self.is_on or self._watched == _MOST_WAITS or self._loop.phase is not WAIT:
            return
        is_due = self.waits <= _FIRST_WAITS if self._rollouts == 1 else self.waits >= self._last_waits
        if is_due and self._counter is None and mode_stack.can_change():
            self._watched += 1
            self._counter = PhaseCounter(self._loop, FULL, counts_bytes=False)
            self._counter.start()

    def end_wait(self) -> None:
        if (counter := self._counter) is not None:
            self.stop()
            info, count = self._calls.records.peaks.device_info, counter.total()
            works = (work for device, work in count.works.items() if info is None or device == info.device)
            self._seen_flops += sum(work.flops for work in works)

    def end_rollout(self) -> None:
        has_seen_last = self._counter is not None
        self.end_wait()
        if self.is_on:
            self._tries = 0 if has_seen_last else (self._tries + 1) % _MOST_TRIES
            self._next_rollout = self._rollouts + 1 if self._tries else self._rollouts * _GROWTH
            # The first waits stand for all those that were not watched.
            scale = self.waits / self._watched if self._rollouts == 1 and self._watched else 1
            if self._seen_flops * scale > NEGLIGIBLE_SHARE * (self._calls.flops - self._flops_before):
                self._calls.doubt_if_work(_UNSEEN)
        self._last_waits, self.is_on = self.waits, False

    def stop(self) -> None:
        """For any thread."""
        if (counter := self._counter) is not None:
            counter.stop()
            self._counter = None
