"""Notices that the training thread makes no progress, and records where it is. A step pays nothing for this."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from mfu_meter.base import process_facts
from mfu_meter.base.background import Worker
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.hangs import DEVICE, RANKS, USUAL, Activity, Stillness, in_place, order_of
from mfu_meter.base.problems import Problems, log
from mfu_meter.core.passes import Passes
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.stacks import Stack
from mfu_meter.goodput.run import Run
from mfu_meter.hardware import launch
from mfu_meter.timing import phases
from mfu_meter.timing.clocks import Time
from mfu_meter.timing.hung_time import HungTime
from mfu_meter.timing.phases import CHECKPOINT, COMPILE, DATA_WAIT, OTHER, STARTUP, STEP
from mfu_meter.timing.step import ROLLOUT_WAIT
from mfu_meter.torch_glue import private_collectives
from mfu_meter.torch_glue.events import may_ask_device

_SHORTEST_SECONDS, _TIMES_LONGEST = 30, 10  # of a hang under `hang_seconds="auto"`
_TIMES_UNKNOWN = 10  # the shortest hang, for a wait whose length nothing foretells
_HOUR = 3600  # beyond which a long wait only doubles the limit, and a busy rank no longer excuses the others
_FEWEST_SAVED_BYTES = 2**20  # between two looks; fewer may be the lines of a log
_TIMES_USUAL = 1.5  # the longest wait so far, beyond which one is recorded
_PARTS_OF_A_STEP = _EARLY_UPDATES = 3
_MOST_LOGGED = 5


@dataclass
class _Wait:
    """The time since the last progress."""

    began: float
    phase: str
    after_step_at: float | None  # when the step before it ended, if there was one
    seconds: float = 0
    stack: Stack | None = None
    written: int | None = None
    excused_at: float | None = None  # when another rank was last known to be busy
    record: Stillness | None = None
    hung_time: HungTime | None = None


class HangWatch:
    """Its own thread calls `look`, and any thread may read it.

    A rank that is busy outside its steps says so in the group's store, so that those that wait for it are not hung.
    """

    def __init__(
        self, recorder: Recorder, passes: Passes, run: Run, hang_seconds: float | str, time: Time
    ) -> None:
        self.when_changed: Callable[[], object] = lambda: None
        self.is_saving: Callable[[], bool] = bool
        self.has_taken_all_steps: Callable[[], object] = bool
        self._loop, self._log, self._passes = recorder.loop, recorder.log, passes
        self._run, self._time, self._is_fixed = run, time, not isinstance(hang_seconds, str)
        self._shortest = _SHORTEST_SECONDS if isinstance(hang_seconds, str) else hang_seconds
        self._period = min(0.5, self._shortest / 10)
        self._looked_at = self._asked_at = self._opened_at = time.monotonic()
        self._signs = (self._log.clock.at, OTHER, 0, 0)  # of progress, at the last look
        self._wait = _Wait(self._opened_at, OTHER, None)
        self._longest: dict[str, float] = {}  # the waits that have ended, by phase
        self._past: Stillness | None = None  # the latest hang that is over
        self._last: _Wait | None = None  # the latest other wait that was overdue
        self._stepped = 0, self._opened_at  # how many steps had begun, and when that was first seen
        self._busy = launch.BusyCount()
        self._hangs = 0

    def start(self, until: Cleanup, problems: Problems) -> None:
        if self._time.is_real and self._shortest < float("inf"):
            until.add(Worker("watching for hangs", self.look, self._period, problems).stop)

    def activity(self) -> Activity:
        began = max(self._wait.began, self._log.clock.at)
        counts = private_collectives.started_by_group()
        seconds = max(self._time.monotonic() - began, 0)
        return Activity(self._phase(), seconds, sum(counts.values()) if counts else None, self._is_idle())

    def stillnesses(self) -> tuple[Stillness, ...]:
        """The latest hang that is over, and then a wait that no step has followed, which may yet end the job."""
        last = (
            self._last.record if self._last and self._last.after_step_at == self._loop.last_step_at else None
        )
        return tuple(filter(None, (self._past, self._wait.record or last)))

    def look(self) -> None:
        if (thread := self._loop.thread) is None:
            return
        now, wait, before = self._time.monotonic(), self._wait, self._looked_at
        # After a pause of the whole process, the training thread has had no chance to go on.
        was_frozen = self._time.is_real and now - before > max(self._shortest / 2, 2) and not wait.record
        self._looked_at, at, phase = now, self._log.clock.at, self._phase()
        signs = at, phase, self._loop.unmarked_fetches, self._passes.count
        if signs != self._signs or was_frozen or self._is_idle():
            is_marked, self._signs = at != self._signs[0] and not was_frozen, signs
            self._begin_wait(at if is_marked else now, phase)
        elif now - wait.began > 4 * self._period and self._has_moved(wait, Stack.of(thread)):
            self._begin_wait(now, phase, wait.stack, wait.written)
        wait = self._wait
        wait.seconds = now - wait.began
        # Evidence comes well before the verdict, but not for a wait that is usual in this job.
        usual = 0 if self._is_fixed else self._longest_in(wait.phase)
        if wait.seconds >= max(self._shortest / 2, _TIMES_USUAL * usual):
            self._judge(wait, now, thread)
        self._tell_other_ranks(wait.record, now)

    def finish(self) -> None:
        """As the meter closes."""
        self._begin_wait(self._time.monotonic(), OTHER)

    def withdraw_trailing_hang(self) -> None:
        """The run has finished, so what followed its last step was its shutdown."""
        if self._past and (self._past.phase, self._past.step) == (OTHER, self._loop.steps_begun):
            self._past = None

    def _tell_other_ranks(self, record: Stillness | None, now: float) -> None:
        """Only in a pause that is unusual, so that a large job's steady steps leave the store alone."""
        loop, info = self._loop, self._run.rank_info
        if self._stepped[0] != loop.steps_begun:
            self._stepped = loop.steps_begun, now
        usual = 0 if self._is_fixed else _PARTS_OF_A_STEP * self._longest_in(STEP)
        is_pausing = record is not None or now - self._stepped[1] > max(self._shortest / 3, usual)
        takes_part = info.launch_key and (loop.trains or loop.last_step_at is None)
        if (
            is_pausing
            and takes_part
            and now - self._asked_at >= self._shortest / 6
            and not (record and record.is_hang)
        ):
            self._asked_at = now
            self._busy.exchange(info.launch, is_busy=record is None or record.waits_for != RANKS)

    def _phase(self) -> str:
        phase = self._loop.phase
        if phase in phases.IN_STEP or phase is phases.CALL:
            return STEP
        if phase is phases.WAIT:
            return ROLLOUT_WAIT
        phase = phase.partition("/")[0] if phase in phases.RESERVED else phase
        return CHECKPOINT if phase == OTHER and self.is_saving() else phase

    def _is_idle(self) -> bool:
        loop = self._loop
        if loop.phase not in (OTHER, phases.AFTER_CALL, phases.AFTER_EVAL) or loop.in_step:
            return False
        threads = (each.ident for each in threading.enumerate())
        only_serves = not loop.trains and loop.last_step_at is not None
        return only_serves or self._run.is_tentative or hasattr(sys, "ps1") or loop.thread not in threads

    def _has_moved(self, wait: _Wait, stack: Stack) -> bool:
        """With no mark: the device has got further, a pass has, or outside steps and fetches the thread has."""
        before, wait.stack, written = wait.stack, stack, wait.written
        wait.written = process_facts.bytes_written()
        if wait.seconds >= self._shortest / 4:
            with may_ask_device() as may:
                if may and self._log.clock.has_advanced():
                    return True
        if before is None or wait.phase == DATA_WAIT:
            return False
        if wait.phase == STEP and self._loop.last_step_at is not None:
            return stack.in_model != before.in_model
        is_writing = (wait.written or 0) - (written or 0) > _FEWEST_SAVED_BYTES
        return stack != before or (is_writing and wait.phase == CHECKPOINT)

    def _begin_wait(
        self, at: float, phase: str, stack: Stack | None = None, written: int | None = None
    ) -> None:
        ended, self._wait = self._wait, _Wait(at, phase, self._loop.last_step_at, 0, stack, written)
        if ended.excused_at is None:
            kind = STARTUP if ended.after_step_at is None else ended.phase
            self._longest[kind] = max(self._longest.get(kind, 0), ended.seconds)
        if ended.hung_time is not None:
            ended.hung_time.ended = at
        if (record := ended.record) is not None:
            ended.record = record = replace(record, is_over=True)
            if record.is_hang:
                self._past = record
            elif record.is_overdue:
                self._last = ended
            self.when_changed()

    def _judge(self, wait: _Wait, now: float, thread: int) -> None:
        before = wait.record
        record = before or self._evidence(wait, Stack.of(thread))
        if record.waits_for == RANKS and not record.is_hang and self._busy.has_another_been_busy():
            wait.excused_at = now
        is_excused = wait.excused_at is not None and now - wait.excused_at < self._shortest / 2
        is_due = (
            not record.is_hang
            and wait.seconds >= self._limit(wait)
            and not (is_excused and wait.seconds < _HOUR)
        )
        is_new = is_due and not (wait.phase == OTHER and self.has_taken_all_steps())
        is_hang = record.is_hang or is_new
        if is_new and before:
            record = self._evidence(wait, Stack.of(thread))
        wait.record = record = replace(
            record, seconds=wait.seconds, is_overdue=wait.seconds >= self._shortest, is_hang=is_hang
        )
        if is_new:
            wait.hung_time = HungTime(wait.began, now)
            self._log.timeline.hangs.append(wait.hung_time)
        if is_new or before is None or record.is_overdue != before.is_overdue:
            self.when_changed()
        if is_new:  # last, since the training thread may be stuck with the log's lock
            self._say(record)

    def _limit(self, wait: _Wait) -> float:
        loop, phase = self._loop, wait.phase
        is_unknown = loop.last_step_at is None or phase == COMPILE
        longest = self._longest_in(phase)
        if phase == CHECKPOINT:
            is_unknown |= loop.last_checkpoint_at is None
        elif phase == ROLLOUT_WAIT:
            is_unknown |= longest < self._shortest and self._log.read().rollouts < 1
        elif phase not in (STEP, DATA_WAIT, OTHER):  # its passes may be unseen
            is_unknown |= self._passes.listener is None
        learned = 0 if self._is_fixed else min(_TIMES_LONGEST * longest, max(_HOUR, 2 * longest))
        return max(learned, self._shortest * (_TIMES_UNKNOWN if is_unknown else 1))

    def _longest_in(self, phase: str) -> float:
        """A first step may tune or compile for minutes, so its time stands only until later ones have shown theirs."""
        is_early = self._loop.steps_begun <= _EARLY_UPDATES * self._loop.steps_per_update
        return max(self._longest.get(phase, 0), self._longest.get(STARTUP, 0) * is_early)

    def _evidence(self, wait: _Wait, stack: Stack) -> Stillness:
        started = private_collectives.started_by_group()
        with may_ask_device() as may:  # NCCL's recorder does
            recorded = private_collectives.recorded() if started and may else None
        done, unfinished = recorded or ([], None)
        is_behind = self._log.clock.is_behind()
        # With no flight recorder, a wait for the device or for a backward pass may be one for a collective.
        may_wait = recorded is None and (is_behind or stack.is_in_backward)
        # A rank that is stuck in a fetch or a save may have left a collective running that nobody needs yet.
        is_blocked = unfinished and (is_behind or wait.phase not in (DATA_WAIT, CHECKPOINT))
        waits = self._run.rank_info.world_size > 1 and (is_blocked or may_wait or stack.is_communicating)
        return Stillness(
            began_at=self._time.wall() - wait.seconds,
            seconds=wait.seconds,
            phase=wait.phase,
            step=self._loop.steps_begun,
            stack=stack.texts,
            own_line=stack.own_line,
            waits_for=RANKS if waits else DEVICE if is_behind else None,
            started=started,
            unfinished=unfinished,
            order=order_of(unfinished, done) if unfinished else USUAL,
        )

    def _say(self, record: Stillness) -> None:
        self._hangs += 1
        if self._hangs <= _MOST_LOGGED:
            log.warning(
                "mfu_meter: rank %d seems to hang. It has been %s, at:\n  %s",
                self._run.rank_info.rank,
                in_place(record.phase, record.seconds, record.waits_for),
                "\n  ".join(record.stack),
            )
