"""A meter's series of steps and calls, and what can be said of the count as a whole."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from mfu_meter.flops.call_shapes import ModelCall
from mfu_meter.flops.counting.count import Depth
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.estimator import Estimator
from mfu_meter.flops.estimating.gaps import Gaps
from mfu_meter.flops.estimating.keys import key_of_call
from mfu_meter.flops.estimating.polynomial import Terms, terms_of_call
from mfu_meter.flops.estimating.records import Records
from mfu_meter.flops.estimating.steps import StepEstimator
from mfu_meter.flops.formulas.pairs import MASKED
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, PREFILL, TRAIN, Step

_MOST_SERIES = 256  # of calls. Further models share one, in which their keys still tell them apart.
# By the kind of call: its work's highest power of the rows, and of the lengths.
_POWERS = {DECODE: (1, 1), PREFILL: (1, 2), FORWARD_ONLY: (2, 2)}
_MASKS_UNREAD = 'with attention="masked", the masks of rollouts and inference are read only in a few calls.'


class CallEstimator(Estimator):
    """For one model's calls of one kind. Its cache has each call's fingerprint and record."""

    def __init__(self, records: Records, terms: Terms) -> None:
        super().__init__(records, terms, is_of_steps=False)
        self.gaps = Gaps(self, terms)
        if records.attention == MASKED:
            self._findings.doubts.add(_MASKS_UNREAD)

    def confirm(self, booked_kind: str | None = None) -> None:
        super().confirm(booked_kind)
        self.gaps.estimator.confirm(booked_kind)

    def plan_call(self, call: ModelCall) -> Depth:
        self.number, planner = self.number + 1, self.planner
        if call not in self.cache:
            return self.plan(
                [key_of_call(call, self.last_key.fingerprint if self.last_key else 0)], is_whole=True
            )
        is_due = self.number >= min(planner.next_checkup, planner.next_count(self.number - 1))
        return self.plan([], is_whole=True) if is_due else Depth.NONE

    def record_call(self, call: ModelCall, model: str, fingerprint: int, counter: StepCounter | None) -> Step:
        if counter is None and (known := self.cache.get(call)) is not None and known[0] == fingerprint:
            return known[1]  # type: ignore[no-any-return]
        blank = self.records.blank(call.kind, call.samples, call.tokens)
        assumed_tokens = self.records.share.tokens(call.assumed_tokens) or 0
        blank = replace(blank, is_step=False, model=model, assumed_tokens=assumed_tokens)
        record, holds = self.record(blank, key_of_call(call, fingerprint), counter)
        if holds:
            self.remember(call, (fingerprint, record))
        return record


class Estimators:
    """The tables are replaced and never changed, since other threads go through them."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._steps: dict[str, StepEstimator] = {}
        self._calls: dict[Hashable, CallEstimator] = {}

    def of_steps(self, kind: str) -> StepEstimator:
        if kind not in self._steps:
            self._steps = {**self._steps, kind: StepEstimator(kind, self._records)}
        return self._steps[kind]

    def of_call(self, call: ModelCall, model: Hashable) -> CallEstimator:
        # A pass over a draft's tokens grows with their square, as a prefill does.
        kind = PREFILL if call.kind == DECODE and call.tokens != call.samples else call.kind
        name: Hashable = kind, call.kind, model
        if (found := self._calls.get(name)) is None and len(self._calls) >= _MOST_SERIES:
            found = self._calls.get(name := kind)
        if found is None:
            found = CallEstimator(self._records, partial(terms_of_call, *_POWERS[kind]))
            self._calls = {**self._calls, name: found}
        return found

    @property
    def counted_steps(self) -> int:
        """Steps and calls that a count slowed."""
        return sum(each.slowed for each in self._of_work())

    @property
    def counts(self) -> int:
        return sum(each.counts for each in self._of_work())

    @property
    def counting_seconds(self) -> float:
        return sum(each.counting_seconds + each.gaps.estimator.counting_seconds for each in self._all())

    @property
    def error_flops(self) -> float:
        return math.hypot(*(each.accuracy.error_flops for each in self._with_gaps()))

    def with_estimates(self, reading: Reading) -> Reading:
        """With how many of its FLOPs are estimates. Later counts may lower that, so no running sum holds it."""
        in_all = sum(each.accuracy.estimated_flops for each in self._with_gaps())
        by_kind = dict(reading.by_kind)
        by_kind[TRAIN] = replace(
            by_kind[TRAIN], estimated_flops=self.of_steps(TRAIN).accuracy.estimated_flops
        )
        sums = replace(reading.sums, estimated_flops=min(in_all, reading.sums.model_flops or 0))
        return replace(reading, sums=sums, by_kind=by_kind if len(by_kind) > 1 else {TRAIN: sums})

    def _all(self) -> list[StepEstimator | CallEstimator]:
        return [*self._steps.values(), *self._calls.values()]

    def _of_work(self) -> Iterator[StepEstimator | CallEstimator]:
        return (each for each in self._all() if each.is_confirmed or isinstance(each, StepEstimator))

    def _with_gaps(self) -> Iterator[Estimator]:
        return (one for each in self._of_work() for one in (each, each.gaps.estimator))
