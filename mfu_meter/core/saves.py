"""Sees a checkpoint being saved, by whatever library: the loop reads its weights, and then writes about as much.

A save begins as `state_dict` or pickle reads the weights, and ends with the last of the loop's calls that wrote. A
thread finds that moment, by looking at the process's count of written bytes and at the training thread's stack.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from sys import _getframe
from types import CodeType, FrameType
from typing import Any

from torch import nn

from mfu_meter.base import files, process_facts
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.base.threads import frames_by_thread, frames_from
from mfu_meter.core.recorder import Recorder
from mfu_meter.flops.models import Models
from mfu_meter.timing.marks import AnyNote, Saved
from mfu_meter.timing.phases import CHECKPOINT, COMPILE, DATA_WAIT
from mfu_meter.torch_glue.patches import patch
from mfu_meter.torch_glue.private import in_backward, is_compiling, never_compiled

Place = tuple[CodeType, int]  # a function, and the instruction that it is at

_SHORTEST_LOOK_SECONDS, _LOOK_SHARE = 0.001, 0.01  # between looks: that share of the time so far
_BRIEF_LOOKS = 5  # of a call between two parts of a save
_FEWEST_BYTES = 1024  # fewer are a line of a log
# A place that reads the weights this often and saves nothing, as for an average of them, is no longer followed.
_MOST_IDLE_READS, _OFTEN_STEPS = 3, 100
_MOST_PLACES = 256


class _Save:
    """One that may be under way. Its own thread and the training thread both look, and no figure of it falls."""

    def __init__(
        self, caller: FrameType, now: Callable[[], float], needed_bytes: float, is_rest: bool
    ) -> None:
        self.is_rest = is_rest  # of one that has been booked
        self.began = self.read_until = self.until = now()
        self.has_handed_over = False  # the weights, to a new thread
        self.is_over = threading.Event()
        self._now, self._needed_bytes = now, needed_bytes
        # By their ids, since a frame would keep its copies of the weights alive.
        self._callers = {(id(each), each.f_code) for each in frames_from(caller)}
        self._thread, self._native_thread = threading.get_ident(), threading.get_native_id()
        self._threads = set(frames_by_thread())
        self._first_bytes = self._bytes = _written()[1]
        self._place: Place | None = caller.f_code, caller.f_lasti
        self._is_saving = not is_rest  # at that place
        self._is_next = True  # that place follows the save at once
        self._looks = 0  # that have found the loop there

    @property
    def has_written(self) -> bool:
        return _written()[0] - self._first_bytes >= self._needed_bytes

    def follow(self) -> None:
        self._threads.add(threading.get_ident())
        while not self.is_over.wait(max(_SHORTEST_LOOK_SECONDS, _LOOK_SHARE * (self._now() - self.began))):
            self.look()

    def look(self) -> None:
        """What has happened since the last look is put down to the place where the loop was then."""
        frames, (least, most), now = frames_by_thread(), _written(), self._now()
        callers = (
            each for each in frames_from(frames.get(self._thread)) if (id(each), each.f_code) in self._callers
        )
        place = next(((each.f_code, each.f_lasti) for each in callers), None)
        new_threads = frames.keys() & {
            each.ident for each in threading.enumerate() if each.name != "mfu_meter"
        }
        has_new_thread = not (self.is_rest or new_threads <= self._threads)
        self._threads |= new_threads
        # Once another thread has the weights, what is written is no longer this one's doing.
        has_grown = (
            least - self._bytes >= max(self._needed_bytes / 100, _FEWEST_BYTES) and not self.has_handed_over
        )
        if self._is_saving or has_grown or has_new_thread:
            self.until = max(self.until, now)
        self.has_handed_over |= has_new_thread
        if place == self._place:
            self._is_saving |= has_grown or has_new_thread
            self._looks += 1
        else:
            # By looks and not by the clock, since on a busy host this thread may be late.
            self._is_next = self.until == now or (self._is_next and self._looks <= _BRIEF_LOOKS)
            self._looks = 0
            self._is_saving, self._place, self._bytes = False, place, most
        if self._is_next and process_facts.waits_for_disk(self._native_thread):  # as in `fsync`
            self._is_saving, self.until = True, max(self.until, now)


class SaveWatcher:
    """For the training thread. A save is booked just before the next mark, so no step pays for a check."""

    def __init__(
        self, recorder: Recorder, ranks: Callable[[], int], when_read: Callable[[], None], problems: Problems
    ) -> None:
        self._recorder, self._loop, self._log = recorder, recorder.loop, recorder.log
        self._ranks, self._when_read, self._problems = ranks, when_read, problems
        self._save: _Save | None = None
        self._stack: tuple[Place, ...] = ()  # of the latest save's read
        self._idle_reads: Counter[tuple[Place, ...]] = Counter()
        self._last_reads: dict[tuple[Place, ...], int] = {}  # the step of each
        # A pool's thread is new only at the first such save.
        self._handing_over: set[tuple[Place, ...]] = set()

    @property
    def is_open(self) -> bool:
        return self._save is not None and not self._save.is_rest

    @property
    def has_written(self) -> bool:
        return self._save is not None and self._save.has_written

    def watch(self, until: Cleanup) -> None:
        until.add(self._drop)
        patch(until, nn.Module, "state_dict", self._reading)
        patch(until, nn.Parameter, "__reduce_ex__", self._reading)

    def finish(self) -> None:
        """As the meter closes."""
        if threading.get_ident() == self._loop.thread:
            self.end()

    def end(self, following: str | None = None) -> None:
        """Book the open save, if it was one. Where the phase `checkpoint` follows, that is its rest."""
        if (save := self._drop()) is None:
            return
        with self._problems.guard("following a save"):
            save.look()
            if save.is_rest:
                self._log.note(Saved(save.until - save.began, is_whole=False))
                return
            if save.has_handed_over and len(self._handing_over) < _MOST_PLACES:
                self._handing_over.add(self._stack)
            is_whole = save.has_written or self._stack in self._handing_over
            if is_whole or following == CHECKPOINT:
                del self._idle_reads[self._stack]
                seconds = (max(save.until, save.read_until) if is_whole else save.read_until) - save.began
                self._log.note(Saved(seconds, is_whole))
            if is_whole:
                self._recorder.after_checkpoint(False)

    def follow_rest(self) -> None:
        """After a call that has been booked as a save. The next ones may be part of it, as an `fsync` is."""
        with self._problems.guard("following a save"):
            self._follow(_getframe(1), is_rest=True)

    def _follow(self, caller: FrameType, *, is_rest: bool) -> None:
        self.end()
        needed_bytes = _smallest_checkpoint(self._recorder.records.models) / self._ranks()
        self._save = save = _Save(caller, self._log.now, max(needed_bytes, _FEWEST_BYTES), is_rest)
        self._log.mark = self._end_and_mark
        with suppress(RuntimeError):  # the process is exiting, or has no thread to spare
            threading.Thread(target=save.follow, name="mfu_meter", daemon=True).start()

    def _reading(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def read(*args: Any, **kwargs: Any) -> Any:
            if "destination" in kwargs or is_compiling():  # a child's part, for its parent's dict
                return original(*args, **kwargs)
            self._before_read(_getframe(1))
            result = original(*args, **kwargs)
            if (save := self._save) is not None:
                save.read_until = self._log.now()
            return result

        return never_compiled(read, nor_callees=False)

    @never_compiled
    def _before_read(self, caller: FrameType) -> None:
        loop = self._loop
        is_here = threading.get_ident() == loop.thread and loop.steps_begun and not in_backward()
        if self.is_open or not is_here or loop.phase in (COMPILE, DATA_WAIT):
            return
        with self._problems.guard("following a save"):
            if loop.phase == CHECKPOINT:
                self._when_read()
            elif not self._is_idle(tuple((each.f_code, each.f_lasti) for each in frames_from(caller))):
                self._when_read()
                self._follow(caller, is_rest=False)

    def _is_idle(self, stack: tuple[Place, ...]) -> bool:
        if len(self._last_reads) >= _MOST_PLACES:
            self._last_reads, self._idle_reads = {}, Counter()
        step, self._stack = self._loop.steps_begun, stack
        is_often = step - self._last_reads.get(stack, step) <= _OFTEN_STEPS
        self._last_reads[stack], self._idle_reads[stack] = step, self._idle_reads[stack] * is_often + 1
        reads = self._idle_reads[stack]
        return reads > _MOST_IDLE_READS and reads.bit_count() > 1  # but for each time that they double

    @never_compiled
    def _end_and_mark(self, phase: str, note: AnyNote | None) -> float:
        self.end(phase)
        return self._log.mark(phase, note)

    def _drop(self) -> _Save | None:
        save, self._save, self._log.mark = self._save, None, self._log.clock.mark
        if save is not None:
            save.is_over.set()
        return save


def _written() -> tuple[int, int]:
    """The least and the most that all but the meter have written. They differ while the meter writes."""
    done, everyones = files.own_bytes.done, process_facts.bytes_written() or 0
    return everyones - files.own_bytes.begun, everyones - done


def _smallest_checkpoint(models: Models) -> float:
    """In bytes: half the trained weights of one model, at a byte each."""
    sizes = (
        sum(each.numel() for each in model.parameters() if each.requires_grad) for model in models.alive()
    )
    return min(filter(None, sizes), default=math.inf) / 2
