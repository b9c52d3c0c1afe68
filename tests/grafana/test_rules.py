"""The rules, on the cases in rule_cases.yml and on the real meter's history."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.grafana.boards import RULES, RULES_FILE
from tests.grafana.recording import END, EPOCH, INTERVAL, SCRAPES, series_name
from tests.support.programs import program

CASES = Path(__file__).with_name("rule_cases.yml")
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_cases_pass():
    promtool("test", "rules", CASES)


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_has_a_case_that_fires_and_one_that_does_not(alert):
    checks = [
        check
        for case in yaml.safe_load(CASES.read_text())["tests"]
        for check in case.get("alert_rule_test", ())
    ]
    assert {bool(check["exp_alerts"]) for check in checks if check["alertname"] == alert} == {True, False}


@pytest.mark.slow
def test_on_the_history_only_the_troubled_runs_fire(recording, tmp_path):
    def firing(alert, job, run, rank=""):
        labels = {"alertname": alert, "job": job, "run": run, "rank": rank}
        return {"labels": series_name("", labels.items()), "value": 1}

    expected = [
        firing("TrainingStalled", "training", "hung"),
        firing("TrainingHung", "training", "hung"),
        firing("TrainingVanished", "training", "crashed-scraped"),
        firing("TrainingVanished", "training", "never-stepped"),
        firing("TrainingVanished", "mfu_meter", "crashed-pushed"),
        firing("TrainingVanished", "mfu_meter", "relaunched"),
        firing("TrainingStraggler", "training", "straggler", "2"),
        firing("TrainingDataStarved", "training", "straggler"),
        firing("MFUMeterNoPeak", "training", "no-peak"),
        firing("MFUMeterErrors", "training", "no-peak"),
    ]
    series = [
        {
            "series": series_name(name, labels),
            "values": " ".join(_sample(name, values, n) for n in range(SCRAPES)),
        }
        for (name, labels), values in recording.series.items()
        if not name.endswith("_bucket")
    ]
    ever = 'group by (alertname, job, run, rank) (max_over_time(ALERTS{alertstate="firing"}[1h]))'
    check = {"expr": ever, "eval_time": f"{END}s", "exp_samples": expected}
    case = {"interval": f"{INTERVAL}s", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "history.yml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "history.yml")


def _sample(name, values, scrape):
    """In promtool's notation, where time starts at zero."""
    if scrape not in values:
        return "stale" if scrape - 1 in values else "_"
    return f"{values[scrape] - (EPOCH if 'timestamp' in name else 0):f}"
