"""Turns a rank's figures into Prometheus series. docs/metrics.md lists them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mfu_meter import __version__
from mfu_meter.snapshot import Details
from mfu_meter.timing import phases
from mfu_meter.timing.reading import BUCKET_SECONDS

_MOST_USER_PHASES = 4

Values = float | Mapping[str, float] | None  # a mapping is by the series' one extra label


class Scrape(Collector):
    """One reading's series, beside the figures that they were made from."""

    def __init__(self, details: Details, families: list[Metric]) -> None:
        self.details = details
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class MeterCollector(Collector):
    def __init__(self, details: Callable[[], Details], labels: Mapping[str, str]) -> None:
        self.details = details
        self._labels = labels
        self._lock = threading.Lock()
        self._user_phases: list[str] = []
        self._highest: dict[str, float] = {}

    def own_registry(self) -> CollectorRegistry:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        return registry

    def collect(self) -> Iterable[Metric]:
        return self.moment().collect()

    def moment(self) -> Scrape:
        with self._lock:
            details = self.details()
            return Scrape(details, self._families(details))

    def _families(self, details: Details) -> list[Metric]:
        labels = {**self._labels, "run": details.run, "rank": str(details.rank)}
        families = [_histogram(details, labels), _info(details, labels)]
        for kind, rows in (("counter", self._counters(details)), ("gauge", self._gauges(details))):
            for name, values, help_text in rows:
                name, _, label = name.partition(" by ")
                family = Metric(f"mfu_meter_{name.removesuffix('_total')}", help_text, kind)
                if isinstance(values, Mapping):
                    for key, value in values.items():
                        family.add_sample(f"mfu_meter_{name}", {**labels, label: key}, value)
                elif values is not None:
                    family.add_sample(f"mfu_meter_{name}", labels, float(values))
                families += [family] if family.samples else []
        return families

    def _counters(self, details: Details) -> Iterator[tuple[str, Values, str]]:
        sums = details.reading.sums
        known = sums.model_flops is not None
        yield "steps_total", sums.steps, "Steps, one for each micro-batch."
        yield "optimizer_steps_total", sums.optimizer_steps, "Steps that updated the weights."
        yield "samples_total", sums.samples, "Samples trained on."
        yield "tokens_total", sums.tokens, "Tokens trained on, padding included."
        yield "model_flops_total", sums.model_flops, "Model FLOPs of forward and backward."
        yield "recomputed_flops_total", sums.recomputed_flops if known else None, "FLOPs computed twice."
        if sums.peak_flops:
            has_half = sums.bf16_capacity_flops or not sums.rated_seconds
            yield "timed_flops_total", sums.rated_flops, "Model FLOPs of timed steps."
            yield "timed_recomputed_flops_total", sums.rated_recomputed_flops, "Their recomputed FLOPs."
            yield (
                "timed_ideal_seconds_total",
                sums.rated_ideal_seconds,
                "Their FLOPs / their precision's peak.",
            )
            yield "timed_capacity_flops_total", sums.capacity_flops, "Their train time x the peak."
            if has_half:
                yield (
                    "timed_bf16_ideal_seconds_total",
                    sums.bf16_ideal_seconds,
                    "Their FLOPs / the 16-bit peak.",
                )
                yield (
                    "timed_bf16_capacity_flops_total",
                    sums.bf16_capacity_flops,
                    "Their train time x that peak.",
                )
            yield "timed_seconds_total", sums.rated_seconds, "Their train time."
            yield "timed_step_seconds_total", sums.rated_step_seconds, "Their time inside steps."
        yield "split_steps_total", sums.split_steps, "Timed steps that were split into parts."
        yield "step_part_seconds_total by part", sums.part_seconds, "Time in each part of the split steps."
        yield "phase_seconds_total by phase", self._settled_seconds(details), "This process's time by phase."
        yield "errors_total", details.errors, "Failures inside the meter, or of its disk or gateway."

    def _gauges(self, details: Details) -> Iterator[tuple[str, Values, str]]:
        sums, recent, totals = details.reading.sums, details.reading.recent, details.totals
        seconds = {phase: spend.seconds for phase, spend in totals.by_phase.items()}
        exact = details.flops_exact if sums.steps else None
        yield "mfu_ratio", recent.mfu, "MFU over about the last ten seconds of whole updates."
        yield "flops_per_second", recent.flops_per_second, "Model FLOP/s over the same window."
        yield (
            "peak_flops_per_second",
            recent.peak_flops or sums.peak_flops,
            "The peak for the precisions in use.",
        )
        yield "goodput_ratio", totals.goodput, "Kept step time over wall time, for the whole run."
        yield (
            "effective_mfu_ratio",
            totals.effective_mfu,
            "Kept FLOPs over wall time x peak, for the whole run.",
        )
        yield "run_seconds by phase", self._bounded(seconds), "The whole run's time by phase."
        shares = {"kept": totals.kept.spend, "wasted": totals.wasted}
        device_seconds = {key: spend.device_seconds / details.world_size for key, spend in shares.items()}
        costs = {key: spend.cost / details.world_size for key, spend in shares.items()}
        yield "run_device_seconds by outcome", device_seconds, "This rank's share of the run's device time."
        priced = totals.price_per_hour is not None
        yield "run_cost by outcome", costs if priced else None, "This rank's share of the run's cost."
        yield "restarts", totals.restarts, "Times that the run has been resumed."
        yield "last_step_timestamp_seconds", details.last_step_at, "When the last step ended."
        yield (
            "last_checkpoint_timestamp_seconds",
            details.last_checkpoint_at,
            "When the last checkpoint ended.",
        )
        yield "finished", details.finished, "1 once the run has ended without a failure."
        yield "flops_exact", exact, "1 if the count is exact, and 0 if it is an estimate or unknown."

    def _settled_seconds(self, details: Details) -> dict[str, float]:
        seconds = dict(details.reading.seconds)
        seconds[phases.OTHER] = seconds.get(phases.OTHER, 0) - details.reading.pending_seconds
        seconds[phases.COMPILE] = details.reading.finished_compile_seconds
        # An open phase is read off the host's clock, and the device's may later make it a little shorter.
        for phase, taken in self._bounded(seconds).items():
            self._highest[phase] = max(self._highest.get(phase, 0), taken)
        return dict(self._highest)

    def _bounded(self, seconds: Mapping[str, float]) -> dict[str, float]:
        bounded: dict[str, float] = {}
        for phase, taken in seconds.items():
            if phase not in phases.OF_A_RUN and phase not in self._user_phases:
                if len(self._user_phases) < _MOST_USER_PHASES:
                    self._user_phases.append(phase)
                else:
                    phase = phases.OVERFLOW
            bounded[phase] = bounded.get(phase, 0) + taken
        return bounded


def _histogram(details: Details, labels: dict[str, str]) -> Metric:
    name = "mfu_meter_step_duration_seconds"
    family = Metric(name, "Time inside each step, without compiling.", "histogram")
    counts = details.reading.steps_by_bucket
    for bound, count in zip((*BUCKET_SECONDS, float("inf")), accumulate(counts), strict=True):
        family.add_sample(f"{name}_bucket", {**labels, "le": floatToGoString(bound)}, count)
    family.add_sample(f"{name}_count", labels, sum(counts))
    family.add_sample(f"{name}_sum", labels, details.reading.bucketed_seconds)
    return family


def _info(details: Details, labels: dict[str, str]) -> Metric:
    family = Metric("mfu_meter_info", "Always 1. Its labels say what is measured, and against what.", "gauge")
    facts = {
        "device": details.device or "",
        "gpu_uuid": details.gpu_uuid,
        "hostname": details.hostname,
        "precision": details.precision or "",
        "attention": details.attention,
        "peak_source": (details.reading.sums.peak_flops and details.peak_source) or "",
        "version": __version__,
    }
    family.add_sample("mfu_meter_info", {**labels, **facts}, 1)
    return family
