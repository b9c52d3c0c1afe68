"""A tower of blocks whose modules take as long as they are told to, and whose FLOPs are simple arithmetic."""

from contextlib import nullcontext

import torch
from torch import nn

from mfu_meter import Meter, attach

ROWS, WIDTH, HIDDEN, OUT, BLOCKS = 8, 16, 32, 4, 3
UP = DOWN = 2 * ROWS * WIDTH * HIDDEN  # one block's forward
MIX = 2 * ROWS * ROWS * WIDTH  # the matmul that a block does itself, with no weight
HEAD = 2 * ROWS * WIDTH * OUT
# The batch needs a gradient, so each matmul's backward is two more.
FLOPS = {"blocks.*.up": 9 * UP, "blocks.*.down": 9 * DOWN, "blocks.*": 9 * 2 * MIX, "head": 3 * HEAD}
STEP = sum(FLOPS.values())


class Delay(torch.autograd.Function):
    """Calls `spend` with the first of `seconds` in forward, and with the second in backward."""

    @staticmethod
    def forward(ctx, x, spend, seconds):
        ctx.spend, ctx.seconds = spend, seconds
        spend(seconds[0])
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        ctx.spend(ctx.seconds[1])
        return gradient * 1, None, None


class Norm(nn.Module):
    def __init__(self, spend=None, seconds=(0, 0)):
        super().__init__()
        self.spend, self.seconds = spend, seconds

    def forward(self, x):
        return (Delay.apply(x, self.spend, self.seconds) if self.spend else x).tanh()


class Linear(nn.Linear):
    def __init__(self, inputs, outputs, spend=None, seconds=(0, 0)):
        super().__init__(inputs, outputs, bias=False)
        self.spend, self.seconds = spend, seconds

    def forward(self, x):
        return super().forward(Delay.apply(x, self.spend, self.seconds) if self.spend else x)


class Block(nn.Module):
    def __init__(self, spend, seconds):
        super().__init__()
        self.norm = Norm(spend, seconds.get("norm", (0, 0)))
        self.up = Linear(WIDTH, HIDDEN, spend, seconds.get("up", (0, 0)))
        self.down = Linear(HIDDEN, WIDTH, spend, seconds.get("down", (0, 0)))

    def forward(self, x):
        x = self.down(self.up(self.norm(x)))
        return x @ x.T @ x


class Tower(nn.Module):
    """`call(block, x)` runs a block. `seconds` gives a module's forward and backward time, by its name."""

    def __init__(self, spend=None, call=lambda block, x: block(x), **seconds):
        super().__init__()
        self.blocks = nn.ModuleList(Block(spend, seconds) for _ in range(BLOCKS))
        self.head = Linear(WIDTH, OUT, spend, seconds.get("head", (0, 0)))
        self.call = call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, requires_grad=True)


def train(model, *, way="Meter", steps=12, run=None, between=None, before_update=None, every=1, **options):
    """`between` is called after forward. It returns the closed meter."""
    options = {"peak_flops": 1e9, "memory_bandwidth": 1e9, **options}
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Meter(model, **options) if way == "Meter" else attach(model, optimizer, **options) as meter:
        for number in range(1, steps + 1):
            x = batch()
            with meter.step(x) if way == "Meter" else nullcontext():
                loss = (model if run is None else run)(x).sum()
                if between:
                    between(meter)
                loss.backward()
                if number % every == 0:
                    if before_update:
                        before_update(meter)
                    optimizer.step()
                    optimizer.zero_grad()
    return meter


def flops_of(meter):
    return {name: row.model_flops for name, row in meter.snapshot().modules.items() if row.model_flops}


def times_of(meter):
    rows = meter.snapshot().modules.items()
    times = {
        name: (round(row.forward_seconds or 0, 4), round(row.backward_seconds or 0, 4)) for name, row in rows
    }
    return {name: pair for name, pair in times.items() if any(pair)}
