"""The findings from what GPUs say of themselves: a clock that is held down, and work that was not counted."""

from collections import Counter
from statistics import median

from mfu_meter.base.quantities import format_percent
from mfu_meter.hardware.table import find_card
from mfu_meter.hardware.telemetry import HARDWARE, POWER_CAP, THERMAL, Telemetry, shows_unseen_work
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
# The thresholds are judgements, not measurements.
_FEWEST_SAMPLES = 2
_FAULT_SHARE = 0.1  # of the samples, for heat and hardware slowdowns, which a healthy card does not have
# A healthy card under load runs at its power cap. So that must cost more of the clock than on the others, or a lot.
_LOSS_BEYOND_OTHERS, _LARGE_LOSS = 0.1, 1 / 3
_FULL_LOAD = 0.75  # of the peak at its clock. A healthy H100 at 92% lost 36% of its top clock.


def throttled(job: Job) -> Finding | None:
    sampled = [
        (rank, rank.telemetry)
        for rank in job.ranks
        if rank.telemetry and rank.telemetry.samples >= _FEWEST_SAMPLES
    ]
    losses = sorted({rank.gpu_uuid: card.clock_loss for rank, card in sampled}.values())
    usual_loss = median(losses[:-1] or losses or [0])  # of the cards but for the worst
    faulty = [
        (rank, card, reason)
        for rank, card in sampled
        if (reason := _fault(card, usual_loss, rank.reading.sums.hfu))
    ]
    if not faulty:
        return None
    rank, card, reason = max(faulty, key=lambda each: (each[2] != POWER_CAP, each[1].clock_loss))
    others = len({each.gpu_uuid for each, _, _ in faulty}) - 1
    return _finding(job, rank, card, reason, others)


def unseen_work(job: Job) -> Finding | None:
    """Ranks that share a card each see all of its work."""
    on_card = Counter(rank.gpu_uuid for rank in job.ranks)
    gaps = [
        (card.tensor_utilization or 0, hfu * on_card[rank.gpu_uuid], rank)
        for rank in job.ranks
        if (card := rank.telemetry) and (hfu := _hfu_by_datasheet(rank))
        if (rank.has_counted_again or rank.flops_are_given)
        and shows_unseen_work(card.tensor_utilization, hfu * on_card[rank.gpu_uuid])
    ]
    if not gaps:
        return None
    busy, hfu, rank = max(gaps, key=lambda gap: gap[0] - gap[1])
    where = f" of rank {rank.rank}" if rank.world_size > 1 else ""
    counted = "the FLOPs that were given" if rank.flops_are_given else "the count, which was taken again,"
    return Finding(
        "unseen_work",
        "The card does more work than is counted",
        f"The tensor pipes{where} ran at {format_percent(busy)} of peak, and {counted} would need "
        f"{format_percent(hfu)}. So MFU may be too low.",
        0,
        "Look for work that the meter cannot see (raw kernels, other threads), for another process in nvidia-smi, "
        "and for shapes that fill tiles badly, such as sizes that are no multiple of 64.",
    )


def _hfu_by_datasheet(rank: Details) -> float | None:
    """Against a peak that was given or measured, HFU does not compare with what the card says."""
    sums, card = rank.reading.sums, find_card(rank.device or "")
    if rank.peak_source == "datasheet" or not sums.hfu:
        return sums.hfu
    peak = card.peaks.get(rank.precision or "") if card else None
    return peak and sums.hfu * (sums.peak_flops or 0) / peak


def _fault(card: Telemetry, usual_loss: float, hfu: float | None) -> str | None:
    shares = {reason: card.throttled_shares.get(reason, 0) for reason in CAUSES}
    if shares[THERMAL] + shares[HARDWARE] >= _FAULT_SHARE:
        return max((THERMAL, HARDWARE), key=shares.__getitem__)
    is_loaded = (card.tensor_utilization or hfu or 0) >= _FULL_LOAD * (card.clock_ratio or 1)
    is_costly = card.clock_loss >= min(
        usual_loss + _LOSS_BEYOND_OTHERS, 1.5 * _LARGE_LOSS if is_loaded else _LARGE_LOSS
    )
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
