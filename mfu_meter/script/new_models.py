"""Tells when a script is about to use a model that it has just made, as one that only infers has no optimizer."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.core.interface import InferringCore
from mfu_meter.flops.models import tag_of
from mfu_meter.torch_glue import events
from mfu_meter.torch_glue.patches import patch
from mfu_meter.torch_glue.private import is_compiling, never_compiled, own_parameters


class NewModels:
    """Once a new module has got a parameter, it calls `search` before the next call, compile or generation.

    Only until then is `nn.Module.__call__` wrapped, so no steady call pays for it.
    """

    def __init__(
        self, core: InferringCore, search: Callable[[], None], *, are_all_found: bool = False
    ) -> None:
        self._core = core
        self._search = search
        self._newest = -1  # the tag of the last module that was new
        self._is_armed = False
        self._disarm = Cleanup()
        core.closing.add(self._disarm.run)
        core.closing.add(register_module_parameter_registration_hook(self._registered).remove)
        events.compiles.use(core.closing, lambda has_begun: self._fire())
        admits = core.rollouts.before_generation

        def before_generation(model: nn.Module, rows: int, until: Cleanup) -> bool:
            self._fire()
            return admits is not None and admits(model, rows, until)

        core.rollouts.before_generation = before_generation
        if not are_all_found:
            self._arm()  # a model that is loaded from a pickle registers nothing

    @never_compiled
    def _registered(self, module: nn.Module, name: str, parameter: object) -> None:
        if is_compiling() or not self._core.is_open:
            return
        with self._core.problems.guard("finding models"):
            if any(parameter is own for own in own_parameters(module)):  # as in `self.weight -= step`
                return
            if (tag := tag_of(module)) > self._newest:
                self._newest = tag
                self._core.rollouts.look_for_transformers()
                self._arm()

    def _arm(self) -> None:
        if not self._is_armed:
            self._is_armed = True
            patch(self._disarm, nn.Module, "__call__", self._firing)

    def _firing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                self._fire()
            return original(*args, **kwargs)

        return never_compiled(call, nor_callees=False)

    @never_compiled
    def _fire(self) -> None:
        if self._is_armed:
            self._is_armed = False
            with self._core.problems.guard("finding models"):
                self._disarm.run()
                if self._core.is_open:
                    self._search()
