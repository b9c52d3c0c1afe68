"""The values that the run dashboard shows for the history in history.py.

A gauge is as old as its last scrape, so whole-run figures are allowed one scrape interval.
"""

import pytest
from pytest import approx

from tests.grafana.boards import BOARDS, View, expressions
from tests.grafana.recording import END, EPOCH, INTERVAL, SCRAPES, Recording

pytestmark = pytest.mark.slow

MFUS = "MFU, compute MFU and HFU"
WALL = "Where wall time goes"
RANKS = "Ranks, straggler first"
TRUST = "Can these numbers be trusted?"
RESUMED = ["resumed-scraped", "resumed-pushed"]


def nonzero(values):
    return {name: value for name, value in values.items() if value > 1e-6}


@pytest.mark.parametrize(
    ("run", "caption", "flops_per_second", "peak", "tokens_per_second"),
    [
        ("straggler", "last 5 min", 2e15 / 5, 1e15, 4 * 10_000 / 5),
        ("slow", "last 5 min", 72e15 / 120, 2e15, 2 * 600_000 / 120),
        ("fast", "last 5 min", 1e12 / 0.01, 1e15, 64 / 0.01),  # once, though it is both scraped and pushed
        ("resumed-scraped", "last 5 min", 1.5e15 / 5, 1e15, 2 * 1000 / 5),
        ("resumed-pushed", "last 5 min", 1.5e15 / 5, 1e15, 2 * 1000 / 5),
        ("finished-scraped", "selected range", 2.75e15 / 5, 1e15, 2000 / 5),
        ("finished-pushed", "selected range", 2.75e15 / 5, 1e15, 2000 / 5),
        ("crashed-pushed", "selected range", 1.75e15 / 5, 1e15, 2000 / 5),
    ],
)
def test_speed_at_a_glance(view, run, caption, flops_per_second, peak, tokens_per_second):
    board = view("run", run=run)
    assert board.shown("MFU") == {caption: approx(flops_per_second / peak)}
    assert board.shown("TFLOP/s per device") == {caption: approx(flops_per_second)}
    assert board.shown("Tokens/s") == {caption: approx(tokens_per_second)}


@pytest.mark.parametrize("run", RESUMED)
def test_tokens_per_second_leave_out_the_ranks_of_a_larger_attempt(view, run):
    assert view("run", run=run, at=1290).number("Tokens/s") == approx(2 * 1000 / 5)


def test_with_no_peak_there_is_speed_but_no_mfu(view):
    board = view("run", run="no-peak")
    assert board.number("MFU") is None
    assert board.lines(MFUS) == {}
    assert board.number("TFLOP/s per device") == approx(1e15 / 5)
    assert board.number("Tokens/s") == approx(500 / 5)
    (row,) = board.table(TRUST)
    assert "Peak" not in row and "Peak from" not in row and row["Ranks"] == 1


def test_with_no_tokens_and_no_price_neither_is_shown_as_zero(view):
    board = view("run", run="hung")
    assert board.number("Tokens/s") is None
    assert board.number("Cost so far") is None


@pytest.mark.parametrize(
    ("run", "goodput"),
    [
        ("straggler", (3600 - 60) * 3.5 / 5 / 3600),  # the others have 4.5 s in 5
        ("hung", (2400 - 60) / 3600),
        ("finished-scraped", (900 - 60) / 900),
        ("relaunched", (1500 - 60) / 1500),  # the earlier launch's rank 1, still on the gateway, has 0.9
        *((run, (600 + 2400 - 60) / 3600) for run in RESUMED),
    ],
)
def test_goodput_is_the_lowest_ranks(view, run, goodput):
    assert view("run", run=run).number("Goodput") == approx(goodput, abs=0.003)


@pytest.mark.parametrize(
    ("run", "device_seconds_at_price"),
    [
        ("straggler", 4 * 3600 * 2),
        ("fast", 165 * 20),
        *((run, 4 * 990 * 3 + 2 * 2400 * 6) for run in RESUMED),
    ],
)
def test_cost_adds_up_each_attempt_once(view, run, device_seconds_at_price):
    assert view("run", run=run).number("Cost so far") == approx(device_seconds_at_price / 3600, rel=0.005)


def test_the_rank_and_job_variables_narrow_the_panels(view):
    healthy = view("run", run="straggler", rank="(0|1)")
    assert healthy.number("Goodput") == approx((3600 - 60) * 4.5 / 5 / 3600, abs=0.003)
    assert healthy.number("Tokens/s") == approx(2 * 10_000 / 5)
    assert view("run", run="straggler", job="mfu_meter").number("MFU") is None


def test_variables_offer_only_runs_that_have_had_a_step(view):
    pushed = ["crashed-pushed", "fast", "finished-pushed", "relaunched", "resumed-pushed"]
    assert view("run").choices("job") == ["mfu_meter", "training"]
    assert view("run", job="mfu_meter").choices("run") == pushed
    assert "never-stepped" not in view("run").choices("run")
    assert view("run", run="slow").choices("rank") == ["0", "1"]


