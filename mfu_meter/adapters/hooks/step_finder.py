"""Finds where steps begin and end in a loop that does not say, from the order of what it does.

A step begins with a model's pass. It ends with the update, or, under accumulation, with its backward
pass: that is known only once the next pass or fetch begins, and the end is then dated back.
"""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

import torch
from torch.optim import Optimizer

from mfu_meter.adapters.hooks.eval_heuristics import EvalHeuristics
from mfu_meter.adapters.hooks.hooked_model import HookedModel
from mfu_meter.adapters.hooks.saves import holds_weights
from mfu_meter.adapters.hooks.trained_models import TrainedModels
from mfu_meter.core.live import Core
from mfu_meter.flops.batches import signature_of
from mfu_meter.flops.counting.fingerprint import thread_offset
from mfu_meter.flops.estimating.unsure import MISSED_PASS
from mfu_meter.timing.marks import Note
from mfu_meter.timing.phases import (
    AFTER_BACKWARD,
    AFTER_EVAL,
    CHECKPOINT,
    DATA_WAIT,
    EVAL,
    FORWARD,
    IN_STEP,
    OTHER,
    STEP,
)
from mfu_meter.torch_glue.patches import Call
from mfu_meter.torch_glue.private import in_backward

_MOST_SHAPED_PASSES = 8  # a step's cost is remembered by the shapes of this many of its passes
_MOST_PASSES = 4096
_MOST_RUNS_OF_GRAPHS = 64
_MOST_FETCHES = 64
_TWO_THREADS = "two threads train at once, and only one of them is counted at a time."
_USE_METER = "Use Meter, and put `with meter.step(batch):` around each step, outside any compiled function."

_this_thread = threading.local()  # tells threads apart, though a new one may get the id of one that has ended


@dataclass
class _OpenStep:
    number: int
    opener: HookedModel
    in_eval_mode: bool  # it is evaluation after all, unless a backward pass follows
    idle_since: float
    passes: int = 1
    has_new_batch: bool = False
    fetches: int = 0
    has_grad: bool = False
    has_backward: bool = False
    may_have_ended: bool = False  # no pass with a gradient has followed its last backward
    path_at_backward: int = 0
    thread_state: object = field(default_factory=lambda: vars(_this_thread))
    updated: set[int] = field(default_factory=set)
    is_complete: bool = False  # its updates ran in gradient hooks, so it ends with the backward pass


