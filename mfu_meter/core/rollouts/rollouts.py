"""One meter's rollouts and inference: which passes and generations are work, and the rollouts that a user opens."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident

import torch
from torch import nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.hooked_model import Arguments, HookedModel
from mfu_meter.core.passes import Passes, callable_parts
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts.call_reader import CallReader
from mfu_meter.core.rollouts.call_recorder import CallRecorder
from mfu_meter.core.rollouts.generation import Admits, Generations
from mfu_meter.core.rollouts.repeats import Repeats
from mfu_meter.core.rollouts.short_cut import WholePath
from mfu_meter.core.rollouts.turns import Turns
from mfu_meter.core.rollouts.wait_check import WaitCheck
from mfu_meter.flops.call_shapes import Call
from mfu_meter.flops.models import Models
from mfu_meter.timing.marks import CallBegan
from mfu_meter.timing.phases import AFTER_EVAL, CALL, EVAL, IN_STEP, OTHER, WAIT
from mfu_meter.torch_glue.private import in_backward, never_compiled

_TWO_THREADS = "two threads call the model at once, and only one of them is counted at a time."


class Rollouts:
    """Its own hooks go on the models at the first rollout. Those of `attach` tell it of the passes that they see."""

    def __init__(
        self,
        recorder: Recorder,
        calls: CallRecorder,
        models: Models,
        no_grad: str,
        problems: Problems,
        until: Cleanup,
    ) -> None:
        self.calls = calls
        self._reader = CallReader()
        self.no_grad = no_grad
        self.generations = Generations(recorder, calls, self._admits, problems)
        # These three are for a way in that infers the loop. It has hooks on some models, and is told before a
        # generation that is in no rollout of the user's, and before such a rollout.
        self.has_hooks_on: Callable[[nn.Module], bool] = lambda model: False
        self.before_generation: Admits | None = None
        self.before_rollout: Callable[[], None] | None = None
        self.is_users = False  # a rollout that the user opened is open
        self._recorder, self._loop = recorder, recorder.loop
        self._models = models
        self._problems = problems
        self._until = until
        self.waits = WaitCheck(self._loop, calls)
        self._turns = Turns()
        self._repeats = Repeats(
            WholePath(self._loop, recorder.log, self._reader, calls, self.waits, self._turns)
        )
        self._repeatable: Call | None = None  # the open call, if hooks have announced it
        self._passes: Passes | None = None
        self._watched: list[object] = []
        self._watches_outside = False  # passes that are in no step and no rollout
        self._depth = 0  # the levels around the user's rollout
        self._evaluated: HookedModel | None = None  # whose pass was booked as evaluation

    @property
    def are_inferred(self) -> bool:
        """As the steps are, by a way in such as `attach`."""
        return self.before_rollout is not None

    def takes_any_pass(self) -> bool:
        return self.is_users or self.no_grad == "work"

    def look_for_transformers(self) -> None:
        self.generations.watch(self._until)

    def watch_passes(self) -> None:
        """From now on, a pass without a gradient that is in no step is what the option `no_grad` says."""
        if self.no_grad != "auto":
            self._watches_outside = True
            self._hook_models()

    @never_compiled
    def begin_rollout(self, checks_waits: bool = True) -> bool:
        loop = self._loop
        if get_ident() != loop.thread and not self._move_here():
            return False
        if self.is_users and WAIT in (*loop.outer_phases, loop.phase):
            return False
        try:
            if self.before_rollout is not None:
                self.before_rollout()
            self._drop_raised_pass()
            if loop.phase is not OTHER and loop.phase not in IN_STEP:
                return False
            self.look_for_transformers()
            self._hook_models()
            self.is_users, self._depth = True, len(self.calls.levels)
            self.calls.begin_rollout()
            self.waits.begin_rollout(is_wanted=checks_waits)
        except Exception as error:
            self._problems.failed("beginning a rollout", error)
        except BaseException:  # Ctrl-C, after which no `with` block would end the rollout
            self._drop_rollout()
            raise
        return self.is_users

    @never_compiled
    def end_rollout(self) -> None:
        if not self.is_users or self._loop.thread is None:
            return
        try:
            self.calls.drop_to(self._depth + 1)
            self.waits.end_rollout()
            if len(self.calls.levels) > self._depth:
                self.calls.end_rollout()
            if self._loop.in_step and (calls := self.waits.waits - 1) > 0:
                self._recorder.add_gathered([[0] * calls])  # a list, whose length is read as a shape
            self.generations.generated.collect()
        except Exception as error:
            self._problems.failed("ending a rollout", error)
        finally:
            self._drop_rollout()

    def read_pass(self, hooked: HookedModel, arguments: Arguments, graph: int | None) -> Call:
        hooked.short_cut = None
        return self._reader.read((hooked.tags[0], *hooked.state()), graph, arguments)

    def begin_pass(self, hooked: HookedModel, arguments: Arguments, graph: int | None) -> None:
        """Record it as a call."""
        loop, reader = self._loop, self._reader
        if loop.phase is WAIT:
            self.waits.end_wait()
        elif not (loop.trains or (self._turns.take() and get_ident() == loop.thread)):
            self._turns.give_back()  # another thread has taken the meter over since this one looked
            self.calls.records.doubt(_TWO_THREADS)
            return
        call, began = self.read_pass(hooked, arguments, graph), None
        is_step = not (loop.trains or loop.in_step)
        if is_step or reader.follows_prompt:
            share = self.calls.records.share
            began = CallBegan(
                is_step, share.samples(call.samples), share.tokens(call.tokens), reader.follows_prompt
            )
        self.calls.open_pass = hooked, len(self.calls.levels)
        self._repeatable = call if graph is None else None
        self.calls.begin_call(call, began)

    def end_pass(self, hooked: HookedModel) -> bool:
        """Whether it was the one that `begin_pass` was told of."""
        if (
            self.calls.open_pass is None
            or self.calls.open_pass[0] is not hooked
            or get_ident() != self._loop.thread
        ):
            return False
        depth, self.calls.open_pass = self.calls.open_pass[1], None
        try:
            if len(self.calls.levels) == depth + 1:
                self.calls.end_call()
                if self._loop.phase is WAIT:
                    self.waits.begin_wait()
                if (call := self._repeatable) is not None:
                    self._repeats.follow(hooked, call)
        finally:
            self._drop_to(depth)
        return True

    def is_inside_call(self, hooked: HookedModel) -> bool:
        """For a pass that is about to begin on the training thread. It may show that the last one raised."""
        if self.calls.open_pass is not None and self.calls.open_pass[0] is hooked:
            self.drop_pass()
        self._drop_raised_pass()
        return self._loop.phase is CALL

    def drop_pass(self) -> None:
        if self.calls.open_pass is not None and get_ident() == self._loop.thread:
            self._drop_to(self.calls.open_pass[1])
            self.calls.open_pass = None

    def pass_raised(self, hooked: HookedModel) -> None:
        """Otherwise its counter would slow whatever the program does next."""
        if self.calls.open_pass is not None and self.calls.open_pass[0] is hooked:
            self.drop_pass()

    def follow_thread(self) -> bool:
        """For work that begins on another thread than the last. Only a job that never trains may move so."""
        loop, had_turn = self._loop, self._turns.is_mine
        if not self._turns.take():
            if not loop.trains:
                self.calls.records.doubt(_TWO_THREADS)
            return False
        try:
            is_idle = not (loop.trains or loop.in_step or loop.phase is not OTHER)
            return (is_idle or loop.has_lost_its_thread()) and self._move_here()
        finally:
            if not had_turn:
                self._turns.give_back()

    def collect_tokens(self) -> bool:
        """For the training thread. Whether the device had counted any."""
        with self._problems.guard("counting generated tokens"):
            return self.generations.generated.collect()
        return False

    def finish(self) -> None:
        """For the training thread, as the meter closes."""
        self.waits.stop()
        self.calls.drop_to(0)
        self.calls.price_earlier(is_last_chance=True)

    def stop(self) -> None:
        """For any thread."""
        self.waits.stop()
        self.calls.stop()
        self.generations.generated.release()

    # What its own hooks call.

    def before_pass(self, hooked: HookedModel, arguments: Arguments, graph: int | None = None) -> None:
        loop = self._loop
        if not (self.is_users or self._watches_outside) or in_backward():
            return
        is_outside = self._watches_outside and not torch.is_grad_enabled()
        if get_ident() != loop.thread and not (
            is_outside and self.no_grad == "work" and self.follow_thread()
        ):
            return
        if self.is_inside_call(hooked):
            return
        is_inference = loop.phase is OTHER and is_outside and self.no_grad == "work"
        if is_inference or (loop.phase is WAIT and self.is_users):
            self.begin_pass(hooked, arguments, graph)
        elif is_outside and self.no_grad == "eval" and (loop.phase is OTHER or self._evaluated is hooked):
            self._end_evaluation()
            self._evaluated = hooked
            self._recorder.enter(EVAL)

    def before_new_batch(self) -> None:
        pass

    def after_pass(self, hooked: HookedModel) -> None:
        if not self.end_pass(hooked) and self._evaluated is hooked and get_ident() == self._loop.thread:
            self._end_evaluation()

    def interrupted(self) -> None:
        self.drop_pass()
        self._end_evaluation()

    def _admits(self, model: nn.Module, rows: int, until: Cleanup) -> bool:
        if self.no_grad != "work" or self._loop.trains or self._turns.is_mine:
            return self._is_work(model, rows, until)
        until.add(self._turns.give_back)
        if not self._turns.take():
            if self._models.owner_of_any(model.parameters()) is not None:
                self.calls.records.doubt(_TWO_THREADS)
        elif self._is_work(model, rows, until):
            return True
        self._turns.give_back()
        return False

    def _is_work(self, model: nn.Module, rows: int, until: Cleanup) -> bool:
        loop = self._loop
        if self.before_generation is not None and not self.is_users:
            if not self.before_generation(model, rows, until):
                return False
        elif get_ident() != loop.thread and not (self.no_grad == "work" and self.follow_thread()):
            return False
        self._drop_raised_pass()
        if loop.phase is WAIT:
            self.waits.end_wait()
            until.add(self.waits.begin_wait)
        elif loop.phase in IN_STEP:  # the user's own figure for a step covers all that is in it
            return not self._recorder.estimator.has_given_flops
        elif loop.phase is OTHER and self.no_grad == "eval" and self._recorder.enter(EVAL):
            until.add(self._recorder.leave, EVAL)
        return loop.phase in (WAIT, CALL) or (loop.phase is OTHER and self.no_grad == "work")

    def _drop_to(self, depth: int) -> None:
        self.calls.drop_to(depth)
        if not depth:
            self._turns.give_back()

    def _hook_models(self) -> None:
        models = self._models.with_helpers()
        if [id(model) for model in models] == self._watched:
            return
        self._watched = [id(model) for model in models]
        passes = self._passes = self._passes or Passes(self, self._loop, self._problems, self._until)
        for part in (part for model in models for part in callable_parts(model)):
            # TorchScript takes no hooks. Such a model's matmuls show in the waits, and are owned up to there.
            if not (
                self.has_hooks_on(part)
                or passes.is_watching(part)
                or isinstance(part, torch.jit.ScriptModule)
            ):
                passes.watch(HookedModel(part))

    def _move_here(self) -> bool:
        loop = self._loop
        if loop.thread is None or not (loop.has_lost_its_thread() or loop.phase in (OTHER, AFTER_EVAL)):
            return False
        self._recorder.move_here()
        return True

    def _drop_raised_pass(self) -> None:
        if self.calls.open_pass is not None and not self.calls.open_pass[0].is_on_stack():
            self.drop_pass()

    def _drop_rollout(self) -> None:
        self.waits.stop()
        if self.is_users:
            self.calls.drop_to(self._depth)
        self.is_users, self.calls.open_pass = False, None

    def _end_evaluation(self) -> None:
        if self._evaluated is not None:
            self._evaluated = None
            self._recorder.leave(EVAL)
