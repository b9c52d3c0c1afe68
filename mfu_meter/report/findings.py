"""What is holding a job back, ranked by what fixing each should gain."""

from __future__ import annotations

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

from mfu_meter.base.hangs import rank_names
from mfu_meter.base.quantities import format_percent as percent
from mfu_meter.base.quantities import format_seconds
from mfu_meter.goodput.status import FAILED, SILENT
from mfu_meter.report.finding import FEWEST_STEPS, LARGE_SHARE, SHORTEST_LOSS_SECONDS, Finding
from mfu_meter.report.from_cards import throttled, unseen_work
from mfu_meter.report.inside_pipelines import findings_inside_pipelines
from mfu_meter.report.inside_rollouts import findings_inside_rollouts
from mfu_meter.report.inside_steps import findings_inside_steps
from mfu_meter.report.job import Job
from mfu_meter.report.settings import setting
from mfu_meter.report.step_costs import costs_of
from mfu_meter.report.step_times import between_seconds, timed_ranks, train_seconds, wait_seconds
from mfu_meter.report.stragglers import findings_across_ranks
from mfu_meter.report.tuning import findings_of_settings
from mfu_meter.run_dir import hang as hangs
from mfu_meter.timing import phases
from mfu_meter.timing.sums import ratio

_MOST_FINDINGS = 3  # the summary ends every run, so it stays short

# The thresholds are judgements of what is worth a user's time, not measurements.
_DATA_WAIT_SHARE = 0.1  # of train time
_BETWEEN_STEPS_SHARE = 0.25  # higher, since every loop has some work between steps
# Of wall time. Lower, since these are the whole run's losses, and the fix can win back nearly all of each.
_CHECKPOINT_SHARE = _STALL_SHARE = 0.05
_RECOMPILE_SHARE = 0.02
# In a tiny model's step, the loop's own Python is a large share. This floor keeps that from being a finding.
_SHORTEST_IDLE_SECONDS = 0.005
_FEWEST_CHECKPOINTS = 2  # one alone may be the final save, which has no interval to tune
_FEWEST_RECOMPILES = 3  # one or two are normal, as torch.compile finds out which sizes vary
_HIGHEST_GEFORCE_MFU = 1.2  # these cards boost past the clock that their datasheets assume
_MOST_OPS_NAMED = 5
_MOST_WORKERS = 16
_NOT_GIVEN = "Take MFU as an estimate: flops_per_step does not cover the calls of a rollout or of inference."
_FROM_MODULES = ("slow_module", "outside_model", "uneven_steps")
_OF_RANKS = ("straggler", "uneven_ranks", "garbage_collection")
_LONG_STARTUP_SECONDS = 300  # in less, a run is simply short

_found: WeakKeyDictionary[Job, list[Finding]] = WeakKeyDictionary()


def findings_of(job: Job) -> list[Finding]:
    if job not in _found:  # a report asks several times, and a large job's replay takes seconds
        _found[job] = _find(job)
    return _found[job]


def _find(job: Job) -> list[Finding]:
    found = [finding for check in _CHECKS if (finding := check(job))]
    found += findings_across_ranks(job)
    found = list({each.kind: each for each in sorted(found, key=lambda each: each.gain)}.values())
    of_settings = findings_of_settings(job, costs_of(job))
    inside = of_settings + findings_inside_steps(job, {each.kind for each in of_settings})
    # The table of modules is the ranks' mean, in which one slow rank would look like a fault of the model.
    has_straggler = any(finding.kind in _OF_RANKS for finding in found)
    found += [each for each in inside if not has_straggler or each.kind not in _FROM_MODULES]
    found += findings_inside_rollouts(job) + findings_inside_pipelines(job)
    is_hanging = job.hang is not None and job.hang.ongoing
    found.sort(key=lambda each: (not (is_hanging and each.kind == "hang"), -each.gain))
    # It gains nothing, but casts doubt on all the rest, and nothing else in a report would say so.
    unseen = [each for each in found if each.kind == "unseen_work"]
    return [each for each in found if each not in unseen][: _MOST_FINDINGS - len(unseen)] + unseen


