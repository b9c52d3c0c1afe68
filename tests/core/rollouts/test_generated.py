"""A device's count of generated tokens is read only once the device has got to it."""

from types import SimpleNamespace

import torch

from mfu_meter.core.rollouts.huggingface_private import real_tokens
from mfu_meter.timing.late_reads import LateReads
from tests.support.device import read_through_the_card

KEYWORDS = {"generation_config": SimpleNamespace(eos_token_id=1, pad_token_id=0), "stopping_criteria": []}


def test_it_never_waits(card_clock, monkeypatch):
    read_through_the_card(monkeypatch)
    reads, counts = LateReads(), []
    card_clock.launch(5)
    reads.ask(real_tokens(torch.tensor([[7, 1, 0, 0], [7, 7, 7, 1]]), KEYWORDS), counts.append)
    assert (reads.collect(), counts) == (False, [])
    torch.cuda.synchronize()
    assert (reads.collect(), counts) == (True, [2 + 4])
