"""Decides which steps or calls are counted, and how deeply. It touches no torch.

A count that is free is taken whenever it may teach something. One that slows its step is rationed, and falls on
steps that all ranks draw alike, since each slowed step holds the whole job up.
"""

import math
from collections.abc import Callable

from mfu_meter.base.cadence import gap_above, gap_below, is_drawn, next_drawn
from mfu_meter.flops.counting.count import Depth

# A count is free if it takes under this share of its step. So is one this brief, for as long as the budget lasts.
_FREE_SHARE, _FREE_SECONDS = 0.01, 250e-6
# To set a count up and add it up, which is no part of its step's time.
_FIXED_SECONDS, _DEEP_FIXED_SECONDS = 0.0005, 0.01
_SWITCH_SECONDS = 0.003  # to add the kernels and remove them again
# Free counts watch every step for this long, at first and after anything new. Those that are only brief stop sooner.
_LONG_WATCH, _SHORT_WATCH = 256, 48
_STEADY_SHARE = 0.0005  # of the time, for audits that keep agreeing, and as much again for deep counts
_VARYING_SHARE = 0.01  # of the time, for counts of work that cannot be predicted
# What may be spent at once beyond that. A fit in three sizes has 17 terms, and needs two more counts to confirm it.
_ALLOWED_COUNTS, _ALLOWED_SECONDS, _ALLOWED_DEEP_SECONDS = 30, 1.0, 0.03
_TARGET_ERROR = 0.015  # of the total. Light counts of work that varies go on until then, whatever they cost.
_FIRST_AUDIT, _FIRST_DEEP_AUDIT = 4, 32
_EARLY_STEPS = 8  # of which every other is audited, if the work may vary with no sign
# So many audits come each time that a run doubles, up to that length, if they cost no more than adding the kernels.
_CHEAP_AUDITS, _CHEAP_STEPS = 8, 64
_REQUEST_STEPS, _MOST_REQUESTS = 4, 8  # a request stands for a few steps, as its period is only a guess
_MOST_IN_A_ROW = 16  # slowed steps, about. Then one is left alone, so that there is a time for MFU.
MOST_IDLE_STEPS = 16  # between counts, for which the counters' kernels stay
_MOST_STEPS_APART, _MOST_SECONDS_APART = 50, 1.0  # between check-ups


