"""Counts the matmuls that run between one step or call and the next, such as a teacher's that no hook sees."""

import math
from collections import deque
from typing import NamedTuple

from mfu_meter.base.work import Traffic, Work, blend
from mfu_meter.flops.counting.count import Depth
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.cost_model import Cost
from mfu_meter.flops.estimating.estimator import Estimator
from mfu_meter.flops.estimating.keys import Key
from mfu_meter.flops.estimating.polynomial import Terms
from mfu_meter.timing.step import TRAIN, Step

_FIRST_PROBES = 3
_RECENT_PROBES = 6  # two of which must hold work, for it to be no evaluation that comes now and then
_MOST_TIMES_USUAL = 4  # a gap with more work than this holds something else too, such as a validation
_FEWEST_MATMULS = 20_000  # that a count of a gap may see before it gives up
_NOTHING = Cost(Work(), Traffic())


class _Probe(NamedTuple):
    number: int
    key: Key
    cost: Cost


class Gaps:
    """Of one series, on the training thread: `plan` as a gap begins, and `close` as it ends.

    Gaps are only probed now and then, until they turn out to hold work. From then on they are a series of their own.
    A step's gap is the one before it, and a call's is the one after it.
    """

    def __init__(self, owner: Estimator, terms: Terms) -> None:
        self.hold_work = False
        self.most_matmuls = _FEWEST_MATMULS
        self.next_probe: float = 0  # at the latest
        self._owner, self._are_of_steps = owner, owner.planner.is_of_steps
        self.estimator = Estimator(owner.records, terms, is_of_steps=self._are_of_steps, is_of_gaps=True)
        self._number = 0  # of the latest gap
        self._absent, self._absent_after = (
            0,
            -1,
        )  # how many steps were followed by none, and the latest of them
        self._probes: deque[_Probe] = deque(maxlen=_RECENT_PROBES)
        self._probed, self._probe_until = 0, _FIRST_PROBES
        self._largest_flops, self._last_unusual = 0.0, -1
        self._first: _Probe | None = None  # what was credited of the gap before the first step

    def skip(self) -> None:
        """The open step lasts until the next begins."""
        self._absent, self._absent_after = self._absent + 1, self._owner.number

    def plan(self, *, is_wanted: bool) -> Depth | None:
        """None if it need not be closed. A gap is also probed where the owner's next count needs the kernels."""
        owner, planner = self._owner, self.estimator.planner
        if self._absent_after == owner.number or not owner.records.can_count:
            return None
        self._number = owner.number + 1 - self._absent if self._are_of_steps else self._number + 1
        if not self.hold_work:
            is_due = (
                self._number >= self.next_probe or owner.planner.next_count(owner.number) <= owner.number + 1
            )
            return Depth.LIGHT if is_due or is_wanted else None
        self.estimator.number += 1
        # The kernels stay on in between, and passing the owner's matmuls on is most of what a gap's count costs.
        planner.count_seconds = max(planner.count_seconds, owner.planner.count_seconds / 5)
        return max(self.estimator.plan([], is_whole=False), Depth(is_wanted))

    def close(self, kind: str, key: Key, counter: StepCounter | None) -> Step | None:
        """The gap's record, if it holds work."""
        if self.hold_work:
            return self._record(kind, key, counter)
        self._probed += 1
        cost = self._owner.records.cost_of(counter.total()) if counter and counter.matmuls else _NOTHING
        if counter is not None:
            self._probes.append(_Probe(self._number, key, cost))
        if cost.work.flops:
            self._probe_until = self._probed + _FIRST_PROBES
            # Between steps, work that comes only now and then is evaluation. So may what precedes the first be.
            with_work = [
                each for each in self._probes if each.cost.work.flops and each.number > self._are_of_steps
            ]
            if len(with_work) > self._are_of_steps:
                self._begin_series(with_work)
                return self._record(kind, key, counter)
        later = math.inf if self._are_of_steps else 2 * self._number
        self.next_probe = 0 if self._probed < self._probe_until else later
        return None

    @property
    def usual_flops(self) -> float:
        return self._largest_flops * self.hold_work

    def close_last(self, key: Key, counter: StepCounter | None) -> None:
        """As the run ends. The gap after the last step makes one whole with the gap before the first."""
        estimator, first = self.estimator, self._first
        usual = first and estimator.model.predict(first.key if first.cost.work.flops else key)
        if first is None or usual is None:
            return
        last = estimator.records.cost_of(counter.total()).work if counter else None
        if last is None or last.flops > self._largest_flops:
            last = blend([(1, usual.cost.work), (-1, first.cost.work)])
            if usual.doubt or (first.cost.work.flops and key != first.key):
                estimator.accuracy.add_doubted(abs(last.flops))
        if last.flops > 0:
            estimator.records.credit(TRAIN, last, estimator, is_timed=False)

    def _record(self, kind: str, key: Key, counter: StepCounter | None) -> Step | None:
        estimator = self.estimator
        if counter is not None and self._are_of_steps:
            flops = counter.total().work.flops
            # Twice running, a larger gap is the new size.
            if flops > _MOST_TIMES_USUAL * self._largest_flops and self._last_unusual != estimator.number - 1:
                counter, self._last_unusual = None, estimator.number
            else:
                self._largest_flops = max(self._largest_flops, flops)
        record = None if counter else estimator.cache.get(key)
        if record is None:
            record, holds = estimator.record(Step(kind=kind, is_step=False, calls=0), key, counter)
            if holds:
                estimator.remember(key, record)
        return record if record.flops else None

    def _begin_series(self, with_work: list[_Probe]) -> None:
        self.hold_work, self.next_probe, estimator = True, 0, self.estimator
        self._largest_flops = max(each.cost.work.flops for each in with_work)
        if self._are_of_steps:
            estimator.confirm()
            self._first = with_work[-1]._replace(cost=_NOTHING)
        for probe in list(self._probes)[:-1]:
            work, is_first = probe.cost.work, self._are_of_steps and probe.number == 1
            if is_first:  # setting up may have multiplied too
                alike = [each.cost.work for each in with_work if each.key == probe.key]
                is_usual = work.flops <= _MOST_TIMES_USUAL * self._largest_flops
                work = min([work, *alike], key=lambda each: each.flops) if is_usual else Work()
                self._first = probe._replace(cost=Cost(work, Traffic()))
            else:
                estimator.learn(probe.key, probe.cost)
            estimator.records.credit(TRAIN, work, estimator, is_timed=not is_first)
        estimator.number += 1
        if (skipped := self._number - self._probed) > 0:  # they were taken to be empty
            share = len(with_work) / len(self._probes)
            estimator.accuracy.add_doubted(skipped * share * self._largest_flops, skipped)
