"""Works out what a new process continues, from the ledger and the checkpoint that it found."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mfu_meter.goodput.points import Point, progress_at, progress_like
from mfu_meter.goodput.state import Ledger, State
from mfu_meter.goodput.totals import Progress, Totals
from mfu_meter.timing.history import Block, thinned
from mfu_meter.timing.sums import ratio


@dataclass(frozen=True)
class Past:
    """The run's earlier attempts."""

    run: str | None = None  # None for a new run
    run_id: str | None = None
    totals: Totals = field(default_factory=Totals)
    at_last_checkpoint: Progress | None = None
    history: list[Block] = field(default_factory=list)
    assumed: tuple[str, ...] = ()  # clauses for one warning
    points: tuple[Point, ...] = ()


class LastLaunch(NamedTuple):
    """The progress at the end of the ledger's launch: as rank 0 reckoned it, and as all ranks' files add up."""

    by_rank_0: Progress
    by_all_ranks: Progress


def with_all_ranks(past: Past, ledger: Ledger, state: State | None, last: LastLaunch | None) -> Past:
    """A ledger and a checkpoint hold one rank's work times the ranks. This puts the ranks' sum in its place."""
    if ledger.before_launch is None or past.run_id != ledger.run_id:
        return past
    before, kept = ledger.before_launch.kept, past.totals.kept
    if before.spend.seconds and math.isclose(kept.spend.seconds, before.spend.seconds):
        corrected = before  # the last launch began at this checkpoint too, and has done the sum
    elif (
        last is not None
        and kept.spend.seconds > before.spend.seconds - 1e-6
        and (state is None or state.launch == ledger.launch)
    ):
        # The part of that launch which the checkpoint holds.
        own, whole = kept.plus(before, -1), last.by_rank_0.plus(before, -1)
        share = ratio(own.flops, whole.flops) or ratio(own.tokens, whole.tokens)
        corrected = kept if share is None else before.plus(last.by_all_ranks.plus(before, -1), share)
    else:
        return past
    kept = replace(corrected, spend=kept.spend, optimizer_steps=kept.optimizer_steps)
    return replace(
        past, totals=replace(past.totals, kept=kept), at_last_checkpoint=past.at_last_checkpoint and kept
    )


def past_of(
    ledger: Ledger | None, loaded: State | Point, started_at: float, name: str | None, price: float | None
) -> Past:
    """`loaded` is the meter's state, or else what has been read off the model and its optimizer.

    `name` is the `run` option, and `started_at` is this process's start, in seconds since the epoch.
    """
    if isinstance(loaded, State):
        past = _with_state(ledger, loaded, started_at, name)
    else:
        past = _without_state(ledger, loaded, started_at, name)
    if past.run_id is None or price is None or past.totals.price_per_hour is not None:
        return past
    assumed = (*past.assumed, "earlier attempts had no price_per_hour, so they are billed at this one's")
    return replace(past, totals=past.totals.at(price), assumed=assumed)


def _with_state(ledger: Ledger | None, state: State, started_at: float, name: str | None) -> Past:
    if ledger is not None and ledger.run_id != state.run_id:
        ledger = None
    if name not in (None, state.run) and (ledger is None or ledger.is_over):
        return Past(assumed=(f"the checkpoint is from run {state.run!r}, so {name!r} counts as a new run",))
    if ledger is None:
        assumed = [
            f"run {state.run!r} has no ledger in run_dir, so all time since its checkpoint counts as downtime"
        ]
        return _restart(state, state.totals.kept, started_at, assumed, None)
    assumed = []
    if ledger.finished:
        assumed.append(
            f"run {state.run!r} had finished and is taken to go on (pass another run= to start a new one)"
        )
        started_at = ledger.saved_at  # it was not down meanwhile
    # The ledger is rank 0's, and ranks differ in how much of their time is inside steps.
    kept = (state.rank and progress_like(ledger.points, state.totals.kept)) or state.totals.kept
    # A process can be killed between writing a checkpoint and writing the ledger.
    is_behind = (state.totals.kept.optimizer_steps or 0) > (kept.optimizer_steps or 0) + 0.5
    is_later = not is_behind if state.rank else ledger.totals.total.seconds >= state.totals.total.seconds
    if is_later and ledger.totals.holds(kept):
        return _restart(ledger, kept, started_at, assumed, ledger)
    return _restart(state, state.totals.kept, started_at, assumed, ledger)


def _without_state(ledger: Ledger | None, restored: Point, started_at: float, name: str | None) -> Past:
    if ledger is None or name not in (None, ledger.run):
        return Past()
    kept = progress_at(ledger.points, restored)
    if ledger.finished or (ledger.is_over and not (kept and kept.spend.seconds)):
        return Past(assumed=(f"run {ledger.run!r} in run_dir had finished, so this counts as a new run",))
    assumed = []
    if kept is None or not ledger.totals.holds(kept):
        kept = (
            ledger.at_last_checkpoint
            if ledger.totals.holds(ledger.at_last_checkpoint or Progress())
            else None
        )
        start = "its last checkpoint" if kept else "scratch, and all its earlier steps count as lost"
        assumed.append(
            f"run {ledger.run!r} did not finish and nothing shows what was loaded, so it restarts from {start} "
            "(pass another run= to start a new one)"
        )
    return replace(_restart(ledger, kept or Progress(), started_at, assumed, ledger), at_last_checkpoint=kept)


def _restart(
    latest: State, kept: Progress, started_at: float, assumed: list[str], ledger: Ledger | None
) -> Past:
    gap = started_at - latest.saved_at
    if gap < -1:  # hosts that keep their clocks in step still differ by a little
        assumed.append(
            f"this host's clock is {-gap:,.0f} s behind the run's last record, so no downtime is added"
        )
    totals = latest.totals.restarted(kept, max(gap, 0))
    history, points = (thinned(ledger.history), ledger.points) if ledger else ([], ())
    return Past(latest.run, latest.run_id, totals, None, history, tuple(assumed), points)
