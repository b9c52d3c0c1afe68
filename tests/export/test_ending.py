"""How the end of a run reaches its scrapers, and what real Prometheus servers make of it."""

import json
import multiprocessing
import signal
import time
import urllib.request
from contextlib import ExitStack

import pytest
import yaml

from mfu_meter import Meter
from tests.support.lin import LIN
from tests.support.programs import (
    ROOT,
    free_port,
    listens,
    prometheus,
    query,
    samples_in,
    start_python,
    value,
)
from tests.support.time import eventually

# It trains until its input is closed.
JOB = """
import select, signal, sys, mfu_meter
signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job lacks
meter = mfu_meter.Meter(peak_flops=1e12)
print(meter.port, flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    with meter.step(flops=1e9):
        select.select([], [], [], 0.1)
"""


def job(cleanup, run, **options):
    variables = {
        f"MFU_METER_{name.upper()}": str(text) for name, text in {"run": run, "port": 0, **options}.items()
    }
    process = cleanup.enter_context(start_python("-c", JOB, env=variables, stdin=-1))
    cleanup.callback(process.kill)
    return process


def scraped(port, headers=None):
    """One scrape, after which the meter knows of a scraper but not of its interval."""
    headers = headers or {"Accept": "application/openmetrics-text"}
    with urllib.request.urlopen(
        urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers=headers)
    ) as got:
        return samples_in(got.read().decode())


def runs(url, promql):
    return {labels["run"] for labels, _ in query(url, promql)}


def stepped(meter):
    for _ in range(2):
        with meter.step(flops=LIN):
            pass
    return meter


@pytest.mark.slow
def test_two_replicas_page_for_a_kill_and_for_no_clean_finish(tmp_path):
    rules = yaml.safe_load((ROOT / "grafana/prometheus/rules.yml").read_text())
    rules["groups"][0]["interval"] = "500ms"
    (tmp_path / "rules.yml").write_text(json.dumps(rules))
    (targets := tmp_path / "targets").mkdir()
    port = free_port()
    scraping = {
        "file_sd_configs": [{"files": [f"{targets}/*.json"]}],
        "static_configs": [{"targets": [f"127.0.0.1:{port}"]}],
    }
    with ExitStack() as cleanup:
        clean, killed = (job(cleanup, run, discovery_dir=targets) for run in ("clean", "killed"))
        trial = stepped(Meter(run="trial", port=port, peak_flops=1e12))
        # A scrape every 2 s is as slow for a wait of 1 ms as one every minute is for the default.
        hasty = [
            stepped(Meter(run=f"hasty-{seconds}", port=0, discovery_dir=targets, exit_wait_seconds=seconds))
            for seconds in (0, 0.001)
        ]
        eventually(lambda: len(list(targets.glob("*.json"))) == 4)
        replicas = []
        for name in ("a", "b"):
            (tmp_path / name).mkdir()
            replica = prometheus(tmp_path / name, scraping, "2s", rule_files=[tmp_path / "rules.yml"])
            replicas.append(cleanup.enter_context(replica))
        eventually(lambda: all(len(runs(url, "run:mfu_meter_may_miss_finish:bool")) == 5 for url in replicas))

        killed.send_signal(signal.SIGKILL)
        for meter in (*hasty, trial):
            meter.close()
        next_trial = cleanup.enter_context(Meter(run="next trial", port=port))
        _, said = clean.communicate()
        assert (clean.returncode, next_trial.port) == (0, port)
        assert "for Prometheus to scrape the end" in said and "exit_wait_seconds=0" in said
        assert [path.name for path in targets.iterdir()] == ["mfu_meter-killed-0.json"]

        def ever(url, matcher):
            return runs(url, f"max_over_time(ALERTS{{{matcher}}}[1h])")

        for url in replicas:
            eventually(lambda: runs(url, "mfu_meter_finished") == {"next trial"})  # noqa: B023
            eventually(lambda: len(runs(url, "run:mfu_meter_crashed:bool")) == 3)  # noqa: B023
            eventually(lambda: len(ever(url, 'alertname="TrainingEndUnknown"')) == 2)  # noqa: B023
            assert runs(url, "max_over_time(mfu_meter_finished[1h]) == 1") == {"clean", "trial"}
            assert ever(url, 'alertname="TrainingEndUnknown"') == {"hasty-0", "hasty-0.001"}
            # The meters in this process stand still after two steps.
            assert ever(url, 'severity="critical", alertname!="TrainingStalled"') == {"killed"}
        next_trial.close(failed=True)


