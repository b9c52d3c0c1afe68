"""Breaks a few steps down, by module or with torch's profiler, and keeps their cost out of the run's speed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from mfu_meter.base.breakdown import ModuleRow, Profile
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.loop_state import LoopState
from mfu_meter.explain.module_sampler import ModuleSampler
from mfu_meter.explain.module_table import ModuleTable
from mfu_meter.explain.optimizers import Optimizers
from mfu_meter.explain.profiled_steps import ProfiledSteps
from mfu_meter.flops.estimating.estimators import Estimators
from mfu_meter.flops.models import Models
from mfu_meter.timing.laps import Laps
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.phases import ASIDE, BUBBLE, DATA_WAIT, IN_STEP, OTHER
from mfu_meter.timing.step import TRAIN, Step
from mfu_meter.timing.sums import Sums
from mfu_meter.torch_glue import events, private

# A sampled step whose hooks took more than this share of it is not timed. Torch's own handling of them adds more.
_HARMLESS_SHARE = 0.01
# The most that closing waits for a trace to be read. The largest that is allowed takes about this long.
_READING_SECONDS = 20


class Explainer:
    """The recorder calls it on the training thread, and only from step `next_step` on or while it `is_active`.

    Any thread may call `stop`, and read the results.
    """

    def __init__(
        self,
        mode: str,
        models: Models,
        estimators: Estimators,
        log: MarkLog,
        loop: LoopState,
        problems: Problems,
    ) -> None:
        self._is_on = mode != "off"
        self._sampler = ModuleSampler(models, problems, log.now, loop.is_training_thread)
        self._profiled = ProfiledSteps(problems) if mode == "profile" else None
        self.optimizers = Optimizers(models, problems)
        self._models = models
        self._records = estimators.records
        self._estimator = estimators.of_steps(TRAIN)
        self._log = log
        self._loop = loop
        self._problems = problems
        self._can_time = self._is_on and not private.moved(private.NEEDED_TO_TIME)
        self._began = 0.0  # the sampled or profiled step, on the host's clock
        self._is_profiling = False  # the open step began during a capture, or while its trace was being read
        self._table = ModuleTable(self._estimator.traffic)
        self._seconds = 0.0

    @property
    def next_step(self) -> float:
        if self._profiled and (not self._profiled.is_done or self._profiled.profiler.is_reading):
            return 0
        return self._sampler.next_step if self._can_time else math.inf

    @property
    def is_active(self) -> bool:
        return self._sampler.timer is not None or self._is_profiling

    def start(self, until: Cleanup) -> None:
        with self._problems.guard("watching updates"):
            self.optimizers.watch(until)
            # Put on for a sampled step alone, the hook would recompile a compiled optimizer.
            if self._can_time:
                events.update_starts.use(until, lambda optimizer: None)
            if self._profiled:
                self._profiled.watch(until)

    def begin_step(self, kind: str, *, is_counted: bool) -> None:
        loop, sampler = self._loop, self._sampler
        number = loop.steps_begun
        sampler.abandon()  # an interrupt may have come as the last one ended
        if self._profiled:
            self._begin_profiled_step(self._profiled, is_counted)
        self._aside(lambda: sampler.collect(number), is_brief=True)
        is_free = kind == TRAIN and not is_counted and not self._is_profiling
        if (
            self._can_time
            and is_free
            and sampler.is_due(number, loop.last_update_step, loop.steps_per_update)
        ):
            self._aside(self._begin_sample)
        self._began = self._log.now()

    def end_step(self, finish: Callable[[], Step], *, updated: bool) -> Step:
        """`finish` gives the step's record, which is no part of any module's time."""
        timer = self._sampler.timer
        if self._profiled and self._is_profiling:
            self._profiled.end_step()
            self._is_profiling = False
            # How much of the step was the profiler's is not known. Any amount keeps it from being timed.
            return replace(finish(), added_seconds=max(self._log.now() - self._began, 1e-9))
        if timer is None:
            return finish()
        is_good = False
        with self._problems.guard("timing modules"):
            is_good = timer.finish(updated=updated)
        timer.void()
        host_seconds, step = self._log.now() - self._began, finish()
        number, pace = self._loop.steps_begun, self._estimator.planner.step_seconds
        self._seconds += timer.hook_seconds
        self._aside(lambda: self._sampler.end(number, step, is_good=is_good, step_seconds=pace))
        is_slowed = timer.hook_seconds > _HARMLESS_SHARE * host_seconds
        return replace(step, added_seconds=timer.hook_seconds) if is_slowed else step

    def abandon_step(self) -> None:
        self._sampler.abandon()
        if self._profiled:
            self._profiled.profiler.abandon()

    def ended_earlier(self) -> None:
        if timer := self._sampler.timer:
            timer.drop_gap()

    def phase_changed(self) -> None:
        timer, phase = self._sampler.timer, self._loop.phase
        if self._profiled and phase not in (*IN_STEP, OTHER, DATA_WAIT):
            self._profiled.interrupt(in_step=self._loop.in_step)
        if timer is None or timer.is_void:
            return
        with self._problems.guard("timing modules"):
            timer.set_paused(phase not in IN_STEP, is_in_bubble=phase == BUBBLE)

    def catch_up(self) -> None:
        """For the training thread, as the meter closes and once the device has finished."""
        if self._profiled:
            self._profiled.interrupt(in_step=False)
        with self._problems.guard("timing modules"):
            self._sampler.collect(self._loop.steps_begun)

    def stop(self) -> None:
        self._sampler.release()

    def wait_for_profile(self) -> None:
        if self._profiled and self._loop.steps_begun:
            self._profiled.finish(_READING_SECONDS)

    def disown(self) -> None:
        """In a forked child. The hooks do nothing there, and the events must not be freed."""
        if timer := self._sampler.timer:
            timer.void()

    @property
    def seconds(self) -> float:
        """That explaining has cost."""
        return self._seconds + (self._profiled.profiler.cost_seconds if self._profiled else 0)

    @property
    def profile(self) -> Profile | None:
        return self._profiled.profiler.profile if self._profiled else None

    @property
    def ops_per_step(self) -> int | None:
        counts = self._estimator.traffic.latest
        return counts[-1].ops if counts else None

    @property
    def sampled_steps(self) -> int:
        return len(self._sampler.samples)

    def modules(self, by_kind: Mapping[str, Sums]) -> tuple[ModuleRow, ...]:
        """They are of steps alone, and not of a rollout's calls."""
        sums = max(by_kind.values(), key=lambda each: each.steps)
        return self._table.rows(self._sampler.samples, sums, self._log.leading_work()) if self._is_on else ()

    @property
    def _device(self) -> torch.device | None:
        info = self._records.peaks.device_info
        return info.device if info else None

    def _begin_profiled_step(self, profiled: ProfiledSteps, is_counted: bool) -> None:
        if self._records.has_functional_collectives and self._device == torch.device("cpu"):
            profiled.avoid_gloo_crash()
        if not profiled.is_done:
            self._log.mark(ASIDE, None)
            profiled.begin_step(self._loop.steps_begun, self._device, is_counted=is_counted)
            self._log.mark(self._loop.phase, None)
        self._is_profiling = profiled.profiler.is_running or profiled.profiler.is_reading

    def _begin_sample(self) -> None:
        number, device, timing_events = self._loop.steps_begun, self._device, self._log.new_events()
        # The host's clock says nothing of an accelerator's work.
        has_clock = timing_events is not None or (device is not None and device.type == "cpu")
        if has_clock and self._models.are_alive and not self._records.peaks.several_devices:
            self._sampler.begin(number, Laps(self._log.now, timing_events))
        else:
            self._sampler.skip(number)

    def _aside(self, action: Callable[[], None], *, is_brief: bool = False) -> None:
        """Do the meter's own work inside a step, and book it apart unless it `is_brief`."""
        started = self._log.now()
        if not is_brief:
            self._log.mark(ASIDE, None)
        try:
            action()
        except Exception as error:
            self._sampler.release()
            self._problems.failed("timing modules", error)
        finally:
            if not is_brief:
                self._log.mark(self._loop.phase, None)
            self._seconds += self._log.now() - started
