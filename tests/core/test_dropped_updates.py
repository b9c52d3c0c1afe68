"""An update that a real gradient scaler drops is no optimizer step."""

import pytest
import torch
from torch import nn

from mfu_meter import Meter, attach
from tests.support.counting import differences, state_of, step_of
from tests.support.device import read_through_the_card

OVERFLOWS = (True, False, False, True, True, False, True)


def train(way, fused, overflowing=(0, 1)):
    """Two layers with an optimizer each. In some steps the gradients of the `overflowing` ones are infinite."""
    torch.manual_seed(0)
    model, scaler, losses = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.amp.GradScaler("cpu"), []
    optimizers = [torch.optim.AdamW(layer.parameters(), fused=fused) for layer in model]
    meter = way and (
        attach(model, optimizers, peak_flops=1e9) if way == "attach" else Meter(model, peak_flops=1e9)
    )
    for overflows in OVERFLOWS:
        with step_of(way in ("meter", "outside") and meter, batch := torch.randn(2, 4)):
            model.zero_grad()
            losses.append(model(batch).sum())
            scaler.scale(losses[-1]).backward()
            for index in overflowing * overflows:
                model[index].bias.grad.fill_(torch.inf)
            for optimizer in optimizers * (way != "outside"):
                scaler.step(optimizer)
        for optimizer in optimizers * (way == "outside"):
            scaler.step(optimizer)
        scaler.update()
    if meter:
        meter.close()
    return meter and meter.snapshot(), state_of(model, losses)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("way", ["meter", "outside", "attach"])
def test_a_step_whose_updates_were_all_dropped_has_none(way, fused):
    figures, state = train(way, fused)
    assert (figures.steps, figures.optimizer_steps) == (7, 3)
    assert differences(state, train(None, fused)[1]) == []


@pytest.mark.parametrize("overflowing", [(0,), (1,)])
def test_one_optimizer_that_updates_is_enough(overflowing):
    assert train("meter", True, overflowing)[0].optimizer_steps == 7


def test_a_flag_on_a_device_is_read_once_the_device_has_got_to_it(card_clock, monkeypatch):
    read_through_the_card(monkeypatch)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], fused=True)
    meter = Meter(peak_flops=1e9, flops_per_step=1)
    card_clock.launch(5)
    for found_inf in (1.0, 0.0, 2.0):
        with meter.step():
            optimizer.found_inf = torch.tensor(found_inf)
            optimizer.step()
    assert meter.snapshot().optimizer_steps == 3
    torch.cuda.synchronize()
    assert meter.snapshot().optimizer_steps == 1
