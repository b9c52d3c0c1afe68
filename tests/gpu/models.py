"""Models that several cases share."""

import torch
from torch import nn

ROWS, WIDTH = 32, 64
LINEAR = 2 * ROWS * WIDTH * WIDTH  # one matmul of one layer
MLP = (2 + 3) * LINEAR  # a step of `mlp`, whose first layer's input needs no gradient


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def mlp():
    return nn.Sequential(linear(), nn.Tanh(), nn.Dropout(0.1), linear())


def rows(count=ROWS):
    return torch.randn(count, WIDTH)


class Functional(nn.Module):
    """`function(batch, *weights)` as a module, with every operand cast to `dtype`."""

    def __init__(self, function, *weights, dtype=torch.bfloat16):
        super().__init__()
        self.function, self.weights, self.dtype = function, nn.ParameterList(weights), dtype

    def forward(self, batch):
        return self.function(batch.to(self.dtype), *[weight.to(self.dtype) for weight in self.parameters()])
