"""Forked loader workers inherit the meter's CUDA events, and abort if their garbage collector frees one."""

import gc

import pytest
import torch
from torch.utils.data import DataLoader

from tests.gpu.comparison import assert_counted, open_meter, sgd_step
from tests.gpu.models import MLP, ROWS, mlp, rows
from tests.support.counting import step_of

pytestmark = [
    pytest.mark.parametrize("way", ["meter", "attach"]),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork"),
]

BATCHES = 10


def forking_loader():
    """Each pass over it forks a new worker, which collects garbage before its first batch."""
    workers = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    return DataLoader(rows(BATCHES * ROWS), ROWS, worker_init_fn=lambda index: gc.collect(), **workers)


@pytest.mark.slow
def test_workers_forked_while_a_meter_is_open(device, compare, way):
    def train(metered):
        model, loader, losses = mlp().to(device), forking_loader(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with open_meter(metered and way, model, optimizer, port=0, run_dir="run") as meter:
            explicit = way == "meter" and meter
            for _ in range(2):  # the second epoch's worker is forked with events in use
                for batch in explicit.batches(loader) if explicit else loader:
                    with step_of(explicit, batch):
                        losses.append(sgd_step(model, optimizer, batch.to(device)))
        return meter, model, losses

    assert_counted(compare.runs(train), MLP, steps=2 * BATCHES)


def test_workers_forked_after_a_meter_has_closed(device, way):
    model, batch = mlp().to(device), rows().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.disable()  # so that whatever the meter leaves behind is still there for the worker to collect
    try:
        with open_meter(way, model, optimizer) as meter:
            for _ in range(BATCHES):
                with step_of(way == "meter" and meter, batch):
                    sgd_step(model, optimizer, batch)
        snapshot, loader = meter.snapshot(), forking_loader()
        del meter
        assert torch.equal(torch.cat(list(loader)), loader.dataset)
    finally:
        gc.enable()
    assert_counted(snapshot, MLP, steps=BATCHES)