@pytest.mark.slow
@pytest.mark.parametrize("cut_short", ["by its bound", "by Ctrl-C"])
def test_an_exit_that_waits_for_a_scraper_that_never_returns_ends_well(tmp_path, cut_short):
    seconds = 4 if cut_short == "by its bound" else 300
    with ExitStack() as cleanup:
        process = job(cleanup, "a", discovery_dir=tmp_path, exit_wait_seconds=seconds)
        scraped(port := int(process.stdout.readline()))
        process.stdin.close()
        assert f"waiting up to {seconds} s" in process.stderr.readline()
        assert listens(port) and list(tmp_path.glob("*.json"))
        if cut_short == "by Ctrl-C":
            process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read(), list(tmp_path.iterdir())) == (0, "", [])


@pytest.mark.parametrize(
    "headers", [None, {"Accept": "text/plain;version=0.0.4"}, {"X-Prometheus-Scrape-Timeout-Seconds": "soon"}]
)
def test_the_port_and_the_target_stay_until_the_scraper_has_come(tmp_path, headers):
    with Meter(port=0, discovery_dir=tmp_path) as meter:
        samples = scraped(meter.port, headers)
    assert (value(samples, "exit_wait_seconds"), value(samples, "discovery_only")) == (35, 1)
    assert value(scraped(meter.port, {"Accept": "*/*"}), "finished") == 1  # curl does not count
    assert len(list(tmp_path.iterdir())) == 1
    assert value(scraped(meter.port, headers), "finished") == 1
    eventually(lambda: not listens(meter.port), seconds=10)
    assert not list(tmp_path.iterdir())


def test_with_the_wait_off_nothing_stays_and_nothing_is_said(tmp_path, warnings):
    with Meter(port=0, discovery_dir=tmp_path, exit_wait_seconds=0) as meter:
        assert value(scraped(meter.port), "exit_wait_seconds") == 0
    assert (listens(meter.port), list(tmp_path.iterdir()), warnings()) == (False, [], [])


@pytest.mark.parametrize(("scrapes", "seconds", "files"), [(0, 0, 0), (2, 20, 0), (2, 0, 1)])
def test_a_failure_never_waits_and_leaves_its_target_only_where_that_is_the_one_sign(
    tmp_path, scrapes, seconds, files
):
    meter = Meter(port=0, discovery_dir=tmp_path, exit_wait_seconds=seconds)
    for _ in range(scrapes):
        scraped(meter.port)
    meter.close(failed=True)
    assert (listens(meter.port), len(list(tmp_path.iterdir()))) == (False, files)


def test_a_finish_outlives_the_trials_that_take_its_port_even_one_that_fails():
    port = free_port()
    with Meter(run="first", port=port):
        scraped(port)
    with Meter(run="second", port=port):
        pass
    Meter(run="third", port=port).close(failed=True)
    finished = {s.labels["run"]: s.value for s in scraped(port) if s.name == "mfu_meter_finished"}
    assert finished == {"first": 1, "second": 1}
    eventually(lambda: not listens(port), seconds=10)


@pytest.mark.parametrize("is_same_port", [True, False])
def test_a_run_that_goes_on_in_a_new_meter_repeats_no_series_and_keeps_its_target(tmp_path, is_same_port):
    options = {"run": "same", "port": free_port() if is_same_port else 0, "discovery_dir": tmp_path}
    with Meter(**options) as first:
        scraped(first.port)
    second, path = Meter(**options), tmp_path / "mfu_meter-same-0.json"
    expected = [{"targets": [f"127.0.0.1:{second.port}"]}]
    second._core._exporters._discovery()  # as its worker does
    assert value(scraped(first.port), "finished") == (0 if is_same_port else 1)
    eventually(lambda: first._core._exporters._discovery._path is None)
    assert json.loads(path.read_text()) == expected
    second.close(failed=True)


def promised_by_a_run(folder):
    with Meter(port=0, discovery_dir=folder) as meter:
        samples = scraped(meter.port)
    return value(samples, "exit_wait_seconds"), value(samples, "discovery_only")


@pytest.mark.filterwarnings("ignore")
def test_a_pools_worker_promises_no_wait_since_it_is_killed_after_its_last_task(tmp_path):
    """The rules then read its end as one for an unknown reason, and do not page."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(promised_by_a_run, [tmp_path]).get(120) == (0, None)


def test_the_exit_waits_for_one_more_scrape_of_a_server_of_the_users_own():
    script = """
import sys, prometheus_client, mfu_meter
prometheus_client.start_http_server(int(sys.argv[1]), "127.0.0.1")
with mfu_meter.Meter(registry=prometheus_client.REGISTRY):
    print("open", flush=True)
    sys.stdin.read()
"""
    with start_python("-c", script, port := free_port(), stdin=-1) as process:
        process.stdout.readline()
        for seconds in (3, 0):
            assert value(scraped(port), "finished") == 0
            time.sleep(seconds)
        process.stdin.close()
        time.sleep(3)
        assert (value(scraped(port), "finished"), process.wait(20)) == (1, 0)