class StepFinder:
    def __init__(self, core: Core) -> None:
        self.trained = TrainedModels()
        self.steps = self.passes = self.updates = 0
        self.explains_no_steps = True
        self._recorder = core.recorder
        self._recorder.always_split = True
        self._problems = core.problems
        self._awaited: set[int] = set()  # the optimizers whose updates complete a step
        self._step: _OpenStep | None = None
        self._habits = EvalHeuristics()
        self._evaluated_lead: tuple[int, int] | None = None  # after which step, and of how many passes
        self._evaluating = self._no_grad_is_eval = self._in_update = self._awaits_backward = False
        self._stray_backward = False
        self._saving: Call | None = None
        self._owns_step = False  # also while it begins or ends, when `_step` does not say so
        self._passed_over: int | None = None  # another thread, whose last pass was a teacher's

    def expect(self, optimizer: Any) -> None:
        if new := self.trained.add_optimizer(optimizer):
            self._awaited.add(id(new))
            weakref.finalize(new, self._awaited.discard, id(new))

    def before_pass(self, watched: HookedModel, batch: Any, *, compiled: bool = False) -> None:
        if in_backward():
            return
        trains = watched.is_trained and torch.is_grad_enabled()
        if get_ident() != self._recorder.thread:
            self._follow_thread(watched, trains)
        if not self._is_ours():
            return
        self.passes += 1
        had_lead = self._step is not None and not self._step.has_grad
        if self._step:
            self._close_if_over(self._step, watched, trains)
        if self._step:
            self._continue(self._step, batch, compiled)
        elif self._evaluates(watched, trains):
            self._habits.fetched(None)
            self._set_evaluating(EVAL)
        elif not self._awaits_backward:
            self._begin(watched, batch)
            if trains and not had_lead:
                self._habits.lead_was_evaluation(0)
        if self._step and trains:
            self._step.has_grad, self._no_grad_is_eval = True, False
        # Node numbers show neither a pass without a gradient, nor which of two like models ran.
        if self._step and not (trains and watched is self.trained.main):
            thread_offset().value += watched.marks[torch.is_grad_enabled()]

    def after_pass(self) -> None:
        if self._step:
            self._step.idle_since = self._recorder.now()
            if self._step.may_have_ended and self._recorder.phase == FORWARD and self._is_ours():
                self._recorder.switch(AFTER_BACKWARD)
        elif self._recorder.phase == EVAL and self._evaluating and self._is_ours():
            self._recorder.switch(AFTER_EVAL)

    def after_backward(self, call: Call, has_raised: bool) -> None:
        if not call.kwargs.get("accumulate_grad", True) or in_backward() or not self._is_ours():
            return
        step = self._step
        self._awaits_backward, self._stray_backward = False, step is None
        if step and has_raised:
            self._abandon(Note.ABANDONED)
        elif step and step.is_complete:
            self._end()
        elif step:
            step.has_backward = step.may_have_ended = True
            step.path_at_backward = self._recorder.estimator.path

    def before_update(self, optimizer: Optimizer) -> None:
        self._in_update = True  # L-BFGS runs many passes inside one

    def after_update(self, optimizer: Optimizer | None) -> None:
        """None stands for a part of a compiled update, of which more may follow."""
        self._in_update = False
        is_known = optimizer is not None and (
            optimizer in self.trained.optimizers or not self.trained.optimizers
        )
        if not is_known or not self._is_ours():
            return
        self.updates += 1
        step, key = self._step, id(optimizer)
        if step is None:
            self._awaited |= {key} if self.trained.optimizers else set()
            if self._stray_backward and self._evaluating:
                self._habits.trains_in_eval_mode = True
            if self.updates == 3 and not self.steps and not self._evaluating:
                self._explain_no_steps()
            return
        if key in step.updated:  # the others take turns with it, as a generator does with its critic
            self._awaited &= step.updated
        step.updated.add(key)
        step.is_complete = step.updated >= self._awaited or key not in self._awaited
        if step.is_complete and not in_backward():
            self._end()

    def before_fetch(self, call: Call) -> None:
        source = call.args[0]
        if get_ident() != self._recorder.thread:
            return
        if self._is_ours():
            self._in_update = False
            self._end_before_fetch()
            self._habits.fetched(source)
            is_eval = self._no_grad_is_eval or (
                self._habits.trains_in_eval_mode is False and self.trained.in_eval_mode
            )
            is_eval = is_eval and self._step is None and not self._habits.feeds_training(source)
            self._set_evaluating(EVAL if is_eval else None)
        self._recorder.enter(DATA_WAIT)

    def after_fetch(self, call: Call, has_raised: bool) -> None:
        if get_ident() == self._recorder.thread and self._recorder.phase == DATA_WAIT:
            self._recorder.leave(DATA_WAIT)
            self.after_pass()

    def before_save(self, call: Call) -> None:
        recorder = self._recorder
        if recorder.has_lost_its_thread:
            self._take_over()
        if get_ident() != recorder.thread or self._saving is not None or recorder.phase == CHECKPOINT:
            return
        saved = call.args[0] if call.args else call.kwargs.get("obj")
        holds_state = recorder.checkpoints.awaits_save(recorder.steps_begun)
        if not holds_state and not holds_weights(saved, self.trained.weights()):
            return
        if self._step and self._step.may_have_ended and self._is_ours():
            self._end_earlier()
        if not recorder.in_step and recorder.phase != DATA_WAIT:
            self._saving = call
            recorder.enter(CHECKPOINT)

    def after_save(self, call: Call, has_raised: bool) -> None:
        if self._saving is call:
            if self._recorder.phase == CHECKPOINT:
                self._recorder.leave(CHECKPOINT, has_raised)
            self._saving = None

    def interrupted(self) -> None:
        """Ctrl-C came in the middle of one of these methods. The open step is dropped, whatever its state."""
        if self._recorder.is_training_thread() and self._owns_step:
            self._abandon(Note.ABANDONED)

    def finish(self) -> None:
        if self._step and self._step.may_have_ended and get_ident() != self._recorder.thread:
            self._take_over()
        if self._step and self._step.has_backward and self._is_ours():
            self._end_earlier()
        if not self.steps and (self.passes or self.updates) and self._recorder.last_step_at is None:
            self._explain_no_steps()

    def why_no_steps(self) -> str:
        if not self.passes:
            return "the model was never called as `model(batch)`, and hooks miss `forward` or other methods"
        return (
            "no backward pass or update was seen after the model's passes, as when a whole step is compiled"
        )

    def _explain_no_steps(self) -> None:
        if self.explains_no_steps:
            self._problems.warn(f"no step was found: {self.why_no_steps()}. {_USE_METER}", key="no steps")

    def _is_ours(self) -> bool:
        """False in another thread, and inside a step or phase that the user has opened."""
        recorder = self._recorder
        if not recorder.is_training_thread():
            return False
        if self._step and not (recorder.in_step and recorder.steps_begun == self._step.number):
            self._step, self._owns_step = None, False  # a step of the user's has taken its place
        if recorder.in_step:
            return self._step is not None and recorder.phase in IN_STEP
        return self._evaluating if recorder.phase in (EVAL, AFTER_EVAL) else recorder.phase == OTHER

    def _follow_thread(self, watched: HookedModel, trains: bool) -> None:
        """A pass in another thread. Evaluation and actors run beside a loop, so most do not move it."""
        recorder, step = self._recorder, self._step
        if self._evaluates(watched, trains):
            return
        if recorder.has_lost_its_thread:
            self._take_over()
        elif not trains:
            self._passed_over = None if watched.is_trained else get_ident()
        elif recorder.in_step and (step is None or (step.has_grad and not step.may_have_ended)):
            recorder.estimator.appraiser.doubt(_TWO_THREADS)
        elif recorder.in_step or recorder.phase in (OTHER, AFTER_EVAL):
            if self._passed_over == get_ident():
                recorder.estimator.unsure.add(MISSED_PASS)
            self._take_over()

    def _take_over(self) -> None:
        self._recorder.move_here()
        self._passed_over = None
        if self._step and self._step.may_have_ended:
            self._end_earlier()
        elif self._step:
            self._abandon(Note.ABANDONED)

    def _evaluates(self, watched: HookedModel, trains: bool) -> bool:
        habit = self._habits.trains_in_eval_mode
        if not trains and (self._no_grad_is_eval or watched.is_trained):
            return self._no_grad_is_eval or not watched.in_train_mode
        return not habit and (habit is False or not trains) and self.trained.in_eval_mode

    def _close_if_over(self, step: _OpenStep, watched: HookedModel, trains: bool) -> None:
        """A pass is about to begin. It may belong to the next step, or show that this one was none."""
        if step.has_backward:
            begins_anew = self._evaluates(watched, trains) or (watched is step.opener and not step.updated)
            if begins_anew and step.may_have_ended and not self._in_update:
                self._end_earlier()
        elif self._was_evaluation(step, watched, trains):
            self._abandon(Note.WAS_EVAL)
        elif watched.last_pass_raised or self._has_gone_cold(step):
            self._abandon(Note.ABANDONED)

    def _has_gone_cold(self, step: _OpenStep) -> bool:
        """As after Ctrl-C, or a pass by hand in a notebook."""
        return self._recorder.now() - step.idle_since > max(10 * self._recorder.estimator.step_seconds, 1)

    def _was_evaluation(self, step: _OpenStep, watched: HookedModel, trains: bool) -> bool:
        if watched.is_trained and step.in_eval_mode and not self._habits.trains_in_eval_mode:
            return watched.in_train_mode or not trains
        if step.has_grad:
            return False
        if not trains:
            self._no_grad_is_eval = self._habits.lead_is_evaluation(step.passes)
        return self._evaluates(watched, trains) or (trains and self._lead_was_evaluation(step.passes))

    def _lead_was_evaluation(self, passes: int) -> bool:
        """One that was taken for evaluation and then comes before the next step too was a teacher's."""
        if self._evaluated_lead == (self.steps - 1, passes):
            self._recorder.estimator.unsure.add(MISSED_PASS)
        if was_evaluation := self._habits.lead_was_evaluation(passes):
            self._evaluated_lead = self.steps, passes
        return was_evaluation

    def _begin(self, watched: HookedModel, batch: Any) -> None:
        recorder = self._recorder
        self._set_evaluating(None)
        self._owns_step = True
        self._owns_step = recorder.begin_step(batch)
        if self._owns_step:
            in_eval_mode = watched.is_trained and not watched.in_train_mode
            self._step = _OpenStep(recorder.steps_begun, watched, in_eval_mode, recorder.now())

    def _continue(self, step: _OpenStep, batch: Any, compiled: bool) -> None:
        step.passes += 1
        if step.may_have_ended:
            step.may_have_ended = not torch.is_grad_enabled()  # a teacher may come last
            self._recorder.switch(FORWARD)
        if step.has_new_batch:  # one backward pass over several batches
            step.has_new_batch = False
            self._recorder.add_batch(batch)
        elif step.passes <= _MOST_SHAPED_PASSES:
            self._recorder.estimator.extend(batch)
        elif not compiled:
            thread_offset().value += hash(signature_of(batch))
        most = _MOST_RUNS_OF_GRAPHS if compiled and not self.steps else _MOST_PASSES
        if step.passes > most and not step.has_backward:
            self._give_up()

    def _end_before_fetch(self) -> None:
        step = self._step
        if step is None:
            return
        step.fetches, step.has_new_batch = step.fetches + 1, True
        if step.has_backward:
            self._end_earlier()
        elif not step.has_grad or (step.in_eval_mode and not self._habits.trains_in_eval_mode):
            self._abandon(Note.WAS_EVAL)
        elif step.fetches > _MOST_FETCHES:
            self._give_up()

    def _give_up(self) -> None:
        """Leave the loop alone until it shows a backward pass."""
        self._abandon(Note.ABANDONED)
        self._awaits_backward = True
        if not self.steps:
            self._explain_no_steps()

    def _end_earlier(self) -> None:
        if self._step and self._step.thread_state is not vars(_this_thread):  # each numbers its nodes apart
            self._recorder.estimator.path = self._step.path_at_backward
        self._recorder.switch(STEP, Note.ENDED_EARLIER)
        self._end()

    def _end(self) -> None:
        step, self._step = self._step, None
        self.steps += 1
        if step and step.has_grad:
            self._habits.trained(in_eval_mode=step.in_eval_mode)
        self._recorder.end_step()
        self._owns_step = False

    def _abandon(self, note: Note) -> None:
        self._step = None
        self._recorder.abandon_step(note)
        self._owns_step = False

    def _set_evaluating(self, phase: str | None) -> None:
        if phase is not None or self._evaluating:
            self._evaluating = phase is not None
            self._recorder.switch(phase or OTHER)
