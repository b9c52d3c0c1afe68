"""The ceiling and MBU, on the panels and by the documented queries, for ranks with different cards."""

import re

import pytest
from pytest import approx

from mfu_meter.cli.arguments import read_job
from tests.grafana.boards import View
from tests.grafana.recording import END, EPOCH, Recording
from tests.support.lin import rows
from tests.support.programs import ROOT, query

CEILING, MBU_PANEL = "MFU against its ceiling", "Memory bandwidth utilisation"
# A step of 0.1 s is a 64-to-64 linear layer and a ReLU on 8,192 rows of fp32, and follows a wait of 0.9 s.
ROWS = 8192
FLOPS = 2 * ROWS * 64 * 64
MATMUL_BYTES = 4 * (ROWS * 64 + 64 * 64 + ROWS * 64)
RELU_BYTES = 4 * 2 * ROWS * 64
PEAK, BANDWIDTH = FLOPS / 0.002, 1e9
# Rank 0's matmul takes 4.2 ms to move its bytes. Rank 1 has ten times the bandwidth, so its 2 ms of FLOPs count.
FLOOR_SECONDS = (MATMUL_BYTES + RELU_BYTES) / BANDWIDTH + 0.002 + RELU_BYTES / (10 * BANDWIDTH)
CEILING_MFU = 2 * 0.002 / FLOOR_SECONDS
MBU = (MATMUL_BYTES / BANDWIDTH + MATMUL_BYTES / (10 * BANDWIDTH)) / 2
MFU = 0.002


def train(process, **amounts):
    batch = rows(ROWS)
    while process.clock.now < END:
        process.spend("data_wait", 0.9)
        with process.meter.step(batch, **amounts):
            process.model(batch).relu()
            process.sleep(0.1)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Rank 2 is given its FLOPs. So it has no floor."""
    recording, folder = Recording(), tmp_path_factory.mktemp("ceiling")
    options = {"run": "bound", "ranks": 3, "start": END - 150, "peak_flops": PEAK, "run_dir": folder / "run"}
    for rank, bandwidth in enumerate((BANDWIDTH, 10 * BANDWIDTH, BANDWIDTH)):
        with recording.process(rank=rank, memory_bandwidth=bandwidth, **options) as process:
            train(process, **({"flops": 10 * FLOPS} if rank == 2 else {}))
    with recording.served(folder) as url:
        yield url, read_job(str(folder / "run")).sums


def about(expected):
    """The ranks' windows may differ by a step or two, which the meter counted or sampled."""
    return approx(expected, rel=0.02)


def test_the_documented_queries_give_the_reports_figures(served):
    url, report = served
    page = (ROOT / "docs/metrics.md").read_text()
    for comment, expected, reported in (
        ("The ceiling", CEILING_MFU, report.ceiling_mfu),
        ("MBU", MBU, report.mbu),
    ):
        documented = re.search(rf"^# {comment}.*\n(.*)", page, re.M)[1]
        assert query(url, documented, at=EPOCH + END) == [({"run": "bound"}, about(expected))]
        assert reported == about(expected)


def test_the_panels_cover_the_ranks_that_have_a_floor(served):
    board = View(served[0], "run", EPOCH + END, 600, run="bound")
    assert board.shown(CEILING) == about({"ceiling": CEILING_MFU, "MFU": MFU})
    assert board.shown(MBU_PANEL) == about({"MBU": MBU})
    assert board.number("MFU") == about((1 + 1 + 10) * MFU / 3)
    assert [row["Bandwidth"] for row in board.table("Can these numbers be trusted?")] == [BANDWIDTH]


def test_one_ranks_ceiling_is_right_at_every_point(served):
    line = View(served[0], "run", EPOCH + END, 600, run="bound", rank="1").lines(CEILING)["ceiling"]
    assert len(line) >= 8
    assert list(line.values()) == approx([0.002 / (0.002 + RELU_BYTES / (10 * BANDWIDTH))] * len(line))


def test_without_the_series_the_panels_are_empty(served):
    board = View(served[0], "run", EPOCH + END, 600, run="bound", rank="2")
    assert board.number("MFU") == about(10 * MFU)
    assert board.lines(CEILING) == board.lines(MBU_PANEL) == {}
