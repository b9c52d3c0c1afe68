"""Opens and closes a call that was expected, in place of the many methods that any other call goes through.

Between a large model's passes, the meter's code is no longer in the processor's caches, and each function that
it calls costs about a microsecond.
"""

from __future__ import annotations

from dataclasses import replace
from operator import add
from threading import get_ident
from typing import Any, NamedTuple

from mfu_meter.core.hooked_model import HookedModel
from mfu_meter.core.loop_state import LoopState
from mfu_meter.core.rollouts.call_reader import CallReader
from mfu_meter.core.rollouts.call_recorder import FOLD_AFTER_CALL, CallRecorder, Level
from mfu_meter.core.rollouts.turns import Turns
from mfu_meter.core.rollouts.wait_check import WaitCheck
from mfu_meter.flops.call_shapes import Call
from mfu_meter.flops.estimating.call_pricer import StridePlan
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.marks import CallBegan
from mfu_meter.timing.phases import AFTER_CALL, CALL, OTHER


class WholePath(NamedTuple):
    """What any call goes through, and a short cut has to keep true."""

    loop: LoopState
    log: MarkLog
    reader: CallReader
    calls: CallRecorder
    waits: WaitCheck
    turns: Turns


class ShortCut:
    """For one model's next calls: those of a `plan`, or without one, more like the `call` that has just ended.

    It is for the training thread, and holds until a step or a rollout begins or ends. While its call is open, all
    is as the whole path would have left it, so that can end or drop the call too.
    """

    def __init__(self, path: WholePath, hooked: HookedModel, call: Call, plan: StridePlan | None) -> None:
        self._loop, self._log, self._reader, self._calls, self._waits, self._turns = path
        loop, calls = path.loop, path.calls
        self._hooked, self._plan = hooked, plan
        self._model, self._length = path.reader.last_model, path.reader.shapes.length
        self._form = list(call.shape.form[1:])
        self._sizes = list((plan.first if plan else call).shape.sizes)  # of the next call
        self._around = loop.phase, loop.trains, loop.steps_begun, hooked.state(), *calls.levels
        self._pass = hooked, len(calls.levels)  # as `open_pass` has it
        self._level = Level(CALL, call)
        self._began: CallBegan | None = None
        is_step, share = not (loop.trains or loop.in_step), calls.records.share
        if plan is not None:
            self._level.record = plan.stride.first
            self._level.booked_with = replace(plan.stride, are_steps=is_step)
        elif is_step:
            self._began = CallBegan(True, share.samples(call.samples), share.tokens(call.tokens))

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the call was the one expected, and is now open."""
        loop, plan, calls, level = self._loop, self._plan, self._calls, self._level
        if get_ident() != loop.thread or loop.awaits_backward or plan is not calls.stride:
            return False
        if plan is not None and plan.calls == plan.stride.most_calls:
            return False
        try:
            if not (loop.trains or loop.phase is not OTHER or self._turns.take()):
                return False
            around = loop.phase, loop.trains, loop.steps_begun, self._hooked.state(), *calls.levels
            if (
                around == self._around
                and (loop.phase is OTHER or self._waits.not_due > 0)
                and self._reader.shapes.reads_as(self._form, self._sizes, self._length, args, kwargs)
                and (plan is not None or calls.price_again(level))
            ):
                calls.open_pass, self._reader.last_model = self._pass, self._model
                calls.levels.append(level)
                loop.open_phase(CALL)
                self._log.mark(CALL, self._began)
                if plan is not None:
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

    def end(self) -> bool:
        """Whether the call was one that `begin` has opened, with nothing unusual in it, and is now closed."""
        loop, levels, level = self._loop, self._calls.levels, self._level
        if not (levels and levels[-1] is level and loop.phase is CALL and get_ident() == loop.thread):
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
        self._hooked.short_cut = None
        if self._calls.open_pass is self._pass:
            self._calls.drop_to(self._pass[1])
            self._calls.open_pass = None
        if not self._calls.levels:
            self._turns.give_back()
