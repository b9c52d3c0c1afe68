"""The findings that one setting fixes: precision, batch size, fusing, compiling, checkpointing and padding."""

from collections.abc import Callable

from mfu_meter.base.breakdown import UPDATE
from mfu_meter.base.quantities import format_percent as percent
from mfu_meter.base.quantities import format_seconds, format_si
from mfu_meter.report.finding import SHORTEST_LOSS_SECONDS, Finding
from mfu_meter.report.job import Job
from mfu_meter.report.sentences import step_noun
from mfu_meter.report.settings import setting
from mfu_meter.report.slow_modules import costliest_module, shares_of
from mfu_meter.report.step_costs import StepCosts
from mfu_meter.timing.step import DECODE
from mfu_meter.timing.sums import ratio

# The thresholds are judgements of what is worth a user's time. A fix that costs more needs a larger gain: compiling
# takes minutes to get right, and a larger batch may need another learning rate.
_FREE_GAIN, _PRECISION_GAIN, _COMPILE_GAIN, _BATCH_GAIN = 0.04, 0.1, 0.1, 0.15
_RECOMPUTED_SHARE = 0.1  # of the model's FLOPs
_PADDING_SHARE = 0.15
_WIDE_SHARE = 0.25  # of the arithmetic's time; some ops must stay in fp32
_SPEEDUP = 1.5  # of the 16-bit peak over the one in use
_TABLE_SHARE = 0.5  # of an optimizer's weights, above which embedding tables are what makes it slow
_BATCH_FACTORS, _DOUBLING_GAIN, _USABLE_MEMORY = (2, 4, 8), 0.08, 0.9
_SLOWEST_UPDATE = 10  # times its floor. Unfused Adam on a CPU took 5.
_NOTABLE_SHARE = 0.05  # of a step, for a loss or a module to be named

# What each fix leaves of a cost. The first figures of each pair are a GPU's, and the second a CPU's.
_FUSED_ADAM = 0.35, 0.15  # Adam's ops move 20 times its weights, and the fused one 7
_FUSED_OTHER = 0.6, 0.6
_COMPILED_ELEMENTWISE, _COMPILED_LAUNCHES, _GRAPHED_LAUNCHES = (0.33, 0.5), (0.5, 0.5), 0.1
_NARROW_ELEMENTWISE, _AUTOCAST_LAUNCHES = 0.75, 1.25  # norms and losses stay in fp32, and each cast is an op
_NARROW_SLOWDOWN = 1, 1.5  # against the peaks' ratio: a CPU's attention and convolutions gain less than that
_ELEMENTWISE_GROWTH = (1, 1.25)  # with the batch, as a power: larger tensors fall out of a CPU's caches
_PADDING_LEFT = 0.1  # in batches of like length
# Running all of a model's layers again takes 60% of its forward's FLOPs or more, and adds 41% to its ops.
_ALL_LAYERS_SHARE, _RECOMPUTED_OPS = 0.2, 0.41

COMPILE_FIXES = frozenset({"eager", "memory_bound", "launch_bound"})  # the kinds of finding


def findings_of_settings(job: Job, costs: StepCosts | None) -> list[Finding]:
    """Without `costs`, the gains that can still be given are bounds."""
    found = [check(job, costs) for check in (_precision, _recomputation, _padding)]
    found += [check(job, costs) for check in _NEED_COSTS if costs and job.pipeline is None]
    return [each for each in found if each]


def _gain(job: Job, costs: StepCosts, after: StepCosts) -> float:
    """As a share of wall time."""
    return job.step_kind.share * max(1 - after.seconds / costs.seconds, 0)


def _is_worth(job: Job, gain: float, least: float) -> bool:
    seconds = (job.step_seconds or 0) * (ratio(gain, job.step_kind.share) or 0)
    return job.steady_share(gain) >= least and seconds >= SHORTEST_LOSS_SECONDS


