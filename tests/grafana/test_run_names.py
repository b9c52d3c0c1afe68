"""Names that hold the characters of PromQL's strings and regexes, in the dashboards' variables."""

import pytest
from pytest import approx

from tests.grafana.boards import View, expressions
from tests.grafana.recording import EPOCH, Recording

# Each name with the FLOPs of its steps, which take 5 s at a peak of 1e15 FLOP/s.
RUNS = {'the "big" one': 1e15, "bob's": 2e15, 'C:\\new\\"a+b" (v1.0)/|': 3e15}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    recording = Recording()
    for rank, (run, flops) in enumerate(RUNS.items()):
        with recording.process(run=run, rank=rank, ranks=3) as process:
            process.train(150, flops=flops)
    with recording.served(tmp_path_factory.mktemp("names")) as url:
        yield url


@pytest.mark.parametrize(("rank", "run"), list(enumerate(RUNS)))
def test_a_runs_dashboard_shows_that_run(url, rank, run):
    board = View(url, "run", EPOCH + 150, 150, run=run)
    assert set(board.choices("run")) == set(RUNS) and board.choices("rank") == [str(rank)]
    assert board.number("MFU") == approx(RUNS[run] / 5 / 1e15)
    for expression in expressions("run"):
        board.instant(expression)  # Prometheus refuses one that it cannot parse


@pytest.mark.parametrize("chosen", [*([run] for run in RUNS), list(RUNS)[::2]])
def test_the_fleet_shows_the_runs_that_are_picked(url, chosen):
    rows = View(url, "fleet", EPOCH + 150, 150, run=chosen).table("Runs, lowest 16-bit MFU first")
    assert [row["Run"] for row in rows] == chosen
