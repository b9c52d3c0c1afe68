"""The running sums of many steps, and the rates that follow from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mfu_meter.timing.phases import STEP_PARTS
from mfu_meter.timing.step import ROLLOUT_WAIT, Step

# This share of a run's steps or FLOPs may be estimated or unknown without making its count inexact.
NEGLIGIBLE_SHARE = 0.001


@dataclass
class Sums:
    """A timed step is one whose time can be trusted: not the first, and neither counted nor compiled.

    A rollout's calls and waits add to all that is said of steps below, but for `steps`, `samples` and `tokens`,
    and their timed parts.
    """

    # Every step.
    steps: int = 0
    optimizer_steps: int = 0
    samples: float | None = None
    tokens: float | None = None
    model_flops: float | None = None
    recomputed_flops: float = 0
    checkpointed_flops: float = 0
    estimated_flops: float = 0  # that no count vouches for. It is filled in as the sums are read.
    ideal_seconds: float = 0  # what the FLOPs would have taken at peak
    peakless_flops: float = 0  # whose peak is not known
    unknown_steps: int = 0  # whose FLOPs are not known
    bytes_moved: float | None = None
    total_floor_seconds: float = 0  # the least time that the ops could have taken
    calls: int = 0  # steps and a rollout's calls; for `rollout_wait`, rollouts
    call_tokens: float | None = None  # the tokens that went through them
    booked_seconds: float = 0  # their share of the phase `step`
    generated_tokens: float | None = None
    assumed_tokens: float = 0  # those of the above from a hand-written loop, where no sequence's end shows
    idle_slots: float = 0  # places in a generated batch that only padded a sequence that had ended
    # Timed steps.
    timed_calls: int = 0
    timed_call_tokens: float = 0
    timed_steps: int = 0
    timed_seconds: float = 0  # train time: the steps, and the waits before them
    timed_step_seconds: float = 0  # the steps alone
    timed_tokens: float = 0
    timed_samples: float | None = None
    # Timed steps whose FLOPs are known.
    known_flops: float = 0
    known_seconds: float = 0
    # Timed steps whose peak is known too.
    rated_flops: float = 0
    rated_recomputed_flops: float = 0
    rated_seconds: float = 0
    rated_step_seconds: float = 0
    rated_ideal_seconds: float = 0
    capacity_flops: float = 0  # train time x peak
    bf16_ideal_seconds: float = 0
    bf16_capacity_flops: float = 0
    # Timed steps whose floor is known too. `Traffic` explains the last three.
    bounded_seconds: float = 0  # train time
    bounded_step_seconds: float = 0
    bounded_ideal_seconds: float = 0
    floor_seconds: float = 0
    memory_seconds: float = 0
    streaming_seconds: float = 0
    # Timed steps that were split into parts.
    split_steps: int = 0
    split_seconds: float = 0
    # It is replaced and never changed, so that copies can share it.
    part_seconds: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(STEP_PARTS, 0))

    def add(self, step: Step, times: int, timed: int, train_seconds: float, step_seconds: float) -> None:
        """Add `times` equal steps. The seconds are the total of the `timed` ones among them."""
        self.calls += times * step.calls
        self.timed_calls += timed * step.calls
        self.timed_seconds += train_seconds
        self.timed_step_seconds += step_seconds
        if step.is_step:
            self.add_steps(times, timed, step.samples, step.tokens)
            self.optimizer_steps += times * step.updated
        if step.tokens is not None:
            self.call_tokens = (self.call_tokens or 0) + times * step.tokens
            self.timed_call_tokens += timed * step.tokens
        if step.assumed_tokens:
            self.add_generated(times * step.assumed_tokens, 0)
            self.assumed_tokens += times * step.assumed_tokens
        if step.flops is None:
            self.unknown_steps += 0 if step.kind == ROLLOUT_WAIT else times
            return
        self.model_flops = (self.model_flops or 0) + times * step.flops
        self.recomputed_flops += times * step.work.recomputed_flops
        self.checkpointed_flops += times * step.work.checkpointed_flops
        if step.traffic is not None:
            self.bytes_moved = (self.bytes_moved or 0) + times * step.traffic.bytes_moved
            self.total_floor_seconds += times * step.traffic.floor_seconds
        self.known_flops += timed * step.flops
        self.known_seconds += train_seconds
        if step.peak_flops is None:
            self.peakless_flops += times * step.flops
            return
        self.ideal_seconds += times * step.flops / step.peak_flops
        self.rated_flops += timed * step.flops
        self.rated_recomputed_flops += timed * step.work.recomputed_flops
        self.rated_seconds += train_seconds
        self.rated_step_seconds += step_seconds
        self.rated_ideal_seconds += timed * step.flops / step.peak_flops
        self.capacity_flops += train_seconds * step.peak_flops
        if step.bf16_peak_flops is not None:
            self.bf16_ideal_seconds += timed * step.flops / step.bf16_peak_flops
            self.bf16_capacity_flops += train_seconds * step.bf16_peak_flops
        if step.traffic is not None and (step.traffic.floor_seconds or step.kind == ROLLOUT_WAIT):
            self.bounded_seconds += train_seconds
            self.bounded_step_seconds += step_seconds
            self.bounded_ideal_seconds += timed * step.flops / step.peak_flops
            self.floor_seconds += timed * step.traffic.floor_seconds
            self.memory_seconds += timed * step.traffic.memory_seconds
            self.streaming_seconds += timed * step.traffic.streaming_seconds

    def add_steps(self, times: int, timed: int, samples: float | None, tokens: float | None) -> None:
        """Only their number, and what each one's batch held."""
        self.steps += times
        self.timed_steps += timed
        if samples is not None:
            self.samples = (self.samples or 0) + times * samples
            self.timed_samples = (self.timed_samples or 0) + timed * samples
        if tokens is not None:
            self.tokens = (self.tokens or 0) + times * tokens
            self.timed_tokens += timed * tokens

    def add_generated(self, tokens: float, idle_slots: float) -> None:
        self.generated_tokens = (self.generated_tokens or 0) + tokens
        self.idle_slots += idle_slots

    def add_split(self, seconds: float, part_seconds: Mapping[str, float]) -> None:
        """Add the parts of one step that took `seconds` in all."""
        self.split_steps += 1
        self.split_seconds += seconds
        self.part_seconds = _merged(self.part_seconds, part_seconds, 1)

    def copy(self) -> Sums:
        return Sums(*vars(self).values())

    def plus(self, other: Sums, times: int = 1) -> Sums:
        # The last field is `part_seconds`.
        *numbers, _ = zip(vars(self).values(), vars(other).values(), strict=True)
        added: list[Any] = [
            mine if theirs is None else (mine or 0) + times * theirs for mine, theirs in numbers
        ]
        added.append(_merged(self.part_seconds, other.part_seconds, times))
        return Sums(*added)

    @property
    def is_mostly_unknown(self) -> bool:
        """By number or by time. Then the steps that are known, such as a warm-up's, do not speak for the run."""
        is_most_time = self.unknown_steps > 0 and self.known_seconds < self.timed_seconds / 2
        return is_most_time or self.unknown_steps > self.calls / 2

    @property
    def mfu(self) -> float | None:
        return None if self.is_mostly_unknown else ratio(self.rated_ideal_seconds, self.rated_seconds)

    @property
    def compute_mfu(self) -> float | None:
        return None if self.is_mostly_unknown else ratio(self.rated_ideal_seconds, self.rated_step_seconds)

    @property
    def bf16_mfu(self) -> float | None:
        is_known = self.bf16_capacity_flops and not self.is_mostly_unknown
        return ratio(self.bf16_ideal_seconds, self.rated_seconds) if is_known else None

    @property
    def hfu(self) -> float | None:
        return self.mfu and self.mfu * (1 + self.rated_recomputed_flops / self.rated_flops)

    @property
    def ceiling_mfu(self) -> float | None:
        """Of the same steps as `mfu`. It needs no clock, so until a step is timed it is of the others."""
        if self.timed_calls:
            return ratio(self.bounded_ideal_seconds, self.floor_seconds)
        return ratio(self.ideal_seconds, self.total_floor_seconds)

    @property
    def computing_seconds(self) -> float:
        """The part of the floor that is arithmetic. Without the bound, it would hold the optimizer's traffic too."""
        with_recomputed = 1 + (ratio(self.rated_recomputed_flops, self.rated_flops) or 0)
        return min(self.floor_seconds - self.memory_seconds, self.bounded_ideal_seconds * with_recomputed)

    @property
    def mbu(self) -> float | None:
        return ratio(self.streaming_seconds, self.bounded_seconds)

    @property
    def compute_mbu(self) -> float | None:
        return ratio(self.streaming_seconds, self.bounded_step_seconds)

    @property
    def flops_per_second(self) -> float | None:
        return None if self.is_mostly_unknown else ratio(self.known_flops, self.known_seconds)

    @property
    def tokens_per_second(self) -> float | None:
        return None if self.tokens is None else ratio(self.timed_tokens, self.timed_seconds)

    @property
    def samples_per_second(self) -> float | None:
        is_known = self.samples is not None and self.timed_samples is not None
        return ratio(self.timed_samples or 0, self.timed_seconds) if is_known else None

    @property
    def peak_flops(self) -> float | None:
        return ratio((self.model_flops or 0) - self.peakless_flops, self.ideal_seconds)


def _merged(mine: Mapping[str, float], theirs: Mapping[str, float], times: int) -> dict[str, float]:
    merged = dict(mine)
    for name, amount in theirs.items():
        merged[name] = merged.get(name, 0) + times * amount
    return merged


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None
