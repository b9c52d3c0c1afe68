"""The series that a rank's figures become."""

import re
from dataclasses import replace

import pytest
from prometheus_client import CollectorRegistry, Gauge

from mfu_meter import Meter
from mfu_meter.base.work import Traffic
from mfu_meter.export.collector import MeterCollector
from mfu_meter.goodput.forecast import Forecast
from mfu_meter.hardware.telemetry import Telemetry
from mfu_meter.snapshot import Details
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import KINDS, Step
from mfu_meter.timing.step_totals import BUCKET_SECONDS
from mfu_meter.timing.sums import Sums
from tests.export.generating import Policy
from tests.support.lin import Loop
from tests.support.programs import ROOT, value


def details_of(steps_by_bound=None, **reading):
    counts = [(steps_by_bound or {}).get(bound, 0) for bound in (*BUCKET_SECONDS, "over")]
    return Details("a", rank=1, world_size=2, reading=Reading(steps_by_bucket=counts, **reading))


def samples_of(collector):
    return [sample for family in collector.collect() for sample in family.samples]


def test_buckets_are_cumulative():
    details = details_of({0.01: 2, 1: 3, "over": 1}, bucketed_seconds=2 * 0.01 + 3 * 1 + 700)
    samples = samples_of(MeterCollector(lambda: details, {}, "1.0"))
    bounds = ("0.005", "0.01", "1.0", "600.0", "+Inf")
    assert [value(samples, "step_duration_seconds_bucket", le=le) for le in bounds] == [0, 2, 5, 5, 6]
    assert value(samples, "step_duration_seconds_count") == 2 + 3 + 1
    assert value(samples, "step_duration_seconds_sum") == 2 * 0.01 + 3 * 1 + 700


def test_every_series_has_the_labels_and_an_unknown_one_is_absent():
    details = details_of(sums=Sums(steps=4, samples=32))
    collector = MeterCollector(lambda: details, {"team": "nlp"}, "1.2.3")
    samples = samples_of(collector)
    assert all({"team": "nlp", "run": "a", "rank": "1"}.items() <= s.labels.items() for s in samples)
    assert (value(samples, "samples_total"), value(samples, "info", version="1.2.3")) == (32, 1)
    types = {family.name.removeprefix("mfu_meter_"): family.type for family in collector.collect()}
    assert (types["steps"], types["info"], types["step_duration_seconds"]) == (
        "counter",
        "gauge",
        "histogram",
    )
    assert not types.keys() & {"tokens", "model_flops", "recomputed_flops", "timed_flops", "run_cost"}


def test_a_phase_counter_never_falls():
    readings = iter([details_of(seconds={"eval": seconds}) for seconds in (5, 4.9, 6)])
    collector = MeterCollector(lambda: next(readings), {}, "1.0")
    assert [value(samples_of(collector), "phase_seconds_total", phase="eval") for _ in range(3)] == [5, 5, 6]


def bounded_counters(sums, bandwidth=1e12):
    details = replace(details_of(sums=sums), memory_bandwidth=bandwidth)
    samples = samples_of(MeterCollector(lambda: details, {}, "1.0"))
    return [value(samples, f"bounded_{name}seconds_total") for name in ("", "ideal_", "floor_", "streaming_")]


def test_the_bounded_counters_come_and_go_together():
    counted = Step(flops=2e12, peak_flops=1e12, traffic=Traffic(5e12, floor_seconds=6, streaming_seconds=3))
    given, no_bandwidth = replace(counted, traffic=None), replace(counted, traffic=Traffic(5e12))

    def after(*steps):
        """The first is not timed, and the others take 10 s each."""
        sums = Sums()
        for index, step in enumerate(steps):
            sums.add(step, 1, min(index, 1), 10 * min(index, 1), 0)
        return sums

    assert bounded_counters(after(counted)) == [0, 0, 0, 0]
    assert bounded_counters(after(counted, counted, given, counted)) == [2 * 10, 2 * 2, 2 * 6, 2 * 3]
    for sums in (after(), after(given), after(counted, given)):
        assert bounded_counters(sums) == [None] * 4
    assert bounded_counters(after(no_bandwidth), bandwidth=None) == [None] * 4


def test_a_rank_with_every_series_has_at_most_119_and_six_for_its_gpu_and_what_is_left(clock):
    loop, policy = Loop(clock), Policy(clock.sleep)
    registry = CollectorRegistry()
    with Meter(
        policy.model, registry=registry, peak_flops=1e9, memory_bandwidth=1e9, price_per_hour=1
    ) as meter:
        for _ in range(5):
            policy.round(meter)
        for phase in ("checkpoint", "eval", *"abcdefgh"):
            loop.spend(meter, phase, 1)
        samples = samples_of(registry)
    assert value(samples, "bounded_floor_seconds_total") and value(samples, "meter_seconds_total") is not None
    assert value(samples, "phase_seconds_total", phase="other_phases") == 4
    assert all(value(samples, "kind_seconds_total", kind=kind) for kind in KINDS)
    assert value(samples, "kind_streaming_seconds_total", kind="decode")
    assert (
        len(samples) + 4 <= 119
    )  # and `held_seconds`, `pipeline_bubble_ratio`, and two of a hung rank in a group
    telemetry = Telemetry(1, "thermal", 1, joules=1, throttled_shares={"thermal": 0.5, "power_cap": 0.5})
    details = replace(meter._core.details(), forecast=Forecast(10, 5, 1), telemetry=telemetry)
    # It has closed, so it has an end in place of an age. Only a scraper is told of its wait.
    assert len(samples_of(MeterCollector(lambda: details, {}, "1.0"))) == len(samples) + 6 - 1


def test_a_users_registry_finds_each_series_by_name(clock):
    registry = CollectorRegistry()
    with Meter(registry=registry, peak_flops=1e9) as meter:
        Loop(clock).steps(meter, 3)
    samples = samples_of(registry)
    for name in {sample.name for sample in samples}:
        assert samples_of(registry.restricted_registry([name])) == [
            each for each in samples if each.name == name
        ]
    page = (ROOT / "docs/metrics.md").read_text()
    for name in re.findall(r"^\| `(\w+).*?` \| (?:counter|gauge) ", page, re.M):  # also those that it lacks
        with pytest.raises(ValueError, match="Duplicated"):
            Gauge(f"mfu_meter_{name}", "", registry=registry)
