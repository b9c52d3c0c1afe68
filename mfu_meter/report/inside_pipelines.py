"""The findings about a pipeline: a stage that the others wait for, and too few micro-batches."""

from mfu_meter.base.quantities import format_percent as percent
from mfu_meter.base.quantities import format_seconds
from mfu_meter.report.finding import FEWEST_STEPS, SHORTEST_LOSS_SECONDS, Finding
from mfu_meter.report.job import Job
from mfu_meter.report.pipelines import JobPipeline

_LOST_SHARE = 0.1  # of a step. It is a judgement, not a measurement.


def findings_inside_pipelines(job: Job) -> list[Finding]:
    pipeline = job.pipeline
    if pipeline is None or job.step_kind.sums.timed_steps < FEWEST_STEPS:
        return []
    return [finding for check in (_slow_stage, _bubble) if (finding := check(job, pipeline))]


def _slow_stage(job: Job, pipeline: JobPipeline) -> Finding | None:
    stage, busiest, share = pipeline.slow_stage, pipeline.busiest, pipeline.imbalance_share
    if stage is None or not _is_large(pipeline, share):
        return None
    return Finding(
        "slow_stage",
        f"Stage {stage}, on rank {busiest.first_rank}, holds the pipeline up",
        f"It computes for {format_seconds(busiest.stage_seconds[stage])} a step, and the other stages for "
        f"{format_seconds(pipeline.seconds_beside(stage))}.",
        share * job.step_kind.share,
        "Move layers from it to the others. An embedding, or a head with its loss, can weigh as much as several.",
    )


def _bubble(job: Job, pipeline: JobPipeline) -> Finding | None:
    share, count = pipeline.fill_share, pipeline.microbatches
    if not _is_large(pipeline, share):
        return None
    who = "Even the busiest rank" if pipeline.is_whole else f"Rank {pipeline.busiest.first_rank}"
    action = f"Use more micro-batches: {2 * count} would make a step up to {percent(share / 2)} shorter."
    if pipeline.is_whole:
        action += " Interleaved and zero-bubble schedules wait less too."
    else:
        action += " It may also be a slower stage: with a run_dir, `mfu-meter report` compares them."
    return Finding(
        "pipeline_bubble",
        "The pipeline's stages wait for each other",
        f"{who} has nothing to compute for {percent(share)} of each step, with {count} micro-batches.",
        share * job.step_kind.share,
        action,
    )


def _is_large(pipeline: JobPipeline, share: float) -> bool:
    return share >= _LOST_SHARE and share * pipeline.step_seconds >= SHORTEST_LOSS_SECONDS