class Planner:
    """For one series, whose steps it knows by their numbers. Calls are steps to it."""

    def __init__(
        self,
        now: Callable[[], float],
        is_alone: Callable[[], bool],
        is_of_steps: bool,
        *,
        counts_deeply: bool = True,
    ) -> None:
        self.next_checkup = 0
        self.step_seconds = math.inf  # from one step's start to the next's, on the host's clock
        self.depth = Depth.LIGHT  # of an ordinary count
        self.count_seconds = 0.0  # what that costs
        self.waits_for_device = False
        self.was_isolated = False  # the latest count came long after the one before
        self.is_of_steps = is_of_steps  # more can hide behind a batch than behind a call's arguments
        self._now, self._is_alone = now, is_alone
        self._last: tuple[int, float] | None = None
        self._is_warm = False  # the pace no longer holds the first step
        self._next_audit, self._next_deep = 1, 1 if counts_deeply else math.inf
        self._watched_from = 0
        self._requests: dict[int, int] = {}  # from the first step of each to its last
        self._spent_seconds = self._deep_seconds = self._deep_spent_seconds = 0.0
        self._last_counted = self._in_a_row = 0

    @property
    def is_free(self) -> bool:
        is_light = self.depth is Depth.LIGHT and not self.waits_for_device
        is_brief = self.count_seconds <= _FREE_SECONDS and self._can_afford()
        return is_light and (is_brief or self.is_harmless(self.count_seconds))

    @property
    def is_negligible(self) -> bool:
        """With its setting up."""
        return self.is_harmless(self.count_seconds + _FIXED_SECONDS)

    def is_harmless(self, cost_seconds: float) -> bool:
        return self._is_warm and cost_seconds <= _FREE_SHARE * self.step_seconds

    def next_count(self, number: int) -> float:
        """The first step after this one that is counted whatever its key."""
        if self._is_watching(number + 1):
            return number + 1
        return min(self._next_audit, self._next_deep, *self._requests)

    def check_up(self, number: int) -> None:
        """Measures the pace, and refills the budget."""
        now = self._now()
        if self._last is not None and number > self._last[0]:
            self.step_seconds = max(now - self._last[1], 1e-9) / (number - self._last[0])
            self._is_warm = self._last[0] > 1
            self._spent_seconds = max(self._spent_seconds - _VARYING_SHARE * (now - self._last[1]), 0)
        self._last = number, now
        gap = min(_MOST_STEPS_APART, _MOST_SECONDS_APART / self.step_seconds, number / 2)
        self.next_checkup = number + max(int(gap), 1)

    def plan(self, number: int, *, is_new: bool, is_learning: bool) -> Depth:
        """`is_new`: a count would teach something. `is_learning`: other ranks will have that to learn too."""
        if self._requests:
            self._requests = {first: last for first, last in self._requests.items() if last >= number}
        if number >= self._next_deep:
            if self._can_afford_deep(number):
                return Depth.BYTES
            self._next_deep = next_drawn(number, gap_below(number))
        is_requested = any(first <= number for first in self._requests)
        if self.is_free:
            is_due = is_new or is_requested or number >= self._next_audit or self._is_watching(number)
            return Depth.LIGHT if is_due else Depth.NONE
        in_a_row = self._in_a_row if self._last_counted == number - 1 else 0
        if in_a_row >= _MOST_IN_A_ROW * (2 if is_new else 0.5) and is_drawn(number, _MOST_IN_A_ROW, seed=1):
            return Depth.NONE
        if number >= self._next_audit:
            return self.depth
        is_shared = self._is_alone() or is_learning or is_drawn(number, gap_below(number / 2))
        return self.depth if (is_new or is_requested) and is_shared and self._can_afford() else Depth.NONE

    def counted(
        self, number: int, depth: Depth, cost_seconds: float, *, spread: float, may_vary: bool
    ) -> None:
        """`spread` is the share by which predictions are typically off, if some of them are estimates."""
        self._in_a_row = self._in_a_row + 1 if self._last_counted == number - 1 else 1
        self.was_isolated, self._last_counted = number > self._last_counted + MOST_IDLE_STEPS, number
        if depth is Depth.BYTES:
            self._deep_seconds = cost_seconds + _DEEP_FIXED_SECONDS
            self._deep_spent_seconds += self._deep_seconds
            self._next_deep = next_drawn(number, gap_below(max(number, _FIRST_DEEP_AUDIT)))
        elif not self.is_harmless(cost_seconds):
            self._spent_seconds += cost_seconds + _FIXED_SECONDS + _SWITCH_SECONDS * self.was_isolated
        pace = self.step_seconds if self._is_warm else 1e-9
        cost = max(self.count_seconds, pace / 10 if self.waits_for_device else 0)
        early = 2 if may_vary and number < _EARLY_STEPS else max(number, _FIRST_AUDIT)
        is_cheap = self.depth is Depth.LIGHT and cost <= _SWITCH_SECONDS
        if self.is_of_steps and is_cheap and number < _CHEAP_STEPS:
            early = max(number // _CHEAP_AUDITS, 2)
        gap = min(gap_below(early), gap_above((cost + _SWITCH_SECONDS) / _STEADY_SHARE / pace))
        if spread:
            is_affordable = self._can_afford() or (self.depth is Depth.LIGHT and not self.waits_for_device)
            needed = gap_below(1 + number * (_TARGET_ERROR / spread) ** 2) if is_affordable else gap
            gap = 1 if self.is_free else min(gap, needed, gap_above(cost / _VARYING_SHARE / pace))
        self._next_audit = next_drawn(number, gap)

    def watch(self, number: int, steps: int = 1) -> None:
        """Something new has come. So many steps after this one are counted, or many more if that is free."""
        self._watched_from = number
        self._requests[number + 1] = number + steps

    def expect(self, number: int) -> None:
        """Something that has not been counted is due again at this step."""
        if len(self._requests) < _MOST_REQUESTS:
            self._requests[number] = number + _REQUEST_STEPS - 1

    def cancel_requests(self, number: int) -> None:
        """Those that are open at this step."""
        self._requests = {first: last for first, last in self._requests.items() if first > number}

    def count_deeply(self, number: int) -> None:
        self._next_deep, self._deep_seconds = min(self._next_deep, number), 0

    def _is_watching(self, number: int) -> bool:
        length = _LONG_WATCH if self.is_negligible else _SHORT_WATCH
        return number <= self._watched_from + length and self.is_free

    def _can_afford(self) -> bool:
        return self._spent_seconds < max(_ALLOWED_COUNTS * self.count_seconds, _ALLOWED_SECONDS)

    def _can_afford_deep(self, number: int) -> bool:
        earned = 2 * _STEADY_SHARE * number * self.step_seconds if self._is_warm else 0
        cost = self._deep_seconds
        return not cost or cost <= max(earned, _ALLOWED_DEEP_SECONDS - self._deep_spent_seconds)
