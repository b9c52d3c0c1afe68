"""Wraps rules.yml as a PrometheusRule, for the Prometheus Operator."""

import textwrap

_HEAD = """\
# Written from prometheus/rules.yml by `python -m grafana.generator`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: mfu-meter
  labels:
    app.kubernetes.io/name: mfu-meter
spec:
"""


def prometheus_rule(rules: str) -> str:
    """`rules` is the text of a rule file. It stays text, so that its comments come along."""
    return _HEAD + textwrap.indent(rules, "  ")
