"""Tells the recorder what torch does by itself: backward passes, updates and compiles."""

from collections.abc import Callable
from threading import get_ident

from torch import Tensor

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.passes import Passes
from mfu_meter.core.recorder import Recorder
from mfu_meter.flops.counting import graphs
from mfu_meter.flops.counting.extension_calls import extensions_watched
from mfu_meter.flops.formulas import custom
from mfu_meter.timing.marks import Note, SlowUpdate
from mfu_meter.timing.phases import AFTER_BACKWARD, AFTER_UPDATE, BACKWARD, COMPILE, IN_STEP, STEP
from mfu_meter.timing.stalls import SHORTEST_STALL_SECONDS
from mfu_meter.torch_glue import events
from mfu_meter.torch_glue.patches import Arguments
from mfu_meter.torch_glue.private import backward_number, never_compiled

# Less than a stall, since a period must not break where one of its updates is just short of that.
_SLOW_SECONDS = SHORTEST_STALL_SECONDS / 2


class TorchListener:
    """It marks the parts of a step that began as FORWARD. One that began as STEP is not being split."""

    def __init__(self, recorder: Recorder, passes: Passes, problems: Problems) -> None:
        self._recorder, self._loop, self._passes, self._problems = recorder, recorder.loop, passes, problems
        # The step of the latest update, and whether all of its optimizers so far have dropped theirs.
        self._dropped: tuple[int, Tensor] | None = None
        self._now = recorder.log.now
        self._updates = 0  # steps that have had one
        self._update_began, self._update_step = 0.0, -1  # of the latest, on the host's clock
        self.before_first_update: Callable[[object], None] | None = None

    def listen(self, until: Cleanup) -> None:
        """Each patch that fails costs its own figures and one warning."""
        for doing, shared, user in (
            ("watching updates", events.update_starts, self._before_update),
            ("watching updates", events.updates, self._after_update),
            ("watching backward", events.backward, (self._before_backward, self._after_backward)),
            ("watching compiles", events.compiles, self._compiling),
            ("capturing compiled graphs", graphs.captured, self),
            ("watching registered classes", custom.classes_watched, self),
            ("watching CUDA extensions", extensions_watched, self),
        ):
            self._problems.attempt(doing, shared.use, until, user)

    def ask_for_dropped_update(self) -> None:
        """Have the last update taken back if it was dropped, unless more optimizers may still run in its step."""
        loop, recorder = self._loop, self._recorder
        if self._dropped is None or (loop.in_step and self._dropped[0] == loop.steps_begun):
            return
        with self._problems.guard("reading a gradient scaler's flag"):
            if recorder.reads.can_read(flag := self._dropped[1]):
                self._dropped = None
                recorder.reads.ask(flag, self._take_back)

    @never_compiled
    def _before_backward(self, call: Arguments) -> None:
        loop, recorder = self._loop, self._recorder
        if (
            get_ident() != loop.thread or backward_number() != -1
        ):  # a reentrant checkpoint runs one inside another
            return
        loop.awaits_backward = loop.trains = True
        if loop.phase in IN_STEP:
            if recorder.log.clock.events:
                recorder.follow_backward()
            if loop.phase != STEP and not loop.in_schedule:
                recorder.switch(BACKWARD)
        elif loop.in_step:
            recorder.note_work_in(loop.phase)

    @never_compiled
    def _after_backward(self, call: Arguments, has_raised: bool) -> None:
        loop = self._loop
        if get_ident() == loop.thread and backward_number() == -1:
            loop.awaits_backward = False
            if self._passes.listener is not None:
                self._passes.resume()
            if loop.phase == BACKWARD and not loop.in_schedule:
                self._recorder.switch(AFTER_BACKWARD)

    def _before_update(self, optimizer: object) -> None:
        loop = self._loop
        if self._update_step == loop.steps_begun or get_ident() != loop.thread:  # a further optimizer's
            return
        if (tell := self.before_first_update) and loop.steps_begun and not loop.in_capture:
            self.before_first_update = None
            tell(optimizer)
        self._update_began, self._update_step = self._now(), loop.steps_begun
        self._updates += 1

    def _after_update(self, optimizer: object) -> None:
        loop = self._loop
        if (get_ident() != loop.thread and not loop.is_training_thread()) or loop.in_capture:
            return
        seconds = self._now() - self._update_began
        if seconds > _SLOW_SECONDS and loop.in_step and self._update_step == loop.steps_begun:
            self._recorder.log.note(SlowUpdate(self._updates, seconds))
        if loop.phase is AFTER_BACKWARD or loop.phase is AFTER_UPDATE:
            self._recorder.switch(AFTER_UPDATE)
        elif not loop.in_step and not loop.has_updated and loop.last_step_at is not None:
            self._recorder.log.note(Note.UPDATED)
        # A scaler skips any other optimizer's `step`. A fused one is called, with a flag that only the device knows.
        if (found_inf := getattr(optimizer, "found_inf", None)) is not None or self._dropped:
            self._problems.attempt("reading a gradient scaler's flag", self._note_flag, found_inf)
        loop.has_updated = True
        if gap := loop.steps_begun - loop.last_update_step:
            loop.last_update_step, loop.steps_per_update = loop.steps_begun, gap

    def _note_flag(self, found_inf: object) -> None:
        """A step has made no update if each of its optimizers dropped its own."""
        loop, earlier = self._loop, self._dropped if self._loop.has_updated else None
        if not loop.has_updated:
            self.ask_for_dropped_update()
        self._dropped, may_be_dropped = None, earlier is not None or not loop.has_updated
        if may_be_dropped and isinstance(found_inf, Tensor) and self._recorder.reads.can_read(found_inf):
            flag = found_inf.reshape(()) > 0
            self._dropped = loop.steps_begun, flag if earlier is None else earlier[1].to(flag.device) & flag

    def _take_back(self, is_dropped: bool) -> None:
        if is_dropped:
            self._recorder.log.note(Note.UPDATE_DROPPED)

    def _compiling(self, has_begun: bool) -> None:
        if has_begun:
            self._recorder.enter(COMPILE)
        elif self._loop.is_training_thread():
            self._recorder.leave(COMPILE)
