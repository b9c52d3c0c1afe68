"""Splits the mean step's time by what a change of setting would do to it, so that each fix's gain can be predicted.

The split starts from the roofline and the number of ops, at the rates below, and is scaled to the measured time.
benchmarks/advice.py holds the predictions against what the fixes really save.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mfu_meter.base.breakdown import GRADIENT_SYNC, OUTSIDE, PIPELINE_BUBBLE, UPDATE
from mfu_meter.report.finding import FEWEST_STEPS
from mfu_meter.report.job import Job
from mfu_meter.report.modules import ModuleLine
from mfu_meter.report.slow_modules import has_samples, is_near_floor, share_of, share_of_rows
from mfu_meter.timing.sums import ratio


class _Rates(NamedTuple):
    of_peak: float  # that matmuls reach
    of_bandwidth: float  # that other ops reach
    for_weights: float  # of the bandwidth too. A CPU also repacks them, and pages their gradients in.
    launch_seconds: float  # for Python, autograd and the dispatcher to issue one op


# An H100 gave the first, on a 1B Llama at three batch sizes. The second are those of the benchmark's CPU.
_GPU, _CPU = _Rates(0.69, 0.8, 0.8, 27e-6), _Rates(0.85, 0.6, 0.2, 12e-6)
# Steps are bound by launches if they have this many ops, whose own work leaves the device idle for this share.
_FEWEST_OPS, _IDLE_SHARE = 100, 0.25
# The most that an op then takes on average, by whether the device was seen to keep up with the host. One that does
# so at a slower pace is waited for inside backward.
_SLOWEST_LAUNCH_SECONDS = {True: 200e-6, None: 45e-6, False: 0}
_PASSES_OVER_WEIGHTS = 3  # forward and backward each read them, and backward writes their gradients
_MOST_TIMES_SLOWER = 3  # than these rates. Time beyond that has another cause, and is taken as arithmetic.


@dataclass(frozen=True)
class StepCosts:
    """In seconds."""

    arithmetic: float  # matmuls, convolutions and attention
    elementwise: float  # all other ops, whose time grows with the batch too
    weights: float  # moving them, which takes as long for any batch
    launches: float  # the host's time to issue the ops
    optimizer: float
    rest: float  # outside the model, or waiting for other ranks
    has_host: bool  # which launches while the device works

    @property
    def busy(self) -> float:
        return self.arithmetic + self.elementwise + self.weights + self.optimizer

    @property
    def seconds(self) -> float:
        working = max(self.launches, self.busy) if self.has_host else self.launches + self.busy
        return working + self.rest

    @property
    def is_launch_bound(self) -> bool:
        if self.has_host:
            return self.busy < (1 - _IDLE_SHARE) * self.launches
        return self.launches > self.arithmetic + self.elementwise + self.weights

    def scaled(self, **factors: float) -> StepCosts:
        changes: dict[str, Any] = {name: factor * getattr(self, name) for name, factor in factors.items()}
        return replace(self, **changes)


def costs_of(job: Job) -> StepCosts | None:
    """Its `seconds` are the mean step's. None where too little is known of that step."""
    sums, first, step = job.step_kind.sums, job.first, job.step_seconds
    if sums.timed_steps < FEWEST_STEPS or not step or job.uncounted_ops or not sums.computing_seconds:
        return None
    has_host = not job.is_on_cpu
    rates, ops = _GPU if has_host else _CPU, 0 if first.replays_graphs else first.ops_per_step or 0
    optimizer, rest = (share * step for share in _outside_passes(job))
    passes, memory = max(step - optimizer - rest, 0), sums.memory_seconds / sums.timed_calls
    times = 1 if job.never_trains else _PASSES_OVER_WEIGHTS
    weights = ratio(times * (first.weight_bytes or 0), first.memory_bandwidth or 0) or 0
    if has_host:  # whose matmuls hide the reading of their weights, if they have enough to compute
        weights, memory = min(weights, memory), max(memory - weights, 0)
    elementwise, weights = memory / rates.of_bandwidth, min(weights / rates.for_weights, _with_weights(job))
    work = sums.computing_seconds / sums.timed_calls / rates.of_peak + elementwise + weights
    launches = ops * rates.launch_seconds
    if not has_host:
        scale = min(passes / (work + launches), _MOST_TIMES_SLOWER)
        launches *= scale
        passes -= launches
    elif _waits_for_launches(job, ops, passes, work):
        scale, launches, passes = 1, passes + optimizer, work
    else:
        scale, launches = min(passes / work, _MOST_TIMES_SLOWER), min(launches, passes + optimizer)
    weights *= scale
    elementwise = max(elementwise * scale, min(_elementwise_share(job) * step, passes - weights))
    return StepCosts(
        passes - elementwise - weights, elementwise, weights, launches, optimizer, rest, has_host
    )


def _waits_for_launches(job: Job, ops: int, passes: float, work: float) -> bool:
    is_quick = ops >= _FEWEST_OPS and passes <= ops * _SLOWEST_LAUNCH_SECONDS[job.first.keeps_up_with_host]
    return is_quick and work < (1 - _IDLE_SHARE) * passes and job.gpus.may_idle_for(1 - work / passes)


def _has_module_times(job: Job) -> bool:
    return has_samples(job) and any(line.is_module and line.time_share for line in job.module_lines)


def _may_have_weights(line: ModuleLine) -> bool:
    return line.has_flops or "Embedding" in line.row.kind


def _with_weights(job: Job) -> float:
    """The seconds of the modules that can have large weights."""
    lines = filter(_may_have_weights, job.module_lines)
    return sum(line.row.seconds or 0 for line in lines) if _has_module_times(job) else math.inf


def _elementwise_share(job: Job) -> float:
    """Of a step, as measured in the modules that only move memory. The others may hold more such ops."""
    lines = (line for line in job.module_lines if line.is_module and not _may_have_weights(line))
    return sum(share_of(job, line) for line in lines if is_near_floor(line)) if _has_module_times(job) else 0


def _outside_passes(job: Job) -> tuple[float, float]:
    """Shares of a step: the optimizer's, and what else is in no module."""
    if not _has_module_times(job):
        return job.optimizer_share, job.pipeline_bubble or 0
    # A loss or a matmul that runs in no module is part of the passes.
    floor = sum(row.floor_seconds or 0 for row in job.module_rows if row.key == OUTSIDE) / (
        job.step_seconds or 1
    )
    outside = max(share_of_rows(job, OUTSIDE) - _MOST_TIMES_SLOWER * floor, 0)
    return share_of_rows(job, UPDATE), outside + share_of_rows(job, GRADIENT_SYNC, PIPELINE_BUBBLE)
