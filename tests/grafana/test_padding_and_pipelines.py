"""The row for padding and pipelines, on real meters. Only the schedule's marks are made by hand."""

import pytest
import torch
from pytest import approx

from mfu_meter.base.pipeline import Pipeline
from mfu_meter.timing.marks import ChunkEnded
from mfu_meter.timing.phases import BACKWARD, BUBBLE
from tests.grafana.boards import View
from tests.grafana.recording import END, EPOCH, Recording
from tests.support import lin

IDS = torch.ones(4, 10, dtype=torch.long)
BATCH = {"input_ids": IDS, "attention_mask": (torch.arange(10) < 6).repeat(4, 1)}


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """Steps of 5 s, in which stage 0 computes for 2 s and stage 1 for 4 s."""
    recording = Recording()
    for rank, busy in enumerate((2, 4)):
        with recording.process(run="piped", rank=rank, ranks=2, start=END - 450) as process:
            recorder = process.meter._core.recorder
            recorder.records.share.pipeline = Pipeline((rank,), 2, 2, 4)
            while process.clock.now < END:
                with process.meter.step(BATCH):
                    process.model(lin.rows()).sum().backward()
                    recorder.switch(BACKWARD), process.sleep(busy)
                    recorder.switch(BUBBLE, ChunkEnded(rank)), process.sleep(5 - busy)
    with recording.served(tmp_path_factory.mktemp("piped")) as url:
        yield View(url, "run", EPOCH + END, 300, run="piped")


def test_each_token_counts_once_with_and_without_padding(board):
    expected = {"all tokens": 40 / 5, "without padding": 24 / 5}
    assert board.shown("Tokens/s with and without padding") == approx(expected, rel=0.01)


def test_the_bubble_of_the_busiest_and_the_idlest_rank(board):
    assert board.shown("Pipeline bubble") == approx({"idlest rank": 0.6, "mean": 0.4, "busiest rank": 0.2})
