"""One recording by torch's profiler, which makes way for any other and ends only where that is safe.

Torch keeps the recording in thread-local state, which it restores after a backward pass. So only the thread that
began it can end it, and not from inside backward. An end that is asked for elsewhere waits for that thread.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from mfu_meter.base.cleanup import Cleanup, locked
from mfu_meter.base.problems import Problems, describe
from mfu_meter.explain.async_collectives import hide_async_collectives
from mfu_meter.explain.other_profilers import TORCH_PROFILER, profiler_in_use
from mfu_meter.torch_glue import events, mode_stack, private, private_profiler
from mfu_meter.torch_glue.patches import Arguments, Tap
from mfu_meter.torch_glue.private import never_compiled

# Bounds the trace's memory. An eager transformer with AdamW, on a CPU, gave 20 events and 5.5 kB for each node.
MOST_NODES = 20_000
# How long another thread's profiler waits for this one to end. The training thread looks twice in each step.
_HANDOVER_SECONDS = 5.0
_KINETO_LOG_LEVEL = "KINETO_LOG_LEVEL"
_ABOVE_EVERY_LEVEL = "6"

_prepares, _stops = Tap(*private_profiler.PROFILER_PREPARE), Tap(*private_profiler.PROFILER_STOP)
_starts = [Tap(*target) for target in private_profiler.PROFILER_STARTS]
_range_entries = Tap(torch.profiler.record_function, "__enter__")

_under_way: dict[str, "Capture"] = {}  # has one entry at most, which `setdefault` claims atomically
_this_thread = threading.local()


class Capture:
    """It is used once. `begin` is for the training thread, and any thread may call `end`.

    `give_up` is told why, if the recording had to make way or grew too large.
    """

    def __init__(self, device: torch.device, problems: Problems, give_up: Callable[[str], None]) -> None:
        self._device, self._problems, self._give_up = device, problems, give_up
        # No shapes: on a step of small ops they raised the profiler's cost from 10% to 70%, which reads as idling.
        self._calls = private_profiler.profiler_calls(None if device.type == "cpu" else device.type)
        self._thread = threading.get_ident()
        self._first_node = private.next_node_number()
        self._lock = threading.RLock()  # keeps other threads' profilers out while this one begins or ends
        self._installed = Cleanup()
        self._recording: set[bool] = set()  # empty or not, so that a built-in can switch it
        self._ranges: WeakSet[torch.profiler.record_function] = WeakSet()
        self._is_ending = False
        self._deliver: Callable[[Any], None] | None = None
        self._is_cancelled = False  # Kineto has been taken over by a profiler that could not wait
        self._is_other_running = False  # and that one has not stopped yet
        self._has_stray_observer = False

    @property
    def is_recording(self) -> bool:
        return bool(self._recording)

    @property
    def is_on_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def share_of_limit(self) -> float:
        """How much of the largest recording that is allowed it has become. For its own thread."""
        return (private.next_node_number() - self._first_node) / MOST_NODES

    def begin(self) -> None:
        try:
            locked(self._lock, self._begin)
        except BaseException:
            self.end()
            raise
        self._end_if_due()  # a signal's handler may have closed the meter meanwhile

    def end(self, deliver: Callable[[Any], None] | None = None) -> None:
        """`deliver` is given torch's result. Without it, the recording is dropped."""
        if not (self._is_ending and deliver):
            self._is_ending, self._deliver = True, deliver
        self._end_if_due()

    def disown(self) -> None:
        """In a forked child, where Kineto's threads are gone and it must not be called."""
        self._recording.clear()
        self._lock = threading.RLock()
        private_profiler.profiler_flag_switch(False)()
        self._uninstall()

    def _begin(self) -> None:
        if self._is_ending:  # another thread has closed the meter
            return
        if _under_way.setdefault("capture", self) is not self:
            self._make_way("another meter's capture")
            return
        # Listening comes before looking, so that no profiler can begin unseen between the two.
        _prepares.listen(self._installed, self._before_other_prepares)
        _stops.listen(self._installed, left=self._after_other_stops)
        for tap in _starts:
            tap.listen(self._installed, self._before_other_starts)
        if other := profiler_in_use():
            self._make_way(other)
            return
        _range_entries.listen(self._installed, self._note_range)
        hide_async_collectives(self._installed)
        events.backward.listen(self._installed, self._around_backward, self._around_backward)
        if not hasattr(_this_thread, "end"):
            _this_thread.end = _ThreadEnd()
        self._wait_for_device()  # or the last step's kernels would be in the trace
        # Kineto logs each start and stop to stderr. It reads its level once, as it is first prepared.
        if _KINETO_LOG_LEVEL not in os.environ:
            self._installed.add(os.environ.pop, _KINETO_LOG_LEVEL, None)
            os.environ[_KINETO_LOG_LEVEL] = _ABOVE_EVERY_LEVEL
        private.call_atomically(
            self._calls.prepare,
            self._calls.enable,
            partial(self._recording.add, True),
            private_profiler.profiler_flag_switch(True),
        )

    def _make_way(self, other: str) -> None:
        self._give_up(
            f"{other} is in use, and a process has room for one. `mfu-meter explain TRACE` reads a torch "
            "profiler's trace."
        )
        self.end()

    def _end_if_due(self) -> None:
        if not self._is_ending:
            return
        try:
            locked(self._lock, self._end_here)
        except (KeyboardInterrupt, SystemExit):  # which a signal's handler may raise at any line
            self._deliver = None
            locked(self._lock, self._end_here)
            raise

    def _end_here(self) -> None:
        if not self._recording:
            self._uninstall()
        elif self.is_on_this_thread and self._can_disable():
            try:
                result = self._disable()
            finally:
                if not self._recording:
                    self._uninstall()
            if self._deliver and result is not None:
                self._deliver(result)

    def _can_disable(self) -> bool:
        return not self._is_other_running and can_switch_profiler(self._device)

    def _disable(self) -> Any:
        try:
            # An open range points into this recording. If it ended under a later one, it would write to freed memory.
            for label in list(self._ranges):
                private_profiler.end_range(label)
            if self._deliver:
                self._wait_for_device()
        except Exception as error:
            self._deliver = None
            self._give_up(f"the capture could not be finished ({describe(error)}).")
        if not self._recording:  # a signal's handler has ended it meanwhile
            return None
        # Disabling a Kineto that is not prepared is a segmentation fault.
        revive = [self._calls.prepare] if self._is_cancelled else []
        *_, result = private.call_atomically(
            self._recording.clear, private_profiler.profiler_flag_switch(False), *revive, self._calls.disable
        )
        if self._has_stray_observer:
            # Cancelled inside backward, torch took the observer off a copy of this thread's state, and forgot
            # it. Every later profiler would get each op twice.
            private_profiler.clear_op_observers()
        return result

    def _uninstall(self) -> None:
        self._installed.run()
        if _under_way.get("capture") is self:
            _under_way.clear()

    def _wait_for_device(self) -> None:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize(self._device)

    @never_compiled
    def _before_other_starts(self, call: Arguments) -> None:
        with self._problems.guard("making way for another profiler"):
            self._make_way(TORCH_PROFILER)
            if not (self.is_on_this_thread or private.in_backward() or self._is_cancelled):
                # Not an Event, whose `set` can deadlock if a signal's handler closes the meter inside it.
                deadline = time.monotonic() + _HANDOVER_SECONDS
                while _under_way.get("capture") is self and time.monotonic() < deadline:
                    time.sleep(0.005)

    @never_compiled
    def _before_other_prepares(self, call: Arguments) -> None:
        def note_cancelled() -> None:
            is_elsewhere = not (self.is_on_this_thread or private_profiler.is_profiling_here())
            if self.is_recording and is_elsewhere and not self._is_cancelled:
                # Left to cancel another thread's recording, torch 2.11 raises. An empty one here stops Kineto first.
                private.call_atomically(self._calls.enable, self._calls.disable)
            self._is_cancelled = self._is_other_running = self.is_recording
            self._has_stray_observer |= self.is_recording and not mode_stack.can_change()

        self._before_other_starts(call)
        locked(self._lock, note_cancelled)

    @never_compiled
    def _after_other_stops(self, call: Arguments, has_raised: bool) -> None:
        self._is_other_running = False

    @never_compiled
    def _note_range(self, call: Arguments) -> None:
        if self.is_on_this_thread:
            self._ranges.add(call.args[0])

    @never_compiled
    def _around_backward(self, *told: object) -> None:
        if not self.is_on_this_thread:
            return
        with self._problems.guard("ending a capture"):
            if not self._is_ending and self.share_of_limit > 1:
                self._give_up(f"the steps have over {MOST_NODES:,} ops, so their trace would be too large.")
                self.end()
            self._end_if_due()


def can_switch_profiler(device: torch.device) -> bool:
    """Not inside backward or an op, nor while a CUDA graph is captured, when waiting for the device is an error."""
    return mode_stack.can_change() and not (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )


def _end_own_capture() -> None:
    for capture in tuple(_under_way.values()):
        if capture.is_on_this_thread:
            capture.end()


def _disown_in_child() -> None:
    for capture in tuple(_under_way.values()):
        capture.disown()


class _ThreadEnd:
    """Kept in a thread-local, so that it is freed as its thread ends: the last chance to end a capture."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        if not sys.is_finalizing() and threading.get_ident() == self._thread:
            _end_own_capture()


atexit.register(_end_own_capture)  # torch crashes as the process ends with a recording under way
if hasattr(os, "register_at_fork"):
    # A child, such as a DataLoader's worker, would inherit the recording and add to it for as long as it lives.
    os.register_at_fork(before=_end_own_capture, after_in_child=_disown_in_child)
