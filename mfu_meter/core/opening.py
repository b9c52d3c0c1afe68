"""Opens a core, and sees to it when the process exits or forks."""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from typing import NoReturn

from torch import nn

from mfu_meter.core.core import Core
from mfu_meter.core.exit_status import Ending
from mfu_meter.core.process import open_cores
from mfu_meter.export import exporters, server
from mfu_meter.goodput.status import ENDED
from mfu_meter.options import Options
from mfu_meter.torch_glue import mode_stack, version
from mfu_meter.torch_glue.patches import patch


def open_core(
    models: list[nn.Module],
    options: Options,
    *,
    created_at: float | None = None,
    late_folder: Callable[[str], Path] | None = None,
    is_tentative: bool = False,
) -> Core | None:
    """None if the meter is off. `created_at` backdates the start. `late_folder` names a `run_dir` after the run."""
    if not (options.enabled and version.is_supported()):
        return None
    open_cores.make_way_for(models, options)
    core = Core(models, options, created_at, late_folder, is_tentative)
    open_cores.add(core)
    # Registered anew, so that it runs before the exit handlers of whatever was set up earlier.
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)
    if core.exit_status.is_forked_worker:  # which leaves by `os._exit`, past `atexit`
        multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)
    core.start()
    core.problems.attempt("watching for os._exit", patch, core.closing, os, "_exit", _closing_first)
    return core


def _close_at_exit() -> None:
    for core in open_cores.newest_first():
        how = Ending(ENDED)
        with core.problems.guard("telling how the run ended"):
            how = core.exit_status.at_exit()
        core.close_as(how)
    exporters.wait_for_last_scrapes()


def _closing_first(original: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
    """A forked worker ends so, past `atexit`. Any other status or thread means haste, and gets no delay."""

    def exit(status: int) -> NoReturn:
        try:
            if status == 0 and (
                cores := [each for each in open_cores.newest_first() if each.loop.thread == get_ident()]
            ):
                for core in cores:
                    core.close()
                exporters.wait_for_last_scrapes()
        finally:
            original(status)

    return exit


def _disown_in_child() -> None:
    server.disown_all()
    open_cores.disown_all()
    mode_stack.forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
