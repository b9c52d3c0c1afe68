"""Waits for a script to make an optimizer, call a model or start a Trainer, and meters that. It imports no torch."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mfu_meter.adapters import lightning_private
from mfu_meter.base.problems import Problems
from mfu_meter.core.process import open_cores
from mfu_meter.hardware.program import note_forked
from mfu_meter.options import Options
from mfu_meter.script import launchers, workers
from mfu_meter.script.import_hook import AfterImport

if TYPE_CHECKING:
    from mfu_meter.script.plain_loop import PlainLoop


class Instrumenter:
    """A context around the script, or around a worker's part of it. Its wrappers stay for the life of the process.

    A process has one. A forked child goes on with its parent's, and a spawned one makes its own.
    """

    current: Instrumenter | None = None

    def __init__(
        self, options: Options, started_at: float, parents_flag: workers.MeteredFlag | None = None
    ) -> None:
        self._options = options
        self._problems = Problems(options.strict)
        self._started_at = started_at
        self._metered_flag = parents_flag  # in the script's own process, made as it starts its first worker
        self._is_worker = parents_flag is not None
        self._is_on = True  # false in a DataLoader's worker
        self._has_models = self._has_raised = self._watches_captures = False
        self._forks = 0
        self._stop_watching_weights: Callable[[], None] = lambda: None
        self._loop: PlainLoop | None = None

    def __enter__(self) -> None:
        if not self._options.enabled or Instrumenter.current is self:
            return
        Instrumenter.current = self
        callbacks: dict[str, Callable[[ModuleType], None]] = {
            "torch": self._torch_imported,
            "torch.optim.optimizer": lambda module: self._wrap(
                module.Optimizer, "__init__", after=self._optimizer_made
            ),
            "transformers.trainer": lambda module: self._wrap(
                module.Trainer, "train", before=self._hugging_face_trains
            ),
            "multiprocessing.process": lambda module: workers.follow_workers(
                module.BaseProcess, self._for_worker, self._problems
            ),
            "hydra.core.utils": lambda module: launchers.follow_hydra_jobs(module, self._config_ended),
            **dict.fromkeys(lightning_private.TRAINER_MODULES, self._wrap_lightning),
            **dict.fromkeys(lightning_private.LAUNCHER_MODULES, launchers.meter_lightning_ranks),
        }
        atexit.register(self._at_exit)
        with self._problems.guard("metering the script"):
            self._tell_parent_of_meters()
            AfterImport(callbacks)
            self._follow_forks()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The meter closes at exit, once the script's other threads have ended too."""
        for core in open_cores.newest_first():
            core.exit_status.note(core.exit_status.after(error))
        self._has_raised = error is not None and not isinstance(error, SystemExit)

    def task_ended(self, *, failed: bool) -> None:
        """In a pool's worker."""
        with self._problems.guard("metering the script"):
            if self._loop:
                self._loop.task_ended(failed=failed)

    def _config_ended(self, failed: bool) -> None:
        with self._problems.guard("metering the script"):
            if self._loop:
                self._loop.end_run(failed=failed)

    def _at_exit(self) -> None:
        is_metered = open_cores.has_had_any or (self._loop and self._loop.has_stood_down)
        # An exception's traceback says why there was no step.
        if not (is_metered or self._is_worker or self._has_raised or self._workers_have_meters()):
            self._problems.warn(
                "no step was found: the script made no torch optimizer, trained no torch.nn.Module and started no "
                "Trainer. To meter inference, pass --no-grad work (the option no_grad). If it runs other programs, "
                "as with subprocess or torchrun, start those with `python -m mfu_meter run`."
            )
        if self._metered_flag:
            self._metered_flag.remove()

    # Workers

    def _for_worker(self) -> Callable[[], Instrumenter]:
        return functools.partial(_in_worker, self._options, time.time(), self._worker_starts())

    def _worker_starts(self) -> workers.MeteredFlag:
        if self._loop:
            self._loop.worker_starts()
        self._metered_flag = self._metered_flag or workers.MeteredFlag()
        return self._metered_flag

    def _workers_have_meters(self) -> bool:
        return not self._is_worker and self._metered_flag is not None and self._metered_flag.is_set()

    def _tell_parent_of_meters(self) -> None:
        if self._is_worker and self._metered_flag:
            open_cores.before_next_opens(self._metered_flag.set)

    def _follow_forks(self) -> None:
        """Not by `os.register_at_fork`, whose handler would run before those that make the meter safe to use."""
        original = getattr(os, "fork", None)

        def fork() -> int:
            if not workers.is_starting_loader_worker():
                self._forks += 1
                with self._problems.guard("following a worker"):
                    self._worker_starts()
            pid = original()  # type: ignore[misc]
            if pid == 0:
                with self._problems.guard("following a worker"):
                    self._forked()
            return int(pid)

        if original is not None:
            os.fork = functools.wraps(original)(fork)

    def _forked(self) -> None:
        note_forked(self._forks)
        parents_loop, self._loop = self._loop, None
        self._is_worker, self._started_at = True, time.time()
        self._is_on = self._is_on and not workers.is_starting_loader_worker()
        if parents_loop:
            parents_loop.stand_down()
        if self._is_on:
            self._tell_parent_of_meters()
            if self._has_models:
                self._get_loop().await_use()

    # What the script does

    def _wrap(
        self,
        owner: type,
        name: str,
        before: Callable[[Any], None] = lambda instance: None,
        after: Callable[[Any], None] = lambda instance: None,
    ) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_on:
                return original(instance, *args, **kwargs)
            with self._problems.guard("metering the script"):
                before(instance)
            result = original(instance, *args, **kwargs)
            with self._problems.guard("metering the script"):
                after(instance)
            return result

        setattr(owner, name, wrapper)

    def _wrap_lightning(self, module: ModuleType) -> None:
        for name in ("fit", "predict") if self._options.no_grad == "work" else ("fit",):
            self._wrap(module.Trainer, name, before=self._lightning_starts)

    def _torch_imported(self, torch: ModuleType) -> None:
        with self._problems.guard("metering the script"):
            hook = torch.nn.modules.module.register_module_parameter_registration_hook(self._weight_made)
            self._stop_watching_weights = hook.remove
            self._wrap(torch.cuda.graph, "__init__", before=self._capture_is_coming)
            if self._options.no_grad == "work" and not self._is_worker:
                self._has_models = True  # perhaps: one that is loaded from a pickle registers nothing
                self._get_loop().await_models()
            elif self._is_worker and any(
                issubclass(type(each), torch.nn.Module) for each in gc.get_objects()
            ):
                self._weight_made()  # by the script's top level, or as the worker's arguments were unpickled

    def _capture_is_coming(self, block: object) -> None:
        """A script may capture its CUDA graphs before it makes the optimizer or the Trainer that opens a meter."""
        from mfu_meter.flops.counting import cuda_graphs
        from mfu_meter.flops.models import Models

        if not self._watches_captures:
            self._watches_captures = True
            cuda_graphs.watchers.add(cuda_graphs.Watcher(self._options.attention, Models([]), self._problems))

    def _weight_made(self, *told: object) -> None:
        if self._is_on and not self._has_models:
            self._has_models = True
            with self._problems.guard("metering the script"):
                self._get_loop().await_use()

    def _get_loop(self) -> PlainLoop:
        from mfu_meter.script.plain_loop import PlainLoop

        self._loop = self._loop or PlainLoop(
            self._options,
            self._started_at,
            self._problems,
            self._workers_have_meters,
            self._models_found,
            is_worker=self._is_worker,
            has_workers=self._metered_flag is not None,
        )
        return self._loop

    def _models_found(self) -> None:
        self._has_models = True
        self._stop_watching_weights()

    def _optimizer_made(self, optimizer: Any) -> None:
        self._get_loop().found(optimizer)

    def _lightning_starts(self, trainer: Any) -> None:
        from mfu_meter.lightning import MFUCallback

        if callback := self._new_callback(MFUCallback, trainer.callbacks):
            trainer.callbacks.insert(0, callback)

    def _hugging_face_trains(self, trainer: Any) -> None:
        from mfu_meter.huggingface import MFUTrainerCallback

        if callback := self._new_callback(MFUTrainerCallback, trainer.callback_handler.callbacks):
            trainer.add_callback(callback)

    def _new_callback(self, kind: type, present: list[object]) -> object:
        """None if the script has a meter of its own."""
        is_first = self._get_loop().stand_down()
        if open_cores or any(isinstance(callback, kind) for callback in present):
            return None
        callback = kind()
        callback._birth.backdate(self._started_at if is_first else time.time())
        return callback


def _in_worker(options: Options, started_at: float, flag: workers.MeteredFlag) -> Instrumenter:
    return Instrumenter.current or Instrumenter(options, started_at, flag)
