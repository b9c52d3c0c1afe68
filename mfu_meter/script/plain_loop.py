"""Finds the models that a script's optimizers train, and attaches to them."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from mfu_meter.adapters.hooks.attach import Hooks
from mfu_meter.adapters.hooks.step_finder import StepFinder
from mfu_meter.core import live as cores
from mfu_meter.core.live import Core
from mfu_meter.core.support import is_on
from mfu_meter.options import Options

# A search walks every object, and some scripts make an optimizer for each sample.
_SEARCH_SECONDS = 20
_SEARCH_SHARE = 0.005


class PlainLoop:
    def __init__(self, options: Options, started_at: float) -> None:
        self._options = options
        self._started_at = started_at
        self._core: Core | None = None
        self._hooks: Hooks | None = None
        self._searched_seconds = 0.0
        self._has_stood_down = cores.cores_opened > 0 or not is_on(options)

    def found(self, optimizer: Optimizer) -> None:
        if self._has_stood_down:
            return
        hooks = self._hooks = self._hooks or self._open()
        hooks.finder.expect(optimizer)
        watched = [model for each in hooks.finder.trained.watched if (model := each.model()) is not None]
        weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        weights -= {id(weight) for model in watched for weight in model.parameters()}
        began = time.time()
        if weights and self._searched_seconds < _SEARCH_SECONDS + _SEARCH_SHARE * (began - self._started_at):
            for model in _outermost_models():
                if not any(model is other for other in watched):
                    hooks.watch(model)
            self._searched_seconds += time.time() - began
        elif weights and self._core:
            self._core.problems.warn(
                "the script makes models too often to find them all, so some are not metered."
            )

    def hand_over(self) -> bool:
        """Leave the run to another meter. True the first time."""
        is_first, self._has_stood_down = not self._has_stood_down, True
        if self._core is not None and self._hooks is not None and self._core.is_open:
            self._hooks.finder.explains_no_steps = False
            self._core.options = replace(self._core.options, summary=False)
            self._core.close(failed=not self._hooks.finder.steps)
        return is_first

    def is_metered_by_script(self) -> bool:
        return bool(cores.open_cores)

    def _explain_no_steps(self, core: Core, finder: StepFinder) -> None:
        finder.finish()
        if not finder.steps and not self._has_stood_down:
            core.options = replace(core.options, summary=False)
            reason = (
                finder.why_no_steps()
                if finder.trained.watched
                else "no module holds the optimizer's parameters"
            )
            core.problems.warn(f"no step was found: {reason}. Put Meter into the script.", key="no steps")

    def _open(self) -> Hooks:
        # The folder is left alone until the first step, in case the script opens a meter of its own.
        run_dir: Path | None = self._options.run_dir
        options = replace(self._options, run_dir=None)
        self._core = Core(
            [], options, created_at=self._started_at, late_folder=(lambda run: run_dir) if run_dir else None
        )
        cores.when_opened.append(self.hand_over)
        hooks = Hooks(self._core)
        self._core.closing.add(self._explain_no_steps, self._core, hooks.finder)
        return hooks


def _outermost_models() -> Iterator[nn.Module]:
    """Modules with weights that are part of no other. A teacher is among them, and its work then counts."""
    modules = [
        each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)
    ]
    inner = {id(child) for module in modules for child in module.children()}
    pending = [module for module in modules if id(module) not in inner]
    while pending:
        module = pending.pop()
        if type(module).forward is nn.Module.forward:
            pending.extend(module.children())  # only a container
        elif next(module.parameters(), None) is not None:
            yield module
