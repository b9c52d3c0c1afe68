"""What a GPU says of itself: one sample, and the figures that a process's samples add up to. It imports no torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

# Why the clock is held down.
THERMAL, HARDWARE, POWER_CAP, NOT_THROTTLED = "thermal", "hardware_slowdown", "power_cap", "none"
# The card updates its energy counter only now and then, so a ratio over a shorter time can be far off.
_SHORTEST_SECONDS = 1
_PURE_SHARE = 0.98  # of an interval that must be train time, for its activity to be held against MFU


class Sample(NamedTuple):
    """What the card could not say is None."""

    joules: float | None = None  # since the driver was loaded
    utilization: float | None = None
    memory_bytes: float | None = None
    total_memory_bytes: float | None = None
    throttle_reason: str | None = None
    clock_share: float | None = None  # of the multiprocessors' highest clock
    clock_ratio: float | None = None  # to the clock that the datasheet's peak is for
    tensor_share: float | None = (
        None  # of the time since the last sample, in which the tensor pipes were busy
    )

    @property
    def tensor_utilization(self) -> float | None:
        return (
            None
            if self.tensor_share is None or self.clock_ratio is None
            else self.tensor_share * self.clock_ratio
        )


class LoopProgress(NamedTuple):
    """Where the process stands as a sample is taken."""

    tokens: float = 0
    generated_tokens: float = 0
    has_begun: bool = True  # a step or a call has been booked
    trains: bool = True  # until it does, `tokens` are the prompts of its calls
    is_train_time: bool = True  # and so not in `eval`, `checkpoint` or a user's phase, nor compiling
    paused_seconds: float = 0  # in those so far
    calls: int = 0  # and steps, that have ended


@dataclass(frozen=True)
class Telemetry:
    """Of the whole card, since this process's first step. What is unknown is None."""

    latest_utilization: float | None = None
    latest_throttle_reason: str | None = None
    memory_bytes: float | None = None
    peak_memory_bytes: float | None = None
    total_memory_bytes: float | None = None
    joules: float | None = None
    watts: float | None = None
    # This process's tokens and the card's energy, over one and the same stretch of time.
    tokens: float = 0
    generated_tokens: float = 0
    token_joules: float | None = None
    # Of the samples in train time, which is the time that MFU covers.
    samples: int = 0
    utilization: float | None = None
    throttled_shares: dict[str, float] = field(default_factory=dict)  # by reason
    clock_loss: float = 0  # the mean share of its highest clock that throttling took away
    clock_ratio: float | None = None
    tensor_utilization: float | None = None
    latest_clock_ratio: float | None = None
    latest_tensor_utilization: float | None = None


def shows_unseen_work(tensor_utilization: float | None, hfu: float | None) -> bool:
    """On an H100, right counts gave ratios from 0.93 to 1.24, and 2.8 at an HFU of 0.7%. One a third low gave 1.68."""
    return (
        tensor_utilization is not None and hfu is not None and tensor_utilization > max(1.5 * hfu, hfu + 0.03)
    )


