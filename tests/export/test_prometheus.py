"""Against Debian's own Prometheus and node_exporter."""

import json
import time

import pytest
from pytest import approx

from mfu_meter import Meter
from tests.support.lin import LIN, Loop, layer, rows
from tests.support.programs import get, program, prometheus, query, samples_in, serving, value
from tests.support.time import eventually

HOSTILE = 'a "run"/../with\nlines, é'
MFU = "sum(rate(mfu_meter_timed_ideal_seconds_total[1m])) / sum(rate(mfu_meter_timed_seconds_total[1m]))"


@pytest.mark.slow
def test_prometheus_scrapes_a_run_of_known_step_time_and_sees_it_finish(tmp_path):
    model, peak, ends = layer(), LIN / 0.1 / 0.4, []  # 40% MFU at 100 ms a step
    meter = Meter(model, port=0, peak_flops=peak)
    with prometheus(tmp_path, {"static_configs": [{"targets": [f"127.0.0.1:{meter.port}"]}]}, "500ms") as url:
        with meter:
            eventually(lambda: query(url, "mfu_meter_steps_total"))
            for _ in range(60):
                with meter.step(batch := rows()):
                    model(batch).sum().backward()
                    time.sleep(0.1)
                ends.append(time.perf_counter())
        # By a stopwatch outside the meter, since a busy machine oversleeps.
        known = LIN / ((ends[-1] - ends[0]) / 59) / peak
        eventually(lambda: [most for _, most in query(url, "max_over_time(mfu_meter_finished[1m])")] == [1])
        assert query(url, MFU)[0][1] == approx(known, rel=0.03)


@pytest.mark.slow
def test_prometheus_discovers_free_ports_and_the_files_go_at_exit(tmp_path, clock):
    folder = tmp_path / "targets"
    meters = [Meter(port=0, discovery_dir=folder, run=run, exit_wait_seconds=0) for run in ("plain", HOSTILE)]
    eventually(lambda: len(list(folder.glob("*.json"))) == 2)
    targets = {json.loads(path.read_text())[0]["targets"][0] for path in folder.glob("*.json")}
    assert targets == {f"127.0.0.1:{meter.port}" for meter in meters}
    with prometheus(tmp_path, {"file_sd_configs": [{"files": [f"{folder}/*.json"]}]}) as url:
        runs = {"plain", HOSTILE}
        eventually(lambda: {labels["run"] for labels, _ in query(url, "mfu_meter_steps_total")} == runs)
    for meter in meters:
        meter.close()
    assert not list(folder.iterdir())


def test_node_exporter_serves_the_textfiles_of_two_runs(tmp_path, clock):
    folder = tmp_path / "textfiles"
    for run, steps in (("plain", 2), (HOSTILE, 3)):
        with Meter(textfile_dir=folder, run=run) as meter:
            Loop(clock).steps(meter, steps)
    flags = (
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={folder}",
    )
    with serving(program("prometheus-node-exporter", "node_exporter"), *flags, ready="/metrics") as url:
        text = get(f"{url}/metrics")
    samples = samples_in(text)
    assert "node_textfile_scrape_error 0" in text
    assert [value(samples, "steps_total", run=run) for run in ("plain", HOSTILE)] == [2, 3]
    assert value(samples, "finished", run=HOSTILE) == 1
    assert [path.parent for path in tmp_path.rglob("*.prom")] == [folder, folder]


def test_a_resume_leaves_no_file_under_the_provisional_name(tmp_path):
    with Meter(run="first") as first:
        state = first.state_dict()
    with Meter(textfile_dir=tmp_path) as meter:
        eventually(lambda: list(tmp_path.glob("*.prom")))
        meter.load_state_dict(state)
    assert [path.name for path in tmp_path.iterdir()] == ["mfu_meter-first-0.prom"]
