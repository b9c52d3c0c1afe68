"""Picks the few steps that are timed by module, and keeps what they show."""

from collections.abc import Callable
from typing import NamedTuple

from mfu_meter.base.cadence import QUIET_STEP, gap_below, next_drawn
from mfu_meter.base.problems import Problems
from mfu_meter.explain.module_table import TimeSample
from mfu_meter.explain.module_timer import Lap, ModuleTimer
from mfu_meter.flops.models import Models
from mfu_meter.timing.laps import Laps
from mfu_meter.timing.step import Step

_FIRST_STEP = 3  # the first is counted, and the second may still warm up, as DDP rebuilds its buckets
_SHARE_OF_TIME = 0.0005  # with counting's 0.4%, under half a percent in all
_SHORTEST_GAP = 1024  # steps, once a run is that long. Until then there is one sample for each doubling.
# The latest with an update, and as many without, so that the table follows a run that changes.
_MOST_SAMPLES = 7
_MOST_RETRIES = 2  # in a row, of a sample that a compile or the like made void
_MOST_WAITING_STEPS = 1000  # for the device to finish a sampled step; it is seldom over a few dozen behind


class _Waiting(NamedTuple):
    timer: ModuleTimer
    flops: float | None
    number: int
    updates: bool


class ModuleSampler:
    """For the training thread, except that any thread may call `abandon` and `release`, and read `samples`."""

    def __init__(
        self,
        models: Models,
        problems: Problems,
        now: Callable[[], float],
        is_training_thread: Callable[[], bool],
    ) -> None:
        self.samples: tuple[TimeSample, ...] = ()
        self.timer: ModuleTimer | None = None  # of the open step
        self._models = models
        self._problems = problems
        self._now = now
        self._is_training_thread = is_training_thread
        self._due = _FIRST_STEP
        self._retries = 0
        self._expects_update = False  # in the open step, or just after it
        self._waiting: _Waiting | None = None

    @property
    def next_step(self) -> int:
        """The next step that it must be told of. While a sample waits for the device, that is each one."""
        return 0 if self._waiting else self._due

    def is_due(self, number: int, last_update: int, steps_per_update: int) -> bool:
        """Under accumulation, the step that updates also reduces the gradients. So every other sample is of one."""
        if number < self._due or number == QUIET_STEP or self._waiting is not None:
            return False
        to_update = (last_update - number) % steps_per_update
        wants_update = bool(self.samples) and not self.samples[-1].updates
        self._expects_update = steps_per_update > 1 and not to_update
        if steps_per_update > 1 and wants_update != self._expects_update:
            self._due = number + (to_update or 1)
        return number >= self._due

    def begin(self, number: int, laps: Laps[Lap]) -> None:
        self._plan(number, 0)  # first, so that a sample that fails is not tried in every step
        self.timer = ModuleTimer(self._models, laps, self._now, self._is_training_thread)
        self.timer.start()

    def skip(self, number: int) -> None:
        self._plan(number, 0)

    def end(self, number: int, step: Step, is_good: bool, step_seconds: float) -> None:
        """`is_good` is what the timer's `finish` returned."""
        timer = self.timer
        assert timer is not None
        self._waiting = (
            _Waiting(timer, step.flops, number, step.updated or self._expects_update) if is_good else None
        )
        self.abandon()
        self._retries = 0 if is_good else self._retries + 1
        if 0 < self._retries <= _MOST_RETRIES:
            self._due = number + 1
        else:
            # Setting up and reading cost about as much again as the hooks.
            self._plan(number, 2 * timer.hook_seconds / _SHARE_OF_TIME / max(step_seconds, 1e-6))
        if timer.failure is not None:
            self._problems.failed("timing modules", timer.failure)
        self.collect(number)

    def collect(self, number: int) -> None:
        """Read the last sample, if the device has finished it."""
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return
        seconds = waiting.timer.laps.seconds()
        if seconds is None and number < waiting.number + _MOST_WAITING_STEPS:
            self._waiting = waiting
            return
        waiting.timer.laps.release()
        if seconds is not None:
            dropped = [each for each in self.samples if each.updates == waiting.updates][: 1 - _MOST_SAMPLES]
            kept = (each for each in self.samples if each not in dropped)
            self.samples = (
                *kept,
                TimeSample(waiting.flops or 0, waiting.updates, seconds, waiting.timer.compiled),
            )

    def abandon(self) -> None:
        if (timer := self.timer) is not None:
            timer.stop()
            if self._waiting is None or self._waiting.timer is not timer:
                timer.laps.release()
            self.timer = None

    def release(self) -> None:
        self.abandon()
        if (waiting := self._waiting) is not None:
            waiting.timer.laps.release()
            self._waiting = None

    def _plan(self, number: int, affordable_gap: float) -> None:
        self._due = next_drawn(number, gap_below(min(number, max(2 * affordable_gap, _SHORTEST_GAP))), seed=2)
