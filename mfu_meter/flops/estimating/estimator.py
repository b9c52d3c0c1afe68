"""Says what each step or call of one series cost: from its count if it has one, and otherwise from earlier counts."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from operator import sub
from typing import Any

from mfu_meter.base.cadence import QUIET_STEP
from mfu_meter.base.work import Traffic
from mfu_meter.flops.counting.count import Count, Depth
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.accuracy import Accuracy
from mfu_meter.flops.estimating.cost_model import Cost, CostModel, Prediction
from mfu_meter.flops.estimating.keys import Key
from mfu_meter.flops.estimating.planner import Planner
from mfu_meter.flops.estimating.polynomial import Terms
from mfu_meter.flops.estimating.records import Records
from mfu_meter.flops.estimating.traffic_samples import TrafficSamples
from mfu_meter.flops.formulas.pairs import MASKED
from mfu_meter.timing.step import Step

VARIES = "the work differs between steps or calls of one shape, so those that were not counted are estimates."
_MOST_CACHED = 4096  # lengths up to a few thousand all fit, and a run with more only works some out again
_BLIND_STEPS = 8  # that are counted in the hope of meeting a key again, where none is known in advance
_STEPS_AFTER_A_MISS = 32  # that are counted, to tell a first step's set-up from work that comes and goes
_MOST_GROWTH = 0.3  # the share of a growing sequence that may lie beyond all counts, until it is counted


class Estimator:
    """For the training thread. The owner adds 1 to `number` and calls `plan` as a step begins, and `record` as it
    ends. Where `cache` has the answer, it may skip both until the planner is next due.

    Until `confirm`, its steps may be evaluation, so they raise no doubt.
    """

    def __init__(
        self, records: Records, terms: Terms, *, is_of_steps: bool, is_of_gaps: bool = False
    ) -> None:
        self.records, self.number = records, 0
        self.cache: dict[Hashable, Any] = {}  # the owner's; it is emptied whenever an entry may be stale
        self.planner = Planner(
            records.now, lambda: records.is_alone, is_of_steps, counts_deeply=not is_of_gaps
        )
        self.accuracy = Accuracy()
        self.traffic = TrafficSamples()
        self.model = CostModel(terms)
        self.is_confirmed = False
        self.counts = self.slowed = 0
        self.counting_seconds = 0.0
        self.last_key: Key | None = None
        self._booked_kind: str | None = None
        self._counts_deeply = not is_of_gaps
        self._findings = Count()  # that wait for `confirm`
        self._familiar: set[type] = set()  # the Functions that a deep count has looked into
        self._unfamiliar: set[type] = set()
        self._needs_mode = records.attention == MASKED  # only the mode finds attention that is written out
        self._may_vary = False
        self._is_blind_count = False  # the open one was planned without its key
        self._unchecked = 0  # steps that were counted or are in doubt; the others were taken as exact

    def confirm(self, booked_kind: str | None = None) -> None:
        """They are work. `booked_kind` is the kind that they count as, if that is not their own."""
        self._booked_kind = booked_kind
        if not self.is_confirmed:
            self.is_confirmed = True
            self.records.add_findings(self._findings, self)

    def remember(self, name: Hashable, value: object) -> None:
        if len(self.cache) >= _MOST_CACHED:
            self.cache.clear()
        self.cache[name] = value

    def plan(self, keys: Sequence[Key], *, is_whole: bool) -> Depth:
        """`keys` are those that it may turn out to have. Unless it `is_whole`, even their sizes are guesses."""
        planner = self.planner
        if self.number >= planner.next_checkup:
            planner.check_up(self.number)
        if not self.records.can_count or (self.records.are_blind and self.counts):
            return Depth.NONE
        is_quiet = self.number == QUIET_STEP and planner.is_of_steps and not planner.is_free
        if is_quiet and all(map(self.model.has_counted, keys)):
            return Depth.NONE
        is_new = any(map(self._is_new, keys))
        self._is_blind_count = not is_whole
        return planner.plan(
            self.number, is_new=is_new, is_learning=self.model.is_learning(keys[0] if keys else self.last_key)
        )

    def record(self, blank: Step, key: Key, counter: StepCounter | None) -> tuple[Step, bool]:
        """`blank` with its work filled in, and whether later steps with this key may have the same record."""
        self.last_key, prediction = key, self.model.predict(key)
        if counter is None or (cost := self._add_count(blank, key, counter, prediction)) is None:
            if prediction is None:
                self._unchecked += 1
                return blank, False
            cost = prediction.cost
            if prediction.doubt:
                self._add_estimate(key, prediction)
        # Like steps share a record, which makes them quick to add up and small to hold.
        name = key, cost.work.flops, blank.kind, blank.updated, blank.samples, blank.tokens
        record = self.cache.get(name) if counter else None
        if record is None or record.work != cost.work:
            rest = self.traffic.estimate(cost.work.flops) or Traffic()
            record = self.records.filled(blank, cost.work, cost.traffic.plus(rest))
            if counter is not None:
                self.remember(name, record)
        if counter is None:
            return record, prediction is not None and not prediction.doubt
        is_free = counter.depth is Depth.LIGHT and self.planner.is_free
        if is_free or (self.planner.is_harmless(counter.cost_seconds) and not counter.has_waited):
            return record, False
        self.slowed += 1
        return replace(record, added_seconds=max(counter.cost_seconds, 1e-9)), False

    def learn(self, key: Key, cost: Cost) -> None:
        """From a count that was taken before this was known to be a series."""
        self.number, self._unchecked, self.last_key = self.number + 1, self._unchecked + 1, key
        self.model.learn(key, cost)

    def _is_new(self, key: Key) -> bool:
        prediction = self.model.predict(key, any_fingerprint=True)
        if prediction is None or not prediction.doubt or self.planner.is_free:
            return prediction is None or bool(prediction.doubt)
        if self.model.varies:
            return False
        # Each token of a generation is longer than any before. Only a later one that gets as far is counted.
        last = self.last_key
        grows = last is not None and last.form == key.form and set(map(sub, key.sizes, last.sizes)) <= {0, 1}
        if grows and prediction.doubt < _MOST_GROWTH:
            return self.accuracy.is_furthest(key)
        return not prediction.is_close or self.accuracy.is_unsettled(key)

    def _add_estimate(self, key: Key, prediction: Prediction) -> None:
        self._unchecked += 1
        if self.model.varies:
            self.accuracy.add_doubted(prediction.cost.work.flops)
            self._note_findings(Count(caveats={VARIES}))
            return
        gap = self.accuracy.add_unsettled(key, prediction, self.number)
        if prediction.doubt < 1 or prediction.is_close:
            return
        if gap is None or self._is_blind_count:
            self.planner.watch(self.number, _BLIND_STEPS if self._is_blind_count else 1)
        if gap is not None:
            self.planner.expect(self.number + gap)

    def _add_count(
        self, blank: Step, key: Key, counter: StepCounter, prediction: Prediction | None
    ) -> Cost | None:
        """None if it was a light count of work that needs a deep one."""
        count, planner = counter.total(), self.planner
        self.counts += 1
        self.counting_seconds += counter.measured_seconds
        self.model.depends_on_data |= count.depends_on_data
        cost = None
        if self._choose_depth(count, counter):
            self._learn(blank, key, cost := self._cost_of(count, counter, updated=blank.updated), prediction)
        else:
            planner.watch(self.number)
        self._may_vary |= count.depends_on_data or not key.sizes or not blank.is_step
        spread = self.accuracy.spread if self.model.varies or self.model.is_irregular else 0
        spread = max(spread, 1e-9) if self.model.varies else spread
        planner.counted(
            self.number, counter.depth, counter.cost_seconds, spread=spread, may_vary=self._may_vary
        )
        return cost

    def _choose_depth(self, count: Count, counter: StepCounter) -> bool:
        """Of the ordinary counts from now on. Returns whether this one went deep enough."""
        planner, is_light = self.planner, counter.depth is Depth.LIGHT
        self._needs_mode |= count.needs_mode or bool(count.uncounted and not is_light)
        self._familiar |= set() if is_light else count.functions
        self._unfamiliar = (self._unfamiliar | count.functions) - self._familiar
        needs_mode = self._counts_deeply and bool(self._needs_mode or self._unfamiliar)
        planner.depth = Depth.OPS if needs_mode else Depth.LIGHT
        seconds = counter.seconds_at(planner.depth)
        planner.count_seconds = max(seconds, 0.75 * planner.count_seconds)  # one cheap count says little
        planner.waits_for_device = counter.has_waited if is_light or needs_mode else planner.waits_for_device
        return not (is_light and needs_mode)

    def _cost_of(self, count: Count, counter: StepCounter, *, updated: bool) -> Cost:
        records = self.records
        records.add_devices(count, self)
        self._note_findings(count)
        if counter.counts_bytes:
            self.cache.clear()
            self.traffic.add(self.number, *records.roofline(count), updated=updated)
        return records.cost_of(count)

    def _note_findings(self, count: Count) -> None:
        if self.is_confirmed:
            self.records.add_findings(count, self)
        else:
            self._findings.add(Count(uncounted=count.uncounted, doubts=count.doubts, caveats=count.caveats))

    def _learn(self, blank: Step, key: Key, cost: Cost, prediction: Prediction | None) -> None:
        self._unchecked += 1
        self.model.learn(key, cost)
        if prediction is None:
            return
        self.accuracy.audited(prediction.cost.work, cost.work)
        has_agreed = cost.work.has_flops_of(prediction.cost.work)
        if not (prediction.doubt or has_agreed):
            self.cache.clear()
            if (times := self.number - self._unchecked) > 0:  # all that were taken as exact are estimates now
                self.accuracy.add_doubted(times * max(cost.work.flops, prediction.cost.work.flops), times)
                self._unchecked = self.number
            self.planner.watch(self.number, _STEPS_AFTER_A_MISS)
        elif prediction.doubt and not self.model.varies:
            self.planner.cancel_requests(self.number)
            if self._is_blind_count and prediction.doubt == 1:
                self.planner.watch(self.number)
        if not self.model.varies and (prediction.doubt or self.model.is_irregular):
            change, times = self.accuracy.settle(self.model.predict)
            self._unchecked -= times
            self.records.credit(self._booked_kind or blank.kind, change, self)