@pytest.mark.parametrize(
    ("run", "state", "age"),
    [
        ("straggler", "running", 0),
        ("slow", "running", 120),
        ("evaluating", "running", 3600 - 2700),
        ("hung", "stalled", 3600 - 2400),
        ("crashed-scraped", "gone", 3600 - 1800),
        ("crashed-pushed", "gone", 3600 - 1800),
        ("relaunched", "gone", 3600 - 2400),  # though a rank of its earlier launch says "finished"
        *((run, "running", 0) for run in RESUMED),
    ],
)
def test_last_step(view, run, state, age):
    assert view("run", run=run).shown("Last step") == {state: approx(age, abs=INTERVAL)}


@pytest.mark.parametrize("run", ["finished-scraped", "finished-pushed"])
@pytest.mark.parametrize("at", [1815, END])
def test_a_finished_run_does_not_look_hung(view, run, at):
    board = view("run", run=run, at=at)
    assert board.shown("Last step") == {"finished": approx(at - 1800, abs=INTERVAL)}
    assert "no step ending" not in board.lines(WALL)


def test_mfu_compute_mfu_and_hfu(view):
    mean_step = (3 * 4.5 + 3.5) / 4
    assert view("run", run="straggler").shown(MFUS) == approx(
        {"MFU": 2 / 5, "compute MFU": 2 / mean_step, "HFU": 2 / 5}
    )
    mfu, recomputed = 393_216 / 1e6, 131_072 / 1e6
    assert view("run", run="recomputing").shown(MFUS) == approx(
        {"MFU": mfu, "compute MFU": mfu, "HFU": mfu + recomputed}
    )
    assert view("run", run="fast").shown(MFUS) == approx({"MFU": 1 / 10, "compute MFU": 1 / 9, "HFU": 1 / 10})


def test_two_minute_steps_draw_steady_lines_without_gaps(view):
    board = view("run", run="slow")
    for title, legend, expected, tolerance in (
        (MFUS, "MFU", 72e15 / 120 / 2e15, 1e-9),
        (MFUS, "compute MFU", 72e15 / 108 / 2e15, 1e-9),
        ("Step time", "mean", 108, 1e-6),
        ("Forward, backward and optimizer", "backward", 60, 1e-6),
        (WALL, "data_wait", 12 / 120, 0.025),  # a window of five steps may hold one wait more or less
    ):
        line = board.lines(title)[legend]
        assert [line.get(at) for at in range(900, END, INTERVAL)] == approx([expected] * 180, abs=tolerance)
    assert "no step ending" not in board.lines(WALL)


@pytest.mark.parametrize("run", RESUMED)
def test_mfu_is_steady_across_a_restart_and_absent_while_the_run_is_down(view, run):
    line = view("run", run=run).lines(MFUS)["MFU"]
    assert list(line.values()) == approx([1.5 / 5] * len(line))
    assert {975, 1320} <= line.keys() and not line.keys() & set(range(1065, 1260))


def test_wall_time_is_the_stragglers_with_step_at_the_bottom(view):
    board = view("run", run="straggler")
    assert nonzero(board.shown(WALL)) == approx({"step": 3.5 / 5, "data_wait": 1.5 / 5})
    lines = board.lines(WALL)
    assert next(iter(lines)) == "step"
    assert [sum(line[at] for line in lines.values()) for at in lines["step"]] == approx(
        [1] * len(lines["step"])
    )


def test_wall_time_tells_a_hang_from_an_eval(view):
    assert nonzero(view("run", run="evaluating").shown(WALL)) == {"eval": 1}
    hung = view("run", run="hung")
    assert hung.shown(WALL) == {"no step ending": 1}
    assert min(hung.lines(WALL)["no step ending"]) == 2400 + 60  # when the last step leaves the window
    assert hung.shown(MFUS) == {}


@pytest.mark.parametrize("run", RESUMED)
def test_the_ledger_has_lost_work_and_downtime(view, run):
    ledger = view("run", run=run).shown("Ledger")
    assert list(ledger)[:5] == ["step", "lost", "downtime", "startup", "checkpoint"]
    assert ledger.pop("step") + ledger.pop("other", 0) == approx(600 + 2400 - 60, abs=INTERVAL)
    assert ledger == approx({"lost": 990 - 690, "downtime": 1200 - 990, "startup": 2 * 60, "checkpoint": 30})


def test_the_ledger_is_the_stragglers(view):
    assert view("run", run="straggler").shown("Ledger")["data_wait"] == approx((3600 - 60) * 1.5 / 5, abs=5)


@pytest.mark.parametrize("run", RESUMED)
def test_a_restart_is_marked_once_and_goodput_drops_there(view, run):
    board = view("run", run=run)
    lines = board.lines("Goodput and restarts")
    assert lines["restart"] == {1200 + INTERVAL: 1}
    (annotation,) = BOARDS["run"]["annotations"]["list"]
    assert board.over_time(annotation["expr"]) == [({"run": run}, {1200 + INTERVAL: 1})]
    assert lines["goodput"][975] == approx((975 - 60 - 30) / 975, abs=0.01)
    assert min(value for at, value in lines["goodput"].items() if at > 1200) == approx(600 / 1260, abs=0.01)
    kept_steps = (600 + 2400 - 60) / 5 + 2  # and each attempt's first, whose time is startup
    assert lines["effective MFU"][END] == approx(kept_steps * 1.5e15 / (3600 * 1e15), abs=0.002)


