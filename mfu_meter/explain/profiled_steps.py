"""Picks the few steps that `explain="profile"` captures: whole cycles of accumulation, with nothing else between."""

import torch

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.explain.profiler import LiveProfiler
from mfu_meter.torch_glue import events

_FIRST_STEP = 5  # after the warm-up, and the first step that is timed by module
_LATEST_FIRST_STEP = 40  # for a loop that has shown no update by then
_FEWEST_STEPS = 3
_MOST_STEPS = 32  # bounds the trace, in a loop that accumulates for longer
_MOST_CAPTURES = 5  # a compile, a count or an evaluation can spoil one


class ProfiledSteps:
    """For the training thread. Until it `is_done`, it must be told of each step."""

    def __init__(self, problems: Problems) -> None:
        self.profiler = LiveProfiler(problems)
        self._problems = problems
        self._has_updated = False  # since the latest step began
        self._steps = self._captures = 0  # the first counts those of the capture that is under way
        self._has_trace = False

    @property
    def is_done(self) -> bool:
        has_run_out = self._captures >= _MOST_CAPTURES and not self.profiler.is_running
        return self._has_trace or self.profiler.has_given_up or has_run_out

    def watch(self, until: Cleanup) -> None:
        self.profiler.watch(until)
        events.updates.use(until, self._note_update)

    def begin_step(self, number: int, device: torch.device | None, *, is_counted: bool) -> None:
        follows_update, self._has_updated = self._has_updated, False
        if not self.profiler.is_running:
            is_due = number >= (_FIRST_STEP if follows_update else _LATEST_FIRST_STEP)
            if is_due and not is_counted and not self.is_done and device is not None:
                self._steps, self._captures = 0, self._captures + 1
                self.profiler.start(device)
        elif self._steps >= _MOST_STEPS or (
            follows_update and (self._steps >= _FEWEST_STEPS or not self.profiler.has_room)
        ):
            self._stop()
        elif is_counted:
            self.profiler.abandon()

    def avoid_gloo_crash(self) -> None:
        """Gloo notes a collective's end in the recording that saw it begin, even if that has been freed."""
        if not self._captures:
            self.profiler.give_up(
                "the steps use functional collectives, which can crash a profiler on a CPU."
            )

    def end_step(self) -> None:
        self._steps += 1

    def interrupt(self, *, in_step: bool) -> None:
        """Something other than a step is about to run. A capture that is at the end of a cycle is kept."""
        if self.profiler.is_running and self._steps and self._has_updated and not in_step:
            self._stop()
        else:
            self.profiler.abandon()

    def finish(self, seconds: float) -> None:
        """Once the capture has ended for good: wait so long for its trace, or say why there is none."""
        self.profiler.wait(seconds)
        if not self._has_trace and not self.profiler.has_given_up:
            cause = (
                "each capture was cut short, as by compiling, evaluation or the run's end"
                if self._captures
                else f"the run ended before step {_FIRST_STEP}, or before its first update"
            )
            self._problems.warn(f'explain="profile" has no profile, since {cause}.')

    def _stop(self) -> None:
        self._has_trace = True
        self.profiler.stop(self._steps)

    def _note_update(self, optimizer: object) -> None:
        self._has_updated = True
