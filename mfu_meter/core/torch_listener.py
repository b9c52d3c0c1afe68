"""Tells the recorder what torch does by itself: backward passes, updates and compiles."""

from collections.abc import Callable
from threading import get_ident

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.dropped_updates import DroppedUpdates
from mfu_meter.core.passes import Passes
from mfu_meter.core.recorder import Recorder
from mfu_meter.flops.counting import graphs
from mfu_meter.flops.counting.extension_calls import extensions_watched
from mfu_meter.flops.formulas import custom
from mfu_meter.timing.marks import Note
from mfu_meter.timing.phases import AFTER_BACKWARD, AFTER_UPDATE, BACKWARD, COMPILE, IN_STEP, STEP
from mfu_meter.torch_glue import events
from mfu_meter.torch_glue.patches import Call
from mfu_meter.torch_glue.private import in_backward, never_compiled


class TorchListener:
    """It marks the parts of a step that began as FORWARD. One that began as STEP is not being split."""

    def __init__(
        self, recorder: Recorder, passes: Passes, dropped_updates: DroppedUpdates, problems: Problems
    ) -> None:
        self._passes = passes
        self._dropped_updates = dropped_updates
        self._problems = problems
        self._recorder = recorder
        self._loop = recorder.loop

    def listen(self, until: Cleanup) -> None:
        """Each patch that fails costs its own figures and one warning."""
        installs: dict[str, Callable[[], None]] = {
            "watching updates": lambda: events.updates.use(until, self._after_update),
            "watching backward": lambda: events.backward.listen(
                until, self._before_backward, self._after_backward
            ),
            "watching compiles": lambda: events.compiles.use(until, self._compiling),
            "capturing compiled graphs": lambda: graphs.captured.use(until, self),
            "watching registered classes": lambda: custom.classes_watched.use(until, self),
            "watching CUDA extensions": lambda: extensions_watched.use(until, self),
        }
        for doing, install in installs.items():
            with self._problems.guard(doing):
                install()

    @never_compiled
    def _before_backward(self, call: Call) -> None:
        loop = self._loop
        if get_ident() != loop.thread or in_backward():  # a reentrant checkpoint runs one inside another
            return
        loop.awaits_backward = loop.trains = True
        if self._recorder.log.is_on_device and loop.phase in IN_STEP:
            self._recorder.follow_backward()
        if loop.phase != STEP and loop.phase in IN_STEP and not loop.in_schedule:
            self._recorder.switch(BACKWARD)
        elif loop.in_step and loop.phase not in IN_STEP:
            self._recorder.note_work_in(loop.phase)

    @never_compiled
    def _after_backward(self, call: Call, has_raised: bool) -> None:
        loop = self._loop
        if get_ident() == loop.thread and not in_backward():
            loop.awaits_backward = False
            if self._passes.listener is not None:
                self._passes.resume()
            if loop.phase == BACKWARD and not loop.in_schedule:
                self._recorder.switch(AFTER_BACKWARD)

    def _after_update(self, optimizer: object) -> None:
        loop = self._loop
        if not loop.is_training_thread() or loop.in_capture:
            return
        if loop.phase is AFTER_BACKWARD or loop.phase is AFTER_UPDATE:
            self._recorder.switch(AFTER_UPDATE)
        elif not loop.in_step and not loop.has_updated and loop.last_step_at is not None:
            self._recorder.log.mark(loop.phase, Note.UPDATED)
        loop.has_updated = True
        try:
            self._dropped_updates.note_update(loop.steps_begun, optimizer)
        except Exception as error:
            self._problems.failed("reading a gradient scaler's flag", error)
        if gap := loop.steps_begun - loop.last_update_step:
            loop.last_update_step, loop.steps_per_update = loop.steps_begun, gap

    def _compiling(self, has_begun: bool) -> None:
        if has_begun:
            self._recorder.enter(COMPILE)
        elif self._loop.is_training_thread():
            self._recorder.leave(COMPILE)