def test_step_time_and_its_parts(view):
    board = view("run", run="straggler")
    in_bucket = {"half are under": 5, "99% are under": 5}
    assert board.shown("Step time") == approx({"mean": (3 * 4.5 + 3.5) / 4, **in_bucket})
    parts = {"forward": 1, "backward": (3 * 3 + 2) / 4, "optimizer": 0.5}
    assert board.shown("Forward, backward and optimizer") == approx(parts)
    assert view("run", run="fast").shown("Step time")["mean"] == approx(0.009)


def test_the_straggler_is_on_top_though_its_steps_are_the_shortest(view):
    first, *others = view("run", run="straggler").table(RANKS)
    shared = {"Host": "node-0", "Other": 0, "Forward": 1, "MFU": 2 / 5}
    slow = {
        "Delay": (1.5 - 0.5) / 5,
        "Data wait": 1.5,
        "Backward": 2,
        "Step": 3.5,
        "Goodput": 3.5 / 5 * 3540 / 3600,
    }
    well = {"Delay": 0, "Data wait": 0.5, "Backward": 3, "Step": 4.5, "Goodput": 4.5 / 5 * 3540 / 3600}
    assert first == approx({"Rank": "2", **shared, **slow}, abs=0.005)
    others.sort(key=lambda row: row["Rank"])
    assert others == [approx({"Rank": rank, **shared, **well}, abs=0.005) for rank in "013"]


@pytest.mark.parametrize("run", RESUMED)
def test_tables_show_only_the_latest_attempt(view, run):
    board = view("run", run=run)
    assert sorted((row["Rank"], row["Host"]) for row in board.table(RANKS)) == [
        ("0", "node-1"),
        ("1", "node-1"),
    ]
    assert [row["Ranks"] for row in board.table(TRUST)] == [2]


def test_the_straggler_is_on_top_of_1024_ranks(recording, tmp_path):
    large = Recording()
    for (name, labels), values in recording.series.items():
        labels = dict(labels)
        if labels.get("run") == "straggler" and labels["rank"] in "12" and "le" not in labels:
            for rank in [777] if labels["rank"] == "2" else set(range(1024)) - {777}:
                for scrape in values.keys() & {SCRAPES - 3, SCRAPES - 1}:
                    large.put(name, labels | {"rank": str(rank)}, [scrape], values[scrape])
    with large.served(tmp_path) as url:
        rows = View(url, "run", EPOCH + END, run="straggler").table(RANKS)
    assert len(rows) == 1024
    assert (rows[0]["Rank"], rows[0]["Delay"]) == ("777", approx((1.5 - 0.5) / 5))
    assert rows[1]["Delay"] == approx(0)


@pytest.mark.parametrize(
    ("run", "ranks", "precision", "peak"), [("slow", 2, "fp8", 2e15), ("finished-scraped", 1, "bf16", 1e15)]
)
def test_trust(view, run, ranks, precision, peak):
    (row,) = view("run", run=run).table(TRUST)
    assert row.pop("Device").startswith("CPU") and row.pop("Version")
    facts = {"Precision": precision, "Peak": peak, "Peak from": "user", "Attention": "full"}
    assert row == approx({"Ranks": ranks, **facts, "FLOP count": 1, "Meter errors": 0})


def test_trust_owns_up_to_errors(view):
    assert [row["Meter errors"] for row in view("run", run="no-peak").table(TRUST)] == [1]


def test_dcgm_is_joined_on_the_uuid(view):
    board, watts = view("run", run="straggler"), 3 * 600 + 400
    utilisation = {"GPU utilisation": 0.96, "tensor cores active": 0.5, "MFU": 2 / 5}
    assert board.shown("GPU utilisation beside MFU") == approx(utilisation)
    assert board.shown("Power per GPU") == approx({"highest": 600, "mean": watts / 4, "lowest": 400})
    assert board.number("Tokens per joule") == approx(4 * 10_000 / 5 / watts)
    assert view("run", run="straggler", rank="2").number("Tokens per joule") == approx(10_000 / 5 / 400)


def test_a_gpu_is_no_longer_the_runs_once_the_run_has_died(view):
    assert view("run", run="crashed-pushed", at=1700).shown("Power per GPU")["mean"] == 90
    assert view("run", run="crashed-pushed").shown("Power per GPU") == {}


@pytest.mark.parametrize("run", [*RESUMED, "relaunched", "fast", "no-peak", "hung", "never-stepped"])
def test_no_query_fails_or_gives_a_value_that_is_not_a_number(view, run):
    board = view("run", run=run, scrape_seconds=120)
    values = [v for each in expressions("run") for _, line in board.over_time(each) for v in line.values()]
    assert values and all(0 <= value < float("inf") for value in values)
