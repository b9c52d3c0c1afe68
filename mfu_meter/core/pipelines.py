"""Follows the schedules of `torch.distributed.pipelining`: when this rank's stages compute, and when they wait."""

from collections.abc import Callable
from functools import cache, partial
from threading import get_ident
from typing import Any

import torch

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts.rollouts import Rollouts
from mfu_meter.timing.marks import ChunkEnded
from mfu_meter.timing.phases import AFTER_BACKWARD, BACKWARD, BUBBLE, FORWARD, IN_STEP, STARTUP
from mfu_meter.torch_glue import events, private_pipelines
from mfu_meter.torch_glue.patches import Arguments, Tap
from mfu_meter.torch_glue.private import never_compiled

_MISSED_SCHEDULE = (
    "a pipeline's stages ran outside a schedule's `step` that the meter could see, so steps and samples may be "
    "miscounted. Import torch.distributed.pipelining before the meter opens, and call `schedule.step(...)`."
)
_tap = cache(Tap)  # one for each function, which all meters share


class Pipelines:
    """It acts on the training thread alone. After a Ctrl-C it may be told twice that a call has ended."""

    def __init__(self, recorder: Recorder, rollouts: Rollouts, problems: Problems, until: Cleanup) -> None:
        self._recorder, self._loop, self._share = recorder, recorder.loop, recorder.records.share
        self._rollouts, self._problems, self._until = rollouts, problems, until
        self._is_watching = False
        self._in_call = False  # of a schedule's `step`, in a step of the meter's or not
        self._fingerprint: int | None = None  # the open step's, while shapes are being inferred

    def watch_if_imported(self) -> None:
        if self._is_watching or not private_pipelines.is_imported():
            return
        self._is_watching = True
        with self._problems.guard("watching pipelines"):
            for targets, entered, left in (
                (private_pipelines.forward_work(), partial(self._before_work, FORWARD), self._after_work),
                (private_pipelines.backward_work(), partial(self._before_work, BACKWARD), self._after_work),
                (private_pipelines.shape_inference(), self._before_inference, self._after_inference),
                (private_pipelines.schedule_steps(), self._before_schedule, self._after_schedule),
            ):
                for target in targets:
                    _tap(*target).listen(self._until, self._safely(entered), self._safely(left))
            events.update_starts.use(self._until, self._safely(self._before_update))

    def _safely(self, action: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            if get_ident() == self._loop.thread:
                self._problems.attempt("following a pipeline", action, *args)

        return never_compiled(call)

    def _before_schedule(self, call: Arguments) -> None:
        loop, recorder, (schedule, *args) = self._loop, self._recorder, call.args
        self._in_call, trains = True, private_pipelines.trains(schedule)
        if trains or self._share.pipeline is None:  # evaluation may have a schedule of its own
            self._share.pipeline = private_pipelines.pipeline_of(schedule)
            recorder.split_every_step()
        batches = private_pipelines.given_batches(args, call.kwargs)
        if finder := self._rollouts.finder:
            finder.before_schedule(batches, trains=trains)
        self._rollouts.passes.ignore(True)
        if loop.in_step and loop.phase in IN_STEP:
            if not recorder.has_batch and len(batches) == 1:
                recorder.add_call(batches[0], is_own=True)
            loop.in_schedule = True
            recorder.switch(BUBBLE)

    def _after_schedule(self, call: Arguments, has_raised: bool) -> None:
        loop, recorder, schedule = self._loop, self._recorder, call.args[0]
        if not self._in_call:
            return
        self._after_inference(call, has_raised)
        if loop.in_schedule and loop.phase in IN_STEP:
            self._recorder.switch(AFTER_BACKWARD)
            needs_rows = self._share.splits_samples_among_stages and not recorder.has_batch
            if needs_rows and (rows := private_pipelines.received_rows(schedule)):
                recorder.add_call(torch.empty(rows, device="meta"), is_own=True)
        self._in_call = loop.in_schedule = False
        self._rollouts.passes.ignore(False)
        if finder := self._rollouts.finder:
            finder.after_schedule(trains=private_pipelines.trains(schedule), has_raised=has_raised)

    def _before_work(self, phase: str, call: Arguments) -> None:
        if self._loop.phase == BUBBLE:
            self._recorder.switch(phase)
        elif not self._in_call and self._rollouts.finder:
            self._recorder.records.doubt(_MISSED_SCHEDULE)

    def _after_work(self, call: Arguments, has_raised: bool) -> None:
        if self._loop.in_schedule and self._loop.phase in (FORWARD, BACKWARD):
            self._recorder.switch(BUBBLE, ChunkEnded(private_pipelines.stage_number(call.args[0])))

    def _before_inference(self, call: Arguments) -> None:
        """That work trains nothing, so it is left out of the step."""
        if self._loop.phase == BUBBLE:
            self._fingerprint = self._recorder.fingerprint
            self._recorder.enter(STARTUP)

    def _after_inference(self, call: Arguments, has_raised: bool) -> None:
        if self._fingerprint is not None:
            self._recorder.fingerprint, self._fingerprint = self._fingerprint, None
            self._recorder.leave(STARTUP)

    def _before_update(self, optimizer: object) -> None:
        """Stages wait for each other before it too, as when they clip their gradients by a common norm."""
        if self._loop.phase == AFTER_BACKWARD and self._share.pipeline is not None:
            self._recorder.switch(BUBBLE)
            self._recorder.switch(AFTER_BACKWARD)
