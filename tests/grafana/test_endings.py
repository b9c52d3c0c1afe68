"""What the rules and the dashboards make of runs that stop at minute 10, by how they were scraped."""

import json
import subprocess
from typing import NamedTuple

import pytest

from tests.grafana.boards import RULES_FILE, View
from tests.grafana.recording import EPOCH, INTERVAL, Recording, series_name
from tests.support.programs import program

STOP, END = 600, 1800


class Ending(NamedTuple):
    state: str
    interval: int
    exit_wait: float = 20
    status: str | None = None  # at its last scrape
    is_discovered: bool = False
    listed_until: int = END  # its target, which is down from the stop
    missed_at: int | None = None
    is_pushed_too: bool = False


ENDINGS = {
    "seen": Ending("finished", 15, status="finished"),
    "seen-by-luck": Ending("finished", 60, status="finished"),
    "preempted": Ending("stopped", 15, status="stopped"),
    "with-a-hidden-exit-status": Ending("ended", 15, status="ended"),
    "killed": Ending("gone", 15),
    "killed-pod": Ending("gone", 15, listed_until=STOP),
    "killed-after-a-failed-scrape": Ending("gone", 15, missed_at=STOP - 3 * 15),
    "killed-with-a-long-wait": Ending("gone", 30, exit_wait=35),
    "killed-with-its-file-left": Ending("gone", 60, is_discovered=True),
    "killed-and-pushed": Ending("gone", 60, is_pushed_too=True),
    "slow": Ending("ended", 30),
    "slower": Ending("ended", 60),
    "slow-pod": Ending("ended", 30, listed_until=STOP),
    "slow-with-its-file-gone": Ending("ended", 30, is_discovered=True, listed_until=STOP),
    "slow-to-see-its-file-go": Ending("ended", 30, is_discovered=True, listed_until=STOP + 7 * 60),
    "no-wait": Ending("ended", 15, exit_wait=0),
}


def series(epoch):
    """Each name and labels, with its values by the second."""
    for run, ending in ENDINGS.items():
        target = {"job": "training", "instance": run}
        scrapes = [at for at in range(0, STOP, ending.interval) if at != ending.missed_at]
        yield "up", target, {at: int(at in scrapes) for at in range(0, ending.listed_until, ending.interval)}
        figures = [
            ("finished", {}, lambda at: int(ending.status == "finished" and at == scrapes[-1])),  # noqa: B023
            ("run_device_seconds", {"outcome": "kept"}, lambda at: at),
            ("run_device_seconds", {"outcome": "wasted"}, lambda at: 1),
            ("steps_total", {}, lambda at: at),
            ("last_step_timestamp_seconds", {}, lambda at: epoch + at),
            ("phase_seconds_total", {"phase": "step"}, lambda at: at),
        ]
        own = {"run": run, "rank": "0"}
        for name, labels, figure in figures:
            yield f"mfu_meter_{name}", target | own | labels, {at: figure(at) for at in scrapes}
            if ending.is_pushed_too:
                pushed = {at: figure(min(at, STOP)) for at in range(0, END, INTERVAL)}
                yield f"mfu_meter_{name}", {"job": "mfu_meter"} | own | labels, pushed
        yield "mfu_meter_exit_wait_seconds", target | own, dict.fromkeys(scrapes, ending.exit_wait)
        if ending.status:
            closed = {scrapes[-1]: epoch + scrapes[-1]}
            yield "mfu_meter_end_timestamp_seconds", target | own | {"status": ending.status}, closed
        if ending.is_discovered:
            yield "mfu_meter_discovery_only", target | own, dict.fromkeys(scrapes, 1)


def test_only_what_must_be_a_crash_is_critical(tmp_path):
    inputs = [
        {
            "series": series_name(name, labels.items()),
            "values": " ".join(str(values.get(at, "_")) for at in range(0, max(values) + 1, INTERVAL))
            + " stale",
        }
        for name, labels, values in series(0)
    ]
    alerts = {"gone": "TrainingVanished", "ended": "TrainingEndUnknown"}
    expected = [
        {"labels": series_name("", [("alertname", alerts[ending.state]), ("run", run)]), "value": 1}
        for run, ending in ENDINGS.items()
        if ending.state in alerts
    ]
    fired = 'ALERTS{alertstate="firing", alertname!="MFUMeterNoPeak"}'
    check = {"expr": f"group by (alertname, run) (max_over_time({fired}[1h]))", "eval_time": f"{END}s"}
    case = {
        "interval": f"{INTERVAL}s",
        "input_series": inputs,
        "promql_expr_test": [check | {"exp_samples": expected}],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
    done = subprocess.run([program("promtool"), "test", "rules", "case.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    recording = Recording()
    for name, labels, values in series(EPOCH):
        for at, figure in values.items():
            recording.put(name, labels, [at // INTERVAL], figure)
    with recording.served(tmp_path_factory.mktemp("endings")) as url:
        yield url


def test_the_fleet_shows_each_state_and_asks_attention_only_for_crashes(url):
    board, title = View(url, "fleet", EPOCH + END), "Runs, lowest 16-bit MFU first"
    shown = {row["Run"]: row["State"] for row in board.table(title)}
    assert shown == {run: ending.state for run, ending in ENDINGS.items()}
    assert board.number("Need attention") == 6


@pytest.mark.parametrize(("run", "caption"), [("slow", "ended"), ("killed", "gone")])
def test_a_runs_own_dashboard_says_it_too(url, run, caption):
    assert list(View(url, "run", EPOCH + END, run=run).shown("Last step")) == [caption]
