"""Tells a listener of each pass of some models: by hooks, or inside a compiled region by its graphs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from inspect import getattr_static
from threading import get_ident
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.hooked_model import Arguments, HookedModel, PassListener
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.counting import graphs
from mfu_meter.torch_glue.private import never_compiled


class Listener(Protocol):
    def before_pass(self, hooked: HookedModel, arguments: Arguments, graph: int | None = None) -> None:
        """`graph` tells the compiled graphs apart, if the pass is the run of one."""

    def after_pass(self, hooked: HookedModel) -> None: ...

    def pass_raised(self, hooked: HookedModel) -> None: ...

    def interrupted(self) -> None:
        """Ctrl-C came in the middle of one of its methods."""


class _GraphCall(NamedTuple):
    """A compiled graph, seen as a pass of a model."""

    model: HookedModel  # whose weights it takes
    batch_positions: list[int]  # among its arguments


class Passes:
    """It keeps no model alive, and its hooks stay until `until` is run."""

    def __init__(self, listener: Listener, loop: LoopState, problems: Problems, until: Cleanup) -> None:
        self._listener = listener
        self._loop = loop
        self._problems = problems
        self._graphs: WeakKeyDictionary[graphs.Graph, _GraphCall | None] = WeakKeyDictionary()
        self._unhook: dict[HookedModel, Cleanup] = {}
        until.add(self._unhook_all)
        graphs.runs.use(until, self.safely(self._before_graph))

    def is_watching(self, model: nn.Module) -> bool:
        return any(hooked.model() is model for hooked in self._unhook)

    def watch(self, hooked: HookedModel) -> None:
        for dead in [each for each in self._unhook if each.model() is None]:
            self._unhook.pop(dead).run()
        self._graphs.clear()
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

    def _owner_and_inputs(self, args: Sequence[Any]) -> _GraphCall | None:
        owners = {
            id(tensor): hooked
            for hooked in sorted(self._unhook, key=lambda hooked: hooked.is_trained)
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
