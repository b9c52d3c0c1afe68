"""One run as this process knows it: its name, its past, and its totals with this process's share added."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mfu_meter.base.problems import Problems
from mfu_meter.goodput.names import number_in, numbered, taken_numbers
from mfu_meter.goodput.resume import LastLaunch, Past, past_of, with_all_ranks
from mfu_meter.goodput.state import Ledger, State
from mfu_meter.goodput.totals import Progress, Totals
from mfu_meter.hardware.ranks import RankInfo, detect_rank, with_latest_launch
from mfu_meter.options import Options
from mfu_meter.timing.history import Block
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.sums import ratio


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
        self.awaits_ledger = False
        self._options = options
        self._problems = problems
        self._started_at = started_at
        self._lock = threading.RLock()
        self._ledger: Ledger | None = None
        self._other_programs: Ledger | None = None  # only a checkpoint can show that this run continues it
        self._last_launches: dict[str, LastLaunch] = {}  # by the launch of each ledger
        self._state: State | None = None
        self._leader: Ledger | None = None  # rank 0's of this launch, whose word on the past is final
        self._rollback: _Rollback | None = None
        self._at_last_checkpoint: Progress | None = None
        self._saves_state = False

    @property
    def name(self) -> str:
        return self._options.run or self.past.run or numbered(self.rank_info.default_run, self._number)

    @property
    def run_id(self) -> str:
        return self.past.run_id or self.rank_info.launch

    @property
    def follows_leader(self) -> bool:
        return self._leader is not None

    def join_job(self) -> None:
        if (info := detect_rank()).world_size > 1:
            self.rank_info = info

    def is_of_another_program(self, ledger: Ledger) -> bool:
        own = self.rank_info.program
        return own is not None and ledger.program not in (None, own.digest)

    def is_of_another_name(self, ledger: Ledger) -> bool:
        return self._options.run not in (None, ledger.run)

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

    def found_ranks(self, ledger: Ledger, last_launch: LastLaunch) -> None:
        """From the writer's thread, after the ledger."""
        with self._lock:
            self._last_launches[ledger.launch] = last_launch
            self._work_out_past()

    def resolve_resume(self) -> None:
        with self._lock:
            self._take_rank_info(detect_rank(self.rank_info))
            if not self.is_resolved:  # another meter may have taken a number since this one opened
                self._number = taken_numbers.highest(self.rank_info) + 1
            self.is_resolved = True
            self._work_out_past()

    def check_launch(self) -> None:
        """After a step, by when every rank has joined."""
        latest = with_latest_launch(self.rank_info)
        with self._lock:
            self._take_rank_info(latest)
            self._work_out_past()

    def skip_finished_names(self, ledger_of: Callable[[str], Ledger | None]) -> None:
        """For a run whose folder is named after it: an earlier process of this Slurm job may have had the name."""
        while self.rank_info.program and not (self._options.run or self.past.run):
            ledger = ledger_of(self.name)
            if not (ledger and ledger.finished and self._is_of_series(ledger)):
                return
            self._number += 1

    def load(self, state: State, reading: Reading) -> None:
        with self._lock:
            is_own = self._saves_state and state.run_id == self.run_id and self._is_of_this_launch(state)
            if not is_own:
                self._state, self._rollback = state, None
                self.resolve_resume()
            if is_own or reading.sums.calls:
                self._rollback = _Rollback(
                    (state.totals if is_own else self.past.totals).kept, self._own(reading).kept
                )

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
        return State(self.name, self.run_id, self.rank_info.launch, now, self.totals(reading))

    def checkpoint_saved(self, reading: Reading) -> None:
        self._at_last_checkpoint = self.totals(reading).kept

    def ledger(self, reading: Reading, now: float, finished: bool) -> Ledger:
        with self._lock:
            past, at_last_checkpoint = self.past, self._at_last_checkpoint or self.past.at_last_checkpoint
            program = self.rank_info.program
            return Ledger(
                *(self.name, self.run_id, self.rank_info.launch, now, self.totals(reading)),
                finished=finished and self.is_resolved,
                before_launch=past.totals if self.is_resolved else None,
                at_last_checkpoint=None if self._saves_state else at_last_checkpoint,
                history=self.history(reading),
                series=program.series if program else None,
                program=program.digest if program else None,
            )

    def _take_rank_info(self, info: RankInfo) -> None:
        if info.launch != self.rank_info.launch:
            self._leader = None  # it was of the launch before
        self.rank_info = info

    def _is_of_series(self, ledger: Ledger) -> bool:
        return self.rank_info.program is not None and ledger.series == self.rank_info.program.series

    def _is_of_this_launch(self, record: State) -> bool:
        # Without a process group, a launch is named from variables that a restart may leave as they were.
        is_unique = self.rank_info.is_final or self.rank_info.world_size == 1
        return record.launch == self.rank_info.launch and (is_unique or record.saved_at >= self._started_at)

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
        options, state, others = self._options, self._state, self._other_programs
        ledger = others if state and others and state.run_id == others.run_id else self._ledger
        past = past_of(ledger, state, self._started_at, options.run, options.price_per_hour)
        last = self._last_launches.get(ledger.launch) if ledger else None
        self.past = with_all_ranks(past, ledger, state, last) if ledger else past
        if ledger and ledger.finished and self._is_of_series(ledger):
            self._number = max(self._number, number_in(ledger.run, self.rank_info.default_run) + 1)
        if self.past.assumed and self.is_resolved and not self.awaits_ledger and self.rank_info.rank == 0:
            self._problems.warn("; ".join(self.past.assumed) + ".")
