"""One meter's rollouts and inference: which passes and generations are work, and the rollouts that a user opens."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any, Protocol

from torch import is_grad_enabled, nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.callees import Callee, Pass
from mfu_meter.core.passes import Listener, Passes
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts.call_reader import CallReader
from mfu_meter.core.rollouts.calls import Calls
from mfu_meter.core.rollouts.generation import Generations
from mfu_meter.core.rollouts.thread_claim import ThreadClaim
from mfu_meter.timing.marks import CallBegan
from mfu_meter.timing.phases import AFTER_EVAL, EVAL, IN_STEP, OTHER, WAIT
from mfu_meter.torch_glue.private import never_compiled

_TWO_THREADS = "two threads call the model at once, and only one of them is counted at a time."


class LoopFinder(Protocol):
    """A way in that infers the loop. It is told of these, besides the passes."""

    def before_generation(self, model: nn.Module, rows: int, until: Cleanup) -> bool: ...
    def before_rollout(self) -> None: ...
    def before_capture(self) -> None: ...
    def before_schedule(self, batches: Sequence[Any], *, trains: bool) -> None: ...
    def after_schedule(self, *, trains: bool, has_raised: bool) -> None: ...


class Rollouts:
    """It listens to passes inside a user's rollout, and outside steps if the option `no_grad` says what those are."""

    def __init__(self, recorder: Recorder, passes: Passes, no_grad: str, problems: Problems) -> None:
        self.calls, self.passes, self.no_grad = Calls(recorder), passes, no_grad
        self.generations = Generations(recorder, self.calls, passes, self._admits, problems)
        self.finder: LoopFinder | None = None
        self._is_users = False  # a rollout that the user opened is open
        self._recorder, self._loop, self._problems = recorder, recorder.loop, problems
        self._reader, self._claim = CallReader(), ThreadClaim()
        self._outer_listener: Listener | None = None  # around the user's rollout
        self._is_in_pass = self._is_evaluating = False  # its own call, or its own phase `eval`, is open
        passes.takes_any = lambda: self._is_users or no_grad == "work"

    @never_compiled
    def begin_rollout(self) -> bool:
        """Whether a rollout was opened, inside a step or outside any. If so, `end_rollout` must follow."""
        loop = self._loop
        if get_ident() != loop.thread and not self._move_here():
            return False
        if self._is_users and WAIT in (*loop.outer_phases, loop.phase):
            return False
        try:
            self._end_users_rollout()
            self.passes.resume()
            if self.finder is not None:
                self.finder.before_rollout()
            if loop.phase is not OTHER and loop.phase not in IN_STEP:
                return False
            self.generations.watch()
            self._is_users, self._outer_listener = True, self.passes.listener
            self.calls.begin_rollout()
            self.passes.listen(self)
        except Exception as error:
            self._problems.failed("beginning a rollout", error)
        except BaseException:  # Ctrl-C, after which no `with` block would end the rollout
            self._end_users_rollout()
            raise
        return self._is_users

    @never_compiled
    def end_rollout(self) -> None:
        if not self._is_users or self._loop.thread is None:
            return
        try:
            self.calls.end_rollout()
            if self._loop.in_step and (calls := self.calls.calls_in_rollout):
                self._recorder.add_gathered([[0] * calls])  # a list, whose length is read as a shape
            self._recorder.reads.collect()
        except Exception as error:
            self._problems.failed("ending a rollout", error)
        finally:
            self._end_users_rollout()

    def begin_pass(self, seen: Pass) -> None:
        """Record it as a call."""
        loop, reader, share = self._loop, self._reader, self._recorder.records.share
        if not (loop.trains or self.calls.in_rollout or (self._claim.take() and get_ident() == loop.thread)):
            self._claim.give_back()  # another thread has taken the meter over since this one looked
            self._recorder.records.doubt(_TWO_THREADS)
            return
        self._is_in_pass, state = True, seen.callee.state()
        call, began, is_step = reader.read(state, seen), None, not (loop.trains or loop.in_step)
        if is_step or reader.follows_prompt:
            began = CallBegan(
                is_step, share.samples(call.samples), share.tokens(call.tokens), reader.follows_prompt
            )
        self.calls.begin_call(call, seen.callee.name, state, began)

    def end_pass(self, has_raised: bool) -> bool:
        """Whether it was one that `begin_pass` was told of."""
        if not self._is_in_pass:
            return False
        if has_raised:
            self.calls.drop_call()
        else:
            self.calls.end_call()
        self._is_in_pass = False
        self._claim.give_back()
        return True

    # As the listener to passes.

    def before_pass(self, seen: Pass) -> None:
        phase = self._loop.phase
        is_outside = phase is OTHER and not seen.has_grad
        if (phase is WAIT and self._is_users) or (is_outside and self.no_grad == "work"):
            self.begin_pass(seen)
        elif is_outside and self.no_grad == "eval":
            self._is_evaluating = True
            self._recorder.enter(EVAL)

    def after_pass(self, has_raised: bool) -> None:
        if not self.end_pass(has_raised) and self._is_evaluating:
            self._is_evaluating = False
            self._recorder.leave(EVAL)

    def follow_thread(self, callee: Callee | None = None) -> bool:
        """Only a job that never trains may move to another thread so."""
        loop, had_claim = self._loop, self._claim.is_mine
        if self.no_grad != "work" or (callee and is_grad_enabled() and self.finder is None):
            return False
        if not self._claim.take():
            if not loop.trains:
                self._recorder.records.doubt(_TWO_THREADS)
            return False
        try:
            is_idle = not (loop.trains or loop.in_step or loop.phase is not OTHER)
            return (is_idle or loop.has_lost_its_thread()) and self._move_here()
        finally:
            if not had_claim:
                self._claim.give_back()

    def interrupted(self) -> None:
        if get_ident() == self._loop.thread:
            self.after_pass(has_raised=True)

    def _admits(self, model: nn.Module, rows: int, until: Cleanup) -> bool:
        if get_ident() != self._loop.thread and self.passes.callees.of(model) is None:
            return False
        if self.no_grad != "work" or self._loop.trains or self._claim.is_mine:
            return self._is_work(model, rows, until)
        until.add(self._claim.give_back)
        if not self._claim.take():
            self._recorder.records.doubt(_TWO_THREADS)
        elif self._is_work(model, rows, until):
            return True
        self._claim.give_back()
        return False

    def _is_work(self, model: nn.Module, rows: int, until: Cleanup) -> bool:
        loop = self._loop
        if get_ident() != loop.thread and not self.follow_thread():
            return False
        self.passes.resume()
        if self.calls.in_call:  # the generation is part of that
            return False
        if self.finder and not self._is_users and not self.finder.before_generation(model, rows, until):
            return False
        if loop.phase in IN_STEP:  # the user's own figure for a step covers all that is in it
            return not self._recorder.has_given_flops
        if loop.phase is OTHER and self.no_grad == "eval" and self._recorder.enter(EVAL):
            until.add(self._recorder.leave, EVAL)
        return loop.phase is WAIT or (loop.phase is OTHER and self.no_grad == "work")

    def _move_here(self) -> bool:
        loop = self._loop
        if loop.thread is None or not (loop.has_lost_its_thread() or loop.phase in (OTHER, AFTER_EVAL)):
            return False
        self._recorder.move_here()
        return True

    def _end_users_rollout(self) -> None:
        if self._is_users:
            self.calls.end_rollout()
            self.passes.listen(self._outer_listener)
            self._is_users = self._is_in_pass = False
