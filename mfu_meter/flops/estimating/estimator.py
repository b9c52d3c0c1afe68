"""Says what each step cost. A steady step is looked up here, and any other is left to the learner."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Protocol

from mfu_meter.base.problems import Problems, describe
from mfu_meter.flops.batch_amounts import Amounts
from mfu_meter.flops.batches import Signature, signature_of
from mfu_meter.flops.counting.fingerprint import thread_offset
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.learner import Learner
from mfu_meter.flops.estimating.step_cache import CachedShape, Records, StepCache
from mfu_meter.flops.estimating.step_records import Replay, SeenStep, StepRecords
from mfu_meter.flops.models import Models
from mfu_meter.flops.overrides import NO_OVERRIDES, Overrides
from mfu_meter.options import Options
from mfu_meter.timing.step import Step
from mfu_meter.torch_glue import mode_stack
from mfu_meter.torch_glue.private import next_node_number


class BatchSampler(Protocol):
    """Reads the values in some steps' batches."""

    def sample(self, batch: Any, amounts: Amounts, given: Overrides, step_seconds: float) -> int:
        """Returns the steps until it is due again."""

    def add(self, batch: Any, amounts: Amounts) -> None: ...


class Estimator:
    """One for each kind of step, on the training thread. `begin` is followed by `end` or by `abandon`.

    A step is known by its batch's signature, read as it begins, and by its fingerprint, read as it ends.
    `on_checkup` is called now and then, for whatever is too slow for every step.
    """

    def __init__(
        self,
        kind: str,
        models: Models,
        records: StepRecords,
        options: Options,
        problems: Problems,
        now: Callable[[], float],
        on_checkup: Callable[[], None],
        sampler: BatchSampler,
    ) -> None:
        self.kind = kind
        self.counter: StepCounter | None = None  # while the open step is being counted
        self.offset = thread_offset()  # the training thread's
        self.replays: tuple[Replay, ...] = ()  # in the open step
        self._cache = StepCache()
        self._shapes = self._cache.shapes
        self.learner = Learner(models, records, self._cache, problems, now)
        self._models = models
        self._records = records
        self._problems = problems
        self._attention = options.attention
        self._on_checkup = on_checkup
        self._sampler = sampler
        self._last_sample = self._next_sample = 0
        self._next_look = 0  # the first step that must take the slow way, even if its shape is cached
        # Of the open step.
        self._number = 0
        self._signature: Signature = ()
        self._shape = CachedShape()
        self._overrides = NO_OVERRIDES
        self._first_node = 0

    @property
    def doubts(self) -> tuple[str, ...]:
        return self.learner.unsure.doubts(self._number)

    @property
    def has_given_flops(self) -> bool:
        """For the open step."""
        return self._overrides.flops is not None

    @property
    def has_batch(self) -> bool:
        """Whether the open step was given any."""
        return bool(self._signature)

    @property
    def fingerprint(self) -> int:
        """The open step's, so far. Setting it carries the step over to another thread's node numbers."""
        return next_node_number() + self.offset.value - self._first_node

    @fingerprint.setter
    def fingerprint(self, fingerprint: int) -> None:
        self._first_node = next_node_number() + self.offset.value - fingerprint

    def begin(self, batch: Any, overrides: Overrides) -> None:
        if self.counter is not None:  # an interrupt came as the last step ended
            self.abandon()
        self._number += 1
        self._overrides, self.replays = overrides, ()
        self._signature = signature = signature_of(batch)
        shape = self._shapes.get(signature)
        if shape is None or self._number >= self._next_look:
            self._look_closer(batch, shape)
        else:
            self._shape = shape
            if self._number >= self._next_sample:
                self._sample_values(batch)
        self._first_node = next_node_number() + self.offset.value

    def extend(self, batch: Any, *, is_own: bool = False) -> None:
        """The step calls a model again, and its work depends on these shapes too. `is_own`: so do its samples."""
        self.learner.planner.has_more_calls = True
        self._signature += signature_of(batch)
        if (shape := self._shapes.get(self._signature)) is None:
            amounts = self._models.amounts_in(batch) if is_own else (self._shape.samples, self._shape.tokens)
            shape = self._cache.add_shape(self._signature, *amounts)
        self._shape = shape

    def amounts_in_further(self, batch: Any) -> Amounts:
        """For a batch that the open step has fetched after its first."""
        amounts = self._models.amounts_in(batch)
        if self._last_sample == self._number:
            self._sampler.add(batch, amounts)
        return amounts

    def end(self, updated: bool) -> Step:
        fingerprint = next_node_number() + self.offset.value - self._first_node
        if self.counter is not None:
            return self._finish_count(self.counter, fingerprint, updated)
        is_plain = self._overrides is NO_OVERRIDES and not self.replays
        key = fingerprint if is_plain else (fingerprint, self._overrides, self.replays)
        records = self._shape.records.get(key) or self._estimate(fingerprint, key)
        return records[updated] or self._with_uncounted_update(records[0])

    def abandon(self) -> None:
        if self.counter is not None:
            self.count_next_step()
            self.counter.stop()
            self.counter = None

    def count_next_step(self) -> None:
        self.learner.planner.count_soon()
        self._next_look = 0

    def note_unseen_graph(self) -> None:
        if not self._records.has_unseen_graph:
            self._records.note_unseen_graph()
            self._shapes.clear()

    def _look_closer(self, batch: Any, shape: CachedShape | None) -> None:
        learner, is_given = self.learner, self._overrides.flops is not None
        self._shape = CachedShape()  # in case the batch cannot be read
        if self._number >= learner.checkups.next_step:
            learner.check_up(self._number)
            self._on_checkup()
        self._shape = shape or self._cache.add_shape(self._signature, *self._models.amounts_in(batch))
        if self._number >= self._next_sample:
            self._sample_values(batch)
        learner.planner.has_new_plan = False
        self._next_look = min(learner.checkups.next_step, learner.planner.schedule.next_count)
        if learner.should_count(
            self._number, self._signature, batch, is_new=shape is None, is_given=is_given
        ):
            self._start_count(is_new=shape is None)
        elif is_given or not learner.planner.can_count:  # no count is coming, however overdue
            self._next_look = learner.checkups.next_step
        if not learner.planner.can_count:
            learner.find_device(batch)

    def _sample_values(self, batch: Any) -> None:
        amounts, pace = Amounts(self._shape.samples, self._shape.tokens), self.learner.checkups.step_seconds
        self._next_sample = sys.maxsize  # if it fails, it would fail again
        with self._problems.guard("reading a batch's masks"):
            self._next_sample = self._number + self._sampler.sample(batch, amounts, self._overrides, pace)
            self._last_sample = self._number

    def _start_count(self, *, is_new: bool) -> None:
        try:
            if not mode_stack.can_change():
                self.count_next_step()
                return
            self.learner.planner.count_began(self._signature)
            counts_bytes = self.learner.wants_bytes(self._number, self._signature if is_new else None)
            self.counter = StepCounter(self._attention, self._models, counts_bytes=counts_bytes)
            self.counter.start()
        except Exception as error:
            self.abandon()
            self.learner.stop_counting(f"watching a step failed ({describe(error)})")

    def _finish_count(self, counter: StepCounter, fingerprint: int, updated: bool) -> Step:
        counter.stop()
        if counter.was_interrupted:
            self.abandon()
            return Step(kind=self.kind, updated=updated)
        record = self.learner.add_count(self._seen(fingerprint), counter, updated=updated)
        self._next_look, self.counter = 0, None
        for doing, error in counter.failures:
            self._problems.failed(doing, error)
        return record

    def _with_uncounted_update(self, record: Step) -> Step:
        self._next_look = 0
        return self.learner.with_uncounted_update(record, self._number)

    def _estimate(self, fingerprint: int, key: object) -> Records:
        has_recompiled = self.offset.last_compile >= self._first_node
        record, will_hold = self.learner.estimate(self._seen(fingerprint), has_recompiled=has_recompiled)
        records = record, self.learner.with_update(record)
        if will_hold:
            self._cache.add_records(self._shape, key, records)
        if self.learner.planner.has_new_plan:
            self._next_look = 0
        return records

    def _seen(self, fingerprint: int) -> SeenStep:
        overrides, shape = self._overrides, self._shape
        samples = shape.samples if overrides.samples is None else overrides.samples
        tokens = shape.tokens if overrides.tokens is None else overrides.tokens
        return SeenStep(
            self._number,
            self.kind,
            self._signature,
            fingerprint,
            samples,
            tokens,
            overrides.flops,
            self.replays,
        )
