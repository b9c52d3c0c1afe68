"""The allocator's peak, with the meter and without. A job that only just fits must survive a counted step."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.gpu.comparison import open_meter
from tests.gpu.test_cuda_graphs import captured, repeat
from tests.support.counting import step_of

VOCABULARY, WIDTH, EXPERTS = 32768, 512, 16


class Tied(nn.Module):
    """Its embedding is also its head, so that two gradients of 64 MiB meet at the end of backward."""

    def __init__(self, checkpoints=False):
        super().__init__()
        self.embedding, self.checkpoints = nn.Embedding(VOCABULARY, WIDTH), checkpoints
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x))
        return x @ self.embedding.weight.T


class LoopedExperts(nn.Module):
    """Each slice of the weight gives it a gradient of the whole weight's size."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, WIDTH)
        self.weight = nn.Parameter(torch.zeros(EXPERTS, WIDTH, WIDTH))

    def forward(self, ids):
        return sum(self.embedding(ids) @ self.weight[expert] for expert in range(EXPERTS))


MODELS = {
    "tied": Tied,
    "checkpointed": lambda: Tied(checkpoints=True),
    "experts": LoopedExperts,
    "captured": Tied,
}


def peak_bytes(name, way):
    with torch.device("cuda"):
        model, ids = MODELS[name](), torch.zeros(2, 32, dtype=torch.long)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(ids).mean()
        loss.backward()
        optimizer.step()

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with open_meter(way, model, optimizer) as meter:
        scope = lambda: step_of(way == "meter" and meter, ids)  # noqa: E731
        repeat(step, 4, scope)
        repeat(captured(step).replay if name == "captured" else step, 4, scope)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["meter", "attach"])
@pytest.mark.parametrize("name", MODELS)
def test_the_peak_is_within_one_percent_of_an_unmetered_runs(name, way, record_property):
    peak_bytes(name, None)  # cuBLAS takes its workspaces once
    metered, plain = peak_bytes(name, way), peak_bytes(name, None)
    record_property("peak", f"{metered / 2**20:.1f} MiB, and {plain / 2**20:.1f} unmetered")
    assert plain > 2 * 4 * EXPERTS * WIDTH**2  # two gradients of the smaller weight
    assert metered <= 1.01 * plain
