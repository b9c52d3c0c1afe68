"""Writes the dashboards' JSON and the PrometheusRule. From the repository's root: python -m grafana.generator"""

from pathlib import Path

from grafana.generator.fleet import fleet_dashboard
from grafana.generator.kubernetes import prometheus_rule
from grafana.generator.page import as_json
from grafana.generator.run import run_dashboard

FOLDER = Path(__file__).parents[1] / "dashboards"


def files() -> dict[str, str]:
    return {"run.json": as_json(run_dashboard()), "fleet.json": as_json(fleet_dashboard())}


if __name__ == "__main__":
    rules = (FOLDER.parent / "prometheus/rules.yml").read_text(encoding="utf-8")
    texts = {FOLDER / name: text for name, text in files().items()}
    texts[FOLDER.parent / "kubernetes/prometheusrule.yaml"] = prometheus_rule(rules)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path}")
