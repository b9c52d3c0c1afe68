"""The one sentence that says why MFU is what it is."""

from mfu_meter.base.quantities import format_percent
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from mfu_meter.report.rest_of_step import profiles_of
from mfu_meter.report.slow_modules import costliest_module, shares_of

_MOST_OF_THE_STEP = 0.5
_CLEARLY_OVER_ALL = 1.015  # a precision with under 1% of the FLOPs may have no peak, and so no floor
_NOTABLE_EXCESS = 0.1  # of a step's time, above a module's share of the FLOPs
# By the kind of finding. The others are losses of goodput, or are no cause of a step's speed.
_CAUSES = {
    "data_wait": "steps wait for their data",
    "between_steps": "the device idles between steps",
    "straggler": "one rank holds the others up",
    "stalls": "steps stall",
    "recomputation": "checkpointing computes forward twice",
    "optimizer": "the optimizer takes much of each step",
    "outside_model": "much of each step is outside the model",
    "slow_module": "",  # the module's own clause says it
    "uneven_steps": "some steps are far slower than the rest",
    "memory_bound": "this model is bound by memory",
    "launch_bound": "steps are bound by the host, which launches their ops",
    "communication": "ranks wait for communication",
    "copies": "the device waits for copies",
}


def verdict(job: Job) -> str | None:
    """None without an MFU, or with nothing to add to it."""
    mfu, ceiling = job.sums.mfu, job.sums.ceiling_mfu
    if mfu is None:
        return None
    cause = next((_CAUSES[each.kind] for each in findings_of(job) if each.kind in _CAUSES), None)
    worst, module = costliest_module(job), ""
    if worst and worst.share >= _NOTABLE_EXCESS and cause != _CAUSES["straggler"]:
        module = f"`{worst.line.label}` takes {shares_of(worst.line)}"
    reasons = ", and ".join(filter(None, (_bound(job) if cause is None else cause, module)))
    opening = f"MFU is {_rounded(mfu)}"
    if ceiling is not None:
        opening += f"{', above its ceiling of' if mfu > ceiling else ' of a possible'} {_rounded(ceiling)}"
    elif not reasons:
        return None
    sentence = f"{opening}: {reasons}." if reasons else f"{opening}."
    if (ceiling or 0) > _CLEARLY_OVER_ALL:
        sentence += " Over 100% is possible, since causal attention skips half of what MFU counts."
    if (job.floor_share or 0) > 1 and (job.sums.compute_mfu or 0) <= 1:
        sentence += " Steps beat that ceiling, since caches serve bytes that it takes from memory."
    elif cause is None and (job.floor_share or 1) < _MOST_OF_THE_STEP and not profiles_of(job):
        sentence += ' With explain="profile", the report splits the rest further.'
    return sentence


def _bound(job: Job) -> str:
    """What sets the speed of steps in which no loss stands out."""
    floor = job.floor_share
    if floor is None or job.uncounted_ops:
        return ""
    if floor < _MOST_OF_THE_STEP:
        return "neither arithmetic nor memory accounts for most of the step"
    return f"this model is bound by {'memory' if job.has_memory_ceiling else 'arithmetic'}"


def _rounded(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else format_percent(share)
