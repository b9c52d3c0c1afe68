"""Spaces out the checks that are too slow for every step, and measures the loop's pace from one to the next."""

import math

# A check-up walks every parameter. These bound how late an unfrozen layer is noticed, in steps and in time.
_MOST_STEPS_APART = 50
_MOST_SECONDS_APART = 1.0


class Checkups:
    def __init__(self) -> None:
        self.next_step = 0
        self.step_seconds = math.inf  # roughly, and on the host's clock; unknown until the second check-up
        self._last: tuple[int, float] | None = None

    def note(self, step: int, now: float) -> None:
        """One is made as `step` begins. Early in a run, the gap is at most the run's length so far."""
        if self._last is not None:
            last_step, then = self._last
            self.step_seconds = max(now - then, 1e-9) / (step - last_step)
        self._last = step, now
        gap = min(_MOST_STEPS_APART, _MOST_SECONDS_APART / self.step_seconds, step)
        self.next_step = step + max(int(gap), 1)
