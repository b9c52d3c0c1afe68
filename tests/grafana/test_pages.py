"""Who is paged, and for what: by promtool over scripted attempts, and by a real Prometheus and Alertmanager."""

import json
import random
import subprocess
import threading
from collections import defaultdict
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import pytest
import yaml

from mfu_meter import Meter
from mfu_meter.options import Options
from tests.grafana.boards import RULES, RULES_FILE
from tests.grafana.recording import series_name
from tests.support.programs import program, prometheus, query, serving
from tests.support.time import eventually

TICK, END = 5, 2400
OWNER = {"namespace": "lab", "team": "speech"}


class Life(NamedTuple):
    """One attempt. With no `status` it is killed, and with no `steps` that happens in its start-up."""

    start: int
    seconds: int
    status: str | None = None
    steps: bool = True
    host: str = "a"


def scraped(run, lives, interval, offset):
    """Each series' values by the second. An attempt that closes waits for one more scrape."""
    series = defaultdict(dict)
    for at in range(offset, END, interval):
        for life in lives:
            target = {"job": "training", "instance": f"{run}-{life.host}", "pod": life.host, **OWNER}
            end = life.start + life.seconds
            is_up = life.start <= at < end + (interval if life.status else 0)
            ups = series[series_name("up", target.items())]
            ups[at] = max(ups.get(at, 0), int(is_up))
            age, status = min(at, end) - life.start + 1, life.status if at >= end else None
            figures = [
                ("finished", {}, int(status == "finished")),
                ("exit_wait_seconds", {}, Options().exit_wait_seconds),
                ("start_timestamp_seconds", {}, life.start),
                ("run_device_seconds", {"outcome": "kept"}, age),
                ("steps_total", {}, age * life.steps),
                ("phase_seconds_total", {"phase": "step" if life.steps else "startup"}, age),
                *[("last_step_timestamp_seconds", {}, min(at, end))] * life.steps,
                *[("end_timestamp_seconds", {"status": status}, end)] * bool(status),
            ]
            for name, labels, figure in figures * is_up:
                labels = target | {"run": run, "rank": "0"} | labels
                series[series_name(f"mfu_meter_{name}", labels.items())][at] = figure
    return {
        name: " ".join(
            str(values.get(at, "stale" if at - interval in values else "_")) for at in range(0, END, TICK)
        )
        for name, values in series.items()
    }


def looping(status=None, hosts="aaaaaaaaaaaaaaa", **more):
    return [Life(160 * number, 100, status, host=host, **more) for number, host in enumerate(hosts)]


