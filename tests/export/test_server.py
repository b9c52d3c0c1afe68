import os
import signal
import socket
import subprocess
import threading
import urllib.parse

import prometheus_client
import pytest
from pytest import approx
from torch.utils.data import DataLoader

from mfu_meter import Meter
from tests.support.lin import LIN, Loop
from tests.support.programs import (
    answers,
    free_port,
    get,
    program,
    samples_in,
    scrape,
    start_python,
    value,
)

HOSTILE = 'a "run"\\ with\nlines, é, 名前 and ../../{x}'


def test_the_exposition_passes_promtool_and_keeps_text_as_text(clock):
    with Meter(port=0, run=HOSTILE, labels={"team": HOSTILE}, price_per_hour=2) as meter:
        Loop(clock).steps(meter, 3)
        Loop(clock).spend(meter, HOSTILE, 1)
        text = get(f"http://127.0.0.1:{meter.port}/metrics")
    checked = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    samples = samples_in(text)
    assert {(s.labels["run"], s.labels["team"], s.labels["rank"]) for s in samples} == {
        (HOSTILE, HOSTILE, "0")
    }
    assert value(samples, "phase_seconds_total", phase=HOSTILE) == 1


def test_the_series_carry_the_runs_figures(clock):
    with Meter(port=0, peak_flops=10 * LIN) as meter:
        Loop(clock).steps(meter, 5, 2)
        samples = scrape(meter.port)
    expected = {
        "steps_total": 5,
        "optimizer_steps_total": 5,
        "samples_total": 40,
        "tokens_total": None,
        "model_flops_total": 5 * LIN,
        "timed_flops_total": 4 * LIN,
        "timed_capacity_flops_total": 8 * 10 * LIN,
        "timed_ideal_seconds_total": 4 / 10,
        "timed_bf16_ideal_seconds_total": 4 / 10,
        "timed_seconds_total": 8,
        "step_duration_seconds_sum": 10,
        "mfu_ratio": 0.05,
        "goodput_ratio": 0.8,
        "flops_per_second": LIN / 2,
        "peak_flops_per_second": 10 * LIN,
        "finished": 0,
        "errors_total": 0,
    }
    assert {name: value(samples, name) for name in expected} == approx(expected)
    assert [value(samples, "step_duration_seconds_bucket", le=le) for le in ("1.0", "2.5")] == [0, 5]
    assert value(samples, "info", peak_source="user", precision="fp32", hostname=socket.gethostname()) == 1


def test_series_are_bounded_whatever_is_passed_to_phase(clock):
    with Meter(port=0, price_per_hour=1) as meter:
        for index in range(500):
            with meter.step(tokens=1, samples=1, flops=LIN):
                clock.sleep(1)
            Loop(clock).spend(meter, f"epoch {index}", 1)
        Loop(clock).spend(meter, "checkpoint", 1)
        samples = scrape(meter.port)
    assert len(samples) <= 89 and len(meter.snapshot().seconds) < 50
    assert sum(s.value for s in samples if s.name == "mfu_meter_phase_seconds_total") == 1001


def test_it_listens_on_loopback_and_frees_its_port():
    with Meter(port=(port := free_port())) as meter:
        assert meter._core._exporters.server._listener.server_address == ("127.0.0.1", port)
        scrape(port)
    assert not answers(f"http://127.0.0.1:{port}/metrics")
    with Meter(port=port) as again:
        assert again.port == port


def test_a_taken_port_costs_one_warning_that_says_where_the_metrics_are(clock, warnings):
    with socket.create_server(("127.0.0.1", 0)) as holder, Meter(port=holder.getsockname()[1]) as meter:
        Loop(clock).steps(meter, 2)
        assert value(scrape(meter.port), "steps_total") == 2
    (warning,) = warnings()
    assert f"127.0.0.1:{meter.port}/metrics" in warning


def test_the_local_rank_is_added_to_the_port(monkeypatch):
    for name, number in {"RANK": 11, "LOCAL_RANK": 3, "WORLD_SIZE": 16}.items():
        monkeypatch.setenv(name, str(number))
    with Meter(port=(port := free_port()) - 3):
        assert value(scrape(port), "steps_total", rank="11") == 0


@pytest.mark.parametrize(("names", "steps"), [(("same", "same"), [3]), (("one", "two"), [2, 3])])
def test_two_meters_in_one_registry_repeat_no_series(clock, names, steps):
    registry = prometheus_client.CollectorRegistry()
    for name, count in zip(names, (2, 3), strict=True):
        Loop(clock).steps(Meter(run=name, registry=registry, port=0), count)  # never closed, as in a notebook
    text = prometheus_client.generate_latest(registry).decode()
    assert [s.value for s in samples_in(text) if s.name == "mfu_meter_steps_total"] == steps
    assert text.count("# TYPE mfu_meter_steps_total") == 1
    assert "mfu_meter" not in prometheus_client.generate_latest().decode()


@pytest.mark.filterwarnings("ignore")
def test_scrapes_in_a_loop_while_a_dataloader_forks_each_epoch(clock, tmp_path):
    stop, scraped = threading.Event(), []

    def scrape_on():
        while not stop.is_set():
            scraped.append(value(scrape(meter.port), "steps_total"))

    with Meter(port=0, run_dir=tmp_path) as meter:
        loader = DataLoader(
            range(2), num_workers=2, collate_fn=lambda items: meter.snapshot().steps, timeout=120
        )
        scraper = threading.Thread(target=scrape_on)
        scraper.start()
        for _ in range(10):
            for _ in meter.batches(loader):
                Loop(clock).steps(meter, 1)
        stop.set()
        scraper.join()
    assert meter.snapshot().steps == 20
    assert scraped and scraped == sorted(scraped)


def test_a_forked_child_does_not_keep_the_port_of_a_parent_that_was_killed():
    script = """
import os, sys, time, mfu_meter
meter = mfu_meter.Meter(port=0)
if os.fork() == 0:
    print(meter.port, os.getpid(), flush=True)
time.sleep(300)
"""
    with start_python("-c", script) as parent:
        port, child = map(int, parent.stdout.readline().split())
        try:
            assert value(scrape(port), "steps_total") == 0
            parent.kill()
            parent.wait()
            socket.create_server(("127.0.0.1", port)).close()
        finally:
            parent.kill()
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize(
    "names",
    [
        {"mfu_meter_steps_total"},
        {"mfu_meter_mfu_ratio", "mfu_meter_step_duration_seconds_count", "mfu_meter_phase_seconds_total"},
        set(),
    ],
)
def test_a_scrape_may_ask_for_series_by_name_even_those_that_came_late(clock, names):
    with Meter(port=0, peak_flops=10 * LIN) as meter:
        Loop(clock).steps(meter, 3)
        wanted = urllib.parse.urlencode({"name[]": [*names, "no_such_series"]}, doseq=True)
        samples = samples_in(get(f"http://127.0.0.1:{meter.port}/metrics?{wanted}"))
    assert {sample.name for sample in samples} == names


def test_a_second_job_on_the_default_port_takes_one_that_the_stack_scrapes(monkeypatch, warnings):
    ports = range(first := free_port(), first + 8)
    monkeypatch.setattr("mfu_meter.export.exporters._SCRAPED_PORTS", ports)
    with socket.create_server(("127.0.0.1", first)), Meter(port=first) as meter:
        assert (meter.port, len(warnings())) == (ports[-1], 1)
