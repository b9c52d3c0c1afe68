"""A short cut for a hand-written loop whose calls repeat: as they were, or with each cache one token longer.

Between a large model's passes, the meter's code is no longer in the processor's caches, and each function that
it calls costs about a microsecond. So one method here does for such a call what the whole path does for any.
"""

from __future__ import annotations

from dataclasses import replace
from operator import add, sub
from threading import get_ident
from typing import Any

from mfu_meter.core.hooked_model import HookedModel
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts.call_recorder import FOLD_AFTER_CALL, CallRecorder, Level
from mfu_meter.core.rollouts.turns import Turns
from mfu_meter.core.rollouts.wait_check import WaitCheck
from mfu_meter.flops.call_shapes import Call, ShapeReader
from mfu_meter.flops.estimating.call_pricer import StridePlan
from mfu_meter.flops.estimating.polynomial import Point
from mfu_meter.timing.marks import CallBegan
from mfu_meter.timing.phases import AFTER_CALL, CALL, OTHER, WAIT
from mfu_meter.timing.step import DECODE

_LONGEST_STRIDE = 1024  # calls; each has its own marks, so the figures keep up however long it is


class Repeats:
    """For the training thread. Any call or rollout that takes the whole path ends the short cut.

    While a call is open, all is as the whole path would have left it, so that can end or drop the call too.
    """

    def __init__(
        self,
        recorder: Recorder,
        calls: CallRecorder,
        shapes: ShapeReader,
        waits: WaitCheck,
        turns: Turns,
    ) -> None:
        self._loop, self._log = recorder.loop, recorder.log
        self._calls = calls
        self._shapes = shapes
        self._waits = waits
        self._turns = turns
        # The latest call of the whole path, and by how much the sizes of such calls grow.
        self._last: Call | None = None
        self._growth: Point | None = None
        self._steady: tuple[Any, Point] | None = None  # a form, and a growth that it has shown twice running
        # Of the stride that is being followed.
        self._plan: StridePlan | None = None
        self._pass: tuple[HookedModel, int] | None = None  # as `open_pass` has it
        self._level = Level(CALL)
        self._began: CallBegan | None = None
        self._around: tuple[Any, ...] = ()  # the state of the loop and of the model between its calls
        self._form: list[Any] = []
        self._sizes: list[int] = []  # of its next call

    def follow(self, hooked: HookedModel, call: Call) -> None:
        """This call has just ended, by the whole path. The next ones take the short cut if their costs are known."""
        loop, calls, shape = self._loop, self._calls, call.shape
        growth = self._expected_growth(call)
        if growth is None or (any(growth) and call.kind != DECODE):
            return
        if calls.account is not None or loop.phase not in (OTHER, WAIT):
            return  # a rollout that may be evaluation is judged by its passes
        longest = _LONGEST_STRIDE if loop.phase is OTHER else min(self._waits.not_due, _LONGEST_STRIDE)
        sizes = tuple(map(add, shape.sizes, growth))
        plan = calls.open_stride(call._replace(shape=shape._replace(sizes=sizes)), growth, longest)
        if plan is None:
            return
        first, is_step = plan.stride.first, not (loop.trains or loop.in_step)
        if call.kind == DECODE:
            self._began = None
            self._level = Level(CALL, call, first, booked_with=replace(plan.stride, are_steps=is_step))
        else:  # the waits between these are booked apart, so each is booked by itself
            self._began = CallBegan(True, first.samples, first.tokens) if is_step else None
            self._level = Level(CALL, call, first)
        self._around = loop.phase, loop.trains, loop.steps_begun, hooked.state()
        self._form, self._sizes = list(shape.form[1:]), list(sizes)
        self._plan, self._pass, hooked.short_cut = plan, (hooked, len(calls.levels)), self

    def begin(self, hooked: HookedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the call was the one expected, and is now open."""
        loop, plan, calls = self._loop, self._plan, self._calls
        if plan is None or self._pass is None or hooked is not self._pass[0]:
            return False
        if get_ident() != loop.thread or plan.calls == plan.stride.most_calls:
            return False
        try:
            if not (loop.trains or loop.phase is not OTHER or self._turns.take()):
                return False
            if (
                plan is calls.stride
                and (loop.phase, loop.trains, loop.steps_begun, hooked.state()) == self._around
                and self._shapes.reads_as(self._form, self._sizes, args, kwargs)
            ):
                calls.open_pass = self._pass
                calls.levels.append(self._level)
                loop.open_phase(CALL)
                self._log.mark(CALL, self._began)
                plan.calls += 1
                self._sizes = [*map(add, self._sizes, plan.growth)]
                return True
        except BaseException as error:
            self._drop()
            if not isinstance(error, Exception):  # the whole path meets any other again, and reports it
                raise
        if not calls.levels:
            self._turns.give_back()
        return False

    def end(self, hooked: HookedModel) -> bool:
        """Whether the call was one that `begin` has opened, with nothing unusual in it, and is now closed."""
        loop, levels, level = self._loop, self._calls.levels, self._level
        if not (levels and levels[-1] is level and loop.phase is CALL and get_ident() == loop.thread):
            return False
        if self._pass is None or hooked is not self._pass[0]:
            return False
        try:
            phase, log = loop.outer_phases[-1], self._log
            loop.last_step_at = log.mark(
                AFTER_CALL if phase is OTHER else phase, level.booked_with or level.record
            )
            loop.phase = loop.outer_phases.pop()
            levels.pop()
            self._calls.open_pass = None
            if phase is OTHER:
                self._turns.give_back()
            else:
                self._waits.waits += 1
            if len(log.marks) > FOLD_AFTER_CALL:
                log.fold_if_free()
        except BaseException:
            self._drop()
            raise
        return True

    def _drop(self) -> None:
        if self._calls.open_pass is self._pass:
            self._calls.drop_to(self._pass[1] if self._pass else 0)
            self._calls.open_pass = None
        self._plan = None
        if not self._calls.levels:
            self._turns.give_back()

    def _expected_growth(self, call: Call) -> Point | None:
        """It outlasts calls of other forms, so that the next prompt's tokens need not show it again."""
        last, self._last, before = self._last, call, self._growth
        form, sizes = call.shape.form, call.shape.sizes
        plan, self._plan, self._growth = self._plan, None, None
        if plan is not None and not plan.calls:
            self._steady = None
        elif plan is None and last is not None and (last.kind, last.shape.form) == (call.kind, form):
            self._growth = growth = tuple(map(sub, sizes, last.shape.sizes))
            self._steady = ((call.kind, form), growth) if growth == before and not growth[0] else None
        if self._steady is None or self._steady[0] != (call.kind, form) or len(self._steady[1]) != len(sizes):
            return None
        return self._steady[1]
