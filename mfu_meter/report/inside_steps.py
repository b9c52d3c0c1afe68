"""The findings about the inside of a step: from its parts, its floor, its modules and its profile."""

from collections.abc import Collection

from mfu_meter.base.breakdown import GRADIENT_SYNC, OUTSIDE, PIPELINE_BUBBLE, UPDATE
from mfu_meter.base.quantities import format_percent as percent
from mfu_meter.base.quantities import format_seconds
from mfu_meter.explain.traces.verdict import LAUNCH_BOUND, next_action
from mfu_meter.report.finding import FEWEST_STEPS, LARGE_SHARE, SHORTEST_LOSS_SECONDS, Finding
from mfu_meter.report.job import Job
from mfu_meter.report.rest_of_step import profiled_shares, profiles_of
from mfu_meter.report.sentences import step_noun
from mfu_meter.report.settings import setting
from mfu_meter.report.slow_modules import (
    costliest_module,
    has_samples,
    is_near_floor,
    share_of,
    share_of_rows,
    shares_of,
)
from mfu_meter.report.tuning import COMPILE_FIXES
from mfu_meter.timing import phases
from mfu_meter.timing.sums import ratio

# The thresholds are judgements, not measurements.
# Higher than for the others, since on a busy host too the mean step is above the usual one.
_UNEVEN_SHARE, _FEWEST_UNEVEN_STEPS = 0.4, 20
_TABLE_SHARE = 0.5  # of an optimizer's weights, above which embedding tables are what makes it slow


def findings_inside_steps(job: Job, found: Collection[str]) -> list[Finding]:
    """`found` are the kinds that a setting fixes. A finding that would only repeat their advice is left out."""
    if job.step_kind.sums.timed_steps < FEWEST_STEPS or not job.step_seconds:
        return []
    should_compile = not COMPILE_FIXES.isdisjoint(found)
    slow_module = _slow_module(job, should_compile, "launch_bound" in found)
    findings = [
        None if "optimizer" in found else _optimizer(job, "batch_size" in found),
        _outside_the_model(job, should_compile),
        slow_module,
        _uneven_steps(job),
        None if slow_module or "launch_bound" in found else _idle_device(job),
        _communication(job),
        _copies(job),
    ]
    return [each for each in findings if each]


def _optimizer(job: Job, should_batch: bool) -> Finding | None:
    # The waterfall's row runs from the end of backward. A sampled update tells the optimizer from what came before.
    has_other_cause = _outside_the_model(job, False) is not None
    share = min(job.optimizer_share, share_of_rows(job, UPDATE)) if has_other_cause else job.optimizer_share
    if not _is_large(job, share):
        return None
    kind = job.first.optimizer
    action = "Take more samples for each update, with a larger batch or by accumulating."
    if kind and kind.table_share > _TABLE_SHARE:
        action = (
            f"{percent(kind.table_share)} of its weights are embedding tables, and it updates every row in every "
            "step. Give the tables sparse=True, and an optimizer for sparse gradients such as SparseAdam."
        )
    elif kind and kind.can_fuse:
        action = f"{setting(job, 'fused', name=kind.name)}, or take more samples for each update."
    elif should_batch:
        return None
    what = "The update" if has_other_cause else "The update, with all that comes between it and backward,"
    evidence = f"{what} takes {_of_each_step(job, share)}."
    title = "The optimizer takes much of each step"
    # Sparse gradients and a larger batch save time outside the update too.
    return Finding("optimizer", title, evidence, _of_wall(job, share), action, is_bound=False)


def _outside_the_model(job: Job, should_compile: bool) -> Finding | None:
    line = next((line for line in job.module_lines if line.row.key == OUTSIDE), None)
    # If no module was called, as in `model.forward(x)` on a model of one layer, this is the model's own time.
    if line is None or not has_samples(job) or not any(other.is_module for other in job.module_lines):
        return None
    share = share_of(job, line) - (line.flops_share or 0)
    if not _is_large(job, share) or (should_compile and is_near_floor(line)):
        return None
    action = (
        "Look at what the step does besides calling the model: fetching a batch, logging, .item(), clipping or a "
        "slow loss. meter.phase can book a part of it under a name."
    )
    if is_near_floor(line):
        action = "Ops there, such as the loss, move much memory. Compile them together with the model."
    evidence = f"Code that runs in no module takes {_of_each_step(job, share_of(job, line))}."
    return Finding(
        "outside_model",
        "Much of each step is outside the model",
        evidence,
        _of_wall(job, share_of(job, line)),
        action,
        is_bound=not is_near_floor(line),  # compiling speeds the model up too
    )


