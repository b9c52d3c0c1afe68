"""The report as plain data, for `--json`. Fields may be added; a change of meaning raises the version."""

from dataclasses import asdict
from typing import Any

from mfu_meter.report.clock import possible_mfu
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job, Part
from mfu_meter.report.rest_of_step import parts_of_rest
from mfu_meter.report.runs import Runs
from mfu_meter.report.verdict import verdict
from mfu_meter.snapshot import figures_by_kind, figures_by_name, snapshot_of
from mfu_meter.timing.sums import ratio

FORMAT = "mfu_meter.report"


def report_data(job: Job) -> dict[str, Any]:
    ranks = [
        {
            "hostname": rank.hostname,
            **asdict(snapshot_of(rank)),
            "profile": rank.profile and asdict(rank.profile),
        }
        for rank in ([] if job.steps is None else job.ranks)
    ]
    findings = [asdict(finding) for finding in findings_of(job)]
    return figures_data(job) | {"verdict": verdict(job), "findings": findings, "ranks": ranks}


def figures_data(job: Job) -> dict[str, Any]:
    """The part that is quick to make, however many ranks there are."""
    sums, totals, first = job.sums, job.totals, job.first
    return {
        "format": FORMAT,
        "version": 1,
        "run": first.run,
        "status": job.status,
        "hang": job.hang and asdict(job.hang),
        "world_size": first.world_size,
        "reporting_ranks": len(job.ranks),
        "device": first.device,
        "model": first.model,
        "precision": first.precision,
        "attention": first.attention,
        "peak_flops": sums.peak_flops,
        "peak_source": first.peak_source,
        "steps": job.steps,
        "samples": job.samples,
        "tokens": sums.tokens,
        "unpadded_tokens": job.unpadded_tokens,
        "padding_share": job.padding_share,
        "model_flops": sums.model_flops,
        "masked_out_share": job.masked_out_share,
        "flops_exact": job.flops_exact,
        "flops_error": job.flops_error,
        "flops_are_given": first.flops_are_given,
        "uncounted_ops": job.uncounted_ops,
        "flops_per_second": sums.flops_per_second,
        "step_seconds": ratio(sums.timed_seconds, sums.timed_steps),
        "tokens_per_second": job.tokens_per_second,
        "samples_per_second": job.samples_per_second,
        "speed_error": job.speed_error,
        "unpadded_tokens_per_second": job.unpadded_tokens_per_second,
        "mfu": sums.mfu,
        "compute_mfu": sums.compute_mfu,
        "bf16_mfu": sums.bf16_mfu,
        "hfu": sums.hfu,
        "bytes_moved": sums.bytes_moved,
        "ceiling_mfu": job.ceiling_mfu,
        "mbu": job.mbu,
        "memory_bandwidth": first.memory_bandwidth,
        "modules": {name: asdict(each) for name, each in figures_by_name(job.module_rows).items()},
        "module_rows": [asdict(row) for row in job.module_rows],
        "by_kind": _by_kind(job),
        "tokens_per_second_by_kind": {name: kind.tokens_per_second for name, kind in job.kinds.items()},
        "generated_tokens": sums.generated_tokens,
        "pipeline_bubble": job.pipeline_bubble,
        "meter_seconds": job.meter_seconds,
        "goodput": totals.goodput,
        "effective_mfu": job.effective_mfu,
        "wall_seconds": job.wall_seconds,
        "seconds": {phase: spend.seconds for phase, spend in totals.by_phase.items()},
        "restarts": totals.restarts,
        "device_hours": totals.total.device_seconds / 3600,
        "cost": totals.total.cost if job.is_priced else None,
        "cost_per_million_tokens": job.cost_per_million_tokens,
        "cost_per_million_generated_tokens": job.cost_per_million_generated_tokens,
        "cost_per_exaflop": job.cost_per_exaflop,
        "total_steps": job.forecast.total_steps if job.forecast else None,
        "done_steps": job.forecast.done_steps if job.forecast else None,
        "remaining_seconds": job.left.seconds if job.left else None,
        "remaining_cost": job.left.cost if job.left and job.is_priced else None,
        "joules": job.gpus.joules,
        "tokens_per_joule": job.gpus.tokens_per_joule,
        "generated_tokens_per_joule": job.gpus.generated_tokens_per_joule,
        "gpu_utilization": job.gpus.utilization,
        "clock_ratio": job.gpus.clock_ratio,
        "tensor_utilization": job.gpus.tensor_utilization,
        "possible_mfu": possible_mfu(job),
        "waterfall": [_row(job, part) for part in job.waterfall],
        "left_out": [asdict(file) for file in job.left_out],
    }


def runs_data(runs: Runs) -> dict[str, Any]:
    return {
        "runs": [
            {"folder": each.folder, "in_totals": each.folder not in runs.repeated, **report_data(each.job)}
            for each in runs.listed
        ],
        "totals": {
            "runs": len(runs.jobs),
            "wall_seconds": runs.total.seconds,
            "device_hours": runs.total.device_seconds / 3600,
            "cost": runs.cost,
            "runs_without_price": runs.unpriced,
            "mfu": runs.mfu,
            "goodput": runs.goodput,
            "effective_mfu": runs.effective_mfu,
        },
    }


def _by_kind(job: Job) -> dict[str, dict[str, Any]]:
    """Amounts are the sums of all ranks, as the job's are. The seconds are their mean, of the same processes."""
    figures = figures_by_kind({name: kind.sums for name, kind in job.kinds.items()})
    return {
        name: {**asdict(each), "seconds": each.seconds / len(job.ranks)} for name, each in figures.items()
    }


def _row(job: Job, part: Part) -> dict[str, Any]:
    row: dict[str, Any] = {
        "cause": part.cause,
        "share": part.share,
        "seconds": part.spend.seconds,
        "device_hours": part.spend.device_seconds / 3600,
        "cost": part.spend.cost if job.is_priced else None,
    }
    if part.cause == "rest_of_step":
        row["parts"] = [_row(job, each) for each in parts_of_rest(job)]
    return row
