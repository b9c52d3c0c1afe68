"""Counts the matmuls that run between one step or call and the next, such as a teacher's that no hook sees."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mfu_meter.base.work import Traffic, Work, blend
from mfu_meter.flops.counting.count import Depth
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.cost_model import Cost
from mfu_meter.flops.estimating.estimator import Estimator
from mfu_meter.flops.estimating.keys import Key
from mfu_meter.flops.estimating.polynomial import Terms
from mfu_meter.flops.estimating.records import Records
from mfu_meter.timing.step import TRAIN, Step

_FIRST_PROBES = 3
_RECENT_PROBES = 6  # two of which must hold work, for it to be no evaluation that comes now and then
_MOST_TIMES_USUAL = 4  # a gap with more work than this holds something else too, such as a validation
_FEWEST_MATMULS = 20_000  # that a count of a gap may see before it gives up


class _Probe(NamedTuple):
    number: int
    key: Key
    cost: Cost


class Gaps:
    """Of one series, on the training thread: `plan` as a gap begins, and `close` as it ends. They go by number.

    Gaps are only probed now and then, until they turn out to hold work. From then on they are a series of their own.
    A step's gap is the one before it, and a call's is the one after it.
    """

    def __init__(
        self, records: Records, terms: Terms, now: Callable[[], float], *, are_of_steps: bool
    ) -> None:
        self.hold_work = False
        self.absent = 0  # how many steps were followed by none, and so are left out of the gaps' numbers
        self.estimator = Estimator(records, terms, now, counts_deeply=False)
        self.estimator.planner.is_of_steps = are_of_steps
        self.most_matmuls = _FEWEST_MATMULS
        self.next_probe: float = 0  # at the latest
        self._are_of_steps = are_of_steps
        self._records = records
        self._probes: deque[_Probe] = deque(maxlen=_RECENT_PROBES)
        self._probed, self._probe_until = 0, _FIRST_PROBES
        self._largest_flops, self._last_unusual = 0.0, -1
        self._first: _Probe | None = None  # what was credited of the gap before the first step

    def plan(self, number: int, owner: Estimator, *, is_wanted: bool = False) -> Depth:
        """A gap is also probed where the owner's next count needs the kernels anyway."""
        planner = self.estimator.planner
        if not self._records.can_count:
            return Depth.NONE
        if not self.hold_work:
            is_due = number >= self.next_probe or owner.planner.next_count(owner.number) <= owner.number + 1
            return Depth(is_due or is_wanted)
        self.estimator.number += 1
        # The kernels stay on in between, and passing the owner's matmuls on is most of what a gap's count costs.
        planner.count_seconds = max(planner.count_seconds, owner.planner.count_seconds / 5)
        return max(self.estimator.plan([], is_whole=False), Depth(is_wanted))

    def close(self, number: int, kind: str, key: Key, counter: StepCounter | None) -> Step | None:
        """The gap's record, if it holds work."""
        if self.hold_work:
            return self._record(kind, key, counter)
        self._probed += 1
        cost = (
            self._records.cost_of(counter.total()) if counter and counter.matmuls else Cost(Work(), Traffic())
        )
        if counter is not None:
            self._probes.append(_Probe(number, key, cost))
        if cost.work.flops:
            self._probe_until = self._probed + _FIRST_PROBES
            # Between steps, work that comes only now and then is evaluation. So may what precedes the first be.
            with_work = [
                each for each in self._probes if each.cost.work.flops and each.number > self._are_of_steps
            ]
            if len(with_work) > self._are_of_steps:
                self._begin_series(number, with_work)
                return self._record(kind, key, counter)
        self.next_probe = (
            0 if self._probed < self._probe_until else math.inf if self._are_of_steps else 2 * number
        )
        return None

    @property
    def usual_flops(self) -> float:
        return self._largest_flops * self.hold_work

    def close_last(self, key: Key, counter: StepCounter | None) -> None:
        """As the run ends. The gap after the last step makes one whole with the gap before the first."""
        estimator, first = self.estimator, self._first
        if (
            first is None
            or (usual := estimator.model.predict(first.key if first.cost.work.flops else key)) is None
        ):
            return
        last = self._records.cost_of(counter.total()).work if counter else None
        if last is None or last.flops > self._largest_flops:
            last = blend([(1, usual.cost.work), (-1, first.cost.work)])
            if usual.doubt or (first.cost.work.flops and key != first.key):
                estimator.accuracy.add_doubted(abs(last.flops))
        if last.flops > 0:
            self._records.credit(TRAIN, last, estimator, is_timed=False)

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

    def _begin_series(self, number: int, with_work: list[_Probe]) -> None:
        self.hold_work, self.next_probe, estimator = True, 0, self.estimator
        self._largest_flops = max(each.cost.work.flops for each in with_work)
        if self._are_of_steps:
            estimator.confirm()
            self._first = with_work[-1]._replace(cost=Cost(Work(), Traffic()))
        for probe in list(self._probes)[:-1]:
            work, is_first = probe.cost.work, self._are_of_steps and probe.number == 1
            if is_first:  # setting up may have multiplied too
                alike = [each.cost.work for each in with_work if each.key == probe.key]
                is_usual = work.flops <= _MOST_TIMES_USUAL * self._largest_flops
                work = min([work, *alike], key=_flops_of) if is_usual else Work()
                self._first = probe._replace(cost=Cost(work, Traffic()))
            else:
                estimator.learn(probe.key, probe.cost)
            self._records.credit(TRAIN, work, estimator, is_timed=not is_first)
        estimator.number += 1
        if (skipped := number - self._probed) > 0:  # they were taken to be empty
            share = len(with_work) / len(self._probes)
            estimator.accuracy.add_doubted(skipped * share * self._largest_flops, skipped)


def _flops_of(work: Work) -> float:
    return work.flops
