"""Says what each step cost: from memory on a steady step, and by counting when there is more to learn."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from mfu_meter.base.problems import Problems, describe
from mfu_meter.base.work import Work
from mfu_meter.core.padding import Padding
from mfu_meter.flops.batches import Signature, device_of, samples_and_tokens, signature_of
from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.counting.fingerprint import thread_offset
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.models import Models
from mfu_meter.flops.estimating.samples import CountedSamples
from mfu_meter.flops.estimating.schedule import Schedule
from mfu_meter.flops.estimating.step_records import StepRecords
from mfu_meter.flops.estimating.uncounted_fingerprints import Sighting, Strangers
from mfu_meter.flops.estimating.unsure import UnsureSteps
from mfu_meter.flops.formulas import custom
from mfu_meter.options import Options
from mfu_meter.timing.step import Step
from mfu_meter.torch_glue import mode_stack, private
from mfu_meter.torch_glue.private import next_node_number

# What the user said of a step: its samples, its tokens and its FLOPs.
Given = tuple[float | None, float | None, float | None]
NOTHING_GIVEN: Given = (None, None, None)

_MOST_RECORDS = 4096
_MOST_MEMORIES = 4
_MOST_SIGHTINGS = 8
_CHECKUP_STEPS = 50
_CHECKUP_SECONDS = 1.0
_EARLY_AUDITS = 3
_SAMPLES_OF_VARYING_PATHS = 6
_SAMPLES_OF_VARYING_WORK = 32
_NOTABLE_SHARE = 0.01
_SECONDS_PER_SHAPE = 300e-6  # after a count, each shape's work is predicted anew
_VARIES = "the work differs between steps of one batch shape, so the count is an average of sampled steps."


@dataclass
class _Shape:
    samples: int | None
    tokens: int | None
    # By path, and by what was given if anything was: the record without an update, and with one.
    records: dict[object, tuple[Step, Step]] = field(default_factory=dict)


class Estimator:
    def __init__(
        self, models: Models, options: Options, problems: Problems, now: Callable[[], float]
    ) -> None:
        self.appraiser = StepRecords(models, options, problems)
        self.padding = Padding()
        self.counter: StepCounter | None = None
        self.counted_steps = 0
        self.step_seconds = math.inf  # roughly, and on the host
        self.unsure = UnsureSteps()
        self._models = models
        self._halve_causal = options.attention == "causal"
        self._problems = problems
        self._now = now
        self._schedule = Schedule()
        self._strangers = Strangers()
        self._memory = CountedSamples()
        self._memories: dict[
            object, CountedSamples
        ] = {}  # by which layers are trainable, and by the users' formulas
        self._shapes: dict[Signature, _Shape] = {}
        self._records = 0
        self._number = self._next_look = self._next_checkup = 0
        self._first_begun = now()
        self._last_checkup = (0, self._first_begun)
        self._count_next = self._has_more_calls = False
        # Of the open step.
        self._signature: Signature = ()
        self._shape = _Shape(None, None)
        self._given = NOTHING_GIVEN
        self._first_node = 0
        self.detours = thread_offset()  # the training thread's
        self._batch_device: torch.device | None = None
        if name := private.moved(private.NEEDED_TO_COUNT):
            self._stop_counting(f"this torch has no {name}")

    @property
    def flops_are_given(self) -> bool:
        """For every step."""
        return self.appraiser.has_given and not self.appraiser.has_inferred

    @property
    def doubts(self) -> tuple[str, ...]:
        return self.appraiser.doubts + self.unsure.doubts(self._number)

    @property
    def path(self) -> int:
        """The open step's, so far. Setting it carries the step over to another thread's node numbers."""
        return next_node_number() + self.detours.value - self._first_node

    @path.setter
    def path(self, path: int) -> None:
        self._first_node = next_node_number() + self.detours.value - path

    def begin(self, batch: Any, given: Given) -> None:
        if self.counter is not None:  # an interrupt came as the last step ended
            self.abandon()
        self._number += 1
        self._given = given
        self._signature = signature = signature_of(batch)
        shape = self._shapes.get(signature)
        if shape is None or self._number >= self._next_look:
            self._look_closer(batch, shape)
        else:
            self._shape = shape
        self._first_node = next_node_number() + self.detours.value

    def extend(self, batch: Any) -> None:
        """The step calls a model again, and its cost depends on these shapes too."""
        self._has_more_calls = True
        self._signature += signature_of(batch)
        known = self._shapes.get(self._signature)
        self._shape = known or self._remember(_Shape(self._shape.samples, self._shape.tokens))

    def end(self, updated: bool) -> Step:
        path = next_node_number() + self.detours.value - self._first_node
        if self.counter is not None:
            return self._finish_count(self.counter, path, updated)
        key = path if self._given is NOTHING_GIVEN else (path, self._given)
        return (self._shape.records.get(key) or self._recall(path, key))[updated]

    def abandon(self) -> None:
        if self.counter is not None:
            self._count_next, self._next_look = True, 0
            self.counter.stop()
            self.counter = None

    def _look_closer(self, batch: Any, shape: _Shape | None) -> None:
        self._shape = _Shape(None, None)  # in case the batch cannot be read
        if self._number >= self._next_checkup:
            self._check_up(batch)
        self._shape = shape or self._remember(_Shape(*samples_and_tokens(batch)))
        self._next_look = min(self._next_checkup, self._schedule.next_count)
        if self._schedule.can_count and self._should_count(is_new=shape is None):
            self._batch_device = device_of(batch)
            self._start_count()
        elif self._given[2] is not None or not self._schedule.can_count:
            self._next_look = self._next_checkup
        if (
            not self._schedule.can_count and self.appraiser.peaks.device_info is None
        ):  # for given FLOPs, and for the clock
            self.appraiser.take_in(Count(), device_of(batch), flops_are_given=True)

    def _start_count(self) -> None:
        try:
            if not mode_stack.can_change():
                self._count_next, self._next_look = True, 0
                return
            self._count_next = False
            self._schedule.note_first_call(self._signature)
            self.counter = StepCounter(self._halve_causal)
            self.counter.start()
        except Exception as error:
            self.abandon()
            self._stop_counting(f"watching a step failed ({describe(error)})")

    def _stop_counting(self, cause: str) -> None:
        self._schedule.can_count = False
        self._problems.count(f"{cause}, so FLOPs are not counted. Pass flops_per_step.", key="counting")

    def _should_count(self, *, is_new: bool) -> bool:
        if not self.counted_steps:
            return True  # even given FLOPs need a device and a precision
        if self._given[2] is not None or self.appraiser.is_blind:
            return False
        seconds = self._now() - self._first_begun
        if self._number >= self._schedule.next_audit or self._schedule.is_hunting(self._number, seconds):
            return True
        if self._has_more_calls:  # the rest of the signature is still to come
            unknown = self._schedule.wants_first_call(self._signature)
        else:
            unknown = is_new and self._memory.wants_count(self._signature)
        return (unknown or self._count_next) and self._schedule.afford(seconds)

    def _check_up(self, batch: Any) -> None:
        (number, then), now = self._last_checkup, self._now()
        self._last_checkup = self._number, now
        if number:
            self.step_seconds = max(now - then, 1e-9) / (self._number - number)
        else:
            self._models.refresh()
        gap = min(_CHECKUP_STEPS, _CHECKUP_SECONDS / self.step_seconds, self._number)
        self._next_checkup = self._number + max(int(gap), 1)
        self._notice_unfreezing()
        self.padding.sample(batch)

    def _notice_unfreezing(self) -> None:
        trainable = self._models.trainable(), custom.formulas()
        if trainable not in self._memories:
            if len(self._memories) == _MOST_MEMORIES:
                del self._memories[next(iter(self._memories))]
            self._memories[trainable] = CountedSamples()
            self._schedule.start_over()
            self._count_next, self._next_look = True, 0
        # A new memory takes over with its first count. Until then the old one is the best there is.
        if (memory := self._memories[trainable]) is not self._memory and memory:
            self._memory = memory
            self._shapes.clear()

    def _finish_count(self, counter: StepCounter, path: int, updated: bool) -> Step:
        counter.stop()
        if counter.was_interrupted:
            self.abandon()
            return replace(self.appraiser.record(None, False, None, None), updated=updated)
        count = counter.total()
        is_first, varied, varied_unseen = (
            not self.counted_steps,
            self._memory.varies,
            self._memory.varies_unseen,
        )
        self.counted_steps += 1
        self._models.refresh()
        self.appraiser.take_in(count, self._batch_device, flops_are_given=self._given[2] is not None)
        if self._given[2] is None:
            self._memory = self._memories.setdefault(
                (self._models.trainable(), custom.formulas()), CountedSamples()
            )
            self._memory.add(self._signature, path, count.work)
            self.unsure.clear_paths(partial(self._memory.knows, self._signature))
        if self._memory.varies:
            self.appraiser.doubt(_VARIES)
        # Work that autograd does not record can come and go without a change of path.
        may_vary = count.depends_on_data or counter.unrecorded_flops > _NOTABLE_SHARE * count.work.flops
        if self._memory.varies_unseen and not varied_unseen:
            self._schedule.sample(_SAMPLES_OF_VARYING_WORK)
        elif self._memory.varies and not varied:
            self._schedule.sample(_SAMPLES_OF_VARYING_PATHS)
        elif is_first and (may_vary or not self._signature or not self._memory):
            self._schedule.sample(_EARLY_AUDITS)
        cost_seconds = counter.cost_seconds + len(self._shapes) * _SECONDS_PER_SHAPE
        self._schedule.counted(self._number, path, cost_seconds, self.step_seconds)
        self._shapes.clear()
        self._next_look, self.counter = 0, None
        for doing, error in counter.failures:
            self._problems.failed(doing, error)
        step = self._record(count.work, exact=True)
        return replace(step, updated=updated, counting_seconds=max(counter.cost_seconds, 1e-9))

    def _recall(self, path: int, key: object) -> tuple[Step, Step]:
        work, exact, sighting = Work({}), True, None
        if self._given[2] is None:
            sighting = self._look_out_for(path)
            if self._has_more_calls and self._memory.wants_count(self._signature):
                self._count_next, self._next_look = True, 0
            if self._memory:
                work, exact = self._memory.recall(self._signature, path)
        step = self._record(work, exact=exact and not (sighting and sighting.is_recurring))
        records = step, replace(step, updated=True)
        if sighting is not None and step.exact:
            self.unsure.add_path(
                path, self._number if self.detours.last_compile >= self._first_node else None
            )
        if sighting is None or sighting.times > _MOST_SIGHTINGS:
            self._shape.records[key] = records
            self._make_room()
        return records

    def _look_out_for(self, path: int) -> Sighting | None:
        """If no counted step took this path, arrange to count the step in which it is next due."""
        if path not in self._memory.paths:
            self._notice_unfreezing()
        if self._memory.knows(self._signature, path):
            return None
        sighting = self._strangers.see(path, self._number, self.counted_steps)
        if sighting.hides_from_counting:
            self._memory.aliases.add(path)
            self.unsure.clear_paths(path.__eq__)
            return None
        if sighting.streak != 2:  # one more uncounted step will tell whether it hides
            self._schedule.hunt(path, self._number + sighting.gap)
            self._next_look = 0
        return sighting

    def _record(self, work: Work, *, exact: bool) -> Step:
        samples, tokens, flops = self._given
        samples = self._shape.samples if samples is None else samples
        tokens = self._shape.tokens if tokens is None else tokens
        if flops is not None:
            self.appraiser.has_given = True
            return replace(
                self.appraiser.record(self.appraiser.given(flops), True, samples, tokens), flops=flops
            )
        self.appraiser.has_inferred = True
        if self._memory and not self.appraiser.is_blind:
            return self.appraiser.record(work, exact, samples, tokens)
        if (
            self._schedule.can_count
            and not self.appraiser.uncounted
            and not self.appraiser.peaks.several_devices
        ):
            self._problems.warn(
                "no matmul, convolution or attention was seen in a step, so there is no MFU. Run forward and "
                "backward inside the step and on its thread, or pass flops_per_step."
            )
        return self.appraiser.record(None, False, samples, tokens)

    def _remember(self, shape: _Shape) -> _Shape:
        self._make_room()
        self._shapes[self._signature] = shape
        return shape

    def _make_room(self) -> None:
        self._records = (self._records + 1) % _MOST_RECORDS
        if not self._records:
            self._shapes.clear()
