"""The recent window, and a history of bounded size. Both are cut between whole updates."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mfu_meter.timing.phases import DOWNTIME
from mfu_meter.timing.step_totals import StepTotals
from mfu_meter.timing.sums import Sums

_SHORTEST_BLOCK_SECONDS = 0.05  # a cut copies the sums, so quick steps share one
WINDOW_SECONDS = 10.0  # about one scrape interval, so that each scrape shows new steps
_ROUNDS_OF_PATIENCE = 3  # without a rollout, after which the loop is taken to have stopped making them
_MOST_BLOCKS = 120  # as many as the report's chart can show, in about 25 kB of a ledger
_DECIMALS = 4


@dataclass(frozen=True)
class Block:
    """The timed steps of one part of the run."""

    start: float  # in wall seconds of the run
    end: float
    train_seconds: float
    flops: float
    ideal_seconds: float
    seconds: Mapping[str, float] = field(default_factory=dict)  # all of its time, by phase

    def shifted(self, seconds: float) -> Block:
        return replace(self, start=self.start + seconds, end=self.end + seconds)

    def joined(self, later: Block) -> Block:
        parts = self.seconds, later.seconds, {DOWNTIME: later.start - self.end}
        seconds = {phase: sum(each.get(phase, 0) for each in parts) for part in parts for phase in part}
        return Block(
            self.start,
            later.end,
            self.train_seconds + later.train_seconds,
            self.flops + later.flops,
            self.ideal_seconds + later.ideal_seconds,
            _tidy(seconds) if self.seconds and later.seconds else {},
        )


def _tidy(seconds: Mapping[str, float]) -> dict[str, float]:
    """Short, since a ledger holds many."""
    return {phase: rounded for phase, taken in seconds.items() if (rounded := round(taken, _DECIMALS)) > 0}


def thinned(blocks: Sequence[Block]) -> list[Block]:
    """At most `_MOST_BLOCKS`, by joining neighbours in pairs."""
    kept = list(blocks)
    while len(kept) > _MOST_BLOCKS:
        pairs = zip(kept[::2], kept[1::2], strict=False)
        kept = [first.joined(second) for first, second in pairs] + kept[len(kept) // 2 * 2 :]
    return kept


class History:
    """It keeps a copy of the running sums at each cut. A window or a block is the difference of two.

    Under accumulation, the step with the update is slower than the rest. Cutting only after updates keeps
    that from showing as a ripple. Where rollouts and updates take turns, it cuts once in each round.
    """

    def __init__(self, started: float, seconds: Mapping[str, float]) -> None:
        """`seconds` are the process's by phase, as they grow."""
        self._seconds, self._seconds_at_start = seconds, dict[str, float]()
        self.blocks: list[Block] = []
        self._started = self._next_cut = started
        self._cuts: deque[Sums] = deque()
        self._block_start: tuple[float, Sums] | None = None
        self._block_seconds = _SHORTEST_BLOCK_SECONDS
        self._has_updates = False
        self._is_at_update = False  # the running sums hold whole updates
        self._has_new_rollout = False
        self._round_began = self._round_due = started

    def step_ended(self, at: float, totals: StepTotals, *, updated: bool) -> None:
        """Or the outermost call of a rollout or of inference."""
        if updated and not self._has_updates:
            self._has_updates, self._next_cut = True, at
            self._cuts.clear()
        if updated and self._has_new_rollout:
            self._round_due = at + _ROUNDS_OF_PATIENCE * (at - self._round_began)
            self._round_began, self._has_new_rollout = at, False
        elif at < self._round_due:
            updated = False
        # A loop with no optimizer in sight is cut after any step.
        self._is_at_update = updated or not self._has_updates
        if self._is_at_update and at >= self._next_cut:
            totals.flush()
            self._cut(at, totals.sums.copy())

    def rollout_ended(self) -> None:
        self._has_new_rollout, self._is_at_update = True, not self._has_updates

    def recent(self, sums: Sums) -> Sums:
        """About the last ten seconds of whole updates, or all that there is while none is complete."""
        if not self._cuts:
            return sums.copy()
        window = (sums if self._is_at_update else self._cuts[-1]).plus(self._cuts[0], -1)
        return window if window.timed_calls else sums.copy()

    def since_last_block(self, seconds: Mapping[str, float]) -> dict[str, float]:
        return _tidy(
            {phase: taken - self._seconds_at_start.get(phase, 0) for phase, taken in seconds.items()}
        )

    def _cut(self, at: float, sums: Sums) -> None:
        self._next_cut, end = at + _SHORTEST_BLOCK_SECONDS, at - self._started
        self._cuts.append(sums)
        while len(self._cuts) > 2 and sums.timed_seconds - self._cuts[1].timed_seconds >= WINDOW_SECONDS:
            self._cuts.popleft()
        if self._block_start is None:
            self._block_start, self._seconds_at_start = (end, sums), dict(self._seconds)
        start, before = self._block_start
        if end - start >= self._block_seconds and sums.known_seconds > before.known_seconds:
            seconds, flops = sums.known_seconds - before.known_seconds, sums.known_flops - before.known_flops
            ideal_seconds = sums.rated_ideal_seconds - before.rated_ideal_seconds
            self.blocks.append(
                Block(start, end, seconds, flops, ideal_seconds, self.since_last_block(self._seconds))
            )
            self._block_start, self._seconds_at_start = (end, sums), dict(self._seconds)
            if len(self.blocks) > _MOST_BLOCKS:
                self.blocks = thinned(self.blocks)
                self._block_seconds = max(2 * self._block_seconds, end / _MOST_BLOCKS)