def _slow_module(job: Job, should_compile: bool, is_launch_bound: bool) -> Finding | None:
    worst = costliest_module(job)
    if worst is None or not has_samples(job) or not _is_large(job, worst.share):
        return None
    line, row = worst.line, worst.line.row
    forward, backward = row.forward_seconds or 0, row.backward_seconds or 0
    if row.kind in ("Embedding", "EmbeddingBag") and backward > forward and is_near_floor(line):
        action = "Its gradient is as large as its whole table. Give it sparse=True."
    elif "experts" in row.name and (not is_near_floor(line) or is_launch_bound):
        action = (
            "If it loops over experts, multiply them all at once with torch.nn.functional.grouped_mm. In transformers, "
            'load the model with experts_implementation="grouped_mm".'
        )
    elif is_launch_bound or (is_near_floor(line) and should_compile):
        return None  # those name the module, and know the cause
    elif row.kind.startswith("FSDP"):
        action = (
            "FSDP communicates there. Reduce gradients in bf16 with reduce_dtype, or accumulate them under "
            "set_requires_gradient_sync(False)."
            if backward > 2 * forward  # both gather the weights, and only backward reduces gradients
            else "FSDP communicates there. Prefetch its weights earlier, or set reshard_after_forward=False."
        )
    elif is_near_floor(line):
        action = "Its ops are bound by memory. Fuse them with torch.compile, or keep its tensors in bf16."
    else:
        action = (
            f"Look in its {'forward' if forward >= backward else 'backward'} pass for Python loops, waits such as "
            ".item(), and slow ops. `mfu-meter explain` lists the slowest in a profiler's trace."
        )
    evidence = f"It takes {shares_of(line)}: {format_seconds(forward)} forward and {format_seconds(backward)} backward."
    # A loop in it also slows the modules that it calls, and its share of the FLOPs says nothing of its least time.
    inside = [each for each in job.module_lines if each is line or each.row.name.startswith(f"{row.name}.")]
    floor = (
        ratio(sum(each.row.floor_seconds or 0 for each in inside if each.has_flops), job.step_seconds or 0)
        or 0
    )
    share = max(sum(share_of(job, each) for each in inside) - floor, worst.share)
    return Finding(
        "slow_module", f"`{line.label}` is slow", evidence, _of_wall(job, share), action, is_bound=False
    )


def _uneven_steps(job: Job) -> Finding | None:
    """Work that comes only now and then, such as logging, is in the mean step and in few of the sampled ones."""
    sampled = sum(row.seconds or 0 for row in job.module_rows)
    if not has_samples(job) or job.step_kind.sums.timed_steps < _FEWEST_UNEVEN_STEPS or not job.flops_exact:
        return None
    stalled = ratio(job.share(phases.STALL), job.share(phases.STALL) + job.step_kind.share) or 0
    share = 1 - sampled / (job.step_seconds or 1) - stalled
    if share < _UNEVEN_SHARE or not _is_large(job, share):
        return None
    return Finding(
        "uneven_steps",
        "Some steps are far slower than the rest",
        f"The usual {step_noun(job)} takes {format_seconds(sampled)}, "
        f"and the mean {format_seconds(job.step_seconds or 0)}.",
        _of_wall(job, share),
        "Look for what runs inside only some steps, such as logging, metrics or garbage collection.",
    )


def _idle_device(job: Job) -> Finding | None:
    """What a profile shows where no other finding accounts for it, as between the kernels of a compiled model."""
    share = _idle_share(job)
    if share is None or not _is_large(job, share) or not job.gpus.may_idle_for(share):
        return None
    evidence = f"Inside the model, it idles for {_of_each_step(job, share)}."
    title, action = "The device waits for the host", next_action(LAUNCH_BOUND)
    return Finding("launch_bound", title, evidence, _of_wall(job, share), action, is_bound=False)


def _communication(job: Job) -> Finding | None:
    rows = [row for rank in job.ranks for row in rank.modules if row.key == GRADIENT_SYNC]
    readings = {
        "Collectives that no compute hides take": [
            # In a pipeline, a kernel that receives also runs for as long as its stage waits.
            each.exposed_communication_seconds / each.steps
            for each in profiles_of(job)
            if job.pipeline is None
        ],
        "Waiting for gradients to be reduced, at the end of backward, takes": [
            row.seconds or 0 for row in rows if job.first.world_size > 1 and has_samples(job)
        ],
    }
    # Every rank but the slowest also waits for that one there, so only the least wait is communication's own.
    what, waits = max(readings.items(), key=lambda reading: min(reading[1], default=0))
    share = min(min(waits, default=0) / (job.step_seconds or 1), 1)
    if not _is_large(job, share):
        return None
    action = "Use a larger batch per rank, accumulate gradients under no_sync(), or reduce them in bf16."
    if len(waits) < job.first.world_size:
        action += " It may also be a slower rank: with a run_dir, `mfu-meter report` compares them."
    evidence = f"{what} {_of_each_step(job, share)}."
    return Finding("communication", "Communication is not hidden", evidence, _of_wall(job, share), action)


def _copies(job: Job) -> Finding | None:
    profiled = profiled_shares(job)
    if profiled is None or not _is_large(job, profiled.copies):
        return None
    return Finding(
        "copies",
        "Copies hold the device up",
        f"Copies that no compute hides take {_of_each_step(job, profiled.copies)}.",
        _of_wall(job, profiled.copies),
        "Keep tensors on the device, and copy batches ahead with pin_memory=True and non_blocking=True.",
    )


def _is_large(job: Job, share: float) -> bool:
    """For a share of the steps' own time."""
    is_long = share * (job.step_seconds or 0) >= SHORTEST_LOSS_SECONDS
    return is_long and job.steady_share(_of_wall(job, share)) >= LARGE_SHARE


def _of_wall(job: Job, share: float) -> float:
    return share * job.step_kind.share


def _of_each_step(job: Job, share: float) -> str:
    return f"{format_seconds(share * (job.step_seconds or 0))}, {percent(share)} of each {step_noun(job)}"


def _idle_share(job: Job) -> float | None:
    """Of a step, in which a profile shows an accelerator idle. Time outside the model has its own finding."""
    profiled = profiled_shares(job)
    if profiled is None or not profiles_of(job)[0].has_device:
        return None
    return max(
        profiled.idle * (1 - job.optimizer_share)
        - share_of_rows(job, OUTSIDE, GRADIENT_SYNC, PIPELINE_BUBBLE),
        0,
    )
