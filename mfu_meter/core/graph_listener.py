"""Books a CUDA graph's capture as `compile`, and credits each replay to the step or the call that it is in."""

from collections.abc import Callable
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts.rollouts import Rollouts
from mfu_meter.flops.counting.captures import Capture
from mfu_meter.flops.counting.cuda_graphs import Watcher
from mfu_meter.flops.counting.fingerprint import new_tag
from mfu_meter.flops.overrides import Overrides
from mfu_meter.timing.marks import Note
from mfu_meter.timing.phases import AFTER_BACKWARD, CALL, COMPILE, FORWARD, IN_STEP, OTHER, WAIT

_CAPTURING = new_tag()  # such a step's warm-up does not come again


class GraphListener(Watcher):
    """Nothing runs during a capture, so a step that begins in one is put off: each replay is that step."""

    def __init__(self, recorder: Recorder, rollouts: Rollouts, problems: Problems) -> None:
        super().__init__(recorder.records.attention, recorder.records.models, problems)
        self._recorder, self._loop, self._rollouts = recorder, recorder.loop, rollouts
        self._steps: WeakKeyDictionary[Capture, list[tuple[Any, Overrides]]] = WeakKeyDictionary()

    def capture_begins(self, capture: Capture, until: Cleanup) -> None:
        recorder, loop = self._recorder, self._loop
        if get_ident() != loop.thread:
            return
        if finder := self._rollouts.finder:
            self._rollouts.passes.safely(finder.before_capture)()
        if loop.phase in IN_STEP:
            until.add(
                setattr, recorder, "fingerprint", recorder.fingerprint and recorder.fingerprint + _CAPTURING
            )
        loop.captured_steps = self._steps[capture] = []
        until.add(self._capture_ended)
        recorder.enter(COMPILE)
        loop.in_capture = True

    def replay_begins(self, capture: Capture) -> Callable[[], None] | None:
        steps, recorder = self._steps.get(capture), self._recorder
        if not steps or self._loop.in_step or not recorder.begin_step(*steps[0]):
            return None
        for batch, _ in steps[1:]:
            recorder.add_call(batch, is_new_batch=True)
        return recorder.end_step

    def replayed(self, capture: Capture) -> None:
        recorder, loop = self._recorder, self._loop
        if not loop.is_training_thread():
            return
        recorder.records.replays_graphs |= loop.phase in IN_STEP
        if loop.phase in IN_STEP and capture.accumulates:
            loop.trains = True
            recorder.follow_backward()
            if loop.phase == FORWARD:  # with no mark between them, the step is not split
                recorder.switch(AFTER_BACKWARD)
        if self.attention not in capture.counts and self._needs_a_count():
            recorder.records.note_unseen_graph()

    def _needs_a_count(self) -> bool:
        """Between the steps that a way in infers, a graph of which nothing is known may well be a step."""
        phase = self._loop.phase
        if phase in IN_STEP:
            return not self._recorder.has_given_flops
        return phase in (CALL, WAIT) or (phase is OTHER and self._rollouts.finder is not None)

    def _capture_ended(self) -> None:
        recorder, loop = self._recorder, self._loop
        if loop.in_capture and loop.thread is not None:
            recorder.leave(COMPILE)
            recorder.log.mark(loop.phase, Note.CAPTURED)
            recorder.watch_closely()  # to see what runs beside the replays
        loop.in_capture = False
