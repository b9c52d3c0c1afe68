"""Keeps track of the FLOPs that were booked without a count to vouch for them, and of how far off they may be."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from mfu_meter.base.work import Work, blend, total
from mfu_meter.flops.estimating.cost_model import Prediction
from mfu_meter.flops.estimating.keys import Key

_MOST_UNSETTLED = 512  # keys; the estimates of further ones stand for good
_RECENT_AUDITS = 32
_UNTESTED_ERROR = 0.5  # what an estimate is taken to be off by before any count has checked one


@dataclass(slots=True)
class _Unsettled:
    booked: Work  # in all
    doubted_flops: float
    times: int
    last_number: int


class Accuracy:
    """Of one series. The training thread writes it, and any thread may read the figures.

    An estimate stays unsettled under its key until counts give that key an exact cost. It is then put right.
    """

    def __init__(self) -> None:
        self.estimated_flops = 0.0
        self._unsettled: dict[Key, _Unsettled] = {}
        self._estimates = self._audits = 0
        self._missed_flops = 0.0
        self._errors: deque[float] = deque(maxlen=_RECENT_AUDITS)  # of predictions, in FLOPs
        self._counted: deque[float] = deque(maxlen=_RECENT_AUDITS)

    @property
    def spread(self) -> float:
        """By what share the recent predictions were typically off."""
        errors, counted = tuple(self._errors), sum(tuple(self._counted))
        return math.hypot(*errors) * math.sqrt(len(errors)) / counted if counted else 0

    @property
    def error_flops(self) -> float:
        """One standard error: the estimated steps' own scatter, and that of the counts which they rest on."""
        audits = self._audits
        spread = math.hypot(self.spread, _UNTESTED_ERROR / (audits + 1))
        scatter = self.estimated_flops * spread * math.sqrt(1 / max(self._estimates, 1) + 1 / (audits + 1))
        return math.hypot(scatter, self._missed_flops)

    def is_unsettled(self, key: Key) -> bool:
        return key in self._unsettled

    def is_furthest(self, key: Key) -> bool:
        """Whether it is unsettled, and no larger key is."""
        return key in self._unsettled and all(each.row_size <= key.row_size for each in self._unsettled)

    def audited(self, predicted: Work, counted: Work) -> None:
        self._audits += 1
        self._errors.append(predicted.flops - counted.flops)
        self._counted.append(counted.flops)

    def add_doubted(self, flops: float, times: int = 1) -> None:
        """They stay estimates for good."""
        self.estimated_flops += flops
        self._estimates += times if flops else 0

    def add_missed(self, flops: float) -> None:
        """They may have been left out."""
        self.add_doubted(flops)
        self._missed_flops += flops

    def add_unsettled(self, key: Key, prediction: Prediction, number: int) -> int | None:
        """For step `number`. Returns the steps since the last with this key, if that is still unsettled."""
        work = prediction.cost.work
        self.add_doubted(doubted := prediction.doubt * work.flops)
        if (entry := self._unsettled.get(key)) is None:
            if len(self._unsettled) < _MOST_UNSETTLED:
                self._unsettled[key] = _Unsettled(work, doubted, 1, number)
            return None
        gap, entry.last_number, entry.times = number - entry.last_number, number, entry.times + 1
        entry.booked, entry.doubted_flops = total([entry.booked, work]), entry.doubted_flops + doubted
        return gap

    def settle(self, predict: Callable[[Key], Prediction | None]) -> tuple[Work, int]:
        """What must be added to the booked work, and how many steps are exact now."""
        changes, times = [], 0
        for key, entry in tuple(self._unsettled.items()):
            if (prediction := predict(key)) is not None and not prediction.doubt:
                del self._unsettled[key]
                self.add_doubted(-entry.doubted_flops, -entry.times)
                changes += [(entry.times, prediction.cost.work), (-1, entry.booked)]
                times += entry.times
        self.estimated_flops = self.estimated_flops if self._estimates else 0
        return blend(changes), times
