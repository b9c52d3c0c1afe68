"""Turns a rank's figures into Prometheus series. docs/metrics.md lists them."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mfu_meter.base.hangs import RANKS, Activity
from mfu_meter.base.text import as_text
from mfu_meter.export.kinds import Kinds
from mfu_meter.export.rising import Rising
from mfu_meter.hardware.telemetry import NOT_THROTTLED, Telemetry
from mfu_meter.snapshot import Details
from mfu_meter.timing import phases
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import ROLLOUT_WAIT, TRAIN
from mfu_meter.timing.step_totals import BUCKET_SECONDS
from mfu_meter.timing.sums import Sums

_PREFIX = "mfu_meter_"
# Each adds two series to every rank. With the overflow phase, users' names add at most ten.
_MOST_USER_PHASES = 4
# Until a job trains, these count its outermost calls.
_OF_STEPS = ("steps_total", "samples_total", "tokens_total")

_Kind = type[CounterMetricFamily] | type[GaugeMetricFamily]


class Scrape(Collector):
    """A rank's series at one moment, beside the figures that they were made from.

    Every series gets `labels`. One whose value is unknown is left out, and no counter falls.
    """

    def __init__(self, details: Details, labels: Mapping[str, str], rising: Rising) -> None:
        self.details = details
        self._rising = rising
        self._labels = {**labels, "run": details.run, "rank": str(details.rank)}
        self._families: list[Metric] = []

    def collect(self) -> Iterable[Metric]:
        return self._families

    def counter(self, name: str, value: float | None, about: str) -> None:
        if value is not None:
            self._add(CounterMetricFamily, name, self._rising.value((name, ""), value), about, {})

    def gauge(self, name: str, value: float | None, about: str, **labels: str) -> None:
        self._add(GaugeMetricFamily, name, value, about, labels)

    def counter_by(self, label: str, name: str, values: Mapping[str, float], about: str) -> None:
        risen = {key: self._rising.value((name, key), value) for key, value in values.items()}
        self._add_by(CounterMetricFamily, label, name, risen, about)

    def gauge_by(self, label: str, name: str, values: Mapping[str, float], about: str) -> None:
        self._add_by(GaugeMetricFamily, label, name, values, about)

    def histogram(self, name: str, counts: Mapping[float, int], total: float, about: str) -> None:
        """`counts` is by upper bound, and is not cumulative."""
        family = HistogramMetricFamily(_PREFIX + name, about, labels=[*self._labels])
        buckets = list(zip(map(floatToGoString, counts), accumulate(counts.values()), strict=True))
        family.add_metric([*self._labels.values()], buckets, total)
        self._families.append(family)

    def _add(self, kind: _Kind, name: str, value: float | None, about: str, extra: Mapping[str, str]) -> None:
        if value is not None:
            family = kind(_PREFIX + name, about, labels=[*self._labels, *extra])
            family.add_metric([*self._labels.values(), *extra.values()], float(value))
            self._families.append(family)

    def _add_by(self, kind: _Kind, label: str, name: str, values: Mapping[str, float], about: str) -> None:
        if values:
            family = kind(_PREFIX + name, about, labels=[*self._labels, label])
            for key, value in values.items():
                family.add_metric([*self._labels.values(), key], value)
            self._families.append(family)


class MeterCollector(Collector):
    """Any thread may scrape. The lock guards what it keeps between scrapes: phase names, and counters' values."""

    def __init__(self, details: Callable[[], Details], labels: Mapping[str, str], version: str) -> None:
        self.details = details
        self._labels = labels
        self._version = version
        owner = {
            "user": os.environ.get("SLURM_JOB_USER") or os.environ.get("USER"),
            "team": os.environ.get("SLURM_JOB_ACCOUNT"),
        }
        self._owner = {name: labels.get(name, as_text(text or "")) for name, text in owner.items()}
        self._lock = threading.Lock()
        self._user_phases: list[str] = []
        self._rising = Rising()
        self._has_trained = False

    def collect(self) -> Iterable[Metric]:
        return self.scrape().collect()

    def scrape(self) -> Scrape:
        with self._lock:
            details = self.details()
            self._note_training(details)
            scrape = Scrape(details, self._labels, self._rising)
            _add_step_durations(scrape)
            _add_info(scrape, self._version)
            _add_status(scrape, self._owner)
            _add_work(scrape, details.reading.sums)
            _add_padding_and_bubble(scrape, details.reading)
            _add_timed_steps(scrape, details.reading.sums)
            _add_bounded_steps(scrape, details.reading.sums)
            _add_kinds(scrape, Kinds(details.reading.by_kind))
            _add_process(scrape, self._phase_counters(details))
            _add_recent_speed(scrape)
            if activity := details.activity:
                _add_activity(scrape, activity, self._with_few_phases({activity.phase: activity.seconds}))
            run_seconds = {phase: spend.seconds for phase, spend in details.totals.by_phase.items()}
            _add_whole_run(scrape, self._with_few_phases(run_seconds))
            _add_what_is_left(scrape)
            _add_gpu(scrape, details.telemetry or Telemetry())
            return scrape

    def _note_training(self, details: Details) -> None:
        trained = details.reading.by_kind.get(TRAIN)
        if trained and trained.steps and not self._has_trained:
            self._has_trained = True
            self._rising.carry_over(_OF_STEPS)

    def _phase_counters(self, details: Details) -> dict[str, float]:
        seconds = dict(details.reading.seconds)
        # Time that may yet move to another phase is held back.
        seconds[phases.OTHER] = seconds.get(phases.OTHER, 0) - details.reading.pending_seconds
        seconds[phases.EVAL] = seconds.get(phases.EVAL, 0) - details.reading.held_seconds
        for phase, taken in details.reading.open_seconds.items():
            seconds[phase] -= taken
        seconds[phases.COMPILE] = details.reading.finished_compile_seconds
        return self._with_few_phases(seconds)

    def _with_few_phases(self, seconds: Mapping[str, float]) -> dict[str, float]:
        """The first of the user's phases keep their names, and the rest are added up under one."""
        bounded: dict[str, float] = {}
        for phase, taken in seconds.items():
            if phase not in (*phases.OF_A_RUN, ROLLOUT_WAIT) and phase not in self._user_phases:
                if len(self._user_phases) < _MOST_USER_PHASES:
                    self._user_phases.append(phase)
                else:
                    phase = phases.OVERFLOW
            bounded[phase] = bounded.get(phase, 0) + taken
        return bounded


