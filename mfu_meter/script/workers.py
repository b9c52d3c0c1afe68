"""Carries `mfu-meter run` into the processes that `multiprocessing` starts. It imports no torch."""

from __future__ import annotations

import functools
import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import mfu_meter
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.hardware.program import note_next_task

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

_LOADER_PACKAGES = ("torch.utils.data.", "torchdata.")
# The loops of pools' workers. The second argument of each is the queue on which it puts a task's result.
_POOL_LOOPS = (
    "multiprocessing.pool.worker",
    "futures.process._process_worker",
    "process_executor._process_worker",
)


class Metering(Protocol):
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: BaseException | None, traceback: object, /) -> None: ...
    def task_ended(self, *, failed: bool) -> None: ...


class _Starting(threading.local):
    is_loader_worker = False


_starting = _Starting()


def is_starting_loader_worker() -> bool:
    """On this thread. So in a child that has just been forked, whether it is one."""
    return _starting.is_loader_worker


def follow_workers(
    process_class: type, for_worker: Callable[[], Callable[[], Metering]], problems: Problems
) -> None:
    """`for_worker` is called as a worker starts. What it gives is called in the worker, and must pickle."""
    original = process_class.start  # type: ignore[attr-defined]

    @functools.wraps(original)
    def start(process: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        undo = Cleanup()
        try:
            with problems.guard("following a worker"):
                if _target_of(process).startswith(_LOADER_PACKAGES):
                    undo.add(setattr, _starting, "is_loader_worker", False)
                    _starting.is_loader_worker = True
                elif "run" not in vars(process) and _runs_this_python():
                    _keep_importable(undo)
                    undo.add(vars(process).pop, "run", None)
                    vars(process)["run"] = functools.partial(_run, process, for_worker())
            return original(process, *args, **kwargs)
        finally:
            undo.run()

    process_class.start = start  # type: ignore[attr-defined]


class MeteredFlag:
    """Lets the script's own process know whether any worker has opened a meter, through an empty file."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"mfu_meter-{secrets.token_hex(12)}.metered")
        self._owner = os.getpid()

    def set(self) -> None:
        with suppress(OSError):
            self._path.touch(exist_ok=False)

    def is_set(self) -> bool:
        return os.path.exists(self._path)

    def remove(self) -> None:
        if os.getpid() == self._owner:
            with suppress(OSError):
                self._path.unlink()


def _run(process: BaseProcess, get_metering: Callable[[], Metering]) -> None:
    """In the worker, in place of the process's own `run`."""
    del vars(process)["run"]
    metering = get_metering()
    if _target_of(process).endswith(_POOL_LOOPS):
        with suppress(AttributeError, LookupError):
            _tell_of_tasks(vars(process)["_args"][1], metering)
    with metering:
        process.run()


def _tell_of_tasks(results: Any, metering: Metering) -> None:
    """Before the result is sent, since a pool may kill its workers as soon as it has the last."""
    original = results.put
    note_next_task()

    def put(result: Any, *args: Any, **kwargs: Any) -> Any:
        match result:
            case (_, _, (bool(has_succeeded), _)):
                metering.task_ended(failed=not has_succeeded)
            case object(exception=error):
                metering.task_ended(failed=error is not None)
        note_next_task()
        return original(result, *args, **kwargs)

    results.put = put


def _target_of(process: BaseProcess) -> str:
    target = vars(process).get("_target")
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"


def _runs_this_python() -> bool:
    """Another, from `multiprocessing.set_executable`, may not have this package."""
    spawn = sys.modules.get("multiprocessing.spawn")
    return spawn is None or os.fsdecode(spawn.get_executable() or "") == sys.executable


def _keep_importable(until: Cleanup) -> None:
    """A spawned worker gets this `sys.path`, in which the script's folder has replaced the one that we came from."""
    home = str(Path(mfu_meter.__file__).parents[1])
    if home not in sys.path:
        sys.path.append(home)
        until.add(lambda: home in sys.path and sys.path.remove(home))  # type: ignore[func-returns-value]
