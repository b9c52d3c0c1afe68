"""Starts and stops the counters of steps, calls and the gaps between them, and lets each see only its own ops."""

from collections.abc import Collection

from mfu_meter.base.problems import Problems, describe
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.counting import kernels
from mfu_meter.flops.counting.count import Depth
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.records import Records
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.phases import CALL, DATA_WAIT, IN_STEP, OTHER, WAIT
from mfu_meter.torch_glue import mode_stack

OF_STEP, OF_CALL, OF_WAIT, OF_GAP = IN_STEP | {DATA_WAIT}, {CALL}, {WAIT}, {OTHER, DATA_WAIT}


class Counters:
    """For the training thread, but for `stop_all`. Whoever changes the phase calls `follow_phase` if any is `open`."""

    def __init__(self, loop: LoopState, log: MarkLog, records: Records, problems: Problems) -> None:
        self.open: dict[StepCounter, Collection[str]] = {}  # each with the phases that it counts in
        self._loop, self._log, self._records, self._problems = loop, log, records, problems

    def start(self, depth: Depth, phases: Collection[str]) -> StepCounter | None:
        """It is paused until the next `follow_phase`."""
        if not depth:
            return None
        depth = depth if depth is Depth.LIGHT or mode_stack.can_change() else Depth.LIGHT
        counter, is_between = None, phases is OF_GAP or phases is OF_WAIT
        is_its_thread = self._loop.has_thread_to_itself if is_between else self._loop.is_training_thread
        try:
            counter = StepCounter(self._records.attention, self._records.models, depth, is_its_thread)
            self.open[counter] = phases
            counter.start()
            counter.paused = True
        except Exception as error:
            self.stop(counter)
            self._records.stop_counting(f"watching a step failed ({describe(error)})")
            return None
        return counter

    def stop(self, counter: StepCounter | None) -> StepCounter | None:
        """Returns it, if its count is whole."""
        if counter is None or counter not in self.open:
            return None
        counter.stop()
        del self.open[counter]
        return None if counter.was_interrupted else counter

    def report(self, counter: StepCounter | None) -> None:
        """Once its count has been used: what went wrong in it, and what it has taught of earlier steps."""
        while self._records.corrections:
            self._log.note(self._records.corrections.pop())
        for doing, error in counter.failures if counter else ():
            self._problems.failed(doing, error)

    def follow_phase(self) -> None:
        """The latest counter that counts in this phase runs, and no other."""
        phase, innermost = self._loop.phase, None
        for counter, phases in reversed(tuple(self.open.items())):
            if innermost is None and phase in phases:
                innermost = counter
            elif counter.is_in_modes:
                counter.suspend(leaves_modes=phase in (CALL, WAIT) and mode_stack.can_change())
            elif not counter.paused or counter in kernels.listeners.users:
                counter.suspend()
        if innermost is not None and not innermost.was_interrupted:
            innermost.resume()

    def stop_all(self) -> None:
        for counter in tuple(self.open):
            counter.was_interrupted = True
            counter.stop()
        self.open.clear()
        kernels.remove_if_unused()

    def disown(self) -> None:
        """In a forked child, such as a loader's worker."""
        for counter in self.open:
            counter.suspend(leaves_modes=False)
        kernels.remove_if_unused()
