"""Tells a listener of each pass: an outermost call of any module, or the run of a compiled graph or a CUDA graph.

Between passes, torch's global forward pre-hook is on. As it fires, it makes way for hooks on that one module, which
put it back when the call ends. So inner modules meet no hook, compiled code meets none, and no model keeps any.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from sys import _getframe
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, is_grad_enabled, nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.base.threads import frames_from
from mfu_meter.core.callees import Callee, Callees, Pass
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.counting import cuda_graphs, graphs
from mfu_meter.flops.counting.captures import Capture, CapturedPass
from mfu_meter.flops.models import Models
from mfu_meter.torch_glue import module_calls, private
from mfu_meter.torch_glue.private import backward_number, global_pre_hooks, is_compiling, never_compiled


class Listener(Protocol):
    def before_pass(self, seen: Pass) -> None: ...

    def after_pass(self, has_raised: bool) -> None: ...

    def follow_thread(self, callee: Callee) -> bool:
        """A pass begins on another thread than the training thread. Whether that is the training thread now."""

    def interrupted(self) -> None:
        """Ctrl-C came in the middle of one of its methods."""


class _Running(NamedTuple):
    """A module's call. Its frames are known by their ids, since a frame would keep the call's tensors alive."""

    module: weakref.ref[nn.Module]
    thread: int
    hooks_frame: int  # from which torch calls the hooks
    error_frame: int  # from which it calls them after an error


class _Hook(partial):  # type: ignore[type-arg]
    def __reduce__(self) -> tuple[Any, ...]:
        """For a model that is copied during its call: a built-in that returns None, and needs no package."""
        return partial, (sys.audit, "mfu_meter.hook")


class Passes:
    """It watches while it has a `listener`, until `until` is run. It keeps no model alive."""

    def __init__(
        self,
        loop: LoopState,
        models: Models,
        problems: Problems,
        until: Cleanup,
        when_new: Callable[[], None],
    ) -> None:
        self.callees = Callees(models, when_new)
        self.listener: Listener | None = None
        self.count = 0  # of those on the training thread
        self.takes_any: Callable[[], bool] = bool  # whether whatever runs now without a gradient is work
        self._loop, self._models, self._problems, self._until = loop, models, problems, until
        self._id = private.new_hook_id()
        self._hooks = _Hook(self._called_again), _Hook(self._after_module), True
        self._running: _Running | None = None
        self._busy: set[int] = set()  # the threads that are inside the listener
        self._region: int | None = None  # the frame of the compiled call that the training thread is in
        self._compiles = 0  # under way
        self._graphs: weakref.WeakKeyDictionary[graphs.Graph, list[int]] = weakref.WeakKeyDictionary()
        self._is_started = self._is_ignoring = False
        self._begin_safely, self._end_safely = self.safely(self._begin), self.safely(self._end)

    def listen(self, listener: Listener | None) -> None:
        if listener is not None and not self._is_started:
            self._is_started = True
            self._until.add(self._stop)
            self.callees.share(self._until)
            graphs.runs.use(self._until, self.safely(self._before_graph))
            cuda_graphs.replays.use(self._until, self.safely(self._before_replay))
            with self._problems.guard("keeping hooks out of compiled code"):
                module_calls.allow_global_hooks(self._until)
                module_calls.compiled_calls.use(self._until, self._at_compiled_call)
            with suppress(AttributeError):  # the meter has warned of it already
                module_calls.around_tracing(self._until, self._compiling)
        self.listener = listener
        self.pause()
        self.resume()

    def ignore(self, is_ignoring: bool) -> None:
        """For the length of a `generate` or a pipeline's schedule, which is followed as a whole."""
        self._is_ignoring = is_ignoring
        self.pause()
        self.resume()

    def pause(self) -> None:
        """Take the hook off, until `resume` or the end of a pass."""
        global_pre_hooks.pop(self._id, None)

    def resume(self) -> None:
        """For the training thread. No hook tells of a call that Ctrl-C has ended, so this looks."""
        if self._id in global_pre_hooks:
            return
        if (running := self._running) is not None and not _is_under_way(running):
            self._end(has_raised=True)
        is_free = self._running is None and self._region is None and not (self._compiles or self._is_ignoring)
        if is_free and self.listener is not None and self._loop.thread:
            global_pre_hooks[self._id] = self._before_module

    def safely(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a hook: it raises nothing of its own, and is never compiled.

        It does nothing once the core is closed, nor in a signal handler that has come in the middle of another.
        """
        loop, busy = self._loop, self._busy

        def call(*args: Any) -> Any:
            if (thread := get_ident()) in busy or loop.thread is None:
                return None
            try:
                busy.add(thread)
                result = function(*args)
                busy.discard(thread)
            except BaseException as error:
                busy.discard(thread)
                if isinstance(error, Exception):
                    return self._problems.failed("finding steps", error)
                if self.listener is not None:
                    self.listener.interrupted()
                raise
            return result

        return never_compiled(call)

    def _stop(self) -> None:
        self.listener = None
        self.pause()
        self._unhook()

    @never_compiled
    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not is_compiling():
            self._begin_safely(module, args, _getframe(1))

    def _begin(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        listener, loop = self.listener, self._loop
        if backward_number() != -1:  # a checkpoint calls modules again
            self._pause_for_backward()
            return
        if listener is None or private.own_ops.are_running or private.tracing_state():
            return
        if (callee := self.callees.of(module)) is None or self._only_infers_shapes(args):
            return
        is_here = get_ident() == loop.thread
        if not (is_here or (private.is_outermost_call(frame) and listener.follow_thread(callee))):
            return
        if self._running is not None:
            self._unhook()
        self._running = _Running(weakref.ref(module), get_ident(), id(frame), id(frame.f_back))
        before, after, after_error = private.hook_tables(module)
        before[self._id], after[self._id], after_error[self._id] = self._hooks
        self.pause()
        self.count += 1
        # A reentrant checkpoint runs its forward without a gradient.
        has_grad = is_grad_enabled() or private.in_function_forward()
        listener.before_pass(Pass(callee, args, frame.f_locals["kwargs"], has_grad))

    def _pause_for_backward(self) -> None:
        if self._loop.is_training_thread():
            self.pause()

    def _only_infers_shapes(self, args: tuple[Any, ...]) -> bool:
        first = args[0] if args else None
        if not isinstance(first, Tensor):
            return private.is_proxy(first)
        return type(first) is private.FakeTensor or (first.is_meta and not self._models.are_on_meta)

    @never_compiled
    def _called_again(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """The module calls itself, another thread calls it, or Ctrl-C has ended its last call."""
        running, frame = self._running, _getframe(1)
        if is_compiling() or running is None or backward_number() != -1:
            return
        if running.thread == get_ident() and _is_under_way(running, frame.f_back.f_back):  # type: ignore[union-attr]
            private.hook_tables(module)[0].pop(self._id, None)
            return
        if running.thread == get_ident() or self._loop.has_lost_its_thread():
            self._end_safely(True)
        self._begin_safely(module, args, frame)

    @never_compiled
    def _after_module(self, module: nn.Module, args: object, output: object) -> None:
        if not is_compiling() and (running := self._running) and (caller := id(_getframe(1))) in running[2:]:
            self._end_safely(caller == running.error_frame)

    def _end(self, has_raised: bool) -> None:
        self._unhook()
        if self.listener is not None:
            self.resume()
            self.listener.after_pass(has_raised)

    def _unhook(self) -> None:
        if self._running is not None and (module := self._running.module()) is not None:
            for table in private.hook_tables(module):
                table.pop(self._id, None)
        self._running = None

    @never_compiled
    def _at_compiled_call(self, frame: int) -> None:
        if backward_number() != -1:
            self._pause_for_backward()
            return
        if self._running is not None or get_ident() != self._loop.thread:
            return
        if self._region is None:
            self._region, self.count = frame, self.count + 1
            self.pause()
        elif self._region == frame:
            self._region = None
            self.resume()

    @never_compiled
    def _compiling(self, has_begun: bool) -> None:
        self._compiles = max(self._compiles + (1 if has_begun else -1), 0)
        if has_begun:
            self.pause()
        elif self._running is None:
            self.resume()

    def _may_announce(self) -> bool:
        return self._running is None and not self._is_ignoring and backward_number() == -1

    def _before_graph(self, graph: graphs.Graph, args: Sequence[Any]) -> Callable[[], None] | None:
        """No hook runs inside a compiled function, so there its graphs stand for the passes."""
        listener = self.listener
        if listener is None or not self._may_announce() or (seen := self._pass_of(graph, args)) is None:
            return None
        if get_ident() != self._loop.thread and not listener.follow_thread(seen.callee):
            return None
        listener.before_pass(seen)
        return self.safely(partial(listener.after_pass, False))

    def _pass_of(self, graph: graphs.Graph, args: Sequence[Any]) -> Pass | None:
        if (callee := self.callees.of_graph(graph, args)) is None:
            return None
        if (inputs := self._graphs.get(graph)) is None:
            own = {id(each) for model in self._models.alive() for each in model.buffers()}
            inputs = self._graphs[graph] = [
                index
                for index, each in enumerate(args)
                if isinstance(each, Tensor) and not isinstance(each, nn.Parameter) and id(each) not in own
            ]
        return Pass(callee, (tuple(args[index] for index in inputs),), {}, is_grad_enabled(), graph.tag)

    def _before_replay(self, capture: Capture) -> Callable[[], None] | None:
        """A replay runs no hook, so the passes of its capture are announced again. It runs inside the last."""
        listener = self.listener
        if listener is None or not self._may_announce() or get_ident() != self._loop.thread:
            return None
        passes = [(seen, each) for each in capture.passes if (seen := self._replayed(each))]
        for index, (seen, captured) in enumerate(passes):
            if index:
                listener.after_pass(False)
            listener.before_pass(
                Pass(*seen[:3], captured.has_grad, capture.tag + index, captured.follows_backward)
            )
        multiplies = not capture.counts or any(count.work.flops for count in capture.counts.values())
        if not passes and (capture.accumulates or (multiplies and self.takes_any())):
            unnamed = Callee(None, "", capture.tag, (), capture.accumulates)
            listener.before_pass(Pass(unnamed, (), {}, capture.accumulates, capture.tag))
        elif not passes:
            return None
        return self.safely(partial(listener.after_pass, False))

    def _replayed(self, captured: CapturedPass) -> Pass | None:
        args, kwargs = captured.arguments
        if isinstance(captured.callee, graphs.Graph):
            return self._pass_of(captured.callee, args)
        callee = None if (module := captured.callee()) is None else self.callees.of(module)
        return Pass(callee, args, kwargs, captured.has_grad) if callee else None


def _is_under_way(running: _Running, frame: FrameType | None = None) -> bool:
    """On the calling thread, further out than `frame`. A call on another thread is taken to be."""
    if running.thread != get_ident():
        return True
    module = running.module()
    return any(
        id(each) == running.error_frame and each.f_locals.get("self") is module
        for each in frames_from(frame or _getframe(1))
    )
