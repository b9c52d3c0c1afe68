"""Splits the waterfall's `rest of the step` into parts that add up to it."""

from statistics import mean
from typing import NamedTuple

from mfu_meter.base.breakdown import Profile
from mfu_meter.report.job import Job, Part
from mfu_meter.timing import phases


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
    steps, memory, profiled = job.share(phases.STEP), job.memory_share, profiled_shares(job)
    if rest <= 0 or (memory is None and profiled is None):
        return []
    causes = []
    if profiled is not None:
        idle = "idle device" if profiles_of(job)[0].has_device else "between ops"
        causes += [
            ("exposed_communication", "communication", profiled.communication),
            ("exposed_copies", "copies", profiled.copies),
            ("idle_device", idle, profiled.idle * (1 - job.optimizer_share)),  # the optimizer has its own row
        ]
    if memory is not None:  # after what was measured, since caches can make it less
        causes.append(("memory_traffic", "memory traffic", memory))
    parts = []
    for cause, label, share in causes:
        parts.append(job.part_of_steps(cause, label, min(steps * share, rest)))
        rest -= parts[-1].share
    # With a profile and a floor, what is left is time in kernels that neither compute nor memory accounts for.
    is_known = profiled is not None and memory is not None
    last = ("below_roofline", "below the roofline") if is_known else ("unexplained", "unexplained")
    return [*sorted(parts, key=lambda part: part.cause != "memory_traffic"), job.part_of_steps(*last, rest)]
