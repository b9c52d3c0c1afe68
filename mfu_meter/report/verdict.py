"""The one sentence that says why MFU is what it is."""

from mfu_meter.base.quantities import format_percent
from mfu_meter.report.clock import possible_mfu
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from mfu_meter.report.kinds import Kind
from mfu_meter.report.rest_of_step import profiles_of
from mfu_meter.report.slow_modules import costliest_module, shares_of
from mfu_meter.timing import phases
from mfu_meter.timing.sums import ratio

_MOST_OF_THE_STEP = 0.5
_CLEARLY_OVER_ALL = 1.015  # a precision with under 1% of the FLOPs may have no peak, and so no floor
_NOTABLE_EXCESS = 0.1  # of a step's time, above a module's share of the FLOPs
# By the kind of finding. The others are losses of goodput, or are no cause of a step's speed.
_CAUSES = {
    "data_wait": "steps wait for their data",
    "between_steps": "much of the time passes between steps",
    "straggler": "one rank holds the others up",
    "uneven_ranks": "ranks wait for whichever has the most work",
    "garbage_collection": "steps wait for Python's garbage collector",
    "hang": "the job has hung",
    "throttled": "a GPU's clock is held down",
    "slow_stage": "one stage holds the pipeline up",
    "pipeline_bubble": "the pipeline's stages wait for each other",
    "stalls": "steps stall",
    "decode_memory_bound": "decode is bound by memory at a small batch",
    "decode_launch_bound": "decode is far from the limits of both memory and arithmetic",
    "longest_sequence": "each batch waits for its longest sequence",
    "rollout_wait": "much of each rollout is outside the model",
}
_CAUSES_IN_TRAINING = {
    "recomputation": "checkpointing computes forward twice",
    "optimizer": "the optimizer takes much of each step",
    "outside_model": "much of each step is outside the model",
    "slow_module": "",  # the module's own clause says it
    "uneven_steps": "some steps are far slower than the rest",
    "memory_bound": "this model is bound by memory",
    "eager": "ops that only move memory take much of each step",
    "batch_size": "the batch is too small",
    "launch_bound": "steps are bound by the host, which launches their ops",
    "communication": "ranks wait for communication",
    "copies": "the device waits for copies",
}


def verdict(job: Job) -> str | None:
    """None without an MFU, or with nothing to add to it."""
    mfu, ceiling = job.sums.mfu, possible_mfu(job)
    if mfu is None:
        return None
    causes = _CAUSES | _CAUSES_IN_TRAINING
    # Fusing is advised for a small gain too, which is no reason for the MFU.
    large = (
        each
        for each in findings_of(job)
        if each.kind != "optimizer" or job.steady_share(each.gain) >= _NOTABLE_EXCESS
    )
    found = next((each.kind for each in large if each.kind in causes), None)
    largest = max(job.kinds.values(), key=lambda kind: kind.share, default=job.step_kind)
    cause = _bound(job, largest) if found is None else causes[found]
    worst, module = costliest_module(job), ""
    if (
        worst
        and worst.share * _fraction(job, job.step_kind) >= _NOTABLE_EXCESS
        and found not in ("straggler", "uneven_ranks")
    ):
        module = f"`{worst.line.label}` takes {shares_of(worst.line)}"
    if job.trains_and_more and cause and found in _CAUSES_IN_TRAINING:
        cause = f"in training, {cause}"
    elif job.trains_and_more and module:
        module = f"in training, {module}"
    reasons = ", and ".join(filter(None, (cause, module)))
    opening = f"MFU is {_rounded(mfu)}"
    if ceiling is not None:
        opening += f"{', above its ceiling of' if mfu > ceiling else ' of a possible'} {_rounded(ceiling)}"
    elif not reasons:
        return None
    sentence = f"{opening}: {reasons}." if reasons else f"{opening}."
    if ceiling is not None and ceiling < (job.ceiling_mfu or 0) / _CLEARLY_OVER_ALL:
        sentence += " What is possible allows for the clock that this card holds under load."
    if (ceiling or 0) > _CLEARLY_OVER_ALL:
        sentence += " Over 100% is possible, since causal attention skips half of what MFU counts."
    floor, can_profile = largest.floor_share, largest is job.step_kind
    is_above = ceiling is not None and (mfu > ceiling or len(job.kinds) > 1)
    if is_above and (floor or 0) > 1 and (largest.sums.compute_mfu or 0) <= 1:
        beating = f"In {largest.label}, the work beats its" if len(job.kinds) > 1 else "Steps beat that"
        sentence += f" {beating} ceiling, since caches serve bytes that it takes from memory."
    elif found is None and can_profile and (floor or 1) < _MOST_OF_THE_STEP and not profiles_of(job):
        sentence += ' With explain="profile", the report splits the rest further.'
    return sentence


def _bound(job: Job, kind: Kind) -> str:
    """What sets the speed of the kind of work that takes the most time, where no loss stands out."""
    floor = None if job.uncounted_ops else kind.floor_share
    limit = "memory" if kind.has_memory_ceiling else "arithmetic"
    if len(job.kinds) > 1:
        time = f"{_rounded(_fraction(job, kind))} of the steps' time is {kind.label}"
        if floor is None:
            return time
        return f"{time}, bound by {'neither arithmetic nor memory' if floor < _MOST_OF_THE_STEP else limit}"
    if floor is None:
        return ""
    if floor < _MOST_OF_THE_STEP:
        return "neither arithmetic nor memory accounts for most of the step"
    return f"this model is bound by {limit}"


def _fraction(job: Job, kind: Kind) -> float:
    """Of the phase `step`."""
    return (ratio(kind.share, job.share(phases.STEP)) or 0) if job.has_rollouts else 1


def _rounded(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else format_percent(share)