@dataclass(eq=False)
class Served(Collector):
    """A rank's series, and those from which the rules tell whether a finish would have been seen."""

    collector: MeterCollector
    exit_wait_seconds: float
    is_discovery_only: bool

    def collect(self) -> Iterable[Metric]:
        scrape = self.collector.scrape()
        about = "The longest that a finished run waits for its last scrapes."
        scrape.gauge("exit_wait_seconds", self.exit_wait_seconds, about)
        about = "1 if only discovery_dir tells of this port, so that a finish takes the target away."
        scrape.gauge("discovery_only", self.is_discovery_only or None, about)
        return scrape.collect()


def _add_step_durations(scrape: Scrape) -> None:
    reading = scrape.details.reading
    counts = dict(zip((*BUCKET_SECONDS, math.inf), reading.steps_by_bucket, strict=True))
    about = "Time inside each step, without compiling."
    scrape.histogram("step_duration_seconds", counts, reading.bucketed_seconds, about)


def _add_info(scrape: Scrape, version: str) -> None:
    details = scrape.details
    # Not an InfoMetricFamily, which OpenMetrics would show with another type and family name.
    scrape.gauge(
        "info",
        1,
        "Always 1. Its labels say what is measured, and against what.",
        device=details.device or "",
        gpu_uuid=details.gpu_uuid,
        hostname=details.hostname,
        precision=details.precision or "",
        attention=details.attention,
        peak_source=(details.reading.sums.peak_flops and details.peak_source) or "",
        version=version,
    )


def _add_status(scrape: Scrape, owner: Mapping[str, str]) -> None:
    details, gauge = scrape.details, scrape.gauge
    gauge("owner_info", 1, "Always 1. Its labels say whose run it is.", **owner)
    gauge(
        "status", 1, "Always 1. Its label says how the run is doing, or how it ended.", status=details.status
    )
    gauge("finished", details.finished, "1 once the run has come to its end.")
    about = "When this attempt began. Absent while a checkpoint may still change the run's name."
    gauge("start_timestamp_seconds", details.started_at, about)
    if details.closed:
        gauge("end_timestamp_seconds", details.taken_at, "When the meter closed.", status=details.status)


