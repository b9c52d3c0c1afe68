"""Finds where steps begin and end in a loop that does not say, from the order of what it does.

A step begins with a pass that has a gradient. It ends with the update, or, under accumulation, with its backward
pass: that is known only once the next pass or fetch begins, and the end is then dated back. That takes a mark after
each backward pass, which quick steps go without until the loop has once needed one.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from torch import is_grad_enabled, nn
from torch.optim import Optimizer

from mfu_meter.adapters.hooks.no_grad import NoGradPasses, tensors_given
from mfu_meter.adapters.hooks.trained_weights import TrainedWeights
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.core.callees import Callee, Pass
from mfu_meter.core.core import Core
from mfu_meter.flops.batches import signature_of
from mfu_meter.timing import phases
from mfu_meter.timing.phases import AFTER_BACKWARD, AFTER_EVAL, DATA_WAIT, EVAL, FORWARD, IN_STEP, OTHER, WAIT
from mfu_meter.timing.step import FORWARD_ONLY, TRAIN
from mfu_meter.torch_glue.patches import Arguments
from mfu_meter.torch_glue.private import creates_graph, in_backward, is_graphing_callables, never_compiled

# The shapes of this many passes go into a step's signature. Those of later ones only tag its fingerprint.
_MOST_SHAPED_PASSES = 8
# A step is dropped after this many passes, runs of compiled graphs or fetches with no backward pass. Each limit is
# far above what one backward pass covers: a recurrent model may be called for every position. The limit on graphs
# holds only until a step has been found, so that a loop whose whole step is compiled gets its warning soon.
_MOST_PASSES, _MOST_RUNS_OF_GRAPHS, _MOST_FETCHES = 65_536, 64, 64
# After so many backward passes with no pass of a trained model, they are some other model's training.
_MOST_FOREIGN_BACKWARDS = 32
_UPDATES_BEFORE_WARNING = 3  # that no step was found; the first may come before any hook is on
# A step with no backward pass is dropped if nothing has happened in it for as long as a stall takes.
_IDLE_STEPS, _IDLE_SECONDS = 10, 1
_TWO_THREADS = "two threads train at once, and only one of them is counted at a time."
_USE_METER = "Use Meter, and put `with meter.step(batch):` around each step, outside any compiled function."

_this_thread = threading.local()  # tells threads apart, though a new one may get the id of one that has ended


@dataclass(slots=True)
class _OpenStep:
    number: int
    opener: int | None  # the tag of the model whose next pass, after a backward pass, begins the next step
    thread_state: object
    is_own: bool = False  # a trained model has had a pass in it, or a known optimizer an update
    is_sure: bool = False  # to be training. Otherwise it is evaluation, unless a backward pass follows.
    in_eval_mode: bool = False  # the trained models have been, so far
    may_attack: bool = False  # it began in eval mode, with an input that takes a gradient
    attacks: bool = False  # and it has had some backward pass
    idle_since: float = 0
    passes: int = 1
    models: set[int] = field(default_factory=set)
    fetches: int = 0
    has_new_batch: bool = False  # a fetch has followed its last pass
    backwards: int = 0
    may_have_ended: bool = False  # no pass with a gradient has followed its last backward
    fingerprint_at_backward: int = 0
    updated: set[int] = field(default_factory=set)  # the ids of the optimizers that have stepped
    is_complete: bool = False  # its updates ran in gradient hooks, so it ends with the backward pass


class StepFinder:
    """Hooks call it from any thread. It acts on the training thread's, and leaves the user's own steps alone."""

    def __init__(self, core: Core) -> None:
        self.trained = TrainedWeights(core.models)
        self.steps = self.passes = self.updates = 0  # found or seen so far
        self.explains_no_steps = True
        self._recorder, self._loop, self._now = core.recorder, core.loop, core.recorder.log.now
        self._problems = core.problems
        self._rollouts, self._passes = core.rollouts, core.rollouts.passes
        self._passes.callees.are_trained = self.trained.include_any_of
        self._between = NoGradPasses(core)
        self._begin_at_backward = self._passes.safely(self._begin_unannounced)
        self._awaited: set[int] = set()  # the ids of the optimizers whose updates complete a step
        self._step: _OpenStep | None = None
        self._last = _OpenStep(0, None, None)  # that has ended
        self._owns_step = False  # also while it begins or ends, when `_step` does not say so
        self._in_update = self._has_seen_grad = self._has_missed_pass = False
        self._has_trained_in_eval_mode = False
        self._awaits_backward = False  # no step begins until the loop shows one
        self._teacher_thread: int | None = None  # another, whose last pass was of a model that is not trained

    def expect(self, optimizer: Any) -> None:
        if new := self.trained.add_optimizer(optimizer):
            self._loop.trains = True
            self._passes.callees.forget()
            self._awaited.add(id(new))
            weakref.finalize(new, self._awaited.discard, id(new))

    def before_pass(self, seen: Pass) -> None:
        loop, callee, between = self._loop, seen.callee, self._between
        if loop.in_capture:
            return
        self.passes += 1
        trains = seen.has_grad and (callee.is_trained or _may_train(seen))
        if trains and self._step is None and callee.is_training is False:
            trains = self._may_train_in_eval_mode(seen)
        if not self._is_ours():
            return
        if self._step:
            self._close_if_over(self._step, callee, trains)
        if self._step:
            self._continue(self._step, seen, trains)
        elif not trains:
            between.begin_pass(seen)
        elif between.in_eval and callee.is_training is False and between.judge.fetched_from is not None:
            between.switch_eval(True)  # validation that does not turn gradients off
        elif not self._awaits_backward and (step := self._begin(callee.tag, seen.batch)):
            self._add_pass(step, seen, trains)
            step.may_attack = step.in_eval_mode and any(each.requires_grad for each in tensors_given(seen))

    def after_pass(self, has_raised: bool = False) -> None:
        step = self._step
        if step is None:
            if not self._rollouts.end_pass(has_raised):
                self._between.after_pass()
        elif has_raised and not step.backwards:
            if self._is_ours():
                self._abandon()
        else:
            step.idle_since = self._now()
            if step.may_have_ended and self._loop.phase == FORWARD and self._is_ours():
                self._recorder.switch(AFTER_BACKWARD)

    def follow_thread(self, callee: Callee) -> bool:
        """Evaluation and RL actors run beside a loop, so only training moves the meter."""
        loop, step = self._loop, self._step
        trains = callee.is_trained and is_grad_enabled()
        trains &= callee.is_training is not False or self._last.in_eval_mode
        if not trains and self._rollouts.follow_thread():
            return True
        if not loop.has_lost_its_thread():
            if not trains:
                self._teacher_thread = None if callee.is_trained else get_ident()
                return False
            if loop.in_step and not (step and step.may_have_ended):
                self._recorder.records.doubt(_TWO_THREADS)
                return False
            is_in_rollout = loop.phase is WAIT and self._between.is_open
            if not (loop.in_step or is_in_rollout or loop.phase in (OTHER, AFTER_EVAL)):
                return False
        self._has_missed_pass |= self._teacher_thread == get_ident()
        self.take_over()
        return True

    def before_generation(self, model: nn.Module, rows: int, until: Cleanup) -> bool:
        """Whether it may be work. In a step that is under way it is, and so it is in a phase of the user's."""
        if not self._is_ours():
            return True
        if (callee := self._passes.callees.of(model)) is None:
            return self._step is not None
        self.passes += 1
        self._end_if_over()
        if self._step or self._between.begin_generation(callee, rows):
            return True
        until.add(self._between.after_pass)
        until.add(self._passes.ignore, False)
        self._passes.ignore(True)
        return False

    def before_schedule(self, batches: Sequence[Any], *, trains: bool) -> None:
        """One run of a pipeline's schedule is one step, whatever its passes are. Or it is evaluation."""
        self.end_what_is_over()
        if not self._is_ours():
            return
        self.passes += 1
        if self._step:  # passes by hand, which led to no backward
            self._abandon(was_eval=True)
        if not (trains or self._rollouts.no_grad == "work"):
            self._between.switch_eval(True)
        elif step := self._begin(None, batches[0], TRAIN if trains else FORWARD_ONLY):
            step.is_own = True
            for batch in batches[1:]:
                self._recorder.add_call(batch, is_new_batch=True)

    def after_schedule(self, *, trains: bool, has_raised: bool) -> None:
        if self._step is None or not self._is_ours():
            self._between.after_pass()
        elif trains or has_raised:
            self._backward_ended(self._step, has_raised)
        else:
            self._end()

    def end_what_is_over(self) -> None:
        """The loop has turned to something else. So a rollout is over, and so is a step that has had its backward."""
        if self._is_ours():
            self._between.end_rollout()
            self._end_if_over()

    def before_rollout(self) -> None:
        """The user is opening one."""
        self.end_what_is_over()
        if self._is_ours():
            self._between.end()

    def before_capture(self) -> None:
        """What torch has run to warm a graphed callable up was no step."""
        if self._step and self._is_ours() and is_graphing_callables():
            self._abandon()

    def take_over(self) -> None:
        """Make this the training thread."""
        self._recorder.move_here()
        self._teacher_thread = None
        if self._step and self._step.may_have_ended:
            self._end(is_late=True)
        elif self._step:
            self._abandon()

    @never_compiled
    def before_backward(self, call: Arguments) -> None:
        """With no step open, the model's forward pass was no module's call. That is counted as what led up to it."""
        if self._step is None and not in_backward() and not self._loop.in_capture:
            self._begin_at_backward(call)

    def after_backward(self, call: Arguments, has_raised: bool) -> None:
        if not in_backward() and self._is_ours() and (step := self._step) and not self._loop.in_capture:
            step.attacks = step.may_attack
            if self.is_for_weights(call):
                self._backward_ended(step, has_raised)
            else:
                step.idle_since = self._now()

    @never_compiled
    def before_update(self, optimizer: Optimizer) -> None:
        self._in_update = not self._loop.in_capture  # L-BFGS runs many passes inside one

    def after_update(self, optimizer: Optimizer | None) -> None:
        """None stands for a part of a compiled update, of which more may follow."""
        self._in_update, known = False, self.trained.optimizers
        is_anothers = optimizer is None or (known and optimizer not in known)
        if is_anothers or not self._is_ours() or self._loop.in_capture:
            return
        self.updates += 1
        step, key = self._step, id(optimizer)
        if step is None:
            self._awaited |= {key} if known else set()
            if self.updates == _UPDATES_BEFORE_WARNING and not self.steps:
                self._explain_no_steps()
            return
        if key in step.updated:  # the others take turns with it, as a generator does with its critic
            self._awaited &= step.updated
        step.updated.add(key)
        step.is_own, step.is_complete = True, step.updated >= self._awaited or key not in self._awaited
        if step.is_complete and not in_backward():
            self._end()

    def before_fetch(self, call: Arguments) -> None:
        if get_ident() != self._loop.thread:
            return
        self._passes.resume()
        if self._is_ours():
            self._in_update = False
            if self._step:
                self._end_before_fetch(self._step)
            self._between.before_fetch(call.args[0], bool(self._step), self._last.in_eval_mode)
        self._recorder.enter(DATA_WAIT)

    def after_fetch(self, call: Arguments, has_raised: bool) -> None:
        if get_ident() != self._loop.thread:
            return
        if self._loop.phase is DATA_WAIT:
            self._recorder.leave(DATA_WAIT)
        if self._step:
            self._step.idle_since = self._now()
        elif self._between.in_eval:
            self._between.after_pass()
        if has_raised and self._is_ours():
            self._between.judge.see_loader_run_out()

    def interrupted(self) -> None:
        """Ctrl-C came in the middle of one of these methods. The open step is dropped, whatever its state."""
        if get_ident() == self._loop.thread:
            self._rollouts.end_pass(has_raised=True)
            self._between.end_rollout()
        if self._loop.is_training_thread() and self._owns_step:
            self._abandon()

    def finish(self) -> None:
        if self._step and self._step.may_have_ended and get_ident() != self._loop.thread:
            self.take_over()
        step = self._step
        if step and step.backwards and (step.is_own or step.opener == self._last.opener) and self._is_ours():
            self._end(is_late=True)
        elif step and step.in_eval_mode and self._is_ours():
            self._abandon(was_eval=True)
        if self._loop.is_free():
            self._between.finish()
        if not self.steps and (self.passes or self.updates) and self._loop.last_step_at is None:
            self._explain_no_steps()

    def why_no_steps(self, fix: str) -> str:
        if not (self.updates or self._has_seen_grad):
            return 'the model never trained. To meter inference, pass no_grad="work", or --no-grad work to `run`.'
        return f"no backward pass or update was seen after the model's passes, as when a whole step is compiled. {fix}"

    def _explain_no_steps(self) -> None:
        if self.explains_no_steps:
            self._problems.warn(f"no step was found: {self.why_no_steps(_USE_METER)}", key="no steps")

    def _is_ours(self) -> bool:
        """False in another thread, and inside a step or phase that the user has opened."""
        loop = self._loop
        if get_ident() != loop.thread and not loop.is_training_thread():
            return False
        if self._step is not None:
            if loop.in_step and loop.steps_begun == self._step.number:
                return loop.phase in IN_STEP
            self._step, self._owns_step = None, False  # a step of the user's has taken its place
        if loop.in_step or loop.phase is OTHER:
            return not loop.in_step
        if loop.phase is WAIT:
            return self._between.is_open
        return self._between.in_eval and loop.phase in (EVAL, AFTER_EVAL)

    def is_for_weights(self, call: Arguments) -> bool:
        """With `autograd.grad`, a penalty or an attack asks for the input's, and an inner loop keeps the graph."""
        if call.kwargs.get("accumulate_grad", True):
            return True
        is_by_hand = not (self.trained.optimizers or self.updates or creates_graph(call.args))
        takes_weights = any(isinstance(each, nn.Parameter) for each in call.args[4])
        return is_by_hand and takes_weights and not is_graphing_callables()

    def _may_train_in_eval_mode(self, seen: Pass) -> bool:
        """Otherwise it is evaluation or inference that does not turn gradients off."""
        is_possible = not self.steps or self._has_trained_in_eval_mode
        is_possible = is_possible or any(each.requires_grad for each in tensors_given(seen))
        return is_possible and not self._between.only_infers

    def _begin_unannounced(self, call: Arguments) -> None:
        if self._is_ours() and self._loop.has_thread_to_itself() and self.is_for_weights(call):
            was_eval, was_awaited = self._between.is_evaluating, self._awaits_backward
            self._has_missed_pass |= was_eval or was_awaited
            if step := self._begin(None, None):
                step.is_own, step.in_eval_mode = was_eval or was_awaited or not self._has_seen_grad, was_eval

    def _close_if_over(self, step: _OpenStep, callee: Callee, trains: bool) -> None:
        """A pass is about to begin. It may belong to the next step, or show that this one was none."""
        evaluates = callee.is_trained and callee.is_training is False and not (trains or step.in_eval_mode)
        is_unlike = callee.is_trained and (
            callee.is_training or not trains
        )  # a pass with a gradient in eval mode
        is_attack = step.attacks and step.in_eval_mode and not self._last.in_eval_mode
        if step.may_have_ended and not (self._in_update or is_attack):
            if evaluates or (not step.updated and self._begins_next(step, callee, trains)):
                self._end(is_late=True, is_followed_at_once=trains)
        elif step.in_eval_mode and not step.is_sure and is_unlike:
            # An attack before each step is part of it. One that comes now and then is a test of robustness.
            is_usual = not self.steps or (self._last.attacks and step.passes <= 4 * self._last.passes)
            if not (is_attack and is_usual):
                self._abandon(was_eval=True)
        elif not step.backwards and self._has_been_idle(step):
            self._abandon()

    def _begins_next(self, step: _OpenStep, callee: Callee, trains: bool) -> bool:
        if not trains:  # it may come before the update, unless the loop accumulates
            return not (self._last.updated and self._loop.steps_per_update == 1)
        # With no optimizer, a model that was not in the last step begins one, as the next fold's or client's does.
        is_by_hand = self.steps > 0 and not (self.updates or self.trained.optimizers)
        return step.opener in (callee.tag, None) or (
            is_by_hand and callee.tag not in self._last.models | step.models
        )

    def _has_been_idle(self, step: _OpenStep) -> bool:
        """As after Ctrl-C, or a pass by hand in a notebook. A call or a rollout in the step is no idleness."""
        since = max(step.idle_since, self._loop.last_step_at or step.idle_since)
        return self._now() - since > max(
            _IDLE_STEPS * self._recorder.estimator.planner.step_seconds, _IDLE_SECONDS
        )

    def _begin(self, opener: int | None, batch: Any, kind: str = TRAIN) -> _OpenStep | None:
        between = self._between
        if between.judge.block or between.in_eval or between.is_open:
            between.end()
        self._owns_step, self._awaits_backward = True, False
        self._owns_step = self._recorder.begin_step(batch, kind=kind)
        if self._owns_step:
            self._step = _OpenStep(self._loop.steps_begun, opener, vars(_this_thread))
        return self._step

    def _add_pass(self, step: _OpenStep, seen: Pass, trains: bool) -> None:
        callee = seen.callee
        step.models.add(callee.tag)
        # Node numbers show neither a pass without a gradient, nor which of two like models ran.
        self._recorder.offset.value += callee.tag << trains
        if trains and callee.is_trained and not step.is_sure:
            step.is_own, step.in_eval_mode = True, callee.is_training is False
            if self._last.in_eval_mode or not step.in_eval_mode:
                step.is_sure = self._has_seen_grad = True
                self._between.see_step(seen)

    def _continue(self, step: _OpenStep, seen: Pass, trains: bool) -> None:
        step.passes, step.has_new_batch = step.passes + 1, step.has_new_batch or seen.has_new_batch
        # What came before the usual first pass was a stray one, such as a GAN's sample.
        is_first = trains and not step.backwards and step.opener != seen.callee.tag == self._last.opener
        if is_first:
            step.opener = seen.callee.tag
        if step.may_have_ended:
            step.may_have_ended = not seen.has_grad  # a teacher may come last
            self._recorder.split_every_step()
            if self._loop.phase is not phases.STEP:
                self._recorder.switch(FORWARD)
        if step.has_new_batch or step.passes <= _MOST_SHAPED_PASSES:
            self._recorder.add_call(seen.batch, is_new_batch=step.has_new_batch, is_own=is_first)
            step.has_new_batch = False
        elif seen.graph is None:
            self._recorder.offset.value += hash(signature_of(seen.batch))
        self._add_pass(step, seen, trains)
        most = _MOST_RUNS_OF_GRAPHS if seen.graph is not None and not self.steps else _MOST_PASSES
        if step.passes > most and not step.backwards:
            self._give_up()

    def _backward_ended(self, step: _OpenStep, has_raised: bool) -> None:
        step.backwards += 1
        if has_raised or (not step.is_own and step.backwards > _MOST_FOREIGN_BACKWARDS):
            self._abandon()
        elif step.is_complete:
            self._end()
        else:
            step.is_own |= not self._has_seen_grad
            step.may_have_ended, step.fingerprint_at_backward = step.is_own, self._recorder.fingerprint

    def _end_before_fetch(self, step: _OpenStep) -> None:
        step.fetches, step.has_new_batch = step.fetches + 1, True
        if step.backwards and step.is_own:
            self._end(is_late=True)
        elif not (step.is_sure or step.backwards):
            self._abandon(was_eval=True)
        elif step.fetches > _MOST_FETCHES:
            self._give_up()

    def _give_up(self) -> None:
        """Leave the loop alone until it shows a backward pass."""
        self._abandon()
        self._awaits_backward = True
        if not self.steps:
            self._explain_no_steps()

    def _end_if_over(self) -> None:
        if self._step and self._step.may_have_ended:
            self._end(is_late=True)
        elif self._step and self._step.in_eval_mode and not self._step.is_sure:
            self._abandon(was_eval=True)

    def _end(self, *, is_late: bool = False, is_followed_at_once: bool = False) -> None:
        """`is_late`: it ended with its last backward pass."""
        step, recorder = self._step or self._last, self._recorder
        self._last, self._step, self.steps = step, None, self.steps + 1
        self._has_trained_in_eval_mode |= step.in_eval_mode
        if not step.is_sure:
            self._between.see_step(None)
        if is_late:
            # Autograd numbers each thread's nodes apart, so on another thread the fingerprint cannot be read now.
            if step.thread_state is not vars(_this_thread):
                recorder.fingerprint = step.fingerprint_at_backward
            recorder.date_end_back(is_followed_at_once=is_followed_at_once)
        recorder.end_step()
        self._owns_step = False
        if self._has_missed_pass:
            self._has_missed_pass = False
            recorder.estimator.add_missed()

    def _abandon(self, *, was_eval: bool = False) -> None:
        self._step = None
        self._recorder.abandon_step(was_eval=was_eval)
        self._owns_step = False


def _may_train(seen: Pass) -> bool:
    """Of a model that no known optimizer updates. Another optimizer may, or the loop may train its input."""
    is_learning = seen.callee.has_gradients and seen.callee.is_training is not False
    return is_learning or any(each.requires_grad for each in tensors_given(seen))