def _data_wait(job: Job) -> Finding | None:
    ranks = timed_ranks(job)
    if not ranks:
        return None
    # Take the median rank's wait: one rank's slow loader is reported as a straggler instead.
    wait = sorted(map(wait_seconds, ranks))[(len(ranks) - 1) // 2]
    share = wait / train_seconds(job)
    if share < _DATA_WAIT_SHARE or wait < SHORTEST_LOSS_SECONDS:
        return None
    # Workers that load side by side keep up if there is one for each step that a batch takes to load.
    workers = min(math.ceil(1 / max(1 - share, 1e-3)), _MOST_WORKERS)
    action = f"{setting(job, 'workers', workers=workers)}, or if it has workers, {workers} times as many."
    if not job.gpus.may_idle_for(share):
        action += " The GPU is busy meanwhile, so first look for what the loader runs on it."
    return Finding(
        "data_wait",
        "The data loader starves the device"
        if job.gpus.may_idle_for(share)
        else "Fetching batches takes long",
        f"Each step waits {format_seconds(wait)} for its batch, {percent(share)} of train time.",
        job.share(phases.DATA_WAIT),
        action,
        is_bound=False,
    )


def _between_steps(job: Job) -> Finding | None:
    if job.sums.timed_steps < FEWEST_STEPS:
        return None
    idle = min(between_seconds(rank) for rank in job.ranks)
    share = idle / train_seconds(job)
    if share < _BETWEEN_STEPS_SHARE or idle < _SHORTEST_IDLE_SECONDS:
        return None
    action = "Look at logging, callbacks and hand-written batching. meter.batches and meter.phase can tell them apart."
    if job.never_trains:
        action = (
            "Prepare the next inputs, and handle the last outputs, in another thread while the model runs."
        )
    elif job.sums.optimizer_steps and job.sums.split_steps and not job.optimizer_share:
        action = "The update runs outside meter.step, so its time is here. Move it inside, to see how much it takes."
    elif not job.sums.optimizer_steps:
        action = (
            "No torch optimizer was seen, so the update is probably there. Use one with fused=True, or write it with "
            "torch._foreach ops, or take more samples for each update."
        )
    return Finding(
        "between_steps",
        "Much of the time passes between steps",  # in which the device may well be busy
        f"{format_seconds(idle)} pass between steps, {percent(share)} of train time, outside any fetch.",
        job.share(phases.OTHER),
        action,
    )


def _checkpoints(job: Job) -> Finding | None:
    totals, by_phase = job.totals, job.totals.by_phase
    saving, lost = job.share(phases.CHECKPOINT), job.share(phases.LOST)
    is_final_save = totals.checkpoints < _FEWEST_CHECKPOINTS and not lost
    if saving + lost < (LARGE_SHARE if is_final_save else _CHECKPOINT_SHARE):
        return None
    if job.never_trains:
        return _saving_outputs(job, saving, lost)
    up_seconds = job.wall_seconds - by_phase[phases.DOWNTIME].seconds
    save_seconds = ratio(by_phase[phases.CHECKPOINT].seconds, totals.checkpoints)
    evidence, action = [], f"{setting(job, 'saving')}."
    if save_seconds:
        evidence.append(
            f"A checkpoint blocks training for {format_seconds(save_seconds)} every "
            f"{format_seconds(up_seconds / totals.checkpoints)}, {percent(saving)} of wall time."
        )
    if totals.restarts:
        seconds_per_failure = up_seconds / totals.restarts
        evidence.append(
            f"The run has failed once every {format_seconds(seconds_per_failure)}, losing "
            f"{format_seconds(by_phase[phases.LOST].seconds)} of steps."
        )
        # Saving for c every t costs c / t, and a failure every m loses t / 2m. The sum is least at sqrt(2 c m).
        if save_seconds:
            best = format_seconds(math.sqrt(2 * save_seconds * seconds_per_failure))
            action = f"The best interval is about {best}. Saving in the background allows a shorter one."
        else:
            action = "Save checkpoints regularly."
    title = "Checkpoints block training" if saving >= lost else "Failures lose too much work"
    return Finding(
        "checkpoints", title, " ".join(evidence) or "Steps were rolled back.", saving + lost, action
    )


def _saving_outputs(job: Job, saving: float, lost: float) -> Finding:
    """A job that never trains has no weights to save."""
    if saving >= lost:
        title, phase, what = "Saving blocks the job", phases.CHECKPOINT, "It has taken"
        action = "Write in a background thread, or less often."
    else:
        title, phase, what = "Failures lose too much work", phases.LOST, "Restarts have discarded the work of"
        action = "Keep outputs as they are made, with meter.state_dict() beside them, and resume after the last one."
    evidence = f"{what} {format_seconds(job.totals.by_phase[phase].seconds)}."
    return Finding("checkpoints", title, evidence, max(saving, lost), action)


def _recompiles(job: Job) -> Finding | None:
    worst = max((rank.reading for rank in job.ranks), key=lambda reading: reading.recompile_seconds)
    share = ratio(worst.recompile_seconds, job.wall_seconds) or 0
    if worst.recompiles < _FEWEST_RECOMPILES or share < _RECOMPILE_SHARE:
        return None
    return Finding(
        "recompiles",
        "The model keeps recompiling",
        f"{worst.recompiles} {_steps_noun(job)} after the first compiled again, "
        f"for {format_seconds(worst.recompile_seconds)}.",
        share,
        "Run with TORCH_LOGS=recompiles to see why. Pass dynamic=True, or pad to a few fixed shapes.",
    )


def _compiling(job: Job) -> Finding | None:
    share = job.share(phases.COMPILE)
    if share < LARGE_SHARE or _recompiles(job) is not None:
        return None
    seconds = format_seconds(job.totals.by_phase[phases.COMPILE].seconds)
    is_repeated = job.totals.restarts > 0
    return Finding(
        "compile",
        "Compiling takes much of the run",
        f"It took {seconds}, {percent(share)} of wall time"
        + (", over all restarts." if is_repeated else "."),
        share,
        "Keep TORCHINDUCTOR_CACHE_DIR on storage that outlives a restart."
        if is_repeated
        else "A longer run pays this once. For short ones, keep TORCHINDUCTOR_CACHE_DIR between runs, compile only "
        "the repeated block, or do not compile.",
    )


def _evaluation(job: Job) -> Finding | None:
    share = job.share(phases.EVAL)
    # In a live run, some of it may yet turn out to be rollouts.
    held = ratio(max(rank.reading.held_seconds for rank in job.ranks), job.wall_seconds) or 0
    if job.steady_share(share - held) < LARGE_SHARE or job.sums.timed_calls < FEWEST_STEPS:
        return None
    evaluating, training = (job.totals.by_phase[phase].seconds for phase in (phases.EVAL, phases.STEP))
    return Finding(
        "evaluation",
        "Evaluation takes much of the run",
        f"It took {format_seconds(evaluating)}, against {format_seconds(training)} of steps.",
        share,
        "Evaluate less often or on fewer batches, or evaluate saved checkpoints in a job of their own.",
    )


def _own_phase(job: Job) -> Finding | None:
    phase = max(job.totals.by_phase.keys() - {*phases.OF_A_RUN}, key=job.share, default=None)
    if (
        phase is None
        or job.steady_share(job.share(phase)) < LARGE_SHARE
        or job.sums.timed_calls < FEWEST_STEPS
    ):
        return None
    return Finding(
        "phase",
        f"The phase {phase!r} takes much of the run",
        f"No step ran for its {format_seconds(job.totals.by_phase[phase].seconds)}.",
        job.share(phase),
        "Run it less often, or in another thread or process while steps go on.",
    )


def _startup(job: Job) -> Finding | None:
    seconds, starts = job.totals.by_phase[phases.STARTUP].seconds, job.totals.restarts + 1
    if job.share(phases.STARTUP) < LARGE_SHARE or seconds < _LONG_STARTUP_SECONDS:
        return None
    return Finding(
        "startup",
        "Starting up takes much of the run",
        f"Each start took {format_seconds(seconds / starts)} "
        f"to get through its first {'call' if job.passes else 'step'}.",
        job.share(phases.STARTUP),
        "Prepare the data in a job without GPUs, and keep the weights and the data on fast storage near the host.",
    )


def _downtime(job: Job) -> Finding | None:
    if job.share(phases.DOWNTIME) < LARGE_SHARE:
        return None
    seconds = job.totals.by_phase[phases.DOWNTIME].seconds / max(job.totals.restarts, 1)
    return Finding(
        "downtime",
        "The run waits long to restart",
        f"It was down for {format_seconds(seconds)} before each restart.",
        job.share(phases.DOWNTIME),
        "Restart it automatically, with torchrun's --max-restarts or the scheduler's requeueing.",
    )


def _stalls(job: Job) -> Finding | None:
    if job.share(phases.STALL) - _hung_share(job) < _STALL_SHARE:
        return None
    seconds = format_seconds(job.totals.by_phase[phases.STALL].seconds)
    evidence = f"Steps overran what their FLOPs need by {seconds}."
    action = "Look for a slow collective or filesystem, or for evaluation or saving that runs inside a step."
    if job.has_rollouts:
        evidence = f"Steps, calls or waits overran their usual time by {seconds}."
        action = "Look for a slow collective or filesystem, or for an environment, a reward or a server that hangs."
    return Finding("stalls", "Steps stall", evidence, job.share(phases.STALL), action)


def _hung_share(job: Job) -> float:
    return min(ratio(job.hang.seconds, job.wall_seconds) or 0, 1) if job.hang else 0


def _hang(job: Job) -> Finding | None:
    hang = job.hang
    if hang is None or not (
        hang.ongoing or job.status in (FAILED, SILENT) or _hung_share(job) >= _STALL_SHARE
    ):
        return None
    first, hosts = hang.groups[0], {rank.rank: rank.hostname for rank in job.ranks}
    host = f" on {hosts[hang.ranks[0]]}" if hang.ranks and hosts.get(hang.ranks[0]) else ""
    if not hang.ranks:
        action = "Look at what the ranks share, such as the network or storage, and at their devices' errors in dmesg."
    elif first.stack:
        action = f"Look at {first.own_line or first.stack[-1]}{host}."
    elif first.phase not in (hangs.SILENT, hangs.CLOSED):  # its stack was not sent over the network
        action = f"Look in the log of rank {hang.ranks[0]}{host} for its line, or run mfu-meter top there."
    else:
        action = (
            f"See whether the process of rank {hang.ranks[0]} still exists, and if so, run py-spy dump on it."
        )
    title, has = ("The job hangs", "has") if hang.ongoing else ("The job has hung", "had")
    cause = f", because of {rank_names(hang.ranks)}" if hang.ranks and job.first.world_size > 1 else ""
    evidence = f"It {has} made no progress for {format_seconds(hang.seconds)}{cause}."
    return Finding("hang", title, evidence, _hung_share(job), action)


def _untrusted(job: Job) -> Finding | None:
    sums, title = job.sums, "The FLOP count cannot be fully trusted"
    if not job.computing:
        return None
    # Over all kinds, the waits and the slower kinds would hide one that is above the peak.
    fastest = max(kind.sums.compute_mfu or 0 for kind in job.kinds.values())
    has_calls = any(kind.sums.calls > kind.sums.steps for kind in job.passes)
    if job.uncounted_ops:
        evidence = f"The work inside {', '.join(job.uncounted_ops[:_MOST_OPS_NAMED])} is not counted."
        action = "Give it a formula with mfu_meter.register_op" + (
            "." if has_calls else ", or pass flops_per_step."
        )
    elif sums.model_flops is None:
        evidence, action = "No FLOPs were counted.", _NOT_GIVEN if has_calls else "Pass flops_per_step."
    elif not job.flops_exact:
        unknown = (
            f"the FLOPs of {sums.unknown_steps:,} of the {_steps_noun(job)} are unknown, and are left out."
        )
        estimated = f"{percent(ratio(sums.estimated_flops, sums.model_flops))} of it is estimated."
        reasons = job.doubts or [unknown if sums.unknown_steps else estimated]
        evidence, steps = f"It is inexact: {' '.join(reasons)}", job.step_kind.sums
        is_in_steps = not has_calls or steps.estimated_flops or steps.unknown_steps
        action = "For an exact figure, pass flops_per_step." if is_in_steps else _NOT_GIVEN
    elif sums.peak_flops is None:
        title, evidence = (
            "The peak is unknown",
            f"There is no figure for {job.first.device} in this precision.",
        )
        action = "Pass peak_flops. `mfu-meter calibrate` measures it."
    elif fastest > (_HIGHEST_GEFORCE_MFU if "GeForce" in str(job.first.device) else 1):
        title, evidence = (
            "The peak or the count is wrong",
            f"{'Some work' if job.has_rollouts else 'Steps'} ran at {percent(fastest)} of peak.",
        )
        action = "Check peak_flops, precision and flops_per_step."
    else:
        return None
    return Finding("trust", title, evidence, 0, action)


def _steps_noun(job: Job) -> str:
    return "steps and calls" if job.passes else "steps"


_CHECKS: tuple[Callable[[Job], Finding | None], ...] = (
    _data_wait,
    _between_steps,
    throttled,
    unseen_work,
    _checkpoints,
    _recompiles,
    _compiling,
    _evaluation,
    _own_phase,
    _startup,
    _downtime,
    _stalls,
    _hang,
    _untrusted,
)