def _add_work(scrape: Scrape, sums: Sums) -> None:
    scrape.counter("steps_total", sums.steps, "Steps, one for each micro-batch.")
    scrape.counter("optimizer_steps_total", sums.optimizer_steps, "Steps that updated the weights.")
    scrape.counter("samples_total", sums.samples, "Samples trained on.")
    scrape.counter("tokens_total", sums.tokens, "Tokens trained on, padding included.")
    if sums.model_flops is not None:
        scrape.counter("model_flops_total", sums.model_flops, "Model FLOPs of forward and backward.")
        scrape.counter("recomputed_flops_total", sums.recomputed_flops, "FLOPs computed twice.")
    scrape.counter("bytes_moved_total", sums.bytes_moved, "The least traffic to and from device memory.")


def _add_padding_and_bubble(scrape: Scrape, reading: Reading) -> None:
    scrape.counter("unpadded_tokens_total", reading.unpadded_tokens, "Tokens trained on, without padding.")
    about = "The share of step time in which this rank's stages had nothing to compute."
    scrape.gauge("pipeline_bubble_ratio", reading.pipeline_bubble, about)


def _add_timed_steps(scrape: Scrape, sums: Sums) -> None:
    if not sums.peak_flops:
        return
    counter = scrape.counter
    counter("timed_flops_total", sums.rated_flops, "Model FLOPs of timed steps.")
    counter("timed_recomputed_flops_total", sums.rated_recomputed_flops, "Their recomputed FLOPs.")
    counter("timed_ideal_seconds_total", sums.rated_ideal_seconds, "Their FLOPs / their precision's peak.")
    counter("timed_capacity_flops_total", sums.capacity_flops, "Their train time x the peak.")
    # These start at zero with the others, and go once a timed step shows that there is no 16-bit peak.
    if sums.bf16_capacity_flops or not sums.rated_seconds:
        counter("timed_bf16_ideal_seconds_total", sums.bf16_ideal_seconds, "Their FLOPs / the 16-bit peak.")
        counter("timed_bf16_capacity_flops_total", sums.bf16_capacity_flops, "Their train time x that peak.")
    counter("timed_seconds_total", sums.rated_seconds, "Their train time.")
    counter("timed_step_seconds_total", sums.rated_step_seconds, "Their time inside steps.")


def _add_bounded_steps(scrape: Scrape, sums: Sums) -> None:
    """They have a train time of their own, since a step whose FLOPs were given has a peak and no floor."""
    bandwidth, counter = scrape.details.memory_bandwidth, scrape.counter
    scrape.gauge("memory_bandwidth_bytes_per_second", bandwidth, "What the ceiling and MBU assume.")
    # They start at zero with the other timed counters, and go if the first timed step has no floor.
    may_follow = bandwidth and sums.peak_flops and sums.bytes_moved and not sums.rated_seconds
    if sums.floor_seconds or may_follow:
        counter(
            "bounded_seconds_total", sums.bounded_seconds, "Train time of timed steps with a known floor."
        )
        counter("bounded_ideal_seconds_total", sums.bounded_ideal_seconds, "Their FLOPs / the peak.")
        counter("bounded_floor_seconds_total", sums.floor_seconds, "The least time that their ops can take.")
        about = "Their bytes of matmuls, convolutions and attention / the bandwidth."
        counter("bounded_streaming_seconds_total", sums.streaming_seconds, about)


def _add_kinds(scrape: Scrape, kinds: Kinds) -> None:
    by_kind = partial(scrape.counter_by, "kind")
    by_kind("kind_seconds_total", kinds.seconds, "Time inside the timed steps, calls and waits of each kind.")
    by_kind("kind_ideal_seconds_total", kinds.ideal_seconds, "Their FLOPs / the peak.")
    about = "Their bytes of matmuls, convolutions and attention / the bandwidth."
    by_kind("kind_streaming_seconds_total", kinds.streaming_seconds, about)
    by_kind("kind_tokens_total", kinds.tokens, "The tokens that went through them, padding included.")
    scrape.counter("rollouts_total", kinds.rollouts, "Rollouts that have ended.")
    generated = scrape.details.reading.sums.generated_tokens
    if generated is not None or kinds.generates:  # from zero, so that a rate sees the first generation's
        scrape.counter("generated_tokens_total", generated or 0, "Tokens that generation produced.")


def _add_process(scrape: Scrape, phase_seconds: Mapping[str, float]) -> None:
    sums = scrape.details.reading.sums
    scrape.counter("split_steps_total", sums.split_steps, "Timed steps that were split into parts.")
    about = "Time in each part of the split steps."
    scrape.counter_by("part", "step_part_seconds_total", sums.part_seconds, about)
    scrape.counter_by("phase", "phase_seconds_total", phase_seconds, "This process's time by phase.")
    about = "Time that may be a rollout or evaluation, and is in no phase's counter yet."
    scrape.gauge("held_seconds", scrape.details.reading.held_seconds or None, about)
    about = "What counting and explaining have cost."
    scrape.counter("meter_seconds_total", scrape.details.meter_seconds, about)
    about = "Failures inside the meter, or of its disk or gateway."
    scrape.counter("errors_total", scrape.details.errors, about)


