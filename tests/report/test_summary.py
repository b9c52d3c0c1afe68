"""The closing summary, and samples a second."""

import pytest
import torch
from pytest import approx
from rich.cells import cell_len

from mfu_meter import Meter
from mfu_meter.report.as_json import report_data
from mfu_meter.report.job import Job
from mfu_meter.report.summary import summary_text
from tests.report.test_findings import run
from tests.support.jobs import Attempt
from tests.support.lin import LIN, layer, rows
from tests.support.watched import Watched


def test_it_is_short_with_throughput_near_the_top_and_the_first_fix(clock, capsys):
    faults = {"wait": 1, "save": 10, "padded": 8, "recompute": True}
    run(clock, **faults, summary=True, price_per_hour=2, total_steps=500, run_dir="my runs/a", run="名" * 100)
    lines = capsys.readouterr().out.splitlines()
    text = " ".join(" ".join(lines).split())
    assert len(lines) <= 25 and max(map(cell_len, lines)) <= 80
    assert any(line.startswith("4 samples/s") for line in lines[:8])
    assert (
        "1. The data loader starves the device (gain: about 41.7% of wall time)" in text
        and "num_workers=2" in text
    )
    assert lines[-1] == "The whole report: mfu-meter report 'my runs/a'"


def test_a_hang_keeps_its_line(clock):
    watched, shown = Watched(clock, price_per_hour=1, total_steps=100), []
    watched.fetch(60, lambda: shown.append(summary_text(watched.meter._core.job(), "more")))
    assert "watched.py" in shown[0] and len(shown[0].splitlines()) <= 24


@pytest.mark.parametrize(("value", "has_waterfall"), [("1", False), ("FULL ", True), ("off", None)])
def test_the_option(clock, capsys, monkeypatch, value, has_waterfall):
    monkeypatch.setenv("MFU_METER_SUMMARY", value)
    Attempt(clock).steps(3).meter.close()
    out = capsys.readouterr().out
    assert ("Where the peak went" in out if out else None) == has_waterfall


def test_samples_a_second_are_of_the_timed_steps_and_the_jobs_are_of_all_ranks(clock, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "0")
    model = layer()
    with Meter(peak_flops=10 * LIN, flops_per_step=LIN) as meter:
        for size in (64, 8, 16, 8, 16):
            with meter.step(batch := rows(size)):
                model(batch).sum().backward()
                clock.sleep(2)
    assert meter.snapshot().samples_per_second == meter.metrics()["samples_per_second"] == approx(48 / 8)
    assert report_data(Job([meter._core.details()]))["samples_per_second"] == approx(4 * 48 / 8)


def test_samples_that_are_unknown_in_some_steps_have_no_rate(clock):
    with Meter(peak_flops=10 * LIN, flops_per_step=LIN) as meter:
        for batch in [torch.ones(8, 4), {"a": torch.ones(3, 4), "b": torch.ones(5, 4)}] * 3:
            with meter.step(batch):
                clock.sleep(1)
    assert meter.snapshot().samples_per_second is None and "samples_per_second" not in meter.metrics()
