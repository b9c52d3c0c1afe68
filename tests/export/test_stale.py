"""What dead jobs leave in a folder or on a gateway does not pile up."""

import os
import time

import pytest
from prometheus_client import CollectorRegistry, Gauge, push_to_gateway

from mfu_meter import Meter
from mfu_meter.export.collector import MeterCollector
from mfu_meter.export.push import Push
from mfu_meter.snapshot import Details
from mfu_meter.timing.timeline import Timeline
from tests.support.programs import get, program, samples_in, serving
from tests.support.time import eventually

HOUR = 3600


@pytest.mark.parametrize(("option", "suffix"), [("discovery_dir", ".json"), ("textfile_dir", ".prom")])
def test_a_new_job_removes_the_meters_files_that_are_over_two_hours_old(tmp_path, option, suffix):
    ages = {
        "mfu_meter-dead-0": 3 * HOUR,
        "mfu_meter-recent-0": HOUR,
        "node": 9 * HOUR,
        "mfu_meter-mine": 9 * HOUR,
    }
    for name, age in ages.items():
        (path := tmp_path / f"{name}{suffix}").touch()
        os.utime(path, (time.time() - age,) * 2)
    with Meter(run="new", port=0, **{option: tmp_path}):
        eventually(lambda: not (tmp_path / f"mfu_meter-dead-0{suffix}").exists())
        left = {path.stem for path in tmp_path.glob(f"*{suffix}")}
    assert left == ages.keys() - {"mfu_meter-dead-0"} | {"mfu_meter-new-0"}


def test_a_live_jobs_target_is_kept_fresh(tmp_path, monkeypatch):
    monkeypatch.setattr("mfu_meter.export.stale.SWEEP_SECONDS", 0)
    with Meter(run="old", port=0, discovery_dir=tmp_path) as meter:
        eventually((path := tmp_path / "mfu_meter-old-0.json").exists)
        os.utime(path, (0, 0))
        meter._core._exporters.refresh()
        eventually(lambda: path.stat().st_mtime > time.time() - HOUR)


def test_a_new_job_deletes_the_meters_groups_that_have_long_been_still(monkeypatch):
    monkeypatch.setattr("mfu_meter.export.push.STALE_SECONDS", 1)
    with serving(program("prometheus-pushgateway", "pushgateway"), "--persistence.file=") as gateway:

        def groups():
            pushes = (
                each for each in samples_in(get(f"{gateway}/metrics")) if each.name == "push_time_seconds"
            )
            return {(each.labels["job"], each.labels["run"]) for each in pushes}

        Push(
            gateway,
            MeterCollector(lambda: Details('dead/"é', rank=3, reading=Timeline(0).read(0)), {}, "1.0"),
        )()
        Gauge("backup", "", registry=(theirs := CollectorRegistry()))
        push_to_gateway(gateway, "backups", theirs, {"run": "nightly", "rank": "0"})
        assert len(groups()) == 2
        time.sleep(1.1)
        with Meter(run="new", push_url=gateway):
            eventually(lambda: groups() == {("backups", "nightly"), ("mfu_meter", "new")})
