"""The wording that the text and HTML reports share."""

from collections.abc import Callable
from typing import NamedTuple

from mfu_meter.base.hangs import Hang, rank_names
from mfu_meter.base.quantities import format_money, format_percent, format_rate, format_seconds, format_si
from mfu_meter.goodput.totals import Spend
from mfu_meter.report.finding import Finding
from mfu_meter.report.from_cards import CAUSES
from mfu_meter.report.job import Job, Part
from mfu_meter.report.kinds import Kind
from mfu_meter.timing.phases import DOWNTIME
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, PREFILL, TRAIN
from mfu_meter.timing.sums import Sums, ratio

_STATUS = {
    **{each: f"{each} after" for each in ("finished", "stopped", "ended", "failed", "hung")},
    "running": "running for",
}
_MOST_FILES_NAMED = 5  # a large job can leave out thousands
_SMALLEST_PRECISION_SHARE = _SMALLEST_THROTTLED_SHARE = 0.01  # shares are shown in whole percents
_NOTABLE_MASKED_SHARE = 0.05  # of the FLOPs, which is two points of a typical MFU
_BANDWIDTH_SOURCES = {
    "datasheet": "from the datasheet",
    "measured": "measured here",
    "user": "as given",
}
_PEAK_SOURCES = {
    "datasheet": "from the datasheet (dense)",
    "measured": "measured here with matmuls",
    "user": "as given by peak_flops",
}
_ONE_CALL = {TRAIN: "a training step", PREFILL: "a prefill", DECODE: "a decode call", FORWARD_ONLY: "a pass"}
_ELSEWHERE = (
    "rollouts only wait here; a separate inference server's own FLOPs are not seen, and are in no figure"
)


class Fact(NamedTuple):
    name: str
    text: str


def stillness(seconds: float) -> str:
    return f"no step or fetch for {format_seconds(seconds)}"


def overview(job: Job) -> str:
    first, restarts = job.first, job.totals.restarts
    still = [rank.stillness.seconds if rank.stillness else 0 for rank in job.ranks]
    facts = [
        f"{first.world_size} x {first.device}" if first.device else "",
        f"{_STATUS.get(job.status) or _silence(job)} {format_seconds(job.wall_seconds)}",
        _several(restarts, "restart") if restarts else "",
        "" if job.steps is None else _several(job.steps, "step") + (" since" if restarts else ""),
        stillness(min(still)) if job.status == "running" and all(still) else "",
        "no training" if job.never_trains else "",
        f"figures from {len(job.ranks)} of {first.world_size} ranks"
        if len(job.ranks) < first.world_size
        else "",
    ]
    return ", ".join(filter(None, facts))


def hang_places(hang: Hang, most_groups: int) -> list[Fact]:
    """The ranks and the phase of each of its largest groups, and their own line and innermost one."""
    places = []
    for group in hang.groups[:most_groups]:
        lines = dict.fromkeys(filter(None, (group.own_line, *group.stack[-1:])))
        places.append(Fact(f"{rank_names(group.ranks)}: {group.phase}", "\n".join(lines)))
    if rest := hang.groups[most_groups:]:
        places.append(Fact(f"{_several(len(rest), 'more group')}, which --json lists", ""))
    return places


def headline(job: Job) -> list[Fact]:
    figures = {"MFU": job.sums.mfu, "goodput": job.totals.goodput, "effective MFU": job.effective_mfu}
    facts = [Fact(name, format_percent(figure)) for name, figure in figures.items()]
    if job.gpus.utilization is not None:  # often mistaken for MFU; NVML gives whole percents
        facts.insert(1, Fact("GPU utilisation", f"{job.gpus.utilization:.0%}"))
    if job.sums.mfu is None and job.gpus.tensor_utilization is not None:
        facts.insert(1, Fact("tensor utilisation", format_percent(job.gpus.tensor_utilization)))
        facts.pop()
    return facts


def rates(job: Job) -> list[Fact]:
    """Of the whole job."""
    return _rates(job, job.samples_per_second, job.tokens_per_second)


def recent_rates(job: Job) -> list[str]:
    samples, tokens = (
        job.recently(lambda sums: sums.samples_per_second),
        job.recently(lambda sums: sums.tokens_per_second),
    )
    recent = job.first.reading.recent
    if not (found := _rates(job, samples, tokens)) and recent.timed_steps:
        return [f"{format_seconds(recent.timed_seconds / recent.timed_steps)} a step"]
    return [f"{figure} {unit}" for unit, figure in found]


def _rates(job: Job, samples: float | None, tokens: float | None) -> list[Fact]:
    units = {"samples/s": samples, f"{_tokens_noun(job)}/s": tokens}
    return [Fact(unit, format_rate(rate)) for unit, rate in units.items() if rate is not None]


