"""Finds the rank whose GPU has its clock held down."""

from statistics import median

from mfu_meter.base.quantities import format_percent
from mfu_meter.hardware.telemetry import HARDWARE, POWER_CAP, THERMAL, Telemetry
from mfu_meter.report.finding import Finding
from mfu_meter.report.job import Job
from mfu_meter.snapshot import Details

CAUSES = {THERMAL: "heat", HARDWARE: "a hardware slowdown", POWER_CAP: "its power cap"}
_ACTIONS = {
    THERMAL: "Have that card's cooling checked, or keep the job off its host. nvidia-smi -q -d TEMPERATURE shows "
    "its limits.",
    HARDWARE: "Have that host's power supply and cooling checked, or keep the job off it.",
    POWER_CAP: "See with nvidia-smi -q -d POWER whether its power limit is below the default, and have it raised.",
}
# The thresholds are judgements, not measurements. docs/commands.md lists them.
_FEWEST_SAMPLES = 2
_FAULT_SHARE = 0.1  # of the samples, for heat and hardware slowdowns, which a healthy card does not have
# A healthy card under load runs at its power cap. So that must cost more of the clock than on the others, or a lot.
_LOSS_BEYOND_OTHERS, _LARGE_LOSS = 0.1, 1 / 3


def throttled(job: Job) -> Finding | None:
    sampled = [
        (rank, rank.telemetry)
        for rank in job.ranks
        if rank.telemetry and rank.telemetry.samples >= _FEWEST_SAMPLES
    ]
    losses = sorted({rank.gpu_uuid: card.clock_loss for rank, card in sampled}.values())
    usual_loss = median(losses[:-1] or losses or [0])  # of the cards but for the worst
    faulty = [(rank, card, reason) for rank, card in sampled if (reason := _fault(card, usual_loss))]
    if not faulty:
        return None
    rank, card, reason = max(faulty, key=lambda each: (each[2] != POWER_CAP, each[1].clock_loss))
    others = len({each.gpu_uuid for each, _, _ in faulty}) - 1
    return _finding(job, rank, card, reason, others)


def _fault(card: Telemetry, usual_loss: float) -> str | None:
    shares = {reason: card.throttled_shares.get(reason, 0) for reason in CAUSES}
    if shares[THERMAL] + shares[HARDWARE] >= _FAULT_SHARE:
        return max((THERMAL, HARDWARE), key=shares.__getitem__)
    is_costly = card.clock_loss >= min(usual_loss + _LOSS_BEYOND_OTHERS, _LARGE_LOSS)
    return POWER_CAP if shares[POWER_CAP] and is_costly else None


def _finding(job: Job, rank: Details, card: Telemetry, reason: str, others: int) -> Finding:
    share = card.throttled_shares[reason]
    more = f" {others:,} more {'is' if others == 1 else 'are'} throttled too." if others else ""
    return Finding(
        "throttled",
        f"The GPU of rank {rank.rank} on {rank.hostname} is throttled",
        f"The clock of {rank.gpu_uuid} was held down by {CAUSES[reason]} for {format_percent(share)} of "
        f"train time.{more}",
        job.busy_share * min(card.clock_loss or share, 1),
        _ACTIONS[reason],
    )