def _precision(job: Job, costs: StepCosts | None) -> Finding | None:
    flops, peaks, sums = job.first.reading.flops_by_precision, dict(job.first.peaks_by_precision), job.sums
    if job.first.peak_source == "measured" and flops.keys() == {"fp32"} and sums.peak_flops:
        peaks = {"fp32": sums.peak_flops, "bf16": ratio(sums.bf16_capacity_flops, sums.rated_seconds) or 0}
    narrow = next((name for name in ("bf16", "fp16") if name in peaks), None)
    seconds = {name: amount / peaks[name] for name, amount in flops.items() if name in peaks}
    wide = [
        name
        for name in ("fp32", "tf32")
        if name in seconds and narrow and peaks[narrow] >= _SPEEDUP * peaks[name]
    ]
    wide_seconds, all_seconds = sum(seconds[name] for name in wide), sum(seconds.values())
    if narrow is None or wide_seconds <= _WIDE_SHARE * all_seconds:
        return None
    # As shares of the arithmetic's time: what the wide ops take, and what they would take at the narrow peak.
    before = wide_seconds / all_seconds
    after = sum(flops[name] for name in wide) / peaks[narrow] / all_seconds
    gain, is_bound = job.busy_share * (before - after), costs is None or job.has_rollouts
    if costs and not is_bound:
        factors = {"elementwise": _NARROW_ELEMENTWISE, "weights": 1.5, "launches": _AUTOCAST_LAUNCHES}
        left = 1 - before + after * _NARROW_SLOWDOWN[job.is_on_cpu]
        gain = _gain(job, costs, costs.scaled(arithmetic=left, **factors))
        if not _is_worth(job, gain, _PRECISION_GAIN):
            return None
    main, is_bf16 = max(wide, key=seconds.__getitem__), narrow == "bf16"
    action = setting(
        job,
        "precision",
        name=narrow,
        device="cpu" if job.is_on_cpu else "xpu" if "Intel" in str(job.first.device) else "cuda",
        dtype="bfloat16" if is_bf16 else "float16",
        mixed="bf16-mixed" if is_bf16 else "16-mixed",
        scaler="" if is_bf16 else ", with a GradScaler",
    )
    action = (
        f"Load the model in {narrow}" if job.never_trains else action + ", in rollouts too" * bool(job.passes)
    )
    if main == "fp32" and "tf32" in peaks:
        action += '. To keep fp32 tensors, allow TF32 with torch.set_float32_matmul_precision("high")'
    evidence = (
        f"{percent(flops[main] / sum(flops.values()))} of the FLOPs ran in {main}, whose peak is "
        f"{format_si(peaks[main], 'FLOP/s')}, against {format_si(peaks[narrow], 'FLOP/s')} in {narrow}."
    )
    return Finding("precision", f"Much of the work runs in {main}", evidence, gain, f"{action}.", is_bound)


def _recomputation(job: Job, costs: StepCosts | None) -> Finding | None:
    sums = job.step_kind.sums
    extra = ratio(sums.checkpointed_flops, sums.model_flops or 0) or 0
    if extra < _RECOMPUTED_SHARE:
        return None
    gain = job.share_of_passes(sums.checkpointed_flops)
    if costs:
        kept = 1 / (1 + _RECOMPUTED_OPS * min(extra / _ALL_LAYERS_SHARE, 1))
        computed = 1 - sums.checkpointed_flops / ((sums.model_flops or 0) + sums.recomputed_flops)
        gain = _gain(
            job, costs, costs.scaled(arithmetic=computed, elementwise=kept, weights=kept, launches=kept)
        )
    launches = ", and each op costs its launch again" if costs and costs.is_launch_bound else ""
    return Finding(
        "recomputation",
        "Activation checkpointing recomputes much of forward",
        f"It adds {percent(extra)} to the model's FLOPs{' in training' * job.trains_and_more}{launches}.",
        gain,
        f"If memory allows, {setting(job, 'checkpointing')}.",
        is_bound=False,
    )


def _padding(job: Job, costs: StepCosts | None) -> Finding | None:
    if (share := job.padding_share or 0) < _PADDING_SHARE:
        return None
    # The masks are those of the steps. A decode call has one position for each sequence, whatever its prompt's padding.
    gain = share * (job.busy_share - job.kind(DECODE).share if job.never_trains else job.step_kind.share)
    if costs:
        left = (1 - share) / (1 - _PADDING_LEFT)
        gain = _gain(job, costs, costs.scaled(arithmetic=left, elementwise=left))
        if not gain:  # the host sets the pace
            return None
    return Finding(
        "padding",
        "Much of each batch is padding",
        f"{percent(share)} of the positions in sampled attention masks are padding, which MFU counts as work.",
        gain,
        f"{setting(job, 'padding')}.",
        is_bound=False,
    )


def _fused_optimizer(job: Job, costs: StepCosts) -> Finding | None:
    if (kind := job.first.optimizer) is None or not kind.can_fuse:
        return None
    left = (_FUSED_ADAM if "Adam" in kind.name else _FUSED_OTHER)[job.is_on_cpu]
    if not _is_worth(job, gain := _gain(job, costs, costs.scaled(optimizer=left)), _FREE_GAIN):
        return None
    action = (kind.name == "AdamW" and setting(job, "fused AdamW")) or setting(job, "fused", name=kind.name)
    if kind.table_share > _TABLE_SHARE:
        action += (
            f". {percent(kind.table_share)} of its weights are embedding tables: with sparse=True and SparseAdam, "
            "only the rows in use would be updated"
        )
    evidence = (
        f"The update takes {_of_each_step(job, costs, costs.optimizer)}, in several passes over the weights."
    )
    return Finding("optimizer", "The optimizer is not fused", evidence, gain, f"{action}.", is_bound=False)