def throughput(job: Job) -> str:
    sums = job.sums
    if job.steps is None:
        return "unknown"
    if not sums.timed_calls:
        return "unknown until a step has been timed (the first is not)"
    step = "a step with its rollouts" if job.trains_and_more else "a step"
    # The timed steps may be smaller or larger than the mean one, whose FLOPs the report gives.
    mean_flops = None if job.has_rollouts else ratio(sums.model_flops or 0, sums.steps - sums.unknown_steps)
    seconds = ratio(mean_flops or 0, sums.flops_per_second or 0) or ratio(
        sums.timed_seconds, sums.timed_steps
    )
    figures = [
        ", ".join(f"{figure} {unit}" for unit, figure in rates(job)) + _without_padding(job),
        seconds and f"{format_seconds(seconds)} {step}",
        sums.flops_per_second and f"{format_si(sums.flops_per_second, 'FLOP/s')} per device",
    ]
    return ", ".join(str(figure) for figure in figures if figure)


def short_gain(finding: Finding) -> str:
    """To follow its title."""
    how = "up to" if finding.is_bound else "about"
    return f" (gain: {how} {format_percent(finding.gain)} of wall time)" if finding.gain else ""


def facts(job: Job) -> list[Fact]:
    rows = [
        ("Speed", _speed(job)),
        ("Stages", _pipeline(job)),
        ("Tokens", _generation(job)),
        ("Count", _count(job)),
        ("Masks", _masks(job)),
    ]
    rows += [("Unseen", _ELSEWHERE if job.rollouts_only_wait else ""), ("Peak", _peak(job))]
    rows += [("Ceiling", _ceiling(job)), ("GPU", _gpus(job)), ("Energy", _energy(job))]
    rows += [("Cost", _cost(job)), ("Left", _left(job)), ("Meter", _meter(job))]
    if errors := sum(rank.errors for rank in job.ranks):
        rows.append(("Errors", f"{errors:,} inside the meter; its warnings say which"))
    named, rest = job.left_out[:_MOST_FILES_NAMED], job.left_out[_MOST_FILES_NAMED:]
    rows += [("Unused", str(file)) for file in named]
    rows.append(("Unused", f"{_several(len(rest), 'more file')}, which --json lists" if rest else ""))
    return [Fact(name, text) for name, text in rows if text]


def note(job: Job, part: Part) -> str:
    """What a row of the waterfall would otherwise be mistaken for."""
    is_attention = part.cause == "recomputation" and all(rank.recomputes_only_attention for rank in job.ranks)
    return "only fused attention's own, in backward; nothing is checkpointed" if is_attention else ""


def step_noun(job: Job) -> str:
    """For what is true of training alone."""
    return "training step" if job.trains_and_more else "step"


def batch_size(decode: Kind) -> str:
    """The mean one."""
    return f"{decode.tokens_per_call or 0:,.1f}".removesuffix(".0")


def kind_cells(job: Job, kind: Kind) -> list[str]:
    """Its share of wall time, that time, and its MFU and MBU over that time."""
    rates = (
        "-" if rate is None else format_percent(rate)
        for rate in (kind.sums.compute_mfu, kind.sums.compute_mbu)
    )
    return [format_percent(kind.share), format_seconds(kind.share * job.wall_seconds), *rates]


def share(fraction: float | None) -> str:
    """For a table's cell."""
    return "-" if fraction is None else f"{fraction:.1%}"


def spent(job: Job, spend: Spend) -> str:
    return format_money(spend.cost) if job.is_priced else f"{spend.device_seconds / 3600:,.{_decimals(job)}f}"


def gain(job: Job, finding: Finding) -> str:
    if not finding.gain:
        return "No time is gained, but the figures here depend on it."
    # Downtime costs nothing, so the gain is a larger share of the billed time than of wall time.
    total, billed = job.totals.total, finding.gain / (1 - job.share(DOWNTIME))
    worth = format_money(billed * total.cost) if job.is_priced else _hours(billed * total.device_seconds)
    how = "up to" if finding.is_bound else "about"
    return f"Gain: {how} {format_percent(finding.gain)} of wall time ({worth} so far)."


def _silence(job: Job) -> str:
    if any(rank.finished for rank in job.ranks):
        return "some ranks went silent, and the others finished after"
    return "went silent (killed or hung) after"


def _speed(job: Job) -> str:
    sums = job.sums
    figures = [
        throughput(job),
        sums.compute_mfu and f"compute MFU {format_percent(sums.compute_mfu)}",
        sums.hfu and f"HFU {format_percent(sums.hfu)}",
        sums.bf16_mfu and f"bf16 MFU {format_percent(sums.bf16_mfu)}",
        job.mbu and f"MBU {format_percent(job.mbu)}",
    ]
    return ", ".join(str(figure) for figure in figures if figure)


