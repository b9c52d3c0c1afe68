"""Whether one run does less useful work a second than another, beyond the runs' own noise."""

import math
from dataclasses import dataclass

from mfu_meter.goodput.status import ENDED, FINISHED
from mfu_meter.report.saved import SavedReport
from mfu_meter.timing.sums import ratio

PASS, REGRESSION, INCONCLUSIVE = "pass", "regression", "inconclusive"
_STANDARD_ERRORS = 2  # about 95% confidence
_SAME_WITHIN = 0.01
_ROUNDING = 1e-9  # a drop of exactly the limit passes


class Incomparable(ValueError):
    """Its message is a sentence for the user."""


@dataclass(frozen=True)
class Comparison:
    """`compare --json` gives its fields."""

    outcome: str
    reason: str
    limit: float
    measure: str | None = None
    change: float | None = None  # relative, and below zero for a drop
    noise: float | None = None


def compare(before: SavedReport, after: SavedReport, limit: float) -> Comparison:
    """Raises `Incomparable`."""
    if after.status not in (FINISHED, ENDED):
        return Comparison(REGRESSION, f"B did not finish: its status is {after.status}.", limit)
    measure, (old, new) = _useful_work(before, after)
    # An older report gives no error, and is taken to have been as noisy as the new run.
    errors = [
        (after.speed_error or 0) if run.speed_error is None else run.speed_error for run in (before, after)
    ]
    change, noise = (
        new / old - 1,
        0 if before == after else _STANDARD_ERRORS * new / old * math.hypot(*errors),
    )
    reason = f"{measure} changed by {change:+.1%} (limit -{100 * limit:g}%, noise {noise:.1%})."
    if -change > max(limit, noise) + _ROUNDING:
        outcome = REGRESSION
    elif min(noise, noise - change) > limit + _ROUNDING:
        outcome, reason = (
            INCONCLUSIVE,
            f"{reason} That much noise could hide a regression, so run for longer.",
        )
    elif after.status == ENDED and (after.steps or 0) < (before.steps or 0):
        outcome, reason = (
            INCONCLUSIVE,
            f"{reason} But B took fewer steps than A, and its exit status is unknown.",
        )
    else:
        outcome = PASS
    return Comparison(outcome, reason, limit, measure, change, noise)


def _useful_work(*runs: SavedReport) -> tuple[str, list[float]]:
    """The name of a measure, and each run's figure."""
    before, after = runs
    if before.attention != after.attention:
        raise Incomparable(
            f"one run counts attention as {before.attention} and one as {after.attention}; run both with the same "
            "attention="
        )
    # On one kind of device the peaks cancel, and a measured one would only add its own noise.
    is_alike = before.device == after.device
    if is_alike and _tokens_are_alike(before, after):
        return "real tokens/s per device", [
            (run.real_tokens_per_second or 0) / run.world_size for run in runs
        ]
    measure, figures = "FLOP/s per device" if is_alike else "bf16 MFU", []
    for run in runs:
        if not (figure := run.flops_per_second if is_alike else run.bf16_mfu) or run.unpadded_share <= 0:
            reason = "no known FLOPs or peak; see its report" if run.step_seconds else "no timed step"
            reason = "no rank file that can be used" if run.steps is None else reason
            raise Incomparable(f"run {run.run!r} has no {measure}, as it has {reason}")
        figures.append(figure * run.unpadded_share)
    return measure + " without padding" * any(run.unpadded_share < 1 for run in runs), figures


def _tokens_are_alike(before: SavedReport, after: SavedReport) -> bool:
    """Whether a real token is worth the same in both runs. Then FLOPs that one of them saves were waste."""
    runs = before, after
    if before.model is None or before.model != after.model:
        return False
    if not all(run.real_tokens_per_second and run.world_size and not run.has_rollouts for run in runs):
        return False
    if abs(before.unpadded_share - after.unpadded_share) > _SAME_WITHIN:
        return True
    # At another length, attention makes each token more or less work.
    old, new = (ratio(run.tokens or 0, run.samples or 0) for run in runs)
    is_counted = not (before.flops_are_given or after.flops_are_given)
    return is_counted and old is not None and new is not None and math.isclose(old, new, rel_tol=_SAME_WITHIN)
