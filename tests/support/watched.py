"""A meter on a fake clock, whose watch for hangs is run by the test."""

from contextlib import nullcontext

import torch
from prometheus_client import CollectorRegistry
from torch.utils.data import DataLoader

from mfu_meter import Meter, attach
from tests.support.lin import LIN, layer, rows
from tests.support.programs import value


class Watched:
    """It begins with eleven steps."""

    def __init__(self, clock, way=attach, step_seconds=1, first_seconds=None, **options):
        self.clock, self.model, self.registry = clock, layer(), CollectorRegistry()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        given = (self.model, self.optimizer) if way is attach else (self.model,)
        self.meter = way(*given, peak_flops=10 * LIN, registry=self.registry, **options)
        self.hung_after, self._way = None, way
        for seconds in (first_seconds or step_seconds, *[step_seconds] * 10):
            self.step(seconds)

    def step(self, seconds=1, inside=lambda: None):
        with self.meter.step() if self._way is Meter else nullcontext():
            loss = self.model(rows()).sum()
            self.wait(seconds)
            inside()
            loss.backward()
            self.optimizer.step()

    def wait(self, seconds):
        for second in range(1, seconds + 1):
            self.clock.sleep(1)
            self.meter._core.measurement.hangs.look()
            if self.hung_after is None and self.meter._core.details().status == "hung":
                self.hung_after = second

    def fetch(self, seconds, then=lambda: None):
        next(iter(DataLoader([0], collate_fn=lambda batch: self.wait(seconds) or then())))

    def save(self, seconds):
        with self.meter.phase("checkpoint"):
            self.wait(seconds)

    def series(self, name, **labels):
        return value([each for family in self.registry.collect() for each in family.samples], name, **labels)

    @property
    def seconds(self):
        return self.meter.snapshot().seconds
