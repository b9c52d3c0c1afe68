"""Breaks a few steps down, by module or with torch's profiler, and keeps their cost out of the run's speed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from mfu_meter.base.breakdown import ModuleRow, Profile
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.loop_state import LoopState
from mfu_meter.explain.module_sampler import ModuleSampler
from mfu_meter.explain.module_table import ModuleTable
from mfu_meter.explain.optimizers import Optimizers
from mfu_meter.explain.profiled_steps import ProfiledSteps
from mfu_meter.flops.estimating.steps import StepEstimator
from mfu_meter.timing.laps import Laps
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.phases import ASIDE, BUBBLE, DATA_WAIT, IN_STEP, OTHER
from mfu_meter.timing.step import TRAIN, Step
from mfu_meter.timing.sums import Sums
from mfu_meter.torch_glue import private

# A sampled step whose hooks took more than this share of it is not timed. Torch's own handling of them adds more.
_HARMLESS_SHARE = 0.01
# The most that closing waits for a trace to be read. The largest that is allowed takes about this long.
_READING_SECONDS = 20


class Explainer:
    """The recorder calls it on the training thread, and only from step `next_step` on or while it `is_active`.

    Any thread may read the results.
    """

    def __init__(
        self, mode: str, steps: StepEstimator, log: MarkLog, loop: LoopState, problems: Problems
    ) -> None:
        self._steps, self._records, self._log, self._loop, self._problems = (
            steps,
            steps.records,
            log,
            loop,
            problems,
        )
        self.sampler = ModuleSampler(self._records.models, problems, log.now, loop.is_training_thread)
        self.optimizers = Optimizers(self._records.models, problems)
        self._table = None if mode == "off" else ModuleTable(steps.traffic)
        self._profiled = ProfiledSteps(problems) if mode == "profile" else None
        self._can_time = mode != "off" and not private.moved(private.NEEDED_TO_TIME)
        self._began = 0.0  # the sampled or profiled step, on the host's clock
        self._is_profiling = False  # the open step began during a capture, or while its trace was being read
        self._seconds = 0.0

    @property
    def next_step(self) -> float:
        if self._profiled and (not self._profiled.is_done or self._profiled.profiler.is_reading):
            return 0
        return self.sampler.next_step if self._can_time else math.inf

    @property
    def is_active(self) -> bool:
        return self.sampler.timer is not None or self._is_profiling

    @property
    def seconds(self) -> float:
        """That explaining has cost."""
        return self._seconds + (self._profiled.profiler.cost_seconds if self._profiled else 0)

    @property
    def profile(self) -> Profile | None:
        return self._profiled.profiler.profile if self._profiled else None

    @property
    def ops_per_step(self) -> int | None:
        return counts[-1].ops if (counts := self._steps.traffic.latest) else None

    def modules(self, by_kind: Mapping[str, Sums]) -> tuple[ModuleRow, ...]:
        """They are of steps alone, and not of a rollout's calls."""
        sums, leads = max(by_kind.values(), key=lambda each: each.steps), self._log.timeline.leading_work
        return self._table.rows(self.sampler.samples, sums, leads) if self._table else ()

    def start(self, until: Cleanup) -> None:
        with self._problems.guard("watching updates"):
            self.optimizers.watch(until)
            if self._profiled:
                self._profiled.watch(until)

    def begin_step(self, kind: str, *, is_counted: bool) -> None:
        loop, number, peaks = self._loop, self._loop.steps_begun, self._records.peaks
        device = peaks.device_info.device if peaks.device_info else None
        self.sampler.abandon()  # an interrupt may have come as the last one ended
        if self._profiled:
            self._begin_profiled_step(self._profiled, device, is_counted)
        self._own_work(self.sampler.collect, number, is_brief=True)
        is_free = self._can_time and kind == TRAIN and not (is_counted or self._is_profiling)
        if is_free and self.sampler.is_due(number, loop.last_update_step, loop.steps_per_update):
            # The host's clock says nothing of an accelerator's work.
            has_clock = self._log.clock.events is not None or device == torch.device("cpu")
            if has_clock and self._records.models.are_alive and not peaks.several_devices:
                self._own_work(self.sampler.begin, number, Laps(self._log.now, self._log.clock.events))
            else:
                self.sampler.skip(number)
        self._began = self._log.now()

    def end_step(self, finish: Callable[[], Step]) -> Step:
        """`finish` gives the step's record, which is no part of any module's time."""
        if self._profiled and self._is_profiling:
            self._profiled.end_step()
            self._is_profiling = False
            # How much of the step was the profiler's is not known. Any amount keeps it from being timed.
            return replace(finish(), added_seconds=max(self._log.now() - self._began, 1e-9))
        if (timer := self.sampler.timer) is None:
            return finish()
        is_good = False
        with self._problems.guard("timing modules"):
            is_good = timer.finish(updated=self._loop.has_updated)
        timer.void()
        host_seconds, step = self._log.now() - self._began, finish()
        self._seconds += timer.hook_seconds
        self._own_work(
            self.sampler.end, self._loop.steps_begun, step, is_good, self._steps.planner.step_seconds
        )
        is_slowed = timer.hook_seconds > _HARMLESS_SHARE * host_seconds
        return replace(step, added_seconds=timer.hook_seconds) if is_slowed else step

    def abandon_step(self) -> None:
        self.sampler.abandon()
        if self._profiled:
            self._profiled.profiler.abandon()

    def phase_changed(self) -> None:
        timer, phase = self.sampler.timer, self._loop.phase
        if self._profiled and phase not in (*IN_STEP, OTHER, DATA_WAIT):
            self._profiled.interrupt(in_step=self._loop.in_step)
        if timer is not None and not timer.is_void:
            with self._problems.guard("timing modules"):
                timer.set_paused(phase not in IN_STEP, is_in_bubble=phase == BUBBLE)

    def catch_up(self) -> None:
        """For the training thread, as the meter closes and once the device has finished."""
        if self._profiled:
            self._profiled.interrupt(in_step=False)
        self._problems.attempt("timing modules", self.sampler.collect, self._loop.steps_begun)

    def wait_for_profile(self) -> None:
        if self._profiled and self._loop.steps_begun:
            self._profiled.finish(_READING_SECONDS)

    def _begin_profiled_step(
        self, profiled: ProfiledSteps, device: torch.device | None, is_counted: bool
    ) -> None:
        if self._records.has_functional_collectives and device == torch.device("cpu"):
            profiled.avoid_gloo_crash()
        if not profiled.is_done:
            self._log.mark(ASIDE, None)
            profiled.begin_step(self._loop.steps_begun, device, is_counted=is_counted)
            self._log.mark(self._loop.phase, None)
        self._is_profiling = profiled.profiler.is_running or profiled.profiler.is_reading

    def _own_work(self, action: Callable[..., None], *args: Any, is_brief: bool = False) -> None:
        """Inside a step. It is booked apart, unless it `is_brief`."""
        started = self._log.now() if is_brief else self._log.mark(ASIDE, None)
        try:
            action(*args)
        except Exception as error:
            self.sampler.release()
            self._problems.failed("timing modules", error)
        finally:
            self._seconds += (
                self._log.now() if is_brief else self._log.mark(self._loop.phase, None)
            ) - started
