"""What the meter knows of each module that a loop calls from outside any other."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from torch import nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.flops.counting.dataflow import ByIdentity
from mfu_meter.flops.counting.fingerprint import new_tag
from mfu_meter.flops.counting.graphs import Graph
from mfu_meter.flops.models import Models, tag_of
from mfu_meter.flops.module_names import layers_of
from mfu_meter.flops.peft_adapters import Adapters
from mfu_meter.torch_glue import private
from mfu_meter.torch_glue.patches import Shared

_MOST_MODULES = 1024  # a loop may make a new one in each step, as `model.layers[:4]` does


class Callee:
    """A module, or a compiled graph that no known module owns. It keeps neither alive."""

    def __init__(
        self, module: nn.Module | None, name: str, tag: int, weights: Iterable[Any], is_trained: bool
    ) -> None:
        self.name, self.tag, self.is_trained = name, tag, is_trained
        self.has_gradients = any(each.requires_grad for each in weights)
        self._module = weakref.ref(nn.Module() if module is None else module)
        self._adapters = Adapters(nn.Module() if module is None else module)

    @property
    def is_training(self) -> bool | None:
        """Whether it is in train mode. None if there is no module to ask."""
        return getattr(self._module(), "training", None)

    def state(self) -> Hashable:
        """What changes a call's work, besides its arguments."""
        return self.tag, self.is_training, self._adapters.first_layer and self._adapters.state()


class Pass(NamedTuple):
    callee: Callee
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_grad: bool
    graph: int | None = None  # the tag of a compiled graph or a CUDA graph, if it is the run of one
    has_new_batch: bool = (
        False  # though nothing has been fetched, as in a CUDA graph of several micro-batches
    )

    @property
    def batch(self) -> Any:
        """The arguments, as nearly as possible in the form that the loader gave them."""
        if self.kwargs:
            return (*self.args, self.kwargs) if self.args else self.kwargs
        return self.args[0] if len(self.args) == 1 else self.args


class Callees:
    """`are_trained` says whether the loop trains any of some weights. Call `forget` when its answers change."""

    def __init__(self, models: Models, when_new: Callable[[], None]) -> None:
        self.are_trained: Callable[[Iterable[Any]], bool] = lambda weights: False
        self.when_found: Callable[[nn.Module], None] = lambda module: None
        self.models, self._when_new = models, when_new
        self.forget()

    def share(self, until: Cleanup) -> None:
        """Until then, other meters in the process leave this one's models to it."""
        until.add(_forget_all)
        _sharing.use(until, self)
        _forget_all()

    def forget(self) -> None:
        self._known: ByIdentity[tuple[Callee | None]] = ByIdentity()
        self._added = 0

    def of(self, module: nn.Module) -> Callee | None:
        """None for one whose calls are no passes, as those of a loss or a transform are not."""
        if (known := self._known.get(module)) is None:
            if self._added == _MOST_MODULES:
                self.forget()
            self._known.set(module, known := (self._describe(module),))
            self._added += 1
        return known[0]

    def of_graph(self, graph: Graph, args: Iterable[Any]) -> Callee | None:
        """Likewise, going by the weights that a compiled graph takes."""
        if (known := self._known.get(graph)) is None:
            weights = [each for each in args if isinstance(each, nn.Parameter)]
            trained = [each for each in weights if self.are_trained([each])]
            owner = self.models.owner_of_any(trained or weights)
            unowned = Callee(None, "", graph.tag, weights, bool(trained)) if weights else None
            self._known.set(graph, known := (unowned if owner is None else self.of(owner),))
        return known[0]

    def _describe(self, module: nn.Module) -> Callee | None:
        owned = [
            (each, own)
            for each in module.modules()
            for own in private.own_parameters(each)
            if own is not None
        ]
        owners, weights = list(dict.fromkeys(each for each, _ in owned)), [own for _, own in owned]
        # A hook on an encoder layer itself would turn its fused path off, whose results differ.
        if isinstance(module, nn.TransformerEncoderLayer) or not (
            owned or self.models.include_any_of([module])
        ):
            return None
        holders = [each for each in _sharing.users if each.models.owner_of_any(weights) is not None]
        if holders and self.models.owner_of_any(weights) is None:  # it is another meter's
            return None
        *_, bare = layers_of(module)
        name = type(bare).__name__
        tag = new_tag(f"{name} {tag_of(owners[0] if owners else module)} {len(owners)}")
        self._when_new()
        self.when_found(module)
        return Callee(bare, name, tag, weights, self.are_trained(weights))


def _forget_all() -> None:
    for each in _sharing.users:
        each.forget()


_sharing = Shared(lambda until: None)