def _add_activity(scrape: Scrape, activity: Activity, age: Mapping[str, float]) -> None:
    scrape.gauge_by(
        "phase", "phase_age_seconds", age, "The time since the last progress, in the phase that it is in."
    )
    scrape.gauge("collectives_started", activity.collectives, "In all of this rank's process groups.")
    if still := scrape.details.stillness:
        scrape.gauge(
            "waits_for_ranks", still.waits_for == RANKS, "While it stands still: 1 if it waits for others."
        )


def _add_recent_speed(scrape: Scrape) -> None:
    recent, share = scrape.details.reading.recent, scrape.details.reading.recent_share
    peak_flops = recent.peak_flops or scrape.details.reading.sums.peak_flops
    scrape.gauge(
        "mfu_ratio",
        scrape.details.reading.recent_mfu,
        "MFU over about the last ten seconds of whole updates.",
    )
    speed = recent.flops_per_second and recent.flops_per_second * share
    scrape.gauge("flops_per_second", speed, "Model FLOP/s over the same window.")
    scrape.gauge("peak_flops_per_second", peak_flops, "The peak for the precisions in use.")


def _add_whole_run(scrape: Scrape, phase_seconds: Mapping[str, float]) -> None:
    details, totals = scrape.details, scrape.details.totals
    gauge, gauge_by = scrape.gauge, scrape.gauge_by
    gauge("goodput_ratio", totals.goodput, "Kept step time over wall time, for the whole run.")
    gauge(
        "effective_mfu_ratio", details.effective_mfu, "Kept FLOPs over wall time x peak, for the whole run."
    )
    gauge_by("phase", "run_seconds", phase_seconds, "The whole run's time by phase.")
    spends = {"kept": totals.kept.spend, "wasted": totals.wasted}
    device_seconds = {key: spend.device_seconds / details.world_size for key, spend in spends.items()}
    gauge_by("outcome", "run_device_seconds", device_seconds, "This rank's share of the run's device time.")
    if totals.price_per_hour is not None:
        costs = {key: spend.cost / details.world_size for key, spend in spends.items()}
        gauge_by("outcome", "run_cost", costs, "This rank's share of the run's cost.")
    generated = totals.kept.generated_tokens / details.world_size
    gauge("run_generated_tokens", generated or None, "This rank's share of the run's kept generated tokens.")
    gauge("restarts", totals.restarts, "Times that the run has been resumed.")
    gauge("last_step_timestamp_seconds", details.last_step_at, "When a step, call or rollout last ended.")
    gauge("last_checkpoint_timestamp_seconds", details.last_checkpoint_at, "When the last checkpoint ended.")
    if details.reading.sums.steps or details.reading.sums.calls:
        about = "1 if the count is exact, and 0 if it is an estimate or unknown."
        gauge("flops_exact", details.flops_exact, about)


def _add_what_is_left(scrape: Scrape) -> None:
    details, left = scrape.details, scrape.details.left
    if left is None:
        return
    scrape.gauge("run_remaining_seconds", left.seconds, "The time that the run's remaining steps will take.")
    if details.totals.price_per_hour is not None:
        scrape.gauge("run_remaining_cost", left.cost / details.world_size, "This rank's share of their cost.")


def _add_gpu(scrape: Scrape, gpu: Telemetry) -> None:
    scrape.counter("gpu_energy_joules_total", gpu.joules, "The whole card's energy since the first step.")
    scrape.gauge("gpu_utilization_ratio", gpu.latest_utilization, "The share of time in which a kernel ran.")
    scrape.gauge("gpu_clock_ratio", gpu.latest_clock_ratio, "The clock over the one that the peak is for.")
    about = "The share of time in which the tensor pipes were busy, times that ratio."
    scrape.gauge("gpu_tensor_utilization_ratio", gpu.latest_tensor_utilization, about)
    scrape.gauge("gpu_memory_used_bytes", gpu.memory_bytes, "The card's memory in use, by all processes.")
    if reason := gpu.latest_throttle_reason:  # one series, and not one for each reason, to keep them few
        about = "1 while the card's clock is held down. The label says why."
        scrape.gauge("gpu_throttled", reason != NOT_THROTTLED, about, reason=reason)