class _Mean:
    """Over time. As in MFU, time counts only once a step has followed it."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._sum = self._seconds = 0.0

    def add(self, value: float | None, seconds: float) -> None:
        if value is not None:
            self._sum += value * seconds
            self._seconds += seconds

    def settle(self) -> None:
        self.value = self._sum / self._seconds if self._seconds else None


class _Point(NamedTuple):
    at: float
    joules: float
    work: LoopProgress


class Tally:
    """Adds up samples. One thread uses it."""

    def __init__(self) -> None:
        self._latest: Sample | None = None
        self._peak_memory_bytes = 0.0
        self._first: _Point | None = None
        self._last: _Point | None = None
        self._tokens_from: _Point | None = None
        self._tokens_to: _Point | None = None
        self._energy_was_reset = False
        self._samples = self._utilization_samples = 0
        self._utilization_sum = self._clock_loss_sum = 0.0
        self._reasons: Counter[str] = Counter()
        self._before: tuple[float, LoopProgress] | None = None  # the last sample's time and progress
        self._clock, self._tensor = _Mean(), _Mean()

    def add(self, at: float, sample: Sample, work: LoopProgress, *, is_last: bool = False) -> None:
        # The first sample looks back on the first step, which MFU leaves out too.
        if self._latest is not None and work.is_train_time:
            self._add_to_means(sample)
        if sample.joules is not None:
            self._add_energy(_Point(at, sample.joules, work), is_last)
        if self._before is not None:
            self._add_interval(at - self._before[0], sample, self._before[1], work)
        self._latest, self._before = sample, (at, work)
        self._peak_memory_bytes = max(self._peak_memory_bytes, sample.memory_bytes or 0)

    def figures(self) -> Telemetry | None:
        latest = self._latest
        if latest is None or latest == Sample():
            return None
        has_energy = latest.joules is not None and not self._energy_was_reset
        first, last = (self._first, self._last) if has_energy else (None, None)
        joules = last.joules - first.joules if first and last else None
        seconds = last.at - first.at if first and last else 0
        tokens, generated_tokens, token_joules = self._tokens_and_joules() if has_energy else (0, 0, None)
        has_utilization = latest.utilization is not None and self._utilization_samples
        return Telemetry(
            latest_utilization=latest.utilization,
            latest_throttle_reason=latest.throttle_reason,
            memory_bytes=latest.memory_bytes,
            peak_memory_bytes=self._peak_memory_bytes or None,
            total_memory_bytes=latest.total_memory_bytes,
            joules=joules or None,  # no card runs on nothing, so its counter has not moved yet
            watts=joules / seconds if joules and seconds >= _SHORTEST_SECONDS else None,
            tokens=tokens,
            generated_tokens=generated_tokens,
            token_joules=token_joules,
            samples=self._samples,
            utilization=self._utilization_sum / self._utilization_samples if has_utilization else None,
            throttled_shares={reason: times / self._samples for reason, times in self._reasons.items()},
            clock_loss=self._clock_loss_sum / max(self._samples, 1),
            clock_ratio=self._clock.value,
            tensor_utilization=self._tensor.value,
            latest_clock_ratio=latest.clock_ratio,
            latest_tensor_utilization=latest.tensor_utilization,
        )

    def _add_interval(self, seconds: float, sample: Sample, before: LoopProgress, now: LoopProgress) -> None:
        """The clock is that of one moment, and the tensor pipes' activity is of the whole interval."""
        train_seconds = max(seconds - abs(now.paused_seconds - before.paused_seconds), 0)
        if now.is_train_time:
            self._clock.add(sample.clock_ratio, train_seconds)
        if train_seconds >= _PURE_SHARE * seconds:
            self._tensor.add(sample.tensor_utilization, seconds)
        if now.calls > before.calls:
            self._clock.settle()
            self._tensor.settle()

    def _add_to_means(self, sample: Sample) -> None:
        self._samples += 1
        if sample.utilization is not None:
            self._utilization_samples += 1
            self._utilization_sum += sample.utilization
        if sample.throttle_reason is not None and sample.throttle_reason != NOT_THROTTLED:
            self._reasons[sample.throttle_reason] += 1
            # Without a clock to go by, all of it: the loss only ever serves as an upper bound.
            self._clock_loss_sum += max(1 - (sample.clock_share or 0), 0)

    def _add_energy(self, point: _Point, is_last: bool) -> None:
        self._energy_was_reset |= self._last is not None and point.joules < self._last.joules
        self._first, self._last = self._first or point, point
        if self._tokens_to is None:
            if point.work.has_begun:  # or the first step's tokens would count without its energy
                self._tokens_from = self._tokens_to = point
            return
        # Tokens are booked as a step ends, so the energy of a step that is under way waits for them.
        before, now = self._tokens_to.work, point.work
        if is_last or (now.tokens, now.generated_tokens) != (before.tokens, before.generated_tokens):
            self._tokens_to = point

    def _tokens_and_joules(self) -> tuple[float, float, float | None]:
        start, end = self._tokens_from, self._tokens_to
        if start is None or end is None or end.at - start.at < _SHORTEST_SECONDS:
            return 0, 0, None
        earlier_tokens = start.work.tokens if start.work.trains == end.work.trains else 0
        return (
            max(end.work.tokens - earlier_tokens, 0),
            max(end.work.generated_tokens - start.work.generated_tokens, 0),
            end.joules - start.joules or None,
        )
