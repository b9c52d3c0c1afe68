"""`attach`: meters a loop that stays as it is, through hooks on its model and its optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from mfu_meter.adapters.hooks.saves import SaveFinder
from mfu_meter.adapters.hooks.step_finder import StepFinder
from mfu_meter.core.core import Core
from mfu_meter.core.opening import open_core
from mfu_meter.flops.models import Models, as_models
from mfu_meter.meter import Meter
from mfu_meter.options import Keywords, read_options
from mfu_meter.torch_glue import events

if TYPE_CHECKING:
    from typing_extensions import Unpack


def attach(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    **options: Unpack[Keywords],
) -> Meter:
    """Meter the loop that trains `model`, with no change to it.

    Pass lists for several models or optimizers. A teacher's work counts whether you list it or not.
    Passes in eval mode are `eval`, DataLoader fetches are `data_wait`, and `torch.save` is `checkpoint`.
    Rollouts are told from evaluation, and `no_grad="work"` meters a model that only infers.
    """
    models, optimizers, checked = as_models(model), _as_optimizers(optimizer), read_options(options)
    if not models:
        raise TypeError("attach needs a model to put its hooks on; pass a torch.nn.Module")
    if (core := open_core(models, checked)) is None:
        return Meter._of(None)
    with core.problems.guard("attaching hooks"):
        hooks = Hooks(core)
        for each in optimizers:
            hooks.finder.expect(each)
        core.is_left_over = partial(
            _is_left_over, core.models, hooks.finder.trained.optimizers if optimizers else None
        )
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


class Hooks:
    """Reports to a `StepFinder` what the loop does, until the core closes."""

    def __init__(self, core: Core) -> None:
        self.finder = finder = StepFinder(core)
        self.core = core
        saves = SaveFinder(core, finder)
        until = core.closing
        safely = self.safely = core.rollouts.passes.safely
        until.add(finder.finish)
        core.rollouts.finder = finder
        with core.problems.guard("watching backward"):
            events.backward.listen(until, finder.before_backward, safely(finder.after_backward))
        taps = (
            ("fetches", events.fetch, finder.before_fetch, finder.after_fetch),
            ("loaders", events.loader_start, finder.before_fetch, finder.after_fetch),
            ("saves", events.save, saves.before_save, saves.after_save),
        )
        for name, tap, entered, left in taps:
            with core.problems.guard(f"watching {name}"):
                tap.listen(until, safely(entered), safely(left))
        with core.problems.guard("watching updates"):
            events.update_starts.use(until, finder.before_update)
            events.updates.use(until, safely(finder.after_update))
        core.rollouts.passes.listen(finder)
