"""A device's count of generated tokens is read only once the device has got to it."""

import torch

from mfu_meter.core.rollouts.generated import Endings, GeneratedTokens
from mfu_meter.timing.marks import Generated
from tests.support.device import read_through_the_card


def test_it_never_waits(card_clock, monkeypatch):
    read_through_the_card(monkeypatch)
    tokens = GeneratedTokens((reports := []).append)
    card_clock.launch(5)
    tokens.add(torch.tensor([[7, 1, 0, 0], [7, 7, 7, 1]]), Endings([1], None), None, "decode")
    assert (tokens.collect(), reports) == (False, [])
    torch.cuda.synchronize()
    assert (tokens.collect(), reports) == (True, [Generated(None, "decode", 6, 2)])
