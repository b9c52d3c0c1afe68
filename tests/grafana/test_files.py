"""The committed dashboards and the stack's files, without a server."""

import importlib
import json
import re
import shutil
import subprocess
from itertools import combinations
from pathlib import Path

import pytest
import yaml

from mfu_meter.options import Options
from mfu_meter.timing import phases
from tests.grafana.boards import BOARDS, GRAFANA, RULES, RULES_FILE, expressions, panels
from tests.support.programs import ROOT, program

UNITS = {
    "none",
    "short",
    "percentunit",
    "s",
    "flops",
    "Bps",
    "bytes",
    "watt",
    "currencyUSD",
}  # by their ids in Grafana
each_board = pytest.mark.parametrize("board", BOARDS)


def overrides(panel):
    return {
        o["matcher"]["options"]: {p["id"]: p["value"] for p in o["properties"]}
        for o in panel["fieldConfig"]["overrides"]
    }


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # which Grafana 11 cannot read
def test_the_json_is_what_the_generator_writes():
    pytest.importorskip("grafana_foundation_sdk")
    generated = importlib.import_module("grafana.generator.__main__").files()
    committed = {path.name: path.read_text() for path in (GRAFANA / "dashboards").iterdir()}
    stale = [name for name in generated | committed if generated.get(name) != committed.get(name)]
    assert not stale, "run: python -m grafana.generator"


@each_board
def test_each_panel_has_a_unit_a_description_and_the_chosen_data_source(board):
    for panel in panels(board):
        units = {
            panel["fieldConfig"]["defaults"]["unit"],
            *(o.get("unit", "none") for o in overrides(panel).values()),
        }
        assert units <= UNITS, panel["title"]
        assert panel["description"].endswith("."), panel["title"]
        assert panel["datasource"] == {"type": "prometheus", "uid": "${datasource}"}, panel["title"]


@each_board
def test_panels_have_their_own_ids_and_places(board):
    for one, other in combinations(panels(board), 2):
        a, b = one["gridPos"], other["gridPos"]
        overlap = all(a[at] < b[at] + b[size] and b[at] < a[at] + a[size] for at, size in ("xw", "yh"))
        assert one["id"] != other["id"] and not overlap, (one["title"], other["title"])


@pytest.mark.parametrize(("board", "own"), [("run", {"job", "run", "rank"}), ("fleet", {"job", "run"})])
def test_queries_use_the_boards_variables_and_no_recorded_series(board, own):
    assert {each["name"] for each in BOARDS[board]["templating"]["list"]} == own | {"datasource"}
    used = {name for text in expressions(board) for name in re.findall(r"\${?([a-z]\w*)", text)}
    assert used == own
    assert not any(":mfu_meter" in text for text in expressions(board))


@each_board
def test_no_query_outgrows_a_screen(board):
    assert max(map(len, expressions(board))) < 2800


def test_a_phase_has_one_colour_everywhere():
    by_phase = [panel for panel in panels("run") if "{{phase}}" in json.dumps(panel["targets"])]
    first, *rest = (
        [overrides(panel)[phase]["color"]["fixedColor"] for phase in phases.OF_A_RUN] for panel in by_phase
    )
    assert len(set(first)) == len(phases.OF_A_RUN)
    assert rest == [first]


def test_only_the_rows_that_a_run_may_lack_are_collapsed():
    rows = [panel for panel in BOARDS["run"]["panels"] if panel["type"] == "row"]
    assert [row["collapsed"] for row in rows] == [False, False, True, True, True]
    assert "mfu_meter_generated_tokens" in json.dumps(rows[2]) and "DCGM_FI" in json.dumps(rows[3])


def test_the_manual_names_every_panel_and_rule():
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("dashboards.md"))
    names = [panel["title"] for board in BOARDS for panel in panels(board)]
    names += [
        rule.get("alert") or rule["record"]
        for rule in RULES
        if not rule.get("record", "").startswith("process:")
    ]
    assert [name for name in names if name not in manual] == []


