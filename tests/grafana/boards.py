"""Reads the committed dashboards, and runs their queries as Grafana would."""

import json
import re
import urllib.parse

import yaml

from tests.support.programs import ROOT, get, query

GRAFANA = ROOT / "grafana"
BOARDS = {
    name: json.loads((GRAFANA / "dashboards" / f"{name}.json").read_text()) for name in ("run", "fleet")
}
(GENERATION_ROW,) = (each for each in BOARDS["run"]["panels"] if each["title"].startswith("Generation"))
RULES_FILE = GRAFANA / "prometheus" / "rules.yml"
RULES = [rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]]


def panels(board):
    """Those in collapsed rows too."""
    nested = (each for panel in BOARDS[board]["panels"] for each in (panel, *panel.get("panels", ())))
    return [panel for panel in nested if panel["type"] != "row"]


def expressions(board):
    annotations = BOARDS[board].get("annotations", {}).get("list", ())
    return [
        each["expr"] for each in (*(t for panel in panels(board) for t in panel["targets"]), *annotations)
    ]


def series_named_in(texts):
    """The meter's own: a recorded series has a colon before this part of its name."""
    return {name for text in texts for name in re.findall(r"(?<![:\w])mfu_meter_\w+", text)}


class View:
    """A dashboard that is open on the `seconds` up to `end`."""

    def __init__(self, url, board, end, seconds=3600, scrape_seconds=15, **variables):
        self._url, self._board, self._end, self._seconds, self._step = (
            url,
            board,
            end,
            seconds,
            scrape_seconds,
        )
        spans = {"__range": seconds, "__interval": scrape_seconds, "__rate_interval": 4 * scrape_seconds}
        # A list stands for values that were picked from a menu, and text for a single one or a custom "All".
        self._variables = {"job": ".*", "run": ".*", "rank": ".*", **variables}
        self._variables |= {name: f"{span}s" for name, span in spans.items()}

    def panel(self, title):
        (found,) = (panel for panel in panels(self._board) if panel["title"] == title)
        return found

    def shown(self, title):
        """Each series' value at the end of the range, by its legend."""
        pairs = [
            (_legend(target, labels), value)
            for target in self.panel(title)["targets"]
            for labels, value in self.instant(target["expr"])
        ]
        assert len(dict(pairs)) == len(pairs), f"{title} repeats a series: {pairs}"
        return dict(pairs)

    def number(self, title):
        """A stat's one value, or None."""
        (value,) = self.shown(title).values() or [None]
        return value

    def lines(self, title):
        """A chart's series by legend, each by the seconds since the range began."""
        targets = self.panel(title)["targets"]
        return {
            _legend(target, labels): line
            for target in targets
            for labels, line in self.over_time(target["expr"])
        }

    def table(self, title):
        """Rows in their order, after the panel's `merge` and `organize`. A column with no value is left out."""
        panel = self.panel(title)
        results = {target["refId"]: self.instant(target["expr"]) for target in panel["targets"]}
        results = {name: result for name, result in results.items() if result}
        if not results:
            return []
        keys = sorted(
            set.intersection(
                *({key for labels, _ in result for key in labels} for result in results.values())
            )
        )
        rows = {}
        for name, result in results.items():
            for labels, value in result:
                row = rows.setdefault(tuple(labels.get(key) for key in keys), {})
                assert f"Value #{name}" not in row, f"{title} repeats a row: {labels}"
                row |= {**labels, f"Value #{name}": value}
        options = panel["transformations"][1]["options"]
        titles, hidden = options["renameByName"], options["excludeByName"]
        return [
            {titles[name]: value for name, value in row.items() if name not in hidden}
            for row in rows.values()
        ]

    def choices(self, variable):
        (found,) = (each for each in BOARDS[self._board]["templating"]["list"] if each["name"] == variable)
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", self._filled(found["query"])).groups()
        return self._ask(f"label/{label}/values", **{"match[]": selector})

    def instant(self, expression):
        return query(self._url, self._filled(expression), at=self._end)

    def over_time(self, expression):
        result = self._ask("query_range", query=self._filled(expression), step=self._step)["result"]
        start = self._end - self._seconds
        return [
            (each["metric"], {round(at - start): float(value) for at, value in each["values"]})
            for each in result
        ]

    def _ask(self, path, **arguments):
        arguments = urllib.parse.urlencode(
            {"start": self._end - self._seconds, "end": self._end, **arguments}
        )
        return json.loads(get(f"{self._url}/api/v1/{path}?{arguments}"))["data"]

    def _filled(self, expression):
        return re.sub(r"\$(\w+)|\${(\w+):(\w+)}", self._formatted, expression)

    def _formatted(self, found):
        name, style = found[1] or found[2], found[3]
        chosen = self._variables.get(name, found[0])
        if isinstance(chosen, str):
            assert style in (None, "raw", "regex")
            return chosen
        assert style == "regex"
        escaped = (re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", each) for each in chosen)
        return f"({'|'.join(escaped)})"


def _legend(target, labels):
    return re.sub(r"{{(\w+)}}", lambda found: labels[found[1]], target["legendFormat"])
