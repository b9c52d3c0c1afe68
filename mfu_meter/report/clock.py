"""What a GPU's clock takes from the datasheet's peak, which is for a clock that a loaded card may not hold."""

from mfu_meter.hardware.table import find_card
from mfu_meter.report.job import Job

# A card with light work runs fast, and shows nothing of what its power cap would do to a perfect job. So this has
# the clock ratio under a large bf16 matmul, where that has been measured. docs/h100.md has the run.
_CLOCK_RATIO_UNDER_LOAD = {"H100 SXM": 1372 / 1830}


def clock_share(job: Job) -> float:
    """Of wall time: by how much longer the arithmetic took than at the datasheet's clock."""
    ratio = job.gpus.clock_ratio
    if not ratio or ratio >= 1 or job.first.peak_source != "datasheet":
        return 0
    return job.share_at_peak * (1 / ratio - 1)


def possible_mfu(job: Job) -> float | None:
    """The ceiling, with the arithmetic at a clock that this card can sustain."""
    ceiling, sums = job.ceiling_mfu, job.sums
    if ceiling is None or job.first.peak_source != "datasheet" or not sums.floor_seconds:
        return ceiling
    computing = sums.computing_seconds / sums.floor_seconds

    def at(ratio: float) -> float:
        return ceiling / (1 + computing * (1 / ratio - 1))

    card, seen = find_card(job.first.device or ""), min(job.gpus.clock_ratio or 1, 1)
    loaded = min(_CLOCK_RATIO_UNDER_LOAD.get(card.name if card else "", 1), seen)
    # A job that has passed a figure shows that this card can do more.
    return next((at(ratio) for ratio in (loaded, seen) if at(ratio) >= (sums.compute_mfu or 0)), ceiling)