def test_prometheus_accepts_its_configuration_and_looks_where_the_meter_listens():
    path = GRAFANA / "prometheus" / "prometheus.yml"
    subprocess.run([program("promtool"), "check", "config", path], check=True, capture_output=True)
    config, default = yaml.safe_load(path.read_text()), Options()
    (job,) = config["scrape_configs"]
    assert job["static_configs"][0]["targets"] == [
        f"{default.host}:{default.port + rank}" for rank in range(8)
    ]
    (source,) = yaml.safe_load((GRAFANA / "provisioning/datasources/prometheus.yaml").read_text())[
        "datasources"
    ]
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]


def test_the_prometheus_rule_holds_the_rules():
    manifest = yaml.safe_load((GRAFANA / "kubernetes/prometheusrule.yaml").read_text())
    assert (manifest["apiVersion"], manifest["kind"]) == ("monitoring.coreos.com/v1", "PrometheusRule")
    assert manifest["spec"] == yaml.safe_load(RULES_FILE.read_text()), "run: python -m grafana.generator"


def test_the_pod_monitor_finds_the_manuals_pod_and_is_sure_to_see_it_finish():
    spec = yaml.safe_load((GRAFANA / "kubernetes/podmonitor.yaml").read_text())["spec"]
    pod = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.S)[1])
    assert spec["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (endpoint,), (container,) = spec["podMetricsEndpoints"], pod["spec"]["containers"]
    (kept,) = (rule["regex"] for rule in endpoint["relabelings"] if rule["action"] == "keep")
    ports = [port["containerPort"] for port in container["ports"] if re.fullmatch(kept, port["name"])]
    assert ports == [Options().port, Options().port + 1]
    (share,) = re.findall(r"([\d.]+) \* last_over_time\(mfu_meter_exit_wait_seconds", RULES_FILE.read_text())
    assert int(endpoint["interval"].removesuffix("s")) <= float(share) * Options().exit_wait_seconds


def test_the_stack_is_pinned_and_listens_on_loopback_only():
    services = yaml.safe_load((GRAFANA / "compose.yaml").read_text())["services"]
    for service in services.values():
        assert re.fullmatch(r"[\w/]+:v?\d+\.\d+\.\d+", service["image"])
        assert service["network_mode"] == "host" and "ports" not in service
    assert "--web.listen-address=127.0.0.1:${PROMETHEUS_PORT:-9090}" in services["prometheus"]["command"]
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"


def test_compose_accepts_the_stack_and_mounts_each_file_that_it_names(monkeypatch):
    for command in (["docker", "compose"], ["docker-compose"]):
        # Version 1 of docker-compose has no --format, and cannot read this file.
        asked = shutil.which(command[0]) and subprocess.run(
            [*command, "config", "--help"], capture_output=True
        )
        if asked and b"--format" in asked.stdout:
            break
    else:
        pytest.skip("Docker Compose 2 or later is not installed")
    monkeypatch.setenv("PROMETHEUS_PORT", "9999")
    command += ["-f", GRAFANA / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["services"]

    def on_host(service, path):
        (mount,) = (each for each in services[service]["volumes"] if path.startswith(each["target"]))
        return Path(mount["source"] + path.removeprefix(mount["target"]))

    flags = dict(flag.split("=") for flag in services["prometheus"]["command"])
    environment = services["grafana"]["environment"]
    assert (
        environment["PROMETHEUS_URL"] == f"http://{flags['--web.listen-address']}" == "http://127.0.0.1:9999"
    )
    assert on_host("prometheus", flags["--config.file"]).is_file()
    assert on_host("grafana", environment["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()
    assert on_host("grafana", "/etc/grafana/provisioning/datasources/prometheus.yaml").is_file()
    providers = on_host("grafana", "/etc/grafana/provisioning/dashboards/mfu-meter.yaml")
    (provider,) = yaml.safe_load(providers.read_text())["providers"]
    assert on_host("grafana", provider["options"]["path"]) == GRAFANA / "dashboards"
