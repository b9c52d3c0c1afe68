"""Tells a run that came to its end from one that was cut short, and says so where that is a guess."""

import _sitebuiltins
import dis
import math
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.signals import signals
from mfu_meter.base.threads import frames_by_thread, frames_from
from mfu_meter.core.loop_state import LoopState
from mfu_meter.goodput.status import ENDED, FAILED, FINISHED, STOPPED
from mfu_meter.torch_glue.patches import Shared, patch

_FORKING_FILES = ("multiprocessing/popen_fork.py", "multiprocessing/forkserver.py")
# Python ends loops and generators by these.
_NOT_FAILURES = (StopIteration, StopAsyncIteration, GeneratorExit)


class Ending(NamedTuple):
    """What was seen as a meter closed. `ExitStatus.status_of` weighs it against signals and the steps left."""

    status: str
    guessed_from: str | None = None  # what was seen, if that does not settle it
    is_sure: bool = False  # the user has said so, or an exception has

    @property
    def assumption(self) -> str | None:
        return self.guessed_from and (
            f"{self.guessed_from}, so the run is taken to have {self.status}. To say how it ended, call "
            "meter.close(failed=True) or meter.close(failed=False)."
        )


_AT_END, _EXITED_BADLY, _CRASHED = Ending(FINISHED), Ending(FAILED), Ending(FAILED, is_sure=True)


def is_failure(error: BaseException | None) -> bool:
    if error is None or isinstance(error, _NOT_FAILURES):
        return False
    if type(error) is SystemExit:
        return error.code not in (None, 0)
    # Click and Typer end a command that went well by raising an exception whose `exit_code` is 0.
    return getattr(error, "exit_code", None) != 0


def in_signal_handler() -> bool:
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {_code_of(handler) for handler in handlers if callable(handler)}
    return any(frame.f_code in codes for frame in frames_from(sys._getframe()))


def ending_here(doing: str) -> Ending:
    """How a run that ends now has ended, going by whether the caller is handling a signal or an exception."""
    if in_signal_handler():
        return Ending(STOPPED)
    if is_failure(error := sys.exc_info()[1]):
        return Ending(FAILED, f"{doing} while a {type(error).__name__} was being handled", is_sure=True)
    return _AT_END


class ExitStatus:
    """What can be known of how a meter's process is ending. Python tells an exit handler nothing."""

    def __init__(self, loop: LoopState) -> None:
        self.is_forked_worker, self._script, self._loop = False, None, loop
        self._last: tuple[int, Ending] | None = None  # the latest exit, and after how many steps it came
        self.may_end_early = False  # as a Trainer does by early stopping
        self._terminations = self._requests = (
            0  # as `signals` had counted them when the meter opened, or last looked
        )
        self._asked_at = -math.inf  # the step after which a signal was last found
        for frame in frames_from(frames_by_thread().get(threading.main_thread().ident or 0)):
            self.is_forked_worker |= _is_forking(frame)
            # A script's frame holds only its globals, so keeping it keeps nothing else alive.
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                self._script = frame

    @property
    def _standing_exit(self) -> Ending | None:
        """The last exit, unless a step has followed it: an exit can be caught, and training go on."""
        return self._last[1] if self._last and self._last[0] == self._loop.steps_begun else None

    def watch(self, until: Cleanup) -> None:
        _exits.use(until, self)
        signals.watch()
        signals.read()
        self._terminations, self._requests = signals.terminations, signals.requests

    def look_for_signals(self) -> None:
        """Now and then, to know after which step one came."""
        signals.read()
        if signals.requests > self._requests:
            self._requests, self._asked_at = signals.requests, self._loop.steps_begun

    def status_of(self, how: Ending, has_reached_total: bool | None) -> str:
        """A signal has stopped the run if that was a SIGTERM, or if no more than an update or two followed it."""
        if how.is_sure:
            return how.status
        self.look_for_signals()
        steps_since = self._loop.steps_begun - self._asked_at
        was_asked = (
            signals.terminations > self._terminations or steps_since <= 2 * self._loop.steps_per_update
        )
        if how.status == FAILED:
            return STOPPED if was_asked else FAILED
        if has_reached_total:
            return FINISHED
        is_short = has_reached_total is False and how.status == FINISHED and not self.may_end_early
        return STOPPED if was_asked or is_short else how.status

    def note(self, how: Ending) -> None:
        if threading.get_ident() in (threading.main_thread().ident, self._loop.thread):
            self._last = self._loop.steps_begun, how  # in any other thread an exit ends only that thread

    def after(self, error: BaseException | None) -> Ending:
        """A `sys.exit(0)` may have been called in a signal handler, which its exception does not show."""
        if is_failure(error):
            return _EXITED_BADLY if isinstance(error, SystemExit) else _CRASHED
        return (self._standing_exit if type(error) is SystemExit else None) or _AT_END

    def at_exit(self) -> Ending:
        last_exit, script = self._standing_exit, self._script
        if hasattr(sys, "ps1"):  # a prompt outlives its exceptions
            return last_exit or _AT_END
        if self.is_forked_worker:
            return last_exit or (_CRASHED if _worker_has_failed() else _AT_END)
        if hasattr(sys, "last_value"):
            return _CRASHED
        if script is None or script in frames_from(sys._getframe()):
            return last_exit or _AT_END
        done = [each for each in dis.get_instructions(script.f_code) if each.offset <= script.f_lasti]
        if done[-1].opname.startswith("RETURN"):  # so any exit was caught
            return _AT_END
        return last_exit or _of_system_exit(done)


def _of_system_exit(done: list[dis.Instruction]) -> Ending:
    """Its status is gone by now. If the script's own top level raised it, the bytecode may still show it."""
    *_, status, call, last = [
        each for each in done if each.opname not in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")
    ]
    if last.opname == "RAISE_VARARGS" and "SystemExit" in (
        status.argval,
        call.argval,
    ):  # it was given no status
        return _AT_END
    if last.opname == "RAISE_VARARGS" and status.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return _AT_END if status.argval in (None, 0) else _EXITED_BADLY
    return Ending(ENDED)


def _worker_has_failed() -> bool:
    """Older Pythons run its exit handlers with the exception in flight, and newer ones once it has a status."""
    statuses = (frame.f_locals.get("code") for frame in frames_from(sys._getframe()) if _is_forking(frame))
    is_in_flight = any(frame.f_code.co_name == "_bootstrap" for frame in frames_from(sys._getframe()))
    return is_failure(sys.exc_info()[1]) if is_in_flight else bool(next(statuses, None))


def _is_forking(frame: FrameType) -> bool:
    return frame.f_code.co_filename.replace("\\", "/").endswith(_FORKING_FILES)


def _code_of(handler: Any) -> object:
    function = getattr(handler, "func", handler)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _noting_status(position: int, original: Callable[..., Any]) -> Callable[..., Any]:
    def exit(*args: Any, **kwargs: Any) -> Any:
        status = args[position] if len(args) > position else kwargs.get("code")
        for each in _exits.users:
            each.note(ending_here("the script exited") if status in (None, 0) else _EXITED_BADLY)
        return original(*args, **kwargs)

    return exit


def _watch_exits(until: Cleanup) -> None:
    patch(until, sys, "exit", partial(_noting_status, 0))
    patch(until, _sitebuiltins.Quitter, "__call__", partial(_noting_status, 1))  # `exit` and `quit`


_exits = Shared(_watch_exits)
