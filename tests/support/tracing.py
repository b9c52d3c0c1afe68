"""Models for the tests of `trace_flops`."""

import torch
from torch import nn

from tests.support import zoo

# The others' steps are more than one pass through the model.
ONE_PASS = [name for name in zoo.JOBS if name not in ("gan", "gradient_penalty", "lbfgs")]
ONE_PASS.remove("checkpoint_by_hand")  # which the tracer refuses


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class RawMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return torch.empty_like(x)
