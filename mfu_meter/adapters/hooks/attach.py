"""`attach`: meters a loop that stays as it is, through hooks on its model and its optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from mfu_meter.adapters.hooks.hooked_model import HookedModel
from mfu_meter.adapters.hooks.step_finder import StepFinder
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.core.interface import InferringCore
from mfu_meter.core.null import NullCore
from mfu_meter.core.opening import open_core
from mfu_meter.flops.counting import graphs
from mfu_meter.flops.models import Models, as_models
from mfu_meter.meter import Meter
from mfu_meter.options import Keywords, read_options
from mfu_meter.torch_glue import events
from mfu_meter.torch_glue.private import never_compiled

if TYPE_CHECKING:
    from typing_extensions import Unpack


def attach(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    **options: Unpack[Keywords],
) -> Meter:
    """Meter the loop that trains `model`, with no change to it.

    Pass lists for several optimizers, or for a teacher or reference model whose work should count.
    Passes in eval mode are `eval`, DataLoader fetches are `data_wait`, and `torch.save` is `checkpoint`.
    """
    models, optimizers, checked = as_models(model), _as_optimizers(optimizer), read_options(options)
    if not models:
        raise TypeError("attach needs a model to put its hooks on; pass a torch.nn.Module")
    core = open_core(models, checked)
    if isinstance(core, NullCore):
        return Meter._of(core)
    with core.problems.guard("attaching hooks"):
        hooks = Hooks(core)
        for each in optimizers:
            hooks.finder.expect(each)
        core.is_left_over = partial(
            _is_left_over, core.models, hooks.finder.trained.optimizers if optimizers else None
        )
        for module in models:
            hooks.watch(module)
    return Meter._of(core)


def _is_left_over(models: Models, optimizers: WeakSet[Optimizer] | None, new_models: list[nn.Module]) -> bool:
    """A sweep drops its model, or trains the same one again with a new optimizer."""
    has_lost_optimizers = optimizers is not None and not optimizers
    return not models.are_alive or (has_lost_optimizers and models.include_any_of(new_models))


def _as_optimizers(value: Any) -> list[Optimizer]:
    several = value.values() if isinstance(value, dict) else value
    found = [] if value is None else list(several) if isinstance(several, Iterable) else [value]
    if not all(hasattr(each, "param_groups") for each in found):
        raise TypeError(f"optimizer is a {type(value).__name__}; pass a torch optimizer, or a list of them")
    return found


class _GraphCall(NamedTuple):
    """A compiled graph, seen as a pass of a model."""

    model: HookedModel  # whose weights it takes
    batch_positions: list[int]  # among its arguments


class Hooks:
    """Reports to a `StepFinder` what the loop does, until the core closes."""

    def __init__(self, core: InferringCore) -> None:
        self.finder = finder = StepFinder(core)
        self.core = core
        self._graphs: WeakKeyDictionary[graphs.Graph, _GraphCall | None] = WeakKeyDictionary()
        self._unhook: dict[HookedModel, Cleanup] = {}
        safely, until = self._safely, core.closing
        until.add(self._unhook_all)
        until.add(finder.finish)
        graphs.runs.use(until, safely(self._before_graph))
        taps = (
            ("backward", events.backward, lambda call: None, finder.after_backward),
            ("fetches", events.fetch, finder.before_fetch, finder.after_fetch),
            ("loaders", events.loader_start, finder.before_fetch, finder.after_fetch),
            ("saves", events.save, finder.before_save, finder.after_save),
        )
        for name, tap, entered, left in taps:
            with core.problems.guard(f"watching {name}"):
                tap.listen(until, safely(entered), safely(left))
        with core.problems.guard("watching updates"):
            events.update_starts.use(until, safely(finder.before_update))
            events.updates.use(until, safely(finder.after_update))

    def watch(self, model: nn.Module) -> None:
        hooked = self.finder.trained.watch(model)
        for dead in self._unhook.keys() - set(self.finder.trained.hooked):
            self._unhook.pop(dead).run()
        self.core.models.add(model)
        self._graphs.clear()
        until = self._unhook[hooked] = Cleanup()
        before = self._safely(partial(self.finder.before_pass, hooked))
        hooked.hook(until, before, self._safely(self.finder.after_pass))
        with self.core.problems.guard("keeping hooks out of copies"):
            hooked.keep_out_of_exports(until)

    def _unhook_all(self) -> None:
        for cleanup in self._unhook.values():
            cleanup.run()

    def _before_graph(self, graph: graphs.Graph, args: Sequence[Any]) -> Callable[[], None] | None:
        """Hooks inside a compiled region are traced away, so there its graphs stand for the model's passes."""
        if graph not in self._graphs:
            self._graphs[graph] = self._owner_and_inputs(args)
        found = self._graphs[graph]
        if found is None or any(hooked.is_being_called for hooked in self.finder.trained.hooked):
            return None
        self.finder.before_pass(
            found.model, tuple(args[index] for index in found.batch_positions), compiled=True
        )
        return self._safely(self.finder.after_pass)

    def _owner_and_inputs(self, args: Sequence[Any]) -> _GraphCall | None:
        owners = {
            id(tensor): hooked
            for hooked in sorted(self.finder.trained.hooked, key=lambda hooked: hooked.is_trained)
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

    def _safely(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a hook: it raises nothing of its own, does nothing once the core is closed, and is never compiled."""
        loop, problems = self.core.loop, self.core.problems

        def call(*args: Any) -> Any:
            try:
                return None if loop.thread is None else function(*args)
            except Exception as error:
                return problems.failed("finding steps", error)
            except BaseException:
                self.finder.interrupted()
                raise

        return never_compiled(call)
