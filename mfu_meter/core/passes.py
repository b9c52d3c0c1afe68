"""Tells a listener of each pass of some models: by hooks, or where none runs, by a compiled or a CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from inspect import getattr_static
from threading import get_ident
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.hooked_model import Arguments, HookedModel, PassListener
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.counting import cuda_graphs, graphs
from mfu_meter.flops.counting.captures import Capture, CapturedPass
from mfu_meter.torch_glue.private import in_backward, never_compiled


class Listener(Protocol):
    def before_pass(self, hooked: HookedModel, arguments: Arguments, graph: int | None = None) -> None:
        """`graph` tells the compiled graphs and CUDA graphs apart, if the pass is the run of one."""

    def before_new_batch(self) -> None:
        """The next pass is on another batch, though nothing has been fetched."""

    def takes_any_pass(self) -> bool:
        """Whether whatever runs now without a gradient is work."""

    def after_pass(self, hooked: HookedModel) -> None: ...

    def pass_raised(self, hooked: HookedModel) -> None: ...

    def interrupted(self) -> None:
        """Ctrl-C came in the middle of one of its methods."""


class _GraphCall(NamedTuple):
    """A compiled graph, seen as a pass of a model."""

    model: HookedModel  # whose weights it takes
    batch_positions: list[int]  # among its arguments


class _ReplayedPass(NamedTuple):
    model: HookedModel
    arguments: Arguments
    has_grad: bool
    has_new_batch: bool = False


class Passes:
    """It keeps no model alive, and its hooks stay until `until` is run."""

    def __init__(self, listener: Listener, loop: LoopState, problems: Problems, until: Cleanup) -> None:
        self._listener = listener
        self._loop = loop
        self._problems = problems
        self._graphs: WeakKeyDictionary[graphs.Graph, _GraphCall | None] = WeakKeyDictionary()
        self._captures: WeakKeyDictionary[Capture, list[_ReplayedPass]] = WeakKeyDictionary()
        self._unhook: dict[HookedModel, Cleanup] = {}
        until.add(self._unhook_all)
        graphs.runs.use(until, self.safely(self._before_graph))
        cuda_graphs.replays.use(until, self.safely(self._before_replay))

    def is_watching(self, model: nn.Module) -> bool:
        return any(hooked.model() is model for hooked in self._unhook)

    def watch(self, hooked: HookedModel) -> None:
        for dead in [each for each in self._unhook if each.model() is None]:
            self._unhook.pop(dead).run()
        self._graphs.clear()
        self._captures.clear()
        until = self._unhook[hooked] = Cleanup()
        told = self._listener.before_pass, self._listener.after_pass, self._listener.pass_raised
        hooked.hook(until, self._loop, PassListener(*(self.safely(partial(each, hooked)) for each in told)))
        with self._problems.guard("keeping hooks out of copies"):
            hooked.keep_out_of_exports(until)

    def safely(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a hook: it raises nothing of its own, does nothing once the core is closed, and is never compiled."""
        loop, problems = self._loop, self._problems

        def call(*args: Any) -> Any:
            try:
                return None if loop.thread is None else function(*args)
            except Exception as error:
                return problems.failed("finding steps", error)
            except BaseException:
                self._listener.interrupted()
                raise

        return never_compiled(call)

    def _unhook_all(self) -> None:
        for cleanup in self._unhook.values():
            cleanup.run()

    def _before_graph(self, graph: graphs.Graph, args: Sequence[Any]) -> Callable[[], None] | None:
        """Hooks inside a compiled region are traced away, so there its graphs stand for the model's passes."""
        if self._loop.unhooked_thread == get_ident():
            return None
        if graph not in self._graphs:
            self._graphs[graph] = self._owner_and_inputs(args)
        found = self._graphs[graph]
        if found is None or any(hooked.is_being_called for hooked in self._unhook):
            return None
        batch = tuple(args[index] for index in found.batch_positions)
        self._listener.before_pass(found.model, ((batch,), {}), graph.tag)
        return self.safely(partial(self._listener.after_pass, found.model))

    def _before_replay(self, capture: Capture) -> Callable[[], None] | None:
        """A replay runs no hook, so the passes of its capture are announced again. It runs inside the last."""
        is_in_a_pass = any(hooked.is_being_called for hooked in self._unhook) or in_backward()
        if is_in_a_pass or self._loop.unhooked_thread == get_ident():
            return None
        if capture not in self._captures:
            self._captures[capture] = list(filter(None, map(self._replayed, capture.passes)))
        passes, listener = self._captures[capture] or self._unnamed_pass(capture), self._listener
        had_grad = torch.is_grad_enabled()
        for index, (hooked, arguments, has_grad, has_new_batch) in enumerate(passes):
            if index:
                listener.after_pass(passes[index - 1].model)
            if has_new_batch:
                listener.before_new_batch()
            try:
                torch.set_grad_enabled(has_grad)
                listener.before_pass(hooked, arguments, capture.tag + index)
                torch.set_grad_enabled(had_grad)
            except BaseException:  # not `finally`, whose own first line a Ctrl-C could cut off
                torch.set_grad_enabled(had_grad)
                raise
        return self.safely(partial(listener.after_pass, passes[-1].model)) if passes else None

    def _replayed(self, captured: CapturedPass) -> _ReplayedPass | None:
        """None if it is of no model that is watched."""
        callee, (args, kwargs), has_grad, follows_backward = captured
        if isinstance(callee, graphs.Graph):
            if found := self._graphs.get(callee):
                batch = tuple(args[index] for index in found.batch_positions)
                return _ReplayedPass(found.model, ((batch,), {}), has_grad, follows_backward)
        elif (module := callee()) is not None:
            for hooked in self._trained_first():
                if hooked.is_run_by(module):
                    return _ReplayedPass(hooked, (args, kwargs), has_grad, follows_backward)
        return None

    def _unnamed_pass(self, capture: Capture) -> list[_ReplayedPass]:
        """For a graph that calls none of the models as such, but that trains, or that multiplies in a rollout."""
        multiplies = not capture.counts or any(count.work.flops for count in capture.counts.values())
        if not (capture.accumulates or (multiplies and self._listener.takes_any_pass())):
            return []
        return [_ReplayedPass(hooked, ((), {}), capture.accumulates) for hooked in self._trained_first()[:1]]

    def _trained_first(self) -> list[HookedModel]:
        return sorted(self._unhook, key=lambda hooked: not hooked.is_trained)

    def _owner_and_inputs(self, args: Sequence[Any]) -> _GraphCall | None:
        owners = {
            id(tensor): hooked
            for hooked in reversed(self._trained_first())
            if (model := hooked.model()) is not None
            for tensor in (*model.parameters(), *model.buffers())
        }
        used = [owners[id(arg)] for arg in args if id(arg) in owners]
        inputs = [
            index
            for index, arg in enumerate(args)
            if isinstance(arg, Tensor) and not isinstance(arg, nn.Parameter) and id(arg) not in owners
        ]
        return _GraphCall(max(used, key=lambda hooked: hooked.is_trained), inputs) if used else None


def callable_parts(model: nn.Module) -> Iterator[nn.Module]:
    """The model itself. Or, if it has no `forward` as many RL agents have not, its outermost parts with weights."""
    pending = [model]
    while pending:
        module = pending.pop()
        if getattr_static(module, "forward") is nn.Module.forward:
            pending.extend(reversed(list(module.children())))
        elif module is model or next(module.parameters(), None) is not None:
            yield module
