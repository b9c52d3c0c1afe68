"""The clock and the tensor pipes, on the stand-in for NVML. The figures are an H100's, from docs/h100.md."""

import pytest
import torch
from prometheus_client import CollectorRegistry
from pytest import approx

from mfu_meter import Meter
from mfu_meter.hardware.nvml import rated_megahertz
from mfu_meter.hardware.table import one_card
from mfu_meter.report.as_json import report_data
from tests.support import nvml
from tests.support.lin import LIN, Loop, rows
from tests.support.nvml import OWN, sample
from tests.support.programs import value

PEAK = 989.4e12


@pytest.fixture
def driver(monkeypatch, tmp_path):
    driver = nvml.installed_driver(monkeypatch, tmp_path)
    nvml.train_on(monkeypatch, OWN, "NVIDIA H100 80GB HBM3")
    driver["has_gpm"], driver["highest_clock"] = 1, 1980
    return driver


class Run:
    """Its toy steps are as short as gives this MFU, and each is followed by a sample."""

    def __init__(self, clock, driver, mfu, megahertz, busy, **options):
        clock.now = 0.0  # where a float can tell nanoseconds apart
        self.card, self.loop, self.seconds = driver.cards[OWN], Loop(clock), LIN / PEAK / mfu
        self.card.clock, self.card.tensor_permille = megahertz, round(1000 * busy)
        self.registry, self.model = CollectorRegistry(), self.loop.model
        options = {"memory_bandwidth": 1e30, "explain": "off", **options}
        self.meter = Meter(registry=self.registry, **options)
        self.steps(1)

    def steps(self, count):
        for _ in range(count):
            with self.meter.step(batch := rows()):
                self.loop.clock.sleep(self.seconds)
                with torch.autocast("cpu", torch.bfloat16):
                    output = self.model(batch)
                output.sum().backward()
            sample(self.meter)
        return self

    def data(self):
        return report_data(self.meter._core.job())

    def kinds(self):
        return [each["kind"] for each in self.data()["findings"]]


@pytest.mark.parametrize(
    ("name", "highest", "published"),
    [
        ("H100 SXM", 1980, 1830),
        ("H100 PCIe", 1755, 1620),
        ("A100 SXM4 80GB", 1410, 1410),
        ("T4", 1590, 1590),
        ("RTX 4090", 3105, 2520),
        ("RTX A2000", 2100, 1200),
    ],
)
def test_the_clock_of_a_datasheets_peak(name, highest, published):
    card = one_card(name)
    assert rated_megahertz(card.half_peak / card.sm_count, highest) == approx(published, rel=0.003)


@pytest.mark.parametrize(
    ("mfu", "megahertz", "busy", "by_the_card"),
    [(0.694, 1372, 0.937, 0.702), (0.531, 1549, 0.623, 0.527), (0.632, 1265, 0.915, 0.632)],
)
def test_a_bare_matmul_at_the_power_cap(clock, driver, mfu, megahertz, busy, by_the_card):
    driver.cards[OWN].reasons = nvml.POWER_CAP
    run = Run(clock, driver, mfu, megahertz, busy).steps(200)
    got, data, ratio = run.meter.snapshot(), run.data(), megahertz / 1830
    for figures in (vars(got), data):
        assert (figures["mfu"], figures["clock_ratio"]) == approx((mfu, ratio), abs=0.001)
        assert figures["tensor_utilization"] == approx(by_the_card, abs=0.001)
    series = [each for family in run.registry.collect() for each in family.samples]
    assert value(series, "gpu_clock_ratio") == approx(ratio, abs=0.001)
    assert value(series, "gpu_tensor_utilization_ratio") == approx(by_the_card, abs=0.001)
    (rest,) = (row for row in data["waterfall"] if row["cause"] == "rest_of_step")
    parts = {part["cause"]: part["share"] for part in rest["parts"]}
    assert (parts["clock"], parts["unexplained"]) == approx((mfu / ratio - mfu, 1 - mfu / ratio), abs=0.01)
    assert f"of a possible {min(ratio, 0.75):.0%}" in data["verdict"] and run.kinds() == []
    run.meter.close()
    assert (driver["gpm_samples"], driver["users"], got.errors) == (0, 0, 0)


def test_a_fast_clock_under_light_work_does_not_raise_what_is_possible(clock, driver):
    data = Run(clock, driver, 0.1, 1980, 0.093).steps(5).data()
    assert (data["clock_ratio"], data["possible_mfu"]) == approx((1980 / 1830, 0.75), abs=0.001)
    assert "clock" not in {part["cause"] for row in data["waterfall"] for part in row.get("parts", ())}


def test_what_a_job_reaches_is_possible(clock, driver):
    data = Run(clock, driver, 0.79, 1600, 0.9).steps(5).data()
    assert data["possible_mfu"] == approx(1600 / 1830, abs=0.001)


def test_evaluation_and_what_follows_the_last_step_are_left_out(clock, driver):
    run = Run(clock, driver, 0.4, 1830, 0.4).steps(4)
    run.card.clock, run.card.tensor_permille = 1300, 900
    with run.meter.phase("eval"):
        clock.sleep(9 * run.seconds)
        sample(run.meter)
        clock.sleep(run.seconds)
    run.card.clock = 1830
    run.steps(1)  # whose sample is half of evaluation
    run.card.tensor_permille = 400
    run.steps(4)
    run.card.clock, run.card.tensor_permille = 345, 0
    clock.sleep(50 * run.seconds)
    run.meter.close()
    got = run.meter.snapshot()
    assert (got.clock_ratio, got.tensor_utilization) == approx((1, 0.4), abs=0.001)


@pytest.mark.parametrize(
    ("hfu", "by_the_card", "is_named"),
    [(0.127, 0.118, False), (0.089, 0.11, False), (0.007, 0.02, False), (0.114, 0.192, True)],
    ids=["experts", "ResNet-50", "EfficientNet-B0", "Stable Diffusion"],
)
def test_unseen_work_is_named_only_after_a_second_count(clock, driver, hfu, by_the_card, is_named):
    run = Run(clock, driver, hfu, 1830, by_the_card).steps(1)
    assert run.kinds() == []
    deep_counts = run.meter._core.recorder.estimator.traffic
    run.steps(8)
    assert run.kinds() == ["unseen_work"] * is_named
    assert (deep_counts.latest[-1].number > 1) == is_named
    assert not is_named or "19.2% of peak" in run.data()["findings"][0]["evidence"]


def test_with_no_count_the_report_has_the_cards_figure_and_no_mfu(clock, driver):
    run = Run(clock, driver, 0.4, 1830, 0.4)
    run.meter.close()
    run.meter, run.model = Meter(), lambda batch: batch * 2
    report = " ".join(run.steps(5).meter.report().split())
    assert "MFU unknown tensor utilisation 40.0%" in report and run.data()["mfu"] is None


@pytest.mark.parametrize("lack", ["before Hopper", "no permission", "no row"])
def test_what_the_card_does_not_give_is_absent_with_no_warning(clock, driver, monkeypatch, warnings, lack):
    driver["has_gpm"], driver["gpm_error"] = (
        lack != "before Hopper",
        nvml.NO_PERMISSION * (lack == "no permission"),
    )
    if lack == "no row":
        nvml.train_on(monkeypatch, OWN)
    got = Run(clock, driver, 0.4, 1830, 0.4, peak_flops=PEAK).steps(3).meter.snapshot()
    assert (got.clock_ratio, got.tensor_utilization) == (
        None if lack == "no row" else approx(1, abs=0.001),
        None,
    )
    assert warnings() == []
