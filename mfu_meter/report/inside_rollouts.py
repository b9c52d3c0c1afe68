"""The findings about rollouts and inference: what bounds decode, sequences that end early, and waiting."""

from collections.abc import Callable

from mfu_meter.base.quantities import format_percent as percent
from mfu_meter.base.quantities import format_seconds
from mfu_meter.report.finding import FEWEST_STEPS, LARGE_SHARE, SHORTEST_LOSS_SECONDS, Finding
from mfu_meter.report.job import Job
from mfu_meter.report.kinds import Kind, sums_by_kind, time_fractions
from mfu_meter.report.sentences import batch_size
from mfu_meter.timing import phases
from mfu_meter.timing.step import DECODE, ROLLOUT_WAIT

# The thresholds are judgements, not measurements.
# An MBU of this much shows that memory is the limit, and a floor of less that the device is not.
_BOUND_SHARE = 0.4
_MBU_TO_MFU = 2  # nearer to each other than this, arithmetic is about to be the limit
_SMALL_BATCH = 64  # beyond it, the cache of the sequences is often as large as the weights that they share
# Of a batch's places, since sequences never all end together; and of wall time.
_IDLE_SLOT_SHARE, _IDLE_SLOT_LOSS = 0.25, 0.1


def findings_inside_rollouts(job: Job) -> list[Finding]:
    return [finding for check in _CHECKS if (finding := check(job))]


def _decode_memory_bound(job: Job) -> Finding | None:
    decode = job.kind(DECODE)
    mbu, mfu, batch = decode.sums.compute_mbu or 0, decode.sums.compute_mfu or 0, decode.tokens_per_call
    gain = _decode_gain(job, decode)
    if not gain or mbu < max(_BOUND_SHARE, _MBU_TO_MFU * mfu) or batch is None or batch >= _SMALL_BATCH:
        return None
    return Finding(
        "decode_memory_bound",
        "Decode is bound by memory at a small batch",
        f"At a batch of {batch_size(decode)}, reading the weights and the cache for each token takes "
        f"{percent(mbu)} of the bandwidth, for an MFU of {percent(mfu)}.",
        gain,
        "Generate more sequences at once, so that they share each read of the weights. If memory is full, "
        "quantise the weights or the cache.",
    )


def _decode_launch_bound(job: Job) -> Finding | None:
    decode = job.kind(DECODE)
    floor, seconds, gain = decode.floor_share, decode.call_seconds or 0, _decode_gain(job, decode)
    if not gain or floor is None or floor >= _BOUND_SHARE or seconds * (1 - floor) < SHORTEST_LOSS_SECONDS:
        return None
    action = "Generate more sequences at once, or compile the decode step with a static cache"
    is_cpu = job.is_on_cpu
    action += "." if is_cpu else ' and mode="reduce-overhead".'
    if job.first.world_size > 1:
        action += " If the weights are sharded, gather them once for each generation."
    return Finding(
        "decode_launch_bound",
        "Decode's ops are too small to keep a CPU busy"
        if is_cpu
        else "Decode is bound by the host, not by the device",
        f"A call with its sampling takes {format_seconds(seconds)}, at an MBU of {percent(decode.sums.compute_mbu)} "
        f"and an MFU of {percent(decode.sums.compute_mfu)}: neither memory nor arithmetic is the limit.",
        gain,
        action,
    )


def _decode_gain(job: Job, decode: Kind) -> float:
    """Its time above its arithmetic at peak, which no batch size can beat. It is 0 if small or not to be trusted."""
    mfu = decode.sums.compute_mfu
    if mfu is None or decode.sums.timed_calls < FEWEST_STEPS or job.uncounted_ops:
        return 0
    gain = decode.share * (1 - mfu)
    return gain if job.steady_share(gain) >= LARGE_SHARE else 0


def _longest_sequence(job: Job) -> Finding | None:
    kind = max(job.passes, key=lambda kind: kind.share * kind.idle_slot_share, default=None)
    if kind is None or (idle := kind.idle_slot_share) < _IDLE_SLOT_SHARE:
        return None
    if job.steady_share(kind.share * idle) < _IDLE_SLOT_LOSS:
        return None
    return Finding(
        "longest_sequence",
        "Each batch waits for its longest sequence",
        f"{percent(idle)} of the places in generated batches only pad a sequence that has ended.",
        # Those are a batch's last calls. At worst, a call's time grows from nothing in step with the length.
        kind.share * (1 - (1 - idle) ** 2),
        "Use continuous batching, batch prompts whose answers are alike in length, or lower max_new_tokens.",
    )


def _waiting(job: Job) -> Finding | None:
    wait = job.kind(ROLLOUT_WAIT)
    # Ranks may also wait there for the slowest one's generation, so only the least wait is the rollout's own.
    fractions = [time_fractions(sums_by_kind(rank)).get(ROLLOUT_WAIT, 0) for rank in job.ranks]
    least = min(filter(None, fractions), default=0) * job.share(phases.STEP)
    seconds = wait.sums.booked_seconds / max(wait.sums.calls, 1)  # a rollout may never end
    if job.steady_share(least) < LARGE_SHARE or seconds < SHORTEST_LOSS_SECONDS:
        return None
    evidence = (
        f"A rollout spends {format_seconds(seconds)} outside the model, {percent(wait.share)} of wall time."
    )
    if job.doubts:  # one is that a model which the meter was not given runs there
        evidence += " The count is in doubt, so some of that may be uncounted work."
    if job.rollouts_only_wait:
        title = "The device waits for experience from elsewhere"
        action = (
            "Gather the next rollout while this one trains, or give the inference server or the environments more "
            "workers."
        )
    else:
        title = "The device waits for an environment or rewards"
        action = (
            "Step environments and compute rewards in parallel processes, or overlap them, and any server's "
            "answers, with the model's passes."
        )
    if not job.gpus.may_idle_for(job.steady_share(least)):  # so something that is not counted runs there
        title = "Much of each rollout is outside the model"
    return Finding("rollout_wait", title, evidence, wait.share, action)


_CHECKS: tuple[Callable[[Job], Finding | None], ...] = (
    _decode_memory_bound,
    _decode_launch_bound,
    _longest_sequence,
    _waiting,
)