def _without_padding(job: Job) -> str:
    rate = job.unpadded_tokens_per_second
    return (
        ""
        if rate is None or job.unpadded_tokens == job.sums.tokens
        else f" ({format_rate(rate)} without padding)"
    )


def _pipeline(job: Job) -> str:
    if (pipeline := job.pipeline) is None:
        return ""
    stage, count = pipeline.slow_stage, pipeline.microbatches
    figures = [
        f"{pipeline.stages} in a pipeline with {_several(count, 'micro-batch', 'es')}",
        f"bubble {format_percent(pipeline.bubble)}{'' if pipeline.is_whole else ' on the ranks that reported'}",
        "" if stage is None else f"the slowest is stage {stage} on rank {pipeline.busiest.first_rank}",
        f"{2 * count} micro-batches would make a step up to {format_percent(pipeline.fill_share / 2)} shorter",
    ]
    return ", ".join(filter(None, figures))


def _tokens_noun(job: Job) -> str:
    """Tells the steps' own tokens from the generated ones."""
    if job.sums.generated_tokens is None and DECODE not in job.kinds:
        return "tokens"
    return "prompt tokens" if job.never_trains else "trained tokens"


def _generation(job: Job) -> str:
    sums, prefill, decode = job.sums, job.kind(PREFILL), job.kind(DECODE)
    figures = []
    if sums.generated_tokens is not None:
        figures.append(
            f"{sums.generated_tokens:,.0f} generated{' since the restart' * bool(job.totals.restarts)}"
        )
        if sums.assumed_tokens:
            figures[0] = f"at most {figures[0]} (a hand-written loop does not show where a sequence ends)"
    if prefill.tokens_per_second:
        figures.append(f"prefill {prefill.tokens_per_second:,.0f} tokens/s")
    if decode.tokens_per_second:
        figures.append(f"decode {decode.tokens_per_second:,.0f} tokens/s at a batch of {batch_size(decode)}")
        if decode.idle_slot_share:
            figures.append(f"{format_percent(decode.idle_slot_share)} of them padding after a sequence's end")
    return ", ".join(figures)


def _of_each(job: Job, amount: Callable[[Sums], float | None], unit: str) -> str:
    """The mean amount of a step, or of a call of each kind."""
    if not job.has_rollouts:
        return f"{format_si(ratio(amount(job.sums) or 0, job.sums.steps - job.sums.unknown_steps) or 0, unit)} a step"
    means = {
        kind.name: ratio(amount(kind.sums) or 0, kind.sums.calls - kind.sums.unknown_steps)
        for kind in job.computing
    }
    return ", ".join(f"{format_si(mean, unit)} {_ONE_CALL[name]}" for name, mean in means.items() if mean)


def _count(job: Job) -> str:
    sums, first = job.sums, job.first
    if job.never_trains and not job.passes:
        return "no pass of a model was seen"
    if sums.model_flops is None or not sums.calls:
        return "unknown" if sums.calls or job.steps is None else "no step was seen"
    counted = _several(first.counts or first.counted_steps, "real call" if job.never_trains else "real step")
    counted += " and calls" if job.trains_and_more and job.passes else ""
    error = f" (likely off by {format_percent(job.flops_error)})" if job.flops_error else ""
    verdict = "exact" if job.flops_exact else f"INEXACT{error}"
    source = f"counted on {counted}, attention {first.attention}, {verdict}"
    source = "as given" if first.flops_are_given else source
    return f"{_of_each(job, lambda sums: sums.model_flops, 'FLOP') or '0 FLOP'}, {source}"


def _masks(job: Job) -> str:
    share, mfu = job.masked_out_share, job.sums.mfu
    if share is None or share < _NOTABLE_MASKED_SHARE:
        return ""
    effect = f" (MFU {format_percent(mfu * (1 - share))})" if mfu and not job.passes else ""
    return (
        f"about {format_percent(share)} of a {step_noun(job)}'s FLOPs are attention that masks hide, which "
        f'attention="masked" leaves out{effect}'
    )


def _peak(job: Job) -> str:
    peak, first = job.sums.peak_flops, job.first
    if peak is None:
        return "unknown" if job.sums.calls else ""
    flops = {name: amount for name, amount in first.reading.flops_by_precision.items() if amount}
    shares = {
        name: flops[name] / sum(flops.values()) for name in sorted(flops, key=lambda name: -flops[name])
    }
    mix = " + ".join(
        f"{share:.0%} {name}" for name, share in shares.items() if share >= _SMALLEST_PRECISION_SHARE
    )
    mix = mix if "+" in mix else str(first.precision)
    return f"{format_si(peak, 'FLOP/s')} for {mix}, {_PEAK_SOURCES.get(first.peak_source or '', 'of unknown origin')}"


