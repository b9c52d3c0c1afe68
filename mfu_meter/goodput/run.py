"""One run as this process knows it: its name, its past, and its totals with this process's share added."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from mfu_meter.base.files import digest
from mfu_meter.base.hangs import Hang
from mfu_meter.base.problems import Problems
from mfu_meter.goodput.names import number_in, numbered, taken_numbers
from mfu_meter.goodput.points import MOST_POINTS, Point, progress_like, updates_at, with_weights
from mfu_meter.goodput.resume import LastLaunch, Past, past_of, with_all_ranks
from mfu_meter.goodput.state import Identity, Ledger, State
from mfu_meter.goodput.status import ENDED, FAILED, FINISHED, STOPPED
from mfu_meter.goodput.totals import Progress, Totals
from mfu_meter.hardware.program import array_task, command_digest, script_name
from mfu_meter.hardware.ranks import RankInfo, detect_rank, with_latest_launch
from mfu_meter.options import Options
from mfu_meter.timing.history import Block
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.sums import ratio

_CLOCK_SKEW_SECONDS = 1
_RETRY_SECONDS = 3600  # after which the same command is a new try, and no restart


class _Rollback(NamedTuple):
    """A checkpoint that was loaded after this process had taken steps."""

    loaded: Progress
    own: Progress  # this process's at that time, which no longer counts


class Run:
    """The ledger arrives from a background thread and the checkpoint from the user, in either order."""

    def __init__(
        self, options: Options, problems: Problems, started_at: float, is_tentative: bool = False
    ) -> None:
        # Another rank may have no tentative meter, so such a one takes no launch from the store until `join_job`.
        self.rank_info: RankInfo = detect_rank(uses_store=not is_tentative)
        self._number = taken_numbers.highest(self.rank_info) + 1  # among the runs of its default name
        self.past = Past()
        self.is_resolved = False  # a checkpoint was loaded, or a step has begun without one
        self.awaits_ledger = self.awaits_evidence = False  # the second: of what was loaded, and from where
        job, command = os.environ.get("SLURM_JOB_ID"), command_digest(self.rank_info.world_size)
        self.identity = Identity(
            digest(f"{script_name()} {array_task()}", 16), command, job and digest(job, 16)
        )
        self._options = options
        self._problems = problems
        self.started_at = started_at
        self._lock = threading.RLock()
        self._ledger: Ledger | None = None
        self._other_programs: Ledger | None = None  # only a checkpoint can show that this run continues it
        self._last_launches: dict[str, LastLaunch] = {}  # by the launch of each ledger
        self._hangs: dict[str, Hang | None] = {}  # likewise
        self._elsewhere: Ledger | None = None  # this run's, in another folder
        self._state: State | None = None
        self._restored = Point()
        self._points: dict[int, Point] = {}  # this process's, by the number of its steps
        self._leader: Ledger | None = None  # rank 0's of this launch, whose word on the past is final
        self._rollback: _Rollback | None = None
        self._at_last_checkpoint: Progress | None = None
        self._saves_state = False
        self._retried_name: str | None = None
        self.is_tentative = is_tentative

    @property
    def name(self) -> str:
        known = self._options.run or self.past.run or self._retried_name
        return known or numbered(self.rank_info.default_run, self._number)

    @property
    def run_id(self) -> str:
        return self.past.run_id or self.rank_info.launch

    @property
    def is_settled(self) -> bool:
        """Whether all is known that decides what it continues."""
        return self.is_resolved and not self.awaits_evidence

    @property
    def has_default_name(self) -> bool:
        return not (self._options.run or self.past.run)

    @property
    def has_its_name(self) -> bool:
        """For good. A tentative meter may turn out to have no run at all."""
        return self.is_settled or bool(self._options.run and not self.is_tentative)

    @property
    def has_own_ledger(self) -> bool:
        return self.past.run_id is not None and self._own_ledger() is not None

    @property
    def earlier_hang(self) -> Hang | None:
        ledger = self._own_ledger() if self.past.run_id and self.rank_info.rank == 0 else None
        return (self._hangs.get(ledger.launch) or ledger.hang) if ledger else None

    @property
    def needs_counts(self) -> bool:
        """Whether only its optimizer can show how much was kept."""
        ledger = self._own_ledger()
        points = ledger.points if ledger and not ledger.finished and self._state is None else ()
        has_counts = any(each.updates or each.schedule for each in points)
        return has_counts and with_weights(points, self._restored.weights) is None

    @property
    def follows_leader(self) -> bool:
        return self._leader is not None

    def join_job(self) -> None:
        self.is_tentative = False
        if (info := detect_rank()).world_size > 1:
            self.rank_info = info

    def is_of_another_program(self, ledger: Ledger) -> bool:
        own = self.rank_info.program
        return own is not None and ledger.program not in (None, own.digest)

    def found(self, ledger: Ledger | None, earlier: Ledger | None = None) -> None:
        """What the run's folder holds, from the writer's thread.

        `earlier` is this program's own ledger, if another program has used the folder since.
        """
        with self._lock:
            self.awaits_ledger = False
            if ledger is None or self.rank_info.rank == 0 or not self._is_of_this_launch(ledger):
                # In a later series, a command that the folder has not seen may be the old one with other flags.
                is_others = (
                    ledger and self.is_of_another_program(ledger) and (earlier or self._is_of_series(ledger))
                )
                self._ledger, self._other_programs = (earlier, ledger) if is_others else (ledger, None)
            elif ledger.before_launch is not None:
                self._leader = ledger
            self._work_out_past()

    def found_elsewhere(self, ledgers: Iterable[Ledger]) -> None:
        """From any thread: those in other folders that hold this run's id, or its weights at a save."""
        state, weights = self._state, self._restored.weights

        def is_earlier_attempt(ledger: Ledger) -> bool:
            if ledger.saved_at > self.started_at + _CLOCK_SKEW_SECONDS or self._is_of_this_launch(ledger):
                return False  # it is alive, and began from the same checkpoint
            if state is not None:
                return ledger.run_id == state.run_id and (
                    not ledger.finished or ledger.launch == state.launch
                )
            kept = with_weights(ledger.points, weights)
            return (
                not ledger.finished and self._is_same_training(ledger) and bool(kept and kept.spend.seconds)
            )

        found = max(filter(is_earlier_attempt, ledgers), key=_recency, default=None)
        with self._lock:
            self._elsewhere = found
            self._work_out_past()

    def found_ranks(self, ledger: Ledger, last_launch: LastLaunch) -> None:
        """From the writer's thread, after the ledger."""
        with self._lock:
            self._last_launches[ledger.launch] = last_launch
            self._work_out_past()

    def found_hang(self, ledger: Ledger, hang: Hang | None) -> None:
        """Likewise."""
        self._hangs[ledger.launch] = hang

    def resolve_resume(self) -> None:
        with self._lock:
            self._take_rank_info(detect_rank(self.rank_info))
            if not self.is_resolved:  # another meter may have taken a number since this one opened
                self._number = taken_numbers.highest(self.rank_info) + 1
            self.is_resolved = True
            self._work_out_past()

    def restored(self, point: Point) -> None:
        """What the model and its optimizer hold, before this process has updated them."""
        with self._lock:
            self._restored = point
            self._work_out_past()

    def settle(self) -> None:
        with self._lock:
            self.awaits_evidence = False
            self._work_out_past()

    def check_launch(self) -> None:
        """After a step, by when every rank has joined."""
        latest = with_latest_launch(self.rank_info)
        with self._lock:
            self._take_rank_info(latest)
            self._work_out_past()

    def skip_finished_names(self, ledger_of: Callable[[str], Ledger | None]) -> None:
        """For a run whose folder is named after it: an earlier process of this Slurm job may have had the name."""
        while self.rank_info.program and self.has_default_name:
            ledger = ledger_of(self.name)
            if not (ledger and ledger.is_over and self._is_of_series(ledger)):
                return
            self._number += 1

    def retry_name(self, ledgers: Iterable[Ledger]) -> None:
        """Likewise: take the name of a run of this command that has just crashed, before any checkpoint."""
        ledger = next((each for each in ledgers if each.identity == self.identity), None)
        if ledger is None or ledger.is_over or ledger.totals.checkpoints:
            return
        if 0 <= self.started_at - ledger.saved_at < _RETRY_SECONDS or self._is_of_this_launch(ledger):
            self._retried_name = ledger.run

    def is_own(self, state: State) -> bool:
        """Whether this launch saved it, so that loading it is a rollback."""
        return self._saves_state and state.run_id == self.run_id and self._is_of_this_launch(state)

    def load(self, state: State, reading: Reading) -> None:
        with self._lock:
            if not (is_own := self.is_own(state)):
                self._state, self._rollback = state, None
                self.resolve_resume()
            if is_own or reading.sums.calls:
                kept = (state.totals if is_own else self.past.totals).kept
                if is_own and state.rank != self.rank_info.rank:
                    kept = progress_like(self._all_points(), kept) or kept
                self._rollback = _Rollback(kept, self._own(reading).kept)

    def start_over(self, reading: Reading) -> None:
        """Training is back where this process began it."""
        with self._lock:
            if reading.sums.calls:
                self._rollback = _Rollback(self.past.totals.kept, self._own(reading).kept)

    def totals(self, reading: Reading) -> Totals:
        own, rollback = self._own(reading), self._rollback
        totals = self.past.totals.then(own)
        return (
            replace(totals, kept=rollback.loaded.plus(own.kept.plus(rollback.own, -1)))
            if rollback
            else totals
        )

    def goodput(self, step_seconds: float, wall_seconds: float) -> float | None:
        """What `totals` would give, from this process's two figures alone."""
        kept = self.past.totals.kept.spend.seconds
        if rollback := self._rollback:
            kept = rollback.loaded.spend.seconds - rollback.own.spend.seconds
        earlier = sum(spend.seconds for spend in self.past.totals.spent.values())
        return ratio(kept + step_seconds, earlier + wall_seconds)

    def history(self, reading: Reading) -> list[Block]:
        past = self.past
        if past.run_id is None:
            return reading.blocks
        shift = past.totals.total.seconds
        own = [block.shifted(shift) for block in reading.blocks]
        return past.history + own

    def state(self, reading: Reading, now: float) -> State:
        self._saves_state = True
        self.note_point(Point(), reading)
        info = self.rank_info
        return State(self.name, self.run_id, info.launch, now, self.totals(reading), rank=info.rank)

    def note_point(self, point: Point, reading: Reading) -> None:
        """Checkpoints may be saved now. One that says nothing leaves an earlier one of this step as it is."""
        with self._lock:
            if point != Point() or reading.sums.steps not in self._points:
                latest = list(self._points.items())[1 - MOST_POINTS :]
                self._points = {
                    **dict(latest),
                    reading.sums.steps: replace(point, kept=self.totals(reading).kept),
                }

    def checkpoint_saved(self, reading: Reading) -> None:
        self._at_last_checkpoint = self.totals(reading).kept

    def ledger(self, reading: Reading, now: float, status: str, schedule: int | None) -> Ledger:
        with self._lock:
            totals, points = self.totals(reading), self._all_points()
            latest = Point(totals.kept, None, updates_at(points, totals.kept), schedule)
            past, at_last_checkpoint = self.past, self._at_last_checkpoint or self.past.at_last_checkpoint
            program = self.rank_info.program
            return Ledger(
                *(self.name, self.run_id, self.rank_info.launch, now, totals),
                finished=status == FINISHED and self.is_resolved,
                before_launch=past.totals if self.is_settled else None,
                at_last_checkpoint=None if self._saves_state else at_last_checkpoint,
                history=self.history(reading),
                series=program.series if program else None,
                program=program.digest if program else None,
                ending=status if status in (STOPPED, ENDED, FAILED) and self.is_resolved else None,
                identity=self.identity if self.identity.model else self._with_earlier_model(),
                hang=self.earlier_hang,
                points=(*points[-MOST_POINTS:], latest) if self.is_settled else past.points,
            )

    def _with_earlier_model(self) -> Identity:
        """A launch that dies before its first step has not seen its model."""
        ledger = self._own_ledger() if self.past.run_id else None
        return replace(self.identity, model=ledger.identity.model if ledger and ledger.identity else None)

    def _all_points(self) -> list[Point]:
        """Those of earlier attempts beyond where this one began are of steps that were lost."""
        start = self.past.totals.kept
        earlier = [each for each in self.past.points if each.kept.spend.seconds < start.spend.seconds - 1e-6]
        return [*earlier, replace(self._restored, kept=start), *self._points.values()]

    def _is_same_training(self, ledger: Ledger) -> bool:
        is_named = self._options.run == ledger.run
        return is_named or ledger.identity is None or self.identity.is_same_training(ledger.identity)

    def _own_ledger(self) -> Ledger | None:
        if (state := self._state) is not None:
            found = (self._ledger, self._other_programs, self._elsewhere)
            return max(
                (each for each in found if each and each.run_id == state.run_id), key=_recency, default=None
            )
        at_home = self._ledger if self._ledger and self._is_same_training(self._ledger) else None
        return self._elsewhere or at_home

    def _take_rank_info(self, info: RankInfo) -> None:
        if info.launch != self.rank_info.launch:
            self._leader = None  # it was of the launch before
        self.rank_info = info

    def _is_of_series(self, ledger: Ledger) -> bool:
        return self.rank_info.program is not None and ledger.series == self.rank_info.program.series

    def _is_of_this_launch(self, record: State) -> bool:
        # Without a process group, a launch is named from variables that a restart may leave as they were.
        is_unique = self.rank_info.is_final or self.rank_info.world_size == 1
        return record.launch == self.rank_info.launch and (is_unique or record.saved_at >= self.started_at)

    def _own(self, reading: Reading) -> Totals:
        price = self._options.price_per_hour
        price = self.past.totals.price_per_hour if price is None else price
        return Totals.of_process(reading, self.rank_info.world_size, price)

    def _work_out_past(self) -> None:
        if self._leader is not None and self._leader.before_launch is not None:
            self.past = Past(self._leader.run, self._leader.run_id, self._leader.before_launch)
        else:
            self._work_out_own_past()
        if self.is_resolved:
            taken_numbers.take(self.rank_info, self.name)

    def _work_out_own_past(self) -> None:
        options, state, ledger = self._options, self._state, self._own_ledger()
        past = past_of(ledger, state or self._restored, self.started_at, options.run, options.price_per_hour)
        if ledger and ledger.finished and not self._is_same_training(ledger):  # as when fine-tuning its model
            past = Past()
        last = self._last_launches.get(ledger.launch) if ledger else None
        self.past = with_all_ranks(past, ledger, state, last) if ledger else past
        if (before := self._ledger) and before.is_over and self._is_of_series(before):
            self._number = max(self._number, number_in(before.run, self.rank_info.default_run) + 1)
        if self.past.assumed and self.is_settled and not self.awaits_ledger and self.rank_info.rank == 0:
            self._problems.warn("; ".join(self.past.assumed) + ".")


def _recency(ledger: Ledger) -> tuple[int, float]:
    return ledger.totals.restarts, ledger.saved_at
