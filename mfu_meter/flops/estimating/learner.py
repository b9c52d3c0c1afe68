"""The estimator's slow side: it learns from counts, and works out the steps that were not counted."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mfu_meter.base.problems import Problems
from mfu_meter.base.work import Traffic, Work, blend
from mfu_meter.flops.batches import Signature, device_of, sizes_in
from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.checkups import Checkups
from mfu_meter.flops.estimating.planner import Planner
from mfu_meter.flops.estimating.sample_sets import SampleSets
from mfu_meter.flops.estimating.step_cache import StepCache
from mfu_meter.flops.estimating.step_records import CAPTURING, SeenStep, StepRecords
from mfu_meter.flops.estimating.traffic_samples import TrafficSamples
from mfu_meter.flops.estimating.uncounted_fingerprints import Occurrence
from mfu_meter.flops.estimating.unsure import UnsureSteps
from mfu_meter.flops.models import Models
from mfu_meter.timing.step import FORWARD_ONLY, ROLLOUT_WAIT, TRAIN, Step
from mfu_meter.torch_glue import private

_NOTABLE_SHARE = 0.01  # of a step's FLOPs; less than that cannot move MFU by a point
_SECONDS_PER_SHAPE = 300e-6  # what it takes to work out a cached shape again, as each must be after a count
_MOST_OCCURRENCES = 8  # of a fingerprint that no count has caught, after which its estimate is cached
_MOST_FORWARD_ONLY = 64  # fingerprints that are remembered as such
# In a row. A loop may skip a batch, but one that goes on so has work that is not seen.
_MOST_EMPTY_COUNTS = 3
_CLOSE_SIZE, _MOST_SIZES = 1.4, 32  # a ratio of two batches' elements, and how many are compared with
_AUDITS_PER_BYTES = 4  # so that bytes follow a change that leaves the FLOPs alone, if late
_VARIES = "the work differs between steps of one batch shape, so the count is an average of sampled steps."


class Learner:
    """For the training thread. It clears `cache` whenever what it knows has changed.

    What a CUDA graph replays is known from its capture. So of a step that has replays, only the rest is learnt.
    """

    def __init__(
        self,
        models: Models,
        records: StepRecords,
        cache: StepCache,
        problems: Problems,
        now: Callable[[], float],
    ) -> None:
        self.planner = Planner(now)
        self.checkups = Checkups()
        self.unsure = UnsureSteps()
        self.traffic = TrafficSamples()
        self.counting_seconds = 0.0  # as measured, of all counts
        self._audits = 0
        self._sizes_with_bytes: deque[int] = deque(maxlen=_MOST_SIZES)
        self._holds_rollouts = False
        self._without_backward: set[int] = set()  # the fingerprints of counted steps that trained nothing
        self._models = models
        self._records = records
        self._cache = cache
        self._problems = problems
        self._now = now
        self._eager_sets, self._sets_beside_graphs = SampleSets(models), SampleSets(models)
        self._sets = self._eager_sets  # those of the latest step that was not cached
        self._empty_counts = 0
        self._batch_device: torch.device | None = None  # of the step that is being counted
        if name := private.moved(private.NEEDED_TO_COUNT):
            self.stop_counting(f"this torch has no {name}")

    @property
    def only_holds_rollouts(self) -> bool:
        """The steps that were counted did nothing but generate, whose calls are priced apart."""
        return self._holds_rollouts and self.planner.counted_steps > 0 and not self._has_flops

    @property
    def _has_flops(self) -> bool:
        return self._sets is self._sets_beside_graphs or self._sets.current.has_flops

    def note_rollout(self) -> None:
        """In the open step. What it brings back may change the step's work with no sign."""
        if not self._holds_rollouts:
            self._holds_rollouts = True
            self.planner.expect_variation()

    def check_up(self, number: int) -> None:
        if not self.checkups.next_step:
            self._models.refresh()
        self.checkups.note(number, self._now())
        self._notice_model_change()

    def should_count(
        self, number: int, signature: Signature, batch: Any, *, is_new: bool, is_given: bool
    ) -> bool:
        """`is_new` says that the step's shape was not cached, and `is_given` that the user gave its FLOPs."""
        planner = self.planner
        if not planner.can_count:
            return False
        # The first step is counted even if its FLOPs are given, for its device and its precision.
        is_counted = not planner.counted_steps or (
            not (is_given or self._records.are_blind)
            and (
                planner.is_count_due(number)
                if self.only_holds_rollouts
                else planner.should_count(number, signature, self._sets.current, is_new=is_new)
            )
        )
        if is_counted:
            self._batch_device = device_of(batch)
        return is_counted

    def wants_bytes(self, number: int, new_shape: Signature | None) -> bool:
        """For a step that is about to be counted. Bytes double that cost, so most audits check only its FLOPs.

        So does the count of a `new_shape` that is nearly the size of one whose bytes are known.
        """
        awaits_update = self.planner.uncounted_updates and self.traffic.update is None
        if not self.traffic.latest or awaits_update:
            return True
        if number < self.planner.schedule.next_audit:
            size = new_shape and _size_of(new_shape)
            return not (
                size
                and any(1 / _CLOSE_SIZE <= known / size <= _CLOSE_SIZE for known in self._sizes_with_bytes)
            )
        self._audits += 1
        return self._audits % _AUDITS_PER_BYTES == 1

    def find_device(self, batch: Any) -> None:
        """Without a count to show it. Given FLOPs need its peak, and steps are timed by its clock."""
        if self._records.peaks.device_info is None:
            self._records.add_count(Count(), device_of(batch), flops_are_given=True)

    def stop_counting(self, cause: str) -> None:
        self.planner.can_count = False
        self._problems.count(f"{cause}, so FLOPs are not counted. Pass flops_per_step.", key="counting")

    def add_count(self, step: SeenStep, counter: StepCounter, *, updated: bool) -> Step:
        """Returns the counted step's record."""
        if updated:
            counter.note_final_update()
        self._choose_sets(step)
        count, before = counter.total(), self._sets.current.variation
        self.planner.counted_steps += 1
        self._empty_counts = 0 if count.work.flops or step.replays else self._empty_counts + 1
        self._models.refresh()
        self._records.add_count(count, self._batch_device, flops_are_given=step.given_flops is not None)
        if updated or counter.saw_backward:
            self._without_backward.discard(step.fingerprint)
        elif len(self._without_backward) < _MOST_FORWARD_ONLY:
            self._without_backward.add(step.fingerprint)
        # What a rollout brings back is not known ahead, so count on for as long as each count is news.
        if self._holds_rollouts and count.work.flops and self._sets.current.wants_count(step.signature):
            self.planner.count_soon()
        if step.given_flops is None and CAPTURING not in step.replays:  # its warm-up would not come again
            beside_graphs = blend([(1, count.work), (-1, step.replayed_work)])
            self._sets.for_new_count().add(step.signature, step.fingerprint, beside_graphs)
            self.unsure.clear(partial(self._sets.current.knows, step.signature))
            if counter.reads_masks:
                self._records.add_masked_out(count)
        samples = self._sets.current
        if samples.varies:
            self._records.doubt(_VARIES)
        # Work that autograd does not record can come and go without a change of fingerprint.
        is_unrecorded = counter.unrecorded_flops > _NOTABLE_SHARE * count.work.flops
        may_vary = count.depends_on_data or is_unrecorded or not step.signature or not samples.has_flops
        self.planner.plan_audits(before, samples.variation, may_vary=may_vary)
        cost_seconds = counter.cost_seconds + len(self._cache.shapes) * _SECONDS_PER_SHAPE
        self.planner.schedule.counted(step.number, step.fingerprint, cost_seconds, self.checkups.step_seconds)
        self._cache.shapes.clear()
        self.counting_seconds += counter.measured_seconds
        traffic = self._add_traffic(step, count, updated=updated) if counter.counts_bytes else None
        record = self.record(step, count.work, exact=True)
        if traffic is None and updated:
            record = self.with_update(record) or record
        # Never 0 seconds, which is how the timeline knows a step that was not counted.
        return replace(
            record,
            traffic=traffic or record.traffic,
            updated=updated,
            counting_seconds=max(counter.cost_seconds, 1e-9),
        )

    def with_update(self, record: Step) -> Step | None:
        """The record of a step like this one that also updates. None until an update has been counted."""
        if record.traffic is None:
            return replace(record, updated=True)
        update = self.traffic.update
        return None if update is None else replace(record, updated=True, traffic=record.traffic.plus(update))

    def with_uncounted_update(self, record: Step, number: int) -> Step:
        """Plans to count the next step that updates, or gives up and takes updates to move nothing."""
        if not self.planner.see_uncounted_update(number):
            self.traffic.update = Traffic()
            self._cache.shapes.clear()
        return replace(record, updated=True)

    def estimate(self, step: SeenStep, *, has_recompiled: bool) -> tuple[Step, bool]:
        """The record of a step that was not counted, and whether it will hold for later steps like it."""
        if step.given_flops is not None:
            return self._records.of_given_flops(step, step.given_flops), True
        self._choose_sets(step)
        occurrence, samples = self._check_fingerprint(step), self._sets.current
        if self.planner.has_more_calls and samples.wants_count(step.signature):
            self.planner.count_soon()
        work, exact = (
            samples.estimate(step.signature, step.fingerprint) if samples.has_flops else (Work(), True)
        )
        if step.replays:
            exact &= bool(samples.fingerprints) or not step.fingerprint  # with no count, there may be more
            work = blend([(1, work), (1, step.replayed_work)])
            for count in filter(None, {each: each.count for each in step.replays}.values()):
                self._records.add_count(count, None, flops_are_given=False)
        record = self.record(step, work, exact=exact and not (occurrence and occurrence.is_recurring))
        if occurrence is not None and record.exact:
            self.unsure.add_uncounted(step.fingerprint, step.number if has_recompiled else None)
        return record, occurrence is None or occurrence.times > _MOST_OCCURRENCES

    def record(self, step: SeenStep, work: Work, *, exact: bool) -> Step:
        if step.given_flops is not None:
            return self._records.of_given_flops(step, step.given_flops)
        if self.only_holds_rollouts:
            return self._records.of_work(step._replace(kind=ROLLOUT_WAIT), work, Traffic(), exact=exact)
        replays_backward = any(each.has_backward or each is CAPTURING for each in step.replays)
        if step.kind == TRAIN and step.fingerprint in self._without_backward and not replays_backward:
            step = step._replace(kind=FORWARD_ONLY)
        is_unseen = not work.flops and self._empty_counts >= _MOST_EMPTY_COUNTS
        if self._has_flops and not (is_unseen or self._records.are_blind):
            return self._records.of_work(step, work, self.traffic.estimate(work.flops), exact=exact)
        return self._records.of_unknown_work(step, was_counted=self.planner.can_count)

    def _choose_sets(self, step: SeenStep) -> None:
        self._sets = self._sets_beside_graphs if step.replays else self._eager_sets

    def _add_traffic(self, step: SeenStep, count: Count, *, updated: bool) -> Traffic | None:
        """None where the user gave the FLOPs, since that is for work that a count does not see whole."""
        if step.given_flops is not None or self._records.are_blind or not count.work.flops:
            return None
        self._sizes_with_bytes.append(_size_of(step.signature))
        owed = self.planner.uncounted_updates if self.traffic.update is None else 0
        traffic = self.traffic.add(step.number, *self._records.roofline(count), updated=updated)
        if self.traffic.update is None:
            return traffic
        self.planner.update_counted()
        return traffic.plus(self.traffic.update, owed)  # so that the total is whole

    def _check_fingerprint(self, step: SeenStep) -> Occurrence | None:
        """None if counted steps account for it."""
        if step.fingerprint not in self._sets.current.fingerprints:
            self._notice_model_change()
        samples = self._sets.current
        if samples.knows(step.signature, step.fingerprint):
            return None
        occurrence = self.planner.see_uncounted(step.fingerprint, step.number)
        if not occurrence.changes_when_counted:
            return occurrence
        samples.aliases.add(step.fingerprint)
        self.unsure.clear(step.fingerprint.__eq__)
        return None

    def _notice_model_change(self) -> None:
        before = self._sets.current
        if self._sets.notice_change():
            self.planner.model_changed()
            self._sizes_with_bytes.clear()
        if self._sets.current is not before:
            self._cache.shapes.clear()


def _size_of(signature: Signature) -> int:
    return sum(map(math.prod, sizes_in(signature)))
