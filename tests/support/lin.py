"""LIN: a bias-free 64-to-64 linear layer on 8 rows whose input needs a gradient."""

import torch

FORWARD = 2 * 8 * 64 * 64
LIN = 3 * FORWARD  # forward, the input's gradient and the weight's


def layer():
    return torch.nn.Linear(64, 64, bias=False)


def rows(count=8):
    return torch.randn(count, 64, requires_grad=True)


class Loop:
    """Runs LIN steps that take as long on a fake clock as they are told to."""

    def __init__(self, clock):
        self.clock = clock
        self.model = layer()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)

    def steps(self, meter, count, seconds=1.0, update=True):
        for _ in range(count):
            batch = rows()
            with meter.step(batch):
                self.clock.sleep(seconds)
                self.model(batch).sum().backward()
                if update:
                    self.optimizer.step()

    def spend(self, meter, phase, seconds):
        with meter.phase(phase):
            self.clock.sleep(seconds)
