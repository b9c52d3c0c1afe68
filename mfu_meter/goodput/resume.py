"""Works out what a new process continues, from the ledger and the checkpoint that it found."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
    elif last is not None and (state is None or state.launch == ledger.launch):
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
    ledger: Ledger | None, state: State | None, started_at: float, name: str | None, price: float | None
) -> Past:
    """`name` is the `run` option, and `started_at` is this process's start, in seconds since the epoch."""
    past = (
        _with_checkpoint(ledger, state, started_at, name)
        if state
        else _without_checkpoint(ledger, started_at, name)
    )
    if past.run_id is None or price is None or past.totals.price_per_hour is not None:
        return past
    assumed = (*past.assumed, "earlier attempts had no price_per_hour, so they are billed at this one's")
    return replace(past, totals=past.totals.at(price), assumed=assumed)


def _with_checkpoint(ledger: Ledger | None, state: State, started_at: float, name: str | None) -> Past:
    if ledger is not None and ledger.run_id != state.run_id:
        ledger = None
    if name not in (None, state.run) and (ledger is None or ledger.finished):
        return Past(assumed=(f"the checkpoint is from run {state.run!r}, so {name!r} counts as a new run",))
    assumed = []
    if ledger is None:
        assumed.append(
            f"run {state.run!r} has no ledger in run_dir, so all time since its checkpoint counts as downtime"
        )
    elif ledger.finished:
        assumed.append(
            f"run {state.run!r} had finished and is taken to go on, with the time since as downtime "
            "(pass another run= to start a new one)"
        )
    # A process can be killed between writing a checkpoint and writing the ledger.
    is_later = ledger and ledger.totals.total.seconds >= state.totals.total.seconds
    latest = ledger if ledger and is_later and ledger.totals.holds(state.totals.kept) else state
    return _restart(latest, state.totals.kept, started_at, assumed, ledger.history if ledger else [])


def _without_checkpoint(ledger: Ledger | None, started_at: float, name: str | None) -> Past:
    if ledger is None or name not in (None, ledger.run):
        return Past()
    if ledger.finished:
        return Past(assumed=(f"run {ledger.run!r} in run_dir had finished, so this counts as a new run",))
    kept = ledger.at_last_checkpoint if ledger.totals.holds(ledger.at_last_checkpoint or Progress()) else None
    start = "its last checkpoint" if kept else "scratch, and all its earlier steps count as lost"
    assumed = [
        f"run {ledger.run!r} did not finish and no meter state was loaded, so it restarts from {start} "
        "(pass another run= to start a new one)"
    ]
    past = _restart(ledger, kept or Progress(), started_at, assumed, ledger.history)
    return replace(past, at_last_checkpoint=kept)


def _restart(
    latest: State, kept: Progress, started_at: float, assumed: list[str], history: list[Block]
) -> Past:
    gap = started_at - latest.saved_at
    if gap < -1:  # hosts that keep their clocks in step still differ by a little
        assumed.append(
            f"this host's clock is {-gap:,.0f} s behind the run's last record, so no downtime is added"
        )
    totals = latest.totals.restarted(kept, max(gap, 0))
    return Past(latest.run, latest.run_id, totals, None, thinned(history), tuple(assumed))
