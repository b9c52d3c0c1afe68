"""What a series of steps needs beyond any estimator: their batches, their updates, and FLOPs that the user gives."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from mfu_meter.base.work import Traffic
from mfu_meter.flops.batch_amounts import Amounts
from mfu_meter.flops.batches import Signature, device_of, resized, signature_of
from mfu_meter.flops.counting.count import Count, Depth
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.estimator import Estimator
from mfu_meter.flops.estimating.gaps import Gaps
from mfu_meter.flops.estimating.keys import Key, key_of_step
from mfu_meter.flops.estimating.polynomial import terms_of_step
from mfu_meter.flops.estimating.records import Records
from mfu_meter.flops.formulas import custom
from mfu_meter.flops.overrides import Overrides
from mfu_meter.timing.step import FORWARD_ONLY, ROLLOUT_WAIT, TRAIN, Step

# A loop may skip a batch, but one with so many empty counts in a row has work that is not seen.
_MOST_EMPTY_COUNTS = 3
_MOST_FORWARD_ONLY = 64  # fingerprints that are remembered as such
_MOST_STATES = 16
_MOST_RECORDS = 64  # for one signature
_FEW_PATHS = 3  # through a model, each of which is planned for
_MOST_UNCOUNTED_UPDATES = 4  # at each of which the next is planned for; they may come with no period


@dataclass(slots=True, eq=False)
class Shape:
    """What is known of the steps whose batches have one signature."""

    first: Signature = ()  # without their further calls
    signature: Signature = ()
    amounts: Amounts = field(default_factory=Amounts)
    records: dict[tuple[int, bool, Overrides], Step] = field(
        default_factory=dict
    )  # by fingerprint and update too


class StepEstimator(Estimator):
    """Its cache has a `Shape` for each signature."""

    def __init__(self, kind: str, records: Records) -> None:
        super().__init__(records, terms_of_step, is_of_steps=True)
        self.kind, self.gaps = kind, Gaps(self, terms_of_step)
        self.holds_rollouts = False
        self._has_further_calls = False  # the last step had, so a step's signature is not known as it begins
        self._state: tuple[int, int] | None = None
        self._states: deque[tuple[int, int]] = deque(maxlen=_MOST_STATES)  # that have been seen
        self._checked_at = 0  # the step in which `_state` was last read
        self._paths: dict[int, int] = {}  # by fingerprint: its first step, or 0 once it needs no deep count
        self._recent: list[tuple[int, Shape]] = []  # one for each fingerprint, the latest first
        self._has_flops = False
        self._empty_counts = self._uncounted_updates = self._last_update = 0
        self._without_backward: set[int] = set()  # the fingerprints of counted steps that trained nothing

    @property
    def only_holds_rollouts(self) -> bool:
        """The steps so far did nothing but generate, whose calls are recorded apart."""
        return self.holds_rollouts and self.counts > 0 and not self._has_flops

    def next_look(self, *, is_given: bool) -> float:
        """The next step that must be planned, or whose gap must be. A count's gap begins one step before it."""
        if is_given or not self.records.can_count or self.records.are_blind:
            return self.planner.next_checkup
        return min(
            self.planner.next_checkup, self.planner.next_count(self.number) - 1, self.gaps.next_probe - 1
        )

    def add_missed(self, flops: float | None = None) -> None:
        """So much work may have been left out, or else a step's. Enough of that makes the count inexact."""
        if flops is None and self.last_key and (last := self.model.predict(self.last_key)):
            flops = last.cost.work.flops
        self.accuracy.add_missed(flops or 0)

    def plan_step(self, signature: Signature, batch: Any, *, is_given: bool) -> tuple[Depth, Shape]:
        """The first step is counted even if its FLOPs are given, for its device and its precision."""
        records = self.records
        if not self._checked_at:
            records.models.refresh()
        if records.peaks.device_info is None:
            records.batch_device = device_of(batch)
        if self.number >= self.planner.next_checkup:
            self._notice_change(is_late=True)
        is_known = is_given or (signature in self.cache and self.cache[signature].records)
        depth = self.plan(
            [] if is_known else self._likely_keys(signature), is_whole=not self._has_further_calls
        )
        if depth and self._checked_at != self.number:
            self._notice_change(is_late=True)
        if (shape := self.cache.get(signature)) is None:
            self.remember(signature, shape := Shape(signature, signature, records.models.amounts_in(batch)))
        self._has_further_calls = False
        return Depth.NONE if is_given and self.counts else depth, shape

    def with_call(self, before: Shape, batch: Any, *, is_own: bool) -> Shape:
        """The open step's shape, after a further call. With `is_own`, its samples and tokens are that call's."""
        self._has_further_calls = True
        if (shape := self.cache.get(name := (before, more := signature_of(batch)))) is None:
            amounts = self.records.models.amounts_in(batch) if is_own else before.amounts
            self.remember(name, shape := Shape(before.first, before.signature + more, amounts))
        return shape

    def record_step(
        self, shape: Shape, fingerprint: int, given: Overrides, counter: StepCounter | None, *, updated: bool
    ) -> Step:
        if counter is None and (known := shape.records.get((fingerprint, updated, given))):
            return known
        records, amounts = self.records, shape.amounts
        if records.peaks.device_info is None and not records.can_count:
            records.add_devices(Count(), self)  # given FLOPs need its peak, and steps are timed by its clock
        if counter is not None:
            self._see_count(counter, fingerprint, updated=updated)
        elif given.flops is None:
            self._notice_change(is_late=bool(self.last_key and self.last_key.fingerprint == fingerprint))
        trains = updated or given.flops is not None or fingerprint not in self._without_backward
        samples = amounts.samples if given.samples is None else given.samples
        tokens = amounts.tokens if given.tokens is None else given.tokens
        blank = records.blank(self.kind if trains else FORWARD_ONLY, samples, tokens, updated=updated)
        if given.flops is None:
            record, holds = self._inferred(blank, shape, fingerprint, counter)
        else:
            record, holds = self._given(blank, given.flops, counter), counter is None
        if len(shape.records) >= _MOST_RECORDS:
            shape.records.clear()
        if holds:
            shape.records[fingerprint, updated, given] = record
        return record

    def _inferred(
        self, blank: Step, shape: Shape, fingerprint: int, counter: StepCounter | None
    ) -> tuple[Step, bool]:
        """As `record`."""
        self.confirm()
        self._recent = [(fingerprint, shape), *(each for each in self._recent if each[0] != fingerprint)]
        del self._recent[_FEW_PATHS + 1 :]
        record, holds = self.record(blank, key_of_step(shape.signature, fingerprint, self._state), counter)
        if counter is not None and counter.reads_masks:
            self.records.add_masked_out(counter.total())
        self._aim_deep_count(fingerprint, counter)
        self._has_flops |= bool(record.flops)
        if self.only_holds_rollouts and record.flops == 0:
            return replace(record, kind=ROLLOUT_WAIT), holds
        sees_nothing = not self._has_flops or self._empty_counts >= _MOST_EMPTY_COUNTS
        if record.flops is None or (sees_nothing and not record.flops):
            return replace(self.records.unknown(blank), added_seconds=record.added_seconds), holds
        return self._with_update(record, holds) if blank.updated else (record, holds)

    def _likely_keys(self, first: Signature) -> list[Key]:
        """It may take the last step's path, or any of a few. Its further calls are taken to follow its batch."""
        recent = self._recent[: 1 if len(self._recent) > _FEW_PATHS else _FEW_PATHS] or [(0, Shape())]
        return [
            key_of_step(
                first + resized(last.signature[len(last.first) :], last.first, first), path, self._state
            )
            for path, last in recent
        ]

    def _see_count(self, counter: StepCounter, fingerprint: int, *, updated: bool) -> None:
        if updated:
            counter.note_final_update()
        self.records.share.add_replicas(counter.total().batch_replicas)
        self._empty_counts = 0 if counter.total().work.flops else self._empty_counts + 1
        self.gaps.most_matmuls = max(self.gaps.most_matmuls, 16 * counter.matmuls)
        if counter.depth > Depth.LIGHT:
            self.records.models.refresh()
        if updated or counter.saw_backward:
            self._without_backward.discard(fingerprint)
        elif self.kind == TRAIN and len(self._without_backward) < _MOST_FORWARD_ONLY:
            self._without_backward.add(fingerprint)

    def _aim_deep_count(self, fingerprint: int, counter: StepCounter | None) -> None:
        """Another path through the model may have other modules and blind spots. It is counted when next due."""
        last = self._paths.get(fingerprint)
        if counter is not None and counter.counts_bytes:
            self._paths[fingerprint] = 0
        elif last:
            self._paths[fingerprint] = 0
            self.planner.count_deeply(2 * self.number - last)
        elif last is None and len(self._paths) < _FEW_PATHS:
            self._paths[fingerprint] = self.number

    def _given(self, blank: Step, flops: float, counter: StepCounter | None) -> Step:
        self._unchecked += 1
        if counter is not None:
            self.counts, self.slowed = self.counts + 1, self.slowed + 1
            self.counting_seconds += counter.measured_seconds
            self.records.add_devices(counter.total(), self)
            blank = replace(blank, added_seconds=max(counter.cost_seconds, 1e-9))
        return self.records.given(blank, flops)

    def _with_update(self, record: Step, holds: bool) -> tuple[Step, bool]:
        """An update moves the same whatever the batch. Under accumulation, a deep count has to be aimed at one."""
        update = self.traffic.update
        if update is None:
            self._uncounted_updates += 1
            if self._uncounted_updates > _MOST_UNCOUNTED_UPDATES:
                self.traffic.update = Traffic()
            else:
                self.planner.count_deeply(2 * self.number - self._last_update)
            self._last_update = self.number
            return record, False
        owed, self._uncounted_updates = self._uncounted_updates, 0
        traffic = (record.traffic or Traffic()).plus(update, 1 + owed)
        return replace(record, traffic=traffic), holds and not owed

    def _notice_change(self, *, is_late: bool) -> None:
        """Layers may have been frozen or unfrozen, or a formula registered. `is_late`: no fingerprint showed it."""
        state = self.records.models.trainable(), custom.formulas_version()
        before, unchecked = self._state, self.number - self._checked_at - 1
        self._state, self._checked_at = state, self.number
        if before is None:
            self._states.append(state)
        if before is None or before == state:
            return
        self.cache.clear()
        if before[1] != state[1]:
            self.planner.count_deeply(self.number)
        key = self.last_key and key_of_step(self._recent[0][1].signature, self.last_key.fingerprint, state)
        old, new = (each and self.model.predict(each) for each in (self.last_key, key))
        if state not in self._states:
            self._states.append(state)
            self.planner.watch(self.number - 1)
        elif not (old and new and not new.doubt and not new.cost.work.has_flops_of(old.cost.work)):
            return  # as where a GAN's halves take turns, whose fingerprints differ
        if is_late and unchecked > 0 and old:
            self.accuracy.add_doubted(unchecked * old.cost.work.flops, unchecked)
