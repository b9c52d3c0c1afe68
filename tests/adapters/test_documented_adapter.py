"""The adapter in docs/internals/development.md works as it is written there."""

import re

import pytest

from tests.support.lin import LIN, layer, rows
from tests.support.programs import ROOT


class Trainer:
    def __init__(self, clock):
        self.model, self.clock = layer(), clock

    def step(self, batch):
        self.model(batch).sum().backward()
        self.clock.sleep(1)

    def validate(self):
        self.clock.sleep(5)


@pytest.mark.parametrize(("enabled", "expected"), [(True, (3 * LIN, 2, 5)), (False, (0, 0, 0))])
def test_it_meters_a_trainer_and_leaves_it_as_it_was(clock, enabled, expected):
    page = (ROOT / "docs/internals/development.md").read_text()
    exec(re.search(r"### An adapter.*?```python\n(.*?)```", page, re.S)[1], names := {})
    with names["meter_trainer"](trainer := Trainer(clock), enabled=enabled, peak_flops=1e9) as meter:
        for _ in range(3):
            trainer.step(rows())
        trainer.validate()
    figures = meter.snapshot()
    assert (figures.model_flops, figures.seconds["step"], figures.seconds["eval"]) == expected
    assert set(vars(trainer)) == {"model", "clock"}
