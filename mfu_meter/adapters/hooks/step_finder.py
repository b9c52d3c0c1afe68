"""Finds where steps begin and end in a loop that does not say, from the order of what it does.

A step begins with a model's pass. It ends with the update, or, under accumulation, with its backward
pass: that is known only once the next pass or fetch begins, and the end is then dated back. That takes a
mark after each backward pass, which quick steps go without until the loop has once needed one.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from mfu_meter.adapters.hooks.eval_finder import EvalFinder
from mfu_meter.adapters.hooks.eval_heuristics import EvalHeuristics
from mfu_meter.adapters.hooks.rollout_finder import RolloutFinder
from mfu_meter.adapters.hooks.trained_models import TrainedModels
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.core.hooked_model import Arguments, HookedModel, batch_of
from mfu_meter.core.interface import InferringCore
from mfu_meter.flops.batches import signature_of
from mfu_meter.timing.phases import (
    AFTER_BACKWARD,
    AFTER_EVAL,
    DATA_WAIT,
    EVAL,
    FORWARD,
    IN_STEP,
    OTHER,
    STEP,
    WAIT,
)
from mfu_meter.timing.step import FORWARD_ONLY, TRAIN
from mfu_meter.torch_glue.patches import Call
from mfu_meter.torch_glue.private import in_backward

# The shapes of this many passes go into a step's signature. Those of later ones only tag its fingerprint.
_MOST_SHAPED_PASSES = 8
# A step is dropped after this many passes, runs of compiled graphs or fetches with no backward pass. Each limit is
# far above what one backward pass covers: a recurrent model may be called for every position. The limit on graphs
# holds only until a step has been found, so that a loop whose whole step is compiled gets its warning soon.
_MOST_PASSES = 4096
_MOST_RUNS_OF_GRAPHS = 64
_MOST_FETCHES = 64
_UPDATES_BEFORE_WARNING = 3  # that no step was found; the first may come before any hook is on
# A step with no backward pass is dropped if nothing has happened in it for as long as a stall takes.
_IDLE_STEPS, _IDLE_SECONDS = 10, 1
_TWO_THREADS = "two threads train at once, and only one of them is counted at a time."
_USE_METER = "Use Meter, and put `with meter.step(batch):` around each step, outside any compiled function."

_this_thread = threading.local()  # tells threads apart, though a new one may get the id of one that has ended


@dataclass(slots=True)
class _OpenStep:
    number: int
    first_model: HookedModel | None  # None for a run of a pipeline's schedule
    in_eval_mode: bool  # it is evaluation after all, unless a backward pass follows
    idle_since: float
    thread_state: object
    passes: int = 1
    has_new_batch: bool = False  # a fetch has followed its last pass
    fetches: int = 0
    has_grad: bool = False  # a trained model has had a pass with a gradient
    has_backward: bool = False
    may_have_ended: bool = False  # no pass with a gradient has followed its last backward
    fingerprint_at_backward: int = 0
    updated: set[int] = field(default_factory=set)  # the ids of the optimizers that have stepped
    is_complete: bool = False  # its updates ran in gradient hooks, so it ends with the backward pass


class StepFinder:
    """Hooks call it from any thread. It acts on the training thread's, and leaves the user's own steps alone."""

    def __init__(self, core: InferringCore) -> None:
        self.trained = TrainedModels()
        self.steps = self.passes = self.updates = 0  # found or seen so far
        self.explains_no_steps = True
        self._has_seen_grad = False
        self._core = core
        self._loop = core.loop
        self._heuristics = EvalHeuristics()
        self._eval = EvalFinder(core, self.trained, self._heuristics)
        self.rollouts = RolloutFinder(core, self.trained)
        self._is_generating = False  # so the passes are generate()'s
        self._awaited: set[int] = set()  # the ids of the optimizers whose updates complete a step
        self._step: _OpenStep | None = None
        self._owns_step = False  # also while it begins or ends, when `_step` does not say so
        self._in_update = False
        self._awaits_backward = False  # no step begins until the loop shows one
        self._had_backward_outside_step = False
        # Another thread, whose last pass was of a model that is not trained.
        self._teacher_thread: int | None = None

    def expect(self, optimizer: Any) -> None:
        if new := self.trained.add_optimizer(optimizer):
            self._core.expect_training()
            self._awaited.add(id(new))
            weakref.finalize(new, self._awaited.discard, id(new))

    def before_pass(self, hooked: HookedModel, arguments: Arguments, graph: int | None = None) -> None:
        loop, rollouts = self._loop, self.rollouts
        if self._core.rollouts.is_users and get_ident() == loop.thread:
            self._core.rollouts.before_pass(hooked, arguments, graph)
            return
        if in_backward() or loop.in_capture:
            return
        trains = hooked.is_trained and torch.is_grad_enabled()
        if trains and self._is_between_steps() and hooked.in_train_mode:  # as most steps begin
            self.passes += 1
            self._begin_with_gradient(hooked, arguments)
            return
        if not trains and rollouts.goes_on_with(hooked):
            self._core.rollouts.begin_pass(hooked, arguments, graph)
            return
        if trains and rollouts.takes_all and not (loop.trains or hooked.in_train_mode):
            trains = False  # inference that does not turn gradients off
        if get_ident() != loop.thread:
            self._follow_thread(hooked, trains)
        if get_ident() == loop.thread and self._core.rollouts.is_inside_call(hooked):
            return
        if trains and get_ident() == loop.thread:
            rollouts.end()
        if self._is_ours():
            self._place_pass(hooked, arguments, graph, trains)

    def after_pass(self, hooked: HookedModel | None = None) -> None:
        rollouts = self._core.rollouts
        if hooked and rollouts.calls.open_pass and rollouts.end_pass(hooked):
            return
        if self._step:
            self._step.idle_since = self._core.now()
            if self._step.may_have_ended and self._loop.phase == FORWARD and self._is_ours():
                self._core.switch(AFTER_BACKWARD)
        elif self._loop.phase == EVAL and self._eval.is_open and self._is_ours():
            self._core.switch(AFTER_EVAL)

    def before_new_batch(self) -> None:
        if self._step:
            self._step.has_new_batch = True

    def takes_any_pass(self) -> bool:
        return self._core.rollouts.takes_any_pass()

    def pass_raised(self, hooked: HookedModel) -> None:
        self._core.rollouts.pass_raised(hooked)

    def before_generation(self, model: nn.Module, rows: int, until: Cleanup) -> bool:
        """Whether it may be work. In a step that has a gradient it is, and so it is in a call."""
        loop, rollouts = self._loop, self.rollouts
        hooked = rollouts.owner_of(model)
        if get_ident() != loop.thread and not (
            hooked and rollouts.takes_all and self._core.rollouts.follow_thread()
        ):
            return False
        if not self._is_ours():
            return True
        step = self._step
        if step and step.has_grad and not step.may_have_ended:
            return not step.in_eval_mode or bool(self._heuristics.trains_in_eval_mode)
        if hooked is None and not rollouts.is_open:
            return False
        self.passes += 1
        wants = rollouts.wants_generation(hooked, rows)
        if step and step.may_have_ended:
            self._end_earlier()
        elif step and not (hooked and self._becomes_rollout(hooked)):
            self._abandon(was_eval=True)
        until.add(setattr, self, "_is_generating", False)
        self._is_generating = True
        if wants:
            self._eval.end()
            rollouts.begin_generation()
        else:
            rollouts.end()
            until.add(setattr, self._eval, "takes_no_grad", self._eval.takes_no_grad)
            until.add(self.after_pass)
            self._eval.takes_no_grad = True
            self._eval.switch(EVAL)
        return wants

    def before_rollout(self) -> None:
        """The user is opening one."""
        if self._is_ours():
            self.rollouts.end()
            self._eval.end()
            self.end_what_is_over()

    def before_schedule(self, batches: Sequence[Any], *, trains: bool) -> None:
        """One run of a pipeline's schedule is one step, whatever its passes are. Or it is evaluation."""
        self.end_what_is_over()
        if not self._is_ours():
            return
        self.passes += 1
        if self._step:  # passes by hand, which led to no backward
            self._abandon(was_eval=True)
        if not (trains or self.rollouts.takes_all):
            self._eval.switch(EVAL)
            return
        self._begin(None, batches[0], TRAIN if trains else FORWARD_ONLY)
        if self._step:
            self._step.has_grad, self._eval.takes_no_grad = trains, False
            for batch in batches[1:]:
                self._core.add_call(batch, is_new_batch=True)

    def after_schedule(self, *, trains: bool, has_raised: bool) -> None:
        if self._step is None or not self._is_ours():
            self.after_pass()
        elif trains or has_raised:
            self._backward_ended(has_raised)
        else:
            self._end()

    def end_what_is_over(self) -> None:
        """The loop has turned to something else. So a rollout is over, and so is a step that has had its backward."""
        if self._is_ours():
            self.rollouts.end()
        if self._step and self._step.may_have_ended and self._is_ours():
            self._end_earlier()

    def take_over(self) -> None:
        """Make this the training thread."""
        self._core.move_here()
        self._teacher_thread = None
        if self._step and self._step.may_have_ended:
            self._end_earlier()
        elif self._step:
            self._abandon()

    def after_backward(self, call: Call, has_raised: bool) -> None:
        is_whole = call.kwargs.get("accumulate_grad", True) and not (in_backward() or self._loop.in_schedule)
        if is_whole and self._is_ours():
            self._backward_ended(has_raised)

    def _backward_ended(self, has_raised: bool) -> None:
        step = self._step
        self._awaits_backward, self._had_backward_outside_step = False, step is None
        if step and has_raised:
            self._abandon()
        elif step and step.is_complete:
            self._end()
        elif step:
            step.has_backward = step.may_have_ended = True
            step.fingerprint_at_backward = self._core.fingerprint()

    def before_update(self, optimizer: Optimizer) -> None:
        self._in_update = not self._loop.in_capture  # L-BFGS runs many passes inside one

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
            if self._had_backward_outside_step and self._eval.is_open:
                self._heuristics.trains_in_eval_mode = True
            if self.updates == _UPDATES_BEFORE_WARNING and not self.steps and not self._eval.is_open:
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
        if get_ident() != self._loop.thread:
            return
        if self._is_ours():
            self._in_update = False
            self.rollouts.end()
            self.rollouts.see_fetch(source, is_loader=isinstance(source, DataLoader))
            if self._step:
                self._end_before_fetch(self._step)
            self._heuristics.fetched(source)
            evaluates = not self._step and self._eval.takes_fetch(source) and not self.rollouts.takes_all
            self._eval.switch(EVAL if evaluates else None)
        self._core.enter(DATA_WAIT)

    def after_fetch(self, call: Call, has_raised: bool) -> None:
        if get_ident() != self._loop.thread:
            return
        if has_raised:
            self.rollouts.see_loader_run_out()
        if self._loop.phase == DATA_WAIT:
            self._core.leave(DATA_WAIT)
            if self._step or self._eval.is_open:
                self.after_pass()

    def interrupted(self) -> None:
        """Ctrl-C came in the middle of one of these methods. The open step is dropped, whatever its state."""
        self._core.rollouts.drop_pass()
        if get_ident() == self._loop.thread and not self._core.rollouts.is_users:
            self.rollouts.end()
        if self._loop.is_training_thread() and self._owns_step:
            self._abandon()

    def finish(self) -> None:
        if self._step and self._step.may_have_ended and get_ident() != self._loop.thread:
            self.take_over()
        if self._step and self._step.has_backward and self._is_ours():
            self._end_earlier()
        if self._loop.is_free():
            self.rollouts.finish()
        if not self.steps and (self.passes or self.updates) and self._loop.last_step_at is None:
            self._explain_no_steps()

    def why_no_steps(self, fix: str) -> str:
        if not self.passes:
            return f"the model was never called as `model(batch)`, and hooks miss `forward` or other methods. {fix}"
        if not (self.updates or self._has_seen_grad):
            return 'the model never trained. To meter inference, pass no_grad="work", or --no-grad work to `run`.'
        return f"no backward pass or update was seen after the model's passes, as when a whole step is compiled. {fix}"

    def _explain_no_steps(self) -> None:
        if self.explains_no_steps:
            self._core.problems.warn(f"no step was found: {self.why_no_steps(_USE_METER)}", key="no steps")

    def _is_ours(self) -> bool:
        """False in another thread, and inside a step or phase that the user has opened."""
        loop = self._loop
        if get_ident() != loop.thread and not loop.is_training_thread():
            return False
        if self._step and not (loop.in_step and loop.steps_begun == self._step.number):
            self._step, self._owns_step = None, False  # a step of the user's has taken its place
        if loop.in_step:
            return self._step is not None and loop.phase in IN_STEP
        if loop.phase is WAIT:
            return self.rollouts.is_open
        return self._eval.is_open if loop.phase in (EVAL, AFTER_EVAL) else loop.phase == OTHER

    def _is_between_steps(self) -> bool:
        """On the training thread, with no step, evaluation or rollout to end first."""
        loop = self._loop
        is_busy = self._step or self._awaits_backward or self.rollouts.is_open or loop.in_step
        return loop.phase is OTHER and not is_busy and get_ident() == loop.thread

    def _begin_with_gradient(self, hooked: HookedModel, arguments: Arguments) -> None:
        self.rollouts.see_step(hooked, arguments)
        self._begin(hooked, batch_of(*arguments))
        self._heuristics.prefix_was_evaluation(0)
        if self._step:
            self._note_pass(self._step, hooked, True)

    def _place_pass(self, hooked: HookedModel, arguments: Arguments, graph: int | None, trains: bool) -> None:
        """It goes to a rollout, to evaluation, to the open step, or to a new one."""
        rollouts = self.rollouts
        self.passes += 1
        had_prefix = self._step is not None and not self._step.has_grad
        if self._step and self._step.has_grad:
            self._close_if_over(self._step, hooked, trains)
        may_be_rollout = not (trains or self._is_generating or self._step_has_grad())
        if may_be_rollout:
            rollouts.see_pass(hooked, arguments)
        if self._step and had_prefix:
            self._close_prefix_if_over(self._step, hooked, trains)
        evaluates = self._step is None and self._eval.takes_pass(hooked, trains)
        if may_be_rollout and self._step is None and rollouts.wants(hooked, evaluates=evaluates):
            self._eval.end()
            rollouts.begin_pass(hooked, arguments, graph)
            return
        rollouts.end()
        if evaluates:
            self._heuristics.fetched(None)
            self._eval.switch(EVAL)
            return
        if trains and not self._step_has_grad():
            rollouts.see_step(hooked, arguments)
        if self._step:
            self._continue(self._step, batch_of(*arguments), trains, graph is not None)
        elif not self._awaits_backward:
            self._begin(hooked, batch_of(*arguments))
            if trains and not had_prefix:
                self._heuristics.prefix_was_evaluation(0)
        if self._step and may_be_rollout:
            rollouts.note_prefix(hooked, arguments, graph, is_first=self._step.passes == 1)
        if self._step:
            self._note_pass(self._step, hooked, trains)

    def _step_has_grad(self) -> bool:
        return self._step is not None and self._step.has_grad

    def _note_pass(self, step: _OpenStep, hooked: HookedModel, trains: bool) -> None:
        hooked.last_step = step.number
        if trains:
            step.has_grad, self._eval.takes_no_grad = True, False
            self._has_seen_grad |= not step.in_eval_mode
        # Node numbers show neither a pass without a gradient, nor which of two like models ran.
        if not (trains and hooked is self.trained.main):
            self._core.add_to_fingerprint(hooked.tags[torch.is_grad_enabled()])

    def _follow_thread(self, hooked: HookedModel, trains: bool) -> None:
        """A pass in another thread. Evaluation and RL actors run beside a loop, so only training moves the meter."""
        loop, step = self._loop, self._step
        if not trains and self.rollouts.takes_all and self._core.rollouts.follow_thread():
            return
        if self._eval.takes_pass(hooked, trains):
            return
        if loop.has_lost_its_thread():
            self.take_over()
        elif not trains:
            self._teacher_thread = None if hooked.is_trained else get_ident()
        elif loop.in_step and (step is None or (step.has_grad and not step.may_have_ended)):
            self._core.doubt(_TWO_THREADS)
        elif (
            loop.in_step
            or loop.phase in (OTHER, AFTER_EVAL)
            or (loop.phase is WAIT and self.rollouts.is_open)
        ):
            if self._teacher_thread == get_ident():
                self._core.note_missed_pass()
            self.take_over()

    def _close_if_over(self, step: _OpenStep, hooked: HookedModel, trains: bool) -> None:
        """A pass is about to begin. It may belong to the next step, or show that this one was none."""
        if step.has_backward:
            begins_anew = self._eval.takes_pass(hooked, trains) or (
                (step.first_model in (hooked, None) or self._takes_its_turn(step, hooked))
                and not step.updated
            )
            if begins_anew and step.may_have_ended and not self._in_update:
                self._end_earlier()
        elif self._was_evaluation(step, hooked, trains):
            self._abandon(was_eval=True)
        elif hooked.last_pass_raised or self._has_been_idle(step):
            self._abandon()

    def _takes_its_turn(self, step: _OpenStep, hooked: HookedModel) -> bool:
        """With no optimizer, a model that was not in the last step begins one, as the next fold's or client's does."""
        has_optimizer = self.updates or self.trained.optimizers
        return bool(self.steps) and not has_optimizer and hooked.last_step < step.number - 1

    def _close_prefix_if_over(self, step: _OpenStep, hooked: HookedModel, trains: bool) -> None:
        """Likewise, for a step that has had no pass with a gradient."""
        if step.has_backward or hooked.last_pass_raised:
            self._close_if_over(step, hooked, trains)
        elif self._was_evaluation(step, hooked, trains):
            if trains or not self._becomes_rollout(hooked):
                self._abandon(was_eval=True)
        elif not trains and self.rollouts.is_generating:
            self._becomes_rollout(hooked)
        elif self._has_been_idle(step):
            self._abandon()

    def _becomes_rollout(self, hooked: HookedModel) -> bool:
        """For the open step, which has had no pass with a gradient."""
        if has_become := self.rollouts.take_prefix(hooked):
            self._step, self._owns_step, self._eval.takes_no_grad = None, False, False
        return has_become

    def _has_been_idle(self, step: _OpenStep) -> bool:
        """As after Ctrl-C, or a pass by hand in a notebook. A call or a rollout in the step is no idleness."""
        since = max(step.idle_since, self._loop.last_step_at or step.idle_since)
        return self._core.now() - since > max(_IDLE_STEPS * self._core.step_seconds, _IDLE_SECONDS)

    def _was_evaluation(self, step: _OpenStep, hooked: HookedModel, trains: bool) -> bool:
        if hooked.is_trained and step.in_eval_mode and not self._heuristics.trains_in_eval_mode:
            return hooked.in_train_mode or not trains
        if step.has_grad:
            return False
        if not trains:
            self._eval.takes_no_grad = self._heuristics.prefix_is_evaluation(step.passes)
        return self._eval.takes_pass(hooked, trains) or (
            trains and self._eval.takes_prefix(self.steps, step.passes)
        )

    def _begin(self, hooked: HookedModel | None, batch: Any, kind: str = TRAIN) -> None:
        if self._eval.is_open:
            self._eval.switch(None)
        self._owns_step = True
        self._owns_step = self._core.begin_step(batch, kind=kind)
        if self._owns_step:
            in_eval_mode = hooked is not None and hooked.is_trained and not hooked.in_train_mode
            self._step = _OpenStep(
                self._loop.steps_begun, hooked, in_eval_mode, self._core.now(), vars(_this_thread)
            )

    def _continue(self, step: _OpenStep, batch: Any, trains: bool, compiled: bool) -> None:
        step.passes += 1
        if step.may_have_ended:
            step.may_have_ended = not torch.is_grad_enabled()  # a teacher may come last
            self._core.split_every_step()
            if self._loop.phase is not STEP:
                self._core.switch(FORWARD)
        if step.has_new_batch:  # one backward pass over several batches
            step.has_new_batch = False
            self._core.add_call(batch, is_new_batch=True)
        elif (
            trains and not step.has_grad and step.first_model and step.first_model.is_trained
        ):  # which has only acted
            self._core.recount_batch(batch)
        elif step.passes <= _MOST_SHAPED_PASSES:
            self._core.add_call(batch, is_new_batch=False)
        elif not compiled:
            self._core.add_to_fingerprint(hash(signature_of(batch)))
        most = _MOST_RUNS_OF_GRAPHS if compiled and not self.steps else _MOST_PASSES
        if step.passes > most and not step.has_backward:
            self._give_up()

    def _end_before_fetch(self, step: _OpenStep) -> None:
        step.fetches, step.has_new_batch = step.fetches + 1, True
        if step.has_backward:
            self._end_earlier()
        elif not step.has_grad or (step.in_eval_mode and not self._heuristics.trains_in_eval_mode):
            self._abandon(was_eval=True)
        elif step.fetches > _MOST_FETCHES:
            self._give_up()

    def _give_up(self) -> None:
        """Leave the loop alone until it shows a backward pass."""
        self._abandon()
        self._awaits_backward = True
        if not self.steps:
            self._explain_no_steps()

    def _end_earlier(self) -> None:
        step = self._pop_finished_step()
        self._core.split_every_step()
        # Autograd numbers each thread's nodes apart, so on another thread the fingerprint cannot be read now.
        has_moved = step is not None and step.thread_state is not vars(_this_thread)
        self._core.end_step_earlier(step.fingerprint_at_backward if step and has_moved else None)
        self._owns_step = False

    def _end(self) -> None:
        self._pop_finished_step()
        self._core.end_step()
        self._owns_step = False

    def _pop_finished_step(self) -> _OpenStep | None:
        step, self._step = self._step, None
        self.steps += 1
        if step and step.has_grad:
            self._heuristics.trained(in_eval_mode=step.in_eval_mode)
        return step

    def _abandon(self, *, was_eval: bool = False) -> None:
        self._step = None
        self._core.abandon_step(was_eval=was_eval)
        self._owns_step = False
