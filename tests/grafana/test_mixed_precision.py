"""The documented query and the panels, where the peak differs from step to step and from rank to rank."""

import re

import pytest
import torch
from pytest import approx
from torch.utils.checkpoint import checkpoint

from mfu_meter.cli.arguments import read_job
from tests.grafana.boards import View
from tests.grafana.recording import END, EPOCH, Recording
from tests.support.lin import FORWARD, LIN, rows
from tests.support.programs import ROOT, query

LINS = 16  # in each step, so that the peaks are over the lowest that is accepted
# In each 5 s a rank takes an fp32 step of 3 s and a bf16 step of 1 s that repeats its forward, and waits 1 s.
# At peak, rank 0 would need 2 s for the first and 0.5 s for the second. Rank 1's card is twice as fast.
MFU = (2 + 0.5 + 1 + 0.25) / 10
EXPECTED = {"MFU": MFU, "compute MFU": MFU * 5 / 4, "HFU": MFU * (1 + FORWARD / (2 * LIN))}
BF16_MFU = (2 * 0.5 + 2 * 0.25) / 10


def about(expected):
    """A step that the meter counts again is not timed, so a window may lack one of its hundred or more."""
    return approx(expected, rel=0.02)


def pair_of_steps(process):
    for count, seconds, in_bf16 in ((1, 3, False), (2, 1, True)):
        process.spend("data_wait", 0.5)
        batch = rows(8 * LINS)
        with process.meter.step((batch, torch.ones(count))):  # the shape tells the two kinds apart
            with torch.autocast("cpu", enabled=in_bf16):
                out = (
                    checkpoint(process.model, batch, use_reentrant=True) if in_bf16 else process.model(batch)
                )
            out.sum().backward()
            process.sleep(seconds)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    recording, folder = Recording(), tmp_path_factory.mktemp("mixed")
    for rank in range(2):
        peaks = {"fp32": (1 + rank) * LINS * LIN / 2, "bf16": (1 + rank) * LINS * LIN * 2}
        options = {"run": "mixed", "precision": None, "peak_flops": peaks, "run_dir": folder / "run"}
        with recording.process(rank=rank, ranks=2, start=END - 900, **options) as process:
            while process.clock.now < END:
                pair_of_steps(process)
    with recording.served(folder) as url:
        yield url, read_job(str(folder / "run")).sums


def test_the_documented_query_gives_the_reports_mfu(mixed):
    url, report = mixed
    documented = re.search(r"^# MFU.*\n(.*)", (ROOT / "docs/metrics.md").read_text(), re.M)[1]
    assert query(url, documented, at=EPOCH + END) == [({"run": "mixed"}, about(MFU))]
    assert report.mfu == about(MFU)


def test_the_panels_give_the_reports_figures(mixed):
    url, report = mixed
    run, fleet = (View(url, board, EPOCH + END, 600, run="mixed") for board in ("run", "fleet"))
    assert run.shown("MFU, compute MFU and HFU") == about(EXPECTED)
    (row,) = fleet.table("Runs, lowest 16-bit MFU first")
    assert (run.number("MFU"), row["MFU"]) == about((MFU, MFU))
    assert (fleet.number("16-bit MFU"), row["16-bit MFU"]) == about((BF16_MFU, BF16_MFU))
    reported = [report.mfu, report.compute_mfu, report.hfu, report.bf16_mfu]
    assert reported == about([*EXPECTED.values(), BF16_MFU])
