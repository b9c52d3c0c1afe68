"""Splits the waterfall's `rest of the step` into parts that add up to it."""

from statistics import mean
from typing import NamedTuple

from mfu_meter.base.breakdown import Profile
from mfu_meter.report.clock import clock_share
from mfu_meter.report.job import Job, Part
from mfu_meter.timing.step import ROLLOUT_WAIT

_UNEXPLAINED = "unexplained", "unexplained"


class Profiled(NamedTuple):
    """What the ranks' profiles show, as shares of a step's time when no profiler runs."""

    communication: float  # exposed, as are the copies
    copies: float
    idle: float


def profiles_of(job: Job) -> list[Profile]:
    return [rank.profile for rank in job.ranks if rank.profile is not None and rank.profile.steps]


def profiled_shares(job: Job) -> Profiled | None:
    """A profiler slows the host and not the device. So its kernel times are used, and idle is what they leave."""
    profiles, step_seconds = profiles_of(job), job.step_seconds
    if not profiles or not step_seconds:
        return None
    communication = mean(each.exposed_communication_seconds / each.steps for each in profiles)
    copies = mean(each.exposed_copy_seconds / each.steps for each in profiles)
    busy = communication + copies + mean(each.compute_seconds / each.steps for each in profiles)
    whole = max(step_seconds, busy)
    return Profiled(communication / whole, copies / whole, 1 - busy / whole)


def parts_of_rest(job: Job) -> list[Part]:
    """None is below zero. It is empty where there is nothing to split it by."""
    rest = next((part.share for part in job.waterfall if part.cause == "rest_of_step"), 0)
    causes = _causes(job)
    if rest <= 0 or not causes:
        return []
    # With a profile and a floor, what is left of the steps is time in kernels that neither accounts for.
    is_known = profiled_shares(job) is not None and job.step_kind.memory_share is not None
    unprofiled = [kind for kind in job.computing if kind is not job.step_kind]
    if is_known and unprofiled:
        beyond = (kind.share * (1 - (kind.floor_share or kind.sums.compute_mfu or 0)) for kind in unprofiled)
        causes.append((*_UNEXPLAINED, sum(max(share, 0) for share in beyond)))
    parts = []
    for cause, label, share in causes:
        parts.append(job.part_of_steps(cause, label, min(share, rest)))
        rest -= parts[-1].share
    last = ("below_roofline", "below the roofline") if is_known else _UNEXPLAINED
    return [*sorted(parts, key=lambda part: part.cause != "memory_traffic"), job.part_of_steps(*last, rest)]


def _causes(job: Job) -> list[tuple[str, str, float]]:
    """Each one's name, label and share of wall time. Memory comes after what was measured: caches can make it less."""
    causes, steps = [], job.step_kind.share
    if ROLLOUT_WAIT in job.kinds:
        causes.append((ROLLOUT_WAIT, "waiting in rollouts", job.kinds[ROLLOUT_WAIT].share))
    if bubble := job.pipeline_bubble or 0:
        causes.append(("pipeline_bubble", "pipeline bubble", steps * bubble))
    if (profiled := profiled_shares(job)) is not None:
        label = "idle device" if profiles_of(job)[0].has_device else "between ops"
        idle = profiled.idle * (1 - job.optimizer_share)  # the optimizer has its own row
        # A profile shows a bubble as a kernel that is receiving, or else as an idle device.
        communication, idle = (
            profiled.communication - bubble,
            max(idle - max(bubble - profiled.communication, 0), 0),
        )
        causes += [
            ("exposed_communication", "communication", steps * max(communication, 0)),
            ("exposed_copies", "copies", steps * profiled.copies),
            ("idle_device", label, steps * idle),
        ]
    if lowered := clock_share(job):
        causes.append(("clock", "lowered clock", lowered))
    memory = [kind.share * share for kind in job.kinds.values() if (share := kind.memory_share) is not None]
    if memory:
        causes.append(("memory_traffic", "memory traffic", sum(memory)))
    return causes