def _compiling(job: Job, costs: StepCosts) -> Finding | None:
    """One fix, under the name of what it cures."""
    is_graphed = costs.has_host and costs.is_launch_bound
    elementwise, launches = _COMPILED_ELEMENTWISE[job.is_on_cpu], _COMPILED_LAUNCHES[job.is_on_cpu]
    if job.is_compiled:
        elementwise = launches = 1
    after = costs.scaled(elementwise=elementwise, launches=_GRAPHED_LAUNCHES if is_graphed else launches)
    if not _is_worth(job, gain := _gain(job, costs, after), _COMPILE_GAIN):
        return None
    kind, title, ops = "eager", "The model is not compiled", job.first.ops_per_step or 0
    evidence = f"Ops that only move memory take about {_of_each_step(job, costs, costs.elementwise)}."
    if costs.is_launch_bound and ops:
        kind, title = "launch_bound", "Steps are bound by launching small ops"
        passes = costs.seconds - costs.optimizer - costs.rest
        evidence = (
            f"{'Forward runs' if job.never_trains else 'Forward and backward run'} {ops:,} ops, which take "
            f"{1e6 * passes / ops:.0f} us on average: about what it costs to issue one."
        )
    elif job.step_kind.has_memory_ceiling:
        kind, title = "memory_bound", "The model is bound by memory"
    mode = '"reduce-overhead"' * is_graphed
    action = setting(
        job,
        "compile",
        mode=mode and f", mode={mode}",
        trainer_mode=mode and f" and torch_compile_mode={mode}",
    )
    action += f". The first {step_noun(job)} then takes a minute or so."
    return Finding(kind, title, evidence + _naming_modules(job), gain, action, is_bound=False)


def _batch_size(job: Job, costs: StepCosts) -> Finding | None:
    sums = job.step_kind.sums
    accumulation = round(ratio(sums.steps, sums.optimizer_steps) or 1)
    # An update that is far slower than its bytes and launches explain is a fault of its own, with its own finding.
    floors = [row.floor_seconds for row in job.module_rows if row.key == UPDATE and row.floor_seconds]
    usual_update = min([costs.optimizer, *(_SLOWEST_UPDATE * floor + 2 * costs.launches for floor in floors)])

    def seconds(factor: int) -> float:
        """For as many samples as one step has now."""
        # An update still comes after as many samples, as far as it can.
        updates = (usual_update * min(accumulation, factor) + (costs.optimizer - usual_update) * factor) / (
            costs.optimizer or 1
        )
        elementwise = factor ** _ELEMENTWISE_GROWTH[job.is_on_cpu]
        return (
            costs.scaled(arithmetic=factor, elementwise=elementwise, rest=factor, optimizer=updates).seconds
            / factor
        )

    best = 1
    for factor in _BATCH_FACTORS:
        keeps_updates = accumulation == 1 or accumulation % factor == 0
        if keeps_updates and _fits(job, factor) and seconds(factor) < (1 - _DOUBLING_GAIN) * seconds(best):
            best = factor
    gain = job.step_kind.share * (1 - seconds(best) / costs.seconds)
    if job.has_rollouts or not _is_worth(job, gain, _FREE_GAIN if accumulation > 1 else _BATCH_GAIN):
        return None
    samples = ratio(sums.samples or 0, sums.steps)
    action = (
        setting(job, "batch_size", size=best * round(samples))
        if samples
        else f"Use batches {best} times as large"
    )
    if accumulation > 1:
        steps = accumulation // best
        rest = setting(job, "accumulation", steps=steps, batches=f"{steps} batches" if steps > 1 else "batch")
        action += f" and {rest}, which leaves each update the same."
    else:
        action += "." if job.never_trains else ". There are then fewer updates, so retune the learning rate."
    fixed = {
        "launching ops": max(costs.launches - costs.busy * costs.has_host, 0),
        "moving the weights": costs.weights,
        "the optimizer": usual_update * (accumulation == 1),
    }
    evidence = (
        f"About {_of_each_step(job, costs, sum(fixed.values()))}, is the same for any batch, and most of that is "
        f"{max(fixed, key=fixed.__getitem__)}."
    )
    is_checked = job.is_on_cpu or job.gpus.fullest is not None
    action = action if is_checked else f"If memory allows, {action[0].lower()}{action[1:]}"
    return Finding("batch_size", "The batch is too small", evidence, gain, action, is_bound=False)


def _fits(job: Job, factor: int) -> bool:
    """All memory but the weights' is taken to grow with the batch, which errs on the safe side."""
    card = job.gpus.fullest
    if card is None or not card.peak_memory_bytes or not card.total_memory_bytes:
        return True
    fixed = min(job.first.weight_bytes or 0, card.peak_memory_bytes / 2)
    return fixed + factor * (card.peak_memory_bytes - fixed) <= _USABLE_MEMORY * card.total_memory_bytes


def _of_each_step(job: Job, costs: StepCosts, seconds: float) -> str:
    return f"{format_seconds(seconds)}, {percent(seconds / costs.seconds)} of each {step_noun(job)}"


def _naming_modules(job: Job) -> str:
    loss = next((line for line in job.module_lines if line.row.is_loss), None)
    if (worst := costliest_module(job)) and worst.line is not loss and worst.share >= 4 * _NOTABLE_SHARE:
        return f" `{worst.line.label}` takes {shares_of(worst.line)}."
    return (
        f" The loss takes {loss.time_share:.0%}." if loss and (loss.time_share or 0) >= _NOTABLE_SHARE else ""
    )


_NEED_COSTS: tuple[Callable[[Job, StepCosts], Finding | None], ...] = (
    _fused_optimizer,
    _compiling,
    _batch_size,
)
