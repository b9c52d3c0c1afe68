"""Finds the models that a script trains or infers with, and attaches to them."""

import gc
import time
from collections.abc import Callable, Iterator

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from mfu_meter.adapters.hooks.attach import Hooks
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.opening import open_core
from mfu_meter.core.process import open_cores
from mfu_meter.options import Options
from mfu_meter.script.first_use import await_first_use
from mfu_meter.script.training_check import TrainingCheck
from mfu_meter.torch_glue.private import is_initialised, never_compiled

# A search for models walks every object in the process, and some scripts make an optimizer for each sample. So
# searches may take this long in all, and then this share of the run's time.
_SEARCH_SECONDS = 20
_SEARCH_SHARE = 0.005
_MOST_RUNS = 100  # in one process. More tasks or models than that are no folds, and share a run.
_FEWEST_STEPS_OF_A_FOLD = 10  # a script that fits a model to each sample in a few steps is one run


class PlainLoop:
    """It opens a core at the first optimizer or the first use of a model, until any other meter opens.

    That core is tentative until it has steps. So it keeps no folder from the script's own meter, and no port from
    the workers that do the training.
    """

    def __init__(
        self,
        options: Options,
        started_at: float,
        problems: Problems,
        workers_have_meters: Callable[[], bool],
        when_found: Callable[[], None],
        *,
        is_worker: bool,
        has_workers: bool,
    ) -> None:
        self.has_stood_down = open_cores.has_had_any
        self._options = options
        self._started_at = started_at
        self._problems = problems
        self._workers_have_meters = workers_have_meters
        self._when_found = when_found
        self._is_worker = is_worker
        self._is_alone = not (is_worker or has_workers)  # so no other process can need its port
        self._hooks: Hooks | None = None
        self._check: TrainingCheck | None = None  # if it was a model's use that opened the core
        self._awaiting = Cleanup()
        self._is_opening = self._has_new_optimizer = False
        self._searched_seconds = 0.0
        self._runs = self._steps_at_optimizer = 0

    def found(self, optimizer: Optimizer) -> None:
        if self._has_finished_a_fold():
            self.end_run(failed=False)
        self._stop_awaiting()
        if self.has_stood_down:
            return
        if self._check and not self._check.trains and self._options.no_grad != "work":
            self._close_quietly()  # those passes were only part of setting up
        hooks = self._hooks or self._open()
        if hooks is None:
            return
        self._has_new_optimizer, self._steps_at_optimizer = True, hooks.finder.steps
        hooks.finder.expect(optimizer)
        self._export_start_up(hooks)
        known = {id(weight) for model in hooks.core.models.alive() for weight in model.parameters()}
        if _weight_ids(optimizer) - known:
            self._search(hooks)

    def await_models(self) -> None:
        """For a script that may only infer."""
        if not self.has_stood_down and (hooks := self._open()):
            self._follow_new_models(hooks)
            self._export_start_up(hooks)

    def worker_starts(self) -> None:
        self._is_alone = False
        if self._hooks is not None:
            self._hooks.core.give_up_port()

    def await_use(self) -> None:
        """For models whose optimizer may never be made, or was made in another process."""
        if not (self.has_stood_down or self._hooks):
            open_cores.before_next_opens(self._another_opens)
            await_first_use(self._awaiting, self._used, must_train=self._options.no_grad != "work")

    def task_ended(self, *, failed: bool) -> None:
        """A pool's task is a run, unless it only went on with an optimizer that the worker had."""
        has_optimizer = self._hooks and self._hooks.finder.trained.optimizers
        is_run = self._has_new_optimizer or (self._check and self._check.trains and not has_optimizer)
        if is_run and self._runs < _MOST_RUNS:
            self.end_run(failed=failed)

    def end_run(self, *, failed: bool) -> None:
        """What the script trains next is another run."""
        if self._hooks is not None:
            self._hooks.core.close_after(RuntimeError() if failed else None)
            self._hooks, self._check, self._has_new_optimizer = None, None, False
            self._started_at, self._runs = time.time(), self._runs + 1
            self.await_use()

    def stand_down(self) -> bool:
        """Leave the run to another meter. True the first time."""
        is_first, self.has_stood_down = not self.has_stood_down, True
        self._stop_awaiting()
        self._close_quietly()
        return is_first and not self._runs

    def _export_start_up(self, hooks: Hooks) -> None:
        if self._is_alone:
            hooks.core.start_exporting()

    def _has_finished_a_fold(self) -> bool:
        """Whether the script has trained its models and dropped them all. With any still there, it may go on."""
        hooks = self._hooks
        if hooks is None or self._runs >= _MOST_RUNS:
            return False
        if hooks.finder.steps - self._steps_at_optimizer < _FEWEST_STEPS_OF_A_FOLD:
            return False
        began = time.time()
        if hooks.core.models.are_alive and self._searched_seconds < _SEARCH_SECONDS / 2:
            gc.collect()  # a model in a reference cycle is not dead until then
        self._searched_seconds += time.time() - began
        return not hooks.core.models.are_alive

    def _another_opens(self) -> None:
        if not self._is_opening:
            self.stand_down()

    def _stop_awaiting(self) -> None:
        self._awaiting.run()
        self._when_found()

    def _close_quietly(self) -> None:
        hooks, self._hooks, self._check = self._hooks, None, None
        if hooks is not None and hooks.core.is_open:
            hooks.finder.explains_no_steps = False
            hooks.core.prints_summary = False
            hooks.core.give_up_port()
            hooks.core.close(failed=not hooks.finder.steps)

    def _used(self, module: nn.Module | None) -> None:
        with self._problems.guard("metering the script"):
            if self.has_stood_down or self._hooks or (hooks := self._open()) is None:
                return
            weights = None if module is None else {id(weight) for weight in module.parameters()}
            optimizers = [each for each in _optimizers() if weights is None or weights & _weight_ids(each)]
            self._search(hooks)
            self._check = TrainingCheck(hooks, optimizers)
            hooks.finder.explains_no_steps = not self._is_worker  # which may only have been there to infer
            if not optimizers:
                self._follow_new_models(hooks)

    def _follow_new_models(self, hooks: Hooks) -> None:
        """With no optimizer to announce it, a model is found as it is first called."""
        core = hooks.core

        def found(module: nn.Module) -> None:
            if not any(module is known for known in core.models.modules()):
                self._search(hooks)

        core.rollouts.passes.callees.when_found = found
        # By the time a model of transformers is made, that is imported.
        watch = never_compiled(lambda *registered: core.rollouts.generations.watch())
        core.closing.add(register_module_parameter_registration_hook(watch).remove)

    def _search(self, hooks: Hooks) -> None:
        began = time.time()
        if self._searched_seconds >= _SEARCH_SECONDS + _SEARCH_SHARE * (began - self._started_at):
            hooks.core.problems.warn(
                "the script makes models too often to find them all, so some are not metered."
            )
            return
        for model in _outermost_models():
            hooks.core.models.add(model)
        self._searched_seconds += time.time() - began

    def _explain_no_steps(self, hooks: Hooks) -> None:
        finder = hooks.finder
        is_wanted = finder.explains_no_steps and not self._workers_have_meters()
        finder.explains_no_steps = is_wanted
        finder.finish()
        if finder.steps or hooks.core.loop.last_step_at:
            return
        hooks.core.prints_summary = False
        if is_wanted:
            fix = "Put Meter into the script."
            reason = finder.why_no_steps(fix) if finder.passes else f"no model was called. {fix}"
            hooks.core.problems.warn(f"no step was found: {reason}", key="no steps")

    def _open(self) -> Hooks | None:
        self._stop_awaiting()
        try:
            self._is_opening = True
            core = open_core([], self._options, created_at=self._started_at, is_tentative=True)
        finally:
            self._is_opening = False
        if core is None:
            return None
        open_cores.before_next_opens(self._another_opens)
        hooks = self._hooks = Hooks(core)
        self._steps_at_optimizer = 0
        core.closing.add(self._explain_no_steps, hooks)
        return hooks


def _weight_ids(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


def _optimizers() -> list[Optimizer]:
    return [
        each
        for each in gc.get_objects()
        if issubclass(type(each), Optimizer) and "param_groups" in vars(each)
    ]


def _outermost_models() -> Iterator[nn.Module]:
    """Modules with weights that are part of no other."""
    modules = [
        each for each in gc.get_objects() if issubclass(type(each), nn.Module) and is_initialised(each)
    ]
    inner = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in inner and next(module.parameters(), None) is not None:
            yield module