VANISHED, LOOPING = "TrainingVanished", "TrainingCrashLooping"
STORIES = {
    "crash-after-50-s": ([Life(60, 50)], VANISHED),
    "crash-before-a-step": ([Life(60, 90, steps=False)], VANISHED),
    "crash-after-a-finish": ([Life(0, 300, "finished"), Life(400, 100)], VANISHED),
    "crash-after-a-stop": ([Life(0, 300, "stopped"), Life(400, 100)], VANISHED),
    "crash-elsewhere-after-a-stop": ([Life(0, 300, "stopped"), Life(400, 100, host="b")], VANISHED),
    "crash-loop": (looping(), LOOPING),
    "crash-loop-over-hosts": (looping(hosts="abcdefghijklmno"), LOOPING),
    "crash-loop-in-start-up": (looping(steps=False), LOOPING),
    "finish-after-50-s": ([Life(60, 50, "finished")], None),
    "finish-with-nothing-to-do": ([Life(60, 50, "finished", steps=False)], None),
    "finish-after-a-quick-restart": ([Life(0, 300), Life(400, 300, "finished", host="b")], None),
    "sweep-under-one-name": (looping("finished"), None),
    "chain-of-stops": (looping("stopped"), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("interval", [5, 15, 30])
def test_each_crash_pages_its_owner_and_nothing_else_does(tmp_path, interval):
    chance, series, expected = random.Random(interval), {}, []
    for story, (lives, alert) in STORIES.items():
        for number, offset in enumerate(chance.sample(range(0, interval, TICK), min(interval // TICK, 4))):
            series |= scraped(run := f"{story}-{number}", lives, interval, offset)
            labels = {"alertname": alert, "run": run, "job": "training", "severity": "critical", **OWNER}
            expected += [{"labels": series_name("", labels.items()), "value": 1}] * bool(alert)
    ever = 'group without (alertstate) (max_over_time(ALERTS{alertstate="firing", severity="critical"}[1h]))'
    case = {
        "interval": f"{TICK}s",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": ever, "eval_time": f"{END}s", "exp_samples": expected}],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
    done = subprocess.run([program("promtool"), "test", "rules", "case.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_takes_the_runs_labels():
    assert [rule["alert"] for rule in RULES if "alert" in rule and "labels:info" not in rule["expr"]] == []


def pagers(cleanup):
    """The address of a webhook, and the alerts that it has got at each path."""
    got = defaultdict(list)

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]
            got[self.path] += [alert["labels"] for alert in alerts]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    server = cleanup.enter_context(HTTPServer(("127.0.0.1", 0), Webhook))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cleanup.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}", got


@pytest.mark.slow
def test_a_real_alertmanager_routes_a_page_to_the_team_that_owns_the_run(tmp_path, monkeypatch):
    """The rules are the shipped ones, but evaluated more often, and quicker to fire."""
    rules = yaml.safe_load(RULES_FILE.read_text())
    rules["groups"][0]["interval"] = "500ms"
    for rule in rules["groups"][0]["rules"]:
        if rule.get("alert") == VANISHED:
            rule["for"] = "2s"
    (tmp_path / "rules.yml").write_text(json.dumps(rules))
    monkeypatch.setenv("SLURM_JOB_ACCOUNT", "vision")
    monkeypatch.setenv("SLURM_JOB_USER", "u1")
    meters = {
        "labelled": Meter(run="labelled", port=0, labels={"team": "speech", "stage": "pretrain"}),
        "by-account": Meter(run="by-account", port=0),
        "finishing": Meter(run="finishing", port=0, labels={"team": "speech"}),
    }
    with ExitStack() as cleanup:
        address, got = pagers(cleanup)
        teams = "speech", "vision", "nobody"
        routes = [{"matchers": [f"team={team}", "severity=critical"], "receiver": team} for team in teams]
        route = {"receiver": "nobody", "group_by": ["..."], "group_wait": "0s", "routes": routes}
        receivers = [{"name": team, "webhook_configs": [{"url": f"{address}/{team}"}]} for team in teams]
        (tmp_path / "alertmanager.yml").write_text(json.dumps({"route": route, "receivers": receivers}))
        flags = "--config.file=alertmanager.yml", "--storage.path=silences", "--cluster.listen-address="
        manager = cleanup.enter_context(serving(program("prometheus-alertmanager", "alertmanager"), *flags))
        alerting = {"alertmanagers": [{"static_configs": [{"targets": [manager.removeprefix("http://")]}]}]}
        targets = {
            "targets": [f"127.0.0.1:{each.port}" for each in meters.values()],
            "labels": {"namespace": "lab"},
        }
        url = cleanup.enter_context(
            prometheus(tmp_path, {"static_configs": [targets]}, rule_files=["rules.yml"], alerting=alerting)
        )
        eventually(lambda: len(query(url, "process:mfu_meter_live:bool")) == 3)
        for name, meter in meters.items():
            meter.close(failed=name != "finishing")
        eventually(lambda: len(got) >= 2)
        page = {
            "alertname": VANISHED,
            "severity": "critical",
            "job": "training",
            "namespace": "lab",
            "user": "u1",
        }
        page["replica"] = tmp_path.name
        assert {path: alerts[0] for path, alerts in got.items()} == {
            "/speech": page | {"run": "labelled", "team": "speech", "stage": "pretrain"},
            "/vision": page | {"run": "by-account", "team": "vision"},
        }
        assert query(url, 'max_over_time(ALERTS{run="finishing", alertstate="firing"}[1h])') == []
