"""The values that the fleet dashboard shows for the history in history.py."""

import pytest
from pytest import approx

from tests.grafana.boards import BOARDS

pytestmark = pytest.mark.slow

TABLE = "Runs, lowest 16-bit MFU first"
# FLOPs in a step over its seconds and the 16-bit peak.
HALF_MFU = {
    "fast": 1e12 / 0.01 / 1e15,
    "resumed-scraped": 1.5 / 5,
    "resumed-pushed": 1.5 / 5,
    "relaunched": 1.6 / 5,
    "crashed-scraped": 1.75 / 5,
    "crashed-pushed": 1.75 / 5,
    "recomputing": 393_216 / 1e6,
    "straggler": 2 / 5,
    "hung": 2.25 / 5,
    "evaluating": 2.5 / 5,
    "finished-scraped": 2.75 / 5,
    "finished-pushed": 2.75 / 5,
    "slow": 72 / 120,
}


def rows_of(board):
    return {row.pop("Run"): row for row in board.table(TABLE)}


def column(board, title):
    return next(
        {each["id"]: each["value"] for each in override["properties"]}
        for override in board.panel(TABLE)["fieldConfig"]["overrides"]
        if override["matcher"]["options"] == title
    )


def test_the_worst_run_comes_first_and_one_with_no_peak_last(view):
    rows = rows_of(view("fleet"))
    assert list(rows)[-1] == "no-peak" and "16-bit MFU" not in rows.pop("no-peak")
    assert {run: row["16-bit MFU"] for run, row in rows.items()} == approx(HALF_MFU)
    assert [row["16-bit MFU"] for row in rows.values()] == approx(sorted(HALF_MFU.values()))
    assert rows["slow"]["MFU"] == approx(72 / 120 / 2)


def test_states(view):
    board = view("fleet")
    states = {run: row["State"] for run, row in rows_of(board).items()}
    assert set(states.values()) <= column(board, "State")["mappings"][0]["options"].keys()
    assert {run: state for run, state in states.items() if state != "running"} == {
        "hung": "stalled",
        **dict.fromkeys(("finished-scraped", "finished-pushed"), "finished"),
        **dict.fromkeys(("crashed-scraped", "crashed-pushed", "relaunched"), "gone"),
    }
    assert board.number("Need attention") == 1 + 3


def test_a_resumed_run_is_billed_at_each_attempts_size_and_price(view):
    rows = rows_of(view("fleet"))
    first_lost, second_lost = 4 * (60 + 30 + 300), 2 * 60
    expected = {
        "Devices": 2,
        "Restarts": 1,
        "Goodput": (600 + 2400 - 60) / 3600,
        "Device-hours": (4 * 990 + 2 * 2400) / 3600,
        "Cost": (4 * 990 * 3 + 2 * 2400 * 6) / 3600,
        "Hours lost": (first_lost + second_lost) / 3600,
        "Money lost": (first_lost * 3 + second_lost * 6) / 3600,
    }
    for run in ("resumed-scraped", "resumed-pushed"):
        assert {title: rows[run][title] for title in expected} == approx(expected, rel=0.015)


def test_a_straggler_loses_every_devices_time(view):
    board = view("fleet", run="straggler")
    hours = 4 * (60 + 3540 * 1.5 / 5) / 3600
    (row,) = board.table(TABLE)
    assert (row["Hours lost"], row["Money lost"]) == approx((hours, 2 * hours), rel=0.005)
    assert row["Hours lost"] / row["Device-hours"] == approx(1 - row["Goodput"], rel=0.005)


def test_totals(view):
    board = view("fleet", run="(straggler|hung|no-peak|finished-pushed)")
    assert board.number("Runs") == 3
    assert board.number("Devices") == 4 + 1 + 1
    straggler = 4 * (60 + 3540 * 1.5 / 5)
    assert board.number("Device-hours lost") == approx((straggler + (60 + 1200) + 60 + 60) / 3600, rel=0.005)
    assert board.number("Money lost") == approx(2 * straggler / 3600, rel=0.005)
    # Each run weighs by its devices' train time. The plain mean would be 46.7%.
    seconds = {"straggler": 4 * 3540, "hung": 2340, "finished-pushed": 840}
    mean = sum(HALF_MFU[run] * taken for run, taken in seconds.items()) / sum(seconds.values())
    assert board.number("16-bit MFU") == approx(mean, rel=0.001)


def test_runs_that_ended_before_the_time_range_are_not_listed_though_a_gateway_keeps_them(view):
    board = view("fleet", seconds=600, job="mfu_meter")
    assert rows_of(board).keys() == {"resumed-pushed", "fast"}
    assert board.number("Need attention") == 0


def test_a_run_that_never_had_a_step_is_nowhere(view):
    board = view("fleet", run="never-stepped", at=1245)
    assert board.instant('mfu_meter_finished{run="$run"}') != []
    assert board.table(TABLE) == []
    assert board.number("Runs") == board.number("Devices") == board.number("Need attention") == 0


def test_the_chart_has_a_steady_line_for_each_run(view):
    lines = view("fleet").lines("16-bit MFU by run")
    assert {run: min(line.values()) for run, line in lines.items()} == approx(HALF_MFU)
    assert {run: max(line.values()) for run, line in lines.items()} == approx(HALF_MFU)


@pytest.mark.parametrize(("label", "owner"), [("user", "u1"), ("team", "speech"), ("job", "training")])
def test_owners_add_up_their_runs(view, label, owner):
    rows = view("fleet", run="(straggler|hung|finished-pushed)").table(f"By {label}")
    straggler, seconds = 4 * (60 + 3540 * 1.5 / 5), {"straggler": 4 * 3540, "hung": 2340}
    mfu = sum(HALF_MFU[run] * taken for run, taken in seconds.items()) / sum(seconds.values())
    assert [row.pop(label.capitalize()) for row in rows] == [
        owner,
        "mfu_meter" if label == "job" else "(none)",
    ]
    owned = {"Runs": 2, "16-bit MFU": mfu, "Hours lost": (straggler + 60 + 1200) / 3600}
    assert rows[0] == approx(owned | {"Money lost": 2 * straggler / 3600}, rel=0.005)
    assert rows[1] == approx({"Runs": 1, "16-bit MFU": 2.75 / 5, "Hours lost": 60 / 3600}, rel=0.005)


def test_each_run_links_to_its_dashboard(view):
    (link,) = column(view("fleet"), "Run")["links"]
    assert link["url"].startswith(f"/d/{BOARDS['run']['uid']}?var-run=${{__value.text:percentencode}}&")