def _ceiling(job: Job) -> str:
    sums, first = job.sums, job.first
    if not sums.bytes_moved:
        return ""
    moved = _of_each(job, lambda sums: sums.bytes_moved, "B")
    fused = ", with compiled regions taken as perfectly fused" if first.assumes_fusion else ""
    if job.ceiling_mfu is None or first.memory_bandwidth is None:
        fix = "; pass memory_bandwidth" if sums.peak_flops and not first.memory_bandwidth else ""
        return f"unknown, for {moved}{fused}{fix}"
    source = _BANDWIDTH_SOURCES.get(first.bandwidth_source or "", "of unknown origin")
    bandwidth = format_si(first.memory_bandwidth, "B/s")
    return f"{format_percent(job.ceiling_mfu)} MFU, for {moved} at {bandwidth} {source}{fused}"


def _gpus(job: Job) -> str:
    card, figures = job.gpus.fullest, []
    if (tensor := job.gpus.tensor_utilization) is not None:
        figures.append(f"tensor utilisation {format_percent(tensor)}")
    if job.gpus.clock_ratio is not None:
        figures.append(f"clock at {job.gpus.clock_ratio:.0%} of the datasheet's")
    if card and card.peak_memory_bytes and card.total_memory_bytes:
        used, total = (
            f"{amount / 2**30:.1f}" for amount in (card.peak_memory_bytes, card.total_memory_bytes)
        )
        figures.append(f"up to {used} of {total} GiB of memory in use")
    figures += [
        f"clock held down by {CAUSES.get(reason, reason)} for up to {share:.0%} of train time"
        for reason, share in job.gpus.throttled_shares.items()
        if share >= _SMALLEST_THROTTLED_SHARE
    ]
    return ", ".join(figures)


def _energy(job: Job) -> str:
    gpus = job.gpus
    per_generated = gpus.generated_tokens_per_joule
    per_token = None if per_generated and job.never_trains else gpus.tokens_per_joule
    figures = [
        gpus.joules and f"{format_si(gpus.joules, 'J')}{' since the restart' * bool(job.totals.restarts)}",
        gpus.watts and f"{gpus.watts:,.0f} W per GPU",
        per_token and f"{format_si(per_token)} {_tokens_noun(job)} per joule",
        per_generated and f"{format_si(per_generated)} generated tokens per joule",
    ]
    return ", ".join(str(figure) for figure in figures if figure)


def _left(job: Job) -> str:
    forecast, left = job.forecast, job.left
    if forecast is None or forecast.done_steps == forecast.total_steps:
        return ""
    if forecast.done_steps is None:
        return "unknown, since the run was resumed from files that do not count its optimizer steps"
    done = f"{forecast.done_steps:,} of {forecast.total_steps:,} optimizer steps are done"
    if left is None:
        return f"unknown: {done}"
    worth = format_money(left.cost) if job.is_priced else _hours(left.device_seconds)
    condition = ", if the run is resumed" if job.status in ("finished", "failed", "stopped", "ended") else ""
    return f"about {format_seconds(left.seconds)} and {worth} at the pace so far{condition}; {done}"


def _meter(job: Job) -> str:
    if not job.meter_seconds:
        return ""
    # Against this process's own time, since `meter_seconds` starts again with each.
    part = ratio(job.meter_seconds, sum(job.first.reading.seconds.values()))
    return (
        f"{format_seconds(job.meter_seconds)} of counting and explaining, {format_percent(part)} of wall time"
    )


def _cost(job: Job) -> str:
    total, wasted = job.totals.total, job.totals.wasted
    if not job.is_priced:
        return f"{_hours(total.device_seconds)} so far, {spent(job, wasted)} of them without progress"
    per_generated = job.cost_per_million_generated_tokens
    # Generation is not paid for by the prompt.
    per_token = None if per_generated and job.never_trains else job.cost_per_million_tokens
    unpadded = " without padding" if job.totals.kept.padding_tokens else ""
    figures = [
        f"{format_money(total.cost)} so far, {format_money(wasted.cost)} of it without progress",
        per_token and f"{format_money(per_token)} per million {_tokens_noun(job)}{unpadded}",
        per_generated
        and f"{'at least ' * bool(job.sums.assumed_tokens)}{format_money(per_generated)} per million generated tokens",
        job.cost_per_exaflop and f"{format_money(job.cost_per_exaflop)} per exaFLOP",
    ]
    return ", ".join(str(figure) for figure in figures if figure)


def _decimals(job: Job) -> int:
    hours = job.totals.total.device_seconds / 3600
    return 1 if hours >= 100 else 2 if hours >= 1 else 4


def _hours(device_seconds: float) -> str:
    hours = device_seconds / 3600
    return f"{hours:,.1f} device-hours" if hours >= 1 else f"{hours:.4f} device-hours"


def _several(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"
